"""The entry point of the analysis, for one study, a comparison of studies or an imported results table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from cfg_core.analysis.cost import measure_seed_cost
from cfg_core.analysis.curves import METRIC_NAMES, get_scores_with_intervals
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.study_labels import label_studies
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.tables.reading import read_results_table
from cfg_core.analysis.verdict import Verdict, compute_verdict
from cfg_core.errors import InputError
from cfg_core.evaluation.config import DEFAULT_TOLERANCE, ObjectiveConfig
from cfg_core.evaluation.intervals import compute_standard_error

_NO_OVERRIDES = ObjectiveConfig()
_INFLUENCE_TENSOR_KEYS = {"fid": "influence", "kid": "kid_influence"}


@dataclass
class Analysis:
    """A table of cells and an objective, from which the verdict is computed on demand.

    Attributes:
        name: The name of the study or the table, or the joined names of the compared studies.
        cells: A row for each cell and feature space. A comparison also has the column `study`.
        objective: The constrained objective.
        studies: The stored results of each study, by its name. It is empty for an imported table.
        ignored_columns: The columns of an imported table that have no effect on the ranking.
        tolerance: The value that overrides `score.tolerance`, if any.
    """

    name: str
    cells: pd.DataFrame
    objective: ConstrainedObjective
    studies: dict[str, StudyResults] = field(default_factory=dict)
    ignored_columns: list[str] = field(default_factory=list)
    tolerance: float | None = None

    @classmethod
    def from_studies(
        cls,
        studies: Sequence[StudyResults],
        overrides: ObjectiveConfig = _NO_OVERRIDES,
        tolerance: float | None = None,
    ) -> Self:
        """Build the analysis of one study, or a comparison of several.

        Args:
            studies: The stored results. `label_studies` names them.
            overrides: Changes to the objective of every study.
            tolerance: A value that overrides `score.tolerance`.

        Raises:
            InputError: If the studies have different objectives or were evaluated differently, if a compared study has
                no cells, or if the cells lack a score that the objective requires.
        """
        studies_by_name = dict(zip(label_studies(studies), studies, strict=True))
        cells = studies[0].cells if len(studies) == 1 else _combine_study_cells(studies_by_name)
        objective = _build_common_objective(studies_by_name, overrides)
        for name, study in studies_by_name.items():
            available_scores = _list_available_scores(study)
            if available_scores:
                objective.validate_scores_available(available_scores, f"the cells of {name} have")
        return cls(" and ".join(studies_by_name), cells, objective, studies_by_name, tolerance=tolerance)

    @classmethod
    def from_table(
        cls,
        path: Path,
        overrides: ObjectiveConfig = _NO_OVERRIDES,
        settings: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        tolerance: float | None = None,
    ) -> Self:
        """Build the analysis of a results table that other software wrote.

        Args:
            path: The table's file.
            overrides: The objective, where it differs from the default.
            settings: The headers of the columns that identify a variant, or None to infer them.
            columns: The header of each standard column whose header is not recognized automatically.
            tolerance: A value that overrides the default tolerance.

        Raises:
            InputError: If the table is invalid, or lacks a score that the objective requires.
        """
        cells, ignored_columns, objective = read_results_table(path, settings, columns, overrides)
        return cls(path.stem, cells, objective, ignored_columns=ignored_columns, tolerance=tolerance)

    @property
    def first_study(self) -> StudyResults | None:
        """The first of `studies`, or None for an imported table."""
        return next(iter(self.studies.values()), None)

    def get_study(self, cell: pd.Series) -> StudyResults:
        """Return the study to which `cell`, a row of `cells`, belongs."""
        return self.studies[cell["study"] if len(self.studies) > 1 else self.name]

    def select_winning_study(self) -> Self:
        """Return an analysis with this verdict and only the study of its best variant, for sampling that variant.

        `cells` still has the rows of all studies. It is `self` if there are fewer than two studies, or no verdict.
        """
        if len(self.studies) < 2 or self.verdict is None:
            return self
        name = self.verdict.best.cells.iloc[0]["study"]
        selected = replace(self, name=name, studies={name: self.studies[name]})
        selected.verdict = self.verdict
        return selected

    @cached_property
    def ranking_inputs(self) -> RankingInputs:
        """The inputs of the ranking. In a comparison, the data and evaluator details are those of the first study."""
        study = self.first_study
        tolerance = self.tolerance
        if tolerance is None and study:
            tolerance = study.manifest.study.score.tolerance
        if tolerance is None:
            tolerance = DEFAULT_TOLERANCE
        inputs = RankingInputs(self.cells, self.objective, tolerance=tolerance)
        if study is None:
            return inputs

        searched_columns: set[str] = set()
        for compared_study in self.studies.values():
            searched_columns.update(compared_study.searched_columns)
        data = study.manifest.data
        return replace(
            inputs,
            is_finished=not any(compared_study.list_problems() for compared_study in self.studies.values()),
            estimate_paired_error=self._estimate_paired_error,
            evaluator_scores=study.evaluator_scores,
            feature_kinds=study.feature_kinds,
            searched_columns=searched_columns,
            max_seed_count=self._get_max_seed_count(),
            seeds_exceed_budget=study.manifest.seeds_exceed_budget,
            seed_cost=measure_seed_cost(self.studies.values()),
            floors=study.floors,
            class_counts=data.counts if data.classes else (),
            unsampled_classes=self._list_unsampled_classes(study),
        )

    @cached_property
    def verdict(self) -> Verdict | None:
        """The verdict, or None if no cell has a score."""
        return compute_verdict(self.ranking_inputs)

    def list_problems(self) -> list[str]:
        """Return a message for each missing or failed result. In a comparison, it starts with the study's name."""
        messages = []
        for name, study in self.studies.items():
            prefix = f"{name}: " if len(self.studies) > 1 else ""
            messages += [prefix + problem for problem in (*study.list_problems(), *study.list_distillation_problems())]
        return messages

    def _get_max_seed_count(self) -> int | None:
        """Return the highest seed limit of the studies if any of them is sequential, and otherwise None."""
        sweeps = [study.manifest.study.sweep for study in self.studies.values()]
        if not any(sweep.until_decided for sweep in sweeps):
            return None
        return max(len(sweep.all_seeds) for sweep in sweeps)

    def _list_unsampled_classes(self, study: StudyResults) -> list[str]:
        """Return the names of the classes that get no sample in a cell, or [] if no cell has an accuracy."""
        if self.cells.accuracy.isna().all():
            return []
        sampled_labels = set(study.build_labels(study.manifest.study.sample.count))
        return [name for label, name in enumerate(study.manifest.data.classes) if label not in sampled_labels]

    def _estimate_paired_error(self, first_cell: pd.Series, second_cell: pd.Series) -> float:
        """Estimate the standard error of two cells' difference in the objective score.

        The cells share their initial noise, so the error is √(Var(a_i − b_i) / n) for the per-sample values a and b,
        with the variance taken within classes. It is NaN unless both cells have a value for every sample.

        For KID, it also includes the error from the draw of the real samples.
        """
        first_values = self._load_sample_values(first_cell)
        second_values = self._load_sample_values(second_cell)
        if not len(first_values) == len(second_values) == first_cell["count"]:
            return math.nan

        labels = self.get_study(first_cell).build_labels(len(first_values))
        error = compute_standard_error(first_values - second_values, labels)
        if self.objective.score_name == "kid":
            return math.hypot(error, self._estimate_kid_reference_error(first_cell, second_cell))
        return error

    def _load_sample_values(self, cell: pd.Series) -> np.ndarray:
        """Load each sample's value of, or influence on, the objective score (N,). It is empty if none is stored."""
        study = self.get_study(cell)
        score_name = self.objective.score_name
        tensors = study.store.read_tensors(cell["cell"])
        if score_name == "accuracy":
            predictions = tensors["predictions"].numpy()
            if len(predictions) == cell["count"]:
                return (predictions == study.build_labels(len(predictions))).astype(float)

        values = tensors.get(_INFLUENCE_TENSOR_KEYS.get(score_name, f"values.{score_name}"))
        return np.empty(0) if values is None else values.double().numpy()

    def _estimate_kid_reference_error(self, first_cell: pd.Series, second_cell: pd.Series) -> float:
        """Estimate the standard error of two cells' difference in KID that comes from the draw of the real samples."""
        first_tensors = self.get_study(first_cell).store.read_tensors(first_cell["cell"])
        second_tensors = self.get_study(second_cell).store.read_tensors(second_cell["cell"])
        differences = first_tensors["kid_real_influence"].double() - second_tensors["kid_real_influence"].double()
        return compute_standard_error(differences.numpy(), first_tensors["kid_real_labels"].numpy())


