"""Rendering and writing of the human-readable files in an output directory.

Each `render_*_files` function returns text by file name, and writes nothing.
"""

import json
import textwrap

import pandas as pd
import yaml

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.interval_units import get_winner_interval
from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import STUDY_FILE
from cfg_core.reporting.report.page import render_report
from cfg_core.reporting.summaries import SUMMARY_RENDERERS
from cfg_core.storage.manifest import DistillationEntry, Manifest
from cfg_core.storage.migrations import FORMAT_VERSION
from cfg_core.storage.output_directory import (
    MODELS_FILE,
    delete_pending_manifests,
    read_manifest,
    read_pending_manifests,
    write_manifest,
    write_pending_manifest,
)
from cfg_core.storage.store import Record, Store
from cfg_core.user_code.live import describe_required_objects, find_live_values
from cfg_core.utils.tables import to_csv

REPORT_FILE = "report.html"
RESULTS_FILE = "results.csv"
VERDICT_FILE = "verdict.json"
_EXTRA_CELLS_FILE = "extra_cells.csv"
_CLASSES_FILE = "classes.csv"
_SEARCH_FILE = "search.csv"
_STUDENTS_FILE = "students.csv"

# Every file that a run derives from its results, and may therefore overwrite or delete.
GENERATED_FILES = (
    REPORT_FILE,
    RESULTS_FILE,
    VERDICT_FILE,
    *SUMMARY_RENDERERS,
    _EXTRA_CELLS_FILE,
    _CLASSES_FILE,
    _SEARCH_FILE,
    _STUDENTS_FILE,
    MODELS_FILE,
)


def has_report(store: Store) -> bool:
    """Return True if `store` contains the report, the results table or the verdict."""
    return any(map(store.is_file, (REPORT_FILE, RESULTS_FILE, VERDICT_FILE)))


def begin_run(store: Store, manifest: Manifest) -> None:
    """Record the start of a run: save `manifest` under `pending/`, and write its config to `study.yaml`.

    If `store` has no report, `manifest` also replaces `manifest.json`, whose content is first saved under `pending/` so
    that `prune` retains the earlier run's files. An existing report and its manifest are not modified.
    """
    if not has_report(store):
        previous_manifest = read_manifest(store)
        if previous_manifest:
            write_pending_manifest(store, previous_manifest)

    save_progress(store, manifest)
    store.write(STUDY_FILE, _render_config_yaml(manifest))


def save_progress(store: Store, manifest: Manifest) -> None:
    """Write `manifest` as a pending manifest, and also as the main manifest if `store` has no report."""
    write_pending_manifest(store, manifest)
    if not has_report(store):
        write_manifest(store, manifest)


def save_models(study: StudyResults) -> None:
    """Finish a run that produces no report: write its manifest as `save_progress` does, and `models.csv`."""
    save_progress(study.store, study.manifest)
    study.store.write(MODELS_FILE, to_csv(study.build_model_table()))


def replace_report(study: StudyResults, files: dict[str, str]) -> None:
    """Finish a run by making `files` (text by file name) the report of its output directory.

    This deletes all other generated files, copies the config, results and verdict to the run's history directory,
    writes `manifest.json` and deletes the pending manifests. The manifests are updated last. Until then, `prune`
    retains the stored work of both this run and the previous one.
    """
    store = study.store
    write_files(store, files)
    _write_history(study, files)
    for name in set(GENERATED_FILES) - set(files):
        store.delete(name)

    write_manifest(store, study.manifest)
    delete_pending_manifests(store)


def rebuild_report(study: StudyResults, files: dict[str, str]) -> None:
    """Rewrite the report `files` (text by file name) of a finished run and their history copies, but no manifest.

    An existing `study.yaml` is preserved, because a later run may have written it. So is `models.csv`, if
    `list_unreported_runs` finds a run.
    """
    protected_names = [STUDY_FILE]
    if list_unreported_runs(study):
        protected_names.append(MODELS_FILE)
    preserved_names = set(filter(study.store.is_file, protected_names))

    write_files(study.store, {name: text for name, text in files.items() if name not in preserved_names})
    _write_history(study, files)


def list_unreported_runs(study: StudyResults) -> list[Manifest]:
    """Return the pending manifests (runs without a report) in the directory of `study` whose results differ from it.

    Runs are compared by `Manifest.history`, whose name is a hash of the ranked cells and the `score` config.
    """
    return [run for run in read_pending_manifests(study.store) if run.history != study.manifest.history]


def write_files(store: Store, files: dict[str, str]) -> None:
    """Write each text in `files` to `store`, under its name."""
    for name, text in files.items():
        store.write(name, text)


def _write_history(study: StudyResults, files: dict[str, str]) -> None:
    """Copy the config, results and verdict in `files` to the run's history directory, which other runs preserve."""
    for name in (STUDY_FILE, RESULTS_FILE, VERDICT_FILE):
        study.store.write(f"{study.manifest.history}/{name}", files[name])


