"""Splitting of CSV and Markdown lines into rows of cells, which Arrow holds so that no Python code runs per cell."""

import csv
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfg_core.errors import InputError

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_ESCAPED_FORMULA = f"^'([{re.escape(''.join(FORMULA_PREFIXES))}])"

_Record = tuple[int, list[str]]  # The 1-based number of a row's first line, and its cells.


@dataclass(frozen=True)
class TableRows:
    """N rows of text cells, which may differ in length.

    Attributes:
        cells: The cells of all rows, concatenated. It may also have those of rows that `select_rows` has removed.
        starts: The index in `cells` of each row's first cell, (N,).
        lengths: The number of cells in each row, (N,).
        line_numbers: The 1-based number of each row's first line, (N,).
    """

    cells: pa.Array
    starts: np.ndarray
    lengths: np.ndarray
    line_numbers: np.ndarray

    @classmethod
    def from_lists(cls, rows: pa.LargeListArray | pa.ListArray, line_numbers: np.ndarray) -> Self:
        """Build an instance from an Arrow array with one list of cells for each of `line_numbers`."""
        offsets = rows.offsets.to_numpy()
        return cls(rows.values, offsets[:-1], np.diff(offsets), line_numbers)

    @classmethod
    def from_records(cls, records: Iterable[_Record]) -> Self:
        """Build an instance from the line number and the cells of each row."""
        line_numbers = []

        def iter_cells() -> Iterator[list[str]]:
            for line_number, cells in records:
                line_numbers.append(line_number)
                yield cells

        rows = pa.array(iter_cells(), pa.large_list(pa.large_string()))
        return cls.from_lists(rows, np.array(line_numbers, np.int64))

    def __len__(self) -> int:
        return len(self.starts)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows at which `mask`, (N,), is True."""
        return replace(self, starts=self.starts[mask], lengths=self.lengths[mask], line_numbers=self.line_numbers[mask])

    def get_row(self, index: int) -> list[str]:
        """Return the cells of the row at the 0-based `index`."""
        return self.cells.slice(self.starts[index], self.lengths[index]).to_pylist()

    def get_column(self, index: int) -> pa.Array:
        """Return the cell at the 0-based `index` of each row. Every row must have one."""
        return self.cells.take(self.starts + index)

    def get_columns(self, column_count: int) -> list[pa.Array]:
        """Return the first `column_count` columns, as `get_column` does."""
        with ThreadPoolExecutor(pa.cpu_count()) as executor:  # Arrow releases the GIL.
            return list(executor.map(self.get_column, range(column_count)))

    def has_text(self, first_column: int = 0) -> np.ndarray:
        """Return whether each row has a non-empty cell at the 0-based index `first_column` or later, (N,)."""
        empty_indices = np.flatnonzero(pc.binary_length(self.cells).to_numpy() == 0)
        stops = self.starts + self.lengths
        starts = np.minimum(self.starts + first_column, stops)
        empty_counts = np.searchsorted(empty_indices, stops) - np.searchsorted(empty_indices, starts)
        return empty_counts < stops - starts


def split_csv_rows(path: Path, lines: list[str], header_index: int, separator: str, has_free_text: bool) -> TableRows:
    """Return the CSV rows from `lines[header_index]` on, with stripped cells and without formula escapes.

    The CSV readers of pandas and Arrow are not used, because they have no line numbers and need rows of one length.

    Args:
        path: The file that errors name.
        lines: The lines of the file, without their line breaks.
        header_index: The 0-based index of the first line to read.
        separator: The column separator.
        has_free_text: Whether a quoted cell may span lines which each look like a complete row.

    Raises:
        InputError: If a quote is not closed.
    """
    texts = pa.array(lines[header_index:], pa.large_string())
    quoted_texts = pa.array([line for line in lines[header_index:] if '"' in line], pa.large_string())
    plain_text = f'[^"{separator}]*'
    plain_cell = f'({plain_text}|"{plain_text}")'
    is_quoting_redundant = pc.match_substring_regex(quoted_texts, f"^{plain_cell}([{separator}]{plain_cell})*$")

    if is_quoting_redundant.false_count:
        rows = TableRows.from_records(_iter_csv_records(path, lines, header_index, separator, has_free_text))
    else:
        if len(quoted_texts):
            texts = pc.replace_substring(texts, '"', "")
        rows = TableRows.from_lists(pc.split_pattern(texts, separator), np.arange(header_index, len(lines)) + 1)

    cells = pc.utf8_trim_whitespace(rows.cells)
    if pc.starts_with(cells, "'").true_count:
        cells = pc.replace_substring_regex(cells, _ESCAPED_FORMULA, r"\1")
    return replace(rows, cells=cells)


def _iter_csv_records(
    path: Path, lines: list[str], header_index: int, separator: str, has_free_text: bool
) -> Iterator[_Record]:
    """Yield the line number and the unstripped cells of each row. The arguments are those of `split_csv_rows`."""
    lines = [f"{line}\n" for line in lines]
    reader = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True)
    row_start = header_index
    try:
        for cells in reader:
            row_end = header_index + reader.line_num
            if row_end - row_start > 1:
                # An unclosed quote would merge the following rows into one cell, so parse these lines strictly.
                row_lines = lines[row_start:row_end]
                next(csv.reader(row_lines, reader.dialect, strict=True))
                if not has_free_text and all(line.count(separator) >= len(cells) - 1 for line in row_lines):
                    raise csv.Error("the next line is a complete row")
            yield row_start + 1, cells
            row_start = row_end
    except csv.Error as error:
        raise InputError(
            f"{path}, line {row_start + 1}: a quote opens here and is not closed in its row ({error}). "
            "Close the quote, or remove it."
        ) from None


def split_markdown_rows(lines: list[str], header_index: int) -> TableRows:
    """Return the rows of the Markdown table whose header is `lines[header_index]`.

    Emphasis is removed from the cells. Rules such as |---|, and lines without a "|", are omitted.
    """
    records = []
    for line_number, line in enumerate(lines[header_index:], header_index + 1):
        if "|" in line and not MARKDOWN_RULE.fullmatch(line):
            content = line.strip().removeprefix("|").removesuffix("|")
            cells = next(csv.reader([content], delimiter="|", escapechar="\\", quoting=csv.QUOTE_NONE), [])
            records.append((line_number, [re.sub(r"</?[biu]>", "", cell).strip("*_` \t") for cell in cells]))
    return TableRows.from_records(records)
