"""The group-sequential test of a study that adds seeds until its ranking is decided.

The variants are ranked at a few planned seed counts, and each of these K interim analyses has the error rate 0.05 / K
(Bonferroni's correction). A variant that one analysis rules out is excluded from later ones. The search strategy and
the verdict both replay the test from the cells, so they always agree.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from cfg_core.analysis.ranking import get_sort_key, rank_variants
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import Outcome, VariantResult

INITIAL_SEED_COUNT = 3


class StopReason(StrEnum):
    """Why a sequential study has no more seeds.

    verdict.json stores the lowercase member name, so the names must not change. The value completes a sentence of the
    summary.
    """

    WINNER = "one setting is left"
    WITHIN = "all that remain measure within the tolerance, and none can be better by more, with 95% confidence"
    UNMET = "no setting meets the constraints"
    MOST = "sweep.seeds allows no more"
    BUDGET = "sample.budget has no room for more"
    OPEN = "cfg-core sweep has yet to add more"


@dataclass(frozen=True)
class InterimAnalysis:
    """The ranking of a sequential study at one seed count.

    Attributes:
        seed_count: The number of seeds that were analysed.
        variant_results: All variants, best first. A variant that is ruled out keeps the gap and the margin of the
            analysis that ruled it out.
        stop_reason: The reason to report if this is the last analysis.
    """

    seed_count: int
    variant_results: list[VariantResult]
    stop_reason: StopReason

    @property
    def contenders(self) -> list[VariantResult]:
        """The variants that can still win, including the best."""
        return _select_contenders(self.variant_results)


def get_interim_seed_counts(max_seed_count: int | None) -> list[int]:
    """Return the seed counts of the interim analyses: 3, 4, 6, 9, 13, ... up to `max_seed_count`, or [3] for None.

    Each analysis spends an equal part of the error rate, so the counts grow by a factor of 1.5 to keep them few.
    """
    seed_counts = [INITIAL_SEED_COUNT]
    while max_seed_count and seed_counts[-1] < max_seed_count:
        seed_counts.append(min(max_seed_count, seed_counts[-1] + seed_counts[-1] // 2))
    return seed_counts


def run_sequential_test(inputs: RankingInputs) -> InterimAnalysis | None:
    """Run the interim analyses until all stored seeds are used, and return the last, or None if no cell has a score."""
    cells = inputs.select_cells("result")
    stored_seed_count = cells.groupby("study").seed.nunique().max() if "study" in cells else cells.seed.max() + 1

    analysis = None
    for seed_count in get_interim_seed_counts(inputs.max_seed_count):
        analysis = run_interim_analysis(inputs, seed_count, analysis)
        if seed_count >= stored_seed_count:
            break
    return analysis


def run_interim_analysis(
    inputs: RankingInputs, seed_count: int, previous: InterimAnalysis | None
) -> InterimAnalysis | None:
    """Rank the variants that `previous` has not ruled out, on their first `seed_count` seeds.

    The test is step-down, as Holm's is: whenever it rules out a variant, it is repeated on the remaining variants,
    which then have fewer comparisons and a variance estimate without that variant.

    Args:
        inputs: The cells of all seeds, and the objective.
        seed_count: The number of seeds to analyse.
        previous: The preceding analysis, or None for the first.

    Returns:
        The new analysis, or `previous` if none of those cells has a score.
    """
    cells = inputs.cells
    seed_indices = cells.seed.groupby(cells.study).rank(method="dense") - 1 if "study" in cells else cells.seed
    interim_inputs = replace(inputs, cells=cells[seed_indices < seed_count])
    if not interim_inputs.feature_spaces:
        return previous

    previous_results = previous.variant_results if previous else []
    eliminated_results = [result for result in previous_results[1:] if result.outcome.is_ruled_out]
    ranked_results = rank_variants(
        interim_inputs,
        inputs.feature_spaces[0],
        excluded_names={result.variant_name for result in eliminated_results},
        analysis_count=len(get_interim_seed_counts(inputs.max_seed_count)),
    )
    if not ranked_results:
        return previous
    best, *competitors = ranked_results

    # The effect of the added seeds has shifted the remaining variants, and would have shifted the eliminated ones too.
    shift = _estimate_seed_shift(ranked_results, previous_results)
    shifted_results = [
        replace(result, optimal_loss=best.scale.shift_loss(result.optimal_loss, shift)) for result in eliminated_results
    ]
    analysis = InterimAnalysis(
        seed_count=seed_count,
        variant_results=[best, *sorted(competitors + shifted_results, key=get_sort_key)],
        stop_reason=_get_stop_reason(inputs, ranked_results, seed_count),
    )

    has_new_eliminations = any(competitor.outcome.is_ruled_out for competitor in competitors)
    if has_new_eliminations and len(analysis.contenders) > 1:
        return run_interim_analysis(inputs, seed_count, analysis)
    return analysis


def is_within_tolerance(gap: Any, margin: Any, tolerance: float, is_sequential: bool) -> Any:
    """Test whether a tie is equivalent to the best variant, so that it needs no more data.

    With a fixed number of seeds the condition is gap + margin <= tolerance. In a sequential study it is
    max(gap, margin − gap) <= tolerance: the tie is measured within the tolerance, and cannot be better by more. Showing
    that it is not worse would take many more seeds, and would not change the selection.

    Args:
        gap: The gap to the best, as a number or an array.
        margin: The margin of the gap, of the same shape. It is NaN for an exact gap.
        tolerance: The tolerance, as a gap on the loss scale.
        is_sequential: Whether the study adds seeds until it is decided.

    Returns:
        A boolean, or a boolean array of the shape of `gap`.
    """
    margin = np.nan_to_num(margin)
    bound = np.maximum(gap, margin - gap) if is_sequential else gap + margin
    return bound <= tolerance


def _select_contenders(results: list[VariantResult]) -> list[VariantResult]:
    """Return the `results` that can still win: those that are not ruled out and have enough values of w to rank."""
    return [result for result in results if not result.outcome.is_ruled_out and result.outcome is not Outcome.NO_CURVE]


def _estimate_seed_shift(results: list[VariantResult], previous_results: list[VariantResult]) -> float:
    """Return the mean change in transformed optimal loss of the variants that are in both rankings.

    It is 0 if they have no variant in common, or if the best variant's loss is an exact count.
    """
    if results[0].is_exact:
        return 0.0

    scale = results[0].scale
    previous_losses = {result.variant_name: result.optimal_loss for result in previous_results}
    shifts = [
        scale.transform(result.optimal_loss) - scale.transform(previous_losses[result.variant_name])
        for result in results
        if result.variant_name in previous_losses
    ]
    return float(np.mean(shifts)) if shifts else 0.0


def _get_stop_reason(inputs: RankingInputs, ranked_results: list[VariantResult], seed_count: int) -> StopReason:
    """Return the reason to report if a sequential study ends with `ranked_results` at `seed_count` seeds.

    It is the first that applies of: no variant is eligible to win (`UNMET`), no competitor remains (`WINNER`), all
    competitors tie within the tolerance (`WITHIN`), the seed limit is reached (`MOST`), and the budget is exhausted
    (`BUDGET`). Otherwise it is `OPEN`: the study needs more seeds.
    """
    best = ranked_results[0]
    if best.outcome is not Outcome.BEST:
        return StopReason.UNMET
    competitors = _select_contenders(ranked_results[1:])
    if not competitors:
        return StopReason.WINNER

    tolerance = best.scale.relative_to_gap(inputs.tolerance)
    if all(
        result.outcome is Outcome.TIE and is_within_tolerance(result.gap, result.margin, tolerance, is_sequential=True)
        for result in competitors
    ):
        return StopReason.WITHIN
    if seed_count == inputs.max_seed_count:
        return StopReason.MOST
    return StopReason.BUDGET if inputs.seeds_exceed_budget else StopReason.OPEN
