"""Loading and validating a diffusers `UNet2DModel` with its scheduler."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.models.external.discrete import MIN_ALPHA, TRUNCATION_ALPHA, Discrete
from cfg_core.models.external.flow_adapter import DiffusersFlow
from cfg_core.utils.extras import import_extra
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.hub import METADATA_PATTERNS, ModelRepository, compute_model_digest, wrap_load_errors
from cfg_core.utils.weight_files import WeightFiles

PRETRAINED_KEY = "model.pretrained"
_SUPPORTED_SCHEDULERS = ("DDPMScheduler", "DDIMScheduler", "PNDMScheduler", "DPMSolverMultistepScheduler")
_SUPPORTED_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
_CODEC_NAME_PATTERN = re.compile(r"vae|vq|autoencoder|decoder|codec", re.IGNORECASE)
_MIN_ALPHA_CUMPROD = 2**-24  # The ODE solvers of diffusers substitute this value for a final α² of 0.


def read_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in the diffusers config file `path`, or raise an `InputError`."""
    with wrap_load_errors(f"{PRETRAINED_KEY}: {path} is not a valid JSON config"):
        return dict(json.loads(path.read_bytes()))


def list_components(index: dict[str, Any]) -> dict[str, list[str]]:
    """Return [library, class name] by component name, from the content `index` of a pipeline's model_index.json."""
    components = {}
    for name, entry in index.items():
        if isinstance(entry, list) and list(map(type, entry)) == [str, str]:
            components[name] = entry
    return components


