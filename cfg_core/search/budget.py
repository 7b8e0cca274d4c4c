"""Estimates of a study's sampling cost, in forward passes of one sample through a network."""

from collections.abc import Iterable

from cfg_core.errors import InputError
from cfg_core.search.plan import Plan
from cfg_core.search.strategies.grid import get_initial_weights
from cfg_core.search.strategies.joint import estimate_default_search_cost, estimate_min_search_cost
from cfg_core.search.strategies.weight import (
    DEFAULT_WEIGHT_COUNT,
    get_planned_weights,
    has_weight_search,
    search_weights,
)
from cfg_core.search.variant import Variant


def validate_budget(plan: Plan) -> None:
    """Raise `InputError` if `sample.budget` does not cover the planned evaluations and the shortest joint searches."""
    min_search_cost = sum(estimate_min_search_cost(plan, search) for search in plan.active_searches)
    min_cost = _count_planned_forward_passes(plan) + min_search_cost
    budget = plan.config.sample.budget
    if budget and min_cost > budget:
        raise InputError(
            f"sample.budget: this study requires at least {min_cost:,} forward passes, but the budget is {budget:,}. "
            f"Set sample.budget to at least {min_cost}, or lower sample.count, sample.steps or the number of seeds."
        )


def estimate_unplanned_forward_passes(plan: Plan) -> int:
    """Estimate the forward passes of the evaluations that the strategies have yet to propose.

    These are the remainder of each joint search, the further weights of each weight search, and the further seeds of
    the sequential test. The estimate does not exceed the unused part of `sample.budget`. While a joint search is
    unfinished and a budget is set, it is all of that part.
    """
    budget = plan.config.sample.budget
    unfinished_searches = [search for search in plan.active_searches if not search.variant]
    if budget and unfinished_searches:  # A joint search continues until it has used the budget.
        return max(0, budget - plan.proposals.count_forward_passes())

    forward_pass_count = 0
    weights_by_variant = get_planned_weights(plan)
    for search in unfinished_searches:
        proposed_cost = sum(task.forward_pass_count for task in search.tasks)
        forward_pass_count += max(0, estimate_default_search_cost(plan, search) - proposed_cost)
        weights_by_variant[search.representative_variant] = set(get_initial_weights(plan.config))

    for variant, weights in weights_by_variant.items():
        new_seed_count = _estimate_new_seed_count(plan, variant)
        if has_weight_search(plan, variant) and not plan.proposals.is_finished(search_weights):
            new_weights = [max(weights)] * (DEFAULT_WEIGHT_COUNT - len(weights))
            seed_count = len(variant.models) + new_seed_count
            forward_pass_count += seed_count * _count_curve_forward_passes(plan, variant, new_weights)
        if new_seed_count:
            forward_pass_count += new_seed_count * _count_curve_forward_passes(plan, variant, weights)

    if not budget:
        return forward_pass_count
    return min(forward_pass_count, max(0, budget - _count_planned_forward_passes(plan)))


def _estimate_new_seed_count(plan: Plan, variant: Variant) -> int:
    """Estimate how many seeds the sequential test will add to `variant`: half of those that it may still get.

    The test's stopping time is not predictable. The result is 0 if the seeds are fixed or `variant` is ruled out.
    """
    max_seed_count = plan.config.sweep.max_seed_count
    if not max_seed_count or not plan.proposals.is_contender(variant):
        return 0
    return (max_seed_count - len(variant.models)) // 2


def _count_planned_forward_passes(plan: Plan) -> int:
    """Return the cost of the planned evaluations. A task that several variants share is counted once."""
    cost_by_key = {evaluation.task.key: evaluation.task.forward_pass_count for evaluation in plan.evaluations}
    return sum(cost_by_key.values())


def _count_curve_forward_passes(plan: Plan, variant: Variant, weights: Iterable[float]) -> int:
    """Return the cost of evaluating one seed of `variant` at each of `weights`."""
    return sum(plan.build_task(variant.models[0], variant.sampler, w).forward_pass_count for w in weights)
