"""The `report` command, which computes a verdict from output directories or from a score table, without sampling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import STUDY_SUFFIXES, is_directory_source, is_study_source, load_study, parse_overrides
from cfg_core.errors import InputError
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.registry import PRESETS
from cfg_core.reporting import files
from cfg_core.reporting.console import find_executable, print_conclusion, print_message
from cfg_core.reporting.next_steps import (
    build_objective_change_command,
    build_sample_command,
    build_student_commands,
    build_tie_break_command,
)
from cfg_core.reporting.paper.writer import FigureWriter
from cfg_core.reporting.standalone import write_standalone_report
from cfg_core.storage.locking import lock_output_directory
from cfg_core.storage.output_directory import require_manifest
from cfg_core.storage.store import Store
from cfg_core.tracking.model_logging import WinnerModel, get_logged_model_uri
from cfg_core.tracking.runs import build_study_run
from cfg_core.tracking.students import build_student_tags
from cfg_core.tracking.tracker import StudyCompletion, Tracker
from cfg_core.utils.base_config import BaseConfig, Number, OneOrMany
from cfg_core.utils.paths import expand_user, is_remote

# The key in verdict.json that holds the `ReportConfig`, so that `cfg_core.open` can repeat the analysis.
REPORT_CONFIG_KEY = "report_settings"
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".md", ".xlsx", ".xls", ".ods")


class _ReportScoreConfig(ObjectiveConfig):
    """The keys of `score` that can change without sampling."""

    tolerance: Annotated[Number, Field(ge=0)] | None = None


class ReportConfig(BaseConfig):
    """The overrides that `cfg-core report` accepts.

    Attributes:
        out: The directory of the report. It is also the study to report on if the command names no source.
        settings: The columns of a table that identify a variant, or None to detect them.
        columns: The header in a table for each of cfg-core's column names.
        score: The objective, its constraint and the tolerance for ties.
        tracking: Whether to log to MLflow, or None to follow the study's config.
    """

    out: str | None = None
    settings: OneOrMany[str] | tuple[()] | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    score: _ReportScoreConfig = _ReportScoreConfig()
    tracking: bool | None = None


def run_report(arguments: Sequence[str], figure_writer: FigureWriter | None = None) -> None:
    """Write a report and print its verdict.

    With no source in `arguments`, the study is the override `out`, or else the preset "digits".

    Args:
        arguments: One table or any number of studies, and `key=value` overrides of `ReportConfig`.
        figure_writer: If given, it writes the report's figures afterwards.

    Raises:
        InputError: If a source or an override is invalid, or if a standalone report would have no verdict.
    """
    overrides = parse_overrides([argument for argument in arguments if not is_study_source(argument)])
    config = ReportConfig.from_mapping(overrides)
    sources = [argument for argument in arguments if is_study_source(argument)] or [config.out or "digits"]

    if not any(map(_is_table, sources)):
        analysis = _report_studies(sources, config)
    elif len(sources) == 1:
        analysis = _report_table(expand_user(sources[0]).absolute(), config)
    else:
        raise InputError(
            f"a table cannot be combined with other sources, but the sources are {', '.join(sources)}. "
            "Pass one table, or one or more output directories."
        )

    if figure_writer:
        figure_writer.write_figures(analysis)
        print_message(f"Figures: {figure_writer.directory}")


def resolve_store(source: str) -> Store:
    """Return the store at the directory `source`, or the output directory of the preset or study file `source`."""
    if is_directory_source(source) or expand_user(source).is_dir():
        return Store(source)
    return Store(load_study(source).out or "")


def analyze_table(table_path: Path, config: ReportConfig) -> Analysis:
    """Analyze the score table at `table_path` with the objective and the column names in `config`."""
    score_config = config.score
    return Analysis.from_table(
        table_path, score_config, config.settings, config.columns, tolerance=score_config.tolerance
    )


def analyze_studies(studies: Sequence[StudyResults], config: ReportConfig) -> Analysis:
    """Rank the variants of all `studies` together, with the objective in `config`."""
    return Analysis.from_studies(studies, config.score, tolerance=config.score.tolerance)


def publish_study(analysis: Analysis, report_files: dict[str, str], tracker: Tracker | None) -> None:
    """Log a study to MLflow, and print its verdict and the next steps.

    Args:
        analysis: The analysis of exactly one study.
        report_files: The text of each report file in the study's store, by name. If a model is logged, verdict.json
            is updated with its URI, both here and in the store.
        tracker: The study's tracker, or None to skip MLflow.
    """
    (study,) = analysis.studies.values()
    executable = find_executable("cfg-core")
    distillation = DistillationResults.from_analysis(analysis)

    def write_model_uri() -> None:
        """Rewrite verdict.json with the logged model's URI, in `report_files` and in the study's store."""
        report_files[files.VERDICT_FILE] = files.render_verdict_json(analysis, get_logged_model_uri(analysis))
        study.store.write(files.VERDICT_FILE, report_files[files.VERDICT_FILE])

    summary_lines = {
        "Sample": build_sample_command(analysis, executable),
        "Decide": build_tie_break_command(analysis, executable),
        "Report": study.store.format_path(files.REPORT_FILE),
        "MLflow": None,
    }
    if tracker:
        run = build_study_run(study, analysis.verdict, report_files)
        run.tags = {**run.tags, **build_student_tags(distillation)}
        completion = StudyCompletion(run, analysis.verdict, WinnerModel.from_analysis(analysis), write_model_uri)
        summary_lines["MLflow"] = tracker.log_results(study, completion)
    print_conclusion(analysis.verdict, analysis.list_problems(), summary_lines)
    if distillation:
        _print_students(distillation, executable)


def _print_students(distillation: DistillationResults, executable: str) -> None:
    """Print each student's gap and outcome, the student to use, and the commands that sample and export it."""
    print_message()
    for student in distillation.students:
        gaps = distillation.format_gaps(student)
        gap_text = f", with a gap of {gaps[0]} (at most {gaps[1]})" if gaps else ""
        print_message(f"The {student.steps}-step student: {student.outcome or 'unfinished'}{gap_text}.")
    print_message(distillation.summary)
    commands = build_student_commands(distillation, executable)
    if commands:
        print_conclusion(None, [], commands)


