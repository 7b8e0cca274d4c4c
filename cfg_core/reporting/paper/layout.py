"""Conversion of an interactive figure of the report to a static one that is legible at the width of a column."""

import html
import json
import math
import textwrap
from typing import Any

import numpy as np
import plotly.graph_objects as go

from cfg_core.reporting.paper.point_labels import position_labels
from cfg_core.reporting.report.plotting import DARK_GREY, LIGHT_GREY, escape_label

# A figure's or a trace's properties, as Plotly's JSON has them.
Properties = dict[str, Any]

FONT_FAMILY = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"
# Sizes are in CSS pixels, of which 4 are 3 points.
FONT_SIZE = 11
SMALL_FONT_SIZE = 10
CHARACTER_WIDTH = 6  # A generous mean for text of `SMALL_FONT_SIZE`.
LINE_HEIGHT = 13

_ASPECT_RATIO = 0.72
_MARKER_SCALE = 0.7
_MIN_MARKER_SIZE = 2.5
_LEGEND_SYMBOL_WIDTH = 45
_LEGEND_ROW_PADDING = 6
_AXIS_HEIGHT = 42  # That of the x axis' tick labels and title.
_Y_AXIS_WIDTH = 65  # That of the y axis' tick labels and title, and of the right margin.
_MAX_TICK_COUNT = 7
_TOP_MARGIN = 18  # It has room for the label of a vertical reference line.
_HEATMAP_ROW_HEIGHT = 16
_MIN_ANNOTATED_CELL_WIDTH = 24
_HEATMAP_MARGIN_WIDTH = 105
_MAX_TICK_LABEL_LENGTH = 18


def convert_figure(figure: go.Figure, width: int) -> Properties:
    """Return a copy of `figure` for print, `width` CSS pixels wide, with all that its tooltips or caption explain.

    Its height fits the plot and the complete legend.
    """
    properties = json.loads(figure.to_json())
    layout = properties["layout"]
    plot_height = round(_ASPECT_RATIO * width)

    traces = []
    for trace in properties["data"]:
        if trace["type"] == "heatmap":
            plot_height = _TOP_MARGIN + _AXIS_HEIGHT + _HEATMAP_ROW_HEIGHT * max(4, len(trace["y"]))
            traces.append(_convert_heatmap(trace, layout, width))
        else:
            traces.append(_scale_trace(trace))
    traces = _select_point_labels(traces, layout, (width - _Y_AXIS_WIDTH, plot_height - _AXIS_HEIGHT - _TOP_MARGIN))
    traces += _build_legend_keys(traces)
    legend_height = _arrange_legend(layout, traces, width)

    for shape in layout.get("shapes", []):
        shape["label"]["font"]["size"] = SMALL_FONT_SIZE
        shape["label"]["textangle"] = 0
        shape["line"]["dash"] = "4px,3px"
    for axis in (layout["xaxis"], layout["yaxis"]):
        axis["title"] |= {"font": {"size": FONT_SIZE}, "standoff": 5}
        axis |= {"tickfont": {"size": SMALL_FONT_SIZE}, "linecolor": DARK_GREY, "nticks": _MAX_TICK_COUNT}
    layout["yaxis"]["title"]["text"] = wrap_markup(layout["yaxis"]["title"]["text"], plot_height - _AXIS_HEIGHT)
    layout["xaxis"]["title"]["text"] = wrap_markup(layout["xaxis"]["title"]["text"], width - _AXIS_HEIGHT)
    title_line_count = layout["xaxis"]["title"]["text"].count("<br>")
    bottom_margin = _AXIS_HEIGHT + LINE_HEIGHT * title_line_count + legend_height

    layout["font"] |= {"family": FONT_FAMILY, "size": FONT_SIZE}
    layout["xaxis"]["automargin"] = "width"
    layout |= {
        "width": width,
        "height": plot_height - _AXIS_HEIGHT + bottom_margin,
        "margin": {"l": 10, "r": 14, "t": _TOP_MARGIN, "b": bottom_margin},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
    }
    return {"data": traces, "layout": layout}


def wrap_text(text: str, width: float) -> str:
    """Escape the plain `text`, and break it into lines of at most `width` CSS pixels."""
    lines = textwrap.wrap(text, max(1, int(width / CHARACTER_WIDTH)))
    return "<br>".join(map(escape_label, lines))


def wrap_markup(markup: str, width: float) -> str:
    """Break the escaped text `markup` into new lines of at most `width` CSS pixels."""
    return wrap_text(html.unescape(markup.replace("<br>", "")), width)


def shorten_text(text: str, max_length: int = _MAX_TICK_LABEL_LENGTH) -> str:
    """Escape the plain `text`, after replacing all beyond `max_length` characters by an ellipsis."""
    return escape_label(text if len(text) <= max_length else text[: max_length - 1] + "…")


def _scale_trace(trace: Properties) -> Properties:
    """Shrink the markers, lines and labels of `trace` in place, and return it."""
    marker = trace.get("marker", {})
    if "size" in marker:
        marker["size"] = np.maximum(_MARKER_SCALE * np.array(marker["size"]), _MIN_MARKER_SIZE).tolist()
    if "width" in trace.get("line", {}):
        trace["line"]["width"] *= _MARKER_SCALE
    if "textfont" in trace:
        trace["textfont"] |= {"size": SMALL_FONT_SIZE, "shadow": "none"}  # A PDF would have a bitmap for each shadow.
    if "colorbar" in trace:
        trace["colorbar"] |= {"tickfont": {"size": SMALL_FONT_SIZE}, "outlinewidth": 0, "xpad": 2}
        trace["colorbar"]["title"]["font"] = {"size": FONT_SIZE}
    return trace


