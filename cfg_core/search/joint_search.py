"""The state of one joint search: its ranges, its candidates and its stored decisions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from cfg_core.config.ranges import SearchRange
from cfg_core.config.sampler_space import SamplerSearchSpace, SearchPoint
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.models.base import Model
from cfg_core.search.variant import Variant
from cfg_core.storage.store import Record
from cfg_core.utils.hashing import compute_hash

Decision = TypeVar("Decision")


@dataclass(frozen=True)
class Candidate:
    """One point of a joint search at one sample count.

    Attributes:
        point: The value of each searched option.
        tasks: Its low-fidelity evaluations, in ascending order of w.
        predecessor: For a finalist, the candidate at the same point with fewer samples.
    """

    point: SearchPoint
    tasks: tuple[EvaluationTask, ...]
    predecessor: "Candidate | None" = None

    @property
    def sample_count(self) -> int:
        """The number of samples in each of its tasks."""
        return self.tasks[0].count


def get_unique_tasks(candidates: Iterable[Candidate]) -> list[EvaluationTask]:
    """Return the distinct tasks of `candidates`. Many options have no effect at w = 1, so that task is often shared."""
    tasks_by_key = {}
    for candidate in candidates:
        for task in candidate.tasks:
            tasks_by_key[task.key] = task
    return list(tasks_by_key.values())


@dataclass(eq=False, kw_only=True)
class JointSearch:
    """A search over the sampler options and the guidance weight, for the models of one trial.

    Attributes:
        trial_key: The key of the trial, or "" for an external model.
        models: A model for each seed. Candidates are evaluated on the first.
        columns: The trial's values in the columns of the results.
        search_space: The sampler options, of which at least one is a range.
        representative_variant: The variant at one point, which represents all points in cost estimates and checks.
        weights: The guidance weights at which each candidate is evaluated.
        file: The path of `decisions` in the store.
        decisions: The decisions so far, by the hash of their inputs.
        candidates: The proposed candidates. The point of a finalist has one for each sample count.
        winner: The best candidate, or None until the search finishes.
        variant: The variant at the point of `winner`, or None until the search finishes.
        report_data: The data of the report's search figures.
    """

    trial_key: str
    models: tuple[Model, ...]
    columns: Record
    search_space: SamplerSearchSpace
    representative_variant: Variant
    weights: tuple[float, ...]
    file: str
    decisions: Record
    candidates: list[Candidate] = field(default_factory=list)
    winner: Candidate | None = None
    variant: Variant | None = None
    report_data: Record = field(default_factory=dict)

    @property
    def ranges(self) -> dict[str, SearchRange]:
        """The range of each searched option."""
        return self.search_space.ranges

    @property
    def tasks(self) -> list[EvaluationTask]:
        """The distinct tasks of all candidates."""
        return get_unique_tasks(self.candidates)

    def add_candidates(self, candidates: Iterable[Candidate]) -> None:
        """Append `candidates` to the proposed candidates. This does not submit their tasks."""
        self.candidates += candidates

    def record_winner(self, winner: Candidate, variant: Variant, report_data: Record) -> None:
        """Record the best candidate, its variant, and the data of the report's figures."""
        self.winner = winner
        self.variant = variant
        self.report_data = report_data

    def from_unit_point(self, unit_point: np.ndarray) -> SearchPoint:
        """Return the rounded option values at `unit_point`, which has a coordinate in [0, 1] for each range."""
        fractions = zip(self.ranges, unit_point, strict=True)
        return {name: self.ranges[name].get_value(float(fraction)) for name, fraction in fractions}

    def to_unit_point(self, point: SearchPoint) -> np.ndarray:
        """Return the coordinates of `point` in the unit cube, one for each range."""
        return np.array([search_range.get_fraction(point[name]) for name, search_range in self.ranges.items()])

    def normalize_point(self, values: Mapping[str, float]) -> SearchPoint:
        """Return the point with the stored `values` of the searched options, as integers where a range requires it."""
        return {name: int(values[name]) if item.is_integer else values[name] for name, item in self.ranges.items()}

    def get_or_compute_decision(self, name: str, inputs: object, compute: Callable[[], Decision]) -> Decision:
        """Return the stored decision, or compute and record it.

        Decisions are stored so that a later run does not fit the surrogate again, which takes time and could select
        other points because of rounding errors.

        Args:
            name: The kind of decision. It is part of the stored key.
            inputs: Everything that the decision depends on. It is part of the stored key.
            compute: Returns the decision as JSON types.
        """
        key = compute_hash(name, inputs)
        if key not in self.decisions:
            self.decisions[key] = compute()
        return self.decisions[key]
