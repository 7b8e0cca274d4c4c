"""The manifest, which lists the stored files of one run of a study, so that a report needs no data set."""

from typing import Any

from pydantic import Field

from cfg_core.data.dataset import DataInfo
from cfg_core.storage.stored_config import StoredConfig
from cfg_core.user_code import UserCode
from cfg_core.utils.base_config import BaseConfig

MANIFEST_FILE = "manifest.json"


class ModelEntry(BaseConfig):
    """A network that the study trains.

    Attributes:
        file: The name of its checkpoint.
        role: "model", "weak model" or "guiding classifier".
        settings: The values that identify it in tables, such as p, the schedule and the seed.
        stopped: Whether early stopping pruned it.
        problem: The error message if its training failed.
    """

    file: str
    role: str
    settings: dict[str, Any]
    stopped: bool = False
    problem: str | None = None


class CellEntry(BaseConfig):
    """The result of one model at one guidance weight.

    Attributes:
        curve: The index of its variant in `Manifest.curves`.
        seed: The seed of the model, or of the samples of an external model.
        w: The guidance weight.
        count: The number of samples.
        purpose: "result" for a cell that is ranked. "confirmation" (fresh noise) and "doubled steps" (twice the
            solver steps) re-evaluate the winner.
        files: The name of its result file in each feature space.
        checkpoint: The name of the model's checkpoint, or None for an external model.
        averaged: The checkpoint at the variant's EMA length, if any. It is sampled instead of `checkpoint`.
        weak: The checkpoint of the weak model, for autoguidance.
        guide: The checkpoint of the classifier, for classifier guidance.
        problem: The error message if its evaluation failed.
        source_seed: With `train.init`, the seed with which the model's weights were first trained from random ones.
    """

    curve: int
    seed: int
    w: float
    count: int
    purpose: str
    files: dict[str, str]
    checkpoint: str | None
    averaged: str | None = None
    weak: str | None = None
    guide: str | None = None
    problem: str | None = None
    source_seed: int | None = None


class CurveEntry(BaseConfig):
    """A variant, whose cells form a curve over w.

    Attributes:
        settings: The values that identify it in tables.
        sampler: Its serialized sampler.
        model: The index of its external model in `Manifest.pretrained`.
        guided_steps: For each solver step, whether the guidance interval covers it.
        rule: The source of a custom guidance rule, as it was when the cells were sampled.
    """

    settings: dict[str, Any]
    sampler: dict[str, Any]
    model: int = 0
    guided_steps: tuple[bool, ...] | None = None
    rule: UserCode | None = None


class LowFidelityEntry(BaseConfig):
    """A low-fidelity evaluation in a joint search.

    Attributes:
        point: The value of each searched parameter.
        count: The number of samples.
        file: The name of its result file.
    """

    point: dict[str, float]
    count: int
    file: str


class SearchEntry(BaseConfig):
    """A joint search over sampling parameters.

    Attributes:
        settings: The values that the search did not vary.
        ranges: The lower and upper bound of each searched parameter.
        probes: Its low-fidelity evaluations.
        winner: The best point, or None if there is none yet.
        curve: The index of the winner's variant in `Manifest.curves`.
        candidates: For each candidate: its point, its sample count, its best w and its objective at that w.
        maps: The data of the report's maps of the objective over the searched parameters.
    """

    settings: dict[str, Any]
    ranges: dict[str, tuple[float, float]]
    probes: tuple[LowFidelityEntry, ...]
    winner: dict[str, float] | None
    curve: int | None
    candidates: tuple[dict[str, Any], ...] = ()
    maps: tuple[dict[str, Any], ...] = ()


class DistilledEntry(BaseConfig):
    """A teacher, a student, or the teacher with fewer steps.

    Attributes:
        curve: Its sampler, and the values that identify it in tables.
        cells: Its evaluations, whose `curve` is 0. The purpose "result" marks the study's noise, and "confirmation"
            the repeats on fresh noise, which have the same order in every entry.
        model: The network of a student, or None for the teacher.
    """

    curve: CurveEntry
    cells: tuple[CellEntry, ...]
    model: ModelEntry | None = None


class DistillationEntry(BaseConfig):
    """The distillation of the verdict's model.

    Attributes:
        config: The `distill` section, with its defaults resolved.
        teacher: The seed of the verdict's variant that is distilled.
        students: The students, in ascending order of steps.
        baselines: The teacher with as few forward passes as the students.
        problems: The error messages of trajectories that could not be sampled.
    """

    config: dict[str, Any]
    teacher: DistilledEntry
    students: tuple[DistilledEntry, ...]
    baselines: tuple[DistilledEntry, ...]
    problems: tuple[str, ...] = ()

    @property
    def entries(self) -> tuple[DistilledEntry, ...]:
        """The teacher, the students and the baselines."""
        return (self.teacher, *self.students, *self.baselines)


class Manifest(BaseConfig):
    """The content of manifest.json. All file names are relative to the output directory.

    Attributes:
        study: The config after planning.
        data: The description of the data set.
        baseline: The file with the evaluator's scores on real data.
        references: The file of reference features in each feature space. The first space decides the ranking.
        models: The trained networks.
        curves: The variants.
        cells: The evaluations of all variants.
        history: The directory that archives this version of the results table and the verdict.
        pretrained: The external models.
        revision: The revision of the code that computed the results. See corrections.py.
        floors: The file with the scores of the held-out data in each feature space.
        codec_floors: Like `floors`, after a round trip through the codec of a latent model.
        searches: The joint searches.
        seeds_exceed_budget: Whether the budget stopped a sequential study from adding seeds.
        prompts: The prompts of the first samples.
        notes: Remarks for the report.
        problems: Error messages that belong to no single model or cell.
        keeps: Further files and directories that the study uses, and that must not be pruned.
        distillation: The students of the verdict's model, if there are any.
    """

    study: StoredConfig
    data: DataInfo
    baseline: str
    references: dict[str, str]
    models: tuple[ModelEntry, ...]
    curves: tuple[CurveEntry, ...]
    cells: tuple[CellEntry, ...]
    history: str
    pretrained: tuple[dict[str, Any], ...] = ()
    revision: int = 0
    floors: dict[str, str] = Field(default_factory=dict)
    codec_floors: dict[str, str] = Field(default_factory=dict)
    searches: tuple[SearchEntry, ...] = ()
    seeds_exceed_budget: bool = False
    prompts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    keeps: tuple[str, ...] = ()
    distillation: DistillationEntry | None = None

    def list_result_files(self) -> list[str]:
        """Return the names of the baseline, reference, floor, checkpoint, cell and search files that a report reads.

        Names may repeat, and a file need not be stored yet.
        """
        names = [self.baseline, *self.references.values(), *self.floors.values(), *self.codec_floors.values()]
        names.extend(model.file for model in self.models)
        for cell in self.cells:
            names.extend(cell.files.values())
        for search in self.searches:
            names.extend(evaluation.file for evaluation in search.probes)
        for entry in self.distillation.entries if self.distillation else ():
            names.extend(self.select_distilled(entry).list_result_files())
        return names

    def select_distilled(self, entry: DistilledEntry) -> "Manifest":
        """Return a manifest of the same study whose only model, curve and cells are those of `entry`."""
        models = (entry.model,) if entry.model else ()
        parts = {"models": models, "curves": (entry.curve,), "cells": entry.cells}
        return self.model_copy(update=parts | {"pretrained": (), "searches": (), "problems": (), "distillation": None})
