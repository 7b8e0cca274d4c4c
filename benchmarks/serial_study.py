"""The peer's whole study as one serial script: `python -m benchmarks.serial_study OUT.csv OPTIONS STUDY ...`.

It computes the same metrics as cfg-core, from which it takes the config, the decoded data and the untrained networks.
It has no confidence intervals, checkpoints, confirmation, report or tracking.
"""

import json
import sys
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.workloads import plan_arguments
from cfg_core.models.specs import EvaluatorSpec, FlowSpec

_BATCH_SIZE = 1000
_NEIGHBOUR_COUNT = 5


def train_evaluator(spec: EvaluatorSpec, x: Tensor, y: Tensor) -> Any:
    """Train and return the classifier of `spec` on data `x` and labels `y`. Its output is (features, logits)."""
    evaluator = spec.build_network()
    optimizer = torch.optim.AdamW(evaluator.parameters(), weight_decay=spec.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, spec.lr, spec.steps, pct_start=0.05)
    for indices in torch.randint(len(x), (spec.steps, spec.batch_size)):
        optimizer.zero_grad()
        _, logits = evaluator(x[indices])
        torch.nn.functional.cross_entropy(logits, y[indices]).backward()
        optimizer.step()
        scheduler.step()
    return evaluator.eval().requires_grad_(False)


def compute_kernel_mean(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean of KID's kernel over the rows of `a` and `b`, without the diagonal if they are one tensor."""
    kernel = (a @ b.T / a.shape[1] + 1) ** 3
    if a is b:
        return (kernel.sum() - kernel.trace()) / (len(a) * (len(a) - 1))
    return kernel.mean()


def compute_radii(features: Tensor) -> Tensor:
    """Return the distance from each row of `features` (N, D) to its `_NEIGHBOUR_COUNT`-th nearest other row."""
    return torch.cdist(features, features).topk(_NEIGHBOUR_COUNT + 1, largest=False).values[:, -1]


def compute_pairwise_scores(real: Tensor, real_radii: Tensor, real_kernel_mean: Tensor, fake: Tensor) -> dict[str, Any]:
    """Return KID, precision, recall, density and coverage for the features `real` (N, D) and `fake` (M, D)."""
    fake_radii = compute_radii(fake)
    distances = torch.cdist(real, fake)
    is_in_real_ball = distances < real_radii[:, None]
    return {
        "kid": real_kernel_mean + compute_kernel_mean(fake, fake) - 2 * compute_kernel_mean(real, fake),
        "precision": is_in_real_ball.any(0).float().mean(),
        "recall": (distances < fake_radii).any(1).float().mean(),
        "density": is_in_real_ball.sum(0).float().mean() / _NEIGHBOUR_COUNT,
        "coverage": is_in_real_ball.any(1).float().mean(),
    }


def main(results_path: str, options_json: str, *arguments: str) -> None:
    """Run the study that the command-line `arguments` describe, and write one row for each cell to `results_path`.

    `options_json` is a list of the `PeerOptions` of training and of sampling.
    """
    torch.manual_seed(0)
    training_options, sampling_options = (peer.PeerOptions(**fields) for fields in json.loads(options_json))
    plan = plan_arguments(arguments)
    data = plan.dataset.info
    sample_config = plan.config.sample
    sample_count = plan.evaluation_spec.count
    assert isinstance(sample_config.w, tuple), "The peer samples a grid of w, and does not search."

    x = data.encode(plan.dataset.train[:])
    y = torch.from_numpy(plan.dataset.train.labels)
    evaluator_spec = plan.evaluation_spec.judge
    assert isinstance(evaluator_spec, EvaluatorSpec)
    evaluator = train_evaluator(evaluator_spec, x, y)
    real_features = torch.cat([evaluator(batch)[0] for batch in x.split(_BATCH_SIZE)])
    real_moments = peer.compute_moments(real_features)
    real_subset = real_features[:sample_count]
    real_radii = compute_radii(real_subset)
    real_kernel_mean = compute_kernel_mean(real_subset, real_subset)
    labels = torch.arange(sample_count) % len(data.classes)

    def score_samples(samples: Tensor) -> dict[str, float]:
        features, logits = evaluator(samples)
        probabilities = logits.softmax(1)
        scores = compute_pairwise_scores(real_subset, real_radii, real_kernel_mean, features) | {
            "fid": peer.compute_frechet_distance(real_moments, features),
            "accuracy": (logits.argmax(1) == labels).float().mean(),
            "inception_score": torch.xlogy(probabilities, probabilities / probabilities.mean(0)).sum(1).mean().exp(),
            "nearest": torch.cdist(samples[:100].flatten(1), x.flatten(1)).topk(2, largest=False).values.mean(),
        }
        return {name: float(value) for name, value in scores.items()}

    rows = []
    for trial in plan.trials.values():
        for spec in trial.specs:
            assert isinstance(spec, FlowSpec)
            model = spec.build_network()
            spec.fit_scaling(model, plan.dataset)
            batches = peer.iter_random_batches(x, y, spec.batch_size, spec.p)
            ema_model = peer.train_model(peer.prepare_model(model, training_options), spec, batches, spec.steps)
            model = peer.prepare_model(ema_model, sampling_options)

            noise = torch.randn(sample_count, *data.shape, generator=torch.Generator().manual_seed(spec.seed))
            for w in sample_config.w:
                samples = peer.generate_samples(model, noise, labels, w, sample_config.steps[0], sampling_options)
                quantized_samples = data.encode(data.decode(samples))
                rows.append(trial.columns | {"seed": spec.seed, "w": w} | score_samples(quantized_samples))
    pd.DataFrame(rows).to_csv(results_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
