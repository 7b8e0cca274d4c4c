"""Tests of the ranking's rows, in verdict.json and as formatted text."""

import re

import numpy as np
import pytest

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.verdict import compute_verdict
from cfg_core.reporting.caveats import describe_confirmation, label_explanations
from cfg_core.reporting.console import print_conclusion
from cfg_core.reporting.ranking_table import build_frontier_rows, build_ranking_table
from tests.analysis.factories import build_curve_cells, build_parabola_cells, compute_fid_verdict, concatenate_cells

MIN_ACCURACY = 0.905  # The accuracy of `cells` reaches this at w = 2.1.


@pytest.fixture(scope="module")
def cells():
    """Three variants whose FID is OFFSET + 4 (w − 1.5)² + seed, and whose accuracy differs between seeds."""
    cells = build_parabola_cells({0.1: 5, 0.2: 5.02, 0.5: 9}, best_w=1.5, passes=40)
    return cells.assign(accuracy=cells.accuracy + (cells.seed - 1) / 400)


def add_confirmation(cells, accuracy):
    """Add cells with `accuracy` and a much higher FID, at the best variant's interpolated safe weight."""
    verdict = compute_fid_verdict(cells, MIN_ACCURACY)
    p = verdict.to_json()["best"]["p"]
    weights = [verdict.best_recommendation.next_w]
    confirmation_cells = build_parabola_cells({p: 20}, weights=weights, purpose="confirmation", accuracy=accuracy)
    return concatenate_cells(cells, confirmation_cells)


def get_table_columns(verdict):
    header, rows = build_ranking_table(verdict)
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def test_rows_of_unconfirmed_ranking_have_measured_means_at_safe_sampled_weight(cells):
    record = compute_fid_verdict(cells, MIN_ACCURACY).to_json()
    assert record["ranking"][0]["w"] == record["best"]["w"]
    for row in record["ranking"]:
        means = cells[(cells.p.map("p={}".format) == row["setting"]) & (cells.w == 2.5)].mean(numeric_only=True)
        assert (row["w"], row["interpolated"], row["passes"]) == (2.5, False, 40)
        assert (row["fid"], row["accuracy"]) == pytest.approx((means.fid, means.accuracy))


def test_rows_of_confirmed_ranking_share_one_basis_and_exclude_confirmation(cells):
    record = compute_fid_verdict(add_confirmation(cells, accuracy=0.91), MIN_ACCURACY).to_json()
    assert record["best"]["fid"] > 20
    assert record["ranking"][0]["w"] == record["best"]["w"]

    for row, offset in zip(record["ranking"], (5, 5, 9), strict=True):
        assert row["interpolated"]
        assert row["w"] == pytest.approx(2.1 + 20 * 1.645 * 0.0025 * (4 / 3) ** 0.5, abs=0.02)
        assert row["fid"] == pytest.approx(offset + 1 + 4 * (row["w"] - 1.5) ** 2, abs=0.1)
        assert row["accuracy"] == pytest.approx(0.8 + row["w"] / 20, abs=1e-3)
        assert row["fid_low"] < row["fid"] < row["fid_high"]


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_ties_and_others_have_weight_and_scores_of_their_rows(cells, is_confirmed):
    record = compute_fid_verdict(add_confirmation(cells, 0.91) if is_confirmed else cells, MIN_ACCURACY).to_json()
    assert (len(record["ties"]), len(record["others"])) == (1, 1)
    for entry, row in zip([*record["ties"], *record["others"]], record["ranking"][1:], strict=True):
        for key in ("w", "fid", "fid_low", "accuracy", "merit", "outcome", "meets_constraint"):
            assert entry[key] == row[key]


def test_first_row_has_weight_of_verdict_after_failed_confirmation(cells):
    record = compute_fid_verdict(add_confirmation(cells, accuracy=0.9), MIN_ACCURACY).to_json()
    assert not record["confirmed"]
    assert record["ranking"][0]["w"] == record["best"]["w"]
    assert not any(row["interpolated"] for row in record["ranking"])


@pytest.mark.parametrize(
    ("maximises", "shift", "gap_unit", "compute_gap"),
    [
        (False, 0, "fraction", lambda best, optimum: 100 * (optimum / best - 1)),
        (True, 0, "fraction", lambda best, optimum: 100 * (1 - optimum / best)),
        (False, -8, "score", lambda best, optimum: optimum - best),
    ],
)
def test_displayed_gap_follows_from_displayed_optima(cells, maximises, shift, gap_unit, compute_gap):
    objective = ConstrainedObjective("reward", maximises=maximises, limit=MIN_ACCURACY)
    verdict = compute_verdict(RankingInputs(cells.assign(reward=cells.fid + shift), objective))
    columns = get_table_columns(verdict)

    best, *optima = map(float, columns["Highest reward" if maximises else "Lowest reward"])
    gaps = [float(re.match(r"[\d.]+", text)[0]) for text in columns["Gap to best"][1:]]
    assert gaps == pytest.approx([compute_gap(best, optimum) for optimum in optima], abs=0.1)
    assert verdict.to_json()["gap_unit"] == gap_unit


