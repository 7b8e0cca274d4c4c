"""Sampler search spaces: one value for each sampling hyperparameter, any number of which may be search ranges."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import ConfigDict

from cfg_core.config.ranges import OptionRange, SearchRange
from cfg_core.errors import InputError
from cfg_core.flow.sampling import Sampler
from cfg_core.utils.base_config import ComponentConfig
from cfg_core.utils.formatting import format_config_value

# The names of the two ends of a guidance interval, and the fractions of their ranges at which it is widest.
_WIDEST_INTERVAL_FRACTIONS = {"low": 0, "high": 1}
_OPTIONS_REQUIRING_TRAINING = {"weak_steps", "weak_width"}

# A value for each range of a search space, by the range's dotted name.
SearchPoint = Mapping[str, float]


class SearchedComponentConfig(ComponentConfig):
    """A guidance method or a solver with a range among its options. The component is built at each search point."""

    model_config = ConfigDict(extra="allow")


def is_range(value: Any) -> bool:
    """Return True if `value` is a `SearchRange`, or its unparsed form `{search: [low, high]}`."""
    return isinstance(value, SearchRange) or (isinstance(value, Mapping) and "search" in value)


def _map_ranges(value: Any, name: str, transform: Callable[[str, SearchRange], Any]) -> Any:
    """Return a copy of `value` in which each nested range is replaced by `transform(dotted_name, range)`.

    `name` is the dotted name of `value` itself. An example of a range's name is `guidance.interval.low`.
    """
    if is_range(value):
        search_range = value if isinstance(value, SearchRange) else OptionRange.from_mapping(value)
        return transform(name, search_range)
    if isinstance(value, SearchedComponentConfig):
        return _map_ranges(value.model_dump(exclude_none=True), name, transform)
    if isinstance(value, Mapping):
        return {key: _map_ranges(item, f"{name}.{key}".lstrip("."), transform) for key, item in value.items()}
    if isinstance(value, list):
        is_interval = name.endswith("interval") and len(value) == 2
        keys = _WIDEST_INTERVAL_FRACTIONS.keys() if is_interval else range(len(value))
        return [_map_ranges(item, f"{name}.{key}", transform) for key, item in zip(keys, value, strict=True)]
    return value


def find_ranges(value: Any) -> dict[str, SearchRange]:
    """Return the ranges that are nested in `value`, by dotted name.

    Raises:
        InputError: If a range is invalid.
    """
    ranges: dict[str, SearchRange] = {}
    _map_ranges(value, "", ranges.setdefault)
    return ranges


def build_searchable_validator(build_component: Callable[[Any], ComponentConfig]) -> Callable[[Any], ComponentConfig]:
    """Return a pydantic validator for a guidance method or a solver whose options may be ranges.

    The validator returns a `SearchedComponentConfig` for a value with ranges, and calls `build_component` otherwise.
    """

    def validate_component(value: Any) -> ComponentConfig:
        """Build the component, or defer that if it has ranges. Raise `InputError` for an unsearchable option."""
        ranges = find_ranges(value) if isinstance(value, Mapping) else {}
        if not ranges:
            return build_component(value)

        unsearchable_options = _OPTIONS_REQUIRING_TRAINING & set(ranges)
        if unsearchable_options:
            raise InputError(
                f"{min(unsearchable_options)} cannot be searched, since each value requires training a model. "
                "List one method for each value instead."
            )
        if "interval" in ranges:
            raise InputError(
                "interval cannot be a single range. Give each end of an interval its own range, as in "
                "[{search: [0, 1]}, {search: [2, 20]}]."
            )
        return SearchedComponentConfig.from_mapping(value)

    return validate_component


@dataclass(frozen=True, eq=False)
class SamplerSearchSpace:
    """One combination of sampling hyperparameters. Without ranges, it is a single point.

    Attributes:
        values: For a flow model, the fields of `Sampler`, "ema" and any "pass_budget", with "w" for
            `Sampler.later_weights`. For an external sampler, its "options".
    """

    values: dict[str, Any]

    @cached_property
    def ranges(self) -> dict[str, SearchRange]:
        """The ranges in `values`, by dotted name."""
        return find_ranges(self.values)

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler of a flow model's space that has no ranges."""
        fields = {key: value for key, value in self.values.items() if key not in ("ema", "w", "pass_budget")}
        return Sampler.from_mapping(fields | {"later_weights": self.values.get("w", {})})

    def bind_point(self, point: SearchPoint) -> Self:
        """Return the space in which each range is replaced by its value in `point`.

        The bound values are also appended to the `label` of a searched guidance method or solver, if it has one.
        """
        values = _map_ranges(self.values, "", lambda name, _: point[name])
        for key, component in values.items():
            # A label is displayed instead of the options, so the searched values are appended to it.
            if isinstance(self.values[key], SearchedComponentConfig) and "label" in component:
                names = [name for name in self.ranges if name.startswith(key)]
                options = [f"{name.partition('.')[2]}={format_config_value(point[name])}" for name in names]
                component["label"] += f"({', '.join(options)})"
        return type(self)(values)

    def get_extremes(self) -> list[Self]:
        """Return spaces without ranges that represent this space in validation and cost estimates.

        The first is the representative: each range is at its midpoint, except that a guidance interval is at its
        widest, which costs the most. Each of the others moves one range, other than an end of an interval, to one of
        its bounds. A space without ranges returns only itself.
        """
        if not self.ranges:
            return [self]
        return [self.bind_point(point) for point in self._iter_extreme_points()]

    def _iter_extreme_points(self) -> Iterator[SearchPoint]:
        """Yield the point with each range at its midpoint, then that point with one range at a time at each bound.

        The ends of a guidance interval are the exception: in every point they give the widest interval.
        """
        fractions = {name: _WIDEST_INTERVAL_FRACTIONS.get(name.partition("interval.")[2], 0.5) for name in self.ranges}
        typical_point = {name: self.ranges[name].get_value(fraction) for name, fraction in fractions.items()}
        yield typical_point

        for name, search_range in self.ranges.items():
            if fractions[name] == 0.5:
                yield typical_point | {name: search_range.get_value(0)}
                yield typical_point | {name: search_range.get_value(1)}
