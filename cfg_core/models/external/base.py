"""The base classes of external models and external samplers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cfg_core.data.dataset import DataInfo, build_balanced_labels
from cfg_core.errors import WorkError
from cfg_core.flow.noise import derive_seed
from cfg_core.models.base import Model
from cfg_core.models.config import ModelConfig
from cfg_core.models.external.source import ModelContext, ModelSource, name_source_in_errors
from cfg_core.storage.store import Record
from cfg_core.user_code import UserCode
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.file_digests import compute_path_digest

_SEED_MODULUS = 2**31  # Every library's random generator accepts seeds below this value.


class ExternalModel(BaseConfig, Model):
    """A model that the study does not train. Each subclass is an entry of `registry.MODEL_KINDS`.

    It has no training variance, so it can be ranked against another model from paired sampling noise alone. Its fields
    are stored in the manifest.

    Attributes:
        kind: The class's name in the registry, which selects the class that parses the stored fields.
        name: The value of the results column `model`. It is empty in a study of one model.
        data: The metadata of the study's data.
        classes: The model's class names in label order, or an empty tuple if they equal `data.classes`.
        checkpoint: The file that the model's factory loads, if any.
        checkpoint_key: The digest of that file.
        seed: The index of a repeated run, which selects the sampling noise.
        p: The probability of label dropout, or None if it is unknown. It is 0 for a model without a null label and 1
            for a model without classes, since training with those values leaves the same branches untrained.
        notes: Messages for the user about the detected conventions.
        accepts_load_options: Whether `model.dtype` and `model.offload` apply.
    """

    kind: str
    name: str = ""
    data: DataInfo
    classes: tuple[str, ...] = ()
    checkpoint: str | None = None
    checkpoint_key: str | None = None
    seed: int = 0
    p: float | None = None
    notes: tuple[str, ...] = ()

    accepts_load_options: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True if `source` names a model of this kind. It is called before the data is opened."""

    @classmethod
    def keeps_image_size(cls, source: ModelSource, config: ModelConfig) -> bool:
        """Return True if the model's image size is fixed, so that the data must not be downscaled far below it."""
        return True

    @classmethod
    def is_unconditional(cls, source: ModelSource) -> bool:
        """Return True if the metadata of `source` shows that the model takes no condition."""
        return False

    @classmethod
    def from_source(cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any]) -> "ExternalModel":
        """Construct and validate one model. A kind implements either this method or `build_groups`.

        Args:
            source: A source that `matches_source` accepted.
            context: The study's config and data.
            fields: The values of `data`, `classes` and `name`, and with `model.checkpoints` also of `checkpoint` and
                `checkpoint_key`.

        Raises:
            InputError: If the model cannot be used with this config or data.
        """
        raise NotImplementedError

    @classmethod
    def build_groups(
        cls, source: ModelSource, context: ModelContext, field_sets: Sequence[Mapping[str, Any]]
    ) -> list["ModelGroup"]:
        """Construct and validate all models of `source`.

        Args:
            source: A source that `matches_source` accepted.
            context: The study's config and data.
            field_sets: The `fields` of `from_source` for each file of `model.checkpoints`, or else a single set.

        Returns:
            The models, grouped so that those of one group differ only in their seed.

        Raises:
            InputError: If a model cannot be used. In a study of several models, the message names its location.
        """
        groups: list[ModelGroup] = []
        for fields in field_sets:
            location = fields.get("checkpoint", source.location)
            with name_source_in_errors(location if fields["name"] else None):
                groups.append((cls.from_source(source, context, fields),))
        return groups

    @classmethod
    def get_sample_overrides(cls, models: Sequence[Any], sample_count: int | None) -> dict[str, Any]:
        """Return the values of the `sample` section that the study's `models` of this kind determine.

        Raises:
            InputError: If they cannot supply `sample_count` samples, which is the value of `sample.count`.
        """
        return {}

    def load(self, device: torch.device) -> Any:
        """Load the model on `device`, as a flow or a sampling function, whichever its evaluation task calls.

        A subclass must implement this method unless its `can_generate` is False.
        """
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def user_code(self) -> list[UserCode]:
        """The user code that runs when the model is loaded."""
        return [value for _, value in self if isinstance(value, UserCode)]

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the study's labels: the data's classes or, for unlabelled data, the model's classes."""
        return self.data.classes or self.classes

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample as a guidance method receives it, which is the latent shape if there is a codec."""
        return self.data.shape

    @property
    def result_columns(self) -> Record:
        """The values that identify the model in a results row: `p`, `schedule` and, if it has a name, `model`."""
        columns: Record = {"p": None, "schedule": None}
        if self.name:
            columns["model"] = self.name
        return columns

    @property
    def requires_prompt_text(self) -> bool:
        """Whether the model's conditions are prompt strings."""
        return False

    @property
    def accepts_prompt_file(self) -> bool:
        """Whether `data.prompts` applies."""
        return self.requires_prompt_text

    def read_prompts(self) -> list[str] | None:
        """Return the prompts that its samples were generated from, or None if the study chooses the prompts."""
        return None

    def get_sample_labels(self, count: int) -> np.ndarray | None:
        """Return `count` stratified indices of `class_names`, or None if neither the data nor the model has classes."""
        return self.build_labels(count) if self.class_names else None

    def build_labels(self, count: int) -> np.ndarray:
        """Return the labels of a cell's samples, (count,), as indices of `class_names`. Every prefix is stratified.

        The classes have the data's frequencies, or equal ones for unlabelled data. `class_names` must not be empty.
        """
        if self.data.classes:
            return build_balanced_labels(self.data.counts, count)
        return np.resize(np.random.default_rng(0).permutation(len(self.classes)), count)

    @property
    def model_labels(self) -> list[int]:
        """For each entry of `class_names`, its class index in the model."""
        if not self.data.classes:
            return list(range(len(self.classes)))
        indices = {name: index for index, name in enumerate(self.classes or self.data.classes)}
        return [indices[name] for name in self.data.classes]


