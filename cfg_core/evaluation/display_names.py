"""Display names of metrics, and the sets of metric names that are displayed or analysed differently."""

from cfg_core.evaluation.metrics.base import UNBOUNDED, format_distance_label
from cfg_core.evaluation.metrics.collection import MetricNames, find_metric

PROPORTION_METRICS = MetricNames(lambda metric: metric.is_proportion)
SIGNED_METRICS = MetricNames(lambda metric: metric.value_range == UNBOUNDED)
DISCRETE_METRICS = MetricNames(lambda metric: metric.is_discrete)
# A constraint on one of these applies only in the first feature space.
FEATURE_DEPENDENT_METRICS = MetricNames(lambda metric: metric.depends_on_features)


def format_distance_name(space_name: str) -> str:
    """Return the name of the Fréchet distance in the feature space `space_name`, such as "FID" or "FD-dinov2"."""
    return format_distance_label(space_name, "FID")


def format_score_name(column: str, space_name: str) -> str:
    """Return the name of the score `column` within a sentence.

    Args:
        column: A registered metric, or any other column, which is its own name.
        space_name: The registry name of the feature space, and not a user's label for it.
    """
    metric = find_metric(column)
    return metric.format_label(space_name) if metric else column
