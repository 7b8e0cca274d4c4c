"""Grouping of tasks into batches, each of which one worker runs in sequence.

Every backend uses it. Within a batch, small networks train as one ensemble, a model is loaded once for all of its
cells, and cells that differ only in w can share their forward passes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.specs import TrainingSpec
from cfg_core.training.ensemble import is_small_network

_MAX_BATCH_TASK_COUNT = 9  # Small batches balance the load of the workers.
_LOOKAHEAD_TASK_COUNT = 32
_ARCHITECTURE_FIELDS = ("role", "net", "width", "depth", "batch_size")


def build_batches(tasks: Sequence[Task], worker_count: int) -> list[list[Task]]:
    """Split `tasks` into batches of at most `_MAX_BATCH_TASK_COUNT` tasks that have the same `batch_key`.

    Args:
        tasks: Tasks that do not depend on each other.
        worker_count: The number of batches that can run at once. A batch has at most
            ceil(len(tasks) / worker_count) tasks, so there may be fewer batches than workers: 9 tasks for 4 workers
            form 3 batches of 3.

    Returns:
        The batches, in the order in which their keys first occur. The tasks of one key keep their order.
    """
    tasks_by_key: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        tasks_by_key[task.batch_key].append(task)

    batch_size = min(_MAX_BATCH_TASK_COUNT, math.ceil(len(tasks) / worker_count))
    batches = []
    for group in tasks_by_key.values():
        for start in range(0, len(group), batch_size):
            batches.append(group[start : start + batch_size])
    return batches


def build_training_batches(tasks: Sequence[TrainModel], worker_count: int) -> list[list[Task]]:
    """Split training `tasks` for a backend that starts new processes for each batch.

    Args:
        tasks: Tasks that do not depend on each other.
        worker_count: The number of batches that can run at once.

    Returns:
        The batches, in the order in which they should start.
    """
    small_tasks = [task for task in tasks if is_small_network(task.spec)]
    large_tasks = [task for task in tasks if not is_small_network(task.spec)]
    return [*_spread_large_networks(large_tasks, worker_count), *_stack_small_networks(small_tasks, worker_count)]


def count_concurrent_batches(tasks: Iterable[TrainModel]) -> int:
    """Return how many batches `tasks` form with unlimited workers: one per large network and per small trial."""
    return len({_get_trial_key(task) if is_small_network(task.spec) else task.key for task in tasks})


def _get_trial_key(task: Task) -> str:
    """Return the key of the trial of `task`, or the task's own key if it has no trial."""
    return task.trial or task.key


def _stack_small_networks(tasks: Sequence[TrainModel], worker_count: int) -> list[list[Task]]:
    """Return a batch for each trial, or `build_batches(tasks, worker_count)` if that has fewer batches.

    Starting a batch's processes takes as long as training a small network, and the networks of a batch share steps.
    """
    tasks_by_trial: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        tasks_by_trial[_get_trial_key(task)].append(task)
    return min(list(tasks_by_trial.values()), build_batches(tasks, worker_count), key=len)


def _spread_large_networks(tasks: Sequence[TrainModel], worker_count: int) -> list[list[Task]]:
    """Give each architecture its share of `worker_count` by estimated cost, and deal its tasks to that many batches.

    A batch has one architecture, so that its workers compile once, and one that runs out of memory fails no other.
    Guiding classifiers come first, since the cells of every seed depend on them, and then the costliest batches.
    """
    tasks_by_architecture: dict[str, list[TrainModel]] = defaultdict(list)
    for task in sorted(tasks, key=_estimate_training_cost, reverse=True):
        tasks_by_architecture[get_architecture_key(task.spec)].append(task)

    total_cost = _estimate_batch_cost(tasks)
    batches = []
    for group in tasks_by_architecture.values():
        batch_count = len(group)
        if len(tasks) > worker_count:
            batch_count = min(batch_count, math.ceil(worker_count * _estimate_batch_cost(group) / total_cost))
        batches += [group[index::batch_count] for index in range(batch_count)]

    batches.sort(key=lambda batch: (batch[0].spec.role != "guide", -_estimate_batch_cost(batch)))
    return [list(batch) for batch in batches]


def _estimate_training_cost(task: TrainModel) -> int:
    """Return a cost that is proportional to the forward passes of `task`, its depth and the square of its width."""
    width = getattr(task.spec, "width", None) or 1
    depth = getattr(task.spec, "depth", None) or 1
    return task.forward_pass_count * depth * width**2


def _estimate_batch_cost(tasks: Iterable[TrainModel]) -> int:
    """Return the total `_estimate_training_cost` of `tasks`."""
    return sum(map(_estimate_training_cost, tasks))


def get_architecture_key(spec: TrainingSpec) -> str:
    """Return a key that is equal for specs whose training steps need the same kernels and the same memory."""
    return str([getattr(spec, name, None) for name in _ARCHITECTURE_FIELDS])


def iter_batch(tasks: Sequence[Task], context: TaskContext) -> Iterator[Task]:
    """Yield `tasks` in order, setting `context.running_keys` and `context.upcoming_tasks` for each one.

    The upcoming tasks are the next `_LOOKAHEAD_TASK_COUNT` of `tasks`, whose work the running task may include. After
    the last task, the upcoming tasks and the prefetched samples of `context` are cleared.
    """
    for index, task in enumerate(tasks):
        context.running_keys = [task.key]
        context.upcoming_tasks = tasks[index + 1 : index + 1 + _LOOKAHEAD_TASK_COUNT]
        yield task
    context.upcoming_tasks = ()
    context.prefetched_samples = {}
