"""ODE and SDE solvers that integrate a velocity field from t = 0 to t = 1, independently of guidance."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor

from cfg_core.flow.schedules import Schedule
from cfg_core.registry import SOLVERS
from cfg_core.utils.base_config import ComponentConfig

# Maps samples x, (N, *shape), and a time t to the velocity u(x, t), (N, *shape).
VelocityField = Callable[[Tensor, float], Tensor]


class SolverStep(NamedTuple):
    """The time interval from `start` to `end`, and the velocity `field` that applies within it."""

    field: VelocityField
    start: float
    end: float


class SolverContext(NamedTuple):
    """The inputs of a solver other than the velocity fields.

    Attributes:
        schedule: The schedule on which the velocity fields are defined.
        has_singular_end: Whether the field is singular at t = 1, and so must not be evaluated there.
        draw_noise: Maps a step index to independent standard normal noise, (N, *shape).
    """

    schedule: Schedule
    has_singular_end: bool
    draw_noise: Callable[[int], Tensor]


class Solver(ComponentConfig):
    """Base class of solvers. In their formulas, a step goes from t to t + h.

    Attributes:
        order: The order of convergence of a fixed-step ODE solver, or None for any other solver.
        adaptive: Whether the solver chooses its step sizes itself.
    """

    order: ClassVar[int | None] = None
    adaptive: ClassVar[bool] = False

    @property
    def stage_count(self) -> int:
        """The number of field evaluations in one fixed step."""
        return 1

    @abstractmethod
    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Integrate `x` over `steps`.

        Args:
            x: The initial noise, (N, *shape).
            steps: Consecutive intervals that cover [0, 1]. Finish each step before requesting the next one, because
                guidance methods pass state from step to step.
            context: The schedule and the source of noise.

        Returns:
            The samples at t = 1, (N, *shape).
        """


class ButcherTableau(NamedTuple):
    """The coefficients of an explicit Runge-Kutta method.

        k_1 = u(x, t)
        k_i = u(x + h Σ_j a_ij k_j, t + h Σ_j a_ij),  for j < i
        x ← x + h Σ_i b_i k_i

    Attributes:
        a: The row (a_i1, a_i2, ...) for each stage i after the first.
        b: The weight of each stage in the update.
    """

    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]

    def integrate_step(self, x: Tensor, step: SolverStep) -> Tensor:
        """Advance `x`, (N, *shape), from `step.start` to `step.end`."""
        h = step.end - step.start
        slopes = [step.field(x, step.start)]
        for row in self.a:
            stage_x = _add_weighted_slopes(x, h, row, slopes)
            slopes.append(step.field(stage_x, step.start + h * sum(row)))
        return _add_weighted_slopes(x, h, self.b, slopes)


