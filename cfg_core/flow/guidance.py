"""Guidance methods, which combine a base velocity and the conditional velocity under a guidance weight w.

To add a method, subclass `Guidance` in a new module, implement `combine_velocities`, and add one line to `GUIDANCE` in
`cfg_core/registry.py`.

Norms, inner products and standard deviations are per sample. Operations that are not affine in the velocities are
defined on the linear path, so that a method is equivalent on every schedule.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from cfg_core.flow.branches import Branches
from cfg_core.flow.model import Branch
from cfg_core.flow.schedules import Schedule, ScheduleCoefficients, reshape_per_sample
from cfg_core.flow.solvers import SolverStep, VelocityField
from cfg_core.utils.base_config import ComponentConfig, PositiveCount

# One guidance weight for the whole batch, or one for each sample as a tensor of shape (N, 1, ..., 1).
GuidanceWeight = float | Tensor

_MIN_DENOMINATOR = 1e-12
_MIN_BETA = 1e-6  # Keeps the conversion from a clean estimate to a velocity finite at t = 1.

# The function g in w(τ) = 1 + (w − 1) g(τ), where τ is the time on the linear path. Each g has mean 1 over [0, 1].
WEIGHT_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda tau: 1.0,
    "rising": lambda tau: 2 * tau,
    "falling": lambda tau: 2 * (1 - tau),
    "middle": lambda tau: 6 * tau * (1 - tau),
}


def _compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """Return ⟨a, b⟩ for each sample, (N, 1, ..., 1)."""
    return reshape_per_sample((a * b).flatten(1).sum(1), a)


def _compute_projection_coefficient(a: Tensor, direction: Tensor) -> Tensor:
    """Return ⟨a, direction⟩ / ‖direction‖² for each sample, (N, 1, ..., 1)."""
    squared_norm = _compute_inner_product(direction, direction)
    return _compute_inner_product(a, direction) / squared_norm.clamp_min(_MIN_DENOMINATOR)


def _compute_std(a: Tensor) -> Tensor:
    """Return the standard deviation of each sample's elements, (N, 1, ..., 1)."""
    return reshape_per_sample(a.flatten(1).std(1, correction=0), a)


def _rescale_velocity(guided: Tensor, conditional: Tensor, factor: float) -> Tensor:
    """Return guided · (φ std(conditional) / std(guided) + 1 − φ) for φ = `factor`, all on the linear path."""
    std_ratio = _compute_std(conditional) / _compute_std(guided).clamp_min(_MIN_DENOMINATOR)
    return guided * (factor * std_ratio + 1 - factor)


def _compute_zero_velocity(schedule: Schedule, x: Tensor, t: float) -> Tensor:
    """Return the velocity on `schedule` that corresponds to zero velocity on the linear path."""
    return schedule.at(t).from_linear(torch.zeros_like(x), x)


@dataclass
class GuidanceState:
    """The time grid, and a tensor that a guidance method passes from one solver step to the next.

    Attributes:
        times: The boundaries of all solver steps, on the schedule that the solver integrates.
        previous: The value from the last step that stored one, or None.
        current: The value for the next step. A solver may evaluate the field several times in a step, so a method
            sets it only if it is still None.
    """

    times: Sequence[float] = ()
    previous: Tensor | None = None
    current: Tensor | None = None


