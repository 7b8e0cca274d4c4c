"""Split detection for Parquet files, and the reader of Parquet images in the Hugging Face hub's layout."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cfg_core.data.config import DataConfig
from cfg_core.data.images import EncodedImageSource, ImageEntry
from cfg_core.data.source import RowLocation, Source, format_indented_list, format_label, truncate_list
from cfg_core.data.sources.columns import MAX_SPLIT_COUNT, ConditionColumns, SplitColumns
from cfg_core.data.sources.numeric_columns import NumericColumns
from cfg_core.data.splits import is_held_out_split, is_training_split, parse_split_name, strip_file_number
from cfg_core.errors import InputError
from cfg_core.utils.tables import normalize_column_name

_HUB_SHARD_NAME = re.compile(r"(?P<split>.+)-\d+-of-(?P<shard_count>\d+)")
_SPLIT_COLUMN_TYPES = ("string", "large_string", "dictionary", "int", "uint", "bool")  # Prefixes of Arrow type names.
_BUFFER_BYTES = 2**20
_BATCH_ROW_COUNT = 64


def is_parquet(path: Path | str) -> bool:
    """Return True if `path` has the suffix .parquet and is not a metadata file."""
    return str(path).lower().endswith(".parquet") and Path(path).stem.lower() != "metadata"


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open `path` for streaming, and convert read errors within the block to InputError."""
    try:
        with path.open("rb") as file:  # pyarrow cannot open a path that is not valid UTF-8.
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"data.source: {path} is not a readable Parquet file ({error}). Replace or remove it."
        ) from None


def _is_image_field(field: pa.Field) -> bool:
    """Return True if `field` can hold encoded images: it is binary, or is a struct with a `bytes` field."""
    is_binary = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
    return is_binary or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)


def _list_image_columns(schema: pa.Schema, config: DataConfig) -> list[str]:
    """Return the columns of encoded images in `schema`, except for those that `data.conditions` names."""
    condition_columns = set(map(normalize_column_name, config.condition_cell_columns))
    columns = [field.name for field in schema if _is_image_field(field)]
    return [column for column in columns if normalize_column_name(column) not in condition_columns]


def has_image_column(path: Path, config: DataConfig) -> bool:
    """Return True if the Parquet file at `path` has a column of encoded images that is not a condition."""
    with open_parquet(path) as file:
        return bool(_list_image_columns(file.schema_arrow, config))


def _find_image_column(schema: pa.Schema, path: Path, config: DataConfig) -> str:
    """Return the name of the column of the samples: "image", or else the only one. Otherwise raise InputError."""
    columns = _list_image_columns(schema, config)
    if "image" in columns:
        return "image"
    if len(columns) != 1:
        raise InputError(
            f"data.source: {path} has {len(columns)} image columns. It must have exactly one, or one named 'image'. "
            "Name any that is a condition in data.conditions."
        )
    return columns[0]


