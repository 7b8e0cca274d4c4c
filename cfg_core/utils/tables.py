"""Reading of delimited and Markdown tables with line-numbered errors, and writing of spreadsheet-safe CSV."""

import re
import unicodedata
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cfg_core.errors import InputError
from cfg_core.utils.table_rows import FORMULA_PREFIXES, MARKDOWN_RULE, TableRows, split_csv_rows, split_markdown_rows

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 100
_CODE_FENCE = "```"


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file, without any byte-order mark.

    Raises:
        InputError: If the file is unreadable or has another encoding.
    """
    encoding_message = f"{path} is not UTF-8 text. Save it as UTF-8."
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(encoding_message) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:  # UTF-16 without a byte-order mark decodes as UTF-8 with NUL characters.
        raise InputError(encoding_message)
    return text


def normalize_column_name(header: str) -> str:
    """Return `header` in lower case, with underscores for spaces and hyphens: "File name" becomes "file_name"."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def _strip_formatting(text: str) -> str:
    """Return `text` without terminal colour codes, HTML emphasis, enclosing ** or a zero fraction (3.0 becomes 3)."""
    text = re.sub(r"\x1b\[[\d;]*m|</?(b|i|u|em|strong)>|&nbsp;", "", text)
    text = re.sub(r"^\*\*(.+)\*\*$", r"\1", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


class SpellingValidator:
    """Detects values of one column that differ only in case, whitespace, formatting or trailing periods.

    Such values may be typing errors or distinct categories, so they are neither merged nor accepted.

    Args:
        path: The file that errors name.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first_spellings: dict[str, str] = {}

    def validate_spelling(self, name: str, line_number: int) -> None:
        """Record `name`, and raise InputError if an earlier name is another spelling of it."""
        normalized = unicodedata.normalize("NFKC", _strip_formatting(name)).casefold().rstrip(".")
        normalized = " ".join(normalized.split())
        first_spelling = self._first_spellings.setdefault(normalized, name)
        if first_spelling != name:
            raise InputError(
                f"{self._path}, line {line_number}: {name!r} and {first_spelling!r} differ only in case, spacing or "
                "formatting. Use one spelling if they are the same value, or rename one if they are not."
            )


def read_csv(path: Path, required_columns: Collection[str]) -> pd.DataFrame:
    """Read a table with `read_table`, allowing multiline cells, and normalize its column names.

    Raises:
        InputError: If the table is malformed, or lacks one of the normalized names in `required_columns`.
    """
    table = read_table(path, lambda header: normalize_column_name(header) in required_columns, has_free_text=True)
    if not set(required_columns) <= set(map(normalize_column_name, table)):
        raise InputError(
            f"{path} requires the columns {', '.join(required_columns)}, but its headers are {', '.join(table)}. "
            "Rename a column, or add the missing one."
        )
    table = table.rename(columns=normalize_column_name)
    _validate_unique_headers(path, table)
    return table


def read_table(path: Path, score_header: Callable[[str], int], has_free_text: bool = False) -> pd.DataFrame:
    """Read a CSV, TSV or Markdown table, and detect its header line and its separator.

    Args:
        path: A UTF-8 text file.
        score_header: Scores a cell as a column name. The header line and the separator maximize the sum of the scores.
        has_free_text: Whether cells contain text such as captions. If False, a quoted cell that spans lines which each
            look like a complete row is reported as an unclosed quote.

    Returns:
        The cells as stripped strings, indexed by 1-based line number. Blank rows and repeated headers are dropped. A
        column without a header is named unnamed_N, or dropped if it is empty.

    Raises:
        InputError: If the file is unreadable, or has no rows, a malformed row or duplicate headers.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook; save its sheet as CSV (UTF-8), and use that file instead.")
    lines = unicodedata.normalize("NFC", read_text(path)).removesuffix("\n").split("\n")

    header_index, separator = _detect_header(lines, score_header)
    line_below_header = lines[header_index + 1] if header_index + 1 < len(lines) else ""
    if separator == "|" and MARKDOWN_RULE.fullmatch(line_below_header):
        rows = split_markdown_rows(lines, header_index)
    else:
        rows = split_csv_rows(path, lines, header_index, separator, has_free_text)

    rows = rows.select_rows(rows.has_text())
    rows = rows.select_rows(~_find_equal_rows(rows, [_CODE_FENCE]))
    header = rows.get_row(0) if header_index + 1 in rows.line_numbers[:1] else []
    rows = rows.select_rows(~_find_equal_rows(rows, header))  # Concatenated files repeat the header.
    if not len(rows):
        raise InputError(f"{path} has no rows below its header. Add at least one row.")

    names = []
    columns = []
    for index, column in enumerate(rows.get_columns(_infer_column_count(path, header, rows, separator))):
        name = header[index]
        if name or pc.not_equal(column, "").true_count:
            names.append(name or f"unnamed_{index + 1}")
            columns.append(column.to_pandas())
    table = pd.concat(columns, axis=1, keys=names).set_axis(rows.line_numbers)
    _validate_unique_headers(path, table)
    return table


def _detect_header(lines: list[str], score_header: Callable[[str], int]) -> tuple[int, str]:
    """Return the 0-based index of the header in `lines`, and the column separator.

    Among the first `_MAX_HEADER_LINE` lines and all separators, the pair whose cells have the highest total
    `score_header` is selected. Ties go to more cells, then to earlier lines.
    """

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int]:
        """Return the total header score and the cell count for `candidate`, a line index and a separator."""
        index, separator = candidate
        cells = [cell.strip().strip('"') for cell in lines[index].split(separator)]
        return sum(map(score_header, cells)), len(cells)

    candidates = product(range(min(len(lines), _MAX_HEADER_LINE)), _SEPARATORS)
    return max(candidates, key=score_candidate, default=(0, ","))


