"""CIFAR-10's test set against its training set in DINOv2-large's features, compared with dgm-eval's figures."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cfg_core import compare_features
from cfg_core.cli.score import score_samples
from cfg_core.data.config import DataConfig
from cfg_core.data.loading import load_dataset
from cfg_core.evaluation.features import DinoFeatures

# From the README of layer6ai-labs/dgm-eval (Stein et al. 2023), for 512 random images of each split.
PUBLISHED_SCORES = pd.Series(
    {"fid": 862.53745, "precision": 0.90430, "recall": 0.91797, "density": 0.97969, "coverage": 0.94141}
)
IMAGE_COUNT = 512
SPLIT_COUNT = 100


def get_subset_paths():
    """Return the two files in $CIFAR10_SUBSETS if they exist, or else draw them from a download of CIFAR-10."""
    names = [f"cifar10-{split}-{IMAGE_COUNT}.npz" for split in ("train", "test")]
    paths = [Path(os.environ.get("CIFAR10_SUBSETS", ""), name) for name in names]
    if all(path.is_file() for path in paths):
        return paths
    dataset, _ = load_dataset(DataConfig(source="cifar10"))
    for name, split in zip(names, (dataset.train, dataset.held_out), strict=True):
        indices = np.random.default_rng(0).choice(len(split), IMAGE_COUNT, replace=False)
        np.savez(name, x=split[indices].numpy())
    return [Path(name) for name in names]


def record_features(monkeypatch):
    """Return a list that receives each batch of DINOv2 features that is extracted from now on."""
    batches = []
    original_build_extractor = DinoFeatures.build_extractor

    def build_recording_extractor(space, data, device):
        extractor = original_build_extractor(space, data, device)

        def extract_and_record(images):
            features, logits = extractor(images)
            batches.append(features.cpu())
            return features, logits

        return extract_and_record

    monkeypatch.setattr(DinoFeatures, "build_extractor", build_recording_extractor)
    return batches


def score_random_splits(features):
    """Score SPLIT_COUNT random halvings of the pooled features. CIFAR-10's two splits are exchangeable."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for _ in range(SPLIT_COUNT):
        real, fake = features[torch.randperm(len(features), generator=generator)].chunk(2)
        rows.append(compare_features(real, fake))
    return pd.DataFrame(rows)[PUBLISHED_SCORES.index]


@pytest.mark.published
def test_cifar10_in_dinov2_large_agrees_with_dgm_eval(monkeypatch):
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))
    batches = record_features(monkeypatch)
    train_path, test_path = get_subset_paths()
    scores = score_samples(str(train_path), str(test_path), ["score.features=dinov2"])["dinov2"]
    features = torch.cat(batches)
    assert features.shape == (2 * IMAGE_COUNT, 1024)

    splits = score_random_splits(features)
    table = pd.DataFrame(
        {"published": PUBLISHED_SCORES, "measured": pd.Series(scores)[PUBLISHED_SCORES.index].astype(float)}
    )
    table["split_mean"] = splits.mean()
    table["split_deviation"] = splits.std()
    # The published and the measured value come from independent draws, so their difference has twice the variance.
    table["z"] = (table.measured - table.published) / (np.sqrt(2) * table.split_deviation)
    print(f"\n{table.round(3)}")
    assert (table.z.abs() < 3).all()
