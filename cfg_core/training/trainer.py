"""The training loop of one model, on one worker or data-parallel, with its snapshots and its final checkpoint."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed

from cfg_core.data.dataset import Dataset
from cfg_core.errors import WorkError
from cfg_core.flow.loss import TrainingBatch
from cfg_core.flow.noise import derive_seed
from cfg_core.models.checkpoints import save_checkpoint
from cfg_core.models.networks.dropout import find_dropout_layers, use_dropout_seeds
from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.storage.store import Store
from cfg_core.training.batches import BatchLoader, BatchSource
from cfg_core.training.optimizer import FlatOptimizer, get_average_key
from cfg_core.training.posthoc_ema import TRACKED_LENGTHS
from cfg_core.training.precision import combine_dtype_names, get_compute_dtype, get_dtype_name
from cfg_core.training.worker import Worker
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.progress import track_progress

_MAX_LOSS_CURVE_POINTS = 50
_MIN_COMPILED_CPU_STEPS = 1000  # Fewer steps do not repay the minute that compiling the backward pass takes.
_DIVERGENCE_LOSS_RATIO = 1000  # Training has diverged if its loss exceeds the initial loss by this factor.


class DivergedError(WorkError):
    """The training loss exploded, or the loss or the weights are not finite."""


def _get_tracked_lengths(spec: TrainingSpec) -> tuple[float, ...]:
    """Return the lengths of the averages that training must track for post-hoc EMA, which may be none."""
    return TRACKED_LENGTHS if isinstance(spec, FlowSpec) and spec.tracks_averages else ()


def get_snapshot_directory(spec: TrainingSpec) -> str:
    """Return the store directory of the snapshots of `spec`. Specs that differ only in `stop_at` share it."""
    key = spec.replace_fields(stop_at=None).key
    tracked_lengths = _get_tracked_lengths(spec)
    if tracked_lengths:
        key = compute_hash(key, tracked_lengths)
    return f"partial/{key}"


def find_latest_snapshot(store: Store, spec: TrainingSpec) -> str | None:
    """Return the store path of the latest intact snapshot that is not beyond `spec.last_step`, or None."""
    for path in sorted(store.get_file_sizes(get_snapshot_directory(spec)), reverse=True):
        if not path.endswith(".safetensors"):
            continue
        record = store.read_record(path)
        if record and record["step"] <= spec.last_step:
            return path
    return None


class Trainer:
    """Trains one flow model or classifier. In data-parallel training, each worker has one instance.

    Args:
        spec: Defines the network, its initial weights, the loss and the hyperparameters.
        dataset: The data set whose training split is used.
        worker: The device, the rank and the acceleration settings.
        initial_state: Entries of the network's `state_dict` that replace its random weights and fitted statistics.
        batch_loader: The source of the batches, if they are not samples of `dataset`.

    Attributes:
        spec: The training spec.
        network: The network being trained.
        optimizer: Holds the network's weights, their averages and the optimizer state.
        step: The number of completed steps.
        elapsed_seconds: The wall-clock time of the completed steps, including those before a resume.
        dtype: The name of the lowest precision that any step has used, or None if that is unknown.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        dataset: Dataset,
        worker: Worker,
        initial_state: Mapping[str, Tensor] | None = None,
        batch_loader: BatchSource | None = None,
    ) -> None:
        self.spec = spec
        self.step = 0
        self.elapsed_seconds = 0.0
        self._worker = worker
        # The loader is created first, because it encodes any missing latents on the worker's device.
        self._batch_loader = batch_loader or BatchLoader(spec, dataset, worker.device)

        self.network = spec.build_seeded_network()
        spec.fit_scaling(self.network, dataset)
        if initial_state:
            self.network.load_state_dict({**self.network.state_dict(), **initial_state})
        self.network.to(worker.device).train()
        self._dropout_layers = find_dropout_layers(self.network)
        if isinstance(self.network, NeuralFlow):
            allow_compile = worker.device.type != "cpu" or spec.steps >= _MIN_COMPILED_CPU_STEPS
            worker.accelerate_network(self.network, spec, allow_compile)
        self.dtype: str | None = get_dtype_name(self.network)

        self.optimizer = FlatOptimizer(
            self.network,
            weight_decay=spec.weight_decay,
            max_grad_norm=spec.clip,
            ema_decay=spec.ema,
            ema_lengths=_get_tracked_lengths(spec),
            muon_dtype=get_compute_dtype(self.network) if spec.optimiser == "muon" else None,
        )
        # Losses are summed on the device over windows of steps, so that recording them requires no synchronization.
        self._loss_window_steps = math.ceil(spec.steps / _MAX_LOSS_CURVE_POINTS)
        self._loss_sums = torch.zeros(math.ceil(spec.steps / self._loss_window_steps), device=worker.device)

    def get_batch(self) -> TrainingBatch:
        """Return the whole batch of the current step, before it is split among workers and micro-batches."""
        return self._batch_loader.get_batch(self.step)

    def get_dropout_seeds(self) -> Tensor:
        """Return the seeds of the dropout masks of `get_batch()`, (batch_size, number of dropout layers)."""
        return self._batch_loader.get_dropout_seeds(self.step, len(self._dropout_layers))

    def train_step(self) -> None:
        """Compute the gradient of the current batch, update the weights and their averages, and increment `step`.

        Data-parallel workers sum their gradients, so all of them must call it together. For a custom network, it
        reseeds torch's global generator. It neither synchronizes with the device nor checks for divergence.
        """
        start_time = time.perf_counter()
        spec = self.spec
        batch = self.get_batch()
        dropout_seeds = self.get_dropout_seeds()
        if not spec.is_built_in:
            # A custom network may use the global generator, as dropout does. Seeding it makes resuming exact.
            torch.manual_seed(derive_seed("network", spec.batch_seed, self.step, self._worker.rank))

        for index, micro_batch in enumerate(self._worker.get_micro_batch_slices(spec.batch_size)):
            with use_dropout_seeds(self._dropout_layers, dropout_seeds[micro_batch]):
                losses = spec.compute_losses(self.network, batch.select_rows(micro_batch))
            self.optimizer.backward(losses.sum() / spec.batch_size, accumulate=index > 0)
        if self._worker.world_size > 1:
            distributed.all_reduce(self.optimizer.gradient_and_loss)

        self.apply_gradients()
        self.elapsed_seconds += time.perf_counter() - start_time

    def apply_gradients(self) -> None:
        """Record the loss that `optimizer` holds, update the weights with its gradients, and increment `step`."""
        self._loss_sums[self.step // self._loss_window_steps].add_(self.optimizer.loss)
        self.optimizer.update_weights(self.step, self._compute_learning_rate())
        self.step += 1

    def run_remaining_steps(self) -> None:
        """Train up to `spec.steps`, regardless of `spec.stop_at`, without saving snapshots or a checkpoint.

        Raises:
            DivergedError: If training diverged.
        """
        steps = range(self.step, self.spec.steps)
        for _ in track_progress(steps, "training steps", len(steps)):
            self.train_step()
        self.check_divergence()

    def get_loss_curve(self) -> list[tuple[int, float]]:
        """Return (last step, mean loss) for each window of steps so far. The last window may be incomplete.

        A window has ceil(`spec.steps` / `_MAX_LOSS_CURVE_POINTS`) steps.
        """
        boundaries = [*range(0, self.step, self._loss_window_steps), self.step]
        loss_sums = self._loss_sums.tolist()
        curve = []
        for index, (start, stop) in enumerate(pairwise(boundaries)):
            curve.append((stop, loss_sums[index] / (stop - start)))
        return curve

    def check_divergence(self) -> None:
        """Raise `DivergedError` if a loss or a weight is not finite, or if the loss has exploded.

        It has exploded if the last point of the loss curve exceeds the first by the factor `_DIVERGENCE_LOSS_RATIO`. At
        least one step must have run.
        """
        losses = [loss for _, loss in self.get_loss_curve()]
        has_diverged = (
            not math.isfinite(sum(losses))
            or losses[-1] > _DIVERGENCE_LOSS_RATIO * losses[0]
            or not self.optimizer.weights.isfinite().all()
        )
        if has_diverged:
            section = "distill" if self.spec.role == "student" else "train"
            raise DivergedError(
                f"training diverged by step {self.step}, with a loss of {losses[-1]:.3g} at a peak learning rate of "
                f"{self.spec.lr:.10g}. Reduce {section}.lr."
            )

    @contextmanager
    def use_ema_weights(self, ema_length: float | None = None) -> Iterator[Any]:
        """Load averaged weights into the network. On exit, restore the training weights and set training mode.

        Args:
            ema_length: One of `TRACKED_LENGTHS`, or None for the standard EMA.

        Yields:
            The network, in eval mode.
        """
        weights = self.optimizer.weights
        training_weights = weights.clone()
        weights.copy_(self.optimizer.state[get_average_key(ema_length)])
        try:
            yield self.network.eval()
        finally:
            weights.copy_(training_weights)
            self.network.train()

    def save_snapshot(self, store: Store) -> None:
        """Save the training state to `store`, and delete all other snapshots except the preceding one.

        The preceding snapshot is the fallback if this one is corrupted.
        """
        directory = get_snapshot_directory(self.spec)
        existing_paths = sorted(store.get_file_sizes(directory))
        path = f"{directory}/{self.step:010}.safetensors"
        store.write_tensors(
            path, {"step": self.step, "seconds": self.elapsed_seconds, "dtype": self.dtype}, self._get_state()
        )

        previous_path = max((existing for existing in existing_paths if existing < path), default=None)
        for existing_path in existing_paths:
            if existing_path not in (path, previous_path):
                store.delete(existing_path)

    def load_snapshot(self, store: Store, path: str) -> None:
        """Restore the training state from the snapshot at `path` in `store`."""
        record = store.read_record(path)
        saved_state = store.read_tensors(path)
        assert record is not None

        self.step = record["step"]
        self.elapsed_seconds = record["seconds"]
        self.dtype = combine_dtype_names([self.dtype, record.get("dtype")])
        for key, tensor in self._get_state().items():
            tensor.copy_(saved_state[key])

    def save_results(self, store: Store) -> None:
        """Save the checkpoint with its EMA weights, and any averages for post-hoc EMA, to `store`.

        An intact checkpoint is not overwritten. A run that stops before `spec.steps` also saves a snapshot to continue
        from. A complete run deletes its snapshots.
        """
        spec = self.spec
        if self.step < spec.steps:
            self.save_snapshot(store)

        if spec.averages_file:
            record = {"lengths": TRACKED_LENGTHS, "dtype": self.dtype}
            store.write_tensors(spec.averages_file, record, self._collect_tracked_averages())

        # The checkpoint already exists if the model was retrained only to track the averages.
        if not store.read_record(spec.file):
            history = {"losses": self.get_loss_curve(), "seconds": self.elapsed_seconds, "dtype": self.dtype}
            with self.use_ema_weights() as network:
                save_checkpoint(store, spec, network, history)

        if self.step == spec.steps:
            for path in store.get_file_sizes(get_snapshot_directory(spec)):
                store.delete(path)

    def _compute_learning_rate(self) -> float:
        """Return the current step's rate: a linear warm-up, then a constant or lr · (1 + cos(π · progress)) / 2.

        The warm-up lasts the fraction `spec.warmup` of the steps, and progress is the completed fraction of the others.
        """
        spec = self.spec
        warmup_steps = spec.warmup * spec.steps
        if self.step + 1 < warmup_steps:
            return spec.lr * (self.step + 1) / warmup_steps
        if spec.lr_schedule == "constant":
            return spec.lr

        decay_steps = (spec.steps - warmup_steps) or 1
        angle = math.pi * max(0, self.step - warmup_steps) / decay_steps
        return spec.lr * (1 + math.cos(angle)) / 2

    def _collect_tracked_averages(self) -> dict[str, Tensor]:
        """Return the averages of each trainable parameter on the CPU, (len(TRACKED_LENGTHS), *parameter.shape)."""
        parameters = {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}
        averages = {name: torch.empty(len(TRACKED_LENGTHS), *parameter.shape) for name, parameter in parameters.items()}
        for index, length in enumerate(TRACKED_LENGTHS):
            with self.use_ema_weights(length):
                for name, parameter in parameters.items():
                    averages[name][index] = parameter.detach()
        return averages

    def _get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a snapshot stores, without copying them."""
        buffers = {f"buffer.{name}": buffer for name, buffer in self.network.named_buffers()}
        return self.optimizer.state | buffers | {"loss_sums": self._loss_sums}
