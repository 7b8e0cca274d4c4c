"""The kind of external model that is a user's sampling function, which `model.sampler` names."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.models.external.base import ExternalSampler, ModelGroup, SampleFunction, SamplerOutput
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.models.factories import compute_callable_digest, load_callable
from cfg_core.models.fingerprint import find_modules
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

_SAMPLER_KEY = "model.sampler"
_MAX_CHANNEL_COUNT = 4


class UserSampler(ExternalSampler):
    """A user's function `(conditions, seeds, w, **options) -> samples`, which a factory returns.

    Attributes:
        source: The factory.
        weights: The digest of the tensors and values that the function can reach.
        parameters: The names that `sample.options` may contain, or None if the function accepts any name.
        has_training_modules: Whether the function can reach a module in training mode.
    """

    kind: Literal["sampler"] = "sampler"
    source: UserCode
    weights: str = ""
    parameters: tuple[str, ...] | None = None
    has_training_modules: bool = False

    config_key: ClassVar[str] = _SAMPLER_KEY

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True if `source` is the value of `model.sampler`."""
        return source.key == _SAMPLER_KEY

    @classmethod
    def from_source(cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any]) -> Self:
        """Load the sampler on the CPU, validate its signature, and record its digest, options and training mode."""
        factory = UserCode.from_reference(source.location, _SAMPLER_KEY)
        model = cls(source=factory, takes_prompts=context.has_prompts, **fields)
        with wrap_user_errors(_SAMPLER_KEY):
            function = model._load_function(torch.device("cpu"))
            parameters = _get_option_parameters(function)
            weights = model._compute_digest(function, _select_required_options(parameters, context.options))

        accepts_any_option = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        inspected_fields = {
            "weights": weights,
            "parameters": None if accepts_any_option else [parameter.name for parameter in parameters],
            "has_training_modules": any(module.training for module in model.find_modules(function)),
        }
        return cls(**dict(model) | inspected_fields)

    @classmethod
    def build_groups(
        cls, source: ModelSource, context: ModelContext, field_sets: Sequence[Mapping[str, Any]]
    ) -> list[ModelGroup]:
        """Return a group of one sampler for each of `field_sets`.

        Raises:
            InputError: If there are neither prompts nor classes to condition on, or if a sampler is invalid.
        """
        if not (context.has_prompts or field_sets[0]["classes"] or context.dataset.info.classes):
            raise InputError(
                f"{_SAMPLER_KEY}: the data has no labels or captions to condition on. "
                "Set data.prompts or model.classes."
            )
        return super().build_groups(source, context, field_sets)

    @property
    def may_use_training_mode(self) -> bool:
        """Whether the function could reach a module in training mode when it was loaded for planning."""
        return self.has_training_modules

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the factory's code, the weights, the checkpoint and any label mapping."""
        conditions = self.takes_prompts or self.model_labels
        return compute_hash(self.kind, self.source.key, self.weights, self.checkpoint_key, conditions)

    def __hash__(self) -> int:
        return hash(self.key)

    def find_modules(self, function: SampleFunction) -> list[nn.Module]:
        """Return the modules that the loaded sampler `function` can reach."""
        return find_modules(function, self.source.module.partition(".")[0])

    def validate_options(self, options: Mapping[str, Any]) -> None:
        """Raise an `InputError` if `options` has a name that the user's function does not accept."""
        if self.parameters is None:
            return
        for name in options:
            if name not in self.parameters:
                raise InputError(
                    f"sample.options: the sampler has no parameter {name!r}. "
                    f"Use one of {format_config_value(self.parameters)}, or add the parameter to the sampler."
                )

    def load(self, device: torch.device) -> SampleFunction:
        """Load the user's function on `device`, and wrap it so that its samples are validated and converted."""
        function = self._load_function(device)

        def generate_samples(conditions: list[Any], seeds: list[int], w: float, **options: Any) -> SamplerOutput:
            """Call the user's function, and return its samples on the CPU. There must be one for each seed."""
            samples = _convert_samples(function(conditions, seeds, w, **options))
            if len(samples) != len(seeds):
                raise InputError(
                    f"{_SAMPLER_KEY}: the sampler returned {len(samples)} samples for {len(seeds)} seeds. "
                    "Return one sample for each seed."
                )
            return SamplerOutput(values=samples, blocked=torch.zeros(len(samples), dtype=torch.bool))

        return generate_samples

    def _load_function(self, device: torch.device) -> Any:
        """Call the user's factory for `device`, with any `checkpoint`, and return its result unvalidated."""
        return load_callable(self.source, self.data, device, classes=len(self.class_names), checkpoint=self.checkpoint)

    def _compute_digest(self, function: Any, options: Mapping[str, Any]) -> str:
        """Return the digest of `function`, which is called with `options` only if it cannot be fully inspected."""

        def compute_test_outputs() -> Tensor:
            """Return one sample for a fixed condition, with seed 0 and w = 2."""
            conditions = ["a photograph"] if self.takes_prompts else [0]
            return _convert_samples(function(conditions, [0], 2.0, **options))

        return compute_callable_digest(function, self.source, self.data, compute_test_outputs)


