"""Students: copies of a teacher's flow that are trained to reproduce its guided samples in a few steps."""

import copy
from functools import cache
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.flow.schedules import Schedule
from cfg_core.flow.students import WeightEmbedding
from cfg_core.flow.trajectories import compute_trajectory_loss
from cfg_core.models.base import FlowModel, Model
from cfg_core.models.conditions import bind_rows, get_embedding_size
from cfg_core.models.external.base import load_verified_model
from cfg_core.models.external.native import NativeCheckpoint
from cfg_core.models.networks.layers import Conditioning
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.storage.store import Store

_open_dataset = cache(Dataset)


def get_flow_spec(model: Model) -> FlowSpec | None:
    """Return the spec with which this or another study trained `model`, or None if cfg-core did not train it."""
    if isinstance(model, NativeCheckpoint):
        return model.recipe
    return model if isinstance(model, FlowSpec) else None


def has_built_in_network(model: Model) -> bool:
    """Return True if `model` has a built-in network, to which an input for w can be added."""
    spec = get_flow_spec(model)
    return spec is not None and spec.is_built_in


def copy_as_student(teacher: Any, weight_range: tuple[float, float]) -> Any:
    """Return a float32 copy of the flow `teacher`, with an input for w if `weight_range` is more than one value."""
    student = copy.deepcopy(teacher).float()
    low, high = weight_range
    if low < high:
        (conditioning,) = [module for module in student.modules() if isinstance(module, Conditioning)]
        output_layer: Any = conditioning.time[-1]
        embedding = WeightEmbedding(output_layer.out_features)
        conditioning.time.append(embedding.to(student.device))
    return student


def restore_student(store: Store, name: str, teacher: Any, weight_range: tuple[float, float]) -> Any:
    """Return the frozen student in the checkpoint `name`, on the device of `teacher`.

    The checkpoint holds only weights. The loaded flow `teacher` supplies the architecture, and is not modified.
    """
    student = copy_as_student(teacher, weight_range)
    student.load_state_dict(store.read_tensors(name))
    return student.eval().requires_grad_(False)


class StudentSpec(TrainingSpec, FlowModel):
    """The spec of a student. The inherited `steps` are optimizer steps.

    Attributes:
        teacher: The `FlowSpec` or the external flow that is distilled.
        trajectory_files: The shards of the teacher's trajectories. Their names cover the teacher and its sampler.
        trajectory_count: The total number of trajectories in them.
        solver_steps: The number of Euler steps, and so of forward passes, in which the student samples.
        weight_range: The lowest and the highest w of the trajectories.
    """

    role: Literal["student"] = "student"
    teacher: Any
    trajectory_files: tuple[str, ...]
    trajectory_count: int
    solver_steps: int
    weight_range: tuple[float, float]

    evaluation_task: ClassVar[str] = "cfg_core.execution.tasks.cells.student:StudentEvaluationTask"

    def get_key_fields(self) -> dict[str, Any]:
        """Return the fields that determine the cache key. They omit `teacher`, which `trajectory_files` covers."""
        return {name: value for name, value in super().get_key_fields().items() if name != "teacher"}

    @property
    def checkpoint_file(self) -> str:
        """The store path of the student's checkpoint."""
        return self.file

    @property
    def continuous_schedule(self) -> Schedule | None:
        """The teacher's schedule, on which the student's network operates."""
        return self.teacher.continuous_schedule

    @property
    def guide_schedule(self) -> Any:
        """The schedule of the teacher's guiding classifier."""
        return self.teacher.guide_schedule

    @property
    def is_built_in(self) -> bool:
        """Whether the teacher's network is built in."""
        return has_built_in_network(self.teacher)

    def get_sample_labels(self, count: int) -> np.ndarray | None:
        """Return the teacher's labels, (count,), so that the samples of both are paired."""
        return self.teacher.get_sample_labels(count)

    def _format_file_prefix(self) -> str:
        """Return the start of the checkpoint's file name, such as "student-steps2"."""
        return f"student-steps{self.solver_steps}"

    def build_network(self) -> Any:
        """Build the student on the CPU, with the weights of an external teacher, or else with random weights."""
        if isinstance(self.teacher, FlowSpec):
            teacher = self.teacher.build_network()
        else:
            teacher = load_verified_model(self.teacher, torch.device("cpu"))
        return copy_as_student(teacher, self.weight_range).requires_grad_(True)

    def fit_scaling(self, network: Any, dataset: Dataset) -> None:
        """Do nothing, since the student has the teacher's statistics."""

    def compute_losses(self, network: Any, batch: Any) -> Tensor:
        """Return the loss of each trajectory of the `TrajectoryBatch` `batch`, (N,)."""
        if not get_embedding_size(self.data):
            return compute_trajectory_loss(network, batch)

        dataset = _open_dataset(self.data.key)
        flow, labels = bind_rows(network, dataset, dataset.train, batch.labels.cpu().numpy())
        return compute_trajectory_loss(flow, batch._replace(labels=labels.to(network.device)))
