"""Detection of the label, caption, vector condition and split columns in a table or a metadata file."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from cfg_core.data.config import CAPTION_COLUMN_NAMES
from cfg_core.data.source import ConditionCells, RowLocation, Source, format_label
from cfg_core.data.sources.numeric_columns import NumericColumns
from cfg_core.data.splits import (
    is_held_out_split,
    is_training_split,
    is_unqualified_split,
    parse_split_name,
    resolve_nested_split,
)
from cfg_core.errors import InputError
from cfg_core.utils.tables import normalize_column_name

LABEL_COLUMN_NAMES = ("label", "labels", "class", "fine_label")
_CONTINUOUS_TARGET_THRESHOLD = 20  # A column with more distinct values may not be classes.
MAX_SPLIT_COUNT = 5  # Applies to a split column that is detected from its values alone.
_TRUE_VALUES = {"true", "1", "yes"}
_FALSE_VALUES = {"false", "0", "no", ""}


def has_too_many_classes(labels: pd.Series) -> bool:
    """Return True if `labels` has so many distinct values, one of them unique, that it may be a quantity or a text."""
    counts = labels.value_counts()
    return len(counts) > max(_CONTINUOUS_TARGET_THRESHOLD, len(labels) / 10) and bool((counts == 1).any())


class ConditionColumns(NamedTuple):
    """The columns of one file that condition the model.

    Attributes:
        label: The label column, if one is read.
        caption: The caption column, if one is read.
        vector_columns: The columns of the vector condition, if one is read.
        ignored_columns: Condition columns that are not read. They are not features or split columns either.
        cell_columns: The columns that `data.conditions` names, if they are read.
    """

    label: str | None
    caption: str | None
    vector_columns: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()
    cell_columns: tuple[str, ...] = ()

    @classmethod
    def find(
        cls,
        source: Source,
        columns: Collection[str],
        path: Path,
        split: str,
        label_names: Sequence[str] = LABEL_COLUMN_NAMES,
        caption_names: Sequence[str] = CAPTION_COLUMN_NAMES,
    ) -> Self:
        """Find the label, caption and vector condition columns of a file, by their configured or default names.

        If `data.conditions` or `data.condition_columns` is set, label and caption columns that it does not use are
        ignored. Its own columns are ignored too if `source.for_scoring`, or if a held-out file lacks one of them.

        Args:
            source: Provides the config, and records skipped columns.
            columns: The headers of the file.
            path: The file, for errors.
            split: The split of the file, or "" if it has none.
            label_names: The default names of the label column, in order of preference.
            caption_names: The default names of the caption column, in order of preference.

        Raises:
            InputError: If a training file lacks a configured column, or has no condition although one is required.
        """
        config = source.config
        columns_by_name = {normalize_column_name(column): column for column in columns}
        is_training_file = not split or is_training_split(split)

        def find_column(key: str, name: str | None, default_names: Sequence[str], is_required: bool) -> str | None:
            """Return the header that matches `name`, or the first of `default_names` if `name` is not set, or None.

            If `is_required`, a `name` without a match raises InputError for the config `key`.
            """
            if is_required and name and normalize_column_name(name) not in columns_by_name:
                raise InputError(
                    f"{key}: {path} has no column {name!r}. Choose among its columns: {', '.join(columns)}."
                )
            if name in columns:
                return name
            for candidate in [normalize_column_name(name)] if name else default_names:
                if candidate in columns_by_name:
                    return columns_by_name[candidate]
            return None

        label = find_column("data.label_column", config.label_column, label_names, is_training_file)
        caption = None
        if config.caption_column is not False:
            caption = find_column("data.caption_column", config.caption_column, caption_names, is_training_file)

        if not (config.condition_columns or config.conditions):
            if is_training_file and source.for_training and not (label or caption):
                description = "label or caption" if caption_names else "label"
                raise InputError(
                    f"{path} has no {description} column among {', '.join(columns)}. "
                    "Set data.label_column, or set data.condition_columns to condition on numeric columns."
                )
            return cls(label, caption)

        key = "data.conditions" if config.conditions else "data.condition_columns"
        names = config.condition_cell_columns or config.condition_columns
        is_required = is_training_file and not source.for_scoring
        matches = [find_column(key, name, (), is_required) for name in names]
        selected_columns = tuple(filter(None, matches))
        read_label = label if config.reads_labels else None
        ignored_columns = tuple(name for name in (label, caption) if name and name not in (read_label, *matches))
        for name in ignored_columns:
            source.skip_part(f"the column {name}, since {key} defines the condition")

        if source.for_scoring or not all(matches):
            return cls(read_label, caption=None, ignored_columns=selected_columns + ignored_columns)
        if config.condition_columns:
            return cls(read_label, caption=None, vector_columns=selected_columns, ignored_columns=ignored_columns)
        source.condition_headers.update(zip(names, selected_columns, strict=True))
        return cls(read_label, caption=None, cell_columns=selected_columns, ignored_columns=ignored_columns)

    @property
    def names(self) -> list[str]:
        """All condition columns, whether they are read or ignored."""
        names = (self.label, self.caption, *self.vector_columns, *self.cell_columns, *self.ignored_columns)
        return list(filter(None, names))

    def get_label(self, row: Mapping[str, Any]) -> str | None:
        """Return the class name in `row`: "" if the cell is empty, and None if there is no label column."""
        return format_label(row.get(self.label)) if self.label else None

    def get_caption(self, row: Mapping[str, Any]) -> str | None:
        """Return the caption in `row`: "" if the cell is empty, and None if there is no caption column."""
        return format_label(row.get(self.caption)) if self.caption else None

    def get_cells(self, row: Mapping[str, Any], location: RowLocation) -> ConditionCells | None:
        """Return the cells of `cell_columns` in `row`, or None if there are no such columns."""
        return ConditionCells(location, tuple(map(row.get, self.cell_columns))) if self.cell_columns else None

    def read_vectors(self, numeric: NumericColumns, rows: pd.Index | None = None) -> dict[int, tuple[float, ...]]:
        """Return the vector condition of each of `rows`, or of all rows. Empty if there are no `vector_columns`.

        The result is keyed by line or row number. A cell that is not a finite number raises InputError.
        """
        if not self.vector_columns:
            return {}
        if rows is None:
            rows = numeric.values.index
        values = numeric.to_float32(list(self.vector_columns), "data.condition_columns", rows)
        return dict(zip(rows, map(tuple, values.tolist()), strict=True))


def _is_split_name_column(column: str, values: Collection[str]) -> bool:
    """Return True if the header `column` or its distinct `values` indicate that it names each row's split."""
    name = normalize_column_name(column)
    has_training_value = any(map(is_training_split, values))
    if name.endswith(("split", "partition")) or (name in ("set", "subset") and has_training_value):
        return True
    return len(values) <= MAX_SPLIT_COUNT and has_training_value and any(map(is_held_out_split, values))


