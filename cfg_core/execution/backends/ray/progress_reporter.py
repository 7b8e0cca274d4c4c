"""The reports of a Ray Train worker's training steps to the driver."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import distributed

from cfg_core.training.worker import Worker

# A report blocks until Ray Train's controller has polled the previous one, so frequent reports would slow training.
_MIN_REPORT_INTERVAL_SECONDS = 1.0
_CHECK_INTERVAL_SECONDS = 2.0
_CALIBRATION_STEP_COUNT = 10  # The steps between a training's first two checks, which give its speed.


class ProgressReporter:
    """Reports the first training step, and then one about every `_CHECK_INTERVAL_SECONDS`.

    A report is a barrier, so all workers must report at the same steps. They check together whether one is due, at
    steps that rank 0 chooses from its speed, and do not communicate in between.

    Args:
        worker: This worker, with its rank and world size.
        report: `ray.train.report`.
    """

    def __init__(self, worker: Worker, report: Callable[[dict[str, Any]], None]) -> None:
        self._worker = worker
        self._report = report
        self._keys: Sequence[str] = ()
        self._next_check_step = 0
        self._last_check_step = 0
        self._last_check_time = 0.0
        self._last_report_time = -math.inf

    def report_progress(self, keys: Sequence[str], step: int, step_count: int) -> None:
        """Report that the tasks `keys` are at `step` of `step_count`, if a report is due."""
        if keys == self._keys and step < self._next_check_step:
            return

        now = time.perf_counter()
        step_interval = _CALIBRATION_STEP_COUNT
        if keys == self._keys:
            steps_per_second = (step - self._last_check_step) / (now - self._last_check_time)
            step_interval = math.ceil(steps_per_second * _CHECK_INTERVAL_SECONDS)
        decision = [now - self._last_report_time >= _MIN_REPORT_INTERVAL_SECONDS, step + step_interval]
        if self._worker.world_size > 1:
            distributed.broadcast_object_list(decision)
        is_due, self._next_check_step = decision

        if is_due:
            self._report({"progress": (keys, step, step_count)})
            self._last_report_time = now
        self._keys = keys
        self._last_check_step = step
        self._last_check_time = time.perf_counter()
