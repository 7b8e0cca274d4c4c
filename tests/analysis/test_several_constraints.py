"""Tests of objectives with several constraints: their config, the optimum, the recommendation and score tables."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from cfg_core.analysis.certainty_text import find_limiting_weight
from cfg_core.analysis.objective import ConstrainedObjective, Constraint
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import compute_verdict
from cfg_core.config.loading import load_study, parse_overrides
from cfg_core.errors import InputError
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.reporting.next_steps import _build_later_weight_override
from cfg_core.search.proxy_objective import compute_constrained_proxy_objective
from tests.analysis.factories import build_parabola_cells, concatenate_cells
from tests.support import read_verdict

WEIGHTS = np.linspace(1, 4, 13)


def build_objective(**values):
    return ConstrainedObjective.from_config(ObjectiveConfig.from_mapping(values), {})


def build_cells(fid_offsets, best_w=3.5, **columns):
    """Build cells with accuracy = 0.8 + w / 20 and error = w."""
    return build_parabola_cells(fid_offsets, best_w=best_w, weights=WEIGHTS, error=lambda cells: cells.w, **columns)


def rank_cells(cells, **values):
    return compute_verdict(RankingInputs(cells, build_objective(**values)))


def test_overrides_give_constraints_on_dotted_scores_in_fixed_order():
    overrides = ["score.at_most.kid=2", "score.at_least.accuracy.bold=0.8", "score.at_least.accuracy=0.9"]
    objective = ConstrainedObjective.from_config(load_study("fashion-small", parse_overrides(overrides)).score, {})
    assert objective.constraints == [("accuracy", False, 0.9), ("accuracy.bold", False, 0.8), ("kid", True, 2)]
    assert build_objective(**objective.to_config()) == objective


@pytest.mark.parametrize(
    "values",
    [
        {"min_accuracy": 0.9, "at_least": {"accuracy": 0.8}},
        {"at_least": {"recall": 0.9}, "at_most": {"recall": 0.8}},
        {"at_least": {"recall": 0.9, "accuracy.bold": 95}},
    ],
)
def test_conflicting_limits_are_rejected(values):
    with pytest.raises(InputError, match="at_least"):
        build_objective(**values)


def test_every_condition_has_a_default_constraint():
    baseline = {"accuracy.label": 1.0, "accuracy.label_low": 0.9, "reconstruction_error": 0.2, "judge": "id"}
    objective = ConstrainedObjective.from_config(ObjectiveConfig(), baseline)
    assert objective.constraints == [Constraint("accuracy.label", False, 0.99), ("reconstruction_error", True, 0.2)]


@pytest.mark.parametrize(("unconstrained_w", "expected_w"), [(1, 2), (2.25, 2.25), (3.5, 2.6)])
def test_optimum_is_clamped_to_the_interval_where_both_constraints_hold(unconstrained_w, expected_w):
    verdict = rank_cells(build_cells({0.1: 5}, unconstrained_w), min_accuracy=0.9, at_most={"error": 2.6})
    assert verdict.best.best_w == pytest.approx(expected_w, abs=0.03)
    assert 2 <= verdict.best_recommendation.next_w <= 2.6


def test_inactive_constraint_changes_no_result():
    cells = build_cells({0.1: 5, 0.2: 5.1, 0.3: 9}, best_w=1)
    single = rank_cells(cells, min_accuracy=0.9).to_json()
    several = rank_cells(cells, min_accuracy=0.9, at_most={"error": 100}).to_json()
    assert [record["name"] for record in several["constraints"]] == ["accuracy", "error"]
    for key in ("p", "w", "merit", "outcome", "margin"):
        assert [record[key] for record in several["ties"] + several["others"]] == [
            record[key] for record in single["ties"] + single["others"]
        ]


def test_constraints_must_hold_at_the_same_weight():
    cells = build_cells({0.1: 5, 0.2: 50})
    cells.loc[cells.p == 0.1, "error"] *= 2  # Each limit alone still holds at some w.
    verdict = rank_cells(cells, min_accuracy=0.9, at_most={"error": 2.6})
    assert {result.variant_name: result.outcome for result in verdict.variant_results} == {
        "p=0.2": Outcome.BEST,
        "p=0.1": Outcome.INFEASIBLE,
    }

    infeasible_verdict = rank_cells(cells[cells.p == 0.1], min_accuracy=0.9, at_most={"error": 2.6})
    assert not infeasible_verdict.has_winner
    assert infeasible_verdict.best_recommendation.point.w == 1.25


def test_confirmation_that_violates_a_later_constraint_moves_the_weight_away():
    cells = build_cells({0.1: 5})
    limits = {"min_accuracy": 0.9, "at_most": {"error": 2.6}}
    w = rank_cells(cells, **limits).best_recommendation.next_w
    confirmation = cells[cells.w == 2.5].assign(w=w, purpose="confirmation")
    assert rank_cells(concatenate_cells(cells, confirmation), **limits).is_confirmed

    verdict = rank_cells(concatenate_cells(cells, confirmation.assign(error=2.7)), **limits)
    assert not verdict.is_confirmed
    assert 2 <= verdict.best_recommendation.next_w <= w / 1.1


def rank_later_weights(accuracy_by_weight):
    """Rank a variant for each value of w.farm, whose FID grows with it and whose accuracy.farm is independent of w."""
    tables = [
        build_cells({0.1: 5 * weight}, count=300, **{"w.farm": weight, "accuracy.farm": accuracy})
        for weight, accuracy in accuracy_by_weight.items()
    ]
    return rank_cells(concatenate_cells(*tables), at_least={"accuracy": 0.8722, "accuracy.farm": 0.8667})


def test_narrowly_violated_constraint_of_later_condition_selects_its_weight():
    verdict = rank_later_weights({1.0: 0.864, 2.0: 0.99})
    (tie,) = verdict.ties
    assert (tie.outcome, find_limiting_weight(tie)) == (Outcome.GRID_LIMITED, "w.farm")
    assert re.findall(r"\bw\b[.\w]*", verdict.lines.next_step) == ["w.farm"]

    study = SimpleNamespace(cells=verdict.ranking_inputs.cells)
    assert _build_later_weight_override(verdict, study) == "sample.w.farm=[1,1.25,2]"


def test_remedy_for_infeasible_later_condition_names_its_weight():
    verdict = rank_later_weights({1.0: 0.6, 2.0: 0.7})
    assert not verdict.has_winner
    assert "w.farm" in verdict.lines.next_step


def test_every_accuracy_constraint_has_a_direction_and_three_decimals():
    description = rank_later_weights({1.0: 0.9}).constraint_description
    assert re.findall(r"at least ([\d.]+)", description) == ["0.872", "0.867"]


def test_proxy_objective_ranks_trial_that_violates_a_later_constraint_last():
    objective = build_objective(min_accuracy=0.9, at_most={"error": 1})
    values = [
        compute_constrained_proxy_objective(objective, {2: {"fid": fid, "accuracy": 0.95, "error": error}})
        for fid, error in ((5, 0.5), (50, 0.5), (1, 1.5), (1, 3))
    ]
    assert values == sorted(set(values))


def test_table_report_applies_every_constraint(cli):
    cells = build_cells({0.1: 5}).rename(columns={"error": "LPIPS", "accuracy": "accuracy.label"})
    cells.drop(columns="purpose").to_csv("table.csv", index=False)
    cli("report", "table.csv", "score.at_least.accuracy.label=0.9", "score.at_most.lpips=2.6", "out=report")

    verdict = read_verdict("report")
    assert verdict["best"]["w"] == 2.5
    assert [record["name"] for record in verdict["constraints"]] == ["accuracy.label", "lpips"]
