"""Tests of the interpolation of loss and gain over w."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfg_core.analysis.interpolation import Curves, interpolate_curves
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.scale import LossScale
from cfg_core.analysis.variant_result import build_variant_results
from tests.analysis.factories import FEATURE_SPACE, build_fid_inputs, concatenate_cells, load_twelve_seed_cells


def build_knots(w, fid, accuracy):
    return Curves(np.array(w, float), np.array(fid, float)[:, None], np.array(accuracy, float)[:, None])


def build_analytic_knots(w):
    """Build knots of FID = 3 + 10 log²(w / 1.7), and of an accuracy whose odds are 4 w²."""
    w = np.array(w, float)
    return build_knots(w, fid=3 + 10 * np.log(w / 1.7) ** 2, accuracy=4 * w**2 / (1 + 4 * w**2))


@pytest.mark.parametrize(("min_accuracy", "expected_w"), [(None, 1.7), (0.9, 1.7), (0.96, 6**0.5)])
def test_optimum_between_knots_matches_analytic_optimum(min_accuracy, expected_w):
    curves = interpolate_curves(build_analytic_knots([1, 1.4, 2, 3]))
    expected_loss = build_analytic_knots([expected_w]).loss[0]
    assert curves.w[curves.find_optimal_indices(min_accuracy)] == pytest.approx(expected_w, rel=0.003)
    assert curves.find_optimal_losses(min_accuracy) == pytest.approx(expected_loss, rel=0.005)


def test_four_knots_predict_held_out_points_of_real_curve():
    cells = load_twelve_seed_cells().query("p == 0.1 and schedule == 'linear' and w > 0")
    points = Curves.from_cells(cells, ConstrainedObjective(), LossScale())
    knots = points.select_rows(np.isin(points.w, [1, 1.5, 2, 3]))
    expected = points.select_rows(np.isin(points.w, [1.25, 1.75]))

    predicted = interpolate_curves(knots).resample(np.array([1.25, 1.75]))
    assert predicted.loss == pytest.approx(expected.loss, rel=0.03)
    assert predicted.average_seeds().gain == pytest.approx(expected.average_seeds().gain, abs=0.005)


def test_bias_of_low_fidelity_cells_is_removed_by_full_cell():
    def build_cells(w, fid_bias, purpose):
        knots = build_analytic_knots(w)
        cells = pd.DataFrame({"w": knots.w, "fid": knots.loss[:, 0] + fid_bias, "accuracy": knots.gain[:, 0]})
        return cells.assign(p=0.1, seed=0, features=FEATURE_SPACE, purpose=purpose)

    cells = concatenate_cells(build_cells([2.1], 0, "result"), build_cells([1, 1.5, 2.4, 5], 1.5, "probe"))
    (result,) = build_variant_results(build_fid_inputs(cells), FEATURE_SPACE)
    assert result.curves.find_optimal_losses(None) == pytest.approx(3, rel=1e-3)


def test_outlier_does_not_create_spurious_minimum():
    curves = interpolate_curves(build_knots([1, 1.5, 2, 3, 5, 10], [12, 6, 5, 5.5, 9, 1e5], [0.9] * 6))
    assert 4 < curves.find_optimal_losses(None)[0] <= 5


@pytest.mark.parametrize("weights", [(0.5, 1, 1.5, 2, 3), (0.5, 1, 1.5, 3), (1, 1.5, 2, 3)])
def test_spline_does_not_overshoot_after_steep_fall(weights):
    w = np.array(weights)
    fid = 2 + 60 * (w**-2 - 1.5**-2) ** 2 + 8 * np.log(w / 1.5) ** 2  # It is 770 at w = 0.5, and lowest at w = 1.5.
    curves = interpolate_curves(build_knots(w, fid, [0.9] * len(w)))
    assert curves.w[curves.find_optimal_indices(None)] == pytest.approx(1.5, rel=0.02)
    assert curves.find_optimal_losses(None) == pytest.approx(2, rel=0.02)


def test_optimum_of_infeasible_seed_is_at_highest_gain():
    curves = interpolate_curves(build_analytic_knots([1, 2, 3]))
    assert not curves.is_feasible(0.99)
    assert curves.w[curves.find_optimal_indices(0.99)].tolist() == [3]


@given(st.dictionaries(st.integers(1, 60), st.tuples(st.floats(0, 1e4), st.floats(0, 1)), min_size=1, max_size=8))
def test_curves_pass_through_knots_and_stay_bounded(scores):
    fid, accuracy = np.array([scores[w] for w in sorted(scores)]).T
    knots = build_knots(np.array(sorted(scores)) / 10, fid, accuracy)
    curves = interpolate_curves(knots)
    assert curves.resample(knots.w).loss == pytest.approx(knots.loss, abs=1e-6)
    assert curves.resample(knots.w).gain == pytest.approx(knots.gain, abs=1e-10)
    assert fid.min() / 2 <= curves.loss.min() <= curves.loss.max() <= fid.max()
    assert accuracy.min() - 1e-10 <= curves.gain.min() <= curves.gain.max() <= accuracy.max() + 1e-10
