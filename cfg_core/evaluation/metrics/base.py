"""The base class of metrics, and the inputs that they are computed from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from torch import Tensor

from cfg_core.evaluation.frechet import FrechetEstimate, Gaussian
from cfg_core.evaluation.intervals import Range
from cfg_core.evaluation.pairwise import FeatureSet, KidInfluence, compare_feature_sets_with_influence

if TYPE_CHECKING:
    from cfg_core.evaluation.spec import EvaluationSpec

UNIT_INTERVAL: Range = (0, 1)
NON_NEGATIVE: Range = (0, math.inf)
UNBOUNDED: Range = (-math.inf, math.inf)


class MetricValue(NamedTuple):
    """A metric's value, and its 95% interval if it has one. The interval becomes `NAME_low` and `NAME_high`."""

    value: float
    interval: Range | None = None

    def to_columns(self, name: str) -> dict[str, float]:
        """Return the value and the interval's ends by column name, for the metric `name`."""
        columns = {name: self.value}
        if self.interval is not None:
            columns[f"{name}_low"], columns[f"{name}_high"] = self.interval
        return columns


@dataclass(frozen=True, kw_only=True)
class PairedSets:
    """Real and generated features of images of the same size, for metrics that compare individual samples.

    Attributes:
        real: The real features (M, D).
        generated_features: The generated features (N, D), on the same device.
        strata: The condition index of each real row (M,) and of each generated row (N,).
        neighbour_count: The k of the k-nearest-neighbour radii.
    """

    real: FeatureSet
    generated_features: Tensor
    strata: tuple[Tensor, Tensor]
    neighbour_count: int

    @cached_property
    def comparison(self) -> tuple[dict[str, float], KidInfluence]:
        """The scores and KID influences from one pass over all pairs, which the pairwise metrics share."""
        generated = FeatureSet.from_features(self.generated_features, self.neighbour_count)
        return compare_feature_sets_with_influence(self.real, generated, self.neighbour_count, self.strata)


@dataclass(frozen=True, kw_only=True)
class MetricInputs:
    """One set of N generated samples in one feature space. Work that metrics share is a cached property.

    Attributes:
        features: The samples' features (N, D), on the compute device.
        reference: The Gaussian of the real features.
        strata: Integers (N,) on the CPU. The number of samples in each stratum was fixed before sampling.
        paired_sets: The real and generated sets. None if `is_low_fidelity`, or if the reference has only statistics.
        logits: The feature network's class logits (N, K), if it has any.
        is_correct: Booleans (N,): whether the evaluator predicts the requested class. None without labels.
        sample_values: Values (N,) that were computed from the samples themselves, by metric name.
        cell_scores: Scores that do not depend on the feature space, by metric name.
        is_low_fidelity: Whether this is a low-fidelity evaluation, which skips the expensive metrics.
        extrapolate: The value of `score.extrapolate`.
        needs_shuffling: Whether the rows may be sorted, so that a prefix is not a representative subset.
        floor_count: The number of held-out samples that the floor is computed from; 0 without a floor.
    """

    features: Tensor
    reference: Gaussian
    strata: Tensor
    paired_sets: PairedSets | None = None
    logits: Tensor | None = None
    is_correct: Tensor | None = None
    sample_values: Mapping[str, Tensor] = field(default_factory=dict)
    cell_scores: Mapping[str, float] = field(default_factory=dict)
    is_low_fidelity: bool = False
    extrapolate: bool = False
    needs_shuffling: bool = False
    floor_count: int = 0

    @cached_property
    def frechet_estimate(self) -> FrechetEstimate:
        """The Fréchet distance to the reference, with each sample's influence."""
        return self.reference.estimate_distance(self.features, self.strata.to(self.features.device))


class Metric(ABC):
    """A score of a set of samples. To add one, subclass this and add a line to `registry.METRICS`.

    Attributes:
        name: The registry name, which is also the column, the MLflow key and the name in objectives and constraints.
        label: The name within a sentence of the report; by default, `name`.
        description: What the metric measures, for the report. None omits it from the report's table of scores.
        direction: Which values are better, if either.
        value_range: The lowest and highest possible value. None infers them from the results.
        real_data_value: The value that real data has by definition, if there is one.
        is_proportion: Whether it is a fraction of the samples, and so has binomial noise.
        is_discrete: Whether it is an exact count that changes with w in steps.
        depends_on_features: Whether it changes with the feature space.
        supports_low_fidelity: Whether it is cheap enough for low-fidelity evaluations.
        is_per_condition: Whether it measures one condition, so that a later condition has the score `NAME.CONDITION`.
        requires_real_samples: Whether it needs real samples, and not only their statistics. If so, `compute` is
            called only with `MetricInputs.paired_sets`.
    """

    label: ClassVar[str | None] = None
    description: ClassVar[str | None] = None
    direction: ClassVar[Literal["minimise", "maximise"] | None] = None
    value_range: ClassVar[Range | None] = None
    real_data_value: ClassVar[float | None] = None
    is_proportion: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = False
    depends_on_features: ClassVar[bool] = True
    supports_low_fidelity: ClassVar[bool] = False
    is_per_condition: ClassVar[bool] = False
    requires_real_samples: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Compute the metric from `inputs`, or return None if it does not apply to them."""

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if every cell of `spec` has this metric in the first space, so that an objective may name it."""
        return spec.data.has_samples or not self.requires_real_samples

    def should_compute(self, inputs: MetricInputs) -> bool:
        """Return False if `inputs` lacks real samples that the metric needs, or is low-fidelity and it is expensive."""
        if self.requires_real_samples and inputs.paired_sets is None:
            return False
        return self.supports_low_fidelity or not inputs.is_low_fidelity

    def format_label(self, space_name: str) -> str:
        """Return the metric's display name for use within a sentence: `label`, or `name` if `label` is empty.

        The score of a later condition has that condition's name in parentheses. `space_name` is the registry name of
        the feature space. Only overrides use it.
        """
        metric_name, _, condition_name = self.name.partition(".")
        label = self.label or metric_name
        return f"{label} ({condition_name})" if condition_name else label

    def format_description(self) -> str | None:
        """Return `description`, followed by "Lower is better." or "Higher is better.", or None if there is none.

        That sentence is omitted for a proportion, and for a metric without a `direction`.
        """
        if self.description is None or self.direction is None or self.is_proportion:
            return self.description
        better = "Lower" if self.direction == "minimise" else "Higher"
        return f"{self.description} {better} is better."


def format_distance_label(space_name: str, acronym: str) -> str:
    """Return `acronym` ("FID" or "KID") in Inception's features, and a name such as "FD-dinov2" in any others."""
    if space_name.lower().startswith("inception"):
        return acronym
    return f"{acronym.replace('I', '')}-{space_name}"
