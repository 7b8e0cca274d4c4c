"""The benchmark of the change in FID when a study is trained and sampled in bfloat16."""

import tempfile
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import pandas as pd

import cfg_core
from benchmarks.harness import BenchmarkConfig, print_note_row

_SHARED_OVERRIDES: dict[str, Any] = {
    "sweep.p": 0.2,
    "sweep.schedule": "linear",
    "sweep.seeds": 1,
    "sample.w": [1, 1.5, 2, 3],
    "score.confirm": False,
    "tracking": False,
}
_OVERRIDES_BY_NETWORK: dict[str, dict[str, Any]] = {
    "MLP": {},
    "U-Net": {"model": {"net": "unet", "width": 16}, "train.steps": 600, "train.batch_size": 64},
}


def _run_study(overrides: dict[str, Any], bf16: bool) -> pd.DataFrame:
    """Run `fashion-small` in a temporary directory, in bfloat16 or float32, and return its results table."""
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(StringIO()):
        return cfg_core.run("fashion-small", overrides | {"train.bf16": bf16, "out": output_directory}).table


def benchmark_bf16_error(config: BenchmarkConfig) -> None:
    """Print, for an MLP and a U-Net, the largest change in a cell's FID when a study uses bfloat16, not float32.

    The change is relative to the FID, and to the half-width of its confidence interval.
    """
    for network_name, network_overrides in _OVERRIDES_BY_NETWORK.items():
        overrides = _SHARED_OVERRIDES | network_overrides
        overrides |= {"data.source": config.fashion_source, "train.gpus": int(config.uses_gpu)}
        float32_cells = _run_study(overrides, bf16=False)
        bf16_cells = _run_study(overrides, bf16=True)

        relative_change = (bf16_cells.fid / float32_cells.fid - 1).abs().max()
        half_widths = (float32_cells.fid_high - float32_cells.fid_low) / 2
        interval_fraction = ((bf16_cells.fid - float32_cells.fid).abs() / half_widths).max()
        print_note_row(
            f"FID in bf16, {network_name}",
            f"it changes by up to {relative_change:.1%}, and {interval_fraction:.0%} of its interval's half-width",
        )
