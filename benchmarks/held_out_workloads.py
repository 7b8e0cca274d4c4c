"""The workloads on which the joint search is measured. None of them was used to tune it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cfg_core

# The seed, and the number of components, dimensions and classes.
_MIXTURES = {"large_mixture": (101, 20, 10, 5), "small_mixture": (102, 14, 6, 7)}
_MIXTURE_SAMPLE_COUNT = 30_000

WORKLOAD_NAMES = (*_MIXTURES, "digits", "fashion")


def build_held_out_workload(name: str, directory: Path, fashion_source: str) -> dict[str, Any]:
    """Return the config of one model of the workload `name`, with its data and its results under `directory`."""
    config: dict[str, Any] = {
        "out": directory / name,
        "engine": "local",
        "tracking": False,
        "score.confirm": False,
        "sample.count": 1000,
    }
    if name in _MIXTURES:
        if name == "small_mixture":
            config |= {"sample.solver": "euler", "sample.steps": 16}
        return config | {
            "data.source": _save_mixture_data(name, directory),
            "model.pretrained": f"{__file__}:build_{name}",
            "model.units": "own",
            "model.null_label": _MIXTURES[name][-1],
            "model.predicts": "velocity",
            "model.schedule": "linear",
        }

    config |= {"model.net": "mlp", "model.width": 128, "model.depth": 3, "train.steps": 1500, "train.batch_size": 128}
    if name == "digits":
        return config | {"data.source": "digits", "sweep.p": 0.3, "sweep.schedule": "cosine", "sweep.seeds": [7]}
    return config | {
        "data.source": fashion_source,
        "data.size": 12,
        "sweep.p": 0.1,
        "sweep.schedule": "linear",
        "sweep.seeds": [7],
        "sample.solver": "ab2",
        "score.features": "classifier",
        "score.min_accuracy": 0.95,
    }


def build_large_mixture() -> Callable[..., Tensor]:
    """Return the exact velocity function of the workload "large_mixture"."""
    return _build_velocity("large_mixture")


def build_small_mixture() -> Callable[..., Tensor]:
    """Return the exact velocity function of the workload "small_mixture"."""
    return _build_velocity("small_mixture")


def _build_velocity(name: str) -> Callable[..., Tensor]:
    """Return the exact velocity function of the mixture `name`."""
    means, stds, labels = map(torch.from_numpy, _draw_components(name))
    return cfg_core.GaussianMixture(torch.ones(len(means)), means, stds, labels).velocity


def _draw_components(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the standard deviations and the label of each component of the mixture `name`."""
    seed, component_count, dimension_count, class_count = _MIXTURES[name]
    rng = np.random.default_rng(seed)
    shape = (component_count, dimension_count)
    return rng.normal(size=shape), rng.uniform(0.4, 1.0, shape), np.arange(component_count) % class_count


def _save_mixture_data(name: str, directory: Path) -> Path:
    """Save samples of the mixture `name` in `directory`, and return their path."""
    path = directory / f"{name}.npz"
    if not path.exists():
        means, stds, labels = _draw_components(name)
        rng = np.random.default_rng(1)
        components = rng.integers(len(means), size=_MIXTURE_SAMPLE_COUNT)
        samples = rng.normal(means[components], stds[components]).astype(np.float32)
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=samples, y=labels[components])
    return path
