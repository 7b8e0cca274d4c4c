"""The record of what one user function has imported, read and written in this process."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cfg_core.user_code.dependencies import (
    ABSENT,
    ANY_CONTENT,
    LISTING_PREFIX,
    compute_file_digest,
    compute_listing_digest,
    get_file_name,
    get_path,
)
from cfg_core.user_code.locations import is_untracked, is_within
from cfg_core.user_code.modules import Modules


@dataclass
class Trace:
    """The file accesses and imported modules of one user function.

    Attributes:
        name: `module:function`.
        root: The directory that contains the function's top-level module or package.
        output_directory: The study's output directory, if it is local.
        declared_paths: The paths that config values name. Other parts of the cache key cover them.
        source_paths: The paths of the serialized source, which `UserCode.key` covers.
        installed_package: The function's top-level package, if that is installed.
        function: The imported function, or None before the import.
        modules: The function's instances of user modules.
        source_files: The files of the modules that it has imported.
        reads: The files and directory listings that it has read.
        absent_paths: The files in `reads` that did not exist on first access.
        writes: The files that it has written.
        appends: The files in `writes` that it opened for appending.
        created_directories: The directories that it has created.
        temporary_directories: The directories that it has created with `tempfile`, which are not tracked.
        subprocess_started_ns: When it last started a subprocess, on the clock of file modification times.
        recorded_reads: The reads in the output directory's records, which planning may not reproduce.
        recorded_writes: The (path, digest) of each written file in those records.
        irregular_reads: The reads of this process that the next planning may not reproduce, and must be recorded.
        restored_from: The stored file that the code was loaded from, or None if a study's config references it.
        covered: The digests that the cache key covers, or None before the key is computed.
        unverified_reads: The reads that have not yet been compared with `covered`.
        uncovered_reads: The inputs that `covered` lacks.
        changed_reads: The inputs whose digest differs from that in `covered`.
    """

    name: str
    root: str
    output_directory: str | None
    declared_paths: set[str] = field(default_factory=set)
    source_paths: set[str] = field(default_factory=set)

    installed_package: str | None = None
    function: Any = None
    modules: Modules = field(default_factory=dict)
    source_files: set[str] = field(default_factory=set)

    reads: set[str] = field(default_factory=set)
    absent_paths: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    appends: set[str] = field(default_factory=set)
    created_directories: set[str] = field(default_factory=set)
    temporary_directories: set[str] = field(default_factory=set)
    subprocess_started_ns: int | None = None

    recorded_reads: set[str] = field(default_factory=set)
    recorded_writes: set[tuple[str, str]] = field(default_factory=set)
    irregular_reads: set[str] = field(default_factory=set)

    restored_from: str | None = None
    covered: dict[str, str] | None = None
    unverified_reads: set[str] = field(default_factory=set)
    uncovered_reads: set[str] = field(default_factory=set)
    changed_reads: set[str] = field(default_factory=set)

    def add_read(self, dependency: str, is_irregular: bool) -> None:
        """Add the file or listing `dependency` to `reads` and `unverified_reads`.

        A file that is missing on its first read is also added to `absent_paths`. `is_irregular` means that planning the
        study again may not repeat this read, which is then added to `irregular_reads`.
        """
        if dependency not in self.reads and not dependency.startswith(LISTING_PREFIX) and not _path_exists(dependency):
            self.absent_paths.add(dependency)
        self.reads.add(dependency)
        self.unverified_reads.add(dependency)
        if is_irregular:
            self.irregular_reads.add(dependency)

    def is_installed_module(self, module_name: str) -> bool:
        """Return True if the function is in an installed package, and `module_name` is a module of that package."""
        return module_name.partition(".")[0] == self.installed_package

    def is_untracked(self, path: str) -> bool:
        """Return True if `path` is never a dependency, like a library, cache or temporary file."""
        return is_untracked(path, self.root, self.output_directory) or is_within(path, self.temporary_directories)

    def is_subprocess_output(self, dependency: str) -> bool:
        """Return True if the file, or a file in the listing, was modified since the code last started a subprocess."""
        if self.subprocess_started_ns is None:
            return False
        pattern = get_path(dependency) if dependency.startswith(LISTING_PREFIX) else glob.escape(dependency)
        for path in glob.iglob(pattern, recursive=True):  # noqa: PTH207
            with suppress(OSError):
                if Path(path).is_file() and Path(path).stat().st_mtime_ns >= self.subprocess_started_ns:
                    return True
        return False

    def _is_generated(self, path: str) -> bool:
        """Return True if the code wrote the file in this run, or wrote its present content in an earlier run."""
        if path in self.writes or (path, ANY_CONTENT) in self.recorded_writes:
            return True
        return bool(self.recorded_writes) and (path, compute_file_digest(path)) in self.recorded_writes

    def _is_ignored_entry(self, path: str) -> bool:
        """Return True if `path` is omitted from the digests of directories.

        That applies to untracked files such as caches, to what the code created, and to ancestors of the output
        directory.
        """
        if self.is_untracked(path) or path in self.created_directories or self._is_generated(path):
            return True
        return self.output_directory is not None and is_within(self.output_directory, [path])

    def is_input(self, dependency: str) -> bool:
        """Return True if the file or listing `dependency` must enter the code's dependency digest.

        It need not if the code wrote it, or if it is in `source_paths` or `declared_paths`, which are hashed elsewhere.
        """
        path = get_path(dependency)
        return not (path in self.source_paths or is_within(path, self.declared_paths) or self._is_generated(path))

    def compute_digest(self, dependency: str) -> str:
        """Return the digest of a file's current content or of a listing's current names, or `ABSENT` if it has none."""
        if dependency.startswith(LISTING_PREFIX):
            return compute_listing_digest(get_path(dependency), self._is_ignored_entry)
        return compute_file_digest(dependency)

    def compute_digests(self) -> dict[str, str]:
        """Return the current digest of each input in `reads` and `recorded_reads`, keyed by dependency.

        An existing file that the code both read and wrote maps to `ANY_CONTENT`. While `covered` is None, this has two
        side effects. Files in `absent_paths` that now exist are added to `writes`. If the code has read a file that it
        wrote, all of `reads` is added to `irregular_reads`, because that file may be a cache that hides them next time.
        """
        if self.covered is None:
            # Native writers, such as torch.save, raise no audit event.
            self.writes |= {path for path in self.absent_paths if compute_file_digest(path) != ABSENT}
            if self.writes & self.reads:  # The code has a file cache, so the next run may not read its inputs.
                self.irregular_reads |= self.reads
        inputs = filter(self.is_input, sorted(self.reads | self.recorded_reads))
        generated = {
            path: ANY_CONTENT for path in sorted(self.reads) if self._is_generated(path) and _path_exists(path)
        }
        return {dependency: self.compute_digest(dependency) for dependency in inputs} | generated

    def compute_path_digests(self, path: str) -> dict[str, str]:
        """Return the digest of the file `path`, or of each file below the directory `path`.

        The result is keyed by path. Untracked files, such as caches, and files that the code wrote are omitted.
        """
        descendants = glob.glob(f"{glob.escape(path)}/**", recursive=True, include_hidden=True)  # noqa: PTH207
        files = [file for file in [path, *descendants] if os.path.isfile(file)]  # noqa: PTH113 (never raises)
        return {file: compute_file_digest(file) for file in files if not self._is_ignored_entry(file)}

    def conflicts_with(self, digests: Mapping[str, str]) -> bool:
        """Return True if a dependency has one digest in `digests` and another in `covered`.

        The modules of this trace may then hold content from another version of that file.
        """
        covered = self.covered or {}
        return any(covered.get(dependency, expected) != expected for dependency, expected in digests.items())

    def classify_reads(self) -> None:
        """Compare `unverified_reads` with `covered` and clear it. Do nothing while `covered` is None.

        A read with another digest is added to `changed_reads`. An input that `covered` lacks is added to
        `uncovered_reads`, unless the code is from a stored file or the input is a copy of a covered file.
        """
        if self.covered is None:
            return
        reads, self.unverified_reads = self.unverified_reads, set()
        for dependency in reads:
            if self._is_generated(get_path(dependency)) or self.covered.get(dependency) == ANY_CONTENT:
                continue
            if dependency in self.covered:
                if self.compute_digest(dependency) != self.covered[dependency]:
                    self.changed_reads.add(dependency)
            elif not self.restored_from and self.is_input(dependency) and not self._is_covered_copy(dependency):
                self.uncovered_reads.add(dependency)

    def find_substituted_reads(self) -> list[str]:
        """Return the reads that replaced a covered file: they have its name, but a different path and content."""
        covered = self.covered or {}
        expected_digests = defaultdict(set)
        for dependency, content_digest in covered.items():
            if content_digest not in (ABSENT, ANY_CONTENT):
                expected_digests[get_file_name(dependency)].add(content_digest)

        candidates = [read for read in self.reads if get_file_name(read) in expected_digests and self.is_input(read)]
        actual_digests = defaultdict(set)
        for read in candidates:
            actual_digests[get_file_name(read)].add(self.compute_digest(read))

        unmatched_names = {
            name for name, digests in expected_digests.items() if digests.isdisjoint(actual_digests[name])
        }
        return sorted(read for read in candidates if get_file_name(read) in unmatched_names and read not in covered)

    def find_added_reads(self) -> list[str]:
        """Return the files that the code has read and that are new in a covered directory listing."""
        covered = self.covered or {}
        patterns = [
            get_path(dependency).replace("**/", "") for dependency in covered if dependency.startswith(LISTING_PREFIX)
        ]
        candidates = [read for read in self.reads - covered.keys() if self.is_input(read) and _path_exists(read)]
        return sorted(read for read in candidates if any(fnmatch.fnmatch(read, pattern) for pattern in patterns))

    def _is_covered_copy(self, dependency: str) -> bool:
        """Return True if `dependency` has the name and content of a file in `covered` that does not exist on this node.

        A worker can have the same file under another path than the driver, which computed the cache key.
        """
        name = get_file_name(dependency)
        content_digest = self.compute_digest(dependency)
        return content_digest != ABSENT and any(
            get_file_name(other) == name and expected == content_digest and not _path_exists(get_path(other))
            for other, expected in (self.covered or {}).items()
        )

    def get_written_digests(self) -> set[tuple[str, str]]:
        """Return (path, digest) for each existing file that the code wrote, and each directory that it created.

        The digest is `ANY_CONTENT`, except for a file that the code also reads and has not opened for appending.
        """
        written = {(path, ANY_CONTENT) for path in self.created_directories if _path_exists(path)}
        for path in filter(_path_exists, list(self.writes)):
            is_read_back = path in self.reads and path not in self.appends
            written.add((path, compute_file_digest(path) if is_read_back else ANY_CONTENT))
        return written


def _path_exists(path: str) -> bool:
    """Return True if `path` exists. Unlike `Path.exists`, this returns False for an inaccessible path."""
    return os.path.exists(path)  # noqa: PTH110 (never raises)
