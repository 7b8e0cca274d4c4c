"""Tests of the recommended guidance weight and its confirmation."""

import numpy as np
import pytest

from tests.analysis.factories import build_curve_cells, build_parabola_cells, compute_fid_verdict, concatenate_cells


def build_confirmation_cells(w, accuracy):
    return build_parabola_cells({0.1: 7}, weights=[w], purpose="confirmation", accuracy=accuracy)


@pytest.fixture
def noisy_cells():
    """Cells whose accuracy is 0.8 + w / 20, with a standard deviation of 0.0025 over the seeds."""
    return build_parabola_cells(
        {0.1: 5}, best_w=1.5, accuracy=lambda cells: 0.8 + cells.w / 20 + (cells.seed - 1) / 400
    )


def test_min_accuracy_raises_recommended_weight():
    assert compute_fid_verdict(build_parabola_cells({0.1: 5}), min_accuracy=0.925).best_recommendation.point.w == 2.5


def test_zero_weight_is_never_recommended():
    cells = build_parabola_cells(
        {0.1: 5}, best_w=0, weights=[0, 1, 2, 3], accuracy=lambda cells: np.where(cells.w, 0.8, 0.1)
    )
    assert compute_fid_verdict(cells).best_recommendation.point.w == 1


def test_weight_with_failed_seed_is_never_recommended():
    cells = build_parabola_cells({0.1: 5})
    cells.loc[(cells.w == 2) & (cells.seed == 2), "fid"] = np.nan
    assert compute_fid_verdict(cells).best_recommendation.point.w != 2


def test_extra_seed_at_one_weight_is_ignored():
    extra_cell = build_parabola_cells({0.1: 5}, seed_count=4, weights=[3])[-1:]
    cells = concatenate_cells(build_parabola_cells({0.1: 5, 0.2: 6}), extra_cell)
    point = compute_fid_verdict(cells).best_recommendation.point
    assert (point.setting, point.w, point.seeds) == ("p=0.1", 2, 3)


def test_replicated_weight_is_preferred_to_single_seed_curve():
    cells = build_parabola_cells({0.1: 5}).query("seed == 0 or w == 2.5")
    point = compute_fid_verdict(cells).best_recommendation.point
    assert (point.w, point.seeds) == (2.5, 3)


def test_safety_margin_uses_deviation_at_selected_weight():
    # Accuracy is far noisier where it crosses the limit than at w = 2.
    cells = build_curve_cells({0.1: [(1, 5, 0.95), (1.5, 6, 0.99), (2, 10, 0.999), (5, 48, 1)]}).assign(count=300)
    recommendation = compute_fid_verdict(cells, min_accuracy=0.99).best_recommendation
    assert recommendation.point.w == 2
    assert 1.5 < recommendation.next_w <= 2


@pytest.mark.parametrize(("min_accuracy", "expected_w"), [(0.899, 2.5), (0.897, 2)])
def test_sampled_weight_without_safety_margin_is_skipped(noisy_cells, min_accuracy, expected_w):
    assert compute_fid_verdict(noisy_cells, min_accuracy).best_recommendation.point.w == expected_w


def test_much_better_unsampled_weight_is_suggested():
    cells = build_curve_cells({0.1: [(1, 10, 0.8), (2, 5, 0.94), (4, 20, 0.99), (8, 40, 0.995)]})
    verdict = compute_fid_verdict(cells, min_accuracy=0.95)
    assert "w=4:" in verdict.lines.recommendation
    assert f"w={verdict.best_recommendation.next_w}," in verdict.lines.next_step


def test_interpolated_weight_is_recommended_after_confirmation(noisy_cells):
    recommendation = compute_fid_verdict(noisy_cells, min_accuracy=0.905).best_recommendation
    next_w = recommendation.next_w
    assert (recommendation.point.w, recommendation.is_confirmed) == (2.5, False)
    assert next_w == pytest.approx(20 * (0.105 + 1.645 * 0.0025 * (4 / 3) ** 0.5), abs=0.02)

    cells = concatenate_cells(noisy_cells, build_confirmation_cells(next_w, accuracy=0.91))
    verdict = compute_fid_verdict(cells, min_accuracy=0.905)
    assert verdict.lines.recommendation.startswith(f"Use “p=0.1, linear” with w={next_w}: ")
    assert verdict.is_confirmed
    assert verdict.best_recommendation.next_w is None


def test_confirmed_scores_are_reported():
    result_cells = build_parabola_cells({0.1: 5})
    unconfirmed_record = compute_fid_verdict(result_cells).to_json()
    assert not unconfirmed_record["confirmed"]
    assert "unconfirmed" in unconfirmed_record["summary"]

    confirmation_cells = build_parabola_cells({0.1: 7}, weights=[2], purpose="confirmation")
    confirmed_record = compute_fid_verdict(concatenate_cells(result_cells, confirmation_cells)).to_json()
    assert confirmed_record["confirmed"]
    assert confirmed_record["best"]["fid"] == pytest.approx(8, abs=0.1)


def test_failed_confirmations_raise_weight_until_retry_limit(noisy_cells):
    cells = noisy_cells
    failed_weights = []
    verdict = compute_fid_verdict(cells, min_accuracy=0.905)
    while verdict.best_recommendation.next_w:
        assert not verdict.is_confirmed
        assert verdict.best_recommendation.point.w > max(failed_weights, default=0)
        failed_weights.append(verdict.best_recommendation.next_w)
        cells = concatenate_cells(cells, build_confirmation_cells(failed_weights[-1], accuracy=0.9))
        verdict = compute_fid_verdict(cells, min_accuracy=0.905)

    record = verdict.to_json()
    assert 1 < len(failed_weights) <= 4
    assert (record["confirmed"], record["best"]["meets_constraint"]) == (False, False)
    assert record["summary"].startswith("No w is known to hold an accuracy of at least 0.905")


def test_infeasible_accuracy_is_never_confirmed():
    cells = concatenate_cells(build_parabola_cells({0.1: 5}), build_confirmation_cells(3, accuracy=0.95))
    verdict = compute_fid_verdict(cells, min_accuracy=0.99)
    assert not verdict.is_confirmed
    assert verdict.best_recommendation.next_w is None
    assert verdict.summary.startswith("No setting reaches")
