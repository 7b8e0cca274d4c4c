"""The best objective under a constraint, which the verdict and every search select in the same way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ConstrainedOptimum(NamedTuple):
    """The optimum of each of S curves.

    Attributes:
        indices: The row of each optimum, of shape (S,).
        losses: The loss in that row, of shape (S,).
        violations: How far each curve's highest gain is below the required gain, of shape (S,). It is 0 for a curve
            that satisfies the constraint.
    """

    indices: np.ndarray
    losses: np.ndarray
    violations: np.ndarray


def compute_relative_slack(gains: np.ndarray, min_gain: float) -> np.ndarray:
    """Return (gains − min_gain) / |min_gain|, which is comparable between constraints. A limit of 0 divides by 1."""
    return (gains - min_gain) / (abs(min_gain) or 1)


def combine_gains(gains: Sequence[np.ndarray], min_gains: Sequence[float | None]) -> tuple[np.ndarray, float | None]:
    """Reduce several constraints to one, which holds exactly where all of them do.

    Args:
        gains: The gain of each constraint, all of one shape.
        min_gains: The required gain of each, or None for no limit. If there are several, not all may be None.

    Returns:
        The joint gain and its required value. A single constraint is unchanged. For several, they are the lowest
        relative slack and 0, so the point that is nearest to feasibility minimizes the largest relative violation.
    """
    if len(gains) == 1:
        return gains[0], min_gains[0]
    pairs = zip(gains, min_gains, strict=True)
    slacks = [compute_relative_slack(gain, min_gain) for gain, min_gain in pairs if min_gain is not None]
    return np.min(slacks, 0), 0.0


def find_constrained_optimum(
    losses: np.ndarray, gains: np.ndarray, min_gain: float | None, tolerance: float = 0.0
) -> ConstrainedOptimum:
    """Minimize each curve's loss over its rows, subject to `gain >= min_gain`.

    For a curve that never reaches `min_gain`, the constraint is relaxed to that curve's highest gain.

    Args:
        losses: The objective, for which lower is better, of shape (W, S): a row for each w, a column for each curve.
        gains: The constrained score, for which higher is better, of shape (W, S). A row with NaN is infeasible.
        min_gain: The required gain, or None for no constraint.
        tolerance: How far below the required gain a row may be and still be feasible.

    Returns:
        The optimum of each curve.
    """
    curve_count = losses.shape[1]
    if min_gain is None:
        indices = losses.argmin(0)
        violations = np.zeros(curve_count)
    else:
        attainable_gains = np.minimum(min_gain, np.fmax.reduce(gains))
        is_feasible = gains >= attainable_gains - tolerance
        indices = np.where(is_feasible, losses, np.inf).argmin(0)
        violations = min_gain - attainable_gains
    return ConstrainedOptimum(indices, losses[indices, np.arange(curve_count)], violations)
