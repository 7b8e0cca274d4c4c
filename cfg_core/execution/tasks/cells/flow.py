"""The evaluation task of a flow, which cfg-core samples with its guidance methods and solvers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import AuxiliaryNetworks, AuxiliaryResolver
from cfg_core.execution.tasks.cells.sampled import GeneratedSamples, SamplingTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.flow.chained_guidance import ChainedGuidance
from cfg_core.flow.model import Branch
from cfg_core.flow.sampling import SampleBatch, Sampler, SamplingRequest
from cfg_core.models.base import FlowModel, Model, SamplerConfig
from cfg_core.models.conditions import bind_rows, get_embedding_size, select_condition_rows
from cfg_core.models.specs import FlowSpec, GuidingClassifierSpec, TrainingSpec
from cfg_core.training.precision import FLOAT32
from cfg_core.utils.acceleration import retry_on_oom
from cfg_core.utils.hashing import compute_hash

# The typical number of velocity evaluations of an adaptive solver. Only cost estimates use it.
_ADAPTIVE_EVALUATION_COUNT = 60
# The classifier's gradient requires a backward pass, which counts as a second forward pass.
_FORWARD_PASSES_BY_BRANCH = dict.fromkeys(Branch, 1) | {Branch.CLASSIFIER: 2}


@dataclass(frozen=True, eq=False)
class FlowEvaluationTask(SamplingTask):
    """Samples a flow by integrating its guided velocity, and scores the samples.

    Attributes:
        sampler: The guidance method, the solver and the time grid.
        weak: The weak model of autoguidance.
        guide: The classifier of classifier guidance.
        float32_only: Whether to use a separate key, so that stored samples that may be in bfloat16 are not reused.
        measured_pass_count: The forward passes per sample in a dry run, for a custom function that calls the network.
    """

    model: FlowModel
    sampler: Sampler
    weak: FlowSpec | None = None
    guide: GuidingClassifierSpec | None = None
    float32_only: bool = False
    measured_pass_count: int | None = None

    @classmethod
    def from_model(
        cls,
        evaluation_spec: EvaluationSpec,
        model: Model,
        sampler: SamplerConfig,
        w: float,
        resolve_auxiliary: AuxiliaryResolver,
    ) -> Self:
        """Construct the task for the flow `model`, with the weak model or classifier from `resolve_auxiliary`."""
        assert isinstance(model, FlowModel)
        assert isinstance(sampler, Sampler)
        weak, guide, float32_only = resolve_auxiliary(model, sampler, w)
        return cls(
            evaluation_spec=evaluation_spec,
            model=model,
            w=w,
            count=evaluation_spec.count,
            noise_seed=model.seed,
            sampler=sampler,
            weak=weak,
            guide=guide,
            float32_only=float32_only,
        )

    @property
    def auxiliary_networks(self) -> AuxiliaryNetworks:
        """This task's `weak`, `guide` and `float32_only`."""
        return AuxiliaryNetworks(self.weak, self.guide, self.float32_only)

    @property
    def training_specs(self) -> list[TrainingSpec]:
        """The specs of the networks that the study must train before this task can run."""
        return [spec.training_spec for spec in (self.weak, self.guide) if spec is not None]

    @property
    def _uses_model_grid(self) -> bool:
        """Whether `sampler.grid` is unset, so that the solver uses the model's schedule and `samples_key` omits it."""
        return self.sampler.grid is None

    @cached_property
    def samples_key(self) -> str:
        """A digest of all inputs that determine the samples.

        Guidance methods that produce identical samples, as most do at w = 1, have the same key.
        """
        guidance = self.sampler.effective_guidance
        solver = self.sampler.solver
        grid = self.sampler.grid
        is_unguided = (
            guidance.is_unguided(self.w)
            and not guidance.has_singular_end
            and not (solver.adaptive and guidance.interval)
        )

        key_parts: list[object] = [
            [None if network is None else network.key for network in (self.model, self.weak, self.guide)],
            None if is_unguided else guidance.get_key_values(),
            solver.get_key_values(),
            self.sampler.steps,
            None if grid is None or self._uses_model_grid else grid.get_key_values(),
            float(self.w),
            self.count,
            self.noise_seed,
        ]
        if self.sampler.shift != 1:
            key_parts.append(self.sampler.shift)

        key = compute_hash(*key_parts)
        return compute_hash(key, FLOAT32) if self.float32_only else key

    @property
    def dependencies(self) -> Sequence[Task]:
        """The dependencies of every evaluation task, and a training task for each of `training_specs`."""
        return [*super().dependencies, *map(TrainModel, self.training_specs)]

    @cached_property
    def forward_pass_count(self) -> int:
        """The forward passes of all new samples: an upper bound for a fixed-step solver, or else an estimate."""
        if self.measured_pass_count is not None:
            return self.new_row_count * self.measured_pass_count

        guidance = self.sampler.effective_guidance
        solver = self.sampler.solver
        if isinstance(guidance, ChainedGuidance):
            guided_cost = len(guidance.get_prefix_lengths(self.w))
        else:
            guided_cost = _count_forward_passes(guidance.get_required_branches(self.w))
        if solver.adaptive:
            return self.new_row_count * _ADAPTIVE_EVALUATION_COUNT * guided_cost

        unguided_cost = _count_forward_passes(guidance.conditional_branches)
        step_mask = self.guided_steps or [True] * self.sampler.steps
        cost_per_stage = sum(guided_cost if is_guided else unguided_cost for is_guided in step_mask)
        return self.new_row_count * solver.stage_count * cost_per_stage

    @property
    def guided_steps(self) -> list[bool] | None:
        """For each solver step, whether the guidance interval covers it.

        It is None without an interval, with an adaptive solver, or if the schedule is unknown until the model loads.
        """
        schedule = self.sampler.grid or self.model.continuous_schedule
        if not schedule or not self.sampler.guidance.interval or self.sampler.solver.adaptive:
            return None
        return self.sampler.get_guided_step_mask(schedule)

    def generate_samples(self, context: TaskContext, shard: range) -> GeneratedSamples:
        """Sample and decode the rows in `shard`, or take them from `context` if an earlier task prefetched them.

        If the batch has room, upcoming tasks that differ only in w share it, and their samples are put in
        `context.prefetched_samples`. After an out-of-memory error, it retries with a smaller batch.
        """
        prefetched = context.prefetched_samples.pop((self.samples_key, shard), None)
        if prefetched is not None:
            return prefetched

        request = self._build_request(context, shard)
        batchable_tasks = self._find_batchable_tasks(context, shard)
        network: Any = request.model

        def generate_with_batch_size(batch_size: int) -> GeneratedSamples:
            spare_shard_count = max(0, batch_size // len(shard) - 1)
            other_tasks = batchable_tasks[:spare_shard_count]
            if other_tasks:
                return self._generate_shared_batch(context, request, shard, other_tasks)
            return _decode_batches(network, self._iter_batches(context, request, shard, batch_size))

        preferred_batch_size = context.config.sample.batch_size or network.batch_rows
        available_row_count = len(shard) * (1 + len(batchable_tasks))
        return retry_on_oom(generate_with_batch_size, min(preferred_batch_size, available_row_count))

    def _iter_batches(
        self, context: TaskContext, request: SamplingRequest, shard: range, batch_size: int
    ) -> Iterator[SampleBatch]:
        """Yield the samples from row `shard.start` to the last row of `request`, in batches of up to `batch_size`.

        `shard.stop` is not read, so `request` must end there, as that of `_build_request` does. Progress is reported
        after each batch has been consumed.
        """
        completed_count = shard.start
        for batch in self.sampler.iter_batches(request, batch_size, shard.start):
            yield batch
            completed_count += len(batch.samples)
            context.report_progress(completed_count, self.count)

    def _generate_shared_batch(
        self, context: TaskContext, request: SamplingRequest, shard: range, other_tasks: Sequence["FlowEvaluationTask"]
    ) -> GeneratedSamples:
        """Sample and decode `shard` at the weights of this task and of `other_tasks`, in one batch.

        This task's samples are returned. Those of `other_tasks` are put in `context.prefetched_samples`.
        """
        weights = [task.w for task in (self, *other_tasks)]
        batch = self.sampler.sample_at_weights(request, shard, weights)
        samples_by_task = [
            _decode_batches(request.model, [SampleBatch(samples, batch.forward_pass_count)])
            for samples in batch.samples.split(len(shard))
        ]

        for task, generated in zip(other_tasks, samples_by_task[1:], strict=True):
            context.prefetched_samples[task.samples_key, shard] = generated
        return samples_by_task[0]

    def _find_batchable_tasks(self, context: TaskContext, shard: range) -> list["FlowEvaluationTask"]:
        """Return the upcoming tasks that differ from this one only in w and consist of `shard` alone.

        They can share this task's batch. The list is empty on a CPU, with an adaptive solver, or if the guidance method
        cannot batch this task's w.
        """
        can_batch_weight = self.sampler.effective_guidance.can_batch_weight
        if not context.worker.shares_batches or self.sampler.solver.adaptive or not can_batch_weight(self.w):
            return []

        batchable_tasks = []
        for task in context.get_upcoming_tasks(FlowEvaluationTask):
            if list(task.shards) != [shard] or not can_batch_weight(task.w):
                continue
            if replace(task, w=self.w).samples_key == self.samples_key:
                batchable_tasks.append(task)
        return batchable_tasks

    def _load_network(self, context: TaskContext, source: Model | TrainingSpec | None) -> Any:
        """Return the network of `source` from the cache of `context`, loading it if needed, or None for no `source`."""
        return context.get_network(source)

    def _build_request(self, context: TaskContext, shard: range) -> SamplingRequest:
        """Load the networks, and return the `SamplingRequest` from which to draw the samples in `shard`.

        The request has labels for rows 0 to `shard.stop`, since the sampler indexes them by row. If the data has
        condition embeddings, those of the shard are bound to the networks, and the labels are indices into them.
        """
        scorer = context.get_scorer(self.evaluation_spec)
        network = self._load_network(context, self.model)
        weak_network = self._load_network(context, self.weak)
        classifier = self._load_network(context, self.guide)

        labels = self.get_model_labels(scorer)[: shard.stop]
        conditions = torch.from_numpy(labels)
        dataset = scorer.dataset
        if get_embedding_size(dataset.info):
            # A single caption or vector is that of a training sample of the row's class.
            if dataset.info.conditions:
                split, indices = dataset.held_out, select_condition_rows(dataset, shard.stop)
            else:
                split, indices = dataset.train, dataset.train.select_by_labels(labels)
            network, _ = bind_rows(network, dataset, split, indices[shard.start :])
            if weak_network is not None:
                weak_network, _ = bind_rows(weak_network, dataset, split, indices[shard.start :])
            # The conditions are now indices into the bound rows. Those of the rows before the shard are not used.
            conditions = (torch.arange(shard.stop) - shard.start).clamp_min(0)

        return SamplingRequest(network, conditions, self.w, self.noise_seed, weak=weak_network, classifier=classifier)


def _count_forward_passes(branches: Iterable[Branch]) -> int:
    """Return the forward passes per sample of evaluating each of `branches` once. A classifier counts as 2."""
    return sum(_FORWARD_PASSES_BY_BRANCH[branch] for branch in branches)


def _decode_batches(network: Any, batches: Iterable[SampleBatch]) -> GeneratedSamples:
    """Decode `batches` from the space of `network` to the data's format, and concatenate them on the CPU.

    The result also has the total forward pass count, and whether all samples were finite before decoding.
    """
    decoded_batches = []
    forward_pass_count = 0
    # The flag stays on the device, so that checking a batch does not synchronize with it.
    is_finite = torch.ones((), dtype=torch.bool, device=network.device)
    for batch in batches:
        is_finite &= batch.samples.isfinite().all()
        decoded_batches.append(network.decode(batch.samples))
        forward_pass_count += batch.forward_pass_count * len(batch.samples)
    return GeneratedSamples(torch.cat(decoded_batches).cpu(), forward_pass_count, is_finite=bool(is_finite))