def test_infeasible_variant_has_no_optimum_gap_or_weight_to_use():
    curves = {0.1: [(1, 9, 0.8), (2, 8, 0.99), (3, 9, 0.99)], 0.2: [(1, 2, 0.5), (2, 1, 0.6), (3, 2, 0.61)]}
    verdict = compute_fid_verdict(build_curve_cells(curves), min_accuracy=0.95)
    _, row = verdict.to_json()["ranking"]
    columns = get_table_columns(verdict)

    assert (row["merit"], row["gap"], row["meets_constraint"], row["w"]) == (None, None, False, 3)
    assert columns["Lowest FD-classifier"][1] == "–"
    assert "Gap to best" not in columns
    assert columns["w to use"] == ("2", "none (nearest 3)")


def test_variant_at_chance_has_no_weight_to_use_without_constraint():
    curves = {0.1: [(1, 9, 0.8), (2, 8, 0.99), (3, 9, 0.99)], 0.2: [(1, 2, 0.1), (2, 1, 0.1), (3, 2, 0.1)]}
    verdict = compute_fid_verdict(build_curve_cells(curves), class_counts=[1] * 10)

    assert get_table_columns(verdict)["w to use"] == ("2", "none (scored at 2)")


def test_invalid_ranking_has_scores_and_no_order():
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.2: 6}, accuracy=0.1), class_counts=[1] * 10)
    assert verdict.to_json()["ranking"] == []
    assert list(get_table_columns(verdict)) == ["Setting", "w", "FD-classifier at w", "Accuracy at w"]


def test_interpolated_row_has_no_value_for_score_that_its_variant_lacks(cells):
    cells = add_confirmation(cells.assign(alignment=np.where(cells.p == 0.5, np.nan, 30 + cells.w)), accuracy=0.91)
    first_row, _, last_row = compute_fid_verdict(cells, MIN_ACCURACY).to_json()["ranking"]
    assert first_row["alignment"] == pytest.approx(30 + first_row["w"], abs=0.01)
    assert last_row["alignment"] is None


def test_confirmation_at_sampled_weight_gives_every_row_a_sampled_weight(cells):
    p = compute_fid_verdict(cells, MIN_ACCURACY).to_json()["best"]["p"]
    confirmation_cells = build_parabola_cells({p: 20}, weights=[2.5], purpose="confirmation", accuracy=0.92)
    record = compute_fid_verdict(concatenate_cells(cells, confirmation_cells), MIN_ACCURACY).to_json()
    assert record["confirmed"]
    assert [row["w"] for row in record["ranking"]] == [2.5] * 3


def test_frontier_rows_omit_variant_that_cannot_win():
    curves = {
        0.1: [(1, 9, 0.8), (2, 8, 0.99), (3, 9, 0.99)],
        0.2: [(1, 10, 0.8), (2, 9, 0.99), (3, 10, 0.99)],
        0.3: [(2, 1, 0.99)],
    }
    verdict = compute_fid_verdict(build_curve_cells(curves), min_accuracy=0.95)
    rows = build_frontier_rows(verdict)
    assert list(rows) == ["p=0.1", "p=0.2"]
    optimum = get_table_columns(verdict)["Lowest FD-classifier"][0]
    assert rows["p=0.1"][verdict.frontiers.columns.get_loc(0.95)] == f"{optimum} (best)"


@pytest.mark.parametrize(("min_accuracy", "has_margin"), [(0.5, False), (0.8995, True)])
def test_weight_is_attributed_to_margin_only_if_margin_changed_it(min_accuracy, has_margin):
    cells = build_parabola_cells({0.1: 5}, best_w=1.85)
    verdict = compute_fid_verdict(cells.assign(accuracy=cells.accuracy + (cells.seed - 1) / 400), min_accuracy)
    assert verdict.best_recommendation.point.w == (2.5 if has_margin else 2)
    assert ("margin" in label_explanations(verdict)["Why this w"]) == has_margin


def test_console_explains_why_confirmed_score_differs_from_first_row(cells, capsys):
    verdict = compute_fid_verdict(add_confirmation(cells, accuracy=0.91), MIN_ACCURACY)
    print_conclusion(verdict, [], {})
    assert describe_confirmation(verdict) in capsys.readouterr().out
