"""The order of a study's strategies, and the loop that submits their tasks.

To add a strategy, write a `Strategy` generator in `cfg_core/search/strategies/`, and add it to one of the lists here.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from cfg_core.errors import InputError
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.strategies.confirmation import can_confirm, confirm_winner
from cfg_core.search.strategies.early_stopping import prune_trials
from cfg_core.search.strategies.ema_checkpoints import store_ema_checkpoints
from cfg_core.search.strategies.grid import evaluate_grid, train_models
from cfg_core.search.strategies.joint import run_joint_searches
from cfg_core.search.strategies.real_data import get_evaluator_failure, get_real_data_failures, measure_real_data
from cfg_core.search.strategies.sampler_checks import check_external_samplers
from cfg_core.search.strategies.seeds import add_seeds
from cfg_core.search.strategies.stored_samples import restore_stored_samples
from cfg_core.search.strategies.students import distill_winner
from cfg_core.search.strategies.tpe import run_tpe_search
from cfg_core.search.strategies.weight import has_weight_search, search_weights

Strategy = Callable[[Plan], TaskBatches]

SETUP_STRATEGIES: list[Strategy] = [
    check_external_samplers,
    measure_real_data,
]
TRIAL_SELECTION_STRATEGIES: list[Strategy] = [
    run_tpe_search,
    prune_trials,
]
EVALUATION_STRATEGIES: list[Strategy] = [
    evaluate_grid,
    run_joint_searches,
    search_weights,
    add_seeds,
]
FINALIZATION_STRATEGIES: list[Strategy] = [
    store_ema_checkpoints,
    confirm_winner,
    restore_stored_samples,
    distill_winner,
]


def iter_task_batches(plan: Plan, evaluates: bool = True) -> Iterator[list[Task]]:
    """Run the strategies in order, and submit their tasks to the scheduler.

    The iteration ends early if the evaluator is unusable or the real data cannot be measured.

    Args:
        plan: The plan to extend. Strategies that have already finished on it are skipped.
        evaluates: If False, evaluate only what is required to decide which models to train.

    Yields:
        The scheduler's awaited tasks, which the caller must execute before it resumes the iteration. A batch whose
        results are all stored is not yielded.

    Raises:
        InputError: If a required batch exceeds `sample.budget`.
    """
    strategies = _select_strategies(plan, evaluates)
    for index, strategy in enumerate(strategies):
        if not plan.proposals.is_finished(strategy):
            if strategy is measure_real_data:  # Training does not depend on the real data's scores.
                plan.scheduler.expected_tasks = _find_first_training_tasks(plan, strategies[index + 1 :])
            for tasks in strategy(plan):
                if strategy is not distill_winner:  # `sample.budget` limits only the search for the verdict.
                    _allocate_budget(plan, [task for task in tasks if isinstance(task, EvaluationTask)])
                plan.scheduler.submit_tasks(_group_by_model(tasks))
                awaited_tasks = plan.scheduler.get_awaited_tasks()
                if awaited_tasks:
                    yield awaited_tasks
            plan.scheduler.expected_tasks = ()
            plan.proposals.mark_finished(strategy)

        if strategy is measure_real_data and (get_evaluator_failure(plan) or get_real_data_failures(plan)):
            return


def replay_plan(plan: Plan) -> list[Task]:
    """Extend `plan` as far as the stored results allow, and return the tasks that would run next.

    No task is executed. The result is [] if the study is complete, or if its evaluator is unusable.
    """
    return next(iter_task_batches(plan), [])


def can_add_cells(plan: Plan) -> bool:
    """Return True if a search, the sequential test or the confirmation may add cells to the replayed `plan`."""
    is_enabled_by_strategy = {
        run_tpe_search: bool(plan.remaining_trial_count),
        run_joint_searches: bool(plan.active_searches),
        search_weights: any(has_weight_search(plan, variant) for variant in plan.variants),
        add_seeds: bool(plan.config.sweep.max_seed_count),
        confirm_winner: can_confirm(plan),
    }
    is_finished = plan.proposals.is_finished
    return any(is_enabled and not is_finished(strategy) for strategy, is_enabled in is_enabled_by_strategy.items())


def _select_strategies(plan: Plan, evaluates: bool) -> list[Strategy]:
    """Return the strategies that this run needs, in execution order.

    If `evaluates` is False, they only train the models and compute the scores that decide which ones to train.
    """
    trains_flows = not plan.external_models and TrainModel not in plan.scheduler.skipped_types
    selects_trials = plan.config.sweep.is_adaptive and trains_flows

    strategies: list[Strategy] = []
    if evaluates or selects_trials:
        strategies += SETUP_STRATEGIES
    if selects_trials:
        strategies += TRIAL_SELECTION_STRATEGIES
    if evaluates or plan.config.sweep.max_seed_count:  # The sequential test needs scores to select the seeds to train.
        strategies += EVALUATION_STRATEGIES
    else:
        strategies.append(train_models)
    if evaluates:
        strategies += FINALIZATION_STRATEGIES
    return strategies


def _find_first_training_tasks(plan: Plan, strategies: Sequence[Strategy]) -> list[Task]:
    """Return the training tasks that the first batch of `strategies` contains or depends on, without submitting them.

    The generator of that batch is discarded, so a strategy must record no decision before its first batch.
    """
    batches = chain.from_iterable(strategy(plan) for strategy in strategies)
    batch = next(batches)
    plan.scheduler.load_records(batch)

    tasks: list[Task] = []
    for task in batch:
        if not plan.scheduler.is_done(task):
            tasks += [task, *task.dependencies]
    return [task for task in tasks if isinstance(task, TrainModel)]


def _group_by_model(tasks: Sequence[Task]) -> list[Task]:
    """Reorder `tasks` so that the evaluations of one model are adjacent, and a worker loads that model once."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        group_key = task.model.key if isinstance(task, EvaluationTask) else task.key
        groups.setdefault(group_key, []).append(task)
    return list(chain.from_iterable(groups.values()))


def _allocate_budget(plan: Plan, tasks: list[EvaluationTask]) -> None:
    """Charge the forward passes of `tasks` to `sample.budget`, or raise `InputError` if they exceed it.

    A strategy must therefore check `Plan.fits_budget` before an optional batch.
    """
    if not plan.fits_budget(tasks):
        allocated_count = plan.proposals.count_forward_passes()
        required_count = plan.proposals.count_forward_passes(tasks)
        raise InputError(
            f"sample.budget: {plan.config.sample.budget:,} forward passes are too few: {allocated_count:,} are "
            f"allocated and the next batch requires {required_count - allocated_count:,}. "
            f"Set sample.budget to at least {required_count}."
        )
    plan.proposals.allocate_forward_passes(tasks)
