"""Feature spaces. Each maps samples, as a user would save them, to features and optionally to class logits."""

import pickle
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BeforeValidator, Field, SerializeAsAny
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError, WorkError
from cfg_core.registry import FEATURES
from cfg_core.utils.acceleration import retry_on_oom
from cfg_core.utils.base_config import ComponentConfig
from cfg_core.utils.cache import get_cache_directory, get_or_compute
from cfg_core.utils.extras import get_installed_versions, import_extra
from cfg_core.utils.file_digests import compute_files_digest
from cfg_core.utils.hashing import SHA256_DIGIT_COUNT, compute_content_hash, compute_hash
from cfg_core.utils.hub import compute_model_digest, fetch_model_directory, pin_revision, wrap_load_errors
from cfg_core.utils.matmul import use_full_float32
from cfg_core.utils.transformers_loading import load_transformer

# A function from samples (N, ...) to their features (N, D) and, if the network has them, their class logits (N, K).
Extractor = Callable[[Tensor], tuple[Tensor, Tensor | None]]

_CONFIG_KEY = "score.features"
_MAX_RAW_FEATURE_COUNT = 8192
_GPU_BATCH_SIZE_FACTOR = 8
_DINO_SIDE_PIXELS = 224
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@torch.no_grad()
def extract_features(
    extractor: Extractor, samples: Tensor, cpu_batch_size: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Apply `extractor` to `samples` in batches, in full float32 precision.

    Args:
        extractor: The feature extractor.
        samples: Samples (N, ...) on any device.
        cpu_batch_size: The batch size on a CPU. It is larger on a GPU, and is reduced if memory runs out.
        device: The extractor's device.

    Returns:
        The float32 features (N, D) and the logits (N, K), if there are any, on the CPU.
    """

    def extract_batches(batch_size: int) -> list[tuple[Tensor, Tensor | None]]:
        """Return the features and logits of each batch of `batch_size` samples, on `device`."""
        return [extractor(batch.to(device)) for batch in samples.split(batch_size)]

    initial_batch_size = cpu_batch_size if device.type == "cpu" else _GPU_BATCH_SIZE_FACTOR * cpu_batch_size
    with use_full_float32(device):
        outputs = retry_on_oom(extract_batches, initial_batch_size)
    features = torch.cat([batch_features for batch_features, _ in outputs]).float().cpu()
    logit_batches = [logits for _, logits in outputs if logits is not None]
    return features, torch.cat(logit_batches).cpu() if logit_batches else None


class FeatureSpace(ComponentConfig):
    """The base class of the entries of `registry.FEATURES`.

    Attributes:
        cpu_batch_size: The batch size of feature extraction on a CPU.
    """

    cpu_batch_size: ClassVar[int] = 256

    def pin_revision(self) -> Self:
        """Return this space with the revision of its hub model fixed, so that every node loads the same weights.

        A space without a hub model is returned unchanged.
        """
        return self

    @abstractmethod
    def validate_and_hash(self, data: DataInfo) -> str:
        """Validate that this space suits `data` and that its weights load.

        Returns:
            A digest of the weights, or an empty string if the space has none.

        Raises:
            InputError: If the space does not suit `data`, or its weights cannot be loaded.
        """

    @abstractmethod
    def build_extractor(self, data: DataInfo, device: torch.device) -> Extractor | None:
        """Build the extractor for `data` on `device`, or return None if the features are the evaluator's."""


class EvaluatorFeatures(FeatureSpace):
    """The last hidden layer of the condition evaluator."""

    def validate_and_hash(self, data: DataInfo) -> str:
        """Raise InputError if `data` has neither classes nor vector conditions, or else return an empty digest."""
        if not (data.classes or data.condition_names):
            raise InputError(
                f"{_CONFIG_KEY}: classifier features need labels, and this data has none. Set {_CONFIG_KEY}=dinov2."
            )
        return ""

    def build_extractor(self, data: DataInfo, device: torch.device) -> None:
        """Return None, since the condition evaluator computes these features."""


class RawFeatures(FeatureSpace):
    """Values in their original units, or pixels from 0 to 1."""

    def validate_and_hash(self, data: DataInfo) -> str:
        """Raise InputError if a sample has over `_MAX_RAW_FEATURE_COUNT` values, or else return an empty digest."""
        feature_count = torch.Size(data.shape).numel()
        if feature_count > _MAX_RAW_FEATURE_COUNT:
            raise InputError(
                f"{_CONFIG_KEY}: {self.name} takes at most {_MAX_RAW_FEATURE_COUNT} values per sample, and these have "
                f"{feature_count}. Choose another feature space, or use smaller samples."
            )
        return ""

    def build_extractor(self, data: DataInfo, device: torch.device) -> Extractor:
        """Build an extractor that flattens each sample, divides pixels by 255 and returns no logits."""
        return lambda samples: (samples.flatten(1) / 255 if data.is_images else samples.flatten(1), None)


class StandardisedFeatures(RawFeatures):
    """Values as the model receives them, so that each column or channel has the same weight whatever its units."""

    def validate_and_hash(self, data: DataInfo) -> str:
        """Raise InputError if `data` is images or has too many values per sample, or else return an empty digest."""
        if data.is_images:
            raise InputError(
                f"{_CONFIG_KEY}: standardised is for values, and this data is images. Set {_CONFIG_KEY}=raw."
            )
        return super().validate_and_hash(data)

    def build_extractor(self, data: DataInfo, device: torch.device) -> Extractor:
        """Build an extractor that encodes each sample as the model receives it, flattens it and returns no logits."""
        return lambda samples: (data.encode(samples).flatten(1), None)


class PretrainedFeatures(FeatureSpace):
    """The base class of the features of a pretrained image network.

    Attributes:
        library: The package that runs the network. Its version is part of the key of the cached load check.
    """

    cpu_batch_size = 16
    library: ClassVar[str]

    def validate_and_hash(self, data: DataInfo) -> str:
        """Return the digest of the weights, after downloading them if necessary and checking that they load.

        A successful load check is cached.

        Raises:
            InputError: If `data` is not grey or RGB images, or the weights cannot be loaded.
        """
        if not data.is_images or data.shape[0] not in (1, 3):
            raise InputError(
                f"{_CONFIG_KEY}: {self.name} needs grey or RGB images, not samples of shape {data.shape}. "
                "Choose another feature space."
            )
        with wrap_load_errors(f"{_CONFIG_KEY}: cannot read the weights of {self.name}"):
            weights_digest = self.compute_weights_digest()
        load_key = compute_hash(self.name, weights_digest, get_installed_versions(self.library))
        get_or_compute("loadable", load_key, lambda: bool(self.build_extractor(data, torch.device("cpu"))))
        return weights_digest

    @abstractmethod
    def compute_weights_digest(self) -> str:
        """Compute a digest of the weights and of any preprocessing that determines the features."""


class InceptionFeatures(PretrainedFeatures):
    """The 2015-12-05 Inception network as torch-fidelity runs it, which gives the FID of the literature."""

    weights: str | None = Field(None, description="The path of the weights. The default is torch-fidelity's download.")

    library = "torch-fidelity"

    def compute_weights_digest(self) -> str:
        """Compute the digest of the weights file, downloading it first if necessary."""
        return compute_files_digest([self._fetch_weights_file()])

    def build_extractor(self, data: DataInfo, device: torch.device) -> Extractor:
        """Load Inception on `device`, and return a function from uint8 images to features (N, 2048) and logits.

        Raises:
            InputError: If the weights cannot be downloaded, or the file does not hold Inception's weights.
        """
        network_class = _import_inception_module().FeatureExtractorInceptionV3
        path = self._fetch_weights_file()
        try:
            torch.load(path, weights_only=True)  # torch-fidelity would unpickle arbitrary objects.
            network = network_class("inception", ["2048", "logits_unbiased"], feature_extractor_weights_path=str(path))
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{_CONFIG_KEY}: {path} does not hold Inception's weights ({str(error)[:100]}). "
                "Give torch-fidelity's file as {name: inception, weights: FILE}."
            ) from None
        network.to(device)
        return lambda images: network(images.expand(-1, 3, -1, -1))

    def _fetch_weights_file(self) -> Path:
        """Return the path `weights` if it is set, or else download the default weights if necessary and return theirs.

        Raises:
            InputError: If the default weights are not cached and cannot be downloaded.
        """
        if self.weights:
            return Path(self.weights)
        url = _import_inception_module().URL_INCEPTION_V3
        try:
            torch.hub.load_state_dict_from_url(url, progress=False, check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{_CONFIG_KEY}: cannot download Inception's weights ({error}). "
                f"Fetch {url} and give it as {{name: inception, weights: FILE}}."
            ) from None
        return Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])


