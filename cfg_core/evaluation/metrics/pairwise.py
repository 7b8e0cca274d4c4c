"""KID, precision, recall, density and coverage, which share one pass over all pairs of samples."""

from cfg_core.evaluation.metrics.base import (
    NON_NEGATIVE,
    UNBOUNDED,
    UNIT_INTERVAL,
    Metric,
    MetricInputs,
    MetricValue,
    format_distance_label,
)


class PairwiseMetric(Metric):
    """A score of `compare_feature_sets_with_influence`, which runs once for all of them."""

    requires_real_samples = True

    def compute(self, inputs: MetricInputs) -> MetricValue:
        """Return the value, without an interval, from the cached comparison of real and generated features."""
        assert inputs.paired_sets is not None
        scores, _ = inputs.paired_sets.comparison
        return MetricValue(scores[self.name])


class Kid(PairwiseMetric):
    """The squared maximum mean discrepancy with a cubic kernel (Bińkowski et al. 2018)."""

    description = (
        "Another distance to the real data, which does not depend on the number of samples. Its scale is arbitrary "
        "and it can be negative, so compare it only within this study."
    )
    direction = "minimise"
    value_range = UNBOUNDED  # An unbiased estimate of a distance near 0 can be negative by chance.

    def format_label(self, space_name: str) -> str:
        """Return "KID" in Inception's features, and a name such as "KD-dinov2" in any others."""
        return format_distance_label(space_name, "KID")


class Precision(PairwiseMetric):
    """The fraction of samples inside the k-nearest-neighbour ball of a real sample (Kynkäänniemi et al. 2019)."""

    description = "The fraction of samples that lie near real data. It is low when samples look wrong."
    direction = "maximise"
    value_range = UNIT_INTERVAL
    is_proportion = True


class Recall(PairwiseMetric):
    """The fraction of real samples inside the k-nearest-neighbour ball of a sample (Kynkäänniemi et al. 2019)."""

    description = "The fraction of real data that lies near some sample. It is low when samples lack variety."
    direction = "maximise"
    value_range = UNIT_INTERVAL
    is_proportion = True


class Density(PairwiseMetric):
    """The mean number of real samples' balls that contain a sample, divided by k (Naeem et al. 2020)."""

    description = (
        "Like precision, but it counts how much real data each sample is near. Far above 1, samples crowd into the "
        "most typical places."
    )
    direction = "maximise"
    value_range = NON_NEGATIVE

    def format_description(self) -> str | None:
        """Return `description` without appending "Higher is better.", since a density far above 1 is not better."""
        return self.description


class Coverage(PairwiseMetric):
    """The fraction of real samples whose k-nearest-neighbour ball contains a sample (Naeem et al. 2020)."""

    description = (
        "The fraction of real data with a sample among its nearest neighbours. It is low when a kind is missing."
    )
    direction = "maximise"
    value_range = UNIT_INTERVAL
    is_proportion = True
