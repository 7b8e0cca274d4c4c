"""Reading of metadata files that list images and their conditions, as in Hugging Face's `imagefolder`."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from cfg_core.data.images import ImageEntry, is_image
from cfg_core.data.source import RowLocation, Source, format_label, iter_data_files, list_files
from cfg_core.data.sources.columns import ConditionColumns, SplitColumns
from cfg_core.data.sources.numeric_columns import NumericColumns
from cfg_core.data.sources.parquet import open_parquet
from cfg_core.data.splits import PathSplitDetector, resolve_nested_split
from cfg_core.errors import InputError
from cfg_core.utils.tables import SpellingValidator, normalize_column_name, read_csv, read_text

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC form, because macOS decomposes accents in file names and text editors do not."""
    return unicodedata.normalize("NFC", text)


def find_metadata_file(directory: Path) -> Path | None:
    """Return the metadata file in `directory`, or None. Raise InputError if there is more than one."""
    paths = [path for path in list_files(directory) if path.name.lower() in METADATA_NAMES]
    if len(paths) > 1:
        raise InputError(
            f"data.source: {directory} has both {' and '.join(path.name for path in paths)}. Keep only one."
        )
    return paths[0] if paths else None


def _read_rows(path: Path) -> dict[int, dict[str, Any]]:
    """Return the rows of a metadata file, keyed by 1-based line number, with normalized column names.

    Parquet rows are numbered from 1. A malformed file, or a CSV file without file_name, raises InputError.
    """
    if path.suffix.lower() == ".csv":
        return read_csv(path, ["file_name"]).to_dict("index")
    if path.suffix.lower() == ".parquet":
        with open_parquet(path) as file:
            table = file.read()
        table = table.rename_columns([normalize_column_name(name) for name in table.column_names])
        return dict(enumerate(table.to_pylist(), 1))

    rows = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows[line_number] = {normalize_column_name(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            raise InputError(f"{path}, line {line_number}: not a JSON object. Write one object on each line.") from None
    return rows


def _get_relative_path(row: dict[str, Any], column: str = "file_name") -> PurePosixPath:
    """Return the `column` cell of `row`, an image path relative to the metadata file, with forward slashes."""
    return PurePosixPath(format_label(row.get(column)).replace("\\", "/"))


def iter_metadata_entries(source: Source, metadata_path: Path, outer_split: str) -> Iterator[ImageEntry]:
    """Yield each image that a metadata file lists, and record the unlisted images as skipped.

    Args:
        source: Provides the config, and receives notes.
        metadata_path: A file with one of `METADATA_NAMES`.
        outer_split: The split that its directory is, or "".

    Raises:
        InputError: If a column is missing, a row is malformed, or labels are inconsistent.
    """
    rows = _read_rows(metadata_path)
    columns = list(dict.fromkeys(chain.from_iterable(rows.values())))
    conditions = ConditionColumns.find(source, columns, metadata_path, outer_split)

    value_counts = {}
    for column in columns:
        if column not in ("file_name", *conditions.names):
            value_counts[column] = Counter(format_label(row.get(column)) for row in rows.values())
    split_columns = SplitColumns.find(source, value_counts)
    split_detector = PathSplitDetector((_get_relative_path(row), conditions.get_label(row)) for row in rows.values())

    directory = metadata_path.parent
    image_paths = {normalize_unicode(str(path)): path for path in iter_data_files(directory) if is_image(path)}
    vector_cells = pd.DataFrame(rows.values(), index=list(rows), columns=list(conditions.vector_columns))
    vectors = conditions.read_vectors(NumericColumns(vector_cells, metadata_path, "line"))

    first_listings: dict[Path, tuple[int, str | None]] = {}  # The line number and the label of each image.
    condition_paths: set[str] = set()
    spelling_validator = SpellingValidator(metadata_path)
    for line_number, row in rows.items():
        _validate_row(row, conditions, location=f"{metadata_path}, line {line_number}")
        relative_path = _get_relative_path(row)
        listed_path = normalize_unicode(str(directory / relative_path))
        path = image_paths.get(listed_path, Path(listed_path))

        label = conditions.get_label(row)
        if label:
            label = normalize_unicode(label)
        first_line_number, first_label = first_listings.setdefault(path, (line_number, label))
        if first_label != label:
            raise InputError(
                f"{metadata_path}, lines {first_line_number} and {line_number}: {row['file_name']} has two labels, "
                f"{first_label!r} and {label!r}. Remove one of the rows."
            )
        spelling_validator.validate_spelling(label or "", line_number)

        if split_columns:
            split = split_columns.get_split(row, outer_split)
        else:
            split = resolve_nested_split(outer_split, split_detector.get_split(relative_path))
        yield ImageEntry(
            name=f"{source.get_display_name(path)} ({metadata_path.name}, line {line_number})",
            content=path,
            split=split,
            label=label,
            caption=vectors.get(line_number, conditions.get_caption(row)),
            cells=conditions.get_cells(row, RowLocation(metadata_path, "line", line_number)),
        )
        for column in conditions.cell_columns:
            condition_paths.add(normalize_unicode(str(directory / _get_relative_path(row, column))))

    for name, path in image_paths.items():
        if path not in first_listings and name not in condition_paths:
            source.skip_file(source.get_display_name(path), f"not listed in {metadata_path.name}")


def _validate_row(row: dict[str, Any], conditions: ConditionColumns, location: str) -> None:
    """Raise InputError, naming `location`, if `row` has no file_name, or its label or caption is a list or a dict."""
    if not format_label(row.get("file_name")):
        raise InputError(f"{location}: file_name is missing. Fill it in, or remove the row.")
    for column in (conditions.label, conditions.caption):
        value = row.get(column or "")
        if isinstance(value, list | dict):
            raise InputError(f"{location}: a label or caption must be a single value, not a {type(value).__name__}.")
