"""The ranking of variants by their constrained optimum, and the ranking test of which could be the best."""

import math
from collections.abc import Collection
from functools import cache

import numpy as np
import pandas as pd

from cfg_core.analysis.copying import find_copying_variants
from cfg_core.analysis.grid_error import (
    estimate_extrapolation_improvement,
    estimate_grid_penalty,
    estimate_interpolation_errors,
    estimate_interpolation_margin,
)
from cfg_core.analysis.ignored_conditions import find_variants_at_chance
from cfg_core.analysis.margins import estimate_difference_noise, estimate_sampling_noise, estimate_seed_noise
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import (
    GapNoise,
    Outcome,
    VariantResult,
    build_variant_results,
)
from cfg_core.evaluation.intervals import fit_variant_means

# Variants with these outcomes cannot win. They sort after all others, in this order.
_INELIGIBLE_SORT_ORDER = {Outcome.NO_CURVE: 1, Outcome.COPYING: 2, Outcome.UNCONDITIONAL: 3}
_MAX_ROUNDED_DECIMALS = 6
_UNROUNDED_RELATIVE_RESOLUTION = 1e-12
_PROPORTION_RESOLUTION = 0.01  # Proportions that are all exactly 0 or 1 were not rounded to integers.
_TIE_TOLERANCE = 1e-12
_EXACT_GAP_TOLERANCE = 1e-9
_FRONTIER_LEVEL_COUNT = 5
_FRONTIER_LEVEL_RESOLUTIONS = {"accuracy": 1e-3, "alignment": 0.1, "inception_score": 0.1}


def rank_variants(
    inputs: RankingInputs, feature_space: str, excluded_names: Collection[str] = (), analysis_count: int = 1
) -> list[VariantResult]:
    """Rank the variants by their constrained optimum, and test whether each is significantly worse than the best.

    `_run_ranking_test` runs the statistical test of significance. Losses that are exact counts are compared directly.

    Args:
        inputs: The cells and the objective.
        feature_space: The label of the feature space whose scores are ranked.
        excluded_names: The names of variants to omit. Their losses still affect the loss scale.
        analysis_count: The number of rankings among which the 5% risk of ruling out the true best is divided.

    Returns:
        The results in the order of `get_sort_key`, with their outcomes. Gaps and margins are set only if an eligible
        variant is feasible, and only for the eligible variants that are feasible or could be at a w outside their grid.
    """
    results = [
        result
        for result in _build_results_with_copying_outcomes(inputs, feature_space)
        if result.variant_name not in excluded_names
    ]
    for result in results:
        result.optimal_loss = result.compute_optimal_loss(result.min_gain)
    _assign_preliminary_outcomes(results, inputs)

    results.sort(key=get_sort_key)
    if results and results[0].outcome is Outcome.UNTESTED:
        candidates = [result for result in results if result.outcome in (Outcome.UNTESTED, Outcome.GRID_LIMITED)]
        if all(candidate.is_exact for candidate in candidates):
            _compare_exact_losses(candidates)
        else:
            _run_ranking_test(candidates, inputs, analysis_count)
    return sorted(results, key=get_sort_key)


def get_sort_key(result: VariantResult) -> tuple[int, bool, float, float, str]:
    """Return the key that sorts results from best to worst.

    Feasible variants come first, by optimal loss. Infeasible variants follow, by their highest gain, and then those
    with the outcomes `NO_CURVE`, `COPYING` and `UNCONDITIONAL`. Values are rounded and the key ends with the name, so
    the order of the cells has no effect.
    """
    ineligibility = _INELIGIBLE_SORT_ORDER.get(result.outcome, 0)
    loss_key = round(result.optimal_loss / result.scale.unit, 9)
    gain, _, _ = result.knots.average_seeds().compute_joint_gain(result.min_gain)
    max_gain = np.nan_to_num(np.fmax.reduce(gain[:, 0]))
    gain_key = -float(f"{max_gain:.12g}")
    if result.is_feasible:
        return ineligibility, False, loss_key, gain_key, result.variant_name
    return ineligibility, True, gain_key, loss_key, result.variant_name


