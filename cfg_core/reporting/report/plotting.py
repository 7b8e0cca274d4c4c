"""The layout, colours and Plotly helpers that all figures of the report share."""

import html
import textwrap
from typing import Any, Literal

import pandas as pd
import plotly.graph_objects as go

LIGHT_GREY = "#b9bec6"
DARK_GREY = "#59636e"
TEXT_COLOUR = "#1c2128"
# Plotly's `dtick` value for ticks at 1, 2 and 5 times each power of ten on a logarithmic axis.
LOG_TICKS_1_2_5 = "D2"

_LEGEND_LINE_CHARACTERS = 32  # This fits the width of a phone screen.


def escape_label(value: object) -> str:
    """Return `value` as HTML-escaped text, because Plotly interprets some HTML tags in labels."""
    return html.escape(str(value), quote=False)


def format_legend_entry(name: str) -> str:
    """Escape and wrap `name`. Plotly truncates long entries, and variant names often differ only at the end."""
    lines = textwrap.wrap(name, _LEGEND_LINE_CHARACTERS, drop_whitespace=False)
    return "<br>".join(map(escape_label, lines))


def create_figure(x_title: str, y_title: str, log_y: bool = False, height: int = 430) -> go.Figure:
    """Create an empty figure with the report's layout.

    Args:
        x_title: The escaped title of the x axis.
        y_title: The escaped title of the y axis.
        log_y: Whether the y axis is logarithmic.
        height: The height in pixels without the legend, which report.js adds.
    """
    axis = {"gridcolor": "#eceef1", "linecolor": LIGHT_GREY, "showline": True, "zeroline": False, "automargin": True}
    y_scale = {"type": "log", "minorloglabels": "complete"} if log_y else {}
    layout = {
        "template": "none",
        "height": height,
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": TEXT_COLOUR},
        "margin": {"l": 56, "r": 12, "t": 28, "b": 48},
        "xaxis": axis | {"title": {"text": x_title, "standoff": 8}},
        "yaxis": axis | {"title": {"text": y_title, "standoff": 8}} | y_scale,
        "legend": {
            "orientation": "h",
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
            "x": 0,
            "valign": "top",
            "font": {"size": 12},
        },
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
    }
    return go.Figure(layout=layout)


def build_error_bars(points: pd.DataFrame, column: str, colour: str) -> dict[str, Any] | None:
    """Build translucent error bars from the `_low` and `_high` columns of `column`.

    Args:
        points: A row for each point.
        column: The name of the plotted column.
        colour: The trace's colour, as "#rrggbb".

    Returns:
        The value for a trace's `error_x` or `error_y`, or None if `column` has no interval.
    """
    if f"{column}_low" not in points:
        return None

    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return {
        "array": (points[f"{column}_high"] - points[column]).tolist(),
        "arrayminus": (points[column] - points[f"{column}_low"]).tolist(),
        "color": f"rgba({red}, {green}, {blue}, 0.4)",
        "thickness": 1,
        "width": 0,
    }


def add_reference_line(figure: go.Figure, axis: Literal["x", "y"], value: float | None, label: str) -> None:
    """Add a dashed line with `label` across `figure`, at `value` on `axis`. Do nothing if `value` is None."""
    if value is None:
        return

    if axis == "x":
        coordinates = {"x0": value, "x1": value, "yref": "paper", "y0": 0, "y1": 1}
    else:
        coordinates = {"y0": value, "y1": value, "xref": "paper", "x0": 0, "x1": 1}
    figure.add_shape(
        type="line",
        line={"color": DARK_GREY, "width": 1, "dash": "dash"},
        label={
            "text": label,
            "textposition": "end" if axis == "x" else "start",
            "yanchor": "bottom",
            "font": {"size": 11, "color": DARK_GREY},
        },
        **coordinates,
    )