def _import_inception_module() -> ModuleType:
    """Import torch-fidelity's Inception module, which the optional extra `inception` installs."""
    return import_extra("torch_fidelity.feature_extractor_inceptionv3", "inception")


class DinoFeatures(PretrainedFeatures):
    """DINOv2's class token, on images resized to 224 without a crop as in dgm-eval (Stein et al. 2023)."""

    weights: str = Field("facebook/dinov2-large", description="The hub name or the directory of the model.")

    library = "transformers"

    def compute_weights_digest(self) -> str:
        """Compute a digest of the model's files and of the resize method, downloading the model if necessary."""
        return compute_hash(compute_model_digest(fetch_model_directory(self.weights, _CONFIG_KEY)), "pillow-bicubic")

    def pin_revision(self) -> Self:
        """Return a copy whose `weights`, if it is a hub name, includes the revision that was fetched."""
        return self.model_copy(
            update={"weights": pin_revision(self.weights, fetch_model_directory(self.weights, _CONFIG_KEY))}
        )

    def build_extractor(self, data: DataInfo, device: torch.device) -> Extractor:
        """Load DINOv2 on `device`, and return a function from uint8 images to their class tokens (N, D) and no logits.

        Raises:
            InputError: If `weights` is not a DINOv2 model.
        """
        network = load_transformer(fetch_model_directory(self.weights, _CONFIG_KEY), _CONFIG_KEY).to(device)
        if not network.config.model_type.startswith("dinov2"):
            raise InputError(
                f"{_CONFIG_KEY}: {self.weights} is a {network.config.model_type} model, not DINOv2. "
                "Set weights to a DINOv2 model, such as facebook/dinov2-large."
            )
        mean = torch.tensor(_IMAGENET_MEAN, device=device)[:, None, None]
        std = torch.tensor(_IMAGENET_STD, device=device)[:, None, None]

        def extract_class_token(images: Tensor) -> tuple[Tensor, None]:
            """Resize and normalize uint8 `images`, and return their class tokens (N, D) and None for the logits."""
            resized = _resize_for_dino(images).to(device) / 255
            # The class token is a view, which would keep all 257 tokens in memory.
            return network((resized - mean) / std).pooler_output.clone(), None

        return extract_class_token


