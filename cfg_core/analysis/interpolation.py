"""Interpolation and extrapolation of each seed's loss and gain over the guidance weight w."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from cfg_core.analysis.constrained_optimum import ConstrainedOptimum, combine_gains, find_constrained_optimum
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.scale import LossScale
from cfg_core.evaluation.display_names import DISCRETE_METRICS

_LATTICE_POINT_COUNT = 1500
_EXTRAPOLATION_POINT_COUNT = 50  # At each end, including the end point itself.
_MIN_EXTRAPOLATION_FACTOR = 1.5  # In w.
_MAX_CURVATURE_RATIO = 1.5
_RELATIVE_GAIN_TOLERANCE = 1e-9
_LOG_EPSILON = 1e-12
# The affine map gain · scale + offset keeps the logit finite at gains of 0 and 1.
_LOGIT_SCALE = 0.999
_LOGIT_OFFSET = 0.0005


@dataclass(frozen=True)
class Curves:
    """The loss and the gain of one variant, such as FID and accuracy, at W weights for S seeds.

    Attributes:
        w: The guidance weights (W,), in ascending order.
        loss: The objective (W, S), for which lower is better.
        gain: The constrained score (W, S), for which higher is better. It is NaN where that score is missing.
        scale: The scale on which the losses are compared.
        has_saturating_gain: Whether the gain may level off at 1, as an accuracy does.
        has_exact_loss: Whether the loss is a count, which is a step function of w.
        has_exact_gain: Whether the gain is a count.
        later_curves: For each constraint after the first, the same curves with its score as their gain.
        later_min_gains: The gain that each of those constraints requires.
    """

    w: np.ndarray
    loss: np.ndarray
    gain: np.ndarray
    scale: LossScale = field(default_factory=LossScale)
    has_saturating_gain: bool = True
    has_exact_loss: bool = False
    has_exact_gain: bool = False
    later_curves: tuple["Curves", ...] = ()
    later_min_gains: tuple[float, ...] = ()

    @classmethod
    def from_cells(cls, cells: pd.DataFrame, objective: ConstrainedObjective, scale: LossScale) -> Self:
        """Build curves from one variant's `cells`, which must have the same seeds at each w.

        The columns are ordered by the seeds' string values.
        """
        seeds = [str(seed) for seed in cells.seed.tolist()]
        order = np.lexsort((seeds, cells.w.to_numpy(float)))
        seed_count = len(set(seeds))

        def to_matrix(column: str) -> np.ndarray:
            """Return the values of `column` as a matrix (W, S), with a row for each w and a column for each seed."""
            return cells[column].to_numpy(float)[order].reshape(-1, seed_count)

        _, *later_objectives = objective.split_constraints()
        has_condition_gain = objective.constraint_name.partition(".")[0] in ("accuracy", "alignment")
        return cls(
            w=to_matrix("w")[:, 0],
            loss=objective.to_loss(to_matrix(objective.score_name)),
            gain=objective.to_gain(to_matrix(objective.constraint_name)),
            scale=scale,
            has_saturating_gain=has_condition_gain and not objective.at_most,
            has_exact_loss=objective.score_name in DISCRETE_METRICS,
            has_exact_gain=objective.constraint_name in DISCRETE_METRICS,
            later_curves=tuple(cls.from_cells(cells, later, scale) for later in later_objectives),
            later_min_gains=tuple(later.to_gain(later.limit) for later in later_objectives),
        )

    def replace_points(self, w: np.ndarray, loss: np.ndarray, gain: np.ndarray) -> Self:
        """Return curves with the same scale and flags, and the points `w` (V,), `loss` (V, S) and `gain` (V, S).

        `later_curves` are unchanged, so the caller must bring them to the same points with `map_later_curves`.
        """
        return replace(self, w=w, loss=loss, gain=gain)

    def map_later_curves(self, function: Callable[["Curves"], "Curves"]) -> Self:
        """Return a copy in which `function` is applied to each of `later_curves`."""
        return replace(self, later_curves=tuple(map(function, self.later_curves))) if self.later_curves else self

    def relax_later_constraints(self, slacks: Sequence[float]) -> Self:
        """Return a copy in which each of `later_min_gains` is lowered by the corresponding one of `slacks`."""
        return replace(self, later_min_gains=tuple(np.subtract(self.later_min_gains, slacks)))

    def replace_points_stepwise(self, w: np.ndarray, loss: np.ndarray, gain: np.ndarray) -> Self:
        """Return curves with the points `w` (V,), `loss` (V, S) and `gain` (V, S), without interpolating counts.

        If the loss or the gain is a count, its argument is ignored. At each `w` it takes the existing value there, or
        else the worse of the values at the two adjacent existing weights.
        """
        if self.has_exact_loss:
            loss = get_step_values(w, self.w, self.loss)
        if self.has_exact_gain:
            gain = -get_step_values(w, self.w, -self.gain)
        return self.replace_points(w, loss, gain)

    def resample(self, w: np.ndarray) -> Self:
        """Evaluate the curves at `w` (V,) by linear interpolation, which is accurate only if they are dense.

        Outside the range of `self.w`, the values are those at its nearest end. Counts are evaluated stepwise.
        """
        loss = np.column_stack([np.interp(w, self.w, seed_loss) for seed_loss in self.loss.T])
        gain = np.column_stack([np.interp(w, self.w, seed_gain) for seed_gain in self.gain.T])
        return self.replace_points_stepwise(w, loss, gain).map_later_curves(lambda later: later.resample(w))

    def shift_to_knots(self, knots: "Curves") -> Self:
        """Shift these dense curves of one seed so that they pass through `knots`, which are more precise.

        The offsets are linear in log w between the knots, and constant beyond them. They are added to the loss, and to
        the gain or, if it saturates, its logit. The loss stays between the dip bound of the lowest knot and the highest
        loss of either argument.
        """
        estimates = self.resample(knots.w)

        def interpolate_offsets(offsets: np.ndarray) -> np.ndarray:
            """Interpolate `offsets` (W, 1) from the weights of `knots` to those of these curves."""
            return np.interp(np.log(self.w), np.log(knots.w), offsets[:, 0])[:, None]

        loss = self.loss + interpolate_offsets(knots.loss - estimates.loss)
        loss = loss.clip(self.scale.get_dip_bound(knots.loss.min()), max(self.loss.max(), knots.loss.max()))
        if self.has_saturating_gain and _is_proportion(self.gain) and _is_proportion(knots.gain):
            logit_offsets = interpolate_offsets(_to_logit(knots.gain) - _to_logit(estimates.gain))
            gain = _from_logit(_to_logit(self.gain) + logit_offsets)
        else:
            gain = self.gain + interpolate_offsets(knots.gain - estimates.gain)

        later_curves = tuple(map(Curves.shift_to_knots, self.later_curves, knots.later_curves))
        return replace(self.replace_points_stepwise(self.w, loss, gain), later_curves=later_curves)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the points at which the boolean `mask` (W,) is True."""
        curves = self.replace_points(self.w[mask], self.loss[mask], self.gain[mask])
        return curves.map_later_curves(lambda later: later.select_rows(mask))

    def average_seeds(self) -> Self:
        """Return the arithmetic mean over seeds, as curves with S = 1."""
        return self._seed_mean

    @cached_property
    def _seed_mean(self) -> Self:
        """The result of `average_seeds`, which a ranking reads many times for each variant."""
        curves = self.replace_points(self.w, self.loss.mean(1, keepdims=True), self.gain.mean(1, keepdims=True))
        return curves.map_later_curves(Curves.average_seeds)

    @property
    def gain_tolerance(self) -> float:
        """The absolute tolerance for comparing `gain`, the constrained score, with its lower bound.

        It is `_RELATIVE_GAIN_TOLERANCE` times the maximum of `abs(gain)`, ignoring NaN.
        """
        return _RELATIVE_GAIN_TOLERANCE * np.fmax.reduce(np.abs(self.gain), None, initial=0)

    def compute_joint_gain(self, min_gain: float | None) -> tuple[np.ndarray, float | None, float]:
        """Reduce the first constraint, which requires `min_gain`, and any later ones to one, with `combine_gains`.

        Returns:
            The joint gain (W, S), its required value, and the absolute tolerance for comparing the two.
        """
        gains = [self.gain, *(later.gain for later in self.later_curves)]
        gain, min_gain = combine_gains(gains, [min_gain, *self.later_min_gains])
        return gain, min_gain, _RELATIVE_GAIN_TOLERANCE if self.later_curves else self.gain_tolerance

    def is_feasible(self, min_gain: float | None) -> bool:
        """Return whether the means over seeds reach `min_gain`, unless it is None, and all later limits at one w."""
        gain, min_gain, tolerance = self.average_seeds().compute_joint_gain(min_gain)
        return min_gain is None or bool((gain >= min_gain - tolerance).any())

    def find_optimum(self, min_gain: float | None) -> ConstrainedOptimum:
        """Find each seed's lowest loss within `min_gain` and all later limits, or else at its highest joint gain."""
        return find_constrained_optimum(self.loss, *self.compute_joint_gain(min_gain))

    def find_optimal_indices(self, min_gain: float | None) -> np.ndarray:
        """Return the row index (S,) of each seed's optimum subject to `min_gain`."""
        return self.find_optimum(min_gain).indices

    def find_optimal_losses(self, min_gain: float | None) -> np.ndarray:
        """Return the loss (S,) of each seed's optimum subject to `min_gain`."""
        return self.find_optimum(min_gain).losses

    def extrapolate(self) -> Self:
        """Extend the mean curves beyond both ends of the grid.

        The transformed loss and the gain, or the logarithm of a saturating gain, continue linearly in log w. Each
        extension covers one grid step or a factor of 1.5 in w, whichever is larger. The lower one stops at w = 1,
        below which there is no guidance.

        Returns:
            Curves with S = 1. A single point is not extended.
        """
        mean_curves = self.average_seeds()
        if len(self.w) < 2:
            return mean_curves

        mean_gain = self.gain.mean(1)
        if self.has_saturating_gain:
            mean_gain = np.log(mean_gain.clip(0) + _LOG_EPSILON)
        points = np.column_stack([np.log(self.w), self.scale.transform(self.loss.mean(1)), mean_gain])

        lower_points = _extend_line(points[0], points[1])
        lower_points = lower_points[lower_points[:, 0] >= 0][::-1]
        upper_points = _extend_line(points[-1], points[-2])
        log_w, transformed_loss, gain = np.concatenate([lower_points, points, upper_points]).T[..., None]

        loss = self.scale.inverse_transform(transformed_loss).clip(self.scale.min_loss)
        if self.has_saturating_gain:
            gain = np.exp(gain)
        w = np.exp(log_w[:, 0])
        # The original weights are restored, since exp(log(w)) may round to the other side of an exact score's step.
        w[len(lower_points) : len(lower_points) + len(self.w)] = self.w
        return mean_curves.replace_points_stepwise(w, loss, gain).map_later_curves(Curves.extrapolate)


