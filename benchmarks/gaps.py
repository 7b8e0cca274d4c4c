"""Benchmarks of reading data, `report` and `sample` against the release. Each side runs in a new process."""

import json
import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

import cfg_core
from benchmarks.harness import BenchmarkConfig, check_agreement, print_timing_row, time_call
from benchmarks.processes import CHECKOUT_DIRECTORY, create_empty_directory, extract_release, time_python
from benchmarks.simulated import GRIDS, simulate_study
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.utils.acceleration import has_bf16

_TIMER_SCRIPT = str(Path(__file__).with_name("gap_timers.py"))
_CSV_SHAPE = (300_000, 20)
_CLASS_COUNT = 10
_IMAGE_COUNTS = {"train": 50_000, "test": 10_000}
_VARIANT_COUNT = 240
_SAMPLE_COUNT = 320
_SOLVER_STEPS = 4
_CELL_REPEAT_COUNT = 3


def benchmark_gaps(config: BenchmarkConfig) -> None:
    """Time a CSV file, class directories, `report` and `sample` against the release."""
    directory = create_empty_directory("gaps")
    _compare_data_loading(
        f"Reading a CSV of {_CSV_SHAPE[0]:,} rows and {_CSV_SHAPE[1]} features", _write_csv(directory)
    )
    _compare_data_loading(*_prepare_images(directory / "images"))
    _compare_reports(directory)
    _compare_sampling(config, _train_unet(config, directory))
    shutil.rmtree(directory)


def _run_timer(source_directory: Path, timer_name: str, *arguments: object) -> tuple[float, np.ndarray]:
    """Run a timer of gap_timers.py on the code in `source_directory` with an empty cache, and return its results."""
    directory = create_empty_directory("gaps/timer")
    result_path = directory / "result.npz"
    script_arguments = map(str, (timer_name, result_path, *arguments))
    time_python(directory, "-P", _TIMER_SCRIPT, *script_arguments, source_directory=source_directory)
    with np.load(result_path) as results:
        return float(results["seconds"]), results["result"]


def _write_csv(directory: Path) -> Path:
    """Write a table of features with five decimals and a text label, and return its path."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=_CSV_SHAPE).round(5)).add_prefix("feature")
    table["label"] = rng.choice([f"class{index}" for index in range(_CLASS_COUNT)], len(table))
    table.to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


def _prepare_images(directory: Path) -> tuple[str, Path]:
    """Return a row's title and the class directories of $CIFAR10_JPEG, or else of generated JPEG files like them."""
    source = Path(os.environ.get("CIFAR10_JPEG") or directory).absolute()
    if source.is_file():
        shutil.unpack_archive(source, directory)
        source = directory
    if source.is_dir():
        return "Decoding CIFAR-10's class directories", source

    rng = np.random.default_rng(0)
    for split, image_count in _IMAGE_COUNTS.items():
        for index, pixels in enumerate(rng.integers(0, 256, (image_count, 8, 8, 3), np.uint8)):
            class_directory = directory / split / f"class{index % _CLASS_COUNT}"
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((32, 32)).save(class_directory / f"{index}.jpg")
    return f"Decoding class directories of {sum(_IMAGE_COUNTS.values()):,} generated 32×32 JPEG files", directory


def _compare_data_loading(title: str, source: Path) -> None:
    """Time `load_dataset` on `source`, and check that both sides compute the same key."""
    release_seconds, release_key = _run_timer(extract_release(), "data", source)
    seconds, key = _run_timer(CHECKOUT_DIRECTORY, "data", source)
    note = check_agreement(float(key != release_key), 0, "digests of the decoded data")
    print_timing_row(f"{title}, against the release", [seconds], [release_seconds], note)


def write_score_table(path: Path, variant_count: int) -> None:
    """Write a simulated score table of `variant_count` variants, each with 3 seeds and 8 values of w."""
    rng = np.random.default_rng(0)
    fid_factors = np.exp(rng.uniform(0, 1, variant_count))
    w_scales = rng.uniform(0.8, 1.25, variant_count)
    cells = simulate_study(rng, GRIDS[8], fid_factors, w_scales)
    schedule_indices, p_indices = np.divmod(cells.p, 12)
    cells = cells.assign(p=(p_indices + 1) / 20, schedule=[f"schedule{index}" for index in schedule_indices])
    cells[["p", "schedule", "seed", "w", "fid", "accuracy", "count"]].to_csv(path, index=False)


def _time_command(source_directory: Path, directory: Path, *arguments: object) -> float:
    """Return the seconds of a whole `cfg-core` process of the code in `source_directory`."""
    return time_python(directory, "-m", "cfg_core", *map(str, arguments), source_directory=source_directory)


