"""Detection of variants whose samples match one of their conditions no better than chance."""

from dataclasses import dataclass

import pandas as pd

from cfg_core.analysis.chance import (
    compute_above_chance_threshold,
    compute_max_condition_error,
    describe_ignored_class_condition,
    describe_ignored_continuous_condition,
)
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import VariantResult, compute_above_chance_mask


@dataclass(frozen=True)
class ChanceLevel:
    """The score of samples that ignore one condition.

    Attributes:
        condition_name: The name of a condition after the first, or None for the first.
        constraint: The constraint that such samples violate.
        score: The accuracy of always generating the majority class, or the error of always predicting the mean.
        class_counts: The number of real samples in each class of the condition, if it is known.
    """

    condition_name: str | None
    constraint: ConstrainedObjective
    score: float
    class_counts: tuple[int, ...] = ()


def _list_chance_levels(inputs: RankingInputs) -> list[ChanceLevel]:
    """Return the chance level of the first condition, and of each later class or vector condition that is scored."""
    constraint = inputs.above_chance_constraint
    first_score = inputs.evaluator_scores.guessing_error if constraint.at_most else inputs.chance_accuracy
    levels = [ChanceLevel(None, constraint, first_score or 0, tuple(inputs.class_counts))]

    sample_count = inputs.ranked_cells["count"].min()
    for name, scores in inputs.evaluator_scores.later_scores.items():
        if scores.guessing_error and inputs.has_score(f"condition_error.{name}"):
            limit = compute_max_condition_error(scores.guessing_error, sample_count)
            constraint = ConstrainedObjective(constraint_name=f"condition_error.{name}", at_most=True, limit=limit)
            levels.append(ChanceLevel(name, constraint, scores.guessing_error))
        elif scores.accuracy is not None and inputs.has_score(f"accuracy.{name}"):
            chance_accuracy = max(scores.held_out_counts) / sum(scores.held_out_counts)
            limit = compute_above_chance_threshold(chance_accuracy, sample_count)
            constraint = ConstrainedObjective(constraint_name=f"accuracy.{name}", limit=limit)
            levels.append(ChanceLevel(name, constraint, chance_accuracy, tuple(scores.held_out_counts)))
    return levels


def _find_names_at_chance(cells: pd.DataFrame, level: ChanceLevel) -> set[str]:
    """Return the names of the variants in `cells` whose score for the condition of `level` is at chance at every w.

    A variant that gives a later condition a weight of 0 is not included, since it was asked to ignore that condition.
    """
    scored_cells = cells.dropna(subset=level.constraint.constraint_name)
    weight_column = f"w.{level.condition_name}"
    if level.condition_name and weight_column in scored_cells:
        scored_cells = scored_cells[scored_cells[weight_column] != 0]
    is_above_chance = compute_above_chance_mask(scored_cells, level.constraint)
    return set(scored_cells.setting.unique()) - set(scored_cells.setting[is_above_chance].unique())


def find_variants_at_chance(results: list[VariantResult], inputs: RankingInputs) -> set[str]:
    """Return the names of the variants that have a condition whose score, such as accuracy, is at chance at every w."""
    if not results:
        return set()
    cells = pd.concat([result.cells for result in results], ignore_index=True)
    return set().union(*(_find_names_at_chance(cells, level) for level in _list_chance_levels(inputs)))


def describe_ignored_condition(inputs: RankingInputs) -> str:
    """Explain a ranking in which every variant ignores a condition, by the condition that most of them ignore."""
    cells = inputs.ranked_cells[inputs.ranked_cells.w > 0]
    level = max(_list_chance_levels(inputs), key=lambda level: len(_find_names_at_chance(cells, level)))
    ignoring_count = len(_find_names_at_chance(cells, level))
    if inputs.evaluator_scores.later_scores and 0 < ignoring_count < cells.setting.nunique():
        return "Every setting ignores one of its conditions. Check that the model is given them, or train it longer."

    scores = cells.groupby(["setting", "w"])[level.constraint.constraint_name].mean()
    prefix = f"data.conditions: {level.condition_name} has no effect. " if level.condition_name else ""
    if len(scores) and level.constraint.at_most:
        return prefix + describe_ignored_continuous_condition(scores.min(), level.score)
    max_accuracy = scores.max() if len(scores) else None
    return prefix + describe_ignored_class_condition(max_accuracy, level.score, level.class_counts)
