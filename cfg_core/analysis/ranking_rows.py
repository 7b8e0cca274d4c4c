"""The rows of the ranking, from which the report, the console, the summaries and verdict.json take their numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cfg_core.analysis.curves import get_interval_columns
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.recommendation import Recommendation
from cfg_core.analysis.score_ranges import move_interval
from cfg_core.analysis.variant_result import VariantResult


@dataclass(frozen=True)
class RankingRow:
    """One variant's constrained optimum, by which it is ranked, and its scores at the weight to use.

    The scores of every row come from the result cells. A confirmation is never used, since only the best variant has
    one, and its other initial noise would distort the comparison.

    Attributes:
        result: The variant.
        point: The weight `w`, and each of `list_row_scores` there, with `NAME_low` and `NAME_high`.
        meets_constraint: Whether `w` can be used. If not, it is the weight that is nearest to feasibility.
        is_interpolated: Whether `w` has no result cells, so that the scores are interpolated.
    """

    result: VariantResult
    point: Mapping[str, float]
    meets_constraint: bool
    is_interpolated: bool

    @property
    def is_compared(self) -> bool:
        """Whether the variant is feasible and eligible, so that its optimum was compared with the best one."""
        return self.result.is_feasible and not math.isnan(self.result.gap)

    @property
    def optimum(self) -> float:
        """The objective score at the constrained optimum, or NaN unless `is_compared`."""
        return self.result.objective.to_loss(self.result.optimal_loss) if self.is_compared else math.nan

    @property
    def gap(self) -> float:
        """The gap between `optimum` and that of the best variant on `result.scale`, or NaN unless `is_compared`."""
        return self.result.gap if self.is_compared else math.nan

    @property
    def gap_interval(self) -> tuple[float, float]:
        """The 95% interval of `gap`, which includes 0 for a tie. Its ends are NaN if the gap was not tested."""
        return self.gap - self.result.margin, self.gap + self.result.margin


def list_row_scores(inputs: RankingInputs) -> list[str]:
    """Return the names of the scores in a row: the reported scores, and last the forward passes if they are known."""
    names = [name for name in inputs.reported_scores if name != "passes"]
    return [*names, "passes"] if inputs.has_score("passes") else names


def build_ranking_rows(
    inputs: RankingInputs,
    results: list[VariantResult],
    recommendations: Mapping[str, Recommendation],
    is_confirmed: bool,
) -> list[RankingRow]:
    """Build a row for each variant, at a weight that is selected by the same rule as that of the best variant.

    Args:
        inputs: The inputs of the ranking.
        results: The ranking, best first.
        recommendations: The recommendation of each variant, by its name.
        is_confirmed: Whether the best variant's weight is confirmed. If that is its interpolated safe weight, the other
            rows have theirs, which is the one that a confirmation would sample. Otherwise they have a sampled weight.
    """
    uses_interpolated_weights = is_confirmed and not recommendations[results[0].variant_name].next_w
    score_names = list_row_scores(inputs)
    rows = []
    for result in results:
        recommendation = recommendations[result.variant_name]
        w = float(recommendation.point.w)
        meets_constraint = recommendation.is_feasible
        if uses_interpolated_weights and recommendation.next_w:
            w = recommendation.next_w
            meets_constraint = True

        point = {"w": w} | estimate_scores(result, score_names, w)
        rows.append(RankingRow(result, point, meets_constraint, is_interpolated=w not in result.knots.w))
    return rows


def estimate_scores(result: VariantResult, score_names: list[str], w: float) -> dict[str, float]:
    """Return each of `score_names` of the variant `result` at `w`, with `NAME_low` and `NAME_high`.

    At a sampled weight they are the means over seeds. Elsewhere each score is interpolated on its curve, and its
    interval is interpolated between those of the adjacent sampled weights, and moved to that score.
    """
    points = result.mean_scores
    sampled_w = result.knots.w
    scores: dict[str, float] = {}
    for name in score_names:
        columns = [name, *get_interval_columns([name])]
        value, low, high = (
            float(np.interp(w, sampled_w, points[column].to_numpy(float))) if column in points else math.nan
            for column in columns
        )
        if w not in sampled_w and not math.isnan(value):
            linear_value = value
            value = result.interpolate_score(name, w)
            if name in result.score_ranges:
                low, high = move_interval((low, high), linear_value, value, result.score_ranges[name])
        scores |= dict(zip(columns, (value, low, high), strict=True))
    return scores
