"""Detection of rows that summarize other rows, such as a spreadsheet's totals row."""

import logging
import re

import pandas as pd

_logger = logging.getLogger(__name__)

_TOTAL_PATTERN = r"(grand |sub-? ?)?totals?|totale|gesamt(ergebnis)?|summe"
_STATISTIC_PATTERN = r"sum|overall|mean|average|avg|median|std|stdev|std\.? ?dev|min(imum)?|max(imum)?|best|count"
_SUMMARY_LABEL = re.compile(rf"((?P<total>{_TOTAL_PATTERN})|{_STATISTIC_PATTERN})[.:]?( ?\(.*\))?:?", re.IGNORECASE)
_SUMMARY_WORD = re.compile(rf"\b({_TOTAL_PATTERN}|{_STATISTIC_PATTERN}|all)\b", re.IGNORECASE)
_NUMBER_PATTERN = r"(-?\d+(?:\.\d+)?)"
_AGGREGATE_FUNCTIONS = ["sum", "mean", "median", "std", "min", "max", "count"]
_ROUNDING_TOLERANCE = 0.501  # In units of the last digit, with a margin for floating-point error.


def _is_aggregate_of_other_rows(raw_table: pd.DataFrame, line: int, label_header: str) -> bool:
    """Return True if each number in `line` is, to its last digit, a statistic of the rows without a summary label."""
    is_summary = raw_table[label_header].str.strip("*").map(_SUMMARY_LABEL.fullmatch).notna()
    for header in raw_table.columns.drop(label_header):
        numbers = raw_table[header].str.replace(",", ".").str.extract(_NUMBER_PATTERN, expand=False)
        if pd.isna(numbers[line]):
            continue

        resolution = 10.0 ** -len(numbers[line].partition(".")[2])
        errors = numbers[~is_summary].astype(float).agg(_AGGREGATE_FUNCTIONS) - float(numbers[line])
        if not (errors.abs() <= _ROUNDING_TOLERANCE * resolution).any():
            return False
    return True


def _is_summary_row(
    raw_table: pd.DataFrame, line: int, label_header: str, weight_header: str, seed_header: str | None
) -> bool:
    """Return True if the row `line`, whose label contains a word such as "mean", summarizes other rows.

    The label is its value under `label_header`. The row is a summary if it has no w or the label is a total. If the
    label is the name of a statistic, occurs once and is not a seed, the row is a summary provided that other labels
    repeat or that its numbers are statistics of the other rows.
    """
    has_weight = label_header != weight_header and re.search(r"\d", raw_table.loc[line, weight_header])
    if not has_weight:
        return True

    labels = raw_table[label_header]
    match = _SUMMARY_LABEL.fullmatch(labels[line].strip("*"))
    if not match:
        return False
    if match["total"]:
        return True
    if label_header == seed_header or (labels == labels[line]).sum() > 1:
        return False
    return labels.duplicated().any() or _is_aggregate_of_other_rows(raw_table, line, label_header)


def drop_summary_rows(raw_table: pd.DataFrame, weight_header: str, seed_header: str | None) -> pd.DataFrame:
    """Return `raw_table` without the rows whose first non-empty cell labels them as a total or a statistic.

    A variant may also be named `mean` or `best`, so a row with such a label is kept if it has a w and another row has
    the same label. If no label repeats, it is kept unless its numbers are statistics of the other rows. It is also
    kept if the label is its seed, which `parse_values` then rejects, since means over seeds may be the only results.

    Args:
        raw_table: The table's text, indexed by line number.
        weight_header: The header of the column w.
        seed_header: The header of the column seed, if there is one.
    """
    summary_lines = []
    for line, *row in raw_table.itertuples():
        nonempty_cells = ((header, text) for header, text in zip(raw_table, row, strict=True) if text)
        label_header, label = next(nonempty_cells, ("", ""))
        if _SUMMARY_WORD.search(label) and _is_summary_row(raw_table, line, label_header, weight_header, seed_header):
            summary_lines.append(line)

    if summary_lines:
        _logger.warning("Ignoring summary rows: line(s) %s.", ", ".join(map(str, summary_lines)))
    return raw_table.drop(index=summary_lines)
