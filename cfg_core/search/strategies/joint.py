"""The joint search over the ranges in a sampler's options and the guidance weight, on a trial's first seed.

1. The corners and the centre of the ranges and Halton points are evaluated, with few samples each.
2. Optuna's `GPSampler` adds the points of highest constrained expected improvement.
3. The best candidates are finalists, which get the full sample count at their optimal w. The winner becomes an ordinary
   variant.

All candidates use the same noise, which differs from the noise on which the winner is then evaluated.

FID has a narrow minimum in w, whose position depends on the options. So w is not an input of the surrogate: each
candidate is evaluated at several weights, and is scored at its optimal one.

The FID of few samples is biased towards samplers of low variance, and the shared noise adds a further error that varies
smoothly with the options. More candidates remove neither, so about half of the samples go to the finalists.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from cfg_core.config.schema import WeightSearch
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.search.candidate_scorer import CandidateScorer
from cfg_core.search.joint_search import Candidate, JointSearch, get_unique_tasks
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.strategies.grid import add_variant, get_initial_weights
from cfg_core.search.strategies.joint_candidates import (
    build_candidate,
    build_point_variant,
    find_finished_search,
    get_initial_sample_count,
    get_search_seed,
    iter_new_candidates,
)
from cfg_core.search.unit_points import build_initial_points, iter_suggested_points, sample_halton_points
from cfg_core.storage.store import Record

_INITIAL_CANDIDATES_PER_RANGE = 6
_DEFAULT_TASKS_PER_RANGE = 24  # The limit without `sample.budget`.
_MAX_TASKS_PER_RANGE = 120  # The limit with `sample.budget`, which may end the search earlier.
_CANDIDATES_PER_BATCH = 2
_TASKS_PER_FINALIST = 8
_MIN_FINALIST_COUNT = 2

CandidatesBySearch = dict[JointSearch, list[Candidate]]


def run_joint_searches(plan: Plan) -> TaskBatches:
    """Run all active joint searches in lockstep, within `sample.budget`.

    The winner of each search is added to `plan` as a variant. A search in which no initial candidate has scores ends
    without a winner. A search that an earlier run finished keeps its candidates and its winner, if they still fit the
    budget.

    Yields:
        The tasks of the initial candidates, of each Bayesian optimization step and of the finalists, and finally the
        winners' tasks on every seed.
    """
    winner_cost = sum(_estimate_winner_cost(plan, search) for search in plan.active_searches)
    winner_tasks = []
    searches = []
    for search in plan.active_searches:
        entry, candidates = find_finished_search(plan, search) or (None, [])
        if entry and entry.winner and plan.fits_budget(get_unique_tasks(candidates), winner_cost):
            yield _register_candidates({search: candidates})
            winner_point = search.normalize_point(entry.winner)
            winner = next(candidate for candidate in reversed(candidates) if candidate.point == winner_point)
            winner_tasks += _add_winner(plan, search, winner, {"candidates": entry.candidates, "maps": entry.maps})
        else:
            searches.append(search)

    yield _register_candidates({search: _build_initial_candidates(plan, search) for search in searches})
    searches = [search for search in searches if any(map(plan.get_scores, search.tasks))]

    # A weight search needs one more weight to refine the winner's curve, and so does the confirmation.
    extra_weight_count = isinstance(plan.config.sample.w, WeightSearch) + plan.config.score.confirm
    reserved_cost = sum(_estimate_winner_cost(plan, search, extra_weight_count) for search in plan.active_searches)
    yield from _run_bayesian_optimization(plan, searches, reserved_cost)

    rankings = {search: _rank_candidates(plan, search, search.candidates) for search in searches}
    finalists = _select_finalists(plan, rankings, reserved_cost)
    yield _register_candidates(finalists)

    for search in searches:
        winner = (_rank_candidates(plan, search, finalists[search]) or rankings[search])[0]
        winner_tasks += _add_winner(plan, search, winner, _get_report_data(plan, search, winner))
    yield winner_tasks


def estimate_min_search_cost(plan: Plan, search: JointSearch) -> int:
    """Estimate the forward passes of the shortest `search`, which evaluates the initial candidates and the winner."""
    candidate_count = _INITIAL_CANDIDATES_PER_RANGE * len(search.ranges)
    return _estimate_candidate_cost(plan, search, candidate_count) + _estimate_winner_cost(plan, search)


def estimate_default_search_cost(plan: Plan, search: JointSearch) -> int:
    """Estimate the maximum number of forward passes that `search` uses without `sample.budget`."""
    candidate_count = _get_candidate_count(search, _DEFAULT_TASKS_PER_RANGE)
    candidate_cost = _estimate_candidate_cost(plan, search, candidate_count)
    return candidate_cost + _estimate_finalist_cost(plan, search, candidate_count) + _estimate_winner_cost(plan, search)


def _run_bayesian_optimization(plan: Plan, searches: Sequence[JointSearch], reserved_cost: int) -> TaskBatches:
    """Add batches of new candidates to `searches`, and yield their tasks.

    A search ends when it has no new valid point, or has `_DEFAULT_TASKS_PER_RANGE` tasks for each range
    (`_MAX_TASKS_PER_RANGE` with `sample.budget`). All end when a batch would leave too little of the budget for the
    finalists and for `reserved_cost` further forward passes.
    """
    tasks_per_range = _MAX_TASKS_PER_RANGE if plan.config.sample.budget else _DEFAULT_TASKS_PER_RANGE
    while True:
        new_candidates = {}
        finalist_cost = 0
        for search in searches:
            remaining_count = _get_candidate_count(search, tasks_per_range) - len(search.candidates)
            new_candidates[search] = _propose_candidates(plan, search)[:remaining_count] if remaining_count else []
            finalist_cost += _estimate_finalist_cost(plan, search, len(search.candidates + new_candidates[search]))

        tasks = _get_batch_tasks(new_candidates)
        if not tasks or not plan.fits_budget(tasks, finalist_cost + reserved_cost):
            return
        yield _register_candidates(new_candidates)


def _get_candidate_count(search: JointSearch, tasks_per_range: int) -> int:
    """Return the number of candidates that together have `tasks_per_range` tasks for each range of `search`."""
    return math.ceil(tasks_per_range * len(search.ranges) / len(search.weights))


def _get_batch_tasks(candidates_by_search: CandidatesBySearch) -> list[EvaluationTask]:
    """Return the distinct evaluation tasks of the candidates of all searches."""
    return get_unique_tasks(chain.from_iterable(candidates_by_search.values()))


def _register_candidates(candidates_by_search: CandidatesBySearch) -> list[EvaluationTask]:
    """Add the candidates to their searches, and return their distinct tasks."""
    for search, candidates in candidates_by_search.items():
        search.add_candidates(candidates)
    return _get_batch_tasks(candidates_by_search)


def _build_initial_candidates(plan: Plan, search: JointSearch) -> list[Candidate]:
    """Return six distinct valid candidates for each range of `search`, or as many as there are."""
    candidate_count = _INITIAL_CANDIDATES_PER_RANGE * len(search.ranges)
    unit_points = build_initial_points(len(search.ranges), candidate_count, get_search_seed(search))
    return list(islice(iter_new_candidates(plan, search, unit_points), candidate_count))


def _get_decision_inputs(plan: Plan, search: JointSearch) -> list[Record]:
    """Return the values that key a stored decision: the objective, the tasks so far, and which of them have scores."""
    task_states = [{"cell": task.key, "scored": bool(plan.get_scores(task))} for task in search.tasks]
    return [plan.constrained_objective.to_config(), *task_states]


def _propose_candidates(plan: Plan, search: JointSearch) -> list[Candidate]:
    """Return up to two new candidates by Bayesian optimization, or [] if there is no new valid point.

    The chosen points are recorded as a decision of `search`, so a resumed run reuses them.
    """
    unit_points = search.get_or_compute_decision(
        "suggestions", _get_decision_inputs(plan, search), partial(_maximize_acquisition, plan, search)
    )
    return list(iter_new_candidates(plan, search, map(np.array, unit_points)))


def _maximize_acquisition(plan: Plan, search: JointSearch) -> list[list[float]]:
    """Return the unit-cube coordinates of up to two new candidates with the highest constrained expected improvement.

    A suggestion that is invalid, or equivalent to an earlier candidate, is replaced by the nearest Halton point that is
    neither.
    """
    halton_points = sample_halton_points(len(search.ranges), get_search_seed(search))
    suggestions = iter_suggested_points(CandidateScorer(plan, search).build_observations(), len(search.candidates))

    batch: list[Candidate] = []
    for suggestion in islice(suggestions, _CANDIDATES_PER_BATCH):
        order = np.argsort(np.linalg.norm(halton_points - suggestion, axis=1), kind="stable")
        batch += islice(iter_new_candidates(plan, search, [suggestion, *halton_points[order]], tuple(batch)), 1)
    return [search.to_unit_point(candidate.point).tolist() for candidate in batch]


def _rank_candidates(plan: Plan, search: JointSearch, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the `candidates` that have scores, the best first. The order is recorded, so a resumed run reuses it."""
    inputs = (_get_decision_inputs(plan, search), [candidate.point for candidate in candidates])
    indices = search.get_or_compute_decision(
        "order", inputs, lambda: CandidateScorer(plan, search).rank_candidates(candidates)
    )
    return [candidates[index] for index in indices]


