"""The figure of a score against the forward passes per sample, with one curve for each method."""

from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from cfg_core.reporting.report.plotting import build_error_bars, create_figure, escape_label, format_legend_entry
from cfg_core.reporting.report.traces import MARKER_SYMBOLS
from cfg_core.reporting.sample_images import PALETTE


def plot_pass_curves(points: pd.DataFrame, y_title: str, log_y: bool = False) -> go.Figure:
    """Plot a score against the forward passes per sample, on a logarithmic x axis.

    Args:
        points: A row for each point, with the columns `method` (the name of its curve), `passes`, `score`,
            `is_feasible` (False gives a hollow marker) and `description` (plain text for the tooltip). The columns
            `score_low` and `score_high` are optional. The legend lists the methods in the order of their first rows.
        y_title: The title of the y axis, as plain text.
        log_y: Whether the y axis is logarithmic.
    """
    figure = create_figure("Network passes per sample", escape_label(y_title), log_y=log_y)
    styles = zip(cycle(PALETTE), cycle(MARKER_SYMBOLS))
    for method, method_points in points.groupby("method", sort=False):
        colour, symbol = next(styles)
        curve = method_points.sort_values("passes")
        symbols = [symbol if is_feasible else f"{symbol}-open" for is_feasible in curve.is_feasible]
        figure.add_scatter(
            x=curve.passes.tolist(),
            y=curve.score.tolist(),
            name=format_legend_entry(str(method)),
            showlegend=True,
            mode="lines+markers",
            line={"color": colour, "width": 1.5},
            marker={"color": colour, "size": 9, "symbol": symbols},
            error_y=build_error_bars(curve, "score", colour),
            hovertext=[escape_label(description) for description in curve.description],
            hoverinfo="text",
        )
    return figure.update_xaxes(type="log", tickvals=sorted(set(points.passes.tolist())))