def _build_common_objective(studies: dict[str, StudyResults], overrides: ObjectiveConfig) -> ConstrainedObjective:
    """Return the objective that all `studies` have after `overrides`, or raise `InputError` if they differ."""
    objectives = {name: study.build_objective(overrides) for name, study in studies.items()}
    if len(set(objectives.values())) == 1:
        return next(iter(objectives.values()))

    if all(objective.is_default for objective in objectives.values()):
        limits = ", ".join(f"{name} has {objective.limit}" for name, objective in objectives.items())
        raise InputError(
            f"The studies require different accuracies: {limits}. Set a common one with score.min_accuracy=..."
        )
    configs = ", ".join(f"{name} has {objective.to_config()}" for name, objective in objectives.items())
    raise InputError(
        f"The studies have different objectives: {configs}. Set a common objective with score.minimise or "
        "score.maximise, and a common constraint with score.at_least or score.at_most."
    )


def _list_available_scores(study: StudyResults) -> list[str]:
    """Return the names of the scores that the result cells of `study` have in the first feature space."""
    cells = study.cells
    if cells.empty:
        return []
    cells = cells[(cells.purpose == "result") & (cells.features == next(iter(study.feature_kinds)))]
    names = dict.fromkeys([*METRIC_NAMES, *get_scores_with_intervals(cells)])
    return [name for name in names if name in cells and cells[name].count()]


