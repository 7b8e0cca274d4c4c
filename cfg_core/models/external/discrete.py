"""Discrete diffusion noise schedules, and the parser of `model.schedule`."""

import math
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.schedules import Schedule, ScheduleCoefficients
from cfg_core.models.external.edm import EDM
from cfg_core.registry import SCHEDULES
from cfg_core.utils.base_config import ComponentConfig, Number
from cfg_core.utils.paths import expand_user

DDPM_SCHEDULES = ("ddpm_linear", "ddpm_scaled_linear", "ddpm_cosine")
CUSTOM_DDPM = "ddpm"
_DEFAULT_BETA_RANGES = {"ddpm_linear": (1e-4, 0.02), "ddpm_scaled_linear": (0.00085, 0.012)}
_DEFAULT_TIMESTEPS = 1000
_MIN_DEFAULT_BETA_TIMESTEPS = 25  # The linear betas are scaled by 1000 / timesteps, and must stay below 1.
_COSINE_OFFSET = 0.008
_MAX_COSINE_BETA = 0.999

# ẑ = (x − βε̂)/α amplifies the error in ε̂ by 1/α. DDPM's linear schedule ends at α = 0.0064, which is still stable.
# For a noise-predicting model, a schedule that ends below MIN_ALPHA is truncated at Stable Diffusion's final α, where x
# is still almost pure noise.
MIN_ALPHA = 0.006
TRUNCATION_ALPHA = 0.068


class Discrete(Schedule):
    """A continuous schedule that interpolates the T noise levels of a variance-preserving diffusion model.

    α = sin θ and β = cos θ, where the angle θ is piecewise linear in t. Time k/T is timestep T − 1 − k, and time 1 is
    clean data. Loaded flows hold this schedule, so the names of the class, of its field and of `_angles` are hashed by
    `compute_fingerprint` and must not change.

    Attributes:
        alphas_cumprod: α² at each timestep, from the least noisy to the noisiest.
    """

    max_time = 1 - 1e-3
    alphas_cumprod: tuple[float, ...]

    def __str__(self) -> str:
        return self.name

    @cached_property
    def _angles(self) -> tuple[float, ...]:
        """θ at the T + 1 knots, from noise to data."""
        angles = [math.asin(math.sqrt(alpha_squared)) for alpha_squared in reversed(self.alphas_cumprod)]
        return (*angles, math.pi / 2)

    def exactly_at(self, t: Tensor) -> ScheduleCoefficients:
        """Return α = sin θ, β = cos θ and their time derivatives at `t`, with θ interpolated between timesteps."""
        angles = t.new_tensor(self._angles)
        count = len(self.alphas_cumprod)
        # The offset assigns a time that was rounded to just below a knot to the segment that starts at the knot.
        knot = (t * count + 1e-3).long().clamp(0, count - 1)
        d_angle = (angles[knot + 1] - angles[knot]) * count
        angle = angles[knot] + d_angle * (t - knot.to(t.dtype) / count)

        alpha = angle.sin()
        beta = angle.cos().clamp_min(0)
        return ScheduleCoefficients(alpha, beta, d_angle * beta, -d_angle * alpha)

    def time_of(self, linear_time: Tensor) -> Tensor:
        """Return the t in [0, 1] at which α / (α + β) equals `linear_time`."""
        angles = linear_time.new_tensor(self._angles)
        count = len(self.alphas_cumprod)
        angle = torch.atan2(linear_time, 1 - linear_time)
        knot = (torch.searchsorted(angles, angle) - 1).clamp(0, count - 1)
        segment_fraction = (angle - angles[knot]) / (angles[knot + 1] - angles[knot])
        return ((knot + segment_fraction) / count).clamp(0, 1)


def _read_betas(value: Any) -> Any:
    """Return the numbers in the .npy or text file that the string `value` names. Return other values unchanged.

    The betas themselves, and not the path, are then hashed and stored. An unreadable file raises a `ValueError`.
    """
    if not isinstance(value, str):
        return value
    path = expand_user(value)
    try:
        if path.suffix == ".npy":
            return np.load(path).tolist()
        return [float(token) for token in re.findall(r"[^\s,\[\]]+", path.read_text("utf-8-sig"))]
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read {value} as a .npy file or a text file of numbers: {error}") from None


Beta = Annotated[Number, Field(gt=0, le=1)]


