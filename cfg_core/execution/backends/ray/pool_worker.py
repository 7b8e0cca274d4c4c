"""The functions that run remotely, as Ray tasks or on GPU actors."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import ray
import torch

from cfg_core.config.schema import StudyConfig
from cfg_core.data.dataset import is_dataset_cached
from cfg_core.execution.batching import iter_batch
from cfg_core.execution.tasks.base import ShardedTask, Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.storage.store import Store
from cfg_core.training.worker import Worker
from cfg_core.user_code.session import verify_dependencies
from cfg_core.user_code.snapshot import Snapshot
from cfg_core.utils.acceleration import configure_device


class WorkerSetup(NamedTuple):
    """The inputs of a remote worker's `TaskContext`. It is passed by reference, since `store` may hold credentials.

    Attributes:
        run_id: A unique id of this run. If the caller owns Ray, one process may receive the tasks of several runs.
        config: The study's config.
        store: The study's output directory.
        compiled: Whether to use torch.compile.
        snapshots: The study's live callables. A worker can load them for as long as it holds this setup.
    """

    run_id: str
    config: StudyConfig
    store: Store
    compiled: bool
    snapshots: tuple[Snapshot, ...] = ()


# The context of this process's latest run, by run id. It keeps the networks loaded between calls.
_context_cache: dict[str, TaskContext] = {}


def _get_assigned_device() -> torch.device:
    """Return the CUDA device if Ray has assigned a GPU to this process, or else the CPU."""
    return torch.device("cuda" if ray.get_gpu_ids() else "cpu")


def _get_context(setup: WorkerSetup) -> TaskContext:
    """Configure torch for the resources that Ray has assigned, and return the cached context of the run."""
    cpu_count = int(ray.get_runtime_context().get_assigned_resources()["CPU"])
    device = _get_assigned_device()
    configure_device(cpu_count, device)

    if setup.run_id not in _context_cache:
        _context_cache.clear()
        _context_cache[setup.run_id] = TaskContext(setup.config, setup.store, Worker(device, compiled=setup.compiled))
    return _context_cache[setup.run_id]


def check_node_storage(store: Store, marker_file: str, data_key: str) -> tuple[bool, bool]:
    """Return whether this node finds `marker_file` in `store`, and whether its cache has the dataset `data_key`."""
    return store.is_file(marker_file), is_dataset_cached(data_key)


def run_tasks(setup: WorkerSetup, tasks: Sequence[Task]) -> dict[str, str | None]:
    """Run `tasks` in order. Those that are done are skipped, since the call is retried after a worker's death.

    Returns:
        The result of `Task.try_run` for each task that ran, by key.
    """
    context = _get_context(setup)
    unfinished_tasks = [task for task in tasks if not all(map(setup.store.read_record, task.output_files))]
    return {task.key: task.try_run(context) for task in iter_batch(unfinished_tasks, context)}


def run_shards(setup: WorkerSetup, task: ShardedTask, shards: Sequence[range]) -> list[Any]:
    """Run `shards` of `task`, and return their results in order.

    It raises a `WorkError` if user code has read a file that its cache key lacks, or that has changed.
    """
    shard_results = [task.run_shard(_get_context(setup), shard) for shard in shards]
    verify_dependencies()  # The process that stores the results cannot see which files user code has read here.
    return shard_results


def merge_shards(setup: WorkerSetup, task: ShardedTask, *result_groups: list[Any]) -> None:
    """Write the files of `task` from `result_groups`, which are the outputs of its `run_shards` calls in order."""
    task.merge_shards(_get_context(setup), list(chain.from_iterable(result_groups)))