class Guidance(ComponentConfig):
    """Base class of guidance methods, with the options that they share.

    A method extrapolates from a base velocity, which is u(x|∅) by default, through the conditional velocity u(x|y).
    The `compute_*` methods take noisy samples `x`, (N, *shape), and return velocities of that shape.

    Attributes:
        base_branches: The branches that `compute_base` evaluates.
        conditional_branches: The branches that `compute_conditional` evaluates.
        is_affine: Whether u = (1 − w) base + w conditional, so that w = 0 requires only the base velocity.
        has_weight: Whether the result depends on w.
        is_conditional_at_one: Whether w = 1 gives the conditional velocity, so that it requires no base velocity.
        uses_step_times: Whether the result depends on the boundaries of the steps, which requires a fixed-step solver.
        uses_network: Whether user code accesses the network, so that only a dry run shows the forward pass count.
    """

    interval: tuple[NonNegativeFloat, NonNegativeFloat] | None = Field(
        None, description="The range `[low, high]` of noise levels β/α in which w applies. Outside it, w is 1."
    )
    rescale: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The strength, from 0 to 1, with which the guided velocity is rescaled to the conditional one's "
        "standard deviation.",
    )
    weight: Literal["constant", "rising", "falling", "middle"] = Field(
        "constant", description="How w varies over time: `constant`, `rising`, `falling` or `middle`."
    )
    channels: PositiveCount | None = Field(
        None,
        description="The number of leading channels that are guided. The others get the conditional velocity. The "
        "default is all.",
    )

    format_1_fields = "interval rescale weight"

    base_branches: ClassVar[frozenset[Branch]] = frozenset({Branch.UNCONDITIONAL})
    conditional_branches: ClassVar[frozenset[Branch]] = frozenset({Branch.CONDITIONAL})
    is_affine: ClassVar[bool] = True
    has_weight: ClassVar[bool] = True
    is_conditional_at_one: ClassVar[bool] = True
    uses_step_times: ClassVar[bool] = False
    uses_network: ClassVar[bool] = False

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        """Raise `ValueError` if `interval` is set and its lower bound is not below its upper bound."""
        if self.interval and self.interval[0] >= self.interval[1]:
            low, high = self.interval
            raise ValueError(
                f"interval=[{low:g}, {high:g}] is empty. Give the noise levels as [low, high] with low < high."
            )
        return self

    def combine_velocities(
        self,
        base: Tensor,
        conditional: Tensor,
        w: GuidanceWeight,
        x: Tensor,
        coefficients: ScheduleCoefficients,
        state: GuidanceState,
    ) -> Tensor:
        """Apply the method's formula. A subclass implements this, unless it overrides `apply_formula`.

        Args:
            base: The base velocity, (N, *shape).
            conditional: The conditional velocity, (N, *shape).
            w: The guidance weight, after the weight schedule has been applied.
            x: The noisy samples, (N, *shape).
            coefficients: The schedule's coefficients at the current time.
            state: The value that the method passes from step to step, if it has one.

        Returns:
            The guided velocity, (N, *shape), before `rescale` is applied.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement combine_velocities or apply_formula.")

    def apply_formula(
        self, branches: Branches, w: GuidanceWeight, state: GuidanceState, x: Tensor, t: float
    ) -> tuple[Tensor, Tensor | None]:
        """Return the guided velocity before `rescale` and `channels`, and the conditional one if it was evaluated."""
        base, conditional = self.compute_pair(branches, x, t)
        return self.combine_velocities(base, conditional, w, x, branches.schedule.at(t), state), conditional

    def compute_step_weights(
        self, schedule: Schedule, w: GuidanceWeight, times: Sequence[float]
    ) -> list[GuidanceWeight]:
        """Return the weight of each step between consecutive `times` on `schedule`, which by default is `w`."""
        return [w] * (len(times) - 1)

    def compute_base(self, branches: Branches, x: Tensor, t: float) -> Tensor:
        """Return the velocity that the method extrapolates from: by default u(x|∅), or that of the negative labels."""
        return branches.compute_unconditional(x, t)

    def compute_conditional(self, branches: Branches, x: Tensor, t: float) -> Tensor:
        """Return the conditional velocity."""
        return branches.compute_conditional(x, t)

    def compute_pair(self, branches: Branches, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return the base and the conditional velocity, with as few network calls as possible."""
        return branches.compute_pair(x, t)

    @property
    def per_step_option(self) -> str | None:
        """The name of an enabled option that requires a fixed-step solver, or None."""
        return None

    @property
    def has_singular_end(self) -> bool:
        """Whether the guided field is singular at t = 1, so that a solver must not evaluate it there."""
        return False

    def count_zero_velocity_steps(self, step_count: int) -> int:
        """Return how many initial steps out of `step_count` have zero velocity on the linear path."""
        return 0

    def validate_weight(self, w: float) -> None:
        """Raise an `InputError` if the method is undefined at `w`. By default it is defined at every finite weight."""

    def get_required_branches(self, w: float) -> frozenset[Branch]:
        """Return the branches that sampling at the weight `w` evaluates."""
        if w == 1 and self.is_conditional_at_one:
            return self.conditional_branches
        if self._is_base_only(w) and self.interval is None and self.weight == "constant":
            return self.base_branches
        return self.base_branches | self.conditional_branches

    def is_unguided(self, w: float) -> bool:
        """Return True if sampling at the weight `w` uses only the main model's u(x|y), unmodified, in every step."""
        return self.get_required_branches(w) == {Branch.CONDITIONAL} and self.count_zero_velocity_steps(1) == 0

    def get_switch_times(self, schedule: Schedule) -> list[float]:
        """Return the times on `schedule` of the ends of `interval`, at which the guided field is discontinuous.

        The list is empty if there is no interval.
        """
        noise_levels = torch.tensor(self.interval or (), dtype=torch.float64)
        return schedule.time_of(1 / (1 + noise_levels)).tolist()

    def is_step_guided(self, schedule: Schedule, start: float, end: float) -> bool:
        """Return True if w applies to the step from time `start` to `end` on `schedule`.

        It does if there is no `interval`, or if the noise level at the step's midpoint lies within it.
        """
        if not self.interval:
            return True
        low, high = self.interval
        return low <= float(schedule.at((start + end) / 2).noise_level) <= high

    def can_batch_weight(self, w: float) -> bool:
        """Return True if `w` can share a batch with other weights, as one element of a tensor of weights.

        That requires the constant weight schedule. The weights 0 and 1 cannot, because they skip one branch.
        """
        return self.weight == "constant" and w not in (0, 1)

    def iter_steps(self, branches: Branches, w: GuidanceWeight, times: Sequence[float]) -> Iterator[SolverStep]:
        """Yield the solver steps with their guided velocity fields.

        The first `count_zero_velocity_steps` steps have zero velocity on the linear path. Other steps outside
        `interval` have the conditional velocity.

        Args:
            branches: The networks and labels of the batch.
            w: The guidance weight.
            times: The increasing step boundaries, from 0 to 1.

        Yields:
            One step for each pair of consecutive `times`. Integrate it before requesting the next one, which reads
            the `GuidanceState` that this one writes.
        """
        zero_step_count = self.count_zero_velocity_steps(len(times) - 1)
        step_weights = self.compute_step_weights(branches.schedule, w, times)
        state = GuidanceState(times)
        field: VelocityField
        for step_index, (start, end) in enumerate(pairwise(times)):
            if state.current is not None:
                state = GuidanceState(times, previous=state.current)

            if step_index < zero_step_count:
                field = partial(_compute_zero_velocity, branches.schedule)
            elif self.is_step_guided(branches.schedule, start, end):
                field = partial(self._compute_guided_velocity, branches, step_weights[step_index], state)
            else:
                field = partial(self.compute_conditional, branches)
            yield SolverStep(field, start, end)

    def _is_base_only(self, w: float) -> bool:
        """Return True if the guided velocity at `w` is the base velocity: w = 0, affine, no `rescale` or `channels`."""
        return w == 0 and self.is_affine and not self.rescale and self.channels is None

    def _compute_guided_velocity(
        self, branches: Branches, w: GuidanceWeight, state: GuidanceState, x: Tensor, t: float
    ) -> Tensor:
        """Return the guided velocity at `x` and `t`, after the weight schedule, formula, `rescale` and `channels`.

        If the scheduled weight reduces the result to the conditional or the base velocity, only that one is evaluated.
        """
        coefficients = branches.schedule.at(t)
        weight_factor = WEIGHT_SCHEDULES[self.weight](float(coefficients.linear_time))
        if weight_factor == 0:
            w = 1.0
        elif weight_factor != 1 or not isinstance(w, Tensor):  # At a factor of 1, this would only round a tensor.
            w = 1 + (w - 1) * weight_factor

        if not isinstance(w, Tensor):
            if w == 1 and self.is_conditional_at_one:
                return self.compute_conditional(branches, x, t)
            if self._is_base_only(w):
                return self.compute_base(branches, x, t)

        guided, conditional = self.apply_formula(branches, w, state, x, t)
        if not self.rescale and self.channels is None:
            return guided

        if conditional is None:
            conditional = self.compute_conditional(branches, x, t)
        if self.rescale:
            linear_guided = coefficients.to_linear(guided, x)
            linear_conditional = coefficients.to_linear(conditional, x)
            guided = coefficients.from_linear(_rescale_velocity(linear_guided, linear_conditional, self.rescale), x)
        if self.channels is not None:
            guided = torch.cat([guided[:, : self.channels], conditional[:, self.channels :]], 1)
        return guided


