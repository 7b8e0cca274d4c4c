"""Finding the files that stored code depends on, after its project has moved or its source has been edited."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from cfg_core.user_code.dependencies import (
    ABSENT,
    ANY_CONTENT,
    LISTING_PREFIX,
    compute_file_digest,
    get_path,
    relocate_dependency,
)
from cfg_core.user_code.sources import has_sources
from cfg_core.utils.paths import is_remote


def select_required_files(dependencies: Mapping[str, str]) -> dict[str, str]:
    """Return the digest of each dependency that is a file which existed, and which the code did not write."""
    return {
        dependency: expected
        for dependency, expected in dependencies.items()
        if not dependency.startswith(LISTING_PREFIX) and expected not in (ABSENT, ANY_CONTENT)
    }


def find_root(root: str, sources: Mapping[str, str], dependencies: Mapping[str, str], stored_path: str) -> str:
    """Return the directory that now holds the code that was stored from `root`, or `root` if none is found.

    The candidates are the directories from `_iter_candidates` that contain a file named in `sources`. The result is the
    first from which the dependencies have their stored digests, or else the first with the stored source text.

    Args:
        root: The code's directory when it was stored.
        sources: Its source, by path under `root`.
        dependencies: The digest of each of its dependencies.
        stored_path: The path or URI of the file that holds the code.
    """
    candidates = []
    for directory in dict.fromkeys(_iter_candidates(Path(root), stored_path)):
        if any(glob.glob(glob.escape(str(directory / name))) for name in sources):  # noqa: PTH207 (never raises)
            candidates.append(str(directory))
    for candidate in candidates:
        required_files = select_required_files(relocate_dependencies(dependencies, root, candidate))
        if all(compute_file_digest(path) == expected for path, expected in required_files.items()):
            return candidate
    return next((candidate for candidate in candidates if has_sources(Path(candidate), sources)), root)


def _iter_candidates(root: Path, stored_path: str) -> Iterator[Path]:
    """Yield the directories to which the code directory `root` may have moved, starting with `root` itself.

    Each suffix of `root` (nothing, b, a/b for /a/b) is appended to each ancestor of a local `stored_path` and of the
    working directory. The results need not exist.
    """
    yield root
    starts = [Path.cwd()] if is_remote(stored_path) else [Path(stored_path).absolute(), Path.cwd()]
    for start in starts:
        for ancestor in (start, *start.parents):
            for index in range(len(root.parts), 0, -1):
                yield ancestor.joinpath(*root.parts[index:])


def relocate_dependencies(dependencies: Mapping[str, str], old_root: str, new_root: str) -> dict[str, str]:
    """Return the digests in `dependencies`, keyed by their paths after the code moved from `old_root` to `new_root`.

    A path changes only if it exists at the same location relative to `new_root`.
    """
    return {
        relocate_dependency(dependency, old_root, new_root)[-1]: content_digest
        for dependency, content_digest in dependencies.items()
    }


def link_dependencies(dependencies: Iterable[str], mirror_directory: Path) -> None:
    """Create a symbolic link to each file that `dependencies` name or match: /a/b at `mirror_directory`/a/b."""
    for dependency in dependencies:
        pattern = get_path(dependency) if dependency.startswith(LISTING_PREFIX) else glob.escape(dependency)
        for file in filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207 (it is absolute)
            link = get_mirrored_path(file, mirror_directory)
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(file)


def get_mirrored_path(path: Path, mirror_directory: Path) -> Path:
    """Return the absolute `path` re-rooted at `mirror_directory`, without any ".." components."""
    return mirror_directory.joinpath(*(part for part in path.parts[1:] if part != ".."))
