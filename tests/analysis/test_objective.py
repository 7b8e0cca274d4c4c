"""Tests of arbitrary scores as the objective or the constraint, in either direction."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.simulated import GRIDS, add_custom_scores, simulate_study
from benchmarks.verdicts import CUSTOM_OBJECTIVES
from cfg_core.analysis.chance import EvaluatorScores
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import compute_verdict
from cfg_core.data.dataset import DataInfo
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.evaluation.intervals import compute_wilson_interval
from cfg_core.reporting.caveats import describe_selection_rule
from cfg_core.reporting.report.figures import compute_pareto_front
from tests.analysis.factories import concatenate_cells, get_outcomes
from tests.support import read_verdict

REWARD_WITH_MIN_VARIETY = ConstrainedObjective("reward", maximises=True, constraint_name="variety", limit=0)
CUSTOM_TABLE = """w,metrics.reward,LPIPS ↓,lpips_low,lpips_high,CLIP score,note
1,-2,0.10,0.09,0.11,20,a
2,0,0.20,0.19,0.21,26,b
3,1,0.30,0.29,0.31,29,c
4,0.5,0.40,0.39,0.41,30,d
"""


@pytest.fixture(scope="module")
def simulated_cells():
    """The cells of three variants, with the custom scores `reward`, `quality` and `error`."""
    cells = simulate_study(np.random.default_rng(1), GRIDS[4], fid_factors=(1, 1.05, 1.6), w_scales=(1, 1.1, 1))
    return add_custom_scores(cells)


def build_analytic_cells(weights=(1, 1.5, 2, 3, 4), **columns):
    """Build three seeds' cells with reward = 1 − log²(w / 3) and variety = −log(w / 2) ± 0.02."""
    cells = pd.DataFrame(product(range(3), weights), columns=["seed", "w"])
    default_columns = {
        "p": 0.1,
        "features": "raw",
        "purpose": "result",
        "reward": 1 - np.log(cells.w / 3) ** 2,
        "variety": -np.log(cells.w / 2) + (cells.seed - 1) / 50,
    }
    return cells.assign(**default_columns | columns)


def evaluate_objective(cells, objective, **options):
    return compute_verdict(RankingInputs(cells, objective, **options))


def assert_equivalent_verdicts(actual, expected, loss_unit=1):
    """Assert that two verdicts agree after the losses of `actual` are divided by `loss_unit`."""
    assert list(get_outcomes(actual).items()) == list(get_outcomes(expected).items())
    assert actual.best_recommendation.point.w == expected.best_recommendation.point.w
    assert actual.best_recommendation.next_w == expected.best_recommendation.next_w
    assert actual.tie_break == expected.tie_break

    def list_statistics(result, unit):
        return [result.optimal_loss / unit, result.best_w, result.gap, np.nan_to_num(result.margin)]

    for actual_result, expected_result in zip(actual.variant_results, expected.variant_results, strict=True):
        expected_statistics = pytest.approx(list_statistics(expected_result, 1), rel=1e-6, abs=1e-9)
        assert list_statistics(actual_result, loss_unit) == expected_statistics


@pytest.mark.parametrize(
    "objective", [ConstrainedObjective(limit=0.95), *CUSTOM_OBJECTIVES], ids=lambda objective: objective.score_name
)
def test_verdict_is_invariant_to_negating_objective_and_direction(simulated_cells, objective):
    cells = simulated_cells.assign(negated=-simulated_cells[objective.score_name])
    negated_objective = replace(objective, score_name="negated", maximises=not objective.maximises)
    assert_equivalent_verdicts(evaluate_objective(cells, negated_objective), evaluate_objective(cells, objective))


