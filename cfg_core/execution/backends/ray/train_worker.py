"""The training loop of a Ray Train worker, and the setup of its torch.distributed process group."""

import socket
import tempfile
import uuid
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from cfg_core.execution.backends.ray.pool_worker import WorkerSetup
from cfg_core.execution.backends.ray.progress_reporter import ProgressReporter
from cfg_core.execution.batching import iter_batch
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.storage.dataset_transfer import DATA_TIMEOUT_SECONDS
from cfg_core.training.trainer import DivergedError
from cfg_core.training.worker import Worker
from cfg_core.utils.acceleration import configure_device

# Workers that have the dataset block in their first collective, while another node waits for it and downloads it.
_PROCESS_GROUP_TIMEOUT = timedelta(seconds=2 * DATA_TIMEOUT_SECONDS)


def run_training_tasks(setup: WorkerSetup, cpu_count: int, tasks: Sequence[Task]) -> None:
    """Run `tasks` in order as one worker of a Ray Train run, and report the outcome of each to the driver.

    Divergence is reported as the task's failure. Any other exception ends the workers, and Ray Train restarts them.

    Args:
        setup: The study's config and store.
        cpu_count: The number of torch threads.
        tasks: The training tasks, which are the same on every worker of the run.
    """
    train_context = ray.train.get_context()
    worker = Worker(
        device=_get_assigned_device(),
        rank=train_context.get_world_rank(),
        world_size=train_context.get_world_size(),
        accumulation_steps=setup.config.train.accumulate,
        compiled=setup.compiled,
    )
    configure_device(cpu_count, worker.device)
    if worker.world_size > 1:
        _init_process_group(worker)

    context = TaskContext(setup.config, setup.store, worker, ProgressReporter(worker, ray.train.report).report_progress)
    trained_keys: set[str] = set()
    failures: dict[str, str | None] = {}
    for next_index, task in enumerate(iter_batch(tasks, context), start=1):
        failures[task.key] = None
        try:
            task.run(context)
        except DivergedError as error:
            failures[task.key] = str(error)

        # Consecutive reports block, so the outcomes of an ensemble are reported together.
        trained_keys.update(context.running_keys)
        if next_index == len(tasks) or tasks[next_index].key not in trained_keys:
            ray.train.report({"outcomes": list(failures.items())})
            failures.clear()

    if worker.world_size > 1:
        distributed.destroy_process_group()


def _get_assigned_device() -> torch.device:
    """Return the GPU that Ray Train has assigned to this worker, or the CPU if it has none."""
    if not ray.get_gpu_ids():
        return torch.device("cpu")
    from ray.train.torch import get_device

    return get_device()


def _init_process_group(worker: Worker) -> None:
    """Join the torch.distributed process group, with NCCL on GPUs or Gloo on CPUs. All workers must call it."""
    is_single_node = broadcast_from_rank_zero(len(ray.nodes()) == 1)
    store = _create_file_store(worker) if is_single_node else _create_tcp_store(worker)
    store.set_timeout(_PROCESS_GROUP_TIMEOUT)  # NCCL connects through the store at the first collective.

    backend = "nccl" if worker.device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=worker.rank, world_size=worker.world_size, timeout=_PROCESS_GROUP_TIMEOUT
    )


def _create_file_store(worker: Worker) -> distributed.Store:
    """Create the rendezvous store for a single node. Unlike a TCP store, it opens no port and makes no DNS query."""
    path = Path(tempfile.gettempdir(), f"cfg-core-{uuid.uuid4().hex}")
    return distributed.FileStore(broadcast_from_rank_zero(str(path)), worker.world_size)


def _create_tcp_store(worker: Worker) -> distributed.Store:
    """Create a rendezvous store that listens only on rank 0's node address. torch's default binds every interface."""
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if worker.is_leader else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else None)
    descriptor = listener.detach() if listener else None
    return distributed.TCPStore(
        host, port, worker.world_size, worker.is_leader, master_listen_fd=descriptor, use_libuv=False
    )