class DiffusersUNetDirectory:
    """The files of a pixel-space `UNet2DModel` and its scheduler. The weights are fetched on first use.

    Args:
        source: A directory or a hub name.

    Raises:
        InputError: If `source` contains another model class, a latent model or an unsupported class embedding.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._repository = ModelRepository(source, PRETRAINED_KEY, METADATA_PATTERNS)
        self._directory = self._repository.directory
        self._validate_pixel_space()

        self._unet_config_path = self._find_config_file("unet", "config.json")
        self._unet_config = read_config(self._unet_config_path)
        class_name = self._unet_config.get("_class_name")
        if class_name != "UNet2DModel":
            raise InputError(
                f"{PRETRAINED_KEY}: {source} contains a {class_name}, and only UNet2DModel is supported without a "
                "pipeline. Set model.pretrained to a factory that loads it."
            )
        embedding_type = self._unet_config.get("class_embed_type")
        if embedding_type not in (None, "timestep"):
            raise InputError(
                f"{PRETRAINED_KEY}: {source} has class_embed_type={embedding_type!r}, which does not accept class "
                "indices. Set model.pretrained to a factory whose callable converts labels to the U-Net's input."
            )

    @property
    def class_embedding_count(self) -> int | None:
        """The size of the class embedding table.

        It is 0 for an unconditional model, and None for `class_embed_type="timestep"`, which embeds any integer.
        """
        if count := self._unet_config.get("num_class_embeds"):
            return count
        return None if self._unet_config.get("class_embed_type") else 0

    @property
    def key(self) -> str:
        """The cache key: a digest of the model's files, which are downloaded if necessary.

        If the sampled noise levels differ from the scheduler's, as after truncation, it also covers their number. The
        clamp to `_MIN_ALPHA_CUMPROD` does not count as a difference.
        """
        files_digest = compute_model_digest(self._directory, self._weights)
        alphas_cumprod = self._compute_alphas_cumprod()
        if alphas_cumprod == self._scheduler.alphas_cumprod.clamp_min(_MIN_ALPHA_CUMPROD).tolist():
            return files_digest
        return compute_hash(files_digest, len(alphas_cumprod))

    def load(self, data_shape: tuple[int, ...] | None, label_map: Tensor) -> DiffusersFlow:
        """Load the frozen U-Net as a flow.

        Args:
            data_shape: The shape of the data, (C, H, W), or None if there is no data.
            label_map: The label map, as in `ExternalFlow`. The flow is loaded on its device.

        Raises:
            InputError: If the U-Net's shape differs from `data_shape`, or if its files cannot be loaded.
        """
        diffusers = import_extra("diffusers", "hub")
        sample_size = self._unet_config["sample_size"]
        if isinstance(sample_size, int):
            sample_size = (sample_size, sample_size)
        elif not sample_size:
            sample_size = data_shape[1:] if data_shape else ()
        model_shape = (self._unet_config["in_channels"], *sample_size)
        if data_shape and data_shape != model_shape:
            raise InputError(
                f"{PRETRAINED_KEY}: {self._source} generates samples of shape {model_shape}, and the data has shape "
                f"{data_shape}. Set data.size or data.channels to match the model."
            )

        schedule = Discrete(name="discrete", alphas_cumprod=self._compute_alphas_cumprod())
        with wrap_load_errors(f"{PRETRAINED_KEY}: cannot load {self._source}"):
            unet = self._weights.load_model(diffusers.UNet2DModel, "diffusers", torch.float32)
        unet = unet.to(label_map.device).eval().requires_grad_(False)
        return DiffusersFlow(unet, self._scheduler.config.prediction_type, model_shape, schedule, label_map)

    @cached_property
    def _weights(self) -> WeightFiles:
        """The U-Net's weight files, which are downloaded on first access."""
        component = self._unet_config_path.parent.relative_to(self._directory).name
        return self._repository.fetch_weights(component, "diffusers")

    @cached_property
    def _scheduler(self) -> Any:
        """The diffusers scheduler. An unsupported class or prediction type raises an `InputError`."""
        diffusers = import_extra("diffusers", "hub")
        diffusers.logging.set_verbosity_error()
        config = read_config(self._find_config_file("scheduler", "scheduler_config.json"))
        class_name = config.get("_class_name")
        if class_name not in _SUPPORTED_SCHEDULERS or config.get("use_flow_sigmas"):
            raise InputError(
                f"{PRETRAINED_KEY}: {self._source} has a {class_name} whose noise schedule is not supported. "
                f"Use one of {', '.join(_SUPPORTED_SCHEDULERS)}, without use_flow_sigmas."
            )

        scheduler = getattr(diffusers, class_name).from_config(config)
        prediction_type = scheduler.config.prediction_type
        if prediction_type not in _SUPPORTED_PREDICTION_TYPES:
            raise InputError(
                f"{PRETRAINED_KEY}: {self._source} has prediction_type={prediction_type!r}, which is not supported. "
                f"Use one of {', '.join(_SUPPORTED_PREDICTION_TYPES)}."
            )
        return scheduler

    def _compute_alphas_cumprod(self) -> list[float]:
        """Return α² at each timestep that is sampled, from the least noisy to the noisiest.

        For a noise predictor whose schedule ends below `MIN_ALPHA`, the levels below `TRUNCATION_ALPHA` are omitted.
        """
        alphas_cumprod = self._scheduler.alphas_cumprod
        if self._scheduler.config.prediction_type == "epsilon" and alphas_cumprod[-1] < MIN_ALPHA**2:
            return alphas_cumprod[alphas_cumprod >= TRUNCATION_ALPHA**2].tolist()
        if (alphas_cumprod[:-1] > _MIN_ALPHA_CUMPROD).all():
            return alphas_cumprod.clamp_min(_MIN_ALPHA_CUMPROD).tolist()
        # Clamping would make several levels equal, and so would float32 underflow on a long schedule.
        return self._scheduler.alphas.double().cumprod(0).tolist()

    def _find_config_file(self, component: str, file_name: str) -> Path:
        """Return the path of `file_name` in the subdirectory `component` or in the root, or raise an `InputError`.

        Older repositories store all files in the root.
        """
        for path in (self._directory / component / file_name, self._directory / file_name):
            if path.is_file():
                return path
        raise InputError(
            f"{PRETRAINED_KEY}: {self._directory} has no {file_name}. "
            "Save both the UNet2DModel and its scheduler in that directory."
        )

    def _validate_pixel_space(self) -> None:
        """Raise an `InputError` if a subdirectory or model_index.json names an autoencoder."""
        class_names = {}
        for path in self._directory.glob("*/config.json"):
            class_names[path.parent.name] = read_config(path).get("_class_name")
        index_path = self._directory / "model_index.json"
        if index_path.is_file():
            for component, (_, class_name) in list_components(read_config(index_path)).items():
                class_names[component] = class_name

        for component, component_class in class_names.items():
            if _CODEC_NAME_PATTERN.search(f"{component} {component_class}"):
                raise InputError(
                    f"{PRETRAINED_KEY}: the U-Net of {self._source} operates on the latents of its {component}, a "
                    f"{component_class}, and only pixel-space U-Nets are supported. Generate images with its "
                    "pipeline, and pass them to `cfg-core score`."
                )