def _extend_line(end_point: np.ndarray, inner_point: np.ndarray) -> np.ndarray:
    """Continue the line from `inner_point` beyond `end_point`. The first coordinate of each point is log w.

    It returns evenly spaced points, without `end_point`, that span the distance between the two arguments or a factor
    of 1.5 in w, whichever is larger.
    """
    step = end_point - inner_point
    step_count = max(1, math.log(_MIN_EXTRAPOLATION_FACTOR) / abs(step[0]))
    return np.linspace(end_point, end_point + step * step_count, _EXTRAPOLATION_POINT_COUNT)[1:]


def get_step_values(w: np.ndarray, known_w: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Evaluate a pessimistic step function: the known loss at a known w, and elsewhere the higher of the neighbours.

    Args:
        w: The weights to evaluate (V,).
        known_w: The sampled weights (W,), in ascending order.
        losses: The loss at each sampled weight (W, ...).

    Returns:
        The loss at each of `w` (V, ...).
    """
    lower_indices = np.searchsorted(known_w, w, "right") - 1
    upper_indices = np.searchsorted(known_w, w, "left")
    return np.maximum(losses.take(lower_indices, axis=0, mode="clip"), losses.take(upper_indices, axis=0, mode="clip"))


def interpolate_curves(knots: Curves) -> Curves:
    """Interpolate each seed's curves in log w: the loss by a bounded cubic spline, and the gain by PCHIP.

    Args:
        knots: The sampled points, whose weights must be positive.

    Returns:
        Dense curves through `knots` on the weights of `build_weight_lattice`, or `knots` if it has only one point.
    """
    if len(knots.w) < 2:
        return knots

    w = build_weight_lattice(knots.w)
    knot_x = np.log(knots.w)
    x = np.log(w)
    loss = _interpolate_loss(knot_x, knots.loss, x, knots.scale)
    gain = _interpolate_constraint(knot_x, knots.gain, x, knots.has_saturating_gain)
    return knots.replace_points_stepwise(w, loss, gain).map_later_curves(interpolate_curves)


def build_weight_lattice(w: np.ndarray) -> np.ndarray:
    """Return the sorted union of `w` and a dense logarithmic grid from its first to its last value."""
    return np.union1d(w, np.geomspace(w[0], w[-1], _LATTICE_POINT_COUNT))


def _interpolate_loss(knot_x: np.ndarray, loss: np.ndarray, x: np.ndarray, scale: LossScale) -> np.ndarray:
    """Interpolate `loss` (W, S) from `knot_x` (W,) to `x` (V,) with a not-a-knot cubic spline (de Boor 1978).

    A spline can have a minimum between knots, as FID does, but it oscillates next to an outlier. Between knots i and
    i + 1, with losses y and secant slopes m, it is therefore clipped to [min(b(x), y_i, y_{i+1}), max(y_i, y_{i+1})]:

        b(x) = max(y_i + m_{i−1} (x − x_i), y_{i+1} + m_{i+1} (x − x_{i+1}), dip_bound(min(y_i, y_{i+1})))

    The first two terms extend the adjacent secants, which bound any convex function from below. `_limit_dips` is
    applied before the clipping.
    """
    from scipy.interpolate import CubicSpline

    starts = np.searchsorted(knot_x[1:-1], x, "right")
    ends = starts + 1
    slopes = np.diff(loss, axis=0) / np.diff(knot_x)[:, None]
    # The first and the last segment have only one adjacent secant. np.fmax ignores the NaN that stands for the other.
    padded_slopes = np.pad(slopes, ((1, 1), (0, 0)), constant_values=np.nan)
    start_loss = loss.take(starts, axis=0)
    end_loss = loss.take(ends, axis=0)
    convex_bound = np.fmax(
        start_loss + padded_slopes.take(starts, axis=0) * (x - knot_x[starts])[:, None],
        end_loss + padded_slopes.take(ends + 1, axis=0) * (x - knot_x[ends])[:, None],
    )

    lower_knot_loss = np.minimum(start_loss, end_loss)
    higher_knot_loss = np.maximum(start_loss, end_loss)
    lower_bound = np.fmax(convex_bound, scale.get_dip_bound(lower_knot_loss)).clip(max=lower_knot_loss)
    spline_loss = _limit_dips(knot_x, loss, x, CubicSpline(knot_x, loss)(x))
    return spline_loss.clip(lower_bound, higher_knot_loss)


def _limit_dips(knot_x: np.ndarray, loss: np.ndarray, x: np.ndarray, spline_loss: np.ndarray) -> np.ndarray:
    """Limit the curvature of `spline_loss` (V, S) at `x` (V,) in each segment where it is lower than both knots.

    A spline carries the curvature of a steep fall into the next segment, and overshoots there. So a minimum between
    knots i and i + 1 needs support from both: with the second divided differences d of `loss` (W, S) at `knot_x` (W,),
    the result is at least the parabola

        y_i + m_i (x − x_i) − 1.5 max(0, min(d_i, d_{i+1})) (x − x_i) (x_{i+1} − x)

    The first and the last segment have only one d. The factor 1.5 leaves a curve of slowly varying curvature unchanged.
    """
    if len(knot_x) < 3:
        return spline_loss

    starts = np.searchsorted(knot_x[1:-1], x, "right")
    ends = starts + 1
    slopes = np.diff(loss, axis=0) / np.diff(knot_x)[:, None]
    curvatures = np.pad(np.diff(slopes, axis=0) / (knot_x[2:] - knot_x[:-2])[:, None], ((1, 1), (0, 0)), "edge")
    max_curvatures = _MAX_CURVATURE_RATIO * np.minimum(curvatures[:-1], curvatures[1:]).clip(0)
    mean_slopes = slopes[starts] - max_curvatures[starts] * (knot_x[ends] - x)[:, None]
    parabola = loss[starts] + mean_slopes * (x - knot_x[starts])[:, None]

    segment_minima = np.minimum.reduceat(spline_loss, np.searchsorted(x, knot_x[:-1]))
    has_dip = segment_minima < np.minimum(loss[:-1], loss[1:])
    return np.where(has_dip[starts], np.maximum(spline_loss, parabola), spline_loss)


def _interpolate_constraint(knot_x: np.ndarray, gain: np.ndarray, x: np.ndarray, is_saturating: bool) -> np.ndarray:
    """Interpolate `gain` (W, S) from `knot_x` (W,) to `x` (V,) with PCHIP (Fritsch and Butland 1984).

    PCHIP is monotone between knots, so it never overshoots. A saturating gain in [0, 1] is interpolated as
    logit(0.999 · gain + 0.0005), since the logit of an accuracy is nearly linear in log w. Knots at which any seed's
    gain is missing are skipped, and the result is NaN outside the range of the others.
    """
    from scipy.interpolate import PchipInterpolator

    is_complete = np.isfinite(gain).all(1)
    if is_complete.sum() < 2:
        is_at_knot = (x[:, None] == knot_x[is_complete]).any(1, keepdims=True)
        return np.where(is_at_knot, np.fmax.reduce(gain), np.nan)

    knot_x = knot_x[is_complete]
    gain = gain[is_complete]
    if not is_saturating or not _is_proportion(gain):
        return PchipInterpolator(knot_x, gain, extrapolate=False)(x)

    return _from_logit(PchipInterpolator(knot_x, _to_logit(gain), extrapolate=False)(x))


def _is_proportion(gain: np.ndarray) -> bool:
    """Return whether no value of `gain` is outside [0, 1] by more than a rounding error."""
    return not (np.abs(gain - 0.5) > 0.5 + _RELATIVE_GAIN_TOLERANCE).any()


def _to_logit(gain: np.ndarray) -> np.ndarray:
    """Return logit(0.999 · `gain` + 0.0005), which is finite for a gain in [0, 1]."""
    from scipy.special import logit

    return logit(_LOGIT_SCALE * gain + _LOGIT_OFFSET)


def _from_logit(logits: np.ndarray) -> np.ndarray:
    """Return the gains for which `_to_logit` gives `logits`."""
    from scipy.special import expit

    return (expit(logits) - _LOGIT_OFFSET) / _LOGIT_SCALE
