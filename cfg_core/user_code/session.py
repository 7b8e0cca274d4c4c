"""The traces of one run of a study in this process, and their records in the output directory.

Planning detects most files that user code reads. A worker that detects another read stores no result. It writes a
record to the output directory, and the driver plans again with cache keys that cover the recorded paths.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from cfg_core.errors import WorkError
from cfg_core.user_code.dependencies import get_path, relocate_dependency
from cfg_core.user_code.locations import get_absolute_path
from cfg_core.user_code.modules import unload_modules
from cfg_core.user_code.trace import Trace
from cfg_core.utils.hashing import compute_hash

RECORD_DIRECTORY = "dependencies"


class RecordStore(Protocol):
    """The part of `storage.store.Store` that holds dependency records. This package is in a layer below `storage`."""

    location: str

    @property
    def is_remote(self) -> bool:
        """Whether `location` is a remote URI rather than a local directory."""

    def get_file_sizes(self, directory: str, /) -> dict[str, int]:
        """Return the size in bytes of each file below `directory`, keyed by its name relative to the store."""

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the JSON object in the file `name`, or None if it is missing or truncated."""

    def write_json(self, name: str, record: dict[str, Any]) -> None:
        """Write `record` as JSON to the file `name`."""


class _ThreadState(threading.local):
    """Whether the current thread is inside `pause_tracing`."""

    is_paused = False


thread_state = _ThreadState()


@contextmanager
def pause_tracing() -> Iterator[None]:
    """Ignore this thread's file accesses in the block, so that cfg-core's reads are not attributed to user code."""
    was_paused, thread_state.is_paused = thread_state.is_paused, True
    try:
        yield
    finally:
        thread_state.is_paused = was_paused


@dataclass
class Session:
    """The tracing state of one run of a study.

    Attributes:
        store: The study's output directory, or None outside a study.
        declared_paths: The paths in `sample.options`, which the cells' cache keys already cover.
        traces: The trace of each user function, by `UserCode.key`.
        unsaved_reads: By `UserCode.key`, the reads that an earlier plan did not cover and that `store` lacks.
        unresolved_code: Each `UserCode` whose dependencies have not been hashed yet.
    """

    store: RecordStore | None = None
    declared_paths: frozenset[str] = frozenset()
    traces: dict[str, Trace] = field(default_factory=dict)
    unsaved_reads: dict[str, set[str]] = field(default_factory=dict)
    unresolved_code: list[Any] = field(default_factory=list)

    def create_trace(self, code_key: str, name: str, root: str) -> Trace:
        """Create, register and return the trace of the user function `name`, whose `UserCode.key` is `code_key`.

        It starts with the reads and writes that are recorded in the output directory, relocated to the code directory
        `root`. A previous trace of the same code is replaced, and its modules are unloaded.
        """
        output_directory = self.store.location if self.store and not self.store.is_remote else None
        trace = Trace(name=name, root=root, output_directory=output_directory, declared_paths=set(self.declared_paths))
        if code_key in self.traces:
            unload_modules(self.traces[code_key].source_files)
        with pause_tracing():
            trace.recorded_reads, trace.recorded_writes = self._load_records(code_key, root)
        trace.irregular_reads |= self.unsaved_reads.get(code_key, set())
        trace.reads |= trace.irregular_reads
        self.traces[code_key] = trace
        return trace

    def _load_records(self, code_key: str, root: str) -> tuple[set[str], set[tuple[str, str]]]:
        """Return the paths that the code `code_key` has read, and the (path, digest) that it has written, from `store`.

        The paths are relocated to the code directory `root`. Both sets are empty if there is no store.
        """
        reads: set[str] = set()
        writes: set[tuple[str, str]] = set()
        if self.store is None:
            return reads, writes
        names = [name for name in self.store.get_file_sizes(f"{RECORD_DIRECTORY}/{code_key}") if name.endswith(".json")]
        for record in filter(None, map(self.store.read_json, names)):
            for dependency in record["reads"]:
                reads.update(relocate_dependency(dependency, record["root"], root))
            for path, content_digest in record["writes"]:
                writes.update((moved, content_digest) for moved in relocate_dependency(path, record["root"], root))
        return reads, writes

    def save_records(self) -> None:
        """Write to `store`, if there is one, the file accesses of user code that it has no record of yet.

        These are the written files, and the reads that a cache key lacks or that planning may not reproduce. The next
        plan of the study computes its cache keys with them.
        """
        if self.store is None:
            return
        for code_key, trace in list(self.traces.items()):
            reads = set(filter(trace.is_input, (trace.irregular_reads | trace.uncovered_reads) - trace.recorded_reads))
            writes = trace.get_written_digests() - trace.recorded_writes
            if reads or writes:
                record = {"root": trace.root, "reads": sorted(reads), "writes": sorted(writes)}
                self.store.write_json(f"{RECORD_DIRECTORY}/{code_key}/{compute_hash(record)}.json", record)
                trace.recorded_reads |= reads
                trace.recorded_writes |= writes

    def find_uncovered_reads(self, includes_workers: bool = False) -> dict[str, set[str]]:
        """Return the files and listings that user code has read and that its cache key lacks, by `UserCode.key`.

        Code without such reads is omitted. This also updates each trace's `uncovered_reads` and `changed_reads`.

        Args:
            includes_workers: Whether to read the store too, for what other processes have recorded.
        """
        uncovered = {}
        for code_key, trace in list(self.traces.items()):
            trace.classify_reads()
            if includes_workers and trace.covered is not None and not trace.restored_from:
                reads, writes = self._load_records(code_key, trace.root)
                trace.recorded_writes |= writes
                trace.uncovered_reads.update(filter(trace.is_input, reads - trace.covered.keys()))
            if trace.uncovered_reads:
                uncovered[code_key] = set(trace.uncovered_reads)
        return uncovered


