"""The studies on which the search strategies are measured."""

import os
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cfg_core
from benchmarks.harness import OUTPUT_DIRECTORY, BenchmarkConfig
from cfg_core.config.loading import load_study
from cfg_core.search.plan import Plan
from cfg_core.study.planning import plan_study
from cfg_core.study.strategy_loop import replay_plan

# The searches were tuned on the other two workloads, "digits" and "fashion-small".
_HELD_OUT_WORKLOADS = ("U-Net", "mixture")
_COMPONENT_COUNT = 18
_CLASS_COUNT = 6
_DIMENSION_COUNT = 8
_MIXTURE_SAMPLE_COUNT = 30_000

# The first argument of `cfg_core.run`: a preset's name, or a mapping of config values.
StudySource = str | dict[str, Any]


def get_workload_names() -> list[str]:
    """Return the comma-separated names in the environment variable SUBJECTS, or else the held-out workloads."""
    return os.environ.get("SUBJECTS", ",".join(_HELD_OUT_WORKLOADS)).split(",")


def build_workload(config: BenchmarkConfig, name: str) -> tuple[StudySource, dict[str, Any]]:
    """Return the study and the overrides that evaluate one model of the workload `name`, without confirmation.

    `name` is "digits", "fashion-small", "U-Net" or "mixture". For "mixture", this also saves its data file.
    """
    overrides: dict[str, Any] = {
        "out": OUTPUT_DIRECTORY / name,
        "engine": "local",
        "tracking": False,
        "score.confirm": False,
        "sample.count": 1000,
    }
    if name == "mixture":
        model = {
            "pretrained": f"{__file__}:build_exact_velocity",
            "units": "own",
            "null_label": _CLASS_COUNT,
            "predicts": "velocity",
            "schedule": "linear",
        }
        return {"data.source": _save_mixture_data(), "model": model, "score.min_accuracy": 0.985}, overrides

    overrides |= {"sweep.p": 0.2, "sweep.schedule": "linear", "sweep.seeds": 1}
    if name == "digits":
        return "digits", overrides

    overrides["data.source"] = config.fashion_source
    if name == "U-Net":
        overrides |= {
            "data.size": 12,
            "model.net": "unet",
            "model.width": 16,
            "train.steps": 1500,
            "train.batch_size": 64,
            "sample.solver": "ab2",
            "score.min_accuracy": 0.93,
            "sweep.seeds": [2],
        }
    return "fashion-small", overrides


def run_and_replay(study: StudySource, overrides: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
    """Run a study without console output, and return its plan after the last round and its verdict."""
    with redirect_stdout(StringIO()):
        verdict = cfg_core.run(study, overrides).verdict
    plan = plan_study(load_study(study, overrides))
    replay_plan(plan)
    return plan, verdict


def build_exact_velocity() -> Callable[..., Tensor]:
    """Return the exact velocity function of the Gaussian mixture that the "mixture" workload uses as its model."""
    means, stds, labels = map(torch.from_numpy, _draw_components())
    return cfg_core.GaussianMixture(torch.ones(_COMPONENT_COUNT), means, stds, labels).velocity


def _draw_components() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the standard deviations and the label of each component of the mixture."""
    rng = np.random.default_rng(0)
    shape = (_COMPONENT_COUNT, _DIMENSION_COUNT)
    means = rng.normal(size=shape)
    stds = rng.uniform(0.4, 1.0, shape)
    return means, stds, np.arange(_COMPONENT_COUNT) % _CLASS_COUNT


def _save_mixture_data() -> Path:
    """Save samples of the mixture, and return their path. Its classes overlap, so that guidance raises accuracy."""
    path = OUTPUT_DIRECTORY / "mixture.npz"
    if not path.exists():
        means, stds, labels = _draw_components()
        rng = np.random.default_rng(1)
        components = rng.integers(_COMPONENT_COUNT, size=_MIXTURE_SAMPLE_COUNT)
        samples = rng.normal(means[components], stds[components]).astype(np.float32)
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=samples, y=labels[components])
    return path
