"""Whole studies against the tuned peer. Each run starts from empty caches, and is timed once because it is long."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from benchmarks.harness import BenchmarkConfig, check_agreement, print_note_row, print_timing_row
from benchmarks.peer import PeerOptions
from benchmarks.peer_tuning import tune_study
from benchmarks.processes import create_empty_directory, time_python
from benchmarks.workloads import plan_arguments

_MAX_ACCURACY_DIFFERENCE = 0.04
# The peer has only AdamW, so both sides use it and do the same work.
_UNET_ARGUMENTS = (
    "fashion",
    "data.size=14",
    "train.optimiser=adamw",
    "train.steps=400",
    "train.batch_size=64",
    "train.ema=0.99",
    "sweep.p=[0.1,0.3]",
    "sweep.schedule=linear",
    "sample.w=[0,1,1.5,2,3]",
    "sample.count=600",
    "score.judge_steps=2000",
    "score.min_accuracy=0.8",
)


def _read_mean_accuracies(directory: Path) -> pd.Series:
    """Return the mean accuracy at each label dropout p and weight w in `directory`/results.csv."""
    return pd.read_csv(directory / "results.csv").groupby(["p", "w"]).accuracy.mean()


def _tune_peer(config: BenchmarkConfig, arguments: list[str]) -> tuple[PeerOptions, PeerOptions]:
    """Return the peer's fastest training and sampling options for the study that `arguments` describe."""
    return tune_study(config, plan_arguments(arguments))


def _compare_study(config: BenchmarkConfig, title: str, *study_arguments: str) -> None:
    """Time one study with the tuned peer and on both backends, and print their rows.

    Each implementation trains a separate evaluator, so their accuracies are comparable and their FIDs are not.
    """
    arguments = [*study_arguments, f"data.source={config.fashion_source}", f"train.bf16={config.bf16}"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peer_options = pool.submit(_tune_peer, config, arguments).result()

    directory = create_empty_directory("peer")
    options_json = json.dumps([asdict(options) for options in peer_options])
    results_path = str(directory / "results.csv")
    peer_seconds = time_python(directory, "-m", "benchmarks.serial_study", results_path, options_json, *arguments)
    peer_accuracies = _read_mean_accuracies(directory)

    for backend in ("local", "ray"):
        directory = create_empty_directory(backend)
        output_directory = directory / "study"
        seconds = time_python(
            directory, "workflows/sweep.py", *arguments, f"engine={backend}", f"out={output_directory}"
        )
        difference = (_read_mean_accuracies(output_directory) - peer_accuracies).abs().max()
        note = check_agreement(difference, _MAX_ACCURACY_DIFFERENCE, "accuracies")
        print_timing_row(f"{title}, engine={backend}", [seconds], [peer_seconds], note)
    print_note_row("The peer's fastest options", f"training: {peer_options[0]}; sampling: {peer_options[1]}")


def benchmark_mlp_study(config: BenchmarkConfig) -> None:
    """Time the `fashion-small` study on both backends against the tuned peer."""
    _compare_study(config, "The whole `fashion-small` study", "fashion-small")


def benchmark_unet_study(config: BenchmarkConfig) -> None:
    """Time a study of six small U-Nets on both backends against the tuned peer."""
    _compare_study(config, "A study of six U-Nets at 14×14", *_UNET_ARGUMENTS)
