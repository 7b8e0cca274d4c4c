"""The features, predictions and per-sample values that scoring needs of a range of samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

_PREFIX = "rows."


@dataclass
class SampleFeatures:
    """What `Scorer.extract_sample_features` extracts from N samples. The field names are stored in cell files.

    Attributes:
        features: The features (N, D) by the space's label.
        logits: The class logits (N, K) by the space's label, for the spaces that have them.
        predictions: The classes that the evaluator predicts (N,).
        labels: The requested classes (N,), or -1.
        values: The values (N,) of each score that is a mean over samples, by its name.
        blocked: Whether a safety checker blocked each sample (N,).
        head: The first samples themselves in the data's shape, which are checked for copies.
        preview: The first samples, reduced for the report.
    """

    features: dict[str, Tensor]
    logits: dict[str, Tensor]
    predictions: Tensor | None
    labels: Tensor
    values: dict[str, Tensor]
    blocked: Tensor
    head: Tensor
    preview: Tensor

    @property
    def is_finite(self) -> bool:
        """Whether no feature is NaN or infinite."""
        return all(features.isfinite().all() for features in self.features.values())

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`. `head` and `preview` are those of the first part."""
        return cls._combine_rows(parts, torch.cat)

    def select_rows(self, index: Tensor) -> Self:
        """Return the rows that `index`, a mask or a list of indices, selects. `head` and `preview` are unchanged."""
        return self._combine_rows([self], lambda tensors: tensors[0][index])

    def drop_samples(self) -> Self:
        """Return a copy with an empty `head` and `preview`, to save memory in every part but the first."""
        return replace(self, head=self.head[:0].clone(), preview=self.preview[:0].clone())

    def to_tensors(self) -> dict[str, Tensor]:
        """Return copies of all tensors for a file, under names such as `rows.features.raw` and `rows.labels.`."""
        tensors: dict[str, Tensor] = {}
        for field_name, value in vars(self).items():
            if isinstance(value, dict):
                tensors |= {f"{_PREFIX}{field_name}.{key}": tensor.clone() for key, tensor in value.items()}
            elif value is not None:
                tensors[f"{_PREFIX}{field_name}."] = value.clone()
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Build an instance from the `rows.*` entries of `tensors`, as `to_tensors` names them. Others are ignored."""
        fields: dict[str, Any] = {"features": {}, "logits": {}, "values": {}, "predictions": None}
        for name in tensors:
            if not name.startswith(_PREFIX):
                continue
            field_name, key = name.removeprefix(_PREFIX).split(".", 1)
            if key:
                fields[field_name][key] = tensors[name]
            else:
                fields[field_name] = tensors[name]
        return cls(**fields)

    @classmethod
    def _combine_rows(cls, parts: Sequence[Self], combine: Callable[[list[Tensor]], Tensor]) -> Self:
        """Build an instance by applying `combine` to the list of each per-row tensor of `parts`.

        `head` and `preview` are those of the first part.
        """

        def combine_by_key(mappings: list[dict[str, Tensor]]) -> dict[str, Tensor]:
            combined = {}
            for key in mappings[0]:
                combined[key] = combine([mapping[key] for mapping in mappings])
            return combined

        predictions = [part.predictions for part in parts if part.predictions is not None]
        if parts[0].predictions is not None:
            assert len(predictions) == len(parts)
        return cls(
            features=combine_by_key([part.features for part in parts]),
            logits=combine_by_key([part.logits for part in parts]),
            predictions=None if parts[0].predictions is None else combine(predictions),
            labels=combine([part.labels for part in parts]),
            values=combine_by_key([part.values for part in parts]),
            blocked=combine([part.blocked for part in parts]),
            head=parts[0].head,
            preview=parts[0].preview,
        )
