"""Tests of the sampler against end points and variances that were computed independently of cfg-core."""

import json
import math

import pytest
import torch

from cfg_core import GaussianMixture, sample
from cfg_core.flow.model import Flow
from cfg_core.registry import SCHEDULES
from tests.support import REFERENCE_DIRECTORY, build_reference_mixture

REFERENCE_CASES = json.loads((REFERENCE_DIRECTORY / "exact_flows.json").read_text())["cases"]


def compute_max_error(model, **options):
    """Return the largest absolute error of the sampled end points over all reference cases."""
    errors = []
    for w in {case["w"] for case in REFERENCE_CASES}:
        cases = [case for case in REFERENCE_CASES if case["w"] == w]
        labels = [case["label"] for case in cases]
        noise = torch.tensor([case["x0"] for case in cases]).double()
        expected = torch.tensor([case["x1"] for case in cases])
        errors.append((sample(model, labels, w, noise=noise, **options) - expected).abs().max())
    return max(errors)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_cfg_matches_reference_end_points(schedule):
    assert compute_max_error(build_reference_mixture(schedule), solver="rk4", steps=60) < 1e-3


@pytest.mark.parametrize(
    "schedule", [name if name == "cosine" else pytest.param(name, marks=pytest.mark.slow) for name in SCHEDULES]
)
def test_classifier_guidance_matches_reference_end_points(schedule):
    assert compute_max_error(build_reference_mixture(schedule), guidance="classifier", solver="heun", steps=80) < 1e-2


@pytest.mark.parametrize("schedule", ["linear", "linear_vp"])
def test_adaptive_solver_matches_reference_end_points(schedule):
    assert compute_max_error(build_reference_mixture(schedule), solver={"name": "dopri5", "tolerance": 1e-6}) < 1e-3


@pytest.mark.parametrize("grid", SCHEDULES)
def test_sampling_on_grid_matches_model_with_that_schedule(grid):
    options = {"labels": [0, 1, 2], "w": 2.5, "solver": "midpoint", "steps": 4}
    actual = sample(build_reference_mixture("cosine"), grid=grid, **options)
    expected = sample(build_reference_mixture(grid), **options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


class GaussianPairFlow(Flow):
    """A flow with the conditional distribution N(0, 1) and the unconditional N(0, 2), which no mixture can express."""

    shape = (400,)
    null_label = 1

    def __init__(self):
        means = torch.zeros(1, *self.shape, dtype=torch.float64)
        self._conditional = GaussianMixture([1], means, torch.ones_like(means), [0])
        self._unconditional = GaussianMixture([1], means, torch.full_like(means, math.sqrt(2)), [0])
        self.schedule = self._conditional.schedule

    def velocity(self, x, t, y):
        return torch.where(y[:, None] == 0, self._conditional.velocity(x, t, y), self._unconditional.velocity(x, t, y))


@pytest.mark.parametrize("w", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(5, marks=pytest.mark.slow)])
def test_guided_ode_and_sde_match_analytic_variances(w):
    model = GaussianPairFlow()
    labels = [0] * 25
    element_count = len(labels) * model.shape[0]
    tolerance = 4 * math.sqrt(2 / element_count)  # Four relative standard errors of a sample variance.

    ode_samples = sample(model, labels, w, solver="heun", steps=40)
    sde_samples = sample(model, labels, w, solver="sde", steps=600)

    assert float(ode_samples.var()) == pytest.approx(2 ** (1 - w), rel=tolerance)
    assert float(sde_samples.var()) == pytest.approx((2 - 2 ** (2 - 2 * w)) / (2 * w - 1), rel=tolerance)
