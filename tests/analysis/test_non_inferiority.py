"""Tests of the choice of a student's w and of its non-inferiority test."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.students import SCENARIOS, measure_pass_rate
from cfg_core.analysis.non_inferiority import (
    Gap,
    StudentOutcome,
    Teacher,
    adapt_scale,
    get_stage_repeat_counts,
    needs_more_repeats,
)
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.verdict import compute_verdict

WEIGHTS = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0]
REPEAT_COUNT = 8


def build_cells(weights, weight_factor=1.0, fid_factor=1.0, **scores):
    """Return exact cells in which log FID rises by 10 for each unit of accuracy."""
    accuracy = 0.8 + 0.1 * np.log(np.array(weights) * weight_factor)
    columns = {"w": weights, "accuracy": accuracy, "fid": fid_factor * np.exp(10 * (accuracy - 0.8)), "recall": 0.6}
    return pd.DataFrame(columns | scores).assign(seed=0, count=10_000, features="raw", purpose="result")


def build_teacher(min_accuracy=0.865):
    cells = build_cells(WEIGHTS)
    verdict = compute_verdict(RankingInputs(cells, ConstrainedObjective(limit=min_accuracy)))
    return Teacher(verdict.best, 2.0, cells, build_cells([2.0] * REPEAT_COUNT), tolerance=0.1, copying_cutoff=0.08)


def compare_student(w=2.0, weights=WEIGHTS, **settings):
    return build_teacher().compare_student(build_cells(weights), build_cells([w] * REPEAT_COUNT, **settings), 3)


def test_upper_bound_matches_scipy_interval():
    differences = np.random.default_rng(0).normal(0.02, 0.03, 7)
    interval = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / 3)
    assert Gap(differences, 0.1, test_count=3).compute_upper_bound() == pytest.approx(interval.high)


def test_exchange_rate_is_slope_of_trade_off_only_if_constraint_determines_w():
    (target,) = build_teacher().targets
    assert target.exchange_rate == pytest.approx(10, rel=0.05)
    (slack_target,) = build_teacher(min_accuracy=0.5).targets
    assert slack_target.exchange_rate == 0


def test_student_weight_matches_teacher_accuracy():
    assert build_teacher().select_weight(build_cells(WEIGHTS, weight_factor=0.8)) == pytest.approx(2.5, abs=0.02)


def test_student_weight_minimizes_objective_under_slack_constraint():
    assert build_teacher(min_accuracy=0.5).select_weight(build_cells(WEIGHTS)) == 1


def test_weaker_guidance_does_not_hide_gap():
    comparison = compare_student(w=1.93, fid_factor=1.12)
    assert comparison.is_feasible
    assert comparison.outcome is StudentOutcome.WORSE
    # The lower w saves log(2 / 1.93) in log FID, which is charged back with a margin of a half.
    assert comparison.objective_gap.mean == pytest.approx(math.log(1.12) + 0.5 * math.log(2 / 1.93), abs=0.003)


def test_higher_accuracy_lowers_gap_only_if_student_takes_w():
    assert compare_student(w=2.4).outcome is StudentOutcome.NON_INFERIOR
    assert compare_student(w=2.4, weights=[2.4]).outcome is StudentOutcome.WORSE


def test_higher_accuracy_does_not_lower_gap_if_no_weight_has_lower_fid():
    teacher = build_teacher()
    cells = build_cells(WEIGHTS, weight_factor=2.6)
    w = teacher.select_weight(cells)
    comparison = teacher.compare_student(cells, build_cells([w] * REPEAT_COUNT, weight_factor=2.6), 3)
    assert comparison.objective_gap.mean == pytest.approx(math.log(1.3))
    assert comparison.outcome is StudentOutcome.WORSE


def test_negative_score_in_repeat_is_not_divergence():
    teacher = build_teacher()
    repeats = build_cells([2.0] * REPEAT_COUNT, fid=[0.1] * 7 + [-0.1])
    assert adapt_scale(teacher.result, teacher.repeats).scale.sign == 1
    teacher = replace(teacher, result=adapt_scale(teacher.result, repeats))
    assert teacher.compare_student(teacher.cells, repeats, 3).outcome is StudentOutcome.NON_INFERIOR


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"fid_factor": 1.09, "recall": 0.55, "copied": 0.05}, StudentOutcome.NON_INFERIOR),
        ({"fid_factor": 1.11}, StudentOutcome.WORSE),
        ({"recall": 0.53}, StudentOutcome.LESS_DIVERSE),
        ({"recall": [0.65, 0.5] * 4}, StudentOutcome.UNDECIDED),
        ({"copied": 0.1}, StudentOutcome.COPYING),
        ({"w": 1.8}, StudentOutcome.INFEASIBLE),
        ({"fid": [2.0] * 7 + [math.nan]}, StudentOutcome.DIVERGED),
    ],
)
def test_outcome(settings, outcome):
    assert compare_student(**settings).outcome is outcome


def test_deciding_repeat_count_is_first_within_tolerance():
    comparison = compare_student(fid_factor=np.array([1.0, 1.12] * 4))
    assert comparison.outcome is StudentOutcome.UNDECIDED
    repeat_count = comparison.find_deciding_repeat_count(100)
    assert comparison.objective_gap.is_within_tolerance(repeat_count)
    assert not comparison.objective_gap.is_within_tolerance(repeat_count - 1)


def test_repeats_are_added_only_while_cheaper_student_could_pass():
    passed = compare_student()
    undecided = compare_student(fid_factor=np.array([1.0, 1.12] * 4))
    worse = compare_student(fid_factor=1.3)
    assert needs_more_repeats([worse, undecided, passed])
    assert not needs_more_repeats([worse, passed, undecided])
    assert not needs_more_repeats([worse, worse])
    assert [get_stage_repeat_counts(count) for count in (2, 5, 40)] == [[2], [2, 3, 5], [10, 20, 40]]


@pytest.mark.slow
def test_simulated_student_beyond_tolerance_is_named_in_at_most_five_percent():
    names = ["FID 10% worse", "FID 10% worse, and guided 15% less", "Recall 10% lower"]
    rates = [measure_pass_rate(SCENARIOS[name], 70, seed) for seed, name in enumerate(names)]
    assert np.mean(rates) <= 0.05
    assert measure_pass_rate(SCENARIOS["As good as the teacher"], 20) >= 0.9
