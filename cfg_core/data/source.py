"""The base class of data sources, and the helpers with which sources list files and format text."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cfg_core.data.config import DataConfig
from cfg_core.data.generated_files import is_generated_directory, is_generated_file
from cfg_core.data.pixel_ranges import PixelHistogram
from cfg_core.data.splits import (
    is_held_out_split,
    is_training_split,
    parse_split_name,
    select_preferred_splits,
    select_training_splits,
)
from cfg_core.errors import InputError
from cfg_core.utils.hub import wrap_load_errors
from cfg_core.utils.paths import expand_user

_MAX_LISTED_ITEM_COUNT = 10
_DEFAULT_MAX_IMAGE_SIDE = 64  # pixels
_SERIALIZED_BATCH_SIZE = 16
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_INTEGER_WITH_FRACTION = re.compile(r"^(-?\d+)\.0+$")

Caption = str | tuple[float, ...]  # A text, or the values of a vector condition.


class RowLocation(NamedTuple):
    """Where a sample is in its file. `index_name`, which is "line" or "row", says what `number` counts."""

    path: Path
    index_name: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, {self.index_name} {self.number}"


class ConditionCells(NamedTuple):
    """The undecoded cells of one sample, in the order of `DataConfig.condition_cell_columns`."""

    location: RowLocation
    values: tuple[Any, ...]


class Sample(NamedTuple):
    """A decoded sample.

    Attributes:
        values: A uint8 image of shape (C, H, W), or float32 values, in the dataset's final shape.
        label: The class name, or "" if there is none.
        held_out: Whether the sample is in the source's held-out split.
        caption: The caption or the vector condition, or "" if there is none.
        cells: The cells that `data.conditions` names, or None if there are none.
    """

    values: np.ndarray
    label: str
    held_out: bool
    caption: Caption = ""
    cells: ConditionCells | None = None


class SerializedBatch(NamedTuple):
    """Consecutive samples by field, with the raw bytes of their values.

    Attributes:
        example: One of the samples, whose values have the shape and the dtype of all.
        contents: The bytes of each sample's values, in C order.
        labels: `Sample.label` of each sample. The remaining fields correspond in the same way.
    """

    example: Sample
    contents: Sequence[bytes]
    labels: Sequence[str]
    held_out: Sequence[bool]
    captions: Sequence[Caption]
    cells: Sequence[ConditionCells | None]


class Source(ABC):
    """A reader of one data format. Subclasses implement `iter_samples`.

    Callers set the attributes up to `real_columns` before reading. The source sets the others while it is read.

    Attributes:
        path: The file or the directory to read.
        config: The decoding options.
        for_training: Whether a model is trained on the samples, so that they require a condition.
        for_scoring: Whether only the training split is read.
        max_image_side: The side, in pixels, to which larger images are reduced if `data.size` is not set.
        is_benchmark: Whether the held-out split is retained as published, with any duplicates of training samples.
        real_columns: The feature columns of the real data, which a table to score must provide, in this order.
        has_classes: Whether the training split has more than one class.
        is_resampled: Whether the filter of `data.resize` was applied to any image.
        classes: The class names in label order, if the source declares them.
        columns: The names of a table's feature columns.
        label_column: The name of a table's label column.
        condition_names: The name of each component of a vector condition.
        condition_headers: The header that matches each of `DataConfig.condition_cell_columns`, if there are headers.
        declared_classes: The class names in label order, for each header whose classes the source declares.
        linked_files: The image files that the cells of `data.conditions` name, as an ordered set.
        original_image_side: The median shorter side of the images before resizing, or 0 if the samples are values.
    """

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path = path
        self.config = config
        self.for_training = True
        self.for_scoring = False
        self.max_image_side = _DEFAULT_MAX_IMAGE_SIDE
        self.is_benchmark = False
        self.real_columns: Sequence[str] = ()

        self.has_classes = True
        self.is_resampled = False
        self.classes: Sequence[str] = ()
        self.columns: Sequence[str] = ()
        self.label_column: str | None = None
        self.condition_names: Sequence[str] = config.condition_columns
        self._has_resolved_condition_names = False
        self.condition_headers: dict[str, str] = {}
        self.declared_classes: dict[str, Sequence[str]] = {}
        self.linked_files: dict[Path, None] = {}
        self.original_image_side = 0

        # These are ordered sets, because a source may be read repeatedly and must report each message once.
        self._notes: dict[str, None] = {}
        self._skipped_parts: dict[str, None] = {}
        self._skipped_files: dict[str, None] = {}

    @abstractmethod
    def iter_samples(self) -> Iterator[Sample]:
        """Yield the decoded samples of the selected splits, which all have the same shape and dtype.

        Raises:
            InputError: If the data is invalid or conflicts with the config.
        """

    def iter_serialized_batches(self) -> Iterator[SerializedBatch]:
        """Yield the samples of `iter_samples` in batches. A source that has whole columns in memory overrides this."""
        rows = ((sample, sample.values.tobytes(), *sample[1:]) for sample in self.iter_samples())
        while batch := list(islice(rows, _SERIALIZED_BATCH_SIZE)):
            samples, *fields = zip(*batch, strict=True)
            yield SerializedBatch(samples[0], *fields)

    def get_input_paths(self) -> Iterable[Path]:
        """Return the paths on which the decoded data depends. A change to any of them invalidates the cache."""
        return iter_data_files(self.path) if self.path.is_dir() else [self.path]

    def get_pixel_histogram(self) -> PixelHistogram | None:
        """Return the histogram of the pixel values, or None if `data.range` does not apply to this source."""
        return None

    def infer_image_shape(self, size_counts: Mapping[tuple[int, int], int], channel_count: int) -> tuple[int, int, int]:
        """Return the (C, H, W) to which all images are converted, and set `original_image_side`.

        `data.size` and `data.channels` take precedence. Otherwise, images of a single size within `max_image_side`
        keep it. Any others become squares whose side is the median shorter side, up to that limit.

        Args:
            size_counts: The number of images of each (height, width).
            channel_count: The number of channels in the images.
        """
        shorter_sides = np.repeat([min(size) for size in size_counts], list(size_counts.values()))
        self.original_image_side = int(np.median(shorter_sides))
        channel_count = self.config.channels or channel_count
        if self.config.size is None and len(size_counts) == 1:
            height, width = next(iter(size_counts))
            if max(height, width) <= self.max_image_side:
                return channel_count, height, width

        side = self.config.size or min(self.original_image_side, self.max_image_side)
        return channel_count, side, side

    @property
    def requires_annotations(self) -> bool:
        """Whether samples must have a label, a caption or a vector. With `data.conditions`, only `label` needs one."""
        conditions = self.config.conditions
        return self.for_training and (not conditions or any(condition.is_source_label for condition in conditions))

    @property
    def notes(self) -> list[str]:
        """Messages for the user about how the source was read."""
        return list(self._notes)

    @property
    def skipped(self) -> list[str]:
        """Descriptions of what was excluded from the data. Single files come last, because they may be numerous."""
        return [*self._skipped_parts, *self._skipped_files]

    def add_note(self, message: str) -> None:
        """Add `message` to `notes`, unless it is already there."""
        self._notes[escape_invalid_utf8(message)] = None

    def skip_part(self, description: str) -> None:
        """Record that a split, a column, an array or another large part of the source is excluded from the data."""
        self._skipped_parts[escape_invalid_utf8(description)] = None

    def skip_file(self, name: str, reason: str) -> None:
        """Record that the file or row `name` is excluded from the data."""
        self._skipped_files[escape_invalid_utf8(f"{name}: {reason}")] = None

    def get_display_name(self, path: Path | str) -> str:
        """Return `path` relative to the source, for use in messages."""
        source_path = str(self.path)
        return self.path.name if str(path) == source_path else str(path).removeprefix(source_path + os.sep)

    def set_condition_names(self, names: list[str]) -> None:
        """Set the component names of a split's vector condition.

        Raises:
            InputError: If another split has set different names.
        """
        if self._has_resolved_condition_names and self.condition_names != names:
            raise InputError(
                f"data.condition_columns: the splits in {self.path} differ in their number of conditions "
                f"({len(self.condition_names)} and {len(names)}). Use the same conditions in every split."
            )
        self.condition_names = names
        self._has_resolved_condition_names = True

    def select_splits(
        self, labels_by_split: Mapping[str, set[str]], captioned_splits: Collection[str] = ()
    ) -> dict[str, bool]:
        """Select the training and the held-out splits, record the others as skipped, and set `has_classes`.

        The splits are selected by name, with `select_training_splits` and `select_preferred_splits`. No split is held
        out if `_get_rejection_reason` rejects all candidates.

        Args:
            labels_by_split: The labels that occur in each split. The name "" stands for samples without a split.
            captioned_splits: The splits that have captions or vector conditions.

        Returns:
            Whether each selected split is held out, keyed by its name. Training splits come first.

        Raises:
            InputError: If there is no training split, or if training requires conditions that it lacks.
        """
        if self.for_scoring and len(labels_by_split) == 1:
            training_splits = list(labels_by_split)
        else:
            training_splits = select_training_splits(labels_by_split)
        if not training_splits:
            introduction = " ".join([*self.notes, "Its splits are:"])
            raise InputError(
                f"data.source: {self.path} has no split named train. Rename the training split, or set data.source "
                f"to it. {introduction}{format_indented_list(list(labels_by_split))}"
            )

        classes: set[str] = set()
        for name in training_splits:
            classes.update(filter(None, labels_by_split[name]))
        has_captions = any(name in captioned_splits for name in training_splits)
        self.has_classes = len(classes) > 1
        if self.requires_annotations and not (classes or has_captions):
            raise InputError(
                f"data.source: the training samples in {self.path} have neither labels nor captions. "
                "Add either, or set data.condition_columns."
            )

        rejection_reasons = {}
        for name, labels in labels_by_split.items():
            if name not in training_splits:
                lacks_captions = has_captions and name not in captioned_splits
                rejection_reasons[name] = self._get_rejection_reason(name, labels, classes, lacks_captions)
        held_out_splits = select_preferred_splits(name for name, reason in rejection_reasons.items() if not reason)
        for name, reason in rejection_reasons.items():
            if name not in held_out_splits:
                description = f"the {name} split" if name else "the samples outside every split"
                self.skip_part(f"{description}, since {reason or 'only train and one held-out split are used'}")

        if rejection_reasons and training_splits[0] and not is_training_split(training_splits[0]):
            self.add_note(f"No split is named train, so {training_splits[0]} is used as the training split.")
        for names in (training_splits, held_out_splits):
            if len({name.lower() for name in names}) > 1:
                self.add_note(f"These splits are merged into one: {', '.join(truncate_list(names))}.")
        return dict.fromkeys(training_splits, False) | dict.fromkeys(held_out_splits, True)

    def _get_rejection_reason(
        self, split: str, labels: set[str], training_classes: set[str], lacks_captions: bool
    ) -> str | None:
        """Return why `split` cannot be the held-out split, or None if it can.

        It must have a validation or test name, and one of its `labels` must be in `training_classes`, if there are any.
        It is rejected if `lacks_captions`, which means that the training split has captions or vector conditions and
        `split` has none. With `for_scoring`, every split is rejected.
        """
        if self.for_scoring:
            return "only the training split is scored"
        if not parse_split_name(split):
            return "the name identifies neither a training nor a held-out split"
        if not is_held_out_split(split):
            return "only one training split is used"
        if training_classes and not training_classes & labels:
            return "it has no labels in common with the training split" if any(labels) else "it has no labels"
        if lacks_captions:
            return (
                "it has no conditions"
                if self.config.condition_columns or self.config.conditions
                else "it has no captions"
            )
        return None


def _is_system_file(name: str) -> bool:
    """Return True for a hidden entry, or one that a file manager or Python creates."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def _iter_directory_entries(directory: Path) -> Iterator[tuple[str, bool]]:
    """Yield each entry's name in order, and whether it is a directory. System and generated files are omitted."""
    with os.scandir(directory) as entries:
        is_directory = {entry.name: entry.is_dir() for entry in entries if not _is_system_file(entry.name)}
    for name in sorted(is_directory):
        if is_directory[name] or not is_generated_file(name, is_directory):
            yield name, is_directory[name]


