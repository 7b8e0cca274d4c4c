"""Tests of `sample.passes`, and of rules that call the network, in plans and studies."""

import re
from pathlib import Path

import pytest

from cfg_core.config.loading import load_study
from cfg_core.errors import InputError
from cfg_core.search.strategies.students import build_baselines
from tests.support import TINY_SETTINGS, build_test_plan, read_results, read_verdict

SETTINGS = ["data.source=digits", *(setting for setting in TINY_SETTINGS if not setting.startswith("sample.steps"))]
RULES_SOURCE = """
import torch

def rebuild_cfg(velocity, x, t, y, null_label, w):
    labels = torch.cat([torch.full_like(y, null_label), y])
    unconditional, conditional = velocity(torch.cat([x, x]), t, labels).chunk(2)
    return unconditional.lerp(conditional, w)

def call_three_times(velocity, x, t, y, w):
    return sum(velocity(x, t, y) for _ in range(3)) / 3

def normalize_difference(conditional, velocity, x, t, null_label, w):
    difference = conditional - velocity(x, t, null_label)
    return conditional + w * difference / difference.norm()

def return_wrong_shape(velocity, x, t, y):
    return velocity(x, t, y)[:, 0]

def pass_unknown_keyword(velocity, x, t, y):
    return velocity(x, t, y, skip_layers=[0])

def read_missing_layer(conditional, model):
    return model.blocks[7]

def use_next_time(conditional, t_next):
    return conditional
"""
EXTERNAL_MODEL_SOURCE = """
import torch
from sklearn.datasets import load_digits
from cfg_core import GaussianMixture

def load():
    digits = load_digits()
    x = torch.tensor(digits.images[:, None] / 8 - 1).float()
    means = torch.stack([x[digits.target == label].mean(0) for label in range(10)])
    mixture = GaussianMixture(torch.ones(10), means, torch.full_like(means, 0.5), torch.arange(10), "cosine")

    def compute_velocity(x, t, y, drop_label=False):
        return mixture.velocity(x, t, torch.full_like(y, 10) if drop_label else y)

    return compute_velocity

def guide(conditional, velocity, x, t, y, w):
    return velocity(x, t, y, drop_label=True).lerp(conditional, w)
"""


@pytest.fixture(autouse=True)
def _write_rules():
    Path("rules.py").write_text(RULES_SOURCE)


def test_step_count_is_maximal_within_pass_budget():
    methods = "[vanilla, cfg, {name: cfg, interval: [0, 1], label: late}, rules.py:call_three_times]"
    plan = build_test_plan(*SETTINGS, f"sample.guidance={methods}", "sample.solver=euler", "sample.passes=[12,24]")

    step_counts = {}
    for variant in plan.variants:
        assert variant.sampler.steps == variant.columns["steps"]
        step_counts.setdefault(variant.columns["guidance"], {})[variant.columns["pass_budget"]] = variant.sampler.steps
    assert step_counts == {
        "vanilla": {12: 12, 24: 24},
        "cfg": {12: 6, 24: 12},
        "late": {12: 8, 24: 16},
        "call_three_times": {12: 4, 24: 8},
    }
    for variant, _, task in plan.evaluations:
        if task.w == 2:
            assert task.forward_pass_count == task.count * variant.columns["pass_budget"]


def test_distillation_baselines_of_network_rule_have_steps_of_cfg():
    plan = build_test_plan(*SETTINGS, "sample.guidance=[cfg, rules.py:rebuild_cfg]", "sample.solver=midpoint")

    step_counts = {}
    for teacher in plan.variants:
        baselines = build_baselines(plan, teacher, 2.0, budgets=[4, 8])
        step_counts[teacher.columns["guidance"]] = [baseline.sampler.steps for baseline in baselines]
    assert step_counts == {"cfg": [2, 4], "rebuild_cfg": [2, 4]}