def _compare_reports(directory: Path) -> None:
    """Time `cfg-core report` on a score table, and check that both sides recommend the same variant and w."""
    table_path = directory / "scores.csv"
    write_score_table(table_path, _VARIANT_COUNT)

    def run_report(source_directory: Path) -> tuple[float, dict[str, Any]]:
        output_directory = create_empty_directory("gaps/report")
        arguments = ("report", table_path, f"out={output_directory}", "score.min_accuracy=0.95")
        seconds = _time_command(source_directory, directory, *arguments)
        return seconds, json.loads((output_directory / "verdict.json").read_text())["best"]

    release_seconds, release_best = run_report(extract_release())
    seconds, best = run_report(CHECKOUT_DIRECTORY)
    notes = [
        check_agreement(sum(best[name] != release_best[name] for name in ("p", "schedule")), 0, "best settings"),
        check_agreement(abs(best["merit_w"] / release_best["merit_w"] - 1), 0.05, "optimal weights"),
    ]
    title = f"`cfg-core report` on {_VARIANT_COUNT} settings, with start-up, against the release"
    print_timing_row(title, [seconds], [release_seconds], "; ".join(notes))


def _train_unet(config: BenchmarkConfig, directory: Path) -> Path:
    """Train a 28×28 U-Net for a few steps with the release, so that both sides load it, and return its checkpoint."""
    study = ["fashion", f"data.source={config.fashion_source}", "data.size=28", f"out={directory / 'unet'}"]
    training = ["sweep.p=0.1", "sweep.schedule=linear", "sweep.seeds=1", "train.steps=20", "train.batch_size=16"]
    _time_command(extract_release(), directory, "train", *study, *training, "engine=local", "tracking=false")
    (checkpoint,) = (directory / "unet/checkpoints").glob("p0.1-*.safetensors")
    return checkpoint


@cache
def _load_worker_model(checkpoint: str, bf16: bool) -> Any:
    """Load `checkpoint` once in each worker process."""
    return cfg_core.load(checkpoint, bf16=bf16)


def _sample_shard(checkpoint: str, bf16: bool, steps: int, shard: np.ndarray) -> np.ndarray:
    """Sample the consecutive rows `shard` with the loop of a study's cell."""
    model = _load_worker_model(checkpoint, bf16)
    request = SamplingRequest(model, torch.arange(shard[-1] + 1) % model.null_label, w=2.0)
    sampler = Sampler.from_mapping({"guidance": "cfg", "solver": "euler", "steps": steps})
    return np.concatenate([batch.samples for batch in sampler.iter_batches(request, start_index=int(shard[0]))])


def _compute_relative_error(samples: np.ndarray, expected: np.ndarray) -> float:
    """Return the norm of the difference, relative to that of `expected`."""
    return float(np.linalg.norm(samples - expected.astype(float)) / np.linalg.norm(expected))


def _compare_sampling(config: BenchmarkConfig, checkpoint: Path) -> None:
    """Time `cfg_core.sample` against the release and a study's workers, and `cfg-core sample` against the release."""
    work = f"{_SAMPLE_COUNT} samples of a 28×28 U-Net at {2 * _SOLVER_STEPS} passes"
    timer_arguments = ("sampling", checkpoint, _SAMPLE_COUNT, _SOLVER_STEPS)
    release_seconds, release_samples = _run_timer(extract_release(), *timer_arguments)
    precisions = ["float32", "bf16"] if config.bf16 and has_bf16(config.device) else ["float32"]
    shards = np.array_split(np.arange(_SAMPLE_COUNT), config.worker_count)

    with config.start_worker_pool() as pool:

        def sample_cell(sample_shard: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
            return list(pool.map(sample_shard, shards))

        for precision in precisions:
            title = f"`cfg_core.sample` in {precision}, {work}"
            tolerance = 0.02 if precision == "bf16" else 1e-4
            seconds, samples = _run_timer(CHECKOUT_DIRECTORY, *timer_arguments, precision)
            note = check_agreement(_compute_relative_error(samples, release_samples), tolerance, "samples")
            print_timing_row(f"{title}, against the release", [seconds], [release_seconds], note)

            sample_shard = partial(_sample_shard, str(checkpoint), precision == "bf16", _SOLVER_STEPS)
            # The fastest repeat counts, since the first ones may include the start of a worker.
            repeats = [time_call(partial(sample_cell, sample_shard)) for _ in range(_CELL_REPEAT_COUNT)]
            cell_seconds, parts = min(repeats, key=lambda repeat: repeat[0])
            note = check_agreement(_compute_relative_error(samples, np.concatenate(parts)), tolerance, "samples")
            print_timing_row(f"{title}, against a study's cell", [seconds], [cell_seconds], note)

    def run_command(source_directory: Path) -> tuple[float, np.ndarray]:
        path = create_empty_directory("gaps/samples") / "samples.npz"
        options = ["--w", 2, "--solver", "euler", "--steps", _SOLVER_STEPS, "--count", _SAMPLE_COUNT // _CLASS_COUNT]
        seconds = _time_command(source_directory, path.parent, "sample", checkpoint, *options, "--out", path)
        return seconds, np.load(path)["x"].astype(int)

    release_seconds, release_images = run_command(extract_release())
    seconds, images = run_command(CHECKOUT_DIRECTORY)
    note = check_agreement(np.abs(images - release_images).max(), 1, "pixel levels")
    title = f"`cfg-core sample`, {work}, with start-up, against the release"
    print_timing_row(title, [seconds], [release_seconds], note)
