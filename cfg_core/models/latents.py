"""Training in a codec's latent space: validating the codec on the data, and caching the encoded data."""

import math
from functools import lru_cache

import numpy as np
import torch
from filelock import FileLock

from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.errors import InputError, WorkError
from cfg_core.models.codecs import CODEC_KEY, Codec, ModelSpace, compute_vae_digest
from cfg_core.user_code import wrap_user_errors
from cfg_core.user_code.session import verify_dependencies
from cfg_core.utils.cache import get_cache_directory, get_or_compute
from cfg_core.utils.hashing import compute_hash

_TEST_SAMPLE_COUNT = 16
# The limit on the mean squared error, relative to the data's variance. Decoding every sample as the mean scores 1.
_MAX_RECONSTRUCTION_ERROR = 0.5
_FLOAT32_BYTES = 4


def build_training_codec(source: str, dataset: Dataset) -> Codec:
    """Validate the autoencoder `source`, a value of `model.codec`, for training on `dataset`.

    Returns:
        The codec. Its `scale` is the power of two that brings the latents' standard deviation closest to 1, which is
        that of the noise.

    Raises:
        InputError: If the latents are not finite, or if the reconstruction error exceeds
            `_MAX_RECONSTRUCTION_ERROR` times the data's variance.
    """
    codec = Codec.from_source(source, dataset.info)
    with wrap_user_errors(CODEC_KEY):
        cache_key = compute_hash(codec.key, dataset.info.key)
        relative_error, latent_std = get_or_compute("codecs", cache_key, lambda: _measure_round_trip(codec, dataset))

    if not relative_error <= _MAX_RECONSTRUCTION_ERROR:  # The negated comparison also rejects NaN.
        raise InputError(
            f"{CODEC_KEY}: {source} does not reconstruct the data. On {_TEST_SAMPLE_COUNT} real samples, its squared "
            f"error is {relative_error:.0%} of their variance, and the limit is {_MAX_RECONSTRUCTION_ERROR:.0%}. "
            "encode receives images in [-1, 1] or standardised values, and decode must return the same units. "
            "A VAE may require a larger data.size."
        )
    return codec.model_copy(update={"scale": 2.0 ** -round(math.log2(latent_std))})


def _measure_round_trip(codec: Codec, dataset: Dataset) -> tuple[float, float]:
    """Encode and decode the first training samples, and raise an `InputError` if a latent is not finite.

    Return the mean squared reconstruction error divided by the samples' variance, and the latents' standard deviation.
    """
    samples = dataset.train[:_TEST_SAMPLE_COUNT]
    space = load_latent_space(codec, dataset.info, torch.device("cpu"))
    latents = space.encode(samples)
    if not latents.isfinite().all():
        raise InputError(f"{CODEC_KEY}: encode returned NaN or infinity for real samples. Return finite latents.")

    x = dataset.info.encode(samples)
    reconstruction = dataset.info.encode(space.decode(latents))
    relative_error = (reconstruction - x).square().mean() / x.var(0).mean()
    latent_std = latents.var(0).mean().sqrt()
    return float(relative_error), float(latent_std)


@lru_cache(1)
def load_latent_space(codec: Codec, data: DataInfo, device: torch.device) -> ModelSpace:
    """Load `codec` for `data` on `device`. The last result is cached, since all models of a study share one codec.

    Raises:
        WorkError: If the weights of a diffusers VAE differ from `codec.weights`.
    """
    if isinstance(codec.source, str) and compute_vae_digest(codec.source) != codec.weights:
        raise WorkError(
            f"The weights of {codec.source} have changed since this model was trained on its latents. "
            "Restore the original weights, or train the model again."
        )
    with torch.random.fork_rng(devices=[]):
        return ModelSpace(data, device, codec=codec.load(data, device), scale=codec.scale)


def get_or_encode_latents(codec: Codec, dataset: Dataset, device: torch.device, mirrored: bool = False) -> np.ndarray:
    """Return the latents of the training samples, which are encoded once on each machine.

    An interrupted encoding resumes after the last complete row of the cache file.

    Args:
        codec: The autoencoder.
        dataset: The data set whose training split is encoded.
        device: The device on which missing rows are encoded.
        mirrored: Whether to flip the images horizontally before encoding them.

    Returns:
        A read-only, memory-mapped float32 array, (N, *codec.shape), in the order of `dataset.train`.
    """
    path = get_cache_directory("latents") / f"{compute_hash(codec.key, dataset.info.key, mirrored)}.bin"
    row_bytes = _FLOAT32_BYTES * math.prod(codec.shape)

    with FileLock(path.with_suffix(".lock")), path.open("ab") as file:
        encoded_count = file.tell() // row_bytes
        file.truncate(encoded_count * row_bytes)
        for batch in dataset.train.iter_batches(slice(encoded_count, None)):
            space = load_latent_space(codec, dataset.info, device)  # A complete cache file needs no autoencoder.
            latents = space.encode(batch.flip(-1) if mirrored else batch)
            verify_dependencies()  # The cache key must cover every file that `encode` read.
            file.write(latents.cpu().numpy().tobytes())

    return np.asarray(np.memmap(path, np.float32, "r", shape=(len(dataset.train), *codec.shape)))
