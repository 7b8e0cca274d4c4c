"""Joint convention detection for `model.checkpoints`, in which weak checkpoints inherit from the strongest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from cfg_core.errors import InputError
from cfg_core.models.external.autodetect.detection import DetectionResult
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.external.source import name_source_in_errors


class CheckpointDetection(Protocol):
    """The detected conventions of one checkpoint, before they are validated."""

    @property
    def model(self) -> ExternalModel:
        """The model with the detected conventions."""

    @property
    def result(self) -> DetectionResult:
        """The detected conventions and their denoising errors."""

    def build_validated_model(self) -> ExternalModel:
        """Return the final model, or raise an `InputError` if its conventions are unknown or wrongly declared."""


def build_checkpoint_models(
    detect_conventions: Callable[[Mapping[str, Any], Mapping[str, Any]], CheckpointDetection],
    checkpoints: Sequence[Mapping[str, Any]],
) -> list[ExternalModel]:
    """Return the validated model of each checkpoint.

    The strongest checkpoint is the one with the lowest relative denoising error. A checkpoint whose conventions are
    inconclusive or differ is detected again with those of the strongest, and keeps them if they pass validation.

    Args:
        detect_conventions: Called with a checkpoint's fields and the conventions that it inherits.
        checkpoints: For each checkpoint, the fields that every external model has.

    Raises:
        InputError: If a checkpoint fails validation. The message names its file.
    """

    def detect_checkpoint(fields: Mapping[str, Any], inherited: Mapping[str, Any]) -> CheckpointDetection:
        """Detect one checkpoint's conventions, and name its file in any `InputError`."""
        with name_source_in_errors(fields["checkpoint"]):
            return detect_conventions(fields, inherited)

    def validate_detection(detection: CheckpointDetection) -> ExternalModel:
        """Return the validated model of `detection`, and name its file in any `InputError`."""
        with name_source_in_errors(detection.model.checkpoint):
            return detection.build_validated_model()

    detections = [detect_checkpoint(fields, {}) for fields in checkpoints]
    strongest = min(detections, key=lambda detection: detection.result.relative_error or float("inf"))
    strongest_model = validate_detection(strongest)
    if strongest.result.relative_error is None:  # All checkpoints are weak, or the data has no samples.
        return [validate_detection(detection) for detection in detections]

    models = []
    for fields, detection in zip(checkpoints, detections, strict=True):
        inherited = _select_inherited_values(detection.result, strongest.result)
        if detection is strongest or not inherited:
            models.append(validate_detection(detection))
            continue
        try:
            model = validate_detection(detect_checkpoint(fields, inherited))
        except InputError:
            # The checkpoint contradicts the inherited conventions. This raises unless its detection is conclusive.
            models.append(validate_detection(detection))
        else:
            note = f"Undeclared conventions are those of {strongest_model.name}, which has the lowest denoising error."
            models.append(model.model_copy(update={"notes": (*model.notes, note)}))
    return models


def _select_inherited_values(result: DetectionResult, strongest: DetectionResult) -> dict[str, Any]:
    """Return the config values that a checkpoint with the detection `result` inherits from `strongest`.

    They are the conventions of `strongest`, with its `classes` and `null_label` where `result` is inconclusive about
    those. The dictionary is empty if `result` confirms the same conventions and needs neither label value. A null label
    that was measured not to be unconditional is not inherited, since the checkpoint may have been trained with p = 0.
    """
    label_values: dict[str, Any] = {}
    if result.classes != strongest.classes and (result.is_weak or not result.order_is_sure):
        label_values["classes"] = strongest.classes
    if strongest.null_label is not None and (result.is_weak or result.null_acts is None):
        label_values["null_label"] = strongest.null_label

    has_same_conventions = result.conventions == strongest.conventions
    if has_same_conventions and not (result.is_weak or result.avoidable_error or label_values):
        return {}
    return strongest.conventions | label_values