def _get_finalist_count(plan: Plan, search: JointSearch, candidate_count: int) -> int:
    """Return one finalist for every 8 tasks of `candidate_count` candidates, or 0 if those have all of the samples."""
    if get_initial_sample_count(plan) == plan.evaluation_spec.count:
        return 0
    return math.ceil(candidate_count * len(search.weights) / _TASKS_PER_FINALIST)


def _select_finalists(plan: Plan, rankings: CandidatesBySearch, reserved_cost: int) -> CandidatesBySearch:
    """Return the best candidates of each of `rankings`, with tasks for the full sample count.

    The worst finalist of each search is dropped until the budget also covers `reserved_cost` forward passes. A search
    gets none if fewer than two remain.
    """
    finalists = {}
    for search, ranking in rankings.items():
        finalist_count = _get_finalist_count(plan, search, len(search.candidates))
        finalists[search] = [_build_finalist(plan, search, candidate) for candidate in ranking[:finalist_count]]

    while True:
        for candidates in finalists.values():
            if len(candidates) < _MIN_FINALIST_COUNT:
                candidates.clear()
        tasks = _get_batch_tasks(finalists)
        if not tasks or plan.fits_budget(tasks, reserved_cost):
            return finalists
        finalists = {search: candidates[:-1] for search, candidates in finalists.items()}


