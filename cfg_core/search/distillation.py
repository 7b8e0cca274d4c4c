"""The part of a plan that distills the verdict's model: its students, and the cells that compare them."""

import math
from dataclasses import dataclass, field
from typing import Any

from cfg_core.config.distillation import DistillConfig
from cfg_core.execution.tasks.sample_trajectories import GROUP_SIZE, SampleTrajectories
from cfg_core.execution.tasks.train_student import TrainStudent
from cfg_core.flow.noise import derive_seed
from cfg_core.models.base import FlowModel
from cfg_core.models.students import StudentSpec, get_flow_spec
from cfg_core.search.variant import PlannedEvaluation, Variant

# The training settings for a teacher that cfg-core did not train. The rate is a usual one for fine-tuning.
_EXTERNAL_TRAINING = {"steps": 1500, "batch_size": 64, "lr": 1e-4, "optimiser": "adamw"}
# A student starts from trained weights, so it needs only a fraction of a long run's steps.
_STEP_COUNT_DIVISOR = 4
_MIN_DEFAULT_STEP_COUNT = 1500
_EPOCH_COUNT = 10
_MAX_DEFAULT_TRAJECTORY_COUNT = 100_000
_TOTAL_REPEATED_SAMPLE_COUNT = 40_000
_MIN_DEFAULT_REPEAT_COUNT = 12
_MAX_DEFAULT_REPEAT_COUNT = 80


@dataclass(eq=False)
class Distillation:
    """The proposals of a distillation. They are not ranked with the study's variants.

    Attributes:
        config: The `distill` section, with its defaults resolved.
        teacher: The verdict's variant, with only the seed that is distilled.
        students: A variant for each student, in ascending order of steps.
        baselines: The teacher's model with as few forward passes as the students.
        training_tasks: The task that trains each of `students`.
        evaluations: The cells of all these variants. Those on fresh noise have the purpose "confirmation".
    """

    config: DistillConfig
    teacher: Variant
    students: list[Variant] = field(default_factory=list)
    baselines: list[Variant] = field(default_factory=list)
    training_tasks: dict[Variant, TrainStudent] = field(default_factory=dict)
    evaluations: list[PlannedEvaluation] = field(default_factory=list)

    @property
    def repeat_seeds(self) -> list[int]:
        """The noise seed of each repeat. None of them is that of a cell of the study."""
        return [derive_seed("repeat", self.teacher.models[0].seed, index) for index in range(self.config.repeats or 0)]


def _get_teacher_training(teacher: FlowModel) -> dict[str, Any]:
    """Return the `steps`, `batch_size`, `lr` and `optimiser` with which the students of `teacher` train by default."""
    spec = get_flow_spec(teacher)
    if spec is None:
        return _EXTERNAL_TRAINING
    return {name: getattr(spec, name) for name in _EXTERNAL_TRAINING}


def apply_distill_defaults(config: DistillConfig, teacher: FlowModel, sample_count: int) -> DistillConfig:
    """Return `config` with a value for every key.

    A student has its teacher's batch size and learning rate, and sees each trajectory `_EPOCH_COUNT` times. The repeats
    have up to about `_TOTAL_REPEATED_SAMPLE_COUNT` samples in all, at `sample_count` in each.
    """
    training = _get_teacher_training(teacher)
    default_steps = max(min(training["steps"], _MIN_DEFAULT_STEP_COUNT), training["steps"] // _STEP_COUNT_DIVISOR)
    train_steps = config.train_steps or default_steps
    batch_size = config.batch_size or training["batch_size"]
    trajectory_count = min(math.ceil(train_steps * batch_size / _EPOCH_COUNT), _MAX_DEFAULT_TRAJECTORY_COUNT)
    repeat_count = math.ceil(_TOTAL_REPEATED_SAMPLE_COUNT / sample_count)
    return DistillConfig(
        steps=config.steps,
        trajectories=config.trajectories or trajectory_count,
        train_steps=train_steps,
        batch_size=batch_size,
        lr=config.lr or training["lr"],
        repeats=config.repeats or min(max(repeat_count, _MIN_DEFAULT_REPEAT_COUNT), _MAX_DEFAULT_REPEAT_COUNT),
    )


def build_student_task(config: DistillConfig, solver_steps: int, shards: list[SampleTrajectories]) -> TrainStudent:
    """Build the task that trains a student of `solver_steps` steps on `shards`. `config` must have its defaults."""
    teacher_task = shards[0].teacher_task
    teacher = teacher_task.model
    teacher_spec = get_flow_spec(teacher)
    weights = shards[0].weights
    spec = StudentSpec(
        data=teacher_task.evaluation_spec.data,
        flips=False,
        seed=teacher.seed,
        steps=config.train_steps,
        batch_size=config.batch_size,
        lr=config.lr,
        optimiser=_get_teacher_training(teacher)["optimiser"],
        codec=teacher_spec.codec if teacher_spec else None,
        teacher=teacher,
        trajectory_files=[shard.key for shard in shards],
        trajectory_count=shards[-1].groups.stop * GROUP_SIZE,
        solver_steps=solver_steps,
        weight_range=(weights.low, weights.high),
    )
    return TrainStudent(spec, trial=spec.key, trajectory_tasks=shards)
