"""The base class of evaluation tasks, and the factory that selects the subclass for a model."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pkgutil import resolve_name
from typing import NamedTuple, Self

from cfg_core.errors import WorkError
from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.evaluation.spec import EvaluationSpec, FeatureSpaceSpec
from cfg_core.execution.tasks.base import ShardedTask, Task
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.held_out_distances import MeasureHeldOutDistances
from cfg_core.execution.tasks.reference import MeasureReference
from cfg_core.execution.tasks.train_evaluator import build_evaluator_tasks
from cfg_core.flow.sampling import Sampler
from cfg_core.models.base import FlowModel, Model, SamplerConfig
from cfg_core.models.specs import FlowSpec, GuidingClassifierSpec
from cfg_core.storage.store import Record, Store
from cfg_core.training.precision import combine_dtype_names
from cfg_core.utils.hashing import compute_hash

_MAX_SHARD_SAMPLE_COUNT = 5000
_MAX_SHARD_ELEMENT_COUNT = 2**26
# This clause is stored in the record of a diverged cell, and reports embed it in their sentences.
_DIVERGENCE_MESSAGE = "the samples diverged to NaN or infinity; use a smaller w or more steps"


class ShardResult(NamedTuple):
    """The output of one shard of an evaluation task.

    Attributes:
        sample_features: The features of the shard's samples, or None if the samples diverged.
        forward_pass_count: The total over the shard's samples, or NaN if forward passes cannot be counted.
        seconds: The time that the shard took.
        dtype: The name of the dtype that the network computed in, if it is known.
    """

    sample_features: SampleFeatures | None
    forward_pass_count: float
    seconds: float
    dtype: str | None = None


class AuxiliaryNetworks(NamedTuple):
    """The networks that a guidance method needs in addition to the model.

    Attributes:
        weak: The weak model of autoguidance.
        guide: The classifier of classifier guidance.
        float32_only: Whether stored samples of the model or of `weak` may be in bfloat16, which the study forbids.
    """

    weak: FlowSpec | None = None
    guide: GuidingClassifierSpec | None = None
    float32_only: bool = False


# Called with a model, its sampler and w.
AuxiliaryResolver = Callable[[FlowModel, Sampler, float], AuxiliaryNetworks]


@dataclass(frozen=True, eq=False)
class EvaluationTask(ShardedTask):
    """Scores the samples of one model, with one sampler, at one guidance weight. The stored result is a cell.

    Each shard obtains its samples and extracts their features, and `merge_shards` computes the metrics.

    Attributes:
        evaluation_spec: The feature spaces, the evaluator and the metrics.
        model: The model to sample.
        w: The guidance weight.
        count: The number of samples.
        noise_seed: The seed of the samples' noise.
        is_low_fidelity: Whether to compute only FID and the metrics that it trades off against, in the first space.
        stores_features: Whether to store the samples' features, so that this task can be another's `prefix_task`.
        prefix_task: The same task with a smaller `count`. Its features are reused, and only further rows are sampled.
        previous_counts: The values of `count` at which earlier runs with `sample.keep` may have stored samples.
    """

    evaluation_spec: EvaluationSpec
    model: Model
    w: float
    count: int
    noise_seed: int
    is_low_fidelity: bool = field(default=False, kw_only=True)
    stores_features: bool = field(default=False, kw_only=True)
    prefix_task: "EvaluationTask | None" = field(default=None, kw_only=True)
    previous_counts: tuple[int, ...] = field(default=(), kw_only=True)

    @classmethod
    def from_model(
        cls,
        evaluation_spec: EvaluationSpec,
        model: Model,
        sampler: SamplerConfig,
        w: float,
        resolve_auxiliary: AuxiliaryResolver,
    ) -> Self:
        """Construct the task that scores `evaluation_spec.count` samples of `model` at `w`, with the model's seed.

        `sampler` and `resolve_auxiliary` are ignored here. Subclasses that need them override this method.
        """
        return cls(
            evaluation_spec=evaluation_spec, model=model, w=w, count=evaluation_spec.count, noise_seed=model.seed
        )

    @property
    def auxiliary_networks(self) -> AuxiliaryNetworks:
        """The weak model and the classifier that the guidance method needs. By default there are none."""
        return AuxiliaryNetworks()

    @property
    def guided_steps(self) -> list[bool] | None:
        """For each solver step, whether the guidance interval covers it. None if there is no known interval."""
        return None

    @property
    @abstractmethod
    def samples_key(self) -> str:
        """A digest of all inputs that determine the samples."""

    @property
    def batch_key(self) -> str:
        """The model's key, so that one worker runs several tasks of a model and loads it only once."""
        return self.model.key

    @property
    def samples_directory(self) -> str:
        """The directory in the store where `sample.keep` saves the samples."""
        return f"samples/{self.samples_key}"

    @property
    def spaces(self) -> Sequence[FeatureSpaceSpec]:
        """The feature spaces to score in: only the first if `is_low_fidelity` or `stores_features`, or else all."""
        if self.is_low_fidelity or self.stores_features:
            return self.evaluation_spec.spaces[:1]
        return self.evaluation_spec.spaces

    @cached_property
    def output_files(self) -> Sequence[str]:
        """One result file for each of `spaces`, named by a digest of `samples_key` and of the scoring options."""
        spec = self.evaluation_spec

        # An option enters the digest only if it is set, so that the keys of cells without it do not change.
        key_parts: list[object] = [spec.baseline_file, spec.extrapolate, self.is_low_fidelity]
        if self.stores_features:
            key_parts.append("rows")
        if spec.alignment:
            key_parts += [spec.alignment.weights, spec.prompts_key]
        if spec.metrics:
            key_parts.append([metric.key for metric in spec.metrics])
        if spec.resize == "area":
            key_parts.append("area")
        key_parts += spec.get_revision_tags(self.is_low_fidelity)

        digests = [compute_hash(self.samples_key, spec.reference_files[space], *key_parts) for space in self.spaces]
        return [f"cells/{digest}.safetensors" for digest in digests]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The tasks that prepare the evaluator and the statistics of the real data, and any `prefix_task`."""
        spec = self.evaluation_spec
        tasks = [*build_evaluator_tasks(spec), ValidateEvaluator(spec)]
        tasks += [MeasureReference(spec, space) for space in self.spaces]
        if spec.data.has_samples and not self.is_low_fidelity:
            tasks.append(MeasureHeldOutDistances(spec))
        if self.prefix_task:
            tasks.append(self.prefix_task)
        return tasks

    @property
    def extra_record_fields(self) -> Record:
        """The fields that this kind of task adds to the record of each of its files."""
        return {}

    @property
    def new_row_count(self) -> int:
        """The number of samples that `prefix_task` does not provide."""
        return self.count - (self.prefix_task.count if self.prefix_task else 0)

    @property
    def forward_pass_count(self) -> int:
        """One forward pass for each new sample, which is the estimate for a model whose cost is unknown."""
        return self.new_row_count

    @property
    def shards(self) -> Sequence[range]:
        """The sample indices that `prefix_task` does not provide, in consecutive ranges of about equal size.

        The ranges do not depend on the cluster, so neither do the results.
        """
        shard_count = math.ceil(self.new_row_count / self._max_shard_size)
        shard_size = math.ceil(self.new_row_count / shard_count)
        starts = range(self.count - self.new_row_count, self.count, shard_size)
        return [range(start, min(start + shard_size, self.count)) for start in starts]

    @property
    def _max_shard_size(self) -> int:
        """The maximum number of samples in a shard, which bounds both their count and their total tensor elements."""
        elements_per_sample = math.prod(self.evaluation_spec.data.shape)
        return max(1, min(_MAX_SHARD_SAMPLE_COUNT, _MAX_SHARD_ELEMENT_COUNT // elements_per_sample))

    def get_samples_file(self, shard: range) -> str:
        """Return the name of the file in which `sample.keep` saves the samples of `shard`."""
        return f"{self.samples_directory}/{shard.start}.safetensors"

    def get_missing_files(self, store: Store) -> dict[FeatureSpaceSpec, str]:
        """Return the cell files that are absent from `store` or damaged, by feature space."""
        return {
            space: name
            for space, name in zip(self.spaces, self.output_files, strict=True)
            if not store.read_record(name)
        }

    def merge_shards(self, context: TaskContext, shard_results: Sequence[ShardResult]) -> None:
        """Score the samples of any `prefix_task` and of all shards together, and write the missing cell files.

        If any sample or feature is not finite, the task still succeeds: the files have a "failed" message and no
        scores.

        Raises:
            WorkError: If a safety checker blocked too many samples.
        """
        start_time = time.perf_counter()
        store = context.store
        scorer = context.get_scorer(self.evaluation_spec)
        missing_files = self.get_missing_files(store)
        if not missing_files:  # This is a retry, and the previous worker died just after writing the files.
            return

        if self.prefix_task:
            shard_results = [_load_stored_result(self.prefix_task, store), *shard_results]
        dtype = combine_dtype_names(result.dtype for result in shard_results)

        shard_features = [result.sample_features for result in shard_results]
        finite_features = [features for features in shard_features if features and features.is_finite]
        if len(finite_features) < len(shard_features):
            for name in missing_files.values():
                store.write_tensors(name, {"failed": _DIVERGENCE_MESSAGE, "scores": {}, "dtype": dtype}, {})
            return

        sample_features = SampleFeatures.concatenate(finite_features)
        self._validate_blocked_count(sample_features)
        space_results = list(scorer.iter_scores(sample_features, list(missing_files), self.is_low_fidelity))
        class_accuracies = scorer.compute_class_accuracies(sample_features)

        forward_passes_per_sample = sum(result.forward_pass_count for result in shard_results) / self.count
        total_seconds = sum(result.seconds for result in shard_results) + time.perf_counter() - start_time
        seconds_per_file = total_seconds / len(missing_files)

        for name, (scores, tensors) in zip(missing_files.values(), space_results, strict=True):
            if not math.isnan(forward_passes_per_sample):
                scores["passes"] = forward_passes_per_sample
            if self.stores_features:
                stored_features = sample_features.drop_samples() if self.is_low_fidelity else sample_features
                tensors |= stored_features.to_tensors()
            record = {"scores": scores, "classes": class_accuracies, "seconds": seconds_per_file, "dtype": dtype}
            store.write_tensors(name, record | scorer.evaluator_signature | self.extra_record_fields, tensors)

    def _validate_blocked_count(self, sample_features: SampleFeatures) -> None:
        """Raise a `WorkError` if a safety checker blocked too many samples to score the task.

        That is more than half of them or, unless `is_low_fidelity`, all of the first samples (`sample_features.head`),
        which are checked for copies of training data.
        """
        blocked_count = int(sample_features.blocked.sum())
        is_head_blocked = not self.is_low_fidelity and sample_features.blocked[: len(sample_features.head)].all()
        if 2 * blocked_count > self.count or is_head_blocked:
            raise WorkError(
                f"the safety checker blocked {blocked_count} of {self.count} samples, so the cell cannot be scored"
            )


def _load_stored_result(task: EvaluationTask, store: Store) -> ShardResult:
    """Return the stored features of the completed `task` as the result of one shard."""
    record = store.read_record(task.key) or {}
    forward_pass_count = record["scores"].get("passes", math.nan) * task.count
    sample_features = SampleFeatures.from_tensors(store.read_tensors(task.key))
    return ShardResult(sample_features, forward_pass_count, seconds=0, dtype=record.get("dtype"))


def build_evaluation_task(
    evaluation_spec: EvaluationSpec,
    model: Model,
    sampler: SamplerConfig,
    w: float,
    resolve_auxiliary: AuxiliaryResolver,
) -> EvaluationTask:
    """Build the task that samples `model` at `w` and scores the samples. `model.evaluation_task` names its class.

    Args:
        evaluation_spec: How the samples are scored. Its `count` is the number of samples.
        model: The model, whose `seed` selects the noise.
        sampler: A `Sampler` if `model.uses_study_sampler`, or else the model's options as a dictionary.
        w: The guidance weight.
        resolve_auxiliary: Supplies the further networks of a guidance method. It is called only for a flow.
    """
    task_class = _import_task_class(model.evaluation_task)
    return task_class.from_model(evaluation_spec, model, sampler, w, resolve_auxiliary)


@cache
def _import_task_class(path: str) -> type[EvaluationTask]:
    """Import and return the class that `path` names, in the format of `pkgutil.resolve_name`."""
    task_class: type[EvaluationTask] = resolve_name(path)
    return task_class