def list_files(directory: Path) -> list[Path]:
    """Return the files directly in `directory`, sorted, except for system and generated files."""
    return [directory / name for name, is_directory in _iter_directory_entries(directory) if not is_directory]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories directly in `directory`, sorted, except for system and generated directories."""
    paths = [directory / name for name, is_directory in _iter_directory_entries(directory) if is_directory]
    return [path for path in paths if not is_generated_directory(path)]


def iter_data_file_names(directory: Path) -> Iterator[str]:
    """Yield the path of each of `iter_data_files(directory)` relative to `directory`, without the cost of a `Path`."""
    for name, is_directory in _iter_directory_entries(directory):
        if not is_directory:
            yield name
        elif not is_generated_directory(directory / name):
            yield from (f"{name}{os.sep}{nested_name}" for nested_name in iter_data_file_names(directory / name))


def iter_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` recursively, in order of name, except for system and generated files."""
    return map(directory.joinpath, iter_data_file_names(directory))


def escape_invalid_utf8(text: str | bytes) -> str:
    r"""Return `text` with each byte that is not valid UTF-8, as may occur in a file name, escaped like \xe9."""
    encoded = text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    return encoded.decode("utf-8", "backslashreplace")


def format_label(value: object) -> str:
    """Convert a raw label to a class name, so that 3, 3.0 and "3" are equal. None and NaN become ""."""
    if value is None or value != value:
        return ""
    text = escape_invalid_utf8(value) if isinstance(value, bytes) else str(value)
    text = text.strip()
    return _INTEGER_WITH_FRACTION.sub(r"\1", text) if "." in text else text


def truncate_list(items: Sequence[str]) -> list[str]:
    """Return the first ten `items`, followed by "and N more" if there are others."""
    omitted_count = len(items) - _MAX_LISTED_ITEM_COUNT
    if omitted_count <= 0:
        return list(items)
    return [*items[:_MAX_LISTED_ITEM_COUNT], f"and {omitted_count} more"]


def format_indented_list(items: Sequence[str]) -> str:
    """Format `truncate_list(items)` as indented lines, each preceded by a newline, to append to a message."""
    return "".join(f"\n  {item}" for item in truncate_list(items))


def read_lines(path: str, config_key: str) -> list[str]:
    """Return the stripped, non-blank lines of the UTF-8 file at `path`.

    Raises:
        InputError: If the file is unreadable or blank. The message starts with `config_key`.
    """
    with wrap_load_errors(f"{config_key}: cannot read {path} as UTF-8 text"):
        text = expand_user(path).read_text("utf-8-sig")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{config_key}: {path} is empty. Write one entry on each line.")
    return lines
