"""The additional seeds, samples or weights that would resolve a ranking's ties, and their cost."""

import math
from dataclasses import dataclass

from cfg_core.analysis.cost import Cost
from cfg_core.analysis.forecast import forecast_sample_count, forecast_seed_count
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.sequential import INITIAL_SEED_COUNT, is_within_tolerance
from cfg_core.analysis.variant_result import Outcome, VariantResult


@dataclass(frozen=True)
class TieBreakEstimate:
    """The data that would resolve a ranking's ties. The default values mean that none is needed.

    Attributes:
        seed_count: The total number of seeds, including the existing ones.
        sample_count: The number of samples per cell, for external models, which have no training seeds.
        needs_finer_grid: Whether the interpolation margin is too large for more seeds or samples to suffice.
        is_for_testing: Whether `seed_count` only makes a test possible, and is no forecast of its result.
        is_unaffordable: Whether there are unresolved ties that no count within the forecast's limits resolves.
        cost: The additional work for `seed_count` or `sample_count`.
    """

    seed_count: int | None = None
    sample_count: int | None = None
    needs_finer_grid: bool = False
    is_for_testing: bool = False
    is_unaffordable: bool = False
    cost: Cost | None = None


def find_unresolved_ties(results: list[VariantResult], inputs: RankingInputs) -> list[VariantResult]:
    """Return the ties in the ranking `results` that are not shown to be within the tolerance of the best variant."""
    tolerance = results[0].scale.relative_to_gap(inputs.tolerance)
    is_sequential = bool(inputs.max_seed_count)
    ties = [result for result in results if result.outcome is Outcome.TIE]
    return [tie for tie in ties if not is_within_tolerance(tie.gap, tie.margin, tolerance, is_sequential)]


def estimate_tie_break(results: list[VariantResult], inputs: RankingInputs) -> TieBreakEstimate:
    """Estimate the data that would rule out each unresolved tie, or show that it is within the tolerance.

    If trained models are untested because the best has one seed, it is instead the seed count that a test requires.
    The estimate is empty if seeds share a source, since more such seeds resolve nothing.

    Args:
        results: The ranking, best first.
        inputs: The inputs from which it was computed.
    """
    if any(result.has_shared_source for result in results):
        return TieBreakEstimate()

    best = results[0]
    has_untested = any(result.outcome is Outcome.UNTESTED for result in results)
    if has_untested and len(best.seeds) == 1 and not inputs.has_external_models:
        cost = _estimate_seed_cost(results, inputs, INITIAL_SEED_COUNT)
        return TieBreakEstimate(seed_count=INITIAL_SEED_COUNT, is_for_testing=True, cost=cost)

    ties = find_unresolved_ties(results, inputs)
    if not ties:
        return TieBreakEstimate()

    # A margin below max(gap, tolerance − gap) resolves a tie. More seeds or samples reduce only its noise part, so a
    # finer grid is needed if interpolation alone accounts for over half of the squared margin.
    tolerance = best.scale.relative_to_gap(inputs.tolerance)
    if any(tie.interpolation_margin > max(tie.gap, tolerance - tie.gap) / math.sqrt(2) for tie in ties):
        return TieBreakEstimate(needs_finer_grid=True)

    if inputs.has_external_models:
        sample_count = forecast_sample_count(results, ties, inputs)
        if sample_count:
            return TieBreakEstimate(sample_count=sample_count, cost=_estimate_sample_cost(best, inputs, sample_count))
    else:
        seed_count = forecast_seed_count(results, ties, inputs)
        if seed_count:
            return TieBreakEstimate(seed_count=seed_count, cost=_estimate_seed_cost(results, inputs, seed_count))
    return TieBreakEstimate(is_unaffordable=True)


def _get_cost_per_seed(results: list[VariantResult], inputs: RankingInputs) -> Cost:
    """Return the measured cost of one seed or, for an imported table, count its models and cells."""
    if inputs.seed_cost:
        return inputs.seed_cost
    model_count = len({result.get_training_id(inputs) for result in results})
    cell_count = len(inputs.select_cells("result").drop_duplicates(["setting", "w"]))
    return Cost(model_count, cell_count)


def _estimate_seed_cost(results: list[VariantResult], inputs: RankingInputs, seed_count: int) -> Cost:
    """Estimate the cost of adding to every variant as many seeds as the best variant needs to have `seed_count`."""
    seed_cost = _get_cost_per_seed(results, inputs)
    added_seed_count = seed_count - len(results[0].seeds)
    seconds = None if seed_cost.seconds is None else added_seed_count * seed_cost.seconds
    return Cost(added_seed_count * seed_cost.model_count, added_seed_count * seed_cost.cell_count, seconds)


def _estimate_sample_cost(best: VariantResult, inputs: RankingInputs, sample_count: int) -> Cost:
    """Estimate the cost of sampling every cell again from the start, with `sample_count` samples."""
    seed_cost = _get_cost_per_seed([best], inputs)
    count_factor = sample_count / int(best.cells["count"].iloc[0])
    seconds = None if seed_cost.seconds is None else count_factor * len(best.seeds) * seed_cost.seconds
    return Cost(model_count=0, cell_count=len(best.seeds) * seed_cost.cell_count, seconds=seconds)
