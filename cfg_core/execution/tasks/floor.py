"""The task that measures the floor: the scores of held-out real data, which a perfect model would match."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.evaluation.scorer import Scorer
from cfg_core.evaluation.spec import EvaluationSpec, FeatureSpaceSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.reference import MeasureReference
from cfg_core.models.codecs import Codec
from cfg_core.models.latents import load_latent_space


@dataclass(frozen=True, eq=False)
class ScoreHeldOutSamples(Task):
    """Scores up to `evaluation_spec.count` held-out samples as if a model had generated them.

    Attributes:
        evaluation_spec: The data and the metrics.
        space: The feature space to score in.
        codec: If set, the samples are encoded and decoded first, which measures the codec's reconstruction loss.
    """

    evaluation_spec: EvaluationSpec
    space: FeatureSpaceSpec
    codec: Codec | None = None

    @property
    def output_files(self) -> Sequence[str]:
        """The file of the held-out scores in `space`. Scores with and without `codec` have different files."""
        files_by_space = self.evaluation_spec.codec_floor_files if self.codec else self.evaluation_spec.floor_files
        return [files_by_space[self.space]]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The task that computes the reference statistics of `space`, and that task's dependencies."""
        reference_task = MeasureReference(self.evaluation_spec, self.space)
        return [*reference_task.dependencies, reference_task]

    def run(self, context: TaskContext) -> None:
        """Score a class-stratified subset of the held-out split, and store the scores under the record key "floor".

        The number of samples in the subset is stored among the scores, as "count".
        """
        scorer = context.get_scorer(self.evaluation_spec)
        held_out = scorer.dataset.held_out
        indices = held_out.select_stratified(self.evaluation_spec.count)

        feature_batches = [self._extract_features(scorer, batch) for batch in held_out.iter_batches(indices)]
        labels = torch.from_numpy(held_out.labels[indices])
        sample_features = replace(SampleFeatures.concatenate(feature_batches), labels=labels)

        scores, _ = scorer.score_space(self.space, sample_features)
        record = {"floor": scores | {"count": len(indices)}} | scorer.evaluator_signature
        context.store.write_tensors(self.key, record, {})

    def _extract_features(self, scorer: Scorer, batch: torch.Tensor) -> SampleFeatures:
        """Return the features in `space` of the real `batch`, after encoding and decoding it if `codec` is set.

        The result holds no samples, and its labels are zeros that the caller must replace.
        """
        if self.codec:
            latent_space = load_latent_space(self.codec, self.evaluation_spec.data, scorer.device)
            batch = latent_space.decode(latent_space.encode(batch)).cpu()

        placeholder_labels = np.zeros(len(batch), int)
        features = scorer.extract_sample_features(batch, [self.space], placeholder_labels, are_real=not self.codec)
        return features.drop_samples()
