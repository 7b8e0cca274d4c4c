"""Thresholds that separate a meaningful accuracy or condition error from chance, and messages for scores at chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from cfg_core.data.dataset import DataInfo
from cfg_core.evaluation.config import LINEAR_PROBE

_LONGER_TRAINING_ADVICE = "raise score.judge_steps"
_CUSTOM_EVALUATOR_ADVICE = "give your own judge as score.judge"
_ERROR_VARIATION_COEFFICIENT = 0.75  # The standard deviation of a Gaussian's absolute value, divided by its mean.


def compute_above_chance_threshold(chance_accuracy: float, sample_count: float) -> float:
    """Compute the lowest accuracy over `sample_count` samples that is clearly above `chance_accuracy`.

    For chance c and n samples it is min(max(3c / (2 + c), c + 3 √(c (1 − c) / n)), (1 + c) / 2). The accuracy must have
    1.5 times the odds of chance and be three standard errors above it, unless it is halfway from chance to 1.
    """
    odds_threshold = 3 * chance_accuracy / (2 + chance_accuracy)
    noise_threshold = chance_accuracy + 3 * math.sqrt(chance_accuracy * (1 - chance_accuracy) / sample_count)
    return min(max(odds_threshold, noise_threshold), (1 + chance_accuracy) / 2)


def compute_max_condition_error(guessing_error: float, sample_count: float) -> float:
    """Compute the highest mean absolute error over `sample_count` samples that is clearly below `guessing_error`.

    For n samples it is guessing_error · (1 − clip(3 · 0.75 / √n, 0.1, 0.5)). The error must be 10% and three standard
    errors lower than that of always predicting the mean, unless it is less than half of it.
    """
    noise_reduction = 3 * _ERROR_VARIATION_COEFFICIENT / math.sqrt(sample_count)
    return guessing_error * (1 - min(max(0.1, noise_reduction), 0.5))


@dataclass(frozen=True)
class EvaluatorScores:
    """The scores of a study's condition evaluator, a classifier or a regressor, on held-out real data.

    Attributes:
        accuracy: The accuracy of a classifier.
        held_out_counts: The number of held-out samples in each class.
        evaluated_count: The number of samples that were evaluated, or None if all were.
        error: The mean absolute error of a regressor.
        guessing_error: The mean absolute error of always predicting the mean condition.
        later_scores: The scores of the evaluator of each condition after the first, by the condition's name.
        remedy: A clause that tells the user how to improve the evaluator.
    """

    accuracy: float | None = None
    held_out_counts: Sequence[int] = ()
    evaluated_count: int | None = None
    error: float | None = None
    guessing_error: float | None = None
    later_scores: Mapping[str, "EvaluatorScores"] = field(default_factory=dict)
    remedy: str = f"{_LONGER_TRAINING_ADVICE}, or {_CUSTOM_EVALUATOR_ADVICE}"

    @classmethod
    def from_baseline(cls, baseline: Mapping[str, Any], data: DataInfo, evaluator_kind: str | None) -> Self:
        """Read the scores from a study's baseline record.

        Args:
            baseline: The stored scores of the evaluator on held-out data.
            data: The description of the study's data.
            evaluator_kind: The value of `score.judge`, which determines the remedy.
        """
        if evaluator_kind == LINEAR_PROBE:
            remedy = f"put features that suit the data first in score.features, or {_CUSTOM_EVALUATOR_ADVICE}"
        elif data.is_images and data.shape[0] == 3:
            remedy = f"set score.judge={LINEAR_PROBE} with score.features=dinov2, {cls.remedy}"
        elif data.classes:
            remedy = cls.remedy
        else:
            remedy = _LONGER_TRAINING_ADVICE

        later_scores = {}
        for condition in data.conditions[1:]:
            record = baseline.get("judges", {}).get(condition.name, {})
            later_scores[condition.name] = cls.from_baseline(record, condition.data, evaluator_kind)

        return cls(
            later_scores=later_scores,
            accuracy=baseline.get("accuracy"),
            held_out_counts=data.held_out_counts,
            evaluated_count=baseline.get("judged"),
            error=baseline.get("condition_error"),
            guessing_error=baseline.get("guessing_error"),
            remedy=remedy,
        )

    @property
    def failure_reason(self) -> str | None:
        """A message that the evaluator is not clearly better than chance, or None if it is or if it has no scores."""
        for name, scores in self.later_scores.items():
            if scores.failure_reason:
                return f"data.conditions: {name} cannot be scored. {scores.failure_reason}"

        sample_count = self.evaluated_count or sum(self.held_out_counts)
        if (
            self.error is not None
            and self.guessing_error
            and self.error > compute_max_condition_error(self.guessing_error, sample_count)
        ):
            return (
                f"The judge is no better than guessing: its error on the {sample_count:,} held-out samples is "
                f"{self.error:.3g}, and always guessing the mean would give {self.guessing_error:.3g}. Check that the "
                f"conditions belong to the samples. If they do, {self.remedy}."
            )

        if self.accuracy is None:
            return None
        chance_accuracy = max(self.held_out_counts) / sum(self.held_out_counts)
        if self.accuracy >= compute_above_chance_threshold(chance_accuracy, sample_count):
            return None
        return (
            f"The judge is near chance: it is right on {self.accuracy:.1%} of the {sample_count:,} held-out samples, "
            f"and always guessing the commonest class would give {chance_accuracy:.1%}. Check that the labels belong "
            f"to the samples. If they do, {self.remedy}."
        )


def describe_ignored_continuous_condition(min_error: float, guessing_error: float) -> str:
    """Explain that all variants ignore a vector condition. `min_error` is their lowest condition error at w > 0."""
    return (
        f"Every setting ignores its condition: the condition error is at least {min_error:.3g}, and always guessing "
        f"the mean would give {guessing_error:.3g}. Check that the model is given its conditions, or train it for "
        "longer."
    )


def describe_ignored_class_condition(
    max_accuracy: float | None, chance_accuracy: float, class_counts: Sequence[int]
) -> str:
    """Explain the likely reason why no variant's accuracy is above chance.

    An unconditional model has the accuracy Σ p_c² for class frequencies p_c. An accuracy of half of that or less
    suggests that the class indices are permuted.

    Args:
        max_accuracy: The highest accuracy at w > 0, or None if no such w was scored.
        chance_accuracy: The accuracy of always generating the majority class.
        class_counts: The number of training samples in each class. It is empty for an imported table.
    """
    if max_accuracy is None:
        return "Only w = 0 or less was scored, and there a model ignores its condition."

    unconditional_accuracy = chance_accuracy
    if class_counts:
        unconditional_accuracy = sum(count**2 for count in class_counts) / sum(class_counts) ** 2
    if max_accuracy <= unconditional_accuracy / 2:
        return (
            f"Accuracy is below chance: at most {max_accuracy:.3f}, where ignoring the condition would give "
            f"{unconditional_accuracy:.3f}. Check that the model, the judge and the data number their classes in the "
            "same order."
        )
    return (
        f"Every setting ignores its condition: accuracy is at most {max_accuracy:.3f}, and chance is "
        f"{chance_accuracy:.3f}. Check that the model is given its labels, or train it for longer."
    )
