"""Tests of verdicts whose scores are near the ends of their ranges, are exact counts, or come from copied samples."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.analysis.chance import EvaluatorScores
from cfg_core.analysis.copying import compute_copying_cutoff
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import compute_verdict
from cfg_core.reporting.ranking_table import build_ranking_table
from cfg_core.search.proxy_objective import compute_constrained_proxy_objective
from tests.analysis.factories import compute_fid_verdict, concatenate_cells, get_check_ids, get_outcomes
from tests.support import read_verdict

MIN_FID = ConstrainedObjective()
MIN_KID = ConstrainedObjective("kid")
MAX_SUCCESS = ConstrainedObjective("success", maximises=True)
MIN_PASS_COUNT = ConstrainedObjective("passes", limit=0.9)


def build_model_cells(scores_by_model, score_name="fid", **columns):
    """Build cells at w = 1 from each model's scores, which are in the order of the seeds."""
    rows = []
    for model, scores in scores_by_model.items():
        rows += [(model, seed, score) for seed, score in enumerate(scores)]
    default_columns = {"w": 1.0, "count": 1000, "features": "raw", "purpose": "result"}
    return pd.DataFrame(rows, columns=["model", "seed", score_name]).assign(**default_columns | columns)


def get_ranking_column(verdict, title):
    header, rows = build_ranking_table(verdict)
    return [row[header.index(title)] for row in rows]


@pytest.mark.parametrize("best_fid", [0, 1e-300, 1e-13, 1e-6, 0.1])
def test_far_worse_external_model_is_behind_with_single_seed(best_fid):
    cells = build_model_cells({"exact": [best_fid], "worse": [8.1], "worst": [64.3]}, scoring="s", checkpoint=None)
    cells = cells.assign(fid_low=0.9 * cells.fid, fid_high=1.1 * cells.fid)
    verdict = compute_fid_verdict(cells, estimate_paired_error=lambda first, second: 0.05 * max(first.fid, second.fid))
    assert get_outcomes(verdict) == {"exact": Outcome.BEST, "worse": Outcome.BEHIND, "worst": Outcome.BEHIND}
    assert all(0 < competitor.margin < competitor.gap / 4 for competitor in verdict.variant_results[1:])
    assert max(map(len, get_ranking_column(verdict, "Gap to best"))) < 45


@pytest.mark.parametrize(
    ("objective", "best_scores", "competitor_scores"),
    [
        (MIN_FID, [0, 0], [5.02, 5.21]),
        (MIN_FID, [0, 0.02, 0.01], [5.02, 5.21, 4.87]),
        (MIN_FID, [1e-4, 0.02], [5.02, 5.21]),
        (MIN_KID, [-0.002, 0.001, -0.001], [0.52, 0.55, 0.49]),
        (MIN_KID, [1e-5, 0.002], [0.52, 0.55]),
        (MAX_SUCCESS, [1, 1], [0, 0]),
        (MAX_SUCCESS, [1, 1, 1], [0.5, 0.52, 0.49]),
    ],
)
def test_far_worse_model_is_behind_with_several_seeds(objective, best_scores, competitor_scores):
    cells = build_model_cells({"best": best_scores, "competitor": competitor_scores}, objective.score_name)
    verdict = compute_verdict(RankingInputs(cells, objective))
    assert get_outcomes(verdict) == {"best": Outcome.BEST, "competitor": Outcome.BEHIND}


def test_negative_kids_are_compared_on_linear_scale():
    cells = build_model_cells({"a": [-0.0021, -0.0005, -0.001], "b": [-0.0001, -0.002, -0.0012]}, "kid")
    verdict = compute_verdict(RankingInputs(cells, MIN_KID))
    assert verdict.best.scale.sign == 0
    assert len(verdict.ties) == 1


def test_stable_variant_is_not_tested_with_variance_of_equally_bad_unstable_variant():
    cells = build_model_cells({"best": [5.0, 5.1, 4.9], "stable": [41, 42.5, 40.3], "unstable": [50, 5.5, 300]})
    assert get_outcomes(compute_fid_verdict(cells))["stable"] is Outcome.BEHIND


def test_proportions_with_zero_paired_error_have_positive_margin():
    cells = build_model_cells({"a": [1.0], "b": [1.0]}, "success", scoring="s", checkpoint=None, count=10)
    (tie,) = compute_verdict(RankingInputs(cells, MAX_SUCCESS, estimate_paired_error=lambda first, second: 0.0)).ties
    assert tie.margin > 0.1


def build_forward_pass_cells(seed_count):
    """Build cells in which guidance doubles the forward passes, and accuracy reaches 0.9 between w = 1 and w = 2."""
    rows = []
    for steps in (5, 10):
        for seed in range(seed_count):
            for w, accuracy in ((1, 0.85), (2, 0.95), (3, 0.97)):
                forward_pass_count = steps if w == 1 else 2 * steps
                rows.append((steps, seed, w, forward_pass_count, 3 + w + seed / 7, accuracy + seed / 500))
    cells = pd.DataFrame(rows, columns=["steps", "seed", "w", "passes", "fid", "accuracy"])
    return cells.assign(count=1000, features="raw", purpose="result")


