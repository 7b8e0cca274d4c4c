"""The table of the best variant's scores, with each one's description and its value for real data."""

from typing import NamedTuple

import pandas as pd

from cfg_core.analysis.formatting import format_score, format_score_with_interval
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import Verdict
from cfg_core.evaluation.metrics.collection import find_metric, is_later_condition_score, list_metrics

# These metrics start and end the table. All others are between them, in the registry's order.
_FIRST_ROWS = ("fid", "fid_at_floor_count")
_LAST_ROWS = ("kid", "inception_score", "fid_infinity", "train_distance", "copied")


class ScoreRow(NamedTuple):
    """The formatted cells of one row of the table.

    Attributes:
        title: The score's display name.
        value: The best variant's score, with its interval.
        real_value: The same score for held-out real data, or a dash if it is unknown.
        description: A sentence that explains the score.
    """

    title: str
    value: str
    real_value: str
    description: str


def describe_score(score_name: str, is_table: bool) -> str:
    """Return the registered description of the metric `score_name`, or a generic sentence if it has none.

    The generic sentence calls it a column of the user's table if `is_table`, and otherwise a custom metric.
    """
    metric = find_metric(score_name)
    description = metric.format_description() if metric else None
    if description:
        return description
    return "A column of the table." if is_table else "The mean of your own function."


def build_score_rows(verdict: Verdict, study: StudyResults | None) -> list[ScoreRow]:
    """Build a row for each score of the best variant at its recommended w, starting with the objective.

    Args:
        verdict: The verdict.
        study: The study that provides the scores of real data, or None for a table.
    """
    inputs = verdict.ranking_inputs
    point = verdict.best_recommendation.point
    metrics = [metric for metric in list_metrics(_FIRST_ROWS, _LAST_ROWS) if metric.description]

    real_scores: dict[str, float | None] = {}
    if study:
        real_scores = {metric.name: metric.real_data_value for metric in metrics}
        real_scores |= study.floors.get(inputs.feature_spaces[0], {})
        real_scores |= {name: score for name, score in study.baseline.items() if is_later_condition_score(name)}
        real_scores["accuracy"] = study.evaluator_scores.accuracy
        real_scores["condition_error"] = study.evaluator_scores.error
        real_scores["fid_at_floor_count"] = real_scores.get("fid")
        if pd.notna(point.get("fid_at_floor_count")):
            real_scores["fid"] = None  # Only the FID at the floor's sample count is comparable with the floor.

    metric_names = [metric.name for metric in metrics]
    rows = []
    for name in dict.fromkeys([inputs.objective.score_name, *metric_names, *inputs.reported_scores]):
        if pd.isna(point.get(name)):
            continue
        real_score = real_scores.get(name)
        rows.append(
            ScoreRow(
                title=inputs.get_display_title(name),
                value=format_score_with_interval(point, name),
                real_value="–" if real_score is None or pd.isna(real_score) else format_score(name, real_score),
                description=describe_score(name, is_table=study is None),
            )
        )
    return rows
