"""The task that fits the linear probe, which is the evaluator for photographs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from torch import Tensor

from cfg_core.evaluation.evaluators.linear_probe import PROBE_VALIDATION_COUNT, LinearProbe
from cfg_core.evaluation.features import extract_cached_features
from cfg_core.execution.tasks.base import ShardedTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.storage.dataset_transfer import fetch_dataset

_SHARD_COUNT = 12


@dataclass(frozen=True, eq=False)
class FitLinearProbe(ShardedTask):
    """Fits a linear classifier on pretrained features. Feature extraction dominates the cost, so it is sharded.

    Attributes:
        linear_probe: The data and the feature extractor.
    """

    linear_probe: LinearProbe

    @property
    def output_files(self) -> Sequence[str]:
        """The file of the fitted linear probe."""
        return [self.linear_probe.file]

    @property
    def shards(self) -> Sequence[range]:
        """One single-element range for each shard. It holds the shard's index, not row indices."""
        return [range(index, index + 1) for index in range(_SHARD_COUNT)]

    def run_shard(self, context: TaskContext, shard: range) -> list[Tensor]:
        """Return the features (N, D) of the batches whose index modulo the shard count is `shard.start`.

        The batches are those of the probe's training samples, followed by those of its held-out validation samples. The
        latter are not fitted on, and only fill the feature cache for later tasks.
        """
        linear_probe = self.linear_probe
        dataset = fetch_dataset(context.store, linear_probe.data.key)
        held_out_batches = dataset.held_out.iter_batches(dataset.held_out.select_stratified(PROBE_VALIDATION_COUNT))
        train_batches = dataset.train.iter_batches(linear_probe.get_training_indices(dataset))
        context.report_progress(shard.start, _SHARD_COUNT)

        feature_batches = []
        for batch in islice(chain(train_batches, held_out_batches), shard.start, None, _SHARD_COUNT):
            features, _ = extract_cached_features(
                linear_probe.space, linear_probe.weights, linear_probe.data, batch, context.worker.device
            )
            feature_batches.append(features)
        return feature_batches

    def merge_shards(self, context: TaskContext, shard_results: Sequence[list[Tensor]]) -> None:
        """Restore the original order of the shards' feature batches, fit the linear probe on them, and store it."""
        # Batch i was assigned to shard i modulo the shard count.
        batch_count = sum(map(len, shard_results))
        feature_batches = [shard_results[index % _SHARD_COUNT][index // _SHARD_COUNT] for index in range(batch_count)]

        dataset = fetch_dataset(context.store, self.linear_probe.data.key)
        self.linear_probe.fit(dataset, feature_batches, context.store)
