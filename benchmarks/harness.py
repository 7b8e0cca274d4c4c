"""The config, timers and table rows that all benchmarks share."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count

from cfg_core.utils.acceleration import configure_device, has_bf16

OUTPUT_DIRECTORY = Path("reports/bench").absolute()


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of one run of the benchmarks.

    Attributes:
        device: The device to compute on.
        fashion_source: The name of the Fashion-MNIST data set, or a directory of its IDX files.
        bf16: Whether to use bfloat16 if the device supports it.
    """

    device: torch.device
    fashion_source: str
    bf16: bool = True

    @property
    def uses_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def uses_bf16(self) -> bool:
        return self.bf16 and has_bf16(self.device)

    @property
    def worker_count(self) -> int:
        """The number of worker processes: one for a GPU, or else one for each CPU core."""
        return 1 if self.uses_gpu else cpu_count()

    @contextmanager
    def start_worker_pool(self) -> Iterator[ProcessPoolExecutor]:
        """Start processes like a study's Ray workers: a single-threaded one for each core, or one for the GPU."""
        with ProcessPoolExecutor(
            max_workers=self.worker_count,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=configure_device,
            initargs=(1, self.device),
        ) as pool:
            yield pool


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Call `function`, and return its wall-clock seconds, including queued CUDA work, and its result."""
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, result


def time_interleaved(
    functions: Mapping[str, Callable[[], Any]], repeat_count: int = 5
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Time `functions` in round-robin order, so that drift in the machine's speed affects all of them equally.

    Returns:
        The seconds of each repeat, and the last result, both by the function's name.
    """
    timings: dict[str, list[float]] = {name: [] for name in functions}
    results = {}
    for _ in range(repeat_count):
        for name, function in functions.items():
            seconds, results[name] = time_call(function)
            timings[name].append(seconds)
    return timings, results


def print_timing_row(title: str, cfg_core_seconds: Sequence[float], peer_seconds: Sequence[float], note: str) -> None:
    """Print a table row with the median time of each implementation, and the peer's divided by cfg-core's."""
    speedup = statistics.median(peer_seconds) / statistics.median(cfg_core_seconds)
    timings = f"{_format_seconds(peer_seconds)} | {_format_seconds(cfg_core_seconds)}"
    print(f"| {title} | {timings} | {speedup:.2f}× | {note} |", flush=True)


def print_note_row(title: str, note: str) -> None:
    """Print a table row without timings."""
    print(f"| {title} | | | | {note} |", flush=True)


def check_agreement(difference: float, tolerance: float, quantity: str) -> str:
    """Return a note that states the `difference` between cfg-core's and the peer's `quantity`.

    Raises:
        SystemExit: If `difference` exceeds `tolerance` or is NaN.
    """
    if not difference <= tolerance:
        raise SystemExit(
            f"The {quantity} of cfg-core and the peer differ by {difference:.2g}, "
            f"which exceeds the tolerance of {tolerance:g}."
        )
    return f"{quantity} differ by {difference:.1g}"


def _format_seconds(seconds: Sequence[float]) -> str:
    """Format the median of `seconds`, and their range if there are several, such as "1.2 s (1.1–1.4)"."""
    median = f"{statistics.median(seconds):.3g} s"
    if len(seconds) == 1:
        return median
    return f"{median} ({min(seconds):.3g}–{max(seconds):.3g})"
