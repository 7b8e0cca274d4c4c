"""Observing file accesses, and attributing each to the user function that caused it.

Python's audit events (PEP 578) report imports, `open` and directory listings. `os.stat` and native readers raise no
event, so they are wrapped. An audit hook cannot be removed, so all of this stays for the life of the process.
"""

import glob
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, update_wrapper
from importlib import import_module
from importlib.util import source_from_cache
from types import FrameType
from typing import Any, NamedTuple

from cfg_core.user_code.dependencies import LISTING_PREFIX, get_path
from cfg_core.user_code.locations import PACKAGE_DIRECTORY, get_absolute_path, is_installed, is_system_file
from cfg_core.user_code.modules import overlay_modules, remove_user_modules
from cfg_core.user_code.session import get_session, pause_tracing, thread_state
from cfg_core.user_code.trace import Trace

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# The functions whose first argument is a path that they inspect or read without an audit event.
_UNAUDITED_READERS = {
    "os": ("stat", "access"),
    "safetensors": ("safe_open",),
    "safetensors.numpy": ("safe_open",),
    "safetensors.torch": ("safe_open",),
    "pyarrow.parquet": ("read_table",),
}
_CLOCK_TICK_NS = 10_000_000  # A file's modification time can lag the clock by this much.
_PATH_KEYWORDS = ("path", "filename", "source")
# These modules read source files or scan `sys.path`, for tracebacks, warnings and version numbers.
_INTROSPECTION_MODULES = ("linecache", "inspect", "importlib.metadata", "importlib_metadata", "pkg_resources")
_IMPORTER_MODULES = ("importlib._bootstrap_external", "_frozen_importlib_external", "zipimport")


class _TraceScope(NamedTuple):
    """An active `trace_scope` block: its trace, and the other threads that existed when it was entered."""

    trace: Trace
    preexisting_thread_ids: set[int | None]  # The user's code did not start these threads.


class _Caller(NamedTuple):
    """The origin of one file access.

    Attributes:
        traces: The traces of the user functions that the access is attributed to.
        is_scoped: Whether the access occurred inside `trace_scope`.
        is_importer: Whether Python's import system performed it.
        is_library: Whether an installed package performed it on behalf of the user's code.
        is_glob: Whether it is part of a glob, whose pattern is recorded separately.
    """

    traces: list[Trace]
    is_scoped: bool
    is_importer: bool
    is_library: bool
    is_glob: bool


_scopes: list[_TraceScope] = []


@contextmanager
def trace_scope(trace: Trace, keeps_modules: bool) -> Iterator[None]:
    """Run a block of user code with separate module instances, and attribute its file accesses to `trace`.

    Within the block, `trace.modules` replaces the user modules in `sys.modules`. If the block is nested in another
    trace's block, its reads are added to that trace too. The first call installs permanent, process-wide hooks.

    Args:
        trace: The trace of the function.
        keeps_modules: Whether its modules stay in `sys.modules`, for an object that the block returns.
    """
    _install_hooks()
    if _scopes and _scopes[-1].trace is trace:
        yield
        return
    outer_modules = remove_user_modules()
    sys.modules.update(trace.modules)
    other_thread_ids = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    _scopes.append(_TraceScope(trace, other_thread_ids))
    try:
        yield
    finally:
        _scopes.pop()
        trace.subprocess_started_ns = None  # A modification after this block is an edit by the user.
        trace.modules = remove_user_modules()
        sys.modules.update(overlay_modules(outer_modules, trace.modules) if keeps_modules else outer_modules)
        if _scopes:  # User code has loaded other user code, as `cfg_core.load` of a checkpoint does.
            for dependency in trace.reads:
                _scopes[-1].trace.add_read(dependency, is_irregular=False)


