"""The table, the figures and the report of a monitor: the best w and its scores by training step."""

import json
from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale
from plotly.offline import get_plotlyjs

from cfg_core.analysis.formatting import format_score_with_interval
from cfg_core.reporting.report.figures import Floor
from cfg_core.reporting.report.gallery import get_evenly_spaced_indices
from cfg_core.reporting.report.page import TEMPLATE_ENVIRONMENT
from cfg_core.reporting.report.plotting import (
    LIGHT_GREY,
    LOG_TICKS_1_2_5,
    add_reference_line,
    build_error_bars,
    create_figure,
    escape_label,
)
from cfg_core.reporting.report.traces import WEIGHT_AXIS_TITLE
from cfg_core.reporting.sample_images import PALETTE
from cfg_core.storage.monitor_log import PlottedScore, StepRecord

_STEP_AXIS_TITLE = "Training step"
_FIGURE_HEIGHT = 340
_MIN_LOG_AXIS_RATIO = 5
_MAX_PLOTTED_STEP_COUNT = 8  # The number of steps that have a curve over w, and samples.
_CURVE_COLOUR_SCALE = ["rgb(170, 210, 235)", "rgb(0, 114, 178)", "rgb(10, 30, 70)"]


def build_step_table(records: Sequence[StepRecord]) -> pd.DataFrame:
    """Build a table with a row for each of `records`. A step without a recommended w has NaN for it and the scores."""
    columns = ["step", "w", *_get_plotted_scores(records)]
    table = pd.DataFrame([record.row for record in records])
    trailing_columns = ["cells", "summary"]
    columns += [name for name in table if name not in (*columns, *trailing_columns)]
    return table.reindex(columns=columns + trailing_columns).astype({"w": float})


def build_step_figures(records: Sequence[StepRecord]) -> dict[str, go.Figure]:
    """Build "w-by-step", "SCORE-by-step" for each plotted score, and "OBJECTIVE-by-w". No records give no figures."""
    if not records:
        return {}

    table = build_step_table(records)
    plotted_scores = _get_plotted_scores(records)
    figures = {"w-by-step": _build_weight_figure(records, table)}
    for name, score in plotted_scores.items():
        figures[f"{name}-by-step"] = _build_score_figure(table, name, score)
    if plotted_scores:
        name, score = next(iter(plotted_scores.items()))
        figures[f"{name}-by-w"] = _build_curve_figure(records, name, score)
    return figures


def render_monitor_report(monitor_name: str, records: Sequence[StepRecord]) -> str:
    """Return the text of a monitor's report.html for the non-empty `records`, with scripts and images inlined."""
    plotted_scores = _get_plotted_scores(records)
    rows = []
    for record in records:
        point = pd.Series(dict.fromkeys(plotted_scores) | record.scores)
        rows.append((record, [format_score_with_interval(point, name) for name in plotted_scores]))

    figures = build_step_figures(records)
    return TEMPLATE_ENVIRONMENT.get_template("monitor.html").render(
        name=monitor_name,
        latest=records[-1],
        rows=rows,
        plotted_scores=plotted_scores,
        previewed_records=_select_plotted_records([record for record in records if record.preview]),
        figures={figure_id: json.loads(figure.to_json()) for figure_id, figure in figures.items()},
        plotly_source=get_plotlyjs(),
    )


def _get_plotted_scores(records: Sequence[StepRecord]) -> dict[str, PlottedScore]:
    """Return the plotted scores of all `records`, by name. The first is the objective."""
    plotted_scores: dict[str, PlottedScore] = {}
    for record in records:
        plotted_scores |= record.plotted_scores
    return plotted_scores


def _select_plotted_records(records: Sequence[StepRecord]) -> list[StepRecord]:
    """Return at most `_MAX_PLOTTED_STEP_COUNT` evenly spaced `records`, including the first and the last."""
    indices = get_evenly_spaced_indices(len(records), _MAX_PLOTTED_STEP_COUNT)
    return [record for index, record in enumerate(records) if index in indices]


def _create_step_figure(table: pd.DataFrame, y_title: str) -> go.Figure:
    """Create an empty figure whose x axis covers all steps of `table`, including those without a w."""
    figure = create_figure(_STEP_AXIS_TITLE, y_title, height=_FIGURE_HEIGHT)
    padding = 0.04 * (table.step.max() - table.step.min()) or 1
    return figure.update_xaxes(range=[table.step.min() - padding, table.step.max() + padding])


def _build_weight_figure(records: Sequence[StepRecord], table: pd.DataFrame) -> go.Figure:
    """Plot the recommended w and all sampled weights against the step."""
    steps = []
    weights = []
    for record in records:
        steps += [record.step] * len(record.curve)
        weights += [point["w"] for point in record.curve]

    figure = _create_step_figure(table, WEIGHT_AXIS_TITLE)
    figure.update_yaxes(type="log", minorloglabels="complete")
    figure.add_scatter(x=steps, y=weights, name="sampled", mode="markers", marker={"color": LIGHT_GREY, "size": 5})
    figure.add_scatter(
        x=table.step.tolist(),
        y=table.w.tolist(),
        name="recommended",
        mode="lines+markers",
        marker={"color": PALETTE[0], "size": 8},
    )
    return figure


def _build_score_figure(table: pd.DataFrame, score_name: str, score: PlottedScore) -> go.Figure:
    """Plot `score_name` at the recommended w against the step, with its interval, limit and floor."""
    figure = _create_step_figure(table, escape_label(score.title))
    figure.add_scatter(
        x=table.step.tolist(),
        y=table[score_name].tolist(),
        error_y=build_error_bars(table, score_name, PALETTE[0]),
        mode="lines+markers",
        marker={"color": PALETTE[0], "size": 8},
        showlegend=False,
    )
    add_reference_line(figure, "y", score.limit, "constraint")
    if score.floor is not None:
        Floor({score_name: score.floor}, "held-out real data").add_line(figure, score_name)
    return figure


def _build_curve_figure(records: Sequence[StepRecord], score_name: str, score: PlottedScore) -> go.Figure:
    """Plot `score_name` against w for some of the steps, with a larger marker at each recommended w."""
    plotted_records = _select_plotted_records([record for record in records if record.curve])
    curves = [pd.DataFrame(record.curve, columns=["w", score_name]) for record in plotted_records]
    values = pd.concat(curves)[score_name]
    is_log = bool(0 < _MIN_LOG_AXIS_RATIO * values.min() < values.max())
    figure = create_figure(WEIGHT_AXIS_TITLE, escape_label(score.title), log_y=is_log, height=_FIGURE_HEIGHT)
    figure.update_yaxes(dtick=LOG_TICKS_1_2_5 if is_log else None)
    figure.update_xaxes(type="log", minorloglabels="complete")

    for index, (record, curve) in enumerate(zip(plotted_records, curves, strict=True)):
        (colour,) = sample_colorscale(_CURVE_COLOUR_SCALE, (index + 1) / len(curves))
        figure.add_scatter(
            x=curve.w.tolist(),
            y=curve[score_name].tolist(),
            name=f"step {record.step:,}",
            mode="lines+markers",
            line={"color": colour, "width": 1.5},
            marker={"size": [12 if w == record.w else 5 for w in curve.w], "opacity": 1},
        )
    return figure
