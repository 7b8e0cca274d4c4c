"""Text formatting of scores, intervals and gaps."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from cfg_core.analysis.curves import get_interval_columns
from cfg_core.analysis.scale import LossScale
from cfg_core.evaluation.display_names import DISCRETE_METRICS

MISSING_VALUE = "–"
MIN_RELATIVE_GAP_FOR_FACTOR = 9  # A relative difference of 9 is a factor of 10.
_SIGNIFICANT_DIGITS = 3
_MAX_EXTRA_DIGITS = 3
_FIXED_DECIMALS = {"accuracy": 3, "alignment": 2}


def format_number(value: float, digits: int = _SIGNIFICANT_DIGITS) -> str:
    """Format `value` with `digits` significant digits. Large values below one million keep all integer digits."""
    if 10 ** (digits - 1) <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def format_score(score_name: str, value: float, extra_digits: int = 0) -> str:
    """Format `value` with the default precision of the score `score_name`, plus `extra_digits`."""
    if score_name in DISCRETE_METRICS and float(value).is_integer():
        return f"{value:.0f}"
    metric_name = score_name.partition(".")[0]
    if metric_name in _FIXED_DECIMALS:
        return f"{value:.{_FIXED_DECIMALS[metric_name] + extra_digits}f}"
    return format_number(value, _SIGNIFICANT_DIGITS + extra_digits)


def format_score_with_interval(point: pd.Series | Mapping[str, Any], score_name: str) -> str:
    """Format the score `score_name` of `point` as "value (low to high)", or as a dash if it is missing.

    Up to three digits are added so that the ends differ. An interval that is narrower than that is omitted.
    """
    value = point[score_name]
    if pd.isna(value):
        return MISSING_VALUE

    low, high = (point.get(column, math.nan) for column in get_interval_columns([score_name]))
    if pd.notna(low) and pd.notna(high):
        for extra_digits in range(_MAX_EXTRA_DIGITS + 1):
            low_text = format_score(score_name, low, extra_digits)
            high_text = format_score(score_name, high, extra_digits)
            if low_text != high_text:
                return f"{format_score(score_name, value, extra_digits)} ({low_text} to {high_text})"
    return format_score(score_name, value)


def format_gap(gap: float, scale: LossScale) -> str:
    """Format `gap`, a difference of transformed losses, as a percentage or, from a ratio of 10, as a factor.

    If `scale` is linear, it is formatted as a difference in the units of the score.
    """
    if not scale.sign:
        return format_number(scale.gap_to_reported(gap))
    relative_gap = scale.gap_to_relative(gap)
    if abs(relative_gap) >= MIN_RELATIVE_GAP_FOR_FACTOR:
        return f"{format_number(math.copysign(1 + abs(relative_gap), relative_gap))}×"
    return f"{relative_gap:.1%}"
