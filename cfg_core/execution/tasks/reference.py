"""The task that computes the reference statistics of the real data, which generated samples are compared with."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.pairwise import FeatureSet
from cfg_core.evaluation.reference_statistics import load_reference_gaussian
from cfg_core.evaluation.scorer import Scorer
from cfg_core.evaluation.spec import EvaluationSpec, FeatureSpaceSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_evaluator import build_evaluator_tasks
from cfg_core.utils.progress import track_progress


@dataclass(frozen=True, eq=False)
class MeasureReference(Task):
    """Stores a Gaussian of the real features for the Fréchet distance, and a subset of them for pairwise metrics.

    Attributes:
        evaluation_spec: The data and the sample counts.
        space: The feature space. If it names a statistics file, the Gaussian is read from that file.
    """

    evaluation_spec: EvaluationSpec
    space: FeatureSpaceSpec

    @property
    def output_files(self) -> Sequence[str]:
        """The file of the real data's reference statistics in `space`."""
        return [self.evaluation_spec.reference_files[self.space]]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The task that trains the evaluator, if the study trains one, and the `ValidateEvaluator` task."""
        return [*build_evaluator_tasks(self.evaluation_spec), ValidateEvaluator(self.evaluation_spec)]

    def run(self, context: TaskContext) -> None:
        """Store the Gaussian of `space`, which is read from its statistics file or else fitted to the training split.

        If there are training samples, the file also holds the features of those that `Scorer.get_reference_indices`
        selects. Pairwise metrics compare the generated samples with this subset.
        """
        start_time = time.perf_counter()
        scorer = context.get_scorer(self.evaluation_spec)
        if self.space.statistics:
            gaussian = load_reference_gaussian(self.space.statistics, scorer.device)
            subset_batches = self._extract_subset_features(scorer)
        else:
            gaussian, subset_batches = self._fit_gaussian(scorer)

        record = {"dimensions": len(gaussian.mean)} | scorer.evaluator_signature
        tensors = dict(vars(gaussian))
        if subset_batches:
            subset_features = torch.cat(subset_batches).to(scorer.device)
            tensors |= FeatureSet.from_features(subset_features, self.evaluation_spec.neighbours).to_tensors()

        context.store.write_tensors(self.key, record | {"seconds": time.perf_counter() - start_time}, tensors)

    def _extract_features(self, scorer: Scorer, batch: Tensor) -> Tensor:
        """Return the features (N, D) in `space` of a `batch` of real samples."""
        return scorer.extract_sample_features(batch, [self.space], are_real=True).features[self.space.label]

    def _fit_gaussian(self, scorer: Scorer) -> tuple[Gaussian, list[Tensor]]:
        """Fit a Gaussian to the features of the training split, or of `evaluation_spec.real_count` samples if set.

        Returns:
            The Gaussian, and the feature batches (N, D) of the subset for pairwise metrics, from the same pass.
        """
        train = scorer.dataset.train
        real_count = self.evaluation_spec.real_count
        indices = train.select_stratified(real_count) if real_count else np.arange(len(train))
        subset_mask = torch.from_numpy(np.isin(indices, scorer.get_reference_indices(self.space)))
        subset_batches = []

        def iter_features() -> Iterator[Tensor]:
            start = 0
            for batch in track_progress(train.iter_batches(indices), "reference features", len(indices), len):
                features = self._extract_features(scorer, batch)
                subset_batches.append(features[subset_mask[start : start + len(batch)]])
                start += len(batch)
                yield features.to(scorer.device)

        gaussian = Gaussian.fit(iter_features())
        return gaussian, subset_batches

    def _extract_subset_features(self, scorer: Scorer) -> list[Tensor]:
        """Return the feature batches (N, D) of the training samples that pairwise metrics use, or [] without any."""
        train = scorer.dataset.train
        if len(train) == 0:
            return []
        indices = scorer.get_reference_indices(self.space)
        batches = track_progress(train.iter_batches(indices), "reference features", len(indices), len)
        return [self._extract_features(scorer, batch) for batch in batches]
