"""The benchmark of the default study, most of whose time on Ray is the startup of processes."""

import statistics
from pathlib import Path

import pandas as pd

from benchmarks.harness import BenchmarkConfig, check_agreement, print_note_row, print_timing_row
from benchmarks.processes import create_empty_directory, extract_release, time_python

_SWEEP_SCRIPT = "workflows/sweep.py"
_RERUN_COUNT = 3


def benchmark_default_study(config: BenchmarkConfig) -> None:
    """Time the default study on Ray against the release, then with engine=local, and then from its stored results."""
    arguments = [_SWEEP_SCRIPT, f"train.bf16={config.bf16}"]
    release_directory = create_empty_directory("default-release")
    ray_directory = create_empty_directory("default-ray")
    local_directory = create_empty_directory("default-local")

    release_seconds = time_python(release_directory, *arguments, "engine=ray", source_directory=extract_release())
    ray_seconds = time_python(ray_directory, *arguments, "engine=ray")
    note = _compare_results(ray_directory, release_directory)
    print_timing_row("The default study on Ray, against release 0.2.0", [ray_seconds], [release_seconds], note)

    local_seconds = time_python(local_directory, *arguments, "engine=local")
    note = _compare_results(local_directory, ray_directory)
    print_note_row("The default study, engine=local", f"{local_seconds:.0f} s; {note}")

    rerun_seconds = statistics.median(time_python(ray_directory, *arguments) for _ in range(_RERUN_COUNT))
    print_note_row("The default study, from stored results", f"{rerun_seconds:.1f} s")


def _compare_results(directory: Path, baseline_directory: Path) -> str:
    """Return a note on the largest differences between two runs' scores at the same label dropout p and weight w.

    Raises:
        SystemExit: If the scores disagree, or the runs evaluated different values of p and w.
    """
    scores = _read_mean_scores(directory)
    baseline_scores = _read_mean_scores(baseline_directory)
    accuracy_differences = (scores.accuracy - baseline_scores.accuracy).abs()
    distance_differences = (scores.fid / baseline_scores.fid - 1).abs()
    accuracy_note = check_agreement(accuracy_differences.max(skipna=False), 0.02, "accuracies")
    distance_note = check_agreement(distance_differences.max(skipna=False), 0.1, "relative Fréchet distances")
    return f"{accuracy_note}, {distance_note}"


def _read_mean_scores(directory: Path) -> pd.DataFrame:
    """Return the accuracy and the Fréchet distance of the study in `directory` by p and w, averaged over seeds."""
    results = pd.read_csv(directory / "digits" / "results.csv")
    return results.groupby(["p", "w"])[["accuracy", "fid"]].mean()