def _build_results_with_copying_outcomes(inputs: RankingInputs, feature_space: str) -> list[VariantResult]:
    """Build an unranked result for each variant, and mark those that copy their training data as `COPYING`.

    None is marked if the objective permits copying. The loss scale of the other variants excludes the marked ones.
    """
    results = build_variant_results(inputs, feature_space)
    copying_results = find_copying_variants(inputs, results) if inputs.objective.excludes_copying else []
    for result in copying_results:
        result.outcome = Outcome.COPYING

    if 0 < len(copying_results) < len(results):
        # A copying variant's distance is near 0, and must not determine the loss scale of the others.
        copying_names = [result.variant_name for result in copying_results]
        return build_variant_results(inputs, feature_space, copying_names) + copying_results
    return results


def _assign_preliminary_outcomes(results: list[VariantResult], inputs: RankingInputs) -> None:
    """Set in place each variant's `outcome` as far as it is known before the ranking test.

    It is `NO_CURVE` for a guided variant with one w if another variant has several. Otherwise it is `UNTESTED` if the
    variant satisfies the constraint, `GRID_LIMITED` if it could do so slightly beyond its grid of w, and `INFEASIBLE`
    if not. A `COPYING` outcome is unchanged, and a variant that ignores its condition keeps the default,
    `UNCONDITIONAL`.
    """
    names_at_chance = find_variants_at_chance(results, inputs)
    conditional_results = [result for result in results if result.variant_name not in names_at_chance]
    eligible_results = [
        result for result in conditional_results if result.outcome is not Outcome.COPYING and result.knots.w[0] > 0
    ]
    has_curves = any(len(result.support_points.w) > 1 for result in eligible_results)
    for result in eligible_results:
        if has_curves and len(result.support_points.w) == 1 and not result.is_baseline:
            result.outcome = Outcome.NO_CURVE
        elif result.is_feasible:
            result.outcome = Outcome.UNTESTED
        elif estimate_extrapolation_improvement(result) >= 0:
            result.outcome = Outcome.GRID_LIMITED
        else:
            result.outcome = Outcome.INFEASIBLE


def _compare_exact_losses(candidates: list[VariantResult]) -> None:
    """Set the gaps and outcomes of sorted `candidates` whose losses are counts, which have no margins."""
    best, *competitors = candidates
    best.outcome = Outcome.BEST
    best.gap = 0.0
    for competitor in competitors:
        competitor.gap = best.scale.compute_gap(best.optimal_loss, competitor.optimal_loss)
        if competitor.is_feasible and competitor.gap == 0:
            competitor.outcome = Outcome.TIE
        elif _estimate_optimistic_gap(competitor, best) <= _EXACT_GAP_TOLERANCE:
            competitor.outcome = Outcome.GRID_LIMITED
        else:
            competitor.outcome = Outcome.BEHIND if competitor.is_feasible else Outcome.INFEASIBLE


