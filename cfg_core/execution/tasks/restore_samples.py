"""The task that regenerates a damaged file of stored samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.context import TaskContext


@dataclass(frozen=True, eq=False)
class RestoreSamples(Task):
    """Regenerates one shard of samples for an evaluation task whose scores are intact.

    Attributes:
        task: The evaluation task.
        shard: The rows of the damaged file.
    """

    task: EvaluationTask
    shard: range

    @property
    def output_files(self) -> Sequence[str]:
        """The file in which `sample.keep` saves the samples of `shard`."""
        return [self.task.get_samples_file(self.shard)]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The dependencies of `task`, but not `task` itself."""
        return self.task.dependencies

    def run(self, context: TaskContext) -> None:
        """Run `shard` of `task` again, which stores its samples if `sample.keep` is set. No score is rewritten."""
        self.task.run_shard(context, self.shard)
