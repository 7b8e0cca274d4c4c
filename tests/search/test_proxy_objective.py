"""Tests of the proxy objective by which adaptive sweeps compare trials."""

import numpy as np
import pytest

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.search.proxy_objective import (
    build_proxy_tasks,
    compute_constrained_proxy_objective,
    compute_proxy_objective,
)
from tests.support import TINY_SETTINGS, build_test_plan, get_first_training_spec

CONDITION_SETTINGS = [
    *TINY_SETTINGS,
    "data.conditions=[label, {name: low, downsample: 2}]",
    "score.min_accuracy=0.5",
    "sample.w=[1,2]",
]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_feasible_trials_rank_by_objective_before_infeasible_trials_by_violation(scale):
    objective = ConstrainedObjective("reward", True, "error", True, scale)  # Maximize reward with error ≤ scale.

    def compute_value(rewards, errors):
        scores_by_weight = {}
        for w, reward, error in zip((1, 2), rewards, errors, strict=True):
            scores_by_weight[w] = {"reward": scale * reward, "error": scale * error}
        return compute_constrained_proxy_objective(objective, scores_by_weight)

    values_in_expected_order = [
        compute_value(rewards=(9, 1), errors=(1.01, 0)),  # It is feasible just above w = 1.
        compute_value(rewards=(2, 2), errors=(1, 1)),
        compute_value(rewards=(0, 0), errors=(0, 0)),
        compute_value(rewards=(-1e9, -1e9), errors=(0, 0)),
        compute_value(rewards=(5, 5), errors=(2, 1.0001)),
        compute_value(rewards=(99, 99), errors=(3, 2)),
    ]
    assert (np.diff(values_in_expected_order) > 0).all()


@pytest.mark.parametrize(
    ("overrides", "expected_weights"),
    [
        (["sample.w.low=[0,1,2,3,4,5]"], {(1, 1), (2, 1), (1, 3), (2, 3), (1, 5), (2, 5)}),
        (["sample.w.low={search: [1,4]}"], {(1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (2, 4)}),
        (["sample.w.low=[0,1,2]", "sweep.p.low=0"], {(1, 1)}),
    ],
)
def test_proxy_tasks_span_the_valid_later_weights(overrides, expected_weights):
    plan = build_test_plan(*CONDITION_SETTINGS, *overrides)
    tasks = build_proxy_tasks(plan, get_first_training_spec(plan))

    assert {(task.w, task.sampler.later_weights["low"]) for task in tasks} == expected_weights


def test_proxy_objective_is_that_of_the_best_later_weight(monkeypatch):
    plan = build_test_plan(*CONDITION_SETTINGS, "sample.w.low=[1,2,3]")
    tasks = build_proxy_tasks(plan, get_first_training_spec(plan))
    scores = {task.key: {"fid": task.w + abs(task.sampler.later_weights["low"] - 2), "accuracy": 1} for task in tasks}
    monkeypatch.setattr(type(plan), "get_scores", lambda _, task: scores[task.key])

    assert compute_proxy_objective(plan, tasks) == pytest.approx(0, abs=1e-9)  # The lowest FID is 1.
