"""Checks that each external sampler uses its seeds and its guidance weight, before any result is attributed to them."""

from cfg_core.errors import InputError
from cfg_core.execution.scheduler import ERROR_LOG
from cfg_core.execution.tasks.cells.external_sampler import CheckExternalSampler, ExternalSamplerEvaluationTask
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.strategies.grid import get_initial_weights


def check_external_samplers(plan: Plan) -> TaskBatches:
    """Test each external sampler on a few samples.

    Yields:
        The check tasks, in one batch.

    Raises:
        InputError: If a sampler raises an exception or fails its check.
    """
    tasks = build_sampler_check_tasks(plan)
    yield tasks

    for task in tasks:
        if failure := plan.scheduler.failures.get(task.key):
            log_path = plan.store.format_path(ERROR_LOG)
            raise InputError(f"the model cannot be sampled: {failure}. The traceback is in {log_path}.")
        if fault := plan.scheduler.records[task.key]["fault"]:
            raise InputError(f"{fault}.")


def build_sampler_check_tasks(plan: Plan) -> list[CheckExternalSampler]:
    """Build a task for each variant of an external sampler, which checks that it uses its seeds and its weight.

    A joint search is checked on its representative variant only, and not on its winner.
    """
    search_winners = [search.variant for search in plan.searches]
    variants = [variant for variant in plan.variants if variant not in search_winners]
    variants += [search.representative_variant for search in plan.searches]

    checks = []
    for variant in variants:
        if not variant.models[0].requires_sampler_check:
            continue
        weights = [w for w in get_initial_weights(plan.config) if not variant.get_rejection_reason(w)]
        if len(weights) == 1:  # The check compares the samples at different weights.
            weights.append(weights[0] + 1)

        task = plan.build_task(variant.models[0], variant.sampler, weights[0])
        assert isinstance(task, ExternalSamplerEvaluationTask)
        checks.append(CheckExternalSampler(task, tuple(weights), plan.config.sample.batch_size))
    return checks
