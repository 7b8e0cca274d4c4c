"""The local backend, which runs tasks in the calling process, on its CPUs or on one GPU."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from cfg_core.config.schema import StudyConfig, TrainConfig
from cfg_core.errors import InputError
from cfg_core.execution.backends.thread_pool import can_run_in_thread, run_in_threads
from cfg_core.execution.batching import iter_batch
from cfg_core.execution.runtime_config import save_runtime_config, should_compile
from cfg_core.execution.scheduler import PollCallback, Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.flow.batch_runner import MAX_THREAD_COUNT
from cfg_core.training.worker import Worker
from cfg_core.utils.acceleration import configure_device, count_usable_gpus, get_default_device, use_runtime_settings


def select_local_device(train_config: TrainConfig) -> torch.device:
    """Return the CPU if `train.gpus` is 0, or else the default device, which is a GPU if one is usable.

    Raises:
        InputError: If `train.gpus` is positive and no GPU is usable.
    """
    if train_config.gpus and not count_usable_gpus():
        raise InputError(
            f"train.gpus: {train_config.gpus:g} GPU(s) are requested, but this machine has no GPU that torch can use. "
            "Set train.gpus=0 to run on the CPU."
        )
    return torch.device("cpu") if train_config.gpus == 0 else get_default_device()


def run_locally(
    config: StudyConfig, scheduler: Scheduler, rounds: Iterable[Sequence[Task]], on_poll: PollCallback
) -> None:
    """Run a study's tasks in this process.

    It first decides whether to use torch.compile, and saves that in the runtime config. On a CPU without compilation,
    the tasks of small networks run in threads. Task failures are recorded in `scheduler`.

    Args:
        config: The study's config.
        scheduler: Supplies the ready tasks and records their outcomes.
        rounds: An iterable that submits tasks to `scheduler` as it advances. It is advanced when no task is pending.
        on_poll: Called before each task and whenever a task reports progress.

    Raises:
        InputError: If `train.gpus` is positive and no GPU is usable.
        WorkError: If a disk is full.
    """
    device = select_local_device(config.train)
    on_gpu = device.type != "cpu"
    cpu_count = config.train.cpus or torch.get_num_threads()
    compiled = should_compile(config, scheduler, worker_count=1 if on_gpu else cpu_count, on_gpus=on_gpu)
    save_runtime_config(config, scheduler.store, compiled=compiled)
    thread_count = 1 if compiled or on_gpu else min(cpu_count, MAX_THREAD_COUNT)

    # Gradient accumulation emulates `train.workers` data-parallel workers in one process.
    worker = Worker(device, accumulation_steps=config.train.workers * config.train.accumulate, compiled=compiled)
    create_context = partial(TaskContext, config, scheduler.store, worker)

    def report_progress(keys: Sequence[str], completed_count: int, total_count: int) -> None:
        scheduler.update_progress(keys, completed_count, total_count)
        on_poll(None)

    context = create_context(report_progress)
    with use_runtime_settings(cpu_count, device):
        for _ in rounds:
            while ready_tasks := scheduler.get_ready_tasks():
                threaded_tasks = [task for task in ready_tasks if thread_count > 1 and can_run_in_thread(task, config)]
                if threaded_tasks:
                    configure_device(cpu_count // thread_count, device)
                    run_in_threads(threaded_tasks, scheduler, thread_count, create_context, on_poll)
                    configure_device(cpu_count, device)

                remaining_tasks = [task for task in ready_tasks if task.key in scheduler.pending_tasks]
                for task in iter_batch(remaining_tasks, context):
                    on_poll(None)
                    scheduler.finalize_task(task.key, task.try_run(context))
