"""Times a study and its distillation, and compares the sampling speed of its teacher and its students.

    python -m benchmarks.distillation digits engine=local

The arguments are those of `cfg-core sweep`. Stored work is reused, so time a study in a new `out`.
"""

import subprocess
import sys
import time

import torch

import cfg_core
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import load_study, split_arguments
from cfg_core.inference import InferencePipeline
from cfg_core.storage.store import Store

_MIN_TIMED_SECONDS = 2.0
_BATCH_COUNT = 4


def time_command(*arguments: str) -> float:
    """Run a cfg-core command in a new process, and return its wall-clock seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cfg_core", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def measure_samples_per_second(analysis: Analysis, steps: int | None) -> float:
    """Return the throughput of the loaded teacher, or student of `steps` steps, including its noise and decoding."""
    pipeline = InferencePipeline.from_verdict(analysis, "cpu", trust_code=False, steps=steps)
    labels = torch.arange(_BATCH_COUNT * pipeline.model.batch_rows) % len(pipeline.data.classes)
    durations = []
    while len(durations) < 3 or sum(durations) < _MIN_TIMED_SECONDS:
        start_time = time.perf_counter()
        list(pipeline.iter_batches(labels, seed=0))
        durations.append(time.perf_counter() - start_time)
    return len(labels) / min(durations)


def main() -> None:
    """Print the times, and a Markdown table of the students."""
    arguments = sys.argv[1:]
    output_directory = load_study(*split_arguments(arguments)).out
    study_seconds = time_command("sweep", *arguments)
    distillation_seconds = time_command("distill", *arguments)
    print(f"The study took {study_seconds:.0f} s, and its distillation {distillation_seconds:.0f} s.\n")

    analysis = Analysis.from_studies([StudyResults.from_store(Store(output_directory))])
    teacher_speed = measure_samples_per_second(analysis, None)
    print("| Passes | Gap | Upper bound | Outcome | Speed-up |\n|---|---|---|---|---|")
    for student in cfg_core.open(output_directory).verdict["students"]:
        speed_up = measure_samples_per_second(analysis, student["steps"]) / teacher_speed
        gaps = f"{student['gap']:.1%} | {student['gap_high']:.1%}"
        print(f"| {student['passes']} | {gaps} | {student['outcome']} | {speed_up:.1f}× |")


if __name__ == "__main__":
    main()
