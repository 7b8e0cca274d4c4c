"""The task that trains one network: a flow, the weak model of autoguidance, or a guiding classifier."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import distributed

from cfg_core.execution.tasks.base import Resources, Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.models.specs import TrainingSpec
from cfg_core.storage.dataset_transfer import fetch_dataset
from cfg_core.training.ensemble import EnsembleTrainer, can_share_ensemble, get_ensemble_key, get_max_ensemble_size
from cfg_core.training.initial_state import read_initial_state
from cfg_core.training.trainer import DivergedError, Trainer, find_latest_snapshot

# Training on one example costs about as much as this many forward passes of sampling.
_FORWARD_PASSES_PER_EXAMPLE = 4
_MAX_SYNC_INTERVAL_STEPS = 500


def compute_sync_interval(step_count: int) -> int:
    """Return the number of training steps between divergence checks: half of `step_count`, and at most 500.

    Each check waits for the device.
    """
    return min(math.ceil(step_count / 2), _MAX_SYNC_INTERVAL_STEPS)


@dataclass(frozen=True, eq=False)
class TrainModel(Task):
    """Trains a network, starting from its latest snapshot, and stores its checkpoint.

    The compatible networks of upcoming tasks train in the same loop, as one ensemble.

    Attributes:
        spec: The network and its training settings.
        trial: The key of the trial that the network belongs to.
    """

    spec: TrainingSpec
    trial: str = ""

    resources = Resources.TRAINING

    @property
    def output_files(self) -> Sequence[str]:
        """The checkpoint, followed by the file of weight averages if `spec` tracks them for post-hoc EMA."""
        averages_file = self.spec.averages_file
        return [self.spec.file, averages_file] if averages_file else [self.spec.file]

    @property
    def batch_key(self) -> str:
        """A key that is equal for specs that differ only in `seed`, `init` and `p`, which may train as one ensemble."""
        return get_ensemble_key(self.spec)

    @property
    def forward_pass_count(self) -> int:
        """The cost of all steps up to `spec.last_step`, counting each training example as 4 forward passes."""
        return _FORWARD_PASSES_PER_EXAMPLE * self.spec.last_step * self.spec.batch_size

    def run(self, context: TaskContext) -> None:
        """Train this network and those of compatible upcoming tasks, and store the results from rank 0.

        It does nothing if this task's files are already stored.

        Raises:
            DivergedError: If this task's network diverges. Another network that diverges is only left unsaved.
        """
        primary_trainer = self._restore_trainer(context)
        if primary_trainer is None:
            return

        trainers = self._collect_ensemble(primary_trainer, context)
        context.running_keys = [trainer.spec.file for trainer in trainers]
        _run_training_loop(trainers, context)

        if context.worker.is_leader:
            for trainer in trainers:
                # If another member has diverged, its own task trains it again and reports the error.
                with suppress(DivergedError):
                    trainer.check_divergence()
                    trainer.save_results(context.store)

    def _restore_trainer(self, context: TaskContext) -> Trainer | None:
        """Return a trainer at the latest snapshot, or at step 0 if there is none. All workers must call it together.

        Returns:
            The trainer, or None if the model is already stored. That happens if it trained in the ensemble of an
            earlier task, or before the workers were restarted.
        """
        store = context.store
        worker = context.worker

        # Only rank 0 queries the store, so that all workers resume from the same state.
        stored_state: list[Any] = [None, None]
        if worker.is_leader:
            stored_state = [all(map(store.read_record, self.output_files)), find_latest_snapshot(store, self.spec)]
        if worker.world_size > 1:
            distributed.broadcast_object_list(stored_state)
        is_stored, snapshot = stored_state
        if is_stored:
            return None

        trainer = self._build_trainer(context)
        if snapshot:
            trainer.load_snapshot(store, snapshot)
        return trainer

    def _build_trainer(self, context: TaskContext) -> Trainer:
        """Return the network's trainer at step 0."""
        dataset = fetch_dataset(context.store, self.spec.data.key)
        return Trainer(self.spec, dataset, context.worker, read_initial_state(context.store, self.spec))

    def _collect_ensemble(self, primary_trainer: Trainer, context: TaskContext) -> list[Trainer]:
        """Return `primary_trainer`, followed by the trainers of upcoming tasks that can run in lockstep with it.

        They must satisfy `can_share_ensemble` and resume at the same step. `get_max_ensemble_size` limits their number.
        """
        max_size = get_max_ensemble_size(primary_trainer)
        trainers = [primary_trainer]
        for task in context.get_upcoming_tasks(TrainModel):
            if len(trainers) >= max_size:
                break
            if not can_share_ensemble(self.spec, task.spec, context.worker):
                continue
            trainer = task._restore_trainer(context)
            if trainer is not None and trainer.step == primary_trainer.step:
                trainers.append(trainer)
        return trainers


def _run_training_loop(trainers: list[Trainer], context: TaskContext) -> None:
    """Train `trainers` to their last step, and save a snapshot every `train.snapshot_seconds`.

    Raises:
        DivergedError: If the first of `trainers` diverges.
    """
    primary_trainer = trainers[0]
    last_step = primary_trainer.spec.last_step
    snapshot_seconds = context.config.train.snapshot_seconds
    last_snapshot_time = time.monotonic()
    combined_trainer = EnsembleTrainer(trainers) if len(trainers) > 1 else primary_trainer

    while primary_trainer.step < last_step:
        combined_trainer.train_step()
        if context.worker.is_leader and time.monotonic() - last_snapshot_time > snapshot_seconds:
            for trainer in trainers:
                trainer.save_snapshot(context.store)
            last_snapshot_time = time.monotonic()
        if primary_trainer.step % compute_sync_interval(last_step) == 0:
            primary_trainer.check_divergence()
        context.report_progress(primary_trainer.step, last_step)

    primary_trainer.check_divergence()
