"""Conversion of config values from Python to the types that a study file holds."""

import math
import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

from cfg_core.data.live import add_live_data
from cfg_core.errors import InputError
from cfg_core.user_code.live import add_live_callable, get_live_objects
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.formatting import format_short_repr

_MAX_VALUE_COUNT = 30_000  # Exceeds the number of classes of common data sets, so that their names fit.
_LIVE_CALLABLE_KEYS = (
    *("model.pretrained", "model.sampler", "sample.guidance", "sample.guidance.name"),
    *("score.metrics", "score.judge"),
)


class PartialUpdate(dict[str, Any]):
    """The mapping that a dotted key expands to. It is merged into the existing value instead of replacing it."""


def _count_values(value: Any) -> int:
    """Return the number of scalars in an array or nested sequence. Counting may stop above `_MAX_VALUE_COUNT`."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return math.prod(shape)
    if not isinstance(value, list | tuple | range):
        return 1
    count = 0
    for entry in value:
        count += _count_values(entry)
        if count > _MAX_VALUE_COUNT:
            break
    return count


def convert_value(value: Any, key: str = "") -> Any:
    """Return `value` with lists for its tuples, ranges and small arrays, and strings for its paths.

    Within `use_live_objects`, live data and callables are added to the active objects, and become their references.

    Args:
        value: A config value, or a mapping of config values.
        key: The dotted key of `value`, for errors.

    Raises:
        InputError: If `value` holds any other object that a study file cannot.
    """
    accepts_live_objects = get_live_objects() is not None
    if accepts_live_objects and key in _LIVE_CALLABLE_KEYS and callable(value):
        return add_live_callable(value, key)
    if accepts_live_objects and key == "data.source" and not isinstance(value, str | os.PathLike | None):
        return add_live_data(value)
    if isinstance(value, Mapping):
        entries = {name: convert_value(entry, f"{key}.{name}".lstrip(".")) for name, entry in value.items()}
        return PartialUpdate(entries) if isinstance(value, PartialUpdate) else entries
    if value is None or isinstance(value, BaseConfig):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        raise InputError(
            f"{key}: the value cannot be {format_short_repr(value)}. "
            "Put the code in a file, and reference it as 'file.py:name'."
        )

    if _count_values(value) <= _MAX_VALUE_COUNT:
        if isinstance(value, list | tuple | range):
            return [convert_value(entry, key) for entry in value]
        if isinstance(value, str | Number):
            return value.item() if hasattr(value, "item") else value
        if hasattr(value, "tolist"):
            return value.tolist()
    raise InputError(
        f"{key}: the value cannot be {format_short_repr(value)}. It takes numbers, strings, and lists of up to "
        f"{_MAX_VALUE_COUNT:,} of those. Save data to a file, such as an .npz or a .csv, and give its path."
    )