def _build_finalist(plan: Plan, search: JointSearch, candidate: Candidate) -> Candidate:
    """Build the successor of `candidate` with the full sample count. Its weights are recorded for a resumed run."""
    weights = search.get_or_compute_decision(
        "weights",
        (_get_decision_inputs(plan, search), candidate.point),
        lambda: CandidateScorer(plan, search).select_finalist_weights(candidate),
    )
    return build_candidate(plan, search, candidate.point, weights, plan.evaluation_spec.count, candidate)


def _get_report_data(plan: Plan, search: JointSearch, winner: Candidate) -> Record:
    """Return the data of the report's figures of `search`. It is recorded, so a resumed run reuses it."""
    return search.get_or_compute_decision(
        "picture", _get_decision_inputs(plan, search), lambda: CandidateScorer(plan, search).build_report_data(winner)
    )


def _add_winner(plan: Plan, search: JointSearch, winner: Candidate, report_data: Record) -> list[EvaluationTask]:
    """Record `winner` and `report_data` in `search`, and add the winner's variant to `plan`.

    Returns:
        The variant's tasks at the initial weights, or [] if `plan` already has that variant.
    """
    variant = build_point_variant(plan, search, winner.point)
    if plan.proposals.has_variant(variant.id):
        search.record_winner(winner, plan.proposals.get_variant(variant.id), report_data)
        return []

    search.record_winner(winner, variant, report_data)
    return add_variant(plan, variant)


def _estimate_cost_per_sample(plan: Plan, search: JointSearch, weights: Iterable[float]) -> float:
    """Return the forward passes of one sample of the search's representative variant, summed over `weights`."""
    variant = search.representative_variant
    tasks = [plan.build_task(variant.models[0], variant.sampler, w) for w in weights]
    return sum(task.forward_pass_count for task in tasks) / plan.evaluation_spec.count


def _estimate_candidate_cost(plan: Plan, search: JointSearch, candidate_count: int) -> int:
    """Return the forward passes of `candidate_count` candidates, at the initial sample count and all search weights."""
    sample_count = candidate_count * get_initial_sample_count(plan)
    return math.ceil(sample_count * _estimate_cost_per_sample(plan, search, search.weights))


def _estimate_finalist_cost(plan: Plan, search: JointSearch, candidate_count: int) -> int:
    """Estimate the forward passes of the finalists among `candidate_count` candidates.

    Each has a task at its optimal weight, which is priced as the highest. With several weights, each also has a task at
    the lowest, which counts once if the candidates so far share it.
    """
    finalist_count = _get_finalist_count(plan, search, candidate_count)
    lowest_task_count = len({candidate.tasks[0].key for candidate in search.candidates[:finalist_count]})
    lowest_cost = _estimate_cost_per_sample(plan, search, search.weights[:-1][:1])
    optimal_cost = _estimate_cost_per_sample(plan, search, search.weights[-1:])
    cost_per_sample = finalist_count * optimal_cost + (lowest_task_count or finalist_count) * lowest_cost
    return math.ceil(cost_per_sample * plan.evaluation_spec.count)


def _estimate_winner_cost(plan: Plan, search: JointSearch, extra_weight_count: int = 0) -> int:
    """Return the forward passes of the winner on every seed, at the initial weights and `extra_weight_count` more.

    Each extra weight is priced as the search's highest weight.
    """
    initial_weights = get_initial_weights(plan.config) if search.representative_variant.has_weight else [1]
    weights = [*initial_weights, *[search.weights[-1]] * extra_weight_count]
    return math.ceil(_estimate_cost_per_sample(plan, search, weights) * plan.evaluation_spec.count * len(search.models))