def _combine_study_cells(studies: dict[str, StudyResults]) -> pd.DataFrame:
    """Concatenate the cells whose `scoring` id all `studies` share, with each study's name in the column `study`.

    The `scoring` id identifies a cell's data, feature space, evaluator and sample count.

    Raises:
        InputError: If a study has no cells, or the studies share no `scoring` id.
    """
    empty_names = [name for name, study in studies.items() if study.cells.empty]
    if empty_names:
        raise InputError(
            f"There are no scored cells to compare in {', '.join(empty_names)}. "
            "Run each study before you compare it, or omit it."
        )

    common_scoring_ids = set.intersection(*(set(study.cells.scoring) for study in studies.values()))
    if not common_scoring_ids:
        details = "".join(f"\n  {name}: {_describe_evaluation(study)}" for name, study in studies.items())
        raise InputError(
            "The studies were scored differently, so they cannot be ranked. Compare studies that have the same data, "
            f"score.features, sample.count and score.judge:{details}"
        )

    tables = [
        study.cells[study.cells.scoring.isin(common_scoring_ids)].assign(study=name) for name, study in studies.items()
    ]
    cells = pd.concat(tables, ignore_index=True)
    # Studies may label the same feature space differently. The label of the first study is used.
    cells["features"] = cells.groupby("scoring").features.transform("first")
    return cells[["study", *cells.columns.drop("study")]]


def _describe_evaluation(study: StudyResults) -> str:
    """Format the data key, feature spaces, sample count and evaluator id of `study` for an error message."""
    manifest = study.manifest
    evaluator_id = study.records[manifest.baseline].get("judge", "none")
    feature_spaces = ", ".join(manifest.references)
    sample_count = manifest.study.sample.count
    return f"data {manifest.data.key[:8]}, {feature_spaces} features, {sample_count} samples, judge {evaluator_id[:8]}"
