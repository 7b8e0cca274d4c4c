"""The evaluation task of samples that are read from a file."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch

from cfg_core.data.dataset import build_balanced_labels, group_indices_by_label
from cfg_core.errors import WorkError
from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.evaluation.scorer import PREVIEW_IMAGE_COUNT, PREVIEW_VECTOR_COUNT
from cfg_core.execution.tasks.cells.base import EvaluationTask, ShardResult
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.models.external.sample_files import SampleFiles, read_samples, summarize_sample_file
from cfg_core.storage.store import Record
from cfg_core.utils.hashing import compute_hash

_BATCH_SIZE = 256
_PREVIEW_ROW_LENGTH = 10  # The number of tiles in a row of the report's grid.


@dataclass(frozen=True, eq=False)
class FileEvaluationTask(EvaluationTask):
    """Scores `count` samples of the file that `model.samples` names for the guidance weight `w`."""

    model: SampleFiles

    @cached_property
    def samples_key(self) -> str:
        """A digest of the file's content, the model's labels, `count`, and whether the study has prompts."""
        has_prompts = bool(self.evaluation_spec.prompts)
        return compute_hash(self.model.files[self.w].key, self.model.model_labels, self.count, has_prompts)

    @property
    def shards(self) -> Sequence[range]:
        """A single shard, since a sample file can only be read sequentially."""
        return [range(self.count)]

    @property
    def extra_record_fields(self) -> Record:
        """Whether the preview has the classes of the real data's preview, in the same order."""
        return {"aligned_preview": self._select_aligned_rows() is not None}

    def run_shard(self, context: TaskContext, shard: range) -> ShardResult:
        """Stream the file, and extract the features of `count` of its samples. `shard` is ignored, as there is one.

        The samples are the file's first if the study has prompts, or else a class-stratified subset.

        Raises:
            WorkError: If the file's content differs from its content during planning.
        """
        start_time = time.perf_counter()
        scorer = context.get_scorer(self.evaluation_spec)
        path = self.model.files[self.w].path
        labels = self.model.read_label_indices(path)
        spaces = list(self.get_missing_files(context.store))

        selected_rows = self._compute_row_order(labels)[: self.count]
        selected_row_set = set(selected_rows.tolist())
        samples = read_samples(path, self.model.settings, self.model.data)
        selected_samples = ((row, sample) for row, sample in enumerate(samples) if row in selected_row_set)

        # Only the samples for the copy check and for the preview stay in memory.
        head_rows = selected_rows[: scorer.copy_check_count].tolist()
        preview_rows = self._select_aligned_rows() or selected_rows[: self._preview_count].tolist()
        retained_rows = {*head_rows, *preview_rows}

        values_by_row: dict[int, np.ndarray] = {}
        feature_batches: list[SampleFeatures] = []
        while samples_by_row := dict(islice(selected_samples, _BATCH_SIZE)):
            rows = np.array(list(samples_by_row))
            values = torch.from_numpy(np.stack([sample.values for sample in samples_by_row.values()]))
            captions = [str(sample.caption) for sample in samples_by_row.values() if sample.caption]
            conditions = captions or self.evaluation_spec.get_prompts(rows) or torch.from_numpy(labels[rows])
            features = scorer.extract_sample_features(values, spaces, labels[rows], conditions)
            feature_batches.append(features.drop_samples())

            for row in retained_rows.intersection(samples_by_row):
                values_by_row[row] = samples_by_row[row].values
            context.report_progress(min(len(feature_batches) * _BATCH_SIZE, self.count), self.count)

        self._validate_file_unchanged()

        # The features are in file order, and this permutation puts them in selection order.
        permutation = torch.from_numpy(np.argsort(np.argsort(selected_rows)))
        sample_features = SampleFeatures.concatenate(feature_batches).select_rows(permutation)
        head = torch.from_numpy(np.stack([values_by_row[row] for row in head_rows]))
        preview = torch.from_numpy(np.stack([values_by_row[row] for row in preview_rows]))
        sample_features.head = scorer.resize_samples(head)
        sample_features.preview = scorer.build_preview(preview)
        return ShardResult(sample_features, forward_pass_count=math.nan, seconds=time.perf_counter() - start_time)

    @property
    def _preview_count(self) -> int:
        """The largest number of samples in a preview."""
        return PREVIEW_VECTOR_COUNT if len(self.evaluation_spec.data.shape) == 1 else PREVIEW_IMAGE_COUNT

    def _select_aligned_rows(self) -> list[int] | None:
        """Select scored rows of the file whose labels are those of the real data's preview, in the same order.

        Returns:
            As many file rows as fill whole rows of a grid before a class has no further sample. It is None if there are
            none, or if the study has prompts.
        """
        if self.evaluation_spec.prompts:
            return None
        labels = self.model.read_label_indices(self.model.files[self.w].path)
        selected_rows = self._compute_row_order(labels)[: self.count]
        indices_by_label = group_indices_by_label(labels[selected_rows])
        unused_rows = {label: selected_rows[indices].tolist() for label, indices in indices_by_label.items()}

        rows = []
        for label in build_balanced_labels(self.evaluation_spec.data.counts, self._preview_count).tolist():
            if not unused_rows.get(label):
                break
            rows.append(unused_rows[label].pop(0))
        return rows[: len(rows) - len(rows) % _PREVIEW_ROW_LENGTH] or None

    def _compute_row_order(self, labels: np.ndarray) -> np.ndarray:
        """Return a permutation of the file's rows whose every prefix is a stratified sample by `labels` (N,).

        With prompts, the file's order is preserved.
        """
        if self.evaluation_spec.prompts:
            return np.arange(len(labels))

        shuffled_rows = np.random.default_rng(0).permutation(len(labels))
        shuffled_labels = labels[shuffled_rows]
        class_quantiles = np.empty(len(labels))
        for indices in group_indices_by_label(shuffled_labels).values():
            class_quantiles[indices] = (np.arange(len(indices)) + 0.5) / len(indices)
        return shuffled_rows[np.lexsort((shuffled_labels, class_quantiles))]

    def _validate_file_unchanged(self) -> None:
        """Raise a `WorkError` if the content digest of the sample file has changed since the study was planned."""
        planned_file = self.model.files[self.w]
        current_file = summarize_sample_file(planned_file.path, self.model.settings, self.model.data)
        if current_file.key != planned_file.key:
            raise WorkError(f"{planned_file.path} has changed since the study was planned. Run the command again.")
