"""Confidence intervals and Hsu's test, in seeded simulations with known true values."""

import numpy as np
import pytest
import torch
from scipy import stats

from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.intervals import (
    Z_95,
    compute_dunnett_quantile,
    compute_fid_interval,
    compute_hsu_margins,
    compute_mean_interval,
    compute_score_interval,
    compute_standard_error,
    compute_wilson_interval,
    fit_variant_means,
)
from tests.support import sample_normal

FEATURE_COUNT = 32
CLASS_COUNT = 8
MIXING_MATRIX = sample_normal(FEATURE_COUNT, FEATURE_COUNT, seed=-1) / FEATURE_COUNT**0.5
CLASS_CENTRES = sample_normal(CLASS_COUNT, FEATURE_COUNT, seed=-2)


def sample_features(count, seed, scale=1.0):
    """Return features that are skewed, correlated and clustered by class, as a network's are, and their labels."""
    labels = torch.arange(count) % CLASS_COUNT
    noise = scale * sample_normal(count, FEATURE_COUNT, seed=seed) @ MIXING_MATRIX
    return (CLASS_CENTRES[labels] + noise).relu(), labels


@pytest.fixture(scope="module")
def reference():
    features, _ = sample_features(20_000, seed=-3)
    return Gaussian.fit([features])


def measure_fid_coverage(reference, feature_sets, labels):
    """Return the fraction of `feature_sets` whose interval contains their mean FID."""
    estimates = [reference.estimate_distance(features, labels) for features in feature_sets]
    expected_fid = np.mean([estimate.distance for estimate in estimates])
    intervals = [compute_fid_interval(estimate, labels.numpy(), len(reference.mean)) for estimate in estimates]
    return np.mean([low <= expected_fid <= high for low, high in intervals])


@pytest.mark.parametrize("scale", [1.0, *(pytest.param(scale, marks=pytest.mark.slow) for scale in (0.7, 0.9, 1.3))])
@pytest.mark.parametrize("count", [128, *(pytest.param(count, marks=pytest.mark.slow) for count in (320, 1600))])
def test_fid_interval_covers_expected_fid(reference, count, scale):
    feature_sets = (sample_features(count, seed, scale)[0] for seed in range(400))
    coverage = measure_fid_coverage(reference, feature_sets, torch.arange(count) % CLASS_COUNT)
    print(f"coverage {coverage:.3f}")
    assert 0.90 <= coverage <= 0.98


def test_fid_interval_covers_expected_fid_near_zero_with_two_features():
    def sample_points(count, seed):
        return CLASS_CENTRES[torch.arange(count) % CLASS_COUNT, :2] + sample_normal(count, 2, seed=seed)

    reference = Gaussian.fit([sample_points(50_000, seed=-3)])
    feature_sets = (sample_points(200, seed) for seed in range(1000))
    assert 0.90 <= measure_fid_coverage(reference, feature_sets, torch.arange(200) % CLASS_COUNT) <= 0.98


