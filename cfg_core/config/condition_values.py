"""The notation with which `sweep.p` and `sample.w` give each of `data.conditions` its own values.

A section stores the first condition's values in its field `p` or `w`, and the others in `later_p` or `later_w`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cfg_core.utils.base_config import BaseConfig

DEFAULT_KEY = "default"  # The entry for the conditions that the mapping does not name.
_RANGE_KEYS = ("search", "range")


def split_by_condition(section: Any, section_class: type[BaseConfig], key: str, names: Sequence[str]) -> Any:
    """Return the unparsed config `section` with the value of `key` divided among the conditions `names`.

    A plain value applies to every condition. In a mapping, a condition's name selects its own value, and the other
    conditions get the range that the remaining keys describe, or else the entry "default", or else the key's default.

    Raises:
        ValueError: If the mapping has a key that is neither a condition's name nor part of a range.
    """
    if isinstance(section, section_class) and not section.model_fields_set:
        section = {}
    if not isinstance(section, Mapping):
        return section
    later_key = f"later_{key}"
    if later_key in section:
        raise ValueError(f"unknown key '{later_key}'. Set {key}.NAME for the condition NAME.")

    values = dict(section)
    named_values = {}
    if isinstance(values.get(key), Mapping):
        entries = dict(values.pop(key))
        named_values = {name: entries.pop(name) for name in names if name in entries}
        if DEFAULT_KEY in entries:
            values[key] = entries.pop(DEFAULT_KEY)
        if any(range_key in entries for range_key in _RANGE_KEYS):
            values[key] = entries
        elif entries and names:
            raise ValueError(f"{key}.{next(iter(entries))} names no condition. data.conditions has {', '.join(names)}.")
        elif entries or not section[key]:
            values[key] = entries  # The section reports what is wrong with it as a range.

    default = values.get(key, section_class.model_fields[key].get_default(call_default_factory=True, validated_data={}))
    if names and names[0] in named_values:
        values[key] = named_values[names[0]]
    return values | {later_key: {name: named_values.get(name, default) for name in names[1:]}}


def join_by_condition(section: Mapping[str, Any], key: str, names: Sequence[str]) -> dict[str, Any]:
    """Invert `split_by_condition` on the serialized `section`. With one condition, `key` keeps its plain value."""
    values = dict(section)
    later_values = values.pop(f"later_{key}")
    if later_values:
        values[key] = {names[0]: values[key], **later_values}
    return values
