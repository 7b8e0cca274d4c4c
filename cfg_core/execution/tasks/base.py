"""The task interfaces that the scheduler and the backends depend on."""

import traceback
from abc import ABC, abstractmethod
from bdb import BdbQuit
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from cfg_core.errors import InputError, WorkError
from cfg_core.execution.tasks.context import TaskContext


class Resources(Enum):
    """The workers that a task requires.

    Attributes:
        DEVICE: One worker, with a GPU if the study uses GPUs.
        TRAINING: `train.workers` workers, which run the task together.
    """

    DEVICE = auto()
    TRAINING = auto()


class Task(ABC):
    """A unit of work that writes files to the store.

    A task is done when all of its `output_files` are stored intact. There is no other state, so any run can
    resume any other.

    Attributes:
        resources: The workers that the task requires.
        trial: The key of the task's trial, or "" if it has none.
        is_chained: Whether a CPU worker runs it directly after its dependencies, so that it waits for no free CPU.
    """

    resources = Resources.DEVICE
    trial = ""
    is_chained = False

    @property
    @abstractmethod
    def output_files(self) -> Sequence[str]:
        """The output files, relative to the store. Each name contains a digest of all inputs that affect the file."""

    @property
    def key(self) -> str:
        """The task's identifier, which is the name of its first output file."""
        return self.output_files[0]

    @property
    def dependencies(self) -> Sequence["Task"]:
        """The tasks whose files this task reads."""
        return ()

    @property
    def batch_key(self) -> str:
        """A key that is equal for tasks which are cheaper to run on one worker, such as those that load one model."""
        return ""

    @property
    def forward_pass_count(self) -> int:
        """The estimated cost, in forward passes of one sample through a network. It is 0 if there is no estimate."""
        return 0

    @abstractmethod
    def run(self, context: TaskContext) -> None:
        """Compute the task's `output_files` and write them to `context.store`."""

    def try_run(self, context: TaskContext) -> str | None:
        """Call `run` and capture its failure. An interrupt, or quitting a debugger, still propagates.

        Returns:
            None on success, the message of a `WorkError` or `InputError`, or the traceback of any other exception.
        """
        try:
            self.run(context)
        except BdbQuit:  # Quitting a debugger must end the study, not only this task.
            raise
        except (WorkError, InputError) as error:
            return str(error)
        except Exception:
            return traceback.format_exc()
        return None


class ShardedTask(Task):
    """A task that a backend may distribute over several workers, as a map step and a reduce step."""

    @property
    @abstractmethod
    def shards(self) -> Sequence[range]:
        """The index ranges that can be computed independently."""

    @abstractmethod
    def run_shard(self, context: TaskContext, shard: range) -> Any:
        """Compute one of `shards`, and return a picklable result for `merge_shards`."""

    @abstractmethod
    def merge_shards(self, context: TaskContext, shard_results: Sequence[Any]) -> None:
        """Write the task's files from `shard_results`, which are in the order of `shards`."""

    def run(self, context: TaskContext) -> None:
        """Run all shards one after another in this process, and merge their results into the task's files."""
        shard_results = [self.run_shard(context, shard) for shard in self.shards]
        self.merge_shards(context, shard_results)
