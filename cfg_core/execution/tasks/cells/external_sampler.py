"""The evaluation task of an external sampler, and the task that validates the sampler first."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from cfg_core.errors import InputError
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import AuxiliaryResolver
from cfg_core.execution.tasks.cells.sampled import GeneratedSamples, SamplingTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.flow.determinism import depends_on_training_mode
from cfg_core.models.base import Model, SamplerConfig
from cfg_core.models.external.base import ExternalSampler, SamplerOutput, derive_sample_seeds
from cfg_core.utils.acceleration import retry_on_oom
from cfg_core.utils.file_digests import compute_path_digest
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

# Shards are small, since the sampler's images may be far larger than the data's.
_MAX_SHARD_SAMPLE_COUNT = 256
_TEST_ROW_COUNT = 2
# These tolerances are fractions of the samples' standard deviation. GPU kernels are not bitwise reproducible, and
# their rounding differs even more between batch sizes.
_REPEAT_TOLERANCE = 0.02
_BATCH_TOLERANCE = 0.2


@dataclass(frozen=True, eq=False)
class ExternalSamplerEvaluationTask(SamplingTask):
    """Scores a model that implements the sampling loop, such as a diffusers pipeline or a custom sampler function.

    Attributes:
        options: The keyword arguments of the sampler, from `sample.options`.
    """

    model: ExternalSampler
    options: Mapping[str, Any]

    @classmethod
    def from_model(
        cls,
        evaluation_spec: EvaluationSpec,
        model: Model,
        sampler: SamplerConfig,
        w: float,
        resolve_auxiliary: AuxiliaryResolver,
    ) -> Self:
        """Construct the task for the external sampler `model`, with the dictionary `sampler` as its options."""
        assert isinstance(model, ExternalSampler)
        assert isinstance(sampler, dict)
        return cls(
            evaluation_spec=evaluation_spec,
            model=model,
            w=w,
            count=evaluation_spec.count,
            noise_seed=model.seed,
            options=sampler,
        )

    @cached_property
    def samples_key(self) -> str:
        """A digest of the model, the prompts or class counts, the options, `w`, `count` and `noise_seed`.

        An option that is the absolute path of an existing file or directory enters by its content.
        """
        prompts = self.evaluation_spec.get_prompts(range(self.count))
        conditions = compute_hash(prompts) if self.model.takes_prompts else self.evaluation_spec.data.counts
        options = {name: _replace_path_with_digest(value) for name, value in self.options.items()}
        return compute_hash(self.model.key, conditions, options, float(self.w), self.count, self.noise_seed)

    @property
    def _max_shard_size(self) -> int:
        """The maximum number of samples in a shard. It is fixed, since the size of the sampler's images is unknown."""
        return _MAX_SHARD_SAMPLE_COUNT

    def get_dtype(self, context: TaskContext) -> str | None:
        """Return the dtype name that `model` declares, or None if the model's code chooses the dtype."""
        return self.model.dtype_name

    def call_sampler(self, context: TaskContext, rows: Sequence[int], w: float) -> SamplerOutput:
        """Call the sampler once at guidance weight `w`, with the conditions and the seeds of `rows`."""
        if self.model.takes_prompts:
            conditions: list[Any] = self.evaluation_spec.get_prompts(rows)
        else:
            label_indices = self.model.build_labels(self.count)[rows]
            conditions = np.array(self.model.model_labels)[label_indices].tolist()

        with torch.no_grad():
            sample = context.get_network(self.model)
            return sample(conditions, derive_sample_seeds(self.noise_seed, rows), w, **self.options)

    def generate_samples(self, context: TaskContext, shard: range) -> GeneratedSamples:
        """Call the sampler on the rows in `shard`, batch by batch, and report progress after each batch.

        After an out-of-memory error, it restarts the shard with a smaller batch. Forward passes are not counted.
        """

        def generate_with_batch_size(batch_size: int) -> GeneratedSamples:
            outputs = []
            for start in range(0, len(shard), batch_size):
                rows = shard[start : start + batch_size]
                outputs.append(self.call_sampler(context, rows, self.w))
                context.report_progress(rows.stop, self.count)

            values, blocked = _concatenate_outputs(outputs)
            is_finite = values.dtype == torch.uint8 or bool(values.isfinite().all())
            return GeneratedSamples(values, blocked=blocked, is_finite=is_finite)

        preferred_batch_size = context.config.sample.batch_size or self.model.batch_rows
        return retry_on_oom(generate_with_batch_size, min(preferred_batch_size, len(shard)))


