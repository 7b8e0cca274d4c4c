"""A cfg-core checkpoint as `model.pretrained`. Its header contains all conventions, so none is detected."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from cfg_core.data.compatibility import validate_same_samples
from cfg_core.data.dataset import DataInfo
from cfg_core.data.source import format_indented_list
from cfg_core.errors import InputError
from cfg_core.flow.determinism import validate_flow_determinism
from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Schedule
from cfg_core.models.checkpoints import restore_network
from cfg_core.models.config import ModelConfig, is_weights_file
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY
from cfg_core.models.external.flow_adapter import ExternalFlow
from cfg_core.models.external.pretrained import PretrainedFlow
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.models.specs import FlowSpec, TrainedFlow
from cfg_core.storage.integrity import IntegrityError, TensorFileReader
from cfg_core.storage.store import Record, split_location
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.base_config import serialize_config
from cfg_core.utils.file_digests import compute_path_digest
from cfg_core.utils.formatting import format_short_repr
from cfg_core.utils.hashing import compute_hash


def read_header(path: str) -> Record | None:
    """Return the metadata in the header of a weights file that cfg-core stored, or None for any other path.

    Raises:
        InputError: If `path` is a damaged safetensors file.
    """
    if not (is_weights_file(path) and Path(path).is_file()):
        return None
    store, name = split_location(path)
    header = store.read_record(name)
    if header is None and name.endswith(".safetensors"):
        with Path(path).open("rb") as file:
            try:
                TensorFileReader(file, Path(path).stat().st_size).verify_checksum()
            except IntegrityError as reason:
                raise InputError(
                    f"{PRETRAINED_KEY}: {path} is damaged: {reason}. Restore it, or run its study again."
                ) from None
    return header


def is_flow_header(header: Record) -> bool:
    """Return True if `header` describes a flow, and not an evaluator, a guiding classifier or another file."""
    return header.get("recipe", {}).get("role") == "flow"


class RelabelledFlow(ExternalFlow):
    """A trained flow that accepts the study's labels, which `label_map` translates as in `ExternalFlow`.

    The names of this class and of its attributes are hashed by `compute_fingerprint` and must not change (see
    `FlowModule`).
    """

    accepts_shared_time = True

    def __init__(self, flow: TrainedFlow, label_map: Tensor) -> None:
        super().__init__(flow.shape, flow.schedule, label_map)
        self._flow = flow

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling, which is that of the wrapped trained flow."""
        return self._flow.batch_rows

    def get_network(self) -> Any:
        """Return the network of the wrapped trained flow."""
        return self._flow.get_network()

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the trained flow's velocity, after translating the study's labels `y` to its labels."""
        return self._flow.velocity(x, t, self._rows[y], **network_arguments)


class NativeCheckpoint(PretrainedFlow):
    """A flow that another study trained. `source` and `checkpoint` are both its path.

    Attributes:
        recipe: The training spec in the checkpoint's header.
    """

    kind: Literal["checkpoint"] = "checkpoint"  # type: ignore[assignment]
    recipe: FlowSpec

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True if `source` is a weights file that cfg-core stored."""
        return source.header is not None

    @classmethod
    def keeps_image_size(cls, source: ModelSource, config: ModelConfig) -> bool:
        """Return True if the checkpoint is a latent model, for which the data must not be downscaled by default."""
        assert source.header is not None
        return bool(source.header["recipe"].get("codec"))

    @classmethod
    def is_unconditional(cls, source: ModelSource) -> bool:
        """Return False, since with p = 1 only the cells that need the conditional branch are rejected."""
        return False

    @classmethod
    def from_source(cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any]) -> Self:
        """Load and validate the checkpoint `source` with `from_file`. Of `fields`, it uses only `data` and `name`."""
        assert source.header is not None
        return cls.from_file(context.model_config, source.location, source.header, fields["data"], fields["name"])

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the checkpoint file, the study's data and the label mapping."""
        return compute_hash(self.kind, self.checkpoint_key, self.data.key, self.model_labels)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def user_code(self) -> list[UserCode]:
        """The custom factories of the network and of the codec that the checkpoint's header contains."""
        return self.recipe.user_code

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one network input in training, which is the latent shape if the checkpoint has a codec."""
        return self.recipe.shape

    @property
    def result_columns(self) -> Record:
        """The columns that identify the model in the results, with its label dropout probability `p`."""
        return super().result_columns | {"p": self.p}

    def _format_untrained_branch_reason(self, reason: str) -> str:
        """Return `reason`, which attributes an untrained branch to p, unchanged: this model was trained with that p."""
        return reason

    @property
    def schedule_name(self) -> str:
        """The value of the results column `schedule`: the display name of the training schedule."""
        return str(self.recipe.schedule)

    @property
    def continuous_schedule(self) -> Schedule:
        """The training schedule in the checkpoint's header, which is always continuous."""
        return self.recipe.schedule

    @property
    def guide_schedule(self) -> Any:
        """The training schedule, which a guiding classifier must share.

        Raises:
            InputError: If the model uses latents, or was standardised for other data than the study's.
        """
        trained_data = self.recipe.data
        if self.recipe.codec or (trained_data.centre, trained_data.spread) != (self.data.centre, self.data.spread):
            raise InputError(
                "sample.guidance: the guiding classifier is trained on this study's data, so it cannot guide "
                f"{self.checkpoint}, which uses latents or was standardised for other data. Use cfg instead."
            )
        return self.recipe.schedule

    @classmethod
    def from_file(cls, config: ModelConfig, path: str, header: Record, data: DataInfo, name: str) -> Self:
        """Validate a checkpoint, and return it as an external model.

        The flow is loaded and run on the CPU, to verify that it is deterministic.

        Args:
            config: The study's `model` section.
            path: The checkpoint's path.
            header: The result of `read_header(path)`.
            data: The metadata of the study's data.
            name: The model's name in the results.

        Raises:
            InputError: If the model is not class-conditional, was trained on incompatible data, contradicts `config`,
                or contains user code that this machine does not trust.
        """
        spec = FlowSpec.from_mapping(header["recipe"])
        _validate_data(spec.data, data, path)
        _validate_declarations(config, spec, path)
        model = cls(
            source=path,
            checkpoint=path,
            checkpoint_key=compute_path_digest(Path(path)),
            recipe=spec,
            name=name,
            data=data,
            classes=() if spec.data.classes == data.classes else spec.data.classes,
            null_label=len(spec.data.classes),
            p=spec.p,
        )

        for code in model.user_code:
            _validate_trust(code, path)
        with wrap_user_errors(PRETRAINED_KEY):
            flow = model.load(torch.device("cpu"))
            validate_flow_determinism(flow, torch.arange(len(model.class_names)), PRETRAINED_KEY)
        return model

    def load(self, device: torch.device) -> Flow:
        """Load the frozen flow on `device`, with the study's labels and the attributes `p`, `data` and `decode`."""
        assert self.checkpoint is not None
        store, name = split_location(self.checkpoint)
        trained_flow = restore_network(store, name, self.recipe, device)

        flow: Any = RelabelledFlow(trained_flow, self._label_map.to(device))
        flow.p = self.p
        flow.data = self.data
        flow.decode = trained_flow.decode
        return flow


