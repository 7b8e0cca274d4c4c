"""Identification of the sample, label and condition arrays of each split in an .npz or .npy file."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfg_core.data.source import Source, format_label
from cfg_core.data.sources.columns import SplitColumns
from cfg_core.data.splits import is_held_out_split, is_unqualified_split, parse_split_name, select_training_splits
from cfg_core.data.statistics import STATISTICS_ARRAYS
from cfg_core.errors import InputError
from cfg_core.utils.cache import create_scratch_directory

# In order of preference. np.savez names positional arrays arr_0 and arr_1, as in ADM's sample files.
_SAMPLE_KEYWORDS = ("x", "images", "image", "imgs", "samples", "data", "features", "arr_0")
_LABEL_KEYWORDS = ("y", "labels", "label", "targets", "target", "arr_1")


def _match_arrays_by_split(array_names: Sequence[str], keywords: Sequence[str]) -> dict[str, str]:
    """Map each split to the array whose name is the split with one of `keywords` as a prefix or a suffix.

    For the keyword "x", the names x_train, trainX and Xtrain have the split "train", and x has the split "".
    """
    arrays_by_split: dict[str, str] = {}
    for keyword, name in product(keywords, array_names):
        match = re.fullmatch(f"{re.escape(keyword)}(.*)|(.*){re.escape(keyword)}", name.lower())
        if not match:
            continue
        affix = match[1] or match[2] or ""
        split = affix.strip("-_. ")
        is_delimited = split != affix or not split
        if (is_delimited or is_unqualified_split(split)) and name not in arrays_by_split.values():
            arrays_by_split.setdefault(split, name)
    return arrays_by_split


class ArraySplit(NamedTuple):
    """The arrays of one split.

    Attributes:
        sample_array: The name of the array of samples.
        labels: The class name of each sample in the split. Empty if the split has no labels.
        rows: Selects the split's rows of the sample array.
        condition_arrays: The names of the arrays that `data.conditions` or `data.condition_columns` selects, in order.
    """

    sample_array: str
    labels: np.ndarray
    rows: np.ndarray | slice = slice(None)
    condition_arrays: tuple[str, ...] = ()


class ArrayFileSource(Source):
    """Base class for files whose arrays have names such as x and y, or x_train and y_train.

    If only one array is neither labels nor conditions, it is the sample array, whatever its name.
    """

    @contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        """Convert an error from a corrupt archive or a pickled array within the block to an InputError."""
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            raise InputError(
                f"data.source: {self.path} is not an {self.path.suffix.lower()} file of numeric or string arrays "
                f"({error}). Save it with NumPy, without object arrays."
            ) from None

    @cached_property
    def _archive_members(self) -> dict[str, str]:
        """The zip member of each array, keyed by array name. An .npy file is one array, x, with no member."""
        if self.path.suffix.lower() == ".npy":
            return {"x": ""}
        with self._wrap_read_errors(), zipfile.ZipFile(self.path) as archive:
            return {member.removesuffix(".npy"): member for member in archive.namelist()}

    def _map_array(self, name: str) -> np.ndarray:
        """Memory-map the array `name` read-only.

        A member of an .npz file is extracted to a temporary file, which occupies disk space until it is unmapped.
        """
        with self._wrap_read_errors(), create_scratch_directory() as scratch_directory:
            path = self.path
            if member := self._archive_members[name]:
                with zipfile.ZipFile(self.path) as archive:
                    path = Path(archive.extract(member, scratch_directory))
            return np.asarray(np.lib.format.open_memmap(path, "r"))

    @cached_property
    def _selected_splits(self) -> list[tuple[ArraySplit, bool]]:
        """Each split that is read, and whether it is held out. Training splits come first."""
        splits = self._find_splits()
        labels_by_split = {name: set(split.labels) for name, split in splits.items()}
        conditioned_splits = [name for name, split in splits.items() if split.condition_arrays]
        selected_splits = self.select_splits(labels_by_split, conditioned_splits)
        return [(splits[name], is_held_out) for name, is_held_out in selected_splits.items()]

    def _find_splits(self) -> dict[str, ArraySplit]:
        """Return all splits of the file, keyed by name, and record the unused arrays as skipped.

        Labels are ignored if other conditions replace them. A single split is divided further if another array
        assigns its rows to splits.

        Raises:
            InputError: If the sample array or a required label or condition array is missing, or labels are invalid.
        """
        names = list(self._archive_members)
        label_arrays = _match_arrays_by_split(names, _LABEL_KEYWORDS)
        config_key = "data.conditions" if self.config.conditions else "data.condition_columns"
        columns = self.config.condition_cell_columns or self.config.condition_columns
        condition_arrays = {column: _match_arrays_by_split(names, [column.lower()]) for column in columns}
        sample_arrays = self._find_sample_arrays(label_arrays, condition_arrays.values())
        training_splits = select_training_splits(sample_arrays)
        for column, arrays_by_split in condition_arrays.items():
            if not (self.for_scoring or arrays_by_split.keys() >= set(training_splits)):
                raise InputError(
                    f"{config_key}: {self.path} has no array {column} for its training samples. "
                    f"Choose among its arrays: {', '.join(names)}."
                )
        if not self.config.reads_labels:
            label_arrays = {}
        self._note_ignored_label_column([label_arrays[split] for split in training_splits if split in label_arrays])

        splits = {}
        used_arrays = set(STATISTICS_ARRAYS)
        for split, sample_array in sample_arrays.items():
            used_arrays.add(sample_array)
            labels = np.empty(0)
            if split in label_arrays:
                used_arrays.add(label_arrays[split])
                if split in training_splits or is_held_out_split(split):
                    labels = self._read_labels(label_arrays[split])
            split_conditions: tuple[str, ...] = ()
            if not self.for_scoring and all(split in arrays for arrays in condition_arrays.values()):
                split_conditions = tuple(arrays[split] for arrays in condition_arrays.values())
                used_arrays.update(split_conditions)
            splits[split] = ArraySplit(sample_array, labels, condition_arrays=split_conditions)

        unused_arrays = [name for name in names if name not in used_arrays]
        if unused_arrays and len(splits) == 1:
            splits, unused_arrays = self._partition_by_split_arrays(splits, unused_arrays)
        if not self.for_scoring:
            for name in unused_arrays:
                self.skip_part(f"the array {name}")
        return splits

    def _note_ignored_label_column(self, training_label_arrays: list[str]) -> None:
        """Add a note if `data.label_column` names something other than the label arrays that are read.

        This is not an error, because the key also applies to the tables of samples that are compared with this file.
        """
        column = self.config.label_column
        if not column or not training_label_arrays or self.for_scoring:
            return
        if not _match_arrays_by_split(training_label_arrays, [column.lower()]):
            self.add_note(
                f"data.label_column={column} does not apply to {self.path.name}, whose labels are read from "
                f"{', '.join(training_label_arrays)}. To use other labels or none, replace or remove that array."
            )

    def _find_sample_arrays(
        self, label_arrays: dict[str, str], condition_arrays: Collection[dict[str, str]]
    ) -> dict[str, str]:
        """Return the name of each split's sample array. The arguments likewise map splits to array names.

        Raises:
            InputError: If no array is recognized as samples, or if `requires_annotations` and there are neither
                labels nor condition arrays.
        """
        reserved_names = STATISTICS_ARRAYS | set(label_arrays.values())
        for arrays_by_split in condition_arrays:
            reserved_names.update(arrays_by_split.values())
        candidates = [name for name in self._archive_members if name not in reserved_names]

        # An array may be named after its split alone, as train is beside train_labels.
        matches = {name.lower(): name for name in candidates if name.lower() in label_arrays}
        matches |= _match_arrays_by_split(candidates, _SAMPLE_KEYWORDS)
        sample_arrays = {
            split: name
            for split, name in matches.items()
            if not split or split in label_arrays or parse_split_name(split)
        }
        if not sample_arrays and len(candidates) == 1:
            sample_arrays = {"": candidates[0]}

        has_conditions = bool(condition_arrays or label_arrays.keys() & sample_arrays.keys())
        if not sample_arrays or (self.requires_annotations and not has_conditions):
            raise InputError(
                f"data.source: {self.path} has the arrays {', '.join(self._archive_members)}. "
                "Save the samples and their labels as x and y, or as x_train and y_train."
            )
        return sample_arrays

    def _partition_by_split_arrays(
        self, splits: dict[str, ArraySplit], unused_arrays: list[str]
    ) -> tuple[dict[str, ArraySplit], list[str]]:
        """Partition the only entry of `splits` by those of `unused_arrays` that assign each row to a split.

        Such an array has split names, or is a boolean flag such as is_train. Without one, the arguments are returned.

        Returns:
            The resulting splits, and the arrays that remain unused.
        """
        ((outer_name, outer_split),) = splits.items()
        column_shape = self._map_array(outer_split.sample_array).shape[:1]
        columns = {}
        for name in unused_arrays:
            with suppress(InputError):  # The array may be pickled, or may not be a column of labels.
                column = self._read_labels(name)
                if column.shape == column_shape:
                    columns[name] = column

        split_columns = SplitColumns.find(self, {name: Counter(column) for name, column in columns.items()})
        if not split_columns:
            return splits, unused_arrays

        records = pd.DataFrame(columns).to_dict("records")
        row_splits = np.array([split_columns.get_split(record, outer_name) for record in records], object)
        labels = self._validate_label_count(outer_split.labels, len(row_splits))
        partitions = {}
        for name in sorted(set(row_splits)):
            mask = row_splits == name
            partitions[name] = outer_split._replace(labels=labels[mask], rows=mask)
        return partitions, [name for name in unused_arrays if name not in split_columns.names]

    def _read_labels(self, name: str) -> np.ndarray:
        """Read the array `name`, of shape (N,) or (N, 1) or with one-hot rows, as N class names. NaN becomes "".

        Raises:
            InputError: If it has another shape, or contains a fractional number.
        """
        labels = self._map_array(name)
        keyword = next((keyword for keyword in _LABEL_KEYWORDS if _match_arrays_by_split([name], [keyword])), name)
        remedy = f"To condition on its values, set data.condition_columns={keyword}"

        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif _is_one_hot(labels):
            labels = labels.argmax(1)
        if labels.ndim != 1:
            raise InputError(
                f"data.source: {name} in {self.path} must have one label for each sample, not shape {labels.shape}. "
                f"{remedy}"
            )
        if labels.dtype.kind == "f":
            fractional_rows = np.flatnonzero((labels != labels.round()) & ~np.isnan(labels))
            if len(fractional_rows):
                row = fractional_rows[0]
                raise InputError(
                    f"data.source: {name}[{row}] in {self.path} is {labels[row]}, which is not a class. {remedy}"
                )

        unique_labels, inverse = np.unique(labels, return_inverse=True)
        return np.array([format_label(label) for label in unique_labels.tolist()], object)[inverse]

    def _validate_label_count(self, labels: np.ndarray, sample_count: int) -> np.ndarray:
        """Return `labels` if there is one for each sample, or `sample_count` empty strings if there are none.

        Any other number of labels raises InputError.
        """
        if len(labels) not in (0, sample_count):
            raise InputError(
                f"data.source: {self.path} has {len(labels)} labels for {sample_count} samples. "
                "Save one label for each sample."
            )
        return labels if len(labels) else np.full(sample_count, "", object)


def _is_one_hot(array: np.ndarray) -> bool:
    """Return True if `array` is a numeric or boolean matrix in which each row has one 1 and is otherwise 0."""
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        return False
    return bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())
