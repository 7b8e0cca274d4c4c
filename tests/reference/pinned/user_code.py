"""The user code of the pinned studies. Its text is part of their keys, so it must never change."""

import torch
from sklearn.datasets import load_digits

from cfg_core import GaussianMixture


def load_class_means():
    digits = load_digits()
    pixels = torch.tensor(digits.data).long()
    sums = torch.stack([pixels[digits.target == label].sum(0) for label in range(10)])
    counts = torch.tensor(digits.target).bincount()[:, None]
    return (sums // counts / 8 - 1).view(10, 1, 8, 8)


def build_judge():
    means = load_class_means().flatten(1)
    return lambda images: -(images.flatten(1)[:, None] - means).square().sum(2)


def build_velocity():
    means = load_class_means()
    mixture = GaussianMixture(torch.ones(10), means, torch.full_like(means, 0.5), torch.arange(10), "cosine")
    return mixture.velocity


def clip_guidance(conditional, unconditional, w, limit=1.0):
    return conditional + (w - 1) * (conditional - unconditional).clamp(-limit, limit)
