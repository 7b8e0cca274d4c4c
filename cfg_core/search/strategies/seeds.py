"""`sweep.seeds.until_decided`: after each interim analysis of the sequential test, the contenders get more seeds."""

from collections.abc import Iterable
from itertools import chain, pairwise, product

from cfg_core.analysis.sequential import StopReason, get_interim_seed_counts
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.specs import FlowSpec, to_flow_spec
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.queries import query_interim_result, query_pass_budgets
from cfg_core.search.strategies.weight import get_planned_weights
from cfg_core.search.variant import Variant


def add_seeds(plan: Plan) -> TaskBatches:
    """Add seeds to the variants that the sequential test has not ruled out, until the test stops.

    It does nothing without `sweep.seeds.until_decided`. It also stops if the next seeds and a confirmation exceed
    `sample.budget`, or if their models are not stored and this run trains none. A new seed is evaluated at the values
    of w that its variant's first seeds have. Each entry of `sample.passes` has its own test.

    Yields:
        The training and evaluation tasks that each further interim analysis needs.
    """
    if plan.config.sweep.max_seed_count:
        for pass_budget in query_pass_budgets(plan):
            yield from _add_seeds_at_budget(plan, pass_budget)
    plan.proposals.set_contenders([])


def _add_seeds_at_budget(plan: Plan, pass_budget: int | None) -> TaskBatches:
    """Run the sequential test of `add_seeds` on the variants that are ranked at `pass_budget`."""
    proposals = plan.proposals
    interim = None
    for seed_count, next_seed_count in pairwise(get_interim_seed_counts(plan.config.sweep.max_seed_count)):
        interim = query_interim_result(plan, pass_budget, seed_count, interim)
        if interim is None or interim.analysis.stop_reason is not StopReason.OPEN:
            break
        proposals.set_contenders(interim.contenders)

        weights = get_planned_weights(plan)
        models: dict[Variant, list[FlowSpec]] = {}
        tasks: dict[Variant, list[EvaluationTask]] = {}
        for variant in interim.contenders:
            spec = to_flow_spec(variant.models[0])
            added_seeds = range(len(variant.models), next_seed_count)
            models[variant] = [plan.sweep_space.replace_seed(spec, seed) for seed in added_seeds]
            grid = product(models[variant], sorted(weights[variant]))
            tasks[variant] = [plan.build_task(model, variant.sampler, w) for model, w in grid]
        evaluation_tasks = list(chain.from_iterable(tasks.values()))

        confirmation_pass_count = 0
        if plan.config.score.confirm:
            confirmation_pass_count = next_seed_count * max(task.forward_pass_count for task in evaluation_tasks)
        if not plan.fits_budget(evaluation_tasks, confirmation_pass_count):
            proposals.mark_seeds_over_budget()
            break
        if not _are_models_stored_or_trainable(plan, chain.from_iterable(models.values())):
            break

        for variant in interim.contenders:
            proposals.add_seeds(variant, models[variant], tasks[variant])
        training_tasks: list[Task] = []
        for trial in plan.active_trials:
            training_tasks += trial.tasks
        yield [*training_tasks, *evaluation_tasks]


def _are_models_stored_or_trainable(plan: Plan, models: Iterable[FlowSpec]) -> bool:
    """Return True if `models` are stored or can be trained. The command `evaluate` trains nothing."""
    tasks = [TrainModel(model.training_spec) for model in models]
    plan.scheduler.load_records(tasks)
    return TrainModel not in plan.scheduler.skipped_types or all(map(plan.scheduler.is_done, tasks))
