"""The benchmark of the Fréchet distance of one cell."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.harness import BenchmarkConfig, check_agreement, print_timing_row, time_interleaved
from cfg_core.evaluation.frechet import Gaussian

_SAMPLE_COUNT = 10_000
_FEATURE_COUNT = 2048


@cache
def _generate_features(config: BenchmarkConfig) -> tuple[Tensor, Tensor]:
    """Return real and generated features (N, D) with a decaying spectrum, like those of a network."""
    generator = torch.Generator().manual_seed(0)
    decay = torch.arange(1, _FEATURE_COUNT + 1)[:, None] ** -0.5
    mixing = torch.randn(_FEATURE_COUNT, _FEATURE_COUNT, generator=generator) * decay / 8

    def draw_features(scale: float) -> Tensor:
        noise = torch.randn(_SAMPLE_COUNT, _FEATURE_COUNT, generator=generator)
        return (noise @ mixing * scale).relu().to(config.device)

    return draw_features(1), draw_features(1.1)


@cache
def _fit_reference(config: BenchmarkConfig) -> Gaussian:
    """Return the Gaussian fitted to the synthetic real features, which is cached in each process."""
    real, _ = _generate_features(config)
    return Gaussian.fit([real])


def _compute_distance(config: BenchmarkConfig, with_interval: bool) -> float:
    """Return cfg-core's Fréchet distance between the synthetic real and generated features.

    `with_interval` also computes the per-sample terms of a confidence interval, so that their cost is timed.
    """
    _, fake = _generate_features(config)
    labels = torch.arange(_SAMPLE_COUNT, device=config.device) % 10
    if with_interval:
        return _fit_reference(config).estimate_distance(fake, labels).distance
    return _fit_reference(config).compute_distance(fake)


def benchmark_frechet_distance(config: BenchmarkConfig) -> None:
    """Time the Fréchet distance from a cell's features. Both implementations reuse the reference's statistics."""
    real, fake = _generate_features(config)
    peer_reference = peer.compute_moments(real)

    def run_peer() -> float:
        distances = [peer.compute_frechet_distance(peer_reference, fake) for _ in range(config.worker_count)]
        return distances[-1]

    with config.start_worker_pool() as pool:

        def run_cfg_core(with_interval: bool) -> float:
            distances = list(pool.map(partial(_compute_distance, config), [with_interval] * config.worker_count))
            return distances[-1]

        run_cfg_core(with_interval=False)  # This fills the workers' caches.
        cfg_core_functions: dict[str, Callable[[], float]] = {
            "alone": partial(run_cfg_core, with_interval=False),
            "with its interval, which the peer lacks": partial(run_cfg_core, with_interval=True),
        }
        timings, results = time_interleaved(cfg_core_functions | {"peer": run_peer})

    for name in cfg_core_functions:
        note = check_agreement(abs(results[name] / results["peer"] - 1), 1e-5, "distances")
        title = f"Fréchet distance {name}, {config.worker_count} cell(s) of {_SAMPLE_COUNT:,} × {_FEATURE_COUNT:,}"
        print_timing_row(title, timings[name], timings["peer"], note)
