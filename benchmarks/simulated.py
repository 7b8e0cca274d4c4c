"""Simulated studies with a known ground truth, whose curves and noise resemble those of `fashion-small`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from cfg_core.evaluation.intervals import compute_wilson_interval

_SAMPLE_COUNT = 1000
# The values of w, by their number.
GRIDS = {4: (1, 1.5, 2, 3), 8: (0, 1, 1.25, 1.5, 1.75, 2, 3, 5)}


def compute_true_fid(w: np.ndarray) -> np.ndarray:
    """Return the noise-free FID at each `w`."""
    return 3.3 + 200 * (w**-0.5 - 0.8) ** 2


def compute_true_accuracy(w: np.ndarray) -> np.ndarray:
    """Return the noise-free accuracy at each `w`."""
    return 1 - 0.17 * w**-2.3


def compute_true_recall(w: np.ndarray) -> np.ndarray:
    """Return the noise-free recall at each `w`."""
    return 0.9 * w**-0.4


def add_second_scores(rng: np.random.Generator, cells: pd.DataFrame, w_scales: Sequence[float]) -> pd.DataFrame:
    """Return `cells` with two proportions to constrain, whose sampling noise is independent in every cell.

    `recall` falls with w, and `accuracy.style` rises as `accuracy` does. `w_scales` is that of `simulate_study`.
    """
    w = np.maximum(cells.w, 1).to_numpy() / np.array(w_scales)[cells.p]
    for name, true_values in (("recall", compute_true_recall(w)), ("accuracy.style", compute_true_accuracy(w))):
        values = rng.binomial(_SAMPLE_COUNT, true_values) / _SAMPLE_COUNT
        low, high = np.transpose([compute_wilson_interval(value, _SAMPLE_COUNT) for value in values])
        cells = cells.assign(**{name: values, f"{name}_low": low, f"{name}_high": high})
    return cells


def add_custom_scores(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` with FID and accuracy also expressed as custom scores.

    `reward`, which has either sign, and `quality`, which is positive, are maximised. `error` is minimised, and has a
    symmetric interval, like Student's.
    """
    half_width = 30 * (cells.accuracy_high - cells.accuracy_low) / 2
    error = 30 * (1 - cells.accuracy)
    return cells.assign(
        reward=6 - cells.fid,
        quality=100 / cells.fid,
        error=error,
        error_low=error - half_width,
        error_high=error + half_width,
    )


def simulate_study(
    rng: np.random.Generator,
    weights: Sequence[float],
    fid_factors: Sequence[float] = (1, 1, 1, 1),
    w_scales: Sequence[float] = (1, 1, 1, 1),
    seed_count: int = 3,
) -> pd.DataFrame:
    """Simulate the cells of one study.

    The variants of one seed share a random effect on FID, and the difficulty of each sample for the evaluator.

    Args:
        rng: The source of all noise.
        weights: The values of w.
        fid_factors: The factor on each variant's true FID.
        w_scales: The factor on the w that each variant requires for the same effect.
        seed_count: The number of seeds.

    Returns:
        One row for each seed, variant and w. The column `p` is the variant's index.
    """
    w = np.array(weights, float)
    rows = []
    for seed in range(seed_count):
        seed_effect = rng.normal(0, 0.17)
        shared_difficulty = rng.normal(size=_SAMPLE_COUNT)
        for variant, (fid_factor, w_scale) in enumerate(zip(fid_factors, w_scales, strict=True)):
            effective_w = np.maximum(w, 0.5) / w_scale * np.exp(rng.normal(0, 0.015))
            log_noise = seed_effect + rng.normal(0, 0.042) + rng.normal(0, 0.01, len(w))
            fids = fid_factor * compute_true_fid(effective_w) * np.exp(log_noise)

            model_difficulty = 0.96 * shared_difficulty + 0.24 * rng.normal(size=_SAMPLE_COUNT)
            difficulty = model_difficulty + 0.143 * rng.normal(size=(len(w), _SAMPLE_COUNT))
            is_correct = special.ndtr(difficulty) < compute_true_accuracy(effective_w)[:, None]
            accuracies = np.where(w > 0, is_correct.mean(1), 0.1)

            for weight, fid, accuracy in zip(w, fids, accuracies, strict=True):
                accuracy_low, accuracy_high = compute_wilson_interval(accuracy, _SAMPLE_COUNT)
                rows.append((variant, seed, weight, fid, accuracy, accuracy_low, accuracy_high))

    columns = ["p", "seed", "w", "fid", "accuracy", "accuracy_low", "accuracy_high"]
    return pd.DataFrame(rows, columns=columns).assign(count=_SAMPLE_COUNT, features="classifier", purpose="result")
