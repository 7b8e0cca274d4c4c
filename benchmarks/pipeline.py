"""The benchmark of the time that a pipeline's study spends outside the pipeline and the feature network."""

import os
import tempfile
from collections import defaultdict
from contextlib import AbstractContextManager, redirect_stdout
from functools import wraps
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch

import cfg_core
from benchmarks.harness import BenchmarkConfig, print_note_row, time_call

_SAMPLE_COUNT = 400
_WEIGHTS = [1, 1.5, 2, 4]


def _save_dit(directory: str) -> None:
    """Save a DiT pipeline with 4 million random weights, which generates images of 64×64 pixels."""
    import diffusers

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[16, 32, 32],
        norm_num_groups=8,
    )
    transformer = diffusers.DiTTransformer2DModel(
        num_layers=4, num_attention_heads=6, attention_head_dim=32, sample_size=16, out_channels=8
    )
    diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).save_pretrained(directory)


def _patch_with_timer(cls: type, method_name: str, seconds_by_class: dict[str, float]) -> AbstractContextManager[Any]:
    """Return a patch that adds the duration of each call of the method to `seconds_by_class`."""
    method = getattr(cls, method_name)

    @wraps(method)
    def time_method(*arguments: Any, **options: Any) -> Any:
        seconds, result = time_call(lambda: method(*arguments, **options))
        seconds_by_class[cls.__name__] += seconds
        return result

    return patch.object(cls, method_name, time_method)


def benchmark_pipeline_overhead(config: BenchmarkConfig) -> None:
    """Print the share of a small diffusers pipeline's study that is spent outside the pipeline and DINOv2.

    The study runs with an empty cache and with MLflow tracking.
    """
    from diffusers import DiTPipeline
    from transformers import Dinov2Model

    seconds_by_class: dict[str, float] = defaultdict(float)
    with tempfile.TemporaryDirectory() as directory:
        _save_dit(f"{directory}/dit")
        study = {
            "data": {"source": "digits", "size": 64, "channels": 3},
            "model": {"pretrained": f"{directory}/dit", "classes": 10},
            "sample": {"w": _WEIGHTS, "count": _SAMPLE_COUNT, "options": {"num_inference_steps": 25}},
        }
        with (
            patch.dict(os.environ, CFG_CORE_CACHE=f"{directory}/cache"),
            _patch_with_timer(DiTPipeline, "__call__", seconds_by_class),
            _patch_with_timer(Dinov2Model, "forward", seconds_by_class),
            redirect_stdout(StringIO()),
        ):
            total_seconds, _ = time_call(lambda: cfg_core.run(study, {"out": f"{directory}/study"}))

    breakdown = ", ".join(f"{seconds:.0f} s in {name}" for name, seconds in seconds_by_class.items())
    overhead = 1 - sum(seconds_by_class.values()) / total_seconds
    print_note_row("A small pipeline's study", f"{total_seconds:.0f} s: {breakdown}, and {overhead:.1%} outside them")
