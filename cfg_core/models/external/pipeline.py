"""The kind of external model that is a whole diffusers pipeline: its planning and the validation of its options."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field

from cfg_core.errors import InputError, WorkError
from cfg_core.models.base import SamplerConfig
from cfg_core.models.config import ModelConfig, is_weights_file
from cfg_core.models.external.base import ExternalSampler, SampleFunction
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY
from cfg_core.models.external.pipeline_classes import match_class_names
from cfg_core.models.external.pipeline_dtypes import resolve_dtypes
from cfg_core.models.external.pipeline_files import DIT_CLASS_COUNT, PipelineDirectory, is_pipeline
from cfg_core.models.external.pipeline_sampling import PipelineSampleFunction
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.user_code import is_code_reference
from cfg_core.utils.acceleration import count_usable_gpus
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

# Arguments that would resize the images or rewrite the prompts. They default to False here.
_DISABLED_ARGUMENTS = (
    "use_resolution_binning",
    "clean_caption",
    "complex_human_instruction",
    "use_pe",
    "enable_prompt_rewrite",
)
# Arguments that would replace the conditions, the noise, the guidance or the decoded images.
_RESERVED_ARGUMENT_PATTERN = re.compile(
    r"prompt(_\d)?|class_labels|.*_embeds.*|.*_mask|generator|latents|guidance_schedule|callback.*"
    r"|num_images_per_prompt|denoising_end|output_type|return_dict"
)


class DiffusersPipeline(ExternalSampler):
    """A text-to-image or class-conditional diffusers pipeline, which is sampled by calling it.

    Attributes:
        source: A local directory, or `name@commit` on the hub.
        weights: The digest of the pipeline's files, or the hub's commit.
        weight_argument: The argument of the pipeline's call that receives w.
        parameters: The names that `sample.options` may contain.
        defaults: The arguments for which cfg-core overrides the pipeline's default.
        dtypes: The dtype name of each component. It is empty in manifests that do not record dtypes.
        offload: The value of `model.offload`.
    """

    kind: Literal["pipeline"] = "pipeline"
    source: str
    weights: str
    weight_argument: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    dtypes: dict[str, str] = Field(default_factory=dict)
    offload: str | None = None

    accepts_load_options: ClassVar[bool] = True
    batch_rows: ClassVar[int] = 8

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True if `source` is a diffusers pipeline without a `UNet2DModel`. Its configs may be downloaded."""
        if source.key != PRETRAINED_KEY or is_weights_file(source.location) or is_code_reference(source.location):
            return False
        return is_pipeline(source.location)

    @classmethod
    def from_source(cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any]) -> Self:
        """Validate the pipeline from its configs, and select each component's dtype, without loading any weights."""
        pipeline = cls._from_configs(source.location, context, fields)
        gpu_count = count_usable_gpus() if context.gpu_count is None else context.gpu_count
        return pipeline._with_load_options(context.model_config, uses_gpu=bool(gpu_count))

    @classmethod
    def _from_configs(cls, source: str, context: ModelContext, fields: Mapping[str, Any]) -> Self:
        """Validate the pipeline at `source` and describe it from its config files, without loading any weights.

        Unless `model.classes` is set, a class-conditional pipeline's labels are matched to the data's classes by name.
        The result has no `dtypes` or `offload` yet. The weight files of a local directory are read for their digest.
        """
        directory = PipelineDirectory(source)
        _validate_pipeline(directory, source, context)
        arguments = directory.call_arguments
        takes_prompts = "prompt" in arguments
        notes = []

        fields = dict(fields)
        data_classes = fields["data"].classes
        if not takes_prompts and context.model_config.classes is None:
            fields["classes"] = match_class_names(directory.model_index.get("id2label") or {}, data_classes)
            if not fields["classes"]:
                notes.append("The data's classes are mapped to the pipeline's labels in order.")
        if not takes_prompts:
            _validate_class_count(source, len(fields["classes"] or data_classes))

        defaults: dict[str, Any] = {name: False for name in _DISABLED_ARGUMENTS if arguments.get(name)}
        weight_argument = "true_cfg_scale" if "true_cfg_scale" in arguments else "guidance_scale"
        if weight_argument == "true_cfg_scale":
            defaults["negative_prompt"] = ""  # Without a negative prompt, the pipeline ignores true_cfg_scale.
            notes.append("w is the pipeline's true_cfg_scale.")
        if directory.guidance_offset:
            notes.append(f"The pipeline's guidance_scale is w − {directory.guidance_offset}.")
        if defaults:
            formatted_defaults = ", ".join(f"{name}={value!r}" for name, value in defaults.items())
            notes.append(f"The pipeline is called with {formatted_defaults}, unless sample.options overrides that.")
        if directory.pinned_source != source:
            notes.append(f"{source} is pinned to {directory.pinned_source}.")

        return cls(
            source=directory.pinned_source,
            weights=directory.compute_digest(),
            takes_prompts=takes_prompts,
            weight_argument=weight_argument,
            parameters=_list_option_names(directory, weight_argument),
            defaults=defaults,
            notes=tuple(notes),
            **fields,
        )

    def _with_load_options(self, config: ModelConfig, uses_gpu: bool) -> Self:
        """Return a copy with `model.offload` and each component's dtype, which then apply on every device."""
        dtypes = resolve_dtypes(PipelineDirectory(self.source), config.dtype, uses_gpu)
        formatted_dtypes = ", ".join(f"{component}={dtype}" for component, dtype in dtypes.items())
        note = f"The components of {self.name or 'the pipeline'} are loaded as {formatted_dtypes}."

        # `model_copy` would also copy the cached `key`, which depends on the dtypes.
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        fields.update(dtypes=dtypes, offload=config.offload, notes=(*self.notes, note))
        return type(self)(**fields)

    @property
    def dtype_name(self) -> str | None:
        """The dtype name of the U-Net or transformer, or None if the manifest records none."""
        return self.dtypes.get("unet") or self.dtypes.get("transformer")

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the files, the default arguments, any label mapping and non-float32 dtypes."""
        parts = [self.kind, self.weights, self.defaults, self.takes_prompts or self.model_labels]
        if any(dtype != "float32" for dtype in self.dtypes.values()):
            parts.append(self.dtypes)
        return compute_hash(*parts)

    def __hash__(self) -> int:
        return hash(self.key)

    def get_rejection_reason(self, w: float, sampler: SamplerConfig) -> str | None:
        """Return a message if the pipeline would disable the requested guidance at `w`, or else None.

        That applies to every w below 1, and to skip-layer guidance at w = 1.
        """
        assert isinstance(sampler, dict)
        if w < 1:
            return "w below 1, where the pipeline disables guidance"
        if w == 1 and sampler.get("skip_guidance_layers"):
            return "skip-layer guidance at w = 1, where the pipeline disables it"
        return None

    def validate_options(self, options: Mapping[str, Any]) -> None:
        """Raise an `InputError` for an option that is unknown, reserved or malformed, or that would be ignored."""
        for name, value in options.items():
            problem = self._describe_option_problem(name, value, options)
            if problem:
                raise InputError(f"sample.options.{name}: {problem}")

    def _describe_option_problem(self, name: str, value: Any, options: Mapping[str, Any]) -> str | None:
        """Return why the entry `name` of `options` is invalid, with the remedy, or None if it is valid."""
        if name == self.weight_argument:
            return "this argument is the guidance weight w. Set its values in sample.w."
        if name == "guidance_scale" and name not in self.parameters:
            return f"this model has no distilled guidance, so it would ignore {value!r}. Remove the option."
        if _RESERVED_ARGUMENT_PATTERN.fullmatch(name):
            return (
                "this argument is reserved, because the study sets the conditions, the noise, the guidance and the "
                "output format. Remove the option."
            )
        if name not in self.parameters:
            return f"the pipeline has no such argument. Use one of {format_config_value(self.parameters)}."
        if name == "negative_prompt" and value is None and name in self.defaults:
            return "with the value null, the pipeline ignores w. Set it to a string, which may be empty."
        if name.startswith("negative_prompt") and not isinstance(value, str | None):
            return f"{value!r} is not a string. Set it to the text of the negative prompt."
        if name == "skip_guidance_layers" and not isinstance(value, list | None):
            return (
                f"the pipeline would receive {value!r}, because a list of values is a sweep axis. "
                "Nest the list of layers in another list, as in [[7,8,9]]."
            )
        if name.startswith("skip_layer_") and "skip_guidance_layers" not in options:
            return "the pipeline would ignore this option. Set sample.options.skip_guidance_layers too, or remove it."
        return None

    def load(self, device: torch.device) -> SampleFunction:
        """Download and load the pipeline on `device`, and return its sampling function.

        Raises:
            WorkError: If it cannot be loaded, or if its files have changed since planning.
        """
        try:
            directory = PipelineDirectory(self.source)
            if directory.compute_digest() != self.weights:
                raise InputError(
                    f"{PRETRAINED_KEY}: the files of {self.source} have changed since the study was planned. "
                    "Evaluate the study again."
                )
            return PipelineSampleFunction(
                directory,
                device,
                dtypes=self.dtypes,
                offload=self.offload,
                defaults=self.defaults,
                weight_argument=self.weight_argument,
                takes_prompts=self.takes_prompts,
            )
        except InputError as error:
            # An unreachable network or mount is transient, so it must not be stored as a failure of the model.
            raise WorkError(str(error)) from None


def _validate_pipeline(directory: PipelineDirectory, source: str, context: ModelContext) -> None:
    """Raise an `InputError` if the pipeline is unsupported, or conflicts with the study's config."""
    reason = directory.get_unsupported_reason()
    if reason:
        raise InputError(
            f"{PRETRAINED_KEY}: {source} is a {directory.class_name}, {reason}. "
            "To evaluate it anyway, call it in a custom function, and set model.sampler to that function's factory."
        )

    config = context.model_config
    declared_keys = [key for key in ("predicts", "schedule", "null_label") if getattr(config, key) is not None]
    if declared_keys and all(not is_code_reference(location) and is_pipeline(location) for location in config.sources):
        raise InputError(
            f"model.{declared_keys[0]}: this key does not apply to the diffusers pipeline {source}. Remove it."
        )

    if "prompt" in directory.call_arguments and not context.has_prompts:
        raise InputError(
            f"data.prompts: {source} requires prompts. Set data.prompts to a text file with one prompt on each line."
        )


def _validate_class_count(source: str, class_count: int) -> None:
    """Raise an `InputError` if `class_count` exceeds the `DIT_CLASS_COUNT` labels of the pipeline `source`."""
    if class_count > DIT_CLASS_COUNT:
        raise InputError(
            f"model.classes: the study has {class_count} classes, but {source} has only {DIT_CLASS_COUNT}. "
            f"Use at most {DIT_CLASS_COUNT} classes."
        )


def _list_option_names(directory: PipelineDirectory, weight_argument: str) -> tuple[str, ...]:
    """Return the arguments of the pipeline's call that `sample.options` may set."""
    excluded_names = {weight_argument}
    if not directory.denoiser_config.get("guidance_embeds"):
        excluded_names.add("guidance_scale")  # Beside true_cfg_scale, only a guidance-distilled model reads it.
    names = [name for name in directory.call_arguments if name not in excluded_names]
    return tuple(name for name in names if not _RESERVED_ARGUMENT_PATTERN.fullmatch(name))
