"""Benchmarks of the time and the memory of sampling a grid of w."""

import re
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cfg_core
from benchmarks import peer
from benchmarks.harness import (
    BenchmarkConfig,
    check_agreement,
    print_note_row,
    print_timing_row,
    time_interleaved,
)
from benchmarks.peer_tuning import tune_sampling
from benchmarks.workloads import build_spec, build_trainer, build_worker
from cfg_core.flow.noise import sample_noise
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.models.networks import transformer

_WEIGHTS = (5, 2.5, 2, 1.6, 1, 0)  # These are the default search's five cells and the unconditional cell.
_STEP_COUNT = 10


@cache
def _build_model(config: BenchmarkConfig, network_name: str, compiled: bool | None) -> Any:
    """Return an untrained model, with the same weights in every process.

    Args:
        config: The benchmark's options.
        network_name: A workload, such as "U-Net".
        compiled: Whether cfg-core's worker compiles the model, or None to apply none of its optimizations.
    """
    model = build_trainer(config, network_name).network.eval().requires_grad_(False)
    # Several layers are initialized to zero, which would make any two implementations agree.
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator).to(parameter)

    if compiled is not None:
        build_worker(config, compiled).accelerate_network(model, build_spec(config, network_name))
    return model


def _sample_cell(
    config: BenchmarkConfig, network_name: str, compiled: bool, sample_count: int, step_count: int, w: float
) -> np.ndarray:
    """Return `sample_count` samples at weight `w` from cfg-core's sampler and the process's cached, untrained model."""
    model = _build_model(config, network_name, compiled)
    return cfg_core.sample(model, torch.arange(sample_count) % 10, w, steps=step_count).cpu().numpy()


def benchmark_sampling(config: BenchmarkConfig) -> None:
    """Time sampling the grid of w from a U-Net and, on a CPU, from a transformer."""
    _compare_sampling(config, "U-Net", sample_count=512 if config.uses_gpu else 60)
    if not config.uses_gpu:
        _compare_sampling(config, "transformer", sample_count=20)


def _compare_sampling(config: BenchmarkConfig, network_name: str, sample_count: int) -> None:
    """Time cfg-core and the tuned peer on `sample_count` samples at each of `_WEIGHTS`, and print the timing rows.

    There is one row with both sides compiled, which leaves out the compile time, and one with neither. The process
    exits if the two implementations' samples disagree.
    """
    model = _build_model(config, network_name, None)
    noise = sample_noise(0, range(sample_count), model.shape).to(config.device)
    labels = torch.arange(sample_count, device=config.device) % 10
    # The peer uses torch's attention.
    with patch.object(transformer, transformer._compute_attention.__name__, scaled_dot_product_attention):
        eager_options = tune_sampling(config, model, sample_count)
        for compiled in (True, False):
            options = replace(eager_options, compiled=compiled)
            peer_model = peer.prepare_model(model, options)
            sample_peer_cell = partial(peer.generate_samples, peer_model, noise, labels, options=options)
            sample_cell = partial(_sample_cell, config, network_name, compiled, sample_count)
            with config.start_worker_pool() as pool:
                functions = {
                    "cfg-core": partial(_sample_in_pool, pool, sample_cell),
                    "peer": partial(_sample_in_sequence, sample_peer_cell),
                }
                for function in functions.values():
                    function(step_count=2)  # This is the warm-up.
                timings, samples = time_interleaved(functions, repeat_count=3)

            relative_error = float((samples["cfg-core"] - samples["peer"]).norm() / samples["peer"].norm())
            note = check_agreement(relative_error, 0.03 if config.uses_bf16 else 1e-4, "samples")
            title = f"Sampling the w grid, {network_name}, {sample_count} a cell"
            print_timing_row(title, timings["cfg-core"], timings["peer"], f"{note}; peer: {options}")


def _sample_in_pool(pool: Executor, sample_cell: Callable[..., np.ndarray], step_count: int = _STEP_COUNT) -> Tensor:
    """Return the stacked results of `sample_cell(step_count, w)` at each of `_WEIGHTS`, computed in `pool`."""
    return torch.from_numpy(np.stack(list(pool.map(partial(sample_cell, step_count), _WEIGHTS))))


def _sample_in_sequence(sample_cell: Callable[..., Tensor], step_count: int = _STEP_COUNT) -> Tensor:
    """Return the stacked results of `sample_cell(w, step_count)` at each of `_WEIGHTS`, on the CPU."""
    return torch.stack([sample_cell(w, step_count) for w in _WEIGHTS]).cpu()


def _measure_peak_bytes(config: BenchmarkConfig, sample_count: int) -> int:
    """Generate and decode `sample_count` samples, and return the peak memory of this process or of its GPU."""
    model = _build_model(config, "U-Net", False)
    request = SamplingRequest(model, torch.arange(sample_count) % 10, 2)
    for batch in Sampler(guidance="cfg", solver="euler", steps=1).iter_batches(request):
        model.data.decode(batch.samples)

    if config.uses_gpu:
        return torch.cuda.max_memory_allocated()
    peak_kibibytes = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return 1024 * int(peak_kibibytes)


def benchmark_sampling_memory(config: BenchmarkConfig) -> None:
    """Print the peak memory of sampling at two sample counts, each in a new process."""
    sample_counts = (1000, 10_000) if config.uses_gpu else (200, 2000)
    measurements = []
    for sample_count in sample_counts:
        with config.start_worker_pool() as pool:
            peak_bytes = pool.submit(_measure_peak_bytes, config, sample_count).result()
        measurements.append(f"{peak_bytes / 1e6:.0f} MB at {sample_count:,}")
    print_note_row("Sampling's peak memory", ", ".join(measurements))
