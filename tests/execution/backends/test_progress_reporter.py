"""The steps at which a Ray Train worker reports its progress, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from cfg_core.execution.backends.ray import progress_reporter
from cfg_core.execution.backends.ray.progress_reporter import ProgressReporter
from cfg_core.training.worker import Worker


@pytest.fixture
def simulate_training(monkeypatch):
    """A function that takes each model's step count and seconds per step, and returns (time, key, step) reports."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress_reporter, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    def simulate(models):
        reports = []

        def record_report(metrics):
            (key,), step, _ = metrics["progress"]
            reports.append((clock.seconds, key, step))

        reporter = ProgressReporter(Worker(), record_report)
        for index, (step_count, step_seconds) in enumerate(models):
            for step in range(1, step_count + 1):
                clock.seconds += step_seconds
                reporter.report_progress([f"model-{index}"], step, step_count)
        return reports

    return simulate


@pytest.mark.parametrize("step_seconds", [0.001, 0.02, 0.25])
def test_first_step_is_reported_and_later_reports_are_seconds_apart(simulate_training, step_seconds):
    reports = simulate_training([(round(30 / step_seconds), step_seconds)])
    intervals = np.diff([seconds for seconds, _, _ in reports] + [30])

    assert reports[0][1:] == ("model-0", 1)
    assert intervals[:-1].min() >= 1
    assert intervals.max() <= 3


def test_slow_model_after_fast_model_is_reported_at_the_same_interval(simulate_training):
    reports = simulate_training([(5000, 0.001), (100, 0.25)])
    assert np.diff([seconds for seconds, _, _ in reports] + [30]).max() <= 3


def test_short_models_are_reported_at_most_once_per_second(simulate_training):
    assert len(simulate_training([(20, 0.005)] * 50)) == 5
