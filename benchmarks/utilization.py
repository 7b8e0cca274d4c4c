"""The fraction of the time that simulated GPUs are busy, under the scheduler and the Ray backend of a real study.

`python -m benchmarks.utilization GPU_COUNT PROCESS_SECONDS IMPORT_SECONDS DIRECTORY` runs one simulation.

Starting a process is simulated too, since the nodes of a cluster do that in parallel: each of Ray's worker processes
sleeps for as long as this machine takes to import Ray Train, and one with a GPU also for as long as torch takes.
A forked process still needs CPU time to join Ray. Its GPU is idle while it queues for one of this machine's cores.
"""

import copyreg
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pandas as pd

from benchmarks.fork_server import use_fork_server
from benchmarks.harness import BenchmarkConfig, print_note_row
from benchmarks.processes import create_empty_directory, time_python
from benchmarks.simulated_cifar10 import Utilization, plan_simulated_study, simulate_task
from benchmarks.simulated_gpu import LOG_COLUMNS, SimulatedSetup, SimulatedTask
from cfg_core.execution.backends.ray.environment import prepare_environment
from cfg_core.execution.tasks.base import Task
from cfg_core.study.strategy_loop import iter_task_batches


class _Scenario(NamedTuple):
    """The number of trials of a study, each with three seeds, and the number of GPUs that train each model."""

    trial_count: int
    worker_count: int


# Each Ray Train run has several helper processes, so one machine's memory does not suffice for 64 runs.
_SCENARIOS_BY_GPU_COUNT = {8: _Scenario(trial_count=4, worker_count=1), 64: _Scenario(trial_count=32, worker_count=8)}
_IMPORT_TRAINER = "import cfg_core.execution.backends.ray.trainer"
_IMPORT_WORKER = f"{_IMPORT_TRAINER}, cfg_core.execution.backends.ray.train_worker"


def benchmark_utilization(config: BenchmarkConfig) -> None:
    """Print the mean and the minimum utilization of each simulated cluster."""
    directory = create_empty_directory("utilization")
    worker_seconds = min(time_python(directory, "-c", _IMPORT_WORKER) for _ in range(2))
    process_seconds = time_python(directory, "-c", _IMPORT_TRAINER)

    for gpu_count, scenario in _SCENARIOS_BY_GPU_COUNT.items():
        directory = create_empty_directory(f"utilization/{gpu_count}")
        arguments = (gpu_count, process_seconds, max(0, worker_seconds - process_seconds), directory)
        time_python(directory, "-m", "benchmarks.utilization", *map(str, arguments))
        intervals = pd.concat(pd.read_csv(path, names=LOG_COLUMNS) for path in directory.glob("intervals/*.csv"))

        # The evaluator trains while Ray Train starts its processes, so the first task precedes the first model.
        training_start_time = intervals[intervals.is_training].start.min()
        overall = Utilization.from_intervals(intervals, gpu_count)
        since_training = Utilization.from_intervals(intervals[intervals.start >= training_start_time], gpu_count)
        print_note_row(
            f"Busy time of {gpu_count} simulated GPUs, with {3 * scenario.trial_count} models and "
            f"train.workers={scenario.worker_count}",
            f"{overall} from the first task; {since_training} from the first model; "
            f"a worker starts in {worker_seconds:.1f} s",
        )


def _reduce_task(task: Task) -> tuple[Any, ...]:
    """Make pickle send the `SimulatedTask` of `task`."""
    return SimulatedTask, tuple(simulate_task(task))


def _simulate_cluster(gpu_count: int, process_seconds: float, import_seconds: float, directory: Path) -> None:
    """Run a study on a private Ray instance with `gpu_count` logical GPUs, whose workers log to `directory`."""
    prepare_environment()
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    from benchmarks import simulated_gpu
    from cfg_core.execution.backends.ray import backend, capacity, pool, pool_worker, tuning

    scenario = _SCENARIOS_BY_GPU_COUNT[gpu_count]
    plan = plan_simulated_study(directory / "study", scenario.trial_count, scenario.worker_count)
    (directory / "intervals").mkdir()

    copyreg.pickle(pool_worker.WorkerSetup, lambda _: (SimulatedSetup, (directory, import_seconds)))
    for task in plan.scheduler.registered_tasks.values():
        copyreg.pickle(type(task), _reduce_task)

    cpu_count = 2 * gpu_count
    pool_functions = {name: getattr(simulated_gpu, name) for name in ("run_tasks", "run_shards", "merge_shards")}
    with (
        patch.multiple(capacity, cpu_count=lambda: cpu_count, count_usable_gpus=lambda: gpu_count),
        patch("multiprocessing.cpu_count", lambda: cpu_count),  # It limits how many processes Ray starts at once.
        use_fork_server(process_seconds),
        patch.object(tuning, "launch_ray_train", simulated_gpu.launch_ray_train),
        patch.multiple(pool, **pool_functions),
    ):
        backend.run_on_ray(plan.config, plan.scheduler, iter_task_batches(plan), lambda _: None, plan.dataset.info.key)

    unfinished_tasks = [task for task in plan.scheduler.registered_tasks.values() if not plan.scheduler.is_done(task)]
    if unfinished_tasks:
        raise SystemExit(f"{len(unfinished_tasks)} simulated tasks are unfinished: {plan.scheduler.failures}")


if __name__ == "__main__":
    _simulate_cluster(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
