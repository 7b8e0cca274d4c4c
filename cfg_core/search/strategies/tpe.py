"""The search over a sweep's ranges with Optuna's tree-structured Parzen estimator (TPE).

Points are suggested in synchronous batches, so they do not depend on the order in which trials finish.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from cfg_core.config.ranges import SweepRange
from cfg_core.config.training_space import Hyperparameters
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.proxy_objective import are_tasks_complete, build_proxy_tasks, compute_proxy_objective
from cfg_core.search.strategies.early_stopping import prune_trials
from cfg_core.search.strategies.grid import add_trial, update_expected_tasks
from cfg_core.storage.store import Record

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_STARTUP_TRIAL_COUNT = 5  # The first batch is random.
_MAX_TPE_BATCH_COUNT = 4
_MIN_TPE_BATCH_SIZE = 2
_MAX_SUGGESTION_ATTEMPTS = 20  # A duplicate point is drawn again, but a small space may have no new point.
_INTEGER_AXES = {"model.width", "model.depth", "train.steps", "train.batch_size"}


def run_tpe_search(plan: Plan) -> TaskBatches:
    """Score the current trials and add a batch of new ones, until the sweep has `sweep.trials` points.

    The last batch is added to `plan`, but later strategies train and evaluate it.

    Yields:
        The tasks of early stopping, and the proxy evaluations of the trials that it has not pruned.
    """
    while plan.remaining_trial_count:
        yield from prune_trials(plan)
        yield from _score_trials(plan)

        tpe_trial_count = len(plan.sweep_state.suggestions) + plan.remaining_trial_count - _STARTUP_TRIAL_COUNT
        batch_size = max(_MIN_TPE_BATCH_SIZE, math.ceil(tpe_trial_count / _MAX_TPE_BATCH_COUNT))
        for point in _suggest_points(plan, min(batch_size, plan.remaining_trial_count)):
            add_trial(plan, point)
        update_expected_tasks(plan)


def get_initial_points(plan: Plan) -> list[Hyperparameters]:
    """Return the sweep's points from earlier runs, completed with random ones to five (or `sweep.trials`, if fewer).

    New points are appended to `plan.sweep_state.suggestions`. `sweep.trials` must be set.
    """
    stored_suggestions = plan.sweep_state.suggestions[: plan.config.sweep.trials]
    points = [_to_hyperparameters(plan, suggestion) for suggestion in stored_suggestions]
    missing_count = min(_STARTUP_TRIAL_COUNT - len(points), plan.remaining_trial_count)
    return [*points, *_suggest_points(plan, missing_count)]


def _score_trials(plan: Plan) -> TaskBatches:
    """Yield the proxy evaluations of the active trials that have no proxy objective yet, and record it."""
    tasks_by_trial = {}
    for trial in plan.active_trials:
        if trial.flow_spec is not None and "quality" not in plan.sweep_state.get_outcome(trial.key):
            tasks_by_trial[trial.key] = build_proxy_tasks(plan, trial.flow_spec)
    yield list(chain.from_iterable(tasks_by_trial.values()))

    for trial_key, tasks in tasks_by_trial.items():
        if are_tasks_complete(plan, tasks):
            plan.sweep_state.record_outcome(trial_key, quality=compute_proxy_objective(plan, tasks))


def _suggest_points(plan: Plan, point_count: int) -> Iterator[Hyperparameters]:
    """Yield `point_count` points from Optuna's TPE sampler, and append them to the sweep state's suggestions.

    The sampler is fitted to the earlier suggestions, of which those without a final proxy objective count as infinitely
    bad. A point repeats an earlier one only if `_MAX_SUGGESTION_ATTEMPTS` attempts give no new one.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    suggestions = plan.sweep_state.suggestions
    distributions = _build_distributions(plan)

    optuna_study = optuna.create_study()
    for suggestion in suggestions:
        trial_key = plan.sweep_space.build_spec(_to_hyperparameters(plan, suggestion)).key
        value = plan.sweep_state.get_outcome(trial_key).get("quality", math.inf)
        optuna_study.add_trial(optuna.trial.create_trial(params=suggestion, distributions=distributions, value=value))

    for _ in range(point_count):
        # Each point has its own seed, so that a resumed run suggests the same points.
        optuna_study.sampler = optuna.samplers.TPESampler(seed=len(suggestions), n_startup_trials=_STARTUP_TRIAL_COUNT)
        for _ in range(_MAX_SUGGESTION_ATTEMPTS):
            suggestion = _round_suggestion(plan, optuna_study.ask(distributions).params)
            if suggestion not in suggestions:
                break
        suggestions.append(suggestion)
        yield _to_hyperparameters(plan, suggestion)


def _build_distributions(plan: Plan) -> dict[str, "BaseDistribution"]:
    """Return the Optuna distribution of each axis. That of a list is categorical over its indices."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    distributions: dict[str, BaseDistribution] = {}
    for axis, values in plan.config.sweep.axes.items():
        if not isinstance(values, SweepRange):
            distributions[axis] = CategoricalDistribution(range(len(values)))
            continue
        low, high = values.bounds
        if axis in _INTEGER_AXES:
            distributions[axis] = IntDistribution(int(low), int(high), log=values.is_log)
        else:
            distributions[axis] = FloatDistribution(low, high, log=values.is_log)
    return distributions


def _to_hyperparameters(plan: Plan, suggestion: Record) -> Hyperparameters:
    """Convert an Optuna `suggestion`, which holds an index for each axis that is a list, to the axes' values."""
    point = {}
    for axis, values in plan.config.sweep.axes.items():
        point[axis] = suggestion[axis] if isinstance(values, SweepRange) else values[suggestion[axis]]
    return point


def _round_suggestion(plan: Plan, suggestion: Record) -> Record:
    """Return `suggestion` with each float rounded by its axis's `round_value`. Integers and list indices stay."""
    axes = plan.config.sweep.axes
    return {
        axis: axes[axis].round_value(value) if isinstance(value, float) else value for axis, value in suggestion.items()
    }
