"""Atomic file operations on a directory, on a local disk or in object storage."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, wraps
from pathlib import Path
from typing import BinaryIO, Concatenate, ParamSpec, TypeVar

import pyarrow as pa
from pyarrow import fs

from cfg_core.errors import InputError
from cfg_core.storage.retries import RetryPolicy, is_transient_error
from cfg_core.utils.paths import expand_user, is_remote, redact_credentials

TEMPORARY_SUFFIX = ".tmp"  # A local file has this suffix until it is completely written.

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
StoreType = TypeVar("StoreType", bound="FileStore")


def to_local_path(location: str) -> Path:
    """Return the absolute path for `location`, which is a local path or a file:// URI."""
    return expand_user(location.removeprefix("file://")).absolute()


@contextmanager
def _write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is flushed to the disk and replaces `path` if the block raises no error.

    Missing parent directories are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class LeaseGuard:
    """Checks that this process may still modify a store.

    This base class never raises. It serves unlocked stores and local file locks, which cannot be lost.
    """

    def raise_if_lost(self) -> None:
        """Raise a WorkError if the lease is known to be lost. This does no I/O, so it can be called at any rate."""

    def verify_ownership(self) -> None:
        """Read the lease, and raise a WorkError if it is lost. The store calls this before each modification."""


def retry_if_remote(
    method: Callable[Concatenate[StoreType, Arguments], Result],
) -> Callable[Concatenate[StoreType, Arguments], Result]:
    """Decorate a store's `method` so that transient errors of object storage are retried. A local store has no retries.

    The whole method is retried, so that a write verifies the lease again before each attempt.
    """

    @wraps(method)
    def call_with_retries(store: StoreType, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Call `method` under the retry policy of `store`, or once if it has none."""
        if store.retry_policy is None:
            return method(store, *args, **kwargs)
        return store.retry_policy.run(lambda: method(store, *args, **kwargs), store.format_path())

    return call_with_retries


class FileStore:
    """A directory of files on a local disk or in object storage. Every write is atomic.

    In all methods, `name` is a path relative to the directory, with "/" as the separator.

    Attributes:
        location: The absolute path or the URI of the directory. It may contain credentials, so print or store only
            `format_path()` or `redacted_location`.
        guard: Verifies before each modification that this process still holds the directory's lock.
        retry_policy: The policy for transient errors of object storage, or None for a local directory.
    """

    def __init__(self, location: str) -> None:
        """Refer to the directory at `location`, a local path or a URI, without creating it or connecting."""
        self.location = location if is_remote(location) else str(to_local_path(location))
        self.guard = LeaseGuard()
        self.retry_policy = RetryPolicy() if self.is_remote else None

    def __repr__(self) -> str:
        """Return the directory's path or URI, without credentials or URI options. `str` returns the same."""
        return self.format_path()

    def format_path(self, name: str = "") -> str:
        """Return the path or URI of the file `name`, or of the directory, without credentials or URI options."""
        base = redact_credentials(self.location).partition("?")[0] if self.is_remote else self.location
        return f"{base.rstrip('/')}/{name}" if name else base

    @property
    def redacted_location(self) -> str:
        """The location as a command-line argument: with the URI's options, and without its credentials."""
        return redact_credentials(self.location) if self.is_remote else self.location

    @property
    def is_remote(self) -> bool:
        """Whether the directory is in object storage."""
        return is_remote(self.location)

    @cached_property
    def _mount(self) -> tuple[fs.FileSystem, str]:
        """The pyarrow file system, and the directory's path in it. An invalid URI raises an InputError."""
        if not self.is_remote:
            return fs.LocalFileSystem(), self.location
        try:
            return fs.FileSystem.from_uri(self.location)
        except (pa.ArrowException, OSError) as error:
            # Looking up the bucket's region needs the network, so it can fail transiently.
            if isinstance(error, OSError) and is_transient_error(error):
                raise
            raise InputError(
                f"out={self} cannot be opened ({redact_credentials(str(error))}). "
                "Set out to a local directory or to a valid object storage URI."
            ) from None

    @property
    def _file_system(self) -> fs.FileSystem:
        """The pyarrow file system that contains the directory."""
        return self._mount[0]

    def _get_path(self, name: str) -> str:
        """Return the path of the file `name` as `_file_system` expects it: absolute, or starting with the bucket."""
        return f"{self._mount[1].rstrip('/')}/{name}"

    @retry_if_remote
    def is_file(self, name: str) -> bool:
        """Return True if `name` is a file."""
        return self._file_system.get_file_info(self._get_path(name)).is_file

    @retry_if_remote
    def exists(self, name: str) -> bool:
        """Return True if `name` is a file or a directory."""
        return self._file_system.get_file_info(self._get_path(name)).type != fs.FileType.NotFound

    @retry_if_remote
    def get_file_size(self, name: str) -> int:
        """Return the size of the file `name` in bytes."""
        return self._file_system.get_file_info(self._get_path(name)).size

    @retry_if_remote
    def list_files(self, directory: str) -> dict[str, fs.FileInfo]:
        """Return the size and the modification time of each file under `directory`, by name.

        The listing is recursive, and the names are relative to the store. A missing `directory` gives an empty
        dictionary.
        """
        if not self.is_remote and self.is_file(directory):
            return {}
        selector = fs.FileSelector(self._get_path(directory), allow_not_found=True, recursive=True)
        entries = self._file_system.get_file_info(selector)
        return {entry.path.removeprefix(self._get_path("")): entry for entry in entries if entry.is_file}

    def get_file_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file that `list_files` finds under `directory`, by store-relative name."""
        return {name: info.size for name, info in self.list_files(directory).items()}

    @retry_if_remote
    def read(self, name: str) -> bytes:
        """Return the content of the file `name`, or raise FileNotFoundError if it is missing."""
        with self._file_system.open_input_stream(self._get_path(name), compression=None) as file:
            return file.read()

    @retry_if_remote
    def write(self, name: str, content: bytes | str) -> None:
        """Create or replace the file `name`. A string `content` is encoded as UTF-8."""
        self.guard.verify_ownership()
        content = content.encode() if isinstance(content, str) else content
        if self.is_remote:  # An upload is atomic: the object appears only when it completes.
            with self._file_system.open_output_stream(self._get_path(name), compression=None) as stream:
                stream.write(content)
        else:
            with _write_atomically(Path(self._get_path(name))) as file:
                file.write(content)

    @retry_if_remote
    def delete(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        if self.is_file(name):
            self.guard.verify_ownership()
            self._file_system.delete_file(self._get_path(name))

    @retry_if_remote
    def upload(self, local_path: Path, name: str) -> None:
        """Copy the file at `local_path` to `name`, without loading it into memory."""
        self.guard.verify_ownership()
        if self.is_remote:
            fs.copy_files(str(local_path), self._get_path(name), destination_filesystem=self._file_system)
        else:
            with local_path.open("rb") as source, _write_atomically(Path(self._get_path(name))) as target:
                shutil.copyfileobj(source, target)

    @retry_if_remote
    def download(self, name: str, local_path: Path) -> None:
        """Copy the file `name` to `local_path`, without loading it into memory."""
        fs.copy_files(self._get_path(name), str(local_path), source_filesystem=self._file_system)