@pytest.mark.parametrize("seed_count", [1, 3])
def test_forward_pass_objective_is_compared_exactly(seed_count):
    verdict = compute_verdict(RankingInputs(build_forward_pass_cells(seed_count), MIN_PASS_COUNT))
    record = verdict.to_json()
    (other,) = record["others"]
    assert (record["best"]["merit"], record["best"]["passes_low"]) == (10, None)
    assert (other["merit"], other["margin"]) == (20, None)
    assert get_ranking_column(verdict, "Passes") == ["10", "20"]
    assert get_ranking_column(verdict, "Gap to best") == ["–", "100.0% worse"]
    assert set(verdict.frontiers.to_numpy().ravel()) <= {5, 10, 20}
    assert "exact count" in record["summary"]
    assert "95%" not in record["summary"]


def test_equal_forward_pass_counts_tie_without_forecast():
    record = compute_verdict(RankingInputs(build_forward_pass_cells(3).assign(passes=20), MIN_PASS_COUNT)).to_json()
    assert (len(record["ties"]), record["seeds_needed"]) == (1, None)
    assert "exactly as many" in record["summary"]


def test_forward_pass_constraint_is_not_interpolated():
    objective = ConstrainedObjective("accuracy", maximises=True, constraint_name="passes", at_most=True, limit=8)
    cells = build_forward_pass_cells(3).query("steps == 5")
    best = compute_verdict(RankingInputs(cells, objective)).to_json()["best"]
    assert (best["merit_w"], best["safe_w"], best["passes"]) == (1, 1, 5)

    scores_by_w = {row["w"]: row for row in cells.query("seed == 0").to_dict("records")}
    unguided_value = compute_constrained_proxy_objective(objective, {1: scores_by_w[1]})
    assert compute_constrained_proxy_objective(objective, scores_by_w) == unguided_value


def build_copying_cells(**copied_by_model):
    """Build cells for the named models, with the keyword values as their `copied` scores."""
    fids = {"replay": [0.0, 0.0, 0.0], "better": [5.01, 5.1, 4.9], "worse": [9.02, 9.2, 8.9]}
    cells = build_model_cells({model: fids[model] for model in copied_by_model}, accuracy=0.9)
    return cells.assign(copied=cells.model.map(copied_by_model))


def test_copying_variant_is_ruled_out_and_named():
    verdict = compute_fid_verdict(build_copying_cells(replay=0.9, better=0.01, worse=0))
    assert get_outcomes(verdict) == {"better": Outcome.BEST, "worse": Outcome.BEHIND, "replay": Outcome.COPYING}
    assert "“replay” copies" in verdict.summary
    assert verdict.best.scale.sign == 1
    assert list(verdict.frontiers.index) == ["better", "worse"]


def test_nothing_is_recommended_if_every_variant_copies():
    verdict = compute_fid_verdict(build_copying_cells(replay=0.9, better=0.5))
    assert verdict.to_json()["best"] is None
    assert get_check_ids(verdict) == ["copying"]
    assert "score.allow_copying" in verdict.summary


def test_copying_variant_is_named_when_others_are_infeasible():
    cells = build_copying_cells(replay=0.9, better=0.01)
    cells = cells.assign(accuracy=np.where(cells.model == "replay", 0.99, 0.9))
    verdict = compute_fid_verdict(cells, min_accuracy=0.95)
    assert (verdict.has_winner, verdict.best.variant_name) == (False, "better")
    assert "“replay” copies" in verdict.summary


def test_copying_in_confirmation_rules_out_variant():
    cells = build_copying_cells(better=0.01, worse=0.01)
    confirmation_cells = cells[cells.model == "better"].assign(purpose="confirmation", copied=0.5)
    assert compute_fid_verdict(concatenate_cells(cells, confirmation_cells)).best.variant_name == "worse"


def test_copying_at_unused_weight_is_ignored():
    cells = build_forward_pass_cells(3).assign(copied=lambda cells: np.where(cells.w == 3, 0.9, 0.01))
    assert compute_fid_verdict(cells).has_winner


@pytest.mark.parametrize("override", ["score.allow_copying=true", "score.at_most.copied=0.95"])
def test_override_allows_copying_variant_to_win(cli, override):
    cells = build_copying_cells(replay=0.9, better=0.01).assign(p=lambda cells: cells.copied)
    cells[["p", "seed", "w", "fid", "accuracy", "copied"]].to_csv("table.csv", index=False)
    cli("report", "table.csv")
    assert read_verdict(".")["best"]["p"] == 0.01

    assert "It copies the training data." in cli("report", "table.csv", override)
    assert read_verdict(".")["best"]["p"] == 0.9
    assert "copies the training data" in Path("summary.md").read_text()


@pytest.mark.parametrize(("sample_count", "held_out_count"), [(100, 10), (100, 50), (20, 100), (100, 1000)])
def test_sampling_noise_rarely_exceeds_copying_cutoff(sample_count, held_out_count):
    generator = np.random.default_rng(0)
    thresholds = np.quantile(generator.normal(size=(5000, held_out_count)), 0.01, axis=1, keepdims=True)
    copied = (generator.normal(size=(5000, sample_count)) < thresholds).mean(1)
    cutoff = compute_copying_cutoff(sample_count, held_out_count)
    assert (copied > cutoff).mean() <= 0.003
    assert cutoff < 0.6


@pytest.mark.parametrize(("held_out_count", "has_winner"), [(20, True), (1000, False)])
def test_copying_cutoff_depends_on_held_out_count(held_out_count, has_winner):
    scores = EvaluatorScores(held_out_counts=[held_out_count])
    assert compute_fid_verdict(build_copying_cells(better=0.15), evaluator_scores=scores).has_winner == has_winner
