"""FID, and its variants at other sample counts."""

from typing import TYPE_CHECKING

import torch

from cfg_core.evaluation.intervals import compute_fid_interval
from cfg_core.evaluation.metrics.base import (
    NON_NEGATIVE,
    UNBOUNDED,
    Metric,
    MetricInputs,
    MetricValue,
    format_distance_label,
)

if TYPE_CHECKING:
    from cfg_core.evaluation.spec import EvaluationSpec


class Fid(Metric):
    """The Fréchet distance between Gaussians fitted to the real and the generated features."""

    description = "How far the samples as a whole lie from the real data."
    direction = "minimise"
    value_range = NON_NEGATIVE
    supports_low_fidelity = True

    def compute(self, inputs: MetricInputs) -> MetricValue:
        """Compute the Fréchet distance with its 95% interval, whose ends are NaN if there are too few samples."""
        estimate = inputs.frechet_estimate
        return MetricValue(
            estimate.distance, compute_fid_interval(estimate, inputs.strata.numpy(), inputs.features.shape[1])
        )

    def format_label(self, space_name: str) -> str:
        """Return "FID" in Inception's features, and a name such as "FD-dinov2" in any others."""
        return format_distance_label(space_name, "FID")


class FidInfinity(Metric):
    """FID extrapolated to an infinite sample count (Chong and Forsyth 2020)."""

    description = "An estimate of the distance that infinitely many samples would have."
    direction = "minimise"
    value_range = UNBOUNDED  # The estimate is clamped at 0, but an interval over seeds may extend below it.

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Extrapolate FID to an infinite sample count, or return None if `score.extrapolate` is disabled."""
        if not inputs.extrapolate:
            return None
        features = inputs.features
        if inputs.needs_shuffling:
            features = features[torch.randperm(len(features), generator=torch.Generator().manual_seed(0))]
        return MetricValue(inputs.reference.extrapolate_distance(features))

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if `score.extrapolate` is enabled."""
        return spec.extrapolate

    def format_label(self, space_name: str) -> str:
        """Return a label such as "FID at infinite count" or "FD-dinov2 at infinite count"."""
        return f"{format_distance_label(space_name, 'FID')} at infinite count"


class FidAtFloorCount(Metric):
    """FID of as many samples as the floor has, so that both have the same small-sample bias."""

    description = (
        "The same distance from only as many samples as there are held-out real ones. Fewer samples score worse, so "
        "this is the one to compare with the floor."
    )
    value_range = NON_NEGATIVE
    depends_on_features = False  # This only affects constraints, and a study cannot constrain this metric.

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Compute FID from only the first `inputs.floor_count` samples, as many as the held-out real data is scored on.

        The result is None if that count is 0, or is not less than the number of samples.
        """
        if not 0 < inputs.floor_count < len(inputs.features):
            return None
        return MetricValue(inputs.reference.compute_distance(inputs.features[: inputs.floor_count]))

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return False: an objective cannot name this metric, which only cells larger than the held-out split have."""
        return False

    def format_label(self, space_name: str) -> str:
        """Return a label such as "FID at the floor's count". The floor is the score of held-out real data."""
        return f"{format_distance_label(space_name, 'FID')} at the floor's count"
