"""Training batches, which depend only on the seed and the step, so that resuming and sharding do not change them."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.flow.loss import TrainingBatch, draw_training_batch
from cfg_core.flow.noise import create_generator, derive_seed
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.models.conditions import flip_image_conditions, load_embeddings
from cfg_core.models.latents import get_or_encode_latents
from cfg_core.models.networks.dropout import SEED_MODULUS
from cfg_core.models.specs import TrainingSpec

# The training split is preloaded to the GPU if it requires less than this fraction of the free memory.
_MAX_PRELOAD_MEMORY_FRACTION = 0.125


class BatchSource(Protocol):
    """The batches of a training run, each of which depends only on its step."""

    def get_batch(self, step: int) -> Any:
        """Return the global batch of `step`, as the spec's `compute_losses` takes it. It must have `select_rows`."""

    def get_dropout_seeds(self, step: int, layer_count: int) -> Tensor:
        """Return the seeds of the dropout masks of `step`, (batch_size, layer_count)."""


class BatchLoader:
    """Loads the training batch of any step. The samples are reshuffled in every epoch, and batches may span epochs.

    Args:
        spec: Provides the seed, the batch size, the augmentation and the label dropout probability.
        dataset: The data set whose training split is read.
        device: The device of the batches, and of any latent encoding that is not cached yet.
    """

    def __init__(self, spec: TrainingSpec, dataset: Dataset, device: torch.device) -> None:
        self._spec = spec
        self._seed = spec.batch_seed
        self._dataset = dataset
        self._device = device
        self._generator = torch.Generator(device)
        self._permutation_epoch = -1
        self._permutation = torch.empty(0)

        self._latent_views = []
        if spec.codec:
            # A flipped latent is not the latent of the flipped image, so both orientations are encoded.
            for is_flipped in (False, True) if spec.flips else (False,):
                self._latent_views.append(get_or_encode_latents(spec.codec, dataset, device, is_flipped))

        self._preloaded_split = self._preload_split() if device.type == "cuda" else None

    def get_batch(self, step: int) -> TrainingBatch:
        """Return the global batch of `step`, before sharding. For a text condition, its labels are embeddings.

        The samples are encoded to the model's space, and randomly flipped if `spec.flips` is set. All random draws
        depend only on the seed and `step`, for a given device.
        """
        spec = self._spec
        samples, conditions = self._load_to_device(self._get_batch_indices(step))
        self._generator.manual_seed(derive_seed("step", self._seed, step))

        clean = samples[:, 0] if spec.codec else spec.data.encode(samples)
        if spec.flips:
            is_flipped = torch.rand(len(samples), generator=self._generator, device=self._device) < 0.5
            flipped = samples[:, 1] if spec.codec else clean.flip(-1)
            clean = torch.where(reshape_per_sample(is_flipped, clean), flipped, clean)
            if spec.conditions:
                flipped_conditions = flip_image_conditions(conditions, spec.conditions)
                conditions = torch.where(is_flipped[:, None], flipped_conditions, conditions)

        later_p = list(spec.get_later_p().values())
        return draw_training_batch(clean, conditions, spec.p, spec.time_sampling, self._generator, later_p)

    def get_dropout_seeds(self, step: int, layer_count: int) -> Tensor:
        """Return the seeds of the dropout masks of the global batch of `step`, (batch_size, `layer_count`)."""
        self._generator.manual_seed(derive_seed("dropout", self._seed, step))
        shape = (self._spec.batch_size, layer_count)
        return torch.randint(SEED_MODULUS, shape, generator=self._generator, device=self._device)

    def _preload_split(self) -> tuple[Tensor, Tensor] | None:
        """Return all training samples and conditions on the GPU, or None if they would use too much of its memory."""
        sample_count = len(self._dataset.train)
        bytes_per_sample = sum(tensor.nbytes for tensor in self._read_samples(np.arange(1)))
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        if sample_count * bytes_per_sample >= _MAX_PRELOAD_MEMORY_FRACTION * free_bytes:
            return None

        samples, conditions = self._read_samples(np.arange(sample_count))
        return samples.to(self._device), conditions.to(self._device)

    def _get_permutation(self, epoch: int) -> Tensor:
        """Return the order of the training samples in `epoch`, on the device that holds them."""
        if epoch != self._permutation_epoch:
            generator = create_generator("order", self._seed, epoch)
            permutation = torch.randperm(len(self._dataset.train), generator=generator)
            if self._preloaded_split is not None:
                permutation = permutation.to(self._device, non_blocking=True)
            self._permutation = permutation
            self._permutation_epoch = epoch
        return self._permutation

    def _get_batch_indices(self, step: int) -> Tensor:
        """Return the sample indices of `step`, (batch_size,): a slice of all epochs' concatenated permutations."""
        sample_count = len(self._dataset.train)
        start = step * self._spec.batch_size
        stop = start + self._spec.batch_size

        index_chunks = []
        for epoch in range(start // sample_count, (stop - 1) // sample_count + 1):
            epoch_start = epoch * sample_count
            index_chunks.append(self._get_permutation(epoch)[max(0, start - epoch_start) : stop - epoch_start])
        return torch.cat(index_chunks)

    def _read_samples(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Read the training samples at `indices` to the CPU.

        Returns:
            The raw samples, (N, *shape), or with a codec their latents, (N, orientations, *latent_shape); and the
            labels, (N,), or the embeddings of a prompt, a vector or `spec.conditions`, (N, E).
        """
        split = self._dataset.train
        if self._latent_views:
            samples = torch.from_numpy(np.stack([view[indices] for view in self._latent_views], 1))
        else:
            samples = split[indices]

        if self._spec.conditions:
            return samples, load_embeddings(self._dataset, split, indices)
        if self._spec.takes_prompts:
            return samples, self._dataset.get_train_embeddings(indices)
        return samples, torch.from_numpy(split.labels[indices])

    def _load_to_device(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the training samples or latents at `indices` and their conditions, on the training device.

        They come from the preloaded split if there is one. The transfer does not synchronize with the device.
        """
        if self._preloaded_split is not None:
            samples, conditions = self._preloaded_split
            return samples[indices], conditions[indices]

        samples, conditions = self._read_samples(indices.numpy())
        if self._device.type != "cpu":
            samples = samples.pin_memory().to(self._device, non_blocking=True)
            conditions = conditions.pin_memory().to(self._device, non_blocking=True)
        return samples, conditions
