"""Conversion between data samples and a model's input space: unit scaling and autoencoder latents."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.flow.noise import sample_noise
from cfg_core.models.factories import compute_callable_digest, load_callable
from cfg_core.user_code import UserCode, is_code_reference, wrap_user_errors
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.extras import import_extra
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.hub import METADATA_PATTERNS, ModelRepository, compute_model_digest, wrap_load_errors
from cfg_core.utils.weight_files import WeightFiles

CODEC_KEY = "model.codec"
# The value range of a model's samples. A pair contains the values of black and white pixels.
Units = Literal["standardised", "own"] | tuple[float, float]

_SHAPE_REMEDY = "Set data.size and data.channels to the shape of the model's decoded samples."
# The number of sample values in one codec call. A decoder's activations are hundreds of times as large.
_CPU_BATCH_VALUE_COUNT = 2**19
_GPU_BATCH_MULTIPLIER = 4


def _fetch_vae_weights(source: str) -> WeightFiles:
    """Return the weight files of the VAE `source`, a directory or a hub name, and download them if necessary.

    Of a pipeline's repository, only `vae/` is downloaded. A source without a config.json raises an `InputError`.
    """
    repository = ModelRepository(source, CODEC_KEY, ("vae/config.json", "config.json"))
    component = "vae" if (repository.directory / "vae").is_dir() else ""
    if not (repository.directory / component / "config.json").is_file():
        raise InputError(
            f"{CODEC_KEY}: cannot load a VAE from {source}, which has neither config.json nor vae/config.json. "
            "Set it to the directory or hub name of a diffusers VAE or pipeline."
        )
    repository.download_files([f"vae/{pattern}" if component else pattern for pattern in METADATA_PATTERNS])
    return repository.fetch_weights(component, "diffusers")


def compute_vae_digest(source: str) -> str:
    """Return the digest of the files of the VAE `source`, a directory or a hub name. Missing files are downloaded."""
    weights = _fetch_vae_weights(source)
    return compute_model_digest(weights.directory, weights)


class DiffusersVAE:
    """A frozen diffusers autoencoder whose latents are shifted and scaled as diffusion models expect.

    The names of this class, of its public methods and of its attributes are hashed by `compute_fingerprint` and must
    not change.

    Args:
        source: The directory or hub name of a VAE, or of a pipeline that contains one.
        device: The device of the weights.

    Raises:
        InputError: If `source` cannot be loaded, or is not an autoencoder.
    """

    def __init__(self, source: str, device: torch.device) -> None:
        diffusers = import_extra("diffusers", "hub")
        diffusers.logging.set_verbosity_error()
        weights = _fetch_vae_weights(source)
        with wrap_load_errors(f"{CODEC_KEY}: cannot load a VAE from {source}"):
            class_name = json.loads((weights.directory / "config.json").read_bytes())["_class_name"]
            if not class_name.startswith("Autoencoder"):
                raise InputError(
                    f"{CODEC_KEY}: {source} contains a {class_name}, which is not a diffusers Autoencoder class. "
                    "Set it to an autoencoder, or to a factory that wraps this model."
                )
            vae = weights.load_model(getattr(diffusers, class_name), "diffusers", torch.float32)
        self._vae = vae.to(device).eval().requires_grad_(False)

        def get_channel_values(name: str, default: float) -> Tensor:
            """Return the VAE's config entry `name`, or `default` if it is unset or 0, as (C', 1, 1) or (1, 1, 1)."""
            return torch.tensor(vae.config.get(name) or default, device=device).reshape(-1, 1, 1)

        self._shift = get_channel_values("shift_factor", 0.0) + get_channel_values("latents_mean", 0.0)
        self._scale = get_channel_values("scaling_factor", 1.0) / get_channel_values("latents_std", 1.0)

    def encode(self, x: Tensor) -> Tensor:
        """Return the scaled posterior mode, (N, C', H', W'), of images `x`, (N, C, H, W), in [-1, 1]."""
        encoded = self._vae.encode(x)[0]
        latents = encoded if isinstance(encoded, Tensor) else encoded.mode()
        return (latents - self._shift) * self._scale

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images, (N, C, H, W), of the scaled `latents`, (N, C', H', W')."""
        return self._vae.decode(latents / self._scale + self._shift).sample


def _measure_latent_shape(autoencoder: Any, x: Tensor) -> tuple[int, ...]:
    """Return the shape of one sample's latents, or raise an `InputError` if a round trip changes the shape of `x`."""
    latents = autoencoder.encode(x)
    _validate_codec_output("encode", latents)
    decoded = autoencoder.decode(latents)
    _validate_codec_output("decode", decoded)
    if decoded.shape != x.shape:
        raise InputError(
            f"{CODEC_KEY}: encoding and decoding converts the shape {tuple(x.shape[1:])} into "
            f"{tuple(decoded.shape[1:])}. {_SHAPE_REMEDY}"
        )
    return tuple(latents.shape[1:])


def _validate_codec_output(method_name: str, output: Any) -> None:
    """Raise an `InputError` if `output`, which the codec's method `method_name` returned, is not a tensor."""
    if not isinstance(output, Tensor):
        raise InputError(
            f"{CODEC_KEY}: {method_name} returned a {type(output).__name__}. Return a tensor from encode and decode."
        )


def _measure_vae_latent_shape(source: str, x: Tensor) -> tuple[int, ...]:
    """Load the VAE `source` on the CPU, and return the shape of one sample's latents for the batch `x`.

    Raise an `InputError` if encoding and decoding `x` fails or changes its shape.
    """
    vae = DiffusersVAE(source, torch.device("cpu"))
    problem = f"{CODEC_KEY}: {source} cannot encode samples of shape {tuple(x.shape[1:])}"
    with wrap_load_errors(problem, f"\n{_SHAPE_REMEDY}"):
        return _measure_latent_shape(vae, x)


class Codec(BaseConfig):
    """The serializable description of an autoencoder.

    A `TrainedFlow` holds it, so the names of this class and of its fields are hashed by `compute_fingerprint` and must
    not change.

    Attributes:
        source: The directory or hub name of a diffusers VAE, or a factory of an object with `encode` and `decode`.
        weights: The digest of the autoencoder's weights.
        shape: The shape of one sample's latents.
        scale: The factor by which the latents are multiplied for a model that the study trains.
    """

    source: str | UserCode
    weights: str = ""
    shape: tuple[int, ...] = ()
    scale: float = 1.0

    @property
    def key(self) -> str:
        """The cache key, which covers the source code, the weights and any `scale` other than 1."""
        code_key = self.source.key if isinstance(self.source, UserCode) else None
        if self.scale == 1:
            return compute_hash(code_key, self.weights)
        return compute_hash(code_key, self.weights, self.scale)

    def __hash__(self) -> int:
        return hash(self.key)

    @classmethod
    def from_source(cls, source: str, data: DataInfo) -> Self:
        """Return the `Codec` of `source`, a value of `model.codec`, with its digest and its latent shape for `data`.

        The autoencoder is loaded and run on the CPU, unless it is a diffusers VAE whose latent shape is cached.

        Raises:
            InputError: If it cannot be loaded, or if a round trip does not preserve `data.shape`.
        """
        x = sample_noise(0, range(1), data.shape)
        with wrap_user_errors(CODEC_KEY), torch.no_grad():
            if is_code_reference(source):
                code = UserCode.from_reference(source, CODEC_KEY)
                autoencoder = load_callable(code, data, torch.device("cpu"))
                methods = (autoencoder.encode, autoencoder.decode)
                digest = compute_callable_digest(methods, code, data, lambda: autoencoder.decode(autoencoder.encode(x)))
                return cls(source=code, weights=digest, shape=_measure_latent_shape(autoencoder, x))

            digest = compute_vae_digest(source)
            cache_key = compute_hash(digest, data.shape)
            shape = get_or_compute("codecs", cache_key, lambda: _measure_vae_latent_shape(source, x))
            return cls(source=source, weights=digest, shape=shape)

    def load(self, data: DataInfo, device: torch.device) -> Any:
        """Return the autoencoder for `data` on `device`: an object with the methods `encode` and `decode`."""
        if isinstance(self.source, str):
            return DiffusersVAE(self.source, device)
        return load_callable(self.source, data, device)


@dataclass(frozen=True)
class ModelSpace:
    """The mapping from data samples to a model's inputs: a unit conversion, then an optional autoencoder.

    A loaded external flow holds its `decode`, so the names of this class, of that method and of the fields are hashed
    by `compute_fingerprint` and must not change.

    Attributes:
        data: The data set's metadata.
        device: The device of the encoded samples.
        units: The value range that the autoencoder, or else the model, expects: "standardised" for that of
            `DataInfo.encode`, "own" for the data's values unchanged, or the values of black and white pixels.
        codec: The result of `Codec.load`, or None for a model without latents.
        scale: The factor by which the latents are multiplied.
    """

    data: DataInfo
    device: torch.device
    units: Units = "standardised"
    codec: Any = None
    scale: float = 1.0

    def encode(self, samples: Tensor) -> Tensor:
        """Convert `samples`, (N, *data.shape) in the data's units, to float32 model inputs, (N, *model_shape)."""
        x = samples.to(self.device).float()
        if self.units == "standardised":
            x = self.data.encode(x.clone())
        elif self.units != "own":
            black, white = self.units
            x = black + x / 255 * (white - black)

        if self.codec is None:
            return x
        return self._apply_in_batches(lambda batch: self.codec.encode(batch).float() * self.scale, x)

    def decode(self, x: Tensor) -> Tensor:
        """Convert `x`, (N, *model_shape), to uint8 images or to floats in the data's units, (N, *data.shape)."""
        if self.codec is None:
            return self._to_data_units(x)

        def decode_batch(latents: Tensor) -> Tensor:
            """Undo `scale`, decode `latents` with the autoencoder, and convert the result to the data's units."""
            return self._to_data_units(self.codec.decode(latents / self.scale))

        return self._apply_in_batches(decode_batch, x.to(self.device))

    def _to_data_units(self, x: Tensor) -> Tensor:
        """Convert the decoded samples `x` from `units` to uint8 images or to floats in the data's units."""
        if self.units == "standardised":
            return self.data.decode(x)
        if self.units != "own":
            black, white = self.units
            x = (x - black) / (white - black) * 255
        return x.round().clamp(0, 255).byte() if self.data.is_images else x.float()

    @torch.no_grad()
    def _apply_in_batches(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` to batches of `x` that limit memory use, without gradients, and concatenate the results."""
        if torch.compiler.is_exporting():  # The number of batches would fix the batch size of the exported program.
            return function(x)

        batch_size = max(1, _CPU_BATCH_VALUE_COUNT // math.prod(self.data.shape))
        if self.device.type != "cpu":
            batch_size *= _GPU_BATCH_MULTIPLIER
        return torch.cat([function(batch) for batch in x.split(batch_size)])