def test_influence_matches_leave_one_out_change(reference):
    features, labels = sample_features(320, seed=0, scale=1.3)
    leave_one_out_distances = [reference.compute_distance(features[torch.arange(320) != index]) for index in range(320)]
    expected = -319 * torch.tensor(leave_one_out_distances)
    actual = reference.estimate_distance(features, labels).influence
    assert (actual - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("count", [24, 32, 64])
def test_fid_interval_is_nan_with_few_samples_per_feature(reference, count):
    features, labels = sample_features(count, seed=0)
    assert np.isnan(
        compute_fid_interval(reference.estimate_distance(features, labels), labels.numpy(), FEATURE_COUNT)
    ).all()


def test_fid_interval_of_identical_sets_is_narrow(reference):
    features, labels = sample_features(1600, seed=0)
    low, high = compute_fid_interval(
        Gaussian.fit([features]).estimate_distance(features, labels), labels.numpy(), FEATURE_COUNT
    )
    assert 0 <= low < 1e-12 < high < reference.compute_distance(features)


def test_fid_interval_is_not_clipped_at_zero():
    reference = Gaussian.fit([sample_normal(50_000, 2)])
    labels = torch.zeros(200, dtype=torch.long)
    for seed in range(1, 50):
        estimate = reference.estimate_distance(sample_normal(200, 2, seed=seed), labels)
        low, high = compute_fid_interval(estimate, labels.numpy(), 2)
        assert 0 < low < estimate.distance < high


def test_paired_error_matches_deviation_of_differences_on_shared_noise(reference):
    differences = []
    errors = []
    for seed in range(200):
        first_features, labels = sample_features(800, seed, scale=0.7)
        second_features, _ = sample_features(800, seed, scale=0.75)
        first = reference.estimate_distance(first_features, labels)
        second = reference.estimate_distance(second_features, labels)
        differences.append(first.distance - second.distance)
        errors.append(compute_standard_error((first.influence - second.influence).numpy(), labels.numpy()))
    assert np.mean(errors) == pytest.approx(np.std(differences), rel=0.2)
    assert np.mean(errors) < compute_standard_error(first.influence.numpy(), labels.numpy()) / 2


@pytest.mark.parametrize("success_count", [0, 0.25, 37, 37.5, 99.5, 100])
def test_wilson_interval_matches_formula_for_whole_and_fractional_counts(success_count):
    proportion = success_count / 100
    centre = proportion + Z_95**2 / 200
    half_width = Z_95 * np.sqrt(proportion * (1 - proportion) / 100 + Z_95**2 / 40_000)
    expected = np.array([centre - half_width, centre + half_width]) / (1 + Z_95**2 / 100)
    assert compute_wilson_interval(proportion, 100) == pytest.approx(tuple(expected), abs=1e-12)


def test_dunnett_quantile_matches_student_and_published_table():
    assert compute_dunnett_quantile(1, 7) == pytest.approx(stats.t.ppf(0.95, 7), abs=2e-3)
    assert compute_dunnett_quantile(5, 10) == pytest.approx(2.56, abs=0.005)


def simulate_unique_winners(lead_in_standard_errors):
    """For each of 2,000 studies of six variants and three seeds, return the unique winner's index, or −1 for a tie."""
    generator = np.random.default_rng(0)
    winners = []
    for _ in range(2000):
        scores = generator.normal(size=(6, 3)) + 5 * generator.normal(size=3)
        scores[0] -= lead_in_standard_errors * np.sqrt(2 / 3)
        fit = fit_variant_means(scores)
        is_contender = fit.means - fit.means.min() <= compute_hsu_margins(fit)[fit.means.argmin()]
        winners.append(is_contender.argmax() if is_contender.sum() == 1 else -1)
    return np.array(winners)


def test_equal_variants_rarely_have_unique_winner():
    assert np.mean(simulate_unique_winners(0) >= 0) <= 0.10


def test_variant_four_standard_errors_ahead_is_usually_unique_winner():
    assert np.mean(simulate_unique_winners(4) == 0) > 0.5


@pytest.mark.parametrize("success_count", [0, 1, 31, 33])
def test_binary_values_get_wilson_interval(success_count):
    expected = stats.binomtest(success_count, 33).proportion_ci(method="wilson")
    assert compute_mean_interval((np.arange(33) < success_count).astype(float)) == pytest.approx(
        tuple(expected), abs=1e-12
    )


def test_score_interval_generalises_wilson_and_symmetric_intervals():
    half_width = Z_95 * (0.9 * 0.1 / 40) ** 0.5
    assert compute_score_interval(0.9, half_width, (0, 1)) == pytest.approx(compute_wilson_interval(0.9, 40))
    assert compute_score_interval(0.9, 2, (-np.inf, np.inf)) == pytest.approx((-1.1, 2.9))


def test_equal_values_have_no_interval():
    assert np.isnan(compute_mean_interval(np.full(30, 2.5))).all()


@pytest.mark.parametrize("count", [10, 30, 300])
@pytest.mark.parametrize(
    "distribution",
    [stats.norm(-1, 2), stats.expon(), stats.beta(8, 0.5), stats.binom(5, 0.9), stats.bernoulli(0.95)],
    ids=lambda distribution: distribution.dist.name,
)
def test_mean_interval_covers_true_mean_within_support(distribution, count):
    samples = distribution.rvs((1000, count), random_state=0).astype(float)
    intervals = np.array([compute_mean_interval(values) for values in samples])
    low, high = intervals[~np.isnan(intervals[:, 0])].T
    minimum, maximum = distribution.support()
    assert ((minimum <= low) & (low < high) & (high <= maximum)).all()

    coverage = np.mean((low <= distribution.mean()) & (distribution.mean() <= high))
    min_coverage = 0.92 if count > 10 else 0.88
    assert min_coverage <= coverage <= 0.99


def test_variant_fit_recovers_additive_effects_and_ignores_seed_without_scores():
    variant_effects = np.array([2.0, 3.0, 5.0])
    scores = variant_effects[:, None] + np.array([-0.3, 0.1, 0.2, np.nan])
    scores[0, 1] = scores[2, 0] = np.nan

    fit = fit_variant_means(scores)

    assert fit.means == pytest.approx(variant_effects)
    assert fit.deviation == pytest.approx(0, abs=1e-12)
    assert fit.degrees_of_freedom == 2
