"""Streaming of a torch or Hugging Face data set's items to temporary files, which the readers of files then decode."""

import io
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from cfg_core.data.config import DataConfig
from cfg_core.data.images import ImageEntry
from cfg_core.data.sources.live_arrays import convert_to_array
from cfg_core.data.sources.parquet import ParquetImageSource
from cfg_core.errors import InputError
from cfg_core.utils.hashing import compute_integer_hash
from cfg_core.utils.random_state import preserve_random_state

Row = dict[str, Any]  # The columns of one item: PIL images and NumPy arrays, which have no axis for a scalar.

_RANDOMNESS_TEST_ITEM_COUNT = 128
_MAX_STREAMED_ITEM_COUNT = 2_000_000  # An iterable data set with more items is taken to be infinite.
_PARQUET_BATCH_ROW_COUNT = 64
_IMAGE_COLUMN = "image"
_DEFERRED_IMAGE = b"deferred"  # The content of a cell whose image is read from the data set when it is decoded.
_TIFF_MODES = ("I", "F", "CMYK", "YCbCr")  # PNG cannot store these.


class LiveImageSource(ParquetImageSource):
    """The Parquet files of live data sets of images. The PIL images of an indexable data set are not copied to them.

    Args:
        path: The file, or the directory of the files.
        config: The decoding options.
        datasets: The data set from which each file was written.
    """

    def __init__(self, path: Path, config: DataConfig, datasets: Mapping[Path, Any]) -> None:
        super().__init__(path, config)
        self._datasets = datasets

    def _iter_file_entries(self, file: pq.ParquetFile, path: Path, split: str) -> Iterator[ImageEntry]:
        """Yield an entry for each row of `file`. That of a deferred image has a function that reads it."""
        for index, entry in enumerate(super()._iter_file_entries(file, path, split)):
            if entry.content == _DEFERRED_IMAGE:
                yield entry._replace(content=partial(_read_image, self._datasets[path], index))
            else:
                yield entry


def _read_image(dataset: Any, index: int) -> Image.Image:
    """Return a copy of the PIL image in the item `index` of `dataset`."""
    return _convert_item(dataset[index], {})[_IMAGE_COLUMN].copy()


def find_class_names(dataset: Any) -> dict[str, list[str]]:
    """Return the class names that `dataset` declares, in label order, by column.

    A Hugging Face data set declares them in its `ClassLabel` features. A torch data set declares those of the second
    entry of its items in its attribute `classes`, as torchvision's do. If that repeats a name, as lists of ImageNet's
    classes do, it is ignored, because the labels with that name would be merged.
    """
    if isinstance(dataset, torch.utils.data.Subset):
        return find_class_names(dataset.dataset)
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        return {name: list(feature.names) for name, feature in features.items() if hasattr(feature, "int2str")}
    classes: Any = getattr(dataset, "classes", None)
    has_names = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
    if has_names and len(set(classes)) == len(classes):
        return {"label": list(classes), "y": list(classes)}
    return {}


def _convert_item(item: Any, class_names: Mapping[str, Sequence[str]]) -> Row:
    """Return the columns of `item`, with each class index replaced by its name in `class_names`.

    The entries of a tuple are named x, y, item_2 and so on, or image, label, item_2 if the first is a PIL image.
    """
    if not isinstance(item, Mapping):
        entries = item if isinstance(item, list | tuple) else [item]
        names = [_IMAGE_COLUMN, "label"] if isinstance(entries[0], Image.Image) else ["x", "y"]
        names += [f"item_{index}" for index in range(len(names), len(entries))]
        item = dict(zip(names, entries, strict=False))

    row = {
        str(name): value if isinstance(value, Image.Image) else convert_to_array(value) for name, value in item.items()
    }
    for name in class_names.keys() & row.keys():
        label = row[name]
        if isinstance(label, np.ndarray) and label.size == 1 and label.dtype.kind in "iu":
            is_declared = 0 <= label.item() < len(class_names[name])
            row[name] = np.array(class_names[name][label.item()] if is_declared else "")
    return row


def _is_indexable(dataset: Any) -> bool:
    """Return True if the items of `dataset` are read by index, and not by iteration."""
    return not isinstance(dataset, torch.utils.data.IterableDataset)


def _iter_rows(dataset: Any, indices: Iterable[int] | None = None) -> Iterator[Row]:
    """Yield the columns of each item of `dataset`, or of those at `indices`. Raise InputError if it never ends."""
    class_names = find_class_names(dataset)
    items = dataset
    if _is_indexable(dataset):
        items = map(dataset.__getitem__, range(len(dataset)) if indices is None else indices)
    for index, item in enumerate(items):
        if index == _MAX_STREAMED_ITEM_COUNT and not _is_indexable(dataset):
            raise InputError(
                f"data.source: the iterable {type(dataset).__name__} has more than {index:,} items, so it may be "
                "infinite. Pass a data set that yields each sample once."
            )
        yield _convert_item(item, class_names)


