"""Tests that nondeterministic models are rejected, and that rounding errors are accepted."""

import random
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from torch import nn

import cfg_core
from cfg_core.errors import InputError
from cfg_core.flow.determinism import validate_determinism
from tests.models.external.factories import compute_raw_statistics, load_real_digits
from tests.models.external.pipelines import build_pixel_unet
from tests.support import build_test_plan

FACTORY_SOURCE = """
import torch

class Network(torch.nn.Module):
    def forward(self, x, t, y):
        if self.training:
            y = y.masked_fill(torch.rand(len(y)) < 0.02, 10)
        return x + 0.1 * y.view(-1, 1, 1, 1)

def build_module():
    return Network()

def build_wrapper():
    network = Network()
    return lambda x, t, y: network(x, t, y)
"""
DECLARED_SETTINGS = ["model.predicts=velocity", "model.schedule=linear", "model.null_label=10"]
STATISTICS_SETTINGS = [
    "data.source=real.npz",
    "data.size=8",
    "data.channels=1",
    "model.classes=10",
    "score.features=raw",
]


def perturb_rows(x, is_dropped):
    """Scale the rows of `x` where `is_dropped` by 2%, which is the typical effect of label dropout on an output."""
    return x * (1 + 0.02 * torch.as_tensor(is_dropped).view(-1, *[1] * (x.ndim - 1)))


@pytest.mark.parametrize("shape", [(2,), (4, 32, 32)])
@pytest.mark.parametrize(
    "draw_uniform",
    [torch.rand, np.random.rand, lambda count: torch.tensor([random.random() for _ in range(count)])],
    ids=["torch", "numpy", "python"],
)
def test_one_percent_label_dropout_is_rejected(shape, draw_uniform):
    for seed in range(5):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        with pytest.raises(InputError, match=r"score\.judge: .*dropout.*\.eval\(\)"):
            validate_determinism(lambda x: perturb_rows(x, draw_uniform(len(x)) < 0.01), shape, "score.judge")


def test_batch_dependence_and_private_generators_are_rejected():
    generator = torch.Generator().manual_seed(0)
    functions = [
        nn.BatchNorm1d(6),
        lambda x: x * (torch.rand(len(x), 1, generator=generator) > 0.05),
        lambda x: x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) > 0.1),
    ]
    for function in functions:
        with pytest.raises(InputError, match=r"model\.pretrained: .*deterministic"):
            validate_determinism(function, (6,), "model.pretrained")


def test_rounding_and_unused_random_numbers_are_accepted():
    generator = torch.Generator().manual_seed(0)
    initial_rng_state = torch.get_rng_state()

    def add_rounding_noise(x):
        return (x * (1 + 2e-3 * torch.randn(x.shape, generator=generator))).bfloat16()

    validate_determinism(add_rounding_noise, (64,), "model")
    validate_determinism(lambda x: perturb_rows(x, torch.rand(len(x)) < 0), (64,), "model")
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize(
    "settings", [["data.source=digits"], ["data.source=digits", *DECLARED_SETTINGS], STATISTICS_SETTINGS]
)
def test_wrapped_module_in_training_mode_is_rejected(settings):
    Path("factory.py").write_text(FACTORY_SOURCE)
    np.savez("real.npz", **compute_raw_statistics(load_real_digits()[0]))
    with pytest.raises(InputError, match=r"model\.pretrained: .*dropout.*\.eval\(\)"):
        build_test_plan("model.pretrained=factory.py:build_wrapper", *settings)
    assert build_test_plan("model.pretrained=factory.py:build_module", *settings, *DECLARED_SETTINGS).external_models


def test_random_unet_is_rejected(monkeypatch):
    diffusers.DDPMPipeline(build_pixel_unet(dropout=0.5), diffusers.DDPMScheduler()).save_pretrained("unet")
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: nn.functional.dropout(x, self.p))
    with pytest.raises(InputError, match=r"model\.pretrained: .*deterministic"):
        build_test_plan("data.source=digits", "model.pretrained=unet")


def test_plain_callable_is_tested_only_if_it_draws_random_numbers():
    dropout = nn.Dropout(0.1)
    times = []

    def compute_velocity(x, t, y):
        times.append(float(t[0]))
        return dropout(x)

    with pytest.raises(InputError, match=r"\.eval\(\)"):
        cfg_core.sample(compute_velocity, [0], shape=(4,))
    dropout.eval()
    times.clear()
    cfg_core.sample(compute_velocity, [0], shape=(4,), solver="euler", steps=2)
    assert times == [0, 0.5]


SAMPLER_SOURCE = """
import torch

class Network(torch.nn.Embedding):
    def forward(self, y):
        if self.training and DROPOUT:
            y = y.masked_fill(torch.rand(len(y)) < DROPOUT, 10)
        return super().forward(y)

def build_sampler():
    network = Network(11, 64).train(IS_TRAINING)

    def draw_image(label, seed, w):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return torch.randn(1, 64) + w * network(torch.tensor([label]))

    def sample(conditions, seeds, w):
        images = torch.cat([draw_image(label, seed, w) for label, seed in zip(conditions, seeds)])
        return (30 * images + 128).clamp(0, 255).byte().view(-1, 1, 8, 8)

    return sample
"""


@pytest.mark.parametrize(
    ("dropout", "is_training", "status"),
    [
        (0.01, True, 2),
        pytest.param(0.01, False, 0, marks=pytest.mark.slow),
        pytest.param(0, True, 0, marks=pytest.mark.slow),
    ],
)
def test_seeded_sampler_is_rejected_only_if_training_mode_changes_samples(cli, dropout, is_training, status):
    Path("sampler.py").write_text(f"DROPOUT, IS_TRAINING = {dropout}, {is_training}\n{SAMPLER_SOURCE}")
    settings = ["sample.w=[1,2]", "sample.count=50", "score.judge_steps=60", "score.confirm=false"]
    output = cli("evaluate", "data.source=digits", "model.sampler=sampler.py:build_sampler", *settings, status=status)
    assert (".eval()" in output) == bool(status)