def _infer_column_count(path: Path, header: list[str], rows: TableRows, separator: str) -> int:
    """Return the number of columns, and raise InputError for a row with another number of cells.

    Trailing empty cells are allowed on every line, or on the header alone.
    """
    last_named_column = max((number for number, name in enumerate(header, 1) if name), default=0)
    modal_cell_count = mode(rows.lengths.tolist())
    column_count = min(len(header), max(last_named_column, modal_cell_count))

    is_short = rows.lengths < column_count
    is_invalid = is_short | ((rows.lengths > column_count) & rows.has_text(last_named_column))
    if is_invalid.any():
        index = is_invalid.argmax()
        remedy = "Add the missing cells." if is_short[index] else f"Quote values that contain {separator!r}."
        raise InputError(
            f"{path}, line {rows.line_numbers[index]}: {rows.lengths[index]} cell(s) for {column_count} columns. "
            f"{remedy}"
        )
    return column_count


def _find_equal_rows(rows: TableRows, cells: list[str]) -> np.ndarray:
    """Return whether each of the non-empty `rows` equals `cells` after `normalize_column_name`, (N,)."""
    is_equal = rows.lengths == len(cells)
    if not is_equal.any():
        return is_equal

    # Normalizing is slow, so only the rows whose first cell has the same initial are compared.
    (initial,) = _extract_initials(pa.array(cells[:1]))
    is_equal &= np.asarray(pc.equal(_extract_initials(rows.get_column(0)), initial))
    names = list(map(normalize_column_name, cells))
    for index in np.flatnonzero(is_equal).tolist():
        is_equal[index] = list(map(normalize_column_name, rows.get_row(index))) == names
    return is_equal


def _extract_initials(texts: pa.Array) -> pa.Array:
    """Return the first character of each of `texts` in lower case, ignoring leading hyphens, underscores and spaces."""
    return pc.utf8_lower(pc.utf8_slice_codeunits(pc.utf8_ltrim(texts, "-_ "), 0, 1))


def _validate_unique_headers(path: Path, table: pd.DataFrame) -> None:
    """Raise InputError, naming the file `path`, if two columns of `table` have the same name."""
    duplicates = table.columns[table.columns.duplicated()].unique()
    if len(duplicates):
        raise InputError(f"{path} has more than one column named {', '.join(duplicates)}. Make the headers unique.")


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if it is text that a spreadsheet would evaluate, such as "=1+1"."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def to_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV, without its index.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe, which `read_table` removes.
    """
    text_columns = {name: table[name].map(_escape_formula) for name in table.select_dtypes(exclude="number")}
    escaped_table = table.assign(**text_columns).rename(columns=_escape_formula)
    return escaped_table.to_csv(index=False, lineterminator="\n")
