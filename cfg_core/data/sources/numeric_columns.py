"""Parsing of table cells as numbers, including decimal commas, thousands separators and booleans."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cfg_core.errors import InputError

_MISSING_VALUE = r"|nan|#?n/?a|null|none|<na>|\?|\.|[-–—]+"
_NUMBER_WITH_COMMA = r"[-+]?\d*,\d+(?:e[-+]?\d+)?"
_AMBIGUOUS_COMMA = r"[-+]?[1-9]\d{0,2},\d{3}"  # As in 1,450, whose comma may be a thousands separator.
_FORMATTED_NUMBER = r"[-+(]?[$€£]?[\d.,' ]*\d[\d.,]*(?:e[-+]?\d+)?\)? ?[%$€£]?"  # As in $4.50, (12) or 5 %.
# As in 1,065.0 or 1.065,0, where a different decimal separator identifies the thousands separator.
_GROUPED_NUMBER = re.compile(r"^[-+]?\d{1,3}(?P<mark>[,.' ])\d{3}(?:(?P=mark)\d{3})*(?!(?P=mark))[.,]\d+$")
_BOOLEAN_VALUES = {"true": "1", "false": "0"}


class NumericColumns:
    """The cells of a file, parsed as numbers.

    Args:
        cells: The raw cells, indexed by line or row number.
        path: The file, for errors.
        index_name: What errors call an index of `cells`: "line" or "row".

    Attributes:
        values: The cells as float64, with NaN where a cell is missing or is not a number.
    """

    def __init__(self, cells: pd.DataFrame, path: Path, index_name: str) -> None:
        self._cells = cells
        self._path = path
        self._index_name = index_name
        with ThreadPoolExecutor(pa.cpu_count()) as executor:  # Arrow releases the GIL.
            columns = executor.map(_parse_plain_numbers, [cells[column] for column in cells])
            self.values = pd.DataFrame(dict(zip(cells, columns, strict=True)), cells.index)

        # Only the cells that failed to parse are normalized and parsed again, because string operations are slow.
        self._unparsed_texts = {}
        for column in cells:
            texts = cells[column][self.values[column].isna()].astype(str).fillna("")
            self._unparsed_texts[column] = map_distinct_values(texts, _normalize_texts)
        has_decimal_commas = self._has_decimal_commas()
        for column, texts in self._unparsed_texts.items():
            if texts.empty:
                continue
            if has_decimal_commas:
                texts = texts.str.replace(",", ".")
            self.values.loc[texts.index, column] = map_distinct_values(texts, _parse_numbers_and_booleans)

    def _has_decimal_commas(self) -> bool:
        """Return True if the file writes decimals with commas, as in 1,5.

        That requires a cell whose comma cannot be a thousands separator, and no cell with a fraction after a point.
        """
        for texts in map(pd.Series.drop_duplicates, self._unparsed_texts.values()):
            is_decimal_comma = texts.str.fullmatch(_NUMBER_WITH_COMMA) & ~texts.str.fullmatch(_AMBIGUOUS_COMMA)
            if is_decimal_comma.any():
                return not (self.values.fillna(0) % 1).any(axis=None)
        return False

    def get_missing_mask(self, column: str) -> pd.Series:
        """Return whether each cell of `column` is empty or has a missing-value marker, such as NA."""
        return _match_texts(self._unparsed_texts[column], _MISSING_VALUE).reindex(self._cells.index, fill_value=False)

    def is_numeric(self, column: str) -> bool:
        """Return True if at least half of the non-missing cells of `column` are numbers, in any format.

        That includes formats that `values` does not parse, such as $4.50 or 5 %. An empty column is not numeric.
        """
        invalid_texts = self._unparsed_texts[column][self.values[column].isna()]
        number_count = self.values[column].notna().sum() + _match_texts(invalid_texts, _FORMATTED_NUMBER).sum()
        non_missing_count = (~self.get_missing_mask(column)).sum()
        return bool(2 * number_count >= max(1, non_missing_count))

    def to_float32(
        self,
        columns: list[str],
        config_key: str,
        rows: pd.Index,
        missing_remedy: str = "Fill it in, or remove the row.",
    ) -> np.ndarray:
        """Return the numbers in `columns` at the line or row numbers `rows`, as float32 (len(rows), len(columns)).

        Raises:
            InputError: For the first cell that is not a finite number. The message starts with `config_key`, and ends
                with `missing_remedy` if the cell is missing.
        """
        with np.errstate(over="ignore"):
            values = self.values.loc[rows, columns].to_numpy(np.float32)
        invalid_cells = np.argwhere(~np.isfinite(values))
        if not len(invalid_cells):
            return values

        row_index, column_index = invalid_cells[0]
        row = rows[row_index]
        column = columns[column_index]
        prefix = f"{config_key}: {self._path}, {self._index_name} {row}: {column}"
        if self.get_missing_mask(column)[row]:
            raise InputError(f"{prefix} is missing. {missing_remedy}")

        text = str(self._cells[column][row])
        if re.fullmatch(_NUMBER_WITH_COMMA, text):
            raise InputError(
                f"{prefix} is {text!r}, whose comma may mark decimals or thousands. Write it without a comma."
            )
        raise InputError(f"{prefix} is {text!r}, which is not a finite number. Write it in a form such as 1234.5.")


def _parse_plain_numbers(cells: pd.Series) -> pd.Series:
    """Convert `cells` to float64, with NaN for each that `pd.to_numeric` rejects."""
    if cells.dtype.kind in "biuf":
        return cells.astype(float)

    texts = cells.astype(str)
    with suppress(pa.ArrowInvalid):  # Arrow is ten times as fast as pandas, but rejects a column with any other text.
        values = pa.array(texts, pa.large_string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        # In a column of integers, pandas reads -0 as 0, and the sign is part of the dataset's key.
        if not np.signbit(values[values == 0]).any() or (np.trunc(values) != values).any():
            return pd.Series(values, cells.index)
    return map_distinct_values(texts, lambda distinct: pd.to_numeric(distinct, errors="coerce").astype(float))


def _parse_numbers_and_booleans(texts: pd.Series) -> pd.Series:
    """Convert the normalized `texts` as `_parse_plain_numbers` does, with 1 for true and 0 for false."""
    return _parse_plain_numbers(texts.replace(_BOOLEAN_VALUES))


def map_distinct_values(values: pd.Series, convert: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Return `convert(values)` for an elementwise `convert`, which receives each distinct value only once."""
    indices, distinct_values = pd.factorize(values, use_na_sentinel=False)
    return convert(pd.Series(distinct_values)).iloc[indices].set_axis(values.index)


def _match_texts(texts: pd.Series, pattern: str) -> pd.Series:
    """Return whether each of `texts` matches the whole regular expression `pattern`."""
    return map_distinct_values(texts, lambda distinct_texts: distinct_texts.str.fullmatch(pattern))


def _normalize_texts(texts: pd.Series) -> pd.Series:
    """Return `texts` stripped and in lower case, with ASCII minus signs and no unambiguous thousands separators."""
    texts = texts.str.normalize("NFKC").str.strip().str.lower().str.replace("−", "-")
    candidates = texts[texts.str.contains("[,.' ].*[.,]")]
    texts[candidates.index] = candidates.str.replace(_GROUPED_NUMBER, _remove_group_separators, regex=True)
    return texts


def _remove_group_separators(match: re.Match[str]) -> str:
    """Return a match of `_GROUPED_NUMBER` without its thousands separators."""
    return match[0].replace(match["mark"], "")