def _validate_trust(code: UserCode, path: str) -> None:
    """Raise an `InputError` unless this machine trusts `code`, which the checkpoint `path` contains.

    A study has no `--trust-code` flag, so the error names a command that has one.
    """
    try:
        code.require_trust(path, trust_code=False)
    except InputError as error:
        message = f"{PRETRAINED_KEY}: {error}"
        if "--trust-code" in str(error):
            message += f" For a study, first run: cfg-core sample {path} --trust-code"
        raise InputError(message) from None


def _validate_data(trained_data: DataInfo, data: DataInfo, path: str) -> None:
    """Validate that the checkpoint `path`, trained on `trained_data`, generates samples and classes of `data`.

    Raise an `InputError` if it takes captions or vector conditions, if the samples' kind, shape or columns differ, or
    if `data` has a class that it was not trained on.
    """
    if trained_data.embedding:
        raise InputError(
            f"{PRETRAINED_KEY}: {path} was trained on captions or vector conditions, and a pretrained flow receives "
            "only labels. Run cfg-core evaluate on its study's output directory instead."
        )
    validate_same_samples(trained_data, data, f"{PRETRAINED_KEY}: {path}")
    unknown_classes = [name for name in data.classes if name not in trained_data.classes]
    if unknown_classes:
        raise InputError(
            f"{PRETRAINED_KEY}: {path} was not trained on the following classes. Remove them from the data:"
            f"{format_indented_list(unknown_classes)}"
        )


def _validate_declarations(config: ModelConfig, spec: FlowSpec, path: str) -> None:
    """Validate that `config` declares no value that differs from the `spec` of the checkpoint `path`.

    A different `schedule`, `predicts`, `null_label` or `classes` raises an `InputError`. Nothing is checked if
    `model.pretrained` also has a factory or a diffusers model, which the declarations then describe.
    """
    if config.sources:  # The declarations then describe the other entries of `model.pretrained`.
        return

    recorded_values = {
        "schedule": spec.schedule.to_config_value(),
        "predicts": spec.predicts,
        "null_label": len(spec.data.classes),
        "classes": list(spec.data.classes),
    }
    declared_values = serialize_config(config)
    for name, recorded_value in recorded_values.items():
        if declared_values[name] not in (None, recorded_value):
            raise InputError(
                f"model.{name}: {path} records {format_short_repr(recorded_value)}, not "
                f"{format_short_repr(declared_values[name])}. Remove model.{name}."
            )
