"""Tests of the check that different values of a sweep axis train different models."""

from pathlib import Path

import pytest
import torch

from cfg_core.errors import InputError
from tests.support import TINY_SETTINGS, build_test_plan, build_test_trainer, get_ema_weights

FACTORY_SOURCE = """
from cfg_core.models.networks.mlp import MLP

def build_fixed_size(shape, classes):
    return MLP(shape, classes, 8, 1)

def build_fixed_depth(shape, classes, **sizes):
    return MLP(shape, classes, sizes.get("width", 8), 1)

def build_rounded_width(shape, classes, width):
    return MLP(shape, classes, width // 8 * 8, 1)
"""
TRIALS = "sweep.trials=4"


@pytest.fixture(autouse=True)
def _factory_file(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY_SOURCE)


def test_ema_decays_above_warmup_limit_are_rejected_before_training(cli):
    output = cli("sweep", *TINY_SETTINGS, "train.steps=300", "sweep.train.ema=[0.9,0.99,0.999,0.9999]", status=2)
    assert "[0.99, 0.999, 0.9999]" in output
    assert "0.97087" in output
    assert "train.steps=89991" in output
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("field_name", "values"),
    [
        ("ema", (0.87, 0.99)),  # In 60 steps, the decay reaches 0.8696.
        ("ema", (0.869, 0.99)),
        ("weight_decay", (0, 9e-6)),  # The learning rate is 0.003.
        ("weight_decay", (0, 2e-5)),
    ],
)
def test_values_are_rejected_exactly_when_trained_weights_are_equal(field_name, values):
    weights = []
    for value in values:
        trainer, _ = build_test_trainer(*TINY_SETTINGS, f"train.{field_name}={value}")
        trainer.run_remaining_steps()
        weights.append(get_ema_weights(trainer))

    override = f"sweep.train.{field_name}={list(values)}"
    if torch.equal(*weights):
        with pytest.raises(InputError, match=f"sweep.train.{field_name}: .*same model"):
            build_test_plan(*TINY_SETTINGS, override)
    else:
        assert len(build_test_plan(*TINY_SETTINGS, override).trials) == 2


@pytest.mark.parametrize(
    ("overrides", "axis"),
    [
        (["sweep.train.ema={range: [0.99, 0.999]}", TRIALS], "train.ema"),
        (["sweep.train.ema={range: [0.5, 0.999]}", TRIALS], "train.ema"),
        (["sweep.train.ema=[0.99,0.999]", "sweep.train.lr={range: [0.001, 0.01]}", TRIALS], "train.ema"),
        (["sweep.train.ema=[0.99,0.999]", "sweep.train.steps=[300,30000]"], "train.ema"),
        (["sweep.train.weight_decay={range: [0, 1e-6]}", TRIALS], "train.weight_decay"),
        (["model.net=net.py:build_fixed_size", "sweep.model.width=[8,16]"], "model.width"),
        (["model.net=net.py:build_fixed_size", "sweep.model.depth={range: [1, 4]}", TRIALS], "model.depth"),
        (["model.net=net.py:build_fixed_depth", "sweep.model.width=[8,16]", "sweep.model.depth=[1,2]"], "model.depth"),
        (["model.net=net.py:build_rounded_width", "sweep.model.width=[8,12,16]"], "model.width"),
    ],
)
def test_axis_with_duplicate_models_is_rejected(overrides, axis):
    with pytest.raises(InputError, match=f"sweep.{axis}: .*same model"):
        build_test_plan(*TINY_SETTINGS, *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["sweep.train.ema=[0.99,0.999,0.9999]", "train.steps=89991"],
        ["sweep.train.ema={range: [0.5, 0.97087]}", "train.steps=300", TRIALS],
        ["sweep.train.ema={range: [0.9, 0.99]}", "sweep.train.steps={range: [50, 3000]}", TRIALS],
        ["sweep.train.weight_decay={range: [0, 0.1]}", TRIALS],
        ["model.net=net.py:build_fixed_depth", "sweep.model.width=[8,16]"],
        ["sweep.model.width=[8,9]", "sweep.model.depth=[1,2]"],
    ],
)
def test_axis_with_distinct_models_is_planned(overrides):
    plan = build_test_plan(*TINY_SETTINGS, *overrides)
    assert len(plan.trials) + plan.remaining_trial_count >= 2
