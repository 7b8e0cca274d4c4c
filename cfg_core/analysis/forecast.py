"""A Monte Carlo forecast of the number of seeds or samples that would resolve a ranking's ties.

A few seeds estimate both the gaps and the variance poorly. The forecast therefore draws both from their posterior,
simulates the additional data, and applies the ranking's decision rule to each draw.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.sequential import get_interim_seed_counts, is_within_tolerance
from cfg_core.analysis.variant_result import GapNoise, Outcome, VariantResult

MAX_ADDED_SEEDS = 50
MAX_COUNT_FACTOR = 64
_ADDED_SEED_COUNTS = (*range(1, 13), 14, 16, 18, 20, 23, 26, 30, 35, 40, 45, MAX_ADDED_SEEDS)
_COUNT_FACTORS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MAX_COUNT_FACTOR)
_MIN_SUCCESS_RATE = 0.8
_DRAW_COUNT = 2000
_PRIOR_DEGREES_OF_FREEDOM = 2


class _PosteriorDraws(NamedTuple):
    """D posterior draws for V variants.

    Attributes:
        variance_ratios: The true variance divided by the measured variance (D, 1).
        true_gaps: The true mean of each variant, relative to the measured mean of the best (D, V).
        standard_normals: The noise of the additional data (D, V).
    """

    variance_ratios: np.ndarray
    true_gaps: np.ndarray
    standard_normals: np.ndarray


@dataclass(frozen=True)
class _RankingSummary:
    """The statistics of V compared variants, best first, on the loss scale.

    Attributes:
        gaps: The measured gaps to the best (V,).
        standard_errors: The standard errors of those gaps (V,). That of one variant's mean is smaller by √2.
        interpolation_margins: The part of each margin that more data does not reduce (V,).
        noise: The noise of the unresolved tie with the widest margin.
        tolerance: The tolerance, as a gap.
        is_sequential: Whether the study adds seeds until it is decided.
    """

    gaps: np.ndarray
    standard_errors: np.ndarray
    interpolation_margins: np.ndarray
    noise: GapNoise
    tolerance: float
    is_sequential: bool

    def draw_posterior(self, generator: np.random.Generator, variance_scale: float = 1) -> _PosteriorDraws:
        """Draw `_DRAW_COUNT` posterior samples of the true variance and the true gaps, and noise for added data.

        The variance is σ² = `variance_scale` · s² ν / χ²_ν, for the measured s² with ν degrees of freedom. Given σ²,
        the true gaps are normal around the measured gaps.
        """
        degrees_of_freedom = self.noise.degrees_of_freedom
        chi_squares = generator.chisquare(degrees_of_freedom, (_DRAW_COUNT, 1))
        variance_ratios = variance_scale * degrees_of_freedom / chi_squares
        posterior_normals, data_normals = generator.standard_normal((2, _DRAW_COUNT, len(self.gaps)))
        true_gaps = self.gaps + np.sqrt(variance_ratios / 2) * self.standard_errors * posterior_normals
        return _PosteriorDraws(variance_ratios, true_gaps, data_normals)

    def simulate_gaps(self, draws: _PosteriorDraws, factor: float) -> np.ndarray:
        """Simulate the gaps (D, V) for `factor` times the data: (measured + (factor − 1) · added) / factor."""
        deviations = np.sqrt(draws.variance_ratios / 2 / (factor - 1)) * self.standard_errors
        added_gaps = draws.true_gaps + deviations * draws.standard_normals
        return (self.gaps + (factor - 1) * added_gaps) / factor

    def compute_success_rate(self, gaps: np.ndarray, standard_errors: np.ndarray, quantile: float) -> float:
        """Return the fraction of draws of `gaps` (D, V) and `standard_errors` (D, V) that leave no unresolved tie."""
        draw_indices = np.arange(len(gaps))
        best_indices = gaps.argmin(1)
        gaps_to_best = gaps - gaps[draw_indices, best_indices, None]

        noise_margins = quantile * np.maximum(standard_errors, standard_errors[draw_indices, best_indices, None])
        interpolation_margins = np.maximum(self.interpolation_margins, self.interpolation_margins[best_indices, None])
        margins = np.hypot(noise_margins, interpolation_margins)

        is_resolved = gaps_to_best > margins
        is_resolved |= is_within_tolerance(gaps_to_best, margins, self.tolerance, self.is_sequential)
        is_resolved[draw_indices, best_indices] = True
        return float(is_resolved.all(1).mean())


def forecast_seed_count(
    results: list[VariantResult], unresolved_ties: list[VariantResult], inputs: RankingInputs
) -> int | None:
    """Find the smallest total number of seeds that resolves every tie in 80% of the posterior draws.

    Args:
        results: The ranking, best first.
        unresolved_ties: Its ties that are not shown to be within the tolerance.
        inputs: The inputs from which it was computed.

    Returns:
        The seed count, or None if `MAX_ADDED_SEEDS` more are too few. Only `_ADDED_SEED_COUNTS` are tried.
    """
    summary = _summarize_ranking(results, unresolved_ties, inputs)
    noise = summary.noise
    best_seed_count = len(results[0].seeds)
    seed_count = min(best_seed_count, *(len(tie.seeds) for tie in unresolved_ties))

    # A small forecast most often comes from seeds that agree by chance. A low variance is therefore pooled with a prior
    # in which the standard deviation of one seed's gap equals the tolerance. The prior never lowers the variance.
    prior_ratio = max(1, summary.tolerance**2 / (seed_count * noise.standard_error**2))
    pooled_squares = noise.degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM * prior_ratio
    variance_scale = pooled_squares / (noise.degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM)
    generator = np.random.default_rng(0)
    draws = summary.draw_posterior(generator, variance_scale)

    for added_seed_count in _ADDED_SEED_COUNTS:
        total_seed_count = best_seed_count + added_seed_count

        # The residual sum of squares keeps its measured part, and gains a degree of freedom for each added seed and
        # comparison. It is in units of the measured variance.
        added_degrees = noise.comparison_count * (total_seed_count - seed_count)
        added_squares = draws.variance_ratios * generator.chisquare(added_degrees, (_DRAW_COUNT, 1))
        degrees_of_freedom = noise.degrees_of_freedom + added_degrees
        variance_ratios = (noise.degrees_of_freedom + added_squares) / degrees_of_freedom
        standard_errors = summary.standard_errors * np.sqrt(variance_ratios * seed_count / total_seed_count)

        analysis_count = noise.analysis_count
        if inputs.max_seed_count:
            analysis_count = len(get_interim_seed_counts(max(total_seed_count, inputs.max_seed_count)))
        quantile = replace(noise, degrees_of_freedom=degrees_of_freedom, analysis_count=analysis_count).quantile

        gaps = summary.simulate_gaps(draws, total_seed_count / seed_count)
        if summary.compute_success_rate(gaps, standard_errors, quantile) >= _MIN_SUCCESS_RATE:
            return total_seed_count
    return None


def forecast_sample_count(
    results: list[VariantResult], unresolved_ties: list[VariantResult], inputs: RankingInputs
) -> int | None:
    """Find the smallest sample count that resolves every tie of external models in 80% of the posterior draws.

    Args:
        results: The ranking, best first.
        unresolved_ties: Its ties that are not shown to be within the tolerance.
        inputs: The inputs from which it was computed.

    Returns:
        The number of samples per cell, which is the current number times one of `_COUNT_FACTORS`. It is None if no
        factor suffices, or if the objective is KID and the best KID is within noise of 0.
    """
    best = results[0]
    summary = _summarize_ranking(results, unresolved_ties, inputs)
    noise = summary.noise
    if inputs.objective.score_name == "kid":
        absolute_margin = best.scale.shift_loss(best.optimal_loss, noise.margin) - best.optimal_loss
        if absolute_margin >= best.optimal_loss:
            return None  # A KID within noise of 0 may shrink as fast as its error does, and the tolerance with it.

    generator = np.random.default_rng(0)
    draws = summary.draw_posterior(generator)
    chi_squares = generator.chisquare(noise.degrees_of_freedom, (_DRAW_COUNT, 1))
    measured_variance_ratios = draws.variance_ratios * chi_squares / noise.degrees_of_freedom
    bias_fraction = _estimate_fid_bias_fraction(best, inputs)

    for factor in _COUNT_FACTORS:
        # FID's bias falls as 1 / count and its standard error follows √(FID / count), so its relative error falls
        # more slowly than 1 / √count, and not at all if FID is entirely bias.
        fid_ratio = 1 - bias_fraction + bias_fraction / factor
        standard_errors = summary.standard_errors * np.sqrt(measured_variance_ratios / (factor * fid_ratio))
        gap_errors = summary.simulate_gaps(draws, factor) - draws.true_gaps
        gaps = draws.true_gaps + gap_errors / math.sqrt(fid_ratio)
        if summary.compute_success_rate(gaps, standard_errors, noise.quantile) >= _MIN_SUCCESS_RATE:
            return factor * int(best.cells["count"].iloc[0])
    return None


def _summarize_ranking(
    results: list[VariantResult], unresolved_ties: list[VariantResult], inputs: RankingInputs
) -> _RankingSummary:
    """Collect the gaps, standard errors and margins from which the forecast simulates additional data.

    The summary covers the best variant and its tested ties and, unless the study is sequential, the variants that are
    significantly worse. `results` is the ranking, best first, and `unresolved_ties` must not be empty.
    """
    is_sequential = bool(inputs.max_seed_count)
    # A sequential study adds no seeds to a variant that it has ruled out.
    outcomes = (Outcome.TIE,) if is_sequential else (Outcome.TIE, Outcome.BEHIND)
    competitors = [result for result in results if result.noise and result.outcome in outcomes]
    standard_errors = [competitor.noise.standard_error for competitor in competitors if competitor.noise]
    # The best variant has no gap, so it is assigned the smallest standard error of any tie.
    best_error = min(tie.noise.standard_error for tie in competitors if tie.noise and tie.outcome is Outcome.TIE)

    return _RankingSummary(
        gaps=np.array([0, *(competitor.gap for competitor in competitors)]),
        standard_errors=np.array([best_error, *standard_errors]),
        interpolation_margins=np.array([0, *(competitor.interpolation_margin for competitor in competitors)]),
        noise=max((tie.noise for tie in unresolved_ties if tie.noise), key=lambda noise: noise.margin),
        tolerance=results[0].scale.relative_to_gap(inputs.tolerance),
        is_sequential=is_sequential,
    )


def _estimate_fid_bias_fraction(best: VariantResult, inputs: RankingInputs) -> float:
    """Estimate the fraction of the best FID that is small-sample bias, from the FID of held-out real data.

    That FID is entirely bias, which is proportional to 1 / count. The result is 0 for any other objective score.
    """
    floor = inputs.floors.get(inputs.feature_spaces[0])
    if inputs.objective.score_name != "fid" or best.scale.sign <= 0 or not floor:
        return 0
    bias = floor["fid"] * floor["count"] / best.cells["count"].iloc[0]
    return min(1, bias / best.optimal_loss)