class ClassifierFreeGuidance(Guidance):
    """Classifier-free guidance (CFG): u = u(x|∅) + w (u(x|y) − u(x|∅)).

    u(x|∅) is the model's velocity for the null label. This w equals `guidance_scale` in diffusers.

    Ho and Salimans 2022, "Classifier-Free Diffusion Guidance" (arXiv 2207.12598). The paper's weight is w − 1.
    """

    def combine_velocities(
        self,
        base: Tensor,
        conditional: Tensor,
        w: GuidanceWeight,
        x: Tensor,
        coefficients: ScheduleCoefficients,
        state: GuidanceState,
    ) -> Tensor:
        """Return base + w (conditional − base)."""
        # The formula of classifier-free guidance, base + w * (conditional - base), in one kernel.
        return base.lerp(conditional, w)


class VanillaGuidance(ClassifierFreeGuidance):
    """Conditional sampling without extrapolation: u = u(x|y), which is CFG at w = 1. It requires no null label."""

    has_weight = False

    @model_validator(mode="after")
    def _validate_no_weight_options(self) -> Self:
        """Raise `ValueError` if `interval`, `rescale`, `weight` or `channels` differs from its default."""
        if self.interval or self.rescale or self.weight != "constant" or self.channels:
            raise ValueError(
                f"{self} is invalid: vanilla guidance has no weight for interval, rescale, weight or channels to "
                "modify. Remove these options, or use cfg."
            )
        return self


