"""Pretrained flows: a user's callable, or a diffusers U-Net."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from cfg_core.data.dataset import Dataset
from cfg_core.errors import InputError
from cfg_core.flow.determinism import validate_flow_determinism
from cfg_core.flow.loss import Prediction
from cfg_core.flow.model import Flow
from cfg_core.flow.noise import sample_noise
from cfg_core.flow.schedules import Schedule
from cfg_core.models.base import FlowModel
from cfg_core.models.codecs import Codec, ModelSpace
from cfg_core.models.config import ModelConfig, is_weights_file
from cfg_core.models.external.autodetect.detection import (
    DetectionResult,
    build_detection_notes,
    get_or_detect,
    validate_conventions,
    validate_declarations,
)
from cfg_core.models.external.autodetect.detector import ConventionDetector
from cfg_core.models.external.autodetect.labels import LabelMapping
from cfg_core.models.external.base import ExternalModel, ModelGroup
from cfg_core.models.external.checkpoint_set import build_checkpoint_models
from cfg_core.models.external.conventions import Conventions, build_label_map
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY, DiffusersUNetDirectory
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.models.factories import compute_callable_digest, load_callable
from cfg_core.registry import SCHEDULES
from cfg_core.storage.store import Record
from cfg_core.user_code import UserCode, is_code_reference, wrap_user_errors
from cfg_core.utils.base_config import serialize_config
from cfg_core.utils.devices import resolve_device
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

_CPU = torch.device("cpu")
# The test outputs of a fingerprint cover this many times for each label, up to the limit on their total count.
_TEST_TIMES_PER_LABEL = 25
_MAX_TEST_INPUT_COUNT = 300
_SHAPE_TEST_TIMES = (0.3, 0.7)


def load_diffusers(
    source: str, device: torch.device | str = "cpu", *, null_label: int | None = None, classes: int | None = None
) -> Flow:
    """Load a diffusers `UNet2DModel` with its scheduler, as a model for `cfg_core.sample`.

    Args:
        source: A directory or a hub name.
        device: The device of the model.
        null_label: The index in the U-Net's class embedding that selects the unconditional branch.
        classes: The number of classes of a U-Net with `class_embed_type="timestep"`, which has no embedding table. The
            default is `null_label`.

    Returns:
        The flow. For an unconditional U-Net, its only label is its attribute `null_label`, and it is sampled at w = 0.

    Raises:
        InputError: If the model is not supported, or if its number of classes is unknown.
    """
    directory = DiffusersUNetDirectory(source)
    embedding_count = directory.class_embedding_count
    if embedding_count is not None:
        class_count = embedding_count if null_label is None else embedding_count - 1
    else:
        class_count = classes or null_label or 0
        if class_count < 1:
            raise InputError(
                f"{source} has class_embed_type='timestep', which does not record the number of classes. "
                "Pass that number as classes=."
            )

    label_map = build_label_map(class_count, null_label).to(resolve_device(device))
    flow = directory.load(None, label_map)
    flow.p = _infer_dropout_probability(embedding_count == 0, null_label)
    return flow


def _infer_dropout_probability(is_unconditional: bool, null_label: int | None) -> float | None:
    """Return the label dropout probability p that would leave the same branch untrained as an external model's.

    It is 1 for an unconditional model, 0 for one without a null label, and None (unknown) if both branches exist.
    """
    if is_unconditional:
        return 1.0
    return 0.0 if null_label is None else None


class PretrainedFlow(ExternalModel, FlowModel):
    """An external network that the study samples with cfg-core's guidance methods and solvers.

    Attributes:
        source: The factory of a callable, or the directory or hub name of a diffusers U-Net.
        predicts: The quantity that a callable outputs. It is None for a U-Net.
        declared_schedule: A callable's declared or detected schedule, as a config value. It is None for a U-Net.
        unusual: A callable's other conventions, as `Conventions.get_non_default_fields` returns them.
        codec: The autoencoder in whose latent space a callable operates, if any.
        null_label: The network's label for the unconditional branch, if any.
        weights: The fingerprint of a callable, or the digest of a U-Net's files.
    """

    kind: Literal["flow"] = "flow"
    source: str | UserCode
    predicts: Prediction | None = None
    declared_schedule: Any = None
    unusual: dict[str, Any] = Field(default_factory=dict)
    codec: Codec | None = None
    null_label: int | None = None
    weights: str = ""

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True for any entry of `model.pretrained` that is not a weights file."""
        return source.key == PRETRAINED_KEY and not is_weights_file(source.location)

    @classmethod
    def keeps_image_size(cls, source: ModelSource, config: ModelConfig) -> bool:
        """Return True if `model.codec` is set, since the data of a latent model must not be downscaled by default."""
        return bool(config.codec)

    @classmethod
    def is_unconditional(cls, source: ModelSource) -> bool:
        """Return True if `source` is a diffusers U-Net without class embeddings. A factory always gives False."""
        if is_code_reference(source.location):
            return False
        return DiffusersUNetDirectory(source.location).class_embedding_count == 0

    @classmethod
    def from_source(cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any]) -> ExternalModel:
        """Load the model, detect its undeclared conventions on the real samples, and validate the declared ones."""
        return cls._detect_conventions(source, context, fields, {}).build_validated_model()

    @classmethod
    def build_groups(
        cls, source: ModelSource, context: ModelContext, field_sets: Sequence[Mapping[str, Any]]
    ) -> list[ModelGroup]:
        """Return a group of one validated model for each of `field_sets`.

        The conventions of `model.checkpoints` are detected jointly, so that an undertrained checkpoint can inherit
        those of the checkpoint with the lowest denoising error.
        """
        if not context.model_config.checkpoints:
            return super().build_groups(source, context, field_sets)

        detect_conventions = partial(cls._detect_conventions, source, context)
        return [(model,) for model in build_checkpoint_models(detect_conventions, field_sets)]

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the code, the weights, the data, the conventions, the labels and the codec."""
        code_key = self.source.key if isinstance(self.source, UserCode) else None
        parts = [code_key, self.weights, self.data.key, self.predicts, self.declared_schedule, self.null_label]
        # These parts are hashed only if they are set, so that keys from storage format 1 stay valid.
        if self.classes:
            parts.append(self.model_labels)
        if self.unusual:
            parts.append(self.unusual)
        if self.codec:
            parts.append(self.codec.key)
        return compute_hash(*parts)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def user_code(self) -> list[UserCode]:
        """The custom factories of the network and of the codec, which run when the model is loaded."""
        sources = (self.source, self.codec and self.codec.source)
        return [source for source in sources if isinstance(source, UserCode)]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one network input: the latent shape of `codec` if there is one, or else the data's shape."""
        return self.codec.shape if self.codec else self.data.shape

    @property
    def result_columns(self) -> Record:
        """The columns that identify the model in the results, with `schedule_name` as its `schedule`."""
        return super().result_columns | {"schedule": self.schedule_name}

    def _format_untrained_branch_reason(self, reason: str) -> str:
        """Return the user-facing cause of an untrained branch: `reason`, or for p = 0 that the null label is unset.

        An external model's p = 0 encodes only the absence of a null label, and is not a training value.
        """
        return reason if self.p else "model.null_label is not set"

    @property
    def schedule_name(self) -> str:
        """The value of the results column `schedule`: a callable's schedule, or "discrete" for a diffusers U-Net."""
        return str(self._conventions.schedule) if self.declared_schedule else "discrete"

    @property
    def continuous_schedule(self) -> Schedule | None:
        """A callable's continuous schedule, or None for a DDPM schedule or a diffusers U-Net."""
        schedule = self._conventions.schedule if self.declared_schedule else None
        return schedule if isinstance(schedule, Schedule) else None

    @property
    def guide_schedule(self) -> Any:
        """The guiding classifier's schedule as a config value: the model's if it is in `SCHEDULES`, else "cosine".

        Raises:
            InputError: If the model uses a codec or non-default units.
        """
        if self.codec or "units" in self.unusual:
            space = "the latents of model.codec" if self.codec else "other model.units"
            raise InputError(
                "sample.guidance: the guiding classifier is trained on pixels in [-1, 1] or on standardised vectors, "
                f"so it cannot guide a model that uses {space}. Use cfg instead."
            )
        schedule = self.continuous_schedule
        return self.declared_schedule if schedule and schedule.name in SCHEDULES else "cosine"

    def load(self, device: torch.device) -> Flow:
        """Load the flow on `device`, with `data` and a `decode` that converts solver outputs to the data's units."""
        flow: Any
        if isinstance(self.source, UserCode):
            flow = self._build_flow(self._load_network(device), device)
            units = self._conventions.units
        else:
            flow = DiffusersUNetDirectory(self.source).load(self.data.shape, self._label_map.to(device))
            units = "standardised"

        autoencoder = self.codec.load(self.data, device) if self.codec else None
        flow.p = self.p
        flow.data = self.data
        flow.decode = ModelSpace(self.data, device, units, autoencoder).decode
        return flow

    @classmethod
    def _detect_conventions(
        cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any], inherited: Mapping[str, Any]
    ) -> "UnvalidatedDetection":
        """Test a model on the data, and detect the conventions that the config does not declare.

        Args:
            source: A factory, or a diffusers U-Net.
            context: The study's config and data.
            fields: The common fields of external models, as in `from_source`.
            inherited: Another checkpoint's conventions, `null_label` or `classes`, which are treated as declared.

        Raises:
            InputError: If neither the data nor the model has classes, if `model.units` is a pixel range for data
                other than images, or if the model cannot be run. Declarations are not yet compared with the result.
        """
        config = context.model_config
        dataset = context.dataset
        fields = {**fields, "classes": inherited.get("classes", fields["classes"])}
        classes = fields["classes"] or dataset.info.classes
        if not classes:
            raise InputError(
                "model.classes: the data has no labels. Set model.classes to the model's class names or their number."
            )
        if isinstance(config.units, tuple) and not dataset.info.is_images:
            raise InputError(
                f"model.units: the pixel range {format_config_value(config.units)} applies only to images. "
                "Set model.units to standardised or own."
            )

        is_callable = is_code_reference(source.location)
        declarable_keys = ("null_label", *Conventions._fields) if is_callable else ("null_label",)
        declared = dict(inherited)
        for key, value in serialize_config(config).items():
            if key in declarable_keys and value is not None:
                declared[key] = value

        with wrap_user_errors(PRETRAINED_KEY):
            if is_callable:
                codec = Codec.from_source(config.codec, dataset.info) if config.codec else None
                code = UserCode.from_reference(source.location, PRETRAINED_KEY)
                model, result = cls(source=code, codec=codec, **fields)._inspect_callable(dataset, declared)
            else:
                null_label = _resolve_unet_null_label(source.location, config.null_label, len(classes))
                model, result = cls(source=source.location, null_label=null_label, **fields)._inspect_unet(dataset)

        if isinstance(config.classes, str | tuple):  # A class count does not declare an order.
            declared["classes"] = classes
        return UnvalidatedDetection(model=model, result=result, declared=declared, assumed_classes=classes)

    def _inspect_callable(self, dataset: Dataset, declared: dict[str, Any]) -> tuple[Self, DetectionResult]:
        """Load, run and validate the user's callable, and detect its conventions and labels on the real samples.

        Detection is cached on disk. It is skipped if `dataset` has no samples, and the `declared` config values are
        then assumed.

        Returns:
            A copy of this model with the callable's digest, conventions and labels, and the detection result.

        Raises:
            InputError: If the callable fails, is nondeterministic or returns the wrong shape.
        """
        assert isinstance(self.source, UserCode)
        network = self._load_network(_CPU)
        labels = LabelMapping(self._model_classes, declared.get("null_label"))
        conventions = {key: value for key, value in declared.items() if key in Conventions._fields}
        detector = ConventionDetector(network, self._load_network, dataset, conventions, labels, self.codec)

        # The network is hashed before its first call, which may add state to it.
        digest = compute_callable_digest(network, self.source, self.data, detector.compute_test_outputs)
        # Detection would misreport a nondeterministic network as a poor fit.
        detector.validate_determinism(detector.runnable_conventions)
        if dataset.info.has_samples:
            model_key = self._replace_fields(weights=digest).key
            result = get_or_detect(detector.run_detection, model_key, conventions, labels)
        else:
            result = DetectionResult(conventions=detector.get_assumed_conventions().to_dict(), **labels._asdict())

        model = self._apply_detection(result)
        if model._conventions != detector.runnable_conventions:
            detector.validate_determinism(model._conventions)
        detector.validate_time_range(model._conventions)

        if detector.has_computed_test_outputs:
            # Some state cannot be inspected, so the digest covers test outputs. They must use the detected conventions.
            network = self._load_network(_CPU)
            digest = compute_callable_digest(
                network, self.source, self.data, lambda: model._compute_test_outputs(model._build_flow(network))
            )

        first_and_last_labels = torch.tensor([0, len(self.class_names) - 1])
        model._evaluate_on_noise(model._build_flow(network), torch.tensor(_SHAPE_TEST_TIMES), first_and_last_labels)
        return model._replace_fields(weights=digest), result

    def _inspect_unet(self, dataset: Dataset) -> tuple[Self, DetectionResult]:
        """Load, run and validate the diffusers U-Net, and detect its class order and null label on the real samples.

        Detection is cached on disk. It is skipped if the U-Net is unconditional or `dataset` has no samples.

        Returns:
            A copy of this model with the U-Net's digest and labels, and the detection result.

        Raises:
            InputError: If the U-Net cannot be loaded, is nondeterministic or does not match the data's shape.
        """
        assert isinstance(self.source, str)
        directory = DiffusersUNetDirectory(self.source)
        labels = LabelMapping(self._model_classes, self.null_label)
        # identity_map[y] equals y for negative labels too, so the detector can pass any label to the U-Net.
        label_bound = max(len(labels.classes), abs(self.null_label or 0)) + 2
        identity_map = torch.arange(-label_bound, label_bound).roll(label_bound)
        flow = directory.load(self.data.shape, identity_map)
        model = self._replace_fields(weights=directory.key)

        class_labels = self._label_map[:-1]
        self._evaluate_on_noise(flow, torch.tensor(_SHAPE_TEST_TIMES), class_labels[[0, -1]])
        validate_flow_determinism(flow, class_labels, PRETRAINED_KEY)

        result = DetectionResult(**labels._asdict(), is_unconditional=directory.class_embedding_count == 0)
        if dataset.info.has_samples and not result.is_unconditional:
            detector = ConventionDetector(flow, lambda device: deepcopy(flow).to(device), dataset, {}, labels)
            conventions = Conventions.from_values(flow.schedule, "velocity")
            result = get_or_detect(lambda: detector.run_detection(conventions), model.key, labels)
        return model._apply_detection(result), result

    def _replace_fields(self, **fields: Any) -> Self:
        """Return a validated copy with new values for `fields`. Unlike `model_copy`, it resets the cached `key`."""
        current_fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**current_fields | fields)

    def _apply_detection(self, result: DetectionResult) -> Self:
        """Return a copy with the labels and conventions of `result`."""
        fields: dict[str, Any] = {
            "null_label": result.null_label,
            "classes": () if result.classes == self.data.classes else result.classes,
        }
        if result.conventions:
            conventions = Conventions.from_values(**result.conventions)
            fields["predicts"] = conventions.predicts
            fields["declared_schedule"] = conventions.schedule.to_config_value()
            fields["unusual"] = conventions.get_non_default_fields()
        return self._replace_fields(**fields)

    @property
    def _conventions(self) -> Conventions:
        """A callable's `Conventions`, rebuilt from the stored fields."""
        return Conventions.from_values(self.declared_schedule, self.predicts, **self.unusual)

    @property
    def _model_classes(self) -> tuple[str, ...]:
        """All class names of the model, in its label order."""
        return self.classes or self.data.classes

    @property
    def _label_map(self) -> Tensor:
        """The network's label for each of the study's labels, followed by its null label."""
        full_label_map = build_label_map(len(self._model_classes), self.null_label)
        return full_label_map[[*self.model_labels, -1]]

    def _load_network(self, device: torch.device) -> Any:
        """Call the user's factory in `source`, with any `checkpoint`, and return its callable for `device`.

        The copy of a live module is converted to float32, which is the dtype of its inputs.
        """
        assert isinstance(self.source, UserCode)
        network = load_callable(
            self.source,
            self.data,
            device,
            shape=self.input_shape,
            classes=len(self._model_classes),
            checkpoint=self.checkpoint,
        )
        return network.float() if self.source.is_live and isinstance(network, nn.Module) else network

    def _build_flow(self, network: Any, device: torch.device = _CPU) -> Flow:
        """Wrap the loaded callable `network` as a flow that applies the model's conventions and label map."""
        return self._conventions.build_flow(network, self.input_shape, self._label_map.to(device))

    def _compute_test_outputs(self, flow: Flow) -> Tensor:
        """Return velocities on fixed inputs that cover every label and, within the input limit, the time range."""
        label_count = len(self.class_names)
        if self.null_label is not None:
            label_count += 1
        input_count = max(label_count, min(label_count * _TEST_TIMES_PER_LABEL, _MAX_TEST_INPUT_COUNT))
        t = (torch.arange(input_count) + 0.5) / input_count
        y = torch.arange(input_count) % label_count

        batches = zip(t.split(flow.batch_rows), y.split(flow.batch_rows), strict=True)
        return torch.cat([self._evaluate_on_noise(flow, t_batch, y_batch) for t_batch, y_batch in batches])

    @torch.no_grad()
    def _evaluate_on_noise(self, flow: Flow, t: Tensor, y: Tensor) -> Tensor:
        """Return the velocity at fixed noise, for times `t` and labels `y`, (N,), and validate its shape."""
        x = sample_noise(0, range(len(y)), self.input_shape)
        velocity = flow.velocity(x, t, y)
        if velocity.shape != x.shape:
            raise InputError(
                f"{PRETRAINED_KEY}: the model converts the shape {tuple(x.shape)} into {tuple(velocity.shape)}. "
                "Its output must have the shape of x."
            )
        return velocity


