"""Sampling from a distilled student, whose network takes the guidance weight w as an input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.flow.branches import Branches
from cfg_core.flow.guidance import ClassifierFreeGuidance, GuidanceWeight
from cfg_core.flow.model import Branch, Flow
from cfg_core.flow.noise import create_generator
from cfg_core.flow.sampling import Sampler
from cfg_core.flow.solvers import SolverStep
from cfg_core.utils.formatting import format_config_value

# The maxima of `distill.steps` and `distill.repeats`.
MAX_STUDENT_STEPS = 64
MAX_REPEAT_COUNT = 1000

_HIDDEN_SIZE = 64


class WeightEmbedding(nn.Module):
    """Adds MLP(w − 1, asinh w) to a time embedding of `size` values (Meng et al. 2023).

    asinh w resolves small weights as log w does, and is also defined for w <= 0. The last layer starts at zero, so that
    an untrained student equals its teacher. `use_guidance_weight` supplies w.

    Attributes:
        w: The weights of the current call, (N,) or (1,), or None between calls.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        # Tasks that run in threads build this module, so it must not draw from the global generator.
        self.hidden = nn.utils.skip_init(nn.Linear, 2, _HIDDEN_SIZE)
        self.output = nn.utils.skip_init(nn.Linear, _HIDDEN_SIZE, size)
        generator = create_generator("weight embedding")
        for parameter in self.hidden.parameters():
            nn.init.uniform_(parameter, -1, 1, generator)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.w: Tensor | None = None

    def forward(self, time_embedding: Tensor) -> Tensor:
        """Return `time_embedding`, (N, size), plus the embedding of `w`."""
        assert self.w is not None
        features = torch.stack([self.w - 1, self.w.asinh()], 1)
        return time_embedding + self.output(nn.functional.silu(self.hidden(features)))


@contextmanager
def use_guidance_weight(flow: Flow, w: Tensor) -> Iterator[None]:
    """Within the block, give the weights `w`, (N,) or (1,), to the network of `flow` if it has an input for them.

    They bypass the arguments of `velocity`, so the flows that wrap a network, such as `Prompted`, need no such input.
    """
    embeddings = [module for module in flow.get_network().modules() if isinstance(module, WeightEmbedding)]
    for embedding in embeddings:
        embedding.w = w
    try:
        yield
    finally:
        for embedding in embeddings:
            embedding.w = None


class DistilledGuidance(ClassifierFreeGuidance):
    """The guidance of a student: u = u(x|y, w), with one forward pass for each step.

    It is not registered, since it applies to no other model.

    Attributes:
        weight_range: The lowest and the highest w on which the student was trained.
    """

    weight_range: tuple[float, float]

    def __str__(self) -> str:
        """Return the display name, which omits `weight_range`."""
        return self.name

    def validate_weight(self, w: float) -> None:
        """Raise an `InputError` if `w` is outside `weight_range`, where the student's samples are untested."""
        low, high = self.weight_range
        if low <= w <= high:
            return
        trained_weights = f"at w={format_config_value(low)}"
        if low < high:
            trained_weights = f"from w={format_config_value(low)} to w={format_config_value(high)}"
        raise InputError(
            f"w={format_config_value(w)} is invalid, since this student was trained only {trained_weights}. "
            "Use such a w, or sample the teacher."
        )

    def get_required_branches(self, w: float) -> frozenset[Branch]:
        """Return the conditional branch, which is the only one at any `w`."""
        return self.conditional_branches

    def iter_steps(self, branches: Branches, w: GuidanceWeight, times: Sequence[float]) -> Iterator[SolverStep]:
        """Yield a step for each pair of consecutive `times`, whose field is the student's velocity at `w`."""
        for start, end in pairwise(times):
            yield SolverStep(partial(_compute_student_velocity, branches, w), start, end)


def _compute_student_velocity(branches: Branches, w: GuidanceWeight, x: Tensor, t: float) -> Tensor:
    """Return the velocity of the student `branches.model` for the samples `x`, (N, *shape), at time `t` and `w`."""
    weights = w.flatten() if isinstance(w, Tensor) else x.new_full([1], w)
    with use_guidance_weight(branches.model, weights):
        return branches.compute_conditional(x, t)


def build_student_sampler(step_count: int, weight_range: tuple[float, float]) -> Sampler:
    """Build the sampler of a student: `step_count` Euler steps on the linear path, for w in `weight_range`."""
    guidance = DistilledGuidance(name="distilled", weight_range=weight_range)
    return Sampler.from_mapping({"guidance": guidance, "solver": "euler", "steps": step_count, "grid": "linear"})