def _add_weighted_slopes(x: Tensor, h: float, weights: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    """Return x + h Σ_i weights[i] slopes[i], skipping the terms of weight 0."""
    for weight, slope in zip(weights, slopes, strict=True):
        if weight:
            x = x.add(slope, alpha=h * weight)
    return x


class RungeKutta(Solver):
    """Base class of explicit fixed-step Runge-Kutta solvers.

    Attributes:
        tableau: The method's coefficients.
        open_tableau: A method that does not evaluate the field at the end of its step, or None if `tableau` does not
            either. It takes the last step if the field is singular at t = 1. It may be one order lower, because the
            error of a single step does not lower the global order.
    """

    tableau: ClassVar[ButcherTableau]
    open_tableau: ClassVar[ButcherTableau | None] = None

    @property
    def stage_count(self) -> int:
        """The number of field evaluations in one step of `tableau`. A step of `open_tableau` may use fewer."""
        return len(self.tableau.b)

    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Advance `x` over `steps` with `tableau`.

        If the field is singular at t = 1 and the solver has an `open_tableau`, the last step uses that instead.
        """
        for step in steps:
            if self.open_tableau is not None and context.has_singular_end and step.end == 1:
                x = self.open_tableau.integrate_step(x, step)
            else:
                x = self.tableau.integrate_step(x, step)
        return x


class Euler(RungeKutta):
    """The explicit Euler method: x ← x + h u(x, t)."""

    order = 1
    tableau = ButcherTableau(a=(), b=(1,))


class Midpoint(RungeKutta):
    """The explicit midpoint method: x ← x + h u(x + (h/2) u(x, t), t + h/2)."""

    order = 2
    tableau = ButcherTableau(a=((1 / 2,),), b=(0, 1))


class Heun(RungeKutta):
    """Heun's method: x ← x + (h/2) (k_1 + k_2), with k_1 = u(x, t) and k_2 = u(x + h k_1, t + h)."""

    order = 2
    tableau = ButcherTableau(a=((1,),), b=(1 / 2, 1 / 2))
    open_tableau = Midpoint.tableau


class RK4(RungeKutta):
    """The classical fourth-order Runge-Kutta method: x ← x + (h/6) (k_1 + 2 k_2 + 2 k_3 + k_4).

    The slopes are evaluated at t, t + h/2, t + h/2 and t + h. Heun's third-order method takes a singular last step.
    """

    order = 4
    tableau = ButcherTableau(a=((1 / 2,), (0, 1 / 2), (0, 0, 1)), b=(1 / 6, 1 / 3, 1 / 3, 1 / 6))
    open_tableau = ButcherTableau(a=((1 / 3,), (0, 2 / 3)), b=(1 / 4, 0, 3 / 4))


class AdamsBashforth(Solver):
    """The two-step Adams-Bashforth method for variable step sizes, with one field evaluation per step.

        x ← x + h (u_n + h / (2 h_previous) (u_n − u_previous))

    u_n is the velocity at the start of the step. The first step is an Euler step.
    """

    order = 2

    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Advance `x` over `steps`: the first with Euler's method, and the others with the class's two-step formula."""
        previous_slope: Tensor | None = None
        previous_start = 0.0
        for step in steps:
            h = step.end - step.start
            slope = step.field(x, step.start)
            if previous_slope is None:
                mean_slope = slope
            else:
                mean_slope = slope.lerp(previous_slope, -h / (step.start - previous_start) / 2)
            x = x.add(mean_slope, alpha=h)
            previous_slope = slope
            previous_start = step.start
        return x


def _compute_max_sample_rms(error: Tensor) -> Tensor:
    """Return the largest per-sample RMS of `error`, (N, *shape), so that every sample meets the tolerance."""
    return error.flatten(1).square().mean(1).max().sqrt()


class DormandPrince(Solver):
    """The adaptive Dormand-Prince 5(4) method, as torchdiffeq implements it.

    All samples of a batch share one step size, which the sample with the largest error estimate determines.
    """

    adaptive = True
    tolerance: float = Field(1e-4, gt=0, le=0.1, description="The relative and absolute tolerance of the local error.")

    format_1_fields = "tolerance"

    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Advance `x` over each of `steps` with a separate adaptive solve. A non-finite velocity makes it all NaN."""
        for step in steps:
            x = self._integrate_interval(x, step)
        return x

    def _integrate_interval(self, x: Tensor, step: SolverStep) -> Tensor:
        """Advance `x` from `step.start` to `step.end` with adaptive step sizes, never evaluating beyond `step.end`.

        If any velocity is not finite, the whole result is NaN.
        """
        from torchdiffeq import odeint

        def evaluate_field(t: Tensor, x: Tensor) -> Tensor:
            u = step.field(x, min(float(t), step.end))
            if not u.isfinite().all():
                raise FloatingPointError
            return u

        times = torch.tensor([step.start, step.end], dtype=torch.float64, device=x.device)
        options = {"step_t": times[1:], "norm": _compute_max_sample_rms}
        try:
            return odeint(evaluate_field, x, times, rtol=self.tolerance, atol=self.tolerance, options=options)[-1]
        except FloatingPointError:
            # The fixed-step solvers also return NaN for a field that diverges.
            return torch.full_like(x, torch.nan)


class DDIM(Solver):
    """The deterministic DDIM sampler: x ← α(t + h) ẑ + β(t + h) ε̂, with ẑ and ε̂ estimated at time t.

    On the linear schedule it equals the Euler method.
    """

    order: ClassVar[int | None] = 1

    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Advance `x` over `steps`. Each step estimates ẑ and ε̂ at its start, and recombines them at its end.

        A subclass may mix new noise into ε̂, in `_compute_next_noise`.
        """
        for step_index, step in enumerate(steps):
            u = step.field(x, step.start)
            start_coefficients = context.schedule.at(step.start)
            end_coefficients = context.schedule.exactly_at(torch.tensor(step.end, dtype=torch.float64))
            noise = self._compute_next_noise(
                predicted_noise=start_coefficients.predict_noise(u, x),
                noise_level_ratio=end_coefficients.noise_level / start_coefficients.noise_level,
                draw_noise=partial(context.draw_noise, step_index),
            )
            x = end_coefficients.add_noise(start_coefficients.predict_clean(u, x), noise)
        return x

    def _compute_next_noise(
        self, predicted_noise: Tensor, noise_level_ratio: Tensor, draw_noise: Callable[[], Tensor]
    ) -> Tensor:
        """Return the noise component of x at the end of the step, which for DDIM is the unchanged ε̂."""
        return predicted_noise


class SDESolver(DDIM):
    """A solver of the SDE dX = [u + (σ²/2) ∇ log p_t(X)] dt + σ dW, with σ² = 2 · noise · a_t.

    The score factor a_t diverges at t = 0, so each step solves the SDE exactly for a constant ẑ:

        x ← α(t + h) ẑ + β(t + h) (r ε̂ + √(1 − r²) ξ)

    where ξ is new standard normal noise and r = (noise level at t + h / noise level at t)^noise.
    """

    order = None
    noise: float = Field(
        1.0, ge=0, description="The strength of the diffusion term. 1 gives DDPM (Ho et al. 2020), and 0 gives DDIM."
    )

    format_1_fields = "noise"

    def _compute_next_noise(
        self, predicted_noise: Tensor, noise_level_ratio: Tensor, draw_noise: Callable[[], Tensor]
    ) -> Tensor:
        """Return the noise at the step's end, r ε̂ + √(1 − r²) ξ, where r = `noise_level_ratio` ** `noise`.

        ε̂ is `predicted_noise`, and ξ is new noise from `draw_noise`. The ratio is the noise level at the step's end
        divided by that at its start.
        """
        correlation = noise_level_ratio**self.noise
        return correlation * predicted_noise + (1 - correlation**2).sqrt() * draw_noise()


# The type of a pydantic field that accepts a solver's name, a mapping of `name` and options, or an instance.
AnySolver = Annotated[SerializeAsAny[Solver], BeforeValidator(SOLVERS.build)]
