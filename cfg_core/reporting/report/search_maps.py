"""The figures of a joint search: a contour map of the objective for each pair of parameters, with the candidates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.config.ranges import SearchRange
from cfg_core.reporting.report.contours import STAR_MARKER, build_objective_contours
from cfg_core.reporting.report.plotting import LOG_TICKS_1_2_5, TEXT_COLOUR, create_figure, escape_label
from cfg_core.storage.manifest import SearchEntry
from cfg_core.storage.store import Record
from cfg_core.utils.formatting import format_config_value

_MAX_MARKER_SIZE = 16


def build_search_figures(search: SearchEntry, inputs: RankingInputs) -> dict[str, go.Figure]:
    """Build a figure for each stored map of `search`, by figure id.

    A search over one parameter has no map. Its only figure plots the objective against that parameter.
    """
    if not search.maps:
        parameter = next(iter(search.ranges))
        objective_title = inputs.get_display_title(inputs.objective.score_name)
        figure = create_figure(escape_label(_format_parameter_name(parameter)), escape_label(objective_title))
        figure.add_traces(_build_candidate_traces(search, inputs, x_parameter=parameter, y_parameter=None))
        figure.update_xaxes(**_build_axis_layout(search, parameter))
        return {"search-0": figure}

    figures = {}
    for index, surrogate_map in enumerate(search.maps):
        x_parameter = surrogate_map["across"]
        y_parameter = surrogate_map["up"]
        figure = create_figure(
            escape_label(_format_parameter_name(x_parameter)), escape_label(_format_parameter_name(y_parameter))
        )
        figure.add_traces(_build_contour_traces(search, surrogate_map, inputs))
        figure.add_traces(_build_candidate_traces(search, inputs, x_parameter, y_parameter))
        figure.update_xaxes(**_build_axis_layout(search, x_parameter))
        figure.update_yaxes(**_build_axis_layout(search, y_parameter))
        figures[f"search-{index}"] = figure
    return figures


def _format_parameter_name(parameter: str) -> str:
    """Return a searched key for display: without a "guidance." or "options." prefix, and with spaces for dots."""
    return parameter.removeprefix("guidance.").removeprefix("options.").replace(".", " ")


def _build_axis_layout(search: SearchEntry, parameter: str) -> dict[str, Any]:
    """Return the Plotly axis properties that span the range of `parameter`, on the scale that the search used."""
    search_range = SearchRange(search=search.ranges[parameter])
    if not search_range.is_log:
        return {"range": search_range.bounds}

    layout = {"range": np.log10(search_range.bounds).tolist(), "type": "log", "minorloglabels": "complete"}
    low, high = search_range.bounds
    if high > 8 * low:
        layout["dtick"] = LOG_TICKS_1_2_5
    return layout


def _format_hover_text(candidate: Record, inputs: RankingInputs) -> str:
    """Return the HTML tooltip of a search `candidate`: its parameters, objective, w, sample count and any violation."""
    lines = []
    for parameter, value in candidate["point"].items():
        lines.append(f"{_format_parameter_name(parameter)} {format_config_value(value)}")

    score_name = inputs.get_display_name(inputs.objective.score_name)
    lines.append(f"{score_name} {candidate['objective']:.4g} at w={candidate['w']:.3g}")
    violation = "" if candidate["meets"] else f"; misses the {inputs.objective.limit_noun}"
    lines.append(f"{candidate['count']:,} samples{violation}")
    return "<br>".join(map(escape_label, lines))


def _build_candidate_traces(
    search: SearchEntry, inputs: RankingInputs, x_parameter: str, y_parameter: str | None
) -> list[go.Scatter]:
    """Build a trace of all candidates, with areas proportional to their sample counts, and a trace of the winner.

    If `y_parameter` is None, the y axis is the objective.
    """

    def build_trace(name: str, candidates: Sequence[Record], marker: dict[str, Any]) -> go.Scatter:
        """Build a scatter trace of `candidates`, with the legend entry `name` and the Plotly `marker` properties."""
        if y_parameter:
            y = [candidate["point"][y_parameter] for candidate in candidates]
        else:
            y = [candidate["objective"] for candidate in candidates]
        return go.Scatter(
            x=[candidate["point"][x_parameter] for candidate in candidates],
            y=y,
            mode="markers",
            name=name,
            hovertext=[_format_hover_text(candidate, inputs) for candidate in candidates],
            hoverinfo="text",
            cliponaxis=False,
            marker={"line": {"color": TEXT_COLOUR, "width": 1}} | marker,
        )

    max_count = max(candidate["count"] for candidate in search.candidates)
    sizes = [_MAX_MARKER_SIZE * (candidate["count"] / max_count) ** 0.5 * 0.8 for candidate in search.candidates]
    # If several candidates have the winner's point, only the last is marked.
    winner_entries = [candidate for candidate in search.candidates if candidate["point"] == search.winner]

    candidate_marker = {"size": sizes, "color": "rgba(255,255,255,0.6)"}
    return [
        build_trace("tried, sized by their samples", search.candidates, candidate_marker),
        build_trace("the options chosen", winner_entries[-1:], STAR_MARKER),
    ]


def _build_contour_traces(search: SearchEntry, surrogate_map: Record, inputs: RankingInputs) -> list[go.Contour]:
    """Build the contours of the predicted objective, and a grey overlay where the constraint is violated.

    Args:
        search: The search that provides the parameter ranges.
        surrogate_map: The names of the x and y parameters ("across", "up"), and square grids of the surrogate's
            predictions of the objective ("objective") and of the constraint's slack ("excess").
        inputs: The ranking inputs, for the objective and its display name.
    """
    predictions = np.array(surrogate_map["objective"])
    fractions = np.linspace(0, 1, len(predictions))
    x_range = SearchRange(search=search.ranges[surrogate_map["across"]])
    y_range = SearchRange(search=search.ranges[surrogate_map["up"]])
    x = [x_range.get_value(fraction) for fraction in fractions]
    y = [y_range.get_value(fraction) for fraction in fractions]
    return build_objective_contours(x, y, predictions, np.array(surrogate_map["excess"]), inputs)
