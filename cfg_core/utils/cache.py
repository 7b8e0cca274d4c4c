"""The per-machine cache directory for reproducible files: downloads, decoded data and copies of user code."""

import filecmp
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path


def get_cache_directory(kind: str) -> Path:
    """Return the subdirectory `kind` of $CFG_CORE_CACHE, or of the platform's user cache, creating it if needed."""
    root = Path(os.environ.get("CFG_CORE_CACHE") or user_cache_path("cfg-core"))
    directory = root.expanduser().absolute() / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_or_compute(kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """Return the cached JSON value for `key`, computing and storing it on a cache miss.

    Args:
        kind: The subdirectory of the cache.
        key: The cache key, which must cover every input of `compute`.
        compute: Returns a JSON-serializable value.

    Returns:
        The value as decoded from JSON, so that a hit and a miss return the same types.
    """
    path = get_cache_directory(kind) / f"{key}.json"
    # The write below is not atomic. A truncated file raises ValueError here, and is recomputed.
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())

    text = json.dumps(compute())
    path.write_text(text, "utf-8")
    return json.loads(text)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory on the cache's file system, so that `commit_directory` can rename it atomically.

    It is deleted on exit, unless it has been renamed.
    """
    with tempfile.TemporaryDirectory(dir=get_cache_directory("scratch"), ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def commit_directory(scratch: Path, destination: Path) -> None:
    """Atomically rename the completed directory `scratch` to `destination`.

    An existing `destination` that contains every file of `scratch` with the same content is not modified, because
    another process may be reading it. Any other existing `destination` is replaced.
    """
    names = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
    with create_scratch_directory() as discarded, FileLock(get_cache_directory("scratch") / "adopt.lock"):
        if destination.exists():
            _, mismatched, missing = filecmp.cmpfiles(scratch, destination, names, shallow=False)
            if not mismatched and not missing:
                return
            destination.rename(discarded / destination.name)
        scratch.rename(destination)
