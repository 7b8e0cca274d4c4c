"""CFG++, expressed as classifier-free guidance with a separate weight in each solver step."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import Field

from cfg_core.flow.guidance import ClassifierFreeGuidance, GuidanceWeight
from cfg_core.flow.schedules import Schedule


class CFGPlusPlus(ClassifierFreeGuidance):
    """CFG++: x' = α' ẑ_λ + β' ε̂_∅, where ẑ_λ is CFG's clean estimate at the scale λ, and ε̂_∅ is unconditional.

    For a step from τ to τ' on the linear path, that equals a DDIM step of CFG at the weight λ τ' (1 − τ) / (τ' − τ).
    Other fixed-step solvers integrate CFG at the same weight within the step.

    These weights grow with the number of steps. By default, λ is therefore chosen so that their mean over τ is w:
    λ = w / Σ τ' (1 − τ) on a grid from τ = 0 to 1. One list of weights then applies to both CFG and CFG++.

    Chung et al. 2024, "CFG++: Manifold-constrained Classifier Free Guidance for Diffusion Models".
    """

    normalize: bool = Field(
        True,
        description="Whether w is the mean of the equivalent CFG weights. If it is false, w is the paper's scale λ, "
        "which is usually in [0, 1].",
    )

    is_conditional_at_one = False
    uses_step_times = True

    def compute_step_weights(
        self, schedule: Schedule, w: GuidanceWeight, times: Sequence[float]
    ) -> list[GuidanceWeight]:
        """Return λ τ' (1 − τ) / (τ' − τ) for each step between consecutive `times` on `schedule`."""
        linear_times = schedule.exactly_at(torch.tensor(times, dtype=torch.float64)).linear_time.tolist()
        steps = list(pairwise(linear_times))

        scale = w
        if self.normalize:
            weight_integral = sum(end * (1 - start) for start, end in steps)
            scale = w * (linear_times[-1] - linear_times[0]) / weight_integral
        return [scale * end * (1 - start) / (end - start) for start, end in steps]