# The models of one variant, which differ only in their seed.
ModelGroup = tuple[ExternalModel, ...]


class SamplerOutput(NamedTuple):
    """One batch of an external sampler's samples.

    Attributes:
        values: uint8 images, (N, C, H, W), or float32 values in the data's units, (N, *shape).
        blocked: A mask, (N,), of the samples that a safety checker replaced with a black image.
    """

    values: Tensor
    blocked: Tensor


class SampleFunction(Protocol):
    """A loaded external sampler."""

    def __call__(self, conditions: list[Any], seeds: list[int], w: float, **options: Any) -> SamplerOutput:
        """Generate one sample for each condition.

        Args:
            conditions: Prompts, or labels in the model's numbering.
            seeds: The seed of each sample.
            w: The guidance weight.
            **options: One entry of `sample.options`.
        """


class ExternalSampler(ExternalModel):
    """An external model that implements guidance and sampling itself.

    Attributes:
        takes_prompts: Whether the conditions are prompts instead of labels.
        batch_rows: The batch size if `sample.batch_size` is not set.
        config_key: The config key that errors about the samples name.
    """

    takes_prompts: bool

    evaluation_task: ClassVar[str] = "cfg_core.execution.tasks.cells.external_sampler:ExternalSamplerEvaluationTask"
    accepts_options: ClassVar[bool] = True
    requires_sampler_check: ClassVar[bool] = True
    batch_rows: ClassVar[int] = 64
    config_key: ClassVar[str] = "model.pretrained"

    @abstractmethod
    def load(self, device: torch.device) -> SampleFunction:
        """Load the model on `device`, and return its sampling function."""

    @property
    def requires_prompt_text(self) -> bool:
        """Whether the model's conditions are prompt strings, which is the field `takes_prompts`."""
        return self.takes_prompts

    @property
    def dtype_name(self) -> str | None:
        """The compute dtype of the denoiser, or None if user code chooses it."""
        return None

    @property
    def may_use_training_mode(self) -> bool:
        """Whether planning found a module in training mode that the sampler can reach."""
        return False

    def find_modules(self, function: SampleFunction) -> list[nn.Module]:
        """Return the modules of the loaded sampler `function` whose training mode the user controls.

        The default is an empty list, for a sampler that cfg-core loads itself.
        """
        return []


def derive_sample_seeds(noise_seed: int, indices: Sequence[int]) -> list[int]:
    """Return a distinct 31-bit seed for each of the sample `indices`, derived from `noise_seed`."""
    base_seed = derive_seed("sample", noise_seed)
    return [(base_seed + index) % _SEED_MODULUS for index in indices]


def load_verified_model(model: ExternalModel, device: torch.device) -> Any:
    """Load `model` on `device`, and verify that its checkpoint still has the digest `model.checkpoint_key`.

    A running training job may overwrite a checkpoint, whose samples would then be stored under the wrong key. The
    digest is computed after loading, so that a write during loading is detected too.

    Raises:
        WorkError: If the checkpoint is missing or has changed.
    """
    if model.checkpoint is None:
        return model.load(device)

    path = Path(model.checkpoint)
    if not path.exists():
        raise WorkError(f"{path} no longer exists. Set model.checkpoints to its new path and evaluate the study again.")
    loaded_model = model.load(device)
    if compute_path_digest(path) != model.checkpoint_key:
        raise WorkError(f"{path} has changed since the study was planned. Evaluate the study again.")
    return loaded_model
