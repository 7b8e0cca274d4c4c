"""Tests of callables on DDPM schedules, against diffusers' noise levels and an exact Gaussian model."""

import diffusers
import pytest
import torch

import cfg_core
from cfg_core.models.external.conventions import Conventions
from cfg_core.registry import SOLVERS
from tests.support import sample_normal

SCHEDULER_CONFIGS = {
    "ddpm_linear": {},
    "ddpm_scaled_linear": {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
    "ddpm_cosine": {"beta_schedule": "squaredcos_cap_v2"},
}
DATA_MEAN = 0.2
DATA_STD = 0.5


def build_exact_flow(schedule, predicts, **scheduler_config):
    """Return the exact flow of Gaussian data, from a network that accepts only integer timesteps."""
    alphas_cumprod = diffusers.DDPMScheduler(**scheduler_config).alphas_cumprod.double()

    def predict(x, t, y):
        alpha = alphas_cumprod[t, None].sqrt()
        beta = (1 - alphas_cumprod[t, None]).sqrt()
        negative_score = (x - alpha * DATA_MEAN) / (alpha**2 * DATA_STD**2 + beta**2)
        clean = DATA_MEAN + alpha * DATA_STD**2 * negative_score
        noise = beta * negative_score
        return {"noise": noise, "clean": clean, "velocity": alpha * noise - beta * clean}[predicts]

    return Conventions.from_values(schedule, predicts).build_flow(predict, (50,), torch.tensor([0, 1]))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("schedule", "predicts"),
    [
        ("ddpm_cosine", "noise"),
        pytest.param("ddpm_cosine", "clean", marks=pytest.mark.slow),
        pytest.param("ddpm_linear", "noise", marks=pytest.mark.slow),
        pytest.param("ddpm_scaled_linear", "velocity", marks=pytest.mark.slow),
    ],
)
def test_solver_matches_exact_samples(schedule, predicts, solver):
    flow = build_exact_flow(schedule, predicts, **SCHEDULER_CONFIGS[schedule])
    sample_count = 4 if solver == "dopri5" else 200
    noise = sample_normal(200, 50).float()[:sample_count]
    steps = 37 if SOLVERS[solver].order in (2, 4) else 470  # Neither value divides the number of timesteps.

    samples = cfg_core.sample(flow, [0] * sample_count, noise=noise, solver=solver, steps=steps)

    if solver == "sde":
        assert (float(samples.mean()), float(samples.std())) == pytest.approx((DATA_MEAN, DATA_STD), abs=0.015)
    else:
        # The solver starts from pure noise, although α is slightly above 0 at t = 0.
        start = flow.schedule.at(0.0)
        start_std = (start.alpha**2 * DATA_STD**2 + start.beta**2).sqrt()
        expected = DATA_MEAN + DATA_STD * (noise - start.alpha * DATA_MEAN) / start_std
        torch.testing.assert_close(samples, expected, atol=0.025, rtol=0)


def test_linear_betas_are_scaled_by_timestep_count():
    schedule = {"name": "ddpm_linear", "timesteps": 250}
    flow = build_exact_flow(schedule, "velocity", num_train_timesteps=250, beta_start=4e-4, beta_end=0.08)
    noise = sample_normal(9, 50).float()

    samples = cfg_core.sample(flow, [0] * 9, noise=noise)

    torch.testing.assert_close(samples, DATA_MEAN + DATA_STD * noise, atol=0.025, rtol=0)
