"""The base class of evaluation tasks that generate their samples, and store them if `sample.keep` is set."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.evaluation.scorer import Scorer
from cfg_core.execution.tasks.cells.base import EvaluationTask, ShardResult
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.storage.store import Store
from cfg_core.training.precision import combine_dtype_names


class GeneratedSamples(NamedTuple):
    """Consecutive rows of generated samples.

    Attributes:
        samples: The decoded samples (N, ...), in the format that a user would save.
        forward_pass_count: The total over the samples, or NaN if forward passes cannot be counted.
        blocked: Whether a safety checker blocked each sample (N,), or None if the model cannot have one.
        is_finite: Whether the samples are free of NaN and infinity.
        dtype: The name of the dtype that the network computed in, if it is known.
    """

    samples: Tensor
    forward_pass_count: float = math.nan
    blocked: Tensor | None = None
    is_finite: bool = True
    dtype: str | None = None

    @classmethod
    def concatenate(cls, chunks: Sequence["GeneratedSamples"]) -> "GeneratedSamples":
        """Concatenate the rows of `chunks`, in order."""
        samples, forward_pass_counts, blocked_masks, finite_flags, dtypes = zip(*chunks, strict=True)
        return cls(
            samples=torch.cat(samples),
            forward_pass_count=sum(forward_pass_counts),
            blocked=None if blocked_masks[0] is None else torch.cat(blocked_masks),
            is_finite=all(finite_flags),
            dtype=combine_dtype_names(dtypes),
        )


class SamplingTask(EvaluationTask):
    """An evaluation task that runs its model. It generates only the rows that are not already stored."""

    @abstractmethod
    def generate_samples(self, context: TaskContext, shard: range) -> GeneratedSamples:
        """Generate the samples whose row indices are in `shard`."""

    def get_dtype(self, context: TaskContext) -> str | None:
        """Return the name of the dtype that `generate_samples` computes in, or None, the default, if it is unknown."""
        return None

    def get_model_labels(self, scorer: Scorer) -> np.ndarray:
        """Return the label that the model is conditioned on for each sample, (count,).

        They are the model's sample labels if it defines any, as for data without classes, or else those of `scorer`.
        """
        labels = self.model.get_sample_labels(self.count)
        return scorer.build_labels(self.count) if labels is None else labels

    def run_shard(self, context: TaskContext, shard: range) -> ShardResult:
        """Load or generate the samples of `shard`, store them if `sample.keep` is set, and extract their features.

        The result's `sample_features` is None if a sample contains NaN or infinity.
        """
        start_time = time.perf_counter()
        generated = self._load_or_generate_samples(context, shard)
        sample_features = self._extract_features(context, generated, shard) if generated.is_finite else None
        seconds = time.perf_counter() - start_time
        return ShardResult(sample_features, generated.forward_pass_count, seconds, generated.dtype)

    def _extract_features(self, context: TaskContext, generated: GeneratedSamples, shard: range) -> SampleFeatures:
        """Return the features of `generated`, the samples of `shard`, in the spaces that have no stored result yet.

        Only the shard that starts at row 0 retains samples, for the preview and the check for copied training data.
        """
        rows = np.arange(shard.start, shard.stop)
        spaces = list(self.get_missing_files(context.store))
        scorer = context.get_scorer(self.evaluation_spec)
        labels = scorer.build_labels(self.count)[rows] if self.evaluation_spec.has_labels else None
        conditions = scorer.build_conditions(self.get_model_labels(scorer), rows)

        sample_features = scorer.extract_sample_features(generated.samples, spaces, labels, conditions, rows=rows)
        if generated.blocked is not None:
            sample_features.blocked = generated.blocked

        return sample_features if shard.start == 0 else sample_features.drop_samples()

    def _load_or_generate_samples(self, context: TaskContext, shard: range) -> GeneratedSamples:
        """Return the samples of `shard`: its leading rows from the store, if they are there, and the others generated.

        With `sample.keep`, finite samples are also written to the store, unless the task `stores_features`.
        """
        store = context.store
        chunks = list(self._iter_stored_samples(store, shard))
        stored_count = sum(len(chunk.samples) for chunk in chunks)
        missing_rows = shard[stored_count:]
        if missing_rows:
            new_samples = self.generate_samples(context, missing_rows)
            chunks.append(new_samples._replace(dtype=self.get_dtype(context)))
        generated = GeneratedSamples.concatenate(chunks)

        name = self.get_samples_file(shard)
        should_store = context.config.sample.keep and generated.is_finite and not self.stores_features
        if should_store and not store.read_record(name):
            tensors = {"samples": generated.samples}
            if generated.blocked is not None:
                tensors["blocked"] = generated.blocked
            store.write_tensors(name, {"passes": generated.forward_pass_count, "dtype": generated.dtype}, tensors)
        return generated

    def _iter_stored_samples(self, store: Store, rows: range) -> Iterator[GeneratedSamples]:
        """Yield stored samples for the leading indices of `rows`, in consecutive chunks, until a row is missing.

        It reads the files that `sample.keep` saved for this task, and then for the same task at `previous_counts`.
        """
        previous_tasks = [replace(self, count=count) for count in self.previous_counts if count != self.count]
        next_row = rows.start
        for task in (self, *previous_tasks):
            for shard in task.shards:
                if next_row not in shard or next_row not in rows:
                    continue
                name = task.get_samples_file(shard)
                record = store.read_record(name)
                if not record:
                    continue

                row_slice = slice(next_row - shard.start, rows.stop - shard.start)
                tensors = {key: tensor[row_slice] for key, tensor in store.read_tensors(name).items()}
                row_count = len(tensors["samples"])
                next_row += row_count
                yield GeneratedSamples(
                    samples=tensors["samples"],
                    forward_pass_count=record["passes"] * row_count / len(shard),
                    blocked=tensors.get("blocked"),
                    dtype=record.get("dtype"),
                )