def test_steps_and_passes_replace_each_other_in_overrides():
    assert load_study({"sample.steps": 3}, {"sample.passes": 12}).sample.passes == (12,)
    sample_config = load_study({"sample.passes": 12}, {"sample.steps": 3}).sample
    assert (sample_config.steps, sample_config.passes) == ((3,), None)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        (["sample.passes=12", "sample.steps=3"], r"passes=.*12.*steps=.*3"),
        (["sample.passes=12", "sample.solver=dopri5"], r"passes=.*12.*dopri5"),
        (["sample.passes=[3,12]"], r"sample\.passes=3\b"),
        (["sample.passes=0"], r"sample\.passes"),
        (["sample.guidance={name: cfg, channels: 2}"], r"sample\.guidance.*channels=2"),
        (["sample.guidance=rules.py:return_wrong_shape"], r"sample\.guidance.*\(5, 8, 8\).*\(5, 1, 8, 8\)"),
        (["sample.guidance=rules.py:pass_unknown_keyword"], r"sample\.guidance.*skip_layers"),
        (["sample.guidance=rules.py:read_missing_layer"], r"sample\.guidance.*IndexError"),
        (["sample.guidance=rules.py:use_next_time", "sample.solver=dopri5"], r"sample\.solver=dopri5"),
    ],
)
def test_invalid_input_is_rejected_in_planning(overrides, pattern):
    with pytest.raises(InputError, match=re.compile(pattern, re.DOTALL)):
        build_test_plan(*SETTINGS, *overrides)


def test_rule_that_gives_nan_only_on_untrained_network_is_accepted():
    assert build_test_plan(*SETTINGS, "sample.guidance=rules.py:normalize_difference").variants


@pytest.mark.slow
def test_rule_equals_cfg_in_sequential_study_with_two_budgets(cli):
    overrides = ["sample.guidance=[cfg,rules.py:rebuild_cfg]", "sample.passes=[4,8]", "sample.w=[1.5,2]"]
    cli("sweep", *SETTINGS, *overrides, "out=out", "sweep.seeds={until_decided: 4}", "score.tolerance=0")

    results = read_results("out")
    assert results.passes.tolist() == results.pass_budget.tolist()
    fid = results.pivot_table("fid", ["pass_budget", "seed", "w"], "guidance")
    assert len(fid) == 2 * 4 * 2
    assert fid.rebuild_cfg.tolist() == pytest.approx(fid.cfg.tolist(), rel=1e-3)

    verdict = read_verdict("out")
    for budget_verdict in (verdict, *verdict["lower_budgets"]):
        assert (budget_verdict["seeds"], len(budget_verdict["ties"])) == (4, 1)


@pytest.mark.slow
def test_joint_search_fits_steps_of_each_candidate(cli):
    guidance = "sample.guidance={name: cfg, interval: [{search: [0.05, 0.5]}, 1]}"
    overrides = ["sample.passes=12", "sample.solver=euler", "sweep.seeds=1", "score.confirm=false"]
    cli("sweep", *SETTINGS, guidance, *overrides, "out=out")

    results = read_results("out").query("w == 2")
    assert results.passes.item() in (11, 12)
    assert results.steps.item() >= 8  # At most half of the steps are guided.


@pytest.mark.slow
def test_rule_passes_keyword_to_external_model(cli):
    Path("external.py").write_text(EXTERNAL_MODEL_SOURCE)
    model = ["model.pretrained=external.py:load", "model.schedule=cosine", "model.predicts=velocity"]
    sampling = ["sample.guidance=[cfg,external.py:guide]", "sample.passes=8", "sample.w=2", "sample.count=60"]
    scoring = ["score.judge_steps=150", "score.confirm=false", "engine=local", "tracking=false"]
    cli("sweep", "data.source=digits", "out=out", "model.null_label=10", *model, *sampling, *scoring)

    results = read_results("out").set_index("guidance")
    assert results.passes.tolist() == [8, 8]
    assert results.fid["guide"] == pytest.approx(results.fid["cfg"], rel=1e-3)
