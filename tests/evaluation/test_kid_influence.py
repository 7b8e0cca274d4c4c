"""Per-sample influences on KID, which give the standard error of a difference of two KIDs."""

import math

import numpy as np
import pytest
import torch

from cfg_core.evaluation import pairwise
from cfg_core.evaluation.intervals import compute_standard_error
from cfg_core.evaluation.pairwise import FeatureSet, compare_feature_sets_with_influence
from tests.support import read_verdict, sample_normal


def test_tiled_influence_matches_full_kernel_matrices(monkeypatch):
    monkeypatch.setattr(pairwise, "_CPU_TILE_ROWS", 7)
    real = sample_normal(30, 4)
    fake = sample_normal(20, 4, seed=1)
    _, influence = compare_feature_sets_with_influence(FeatureSet.from_features(real), FeatureSet.from_features(fake))

    cross_kernel = (real @ fake.T / 4 + 1) ** 3
    fake_kernel = ((fake @ fake.T / 4 + 1) ** 3).fill_diagonal_(0)
    torch.testing.assert_close(influence.real, -2 * cross_kernel.mean(1))
    torch.testing.assert_close(influence.fake, 2 * (fake_kernel.sum(1) / 19 - cross_kernel.mean(0)))


@pytest.mark.parametrize("shares_noise", [False, True])
@pytest.mark.parametrize("offset", [0.02, 0.5])
def test_false_positive_rate_for_equal_models_is_at_most_five_percent(offset, shares_noise):
    generator = np.random.default_rng(0)
    labels = np.zeros(100)
    significant_count = 0
    for _ in range(300):
        real, first_noise, second_noise = torch.from_numpy(generator.normal(size=(3, 100, 8)))
        if shares_noise:
            second_noise = first_noise
        real_set = FeatureSet.from_features(real)
        first_scores, first_influence = compare_feature_sets_with_influence(
            real_set, FeatureSet.from_features(first_noise + offset)
        )
        second_scores, second_influence = compare_feature_sets_with_influence(
            real_set, FeatureSet.from_features(second_noise - offset)
        )
        real_error = compute_standard_error((first_influence.real - second_influence.real).numpy(), labels)
        fake_error = compute_standard_error((first_influence.fake - second_influence.fake).numpy(), labels)
        if abs(first_scores["kid"] - second_scores["kid"]) > 1.96 * math.hypot(real_error, fake_error):
            significant_count += 1
    assert significant_count <= 22  # This is the 97.5% quantile of Binomial(300, 0.05).


def test_single_seed_ranks_models_by_kid(cli):
    labels = np.arange(400) % 4
    train, test, first, second, third = 4 * np.eye(8)[labels] + np.random.default_rng(0).normal(size=(5, 400, 8))
    np.savez("real.npz", x_train=train, y_train=labels, x_test=test, y_test=labels)
    for name, samples in {"first": first, "second": second, "shifted": third + 1}.items():
        np.savez(f"{name}_1.npz", x=samples, y=labels)
    overrides = ["score.minimise=kid", "score.min_accuracy=0", "score.judge_steps=100", "out=out"]
    cli("evaluate", "data.source=real.npz", "model.samples={model}_{w}.npz", *overrides)

    result = read_verdict("out")
    assert [(variant["model"], variant["outcome"]) for variant in result["others"]] == [("shifted", "behind")]
    assert [variant["outcome"] for variant in result["ties"]] == ["tie"]
    assert result["count_needed"] is None
