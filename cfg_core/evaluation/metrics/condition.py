"""Metrics of how well samples match their class, prompt or vector condition, and the Inception Score."""

from typing import TYPE_CHECKING

from torch import Tensor

from cfg_core.evaluation.intervals import compute_mean_interval, compute_wilson_interval
from cfg_core.evaluation.metrics.base import NON_NEGATIVE, UNIT_INTERVAL, Metric, MetricInputs, MetricValue
from cfg_core.evaluation.pairwise import compute_inception_score

if TYPE_CHECKING:
    from cfg_core.evaluation.spec import EvaluationSpec


def summarize_sample_values(values: Tensor) -> MetricValue:
    """Return the mean of the per-sample `values` (N,), with its 95% interval."""
    values = values.double()
    return MetricValue(float(values.mean()), compute_mean_interval(values.numpy()))


class Accuracy(Metric):
    """The fraction of samples that the evaluator assigns to the requested class."""

    description = "The fraction of samples that the judge assigns to the requested class."
    direction = "maximise"
    value_range = UNIT_INTERVAL
    is_proportion = True
    is_per_condition = True
    depends_on_features = False
    supports_low_fidelity = True

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Compute the accuracy with Wilson's 95% interval, or return None if the samples have no class labels."""
        is_correct = inputs.sample_values.get(self.name, inputs.is_correct)
        if is_correct is None:
            return None
        accuracy = float(is_correct.double().mean())
        return MetricValue(accuracy, compute_wilson_interval(accuracy, len(is_correct)))

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if the first condition is a class and the samples have class labels."""
        return bool(spec.first_condition_data.classes) and spec.has_labels


class SampleMeanMetric(Metric):
    """The mean of the per-sample values that `Scorer.extract_sample_features` stores under the metric's name."""

    depends_on_features = False
    supports_low_fidelity = True

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Compute the mean of the metric's per-sample values with its 95% interval, or None if there are none."""
        values = inputs.sample_values.get(self.name)
        return None if values is None else summarize_sample_values(values)


class PromptAlignment(SampleMeanMetric):
    """100 times the mean cosine similarity of the embeddings of an image and of its prompt."""

    description = "How well the images match their prompts."
    direction = "maximise"
    is_per_condition = True

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if `spec` has an image-text model that measures the alignment of the first condition."""
        conditions = spec.data.conditions
        return spec.alignment is not None and (not conditions or conditions[0].kind == "caption")


class ConditionError(SampleMeanMetric):
    """The mean absolute error of the evaluator's estimate of a vector condition, in standard deviations."""

    label = "condition error"
    description = (
        "How far a regressor's estimate lies from the condition that was asked for, in standard deviations of the "
        "condition."
    )
    direction = "minimise"
    value_range = NON_NEGATIVE
    is_per_condition = True

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if the first condition is a vector."""
        return bool(spec.first_condition_data.condition_names)


class ReconstructionError(SampleMeanMetric):
    """The mean RMSE between a sample and the real sample whose image condition it was given."""

    label = "reconstruction error"
    description = (
        "How far a sample lies from the real one that its image condition came from: the root mean square difference "
        "of pixels from 0 to 1, or of standardised values."
    )
    direction = "minimise"
    value_range = NON_NEGATIVE

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if one of the data's conditions is an image."""
        return any(condition.kind == "image" for condition in spec.data.conditions)


class InceptionScore(Metric):
    """exp(E[KL(p(y|x) ‖ p(y))]), from the feature network's logits (Salimans et al. 2016)."""

    label = "Inception Score"
    description = "Roughly how many classes the samples clearly show."
    direction = "maximise"
    value_range = NON_NEGATIVE

    def compute(self, inputs: MetricInputs) -> MetricValue | None:
        """Compute the Inception Score, without an interval, or return None if the feature network has no logits."""
        return None if inputs.logits is None else MetricValue(compute_inception_score(inputs.logits))

    def is_available(self, spec: "EvaluationSpec") -> bool:
        """Return True if the first space is `classifier` or `inception` and the data has no vector conditions."""
        return spec.spaces[0].choice.name in ("classifier", "inception") and not spec.data.condition_names

    def should_compute(self, inputs: MetricInputs) -> bool:
        """Return True, except in a low-fidelity evaluation that has an accuracy.

        Without an accuracy, this is the score that FID is traded against, so low-fidelity evaluations need it too.
        """
        return not inputs.is_low_fidelity or inputs.is_correct is None