def _resize_for_dino(images: Tensor) -> Tensor:
    """Resize uint8 images (N, 1 or 3, H, W) to uint8 (N, 3, 224, 224) on the CPU, with Pillow's bicubic filter.

    DINOv2 is sensitive to the rounding to 8 bits that Pillow does, so a resize in floating point gives other features.
    """
    resized = []
    for pixels in images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy():
        image = Image.fromarray(pixels).resize((_DINO_SIDE_PIXELS, _DINO_SIDE_PIXELS), Image.Resampling.BICUBIC)
        resized.append(np.asarray(image))
    return torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)


@lru_cache(2)
def load_extractor(space: FeatureSpace, weights_digest: str, data: DataInfo, device: torch.device) -> Extractor | None:
    """Return `space.build_extractor(data, device)`, cached in this process.

    `weights_digest` is part of the cache key, so that a directory whose files have changed is loaded again.

    Raises:
        WorkError: If this node's weights do not have the digest `weights_digest`.
    """
    if isinstance(space, PretrainedFeatures) and space.compute_weights_digest() != weights_digest:
        raise WorkError(
            f"{_CONFIG_KEY}: this node's weights for {space.name} differ from those that the study began with (digest "
            f"{weights_digest}). Give every node the same files."
        )
    return space.build_extractor(data, device)


def extract_cached_features(
    space: FeatureSpace, weights_digest: str, data: DataInfo, samples: Tensor, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return `extract_features` of a batch of real samples, cached on this machine's disk.

    The linear probe and the reference both need these features.

    Args:
        space: The feature space, which must have its own extractor.
        weights_digest: The digest of its weights.
        data: The description of the real data.
        samples: Real samples (N, ...) on the CPU.
        device: The device to compute on.
    """
    samples_digest = compute_content_hash([samples.numpy().tobytes()], SHA256_DIGIT_COUNT)
    path = (
        get_cache_directory("features")
        / f"{compute_hash(space.name, weights_digest, samples.shape, samples_digest)}.safetensors"
    )
    # A truncated file raises SafetensorError and is written again, so the write below need not be atomic.
    with suppress(FileNotFoundError, SafetensorError):
        cached_tensors = load(path.read_bytes())
        return cached_tensors["features"], cached_tensors.get("logits")

    extractor = load_extractor(space, weights_digest, data, device)
    assert extractor is not None
    features, logits = extract_features(extractor, samples, space.cpu_batch_size, device)
    tensors = {"features": features}
    if logits is not None:
        tensors["logits"] = logits
    path.write_bytes(save(tensors))
    return features, logits


AnyFeatureSpace = Annotated[SerializeAsAny[FeatureSpace], BeforeValidator(FEATURES.build)]
