"""Formatting of config values for labels and error messages."""

import re
import reprlib
from typing import Any

from cfg_core.errors import shorten_text

_MAX_VALUE_LENGTH = 200
# Control characters other than the newline, Unicode separators and bidirectional overrides, and lone surrogates.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def format_config_value(value: Any) -> str:
    """Format a config value for display: sequences as [a, b], floats to 10 significant digits, others with `str`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_config_value, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 cell", "1,200 cells" or "2 passes"."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{plural_suffix}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units, such as "2 h 5 min" or "3 min 20 s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def replace_unsafe_characters(text: str) -> str:
    """Return `text` with each character that could control the terminal replaced by U+FFFD."""
    return _UNSAFE_CHARACTERS.sub("�", text)


class _ValueFormatter(reprlib.Repr):
    """A `repr` of bounded length that describes arrays and other objects by their type and shape."""

    def repr_str(self, value: str, level: int) -> str:
        """Return the `repr` of `value`, with the middle of a long string replaced by " ... "."""
        return repr(shorten_text(value, _MAX_VALUE_LENGTH))

    def repr_instance(self, value: Any, level: int) -> str:
        """Return the `repr` of None or a number, and otherwise the type and any shape, as in <Tensor of shape (2,)>."""
        if value is None or isinstance(value, float | int):
            return repr(value)
        shape = getattr(value, "shape", None)
        description = f" of shape {tuple(shape)}" if isinstance(shape, tuple) else ""
        return f"<{type(value).__name__}{description}>"


def format_short_repr(value: Any) -> str:
    """Return a short `repr` of `value` for an error. An array or any other object is described by its type."""
    return shorten_text(_ValueFormatter().repr(value), 2 * _MAX_VALUE_LENGTH)
