"""The noise margin of each variant's gap to the best, from the variance over seeds or from per-sample values."""

import math

import numpy as np

from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.scale import LossScale
from cfg_core.analysis.variant_result import GapNoise, VariantResult
from cfg_core.evaluation.intervals import compute_hsu_margins, compute_hsu_quantile, fit_variant_means

_ASYMPTOTIC_DEGREES_OF_FREEDOM = 10_000  # A variance from per-sample values is treated as known.


def estimate_seed_noise(
    transformed_losses: np.ndarray, training_ids: np.ndarray, min_deviation: float, analysis_count: int
) -> list[GapNoise | None]:
    """Estimate the noise of each variant's gap to the first variant, from the variance over seeds.

    With n seeds for each variant, the margin is d · σ̂ · √(2 / n) (Hsu 1996). σ̂ is the residual deviation of the fit
    loss = variant + seed, and d is the quantile of `compute_hsu_quantile`.

    Variants that sample the same models share their training noise, so they are not independent replicates.
    Between different models, the margin is also estimated from one variant per training id, and the wider applies.

    Args:
        transformed_losses: The transformed optimal losses (variants, seeds), in which NaN marks a missing seed.
        training_ids: Ids (variants,) that are equal for variants that sample the same models.
        min_deviation: The lower bound of σ̂.
        analysis_count: The number of rankings among which the 5% error rate is divided.

    Returns:
        The noise of each variant, or None where there are no replicates.
    """
    _, representative_indices, group_indices = np.unique(training_ids, return_index=True, return_inverse=True)
    pooled_noises = _fit_noise(transformed_losses, 0, min_deviation, analysis_count)
    if len(representative_indices) == len(training_ids):
        return pooled_noises

    best_group = group_indices[0]
    group_noises = _fit_noise(transformed_losses[representative_indices], best_group, min_deviation, analysis_count)
    noises: list[GapNoise | None] = []
    for pooled_noise, group in zip(pooled_noises, group_indices, strict=True):
        group_noise = pooled_noise if group == best_group else group_noises[group]
        if pooled_noise and group_noise:
            noises.append(max(pooled_noise, group_noise, key=lambda noise: noise.margin))
        else:
            noises.append(None)
    return noises


def _fit_noise(
    transformed_losses: np.ndarray, best_index: int, min_deviation: float, analysis_count: int
) -> list[GapNoise | None]:
    """Fit loss = variant + seed, and return the noise of each variant's gap to the variant at `best_index`.

    `transformed_losses` has the shape (variants, seeds). `min_deviation` is the lower bound of the residual standard
    deviation, and the 5% error rate is divided among `analysis_count` rankings. Every entry is None if the fit has no
    residual degrees of freedom.
    """
    variant_count = len(transformed_losses)
    fit = fit_variant_means(transformed_losses)
    if not fit.degrees_of_freedom:
        return [None] * variant_count

    margins = compute_hsu_margins(fit, min_deviation, analysis_count)[best_index]
    comparison_count = max(1, variant_count - 1)
    return [GapNoise(float(margin), fit.degrees_of_freedom, comparison_count, analysis_count) for margin in margins]


def estimate_difference_noise(
    losses: np.ndarray, scale: LossScale, min_deviation: float, test_count: int
) -> GapNoise | None:
    """Estimate the noise of a log-ratio gap from a t-test of the difference, which is stable if one loss is near 0.

    The one-sided margin of the difference Δ is t(1 − 0.05 / test_count) · SE(Δ), with Bonferroni's correction. It is
    converted to `scale` by the factor gap / Δ, so the gap exceeds the result exactly if Δ is significant.

    Args:
        losses: The optimal losses (2, seeds) of the best variant and a competitor, in which NaN marks a missing seed.
        scale: The loss scale.
        min_deviation: The lower bound of the standard deviation of one loss.
        test_count: The number of tests among which the 5% error rate is divided.

    Returns:
        The noise, or None if there are no replicates or Δ is not positive.
    """
    fit = fit_variant_means(losses)
    difference = fit.means[1] - fit.means[0]
    if not fit.degrees_of_freedom or difference <= 0:
        return None

    best_loss, competitor_loss = (scale.compute_mean(row[~np.isnan(row)]) for row in losses)
    difference_margin = compute_hsu_margins(fit, min_deviation, test_count)[0, 1]
    margin = float(difference_margin / difference * scale.compute_gap(best_loss, competitor_loss))
    return GapNoise(margin, fit.degrees_of_freedom, comparison_count=1, analysis_count=test_count)


def estimate_sampling_noise(
    competitor: VariantResult, best: VariantResult, inputs: RankingInputs, competitor_count: int
) -> GapNoise | None:
    """Estimate the noise of a gap from per-sample values, for variants that have one seed and no training noise.

    One seed cannot rank trained models. It can rank external models, or samplers of one model, since their samples
    are paired by their initial noise. The margin is d · √(e² + g_competitor² + g_best²). Here d is the quantile of
    `compute_hsu_quantile`, e is the paired standard error of the gap at the sampled weights nearest to the optima, and
    g is the error in a variant's optimum that noise in its gain causes.

    Args:
        competitor: The variant to test.
        best: The best variant.
        inputs: The ranking's inputs, which provide `estimate_paired_error`.
        competitor_count: The number of variants that are compared with the best.

    Returns:
        The noise, or None if the objective score has no per-sample values or too few.
    """
    score_name = inputs.objective.score_name
    competitor_cell = competitor.nearest_cells.iloc[0]
    best_cell = best.nearest_cells.iloc[0]
    if inputs.estimate_paired_error is None or (score_name == "fid" and math.isnan(competitor_cell.fid_low)):
        return None
    score_error = inputs.estimate_paired_error(competitor_cell, best_cell)
    if math.isnan(score_error):
        return None
    if inputs.score_ranges[score_name] == (0, 1) and best_cell["count"] > 0:
        # Proportions that agree on every sample may still differ (Agresti and Min 2005).
        score_error = math.hypot(score_error, 1 / best_cell["count"])

    best_loss = inputs.objective.to_loss(best_cell[score_name])
    competitor_loss = inputs.objective.to_loss(competitor_cell[score_name])
    gap_error = score_error / best.scale.get_gap_unit(best_loss, competitor_loss)
    total_error = math.hypot(gap_error, _propagate_gain_error(competitor), _propagate_gain_error(best))
    margin = compute_hsu_quantile(competitor_count, _ASYMPTOTIC_DEGREES_OF_FREEDOM) * total_error
    return GapNoise(margin, _ASYMPTOTIC_DEGREES_OF_FREEDOM, competitor_count)


def _propagate_gain_error(result: VariantResult) -> float:
    """Return half the change in the transformed optimum when each limit moves by ± its gain's standard error."""
    strict_optimum = result.compute_transformed_optimum(result.curves, z=-1)
    relaxed_optimum = result.compute_transformed_optimum(result.curves, z=1)
    return (strict_optimum - relaxed_optimum) / 2