def _iter_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and then each of its callers, from the innermost to the outermost."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    """Return the `__name__` of the module whose code runs in `frame`, or "None" if it has none."""
    return str(frame.f_globals.get("__name__"))


def _find_calling_traces(frames: list[FrameType]) -> list[Trace]:
    """Return the traces of the outermost user function in `frames` that cfg-core has called, such as a `forward`.

    `frames` is the call stack, innermost first. The list is empty if it contains no such function.
    """
    traces = list(get_session().traces.values())
    is_called_by_package = False
    for frame in reversed(frames):
        file = frame.f_code.co_filename
        is_called_by_package |= file.startswith(PACKAGE_DIRECTORY + os.sep)
        if not is_called_by_package:
            continue
        module_name = _get_module_name(frame)
        matching_traces = [
            trace for trace in traces if file in trace.source_files or trace.is_installed_module(module_name)
        ]
        if matching_traces:
            # Functions can share a source file, so the traces with this instance of the module take precedence.
            exact_traces = [
                trace
                for trace in matching_traces
                if getattr(trace.modules.get(module_name), "__dict__", None) is frame.f_globals
            ]
            return exact_traces or matching_traces
    return []


def _identify_caller() -> _Caller | None:
    """Attribute the current file access by inspecting the call stack.

    Returns:
        None if no user code is running, or if the access is incidental to a library, such as an import or a traceback.
    """
    frames = [frame for frame in _iter_frames(sys._getframe()) if frame.f_globals is not globals()]
    scope = _scopes[-1] if _scopes else None
    is_scoped = scope is not None and threading.get_ident() not in scope.preexisting_thread_ids
    traces = [scope.trace] if scope and is_scoped else _find_calling_traces(frames)
    if not traces or not frames:
        return None
    is_importer = _get_module_name(frames[0]) in _IMPORTER_MODULES
    is_library = is_glob = False
    for frame in frames:
        module_name = _get_module_name(frame)
        code = frame.f_code
        if not is_installed(code.co_filename) or traces[0].is_installed_module(module_name):
            break
        is_library_import = code.co_name == "<module>" and not (is_importer or code.co_filename.startswith("<"))
        if is_library_import or module_name.startswith(_INTROSPECTION_MODULES) or code.co_name == "rmtree":
            return None
        is_library |= module_name.partition(".")[0] not in sys.stdlib_module_names
        is_glob |= module_name == "glob" or (module_name == "pathlib" and code.co_name in ("glob", "rglob"))
    return _Caller(traces=traces, is_scoped=is_scoped, is_importer=is_importer, is_library=is_library, is_glob=is_glob)


def _select_traces(caller: _Caller, path: str) -> list[Trace]:
    """Return those of `caller.traces` for which `path` can be a dependency.

    Installed, cached, temporary and output files cannot, nor can a system file that a library accesses.
    """
    traces = [trace for trace in caller.traces if not trace.is_untracked(path)]
    return [trace for trace in traces if not (caller.is_library and is_system_file(path, trace.root))]


def _record_dependency(caller: _Caller, dependency: str) -> None:
    """Record `dependency`, a file or a directory listing, as read in each trace of `caller` that tracks its path.

    A file that was modified since the code started a subprocess is taken to be its output. It is recorded only inside
    `trace_scope` and before the cache key is computed. Any read outside `trace_scope` is added to `irregular_reads`.
    """
    for trace in _select_traces(caller, get_path(dependency)):
        is_setup = caller.is_scoped and trace.covered is None
        if is_setup or not trace.is_subprocess_output(dependency):
            trace.add_read(dependency, is_irregular=not caller.is_scoped)


def _record_read(caller: _Caller, path: str) -> None:
    """Record the file `path` as a dependency of the user code in `caller`. A directory is ignored."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        _record_dependency(caller, path)


def _record_listing(caller: _Caller, pattern: str) -> None:
    """Record the names that match the absolute glob `pattern` as a dependency of the user code in `caller`."""
    _record_dependency(caller, LISTING_PREFIX + pattern)


def _record_write(caller: _Caller, path: str, is_append: bool = False) -> None:
    """Record that the user code in `caller` wrote or appended to `path`, so that it does not count as an input."""
    for trace in _select_traces(caller, path):
        trace.writes.add(path)
        if is_append:
            trace.appends.add(path)


def _record_import(caller: _Caller, path: str, file_name: str) -> None:
    """Record the module file `path` as a source file and a dependency of the user code in `caller`.

    `file_name` is the same path as the import system spelled it, which is how stack frames name it.

    Raises:
        OSError: If `path` is the bytecode of a user module, so that the importer compiles the source. Bytecode is
            validated by the source's size and its modification time in whole seconds, so it can be stale after an edit.
    """
    if path.endswith(".pyc"):
        with suppress(ValueError):  # The module has no source file.
            if not is_installed(source_from_cache(path)):
                raise OSError("cfg-core compiles user modules from their source")
    for trace in caller.traces:
        trace.source_files.update([path, file_name])
    _record_read(caller, path)


def _handle_open(caller: _Caller, path: str, arguments: tuple[Any, ...]) -> None:
    """Record an "open" audit event, whose `arguments` are (file, mode, flags), as a write, an import or a read.

    `path` is the absolute path of the file. Writes by the import system, which caches bytecode, are ignored.
    """
    flags = arguments[2]
    if flags & _WRITE_FLAGS:
        if not caller.is_importer:
            _record_write(caller, path, bool(flags & os.O_APPEND))
    elif caller.is_importer:
        _record_import(caller, path, os.fsdecode(arguments[0]))
    else:
        _record_read(caller, path)