class ClassifierGuidance(ClassifierFreeGuidance):
    """Classifier guidance: u = u(x|∅) + w a_t ∇ log p_t(y|x), with the score factor a_t = β²α̇/α − ββ̇.

    It is CFG with the conditional velocity u(x|∅) + a_t ∇ log p_t(y|x), which a noise-aware classifier provides.

    Dhariwal and Nichol 2021 (arXiv 2105.05233).
    """

    conditional_branches = frozenset({Branch.UNCONDITIONAL, Branch.CLASSIFIER})

    def compute_conditional(self, branches: Branches, x: Tensor, t: float) -> Tensor:
        """Return u(x|∅) + a_t ∇ log p_t(y|x), the conditional velocity that the classifier implies."""
        _, conditional = self.compute_pair(branches, x, t)
        return conditional

    def compute_pair(self, branches: Branches, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return u(x|∅) as the base, and u(x|∅) + a_t ∇ log p_t(y|x) as the conditional velocity."""
        base = branches.compute_unconditional(x, t)
        return base, base + branches.compute_classifier_term(x, t)


class Autoguidance(ClassifierFreeGuidance):
    """Autoguidance: u = u_weak(x|y) + w (u(x|y) − u_weak(x|y)), which is CFG with a weaker model as the base.

    Karras et al. 2024. A study trains the weak model itself.
    """

    weak_steps: float = Field(
        0.25, gt=0, le=1, description="The weak model's training steps, as a fraction of the main model's."
    )
    weak_width: float = Field(1.0, gt=0, le=1, description="The weak model's width, as a fraction of the main model's.")

    format_1_fields = "weak_steps weak_width"

    base_branches = frozenset({Branch.WEAK})

    @model_validator(mode="after")
    def _validate_weak_model(self) -> Self:
        """Raise `ValueError` if `weak_steps` and `weak_width` are both 1, which makes the two models identical."""
        if self.weak_steps == self.weak_width == 1:
            raise ValueError(
                "weak_steps=1 and weak_width=1 make the weak model identical to the main model. "
                "Set weak_steps or weak_width below 1."
            )
        return self

    def compute_base(self, branches: Branches, x: Tensor, t: float) -> Tensor:
        """Return the weak model's conditional velocity u_weak(x|y)."""
        return branches.compute_weak(x, t)

    def compute_pair(self, branches: Branches, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return the conditional velocities of the weak model and of the main model, in that order."""
        return branches.compute_weak(x, t), branches.compute_conditional(x, t)


class CFGZeroStar(Guidance):
    """CFG-Zero*: u = (1 − w) s u(x|∅) + w u(x|y), with s = ⟨u(x|y), u(x|∅)⟩ / ‖u(x|∅)‖² on the linear path.

    Fan et al. 2025.
    """

    zero_init: float = Field(
        0.0,
        ge=0,
        le=0.5,
        description="The fraction of initial solver steps that use a velocity of 0. The number of steps is rounded up.",
    )

    format_1_fields = "zero_init"

    is_affine = False

    @property
    def per_step_option(self) -> str | None:
        """The name "zero_init" if that option is nonzero, since it requires a fixed-step solver, or else None."""
        return "zero_init" if self.zero_init else None

    def count_zero_velocity_steps(self, step_count: int) -> int:
        """Return ceil(`zero_init` · `step_count`), the number of initial steps with u = 0 on the linear path."""
        # Without the rounding, 0.28 * 25 = 7.000000000000001 would give 8 steps.
        return math.ceil(round(self.zero_init * step_count, 9))

    def combine_velocities(
        self,
        base: Tensor,
        conditional: Tensor,
        w: GuidanceWeight,
        x: Tensor,
        coefficients: ScheduleCoefficients,
        state: GuidanceState,
    ) -> Tensor:
        """Return CFG on the linear path, with `base` replaced by the projection of `conditional` onto it."""
        base = coefficients.to_linear(base, x)
        conditional = coefficients.to_linear(conditional, x)
        scaled_base = _compute_projection_coefficient(conditional, base) * base
        return coefficients.from_linear(scaled_base.lerp(conditional, w), x)


class AdaptiveProjectedGuidance(Guidance):
    """Adaptive projected guidance (APG), which acts on the conditional and unconditional clean estimates ẑ_c and ẑ_∅.

        m ← (ẑ_c − ẑ_∅) + momentum · m
        d = m · min(1, radius / ‖m‖)
        ẑ = ẑ_c + (w − 1) (d⊥ + eta · d∥)

    d∥ and d⊥ are the components of d parallel and orthogonal to ẑ_c. The buffer m is updated once per solver step.

    Sadat et al. 2024.
    """

    eta: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The weight of the update's component that is parallel to the conditional estimate.",
    )
    momentum: float = Field(-0.5, gt=-1, lt=1, description="The coefficient of the previous step's update.")
    radius: float | None = Field(
        None, gt=0, description="The maximum norm of the update. By default, it is not clipped."
    )

    format_1_fields = "eta momentum radius"

    is_affine = False

    @property
    def per_step_option(self) -> str | None:
        """The name "momentum" if that option is nonzero, since it requires a fixed-step solver, or else None."""
        return "momentum" if self.momentum else None

    @property
    def has_singular_end(self) -> bool:
        """Whether the guided field diverges at t = 1, which it does if `momentum` is nonzero."""
        # With momentum, the change in ẑ does not vanish as β → 0, so the velocity, which divides it by β, diverges.
        return bool(self.momentum)

    def combine_velocities(
        self,
        base: Tensor,
        conditional: Tensor,
        w: GuidanceWeight,
        x: Tensor,
        coefficients: ScheduleCoefficients,
        state: GuidanceState,
    ) -> Tensor:
        """Return the velocity of the guided clean estimate ẑ that the class's formula defines.

        The first call in each solver step also saves the momentum buffer m to `state.current`.
        """
        # At a fixed x, a velocity difference Δu changes the clean estimate by Δẑ = Δu β / (α̇β − αβ̇).
        velocity_to_clean = coefficients.beta.clamp_min(_MIN_BETA) / coefficients.determinant
        update = (conditional - base) * velocity_to_clean

        if state.previous is not None:
            update = update + self.momentum * state.previous
        if state.current is None:
            state.current = update

        if self.radius:
            update_norm = _compute_inner_product(update, update).sqrt()
            update = update * (self.radius / update_norm.clamp_min(self.radius))

        clean = coefficients.predict_clean(conditional, x)
        update = update - (1 - self.eta) * _compute_projection_coefficient(update, clean) * clean
        return conditional + (w - 1) * update / velocity_to_clean