def _get_option_parameters(function: Any) -> list[inspect.Parameter]:
    """Validate the signature of the sampler `function`, and return its parameters after (conditions, seeds, w)."""
    if not callable(function):
        raise InputError(
            f"{_SAMPLER_KEY}: the factory returned a value of type {type(function).__name__}. "
            "It must return a function (conditions, seeds, w) -> samples."
        )

    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    try:
        signature.bind_partial([], [], 1.0)
    except TypeError:
        raise InputError(
            f"{_SAMPLER_KEY}: the sampler has the signature {signature}. It must accept (conditions, seeds, w)."
        ) from None
    return list(signature.parameters.values())[3:]


def _select_required_options(parameters: Sequence[inspect.Parameter], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` for the `parameters` without a default, or raise an `InputError`.

    The error is raised if `options` lacks one of those parameters.
    """
    required_options = {}
    for parameter in parameters:
        if parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.name not in options:
            raise InputError(
                f"sample.options: the sampler's parameter {parameter.name!r} has no default. "
                f"Set sample.options.{parameter.name}."
            )
        required_options[parameter.name] = options[parameter.name]
    return required_options


def _convert_samples(samples: Any) -> Tensor:
    """Convert a sampler's return value to a CPU tensor.

    Args:
        samples: A tensor, an array, or a sequence of arrays or PIL images.

    Returns:
        uint8 images of shape (N, C, H, W), or float32 vectors of shape (N, D).

    Raises:
        InputError: If the samples are neither. Float images are rejected, because the ranges [0, 1] and [-1, 1] cannot
            always be distinguished.
    """
    if not isinstance(samples, Tensor):
        samples = torch.from_numpy(np.stack([_to_array(sample) for sample in samples]))
    samples = samples.detach().cpu()
    if samples.ndim == 2:
        return samples.float()

    if samples.ndim not in (3, 4) or samples.dtype != torch.uint8:
        raise InputError(
            f"{_SAMPLER_KEY}: the sampler returned {samples.dtype} values of shape {tuple(samples.shape)}. "
            "It must return PIL images, uint8 images or vectors. "
            "For pixels in [-1, 1], return (127.5 * x + 128).clamp(0, 255).byte()."
        )
    if samples.ndim == 3:
        return samples[:, None]
    is_channels_last = samples.shape[3] <= _MAX_CHANNEL_COUNT < samples.shape[1]
    return samples.permute(0, 3, 1, 2) if is_channels_last else samples


def _to_array(sample: Any) -> np.ndarray:
    """Return one sample as an array. A PIL image with a palette or an alpha channel is converted to RGB."""
    if isinstance(sample, Image.Image) and sample.mode not in ("L", "RGB"):
        sample = sample.convert("RGB")
    return np.asarray(sample)
