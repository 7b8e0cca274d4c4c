"""A study with the task graph of the `cifar10` preset, and invented durations and results for its tasks."""

import math
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from benchmarks.simulated_gpu import SimulatedTask
from cfg_core.config.loading import load_study
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.cells.trained_flow import TrainedFlowEvaluationTask
from cfg_core.execution.tasks.train_evaluator import TrainEvaluator
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.search.plan import Plan
from cfg_core.storage.integrity import serialize_tensors
from cfg_core.storage.migrations import FORMAT_VERSION
from cfg_core.storage.store import Record
from cfg_core.study.planning import plan_study

# One minute of the estimates in docs/performance.md takes this long.
_SECONDS_PER_MINUTE = 0.6
_TRAINING_MINUTES = 70
# The six cells of a model take 25 minutes, for 50,000 samples of 5 × 100 + 50 forward passes.
_MINUTES_PER_FORWARD_PASS = 25 / (50_000 * 550)
# The remaining durations are guesses.
_EVALUATOR_MINUTES = 2
_REAL_DATA_MINUTES = 0.5
_MERGE_MINUTES = 0.2


class Utilization(NamedTuple):
    """The fraction of the time that GPUs are busy, from the start of the first task to the end of the last.

    Attributes:
        mean: The mean over the GPUs.
        minimum: That of the least busy GPU.
        seconds: The length of that period.
    """

    mean: float
    minimum: float
    seconds: float

    @classmethod
    def from_intervals(cls, intervals: pd.DataFrame, gpu_count: int) -> "Utilization":
        """Summarize `intervals`, which has the "gpu", "start" and "seconds" of each period of work."""
        seconds = (intervals.start + intervals.seconds).max() - intervals.start.min()
        fractions = intervals.groupby("gpu").seconds.sum().reindex(range(gpu_count), fill_value=0) / seconds
        return cls(mean=float(fractions.mean()), minimum=float(fractions.min()), seconds=float(seconds))

    def __str__(self) -> str:
        """Format the figures, such as "mean 90.0% and minimum 80.0% of 100 s"."""
        return f"mean {self.mean:.1%} and minimum {self.minimum:.1%} of {self.seconds:.0f} s"


def plan_simulated_study(output_directory: Path, trial_count: int, worker_count: int) -> Plan:
    """Plan the `cifar10` preset with an even `trial_count` and `train.workers` = `worker_count`, on built-in data."""
    overrides = {
        "data.source": "digits",
        "model.width": 8,
        "score.features": ["raw"],
        "sweep.p": [(index + 1) / 100 for index in range(trial_count // 2)],
        "train.workers": worker_count,
        "out": str(output_directory),
    }
    return plan_study(load_study("cifar10", overrides))


def simulate_task(task: Task) -> SimulatedTask:
    """Return the duration of `task`, and output files on which the study's strategies can proceed."""
    content = serialize_tensors({"format": FORMAT_VERSION, **_invent_record(task)}, {})
    files = dict.fromkeys(task.output_files, content)
    if isinstance(task, TrainedFlowEvaluationTask):
        seconds = task.forward_pass_count * _MINUTES_PER_FORWARD_PASS * _SECONDS_PER_MINUTE
        return SimulatedTask(files, seconds, len(task.shards), _MERGE_MINUTES * _SECONDS_PER_MINUTE)

    minutes_by_type = {TrainModel: _TRAINING_MINUTES, TrainEvaluator: _EVALUATOR_MINUTES}
    return SimulatedTask(files, minutes_by_type.get(type(task), _REAL_DATA_MINUTES) * _SECONDS_PER_MINUTE)


def _invent_record(task: Task) -> Record:
    """Return a record for the output files of `task`. The FID is lowest at the highest p and at w = 1.4."""
    if isinstance(task, ValidateEvaluator):
        return {"accuracy": 0.9}
    if not isinstance(task, TrainedFlowEvaluationTask):
        return {}
    fid = 5 - task.model.p + math.log(task.w / 1.4) ** 2 + task.model.seed / 100
    return {"scores": {"fid": fid, "accuracy": 0.99}, "classes": [], "seconds": 0}
