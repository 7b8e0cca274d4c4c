"""The progress of a running study: its task counts and its remaining time."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.search.budget import estimate_unplanned_forward_passes
from cfg_core.search.plan import Plan
from cfg_core.utils.formatting import format_duration
from cfg_core.utils.progress import Stage, flush_progress

# The window of the throughput estimate grows with the elapsed time.
_MIN_THROUGHPUT_WINDOW_SECONDS = 60.0
_THROUGHPUT_WINDOW_DIVISOR = 4


class _ProgressSample(NamedTuple):
    """The number of forward passes that were complete at the monotonic time `timestamp`."""

    timestamp: float
    completed_pass_count: float


class ProgressDisplay:
    """Shows a plan's task counts and an estimate of the remaining time.

    Args:
        plan: The plan that is being executed.
        task_types: The types of tasks to count, by their display names.
        stage: The stage of the progress display to update.
    """

    def __init__(self, plan: Plan, task_types: Mapping[str, type], stage: Stage) -> None:
        self._plan = plan
        self._task_types = task_types
        self._stage = stage
        self._start_time = time.monotonic()
        self._last_wait_reason: str | None = None
        self._completed_pass_count = 0.0
        self._remaining_pass_count = 0.0
        self._samples: deque[_ProgressSample] = deque()

    def refresh(self, wait_reason: str | None) -> None:
        """Update the stage. A `wait_reason` replaces the remaining time, and is shown at once if it has changed."""
        now = time.monotonic()
        self._record_progress(now)

        pending_tasks = self._plan.scheduler.pending_tasks.values()
        if pending_tasks and not any(task.forward_pass_count for task in pending_tasks):
            status = "measuring the real data"
        else:
            status = self._format_remaining_time(now)

        stage = self._stage
        stage.status = wait_reason or status
        stage.description = " · ".join(self._format_counts())
        stage.completed_count = self._completed_pass_count
        stage.total_count = self._completed_pass_count + self._remaining_pass_count
        if wait_reason and wait_reason != self._last_wait_reason:
            flush_progress()
        self._last_wait_reason = wait_reason

    def _format_counts(self) -> list[str]:
        """Return the count of training steps while a model trains, and then the count of each task type.

        Small models train as an ensemble and finish together, so their count is omitted until it is positive.
        """
        scheduler = self._plan.scheduler
        is_training = any(isinstance(task, TrainModel) for task in scheduler.pending_tasks.values())
        parts = [self._format_training_steps()] if is_training else []
        for name, task_type in self._task_types.items():
            done_count, total_count = scheduler.count_tasks(task_type)
            is_omitted = task_type is TrainModel and not done_count
            if total_count and not is_omitted:
                parts.append(f"{name} {done_count}/{total_count}")
        return parts

    def _format_training_steps(self) -> str:
        """Return the completed and the total training steps of all models, such as "training steps 900/18,000"."""
        scheduler = self._plan.scheduler
        completed_count = 0
        total_count = 0
        for task in scheduler.registered_tasks.values():
            if isinstance(task, TrainModel):
                fraction = 1 if scheduler.is_done(task) else scheduler.progress_fractions.get(task.key, 0)
                completed_count += round(fraction * task.spec.last_step)
                total_count += task.spec.last_step
        return f"training steps {completed_count:,}/{total_count:,}"

    def _estimate_remaining_pass_count(self) -> float:
        """Estimate the forward passes that remain for the displayed task types, including tasks not yet proposed."""
        plan = self._plan
        task_types = tuple(self._task_types.values())
        pass_count = sum(map(plan.scheduler.count_remaining_forward_passes, task_types))
        if "cells" in self._task_types:
            pass_count += estimate_unplanned_forward_passes(plan)

        # Each trial that Optuna has yet to suggest is assumed to have the mean cost of the current trials.
        tasks = [task for task in plan.scheduler.registered_tasks.values() if isinstance(task, task_types)]
        registered_pass_count = sum(task.forward_pass_count for task in tasks)
        return pass_count + plan.remaining_trial_count * registered_pass_count / max(1, len(plan.trials))

    def _record_progress(self, now: float) -> None:
        """Count any decrease of the remaining work as progress, and drop the samples outside the throughput window."""
        remaining_pass_count = self._estimate_remaining_pass_count()
        if remaining_pass_count < self._remaining_pass_count:
            self._completed_pass_count += self._remaining_pass_count - remaining_pass_count
            self._samples.append(_ProgressSample(now, self._completed_pass_count))
        self._remaining_pass_count = remaining_pass_count

        window_seconds = max(_MIN_THROUGHPUT_WINDOW_SECONDS, (now - self._start_time) / _THROUGHPUT_WINDOW_DIVISOR)
        while len(self._samples) > 2 and now - self._samples[1].timestamp > window_seconds:
            self._samples.popleft()

    def _format_remaining_time(self, now: float) -> str:
        """Return "about ... remaining" at the monotonic time `now`, or a status until progress was recorded twice.

        It extrapolates the recent throughput, since the time per forward pass differs greatly between networks.
        """
        if not self._samples:
            return "starting the workers"
        if len(self._samples) == 1:
            return "measuring the throughput"

        oldest = self._samples[0]
        window_pass_count = self._completed_pass_count - oldest.completed_pass_count
        remaining_seconds = (now - oldest.timestamp) * self._remaining_pass_count / window_pass_count
        return f"about {format_duration(remaining_seconds)} remaining"
