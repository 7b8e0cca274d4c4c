"""The error that a finite grid of w causes in the gap between two variants. All values are on the loss scale."""

import math

import numpy as np

from cfg_core.analysis.interpolation import interpolate_curves
from cfg_core.analysis.variant_result import VariantResult
from cfg_core.evaluation.intervals import Z_95

# These fractions are empirical. They cover the interpolation error on real curves, and in the simulations of
# tests/analysis/test_error_rates.py.
_LEAVE_ONE_OUT_FRACTION = 0.5
_STEP_FRACTION_BY_KNOT_COUNT = {2: 0.5, 3: 0.2}
_LEAVE_ONE_OUT_KNOT_COUNT = 3

# The key is the w of an omitted knot, or the variant's name for an error that no other variant shares.
InterpolationErrors = dict[str | float, float]


def estimate_interpolation_errors(result: VariantResult) -> InterpolationErrors:
    """Estimate the interpolation error of a variant's transformed optimum by leaving out one knot at a time.

    For each of the three interior knots nearest to `best_w`, the error is (optimum without the knot − optimum) / 2.
    Similar curves on the same grid have similar errors, so these are keyed by w and only their differences count.

    Returns:
        Those errors, and `unsampled_improvement` under the variant's name. With only two or three knots none can be
        omitted, and the only entry is at least 0.5 or 0.2 times the largest step in transformed loss between knots.
    """
    support_points = result.support_points
    step_fraction = _STEP_FRACTION_BY_KNOT_COUNT.get(len(support_points.w))
    if step_fraction:
        step_error = step_fraction * _compute_loss_steps(result).max()
        return {result.variant_name: max(result.unsampled_improvement, step_error)}

    errors: InterpolationErrors = {result.variant_name: result.unsampled_improvement}
    optimum = result.compute_transformed_optimum(result.curves)
    interior_weights = sorted(support_points.w[1:-1], key=lambda w: abs(math.log(w / result.best_w)))
    for w in interior_weights[:_LEAVE_ONE_OUT_KNOT_COUNT]:
        curves = result.interpolate_support_points(support_points.select_rows(support_points.w != w))
        errors[w] = _LEAVE_ONE_OUT_FRACTION * (result.compute_transformed_optimum(curves) - optimum)
    return errors


def estimate_interpolation_margin(
    competitor: VariantResult, best: VariantResult, best_errors: InterpolationErrors
) -> float:
    """Estimate the largest gap between two variants that interpolation error explains.

    The margin is the maximum of three terms:

    - The largest |competitor_errors[k] − best_errors[k]| over all keys k, where a missing error is 0.
    - Half of the best variant's last loss step, times the fraction of its seeds that never reach `min_gain`. The
      optimum of such a seed is at the end of the grid, and so its loss is underestimated.
    - How much further the spline lowers the best variant's optimum than the competitor's, if that exceeds the gap. The
      lead then disappears under linear interpolation, and so depends on the spline alone.

    Args:
        competitor: The variant to test, whose `gap` must be set.
        best: The best variant.
        best_errors: The result of `estimate_interpolation_errors(best)`.
    """
    competitor_errors = estimate_interpolation_errors(competitor)
    margins = [abs(competitor_errors.get(key, 0) - best_errors.get(key, 0)) for key in competitor_errors | best_errors]

    gain, min_gain, tolerance = best.curves.compute_joint_gain(best.min_gain)
    if min_gain is not None:
        is_seed_infeasible = np.fmax.reduce(gain) < min_gain - tolerance
        is_increasing = best.find_tightest_constraint(best.best_w).is_gain_increasing(best.best_w)
        steps = _compute_loss_steps(best)
        # A slice is used because a single knot has no steps.
        last_step = steps[-1:] if is_increasing else steps[:1]
        margins.append(is_seed_infeasible.mean() * last_step.sum() / 2)

    extra_dip = _compute_spline_dip(best) - _compute_spline_dip(competitor)
    margins.append(extra_dip if extra_dip > competitor.gap else 0)
    return max(margins)


def estimate_extrapolation_improvement(result: VariantResult) -> float:
    """Estimate how much lower the transformed optimum could be slightly beyond the ends of the grid.

    The curves are extended by `Curves.extrapolate`. For an infeasible variant, each limit is also relaxed by 1.96
    standard errors of its gain.

    Returns:
        max(0, optimum − extrapolated optimum), or −∞ if the extrapolated curves are still infeasible. It is 0 for a
        guided variant with a single w, which has no slope.
    """
    if len(result.support_points.w) == 1 and not result.is_baseline:
        return 0  # A single point has no slope to extrapolate.

    grid_points = result.curves.resample(result.support_points.w)
    extrapolated_curves = grid_points.extrapolate()
    z = 0 if result.is_feasible else Z_95
    relaxed_curves, min_gain = result.relax_constraints(extrapolated_curves, z)
    if not relaxed_curves.is_feasible(min_gain):
        return -math.inf

    optimum = result.compute_transformed_optimum(grid_points if result.is_feasible else result.curves)
    return max(0, optimum - result.compute_transformed_optimum(extrapolated_curves, z))


def estimate_grid_penalty(competitor: VariantResult, best: VariantResult) -> float:
    """Estimate how much worse `best` would be if it had been sampled only at the weights of `competitor`.

    Returns:
        max(0, optimum of `best` on the competitor's grid − optimum of `best`). It is 0 if the grids are equal or
        disjoint, or if the competitor is a baseline or has low-fidelity cells.
    """
    w = competitor.knots.w
    w = w[(w >= best.curves.w[0]) & (w <= best.curves.w[-1])]
    if competitor.is_baseline or not competitor.is_grid or not len(w) or np.array_equal(w, best.knots.w):
        return 0

    restricted_curves = interpolate_curves(best.curves.resample(w))
    return max(0, best.compute_transformed_optimum(restricted_curves) - best.compute_transformed_optimum(best.curves))


def _compute_loss_steps(result: VariantResult) -> np.ndarray:
    """Compute the absolute change in transformed mean loss between consecutive support points."""
    return np.abs(np.diff(result.scale.transform(result.support_points.loss.mean(1))))


def _compute_spline_dip(result: VariantResult) -> float:
    """Compute how far the spline's transformed optimum lies below that of linear interpolation between the knots."""
    linear_curves = result.knots.resample(result.curves.w)
    return result.compute_transformed_optimum(linear_curves) - result.compute_transformed_optimum(result.curves)
