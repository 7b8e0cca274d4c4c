"""The launch of Ray Tune, which runs the trials of one round concurrently, each as a Ray Train run."""

import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup

from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.backends.ray.pool_worker import WorkerSetup
from cfg_core.execution.backends.ray.trainer import launch_ray_train
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.storage.store import Record
from cfg_core.training.trainer import find_latest_snapshot

# A trial actor only coordinates its workers, so it reserves none of the CPUs that they need.
_TRIAL_ACTOR_RESOURCES = {"memory": 2**20}
# The time that a Ray Train run takes to exit after its trial actor. Until then it may reserve resources again.
_SHUTDOWN_GRACE_SECONDS = 1.0


def train_with_tune(
    scheduler: Scheduler, batches: list[list[Task]], placement: Placement, setup: WorkerSetup, poll: Callable[[], None]
) -> None:
    """Run the training `batches` as Ray Tune trials, and block until all of their tasks are finalized.

    Args:
        scheduler: Receives the progress and the outcome of each task.
        batches: Training tasks that are ready. Each batch is one Ray Tune trial, and they start in this order.
        placement: The resources of each trial, and the number of concurrent trials.
        setup: The config and the store for the workers.
        poll: Called several times a second, so that the driver can dispatch other tasks during training.
    """
    tasks = list(chain.from_iterable(batches))
    for task in tasks:
        if isinstance(task, TrainModel):
            # The lookup logs damaged snapshots. It is repeated in the driver, since the workers' logs are hidden.
            find_latest_snapshot(scheduler.store, task.spec)

    # Ray Tune logs its configs, and the store may hold credentials, so the configs contain only references.
    argument_refs = [ray.put((setup, placement.cpus, batch)) for batch in batches]
    trial_configs = []
    for index, (batch, ref) in enumerate(zip(batches, argument_refs, strict=True)):
        trial_count = len({task.trial for task in batch})
        trial_configs.append({"index": index, "trial_count": trial_count, "arguments_ref": ray.cloudpickle.dumps(ref)})
    callback = _SchedulerCallback(scheduler, batches, placement.worker_resources, poll)

    with tempfile.TemporaryDirectory(prefix="cfg-core-", ignore_cleanup_errors=True) as storage_path:
        tuner = _build_tuner(trial_configs, placement, callback, storage_path)
        sigusr1_handler = signal.getsignal(signal.SIGUSR1)
        try:
            tuner.fit()
        except BaseException:
            callback.release_all_resources()  # If the caller owns Ray, the reservations would outlive the study.
            raise
        finally:
            if signal.getsignal(signal.SIGUSR1) != sigusr1_handler:  # Ray Tune does not restore the handler.
                signal.signal(signal.SIGUSR1, sigusr1_handler)

    # This affects only the tasks that no trial has finalized.
    for task in tasks:
        scheduler.finalize_task(task.key, "Ray Tune exited before the trial completed")


def _build_tuner(
    trial_configs: list[Record], placement: Placement, callback: tune.Callback, storage_path: str
) -> tune.Tuner:
    """Build a tuner that calls `launch_ray_train` once for each of `trial_configs`, in actors on the driver's node."""
    driver_node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    resources = tune.PlacementGroupFactory([_TRIAL_ACTOR_RESOURCES], bundle_label_selector=[driver_node_selector])
    return tune.Tuner(
        tune.with_resources(launch_ray_train, resources),
        param_space={
            "trial": tune.grid_search(trial_configs),
            "worker_count": placement.workers,
            "worker_resources": placement.worker_resources,
            "storage_path": storage_path,
        },
        tune_config=tune.TuneConfig(
            max_concurrent_trials=placement.trials_at_once,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(name="sweep", storage_path=storage_path, verbose=0, callbacks=[callback]),
    )


class _SchedulerCallback(tune.Callback):
    """Forwards the trials' reports to the scheduler, polls the driver, and removes leaked placement groups."""

    def __init__(
        self,
        scheduler: Scheduler,
        batches: list[list[Task]],
        worker_resources: dict[str, float],
        poll: Callable[[], None],
    ) -> None:
        """Create the callback, and record the existing placement groups, which it never removes.

        Args:
            scheduler: Receives the progress and the outcome of each task.
            batches: The tasks of each trial, by the trial's index.
            worker_resources: The Ray resources of one training worker, which identify the workers' placement groups.
            poll: Called after each iteration of Ray Tune's event loop.
        """
        self._scheduler = scheduler
        self._batches = batches
        self._worker_resources = worker_resources
        self._poll = poll
        self._preexisting_group_ids = set(ray.util.placement_group_table())
        self._group_ids_by_trial: dict[Any, str] = {}  # The placement group of each running trial's workers.

    def __getstate__(self) -> dict[str, Any]:
        """Return an empty state, since Ray Tune pickles its callbacks and this one references the whole driver."""
        return {}

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """Poll the driver after each iteration of Ray Tune's event loop, so that other tasks run during training."""
        self._poll()

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Record, **info: Any) -> None:
        """Record the placement group that a worker reports, or pass a task's progress or outcome to the scheduler."""
        if "placement_group" in result:
            self._group_ids_by_trial[trial] = result["placement_group"]
        elif "progress" in result:
            self._scheduler.update_progress(*result["progress"])
        elif "outcomes" in result:
            for key, failure in result["outcomes"]:
                self._scheduler.finalize_task(key, failure)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Finalize the still pending tasks of `trial`, with the Ray Train error that it last reported, if any."""
        self._finalize_trial(trial, trial.last_result.get("error"))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Finalize the pending tasks of `trial`, whose actor has died, and remove its workers' placement group."""
        self._finalize_trial(trial, "the Ray Tune trial actor died")
        self._release_worker_resources()

    def release_all_resources(self) -> None:
        """Remove the placement groups of all trials, which kills their actors and workers."""
        self._group_ids_by_trial.clear()
        self._remove_unused_placement_groups(_TRIAL_ACTOR_RESOURCES)
        self._release_worker_resources()

    def _finalize_trial(self, trial: Any, error: str | None) -> None:
        """Finalize the pending tasks of the ended `trial`. Those without stored output files fail with `error`.

        The trial's placement group is no longer protected from removal afterwards.
        """
        self._group_ids_by_trial.pop(trial, None)
        for task in self._batches[trial.config["trial"]["index"]]:
            self._scheduler.finalize_task(task.key, error)

    def _release_worker_resources(self) -> None:
        """Sleep `_SHUTDOWN_GRACE_SECONDS` for dead Ray Train runs to exit, and remove their leaked placement groups.

        A run that is starting has not reported its group and loses it too, but then requests a new one.
        """
        time.sleep(_SHUTDOWN_GRACE_SECONDS)
        self._remove_unused_placement_groups(self._worker_resources)

    def _remove_unused_placement_groups(self, bundle: Mapping[str, float]) -> None:
        """Remove the Ray placement groups whose first bundle has the resources `bundle`, such as {"CPU": 2}.

        Groups of other Ray jobs, groups older than this callback, and groups that a running trial has reported remain.
        """
        job_id = ray.get_runtime_context().get_job_id()
        protected_ids = {*self._preexisting_group_ids, *self._group_ids_by_trial.values()}
        for group_id, group in ray.util.placement_group_table().items():
            if not group_id.endswith(job_id) or group_id in protected_ids:
                continue
            if group["bundles"][0] == bundle and group["state"] != "REMOVED":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
