"""One study's stored results, as tables."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from cfg_core.analysis.chance import EvaluatorScores
from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.data.dataset import build_balanced_labels
from cfg_core.errors import InputError
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.external.resolver import parse_external_model
from cfg_core.storage.corrections import describe_faults
from cfg_core.storage.manifest import CellEntry, DistilledEntry, Manifest, ModelEntry
from cfg_core.storage.output_directory import require_manifest
from cfg_core.storage.store import Record, Store
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

# The table of cells has these columns even if no cell has the scores.
_DEFAULT_SCORE_COLUMNS = ["fid", "fid_low", "fid_high", "accuracy", "accuracy_low", "accuracy_high"]


class StudyResults:
    """A read-only view of one study's results.

    Attributes:
        store: The store of the study's output directory.
        manifest: The description of the planned models and cells.
        records: The metadata of each file of the manifest that exists, by file name.
    """

    def __init__(self, store: Store, manifest: Manifest, records: Mapping[str, Record]) -> None:
        self.store = store
        self.manifest = manifest
        self.records = records

    @classmethod
    def from_store(cls, store: Store) -> Self:
        """Load the manifest and the records from `store`.

        Raises:
            InputError: If `store` has no manifest, or has cells but not the evaluator's baseline record.
        """
        manifest = require_manifest(store)
        records = store.read_records(manifest.list_result_files())
        if manifest.baseline not in records and any(name.startswith("cells/") for name in records):
            raise InputError(
                f"{store} is missing {manifest.baseline}, which the verdict requires. "
                "Run the study again to recompute it."
            )
        return cls(store, manifest, records)

    def select_distilled(self, entry: DistilledEntry) -> "StudyResults":
        """Return a view that has only the model and the cells of `entry`, from `manifest.distillation`."""
        return StudyResults(self.store, self.manifest.select_distilled(entry), self.records)

    @property
    def student_results(self) -> list["StudyResults"]:
        """A view of each distilled student, in ascending order of steps."""
        distillation = self.manifest.distillation
        return [self.select_distilled(entry) for entry in distillation.students] if distillation else []

    @property
    def name(self) -> str:
        """The name of the study."""
        return self.manifest.study.name

    @property
    def notes(self) -> list[str]:
        """Any warning about known faults in the stored results, then the notes from loading the data and models."""
        faults = describe_faults(self.manifest)
        warnings = [f"{faults} Run the study again to correct them."] if faults else []
        return [*warnings, *self.manifest.notes]

    @cached_property
    def external_models(self) -> list[ExternalModel]:
        """The external models that the study evaluates. The list is empty if it trains its models."""
        return [parse_external_model(record) for record in self.manifest.pretrained]

    @property
    def baseline(self) -> Record:
        """The record of the evaluator's scores on held-out real data. It is empty if they are not computed yet."""
        return self.records.get(self.manifest.baseline, {})

    @property
    def evaluator_scores(self) -> EvaluatorScores:
        """The condition evaluator's scores on held-out real data."""
        return EvaluatorScores.from_baseline(self.baseline, self.manifest.data, self.manifest.study.score.judge)

    def build_objective(self, overrides: ObjectiveConfig) -> ConstrainedObjective:
        """Build the study's objective with `overrides` applied.

        If cells are scored but none has a score of the baseline, as with prompts, the study's `score.min_accuracy` is
        dropped, and no default constraint is derived from the evaluator's scores on real data.
        """
        score_config = self.manifest.study.score.model_dump()
        baseline = self.baseline
        cell_scores = [record["scores"] for record in self.records.values() if record.get("scores")]
        if cell_scores and all(baseline.keys().isdisjoint(scores) for scores in cell_scores):
            score_config["min_accuracy"] = None
            baseline = {}
        return ConstrainedObjective.from_config(overrides.merge_over(score_config), baseline)

    @cached_property
    def objective(self) -> ConstrainedObjective:
        """The study's objective, without overrides."""
        return self.build_objective(ObjectiveConfig())

    @property
    def feature_kinds(self) -> dict[str, str]:
        """The registry name of each feature space, by its user-defined label."""
        return {
            feature_space: file_name.removeprefix("references/").rpartition("-")[0]
            for feature_space, file_name in self.manifest.references.items()
        }

    @property
    def floors(self) -> dict[str, Record]:
        """The scores of held-out real data, by feature space."""
        return self._collect_floors(self.manifest.floors)

    @property
    def codec_floors(self) -> dict[str, Record]:
        """The scores of held-out real data after a latent model's codec encodes and decodes it, by feature space."""
        return self._collect_floors(self.manifest.codec_floors)

    def _collect_floors(self, files: Mapping[str, str]) -> dict[str, Record]:
        """Return the stored scores of held-out real data from `files`, by feature space. Missing ones are omitted."""
        floors = {}
        for feature_space, file_name in files.items():
            floor = self.records.get(file_name, {}).get("floor")
            if floor:
                floors[feature_space] = floor
        return floors

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each stored cell and feature space, with its variant columns, seed, w, scores and metadata.

        It includes failed cells, and every `purpose`, such as "result", "confirmation" and "doubled steps".
        """
        columns_by_space = {space: self._build_feature_space_columns(space) for space in self.manifest.references}
        # The two parts are joined at the end, so that the metadata follows the score columns of all rows.
        score_rows = []
        metadata_rows = []
        for cell in self.manifest.cells:
            identity_columns = self._build_identity_columns(cell)
            for feature_space, file_name in cell.files.items():
                record = self.records.get(file_name)
                if not record:
                    continue
                scores = dict.fromkeys(_DEFAULT_SCORE_COLUMNS, np.nan) | record["scores"]
                score_rows.append(identity_columns | {"count": cell.count, "features": feature_space} | scores)
                metadata = {
                    "dtype": record.get("dtype"),
                    "status": "failed" if "failed" in record else "ok",
                    "checkpoint": cell.averaged or cell.checkpoint,
                    "cell": file_name,
                    "purpose": cell.purpose,
                    "curve": cell.curve,
                }
                if cell.source_seed is not None:
                    metadata["source_seed"] = cell.source_seed
                metadata_rows.append(columns_by_space[feature_space] | metadata)

        if not score_rows:
            columns = ["p", "schedule", "seed", "guidance", "w", *_DEFAULT_SCORE_COLUMNS, "purpose", "status"]
            return pd.DataFrame(columns=columns)
        table = pd.concat([pd.DataFrame(score_rows), pd.DataFrame(metadata_rows)], axis=1)
        integer_columns = table.columns.intersection(["steps", "source_seed"])
        return table.astype({**dict.fromkeys(integer_columns, "Int64"), "p": float, "min_accuracy": float})

    def _build_identity_columns(self, cell: CellEntry) -> Record:
        """Return the variant columns, `seed` and `w` of `cell`, in the column order of `cells`.

        For a cell with the purpose "doubled steps", `steps` is twice that of its variant.
        """
        variant = self.manifest.curves[cell.curve].settings
        leading_columns = {key: variant[key] for key in variant if key in ("model", "p", "schedule") or "." in key}
        columns = leading_columns | {"seed": cell.seed, "guidance": variant["guidance"], "w": cell.w} | variant
        if cell.purpose == "doubled steps":
            columns["steps"] = 2 * columns["steps"]
        return columns

    def _build_feature_space_columns(self, feature_space: str) -> Record:
        """Return `min_accuracy`, `dimensions`, `scoring` and, for a non-default objective, `goal` of `feature_space`.

        `scoring` is equal for two rows only if their data, features, evaluator and sample count are.
        """
        reference_file = self.manifest.references[feature_space]
        evaluator_id = self.manifest.baseline
        if self.feature_kinds[feature_space] == "classifier":
            # Rounding on another machine trains different features, so the trained evaluator's id is used.
            evaluator_id = self.baseline.get("judge", "")

        columns: Record = {"min_accuracy": self.objective.min_accuracy}
        if not self.objective.is_default:
            columns["goal"] = json.dumps(self.objective.to_config(), ensure_ascii=False)
        columns["dimensions"] = self.records.get(reference_file, {}).get("dimensions")
        columns["scoring"] = f"s{compute_hash(reference_file, evaluator_id)[:10]}"
        return columns

    @property
    def searched_columns(self) -> list[str]:
        """The variant columns whose values were selected by a joint search over several sampling parameters."""
        columns = []
        for search in self.manifest.searches:
            for parameter in search.ranges:
                parts = parameter.split(".")
                columns.append(".".join(parts[:2]) if parts[0] in ("options", "w") else parts[0])
        return columns

    def build_search_table(self) -> pd.DataFrame:
        """Build a table with a row for each stored low-fidelity evaluation of each joint search."""
        rows = []
        for search in self.manifest.searches:
            for evaluation in search.probes:
                if evaluation.file in self.records:
                    scores = self.records[evaluation.file]["scores"]
                    rows.append(search.settings | evaluation.point | {"count": evaluation.count} | scores)
        return pd.DataFrame(rows)

    def get_model_status(self, model: ModelEntry) -> str:
        """Return the training status of `model`: "stopped", "ok", "failed" or "missing".

        It is "stopped" if early stopping pruned the model, and else "ok" if its checkpoint is stored. Otherwise it is
        "failed" if the manifest records a problem with it, and "missing" if not.
        """
        if model.stopped:
            return "stopped"
        if model.file in self.records:
            return "ok"
        return "failed" if model.problem else "missing"

    def build_model_table(self) -> pd.DataFrame:
        """Build a table with a row for each planned model: its config, status, final loss and training time."""
        rows = []
        for model in self.manifest.models:
            record = self.records.get(model.file, {})
            training_columns = {
                "role": model.role,
                "status": self.get_model_status(model),
                "loss": record["losses"][-1][1] if record else None,
                "seconds": record.get("seconds"),
                "checkpoint": model.file if record else None,
                "problem": model.problem,
                "dtype": record.get("dtype"),
            }
            rows.append(model.settings | training_columns)
        return pd.DataFrame(rows)

    def _list_unavailable_models(self) -> list[ModelEntry]:
        """Return the planned models whose training failed or has not finished. Stopped models are excluded."""
        return [model for model in self.manifest.models if self.get_model_status(model) in ("failed", "missing")]

    def list_model_problems(self) -> list[str]:
        """Return the manifest's problems, and a message for each model that failed or is not trained."""
        messages = list(self.manifest.problems)
        for model in self._list_unavailable_models():
            problem = model.problem or "not trained yet"
            messages.append(f"The {model.role} {format_variant_name(model.settings)}: {problem}.")
        return messages

    def list_problems(self) -> list[str]:
        """Return `list_model_problems`, a message for each failed cell, and one that counts the pending cells.

        A cell is not counted as pending if one of its models has failed or is not trained.
        """
        messages = self.list_model_problems()
        unavailable_files = {model.file for model in self._list_unavailable_models()}
        pending_count = 0
        for cell in self.manifest.cells:
            records = [self.records.get(file_name) for file_name in cell.files.values()]
            is_stored = all(records)
            problem = next((record["failed"] for record in records if record and "failed" in record), None)
            if not problem and not is_stored:
                problem = cell.problem

            if problem:
                name = format_variant_name(self.manifest.curves[cell.curve].settings | {"seed": cell.seed})
                messages.append(f"The cell {name}, w={format_config_value(cell.w)}: {problem}.")
            elif not is_stored and unavailable_files.isdisjoint((cell.checkpoint, cell.weak, cell.guide)):
                pending_count += 1  # A cell whose model is unavailable is covered by that model's message.

        if pending_count:
            messages.append(f"{pending_count} cell(s) are not scored yet.")
        return messages

    def list_distillation_problems(self) -> list[str]:
        """Return a message for each trajectory, student or cell of the distillation that failed or is missing.

        A cell whose samples diverged is a result, and no problem: it rules out that w, or that student.
        """
        distillation = self.manifest.distillation
        if distillation is None:
            return []
        messages = list(distillation.problems)
        for entry in distillation.entries:
            missing_cells = [cell for cell in entry.cells if not self.records.keys() >= set(cell.files.values())]
            messages += self.select_distilled(entry.model_copy(update={"cells": missing_cells})).list_problems()
        return messages

    def build_labels(self, sample_count: int) -> np.ndarray:
        """Return the class labels (N,) of a cell with `sample_count` samples."""
        return build_balanced_labels(self.manifest.data.counts, sample_count)

    def build_preview_labels(self, sample_count: int) -> np.ndarray:
        """Return the labels (N,) by which a preview sorts its samples. They are 0 for prompts, to keep their order."""
        return np.zeros(sample_count, int) if self.manifest.prompts else self.build_labels(sample_count)

    def load_preview(self, file_name: str) -> np.ndarray:
        """Load the preview samples (N, ...) of the stored file `file_name`."""
        return self.store.read_tensors(file_name)["preview"].numpy()

    @cached_property
    def real_preview(self) -> np.ndarray | None:
        """The preview of real samples (N, ...), or None if the study has no real samples."""
        return self.load_preview(self.manifest.baseline) if self.manifest.data.has_samples else None

    def build_class_accuracy_table(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Build a table of accuracies with a row for each of `cells` and a column for each class."""
        rows = [self.records[file_name]["classes"] for file_name in cells.cell]
        return pd.DataFrame(rows, columns=self.manifest.data.classes)

    def find_cell_entry(self, row: pd.Series) -> CellEntry:
        """Return the manifest entry of `row`, which is a row of `cells`."""
        return next(
            cell for cell in self.manifest.cells if cell.curve == row["curve"] and row["cell"] in cell.files.values()
        )
