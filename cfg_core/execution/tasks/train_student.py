"""The task that trains a student on its teacher's trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.sample_trajectories import SampleTrajectories
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.specs import FlowSpec
from cfg_core.models.students import StudentSpec
from cfg_core.storage.dataset_transfer import fetch_dataset
from cfg_core.training.distillation import build_student_trainer
from cfg_core.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class TrainStudent(TrainModel):
    """Trains a student, starting from its latest snapshot or else from its teacher's weights.

    Attributes:
        trajectory_tasks: The tasks that write `spec.trajectory_files`.
    """

    spec: StudentSpec
    trajectory_tasks: Sequence[SampleTrajectories] = ()

    @property
    def dependencies(self) -> Sequence[Task]:
        """The tasks that sample the trajectories, and those that train the teacher."""
        return [*self.trajectory_tasks, *self.trajectory_tasks[0].dependencies]

    def _build_trainer(self, context: TaskContext) -> Trainer:
        """Return the student's trainer at step 0."""
        spec = self.spec
        teacher_state = None
        if isinstance(spec.teacher, FlowSpec):
            teacher_state = context.get_network(spec.teacher, exact=True).state_dict()
        dataset = fetch_dataset(context.store, spec.data.key)
        return build_student_trainer(spec, dataset, context.store, context.worker, teacher_state)
