"""The result of convention detection: its cache, its validation against the config, and its notes for the user."""

import gc
import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import torch
import yaml
from pydantic import Field

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError, UndertrainedModelError
from cfg_core.models.external.autodetect.candidates import find_contradicted_fields, has_required_fields
from cfg_core.models.external.autodetect.error_hints import describe_remedies
from cfg_core.models.external.conventions import Conventions
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_cache_directory, get_or_compute
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

_ALGORITHM_VERSION = 3  # Increment this when a change to detection can alter a cached result.
_MAX_INLINE_CLASS_COUNT = 30


class DetectionResult(BaseConfig):
    """What convention detection determined about one model. It is cached as JSON under these field names.

    Attributes:
        conventions: The config values of the best `Conventions`. It is empty if the model's files state them.
        is_weak: Whether the model denoises no better than the baseline, so that `conventions` are only assumed.
        relative_error: As in `GoodnessOfFit`. It is None for a weak model, and if nothing was measured.
        avoidable_error: As in `GoodnessOfFit`. It is positive if even the best conventions fail that test.
        classes: The class names in the model's order.
        order_is_sure: Whether the denoising errors confirm that order.
        null_label: The label that means "no class", or None.
        null_acts: Whether the tested label behaves as a null label, or None if that is unknown.
        is_unconditional: Whether labels have no effect on the model's output.
    """

    conventions: dict[str, Any] = Field(default_factory=dict)
    is_weak: bool = False
    relative_error: float | None = None
    avoidable_error: float = 0.0
    classes: tuple[str, ...]
    order_is_sure: bool = False
    null_label: int | None
    null_acts: bool | None = None
    is_unconditional: bool = False


def get_or_detect(detect: Callable[[], DetectionResult], *key_parts: Any) -> DetectionResult:
    """Return the result of `detect`, cached on this machine under the JSON-serializable `key_parts`."""

    def compute_result() -> dict[str, Any]:
        """Run `detect`, release its GPU memory, and return its result as JSON values."""
        result = detect()
        if torch.cuda.is_initialized():  # The workers need the GPU memory that detection used.
            gc.collect()
            torch.cuda.empty_cache()
        return result.model_dump(mode="json")

    return DetectionResult.from_mapping(
        get_or_compute("checks", compute_hash(_ALGORITHM_VERSION, *key_parts), compute_result)
    )


def validate_conventions(
    result: DetectionResult, declared: Mapping[str, Any], data: DataInfo, shape: tuple[int, ...]
) -> None:
    """Validate that `result.conventions` are confirmed by the real samples, or are exactly as declared.

    A complete declaration is accepted even if it fails the goodness-of-fit test. An exact model of data with another
    variance fails in the same way as a model with other betas, and only the user can distinguish the two.

    Nothing is checked if `result.conventions` is empty, as for a diffusers U-Net, whose files state them.

    Args:
        result: The detection result.
        declared: The values that the user set under `model`, by name.
        data: The description of the data set.
        shape: The shape of one sample in the model's space, for the error message.

    Raises:
        InputError: If the conventions are neither confirmed nor declared.
    """
    if not result.conventions:
        return
    conventions = Conventions.from_values(**result.conventions)
    declared = {name: value for name, value in declared.items() if name in Conventions._fields}
    if has_required_fields(declared) and Conventions.from_values(**declared) == conventions:
        return

    if not data.has_samples:
        cause = "the data has no samples"
    elif result.is_weak:
        cause = "it denoises real samples little better than a Gaussian baseline"
    elif result.avoidable_error:
        cause = (
            "no known convention fits. Even with the closest one, changing the time or the scale removes "
            f"{result.avoidable_error:.0%} of its denoising error. The model may be undertrained, be trained on other "
            "data, or use a convention that must be declared"
        )
    else:
        return
    error_type = UndertrainedModelError if data.has_samples else InputError
    raise error_type(
        f"model.pretrained: the model's conventions cannot be detected, because {cause}. Set model.predicts and "
        "model.schedule to their values in training, model.time and model.units if they differ from the defaults, and "
        f"model.null_label for CFG.\n{describe_remedies(shape)}"
    )


def validate_declarations(
    result: DetectionResult, declared: Mapping[str, Any], assumed_classes: tuple[str, ...], model_name: str
) -> None:
    """Validate that no declared convention, null label or class order contradicts `result`.

    Args:
        result: The detection result.
        declared: The values that the user set under `model`, by name.
        assumed_classes: The class order before detection. If it was not declared, torchvision's lexicographic order
            is accepted too.
        model_name: How the error refers to the model.

    Raises:
        InputError: If a declaration contradicts `result`. The last line of the message has the overrides that
            correct it.
    """
    corrections = {}
    declared_conventions = {name: value for name, value in declared.items() if name in result.conventions}
    if declared_conventions:
        for name in find_contradicted_fields(Conventions.from_values(**result.conventions), declared_conventions):
            corrections[name] = result.conventions[name]
    if declared.get("null_label", result.null_label) != result.null_label:
        corrections["null_label"] = result.null_label
    is_implicit_torchvision_order = "classes" not in declared and result.classes == tuple(sorted(assumed_classes))
    if result.classes != assumed_classes and not is_implicit_torchvision_order:
        corrections["classes"] = result.classes

    if corrections:
        keys = ", ".join(f"model.{name}" for name in corrections)
        origin = "declared" if corrections.keys() <= declared.keys() else "assumed"
        raise InputError(
            f"{keys}: {model_name} does not work with the {origin} values, so its samples would be wrong. Its "
            "denoising error on real samples is significantly lower with other values. "
            f"Set:\n{_format_overrides(corrections)}"
        )


