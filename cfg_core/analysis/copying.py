"""The test of whether a variant's `copied` score exceeds sampling noise."""

from functools import cache

import numpy as np
from scipy import special

from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.recommendation import recommend_weight
from cfg_core.analysis.variant_result import VariantResult

MIN_COPYING_CUTOFF = 0.08
_HELD_OUT_COPIED_FRACTION = 0.01  # The `copied` score of held-out data, by the definition of that score.
_FALSE_POSITIVE_RATE = 0.001
_MIN_CHECKED_COUNT = 100  # A cell checks at least this many of its samples, or all of them.
_MAX_HELD_OUT_COUNT = 1000  # The threshold of `copied` uses at most this many held-out samples.
_DEFAULT_HELD_OUT_COUNT = 100  # An imported table does not record its held-out count.


@cache
def compute_copying_cutoff(sample_count: int, held_out_count: int) -> float:
    """Compute the `copied` score that a model which does not copy exceeds in at most 1 of 1,000 cells.

    The threshold of `copied` is the r-th smallest of h held-out values, with r = 1 + 0.01 (h − 1). A new sample falls
    below it with a probability that is distributed as Beta(r, h + 1 − r), so the number of samples that do is
    beta-binomial.

    Args:
        sample_count: The number of samples that were checked.
        held_out_count: The number of held-out samples, h.

    Returns:
        The 99.9% quantile of that distribution as a fraction of `sample_count`, and at least `MIN_COPYING_CUTOFF`.
    """
    alpha = 1 + _HELD_OUT_COPIED_FRACTION * (held_out_count - 1)
    beta = held_out_count + 1 - alpha
    counts = np.arange(sample_count + 1)
    log_ratios = special.betaln(counts + alpha, sample_count - counts + beta) - special.betaln(alpha, beta)
    probabilities = special.binom(sample_count, counts) * np.exp(log_ratios)

    quantile = int(np.searchsorted(probabilities.cumsum(), 1 - _FALSE_POSITIVE_RATE))
    return max(MIN_COPYING_CUTOFF, quantile / sample_count)


def get_copying_cutoff(inputs: RankingInputs) -> float:
    """Return the highest `copied` score that sampling noise explains at the sample counts of `inputs`."""
    sample_count = int(np.fmin(inputs.ranked_cells["count"].min(), _MIN_CHECKED_COUNT))
    held_out_count = min(sum(inputs.evaluator_scores.held_out_counts), _MAX_HELD_OUT_COUNT)
    return compute_copying_cutoff(max(1, sample_count), held_out_count or _DEFAULT_HELD_OUT_COUNT)


def measure_copying(inputs: RankingInputs, result: VariantResult) -> float:
    """Return a variant's fraction of copied training samples: the higher of those at its optimal and recommended w."""
    copied_at_best_w = np.interp(result.best_w, result.mean_scores.w, result.mean_scores.copied)
    return float(np.fmax(copied_at_best_w, recommend_weight(inputs, result).point.copied))


def find_copying_variants(inputs: RankingInputs, results: list[VariantResult]) -> list[VariantResult]:
    """Return the `results` whose fraction of copied training samples is higher than sampling noise explains.

    The list is empty if the cells have no `copied` score.
    """
    if not inputs.has_score("copied"):
        return []

    cutoff = get_copying_cutoff(inputs)
    cells = inputs.select_cells("result", "confirmation")
    # A mean can exceed the cutoff only if a cell does, so the other variants need no recommendation.
    candidate_names = set(cells.setting[cells.copied > cutoff])
    candidates = [result for result in results if result.variant_name in candidate_names]
    return [result for result in candidates if measure_copying(inputs, result) > cutoff]
