"""The time of every command, through the command line and through Python, at a usual size and at ten times that.

`python -m benchmarks.commands SCALE DIRECTORY` times the Python calls, and writes their seconds to `DIRECTORY`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import cfg_core
from benchmarks.gaps import write_score_table
from benchmarks.harness import BenchmarkConfig, check_agreement, print_note_row, time_call
from benchmarks.processes import create_empty_directory, time_python

_SCALES = (1, 10)
_CLASS_COUNT = 10
_STUDENT_STEPS = 2
_SECONDS_FILE = "seconds.json"
_SAMPLES_FILE = "samples.npz"
# The size of each step at scale 1, and its unit.
_SIZES = {
    "plan": (500, "training steps of 2 models"),
    "train": (500, "training steps of 2 models"),
    "evaluate": (500, "samples in each of 6 cells"),
    "sweep, finished": (500, "samples in each of 6 cells"),
    "sweep, two conditions": (100, "training steps and samples in each of 4 cells"),
    "report of a study": (500, "samples in each of 6 cells"),
    "report of a table": (12, "settings"),
    "sample": (1000, "samples"),
    "score": (1000, "samples"),
    "distill": (50, "training steps, with 10 trajectories for each"),
    "export, pt2": (_STUDENT_STEPS, "passes"),
    "export, onnx": (_STUDENT_STEPS, "passes"),
    "monitor": (200, "samples in each cell"),
    "prune": (500, "samples in each of 6 cells"),
}


@dataclass(frozen=True)
class _Workload:
    """The configs of all steps at `scale` times the usual size, with their files in `directory`."""

    scale: int
    directory: Path

    def get_size(self, step_name: str) -> int:
        """Return the size of a step, in the unit that `_SIZES` gives."""
        return _SIZES[step_name][0] * self.scale

    def build_base_config(self, name: str) -> dict[str, Any]:
        """Return the config of a digits study on the local engine with 20 passes, in the output directory `name`."""
        return {
            "out": str(self.directory / name),
            "engine": "local",
            "tracking": False,
            "sample.steps": 5,
            "score.judge_steps": 300,
            "score.confirm": False,
        }

    @property
    def study_config(self) -> dict[str, Any]:
        return self.build_base_config("study") | {
            "sweep.p": 0.1,
            "sweep.schedule": "linear",
            "sweep.seeds": 2,
            "train.steps": self.get_size("train"),
            "sample.w": [1, 1.5, 2],
            "sample.count": self.get_size("evaluate"),
            "score.min_accuracy": 0.5,
        }

    @property
    def conditions_config(self) -> dict[str, Any]:
        return self.build_base_config("conditions") | {
            "data.conditions": ["label", {"name": "coarse", "downsample": 4}],
            "sweep.p": 0.1,
            "sweep.schedule": "linear",
            "sweep.seeds": 1,
            "train.steps": self.get_size("sweep, two conditions"),
            "sample.w": [1, 2],
            "sample.count": self.get_size("sweep, two conditions"),
        }

    @property
    def distillation_config(self) -> dict[str, Any]:
        step_count = self.get_size("distill")
        return {
            "distill.steps": _STUDENT_STEPS,
            "distill.train_steps": step_count,
            "distill.trajectories": 10 * step_count,
        }

    @property
    def exported_steps(self) -> int | None:
        """The steps of the student at the usual size, or else None for the teacher, which has ten times its passes."""
        return _STUDENT_STEPS if self.scale == 1 else None


def _format_overrides(config: dict[str, Any]) -> list[str]:
    """Return `config` as `key=value` arguments."""
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in config.items()]


def _time_command_line(workload: _Workload) -> dict[str, float]:
    """Run each command in a new process, and return its seconds by the name of the step."""
    directory = workload.directory
    study = workload.study_config["out"]
    overrides = _format_overrides(workload.study_config)
    samples_path = directory / _SAMPLES_FILE
    table_path = directory / "scores.csv"
    write_score_table(table_path, workload.get_size("report of a table"))
    student_options = ["--steps", workload.exported_steps] if workload.exported_steps else []

    commands = {
        "plan": ["plan", "digits", *overrides],
        "train": ["train", "digits", *overrides],
        "evaluate": ["evaluate", "digits", *overrides],
        "sweep, finished": ["sweep", "digits", *overrides],
        "sweep, two conditions": ["sweep", "digits", *_format_overrides(workload.conditions_config)],
        "report of a study": ["report", study],
        "report of a table": ["report", table_path, f"out={directory / 'table'}", "score.min_accuracy=0.95"],
        "sample": ["sample", study, "--count", workload.get_size("sample") // _CLASS_COUNT, "--out", samples_path],
        "score": ["score", "digits", samples_path, "score.judge_steps=300"],
        "distill": ["distill", study, *_format_overrides(workload.distillation_config)],
        "export, pt2": ["export", study, "--out", directory / "pt2", *student_options],
        "export, onnx": ["export", study, "--out", directory / "onnx", "--format", "onnx", *student_options],
        "prune": ["prune", study],
    }
    return {name: time_python(directory, "-m", "cfg_core", *map(str, command)) for name, command in commands.items()}


def _time_python_calls(workload: _Workload) -> dict[str, float]:
    """Run each step that has a public Python call in this process, and return its seconds by the name of the step."""
    directory = workload.directory
    config = workload.study_config
    study = config["out"]
    steps = workload.exported_steps

    def save_samples() -> None:
        labels = np.arange(_CLASS_COUNT).repeat(workload.get_size("sample") // _CLASS_COUNT)
        np.savez(directory / _SAMPLES_FILE, x=cfg_core.open(study).sample(labels).numpy())

    def evaluate_with_monitor() -> None:
        sample_config = {"data.source": "digits", "sample.count": workload.get_size("monitor")}
        monitor = cfg_core.GuidanceMonitor(workload.build_base_config("monitor") | sample_config)
        monitor.evaluate(cfg_core.load(study), step=0)

    run = cfg_core.run  # This imports the library before any timer starts.
    calls: dict[str, Callable[[], Any]] = {
        "train": lambda: run("digits", config, evaluate=False),
        "evaluate": lambda: run("digits", config, train=False),
        "sweep, finished": lambda: run("digits", config),
        "sweep, two conditions": lambda: run("digits", workload.conditions_config),
        "report of a study": lambda: cfg_core.open(study).figures,
        "sample": save_samples,
        "distill": lambda: cfg_core.open(study).distill(workload.distillation_config),
        "export, pt2": lambda: cfg_core.open(study).export(directory / "pt2", steps=steps),
        "export, onnx": lambda: cfg_core.open(study).export(directory / "onnx", format="onnx", steps=steps),
        "monitor": evaluate_with_monitor,
    }
    return {name: time_call(call)[0] for name, call in calls.items()}


def _time_both_interfaces(scale: int) -> dict[str, dict[str, float]]:
    """Return the seconds of each step at `scale` by interface, and print how far their samples differ."""
    command_directory = create_empty_directory(f"commands/command-line-{scale}")
    command_seconds = _time_command_line(_Workload(scale, command_directory))
    python_directory = create_empty_directory(f"commands/python-{scale}")
    time_python(python_directory, "-m", "benchmarks.commands", str(scale), str(python_directory))

    command_images, python_images = (
        np.load(directory / _SAMPLES_FILE)["x"].astype(int) for directory in (command_directory, python_directory)
    )
    difference = np.abs(command_images - python_images).max()
    note = check_agreement(difference, 1, "pixel levels of the samples")
    print_note_row(f"The command line against Python, at {scale}× the usual size", note)
    return {"command line": command_seconds, "Python": json.loads((python_directory / _SECONDS_FILE).read_text())}


def benchmark_commands(config: BenchmarkConfig) -> None:
    """Print a row for each command, with its sizes and the seconds of each interface that offers it."""
    help_seconds = time_python(create_empty_directory("commands"), "-m", "cfg_core", "--help")
    print_note_row("`--help`", f"command line {help_seconds:.1f} s")

    small_seconds, large_seconds = map(_time_both_interfaces, _SCALES)
    for name, (size, unit) in _SIZES.items():
        notes = [
            f"{interface} {seconds[name]:.1f} s and {large_seconds[interface][name]:.1f} s"
            for interface, seconds in small_seconds.items()
            if name in seconds
        ]
        print_note_row(f"{name}: {size:,} and {size * _SCALES[1]:,} {unit}", "; ".join(notes))


if __name__ == "__main__":
    python_workload = _Workload(int(sys.argv[1]), Path(sys.argv[2]))
    (python_workload.directory / _SECONDS_FILE).write_text(json.dumps(_time_python_calls(python_workload)))
