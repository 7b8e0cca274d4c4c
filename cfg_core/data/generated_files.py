"""Recognition of the files that cfg-core and MLflow write, which may lie under a data directory and are never data."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path

from cfg_core.data.config import IMAGE_SUFFIXES
from cfg_core.utils.cache import cache_folder

_DATA_SUFFIXES = (*IMAGE_SUFFIXES, ".parquet", "ubyte", "ubyte.gz")
_MLFLOW_DIRECTORIES = ("mlartifacts", "mlruns")
_LOCK_FILE = ".lock"  # of an output directory
_DATABASE_FILE = re.compile(r"(?P<database>.+\.(db|sqlite3?))(\.lock|-journal|-wal|-shm)?")
_SAMPLE_GRID_FILE = re.compile(r"samples(-\d+)?\.png")
_REPORT_FILE = re.compile(
    r"study\.yaml|report\.html|summary\.(md|tex)|errors\.log|(manifest|verdict|placement)\.json"
    r"|(results|models|classes|extra_cells|search)\.csv"
)
# These identify an output directory. Users may copy the other work directories anywhere.
_RUN_DIRECTORIES = ("pending", "references", "history")
_WORK_DIRECTORIES = (*_RUN_DIRECTORIES, "checkpoints", "partial", "cells", "samples", "searches", "data")
_WORK_ENTRY = re.compile(r"([\w.+-]+-)?[0-9a-f]{20}(\.safetensors|\.json)?")

_current_output_directory: ContextVar[Path | None] = ContextVar("current_output_directory", default=None)


class _Content(Enum):
    DATA = auto()
    GENERATED = auto()
    OTHER = auto()


@contextmanager
def exclude_output_directory(output_directory: Path | None) -> Iterator[None]:
    """Treat `output_directory` as generated within the block, even if it is empty or incomplete."""
    token = _current_output_directory.set(output_directory and output_directory.resolve())
    try:
        yield
    finally:
        _current_output_directory.reset(token)


def is_output_directory(directory: Path) -> bool:
    """Return True if a study has started a run in `directory`."""
    return any(
        _WORK_ENTRY.fullmatch(entry) for name in _RUN_DIRECTORIES for entry in _list_visible_names(directory / name)
    )


def is_generated_file(name: str, sibling_names: Collection[str]) -> bool:
    """Return True for an MLflow database, a report's file, or an image grid under a default name of `sample`.

    Args:
        name: The name of the file.
        sibling_names: The names of all entries in the file's directory.
    """
    if _SAMPLE_GRID_FILE.fullmatch(name):
        # The command writes samples.png, then samples-2.png. Any other series of these names is the user's.
        return "samples.png" in sibling_names and "samples-1.png" not in sibling_names
    if match := _DATABASE_FILE.fullmatch(name):
        return match["database"] == "mlflow.db" or f"{match['database']}.lock" in sibling_names
    has_report = "verdict.json" in sibling_names or "study.yaml" in sibling_names
    return has_report and _REPORT_FILE.fullmatch(name) is not None


def is_generated_directory(directory: Path) -> bool:
    """Return True if `directory` is an output directory, the cache or MLflow's, or holds those and no data."""
    return _classify_directory(directory, _get_configured_directories()) is _Content.GENERATED


def _get_configured_directories() -> set[Path]:
    directories = {cache_folder("").resolve()}
    if output_directory := _current_output_directory.get():
        directories.add(output_directory)
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "").removeprefix("file://").removeprefix("file:")
    if tracking_uri and "://" not in tracking_uri:
        directories.add(Path(tracking_uri).resolve())
    return directories


def _list_visible_names(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if not path.name.startswith(".")] if directory.is_dir() else []


def _is_work_directory(directory: Path) -> bool:
    """Return True for a study's checkpoints, cells and so on, which lie among the data if `out` is `data.source`."""
    if directory.name not in _WORK_DIRECTORIES:
        return False
    if names := _list_visible_names(directory):
        return all(map(_WORK_ENTRY.fullmatch, names))
    return directory.parent.resolve() == _current_output_directory.get() or is_output_directory(directory.parent)


def _classify_directory(directory: Path, configured_directories: Collection[Path]) -> _Content:
    """Search `directory` up to its first data file."""
    if directory.name in _MLFLOW_DIRECTORIES or directory.resolve() in configured_directories:
        return _Content.GENERATED
    if is_output_directory(directory) or _is_work_directory(directory):
        return _Content.GENERATED
    names = {name for name in os.listdir(directory) if not name.startswith(".")}  # noqa: PTH208 (no Path per image)
    content = _Content.GENERATED if (directory / _LOCK_FILE).exists() else _Content.OTHER
    for name in names:
        if is_generated_file(name, names):
            entry_content = _Content.GENERATED
        elif (directory / name).is_dir():
            entry_content = _classify_directory(directory / name, configured_directories)
        else:
            entry_content = _Content.DATA if name.lower().endswith(_DATA_SUFFIXES) else _Content.OTHER
        if entry_content is _Content.DATA:
            return _Content.DATA
        if entry_content is _Content.GENERATED:
            content = _Content.GENERATED
    return content
