"""Content digests of files and directories, cached by size and modification time."""

from collections.abc import Sequence
from pathlib import Path

from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.hashing import compute_content_hash, compute_file_sha256, compute_hash

# The hub's SHA-256 of each safetensors file in the snapshots that this process has opened, downloaded or not.
_remote_checksums: dict[Path, str] = {}


def get_remote_checksums() -> dict[Path, str]:
    """Return the mutable registry of the hub's SHA-256 checksums, by the path that each file is downloaded to."""
    return _remote_checksums


def get_file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Return the resolved path, size, mtime and ctime of `path`, which identify a version without reading it."""
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def compute_files_digest(files: Sequence[Path]) -> str:
    """Return a digest of the content of `files`, in order.

    The files may be large, so they are read again only if a size or a timestamp has changed. For a hub file that was
    not downloaded, the hub's checksum is used, which gives the same digest.
    """
    checksums = get_remote_checksums()
    remote_checksums = {path: checksums[path] for path in files if path in checksums and not path.exists()}

    def hash_contents() -> str:
        """Hash the concatenated SHA-256 checksums of `files`, reading each file that has no remote checksum."""
        return compute_content_hash(
            bytes.fromhex(remote_checksums[path]) if path in remote_checksums else compute_file_sha256(path)
            for path in files
        )

    stamps = [remote_checksums.get(path) or get_file_stamp(path) for path in files]
    return get_or_compute("digests", compute_hash(*stamps), hash_contents)


def compute_path_digest(path: Path) -> str:
    """Return a digest of the content of the file `path`, or of all files below the directory `path`.

    The files of a directory are hashed in order of path, but their names do not enter the digest.
    """
    if path.is_dir():
        return compute_hash([compute_path_digest(file) for file in sorted(path.rglob("*")) if file.is_file()])
    return compute_files_digest([path])
