"""Collection of the cells that `data.conditions` names, and their decoding as classes, captions, vectors or images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfg_core.data.condition_images import ConditionImages, SpooledCell, write_downsampled_images
from cfg_core.data.config import IMAGE_SUFFIXES, MAX_VECTOR_LENGTH, ConditionConfig, ConditionKind
from cfg_core.data.dataset import SAMPLES_FILE, get_file_prefix
from cfg_core.data.source import ConditionCells, RowLocation, Source, format_label
from cfg_core.data.sources.columns import has_too_many_classes
from cfg_core.data.sources.numeric_columns import NumericColumns
from cfg_core.errors import InputError
from cfg_core.utils.tables import SpellingValidator


@dataclass
class DecodedCondition:
    """One condition of all samples. Each series is indexed by the sample's row, in the order of the source.

    Attributes:
        name: Its name in `data.conditions`, or "" for the labels and captions of a source that is read without it.
        kind: Its kind, or None if `name` is "".
        labels: The class name of each sample, or "" if there are no classes.
        captions: The caption or the vector of each sample, or "" if there are none.
        image_hashes: The content hash of each sample's condition image, or 0 if there are none.
        image_shape: The (C, H, W) of the condition images.
        declared_classes: The class names in label order, if the source declares them.
        component_names: The name of each component of a vector.
        label_column: The header of the classes, if the source is a table.
    """

    name: str = ""
    kind: ConditionKind | None = None
    labels: pd.Series | str = ""
    captions: pd.Series | str = ""
    image_hashes: pd.Series | int = 0
    image_shape: tuple[int, ...] = ()
    declared_classes: Sequence[str] = ()
    component_names: Sequence[str] = ()
    label_column: str | None = None


class ConditionDecoder:
    """Accumulates the condition cells of a source's samples, and then decodes each condition.

    Encoded images and arrays with several axes are spooled to disk, so that memory does not grow with their size.

    Args:
        source: The source of the samples.
        spool_directory: An empty directory for temporary files.

    Attributes:
        skipped_rows: The rows that lack a usable condition, if `data.skip_bad` is set.
    """

    def __init__(self, source: Source, spool_directory: Path) -> None:
        self.skipped_rows: set[int] = set()
        self._source = source
        self._locations: list[RowLocation] = []
        self._cells: dict[str, list[Any]] = {column: [] for column in source.config.condition_cell_columns}
        self._images = {
            column: ConditionImages(source, spool_directory / str(index)) for index, column in enumerate(self._cells)
        }

    def add_cells(self, cells: ConditionCells | None) -> None:
        """Append the cells of the next sample. Raise InputError if they are required and the source has none."""
        if not self._cells:
            return
        if cells is None:
            raise InputError(
                f"data.conditions: {self._source.config.source} has no column {next(iter(self._cells))!r}. Set "
                "data.source to a table, Parquet files, an .npz file, or images with a metadata.csv."
            )
        self._locations.append(cells.location)
        for column, value in zip(self._cells, cells.values, strict=True):
            self._cells[column].append(self._store_cell(column, value))

    def _store_cell(self, column: str, value: Any) -> Any:
        """Return what is kept in memory of a cell of the last row: a scalar, a float32 vector or a `SpooledCell`."""
        if isinstance(value, dict):  # The hub's image struct.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, np.generic):
            value = value.item()
            return format_label(value) if isinstance(value, bytes) else value
        if isinstance(value, bytes):
            return self._images[column].write_cell(value)
        if not isinstance(value, list | np.ndarray):
            return None if pd.isna(value) else value

        array = _to_numeric_array(value)
        if array is None:
            raise InputError(
                f"data.conditions: {self._locations[-1]}: {column} is a list, but not a rectangular array of numbers. "
                "Give each sample one class, one caption, an array of numbers or an image."
            )
        if array.ndim > 1:
            return self._images[column].write_cell(array)
        with np.errstate(over="ignore"):
            return array.astype(np.float32)

    def decode_conditions(self, labels: pd.Series, example: np.ndarray, directory: Path) -> list[DecodedCondition]:
        """Decode each of `data.conditions`, after the cells of all samples have been added.

        Args:
            labels: The source's own class name of each sample, or "".
            example: One sample, which has the shape and the dtype of all.
            directory: The cache directory, which has the file of samples and receives those of image conditions.

        Raises:
            InputError: If a cell is missing or does not suit the kind of its condition.
        """
        source = self._source
        conditions = []
        for index, config in enumerate(source.config.conditions):
            image_path = directory / f"{get_file_prefix(index)}{SAMPLES_FILE}"
            if config.downsample:
                shape, hashes = write_downsampled_images(config, directory / SAMPLES_FILE, example, image_path)
                condition = DecodedCondition(config.name, "image", image_hashes=hashes, image_shape=shape)
            elif config.is_source_label:
                if (labels == "").all():
                    raise InputError(
                        f"data.conditions: {source.config.source} has no labels. Add them, set data.label_column, or "
                        f"remove {config.name} from data.conditions."
                    )
                condition = DecodedCondition(config.name, "class")
            else:
                condition = self._decode_columns(config, example, image_path)

            if source.config.reads_labels and (config.is_source_label or len(source.config.conditions) == 1):
                condition.labels = labels
                condition.declared_classes = source.classes
                condition.label_column = source.label_column
            conditions.append(condition)
        return conditions

    def _decode_columns(self, config: ConditionConfig, example: np.ndarray, image_path: Path) -> DecodedCondition:
        """Decode a condition that is read from columns. The images of an image condition go to `image_path`."""
        columns = {column: self._get_present_cells(column) for column in config.column_names}
        column, cells = next(iter(columns.items()))
        kind = config.declared_kind or self._infer_kind(config, cells)

        if kind == "vector":
            vectors = pd.concat([self._read_numbers(*item) for item in columns.items()], axis=1, join="inner")
            if vectors.shape[1] > MAX_VECTOR_LENGTH:
                raise InputError(
                    f"data.conditions: {config.name} has {vectors.shape[1]:,} components, but the limit is "
                    f"{MAX_VECTOR_LENGTH:,}. Save shorter vectors."
                )
            captions = pd.Series(map(tuple, vectors.to_numpy().tolist()), vectors.index)
            return DecodedCondition(config.name, kind, captions=captions, component_names=list(vectors))

        if kind == "image":
            self._validate_cells(column, cells, cells.map(_is_image_cell), "is not an image or the name of one")
            contents = {row: self._resolve_file_name(row, cell) for row, cell in cells.items()}
            shape, hashes = self._images[column].write_images(config, contents, self._locations, example, image_path)
            self.skipped_rows.update(cells.index.difference(hashes.index))
            return DecodedCondition(config.name, kind, image_hashes=hashes, image_shape=shape)

        self._validate_cells(column, cells, cells.map(np.isscalar), f"is not a single value, as a {kind} must be")
        texts = cells.map(format_label)
        if kind == "caption":
            return DecodedCondition(config.name, kind, captions=texts)

        if self._locations[0].index_name == "line":  # Only text files are typed by hand.
            spelling_validator = SpellingValidator(self._locations[0].path)
            for row, text in texts.drop_duplicates().items():
                spelling_validator.validate_spelling(text, self._locations[row].number)
        header = self._source.condition_headers.get(column, column)
        return DecodedCondition(
            config.name,
            kind,
            labels=texts,
            declared_classes=self._source.declared_classes.get(header, ()),
            label_column=header if self._source.columns else None,
        )

    def _get_present_cells(self, column: str) -> pd.Series:
        """Return the cells of `column` that are not missing, by row.

        Raises:
            InputError: If all are missing, or if any is and `data.skip_bad` is not set.
        """
        cells = pd.Series(self._cells[column], dtype=object)
        scalars = cells[cells.map(np.isscalar)]
        is_blank = scalars.map(format_label) == ""
        numeric = self._parse_numbers(scalars)
        if numeric.is_numeric("cells"):
            is_blank |= numeric.get_missing_mask("cells")
        is_missing = cells.isna() | is_blank.reindex(cells.index, fill_value=False)

        if is_missing.all() or not self._source.config.skip_bad:
            self._validate_cells(
                column, cells, ~is_missing, "is missing", "Fill it in, or skip such samples with data.skip_bad=true."
            )
        for row in cells.index[is_missing]:
            self._source.skip_file(str(self._locations[row]), f"{column} is missing")
            self.skipped_rows.add(row)
        return cells[~is_missing]

    def _parse_numbers(self, scalars: pd.Series) -> NumericColumns:
        """Parse `scalars` as the one column, "cells", of a table."""
        return NumericColumns(scalars.infer_objects().to_frame("cells"), self._source.path, "row")

    def _infer_kind(self, config: ConditionConfig, cells: pd.Series) -> ConditionKind:
        """Return the kind of a condition of one column, from its `cells`. Raise InputError if that is ambiguous."""
        (column,) = config.column_names
        if cells.map(_is_image_cell).mean() > 0.5:
            return "image"
        if not cells.map(np.isscalar).all():
            return "vector"
        if self._source.condition_headers.get(column) in self._source.declared_classes:
            return "class"

        numeric = self._parse_numbers(cells)
        is_numeric = numeric.is_numeric("cells")
        if is_numeric and (numeric.values["cells"] % 1 > 0).any():
            return "vector"
        if has_too_many_classes(cells):
            other_kind = "vector" if is_numeric else "caption"
            raise InputError(
                f"data.conditions: {column} has {cells.nunique():,} distinct values in {len(cells):,} samples, so it "
                f"may be a {other_kind} and not a class. Set its kind, as in "
                f"{config.format_with('kind', other_kind)}."
            )
        return "class"

    def _read_numbers(self, column: str, cells: pd.Series) -> pd.DataFrame:
        """Return the float32 components in `cells`, by row, under the header `column`, or column_0, column_1, ...

        An array with several axes is flattened. A cell that is not finite or has another length raises InputError.
        """
        if cells.map(np.isscalar).all():
            values = self._parse_numbers(cells).values.to_numpy()
        else:
            arrays = cells.map(self._images[column].read_array)
            is_array = arrays.map(lambda cell: isinstance(cell, np.ndarray))
            self._validate_cells(column, cells, is_array, "is not an array of numbers")
            length = arrays.iloc[0].size
            self._validate_cells(column, cells, arrays.map(np.size) == length, f"does not have {length} numbers")
            values = np.stack([array.ravel() for array in arrays])

        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        self._validate_cells(column, cells, np.isfinite(values).all(1), "is not a finite number, or an array of them")
        names = [column] if values.shape[1] == 1 else [f"{column}_{index}" for index in range(values.shape[1])]
        return pd.DataFrame(values, cells.index, names)

    def _resolve_file_name(self, row: int, cell: str | SpooledCell) -> Path | SpooledCell:
        """Return the path that the file name `cell` denotes, and add it to `linked_files`. Return other cells as is."""
        if isinstance(cell, SpooledCell):
            return cell
        path = self._locations[row].path.parent / cell.strip().replace("\\", "/")
        self._source.linked_files[path] = None
        return path

    def _validate_cells(
        self,
        column: str,
        cells: pd.Series,
        is_valid: pd.Series | np.ndarray,
        problem: str,
        remedy: str = "Correct it, or set the condition's kind.",
    ) -> None:
        """Raise InputError for the first of `cells` at which the mask `is_valid` is False."""
        invalid_cells = cells[~np.asarray(is_valid, bool)]
        if len(invalid_cells):
            cell = invalid_cells.iloc[0]
            subject = f"{column}={cell!r}" if np.isscalar(cell) and cell != "" else column
            raise InputError(
                f"data.conditions: {self._locations[invalid_cells.index[0]]}: {subject} {problem}. {remedy}"
            )


def _to_numeric_array(value: list[Any] | np.ndarray) -> np.ndarray | None:
    """Return `value` as a non-empty numeric or boolean array, or None if it is ragged or has other items."""
    try:
        array = np.asarray(value)
        if array.dtype == object:  # pandas represents a nested list as an array of arrays.
            array = np.array([_to_numeric_array(item) if np.ndim(item) else item for item in array])
    except ValueError:
        return None
    return array if array.size and array.dtype.kind in "biuf" else None


def _is_image_cell(cell: Any) -> bool:
    """Return True if `cell` is spooled, or is a file name with the suffix of an image."""
    return isinstance(cell, SpooledCell) or (isinstance(cell, str) and cell.strip().lower().endswith(IMAGE_SUFFIXES))