def render_study_files(analysis: Analysis, model_uri: str | None) -> dict[str, str]:
    """Render `study.yaml` and every generated file of a single study.

    Args:
        analysis: The analysis of exactly one study.
        model_uri: The URI of the winner's logged MLflow model, or None.
    """
    (study,) = analysis.studies.values()
    files = {STUDY_FILE: _render_config_yaml(study.manifest), MODELS_FILE: to_csv(study.build_model_table())}
    if study.manifest.searches:
        files[_SEARCH_FILE] = to_csv(study.build_search_table())
    if study.manifest.distillation:
        files[_STUDENTS_FILE] = to_csv(_build_student_table(study, study.manifest.distillation))

    class_table = _build_class_table(study)
    if class_table is not None:
        files[_CLASSES_FILE] = to_csv(class_table)
    return files | render_table_files(analysis) | render_verdict_files(analysis, model_uri)


def _render_config_yaml(manifest: Manifest) -> str:
    """Return the text of `study.yaml`: the config that `manifest` records, in its recorded key order.

    If the config references live objects, the text starts with a comment that says how to pass them again.
    """
    config = manifest.study.to_dict()
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    live_values = find_live_values(config)
    if not live_values:
        return text
    return textwrap.indent(describe_required_objects(live_values), "# ") + "\n" + text


def _build_student_table(study: StudyResults, distillation: DistillationEntry) -> pd.DataFrame:
    """Return a row for each cell of the teacher, the students and the baselines, with that `role` and its `purpose`."""
    entries_by_role = {
        "teacher": [distillation.teacher],
        "student": distillation.students,
        "baseline": distillation.baselines,
    }
    tables = []
    for role, entries in entries_by_role.items():
        tables += [study.select_distilled(entry).cells.assign(role=role) for entry in entries]
    table = pd.concat([table for table in tables if len(table)] or tables).drop(columns="curve", errors="ignore")
    return table[["role", *table.columns.drop("role")]]


def _build_class_table(study: StudyResults) -> pd.DataFrame | None:
    """Return the per-class accuracy of each result cell, or None if no cell has an accuracy."""
    cells = study.cells[(study.cells.purpose == "result") & study.cells.accuracy.notna()]
    if cells.empty:
        return None

    cells = cells.drop_duplicates(["curve", "seed", "w"])
    identifying_columns = list(cells.columns[: cells.columns.get_loc("count")])
    accuracies = study.build_class_accuracy_table(cells).add_prefix("accuracy: ")
    return cells[identifying_columns].reset_index(drop=True).join(accuracies)


def build_results_table(analysis: Analysis) -> pd.DataFrame:
    """Return the contents of `results.csv`: a row for each ranked cell (one model at one w) and feature space."""
    cells = analysis.cells[analysis.cells.purpose == "result"]
    return cells.drop(columns=["curve", "purpose"], errors="ignore").reset_index(drop=True)


def render_table_files(analysis: Analysis) -> dict[str, str]:
    """Return the texts of `results.csv` (ranked cells) and `extra_cells.csv` (all other cells), by file name."""
    extra_cells = analysis.cells[analysis.cells.purpose != "result"].drop(columns="curve", errors="ignore")
    return {RESULTS_FILE: to_csv(build_results_table(analysis)), _EXTRA_CELLS_FILE: to_csv(extra_cells)}


def build_verdict_record(analysis: Analysis, model_uri: str | None) -> Record:
    """Return the contents of `verdict.json`. `model_uri` identifies the winner's logged MLflow model, if any.

    It adds the format version, the failures, the winner's guidance interval and any students to `Verdict.to_json`.
    Without a verdict, "best" is None and "ties" is empty.
    """
    record: Record = analysis.verdict.to_json() if analysis.verdict else {"best": None, "ties": []}
    if record["best"]:
        guidance_interval = get_winner_interval(analysis)
        if guidance_interval:
            record["best"]["interval"] = guidance_interval
    if distillation := DistillationResults.from_analysis(analysis):
        record |= distillation.to_json()
    return {"format": FORMAT_VERSION, **record, "problems": analysis.list_problems(), "model_uri": model_uri}


def render_verdict_json(analysis: Analysis, model_uri: str | None) -> str:
    """Return the text of `verdict.json`."""
    return json.dumps(build_verdict_record(analysis, model_uri), indent=2, ensure_ascii=False) + "\n"


def render_verdict_files(analysis: Analysis, model_uri: str | None) -> dict[str, str]:
    """Render `verdict.json`, `report.html` and the summaries. The summaries are empty if there is no verdict."""
    files = {VERDICT_FILE: render_verdict_json(analysis, model_uri), REPORT_FILE: render_report(analysis)}
    for name, render_summary in SUMMARY_RENDERERS.items():
        files[name] = render_summary(analysis, analysis.verdict) if analysis.verdict else ""
    return files