class DDPM(ComponentConfig):
    """The betas of DDPM (Ho et al. 2020), of Stable Diffusion, or of the cosine schedule (Nichol and Dhariwal 2021).

    The `name` is one of `DDPM_SCHEDULES`, in that order, or "ddpm" for custom `betas`.

    Attributes:
        timesteps: The number of timesteps.
        beta_start: The first beta of `ddpm_linear` or `ddpm_scaled_linear`, or None for the default.
        beta_end: The last beta of those schedules, or None for the default.
        betas: Every beta of the schedule "ddpm". The config may contain the path of a file instead.
    """

    timesteps: int = Field(_DEFAULT_TIMESTEPS, ge=2, le=100_000)
    beta_start: Beta | None = None
    beta_end: Beta | None = None
    betas: Annotated[tuple[Beta, ...] | None, BeforeValidator(_read_betas)] = None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        """Validate that `betas`, `beta_start`, `beta_end` and `timesteps` are consistent with `name` and each other."""
        if (self.name == CUSTOM_DDPM) != (self.betas is not None):
            raise ValueError(
                f"betas and the name {CUSTOM_DDPM} must be set together, as in {{name: ddpm, betas: betas.txt}}"
            )
        if (self.beta_start is None) != (self.beta_end is None):
            raise ValueError("set both beta_start and beta_end, or neither")
        if self.beta_start is not None and self.name not in _DEFAULT_BETA_RANGES:
            raise ValueError(f"beta_start and beta_end apply to {' and '.join(_DEFAULT_BETA_RANGES)}, not {self.name}")

        if self.betas is not None:
            self._validate_betas(self.betas)
        elif self.beta_start is None and self.timesteps < _MIN_DEFAULT_BETA_TIMESTEPS:
            raise ValueError(
                f"timesteps={self.timesteps} is too small for the default betas. "
                f"Set it to at least {_MIN_DEFAULT_BETA_TIMESTEPS}."
            )
        return self

    def _validate_betas(self, betas: tuple[float, ...]) -> None:
        """Raise a `ValueError` unless `betas` is a valid schedule whose length agrees with an explicit `timesteps`.

        It needs at least two values. Only the last may be 1, and the first must not exceed the last. A `timesteps` of
        `_DEFAULT_TIMESTEPS` is accepted with any length.
        """
        if len(betas) < 2 or 1 in betas[:-1]:
            raise ValueError("betas requires at least two values, of which only the last may be 1")
        if "timesteps" in self.model_fields_set and self.timesteps not in (len(betas), _DEFAULT_TIMESTEPS):
            raise ValueError(f"timesteps={self.timesteps} contradicts the {len(betas)} betas. Remove timesteps.")
        if betas[0] > betas[-1]:
            raise ValueError(
                f"betas decreases from {betas[0]:g} to {betas[-1]:g}. List the betas from the first timestep to the "
                "last, and not their cumulative alphas."
            )

    def __str__(self) -> str:
        """Return the schedule's display name, in which custom betas are summarized by their count and range."""
        if self.betas is None or self.label:
            return super().__str__()
        return f"{self.name}({len(self.betas)} betas from {self.betas[0]:g} to {self.betas[-1]:g})"

    @property
    def last_timestep(self) -> int:
        """The index of the noisiest timestep, T − 1."""
        timestep_count = self.timesteps if self.betas is None else len(self.betas)
        return timestep_count - 1

    def _compute_betas(self) -> Tensor:
        """Return the betas, (T,), in float64."""
        if self.betas is not None:
            return torch.tensor(self.betas, dtype=torch.float64)

        if self.name in _DEFAULT_BETA_RANGES:
            fractions = torch.linspace(0, 1, self.timesteps, dtype=torch.float64)
            default_start, default_end = _DEFAULT_BETA_RANGES[self.name]
            start = self.beta_start or default_start
            end = self.beta_end or default_end
            if self.name == "ddpm_scaled_linear":
                return (start**0.5 + (end**0.5 - start**0.5) * fractions) ** 2
            betas = start + (end - start) * fractions
            # ADM and DiT scale the default betas, so that any number of timesteps ends in noise.
            return betas if self.beta_start else betas * _DEFAULT_TIMESTEPS / self.timesteps

        times = torch.linspace(0, 1, self.timesteps + 1, dtype=torch.float64)
        alphas_cumprod = torch.cos((times + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2) ** 2
        return (1 - alphas_cumprod[1:] / alphas_cumprod[:-1]).clamp_max(_MAX_COSINE_BETA)

    @cache  # noqa: B019  (Few instances exist, and convention detection converts each of them many times.)
    def to_discrete(self, predicts_noise: bool) -> Discrete:
        """Return the continuous schedule that interpolates these noise levels. The result is cached.

        If `predicts_noise` and the last α is below `MIN_ALPHA`, the levels below `TRUNCATION_ALPHA` are omitted,
        because a noise prediction is unstable there.
        """
        alphas_cumprod = (1 - self._compute_betas()).cumprod(0)
        if predicts_noise and alphas_cumprod[-1] < MIN_ALPHA**2:
            alphas_cumprod = alphas_cumprod[alphas_cumprod >= TRUNCATION_ALPHA**2]
        return Discrete(name="discrete", alphas_cumprod=alphas_cumprod.tolist())


def parse_pretrained_schedule(value: Any) -> Schedule | DDPM:
    """Parse a value of `model.schedule`: a name, a mapping of `name` and options, or a `Schedule`.

    Raises:
        InputError: If the name is unknown or an option is invalid.
    """
    fields = {"name": value} if isinstance(value, str) else value
    if not isinstance(fields, Mapping) or "name" not in fields or fields["name"] in SCHEDULES:
        return SCHEDULES.build(value)

    name = fields["name"]
    if name == "edm":
        return EDM.from_mapping(fields)
    if name in (*DDPM_SCHEDULES, CUSTOM_DDPM):
        return DDPM.from_mapping(fields)
    valid_names = ", ".join([*SCHEDULES, *DDPM_SCHEDULES, CUSTOM_DDPM, "edm"])
    raise InputError(f"unknown schedule {name!r}. Choose from {valid_names}.")
