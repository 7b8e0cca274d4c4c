"""The ranking as a table of formatted text, which the report, the console and both summaries share."""

import math

from cfg_core.analysis.certainty_text import filter_by_outcome
from cfg_core.analysis.formatting import MISSING_VALUE, format_gap, format_score, format_score_with_interval
from cfg_core.analysis.ranking_rows import RankingRow, list_row_scores
from cfg_core.analysis.scale import LossScale
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import Verdict
from cfg_core.utils.formatting import format_config_value

_ZERO_GAP_TOLERANCE = 1e-9


def build_ranking_table(verdict: Verdict, has_intervals: bool = True) -> tuple[list[str], list[list[str]]]:
    """Format `verdict.ranking_rows`.

    The columns are the variant's name, its constrained optimum, its gap and outcome, and then the weight to use and
    the scores there. An invalid ranking has no optimum, gap or outcome.

    Args:
        verdict: The verdict.
        has_intervals: Whether each gap and score is followed by its interval, as in "4.10 (3.90 to 4.30)".

    Returns:
        The column titles, and a row for each variant in rank order.
    """
    inputs = verdict.ranking_inputs
    rows = verdict.ranking_rows
    columns = [("Setting", [row.result.variant_name for row in rows])]
    if any(row.is_compared for row in rows) and not verdict.invalid_reason:
        columns.append((format_optimum_title(verdict), [format_optimum(row) for row in rows]))
    if has_gaps(verdict):
        gaps = [_format_row_gap(row, has_intervals) for row in rows[1:]]
        columns.append(("Gap to best", [MISSING_VALUE, *gaps]))
    if not verdict.invalid_reason:
        columns.append(("Outcome", [verdict.describe_outcome(row.result) for row in rows]))
    if len({row.result.independent_seed_count for row in rows}) > 1:
        columns.append(("Seeds", [str(row.result.independent_seed_count) for row in rows]))

    if verdict.invalid_reason:
        columns.append(("w", [format_config_value(row.point["w"]) for row in rows]))
    else:
        columns.append(("w to use", [_format_weight(row) for row in rows]))
    for name in list_row_scores(inputs):
        points = [row.point if has_intervals else {name: row.point[name]} for row in rows]
        title = "Passes" if name == "passes" else f"{inputs.get_display_title(name)} at w"
        columns.append((title, [format_score_with_interval(point, name) for point in points]))

    titles, texts = zip(*columns, strict=True)
    return list(titles), [list(row) for row in zip(*texts, strict=True)]


def has_gaps(verdict: Verdict) -> bool:
    """Return whether `verdict` is valid, and compares the optimum of any variant with that of the best."""
    return not verdict.invalid_reason and any(row.is_compared for row in verdict.ranking_rows[1:])


def format_optimum_title(verdict: Verdict) -> str:
    """Return the title of the column of constrained optima, such as "Lowest FID"."""
    description = verdict.objective_description
    return description[0].upper() + description[1:]


def format_optimum(row: RankingRow) -> str:
    """Format the constrained optimum of `row`. It has one extra digit, so that a gap can be computed from it."""
    if not row.is_compared:
        return MISSING_VALUE
    return format_score(row.result.objective.score_name, row.optimum, extra_digits=1)


def _format_row_gap(row: RankingRow, has_interval: bool) -> str:
    """Format the gap of `row` as "GAP worse", followed by "(LOW to HIGH)" if `has_interval` and it was tested."""
    if not row.is_compared:
        return MISSING_VALUE
    scale = row.result.scale
    text = f"{format_gap(row.gap, scale)} worse"
    low, high = (format_gap(end, scale) for end in row.gap_interval)
    return f"{text} ({low} to {high})" if has_interval and low != high else text


def _format_weight(row: RankingRow) -> str:
    """Format the weight of `row`. If it must not be used, it is in parentheses after "none"."""
    w = format_config_value(row.point["w"])
    if row.result.outcome in (Outcome.COPYING, Outcome.UNCONDITIONAL):
        return f"none (scored at {w})"
    return w if row.meets_constraint else f"none (nearest {w})"


def build_frontier_rows(verdict: Verdict) -> dict[str, list[str]]:
    """Format each variant's optimum at each threshold of the constraint, and its gap to the best optimum there.

    Returns:
        A text for each column of `verdict.frontiers`, by variant name. A variant that cannot win at any threshold is
        omitted, and the result is empty if fewer than two remain.
    """
    if verdict.frontiers is None:
        return {}
    ineligible_results = filter_by_outcome(verdict.variant_results, Outcome.NO_CURVE, Outcome.UNCONDITIONAL)
    frontiers = verdict.frontiers.drop(index=[result.variant_name for result in ineligible_results])
    if len(frontiers) < 2:
        return {}

    scale = verdict.best.scale
    objective = verdict.ranking_inputs.objective
    losses = objective.to_loss(frontiers)
    gaps = scale.transform(losses) - scale.transform(losses.min())
    rows = {}
    for name, scores, row_gaps in zip(gaps.index, frontiers.to_numpy(), gaps.to_numpy(), strict=True):
        cells = zip(scores, row_gaps, strict=True)
        rows[name] = [_format_frontier_cell(objective.score_name, score, gap, scale) for score, gap in cells]
    return rows


def _format_frontier_cell(score_name: str, score: float, gap: float, scale: LossScale) -> str:
    """Format an optimum as "SCORE (GAP worse)" or "SCORE (best)", or as a dash if `gap` is NaN."""
    if math.isnan(gap):
        return MISSING_VALUE
    remark = f"{format_gap(gap, scale)} worse" if gap > _ZERO_GAP_TOLERANCE else "best"
    return f"{format_score(score_name, score, extra_digits=1)} ({remark})"
