"""The task that samples one shard of a teacher's trajectories, on which its students train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import build_balanced_labels
from cfg_core.errors import WorkError
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.flow.noise import create_generator, derive_seed
from cfg_core.flow.sampling import SamplingRequest
from cfg_core.flow.trajectories import SEGMENT_COUNT, build_trajectory_sampler, sample_trajectories
from cfg_core.models.conditions import bind_rows, get_embedding_size
from cfg_core.storage.dataset_transfer import fetch_dataset
from cfg_core.utils.acceleration import retry_on_oom
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

# The trajectories of a group share one w, so that any guidance method can sample them as one batch.
GROUP_SIZE = 128
_MAX_SHARD_GROUP_COUNT = 16
_MAX_SHARD_ELEMENT_COUNT = 2**24
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_FOCUS_HALF_WIDTH = 0.2  # In asinh w, which is about ±25% for w > 1.


class WeightDistribution(NamedTuple):
    """The weights of a teacher's trajectories: half span the study's range, and half lie near the recommended w.

    Attributes:
        low: The lowest w.
        high: The highest w.
        recommended: The w that the verdict recommends for the teacher.
    """

    low: float
    high: float
    recommended: float

    def get_weight(self, group_index: int) -> float:
        """Return the w of a group of trajectories. Every prefix of the groups covers asinh w about evenly."""
        low, high, center = np.arcsinh(self).tolist()
        pair_index, is_focused = divmod(group_index, 2)
        if is_focused:
            low = max(low, center - _FOCUS_HALF_WIDTH)
            high = min(high, center + _FOCUS_HALF_WIDTH)
        fraction = (0.5 + pair_index * _GOLDEN_RATIO) % 1
        return min(max(math.sinh(low + fraction * (high - low)), self.low), self.high)


@dataclass(frozen=True, eq=False)
class SampleTrajectories(Task):
    """Samples consecutive groups of a teacher's trajectories, and stores them with their conditions and weights.

    Attributes:
        teacher_task: A task that names the teacher, its auxiliary networks and a sampler for trajectories. It is not
            run, and its `count` is 1.
        weights: The distribution of w.
        groups: The indices of this shard's groups of `GROUP_SIZE` trajectories.
        float32_only: Gives the shard another key than one that may have been sampled in bfloat16.
    """

    teacher_task: FlowEvaluationTask
    weights: WeightDistribution
    groups: range
    float32_only: bool

    @cached_property
    def output_files(self) -> Sequence[str]:
        """The shard, with the tensors `states`, (N, `SEGMENT_COUNT` + 1, *shape), `labels` and `w`."""
        groups = [self.groups.start, self.groups.stop]
        key = compute_hash(self.teacher_task.samples_key, list(self.weights), groups, self.float32_only)
        return [f"trajectories/{key}.safetensors"]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The tasks that train the teacher and its auxiliary networks."""
        return [TrainModel(spec) for spec in self.teacher_task.training_specs]

    @property
    def batch_key(self) -> str:
        """The teacher's key, so that a worker loads it once for several shards."""
        return self.teacher_task.batch_key

    @property
    def forward_pass_count(self) -> int:
        """The teacher's forward passes for all trajectories of the shard."""
        return len(self.groups) * GROUP_SIZE * self.teacher_task.forward_pass_count

    def run(self, context: TaskContext) -> None:
        """Sample the groups and write the shard. The states are stored in float16, whose error a student's exceeds.

        Raises:
            WorkError: If the teacher's samples diverge.
        """
        groups = []
        for group_index in self.groups:
            groups.append(self._sample_group(context, group_index))
            context.report_progress(len(groups), len(self.groups))
        tensors = {name: torch.cat([group[name] for group in groups]) for name in groups[0]}
        context.store.write_tensors(self.key, {"count": len(tensors["w"])}, tensors)

    def _sample_group(self, context: TaskContext, group_index: int) -> dict[str, Tensor]:
        """Return the `states`, `labels` and `w` of one group's trajectories, on the CPU."""
        task = self.teacher_task
        w = self.weights.get_weight(group_index)
        network = context.get_network(task.model)
        weak_network = context.get_network(task.weak)

        conditions = self._draw_conditions(group_index)
        labels = conditions
        data = task.evaluation_spec.data
        if get_embedding_size(data):
            dataset = fetch_dataset(context.store, data.key)
            network, labels = bind_rows(network, dataset, dataset.train, conditions.numpy())
            if weak_network is not None:
                weak_network, _ = bind_rows(weak_network, dataset, dataset.train, conditions.numpy())

        seed = derive_seed("trajectories", task.noise_seed, group_index)
        request = SamplingRequest(
            network, labels, w, seed, weak=weak_network, classifier=context.get_network(task.guide)
        )
        batch_size = min(GROUP_SIZE, context.config.sample.batch_size or network.batch_rows)
        states = retry_on_oom(partial(sample_trajectories, task.sampler, request), batch_size).half().cpu()
        if not states.isfinite().all():
            raise WorkError(
                f"the teacher's samples diverged at w={format_config_value(w)}. Lower the highest value of sample.w."
            )
        return {"states": states, "labels": conditions, "w": torch.full([GROUP_SIZE], w)}

    def _draw_conditions(self, group_index: int) -> Tensor:
        """Return a group's class labels or, for any other conditions, the indices of random training samples, (N,)."""
        data = self.teacher_task.evaluation_spec.data
        if get_embedding_size(data):
            generator = create_generator("trajectory conditions", group_index)
            return torch.randint(sum(data.counts), [GROUP_SIZE], generator=generator)

        stop = (group_index + 1) * GROUP_SIZE
        labels = self.teacher_task.model.get_sample_labels(stop)
        if labels is None:
            labels = build_balanced_labels(data.counts, stop)
        return torch.from_numpy(labels[-GROUP_SIZE:].copy())


def build_trajectory_tasks(
    teacher_task: FlowEvaluationTask, weights: WeightDistribution, trajectory_count: int, float32_only: bool
) -> list[SampleTrajectories]:
    """Build the shards of `trajectory_count` trajectories, rounded up to whole groups.

    The size of a shard depends only on that of a sample, so a higher count reuses every complete shard.

    Args:
        teacher_task: A cell of the teacher, at a w that requires all of its auxiliary networks.
        weights: The distribution of w.
        trajectory_count: The minimum number of trajectories.
        float32_only: Whether the study forbids bfloat16.
    """
    template = replace(teacher_task, sampler=build_trajectory_sampler(teacher_task.sampler), count=1)
    group_element_count = GROUP_SIZE * (SEGMENT_COUNT + 1) * math.prod(template.evaluation_spec.data.shape)
    groups_per_shard = min(max(1, _MAX_SHARD_ELEMENT_COUNT // group_element_count), _MAX_SHARD_GROUP_COUNT)
    groups = range(math.ceil(trajectory_count / GROUP_SIZE))
    return [
        SampleTrajectories(template, weights, groups[start : start + groups_per_shard], float32_only)
        for start in groups[::groups_per_shard]
    ]