def _select_point_labels(traces: list[Properties], layout: Properties, plot_size: tuple[int, int]) -> list[Properties]:
    """Return `traces` with only the top-ranked curve's w labels, moved off the curves. No more fit a column's width."""
    label_traces = [trace for trace in traces if "meta" in trace]
    curves = [trace for trace in traces if "meta" not in trace]
    for curve in curves:
        if curve.get("mode") == "markers+text":
            curve["mode"] = "markers"
    if not label_traces or not label_traces[0]["x"]:
        return curves

    position_labels(label_traces[0], curves, layout, plot_size, (CHARACTER_WIDTH, LINE_HEIGHT))
    return [*curves, label_traces[0]]


def _convert_heatmap(heatmap: Properties, layout: Properties, width: int) -> Properties:
    """Return the heatmap of class accuracies as bars, and adapt the axes in `layout` to them.

    Plotly draws a heatmap as a bitmap, and bars as vectors. A colour bar replaces values that do not fit their cells.
    """
    accuracies = np.array(heatmap["z"], float)
    row_count, column_count = accuracies.shape
    is_scored = np.isfinite(accuracies)
    row_indices, column_indices = np.nonzero(is_scored)
    values = accuracies[is_scored].tolist()
    cell_width = (width - _HEATMAP_MARGIN_WIDTH) / column_count
    tick_step = math.ceil(_MIN_ANNOTATED_CELL_WIDTH / cell_width)

    hidden_grid = {"type": "linear", "showgrid": False, "ticks": ""}
    layout["xaxis"] |= hidden_grid | {
        "range": [-0.5, column_count - 0.5],
        "tickvals": list(range(column_count))[::tick_step],
        "ticktext": heatmap["x"][::tick_step],
        "tickangle": 0,
    }
    layout["yaxis"] |= hidden_grid | {
        "range": [-0.5, row_count - 0.5],
        "tickvals": list(range(row_count)),
        "ticktext": [shorten_text(html.unescape(name)) for name in heatmap["y"]],
        "title": {"text": "Accuracy of the class"},
    }
    layout["barmode"] = "overlay"
    colour_bar = {
        "title": {"text": "Accuracy", "side": "right", "font": {"size": FONT_SIZE}},
        "tickfont": {"size": SMALL_FONT_SIZE},
        "thickness": 8,
        "outlinewidth": 0,
        "xpad": 2,
        "ypad": 0,
    }
    return {
        "type": "bar",
        "x": column_indices.tolist(),
        "y": [1] * len(values),
        "base": (row_indices - 0.5).tolist(),
        "width": 1,
        "marker": {
            "color": values,
            "colorscale": heatmap["colorscale"],
            "cmin": heatmap["zmin"],
            "cmax": heatmap["zmax"],
            "colorbar": colour_bar,
            "showscale": tick_step > 1,
            "line": {"color": "white", "width": 1},
        },
        "text": [f"{value:.2f}" for value in values],
        "textposition": "inside" if tick_step == 1 else "none",
        "insidetextanchor": "middle",
        "textangle": 0,
        "constraintext": "none",
        "textfont": {"size": SMALL_FONT_SIZE - 1},
    }


def _build_legend_keys(traces: list[Properties]) -> list[Properties]:
    """Return empty traces whose legend entries explain the hollow markers and the unnamed grey lines of `traces`."""
    symbols: set[str] = set()
    has_grey_lines = False
    for trace in traces:
        symbols.update(np.ravel(trace.get("marker", {}).get("symbol", [])))
        has_grey_lines |= trace.get("line", {}).get("color") == LIGHT_GREY and trace.get("showlegend") is False

    keys = []
    if any(symbol.endswith("-open") for symbol in symbols):
        marker = {"symbol": "circle-open", "color": DARK_GREY}
        keys.append({"name": "hollow: misses a constraint", "mode": "markers", "marker": marker})
    if has_grey_lines:
        keys.append({"name": "others", "mode": "lines", "line": {"color": LIGHT_GREY}})
    return [key | {"type": "scatter", "x": [None], "y": [None]} for key in keys]


def _arrange_legend(layout: Properties, traces: list[Properties], width: int) -> int:
    """Arrange the legend of `traces` in columns below the plot, in place, and return its height in CSS pixels."""
    entries = []
    for trace in traces:
        trace["showlegend"] = bool(trace.get("name")) and trace.get("showlegend", True)
        trace.pop("legendgroup", None)  # Plotly would give each group a column.
        if trace["showlegend"]:
            trace["name"] = wrap_markup(trace["name"], width - _LEGEND_SYMBOL_WIDTH)
            entries.append(html.unescape(trace["name"].replace("<br>", "\n")).splitlines() or [""])
    layout["showlegend"] = bool(entries)
    if not entries:
        return 0

    text_width = CHARACTER_WIDTH * max(len(max(lines, key=len)) for lines in entries)
    column_count = max(1, width // (text_width + _LEGEND_SYMBOL_WIDTH))
    line_count = sum(map(len, entries)) if column_count == 1 else math.ceil(len(entries) / column_count)
    row_count = math.ceil(len(entries) / column_count)
    height = LINE_HEIGHT * line_count + _LEGEND_ROW_PADDING * row_count + 10
    layout["legend"] |= {
        "font": {"size": SMALL_FONT_SIZE},
        "xref": "container",
        "entrywidthmode": "pixels",
        "entrywidth": (width - 30) // column_count - _LEGEND_SYMBOL_WIDTH,
        "maxheight": 2 * height,
        "traceorder": "normal",
    }
    return height