def _compute_rows_digest(dataset: Any, seed: int) -> int:
    """Return a digest of evenly spaced items of `dataset`, or of all items of an iterable one, in any order."""
    indices = None
    if _is_indexable(dataset):
        indices = range(0, len(dataset), 1 + len(dataset) // _RANDOMNESS_TEST_ITEM_COUNT)

    digest = 0
    with preserve_random_state(seed):
        for row in _iter_rows(dataset, indices):
            digest += compute_integer_hash(pickle.dumps([np.asarray(value) for value in row.values()]))
    return digest


def write_items(dataset: Any, parquet_path: Path, config: DataConfig) -> dict[str, np.ndarray]:
    """Write the items of `dataset` to disk, one at a time. The caller's random state does not change.

    Args:
        dataset: A data set whose items are samples, tuples that start with the sample and its label, or mappings.
        parquet_path: The file to write if the items contain PIL images. Other items are written beside it.
            It omits the images that `LiveImageSource` reads from `dataset` itself.
        config: The decoding options.

    Returns:
        Each column as an array (N, ...), which is memory-mapped unless it holds text. For PIL images there are none.

    Raises:
        InputError: If the data set is empty, if its items differ in their columns or shapes, or if they are random.
    """
    if _compute_rows_digest(dataset, seed=1) != _compute_rows_digest(dataset, seed=2):
        raise InputError(
            f"data.source: {type(dataset).__name__} gives different items each time that it is read, as with a random "
            "augmentation. Scores must be measured against the real samples, so pass the data set without its random "
            "transforms. To train on flipped images, set data.flips=true."
        )

    with preserve_random_state(seed=0):
        rows = _iter_rows(dataset)
        first_row = next(rows, None)
        if first_row is None:
            raise InputError(f"data.source: {type(dataset).__name__} has no items. Pass a data set with samples.")
        rows = _iter_validated_rows(chain([first_row], rows), first_row)
        if any(isinstance(value, Image.Image) for value in first_row.values()):
            is_image_deferred = isinstance(first_row.get(_IMAGE_COLUMN), Image.Image) and _is_indexable(dataset)
            if is_image_deferred and _IMAGE_COLUMN not in config.condition_cell_columns:
                rows = (row | {_IMAGE_COLUMN: np.array(_DEFERRED_IMAGE)} for row in rows)
            _write_parquet(rows, parquet_path)
            return {}
        return _write_arrays(rows, first_row, parquet_path)


def _describe_columns(row: Row) -> dict[str, Any]:
    """Return the shape of each array in `row`, and "image" for each PIL image."""
    return {name: value.shape if isinstance(value, np.ndarray) else "image" for name, value in row.items()}


def _iter_validated_rows(rows: Iterable[Row], first_row: Row) -> Iterator[Row]:
    """Yield `rows`, and raise InputError for one whose columns or array shapes differ from those of `first_row`."""
    expected_columns = _describe_columns(first_row)
    for index, row in enumerate(rows):
        if _describe_columns(row) != expected_columns:
            raise InputError(
                f"data.source: item {index} has the shapes {_describe_columns(row)}, and item 0 has "
                f"{expected_columns}. Give every item the same shapes, or return PIL images, which are resized."
            )
        yield row


def _encode_cell(value: Any) -> Any:
    """Return a PIL image as the bytes of a lossless file, and an array as a Python scalar or list."""
    if not isinstance(value, Image.Image):
        return value.tolist()
    file = io.BytesIO()
    value.save(file, "TIFF" if value.mode in _TIFF_MODES else "PNG", compress_level=1, exif=value.getexif())
    return file.getvalue()


def _write_parquet(rows: Iterator[Row], path: Path) -> None:
    """Write `rows` to the Parquet file `path` in batches."""
    with ExitStack() as stack:
        writer = None
        while batch := list(islice(rows, _PARQUET_BATCH_ROW_COUNT)):
            columns = {}
            for name in batch[0]:
                columns[name] = [_encode_cell(row[name]) for row in batch]
            table = pa.table(columns)
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema))
            writer.write_table(table.cast(writer.schema))


def _write_arrays(rows: Iterator[Row], first_row: Row, path: Path) -> dict[str, np.ndarray]:
    """Return each column of `rows` as an array. Numeric ones with axes are memory-mapped from files beside `path`."""
    streamed_names = [name for name, value in first_row.items() if value.ndim and value.dtype.kind in "biuf"]
    paths = {name: path.with_suffix(f".{index}.bin") for index, name in enumerate(streamed_names)}
    cells: dict[str, list[Any]] = {name: [] for name in first_row if name not in paths}
    with ExitStack() as stack:
        files = {name: stack.enter_context(paths[name].open("wb")) for name in paths}
        for row in rows:
            for name, file in files.items():
                file.write(row[name].astype(first_row[name].dtype, casting="same_kind", copy=False).tobytes())
            for name, column in cells.items():
                column.append(row[name].tolist())

    arrays = {name: np.array(column) for name, column in cells.items()}
    for name in paths:
        arrays[name] = np.memmap(paths[name], first_row[name].dtype, "r").reshape(-1, *first_row[name].shape)
    return {name: arrays[name] for name in first_row}
