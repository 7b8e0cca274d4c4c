"""The estimates and the advice that `cfg-core plan` prints for a long study."""

import re
from unittest.mock import Mock

import pytest
import torch

from cfg_core.analysis.non_inferiority import StudentOutcome
from cfg_core.analysis.students import DistillationResults
from cfg_core.config.distillation import DistillConfig
from cfg_core.execution import timing
from cfg_core.search.plan import MISSING_STUDENTS_NOTE
from cfg_core.study.cost_estimate import estimate_cost
from cfg_core.study.strategy_loop import replay_plan
from tests.support import TINY_SETTINGS, build_test_plan


def set_unit_seconds(monkeypatch, training_step=0.0, forward_pass=0.0, feature=0.0):
    """Replace the measured seconds of each unit of work."""
    monkeypatch.setattr(timing, "measure_training_step_seconds", lambda *arguments: training_step)
    monkeypatch.setattr(timing, "measure_forward_pass_seconds", lambda *arguments: forward_pass)
    monkeypatch.setattr(timing, "measure_feature_seconds", lambda *arguments: feature)


@pytest.mark.parametrize(
    ("unit_seconds", "expected_keys"),
    [
        ({"forward_pass": 10, "training_step": 1e-3}, ["sample.count", "sample.steps", "sample.w"]),
        ({"forward_pass": 1e-6, "training_step": 100}, ["train.steps", "train.batch_size"]),
        ({"feature": 100}, ["sample.count", "sample.w", "score.features"]),
        ({"forward_pass": 1e-6}, []),
    ],
)
def test_plan_advice_starts_with_keys_of_longest_stage(cli, monkeypatch, unit_seconds, expected_keys):
    set_unit_seconds(monkeypatch, **unit_seconds)

    advice = cli("plan", *TINY_SETTINGS).partition("\nTime ")[2].splitlines()[1]

    assert re.findall(r"(?:sample|train|score)\.\w+", advice) == expected_keys


def test_plan_without_verdict_reports_no_missing_students(cli, monkeypatch):
    set_unit_seconds(monkeypatch, training_step=1)

    assert MISSING_STUDENTS_NOTE not in cli("plan", *TINY_SETTINGS, "distill.steps=2")


def test_distillation_estimate_counts_trajectories_training_and_repeats(monkeypatch):
    set_unit_seconds(monkeypatch, training_step=1000, forward_pass=1)
    distill_overrides = [
        "distill.steps=[1,4]",
        "distill.trajectories=256",
        "distill.train_steps=7",
        "distill.repeats=3",
    ]
    plan = build_test_plan(*TINY_SETTINGS, "sample.solver=euler", "sample.steps=5", *distill_overrides)
    replay_plan(plan)
    repeated_count = 3 * plan.evaluation_spec.count

    seconds = estimate_cost(plan, torch.device("cpu")).distillation_seconds

    assert seconds == pytest.approx(2 * 7 * 1000 + (256 + repeated_count) * 2 * 5 + repeated_count * (1 + 4))


@pytest.mark.parametrize(
    ("steps", "repeats", "expected"),
    [(4, 600, {"repeats": 1000}), (40, 1000, {"steps": 64, "train_steps": 40}), (64, 1000, {"train_steps": 40})],
)
def test_suggested_distill_values_stay_within_maxima(steps, repeats, expected):
    comparison = Mock(**{"find_deciding_repeat_count.return_value": 100})
    student = Mock(steps=steps, outcome=StudentOutcome.UNDECIDED, comparison=comparison)
    results = Mock(students=[student], config={"repeats": repeats, "train_steps": 10}, format_gaps=lambda student: None)

    remedy = DistillationResults._describe_remedy(results)

    suggestions = {key: int(value) for key, value in re.findall(r"distill\.(\w+) to (\d+)", remedy)}
    assert suggestions == expected
    DistillConfig.from_mapping(suggestions)