class UnvalidatedDetection(NamedTuple):
    """The outcome of convention detection for one model, before validation.

    Attributes:
        model: The model with the detected conventions.
        result: The detected conventions and their denoising errors.
        declared: The config values that the user declared or that the model inherited.
        assumed_classes: The class order that was assumed before detection.
    """

    model: PretrainedFlow
    result: DetectionResult
    declared: Mapping[str, Any]
    assumed_classes: tuple[str, ...]

    def build_validated_model(self) -> PretrainedFlow:
        """Validate the detection, and return the model with its inferred label dropout probability `p` and `notes`.

        Raises:
            InputError: If its conventions are unknown or wrongly declared.
        """
        model, result, declared, assumed_classes = self
        validate_conventions(result, declared, model.data, model.input_shape)
        validate_declarations(result, declared, assumed_classes, model.name or "the model")
        p = None if model.data.conditions else _infer_dropout_probability(result.is_unconditional, result.null_label)
        return model._replace_fields(
            p=p,
            notes=build_detection_notes(result, declared, assumed_classes, model.data),
        )


def _resolve_unet_null_label(source: str, null_label: int | None, class_count: int) -> int | None:
    """Return the declared `null_label` or, if the U-Net has exactly one extra class embedding, the last index.

    If neither applies, return None. A U-Net without an embedding table is not validated.

    Raises:
        InputError: If the size of the embedding table does not match the classes and the null label.
    """
    embedding_count = DiffusersUNetDirectory(source).class_embedding_count
    if not embedding_count:
        return null_label
    if null_label is None and embedding_count == class_count + 1:
        return class_count

    expected_count = class_count if null_label is None else class_count + 1
    if embedding_count != expected_count or not 0 <= (null_label or 0) < embedding_count:
        raise InputError(
            f"{PRETRAINED_KEY}: {source} has {embedding_count} class embeddings and the data has {class_count} "
            "classes. The U-Net requires one embedding for each class, and for CFG one for the null label. That is "
            "the last embedding, unless model.null_label is set to another index."
        )
    return null_label