_session = Session()


def get_session() -> Session:
    """Return this process's tracing state for the current run of a study."""
    return _session


def start_session(store: RecordStore, option_values: Iterable[Any] = ()) -> Session:
    """Replace this process's session with an empty one and return it, so that user code is imported again.

    Args:
        store: The study's output directory.
        option_values: The values of `sample.options`, each a single value or a list. Absolute paths among them are
            excluded from the dependencies, because the cells' cache keys cover them.
    """
    global _session
    source_files: set[str] = set()
    for trace in _session.traces.values():
        source_files |= trace.source_files
    if source_files:
        unload_modules(source_files)

    values = []
    for value in option_values:
        values += value if isinstance(value, list) else [value]
    _session = Session(store, frozenset(select_absolute_paths(values)))
    return _session


def select_absolute_paths(values: Iterable[Any]) -> list[str]:
    """Return the strings in `values` that are absolute paths other than "/", normalised. They need not exist."""
    strings = [value for value in values if isinstance(value, str)]
    return [get_absolute_path(value) for value in strings if value.startswith(os.sep) and value != os.sep]


def verify_dependencies(saves_records: bool = True) -> None:
    """Check that cache keys cover all that user code has read in this process. Call it before a result is stored.

    Reads that a key lacks are saved with `Session.save_records`, so that the next plan of the study covers them.

    Args:
        saves_records: Whether to call `save_records` even if there are no such reads.

    Raises:
        WorkError: If the code has read a file that its key lacks, or one that has changed since planning.
    """
    session = _session
    if not session.traces:
        return
    uncovered = session.find_uncovered_reads()
    if uncovered or saves_records:
        session.save_records()
    for trace in list(session.traces.values()):
        if trace.changed_reads:
            raise WorkError(
                f"{trace.name} read {get_path(min(trace.changed_reads))}, which differs from the version that the "
                "study was planned with. Run the command again, with the same version on every node."
            )
        if trace.uncovered_reads:
            raise WorkError(
                f"{trace.name} read {get_path(min(trace.uncovered_reads))}, which its cache key does not cover yet. "
                "Run the command again."
            )