@pytest.mark.parametrize("unit", [1e-14, 1e9])
@pytest.mark.parametrize("objective", CUSTOM_OBJECTIVES, ids=lambda objective: objective.score_name)
def test_verdict_is_invariant_to_objective_unit(simulated_cells, objective, unit):
    scaled_cells = simulated_cells.assign(**{objective.score_name: unit * simulated_cells[objective.score_name]})
    expected = evaluate_objective(simulated_cells, objective)
    assert_equivalent_verdicts(evaluate_objective(scaled_cells, objective), expected, loss_unit=unit)


@pytest.mark.parametrize(("factor", "shift"), [(1e-12, 0), (0.1, 0), (1, -1.5), (-1e6, 7)])
def test_verdict_is_invariant_to_affine_map_of_constraint(simulated_cells, factor, shift):
    columns = ["error", "error_low", "error_high"]
    source_columns = columns if factor > 0 else ["error", "error_high", "error_low"]
    values = factor * simulated_cells[source_columns].to_numpy() + shift
    mapped_cells = simulated_cells.assign(**dict(zip(columns, values.T, strict=True)))

    objective = ConstrainedObjective(constraint_name="error", at_most=True, limit=1.5)
    mapped_objective = replace(objective, at_most=factor > 0, limit=1.5 * factor + shift)
    expected = evaluate_objective(simulated_cells, objective)
    assert_equivalent_verdicts(evaluate_objective(mapped_cells, mapped_objective), expected)


def test_safe_weight_is_smaller_when_constraint_decreases_with_weight():
    record = evaluate_objective(build_analytic_cells(), REWARD_WITH_MIN_VARIETY).to_json()
    best = record["best"]
    assert (best["merit_w"], best["merit"]) == pytest.approx((2, 1 - math.log(2 / 3) ** 2), rel=2e-3)
    assert best["safe_w"] == pytest.approx(2 * math.exp(-1.645 * 0.02 * (4 / 3) ** 0.5), abs=0.01)
    assert best["w"] == 1.5
    assert best["variety_low"] > 0
    assert record["min_accuracy"] is None
    assert record["objective"] == {"name": "reward", "direction": "maximise"}
    assert record["constraint"] == {"name": "variety", "direction": "at_least", "limit": 0}


def test_failed_confirmation_lowers_weight_when_constraint_decreases_with_weight():
    cells = build_analytic_cells()
    failed_weights = []
    verdict = evaluate_objective(cells, REWARD_WITH_MIN_VARIETY)
    while verdict.best_recommendation.next_w:
        w = verdict.best_recommendation.next_w
        assert w <= min(failed_weights, default=3) / 1.1
        failed_weights.append(w)
        cells = concatenate_cells(cells, build_analytic_cells([w], purpose="confirmation", variety=-0.001))
        verdict = evaluate_objective(cells, REWARD_WITH_MIN_VARIETY)

    assert len(failed_weights) > 1
    assert verdict.lines.recommendation.startswith("No w is known to hold variety of at least 0;")


def test_frontiers_are_in_score_units():
    cells = build_analytic_cells(cost=lambda cells: np.log(cells.w))
    objective = ConstrainedObjective("reward", maximises=True, constraint_name="cost", at_most=True, limit=0.5)
    frontier = evaluate_objective(cells, objective).frontiers.iloc[0]
    expected_rewards = [1 - min(0, max_cost - math.log(3)) ** 2 for max_cost in frontier.index]
    assert len(frontier) >= 5
    assert frontier.tolist() == pytest.approx(expected_rewards, abs=3e-3)


def test_advice_for_infeasible_constraint_follows_its_direction():
    summary = evaluate_objective(build_analytic_cells((2.1, 3, 4)), REWARD_WITH_MIN_VARIETY).summary
    assert summary.startswith("No setting reaches variety of at least 0; the nearest is p=0.1 with w=2.1")
    assert summary.endswith("Try a smaller w, train for longer, or lower score.at_least.")


