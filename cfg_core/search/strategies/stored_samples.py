"""Regeneration of corrupted sample files, for studies with `sample.keep`."""

from cfg_core.execution.tasks.restore_samples import RestoreSamples
from cfg_core.search.plan import Plan, TaskBatches


def restore_stored_samples(plan: Plan) -> TaskBatches:
    """Yield the tasks that regenerate the sample files that exist but are unreadable, if `sample.keep` is set.

    A completed evaluation never reads its sample files again, so no other step would detect the corruption.
    """
    if not plan.config.sample.keep:
        return

    stored_files = plan.store.get_file_sizes("samples")
    restore_tasks = []
    for evaluation in plan.evaluations:
        task = evaluation.task
        if not task.stores_features and plan.get_scores(task):
            restore_tasks += [RestoreSamples(task, shard) for shard in task.shards]

    tasks_with_files = [task for task in restore_tasks if task.key in stored_files]
    readable_files = plan.store.read_records(task.key for task in tasks_with_files)
    yield [task for task in tasks_with_files if task.key not in readable_files]
