"""The noise levels of EDM (Karras et al. 2022), as a schedule."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from cfg_core.flow.schedules import Schedule, ScheduleCoefficients


class EDM(Schedule):
    """σ(t) = (σ_max^(1/ρ) + t (σ_min^(1/ρ) − σ_max^(1/ρ)))^ρ, so equal steps in t visit EDM's noise levels.

    The solver's state is EDM's z + σε times α = 1/√(1 + σ²), so that it starts as standard normal noise. Loaded flows
    hold this schedule, so the names of the class and of its fields are hashed by `compute_fingerprint` and must not
    change.

    Attributes:
        sigma_max: The noise level at t = 0.
        sigma_min: The noise level at t = 1.
        rho: The exponent ρ. A larger value concentrates the steps at low noise levels.
    """

    sigma_max: float = Field(80.0, gt=0)
    sigma_min: float = Field(0.002, gt=0)
    rho: float = Field(7.0, gt=0)

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        """Raise a `ValueError` unless `sigma_min` is less than `sigma_max`."""
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min={self.sigma_min:g} must be less than sigma_max={self.sigma_max:g}")
        return self

    def _get_roots(self) -> tuple[float, float]:
        """Return σ_max^(1/ρ) and σ_min^(1/ρ)."""
        return self.sigma_max ** (1 / self.rho), self.sigma_min ** (1 / self.rho)

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = 1/√(1 + σ²), β = σα and their time derivatives, for the noise level σ at `t`."""
        start, end = self._get_roots()
        root = start + t * (end - start)
        sigma = root**self.rho
        d_sigma = self.rho * root ** (self.rho - 1) * (end - start)
        alpha = (1 + sigma**2).rsqrt()
        return ScheduleCoefficients(alpha, sigma * alpha, -sigma * d_sigma * alpha**3, d_sigma * alpha**3)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the t, clamped to [0, 1], at which the noise level σ is (1 − `linear_time`) / `linear_time`."""
        start, end = self._get_roots()
        sigma = (1 - linear_time) / linear_time
        return ((sigma ** (1 / self.rho) - start) / (end - start)).clamp(0, 1)
