"""Live data: arrays, data frames and data sets in the caller's memory, which are read as files with their content."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from cfg_core.data.config import DataConfig
from cfg_core.data.source import Source
from cfg_core.data.sources.columns import LABEL_COLUMN_NAMES
from cfg_core.data.sources.live_arrays import LiveArraySource
from cfg_core.data.sources.live_items import LiveImageSource, find_class_names, write_items
from cfg_core.data.sources.parquet import has_image_column
from cfg_core.data.sources.table import TableSource
from cfg_core.errors import InputError
from cfg_core.user_code import wrap_user_errors
from cfg_core.user_code.live import LIVE_MODULE, add_live_object
from cfg_core.utils.cache import create_scratch_directory, get_cache_directory
from cfg_core.utils.formatting import format_short_repr

_CONFIG_KEY = "data.source"
_PARQUET_BATCH_ROW_COUNT = 256


@dataclass(eq=False)
class LiveData:
    """The caller's data, which is not copied until it is decoded.

    Attributes:
        value: A mapping of arrays, a data frame or a data set, or a mapping from split names to the last two.
        records: The result of decoding it with each set of options, so that planning again does not read it again.
    """

    value: Any
    records: dict[Any, Any] = field(default_factory=dict)

    @contextmanager
    def open_source(self, config: DataConfig) -> Iterator[Source]:
        """Yield the data's reader. A data frame or data set is streamed to temporary files, which the block may read.

        Raises:
            InputError: If the data cannot be read, or is random.
        """
        splits = self.value if isinstance(self.value, Mapping) else {"": self.value}
        if not any(map(_is_collection, splits.values())):
            yield LiveArraySource(splits, config)
            return

        with create_scratch_directory() as scratch_directory:
            try:
                with wrap_user_errors(_CONFIG_KEY):
                    source = _write_splits(splits, scratch_directory / config.source, config)
                yield source
            except InputError as error:
                raise InputError(remove_scratch_paths(str(error))) from None


def add_live_data(value: Any) -> str:
    """Add `value`, the caller's `data.source`, to the active live objects, and return its reference.

    Raises:
        InputError: If `value` is not a mapping, a data frame or a data set.
    """
    if not (isinstance(value, Mapping) or _is_collection(value)):
        remedy = "Pass samples and labels as {'x': samples, 'y': labels}."
        if isinstance(value, torch.utils.data.DataLoader):
            remedy = "Pass the loader's attribute dataset."
        raise InputError(
            f"{_CONFIG_KEY}: {format_short_repr(value)} is not a path, a mapping of arrays, a data frame, or a torch "
            f"or Hugging Face data set. {remedy}"
        )
    return add_live_object(LiveData(value), type(value).__name__)


def remove_scratch_paths(message: str) -> str:
    """Return `message` with the temporary files of live data named as their reference and split."""
    scratch_directory = re.escape(str(get_cache_directory("scratch")))
    message = re.sub(rf"{scratch_directory}/[^/]+/(?={LIVE_MODULE})", "", message)
    return re.sub(r"(?<=\w)\.parquet\b", "", message)


def _is_hugging_face_dataset(value: Any) -> bool:
    """Return True if `value` is a `datasets.Dataset`. That optional package is not imported."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _is_collection(value: Any) -> bool:
    """Return True if `value` is a data frame or a data set. A streamed Hugging Face data set is a torch data set."""
    return isinstance(value, pd.DataFrame | torch.utils.data.Dataset) or _is_hugging_face_dataset(value)


def _has_parquet_layout(dataset: Any) -> bool:
    """Return True if the Parquet readers can read the Hugging Face `dataset` as it is stored.

    It must have no transform, and either images or only scalar columns.
    """
    if dataset.format["type"] == "custom":
        return False
    nested_features = [dataset.features[item.name] for item in dataset.data.schema if pa.types.is_nested(item.type)]
    return not nested_features or any(type(feature).__name__ == "Image" for feature in nested_features)


def _write_hugging_face_dataset(dataset: Any, path: Path) -> None:
    """Write the stored columns of `dataset` to the Parquet file `path` in batches, without decoding its images.

    An image that `dataset` stores as a path is written as that file's bytes, since the path may be relative.
    """
    from datasets.table import embed_table_storage

    schema = dataset.features.arrow_schema
    with pq.ParquetWriter(path, schema) as writer:
        for batch in dataset.with_format("arrow").iter(_PARQUET_BATCH_ROW_COUNT):
            writer.write_table(embed_table_storage(batch))


def _write_splits(splits: Mapping[str, Any], path: Path, config: DataConfig) -> Source:
    """Write each of `splits` to Parquet or to arrays, below or at `path`, and return the reader of those files.

    The split "" stands for data without splits.
    """
    path.mkdir()
    arrays: dict[str, Any] = {}
    parquet_contents = {}
    class_names: dict[str, list[str]] = {}
    for split, collection in splits.items():
        parquet_path = path / f"{split}.parquet" if split else path.with_suffix(".parquet")
        if not (_is_collection(collection) and re.fullmatch(r"[\w\- ]*", str(split))):
            raise InputError(
                f"{_CONFIG_KEY}: {config.source} has the entry {split!r}: {format_short_repr(collection)}. Map names "
                "to arrays only, or map split names such as train and test to data frames or data sets only."
            )

        if isinstance(collection, pd.DataFrame):
            collection.rename(columns=str).to_parquet(parquet_path, index=False)
        elif _is_hugging_face_dataset(collection) and _has_parquet_layout(collection):
            _write_hugging_face_dataset(collection, parquet_path)
        else:
            columns = write_items(collection, parquet_path, config)
            class_names = find_class_names(collection) | class_names
            arrays |= {f"{name}_{split}" if split else name: column for name, column in columns.items()}
        if parquet_path.exists():
            parquet_contents[parquet_path] = collection

    source: Source
    if not parquet_contents:
        source = LiveArraySource(arrays, config)
    elif arrays:
        raise InputError(
            f"{_CONFIG_KEY}: some splits of {config.source} hold tensors, and others hold images or table rows. "
            "Use the same type and transform for every split."
        )
    else:
        first_path = next(iter(parquet_contents))
        source_path = first_path if "" in splits else path
        has_images = has_image_column(first_path, config)
        source = (
            LiveImageSource(source_path, config, parquet_contents) if has_images else TableSource(source_path, config)
        )

    label_columns = [name for name in (config.label_column, *LABEL_COLUMN_NAMES, "y") if name in class_names]
    if label_columns:
        source.classes = class_names[label_columns[0]]
    for name, names in class_names.items():
        source.declared_classes |= dict.fromkeys([name, *(f"{name}_{split}" for split in splits)], names)
    return source
