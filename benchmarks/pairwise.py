"""The benchmark of all metrics on two large sets of features."""

from contextlib import redirect_stdout
from functools import partial
from io import StringIO

import torch
from torch import Tensor

from benchmarks.harness import BenchmarkConfig, check_agreement, print_timing_row, time_interleaved
from cfg_core import compare_features

_SAMPLE_COUNT = 30_000
_FEATURE_COUNT = 49


def _compute_peer_scores(real: Tensor, fake: Tensor) -> dict[str, float]:
    """Return the scores of torchmetrics and prdc, which require 15 GB of memory at this size."""
    from prdc import compute_prdc
    from torchmetrics.image.kid import poly_mmd

    from benchmarks.peer import compute_frechet_distance, compute_moments

    distances = {"fid": compute_frechet_distance(compute_moments(real), fake), "kid": float(poly_mmd(real, fake))}
    with redirect_stdout(StringIO()):
        return distances | compute_prdc(real.numpy(), fake.numpy(), nearest_k=5)


def benchmark_metrics(config: BenchmarkConfig) -> None:
    """Time FID, KID, precision, recall, density and coverage together, once."""
    real, fake = torch.randn(2, _SAMPLE_COUNT, _FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    fake = 1.05 * fake + 0.1
    timings, scores = time_interleaved(
        {"cfg-core": partial(compare_features, real, fake), "peer": partial(_compute_peer_scores, real, fake)},
        repeat_count=1,
    )

    relative_errors = [abs(scores["cfg-core"][name] / value - 1) for name, value in scores["peer"].items()]
    note = check_agreement(max(relative_errors), 1e-3, "scores")
    title = f"All metrics, {_SAMPLE_COUNT:,} × {_FEATURE_COUNT} a side"
    print_timing_row(title, timings["cfg-core"], timings["peer"], note)
