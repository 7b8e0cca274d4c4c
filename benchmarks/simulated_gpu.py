"""Stand-ins for the functions that Ray's workers run. They sleep instead of computing, and log when they do.

This module must not import torch, so that the processes of 64 GPUs fit in one machine's memory.
"""

import os
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

LOG_COLUMNS = ("gpu", "start", "seconds", "is_training")


class SimulatedTask(NamedTuple):
    """What a worker receives in place of a task.

    Attributes:
        files: The content of each output file, by name. The first name is the task's key.
        seconds: The time that one GPU takes for all shards.
        shard_count: The number of shards.
        merge_seconds: The further time that it takes to merge them.
    """

    files: dict[str, bytes]
    seconds: float
    shard_count: int = 1
    merge_seconds: float = 0.0


class SimulatedSetup(NamedTuple):
    """What a worker receives in place of the `WorkerSetup`.

    Attributes:
        directory: It contains the study's output directory "study", and the logs in "intervals".
        import_seconds: The idle time before the first task of each process, which would import torch.
    """

    directory: Path
    import_seconds: float


@cache
def _simulate_imports(seconds: float) -> None:
    """Sleep for `seconds`, once in each process."""
    time.sleep(seconds)


def _occupy_gpu(setup: SimulatedSetup, seconds: float, is_training: bool = False) -> None:
    """Sleep for `seconds`, and log the values of `LOG_COLUMNS`. Oversleeping counts as idle."""
    import ray  # The driver imports this module before it has configured Ray's environment.

    _simulate_imports(setup.import_seconds)
    (gpu_id,) = ray.get_gpu_ids()
    with (setup.directory / "intervals" / f"{os.getpid()}.csv").open("a") as log_file:
        print(gpu_id, time.time(), seconds, is_training, sep=",", file=log_file)
    time.sleep(seconds)


def _write_files(setup: SimulatedSetup, task: SimulatedTask) -> None:
    """Write the output files of `task` atomically."""
    temporary_path = setup.directory / f"{os.getpid()}.tmp"
    for name, content in task.files.items():
        path = setup.directory / "study" / name
        path.parent.mkdir(exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)


def run_tasks(setup: SimulatedSetup, tasks: Sequence[SimulatedTask]) -> None:
    """Stand in for `pool_worker.run_tasks`."""
    for task in tasks:
        _occupy_gpu(setup, task.seconds + task.merge_seconds)
        _write_files(setup, task)


def run_shards(setup: SimulatedSetup, task: SimulatedTask, shards: Sequence[range]) -> None:
    """Stand in for `pool_worker.run_shards`."""
    _occupy_gpu(setup, task.seconds * len(shards) / task.shard_count)


def merge_shards(setup: SimulatedSetup, task: SimulatedTask, *result_groups: None) -> None:
    """Stand in for `pool_worker.merge_shards`."""
    _occupy_gpu(setup, task.merge_seconds)
    _write_files(setup, task)


def run_training_tasks(setup: SimulatedSetup, cpu_count: int, tasks: Sequence[SimulatedTask]) -> None:
    """Stand in for `train_worker.run_training_tasks`. Data-parallel workers divide a task's time equally."""
    import ray.train

    context = ray.train.get_context()
    for task in tasks:
        _occupy_gpu(setup, task.seconds / context.get_world_size(), is_training=True)
        if context.get_world_rank() == 0:
            _write_files(setup, task)
        ray.train.report({"outcomes": [(next(iter(task.files)), None)]})


def launch_ray_train(config: dict[str, Any]) -> None:
    """Call `trainer.launch_ray_train`, with workers that import this module in place of `train_worker`."""
    from unittest.mock import patch

    from cfg_core.execution.backends.ray import trainer

    with patch.object(trainer, "_run_worker", _run_train_worker):
        trainer.launch_ray_train(config)


def _run_train_worker(config: dict[str, Any]) -> None:
    """Call `trainer._run_worker`, which imports this module in place of `train_worker`."""
    from cfg_core.execution.backends.ray import trainer

    sys.modules["cfg_core.execution.backends.ray.train_worker"] = sys.modules[__name__]
    trainer._run_worker(config)