def _is_split_flag_column(column: str, value_counts: Counter[str]) -> bool:
    """Return True for a boolean column with a name such as train, is_val or test_mask.

    `value_counts` counts each value of `column`. A mostly true column with "valid" in its name is taken to mark valid
    rows rather than a validation split, and gives False.
    """
    name = normalize_column_name(column)
    true_count = sum(count for value, count in value_counts.items() if value.lower() in _TRUE_VALUES)
    if "valid" in name and true_count > value_counts.total() / 2:  # It marks validity, and not a validation split.
        return False

    has_flag_name = is_unqualified_split(name) or (re.search("^is_|_mask$", name) and parse_split_name(name))
    is_boolean = {value.lower() for value in value_counts} <= _TRUE_VALUES | _FALSE_VALUES
    return bool(has_flag_name) and is_boolean


class SplitColumns(NamedTuple):
    """The columns that assign each row to a split.

    Attributes:
        names: One column of split names, or any number of boolean columns such as is_train.
        are_flags: Whether the columns are boolean.
    """

    names: list[str]
    are_flags: bool

    @classmethod
    def find(cls, source: Source, value_counts: Mapping[str, Counter[str]]) -> Self | None:
        """Return the split columns, or None if there are none.

        Args:
            source: Receives a note, unless the column is named split.
            value_counts: The number of occurrences of each value, for each candidate column.
        """
        candidates = [column for column in value_counts if len(value_counts[column]) > 1]
        candidates.sort(key=lambda column: normalize_column_name(column) != "split")
        name_columns = [column for column in candidates if _is_split_name_column(column, value_counts[column])]
        if name_columns:
            names = name_columns[:1]
        else:
            names = [column for column in candidates if _is_split_flag_column(column, value_counts[column])]
        if not names:
            return None

        if normalize_column_name(names[0]) != "split":
            source.add_note(f"The splits are read from {', '.join(names)}.")
        return cls(names, are_flags=not name_columns)

    def get_split(self, row: Mapping[str, Any], outer_split: str) -> str:
        """Return the split of `row`, which is in a file of the split `outer_split`.

        A validation or test `outer_split` overrides the row. With boolean columns, the split is the name of the true
        column, preferring a held-out one. If none is true, it is "train" if there is no training column, "test" if that
        is the only column, and otherwise "".
        """
        values = {name: unicodedata.normalize("NFKC", format_label(row.get(name))).rstrip(".") for name in self.names}
        if not self.are_flags:
            return resolve_nested_split(outer_split, values[self.names[0]])

        true_flags = [name for name, value in values.items() if value.lower() in _TRUE_VALUES]
        if true_flags:
            split = max(true_flags, key=is_held_out_split)  # A held-out flag takes precedence.
        elif any(map(is_training_split, self.names)):
            split = "test" if len(self.names) == 1 else ""
        else:
            split = "train"
        return resolve_nested_split(outer_split, split)