def test_weight_at_chance_accuracy_never_wins_for_custom_objective():
    cells = build_analytic_cells((0.1, 1, 2, 3), accuracy=lambda cells: np.where(cells.w < 1, 0.1, 0.9))
    objective = ConstrainedObjective("variety", maximises=True, constraint_name="reward", limit=-99)
    verdict = evaluate_objective(cells, objective, class_counts=[1] * 10)
    assert (verdict.best.best_w, verdict.best_recommendation.point.w) == (1, 1)


@pytest.mark.parametrize(
    "objective",
    [ConstrainedObjective(constraint_name="condition_error", at_most=True, limit=2), REWARD_WITH_MIN_VARIETY],
)
def test_model_that_ignores_vector_condition_is_never_recommended(objective):
    scores = EvaluatorScores(held_out_counts=[200], error=0.05, guessing_error=0.8)
    unconditional_cells = build_analytic_cells(fid=1.0, condition_error=1.1)
    conditional_cells = build_analytic_cells(p=0.2, fid=2.0, condition_error=0.3)

    cells = concatenate_cells(unconditional_cells, conditional_cells)
    outcomes = get_outcomes(evaluate_objective(cells, objective, evaluator_scores=scores))
    assert list(outcomes.items()) == [("p=0.2", Outcome.BEST), ("p=0.1", Outcome.UNCONDITIONAL)]

    assert "at least 1.1" in evaluate_objective(unconditional_cells, objective, evaluator_scores=scores).invalid_reason
    chance_scores = replace(scores, error=0.78)
    assert "0.78" in evaluate_objective(conditional_cells, objective, evaluator_scores=chance_scores).invalid_reason


@pytest.mark.parametrize(("evaluator_kind", "has_training_advice"), [(None, True), ("probe", False)])
def test_evaluator_remedy_depends_on_evaluator_kind(evaluator_kind, has_training_advice):
    data = DataInfo(key="", shape=(3, 8, 8), classes=("a", "b"), counts=(900, 900), held_out_counts=(99, 99))
    message = EvaluatorScores.from_baseline({"accuracy": 0.5, "judged": 50}, data, evaluator_kind).failure_reason
    assert "50 held-out" in message
    assert "score.features" in message
    assert ("score.judge=probe" in message) == has_training_advice
    assert ("score.judge_steps" in message) == has_training_advice


def test_feature_dependent_limit_applies_only_in_first_feature_space():
    tables = []
    for feature_space, kid_unit in (("raw", 1), ("dinov2", 50)):
        cells = build_analytic_cells(features=feature_space)
        cells = cells.assign(fid=9 - cells.w, kid=kid_unit * cells.w)
        tables += [cells, cells.assign(p=0.2, fid=cells.fid + 5, kid=cells.kid / 100)]

    objective = ConstrainedObjective(constraint_name="kid", at_most=True, limit=3)
    assert evaluate_objective(concatenate_cells(*tables), objective).diagnostic_warnings == []


def test_pareto_front_omits_dominated_points():
    points = pd.DataFrame({"accuracy": [0.8, 0.9, 1.0], "fid": [10.0, 4.0, 8.0]})
    assert compute_pareto_front(points, ConstrainedObjective()).fid.tolist() == [4, 8]


def test_pareto_front_follows_directions_of_objective():
    points = pd.DataFrame({"error": [3, 2, 1], "reward": [1, 5, 4]})
    objective = ConstrainedObjective("reward", maximises=True, constraint_name="error", at_most=True)
    assert compute_pareto_front(points, objective).error.tolist() == [2, 1]


def test_table_without_fid_is_ranked_by_custom_columns(cli):
    Path("custom.csv").write_text(CUSTOM_TABLE)
    output = cli("report", "custom.csv", "score.maximise=reward", "score.at_most.lpips=0.25")
    assert "w=2: reward 0.00, lpips 0.200 (0.190 to 0.210), and alignment 26.00" in output
    assert ": note." in output  # The ignored column is reported.
    best = read_verdict(".")["best"]
    assert 2 < best["safe_w"] < best["merit_w"] < 3

    page = Path("report.html").read_text().partition("<script")[0]
    assert 'id="lpips-by-w"' in page
    assert "highest reward" in page
    assert "FID" not in page

    assert "w=3:" in cli("report", "custom.csv", "score.minimise=LPIPS", "score.at_least={clip_score: 28}")