@dataclass(frozen=True, eq=False)
class CheckExternalSampler(Task):
    """Tests on a few rows that a sampler is deterministic, independent of its batch, and sensitive to w.

    The stored record's "fault" describes the first test that failed, without a final period, or is None.

    Attributes:
        task: The evaluation task that supplies the model, its options and the conditions.
        weights: The guidance weights to test. There are at least two.
        batch_size: The study's `sample.batch_size`.
    """

    task: ExternalSamplerEvaluationTask
    weights: tuple[float, ...]
    batch_size: int | None = None

    @property
    def output_files(self) -> Sequence[str]:
        """The file of the test's outcome, named by a digest of the samples, the weights and which tests apply."""
        key_parts: list[object] = [self.task.samples_key, self.weights]
        if self.batch_size == 1:  # This check is weaker, since it cannot detect that a sample depends on its batch.
            key_parts.append(self.batch_size)
        if self.task.model.may_use_training_mode:
            key_parts.append("training_mode")
        return [f"references/check-{compute_hash(*key_parts)}.safetensors"]

    def run(self, context: TaskContext) -> None:
        """Test the sampler, and store the error message as the record's "fault", or None if the sampler is valid.

        A failed test does not fail this task. An `InputError` from the sampler is stored as the message too.
        """
        batch_size = min(self.batch_size or _TEST_ROW_COUNT, _TEST_ROW_COUNT)
        try:
            fault = retry_on_oom(partial(self._get_validation_error, context), batch_size)
        except InputError as error:
            fault = str(error).removesuffix(".")
        context.store.write_tensors(self.key, {"fault": fault}, {})

    def _get_validation_error(self, context: TaskContext, batch_size: int) -> str | None:
        """Return the error message of the first test that the sampler fails, or None if it passes all of them.

        The tests call the sampler on two rows, `batch_size` at a time. They check, in order, the samples' shape,
        determinism, that no module is in training mode, independence of the batch, and that all `weights` give
        different samples.
        """
        model = self.task.model
        key = model.config_key
        data = model.data
        rows = range(_TEST_ROW_COUNT)
        first_weight = self.weights[0]

        def sample_test_rows(w: float) -> SamplerOutput:
            batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
            return _concatenate_outputs([self.task.call_sampler(context, batch, w) for batch in batches])

        outputs_by_weight = {w: sample_test_rows(w) for w in self.weights}
        values = outputs_by_weight[first_weight].values
        is_resizable = data.is_images and values.ndim == 4
        if data.has_samples and values.shape[1:] != data.shape and not is_resizable:
            return (
                f"{key}: the sampler returned samples of shape {tuple(values.shape[1:])}, but the data has shape "
                f"{data.shape}. Return samples in the data's shape"
            )

        repeat_difference = _compute_relative_difference(values, sample_test_rows(first_weight).values)
        if repeat_difference > _REPEAT_TOLERANCE:
            return (
                f"{key}: the sampler is not deterministic: it returned other samples for the same seeds. Generate all "
                "of a sample's noise from that sample's seed, and call .eval() on every module to disable dropout"
            )

        modules = model.find_modules(context.get_network(model))
        if modules and depends_on_training_mode(lambda: sample_test_rows(first_weight).values, modules):
            return (
                f"{key}: the sampler uses a module in training mode, which applies dropout, label dropout or batch "
                "statistics. Call .eval() on every module that it uses"
            )

        unbatched_output = self.task.call_sampler(context, rows[-1:], first_weight)
        if _compute_relative_difference(values[-1:], unbatched_output.values) > _BATCH_TOLERANCE:
            return (
                f"{key}: a sample changes with the others in its batch. Generate all of a sample's noise from that "
                "sample's seed"
            )

        for (w, output), (other_w, other_output) in combinations(outputs_by_weight.items(), 2):
            is_identical = _compute_relative_difference(output.values, other_output.values) <= 2 * repeat_difference
            if is_identical and not (output.blocked & other_output.blocked).all():
                return (
                    f"{key}: the sampler returned the same samples at w={format_config_value(w)} and at "
                    f"w={format_config_value(other_w)}. Pass w to its guidance, or remove the equivalent values from "
                    "sample.w"
                )
        return None


def _replace_path_with_digest(value: Any) -> Any:
    """Return the content digest if `value` is a string with an existing absolute path, or else `value` unchanged.

    An example is a sampler option that names a file of LoRA weights.
    """
    # Unlike Path.exists, os.path.exists never raises, whatever the string.
    is_path = isinstance(value, str) and value.startswith("/") and os.path.exists(value)  # noqa: PTH110
    return compute_path_digest(Path(value)) if is_path else value


def _concatenate_outputs(outputs: Sequence[SamplerOutput]) -> SamplerOutput:
    """Concatenate the samples and the safety checker's flags of `outputs` along the batch dimension."""
    return SamplerOutput(
        values=torch.cat([output.values for output in outputs]),
        blocked=torch.cat([output.blocked for output in outputs]),
    )


def _compute_relative_difference(reference: torch.Tensor, other: torch.Tensor) -> float:
    """Return the mean absolute difference of the two tensors, divided by the standard deviation of `reference`."""
    return float((reference.float() - other.float()).abs().mean() / (reference.float().std() + 1e-12))
