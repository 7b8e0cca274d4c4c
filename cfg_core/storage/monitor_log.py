"""The append-only log of a monitor's evaluations, and the selection of those that describe the current training run."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from cfg_core.storage.store import Record, Store
from cfg_core.utils.base_config import BaseConfig

_LOG_DIRECTORY = "evaluations"
_LOG_FILE = re.compile(rf"{_LOG_DIRECTORY}/(\d+)\.json")


class PlottedScore(BaseConfig):
    """How a report presents one score.

    Attributes:
        title: The display name.
        limit: The constraint's limit on this score, if any.
        floor: The value of this score for held-out real data, if it is comparable.
    """

    title: str
    limit: float | None = None
    floor: float | None = None


class StepRecord(BaseConfig):
    """The result of evaluating the model of one training step.

    Attributes:
        step: The training step.
        model_key: A digest of the model.
        verdict: The content of verdict.json. Its "best" is None unless a w satisfies the constraint.
        scoring_key: A digest of the data, the sampler and the scoring options, or None if nothing was sampled.
        conventions: The `model` values with which the model was sampled, whether detected or declared.
        setting: The name of the best variant, if several were compared.
        scores: The later conditions' weights, and the scores at the recommended w. It is empty without such a w.
        curve: The `w` and the plotted scores of each cell of the best variant, by increasing w.
        cell_count: The number of cells, whether they were computed or already stored.
        plotted_scores: The scores that have a figure, by name. The first is the objective.
        selection_rule: The sentences that state the objective and the constraint.
        notices: The warnings and notes, by section title.
        preview: The data URI of the samples nearest to the recommended w, if any were generated.
        real_preview: The data URI of real samples, if there are any.
    """

    step: int
    model_key: str
    verdict: dict[str, Any]
    scoring_key: str | None = None
    conventions: dict[str, Any] = Field(default_factory=dict)
    setting: str | None = None
    scores: dict[str, float] = Field(default_factory=dict)
    curve: tuple[dict[str, float], ...] = ()
    cell_count: int = 0
    plotted_scores: dict[str, PlottedScore] = Field(default_factory=dict)
    selection_rule: str = ""
    notices: dict[str, list[str]] = Field(default_factory=dict)
    preview: str | None = None
    real_preview: str | None = None

    @property
    def w(self) -> float | None:
        """The recommended guidance weight, or None if the model has none."""
        best = self.verdict["best"]
        return best["w"] if best else None

    @property
    def row(self) -> Record:
        """The record's row in the monitor's table."""
        setting = {"setting": self.setting} if self.setting else {}
        summary = {"cells": self.cell_count, "summary": self.verdict["summary"]}
        return {"step": self.step, "w": self.w} | setting | self.scores | summary


class MonitorLog:
    """The evaluations in a monitor's output directory, as one immutable, sequentially numbered file each."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records_by_index: dict[int, StepRecord] = {}

    def read_records(self) -> list[StepRecord]:
        """Return all records in the order in which they were appended. Truncated files are skipped."""
        indices = self._list_indices()
        for index in set(indices) - self._records_by_index.keys():
            values = self._store.read_json(_get_file_name(index))
            if values:
                del values["format"]
                self._records_by_index[index] = StepRecord.from_mapping(values)
        return [self._records_by_index[index] for index in indices if index in self._records_by_index]

    def append_record(self, record: StepRecord) -> None:
        """Store `record` after all others. The caller must hold the lock of the store."""
        index = max(self._list_indices(), default=-1) + 1
        self._store.write_json(_get_file_name(index), record.model_dump(mode="json"))
        self._records_by_index[index] = record

    def _list_indices(self) -> list[int]:
        """Return the ascending sequence numbers of the log's files."""
        matches = map(_LOG_FILE.fullmatch, self._store.list_files(_LOG_DIRECTORY))
        return sorted(int(match[1]) for match in matches if match)


def select_current_records(records: Iterable[StepRecord]) -> list[StepRecord]:
    """Replay the log `records`, and return the record of each step of the latest training run, by increasing step.

    A record replaces that of the same step. Unless both have the same model, the training has been restarted, so it
    also supersedes all later steps. It always supersedes records with another `scoring_key`, which are not comparable.
    """
    current: list[StepRecord] = []
    for record in records:
        is_repeated = any((other.step, other.model_key) == (record.step, record.model_key) for other in current)
        current = [other for other in current if other.step < record.step or (is_repeated and other.step > record.step)]
        if record.scoring_key:
            current = [other for other in current if other.scoring_key in (None, record.scoring_key)]
        current = sorted([*current, record], key=lambda other: other.step)
    return current


def _get_file_name(index: int) -> str:
    """Return the name of the log file with the sequence number `index`."""
    return f"{_LOG_DIRECTORY}/{index:06d}.json"
