"""The maps of a study of several conditions: the objective over two guidance weights, with the feasible region."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.interpolation import Curves, interpolate_curves
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.report.contours import STAR_MARKER, build_objective_contours
from cfg_core.reporting.report.plotting import TEXT_COLOUR, create_figure, escape_label
from cfg_core.storage.manifest import SearchEntry
from cfg_core.utils.formatting import format_config_value

FIGURE_ID_PREFIX = "weight-map-"
_GRID_SIZE = 60


def build_weight_maps(analysis: Analysis, verdict: Verdict, search: SearchEntry | None) -> dict[str, go.Figure]:
    """Build a map over w and each later condition's weight that has several values, by figure id.

    A map is drawn from the variants that differ from the best one in only that weight. If `search`, the joint search
    that chose the best variant, has that weight as its only parameter, the map is drawn from its candidates instead.
    """
    conditions = analysis.first_study.manifest.data.conditions if analysis.first_study else ()
    x_title = f"w, of {conditions[0].name}" if conditions else "w"

    figures = {}
    later_weights = [column for column in verdict.ranking_inputs.variant_columns if column.startswith("w.")]
    for index, column in enumerate(later_weights):
        if search and list(search.ranges) == [column]:
            knots = _collect_candidate_knots(analysis, verdict, search, column)
        else:
            knots = _collect_variant_knots(verdict, column)
        if len(knots) > 1 and any(len(curves.w) > 1 for curves in knots.values()):
            figure = create_figure(escape_label(x_title), escape_label(column))
            _draw_map(figure, verdict, dict(sorted(knots.items())), column)
            figures[f"{FIGURE_ID_PREFIX}{index}"] = figure
    return figures


def _collect_variant_knots(verdict: Verdict, column: str) -> dict[float, Curves]:
    """Return the sampled points of each variant that differs from the best in at most `column`, by its value."""
    other_columns = [name for name in verdict.ranking_inputs.variant_columns if name != column]
    best_values = pd.Series(verdict.best.get_column_values(other_columns), dtype=object)

    knots = {}
    for result in verdict.variant_results:
        value = result.get_column_values([column])[column]
        is_in_slice = pd.Series(result.get_column_values(other_columns), dtype=object).equals(best_values)
        if is_in_slice and pd.notna(value) and result.outcome is not Outcome.UNCONDITIONAL:
            knots[float(value)] = result.knots
    return knots


def _collect_candidate_knots(
    analysis: Analysis, verdict: Verdict, search: SearchEntry, column: str
) -> dict[float, Curves]:
    """Return the points of each candidate of `search` at the initial sample count, by its value of `column`."""
    objective = verdict.best.objective
    records = analysis.get_study(verdict.best.cells.iloc[0]).records
    rows = [
        evaluation.point | records[evaluation.file]["scores"]
        for evaluation in search.probes
        if evaluation.count == search.probes[0].count and evaluation.file in records
    ]
    columns = dict.fromkeys([column, "w", objective.constraint_name, *objective.required_scores])
    cells = pd.DataFrame(rows, columns=list(columns)).dropna(subset=objective.required_scores).assign(seed=0)
    return {
        float(value): Curves.from_cells(group.drop_duplicates("w"), objective, verdict.best.scale)
        for value, group in cells[cells.w > 0].groupby(column)
    }


def _draw_map(figure: go.Figure, verdict: Verdict, knots: Mapping[float, Curves], column: str) -> None:
    """Draw the contours, the sampled points and the recommendation. `knots` is keyed by ascending values of `column`.

    Along w, the scores are interpolated as in the ranking. Along `column`, Plotly interpolates them linearly.
    """
    inputs = verdict.ranking_inputs
    sampled_w = np.concatenate([curves.w for curves in knots.values()])
    x = np.union1d(sampled_w, np.linspace(sampled_w.min(), sampled_w.max(), _GRID_SIZE))

    scores = []
    slacks = []
    points = []
    for value, curves in knots.items():
        row = interpolate_curves(curves).average_seeds().resample(x)
        gain, min_gain, tolerance = row.compute_joint_gain(verdict.best.min_gain)
        slack = np.zeros(len(x)) if min_gain is None else gain[:, 0] - min_gain + tolerance
        score = inputs.objective.to_loss(row.loss[:, 0])
        is_in_range = (x >= curves.w[0]) & (x <= curves.w[-1])
        scores.append(np.where(is_in_range, score, np.nan))
        slacks.append(slack)
        points += [(x[index], value, score[index], slack[index]) for index in np.searchsorted(x, curves.w)]
    figure.add_traces(build_objective_contours(x.tolist(), list(knots), np.array(scores), np.array(slacks), inputs))

    score_name = inputs.get_display_name(inputs.objective.score_name)
    hover_texts = []
    for w, value, score, slack in points:
        violation = f"; misses the {inputs.objective.limit_noun}" if slack < 0 else ""
        weights = f"w={format_config_value(w)}, {column}={format_config_value(value)}"
        hover_texts.append(f"{escape_label(weights)}<br>{escape_label(score_name)} {score:.4g}{violation}")
    outline = {"line": {"color": TEXT_COLOUR, "width": 1}}
    figure.add_scatter(
        x=[point[0] for point in points],
        y=[point[1] for point in points],
        mode="markers",
        name="sampled",
        hovertext=hover_texts,
        hoverinfo="text",
        cliponaxis=False,
        marker=outline | {"size": 7, "color": "white"},
    )
    if not verdict.invalid_reason:
        figure.add_scatter(
            x=[verdict.best_recommendation.point.w],
            y=[verdict.best.get_column_values([column])[column]],
            mode="markers",
            name="recommended" if verdict.has_winner else "nearest to the constraints",
            hoverinfo="name+x+y",
            cliponaxis=False,
            marker=outline | STAR_MARKER,
        )
    figure.update_xaxes(range=[x[0], x[-1]])
    figure.update_yaxes(range=[min(knots), max(knots)])
