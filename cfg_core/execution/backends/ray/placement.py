"""The allocation of a cluster's CPUs and GPUs to a study's workers."""

from dataclasses import dataclass
from typing import Self

from cfg_core.config.schema import StudyConfig, TrainConfig
from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.capacity import UNKNOWN_AUTOSCALER_LIMIT, Capacity
from cfg_core.execution.batching import count_concurrent_batches
from cfg_core.execution.runtime_config import load_runtime_config, should_compile
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.base import ShardedTask
from cfg_core.execution.tasks.train_model import TrainModel

# These limits apply unless `train.cpus` is set.
_MAX_CPUS_PER_CPU_WORKER = 8
_MAX_CPUS_PER_GPU_WORKER = 2


@dataclass(frozen=True)
class Placement:
    """The resources of a study's workers. The field names are the keys of placement.json.

    Attributes:
        workers: The number of data-parallel workers of each model.
        cpus: The CPUs of each training worker.
        gpus: The fraction of one GPU that each training or evaluation worker reserves.
        trials_at_once: The maximum number of concurrent Ray Tune trials, each of which trains one batch of models.
        task_cpus: The CPUs of each worker that runs other tasks than training.
        compiled: Whether the workers use torch.compile.
    """

    workers: int
    cpus: int
    gpus: float
    trials_at_once: int
    task_cpus: int
    compiled: bool

    @classmethod
    def from_capacity(cls, config: StudyConfig, scheduler: Scheduler, capacity: Capacity) -> Self:
        """Allocate `capacity` to the tasks of `scheduler`, and choose the values that `config.train` leaves unset.

        Raises:
            InputError: If the requested workers do not fit, or `train.gpus` is unset and cannot be inferred.
        """
        train = config.train
        gpus = _resolve_gpus_per_worker(train, capacity)
        will_train = TrainModel not in scheduler.skipped_types and scheduler.get_unfinished_tasks(TrainModel)
        _validate_capacity(capacity, worker_count=train.workers if will_train else 1, cpus=train.cpus, gpus=gpus)
        slot_count = capacity.count_slots(1, gpus)

        tasks = scheduler.registered_tasks.values()
        batch_count = max(1, count_concurrent_batches(task for task in tasks if isinstance(task, TrainModel)))
        shard_count = sum(len(task.shards) for task in tasks if isinstance(task, ShardedTask))
        runtime_config = load_runtime_config(config, scheduler.store)

        cpus = train.cpus or _choose_cpus_per_worker(
            capacity,
            gpus,
            target_worker_count=min(batch_count * train.workers, slot_count),
            min_worker_count=train.workers,
            stored_cpus=runtime_config.get("cpus"),
        )
        task_cpus = train.cpus or _choose_cpus_per_worker(
            capacity,
            gpus,
            # A joint search has registered no evaluation task yet, and will submit many.
            target_worker_count=min(shard_count, slot_count) if shard_count else slot_count,
            min_worker_count=1,
            stored_cpus=runtime_config.get("task_cpus"),
        )

        trial_slot_count = capacity.count_slots(cpus, gpus) // train.workers
        sweep = config.sweep
        if sweep.trials or sweep.max_seed_count:  # Later rounds add trials and seeds, so this is an upper bound.
            batch_count = (sweep.trials or batch_count) * (sweep.max_seed_count or len(sweep.initial_seeds))
        return cls(
            workers=train.workers,
            cpus=cpus,
            gpus=gpus,
            trials_at_once=max(1, min(batch_count, trial_slot_count)),
            task_cpus=task_cpus,
            compiled=should_compile(config, scheduler, worker_count=slot_count, on_gpus=bool(gpus)),
        )

    @property
    def worker_resources(self) -> dict[str, float]:
        """The Ray resources of one training worker."""
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def __str__(self) -> str:
        """Format the training resources, such as "2 trial(s) at once, each on 1 worker(s) of 4 CPU(s)"."""
        resources = f"{self.cpus} CPU(s)"
        if self.gpus:
            resources += f" and {self.gpus:g} GPU"
        return f"{self.trials_at_once} trial(s) at once, each on {self.workers} worker(s) of {resources}"


def _resolve_gpus_per_worker(train_config: TrainConfig, capacity: Capacity) -> float:
    """Return `train.gpus`, which defaults to 1 if the cluster can provide a GPU and to 0 otherwise.

    Raises:
        InputError: If it is unset, no live node has a GPU, and the autoscaler's limits are unknown.
    """
    if train_config.gpus is not None:
        return train_config.gpus
    if capacity.autoscaler_limit is UNKNOWN_AUTOSCALER_LIMIT and not any(node.gpus for node in capacity.nodes):
        raise InputError(
            "train.gpus is not set, and the cluster's autoscaler does not report whether it can add GPUs. "
            "Set train.gpus=1 or train.gpus=0."
        )
    return 1.0 if capacity.max_resources.gpus else 0.0


def _validate_capacity(capacity: Capacity, worker_count: int, cpus: int | None, gpus: float) -> None:
    """Raise an `InputError` unless `worker_count` workers fit, each with `cpus` (1 if None) and `gpus`."""
    slot_count = capacity.count_slots(1, gpus)
    if slot_count == 0 and gpus:
        raise InputError(
            f"train.gpus: a worker with 1 CPU and {gpus:g} GPU does not fit in the available {capacity}. "
            "Add a node with both, or set train.gpus=0."
        )
    if slot_count == 0:
        raise InputError(f"train.workers: no worker fits in the available {capacity}. Add a node with a CPU.")
    if slot_count < worker_count:
        raise InputError(
            f"train.workers: {worker_count} workers do not fit in the available {capacity}. "
            f"Set train.workers to at most {slot_count}."
        )
    if cpus and capacity.count_slots(cpus, gpus) < worker_count:
        raise InputError(
            f"train.cpus: {worker_count} × {cpus} CPUs do not fit in the available {capacity}. "
            "Reduce train.cpus or train.workers."
        )


def _choose_cpus_per_worker(
    capacity: Capacity, gpus: float, target_worker_count: int, min_worker_count: int, stored_cpus: int | None
) -> int:
    """Return the largest CPU count at which `target_worker_count` workers fit on the live nodes, or else 1.

    The count is at most 8, or at most 2 if `gpus`, the GPU fraction of each worker, is positive. An earlier run's
    `stored_cpus` takes precedence if `min_worker_count` workers fit with it, since the thread count affects rounding.
    """
    if stored_cpus and capacity.count_slots(stored_cpus, gpus, include_autoscaling=False) >= min_worker_count:
        return stored_cpus

    max_cpus = _MAX_CPUS_PER_GPU_WORKER if gpus else _MAX_CPUS_PER_CPU_WORKER
    for cpus in range(max_cpus, 1, -1):
        if capacity.count_slots(cpus, gpus, include_autoscaling=False) >= target_worker_count:
            return cpus
    return 1
