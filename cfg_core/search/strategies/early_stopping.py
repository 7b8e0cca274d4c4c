"""Early stopping: successive halving of a sweep's trials, with the first seed's training steps as the resource."""

import math

from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.proxy_objective import are_tasks_complete, build_proxy_tasks, compute_proxy_objective
from cfg_core.search.pruner import SuccessiveHalvingPruner
from cfg_core.search.strategies.grid import update_expected_tasks

# The rungs are at 1/4 and 1/2 of the steps. Two trials always continue, so that the winner has a competitor.
_PRUNER = SuccessiveHalvingPruner(rung_count=2, min_promotion_count=2)


def prune_trials(plan: Plan) -> TaskBatches:
    """Stop the worst trials at each rung (1/4 and 1/2 of the training steps), if `sweep.early_stop` is set.

    A trial is compared once at each rung, with all that have reached it, and not after its model is fully trained. Its
    proxy objective, and whether it is stopped, are recorded in `plan.sweep_state`. The better half, and at least two,
    continue. A trial whose evaluation failed is neither recorded nor stopped.

    Yields:
        The low-fidelity evaluation tasks of each rung.
    """
    if not plan.config.sweep.early_stop:
        return

    for rung in range(_PRUNER.rung_count):
        tasks_by_trial = _build_rung_tasks(plan, rung)
        rung_tasks: list[EvaluationTask] = []
        for tasks in tasks_by_trial.values():
            rung_tasks += tasks
        yield rung_tasks

        # A trial whose evaluation failed is not pruned, so that its failure is the one reported.
        measured_keys = [key for key, tasks in tasks_by_trial.items() if are_tasks_complete(plan, tasks)]
        for key in measured_keys:
            value = compute_proxy_objective(plan, tasks_by_trial[key])
            plan.sweep_state.record_outcome(key, rungs=_get_rung_values(plan, key) | {_format_rung(rung): value})

        promoted_keys = set(_PRUNER.select_promoted(_rank_trials(plan, rung)))
        for key in measured_keys:
            if key not in promoted_keys:
                plan.sweep_state.record_outcome(key, stopped=True)
        update_expected_tasks(plan)


def _build_rung_tasks(plan: Plan, rung: int) -> dict[str, list[EvaluationTask]]:
    """Return the evaluation tasks of each trial that has yet to be compared at `rung`, by the trial's key."""
    tasks_by_trial = {}
    for trial in plan.active_trials:
        spec = trial.flow_spec
        has_rung_value = _format_rung(rung) in _get_rung_values(plan, trial.key)
        if spec is None or has_rung_value or plan.scheduler.is_done(trial.tasks[0]):
            continue
        step_counts = _PRUNER.get_resources(_PRUNER.get_min_resource(spec.steps), spec.steps)
        tasks_by_trial[trial.key] = build_proxy_tasks(plan, spec.replace_fields(stop_at=math.ceil(step_counts[rung])))
    return tasks_by_trial


def _rank_trials(plan: Plan, rung: int) -> list[str]:
    """Return the keys of the trials that have reached `rung` in any run, the best first."""
    rung_name = _format_rung(rung)
    keys = [key for key in plan.trials if rung_name in _get_rung_values(plan, key)]
    return sorted(keys, key=lambda key: _get_rung_values(plan, key)[rung_name])


def _get_rung_values(plan: Plan, trial_key: str) -> dict[str, float]:
    """Return the trial's recorded proxy objective (lower is better) at each rung it has reached, by the rung's name."""
    return plan.sweep_state.get_outcome(trial_key).get("rungs", {})


def _format_rung(rung: int) -> str:
    """Return the name of `rung` in the stored sweep state, which counts from 1."""
    return str(rung + 1)
