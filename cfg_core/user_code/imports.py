"""Reuse of user modules that cannot be imported twice in one process.

Such a module registers a name in an installed package, as `OmegaConf.register_new_resolver` does, and a second
registration raises. Its previous instance is used instead, provided that all of its inputs are unchanged.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from cfg_core.user_code.dependencies import ANY_CONTENT, compute_file_digest, get_path
from cfg_core.user_code.locations import get_absolute_path
from cfg_core.user_code.modules import Modules, get_module_file, get_package_name, overlay_modules
from cfg_core.user_code.session import pause_tracing
from cfg_core.user_code.trace import Trace

Result = TypeVar("Result")


@dataclass
class _ImportRecord:
    """The modules that one user function has imported.

    Attributes:
        modules: The module instances, by name.
        entry_package: The top-level package of the function.
        digests: The digests of the modules' files and inputs, immediately after the import.
        traces: The trace of each function that has used the modules, which may have cached file contents in them.
    """

    modules: Modules
    entry_package: str
    digests: dict[str, str]
    traces: list[Trace]

    def list_inputs(self) -> set[str]:
        """Return the modules' files, and every file or directory listing that their users read as input."""
        inputs = set(self.digests)
        for trace in self.traces:
            inputs.update(filter(trace.is_input, trace.reads))
        return inputs

    def is_unchanged(self, dependency: str) -> bool:
        """Return True if `dependency` has a recorded content digest, and all of them equal its current digest."""
        known_digests = [self.digests, *(trace.covered or {} for trace in self.traces)]
        expected = {digests[dependency] for digests in known_digests if dependency in digests} - {ANY_CONTENT}
        return expected == {self.traces[0].compute_digest(dependency)}


_import_records: dict[str, _ImportRecord] = {}  # The latest successful import of each module file.


def call_with_module_reuse(trace: Trace, function: Callable[[], Result]) -> Result:
    """Return `function()`, which runs the user code of `trace`, and record the modules that it imports.

    If a module that this process has imported before fails on import, the call is retried with the previous instance.
    The error is re-raised if a file that this instance has read has changed.
    """
    reused_files: set[str] = set()
    while True:
        try:
            result = function()
        except Exception as error:
            with pause_tracing():
                module_name, file = _find_failed_module(error)
                if file not in _import_records or file in reused_files:
                    raise
                reused_files.add(file)
                _reuse_modules(trace, _import_records[file], module_name, error)
        else:
            with pause_tracing():
                _record_import(trace)
            return result


def _find_failed_module(error: Exception) -> tuple[str, str]:
    """Return the name and file of the innermost module whose import raised `error` after an earlier one succeeded.

    Both are "" if the traceback contains no such module.
    """
    failed_module = "", ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        file = get_absolute_path(frame.f_code.co_filename)
        if frame.f_code.co_name == "<module>" and file in _import_records:
            failed_module = str(frame.f_globals.get("__name__")), file
    return failed_module


def _reuse_modules(trace: Trace, record: _ImportRecord, module_name: str, error: Exception) -> None:
    """Add the previously imported modules in `record`, and their dependencies, to `trace`.

    Also append `trace` to `record.traces`, if absent. The modules of `record.entry_package`, the user function's
    top-level package, are excluded and so imported again, unless `module_name` is in that package.

    Raises:
        Exception: `error`, from the failed import of `module_name`, if a dependency has changed since it was recorded.
    """
    modules = dict(record.modules)
    inputs = record.list_inputs()
    if get_package_name(module_name) != record.entry_package:
        for name in record.modules:
            if get_package_name(name) == record.entry_package:
                inputs.discard(get_module_file(modules.pop(name)) or "")
    for dependency in sorted(inputs):
        if not record.is_unchanged(dependency):
            error.add_note(
                f"{module_name} was imported before {get_path(dependency)} changed. If it cannot be imported twice "
                "in one process, restart Python."
            )
            raise error
    if not any(other_trace is trace for other_trace in record.traces):
        record.traces.append(trace)
    trace.modules = overlay_modules(trace.modules, modules)
    trace.source_files.update(filter(None, map(get_module_file, modules.values())))
    for dependency in inputs:
        trace.add_read(dependency, is_irregular=False)


def _record_import(trace: Trace) -> None:
    """Store the modules of `trace`, and the digests of their inputs, in `_import_records` if any is newly imported.

    They are reused if a later import of the same file fails.
    """
    new_files = []
    for name, module in trace.modules.items():
        file = get_module_file(module)
        if file and not (file in _import_records and _import_records[file].modules.get(name) is module):
            new_files.append(file)
    if not new_files:
        return
    digests = {dependency: trace.compute_digest(dependency) for dependency in filter(trace.is_input, trace.reads)}
    digests |= {file: compute_file_digest(file) for file in filter(None, map(get_module_file, trace.modules.values()))}
    entry_package = get_package_name(trace.name.partition(":")[0])
    record = _ImportRecord(modules=dict(trace.modules), entry_package=entry_package, digests=digests, traces=[trace])
    _import_records.update(dict.fromkeys(new_files, record))
