"""Writing of standalone reports: those of a table, of a comparison, or of a study under another objective.

The `verdict.json` of a standalone report lists its `sources` and its `files`. Only a new report on the same sources
overwrites it. In this module, a `prefix` is a subdirectory of the store with a trailing slash, or "" for its root.
"""

import json
import os
from collections.abc import Sequence
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

from cfg_core.reporting.files import GENERATED_FILES, REPORT_FILE, VERDICT_FILE, write_files
from cfg_core.reporting.summaries import SUMMARY_RENDERERS
from cfg_core.storage.output_directory import contains_study_files
from cfg_core.storage.store import Store
from cfg_core.utils.paths import is_remote, sanitize_directory_name

_MAX_DIRECTORY_NAME_LENGTH = 60
_REBUILT_PREFIX = "rebuilt/"


class _ReportInfo(NamedTuple):
    """The sorted paths of a standalone report's inputs, and the names of its files."""

    sources: list[str]
    file_names: list[str]


def write_standalone_report(
    store: Store, files: dict[str, str], sources: Sequence[str], is_explicit_directory: bool
) -> str:
    """Write a report without overwriting a study's files, the user's files or a report on other sources.

    A summary file that would overwrite such a file is skipped.

    Args:
        store: The destination. If it is a study's output directory, or has conflicting files, the report is written
            to its subdirectory `rebuilt/`.
        files: The report's text by file name, including `verdict.json`.
        sources: The paths or URIs of the table or studies that the report describes.
        is_explicit_directory: Whether the user chose `store`. If so, an existing report on other sources is moved to a
            subdirectory. Otherwise the new report is written to a subdirectory.

    Returns:
        The path of `report.html`, relative to `store`.
    """
    relative_sources = sorted(_to_relative_source(store, source) for source in sources)
    report = _ReportInfo(relative_sources, list(files))

    prefix = _REBUILT_PREFIX if contains_study_files(store) else ""
    while not _can_write_report(store, prefix, report):
        prefix += _REBUILT_PREFIX

    existing_report = _read_report_info(store, prefix)
    if existing_report and existing_report.sources != report.sources:
        if is_explicit_directory:
            _move_to_subdirectory(store, prefix, existing_report, protected_paths=report.sources)
        else:
            prefix = _find_subdirectory(store, prefix, report)

    _write_report_files(store, prefix, files, report.sources)
    return prefix + REPORT_FILE


def _to_relative_source(store: Store, source: str) -> str:
    """Return `source` relative to `store` if both are local, so that a table and its report can be moved together."""
    if is_remote(source) or store.is_remote:
        return source
    return os.path.relpath(os.path.realpath(source), os.path.realpath(store.format_path()))


def _read_report_info(store: Store, prefix: str) -> _ReportInfo | None:
    """Return the sources and file names that `verdict.json` at `prefix` lists.

    Return None if that file is missing, is unreadable or does not belong to a standalone report.
    """
    try:
        verdict = json.loads(store.read(prefix + VERDICT_FILE))
        file_names = [name for name in GENERATED_FILES if name in verdict["files"]]
        return _ReportInfo(verdict.get("sources", []), file_names)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _find_conflicting_names(store: Store, prefix: str, report: _ReportInfo) -> set[str]:
    """Return the file names of `report` that exist at `prefix` and must not be overwritten.

    A file may be overwritten only if an earlier report wrote it, and it is not a source of `report`.
    """
    existing_report = _read_report_info(store, prefix)
    generated_names = existing_report.file_names if existing_report else []
    replaceable_names = {name for name in generated_names if prefix + name not in report.sources}
    return {name for name in report.file_names if name not in replaceable_names and store.exists(prefix + name)}


def _can_write_report(store: Store, prefix: str, report: _ReportInfo) -> bool:
    """Return True if no file of `report` conflicts at `prefix`, except for the summaries, which are optional."""
    return _find_conflicting_names(store, prefix, report) <= SUMMARY_RENDERERS.keys()


def _find_subdirectory(store: Store, parent_prefix: str, report: _ReportInfo) -> str:
    """Return the first prefix of the form `report-SOURCES[-N]/` that is unused or has a report on the same sources."""
    stems = [PurePath(source).stem for source in report.sources]
    name = sanitize_directory_name("-".join(["report", *stems]))[:_MAX_DIRECTORY_NAME_LENGTH]

    def is_available(prefix: str) -> bool:
        """Return True unless `prefix` is a file, or has a report on other sources or a conflicting required file."""
        existing_report = _read_report_info(store, prefix)
        if existing_report:
            is_occupied = existing_report.sources != report.sources
        else:
            is_occupied = store.is_file(prefix.rstrip("/"))
        return not is_occupied and _can_write_report(store, prefix, report)

    suffixes = ("" if number == 1 else f"-{number}" for number in count(1))
    candidates = (f"{parent_prefix}{name}{suffix}/" for suffix in suffixes)
    return next(filter(is_available, candidates))


def _move_to_subdirectory(store: Store, prefix: str, report: _ReportInfo, protected_paths: list[str]) -> None:
    """Move the existing `report` at `prefix` to a subdirectory. Files in `protected_paths` are copied instead."""
    existing_names = [name for name in report.file_names if store.is_file(prefix + name)]
    files = {name: store.read(prefix + name).decode() for name in existing_names}
    _write_report_files(store, _find_subdirectory(store, prefix, report), files, report.sources)

    for name in files:
        if prefix + name not in protected_paths:
            store.delete(prefix + name)


def _write_report_files(store: Store, prefix: str, files: dict[str, str], sources: list[str]) -> None:
    """Write the `files` that do not conflict at `prefix`, and record their names and `sources` in `verdict.json`."""
    conflicting_names = _find_conflicting_names(store, prefix, _ReportInfo(sources, list(files)))
    writable_files = {name: text for name, text in files.items() if name not in conflicting_names}

    verdict = json.loads(writable_files[VERDICT_FILE]) | {"sources": sources, "files": list(writable_files)}
    writable_files[VERDICT_FILE] = json.dumps(verdict, indent=2, ensure_ascii=False) + "\n"
    write_files(store, {prefix + name: text for name, text in writable_files.items()})
