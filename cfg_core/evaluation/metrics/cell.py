"""Metrics that a study measures once for each cell, whatever the feature space."""

from typing import TYPE_CHECKING

from cfg_core.evaluation.metrics.base import NON_NEGATIVE, UNIT_INTERVAL, Metric, MetricInputs, MetricValue

if TYPE_CHECKING:
    from cfg_core.evaluation.spec import EvaluationSpec


class CellMetric(Metric):
    """A metric whose value is in `MetricInputs.cell_scores` if it was measured."""

    depends_on_features = False

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Return the metric's entry in `inputs.cell_scores`, without an interval, or None if it was not measured."""
        value = inputs.cell_scores.get(self.name)
        return None if value is None else MetricValue(value)

    def should_compute(self, inputs: MetricInputs) -> bool:
        """Return True for any `inputs`, since `compute` only looks up an existing value."""
        return True


class TrainDistance(CellMetric):
    """The samples' median distance to the training set, divided by that of held-out data."""

    label = "distance to training data"
    description = "How far samples are from their nearest training sample. Far below 1 suggests copies."
    value_range = NON_NEGATIVE
    real_data_value = 1
    requires_real_samples = True


class CopiedFraction(CellMetric):
    """The fraction of samples that `score_copying` flags as copies of training samples."""

    label = "fraction copied"
    description = "The fraction of samples that lie suspiciously near one training sample."
    value_range = UNIT_INTERVAL
    real_data_value = 0.01
    is_proportion = True
    requires_real_samples = True


class BlockedFraction(CellMetric):
    """The fraction of samples that a safety checker blocked. Only cells with a blocked sample have it."""

    value_range = UNIT_INTERVAL
    is_proportion = True

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return False: an objective cannot name this metric, since cells without a blocked sample lack it."""
        return False


class ForwardPassCount(CellMetric):
    """The forward passes for each sample. The evaluation task counts them, and adds them to its record."""

    value_range = NON_NEGATIVE
    is_discrete = True

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return False, since `spec` does not show whether forward passes can be counted. The study's plan does."""
        return False
