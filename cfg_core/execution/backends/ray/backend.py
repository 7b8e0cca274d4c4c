"""The driver loop of the Ray backend, which runs training and the other tasks concurrently."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict

import ray

from cfg_core.config.schema import StudyConfig
from cfg_core.errors import WorkError
from cfg_core.execution.backends.ray.capacity import Capacity
from cfg_core.execution.backends.ray.connection import connect_to_ray
from cfg_core.execution.backends.ray.environment import is_ray_initialized, uses_external_cluster
from cfg_core.execution.backends.ray.nodes import NodeMonitor
from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.backends.ray.pool import CpuTaskPool, GpuTaskPool, TaskPool
from cfg_core.execution.backends.ray.pool_worker import WorkerSetup
from cfg_core.execution.batching import build_training_batches
from cfg_core.execution.runtime_config import save_runtime_config
from cfg_core.execution.scheduler import PollCallback, Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.user_code.live import get_live_objects
from cfg_core.user_code.snapshot import Snapshot

_POLL_INTERVAL_SECONDS = 0.2
_CLUSTER_REFRESH_INTERVAL_SECONDS = 2.0
# How long a cluster without an autoscaler may take to recover the nodes that it has lost.
_NODE_RECOVERY_TIMEOUT_SECONDS = 300.0


def run_on_ray(
    config: StudyConfig, scheduler: Scheduler, rounds: Iterable[Sequence[Task]], on_poll: PollCallback, data_key: str
) -> None:
    """Run a study's tasks on the user's Ray cluster, or on a private Ray instance if there is none.

    Args:
        config: The study's config.
        scheduler: Supplies the ready tasks and records their outcomes.
        rounds: An iterable that submits tasks to `scheduler` as it advances. It is advanced when no task is awaited.
        on_poll: Called several times a second, with a status message while resources are unavailable.
        data_key: The key of the cached dataset, which is uploaded to the store if a node lacks it.

    Raises:
        InputError: If the cluster is unreachable or too small, or a node cannot access the output directory.
        WorkError: If the cluster loses required nodes and does not recover them in time.
    """
    is_private = not uses_external_cluster()
    caller_owns_ray = is_ray_initialized()
    with connect_to_ray():
        node_monitor = NodeMonitor(scheduler.store, data_key, is_private)
        driver = _Driver(config, scheduler, iter(rounds), node_monitor, on_poll)
        try:
            driver.run_rounds()
        finally:
            if caller_owns_ray:  # Otherwise the shutdown of Ray ends the remote calls.
                driver.pool.cancel_calls()


class _StudyStoppedError(Exception):
    """Interrupts Ray Tune if the rounds have ended while it trains models that no round has required."""


class _Driver:
    """Passes training tasks to Ray Tune and all others to `pool`, and monitors the cluster's capacity.

    Ray Tune blocks while it trains, and calls `_poll`. Everything else happens there, including the start of a round.
    """

    def __init__(
        self,
        config: StudyConfig,
        scheduler: Scheduler,
        rounds: Iterator[Sequence[Task]],
        node_monitor: NodeMonitor,
        on_poll: PollCallback,
    ) -> None:
        """Allocate the cluster's resources, validate its nodes, save the allocation to the store, and create `pool`."""
        self._scheduler = scheduler
        self._rounds = rounds
        self._node_monitor = node_monitor
        self._on_poll = on_poll

        self._placement = Placement.from_capacity(config, scheduler, node_monitor.get_capacity())
        node_monitor.validate_new_nodes()
        save_runtime_config(config, scheduler.store, **asdict(self._placement))

        live_objects = get_live_objects() or {}
        self._setup = WorkerSetup(
            run_id=uuid.uuid4().hex,
            config=config,
            store=scheduler.store,
            compiled=self._placement.compiled,
            snapshots=tuple(value for value in live_objects.values() if isinstance(value, Snapshot)),
        )
        pool_class = GpuTaskPool if self._placement.gpus else CpuTaskPool
        self.pool: TaskPool = pool_class(scheduler, self._placement, ray.put(self._setup))

        self._training_batches: list[list[Task]] = []  # Those that Ray Tune is running or has queued.
        self._has_ended = False
        self._slot_count = 1
        self._status_message: str | None = None
        self._last_refresh_time = -math.inf
        self._last_sufficient_capacity_time = time.monotonic()

    def run_rounds(self) -> None:
        """Run the tasks of all rounds. Training that started speculatively is interrupted if the rounds end first."""
        self._has_ended = next(self._rounds, None) is None
        with suppress(_StudyStoppedError):
            while not self._has_ended:
                if self._get_ready_training_tasks():
                    self._train_ready_models()
                else:
                    self._poll(_POLL_INTERVAL_SECONDS)

    def _train_ready_models(self) -> None:
        """Run the ready training tasks on Ray Tune, and keep polling until they have ended."""
        # The import is deferred, since Ray Tune takes a second to load.
        from cfg_core.execution.backends.ray.tuning import train_with_tune

        tasks = self._get_ready_training_tasks()
        self._training_batches = build_training_batches(tasks, self._placement.trials_at_once)
        train_with_tune(self._scheduler, self._training_batches, self._placement, self._setup, self._poll)
        self._training_batches = []

    def _get_ready_training_tasks(self) -> list[TrainModel]:
        """Return the pending training tasks that have no pending dependency, including those that are running."""
        return [task for task in self._scheduler.get_ready_tasks() if isinstance(task, TrainModel)]

    def _poll(self, timeout: float = 0) -> None:
        """Finalize the tasks of `pool` that complete within `timeout` seconds, and dispatch those that are ready.

        It also calls `on_poll`, starts the next round if no task is awaited, and periodically refreshes the cluster's
        state.

        Raises:
            _StudyStoppedError: If there is no next round, and only speculative tasks are pending.
        """
        scheduler = self._scheduler
        if time.monotonic() - self._last_refresh_time > _CLUSTER_REFRESH_INTERVAL_SECONDS:
            self._refresh_cluster_state()
            self._last_refresh_time = time.monotonic()

        self._on_poll(self._status_message)
        self.pool.collect_calls(timeout)
        if not scheduler.get_awaited_tasks():
            self._has_ended = next(self._rounds, None) is None
        if self._has_ended and scheduler.pending_tasks:
            raise _StudyStoppedError

        self.pool.dispatch_tasks(self._slot_count, self._count_training_slots())
        if scheduler.expected_tasks and self.pool.can_share_cluster():
            scheduler.submit_expected_tasks()

    def _count_training_slots(self) -> int:
        """Return how many of the slots of `pool` the running and the queued Ray Train runs need.

        While all training is speculative, at least one slot remains for the awaited tasks.
        """
        placement = self._placement
        pending_keys = self._scheduler.pending_tasks.keys()
        batches = self._training_batches or [[task] for task in self._get_ready_training_tasks()]
        unfinished_count = 0
        for batch in batches:
            unfinished_count += any(task.key in pending_keys for task in batch)

        slots_per_run = placement.workers * math.ceil(placement.cpus / placement.task_cpus)
        run_count = min(unfinished_count, placement.trials_at_once)
        if not any(isinstance(task, TrainModel) for task in self._scheduler.get_awaited_tasks()):
            run_count = min(run_count, (self._slot_count - 1) // slots_per_run)
        return run_count * slots_per_run

    def _refresh_cluster_state(self) -> None:
        """Validate new nodes, load newly stored results, and update the worker slot count and the status message.

        Raises:
            InputError: If a new node cannot run cfg-core or cannot access the output directory.
            WorkError: If the cluster has lacked required nodes for too long.
        """
        self._node_monitor.validate_new_nodes()
        self.pool.poll_stored_results()

        capacity = self._node_monitor.get_capacity()
        self._slot_count = max(1, capacity.count_slots(self._placement.task_cpus, self._placement.gpus))
        self._check_capacity(capacity)

    def _check_capacity(self, capacity: Capacity) -> None:
        """Set the status message to the resources being waited for, or clear it if the live nodes have enough.

        Enough is all workers of one trial if a training task is ready, or else one worker for other tasks.

        Raises:
            WorkError: If there is no autoscaler, and the shortage has outlasted `_NODE_RECOVERY_TIMEOUT_SECONDS`.
        """
        placement = self._placement
        is_training = bool(self._get_ready_training_tasks())
        worker_count = placement.workers if is_training else 1
        cpus_per_worker = placement.cpus if is_training else placement.task_cpus
        if capacity.count_slots(cpus_per_worker, placement.gpus, include_autoscaling=False) >= worker_count:
            self._status_message = None
            self._last_sufficient_capacity_time = time.monotonic()
            return

        requirement = f"{worker_count * cpus_per_worker} CPU(s)"
        if placement.gpus:
            requirement += f" and {worker_count * placement.gpus:g} GPU(s)"
        if capacity.autoscaler_limit:
            self._status_message = f"waiting for the autoscaler to provide {requirement}"
            return

        self._status_message = f"waiting for nodes with {requirement}"
        if time.monotonic() - self._last_sufficient_capacity_time > _NODE_RECOVERY_TIMEOUT_SECONDS:
            raise WorkError(
                f"The cluster has only {capacity}, but the pending tasks require {requirement}, and no node has "
                f"provided them within {_NODE_RECOVERY_TIMEOUT_SECONDS:g} seconds. Restore the nodes and run the "
                "command again."
            )