def _is_table(source: str) -> bool:
    """Return True if `source` names a score table: a local file, or a missing path with a table's suffix.

    A preset, a URI, a directory and a YAML file are never tables.
    """
    path = expand_user(source)
    if source in PRESETS or is_remote(source) or path.is_dir() or path.suffix.lower() in STUDY_SUFFIXES:
        return False
    return path.is_file() or path.suffix.lower() in _TABLE_SUFFIXES


def _report_table(table_path: Path, config: ReportConfig) -> Analysis:
    """Write a table's report to `config.out` or beside the table, print the verdict, and return the analysis."""
    analysis = analyze_table(table_path, config)
    if analysis.ignored_columns:
        print_message(f"Ignored columns: {', '.join(analysis.ignored_columns)}.")
    report_files = files.render_verdict_files(analysis, model_uri=None)
    _publish_standalone_report(analysis, report_files, [str(table_path)], config, str(table_path.parent))
    return analysis


def _report_studies(sources: Sequence[str], config: ReportConfig) -> Analysis:
    """Write the report of the studies that `sources` name, print its verdict, and return the analysis.

    A single study's report is rebuilt in place unless `config` changes the objective, the constraint, the tolerance or
    the directory. Otherwise a standalone report is written. `InputError` is raised if `config` has keys that apply only
    to a table.
    """
    if config.settings is not None or config.columns:
        key = "columns" if config.columns else "settings"
        raise InputError(
            f"{key}: this key names the columns of a table, but there is no table among the sources "
            f"({', '.join(sources)}). Remove {key}, or pass a table."
        )

    stores_by_name = {str(store): store for store in map(resolve_store, sources)}
    stores = list(stores_by_name.values())
    if len(stores) == 1 and config.score == _ReportScoreConfig():
        destination = Store(config.out or stores[0].location)
        if str(destination) == str(stores[0]):
            return _rebuild_study_report(stores[0], config.tracking)

    analysis = analyze_studies([StudyResults.from_store(store) for store in stores], config)
    default_directory = stores[0].location if len(stores) == 1 else load_study({"name": "comparison"}).out or ""
    report_files = files.render_table_files(analysis)
    report_files |= files.render_verdict_files(analysis, get_logged_model_uri(analysis))
    source_paths = [store.format_path() for store in stores]
    _publish_standalone_report(analysis, report_files, source_paths, config, default_directory)
    return analysis


def _rebuild_study_report(store: Store, tracking: bool | None) -> Analysis:
    """Lock `store`, rewrite its report from the stored results, print the verdict, and return the analysis.

    The study is also logged to MLflow if `tracking` is True, or if it is None and the study's config enables it.
    """
    require_manifest(store)  # This precedes the lock, which would create a file in an unrelated directory.
    with lock_output_directory(store):
        study = StudyResults.from_store(store)
        analysis = Analysis.from_studies([study])
        report_files = files.render_study_files(analysis, get_logged_model_uri(analysis))
        files.rebuild_report(study, report_files)
        if unreported_runs := files.list_unreported_runs(study):
            print_message(
                f"This report excludes {len(unreported_runs)} run(s) with another config, which produced no report."
            )

        if tracking is None:
            tracking = study.manifest.study.tracking
        publish_study(analysis, report_files, Tracker(store, analysis.name) if tracking else None)
    return analysis


def _publish_standalone_report(
    analysis: Analysis, report_files: dict[str, str], sources: list[str], config: ReportConfig, default_directory: str
) -> None:
    """Write `report_files` as a report that does not replace a study's report, and print its verdict.

    It is written under `config.out`, or else `default_directory`. Its verdict.json also records `config` and the paths
    `sources`, so that the analysis can be repeated. `InputError` is raised if `analysis` has no verdict.
    """
    if analysis.verdict is None:
        raise InputError(
            "no setting can be ranked, since none has a score for all its seeds in the first feature space. "
            f"Complete the results in {', '.join(sources)}."
        )

    verdict = json.loads(report_files[files.VERDICT_FILE])
    verdict[REPORT_CONFIG_KEY] = config.model_dump(mode="json", exclude_unset=True, exclude={"out", "tracking"})
    remote_stores = [study.store for study in analysis.studies.values() if study.store.is_remote]
    if remote_stores:
        verdict["source_addresses"] = {store.format_path(): store.redacted_location for store in remote_stores}
    report_files = report_files | {files.VERDICT_FILE: json.dumps(verdict)}

    destination = Store(config.out or default_directory)
    report_path = write_standalone_report(destination, report_files, sources, is_explicit_directory=bool(config.out))
    print_conclusion(analysis.verdict, analysis.list_problems(), {"Report": destination.format_path(report_path)})
    if command := build_objective_change_command(analysis, find_executable("cfg-core")):
        print_message(f"The study's verdict is unchanged, and sampling uses it. To apply this objective: {command}")
