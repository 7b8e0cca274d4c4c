"""Parsing and validation of the values in a results table's rows."""

import logging
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd

from cfg_core.analysis.curves import is_dotted_axis
from cfg_core.analysis.ranking_inputs import UNNAMED_FEATURE_SPACE
from cfg_core.analysis.tables.headers import NUMERIC_COLUMNS, TEXT_COLUMNS
from cfg_core.errors import InputError

_logger = logging.getLogger(__name__)

_FRACTION_COLUMNS = ("accuracy", "accuracy_low", "accuracy_high", "min_accuracy")
_INTEGER_COLUMNS = ("count", "steps", "dimensions")
_COLUMN_DEFAULTS = {"fid": np.nan, "accuracy": np.nan, "seed": "0", "features": UNNAMED_FEATURE_SPACE}
_ROUNDING_DECIMALS = 15  # Removes floating-point error, so that 92% and 0.92 are equal.
_MAX_LINE_LIST_LENGTH = 100

_MISSING_VALUE_PATTERN = r"|nan|#?n/?a|null|none|[-–—]+|inf(inity)?"
_THOUSANDS_PATTERN = "[1-9][0-9]{0,2}(?:[,. \u00a0\u202f][0-9]{3})+"
_FALSE_PATTERN = r"|false|no|0|0\.0"
_FINISHED_STATUS_PATTERN = r"|ok|done|finished|completed?|succe\w+|pass(ed)?|terminated|true|yes"
_UNFINISHED_STATUS_PATTERN = (
    r"(fail|crash|kill|error|cancel|abort|diverg|prun|preempt|stop|interrupt|skip|time.?d?.?out).*"
    r"|oom|nan|missing|running|pending|queued|scheduled|false|no"
)


def validate_rows(path: Path, is_invalid: pd.Series, message: str, raw_column: pd.Series | None = None) -> None:
    """Raise an InputError for the first row in which `is_invalid` is True, if there is one.

    Args:
        path: The table's file.
        is_invalid: A boolean mask, indexed by line number.
        message: The problem and its remedy.
        raw_column: If given, its name and its value in that row precede `message`, as in "fid is 'x', ".
    """
    if not is_invalid.any():
        return
    line = is_invalid.idxmax()
    prefix = "" if raw_column is None else f"{raw_column.name} is {raw_column[line]!r}, "
    raise InputError(f"{path}, line {line}: {prefix}{message}")


def drop_failed_rows(path: Path, text_table: pd.DataFrame, objective_name: str) -> pd.DataFrame:
    """Return `text_table` without the rows of failed or unfinished runs, and log their line numbers.

    A study's results.csv keeps such rows with an empty objective. As in the study, this excludes their w from the
    ranking.

    Args:
        path: The table's file, for errors.
        text_table: The table's text, with standard column names.
        objective_name: The name of the objective's column.

    Raises:
        InputError: If a status is not recognized.
    """
    empty_column = pd.Series("", text_table.index)
    status = text_table.get("status", empty_column)
    has_failure_flag = ~text_table.get("failed", empty_column).str.fullmatch(_FALSE_PATTERN, case=False)
    is_failed = status.str.fullmatch(_UNFINISHED_STATUS_PATTERN, case=False) | has_failure_flag
    is_unknown = ~is_failed & ~status.str.fullmatch(_FINISHED_STATUS_PATTERN, case=False)
    validate_rows(
        path,
        is_unknown,
        "which is not a known status. Change it to ok or failed, or add columns.status=none to ignore the column.",
        status,
    )

    if "scoring" in text_table:
        return text_table.assign(**{objective_name: text_table[objective_name].mask(is_failed, "")})

    if "status" in text_table:  # A tracker's export also lists runs without scores, such as a sweep's parent run.
        is_failed |= (text_table.w == "") & (text_table[objective_name] == "")
    if is_failed.any():
        lines = ", ".join(map(str, text_table.index[is_failed]))
        lines = textwrap.shorten(lines, _MAX_LINE_LIST_LENGTH, placeholder=" and others")
        _logger.warning("Ignoring rows that failed or have no result: line(s) %s.", lines)
    return text_table[~is_failed]


