"""Access to the registered metrics: looking them up, selecting them by property, and computing them all."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from cfg_core.evaluation.condition_scores import get_score_names
from cfg_core.evaluation.metrics.base import Metric, MetricInputs
from cfg_core.evaluation.metrics.condition import summarize_sample_values
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.registry import METRICS


@cache
def _load_metric(name: str) -> Metric:
    """Return the cached instance of the registered metric `name`."""
    return METRICS[name.partition(".")[0]](name)


def is_later_condition_score(name: str) -> bool:
    """Return True for a score of a condition after the first, such as `accuracy.bold`, and for its interval's ends."""
    metric_name, _, condition_name = name.partition(".")
    return bool(condition_name) and metric_name in METRICS and METRICS[metric_name].is_per_condition


def find_metric(name: str) -> Metric | None:
    """Return the registered metric `name`, or None for a custom metric or a column of a user's table."""
    return _load_metric(name) if name in METRICS or is_later_condition_score(name) else None


def list_metrics(first: Sequence[str] = (), last: Sequence[str] = ()) -> list[Metric]:
    """Return all metrics in the registry's order, with the names in `first` and `last` moved to the two ends."""
    middle = [name for name in METRICS if name not in first and name not in last]
    return [_load_metric(name) for name in (*first, *middle, *last)]


def get_metric_names(spec: EvaluationSpec, is_low_fidelity: bool = False) -> list[str]:
    """Return the metrics that every cell of `spec` has in the first feature space, at low or at full fidelity.

    The names include those of custom metrics. The forward pass count is omitted, since `spec` does not determine it.
    """
    available = [metric for metric in list_metrics() if metric.is_available(spec)]
    names = [metric.name for metric in available if metric.supports_low_fidelity]
    for name in filter(is_later_condition_score, get_score_names(spec.data).values()):
        if spec.alignment or not name.startswith("alignment."):
            names.append(name)
    names += [metric.name for metric in spec.metrics]
    if not is_low_fidelity:
        names += [metric.name for metric in available if not metric.supports_low_fidelity]
    return names


class MetricNames(Collection[str]):
    """A view of the names of the registered metrics that satisfy `predicate`, with those in `first` at the start."""

    def __init__(self, predicate: Callable[[Metric], bool] = lambda metric: True, first: Sequence[str] = ()) -> None:
        self._predicate = predicate
        self._first = first

    def __contains__(self, name: object) -> bool:
        """Return whether `name` is a registered metric that satisfies the predicate."""
        metric = find_metric(name) if isinstance(name, str) else None
        return metric is not None and self._predicate(metric)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names that satisfy the predicate: those in `first`, then the others in registry order."""
        return (metric.name for metric in list_metrics(self._first) if self._predicate(metric))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def compute_metrics(inputs: MetricInputs, metrics: Sequence[Metric]) -> dict[str, float]:
    """Compute those of `metrics` that apply to `inputs`, and return their values and interval ends by column name."""
    scores: dict[str, float] = {}
    for metric in metrics:
        result = metric.compute(inputs) if metric.should_compute(inputs) else None
        if result is not None:
            scores |= result.to_columns(metric.name)
    return scores


def compute_cell_scores(inputs: MetricInputs) -> dict[str, float]:
    """Compute one cell's columns in the order of results.csv: low-fidelity metrics, custom metrics, the others."""
    metrics = list_metrics()
    scores = compute_metrics(inputs, [metric for metric in metrics if metric.supports_low_fidelity])
    for name, values in inputs.sample_values.items():
        if is_later_condition_score(name):
            scores |= compute_metrics(inputs, [_load_metric(name)])
        elif name not in METRICS:
            scores |= summarize_sample_values(values).to_columns(name)
    return scores | compute_metrics(inputs, [metric for metric in metrics if not metric.supports_low_fidelity])
