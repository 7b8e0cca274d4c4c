"""The dispatcher of all tasks except training: to Ray tasks on CPUs, and to persistent actors on GPUs."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle

from cfg_core.execution.backends.ray.gpu_actor_pool import GpuActorPool, discard_result
from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.backends.ray.pool_worker import merge_shards, run_shards, run_tasks
from cfg_core.execution.batching import build_batches
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.base import Resources, ShardedTask, Task

# How often a task is retried after its worker or its node has died.
_MAX_RETRY_COUNT = 5
# Ray retries its tasks after these errors, but not actor calls, so the pool retries those.
_WORKER_DEATH_ERRORS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
_CALLS_PER_CPU_SLOT = 2
# Replacing a GPU actor costs about this long, to import torch and to compile its networks.
_IDLE_TIMEOUT_SECONDS = 60.0


class TaskPool(ABC):
    """Submits the ready tasks other than training as remote calls, and finalizes them when the calls complete."""

    def __init__(self, scheduler: Scheduler, setup_ref: ObjectRef) -> None:
        """Create the pool. `setup_ref` refers to the `WorkerSetup` that every remote call receives."""
        self._scheduler = scheduler
        self._setup_ref = setup_ref
        self._tasks_by_call: dict[ObjectRef, Sequence[Task]] = {}

    @abstractmethod
    def dispatch_tasks(self, slot_count: int, training_slot_count: int) -> None:
        """Submit ready tasks until no worker is free. The remaining tasks stay pending for a later call.

        Args:
            slot_count: The number of workers that the cluster can run concurrently.
            training_slot_count: How many of those the running and the queued Ray Train runs need.
        """

    @abstractmethod
    def can_share_cluster(self) -> bool:
        """Return True if training can start without leaving the awaited tasks with no worker."""

    @abstractmethod
    def cancel_calls(self) -> None:
        """Cancel all running calls, and release their resources."""

    @abstractmethod
    def _collect_call(self, call: ObjectRef) -> None:
        """Remove the completed `call` from the running ones, and finalize the tasks that it ends."""

    @property
    def _startup_calls(self) -> list[ObjectRef]:
        """The calls that complete when a starting worker is ready."""
        return []

    def collect_calls(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a call to complete or a worker to start, and collect the completed calls."""
        outstanding_calls = [*self._tasks_by_call, *self._startup_calls]
        if outstanding_calls and timeout:
            ray.wait(outstanding_calls, timeout=timeout, fetch_local=False)

        if self._tasks_by_call:
            completed_calls, _ = ray.wait(list(self._tasks_by_call), num_returns=len(self._tasks_by_call), timeout=0)
            for call in completed_calls:
                self._collect_call(call)

    def poll_stored_results(self) -> None:
        """Load the records that running calls have stored so far, so that progress is visible before they complete."""
        for tasks in self._tasks_by_call.values():
            for task in tasks:
                self._scheduler.load_records([task])
                if not self._scheduler.is_done(task):
                    break  # A call runs its tasks in order.

    def _exclude_running_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Return those of `tasks` that are not training tasks and have no running call."""
        running_keys = {task.key for task in chain.from_iterable(self._tasks_by_call.values())}
        return [task for task in tasks if task.resources is not Resources.TRAINING and task.key not in running_keys]


class CpuTaskPool(TaskPool):
    """Submits each batch, or each shard of a task that has several, as a Ray task. Ray queues them for free CPUs."""

    def __init__(self, scheduler: Scheduler, placement: Placement, setup_ref: ObjectRef) -> None:
        super().__init__(scheduler, setup_ref)
        self._shard_calls: dict[ObjectRef, list[ObjectRef]] = {}  # By the call that merges their results.
        self._get_remote_function = cache(ray.remote(max_retries=_MAX_RETRY_COUNT, num_cpus=placement.task_cpus))

    def dispatch_tasks(self, slot_count: int, training_slot_count: int) -> None:
        """Submit batches until `_CALLS_PER_CPU_SLOT` calls for each slot are outstanding."""
        max_call_count = _CALLS_PER_CPU_SLOT * slot_count
        if len(self._tasks_by_call) >= max_call_count:
            return

        batches = deque(build_batches(self._exclude_running_tasks(self._scheduler.get_ready_tasks()), max_call_count))
        while batches and len(self._tasks_by_call) < max_call_count:
            batch = batches.popleft()
            task = batch[0]
            if not isinstance(task, ShardedTask) or len(task.shards) == 1:
                batch += self._scheduler.get_chained_tasks(batch)
                self._tasks_by_call[self._submit_call(run_tasks, batch)] = batch
                continue

            if len(batch) > 1:
                batches.appendleft(batch[1:])
            shard_calls = [self._submit_call(run_shards, task, [shard]) for shard in task.shards]
            merge_call = self._submit_call(merge_shards, task, *shard_calls)
            self._shard_calls[merge_call] = shard_calls
            self._tasks_by_call[merge_call] = [task]

    def can_share_cluster(self) -> bool:
        """Return True if every awaited task is submitted. A later one could queue until the training has ended."""
        return not self._exclude_running_tasks(self._scheduler.get_awaited_tasks())

    def cancel_calls(self) -> None:
        """Cancel all running calls."""
        for call in chain(self._tasks_by_call, *self._shard_calls.values()):
            ray.cancel(call)  # With force=True, the driver can crash if the call completes at the same time.

    def _submit_call(self, function: Callable[..., Any], *arguments: Any) -> ObjectRef:
        """Submit `function(setup, *arguments)` as a Ray task."""
        return self._get_remote_function(function).remote(self._setup_ref, *arguments)

    def _collect_call(self, call: ObjectRef) -> None:
        """Finalize the tasks of the completed `call`."""
        tasks = self._tasks_by_call.pop(call)
        self._shard_calls.pop(call, None)
        errors_by_key, _ = _get_call_errors(call, tasks)
        for task in tasks:
            self._scheduler.finalize_task(task.key, errors_by_key.get(task.key))


@dataclass(eq=False)
class _SplitTask:
    """A task whose shards run in several calls.

    Attributes:
        task: The task.
        unassigned_shards: The shards that no call has received, in order.
        result_refs: The results of the shard calls, in the order of their shards.
        running_calls: The shard calls that have not completed.
    """

    task: ShardedTask
    unassigned_shards: list[range]
    result_refs: list[ObjectRef] = field(default_factory=list)
    running_calls: set[ObjectRef] = field(default_factory=set)

    @property
    def is_dispatchable(self) -> bool:
        """Whether it has shards to assign, or all of its shards have completed and are to be merged."""
        return bool(self.unassigned_shards) or not self.running_calls


class GpuTaskPool(TaskPool):
    """Submits one call at a time to each GPU actor, so that whichever actor is idle takes the next shards."""

    def __init__(self, scheduler: Scheduler, placement: Placement, setup_ref: ObjectRef) -> None:
        super().__init__(scheduler, setup_ref)
        self._actors = GpuActorPool(placement.task_cpus, placement.gpus)
        self._split_tasks: dict[str, _SplitTask] = {}  # By task key, until the merge is submitted or a shard fails.
        self._split_tasks_by_call: dict[ObjectRef, _SplitTask] = {}
        self._actor_death_counts = Counter[str]()  # By task key.
        self._last_work_time = time.monotonic()

    @property
    def _startup_calls(self) -> list[ObjectRef]:
        return self._actors.startup_calls

    def dispatch_tasks(self, slot_count: int, training_slot_count: int) -> None:
        """Resize the actor pool within the slots that training does not need, and give each idle actor a call.

        A call has at most 1 / `slot_count` of the unassigned shards. Calls therefore shrink towards the end of a
        round, and the GPUs finish together (guided self-scheduling, Polychronopoulos and Kuck 1987).
        """
        ready_tasks = self._exclude_running_tasks(self._scheduler.get_ready_tasks())
        tasks = [task for task in ready_tasks if task.key not in self._split_tasks]
        split_tasks = deque(split for split in self._split_tasks.values() if split.is_dispatchable)
        # A merge counts as one shard.
        shard_count = sum(map(_count_shards, tasks)) + sum(len(split.unassigned_shards) or 1 for split in split_tasks)

        self._actors.resize(self._actors.busy_count + shard_count, max_count=slot_count - training_slot_count)
        if not shard_count:
            if time.monotonic() - self._last_work_time > _IDLE_TIMEOUT_SECONDS:
                self._actors.kill_unused_actors()
            return
        self._last_work_time = time.monotonic()

        max_shard_count = math.ceil(shard_count / slot_count)
        batches = deque(build_batches(tasks, slot_count))
        while self._actors.idle_actors and (split_tasks or batches):
            if split_tasks:
                self._submit_split_task(split_tasks[0], max_shard_count)
                if not split_tasks[0].unassigned_shards:
                    split_tasks.popleft()
                continue

            batch = batches.popleft()
            task = batch[0]
            task_count = max(1, max_shard_count // _count_shards(task))
            if len(batch) > task_count:
                batches.appendleft(batch[task_count:])
            if isinstance(task, ShardedTask) and len(task.shards) > max_shard_count:
                self._split_tasks[task.key] = _SplitTask(task, list(task.shards))
                split_tasks.append(self._split_tasks[task.key])
            else:
                self._submit_call(batch[:task_count], run_tasks, batch[:task_count])

    def can_share_cluster(self) -> bool:
        """Return True, since an actor keeps its GPU from one awaited task to the next."""
        return True

    def cancel_calls(self) -> None:
        """Kill all actors, which ends their calls."""
        self._actors.kill_all_actors()

    def _submit_split_task(self, split: _SplitTask, max_shard_count: int) -> None:
        """Submit up to `max_shard_count` unassigned shards of `split`, or their merge if all have completed."""
        task = split.task
        if not split.unassigned_shards:
            del self._split_tasks[task.key]
            self._submit_call([task], merge_shards, task, *split.result_refs)
            return

        shards = split.unassigned_shards[:max_shard_count]
        del split.unassigned_shards[:max_shard_count]
        actor = self._actors.idle_actors.pop()
        result_ref = actor.call.remote(run_shards, self._setup_ref, task, shards)
        split.result_refs.append(result_ref)

        # This call passes on an error without transferring the shards' features to the driver.
        call = actor.call.remote(discard_result, result_ref)
        self._register_call(actor, call, [task])
        self._split_tasks_by_call[call] = split
        split.running_calls.add(call)

    def _submit_call(self, tasks: Sequence[Task], function: Callable[..., Any], *arguments: Any) -> None:
        """Submit `function(setup, *arguments)`, which ends `tasks`, to an idle actor."""
        actor = self._actors.idle_actors.pop()
        self._register_call(actor, actor.call.remote(function, self._setup_ref, *arguments), tasks)

    def _register_call(self, actor: ActorHandle, call: ObjectRef, tasks: Sequence[Task]) -> None:
        """Record that `actor` works on `tasks` until `call` completes."""
        self._actors.mark_busy(actor, call)
        self._tasks_by_call[call] = tasks

    def _collect_call(self, call: ObjectRef) -> None:
        """Release the actor of the completed `call`, and finalize its tasks unless it ran some shards without error.

        If the actor died, the tasks stay pending instead, for up to `_MAX_RETRY_COUNT` retries each.
        """
        tasks = self._tasks_by_call.pop(call)
        errors_by_key, has_actor_died = _get_call_errors(call, tasks)
        is_successful = not any(errors_by_key.values())
        self._actors.release_actor(call, is_healthy=is_successful)  # A GPU error may leave the process unusable.
        if has_actor_died:
            # Idle actors of the same node may be dead too, and each would use up one of a task's retries.
            self._actors.kill_unused_actors()

        split = self._split_tasks_by_call.pop(call, None)
        if split:
            split.running_calls.remove(call)
            if is_successful or self._split_tasks.get(split.task.key) is not split:
                return  # In the second case, another of its calls has already failed.
            del self._split_tasks[split.task.key]

        for task in tasks:
            if has_actor_died:
                self._actor_death_counts[task.key] += 1
                if self._actor_death_counts[task.key] <= _MAX_RETRY_COUNT:
                    continue
            self._scheduler.finalize_task(task.key, errors_by_key.get(task.key))


def _get_call_errors(call: ObjectRef, tasks: Sequence[Task]) -> tuple[dict[str, str | None], bool]:
    """Return the error of each of the `tasks` of the completed `call` by key, and whether its worker died."""
    try:
        return ray.get(call) or {}, False
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        return {task.key: str(error) for task in tasks}, isinstance(cause, _WORKER_DEATH_ERRORS)


def _count_shards(task: Task) -> int:
    """Return the number of shards of `task`, or 1 if it is not a `ShardedTask`."""
    return len(task.shards) if isinstance(task, ShardedTask) else 1
