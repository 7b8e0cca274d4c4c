"""Tests of the GPU check's runner, which must report every step even if some of them fail."""

from pathlib import Path
from types import SimpleNamespace

from benchmarks import gpu_check
from benchmarks.gpu_check import Step, build_steps, run_steps

ROOT_DIRECTORY = Path(gpu_check.__file__).parent.parent


def test_timeouts_total_less_than_eight_minutes():
    assert sum(step.timeout_seconds for step in build_steps(Path(), "cuda")) < 8 * 60


def test_pytest_step_names_file_with_gpu_tests():
    test_path = ROOT_DIRECTORY / build_steps(Path(), "cuda")[0].arguments[-1]
    assert "mark.gpu" in test_path.read_text()


def test_later_steps_run_after_timeout_and_failure():
    steps = [
        Step("Hanging", ["-c", "import time; time.sleep(600)"], timeout_seconds=0.1),
        Step("Failing", ["-c", "raise MemoryError('an illegal address')"], timeout_seconds=60),
        Step("Passing", ["-c", "print('3 times as fast')"], timeout_seconds=60),
    ]
    assert not run_steps(Path("out"), steps, "cpu")

    results = Path("out/results.md").read_text()
    for expected in ("Hanging | timed out", "Failing | failed", "Passing | passed"):
        assert expected in results
    assert "an illegal address" in results
    assert "3 times as fast" in results
    assert run_steps(Path("out"), steps[2:], "cpu")


def test_unused_time_is_added_to_next_timeout(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    timeouts = []

    def run_for_ten_seconds(step, environment):
        timeouts.append(step.timeout_seconds)
        clock.seconds += 10
        return "passed", ""

    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(gpu_check, "run_step", run_for_ten_seconds)
    assert run_steps(Path("out"), [Step("First", [], timeout_seconds=60), Step("Second", [], timeout_seconds=1)], "cpu")
    assert timeouts == [60, 51]
