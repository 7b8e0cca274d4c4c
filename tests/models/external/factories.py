"""A custom sampler of digits, and reference data for the tests of external models."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

# `score.allow_copying` is required because the sampler below perturbs real digits.
QUICK_SETTINGS = [
    "data.source=digits",
    "sample.count=300",
    "score.judge_steps=150",
    "score.allow_copying=true",
    "out=out",
]
# Each sample is a real digit, shifted along (class mean − overall mean) in proportion to w − 2, plus noise that is
# proportional to w. Tests edit this source by string replacement.
SAMPLER_SOURCE = """
import numpy as np
from sklearn.datasets import load_digits

def make(checkpoint=None):
    digits = load_digits()
    blur = float(open(checkpoint).read()) if checkpoint else 0
    groups = [digits.images[digits.target == label] * 255 / 16 for label in range(10)]
    overall = np.concatenate(groups).mean(0)

    def sample(conditions, seeds, w, grain=0):
        images = []
        for condition, seed in zip(conditions, seeds):
            rng, group = np.random.default_rng(seed), groups[int(str(condition)[-1])]
            image = group[rng.integers(len(group))] + (w - 2) / 4 * (group.mean(0) - overall)
            images.append(image + (grain + blur) * w / 2 * rng.normal(size=(8, 8)))
        return np.clip(images, 0, 255).astype("uint8")

    return sample
"""
GAUSSIAN_MODEL_SOURCE = """
import torch
from sklearn.datasets import load_digits

import cfg_core

def load():
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1)
    groups = [images[digits.target == label] for label in range(10)]
    means = torch.stack([group.mean(0) for group in groups])
    stds = torch.stack([group.std(0) + 0.01 for group in groups])
    return cfg_core.GaussianMixture(torch.ones(10), means, stds, range(10), "cosine").velocity
"""


def write_gaussian_model():
    """Write gaussian_model.py, a flow with one Gaussian for each digit, and return the override that selects it."""
    Path("gaussian_model.py").write_text(GAUSSIAN_MODEL_SOURCE)
    return "model.pretrained=gaussian_model.py:load"


def write_sampler(*replacements):
    """Write `SAMPLER_SOURCE` to sampler_factory.py, and return the setting that selects it.

    Args:
        *replacements: Alternating old and new substrings of the source.
    """
    source = SAMPLER_SOURCE
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    Path("sampler_factory.py").write_text(source)
    return "model.sampler=sampler_factory.py:make"


def sample_digits(w, count=300, seed=0, grain=0):
    """Return uint8 images, (count, 8, 8), and labels, (count,), from `SAMPLER_SOURCE` with the noise scale `grain`."""
    namespace = {}
    exec(SAMPLER_SOURCE, namespace)
    sample = namespace["make"]()

    labels = np.arange(count) % 10
    seeds = seed * count + np.arange(count)
    return sample(labels, seeds, w, grain), labels


def load_real_digits():
    """Return scikit-learn's digits as uint8 images, (N, 8, 8), and labels, (N,)."""
    digits = load_digits()
    return (digits.images * 255 / 16).round().astype("uint8"), digits.target


def compute_raw_statistics(images):
    """Return the mean `mu` and covariance `sigma` of uint8 `images` in the feature space `raw`."""
    features = images.reshape(len(images), -1) / 255
    return {"mu": features.mean(0), "sigma": np.cov(features, rowvar=False)}
