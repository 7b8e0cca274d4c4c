"""Tests of the search for the guidance weight, on analytic score functions and in studies."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import build_variant_results
from cfg_core.config.schema import LocalWeightSearch, WeightSearch
from cfg_core.search.budget import estimate_unplanned_forward_passes
from cfg_core.search.strategies.weight import propose_next_weights
from cfg_core.study.strategy_loop import replay_plan
from tests.support import TINY_SETTINGS, build_test_plan, get_stored_mtimes, read_results, read_verdict

OUTPUT_DIRECTORY = "reports/digits"
LEGACY_DEFAULT_WEIGHTS = [0, 1, 1.25, 1.5, 1.75, 2, 3, 5]
DEFAULT_WEIGHT_SETTINGS = [
    "data.source=digits",
    *(setting for setting in TINY_SETTINGS if not setting.startswith("sample.w")),
    "sweep.seeds=1",
]


def build_variant_result(compute_scores, weights, objective):
    cells = pd.DataFrame([{"w": w, **compute_scores(w)} for w in weights])
    cells = cells.assign(p=0.1, seed=0, count=1000, features="raw", purpose="result")
    return build_variant_results(RankingInputs(cells, objective, class_counts=[1] * 10), "raw")[0]


def run_weight_search(compute_scores, objective, bounds=(1, 5), extend=True, start=None):
    """Search the function `compute_scores(w)`, and return the sampled weights and the final result."""
    search = WeightSearch(search=bounds, extend=extend)
    if start:
        search = LocalWeightSearch(search=bounds, extend=extend, start=start)
    weights = search.initial_weights
    while True:
        result = build_variant_result(compute_scores, weights, objective)
        proposals = propose_next_weights(search, weights, result)
        if not proposals:
            return weights, result
        weights.append(proposals[0])


@given(st.floats(1.1, 4.5), st.sampled_from([None, 0.9, 0.95, 0.98]))
def test_five_weights_match_optimum_of_fine_grid(optimal_w, min_accuracy):
    def compute_scores(w):
        return {"fid": 5 + 50 * (w**-0.5 - optimal_w**-0.5) ** 2, "accuracy": 1 - 0.2 / w**2}

    grid_scores = map(compute_scores, np.linspace(1, 5, 401))
    expected_fid = min(scores["fid"] for scores in grid_scores if scores["accuracy"] >= (min_accuracy or 0))

    weights, result = run_weight_search(compute_scores, ConstrainedObjective(limit=min_accuracy))
    assert len(weights) == 5
    assert result.compute_optimal_loss(result.min_gain) == pytest.approx(expected_fid, rel=0.03)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
@pytest.mark.parametrize("max_reward", [0.5, 9, -9])
def test_search_maximizes_reward_under_upper_limit_on_cost(max_reward, scale):
    def compute_scores(w):
        return {"reward": scale * (max_reward - math.log(w / 4) ** 2), "cost": scale * math.log(w / 2.75)}

    weights, result = run_weight_search(compute_scores, ConstrainedObjective("reward", True, "cost", True, 0))
    assert 2.75 < weights[-1] < 5
    assert result.best_w == pytest.approx(2.75, abs=0.01)


@given(st.floats(0.3, 20), st.sampled_from([None, 0.9, 0.95, 0.98]), st.floats(0.2, 25))
def test_local_search_finds_optimum_and_repeats_it_with_four_weights(optimal_w, min_accuracy, start):
    def compute_scores(w):
        return {"fid": 1 + math.log(w / optimal_w) ** 2, "accuracy": 1 - 0.8 / (1 + 3 * w**2)}

    min_feasible_w = math.sqrt((0.8 / (1 - min_accuracy) - 1) / 3) if min_accuracy else 0
    expected_w = max(optimal_w, min_feasible_w)
    objective = ConstrainedObjective(limit=min_accuracy)

    weights, result = run_weight_search(compute_scores, objective, start=max(start, expected_w / 16))
    assert len(weights) <= 9
    assert result.best_w == pytest.approx(expected_w, rel=0.1)

    weights, result = run_weight_search(compute_scores, objective, start=result.best_w)
    assert len(weights) <= 4
    assert result.best_w == pytest.approx(expected_w, rel=0.03)


@pytest.mark.parametrize(("optimal_w", "expected_w"), [(0.5, 1), (9, 5)])
@pytest.mark.parametrize("start", [0.1, 1, 2, 5, 50])
def test_local_search_without_extension_stays_within_range(start, optimal_w, expected_w):
    def compute_scores(w):
        return {"fid": 1 + math.log(w / optimal_w) ** 2}

    weights, result = run_weight_search(compute_scores, ConstrainedObjective(), extend=False, start=start)
    assert 1 <= min(weights) < max(weights) <= 5
    assert result.best_w == expected_w


def test_search_bisects_towards_divergence_threshold():
    def compute_scores(w):
        return {"fid": math.nan if w > 3 else 10 / w, "accuracy": 0.9}

    weights, result = run_weight_search(compute_scores, ConstrainedObjective())
    assert len(weights) == 8
    assert 2.8 < result.best_w <= 3


def test_search_excludes_weights_with_chance_accuracy():
    def compute_scores(w):
        return {"fid": w, "accuracy": 0.1 if w < 1.3 else 0.9, "recall": 1}

    _, result = run_weight_search(compute_scores, ConstrainedObjective(constraint_name="recall", limit=0.5))
    assert 1.3 <= result.best_w < 1.4


@pytest.mark.parametrize(("extend", "expected_weights"), [(False, []), (True, [10, 20, 40])])
def test_infeasible_monotonic_constraint_adds_only_extension_weights(extend, expected_weights):
    def compute_scores(w):
        return {"fid": w, "accuracy": 0.5 + w / 100}

    weights, _ = run_weight_search(compute_scores, ConstrainedObjective(limit=0.99), extend=extend)
    assert weights[4:] == expected_weights


@pytest.mark.parametrize("optimal_w", [0.2, 0.7, 6.7, 9, 30])
def test_search_extends_range_to_optimum(optimal_w):
    def compute_scores(w):
        return {"fid": 1 + math.log(w / optimal_w) ** 2}

    weights, result = run_weight_search(compute_scores, ConstrainedObjective())
    assert result.best_w == pytest.approx(optimal_w, rel=0.05)
    assert len(weights) <= 9

    weights, _ = run_weight_search(compute_scores, ConstrainedObjective(), extend=False)
    assert (min(weights), max(weights)) == (1, 5)


@pytest.mark.parametrize("optimal_w", [1.2, 2, 4.5])
def test_search_does_not_extend_range_for_interior_optimum(optimal_w):
    weights, _ = run_weight_search(lambda w: {"fid": 1 + math.log(w / optimal_w) ** 2}, ConstrainedObjective())
    assert (min(weights), max(weights), len(weights)) == (1, 5, 5)


def test_search_extends_range_until_constraint_is_satisfied():
    _, result = run_weight_search(lambda w: {"fid": w, "accuracy": 1 - 0.7 / w}, ConstrainedObjective(limit=0.95))
    assert result.is_feasible
    assert result.best_w == pytest.approx(14, rel=0.03)


def test_search_extends_range_in_which_every_weight_is_at_chance():
    def compute_scores(w):
        return {"fid": w, "accuracy": 0.1 if w < 8 else 0.9, "recall": 1}

    _, result = run_weight_search(compute_scores, ConstrainedObjective(constraint_name="recall", limit=0.5))
    assert result.best_w == 10


def test_extension_stops_at_maximum_weight_and_before_divergence():
    weights, _ = run_weight_search(lambda w: {"fid": 1 / w}, ConstrainedObjective(), bounds=(1, 40))
    assert max(weights) == 100

    weights, result = run_weight_search(lambda w: {"fid": math.nan if w > 8 else 1 / w}, ConstrainedObjective())
    assert max(weights) == 10
    assert 7 < result.best_w <= 8


def test_search_finds_feasible_region_around_interior_maximum():
    def compute_scores(w):
        return {"fid": w, "accuracy": 0.9 - math.log(w / 3.3) ** 2 / 5}

    _, result = run_weight_search(compute_scores, ConstrainedObjective(limit=0.895))
    assert result.is_feasible


@pytest.mark.parametrize("lower_bound", [-1, 0, 0.3])
def test_search_samples_below_one_only_if_optimum_is_there(lower_bound):
    def search_with_optimum(optimal_w):
        objective = ConstrainedObjective()
        return run_weight_search(lambda w: {"fid": 1 + math.log(w / optimal_w) ** 2}, objective, (lower_bound, 5))

    weights, _ = search_with_optimum(2)
    assert min(weights) == 1
    _, result = search_with_optimum(0.6)
    assert result.best_w == pytest.approx(0.6, abs=0.01)


@given(st.floats(-100, 99), st.floats(0.01, 100))
def test_initial_weights_are_four_positive_values_within_bounds(low, width):
    high = min(100, max(low, 0) + width)
    weights = WeightSearch(search=(low, high)).initial_weights
    assert len(weights) == 4
    assert weights[0] > 0
    assert weights[0] >= low
    assert weights[-1] == high


def test_default_search_estimates_fifth_weight_and_respects_budget(cli):
    plan = build_test_plan(*DEFAULT_WEIGHT_SETTINGS)
    initial_cost = sum(evaluation.task.forward_pass_count for evaluation in plan.evaluations)
    total_cost = initial_cost + estimate_unplanned_forward_passes(plan)

    cli("sweep", *DEFAULT_WEIGHT_SETTINGS, f"sample.budget={total_cost - 1}")
    assert read_results(OUTPUT_DIRECTORY).w.tolist() == WeightSearch(search=(1, 5)).initial_weights

    cli("sweep", *DEFAULT_WEIGHT_SETTINGS, f"sample.budget={total_cost}")
    assert len(read_results(OUTPUT_DIRECTORY)) == 5

    plan = build_test_plan(*DEFAULT_WEIGHT_SETTINGS, "score.confirm=false")
    replay_plan(plan)
    assert plan.proposals.count_forward_passes() == total_cost
    assert estimate_unplanned_forward_passes(plan) == 0


@pytest.mark.slow
def test_study_extends_range_within_budget(cli):
    settings = [*DEFAULT_WEIGHT_SETTINGS, "score.maximise=accuracy", "score.min_accuracy=0", "score.confirm=false"]
    cli("sweep", *settings, "sample.w={search: [0.1, 0.3], extend: false}")
    results = read_results(OUTPUT_DIRECTORY)
    assert results.w.max() == 0.3

    settings.append("sample.w={search: [0.1, 0.3]}")
    cell_cost = build_test_plan(*settings).evaluations[0].task.forward_pass_count
    cli("sweep", *settings, f"sample.budget={(len(results) + 1) * cell_cost}")
    assert set(read_results(OUTPUT_DIRECTORY).w) == {*results.w, 0.6}

    cli("sweep", *settings)
    assert read_verdict(OUTPUT_DIRECTORY)["best"]["w"] > 0.6


@pytest.mark.slow
def test_study_with_legacy_default_weights_reuses_its_cells(cli):
    cli("sweep", *DEFAULT_WEIGHT_SETTINGS, f"sample.w={LEGACY_DEFAULT_WEIGHTS}")
    cell_mtimes = get_stored_mtimes(OUTPUT_DIRECTORY, "cells")

    cli("sweep", *DEFAULT_WEIGHT_SETTINGS)
    assert read_results(OUTPUT_DIRECTORY).w.tolist() == LEGACY_DEFAULT_WEIGHTS
    assert get_stored_mtimes(OUTPUT_DIRECTORY, "cells") == cell_mtimes
    assert build_test_plan(*DEFAULT_WEIGHT_SETTINGS, "sample.w={search: [1, 5]}").config.sample.w.search == (1, 5)


def test_format_1_low_fidelity_cells_complete_curves(cli, finished_study):
    manifest_path = Path(shutil.copytree(finished_study, "out"), "manifest.json")
    manifest = json.loads(manifest_path.read_text())
    result_cells = [cell for cell in manifest["cells"] if cell["purpose"] == "result"]
    low_fidelity_cells = [cell | {"purpose": "probe"} for cell in result_cells]
    cells = low_fidelity_cells + [cell for cell in result_cells if cell["w"] == 2]
    manifest_path.write_text(json.dumps(manifest | {"cells": cells}))

    cli("report", "out")
    assert read_verdict("out")["best"]["merit"] == pytest.approx(read_verdict(finished_study)["best"]["merit"])
    expected_files = set()
    for cell in low_fidelity_cells:
        expected_files.update(cell["files"].values())
    assert set(pd.read_csv("out/extra_cells.csv").cell) == expected_files
