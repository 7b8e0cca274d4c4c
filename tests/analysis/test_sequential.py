"""Tests of the sequential test on simulated studies. `python -m benchmarks.sequential` runs many more."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.sequential import JUST_BEYOND_TOLERANCE, OBJECTIVE, run_sequential_test, simulate_error_rates
from benchmarks.simulated import GRIDS, simulate_study
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.sequential import StopReason, get_interim_seed_counts
from cfg_core.analysis.tie_break import TieBreakEstimate
from cfg_core.analysis.verdict import compute_verdict
from tests.analysis.factories import get_check_ids


def simulate_cells(fid_factors, seed_count=12):
    return simulate_study(np.random.default_rng(0), GRIDS[8], fid_factors, [1] * len(fid_factors), seed_count)


@given(st.integers(3, 1000))
def test_interim_seed_counts_increase_from_three_to_maximum(max_seed_count):
    seed_counts = get_interim_seed_counts(max_seed_count)
    assert (seed_counts[0], seed_counts[-1]) == (3, max_seed_count)
    assert (np.diff(seed_counts) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fid_factors", "error_name"), [((1, 1), "ruled out"), ((1, JUST_BEYOND_TOLERANCE), "wrongly within")]
)
def test_error_rates_do_not_exceed_nominal_rate(fid_factors, error_name):
    assert simulate_error_rates(30, fid_factors)[error_name] <= 0.05 + math.sqrt(0.05 * 0.95 / 30)


def test_margin_grows_with_number_of_interim_analyses():
    cells = simulate_cells((1, 1), seed_count=3)
    margins = {}
    for max_seed_count in (None, 3, 12, 100):
        verdict = compute_verdict(RankingInputs(cells, OBJECTIVE, max_seed_count=max_seed_count))
        margins[max_seed_count] = verdict.variant_results[1].noise_margin

    assert margins[None] == margins[3] < margins[12] < margins[100]
    # Two variants and three seeds give Student's quantiles with two degrees of freedom, at 5% and at 5% / 5.
    assert margins[12] / margins[None] == pytest.approx(6.9646 / 2.9200, rel=1e-4)


def test_far_worse_variant_is_eliminated_before_close_competitor():
    analysis = run_sequential_test(simulate_cells((1, 1.2, 1.8)))
    results = analysis.variant_results
    assert analysis.stop_reason is StopReason.WINNER
    assert [result.variant_name for result in results] == ["p=0", "p=1", "p=2"]
    assert len(results[2].seeds) == 3 < len(results[1].seeds)


def test_eliminated_variant_stays_ruled_out_after_bad_seed_of_competitor():
    cells = simulate_cells((1, 1, 1.8)).query("p < 2 or seed < 3")
    cells.loc[(cells.seed >= 3) & (cells.p == 0), "fid"] *= 9
    verdict = compute_verdict(RankingInputs(cells.query("seed < 4"), OBJECTIVE, max_seed_count=12))
    assert [(variant["p"], variant["seeds"]) for variant in verdict.to_json()["others"]] == [(2, 3)]
    assert verdict.variant_results[-1].optimal_loss > verdict.best.optimal_loss
    assert "incomplete" not in get_check_ids(verdict)


@pytest.mark.parametrize(
    ("options", "expected_id"),
    [
        ({"max_seed_count": 4, "tolerance": 1}, "within"),
        ({"max_seed_count": 4, "tolerance": 0.001}, "most"),
        ({"max_seed_count": 12, "tolerance": 0.001, "seeds_exceed_budget": True}, "budget"),
        ({"max_seed_count": 12, "tolerance": 0.001}, "open"),
    ],
)
def test_verdict_reports_stop_reason(options, expected_id):
    verdict = compute_verdict(RankingInputs(simulate_cells((1, 1, 1), seed_count=4), OBJECTIVE, **options))
    assert verdict.to_json()["until_decided"] == {"most": options["max_seed_count"], "stopped": expected_id}
    assert verdict.lines.certainty.endswith(f"4 seeds, since {verdict.interim_analysis.stop_reason}.")
    assert (verdict.tie_break == TieBreakEstimate()) == (expected_id == "within")
