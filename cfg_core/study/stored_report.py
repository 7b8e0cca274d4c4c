"""Loading of a standalone report: that of a comparison, of a score table, or of a study with another objective."""

import io
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.errors import InputError
from cfg_core.reporting.files import RESULTS_FILE, VERDICT_FILE, build_results_table
from cfg_core.storage.migrations import validate_format
from cfg_core.storage.output_directory import contains_study_files
from cfg_core.storage.store import Record, Store
from cfg_core.study.report import REPORT_CONFIG_KEY, ReportConfig, analyze_studies, analyze_table
from cfg_core.utils.paths import is_remote

_REQUIRED_VERDICT_KEYS = {"format", "sources", "files", "summary"}


class StoredReport:
    """The files that `cfg-core report` wrote, and their analysis, which is recomputed from the report's sources.

    Attributes:
        store: The directory of the report.
        verdict: The content of its verdict.json.
    """

    def __init__(self, store: Store, verdict: Record) -> None:
        self.store = store
        self.verdict = verdict

    @classmethod
    def find(cls, store: Store) -> Self | None:
        """Return the report in `store`, or None if it has none or is a study's output directory.

        A verdict.json that is not valid JSON, or lacks a report's keys, counts as no report. One in an unsupported
        format raises `InputError`.
        """
        if contains_study_files(store) or not store.is_file(VERDICT_FILE):
            return None
        try:
            verdict = json.loads(store.read(VERDICT_FILE))
        except ValueError:
            return None
        if not isinstance(verdict, dict) or not verdict.keys() >= _REQUIRED_VERDICT_KEYS:
            return None

        validate_format(verdict, store.format_path(VERDICT_FILE))
        return cls(store, verdict)

    @cached_property
    def analysis(self) -> Analysis:
        """The analysis of the sources, with the report's config.

        Raises:
            InputError: If a source is missing, or the sources no longer give the stored verdict's winner and w.
        """
        locations = [self._locate_source(source) for source in self.verdict["sources"]]
        config = self._read_config()
        if self._is_table_report:
            analysis = analyze_table(Path(locations[0]), config)
        else:
            analysis = analyze_studies(self._open_studies(locations), config)

        if not analysis.verdict or _get_winner_values(analysis.verdict.to_json()) != _get_winner_values(self.verdict):
            raise InputError(
                f"the verdict in {self.store} does not match the current results of {' and '.join(locations)}. "
                "Run cfg-core report again."
            )
        return analysis

    def read_table(self) -> pd.DataFrame:
        """Return `results.csv`, or the rows of the source table under cfg-core's column names."""
        if self._is_table_report:
            return self.analysis.cells
        if not self.store.is_file(RESULTS_FILE):
            return build_results_table(self.analysis)
        content = io.BytesIO(self.store.read(RESULTS_FILE))
        return pd.read_csv(content, float_precision="round_trip", dtype={"study": str})

    @property
    def _is_table_report(self) -> bool:
        """Whether the report's source is a score table and not studies. Such a report lists no results.csv."""
        return RESULTS_FILE not in self.verdict["files"]

    def _locate_source(self, source: str) -> str:
        """Return the absolute path or the URI of an entry of `sources` in verdict.json.

        A relative path is tried against the report's directory (the working directory for a remote report) and each of
        its parents. `InputError` is raised if a local source is not found.
        """
        if is_remote(source):
            return self.verdict.get("source_addresses", {}).get(source, source)

        # The path is relative to `out`, and the report may be in a subdirectory of `out`.
        directory = Path.cwd() if self.store.is_remote else Path(self.store.location).resolve()
        for parent in (directory, *directory.parents):
            path = os.path.normpath(parent / source)
            exists = Path(path).is_file() if self._is_table_report else contains_study_files(Store(path))
            if exists:
                return path
        raise InputError(
            f"the source {source} of the report in {self.store} does not exist. Restore it, or run cfg-core report "
            "again."
        )

    def _read_config(self) -> ReportConfig:
        """Return the `ReportConfig` stored in verdict.json, or else rebuild it from the stored objective."""
        if REPORT_CONFIG_KEY in self.verdict:
            return ReportConfig.from_mapping(self.verdict[REPORT_CONFIG_KEY])

        # A verdict without that key still records its objective and its constraint.
        score_values = {"tolerance": self.verdict.get("tolerance")}
        if objective := self.verdict.get("objective"):
            score_values[objective["direction"]] = objective["name"]
        if constraint := self.verdict.get("constraint"):
            score_values[constraint["direction"]] = {constraint["name"]: constraint["limit"]}
        else:
            score_values["min_accuracy"] = self.verdict.get("min_accuracy")
        return ReportConfig.from_mapping({"score": score_values})

    def _open_studies(self, locations: list[str]) -> list[StudyResults]:
        """Return the studies in the order of the comparison, which `sources` in verdict.json does not preserve."""
        studies = [StudyResults.from_store(Store(location)) for location in locations]
        row_names = list(self.read_table().get("study", [])) if self.store.is_file(RESULTS_FILE) else []

        def get_first_row_index(study: StudyResults) -> int:
            """Return the index of the first row of `study` in the report's results.csv, or 0 if it has none."""
            study_names = (study.name, study.store.format_path())
            return next((index for index, name in enumerate(row_names) if name in study_names), 0)

        return sorted(studies, key=get_first_row_index)


def _get_winner_values(verdict: Record) -> list[object]:
    """Return the checkpoints, w and objective value of the best variant in a verdict.json, each None if absent."""
    best = verdict["best"] or {}
    return [best.get(key) for key in ("checkpoints", "w", "merit")]
