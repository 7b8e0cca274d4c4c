"""Tests of a verdict's summary and JSON record."""

import numpy as np
import pytest

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.chance import EvaluatorScores
from tests.analysis.factories import build_parabola_cells, build_single_weight_cells, compute_fid_verdict
from tests.support import REFERENCE_DIRECTORY


def test_nearest_variant_is_reported_when_none_is_feasible():
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.2: 6}), min_accuracy=0.99)
    best = verdict.to_json()["best"]
    assert (best["p"], best["w"], best["meets_constraint"]) == (0.1, 3, False)
    assert verdict.summary.startswith("No setting reaches an accuracy of at least 0.990; the nearest is p=0.1")


@pytest.mark.parametrize(
    ("competitor_fids", "expected_text"),
    [
        ([5.02, 5.09, 4.92], "“p=0.2”, which is within 1% of it with 95% confidence: take any."),
        ([5.5, 4.8, 5.2], "from 11% better to 19% worse."),
        ([7.5, 5.2, 5.6], "from 14% better to 68% worse."),
    ],
    ids=["bound within tolerance", "gap within tolerance", "gap beyond tolerance"],
)
def test_tie_description_quotes_gap_and_bound(competitor_fids, expected_text):
    verdict = compute_fid_verdict(build_single_weight_cells({0.1: [5.01, 5.11, 4.9], 0.2: competitor_fids}))
    assert expected_text in verdict.lines.certainty


def test_finer_grid_is_advised_when_interpolation_margin_dominates():
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.2: 6.5}, weights=[0.5, 2]))
    assert (verdict.tie_break.needs_finer_grid, verdict.tie_break.seed_count) == (True, None)
    assert "w near 2 " in verdict.lines.next_step


@pytest.mark.parametrize(
    ("cell_options", "input_options", "expected_cause"),
    [
        ({}, {"evaluator_scores": EvaluatorScores(accuracy=0.12, held_out_counts=[50] * 10)}, "12.0%"),
        ({}, {"evaluator_scores": EvaluatorScores(accuracy=0.9, held_out_counts=[450, 50])}, "would give 90.0%"),
        ({"accuracy": 0.01}, {"class_counts": [1] * 10}, "below chance"),
        ({"accuracy": 0.12}, {"class_counts": [1] * 10}, "0.120, and chance is 0.100"),
        ({"weights": [0, 1, 2], "accuracy": 0.1}, {}, "0.100, and chance is 0.100"),
        ({"weights": [0], "accuracy": np.nan}, {}, "w = 0"),
    ],
)
@pytest.mark.parametrize("min_accuracy", [None, 0.05, 0.9])
def test_invalid_ranking_reports_cause_and_no_recommendation(cell_options, input_options, expected_cause, min_accuracy):
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 5}, **cell_options), min_accuracy, **input_options)
    record = verdict.to_json()
    assert expected_cause in verdict.invalid_reason
    assert record["summary"] == f"No setting can be recommended. {verdict.invalid_reason}"
    assert (record["best"], record["ties"], record["confirmed"]) == (None, [], False)
    assert record["others"][0]["fid"] > 0


def test_verdict_reproduces_ho_and_salimans_result():
    verdict = Analysis.from_table(REFERENCE_DIRECTORY / "ho_salimans_imagenet64.csv").verdict
    best = verdict.to_json()["best"]
    assert (best["p"], best["w"], best["fid"]) == (0.1, 1.1, 1.55)
    assert verdict.frontiers.index[-1] == "p=0.5"
