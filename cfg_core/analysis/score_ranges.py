"""The range of values that a score can have, and confidence intervals that stay inside it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cfg_core.evaluation.display_names import PROPORTION_METRICS
from cfg_core.evaluation.intervals import Range, compute_score_interval, compute_wilson_interval, infer_range
from cfg_core.evaluation.metrics.collection import find_metric

_MIN_RELATIVE_WIDTH = 1e-12  # A narrower interval is only the rounding error of averaging equal values.


def get_score_range(score_name: str, values: ArrayLike, interval_ends: ArrayLike = ()) -> Range:
    """Return the range of a built-in score, or infer that of a custom score from `values` and `interval_ends`.

    A proportion with a value above 1 is taken to be a percentage, with the range (0, 100).
    """
    scores = np.asarray(values, float)
    if score_name in PROPORTION_METRICS and (scores > 1).any():  # An imported table may hold percentages.
        return 0, 100

    metric = find_metric(score_name)
    if metric and metric.value_range:
        return metric.value_range
    return infer_range(np.append(scores, np.asarray(interval_ends, float)))


def combine_seed_intervals(
    mean: float, seed_half_width: float, cell_interval: Range, seed_count: int, score_range: Range
) -> Range:
    """Compute the 95% interval of a score's mean over seeds.

    By chance, seeds can agree more closely than their sampling noise implies. The result is therefore the union of
    Student's interval over seeds and the sampling interval, mean + (cell_interval − mean) / √seed_count.

    Args:
        mean: The mean over seeds.
        seed_half_width: The half-width of Student's interval over seeds, or NaN for one seed.
        cell_interval: The means of the cells' interval ends, or NaN if the cells have no intervals.
        seed_count: The number of seeds.
        score_range: The lowest and highest value that the score can have.

    Returns:
        The ends of the interval. Both are NaN if there is no estimate of the score's noise.
    """
    low, high = cell_interval
    if low < score_range[0] or high > score_range[1]:  # An imported table may hold symmetric intervals.
        low, high = compute_score_interval(mean, (high - low) / 2, score_range)

    if seed_count > 1:
        seed_low, seed_high = compute_score_interval(mean, seed_half_width, score_range)
        low = np.fmin(seed_low, mean - (mean - low) / math.sqrt(seed_count))
        high = np.fmax(seed_high, mean + (high - mean) / math.sqrt(seed_count))

    if high - low > _MIN_RELATIVE_WIDTH * abs(mean):
        return low, high
    return math.nan, math.nan


def estimate_proportion_interval(proportion: float, sample_count: float) -> Range:
    """Return Wilson's 95% interval of one cell's `proportion`, or NaNs if it or `sample_count` is unknown."""
    if 0 <= proportion <= 1 and sample_count > 0:
        return compute_wilson_interval(proportion, int(sample_count))
    return math.nan, math.nan


def move_interval(interval: Range, old_value: float, new_value: float, score_range: Range) -> Range:
    """Convert `interval`, which surrounds `old_value`, to the corresponding interval around `new_value`.

    Each end keeps its relative position between the value and the corresponding bound of `score_range`. If that bound
    is infinite, the end keeps its distance from the value.
    """
    ends = []
    for end, bound in zip(interval, score_range, strict=True):
        if not math.isfinite(bound):
            ends.append(end + new_value - old_value)
        elif old_value == bound:
            ends.append(end)
        else:
            ends.append(bound + (end - bound) * (new_value - bound) / (old_value - bound))
    return ends[0], ends[1]
