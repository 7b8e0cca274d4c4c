"""The training of a student on stored trajectories, of which only a bounded number are in memory."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.flow.noise import create_generator
from cfg_core.flow.trajectories import SEGMENT_COUNT, TrajectoryBatch, interpolate_states
from cfg_core.models.students import StudentSpec
from cfg_core.storage.store import Store
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker

_MAX_CACHED_BYTES = 2**28
_MIN_CACHED_SHARD_COUNT = 2  # A batch may span two shards.


class TrajectoryLoader:
    """Loads a student's batch of any step. It depends only on the seed and the step, like that of `BatchLoader`.

    Every epoch reads the shards in order, and reshuffles each of them. That suffices, since the trajectories are
    independent draws.

    Args:
        spec: Provides the shards, the seed, the batch size and the student's solver steps.
        store: The store that contains the shards.
        device: The device of the batches.
    """

    def __init__(self, spec: StudentSpec, store: Store, device: torch.device) -> None:
        self._spec = spec
        self._store = store
        self._device = device

        first_shard = self._read_shard(0)
        self._shard_size = len(first_shard["w"])
        shard_bytes = sum(tensor.nbytes for tensor in first_shard.values())
        cache_size = max(_MIN_CACHED_SHARD_COUNT, _MAX_CACHED_BYTES // shard_bytes)
        self._get_shard = lru_cache(cache_size)(self._read_shard)

    def get_batch(self, step: int) -> TrajectoryBatch:
        """Return the global batch of `step`, before it is split among workers."""
        spec = self._spec
        chunks = []
        position = step * spec.batch_size
        stop = position + spec.batch_size
        while position < stop:
            epoch, trajectory_index = divmod(position, spec.trajectory_count)
            shard_index, offset = divmod(trajectory_index, self._shard_size)
            shard = self._get_shard(shard_index)
            generator = create_generator("trajectory order", spec.seed, epoch, shard_index)
            rows = torch.randperm(len(shard["w"]), generator=generator)[offset : offset + stop - position]
            chunks.append([shard[name][rows] for name in ("states", "labels", "w")])
            position += len(rows)

        states, labels, w = (torch.cat(tensors) for tensors in zip(*chunks, strict=True))
        generator = create_generator("student step", spec.seed, step)
        step_indices = torch.randint(spec.solver_steps, [spec.batch_size], generator=generator)
        batch = TrajectoryBatch.from_states(states, step_indices, labels, w)
        return TrajectoryBatch._make(tensor.to(self._device) for tensor in batch)

    def get_dropout_seeds(self, step: int, layer_count: int) -> Tensor:
        """Return zeros, (batch_size, layer_count). A student trains in eval mode, where dropout reads no seed."""
        return torch.zeros(self._spec.batch_size, layer_count, dtype=torch.long)

    def _read_shard(self, shard_index: int) -> dict[str, Tensor]:
        """Read a shard's `labels` and `w`, and its `states` at the student's times, (N, solver_steps + 1, *shape)."""
        shard = self._store.read_tensors(self._spec.trajectory_files[shard_index])
        stored_times = np.linspace(0, 1, SEGMENT_COUNT + 1).tolist()
        states = interpolate_states(shard["states"].unbind(1), stored_times, self._spec.solver_steps)
        return shard | {"states": states}


def build_student_trainer(
    spec: StudentSpec, dataset: Dataset, store: Store, worker: Worker, teacher_state: Mapping[str, Tensor] | None
) -> Trainer:
    """Build the trainer of a student, which starts from `teacher_state`, or else from its external teacher's weights.

    The network stays in eval mode. Its targets are exact, so it needs no regularization, and in training mode a user's
    module may drop labels or update its batch statistics.
    """
    loader = TrajectoryLoader(spec, store, worker.device)
    trainer = Trainer(spec, dataset, replace(worker, compiled=False), teacher_state, batch_loader=loader)
    trainer.network.eval()
    return trainer
