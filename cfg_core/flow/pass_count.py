"""The forward passes of a sampler, measured by running it on a mock flow, and the step count that fits a budget."""

import math
from bisect import bisect_right
from functools import cache

import torch

from cfg_core.errors import InputError
from cfg_core.flow.mock_flow import MockFlow
from cfg_core.flow.sampling import Sampler, SamplingRequest

MAX_STEP_COUNT = 10_000

# A weight at which no method skips a branch, as some do at 0, at 1, or where two conditions have the same weight.
_GENERIC_WEIGHT = math.e
_SAMPLE_COUNT = 2


def count_forward_passes(sampler: Sampler, flow: MockFlow) -> int:
    """Return the forward passes per sample of the fixed-step `sampler`, at a weight that skips no branch."""
    request = SamplingRequest(
        model=flow,
        labels=torch.zeros(_SAMPLE_COUNT, dtype=torch.long),
        w=_GENERIC_WEIGHT if sampler.guidance.has_weight else 1.0,
        weak=flow,
        classifier=flow,
    )
    return next(sampler.iter_batches(request)).forward_pass_count


def fit_step_count(sampler: Sampler, flow: MockFlow, pass_budget: int) -> int:
    """Return the highest step count at which `count_forward_passes` is at most `pass_budget`.

    Raises:
        InputError: If no step that evaluates the network fits.
    """

    @cache
    def count_forward_passes_at(step_count: int) -> int:
        return count_forward_passes(sampler.model_copy(update={"steps": step_count}), flow)

    upper_bound = 1
    while upper_bound < MAX_STEP_COUNT and count_forward_passes_at(upper_bound) <= pass_budget:
        upper_bound = min(2 * upper_bound, MAX_STEP_COUNT)
    step_count = bisect_right(range(1, upper_bound + 1), pass_budget, key=count_forward_passes_at)

    if step_count <= sampler.guidance.count_zero_velocity_steps(step_count):
        min_pass_count = count_forward_passes_at(step_count + 1)
        raise InputError(
            f"sample.passes={pass_budget} is too small for {sampler.guidance} with {sampler.solver}, which takes at "
            f"least {min_pass_count} passes. Raise sample.passes, or set sample.solver=euler."
        )
    return step_count