def _run_ranking_test(candidates: list[VariantResult], inputs: RankingInputs, analysis_count: int) -> None:
    """Run the ranking test, the statistical test of the significance of each variant's gap to the best.

    The method is one-sided multiple comparisons with the best at 95% confidence (Hsu 1996).
    The observation y_ij is the transformed optimal loss of variant i with seed j, and the model is
    y_ij = μ_i + seed_j + ε_ij with ε_ij ~ N(0, σ²). Variant i ties with the best variant b if

        μ̂_i − μ̂_b <= √(noise_margin² + interpolation_margin²),   noise_margin = d · SE(μ̂_i − μ̂_b),

    where d is the one-sided quantile of Dunnett (1955), from `compute_hsu_quantile`.

    A far worse variant is often unstable too, and would inflate the pooled σ. The variants are therefore grouped into
    tiers of a factor of 2 in loss, and a variant is never tested with the variance of a worse tier. It gets the
    narrowest margin from joining any prefix of the tiers up to its own, so that a higher loss never widens its margin.
    Beyond the first tier a test of the untransformed difference also applies, since a best loss near 0 has a noisy
    logarithm.

    Args:
        candidates: The variants that could be the best, sorted by `get_sort_key`. Their `optimal_loss`, `gap`, `noise`,
            `interpolation_margin` and `outcome` are set in place.
        inputs: The cells and the objective.
        analysis_count: The number of rankings among which the 5% error rate is divided.
    """
    scale = candidates[0].scale
    competitor_count = len(candidates) - 1
    training_ids = np.array([candidate.get_training_id(inputs) for candidate in candidates])
    losses = _build_seed_loss_matrix(candidates)
    transformed_losses = scale.transform(losses)
    means = np.nanmean(transformed_losses, 1)
    tiers = np.ceil((means - means[0]) / math.log(2)).clip(1)

    # If variants have different seeds, the seed effects are removed from the losses of the first tier.
    first_tier = np.flatnonzero(tiers == 1)
    adjusted_means = fit_variant_means(transformed_losses[first_tier]).means
    for index, adjusted_mean in zip(first_tier.tolist(), adjusted_means, strict=True):
        adjusted_loss = scale.shift_loss(candidates[index].optimal_loss, adjusted_mean - means[index])
        candidates[index].optimal_loss = max(scale.min_loss, adjusted_loss)

    best = min(candidates, key=get_sort_key)
    best_index = candidates.index(best)
    best_errors = estimate_interpolation_errors(best)

    # Rounded losses can agree exactly by chance, so σ is at least the deviation of a uniform rounding error.
    resolution = _infer_loss_resolution(candidates, inputs)
    rounding_deviation = resolution / math.sqrt(12)
    min_deviation = rounding_deviation / max(scale.get_reference_magnitude(best.optimal_loss), resolution / 2)

    @cache
    def estimate_group_noise(group: tuple[int, ...]) -> dict[int, GapNoise | None]:
        """Estimate the noise of each gap, by candidate index, from only the best variant and those in `group`."""
        indices = [best_index, *(index for index in group if index != best_index)]
        noises = estimate_seed_noise(transformed_losses[indices], training_ids[indices], min_deviation, analysis_count)
        return dict(zip(indices, noises, strict=True))

    for index, competitor in enumerate(candidates):
        if competitor is best:
            continue

        noises = []
        for tier in np.unique(tiers[tiers <= tiers[index]]):
            group = sorted({index, *np.flatnonzero(tiers <= tier).tolist()})
            noises.append(estimate_group_noise(tuple(group))[index])
        if tiers[index] > 1 and scale.sign:
            test_count = analysis_count * competitor_count
            noises.append(estimate_difference_noise(losses[[best_index, index]], scale, rounding_deviation, test_count))
        competitor.noise = min(filter(None, noises), key=lambda noise: noise.margin, default=None)
        if competitor.noise is None and training_ids[index] == training_ids[best_index]:
            competitor.noise = estimate_sampling_noise(competitor, best, inputs, competitor_count)

        competitor.gap = scale.compute_gap(best.optimal_loss, competitor.optimal_loss)
        competitor.interpolation_margin = estimate_interpolation_margin(competitor, best, best_errors)
        competitor.outcome = _classify_outcome(competitor, best)

    best.outcome = Outcome.BEST
    best.gap = 0.0


def _build_seed_loss_matrix(results: list[VariantResult]) -> np.ndarray:
    """Return the optimal loss (variants, seeds) of each variant with each seed, or NaN if it lacks that seed.

    Seeds that share a source are averaged into one entry, which is paired with the seed of that source.
    """
    rows = []
    for result in results:
        seed_losses = result.curves.find_optimal_losses(result.min_gain)
        row = dict(zip(result.independent_seeds, seed_losses, strict=True))
        if result.has_shared_source:
            row = {
                seed: result.scale.compute_mean(seed_losses[np.array(result.independent_seeds) == seed]) for seed in row
            }
        rows.append(row)
    return pd.DataFrame(rows).to_numpy(float)


