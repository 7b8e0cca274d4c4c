"""Tests of the forward pass count of a dry run, and of the step count that fits a budget."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfg_core.errors import InputError
from cfg_core.flow.mock_flow import MockFlow
from cfg_core.flow.pass_count import fit_step_count
from cfg_core.flow.sampling import Sampler, SamplingRequest
from tests.support import build_reference_mixture


def evaluate_twice_in_first_half(velocity, x, t, y, w):
    if t < 0.5:
        velocity(x, t, y)
    return velocity(x, t, y)


def build_sampler(guidance, solver, steps=10, **options):
    return Sampler.from_mapping({"guidance": guidance, "solver": solver, "steps": steps} | options)


@pytest.mark.parametrize(
    ("guidance", "solver", "expected_step_count"),
    [
        ("vanilla", "euler", 24),
        ("cfg", "euler", 12),
        ("cfg_pp", "midpoint", 6),
        ("autoguidance", "rk4", 3),
        ("classifier", "ddim", 8),
        ({"name": "cfg", "interval": [0, 1]}, "euler", 16),
        ({"name": "cfg_zero_star", "zero_init": 0.25}, "euler", 17),  # Five steps are free.
        (evaluate_twice_in_first_half, "euler", 16),
    ],
)
def test_step_count_for_24_forward_passes(guidance, solver, expected_step_count):
    assert fit_step_count(build_sampler(guidance, solver), MockFlow((2,)), 24) == expected_step_count


@pytest.mark.parametrize(("later_weight", "expected_step_count"), [(2, 8), (0, 12)])
def test_step_count_with_two_conditions(later_weight, expected_step_count):
    sampler = build_sampler("cfg", "euler", later_weights={"bold": later_weight})
    assert fit_step_count(sampler, MockFlow((2,), condition_order=("label", "bold")), 24) == expected_step_count


@settings(max_examples=15)
@given(
    pass_budget=st.integers(8, 30),
    solver=st.sampled_from(["euler", "heun", "rk4", "sde"]),
    guidance=st.sampled_from(["apg", {"name": "cfg", "interval": [0.3, 5]}, evaluate_twice_in_first_half]),
    schedule=st.sampled_from(["linear", "cosine", "linear_vp"]),
)
def test_fitted_steps_stay_within_budget_and_one_more_exceeds_it(pass_budget, solver, guidance, schedule):
    model = build_reference_mixture(schedule)

    def count_forward_passes(step_count):
        request = SamplingRequest(model, torch.tensor([0, 1, 1]), w=3)
        return next(build_sampler(guidance, solver, step_count).iter_batches(request)).forward_pass_count

    step_count = fit_step_count(build_sampler(guidance, solver), MockFlow(model.shape, model.schedule), pass_budget)
    assert count_forward_passes(step_count) <= pass_budget < count_forward_passes(step_count + 1)


@pytest.mark.parametrize("guidance", ["cfg", {"name": "cfg_zero_star", "zero_init": 0.1}])
def test_budget_below_one_step_is_rejected(guidance):
    with pytest.raises(InputError, match=r"sample\.passes=3\b.*\b4\b"):
        fit_step_count(build_sampler(guidance, "midpoint"), MockFlow((2,)), 3)
