"""The range of a hyperparameter, and its two notations in a config: `{range:}` and `{search:}`."""

import math
from abc import abstractmethod
from typing import ClassVar, Self

from pydantic import model_validator

from cfg_core.utils.base_config import BaseConfig, Number
from cfg_core.utils.formatting import format_config_value

_SIGNIFICANT_DIGIT_COUNT = 3


class ParameterRange(BaseConfig):
    """A closed interval of values, on a linear or a log scale.

    This class has all of the behaviour. A subclass only declares the keys of one notation, which stored studies
    contain and hash, and derives the parameters `is_log` and `is_integer` from them.

    Attributes:
        bounds_key: The config key whose value is `[low, high]`.
    """

    bounds_key: ClassVar[str]

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        return getattr(self, self.bounds_key)

    @property
    @abstractmethod
    def is_log(self) -> bool:
        """Whether values are spaced on a log scale."""

    @property
    def is_integer(self) -> bool:
        """Whether `get_value` returns integers."""
        return False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        """Raise `ValueError` unless the bounds are increasing and, on a log scale, positive."""
        low, high = self.bounds
        key = self.bounds_key
        if low >= high:
            raise ValueError(
                f"{key} is [lowest, highest], but got {format_config_value(self.bounds)}. Give two increasing values."
            )
        if self.is_log and low <= 0:
            raise ValueError(
                f"{key} must lie above 0 on a log scale, but got {format_config_value(self.bounds)}. "
                "Raise the lower bound, or set log to false."
            )
        return self

    def get_value(self, fraction: float) -> float:
        """Return the rounded value at `fraction` of the range, where 0 is the lower bound and 1 the upper bound."""
        low, high = self.bounds
        value = low * (high / low) ** fraction if self.is_log else low + fraction * (high - low)
        value = self.round_value(value)
        return round(value) if self.is_integer else value

    def get_fraction(self, value: float) -> float:
        """Return the fraction of the range at which `value` lies. This inverts `get_value`, apart from rounding."""
        low, high = self.bounds
        if self.is_log:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    def round_value(self, value: float) -> float:
        """Round `value` so that it is short enough to type, and clamp it to the bounds.

        The precision is three significant digits of the range's width or, on a log scale, of `value` if it is smaller.
        """
        low, high = self.bounds
        magnitude = min(high - low, value) if self.is_log else high - low
        decimal_count = _SIGNIFICANT_DIGIT_COUNT - 1 - math.floor(math.log10(magnitude))
        return min(max(round(value, decimal_count), low), high)


class SweepRange(ParameterRange):
    """The notation `{range: [low, high], log: false}`, for a training hyperparameter that Optuna chooses.

    Attributes:
        range: The bounds.
        log: Whether to use a log scale.
    """

    range: tuple[float, float]
    log: bool = False

    bounds_key = "range"
    format_1_fields = "log"

    @property
    def is_log(self) -> bool:
        """Whether values are spaced on a log scale, which is the value of `log`."""
        return self.log


class SearchRange(ParameterRange):
    """The notation `{search: [low, high]}`, for a sampling hyperparameter. It has a log scale if `low` is positive.

    Attributes:
        search: The bounds.
    """

    search: tuple[Number, Number]

    bounds_key = "search"

    @property
    def is_log(self) -> bool:
        """Whether values are spaced on a log scale, which is the case if the lower bound is positive."""
        return self.search[0] > 0


class OptionRange(SearchRange):
    """The notation `{search: [low, high], whole: false}`, for an option of a guidance method, solver or sampler.

    Attributes:
        whole: Whether the option takes only integers.
    """

    whole: bool = False

    @property
    def is_integer(self) -> bool:
        """Whether `get_value` returns integers, which is the value of `whole`."""
        return self.whole