@pytest.mark.parametrize(
    ("overrides", "expected_fragments"),
    [
        ([], ["score.minimise"]),
        (["score.maximise=rewards"], ["score.maximise", "custom.csv", "rewards", "w, metrics.reward"]),
        (["score.maximise=note"], ["line 2", "note", "'a'"]),
        (["score.minimise=w"], ["score.minimise", "w is not a score"]),
        (["score.minimise=lpips", "score.maximise=reward"], ["minimise", "maximise"]),
        (["score.at_least={}"], ["score.at_least"]),
        (["score.minimise=lpips", "score.at_least={reward: 1, absent: 2}"], ["score.at_least", "absent"]),
        (["score.at_least.accuracy=95"], ["accuracy", "95"]),
    ],
)
def test_invalid_objective_for_table_is_rejected(cli, overrides, expected_fragments):
    Path("custom.csv").write_text(CUSTOM_TABLE)
    output = cli("report", "custom.csv", *overrides, status=2)
    for fragment in expected_fragments:
        assert fragment in output


@pytest.mark.parametrize(("feature_space", "expected_name"), [("dinov2", "FD-dinov2"), ("Inception-v3", "FID")])
def test_distance_in_table_is_named_after_feature_space(cli, feature_space, expected_name):
    Path("table.csv").write_text(f"w,fid,accuracy,features\n1,5,0.9,{feature_space}\n")
    assert f"w=1: {expected_name} 5.00" in cli("report", "table.csv")


@pytest.mark.parametrize(
    ("evaluator_accuracy", "config_values", "expected_limit", "expected_origin"),
    [
        (0.96, {}, 0.96, "the judge's own score"),
        (1.0, {}, 0.99, "is the default for a judge"),
        (1.0, {"min_accuracy": 0.95}, 0.95, "score.min_accuracy"),
        (1.0, {"min_accuracy": 0.999}, 0.999, "score.min_accuracy"),
    ],
)
def test_only_default_min_accuracy_is_clamped(
    simulated_cells, evaluator_accuracy, config_values, expected_limit, expected_origin
):
    objective = ConstrainedObjective.from_config(ObjectiveConfig(**config_values), {"accuracy": evaluator_accuracy})
    assert objective.limit == expected_limit

    scores = EvaluatorScores(accuracy=evaluator_accuracy, held_out_counts=[500, 500])
    verdict = evaluate_objective(simulated_cells, objective, evaluator_scores=scores)
    assert expected_origin in describe_selection_rule(verdict)


@pytest.mark.parametrize(("weights", "is_maximum_beyond_grid"), [((1, 1.5, 2, 3), False), ((1, 1.1, 1.2, 1.3), True)])
def test_edge_check_applies_to_maximized_objective(weights, is_maximum_beyond_grid):
    cells = add_custom_scores(simulate_study(np.random.default_rng(1), weights))
    verdict = evaluate_objective(cells, ConstrainedObjective("quality", maximises=True))
    messages = {check["check"]: check["message"] for check in verdict.diagnostic_warnings}
    assert ("edge" in messages) == is_maximum_beyond_grid
    if is_maximum_beyond_grid:
        assert messages["edge"].endswith("a larger w may be better. Add rows for such a w to the table.")


def test_proportion_with_equal_seeds_keeps_sampling_interval(simulated_cells):
    objective = ConstrainedObjective("precision", maximises=True)
    point = evaluate_objective(simulated_cells.assign(precision=0.9), objective).best_recommendation.point
    assert (point.precision_low, point.precision_high) == pytest.approx(compute_wilson_interval(0.9, 3000), abs=1e-3)