def _infer_loss_resolution(results: list[VariantResult], inputs: RankingInputs) -> float:
    """Return the value of the last decimal digit of the sampled losses, or a negligible value if they are unrounded."""
    losses = np.concatenate([result.knots.loss.ravel() for result in results])
    resolution = _UNROUNDED_RELATIVE_RESOLUTION * results[0].scale.unit
    for decimal_count in range(_MAX_ROUNDED_DECIMALS + 1):
        if (losses.round(decimal_count) == losses).all():
            resolution = 10.0**-decimal_count
            break

    if resolution == 1 and inputs.score_ranges[inputs.objective.score_name] == (0, 1):
        return _PROPORTION_RESOLUTION
    return resolution


def _estimate_optimistic_gap(competitor: VariantResult, best: VariantResult) -> float:
    """Return the gap of `competitor`, less the improvement that a wider or a finer grid of w could give it."""
    return competitor.gap - max(estimate_extrapolation_improvement(competitor), estimate_grid_penalty(competitor, best))


def _classify_outcome(competitor: VariantResult, best: VariantResult) -> Outcome:
    """Return the outcome of `competitor` from its `gap` to `best` and its `margin`, which must already be set.

    A feasible competitor is `UNTESTED` if it has no margin, and a `TIE` if its gap is within the margin. Any other is
    `GRID_LIMITED` if a wider or finer grid of w could bring its gap within the margin, and otherwise `BEHIND` if it is
    feasible or `INFEASIBLE` if not.
    """
    if competitor.is_feasible and math.isnan(competitor.margin):
        return Outcome.UNTESTED
    if competitor.is_feasible and competitor.gap <= competitor.margin + _TIE_TOLERANCE:
        return Outcome.TIE
    if _estimate_optimistic_gap(competitor, best) <= np.nan_to_num(competitor.margin):
        return Outcome.GRID_LIMITED
    return Outcome.BEHIND if competitor.is_feasible else Outcome.INFEASIBLE


def compute_frontiers(results: list[VariantResult], objective: ConstrainedObjective) -> pd.DataFrame:
    """Compute each variant's optimal objective score at several limits, since the order can depend on the limit.

    Only the limit of the first constraint varies. Any later constraints keep theirs.

    Args:
        results: The ranked variants.
        objective: The objective by which they were ranked.

    Returns:
        A row for each variant, in the order of `results`, and a column for each limit. Labels and values are scores,
        not gains and losses. A value is NaN where the variant does not satisfy the limit. The column of
        `objective.ranking_limit` holds the values by which the variants were ranked.
    """
    ranking_gain = objective.to_gain(objective.ranking_limit)
    losses_by_gain = {}
    for min_gain in _select_frontier_gains(results, objective.constraint_name, ranking_gain):
        losses_by_gain[min_gain] = [
            result.compute_optimal_loss(min_gain) if result.curves.is_feasible(min_gain) else np.nan
            for result in results
        ]
    losses_by_gain[ranking_gain] = [result.optimal_loss if result.is_feasible else np.nan for result in results]

    losses = pd.DataFrame(losses_by_gain, index=[result.variant_name for result in results]).sort_index(axis=1)
    return objective.to_loss(losses.rename(columns=objective.to_gain))


def _select_frontier_gains(results: list[VariantResult], constraint_name: str, ranking_gain: float) -> list[float]:
    """Select round, evenly spaced gains from the median gain at the lowest loss to the median highest gain.

    A gain within a quarter of the spacing from `ranking_gain` is omitted, since it would nearly repeat that column.
    """
    mean_curves = [result.curves.average_seeds() for result in results]
    low = np.nanmedian([curves.gain[curves.loss.argmin(), 0] for curves in mean_curves])
    high = np.nanmedian([np.fmax.reduce(curves.gain)[0] for curves in mean_curves])

    resolution = _FRONTIER_LEVEL_RESOLUTIONS.get(constraint_name)
    if resolution is None:
        span = max(high - low, abs(high) / 100) or 1
        resolution = 10.0 ** (np.floor(np.log10(span)) - 1)
    multiples = np.floor(np.linspace(low, high, _FRONTIER_LEVEL_COUNT) / resolution + 1e-6)
    gains = np.array([float(f"{multiple * resolution:.12g}") for multiple in multiples])

    spacing = (high - low) / (_FRONTIER_LEVEL_COUNT - 1)
    return gains[np.abs(gains - ranking_gain) > spacing / 4].tolist()