def parse_values(path: Path, text_table: pd.DataFrame, objective_name: str) -> pd.DataFrame:
    """Return `text_table` with its numeric columns parsed, and with defaults for the optional columns.

    Accuracies are converted to fractions, seeds remain strings, and every row gets the `purpose` "result".

    Args:
        path: The table's file, for errors.
        text_table: The table's text, with standard column names.
        objective_name: The name of the objective's column.

    Raises:
        InputError: If a value is invalid or ambiguous, no row has a value for the objective, or the rows of one
            feature space differ in `count` or `scoring`.
    """
    numeric_names = pd.Index([name for name in text_table if name not in TEXT_COLUMNS and not is_dotted_axis(name)])
    has_decimal_commas = _has_decimal_commas(text_table[numeric_names.drop("count", errors="ignore")])
    numeric_columns = {name: _parse_numbers(path, text_table[name], has_decimal_commas) for name in numeric_names}
    defaults = {name: value for name, value in _COLUMN_DEFAULTS.items() if name not in text_table}
    table = text_table.assign(**numeric_columns).assign(**defaults, purpose="result")

    if table[objective_name].isna().all():
        raise InputError(f"{path} has no finished row with a value for {objective_name}, so nothing can be ranked.")
    validate_rows(path, table.w.isna(), "w is missing. Fill it in, or remove the row if it is a summary.")
    validate_rows(path, table.fid < 0, "fid is negative. Correct the value, or remove the row.")

    table["seed"] = table.seed.str.replace(r"\.0+$", "", regex=True)
    has_integer_seed = table.seed.str.fullmatch(r"-?\d+")
    validate_rows(
        path,
        ~has_integer_seed & has_integer_seed.any(),
        "seed is not a number, unlike the other seeds. Correct it, or remove the row if it is a summary.",
    )

    for name in table.columns.intersection(["count", "scoring"]):
        first_values = table.groupby("features")[name].transform("first")
        validate_rows(
            path,
            table[name].notna() & (table[name] != first_values),
            f"scores with different values of {name} cannot be ranked together. Keep the rows of one value.",
        )

    fraction_names = numeric_names.intersection(_FRACTION_COLUMNS)
    return table.assign(**{name: _convert_to_fractions(path, table, text_table[name]) for name in fraction_names})


def _has_decimal_commas(raw_columns: pd.DataFrame) -> bool:
    """Return True if some comma cannot be a thousands separator, and no value has a decimal point."""
    values = pd.Series(raw_columns.to_numpy().ravel(), dtype=str)
    has_decimal_comma = values.str.contains(",") & ~values.str.fullmatch(_THOUSANDS_PATTERN)
    return bool(has_decimal_comma.any()) and "." not in "".join(values)


def _parse_numbers(path: Path, raw_column: pd.Series, has_decimal_commas: bool) -> pd.Series:
    """Parse `raw_column` as floats. "30%" is 0.3, "4.25 ± 0.03" is 4.25, and a missing value is NaN.

    Raises:
        InputError: If a value is not a number, or has an ambiguous comma while `has_decimal_commas` is False.
    """
    digits = raw_column.str.replace("%|±.*", "", regex=True).str.strip().str.replace("−", "-")
    digits = digits.mask(digits.str.fullmatch(_MISSING_VALUE_PATTERN, case=False), "")
    if raw_column.name in _INTEGER_COLUMNS:
        digits = digits.mask(digits.str.fullmatch(_THOUSANDS_PATTERN), digits.str.replace(r"\D", "", regex=True))
    if not has_decimal_commas:
        message = "whose comma may separate decimals or thousands. Use a decimal point and no thousands separator."
        validate_rows(path, digits.str.contains(","), message, raw_column)

    numbers = pd.to_numeric(digits.str.replace(",", "."), errors="coerce").astype(float)
    is_invalid = ~np.isfinite(numbers) & (digits != "")
    validate_rows(path, is_invalid, "which is not a number. Correct the value, or leave it empty.", raw_column)

    numbers = numbers.mask(raw_column.str.contains("%"), (numbers / 100).round(_ROUNDING_DECIMALS))
    # A custom score is not rounded, since it may be of any magnitude.
    return numbers.round(_ROUNDING_DECIMALS) if raw_column.name in NUMERIC_COLUMNS else numbers


def _convert_to_fractions(path: Path, table: pd.DataFrame, raw_column: pd.Series) -> pd.Series:
    """Return the parsed column of `table` that corresponds to `raw_column`, as fractions in [0, 1].

    If a value without a % sign exceeds 1, all such values are percentages. One below 1% is then accepted only at the
    lowest guidance weights, where accuracy can be at chance level. Elsewhere it is more likely to be a fraction.

    Raises:
        InputError: If the column mixes fractions and percentages, or a value is out of range.
    """
    name = raw_column.name
    fractions = table[name]
    unitless_values = fractions.mask(raw_column.str.contains("%"))

    if unitless_values.max() > 1:
        has_low_weight = (table.w < 1) | ((table.w == table.w.min()) & (table.w < table.w.max()))
        is_ambiguous = unitless_values.between(0, 1, inclusive="neither") & ~has_low_weight
        if is_ambiguous.any():
            # The error names a row with the less frequent unit.
            is_percentage = unitless_values > 1
            has_fewer_fractions = unitless_values.between(0, 1).sum() <= is_percentage.sum()
            is_invalid = is_ambiguous if has_fewer_fractions else is_percentage
            validate_rows(path, is_invalid, f"{name} mixes fractions and percentages. Write % after each percentage.")
        fractions = (unitless_values / 100).round(_ROUNDING_DECIMALS).fillna(fractions)

    is_out_of_range = (fractions < 0) | (fractions > 1)
    validate_rows(path, is_out_of_range, "which is out of range. Give a value from 0 to 1, or to 100%.", raw_column)
    return fractions
