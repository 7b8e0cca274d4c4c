"""Validation of an export's output directory, and writing to it through a staging directory."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from cfg_core.errors import InputError
from cfg_core.export.formats import FORMATS
from cfg_core.storage.output_directory import contains_study_files
from cfg_core.storage.store import Record, Store
from cfg_core.utils.hashing import compute_file_sha256
from cfg_core.utils.paths import find_existing_path, resolve_local_directory

CARD_FILE = "README.md"
_RECORD_FILE = "model.json"
_CHECKSUMS_KEY = "sha256"
_PROGRAM_FILES = tuple(chain.from_iterable(program_format.file_names for program_format in FORMATS.values()))


def resolve_output_directory(location: str | os.PathLike[str], force: bool) -> Path:
    """Return the absolute path of `location`.

    Raises:
        InputError: If it is a URI, is or lies below a file, is a study's output directory, has a file that export must
            not replace, or is a non-empty directory and `force` is False.
    """
    path = resolve_local_directory(location, "--out")
    if not path.exists() or not any(path.iterdir()):
        return path

    if contains_study_files(Store(str(path))):
        raise InputError(f"--out: {location} is a study's output directory. Choose another directory.")
    _validate_replaced_files(path)
    if not force:
        raise InputError(
            f"--out: {location} is not empty. Choose another directory, or write there and replace any earlier export "
            "with --force, or force=True."
        )
    return path


def write_model_record(directory: Path, record: Record) -> None:
    """Write `record` to model.json in `directory`, with the checksum of each file that `directory` already has."""
    checksums = {path.name: compute_file_sha256(path).hex() for path in sorted(directory.iterdir())}
    (directory / _RECORD_FILE).write_text(json.dumps(record | {_CHECKSUMS_KEY: checksums}, indent=2) + "\n")


def _read_checksums(directory: Path) -> dict[str, str]:
    """Return the checksums in the model.json of `directory` by file name, or {} if no export wrote that file."""
    try:
        return dict(json.loads((directory / _RECORD_FILE).read_bytes())[_CHECKSUMS_KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _validate_replaced_files(directory: Path) -> None:
    """Raise an `InputError` if an export would replace or delete a file that the user wrote or edited."""
    checksums = _read_checksums(directory)
    user_files = []
    if (directory / _RECORD_FILE).exists() and CARD_FILE not in checksums:
        user_files.append(_RECORD_FILE)
    for name in (CARD_FILE, *_PROGRAM_FILES):
        path = directory / name
        if path.is_dir() or (path.exists() and compute_file_sha256(path).hex() != checksums.get(name)):
            user_files.append(name)

    if user_files:
        raise InputError(
            f"--out: {directory} has file(s) that no export wrote, or that were edited since: {', '.join(user_files)}. "
            "Move them, or choose another directory."
        )


@contextmanager
def stage_files(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files are moved to `output_directory` if the block raises no error.

    A new directory appears in one rename. In an existing one, each file is replaced by a rename, and any other program
    file of an earlier export is deleted, because the new model card does not describe it. All other files are kept.

    Raises:
        InputError: If that would replace or delete a file that the user wrote or edited.
    """
    # A rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".cfg-core-", dir=find_existing_path(output_directory)) as parent:
        staging_directory = Path(parent, "export")  # Unlike its parent, it has the default permissions.
        staging_directory.mkdir()
        yield staging_directory

        if not output_directory.exists():
            output_directory.parent.mkdir(parents=True, exist_ok=True)
            staging_directory.rename(output_directory)
            return

        _validate_replaced_files(output_directory)  # The directory may have changed during the block.
        new_names = {path.name for path in staging_directory.iterdir()}
        for name in new_names:
            (staging_directory / name).replace(output_directory / name)
        for name in set(_PROGRAM_FILES) - new_names:
            (output_directory / name).unlink(missing_ok=True)
