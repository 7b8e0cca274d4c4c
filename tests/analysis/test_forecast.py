"""Tests of the forecast of additional seeds and samples. `python -m benchmarks.forecast` runs many more studies."""

import math

import numpy as np
import pandas as pd
import pytest

from benchmarks.forecast import draw_real_studies, score_external_models, simulate_sample_studies, simulate_seed_studies
from cfg_core.analysis.cost import Cost
from tests.analysis.factories import build_single_weight_cells, compute_fid_verdict, load_twelve_seed_cells

LOW_NOISE_FIDS = {0.1: [5.01, 5.11, 4.9], 0.2: [5.4, 4.9, 5.2]}
HIGH_NOISE_FIDS = {0.1: [5.01, 5.11, 4.9], 0.2: [5.7, 4.6, 5.2]}


def assert_forecast_is_calibrated(outcomes):
    is_resolved = outcomes.resolved.dropna()
    assert len(is_resolved) >= len(outcomes) / 2
    assert is_resolved.mean() >= 0.75
    assert outcomes["best ruled out"].mean() <= 0.05 + math.sqrt(0.05 * 0.95 / len(outcomes))


@pytest.mark.slow
def test_forecast_seed_count_resolves_simulated_ties():
    assert_forecast_is_calibrated(pd.concat(simulate_seed_studies(12, fids) for fids in ((1, 1), (1, 1.05))))


@pytest.mark.slow
def test_forecast_seed_count_resolves_ties_of_real_seeds():
    assert_forecast_is_calibrated(draw_real_studies(load_twelve_seed_cells(), limit=0.95, stride=11))


def test_forecast_sample_count_resolves_ties_of_external_models():
    assert_forecast_is_calibrated(simulate_sample_studies(20, (1.3, 1.31)))


def test_no_sample_count_is_forecast_when_fid_is_entirely_bias():
    verdict = score_external_models((1, 1), seed=1, sample_count=500)
    assert verdict.tie_break.is_unaffordable
    assert verdict.to_json()["count_needed"] is None


def test_forecast_is_deterministic_and_grows_with_noise():
    first_count, repeated_count, high_noise_count = (
        compute_fid_verdict(build_single_weight_cells(fids)).tie_break.seed_count
        for fids in (LOW_NOISE_FIDS, LOW_NOISE_FIDS, HIGH_NOISE_FIDS)
    )
    assert 3 < first_count == repeated_count < high_noise_count


def test_unaffordable_forecast_reports_bound_instead_of_count():
    verdict = compute_fid_verdict(build_single_weight_cells({0.1: [5.01, 9.11, 2.9], 0.2: [9.3, 3.1, 5.2]}))
    record = verdict.to_json()
    (tie,) = verdict.ties
    assert verdict.tie_break.is_unaffordable
    assert (record["seeds_needed"], record["cost"]) == (None, None)
    assert f"more than {math.ceil(-100 * np.expm1(tie.gap - tie.margin))}% better" in record["summary"]


@pytest.mark.parametrize(
    ("seed_cost", "expected_model_count", "expected_cell_count"),
    [(None, 2, 2), (Cost(model_count=3, cell_count=10, seconds=60), 3, 10)],
)
def test_cost_is_proportional_to_added_seed_count(seed_cost, expected_model_count, expected_cell_count):
    verdict = compute_fid_verdict(build_single_weight_cells(LOW_NOISE_FIDS), seed_cost=seed_cost)
    record = verdict.to_json()
    added_seed_count = record["seeds_needed"] - record["seeds"]
    assert record["cost"] == {
        "model_count": added_seed_count * expected_model_count,
        "cell_count": added_seed_count * expected_cell_count,
    }
    if seed_cost:
        assert f" {added_seed_count} min 0 s" in verdict.describe_added_time()
    else:
        assert verdict.describe_added_time() == ""