def _handle_event(caller: _Caller, event: str, arguments: tuple[Any, ...]) -> None:
    """Record the file `event` in the traces of `caller`, as a read, a write, a listing or a created directory.

    `event` is one of `_FILE_EVENTS`, with the `arguments` of that audit event, or "read" with a path.
    """
    path = get_absolute_path(arguments[0] or ".")
    if event == "open":
        _handle_open(caller, path, arguments)
    elif caller.is_importer:
        return
    elif event in ("read", "sqlite3.connect"):
        _record_read(caller, path)
    elif event in ("os.listdir", "os.scandir"):
        if not caller.is_glob:
            _record_listing(caller, f"{glob.escape(path)}/*")
    elif event == "glob.glob/2":
        directory = glob.escape(get_absolute_path(arguments[2] or "."))
        _record_listing(caller, os.path.normpath(os.path.join(directory, os.fsdecode(arguments[0]))))  # noqa: PTH118
    elif event in ("pathlib.Path.glob", "pathlib.Path.rglob"):
        recursion_prefix = "**/" if event.endswith("rglob") else ""
        _record_listing(caller, f"{glob.escape(path)}/{recursion_prefix}{arguments[1]}")
    elif event == "os.rename":
        _record_write(caller, get_absolute_path(arguments[1]))
    elif event == "os.mkdir":
        for trace in _select_traces(caller, path):
            if not os.path.lexists(path):
                trace.created_directories.add(path)
    elif event == "tempfile.mkdtemp":
        for trace in caller.traces:
            trace.temporary_directories.add(path)


_FILE_EVENTS = frozenset(
    {
        "open",
        "os.listdir",
        "os.scandir",
        "os.rename",
        "os.mkdir",
        "glob.glob/2",
        "pathlib.Path.glob",
        "pathlib.Path.rglob",
        "tempfile.mkdtemp",
        "sqlite3.connect",
    }
)


def _observe_file_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record the file `event` for the user code that caused it, if any. `arguments[0]` is the accessed path.

    Nothing is recorded while tracing is paused, or for a file descriptor or a file of an installed package.
    """
    if thread_state.is_paused or not get_session().traces:
        return
    if not isinstance(arguments[0], str | bytes | os.PathLike | None):  # It is a file descriptor or a file object.
        return
    with pause_tracing():
        if is_installed(get_absolute_path(arguments[0] or ".")):
            return
        if caller := _identify_caller():
            _handle_event(caller, event, arguments)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record the file accesses and subprocess launches of user code. Python calls this hook for every audit event."""
    if event in _FILE_EVENTS:
        _observe_file_event(event, arguments)
    elif event in ("subprocess.Popen", "os.system") and not thread_state.is_paused and get_session().traces:
        with pause_tracing():
            _record_subprocess()


def _record_subprocess() -> None:
    """Set `subprocess_started_ns` on the traces of the calling user code, to recognise the subprocess's output.

    A subprocess that an installed package starts is ignored.
    """
    caller = _identify_caller()
    if caller and not caller.is_library:
        for trace in caller.traces:
            trace.subprocess_started_ns = time.time_ns() - _CLOCK_TICK_NS


def _call_reader(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Report a "read" event for the path argument of `function`, which raises no audit event, and call it."""
    paths = [*arguments[:1], *(keywords[name] for name in _PATH_KEYWORDS if name in keywords)]
    if paths and keywords.get("dir_fd") is None:
        _observe_file_event("read", (paths[0],))
    return function(*arguments, **keywords)


@cache
def _install_hooks() -> None:
    """Install the audit hook and wrap the unaudited readers, once per process."""
    tempfile.gettempdir()  # Its first call writes a file, which must not happen inside the hook.
    is_installed(__file__)  # Its first call searches for torch and NumPy, which must not happen there either.
    # Code such as shutil tests whether a function is in these sets, so its wrapper must be in them too.
    capability_sets = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
    modules = {name: import_module(name) for name in _UNAUDITED_READERS}
    for module_name, function_names in _UNAUDITED_READERS.items():
        for function_name in function_names:
            function = getattr(modules[module_name], function_name)
            wrapper = update_wrapper(partial(_call_reader, function), function, updated=())
            setattr(modules[module_name], function_name, wrapper)
            for capability_set in capability_sets:
                if function in capability_set:
                    capability_set.add(wrapper)
    sys.addaudithook(_handle_audit_event)
