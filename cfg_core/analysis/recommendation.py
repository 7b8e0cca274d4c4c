"""Selection of a guidance weight that satisfies the constraints with a safety margin, and its confirmation."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np
import pandas as pd

from cfg_core.analysis.constrained_optimum import combine_gains
from cfg_core.analysis.curves import average_over_seeds
from cfg_core.analysis.interpolation import Curves
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import VariantResult

_MAX_FAILED_CONFIRMATIONS = 4
_VIOLATION_RISK = 0.05
_RELATIVE_W_TOLERANCE = 0.02  # A confirmation remains valid if rounding on another machine changes w slightly.
# After a failed confirmation, w changes by at least this factor. A smaller change would retry until noise passes it.
_MIN_RETRY_W_FACTOR = 1.1


@dataclass
class Recommendation:
    """The recommended guidance weight of one variant.

    A confirmation samples a weight again with new initial noise, which is independent of the selection.

    Attributes:
        point: The weight `w` to use, and the mean scores there.
        failed_confirmations: The mean scores at each weight whose confirmation violated the constraint.
        next_w: The interpolated weight that has yet to be confirmed, if any.
        is_feasible: Whether `point` satisfies the constraint.
        is_confirmed: Whether `point` is a confirmation that satisfies the constraint.
    """

    point: pd.Series
    failed_confirmations: pd.DataFrame
    next_w: float | None = None
    is_feasible: bool = False
    is_confirmed: bool = False

    @property
    def safe_w(self) -> float | None:
        """The interpolated weight that awaits confirmation, or else the confirmed weight, or else None."""
        if self.next_w:
            return self.next_w
        return float(self.point.w) if self.is_confirmed else None


def recommend_weight(inputs: RankingInputs, result: VariantResult) -> Recommendation:
    """Recommend the interpolated weight of `result` if it is confirmed, and otherwise a sampled weight.

    `_select_safe_weight` selects both. After `_MAX_FAILED_CONFIRMATIONS` failed confirmations, no weight is feasible.

    Args:
        inputs: The ranking's inputs, which hold the confirmation cells.
        result: The variant.

    Returns:
        The recommendation. If no weight is known to satisfy the constraint, its point is the last failed confirmation
        or, without one, the sampled weight that is nearest to feasibility.
    """
    passed, failed = _split_confirmations(inputs, result)
    if len(failed) >= _MAX_FAILED_CONFIRMATIONS:
        return Recommendation(failed.iloc[-1], failed)

    interpolated_w, sampled_w = select_safe_weights(result, failed)
    for w, next_w in ((interpolated_w, None), (sampled_w, interpolated_w)):
        if not w or passed.empty:
            continue
        confirmations = passed[(passed.w / w - 1).abs() < _RELATIVE_W_TOLERANCE]
        if len(confirmations):
            return Recommendation(confirmations.iloc[-1], failed, next_w, is_feasible=True, is_confirmed=True)

    points = result.mean_scores
    if sampled_w is not None:
        sampled_index = np.searchsorted(result.knots.w, sampled_w)
        return Recommendation(points.iloc[sampled_index], failed, interpolated_w, is_feasible=True)
    if len(failed):
        return Recommendation(failed.iloc[-1], failed, interpolated_w)
    (nearest_index,) = result.knots.average_seeds().find_optimal_indices(result.min_gain)
    return Recommendation(points.iloc[nearest_index], failed, interpolated_w)


def select_safe_weights(result: VariantResult, failed_confirmations: pd.DataFrame) -> tuple[float | None, float | None]:
    """Return the results of `_select_safe_weight` on the interpolated curves and on the sampled weights."""
    dense_candidates = result.curves.resample(_build_rounded_weights(result))
    interpolated_w = _select_safe_weight(result, dense_candidates, failed_confirmations, for_single_run=True)
    sampled_w = _select_safe_weight(result, result.knots, failed_confirmations, for_single_run=False)
    return interpolated_w, sampled_w


def _split_confirmations(inputs: RankingInputs, result: VariantResult) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the mean scores of the passed and of the failed confirmations of `result`, each in ascending w.

    A confirmation samples a weight again with new initial noise, and fails if its mean violates any constraint.
    """
    cells = inputs.select_repeated_cells(result.cells, "confirmation")
    if cells.empty:
        no_confirmations = inputs.mean_scores.iloc[:0]
        return no_confirmations, no_confirmations

    confirmations = average_over_seeds(cells, inputs.score_ranges)
    is_failed = np.any([_is_violated(item, confirmations) for item in result.constraint_results], 0)
    return confirmations[~is_failed], confirmations[is_failed]


def _is_violated(result: VariantResult, points: pd.DataFrame) -> np.ndarray:
    """Return whether each row of mean scores in `points` violates the first constraint of `result`."""
    if result.min_gain is None or points.empty:
        return np.zeros(len(points), bool)
    gains = result.objective.to_gain(points[result.objective.constraint_name].to_numpy(float))
    return gains < result.min_gain - result.knots.gain_tolerance


