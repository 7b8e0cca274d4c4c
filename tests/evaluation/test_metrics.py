"""FID, KID, the nearest-neighbour metrics and the Inception Score, on arrays of features."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfg_core import compare_features
from cfg_core.errors import InputError
from cfg_core.evaluation import pairwise
from cfg_core.evaluation.frechet import Gaussian
from tests.support import REFERENCE_DIRECTORY, sample_normal

EXPECTED_SCORES = json.loads((REFERENCE_DIRECTORY / "metrics.json").read_text())


@pytest.mark.parametrize("tile_rows", [2048, 7])
@pytest.mark.parametrize("case", EXPECTED_SCORES)
def test_metrics_match_torchmetrics_and_prdc(case, tile_rows, monkeypatch):
    monkeypatch.setattr(pairwise, "_CPU_TILE_ROWS", tile_rows)
    arrays = np.load(REFERENCE_DIRECTORY / "metrics.npz")
    assert compare_features(arrays[f"{case}_real"], arrays[f"{case}_fake"]) == pytest.approx(
        EXPECTED_SCORES[case], rel=1e-5
    )


@given(st.integers(2, 60), st.integers(1, 40), st.sampled_from([1e-3, 1, 1e3]))
def test_fid_of_identical_sets_is_zero_and_non_negative(count, feature_count, scale):
    features = scale * (sample_normal(count, feature_count) + 3)
    assert 0 <= compare_features(features, features)["fid"] < 1e-6 * scale**2


@pytest.mark.parametrize("fake", [sample_normal(10, 2048, seed=1), torch.ones(10, 2048)], ids=["few", "constant"])
def test_degenerate_sets_give_finite_scores(fake):
    for real in (sample_normal(10, 2048), torch.zeros(10, 2048)):
        assert np.isfinite(list(compare_features(real, fake).values())).all()


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_reference_does_not_depend_on_batching(batch_size):
    real = sample_normal(200, 8) + 50
    fake = sample_normal(100, 8, seed=1) + 50
    expected = Gaussian.fit([real]).compute_distance(fake)
    assert Gaussian.fit(real.split(batch_size)).compute_distance(fake) == pytest.approx(expected, rel=1e-9)


def test_extrapolation_removes_small_sample_bias():
    reference = Gaussian(torch.zeros(32).double(), torch.eye(32).double())
    true_fid = 32 * 0.2**2
    feature_sets = [sample_normal(400, 32, seed=seed) + 0.2 for seed in range(30)]
    assert np.mean([reference.compute_distance(features) for features in feature_sets]) > true_fid + 0.6
    assert np.mean([reference.extrapolate_distance(features) for features in feature_sets]) == pytest.approx(
        true_fid, abs=0.12
    )


def test_inception_score_counts_confidently_predicted_classes():
    assert pairwise.compute_inception_score(100 * torch.eye(10)[:4]) == pytest.approx(4)
    assert pairwise.compute_inception_score(torch.zeros(5, 10)) == pytest.approx(1)


@pytest.mark.parametrize("fake", [torch.zeros(5, 3), torch.zeros(1, 2), torch.full((5, 2), torch.nan)])
def test_invalid_features_are_rejected(fake):
    with pytest.raises(InputError):
        compare_features(torch.zeros(5, 2), fake)


@pytest.mark.large
def test_fifty_thousand_samples_of_2048_features_fit_in_4_gb():
    code = (
        "import resource, torch, cfg_core\n"
        "scores = cfg_core.compare_features(torch.randn(50_000, 2048), torch.randn(50_000, 2048))\n"
        "print(scores['coverage'], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
    )
    coverage, peak_bytes = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    print(f"peak memory {peak_bytes / 1e9:.2f} GB")
    assert coverage == pytest.approx(1 - 2**-5, abs=0.02)  # Equal distributions give 1 − 2⁻ᵏ.
    assert peak_bytes < 4e9
