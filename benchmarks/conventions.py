"""The false acceptance and rejection rates of convention detection: `python -m benchmarks.conventions [SEED]`."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import product

import torch

from benchmarks import denoisers
from benchmarks.denoisers import Network
from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import Dataset
from cfg_core.data.loading import load_dataset
from cfg_core.models.external.autodetect.detector import ConventionDetector
from cfg_core.models.external.autodetect.labels import LabelMapping
from cfg_core.models.external.conventions import Conventions

_TRAINING_STEPS = (50, 100, 200, 400, 1000)


def classify_outcome(network: Network, dataset: Dataset, expected: Conventions | None) -> tuple[str, float]:
    """Detect the conventions of `network`, and compare them with `expected` (None if no candidate is correct).

    Returns:
        "detected", "wrongly accepted", "stopped as weak" or "stopped by the absolute test", and the detection's
        `avoidable_error`.
    """
    result = ConventionDetector(
        network, lambda device: network, dataset, {}, LabelMapping(dataset.info.classes, None)
    ).run_detection()
    if result.is_weak:
        outcome = "stopped as weak"
    elif result.avoidable_error:
        outcome = "stopped by the absolute test"
    else:
        outcome = "detected" if Conventions.from_values(**result.conventions) == expected else "wrongly accepted"
    return outcome, result.avoidable_error


def iter_models(seed: int) -> Iterator[tuple[str, str, Network, Conventions | None]]:
    """Yield each model's group, name and network, and its true conventions if they are among the candidates."""
    denoisers_by_name = {
        "full": denoisers.build_exact_denoiser(),
        "diagonal": denoisers.build_exact_denoiser(is_diagonal=True),
    }
    for name, denoiser in denoisers_by_name.items():
        yield "exact", f"{name}, EDM", denoiser, Conventions.from_values("edm", "clean")
        yield "exact", f"{name}, noise", denoisers.wrap_ddpm(denoiser), Conventions.from_values("ddpm_linear", "noise")
        yield (
            "exact",
            f"{name}, velocity",
            denoisers.wrap_velocity(denoiser),
            Conventions.from_values("linear", "velocity"),
        )
    for architecture, objective in product(denoisers.ARCHITECTURES, denoisers.OBJECTIVES):
        predicts, schedule = denoisers.OBJECTIVES[objective]
        models = list(denoisers.train_models(architecture, objective, _TRAINING_STEPS, seed))
        for steps, model in zip(_TRAINING_STEPS, models, strict=True):
            yield (
                "trained",
                f"{architecture}, {objective}, {steps} steps",
                model,
                Conventions.from_values(schedule, predicts),
            )
        if objective == "velocity" and architecture != "mlp":
            denoisers_by_name[architecture] = models[-1].denoise
    for base_name, denoiser in denoisers_by_name.items():
        group = "trained" if base_name in denoisers.ARCHITECTURES else "exact"
        for name, network in denoisers.build_unknown_conventions(denoiser).items():
            yield f"{group}, unknown conventions", f"{base_name}, {name}", network, None


def main(seed: int) -> None:
    """Print the outcome for each model of the digits, and then the count of each outcome in each group."""
    torch.set_num_threads(1)
    dataset, _ = load_dataset(DataConfig(source="digits"), False, False)
    counts: Counter[tuple[str, str]] = Counter()
    for group, name, network, expected in iter_models(seed):
        outcome, avoidable_error = classify_outcome(network, dataset, expected)
        counts[group, outcome] += 1
        print(f"{name}: {outcome} ({avoidable_error:.1%})", flush=True)
    for (group, outcome), count in sorted(counts.items()):
        print(f"{group}: {count} {outcome}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