def build_detection_notes(
    result: DetectionResult, declared: Mapping[str, Any], assumed_classes: tuple[str, ...], data: DataInfo
) -> list[str]:
    """Return the notes that tell the user what was detected, and what could not be verified.

    Args:
        result: The detection result.
        declared: The values that the user set under `model`, by name.
        assumed_classes: The class order before detection.
        data: The description of the data set.
    """
    if result.conventions and not data.has_samples:
        return ["The data has no samples, so the model's declarations were not checked."]

    notes = [
        _describe_poor_fit(result),
        _describe_assumed_null_label(result, declared),
        _describe_failed_null_label(result, len(assumed_classes)),
        _describe_detected_values(result, declared),
        _describe_class_order(result, declared, assumed_classes, data),
    ]
    return [note for note in notes if note]


def _describe_poor_fit(result: DetectionResult) -> str | None:
    """Return a note if the model is no better than the baseline or fails the goodness-of-fit test, else None."""
    if result.is_weak:
        return (
            "The model denoises real samples little better than a Gaussian baseline, so its declarations could not be "
            "checked. It may be undertrained, be trained on other data, or use conventions that cannot be declared."
        )
    if result.avoidable_error:
        return (
            f"The model is sampled as declared, but changing the time or the scale removes "
            f"{result.avoidable_error:.0%} of its denoising error. Unless it is undertrained or was trained on other "
            "data, model.schedule, model.time or model.units differs from its value in training, which degrades the "
            "scores."
        )
    return None


def _describe_assumed_null_label(result: DetectionResult, declared: Mapping[str, Any]) -> str | None:
    """Return a note if the null label in use was neither declared nor confirmed by a test, else None."""
    if "null_label" in declared or result.null_acts or result.null_label is None:
        return None
    return f"The model's last class embedding, {result.null_label}, is assumed to be its null label."


def _describe_failed_null_label(result: DetectionResult, class_count: int) -> str | None:
    """Return a note if the tested label was measured not to act as a null label, else None.

    If `result` has no null label, the tested label is `class_count`, which follows the last class.
    """
    if result.null_acts is not False:
        return None
    label = class_count if result.null_label is None else result.null_label
    note = (
        f"Label {label} does not act as a null label. The model may be undertrained, or have been trained without "
        "label dropout."
    )
    if result.null_label is None:
        note += f" To use it for CFG, set model.null_label={label}."
    return note


def _describe_detected_values(result: DetectionResult, declared: Mapping[str, Any]) -> str | None:
    """Return a note with the config overrides that were detected and not declared, or None if there are none."""
    detected_values = {}
    if result.conventions and not (result.is_weak or result.avoidable_error):
        reported_names = {
            "predicts",
            "schedule",
            "time",
            "units",
            *Conventions.from_values(**result.conventions).get_non_default_fields(),
        }
        reported_names -= declared.keys()
        detected_values = {name: value for name, value in result.conventions.items() if name in reported_names}
    if "null_label" not in declared and result.null_acts:
        detected_values["null_label"] = result.null_label
    return f"Detected from real samples: {_format_overrides(detected_values)}" if detected_values else None


def _describe_class_order(
    result: DetectionResult, declared: Mapping[str, Any], assumed_classes: tuple[str, ...], data: DataInfo
) -> str | None:
    """Return a note if the model ignores labels, or its class order was changed or is unverified, else None.

    On labelled data, an unconfirmed order needs no note if it was declared or is lexicographic.
    """
    if data.conditions:  # Such a model receives the data's class indices.
        return None
    if result.is_unconditional:
        return (
            "Labels have no effect on the model, so it is unconditional. To guide it, set sample.guidance=classifier."
        )
    if result.classes != assumed_classes:
        return "The model's classes are in torchvision's order, which is lexicographic, and not in the data's order."
    if not data.classes:
        return "The data has no labels, so the order of the model's classes was not checked."
    if not result.order_is_sure and "classes" not in declared and assumed_classes != tuple(sorted(assumed_classes)):
        override = _format_override("classes", sorted(assumed_classes))
        return (
            "The order of the model's classes could not be detected, so the data's order is assumed. If the model was "
            f"trained with torchvision's ImageFolder, which has a different order, set {override}"
        )
    return None


def _format_override(name: str, value: Any) -> str:
    """Return `model.NAME=VALUE`, quoted for a shell. A long class list is written to a file, which VALUE names."""
    if name == "classes" and len(value) > _MAX_INLINE_CLASS_COUNT:
        path = get_cache_directory("checks") / f"classes-{compute_hash(value)}.txt"
        path.write_text("\n".join(value), "utf-8")
        text = str(path)
    elif name == "classes":
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    elif isinstance(value, dict):
        text = yaml.safe_dump(value, default_flow_style=True).strip()
    else:
        text = "null" if value is None else format_config_value(value).replace(" ", "")
    return shlex.quote(f"model.{name}={text}")


def _format_overrides(values: Mapping[str, Any]) -> str:
    """Return a shell-quoted `model.NAME=VALUE` for each of `values`, separated by spaces.

    A long class list is written to a file in the cache directory, which VALUE names.
    """
    return " ".join(_format_override(name, value) for name, value in values.items())
