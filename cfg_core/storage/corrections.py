"""Faults in the results that earlier revisions of the scoring stored.

A corrected result has a new key, so a study's next run recomputes it. This module supplies the reason for the user.
"""

import re
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from cfg_core.storage.manifest import Manifest
from cfg_core.user_code import is_code_reference

# The revision of the results that this version computes. Increment it in each release that adds a correction.
REVISION = 1


class Correction(NamedTuple):
    """A fault in the stored results of earlier revisions.

    Attributes:
        revision: The first revision without the fault.
        applies_to: Returns True if the fault affects the run that a manifest describes.
        fault: The description for the user.
    """

    revision: int
    applies_to: Callable[[Manifest], bool]
    fault: str


def _has_pairwise_scores(manifest: Manifest) -> bool:
    """Return True if the run had real samples, which pairwise scores such as KID and the copying check require."""
    return manifest.data.has_samples


def _has_custom_metrics(manifest: Manifest) -> bool:
    """Return True if the run's config sets `score.metrics`."""
    return bool(manifest.study.score.metrics)


def _uses_dinov2(manifest: Manifest) -> bool:
    """Return True if any feature space of the run is DINOv2."""
    return any(name.startswith("references/dinov2-") for name in manifest.references.values())


def _has_resized_samples(manifest: Manifest) -> bool:
    """Return True if the run had both real images and `score.reference`, the case in which samples were resized."""
    return manifest.data.has_samples and manifest.data.is_images and bool(manifest.study.score.reference)


def _has_shards_as_classes(manifest: Manifest) -> bool:
    """Return True if the classes resemble shards: they have names such as 00000, and all but the last have one size."""
    data = manifest.data
    sizes = [train + held_out for train, held_out in zip(data.counts, data.held_out_counts, strict=True)]
    return len(set(sizes[:-1])) == 1 and all(re.fullmatch(r"0\d{4,}", name) for name in data.classes)


def _uses_sana(manifest: Manifest) -> bool:
    """Return True if an external model is a Sana pipeline, as its `complex_human_instruction` argument indicates."""
    return any("complex_human_instruction" in model.get("defaults", ()) for model in manifest.pretrained)


def _uses_custom_code(manifest: Manifest) -> bool:
    """Return True if any config value, other than `name` and `out`, refers to user code such as `file.py:function`."""
    return _contains_code_reference(manifest.study.to_dict() | {"name": None, "out": None})


def _contains_code_reference(value: object) -> bool:
    """Return True if `value`, or any value nested in it, is a string such as `file.py:function`."""
    if isinstance(value, dict):
        return any(map(_contains_code_reference, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_code_reference, value))
    return isinstance(value, str) and is_code_reference(value)


def _has_detected_schedule(manifest: Manifest) -> bool:
    """Return True if cfg-core inferred an external model's noise schedule, as a note with `model.schedule=` shows."""
    notes = chain.from_iterable(model.get("notes", ()) for model in manifest.pretrained)
    return any("model.schedule=" in note for note in notes)


CORRECTIONS = (
    Correction(1, _has_pairwise_scores, "KID was biased downwards by the fixed class counts"),
    Correction(1, _has_pairwise_scores, "duplicate training rows could hide copying"),
    Correction(1, _has_custom_metrics, "a custom metric's interval could leave the metric's range"),
    Correction(1, _uses_dinov2, "images were not resized for DINOv2 as published scores resize them"),
    Correction(1, _has_resized_samples, "samples were resized before the comparison with score.reference"),
    Correction(1, _has_shards_as_classes, "numbered shard directories were taken for classes"),
    Correction(1, _uses_sana, "Sana's transformer was never loaded in float16, which most of its checkpoints need"),
    Correction(1, _uses_custom_code, "an edit to a module or a file that your code reads could go unnoticed"),
    Correction(1, _has_detected_schedule, "a model with unknown conventions was sampled under the nearest known ones"),
)


def describe_faults(manifest: Manifest) -> str | None:
    """Return a sentence that lists the faults in `CORRECTIONS` that affect the stored results of `manifest`.

    Return None if no correction after `manifest.revision` applies to the run, or if the run has no cells.
    """
    faults = [
        correction.fault
        for correction in CORRECTIONS
        if manifest.revision < correction.revision and correction.applies_to(manifest)
    ]
    if not (faults and manifest.cells):
        return None
    return f"An earlier version of cfg-core stored results with these faults: {'; '.join(faults)}."
