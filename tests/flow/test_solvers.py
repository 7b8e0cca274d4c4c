"""Tests of the solvers' convergence and stability."""

import math

import pytest
import torch

from cfg_core import GaussianMixture, sample
from cfg_core.registry import SCHEDULES, SOLVERS
from tests.support import build_reference_mixture, sample_normal


@pytest.mark.parametrize("solver", [name for name in SOLVERS if SOLVERS[name].order])
def test_empirical_convergence_order_matches_declared_order(solver):
    mean = torch.tensor([1.0, -2.0], dtype=torch.float64)
    std = torch.tensor([0.4, 1.7], dtype=torch.float64)
    model = GaussianMixture([1], mean[None], std[None], [0], "cosine")
    noise = sample_normal(8, 2)
    expected = mean + noise * std

    def compute_error(step_count):
        return (sample(model, [0] * 8, noise=noise, solver=solver, steps=step_count) - expected).norm()

    assert math.log2(compute_error(64) / compute_error(128)) == pytest.approx(SOLVERS[solver].order, abs=0.2)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_single_step_gives_bounded_samples(schedule, solver):
    for guidance in ("cfg", "classifier", "cfg_zero_star", {"name": "apg", "momentum": 0}):
        samples = sample(build_reference_mixture(schedule), [0, 1, 2], 2, guidance=guidance, solver=solver, steps=1)
        assert samples.abs().max() < 50, guidance


def test_sde_equals_ddim_only_without_noise():
    ddim_samples = sample(build_reference_mixture(), [0, 1], 2, solver="ddim")
    noiseless_sde_samples = sample(build_reference_mixture(), [0, 1], 2, solver={"name": "sde", "noise": 0})
    sde_samples = sample(build_reference_mixture(), [0, 1], 2, solver="sde")

    torch.testing.assert_close(ddim_samples, noiseless_sde_samples)
    assert (ddim_samples - sde_samples).abs().max() > 0.05
