"""The causes that the errors of convention detection name."""

from types import SimpleNamespace

import pytest

from cfg_core.errors import InputError, UndertrainedModelError
from cfg_core.models.external.autodetect.detection import DetectionResult, validate_conventions, validate_declarations

CLASSES = ("a", "b")


@pytest.mark.parametrize("declared", [{}, {"classes": CLASSES}])
def test_class_order_error_mentions_declaration_only_if_declared(declared):
    result = DetectionResult(classes=CLASSES[::-1], null_label=2)
    with pytest.raises(InputError, match=r"^model\.classes") as error:
        validate_declarations(result, declared, CLASSES, "the model")
    assert ("declared" in str(error.value)) == bool(declared)


def test_poor_fit_error_names_undertraining():
    conventions = {"predicts": "velocity", "schedule": "linear"}
    result = DetectionResult(conventions=conventions, avoidable_error=0.2, classes=CLASSES, null_label=2)
    with pytest.raises(UndertrainedModelError, match=r"20%.*undertrained"):
        validate_conventions(result, {}, SimpleNamespace(has_samples=True), (4,))
