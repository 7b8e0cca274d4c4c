"""The files and directory listings that user code depends on, and their digests.

A dependency is an absolute file path, or `LISTING_PREFIX` followed by an absolute glob pattern.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from cfg_core.user_code.locations import get_absolute_path
from cfg_core.utils.file_digests import compute_files_digest
from cfg_core.utils.hashing import compute_content_hash, compute_hash

LISTING_PREFIX = "listing:"
ABSENT = ""  # The digest of a missing file, or of a pattern that matches nothing.
ANY_CONTENT = "*"  # The digest of a file that the code writes itself, whose content does not enter cache keys.
_MAX_UNCACHED_BYTES = 2**20


def get_path(dependency: str) -> str:
    """Return the file path or the glob pattern of `dependency`, without the `LISTING_PREFIX` that marks a pattern."""
    return dependency.removeprefix(LISTING_PREFIX)


def get_file_name(dependency: str) -> str:
    """Return the last path component of `dependency`."""
    return dependency.rpartition(os.sep)[2]


def compute_file_digest(path: str) -> str:
    """Return the digest of a file's content, or `ABSENT` if `path` is not a readable regular file."""
    file = Path(path)
    try:
        if not file.is_file():
            return ABSENT
        if file.stat().st_size > _MAX_UNCACHED_BYTES:
            return compute_files_digest([file])
        return compute_content_hash([file.read_bytes()])
    except OSError:
        return ABSENT


def compute_listing_digest(pattern: str, is_ignored: Callable[[str], bool]) -> str:
    """Return a digest of the paths that match the glob `pattern` and not `is_ignored`, or `ABSENT` if there are none.

    File contents are not read. The paths are relative to the deepest existing directory that `pattern` starts with, so
    the digest does not change if that directory moves.
    """
    prefix = Path(pattern).parent
    while not prefix.is_dir() and prefix != prefix.parent:
        prefix = prefix.parent
    matches = map(get_absolute_path, glob.glob(pattern, recursive=True, include_hidden=True))  # noqa: PTH207
    names = sorted(os.path.relpath(match, prefix) for match in matches if not is_ignored(match))
    return compute_hash(names) if names else ABSENT


def compute_dependency_key(digests: Mapping[str, str]) -> str | None:
    """Return a location-independent digest of the dependencies, or None if each is `ABSENT` or `ANY_CONTENT`.

    Each dependency is labelled with its file name. Those that share a name are labelled with their paths relative to
    their common ancestor.
    """
    by_name = defaultdict(list)
    for dependency, content_digest in digests.items():
        if content_digest not in (ABSENT, ANY_CONTENT):
            by_name[get_file_name(dependency)].append((get_path(dependency), content_digest))
    labelled = []
    for entries in by_name.values():
        ancestor = os.path.commonpath([Path(path).parent for path, _ in entries])
        labelled += [(os.path.relpath(path, ancestor), content_digest) for path, content_digest in entries]
    return compute_hash(sorted(labelled)) if labelled else None


def relocate_dependency(dependency: str, old_root: str, new_root: str) -> list[str]:
    """Return the possible paths of `dependency` after its code has moved from `old_root` to `new_root`.

    The result is the moved path if that exists, otherwise the original path if that exists, and otherwise both.
    """
    if old_root == new_root:
        return [dependency]
    prefix = LISTING_PREFIX if dependency.startswith(LISTING_PREFIX) else ""
    moved = get_absolute_path(Path(new_root, os.path.relpath(get_path(dependency), old_root)))
    for path in (moved, get_path(dependency)):
        if glob.glob(path if prefix else glob.escape(path), recursive=True):  # noqa: PTH207
            return [prefix + path]
    return [prefix + moved, dependency]
