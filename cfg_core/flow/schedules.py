"""Noise schedules: Gaussian probability paths x = α(t) z + β(t) ε from noise ε at t = 0 to data z at t = 1.

Cache keys of user callables include the class, method and field names of any schedule that they hold. Do not rename
them.
"""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor

from cfg_core.registry import SCHEDULES
from cfg_core.utils.base_config import ComponentConfig


def reshape_per_sample(values: Tensor, x: Tensor) -> Tensor:
    """Reshape `values`, (N,), to (N, 1, ..., 1), so that it broadcasts against the batch `x`, (N, *shape)."""
    singleton_dims = (1,) * (x.ndim - 1)
    return values.reshape(-1, *singleton_dims)


class ScheduleCoefficients(NamedTuple):
    """The coefficients of a schedule at a time t, and the conversions between velocity, data and noise.

    Every path is the linear path, scaled by α + β and evaluated at time τ = α / (α + β). All tensor arguments of the
    methods have shape (N, *shape), as do the results. The coefficients must broadcast against that shape.

    Attributes:
        alpha: α(t), the coefficient of the clean sample z.
        beta: β(t), the coefficient of the noise ε.
        d_alpha: α̇(t), the time derivative of α.
        d_beta: β̇(t), the time derivative of β.
    """

    alpha: Tensor
    beta: Tensor
    d_alpha: Tensor
    d_beta: Tensor

    @property
    def determinant(self) -> Tensor:
        """α̇β − αβ̇, the determinant of the linear map from (z, ε) to (u, x)."""
        return self.d_alpha * self.beta - self.alpha * self.d_beta

    @property
    def scale(self) -> Tensor:
        """α + β, the ratio of x on this path to x on the linear path at the same noise level."""
        return self.alpha + self.beta

    @property
    def linear_time(self) -> Tensor:
        """τ = α / (α + β), the time at which the linear path has the same noise level."""
        return self.alpha / self.scale

    @property
    def noise_level(self) -> Tensor:
        """β / α, the noise-to-signal ratio, which EDM calls σ."""
        return self.beta / self.alpha

    @property
    def score_factor(self) -> Tensor:
        """a_t = β²α̇/α − ββ̇, the coefficient of the score in u = a_t ∇ log p_t(x) + (α̇/α) x. It diverges at t = 0."""
        return self.determinant * self.noise_level

    def add_noise(self, clean: Tensor, noise: Tensor) -> Tensor:
        """Return the noisy sample x = α z + β ε for z = `clean` and ε = `noise`."""
        return self.alpha * clean + self.beta * noise

    def compute_velocity(self, clean: Tensor, noise: Tensor) -> Tensor:
        """Return the velocity u = α̇ z + β̇ ε for z = `clean` and ε = `noise`."""
        return self.d_alpha * clean + self.d_beta * noise

    def predict_clean(self, u: Tensor, x: Tensor) -> Tensor:
        """Return the clean estimate ẑ = (β u − β̇ x) / (α̇β − αβ̇) for the velocity `u` at `x`."""
        return (self.beta * u - self.d_beta * x) / self.determinant

    def predict_noise(self, u: Tensor, x: Tensor) -> Tensor:
        """Return the noise estimate ε̂ = (α̇ x − α u) / (α̇β − αβ̇) for the velocity `u` at `x`."""
        return (self.d_alpha * x - self.alpha * u) / self.determinant

    def to_linear(self, u: Tensor, x: Tensor) -> Tensor:
        """Convert this path's velocity `u` at `x` to the linear path's velocity, ẑ − ε̂."""
        return (self.scale * u - (self.d_alpha + self.d_beta) * x) / self.determinant

    def from_linear(self, u: Tensor, x: Tensor) -> Tensor:
        """Convert the linear path's velocity `u` to this path's velocity. `x` is on this path, as in `to_linear`."""
        return (self.determinant / self.scale * u).add_((self.d_alpha + self.d_beta) / self.scale * x)


class Schedule(ComponentConfig):
    """Base class of noise schedules, which define α(t) and β(t).

    Attributes:
        min_time: The lower bound to which `at` clamps t. It is above 0 if the conversions are singular at t = 0.
        max_time: The upper bound to which `at` clamps t. It is below 1 if the conversions are singular at t = 1.
    """

    min_time: ClassVar[float] = 0.0
    max_time: ClassVar[float] = 1.0

    @abstractmethod
    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return the coefficients at `t` without clamping it. They have the shape of `t`."""

    @abstractmethod
    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the time at which this path has the noise level that the linear path has at `linear_time`."""

    def at(self, t: Tensor | float) -> ScheduleCoefficients:
        """Return the coefficients at `t`, after clamping `t` to [`min_time`, `max_time`].

        Args:
            t: A tensor of any shape, or a float, which is converted to a float64 scalar on the CPU.
        """
        time = t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64)
        return self.exactly_at(time.clamp(self.min_time, self.max_time))


class Linear(Schedule):
    """The linear schedule of rectified flow: α = t, β = 1 − t."""

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = t, β = 1 − t and their derivatives."""
        ones = torch.ones_like(t)
        return ScheduleCoefficients(alpha=t, beta=1 - t, d_alpha=ones, d_beta=-ones)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return `linear_time` unchanged, since this is the linear path."""
        return linear_time


class Cosine(Schedule):
    """The variance-preserving cosine schedule: α = sin(πt/2), β = cos(πt/2)."""

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = sin(πt/2), β = cos(πt/2) and their derivatives."""
        frequency = math.pi / 2
        alpha = torch.sin(frequency * t)
        beta = torch.sin(frequency * (1 - t))  # In float32, cos(π/2) would round to a negative β.
        return ScheduleCoefficients(alpha=alpha, beta=beta, d_alpha=frequency * beta, d_beta=-frequency * alpha)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the time (2/π) atan(τ / (1 − τ)), which has the linear path's noise level at τ = `linear_time`."""
        return torch.atan2(linear_time, 1 - linear_time) * 2 / math.pi


class Polynomial(Schedule):
    """The polynomial schedule: α = tⁿ, β = 1 − tⁿ. For n > 1, both derivatives vanish at t = 0."""

    min_time = 1e-4
    n: float = Field(2.0, ge=1, le=6, description="The exponent.")

    format_1_fields = "n"

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = tⁿ, β = 1 − tⁿ and their derivatives, without clamping `t`."""
        alpha = t**self.n
        d_alpha = self.n * t ** (self.n - 1)
        return ScheduleCoefficients(alpha=alpha, beta=1 - alpha, d_alpha=d_alpha, d_beta=-d_alpha)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the time τ^(1/n), which has the linear path's noise level at τ = `linear_time`."""
        return linear_time ** (1 / self.n)


class LinearVP(Schedule):
    """The linear variance-preserving schedule: α = t, β = √(1 − t²). β̇ is infinite at t = 1."""

    max_time = 1 - 1e-4

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = t, β = √(1 − t²) and their derivatives, without clamping `t`."""
        beta = ((1 - t) * (1 + t)).sqrt()
        return ScheduleCoefficients(alpha=t, beta=beta, d_alpha=torch.ones_like(t), d_beta=-t / beta)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the time τ / √(τ² + (1 − τ)²), which has the linear path's noise level at τ = `linear_time`."""
        return linear_time / torch.hypot(linear_time, 1 - linear_time)


# The type of a pydantic field that accepts a schedule's name, a mapping of `name` and options, or an instance.
AnySchedule = Annotated[SerializeAsAny[Schedule], BeforeValidator(SCHEDULES.build)]