def read_class_names(schema: pa.Schema) -> dict[str, dict[str, str]]:
    """Map each Hugging Face ClassLabel column to its class names, which are keyed by their index as a string."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("names"):
            class_names[column] = {str(index): name for index, name in enumerate(feature["names"])}
    return class_names


class ParquetFileSource(Source):
    """Base class for a single file, or for a directory of Parquet files whose paths name their splits."""

    def get_input_paths(self) -> Iterable[Path]:
        """Return `path` if it is a file, and otherwise the .parquet files under it."""
        return [path for path in super().get_input_paths() if path == self.path or path.suffix.lower() == ".parquet"]

    def _parse_path(self, path: Path) -> tuple[Path, str]:
        """Return the directory of the dataset that the file `path` belongs to, and the name of its split.

        en/train-00000-of-00002.parquet and en/train/0.parquet both give (en, "train"). If no part of the path below the
        source has a split keyword, the split is the stem without its file number.
        """
        shard_match = _HUB_SHARD_NAME.match(path.stem)
        stem = shard_match["split"] if shard_match else strip_file_number(path.stem)
        if not parse_split_name(stem):
            depth = len(path.relative_to(self.path).parts) - 1
            for directory in path.parents[:depth]:
                if parse_split_name(directory.name):
                    return directory.parent, directory.name
        return path.parent, stem

    @cached_property
    def _file_splits(self) -> dict[Path, str]:
        """The split name of each file, which is "" if the paths name no splits.

        The first access records missing shards as skipped, and raises InputError if there are several datasets.
        """
        if self.path.is_file():
            return {self.path: ""}

        parsed_paths = {path: self._parse_path(path) for path in self.get_input_paths()}
        dataset_directories = {directory for directory, split in parsed_paths.values() if is_training_split(split)}
        if not dataset_directories:
            dataset_directories = {
                directory for directory, split in parsed_paths.values() if not is_held_out_split(split)
            }
        if len(dataset_directories) > 1:
            raise InputError(
                f"data.source: {self.path} contains several datasets. "
                f"Set data.source to one of them:{format_indented_list(sorted(map(str, dataset_directories)))}"
            )
        self._record_missing_shards(parsed_paths)

        splits = list(dict.fromkeys(split for _, split in parsed_paths.values()))
        has_hub_shards = any(_HUB_SHARD_NAME.match(path.stem) for path in parsed_paths)
        if not any(map(parse_split_name, splits)) and not has_hub_shards:
            if len(splits) > 1:
                self.add_note(f"No file is named as a split, so these are merged: {', '.join(truncate_list(splits))}.")
            return dict.fromkeys(parsed_paths, "")

        file_splits = {}
        for path, (directory, split) in parsed_paths.items():
            is_in_dataset = directory in dataset_directories or directory == self.path
            file_splits[path] = split if is_in_dataset else self.get_display_name(directory / split)
        return file_splits

    def _record_missing_shards(self, paths: Iterable[Path]) -> None:
        """Record as skipped the files that names such as train-00001-of-00003 imply, but that do not exist."""
        file_counts: Counter[tuple[Path, int]] = Counter()
        for path in paths:
            if match := _HUB_SHARD_NAME.match(path.stem):
                file_counts[path.parent / match["split"], int(match["shard_count"])] += 1

        for (split_path, shard_count), file_count in file_counts.items():
            if file_count < shard_count:
                split = self.get_display_name(split_path)
                self.skip_part(f"{shard_count - file_count} of the {shard_count} files of {split}, which are missing")


class ParquetImageSource(ParquetFileSource, EncodedImageSource):
    """Parquet files with a column of encoded images."""

    def iter_entries(self) -> Iterator[ImageEntry]:
        """Yield the encoded image of each row of every file, with its split, label and caption or vector condition."""
        for path, split in self._file_splits.items():
            with open_parquet(path) as file:
                yield from self._iter_file_entries(file, path, split)

    @cached_property
    def _split_columns(self) -> SplitColumns | None:
        """The columns that assign rows to splits, detected in the files that are not held out, or None."""
        value_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for path, split in self._file_splits.items():
            if not is_held_out_split(split):
                for column, value, count in self._iter_value_counts(path, split):
                    value_counts[column][value] += count
        return SplitColumns.find(self, value_counts)

    def _iter_value_counts(self, path: Path, split: str) -> Iterator[tuple[str, str, int]]:
        """Yield (column, value, row count) for the string, integer and boolean columns of the file `path`.

        Label, caption and vector condition columns are omitted. Each column yields at most `MAX_SPLIT_COUNT` + 1
        values, which suffices to detect whether it names splits. `split` is the split of the file.
        """
        with open_parquet(path) as file:
            schema = file.schema_arrow
            class_names = read_class_names(schema)
            conditions = ConditionColumns.find(self, schema.names, path, split)
            for field in schema:
                if field.name in conditions.names or not str(field.type).startswith(_SPLIT_COLUMN_TYPES):
                    continue
                value_counts = file.read([field.name])[0].value_counts()
                for value_count in value_counts[: MAX_SPLIT_COUNT + 1].to_pylist():
                    value = format_label(value_count["values"])
                    yield field.name, class_names.get(field.name, {}).get(value, value), value_count["counts"]

    def _iter_file_entries(self, file: pq.ParquetFile, path: Path, split: str) -> Iterator[ImageEntry]:
        """Yield an entry for each row of `file`, opened from `path`, and add its declared class names to `classes`.

        `split` is the split of the file, which a split column can override for each row.
        """
        schema = file.schema_arrow
        class_names = read_class_names(schema)
        conditions = ConditionColumns.find(self, schema.names, path, split)
        image_column = _find_image_column(schema, path, self.config)
        if conditions.label in class_names:
            self.classes = list(dict.fromkeys([*self.classes, *class_names[conditions.label].values()]))
        self.declared_classes.update({column: list(names.values()) for column, names in class_names.items()})

        split_columns = self._split_columns
        if split_columns and split_columns.names[0] not in schema.names:
            split_columns = None
        vector_cells = file.read(list(conditions.vector_columns)).to_pandas(ignore_metadata=True)
        vectors = conditions.read_vectors(NumericColumns(vector_cells, path, "row"))

        required_columns = {image_column, conditions.label, conditions.caption, *conditions.cell_columns}
        if split_columns:
            required_columns.update(split_columns.names)
        columns = [column for column in schema.names if column in required_columns]
        record_batches = file.iter_batches(_BATCH_ROW_COUNT, columns=columns, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in record_batches)

        for row_index, row in enumerate(rows):
            for column in class_names.keys() & row.keys():
                # The hub marks a missing label with -1, which becomes None here.
                row[column] = class_names[column].get(format_label(row[column]))
            content = row[image_column] or b""
            if isinstance(content, dict):
                content = content["bytes"] or path.parent / (content.get("path") or "")
            yield ImageEntry(
                name=f"{self.get_display_name(path)}, row {row_index}",
                content=content,
                split=split_columns.get_split(row, split) if split_columns else split,
                label=conditions.get_label(row),
                caption=vectors.get(row_index, conditions.get_caption(row)),
                cells=conditions.get_cells(row, RowLocation(path, "row", row_index)),
            )
