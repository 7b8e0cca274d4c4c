"""The evaluation task of a distilled student."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.models.students import StudentSpec
from cfg_core.training.precision import get_dtype_name


@dataclass(frozen=True, eq=False)
class StudentEvaluationTask(FlowEvaluationTask):
    """A `FlowEvaluationTask` whose model is a student.

    Attributes:
        training_task: The task that trains the student.
    """

    model: StudentSpec
    training_task: Task = field(kw_only=True)

    @property
    def dependencies(self) -> Sequence[Task]:
        """The dependencies of every evaluation task, and `training_task`."""
        return [*super().dependencies, self.training_task]

    def get_dtype(self, context: TaskContext) -> str | None:
        """Return the name of the dtype that the student computes in on this worker, loading it if needed."""
        return get_dtype_name(context.get_network(self.model))
