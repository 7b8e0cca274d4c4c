"""The reader of tabular data, in which the numeric columns of each row form one vector sample."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfg_core.data.config import MAX_VECTOR_LENGTH
from cfg_core.data.source import (
    Caption,
    ConditionCells,
    RowLocation,
    Sample,
    SerializedBatch,
    format_label,
    truncate_list,
)
from cfg_core.data.sources.columns import LABEL_COLUMN_NAMES, ConditionColumns, SplitColumns, has_too_many_classes
from cfg_core.data.sources.numeric_columns import NumericColumns, map_distinct_values
from cfg_core.data.sources.parquet import ParquetFileSource, open_parquet, read_class_names
from cfg_core.data.splits import is_held_out_split, select_training_splits
from cfg_core.errors import InputError
from cfg_core.utils.tables import WORKBOOK_SUFFIXES, SpellingValidator, normalize_column_name, read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
_TABLE_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "target")
_ID_COLUMN_NAME = re.compile(
    r"(?i:unnamed:?[_ ]\d+(\.\d+)?|index|idx|level_0|__index_level_\d+__|(.*[\W_])?id|id[\W_].*)|.*[a-z]I[dD]"
)
_SUMMARY_ROW_LABEL = r"(grand |sub)?totals?:?|sum|mean|average"
_MIN_ROWS_FOR_ID_DETECTION = 20  # With fewer rows, a feature may be consecutive integers by chance.
_MISSING_CELL_REMEDY = "Fill it in, remove the row, or skip such rows with data.skip_bad=true."


class _TableFile(NamedTuple):
    """One parsed file of a table source."""

    path: Path
    split: str
    cells: pd.DataFrame
    numeric: NumericColumns
    conditions: ConditionColumns
    labels: pd.Series  # The class name of each row, or "" if it has none.
    index_name: str  # What messages call an index of `cells`: "line" or "row".


def _has_at_most_two_numbers(values: pd.Series) -> bool:
    """Return True if `values` has at most two distinct numbers, which is so if none lies between its extremes."""
    return not values.between(values.min(), values.max(), inclusive="neither").any()


def _format_labels(cells: pd.Series) -> pd.Series:
    """Return `format_label` of each of `cells`, and "" for a missing cell."""

    def format_cells(values: pd.Series) -> pd.Series:
        return values.astype(object).map(format_label, na_action="ignore").fillna("")

    return format_cells(cells) if cells.dtype == object else map_distinct_values(cells, format_cells)


def _iter_condition_cells(file: _TableFile, rows: pd.Index) -> Iterator[ConditionCells | None]:
    """Yield the cells of the columns that `data.conditions` names, for each of `rows`."""
    records = file.cells[list(file.conditions.cell_columns)].to_dict("index")
    for row in rows:
        yield file.conditions.get_cells(records[row], RowLocation(file.path, file.index_name, row))


class TableSource(ParquetFileSource):
    """One CSV, TSV or Parquet file, or a directory of Parquet files, without images."""

    def iter_samples(self) -> Iterator[Sample]:
        """Yield each row of the selected splits as a float32 vector of its feature columns, with its condition.

        Raises:
            InputError: If a column is missing, or a cell or a label is invalid. With `data.skip_bad`, rows with
                missing cells are skipped instead.
        """
        for batch in self.iter_serialized_batches():
            values = np.frombuffer(b"".join(batch.contents), np.float32).reshape(len(batch.contents), -1)
            yield from map(Sample, values, batch.labels, batch.held_out, batch.captions, batch.cells)

    def iter_serialized_batches(self) -> Iterator[SerializedBatch]:
        """Yield the samples of `iter_samples`, in one batch for each file."""
        for file, row_splits in zip(self._files, self._row_splits, strict=True):
            rows = row_splits.index[row_splits.isin(self._selected_splits)]
            if not len(rows):
                continue
            missing_columns = [column for column in self._feature_columns if column not in file.cells]
            if missing_columns:
                raise InputError(
                    f"data.source: {file.path} lacks the column(s) {', '.join(truncate_list(missing_columns))}. "
                    "Use the same columns in every file."
                )

            if self.config.skip_bad:
                rows = self._drop_incomplete_rows(file, rows)
                if not len(rows):
                    continue
            labels = file.labels[rows]
            self._validate_labels(file, labels)
            features = file.numeric.to_float32(self._feature_columns, "data.source", rows, _MISSING_CELL_REMEDY)
            yield self._serialize_rows(file, rows, features, labels, row_splits[rows])

    def _serialize_rows(
        self, file: _TableFile, rows: pd.Index, features: np.ndarray, labels: pd.Series, splits: pd.Series
    ) -> SerializedBatch:
        """Return the N `rows` of `file` as a batch, with their `features`, (N, D), and their other conditions."""
        vectors = file.conditions.read_vectors(file.numeric, rows)
        captions: list[Caption] = list(vectors.values()) if vectors else [""] * len(rows)
        cells = list(_iter_condition_cells(file, rows)) if file.conditions.cell_columns else [None] * len(rows)
        held_out_splits = [split for split, is_held_out in self._selected_splits.items() if is_held_out]
        held_out_flags = splits.isin(held_out_splits).tolist()

        example = Sample(features[0], labels.iloc[0], held_out_flags[0], captions[0], cells[0])
        contents = np.ascontiguousarray(features).view(f"V{features[0].nbytes}").ravel().tolist()
        return SerializedBatch(example, contents, labels.tolist(), held_out_flags, captions, cells)

    @cached_property
    def _files(self) -> list[_TableFile]:
        """The parsed content of every file of the source, which is read on first access."""
        return [self._read_file(path, split) for path, split in self._file_splits.items()]

    def _score_header(self, cell: str) -> int:
        """Score how likely `cell` is to be a column name, for the detection of the header line.

        Text scores 1 and a number scores 0. The name of a label or condition column adds `MAX_VECTOR_LENGTH`, so that
        its line outscores any data row.
        """
        score = 1 if re.fullmatch(r"[^\W\d][^,;\t|]*", cell) else 0
        config = self.config
        configured_names = (config.label_column, *config.condition_columns, *config.condition_cell_columns)
        condition_names = (*_TABLE_LABEL_NAMES, *configured_names)
        if normalize_column_name(cell) in (normalize_column_name(name) for name in condition_names if name):
            score += MAX_VECTOR_LENGTH
        return score

    def _read_file(self, path: Path, split: str) -> _TableFile:
        """Parse the table at `path`, of the split `split`, into its cells, numbers, condition columns and labels.

        If a Parquet file declares the class names of its label column, this also sets `classes`.

        Raises:
            InputError: If the file is malformed, its label column is missing or ambiguous, or `data.caption_column`
                selects a column.
        """
        if path.suffix.lower() == ".parquet":
            with open_parquet(path) as file:
                cells = file.read().to_pandas().reset_index(drop=True).rename(columns=str)
                class_names = read_class_names(file.schema_arrow)
            index_name = "row"
        else:
            cells = read_table(path, self._score_header)
            class_names = {}
            index_name = "line"

        conditions = ConditionColumns.find(
            self, list(cells), path, split, label_names=_TABLE_LABEL_NAMES, caption_names=()
        )
        if conditions.caption:
            raise InputError(
                f"data.caption_column={conditions.caption}: tables do not support captions. "
                "Use a label column or data.condition_columns instead."
            )

        for name in class_names.keys() & conditions.cell_columns:
            cells[name] = cells[name].map(format_label).map(class_names[name])
            self.declared_classes[name] = list(class_names[name].values())

        unparsed_columns = [name for name in conditions.cell_columns if name != conditions.label]
        numeric = NumericColumns(cells.drop(columns=unparsed_columns), path, index_name)
        labels = pd.Series("", cells.index)
        if column := conditions.label:
            candidates = [name for name in cells if normalize_column_name(name) in _TABLE_LABEL_NAMES]
            if len(candidates) > 1 and not self.config.label_column:
                raise InputError(
                    f"data.label_column: {path} has {' and '.join(candidates)}. Set data.label_column to one of them."
                )
            labels = _format_labels(cells[column])
            if numeric.is_numeric(column):
                labels = labels.str.replace(r",0+$", "", regex=True).mask(numeric.get_missing_mask(column), "")
            if column in class_names:
                labels = labels.map(class_names[column]).fillna("")
                self.classes = list(class_names[column].values())
        return _TableFile(
            path=path,
            split=split,
            cells=cells,
            numeric=numeric,
            conditions=conditions,
            labels=labels,
            index_name=index_name,
        )

    @cached_property
    def _schema_file(self) -> _TableFile:
        """The file that determines the role of each column: the first training file, if there is one."""
        training_splits = select_training_splits({file.split for file in self._files})
        return min(self._files, key=lambda file: (file.split not in training_splits, is_held_out_split(file.split)))

    @cached_property
    def _split_columns(self) -> SplitColumns | None:
        """The columns that assign rows to splits, such as split or is_train, or None if there are none."""
        file = self._schema_file
        value_counts = {}
        for column in file.cells:
            # A numeric column can denote splits only as a boolean flag, so it has at most two distinct numbers.
            if column not in file.conditions.names and _has_at_most_two_numbers(file.numeric.values[column]):
                value_counts[column] = Counter(map(format_label, file.cells[column].astype(str).tolist()))
        return SplitColumns.find(self, value_counts)

    @cached_property
    def _row_splits(self) -> list[pd.Series]:
        """The split of each row, for each of `_files`."""
        return [self._get_row_splits(file) for file in self._files]

    def _get_row_splits(self, file: _TableFile) -> pd.Series:
        """Return the split name of each row of `file`: from the split columns if it has them, else the file's split."""
        split_columns = self._split_columns
        if not split_columns or not set(split_columns.names) <= set(file.cells):
            return pd.Series(file.split, file.cells.index)

        @cache
        def get_split(*values: object) -> str:
            return split_columns.get_split(dict(zip(split_columns.names, values, strict=True)), file.split)

        columns = [map(format_label, file.cells[name].tolist()) for name in split_columns.names]
        return pd.Series(list(map(get_split, *columns)), file.cells.index)

    @cached_property
    def _selected_splits(self) -> dict[str, bool]:
        """Whether each split that is read is held out, keyed by its name.

        The first access calls `select_splits`, and raises InputError if there are no rows.
        """
        labels_by_split: dict[str, set[str]] = {}
        conditioned_splits = set()
        for file, row_splits in zip(self._files, self._row_splits, strict=True):
            for split, labels in file.labels.groupby(row_splits):
                labels_by_split.setdefault(split, set()).update(labels.unique())
                if file.conditions.vector_columns or file.conditions.cell_columns:
                    conditioned_splits.add(split)
        if not labels_by_split:
            raise InputError(f"data.source: {self.path} has no rows. Add a row for each sample.")
        return self.select_splits(labels_by_split, conditioned_splits)

    @cached_property
    def _feature_columns(self) -> list[str]:
        """The numeric columns that form a sample: all except condition, split and id columns.

        If `real_columns` is set, they are those that match it, in its order. The first access sets `columns` and
        `label_column`, and records the non-numeric and id columns as skipped. It raises InputError unless there are 1
        to `MAX_VECTOR_LENGTH` features.
        """
        file = self._schema_file
        reserved_columns = file.conditions.names
        if self._split_columns:
            reserved_columns = reserved_columns + self._split_columns.names

        feature_columns = []
        for column in file.cells.columns.drop(reserved_columns):
            if reason := self._get_exclusion_reason(file, column):
                self.skip_part(f"the column {column}, {reason}")
            else:
                feature_columns.append(column)
        if not 0 < len(feature_columns) <= MAX_VECTOR_LENGTH:
            raise InputError(
                f"data.source: {file.path} has {len(feature_columns)} numeric feature columns, but must have 1 to "
                f"{MAX_VECTOR_LENGTH:,}. If it lists images, name it metadata.csv and set data.source to its directory."
            )

        if self.real_columns:
            feature_columns = self._match_real_columns(feature_columns)
        self.columns = feature_columns
        self.label_column = file.conditions.label
        self.add_note(f"The values are the columns {', '.join(truncate_list(feature_columns))}.")
        return feature_columns

    def _match_real_columns(self, feature_columns: list[str]) -> list[str]:
        """Return `feature_columns` in the order of `real_columns`, the columns of the real data to compare with.

        Names match exactly, or else ignoring case, spaces and hyphens. Other columns are recorded as skipped.

        Raises:
            InputError: If a real column has no distinct match.
        """
        columns_by_name = {normalize_column_name(column): column for column in feature_columns}
        matches = [
            name if name in feature_columns else columns_by_name.get(normalize_column_name(name), "")
            for name in self.real_columns
        ]
        unmatched_names = [name for name, match in zip(self.real_columns, matches, strict=True) if not match]
        if unmatched_names or len(set(matches)) < len(matches):
            names = ", ".join(truncate_list(unmatched_names or self.real_columns))
            raise InputError(
                f"data.source: {self._schema_file.path} has no distinct numeric column for the real data's {names}. "
                "Add or rename its columns to match."
            )

        for column in feature_columns:
            if column not in matches:
                self.skip_part(f"the column {column}, which the real data lacks")
        return matches

    def _get_exclusion_reason(self, file: _TableFile, column: str) -> str | None:
        """Return why `column` is not a feature, or None if it is one. A feature that may be an id gets a note."""
        if not file.numeric.is_numeric(column):
            return "which is not numeric"

        values = file.numeric.values[column].dropna()
        is_integer = (np.trunc(values) == values).all()
        if is_integer and _ID_COLUMN_NAME.fullmatch(column):
            return "which is named as an index or an id"
        if is_integer and values.is_unique and len(values) >= _MIN_ROWS_FOR_ID_DETECTION:
            if np.ptp(values) == len(values) - 1:
                return "which numbers the rows"
            self.add_note(
                f"The column {column} is used as a feature, but its values are unique integers. "
                "Remove it if it is an id."
            )
        return None

    def _drop_incomplete_rows(self, file: _TableFile, rows: pd.Index) -> pd.Index:
        """Return those of `rows` that have all features and conditions, and record the others as skipped."""
        columns = [*self._feature_columns, *file.conditions.vector_columns]
        is_missing = pd.DataFrame({column: file.numeric.get_missing_mask(column) for column in columns})
        if file.conditions.label:
            is_missing[file.conditions.label] = file.labels == ""
        is_missing = is_missing.loc[rows]

        is_incomplete = is_missing.any(axis=1)
        for row, column in is_missing[is_incomplete].idxmax(axis=1).items():
            self.skip_file(f"{self.get_display_name(file.path)}, {file.index_name} {row}", f"{column} is missing")
        return rows[~is_incomplete]

    def _validate_labels(self, file: _TableFile, labels: pd.Series) -> None:
        """Raise InputError for missing labels, summary rows, continuous values or inconsistent spellings."""
        column = file.conditions.label
        if not column or labels.empty:
            return

        def raise_if_any(is_invalid: pd.Series, explanation: str) -> None:
            """Raise InputError for the first row where `is_invalid` holds, with its label followed by `explanation`."""
            if is_invalid.any():
                row = is_invalid.idxmax()
                value = repr(labels[row]) if labels[row] else "missing"
                raise InputError(f"data.source: {file.path}, {file.index_name} {row}: {column} is {value}{explanation}")

        raise_if_any(labels == "", f". {_MISSING_CELL_REMEDY}")
        is_summary = labels.drop_duplicates(keep=False).str.fullmatch(_SUMMARY_ROW_LABEL, case=False)
        raise_if_any(is_summary, ", which indicates a summary row. Remove such rows.")

        if file.numeric.is_numeric(column):
            remedy = f"To condition on its value, set data.condition_columns={column}"
            raise_if_any(file.numeric.values[column][labels.index] % 1 > 0, f", which is not a class. {remedy}")
            if not self.config.label_column and has_too_many_classes(labels):
                raise InputError(
                    f"data.source: {column} in {file.path} has {labels.nunique():,} distinct numbers, so it may be a "
                    f"continuous target. {remedy}. If they are classes, set data.label_column={column}"
                )

        spelling_validator = SpellingValidator(file.path)
        for row, label in labels.drop_duplicates().items():
            spelling_validator.validate_spelling(label, row)
