"""The scheduler, which tracks the task graph of a study: which tasks are done, pending, ready or failed."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cfg_core.errors import WorkError
from cfg_core.execution.tasks.base import Task
from cfg_core.storage.integrity import find_damaged_file
from cfg_core.storage.store import Record, Store
from cfg_core.utils.paths import redact_credentials

ERROR_LOG = "errors.log"
_MAX_SUMMARY_LENGTH = 300
_DISK_FULL_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT)

# A backend calls this often while it runs, with a status message if it is waiting for resources, or else with None.
PollCallback = Callable[[str | None], None]


class TaskCounts(NamedTuple):
    """The number of tasks that are `done`, out of a `total`."""

    done: int
    total: int


class Scheduler:
    """Resolves the dependencies of submitted tasks, and records their outcomes. A backend runs the tasks.

    A task is done if its files are intact in the store, so results of earlier runs are reused.

    Attributes:
        store: The study's output directory.
        skipped_types: Tasks of these types never run, and neither do their dependents.
        registered_tasks: All known tasks of the study by key, whether or not they are done.
        pending_tasks: The submitted tasks that are waiting or running, by key, in topological order.
        expected_tasks: Tasks that a later batch submits unless the study stops. A backend may start them early.
        records: The records of the intact output files, by file name.
        failures: A one-line error message for each task that failed in this run, by key.
        progress_fractions: The completed fraction of each running task, by key.
        logged_errors: The distinct tracebacks that have been written to `ERROR_LOG`.
    """

    def __init__(self, store: Store, skipped_types: tuple[type[Task], ...] = ()) -> None:
        self.store = store
        self.skipped_types = skipped_types
        self.registered_tasks: dict[str, Task] = {}
        self.pending_tasks: dict[str, Task] = {}
        self.expected_tasks: Sequence[Task] = ()
        self.records: dict[str, Record] = {}
        self.failures: dict[str, str] = {}
        self.progress_fractions: dict[str, float] = {}
        self.logged_errors: list[str] = []
        self._dependency_keys: dict[str, set[str]] = {}  # The dependencies that were pending at each task's submission.
        self._speculative_keys: set[str] = set()  # The expected tasks that are pending before a batch requires them.
        self._damage_retries: set[tuple[str, str]] = set()  # Pairs of a task key and a damaged file that it read.

    def register_tasks(self, tasks: Iterable[Task]) -> None:
        """Add `tasks` to the study and load their stored records, without submitting them."""
        new_tasks = {task.key: task for task in tasks if task.key not in self.registered_tasks}
        self.registered_tasks |= new_tasks
        self.load_records(new_tasks.values())

    def load_records(self, tasks: Iterable[Task]) -> None:
        """Add to `records` the metadata of the intact output files of `tasks`. Loaded records are not reread."""
        names: list[str] = []
        for task in tasks:
            names += [name for name in task.output_files if name not in self.records]
        self.records |= self.store.read_records(names)

    def reload_records(self) -> None:
        """Reread `records`, dropping those of missing or damaged files. Call it after a task that may delete files."""
        self.records = self.store.read_records(self.records)

    def is_done(self, task: Task) -> bool:
        """Return True if all output files of `task` are in `records`."""
        return all(name in self.records for name in task.output_files)

    def submit_tasks(self, tasks: Sequence[Task]) -> None:
        """Add `tasks` and their transitive dependencies to `pending_tasks`, except for those that are done.

        The tasks are also registered. One that has failed or is skipped, or depends on such a task, is not added.
        """
        self.register_tasks(tasks)
        for task in tasks:
            self._enqueue_task(task.key)

    def submit_expected_tasks(self) -> None:
        """Move `expected_tasks` to `pending_tasks`. They are not awaited until a later `submit_tasks` requires them."""
        awaited_keys = {task.key for task in self.get_awaited_tasks()}
        self.submit_tasks(self.expected_tasks)
        self.expected_tasks = ()
        self._speculative_keys = self.pending_tasks.keys() - awaited_keys

    def get_awaited_tasks(self) -> list[Task]:
        """Return the pending tasks that must end before the next batch: all but those of `submit_expected_tasks`."""
        return [task for key, task in self.pending_tasks.items() if key not in self._speculative_keys]

    def _enqueue_task(self, key: str) -> bool:
        """Add the registered task `key` to `pending_tasks`, after recursively adding its unfinished dependencies.

        Returns:
            True if the task is now pending or is already done. False if it or a dependency has failed or is skipped.
        """
        task = self.registered_tasks[key]
        self._speculative_keys.discard(key)
        if self.is_done(task) or key in self.pending_tasks:
            return True
        if key in self.failures or isinstance(task, self.skipped_types):
            return False

        dependencies = task.dependencies
        self.register_tasks(dependencies)
        if not all(self._enqueue_task(dependency.key) for dependency in dependencies):
            return False

        self._dependency_keys[key] = {
            dependency.key for dependency in dependencies if dependency.key in self.pending_tasks
        }
        self.pending_tasks[key] = task
        return True

    def get_ready_tasks(self) -> list[Task]:
        """Return the pending tasks that have no pending dependency, including those that are running."""
        pending_keys = self.pending_tasks.keys()
        return [task for key, task in self.pending_tasks.items() if pending_keys.isdisjoint(self._dependency_keys[key])]

    def get_chained_tasks(self, batch: Sequence[Task]) -> list[Task]:
        """Return the pending tasks with `is_chained` that are not ready, but would be after the tasks of `batch`."""
        batch_keys = {task.key for task in batch}
        chained_tasks = []
        for key, task in self.pending_tasks.items():
            if task.is_chained:
                pending_dependency_keys = self.pending_tasks.keys() & self._dependency_keys[key]
                if pending_dependency_keys and pending_dependency_keys <= batch_keys:
                    chained_tasks.append(task)
        return chained_tasks

    def update_progress(self, keys: Sequence[str], completed_count: int, total_count: int) -> None:
        """Record that the tasks `keys` have completed `completed_count` of `total_count` steps or rows."""
        self.progress_fractions |= dict.fromkeys(keys, completed_count / total_count)

    def finalize_task(self, key: str, error: str | None) -> None:
        """Remove task `key` from `pending_tasks`. If an output file is missing, fail it and cancel its dependents.

        The stored files decide the outcome, whatever `error` is. A task that failed on a damaged input file is enqueued
        again instead, once for each file. A failure is recorded in `failures`, and its traceback in `ERROR_LOG`.

        Args:
            key: The task's key. Nothing happens if the task is not pending.
            error: The task's error message or traceback, if it raised an exception.

        Raises:
            WorkError: If the task failed because a disk is full, which would make other tasks fail too.
        """
        task = self.pending_tasks.pop(key, None)
        if task is None:
            return
        self.load_records([task])
        if self.is_done(task):
            return

        error = redact_credentials(error or f"the worker finished, but its output file {key} is not in {self.store}")
        if any(os.strerror(code) in error for code in _DISK_FULL_ERROR_CODES):
            raise WorkError("A disk is full. Free some space and run the command again.")
        if self._retry_after_damage(key, error):
            return

        self.failures[key] = _summarize_traceback(error)
        self._cancel_dependents(key)
        if "Traceback" in error and error not in self.logged_errors:
            self.logged_errors.append(error)
            self.store.write(ERROR_LOG, "\n\n".join(self.logged_errors))

    def _retry_after_damage(self, key: str, error: str) -> bool:
        """If task `key` failed on a damaged file, enqueue it again, after the task that writes that file.

        Returns:
            Whether it is pending. A task is retried once for each file, so a faulty disk cannot cause an endless loop.
        """
        name = find_damaged_file(error)
        if name is None or (key, name) in self._damage_retries:
            return False

        self._damage_retries.add((key, name))
        self.store.invalidate_verification(name)
        if self.store.read_record(name) is None:  # Another task may have rewritten the file since the failure.
            self.records.pop(name, None)
        return self._enqueue_task(key)

    def _cancel_dependents(self, key: str) -> None:
        """Remove from `pending_tasks` all transitive dependents of task `key`, without recording them as failures."""
        dependent_keys = [other_key for other_key in self.pending_tasks if key in self._dependency_keys[other_key]]
        for dependent_key in dependent_keys:
            if self.pending_tasks.pop(dependent_key, None):
                self._cancel_dependents(dependent_key)

    def get_unfinished_tasks(self, task_type: type) -> list[Any]:
        """Return the registered instances of `task_type` that are neither done nor failed."""
        return [
            task
            for key, task in self.registered_tasks.items()
            if isinstance(task, task_type) and key not in self.failures and not self.is_done(task)
        ]

    def count_tasks(self, task_type: type) -> TaskCounts:
        """Count the registered instances of `task_type`, and those of them that are done."""
        tasks = [task for task in self.registered_tasks.values() if isinstance(task, task_type)]
        return TaskCounts(done=sum(map(self.is_done, tasks)), total=len(tasks))

    def count_remaining_forward_passes(self, task_type: type) -> float:
        """Estimate the forward passes that the unfinished instances of `task_type` still require."""
        return sum(
            task.forward_pass_count * (1 - self.progress_fractions.get(task.key, 0))
            for task in self.get_unfinished_tasks(task_type)
        )


def _summarize_traceback(error: str) -> str:
    """Return the last exception line of `error`, or else its first line, truncated and without a final period."""
    exception_lines = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", error, re.MULTILINE)
    summary = exception_lines[-1] if exception_lines else error.strip().partition("\n")[0]
    return summary[:_MAX_SUMMARY_LENGTH].rstrip(". ")
