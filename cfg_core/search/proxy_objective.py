"""The proxy objective, a low-fidelity score of a trial's guided samples by which adaptive sweeps compare trials.

The training loss cannot serve this purpose, since it is not comparable across values of p or across schedules.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from cfg_core.analysis.constrained_optimum import combine_gains, find_constrained_optimum
from cfg_core.analysis.interpolation import get_step_values
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.config.schema import WeightSearch
from cfg_core.evaluation.display_names import DISCRETE_METRICS
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.flow.model import Branch
from cfg_core.flow.sampling import Sampler
from cfg_core.models.specs import FlowSpec
from cfg_core.registry import GUIDANCE
from cfg_core.search.plan import Plan
from cfg_core.search.strategies.grid import get_initial_weights
from cfg_core.storage.store import Record

_MAX_WEIGHT_COUNT = 4
_MAX_COMBINATION_COUNT = 3
_MIN_SAMPLE_COUNT = 64
_MAX_SAMPLE_COUNT = 2000
_SAMPLE_COUNT_DIVISOR = 4
_INTERPOLATION_POINT_COUNT = 200
_ACCURACY_PENALTY = 20  # An accuracy 0.05 below the limit is equivalent to multiplying FID by e.
_MAX_ABSOLUTE_LOG = 750  # This exceeds |log x| for every positive finite float64.

Item = TypeVar("Item")


def build_proxy_tasks(plan: Plan, model: FlowSpec) -> list[EvaluationTask]:
    """Build the tasks from whose scores `compute_proxy_objective` rates `model`, without proposing them.

    They use up to four of the study's initial weights, or w = 1 if none suits `model`, and a quarter of `sample.count`
    (64 to 2,000 samples, and at most the full count). They are low-fidelity if the objective allows that. With several
    conditions, they do so for up to three combinations of the later conditions' weights.
    """
    full_count = plan.evaluation_spec.count
    sample_count = min(full_count, max(_MIN_SAMPLE_COUNT, full_count // _SAMPLE_COUNT_DIVISOR), _MAX_SAMPLE_COUNT)

    tasks = []
    for sampler in _build_later_weight_samplers(plan, model, _select_proxy_sampler(plan)):
        weights = _select_evenly_spaced(_list_valid_weights(plan, model, sampler) or [1.0], _MAX_WEIGHT_COUNT)
        if plan.config.sample.passes:
            sampler = plan.dry_runner.fit_steps(model, sampler, max(plan.config.sample.passes))
        for w in weights:
            task = plan.build_task(model, sampler, w, count=sample_count, is_low_fidelity=plan.can_use_low_fidelity)
            tasks.append(task)
    return tasks


def _list_valid_weights(plan: Plan, model: FlowSpec, sampler: Sampler) -> list[float]:
    """Return the study's initial weights at which `sampler` can sample `model`, except listed ones below 1."""
    is_weight_search = isinstance(plan.config.sample.w, WeightSearch)
    weights = [w for w in get_initial_weights(plan.config) if w >= 1 or is_weight_search]
    return [w for w in weights if not model.get_rejection_reason(w, sampler)]


def _build_later_weight_samplers(plan: Plan, model: FlowSpec, sampler: Sampler) -> list[Sampler]:
    """Return `sampler` with the lowest, the median and the highest combination of the study's `later_weights`.

    Combinations are ordered by their sum. Those with a weight below 1, or that cannot sample `model`, are omitted, and
    if none remains, every later weight is 1. With one condition, the result is `[sampler]`.
    """
    samplers_by_weights = {}
    for study_sampler in plan.config.sample.build_samplers():
        weights = tuple(study_sampler.later_weights.values())
        candidate = sampler.model_copy(update={"later_weights": study_sampler.later_weights})
        is_guided = study_sampler.guidance.has_weight and min(weights, default=1) >= 1
        if is_guided and _list_valid_weights(plan, model, candidate):
            samplers_by_weights[weights] = candidate

    if not samplers_by_weights:
        return [sampler.model_copy(update={"later_weights": dict.fromkeys(sampler.later_weights, 1.0)})]
    combinations = _select_evenly_spaced(sorted(samplers_by_weights, key=sum), _MAX_COMBINATION_COUNT)
    return [samplers_by_weights[weights] for weights in combinations]


