"""KID for sets whose conditions have fixed counts."""

import numpy as np
import pytest
import torch

from cfg_core import compare_features
from cfg_core.cli.score import score_samples
from cfg_core.evaluation import stratification
from cfg_core.evaluation.pairwise import FeatureSet, compare_feature_sets
from tests.support import build_task_context, build_test_plan, read_results, sample_normal


def compute_kid(real, fake, strata=None):
    return compare_feature_sets(FeatureSet.from_features(real), FeatureSet.from_features(fake), strata=strata)["kid"]


def compute_kernel(a, b):
    return (a @ b.T / a.shape[1] + 1) ** 3


def estimate_squared_norm_by_class(features, labels):
    """Sum over pairs of classes: their proportions times the mean kernel between distinct rows of the two."""
    kernel = compute_kernel(features, features).fill_diagonal_(torch.nan)
    total = 0
    for first in labels.unique():
        for second in labels.unique():
            block = kernel[labels == first][:, labels == second]
            total += block.numel() / len(labels) ** 2 * block.nanmean()
    return total


@pytest.mark.parametrize("tile_rows", [512, 7])
def test_kid_equals_sum_over_class_pairs(tile_rows, monkeypatch):
    monkeypatch.setattr(stratification, "_TILE_ROWS", tile_rows)
    monkeypatch.setattr(stratification, "_TILE_COLUMNS", 2 * tile_rows)
    real_labels = torch.arange(50) % 4
    fake_labels = torch.arange(33) ** 2 % 5
    real = sample_normal(50, 6) + real_labels[:, None]
    fake = sample_normal(33, 6, seed=1) + fake_labels[:, None]
    expected = estimate_squared_norm_by_class(real, real_labels) + estimate_squared_norm_by_class(fake, fake_labels)
    expected -= 2 * compute_kernel(real, fake).mean()
    assert compute_kid(real, fake, (real_labels, fake_labels)) == pytest.approx(float(expected), rel=1e-9)


def test_kid_with_one_row_per_caption_equals_paired_estimator():
    real = sample_normal(20, 3)
    fake = sample_normal(20, 3, seed=1)
    captions = torch.arange(20)
    cross_kernel = compute_kernel(real, fake)
    paired_terms = (
        compute_kernel(real, real) + compute_kernel(fake, fake) - cross_kernel - cross_kernel.T
    ).fill_diagonal_(0)
    assert compute_kid(real, fake, (captions, captions)) == pytest.approx(float(paired_terms.sum()) / 20**2)


def test_kid_without_labels_is_not_corrected():
    real = sample_normal(20, 3)
    fake = sample_normal(20, 3, seed=1)
    single_stratum = torch.zeros(20, dtype=torch.long)
    assert compute_kid(real, fake, (single_stratum, single_stratum)) == compare_features(real, fake)["kid"]


@pytest.mark.parametrize("class_count", [2, 10, 40, 60])
def test_kid_of_exact_samples_averages_zero(class_count):
    labels = torch.arange(60) % class_count
    centres = 3 * sample_normal(class_count, 8, seed=1000)
    draws = [sample_normal(2, 60, 8, seed=seed) + centres[labels] for seed in range(200)]
    corrected = np.array([compute_kid(real, fake, (labels, labels)) for real, fake in draws])
    uncorrected = np.array([compute_kid(real, fake) for real, fake in draws])
    mean_error = corrected.std() / np.sqrt(len(draws))
    assert abs(corrected.mean()) < 3 * mean_error
    assert uncorrected.mean() < -10 * mean_error


def save_mixture(path, row_count, seed):
    labels = np.arange(row_count) % 10
    np.savez(path, x=(4 * sample_normal(10, 16)[labels] + sample_normal(row_count, 16, seed=seed)).float(), y=labels)


@pytest.mark.parametrize("overrides", [[], pytest.param(["score.real_count=300"], marks=pytest.mark.slow)])
def test_study_floor_and_score_command_use_stratified_kid(cli, overrides):
    save_mixture("real.npz", 2000, seed=1)
    save_mixture("w1.npz", 300, seed=2)
    arguments = ["data.source=real.npz", "model.samples=w{w}.npz", "score.judge_steps=100", "out=out", *overrides]
    cli("evaluate", *arguments)
    plan = build_test_plan(*arguments)
    (floor_file,) = plan.evaluation_spec.floor_files.values()
    bias = compare_features(np.load("real.npz")["x"][:300], np.load("w1.npz")["x"])["kid"]
    estimates = [read_results("out").kid[0], plan.store.read_record(floor_file)["floor"]["kid"]]
    estimates.append(score_samples("real.npz", "w1.npz", [])["raw"]["kid"])
    assert bias < -10
    assert np.abs(estimates).max() < abs(bias) / 4


def test_samples_are_paired_with_reference_by_vector_condition():
    conditions = 4 * sample_normal(500, 4).float()
    np.savez("real.npz", x=conditions + 0.1 * sample_normal(500, 4, seed=1).float(), c=conditions)
    plan = build_test_plan("data.source=real.npz", "data.condition_columns=c", "sample.count=50")
    scorer = build_task_context(plan).get_scorer(plan.evaluation_spec)
    caption_indices = torch.from_numpy(scorer._get_caption_indices(50))
    real_strata, fake_strata = scorer._get_strata(plan.evaluation_spec.spaces[0], torch.zeros(50), caption_indices)
    assert len(set(fake_strata.tolist())) == 50
    assert sorted(real_strata.tolist()) == sorted(fake_strata.tolist())