def _build_rounded_weights(result: VariantResult) -> np.ndarray:
    """Return the sampled weights, and the dense weights of the curves rounded to three significant digits."""
    w = result.curves.w
    rounded_w = np.union1d(_round_weights(tuple(w.tolist())), result.knots.w)
    return rounded_w[(rounded_w >= w[0]) & (rounded_w <= w[-1])]


@lru_cache(maxsize=16)  # Most variants of a study have the same weights.
def _round_weights(weights: tuple[float, ...]) -> tuple[float, ...]:
    """Return the distinct values of `weights` when they are rounded to three significant digits."""
    return tuple({float(f"{w:.3g}") for w in weights})


def _select_safe_weight(
    result: VariantResult, candidates: Curves, failed_confirmations: pd.DataFrame, for_single_run: bool
) -> float | None:
    """Select the weight with the lowest mean loss among those that satisfy the constraints with 95% confidence.

    With n seeds and one seed's gain deviation s(w), the condition is mean_gain(w) − 1.645 · s(w) · √v >= min_gain.
    v = 1 / n gives a one-sided confidence bound on the true gain, and v = 1 + 1 / n gives a prediction bound on the
    next run of one model. If no weight satisfies it, the feasible weight with the highest bound is selected.
    With K constraints, each gets the quantile of a risk of 5% / K in place of 1.645 (Bonferroni).

    Args:
        result: The variant.
        candidates: Its curves at the weights to select from.
        failed_confirmations: Mean scores in ascending w. See `_compute_gain_bound`.
        for_single_run: Whether to use the prediction bound.

    Returns:
        The weight, or None if no remaining candidate has a feasible mean gain. Without a constraint, it is the weight
        with the lowest mean loss.
    """
    w = candidates.w
    loss = candidates.loss.mean(1)
    min_gains = [item.min_gain for item in result.constraint_results]
    limit_count = sum(min_gain is not None for min_gain in min_gains)
    if not limit_count:
        return float(w[loss.argmin()])

    variance_factor = 1 / result.independent_seed_count
    if for_single_run:
        variance_factor += 1
    deviation_factor = round(NormalDist().inv_cdf(1 - _VIOLATION_RISK / limit_count), 3) * math.sqrt(variance_factor)

    bounds = []
    is_allowed = np.ones(len(w), bool)
    for item, curves in zip(result.constraint_results, (candidates, *candidates.later_curves), strict=True):
        failures = failed_confirmations
        if len(failures):
            failures = failures[_is_violated(item, failures)]
        bound, is_candidate = _compute_gain_bound(item, curves, failures, deviation_factor)
        bounds.append(bound)
        is_allowed &= is_candidate
    if not is_allowed.any():
        return None

    joint_bound, min_gain = combine_gains(bounds, min_gains)
    _, _, tolerance = candidates.compute_joint_gain(result.min_gain)
    slack = joint_bound - (min_gain or 0)
    min_slack = min(0, slack[is_allowed].max()) - tolerance
    return float(w[np.where(is_allowed & (slack >= min_slack), loss, np.inf).argmin()])


def _compute_gain_bound(
    result: VariantResult, candidates: Curves, failures: pd.DataFrame, deviation_factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the lower bound on the gain of the first constraint of `result` at the V weights of `candidates`.

    Args:
        result: One of a variant's `constraint_results`.
        candidates: Its curves at the weights to select from.
        failures: The mean scores of the confirmations that violated this constraint, in ascending w. The bound is
            lowered by the amount by which the curves overestimated the gain of the last one.
        deviation_factor: The distance from the mean gain to the bound, in standard deviations of one seed.

    Returns:
        The bound (V,), and whether each weight has a feasible mean gain and lies beyond all of `failures` (V,).
    """
    w = candidates.w
    gain = candidates.gain.mean(1)
    if result.min_gain is None:
        return gain, np.ones(len(w), bool)

    safety_margin = deviation_factor * result.estimate_gain_deviation(w)
    is_allowed = gain >= result.min_gain - candidates.gain_tolerance
    if len(failures):
        if result.is_gain_increasing(failures.w.iloc[0]):
            last_failure = failures.iloc[-1]
            is_allowed &= (w > last_failure.w) & (w >= min(_MIN_RETRY_W_FACTOR * last_failure.w, w[-1]))
        else:
            last_failure = failures.iloc[0]
            is_allowed &= (w < last_failure.w) & (w <= max(last_failure.w / _MIN_RETRY_W_FACTOR, w[0]))
        predicted_gain = result.curves.resample(np.array([last_failure.w])).gain.mean()
        observed_gain = result.objective.to_gain(last_failure[result.objective.constraint_name])
        safety_margin += max(0, predicted_gain - observed_gain)
    return gain - safety_margin, is_allowed
