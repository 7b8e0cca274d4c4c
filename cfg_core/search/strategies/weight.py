"""The search for each variant's guidance weight: after four initial weights, it bisects the interval with the optimum.

If the optimum lies at an end of the range, the search then extends the range on that side.

It reads the same interpolated curves as the verdict. It bisects instead of sampling the interpolated optimum, so that
similar variants share one grid and have similar interpolation errors, and so that rounding errors cannot affect it.
A search with `start` is the exception: it follows one model through training with as few cells as possible.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise

import pandas as pd

from cfg_core.analysis.recommendation import select_safe_weights
from cfg_core.analysis.variant_result import VariantResult
from cfg_core.config.schema import LocalWeightSearch, WeightSearch
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.queries import query_variant_results
from cfg_core.search.variant import Variant

DEFAULT_WEIGHT_COUNT = 5
_MAX_WEIGHT_COUNT = 8
_LOCAL_WEIGHT_COUNT = 4
_LOCAL_RELATIVE_TOLERANCE = 0.05


def search_weights(plan: Plan) -> TaskBatches:
    """Add one weight at a time to each variant, until all curves are complete or a batch exceeds `sample.budget`.

    It does nothing unless `sample.w` is a search. `propose_next_weights` selects the weights, and decides when a curve
    is complete.

    Yields:
        The tasks of every seed at each variant's next weight.
    """
    while next_weights := _select_next_weights(plan):
        required_tasks: list[EvaluationTask] = []
        for variant, w in next_weights.items():
            required_tasks += [plan.build_task(model, variant.sampler, w) for model in variant.models]
        if not plan.fits_budget(required_tasks):
            return

        batch: list[EvaluationTask] = []
        for variant, w in next_weights.items():
            batch += plan.add_weight(variant, w)
        yield batch


def has_weight_search(plan: Plan, variant: Variant) -> bool:
    """Return True if `sample.w` is a search, and `variant` has a weight and can be sampled with guidance."""
    is_search = isinstance(plan.config.sample.w, WeightSearch)
    return is_search and variant.has_weight and not variant.get_rejection_reason(2)


def get_planned_weights(plan: Plan) -> dict[Variant, set[float]]:
    """Return the weights of each variant's ranked evaluations, as a `defaultdict` that gives others an empty set."""
    weights_by_variant = defaultdict(set)
    for evaluation in plan.evaluations:
        if evaluation.purpose == "result":
            weights_by_variant[evaluation.variant].add(evaluation.task.w)
    return weights_by_variant


def propose_next_weights(
    search: WeightSearch, sampled_weights: Collection[float], result: VariantResult
) -> list[float]:
    """Propose further guidance weights near the best w of one variant.

    If the best w is the lowest sampled one, half of it is proposed, within the range. An interval next to the best w is
    bisected on a log scale if one of its ends is excluded from the curve, if the variant is feasible and its curve has
    fewer than five weights, or if it is infeasible and the best w is interior. None of these is proposed once eight
    weights are sampled.

    If the best w is still the lowest or highest sampled one, the next of `search.get_extension_weights` beyond it is
    proposed. Those weights count towards neither limit. A feasible optimum outside the range is bisected once.

    Args:
        search: The range of w.
        sampled_weights: The weights that have been evaluated.
        result: The variant's result. Its curve excludes the weights whose samples diverged or ignore the condition.

    Returns:
        New weights in order of priority, or [] if the curve is complete.
    """
    if isinstance(search, LocalWeightSearch):
        return _propose_local_weights(search, sampled_weights, result)

    extension_weights = search.get_extension_weights()
    best_w = result.best_w
    curve_weights = result.knots.w
    adjacent_intervals = [(low, high) for low, high in pairwise(sorted(sampled_weights)) if low <= best_w <= high]
    adjacent_intervals.sort(key=lambda interval: interval[0] / interval[1])  # The widest in log w comes first.

    # The optimum may be below the sampled weights, or between an end of the curve and an excluded weight.
    lower_bound, upper_bound = search.search
    proposals = []
    if best_w == min(sampled_weights) and best_w > lower_bound:
        proposals.append(max(lower_bound, best_w / 2))
    for low, high in adjacent_intervals:
        if low < curve_weights[0] or high > curve_weights[-1]:
            proposals.append(search.interpolate_weight(low, high))

    is_interior = min(sampled_weights) < best_w < max(sampled_weights)
    regular_weights = set(curve_weights).difference(extension_weights)
    if not result.is_feasible:
        # A violated constraint may still be satisfied near an interior maximum, but not at an end of the range.
        should_bisect = is_interior
    elif lower_bound <= best_w <= upper_bound:
        should_bisect = len(regular_weights) < DEFAULT_WEIGHT_COUNT
    else:
        should_bisect = is_interior and all(lower_bound <= w <= upper_bound for w in regular_weights)
    if should_bisect:
        proposals += [search.interpolate_weight(low, high) for low, high in adjacent_intervals]

    if len(set(sampled_weights).difference(extension_weights)) >= _MAX_WEIGHT_COUNT:
        proposals.clear()

    # Extension comes last, because bisection may show that the optimum lies just inside the range.
    if best_w == min(sampled_weights):
        proposals += [w for w in extension_weights if w < best_w][:1]
    if best_w == max(sampled_weights):
        proposals += [w for w in extension_weights if w > best_w][:1]
    return [w for w in proposals if w not in sampled_weights]


def _propose_local_weights(
    search: LocalWeightSearch, sampled_weights: Collection[float], result: VariantResult
) -> list[float]:
    """Propose further guidance weights for a search with `start`, as `propose_next_weights` does for other searches.

    If the best w is the lowest or highest sampled one, half or twice that weight is proposed, within `search.limits`.
    The interpolated weight to recommend follows, unless the sampled one is within 5% of it. A curve is complete with
    four weights, or with eight if it has been extended beyond the initial ones.
    """
    lowest_w = min(sampled_weights)
    highest_w = max(sampled_weights)
    low, high = search.limits
    proposals = []
    if result.best_w == lowest_w:
        proposals.append(max(low, lowest_w / 2))
    if result.best_w == highest_w:
        proposals.append(min(high, highest_w * 2))

    interpolated_w, sampled_w = select_safe_weights(result, failed_confirmations=pd.DataFrame())
    if interpolated_w and sampled_w and abs(sampled_w / interpolated_w - 1) > _LOCAL_RELATIVE_TOLERANCE:
        proposals.append(interpolated_w)

    initial_weights = search.initial_weights
    has_moved = lowest_w < initial_weights[0] or highest_w > initial_weights[-1]
    if len(sampled_weights) >= (_MAX_WEIGHT_COUNT if has_moved else _LOCAL_WEIGHT_COUNT):
        return []
    return [w for w in proposals if w not in sampled_weights]


def _select_next_weights(plan: Plan) -> dict[Variant, float]:
    """Return the next weight to evaluate for each variant whose search for w proposes a valid one.

    The result is empty if `sample.w` is not a search, or if every search is finished.
    """
    search = plan.config.sample.w
    if not isinstance(search, WeightSearch):
        return {}

    planned_weights = get_planned_weights(plan)
    next_weights = {}
    for variant, result in query_variant_results(plan).items():
        if not has_weight_search(plan, variant):
            continue
        proposals = propose_next_weights(search, planned_weights[variant], result)
        valid_weights = [w for w in proposals if not variant.get_rejection_reason(w)]
        if valid_weights:
            next_weights[variant] = valid_weights[0]
    return next_weights