def _select_evenly_spaced(items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced entries of the non-empty `items`, including the first and the last."""
    indices = dict.fromkeys(map(round, np.linspace(0, len(items) - 1, max_count)))
    return [items[index] for index in indices]


def are_tasks_complete(plan: Plan, tasks: Sequence[EvaluationTask]) -> bool:
    """Return True if the result of every task in `tasks` is stored.

    A failed task is not complete: the failure may be transient, so it must not be recorded as a score.
    """
    return all(map(plan.scheduler.is_done, tasks))


def compute_proxy_objective(plan: Plan, tasks: Sequence[EvaluationTask]) -> float:
    """Compute a trial's proxy objective from its `tasks`. Lower is better, and only the order of values is meaningful.

    For the default objective, it is the minimum over w of log FID + 20 max(0, limit − accuracy). Other objectives use
    `compute_constrained_proxy_objective`. With several conditions, it is the best value among the combinations of their
    later weights. The result is infinity if no task has scores.
    """
    curves: dict[tuple[float, ...], dict[float, Record]] = defaultdict(dict)
    for task in tasks:
        assert isinstance(task, FlowEvaluationTask)
        if scores := plan.get_scores(task):
            curves[tuple(task.sampler.later_weights.values())][task.w] = scores
    values = [_compute_curve_objective(plan.constrained_objective, curve) for curve in curves.values()]
    return min(values, default=math.inf)


def _compute_curve_objective(objective: ConstrainedObjective, scores_by_weight: Mapping[float, Record]) -> float:
    """Compute the proxy objective of one curve over w, which has at least one point."""
    if not objective.is_default:
        return compute_constrained_proxy_objective(objective, scores_by_weight)

    def compute_penalized_loss(scores: Record) -> float:
        """Return log FID plus the penalty for an accuracy below the limit."""
        violation = max(0, (objective.limit or 0) - scores.get("accuracy", 1))
        return math.log(scores["fid"] + 1e-12) + _ACCURACY_PENALTY * violation

    return min(map(compute_penalized_loss, scores_by_weight.values()))


def compute_constrained_proxy_objective(
    objective: ConstrainedObjective, scores_by_weight: Mapping[float, Record]
) -> float:
    """Compute the proxy objective for scores in arbitrary units, for which no penalty factor is appropriate.

    Scores are interpolated linearly over w, so that a small violation at one weight does not cause a discontinuity.

    Args:
        objective: The objective and its constraint.
        scores_by_weight: The trial's scores at one or more guidance weights.

    Returns:
        A value that orders feasible trials by their lowest loss, before infeasible trials by their violation.
    """
    sampled_weights = sorted(scores_by_weight)
    uniform_weights = np.linspace(sampled_weights[0], sampled_weights[-1], _INTERPOLATION_POINT_COUNT)
    weights = np.union1d(sampled_weights, uniform_weights)

    def interpolate_loss(score_name: str, sign: int) -> np.ndarray:
        """Return `sign` times the score at each of `weights`: stepwise for a discrete metric, otherwise linear."""
        sampled_losses = sign * np.array([scores_by_weight[w].get(score_name, 0) for w in sampled_weights])
        if score_name in DISCRETE_METRICS:
            return get_step_values(weights, np.array(sampled_weights), sampled_losses)
        return np.interp(weights, sampled_weights, sampled_losses)

    losses = interpolate_loss(objective.score_name, objective.to_loss(1))
    objectives = objective.split_constraints()
    gains, min_gain = combine_gains(
        [-interpolate_loss(item.constraint_name, -item.to_gain(1)) for item in objectives],
        [item.to_gain(item.effective_limit) for item in objectives],
    )
    optimum = find_constrained_optimum(losses[:, None], gains[:, None], min_gain)
    if optimum.violations[0] > 0:
        return 2 * _MAX_ABSOLUTE_LOG + _compute_signed_log(optimum.violations[0])
    return _compute_signed_log(optimum.losses[0])


def _select_proxy_sampler(plan: Plan) -> Sampler:
    """Return the sampler with which an adaptive sweep compares its trials.

    It is the study's first sampler whose guidance has a weight and needs no auxiliary network. If there is none, it is
    the first sampler with its guidance replaced by classifier-free guidance.
    """
    samplers = plan.config.sample.build_samplers()
    for sampler in samplers:
        guidance = sampler.guidance
        if guidance.has_weight and guidance.get_required_branches(2) <= {Branch.CONDITIONAL, Branch.UNCONDITIONAL}:
            return sampler
    return samplers[0].model_copy(update={"guidance": GUIDANCE.build("cfg")})


def _compute_signed_log(value: float) -> float:
    """Return sign(value) · (log abs(value) + `_MAX_ABSOLUTE_LOG`), or 0 for 0, which is bounded and preserves order."""
    return math.copysign(math.log(abs(value)) + _MAX_ABSOLUTE_LOG, value) if value else 0.0
