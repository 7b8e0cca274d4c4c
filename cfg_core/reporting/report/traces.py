"""The Plotly traces of variants, with the same colours, symbols, labels and hover text in every figure."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.formatting import format_score_with_interval
from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.report.plotting import (
    LIGHT_GREY,
    add_reference_line,
    build_error_bars,
    escape_label,
    format_legend_entry,
)
from cfg_core.reporting.sample_images import PALETTE
from cfg_core.utils.formatting import format_config_value

WEIGHT_AXIS_TITLE = "Guidance weight w"
MARKER_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "pentagon", "hexagram")
# A CSS text shadow that outlines a label in white, so that it is legible over lines.
LABEL_SHADOW = "-1px -1px 2px white, -1px 1px 2px white, 1px -1px 2px white, 1px 1px 2px white"

_INTERPOLATION_POINT_COUNT = 60
_MAX_LARGE_MARKER_COUNT = 40
_MIN_LABEL_SPACING = (0.15, 0.1)  # As fractions of the data's x and y ranges.
_NO_LABEL = " "  # Plotly deletes the element of an empty text, and the next drawing does not restore it.
_LABEL_SIZE = (0.14, 0.045)  # The width and height of a label on a phone, in the same units.
# The offset of a label from its point, in units of `_LABEL_SIZE`, by Plotly's `textposition` in order of preference.
_LABEL_OFFSETS = {
    "bottom center": (0, -1),
    "top center": (0, 1),
    "middle left": (-0.7, 0),
    "middle right": (0.7, 0),
    "top left": (-0.7, 1),
    "bottom left": (-0.7, -1),
    "top right": (0.7, 1),
    "bottom right": (0.7, -1),
}


def select_text_positions(positions: np.ndarray) -> list[str]:
    """Select for each of `positions` (N, 2) the `textposition` whose label least overlaps a point or an earlier label.

    The positions are fractions of the axis ranges.
    """
    scaled_positions = positions / _LABEL_SIZE
    offsets = np.array(list(_LABEL_OFFSETS.values()))
    occupied_positions = list(scaled_positions)
    text_positions = []
    for position in scaled_positions:
        candidates = position + offsets
        distances = np.abs(candidates[:, None] - np.array(occupied_positions)).max(2)
        index = int((1 - distances).clip(min=0).sum(1).round(6).argmin())
        occupied_positions.append(candidates[index])
        text_positions.append(list(_LABEL_OFFSETS)[index])
    return text_positions


class VariantPlotter:
    """Draws the variants of a verdict into figures.

    The top-ranked variants each have a colour and a marker symbol. All others are grey, and are identified by their
    hover text. In every method, `points` has a row for each variant and w, with the variant's name in the column
    "setting", and `x` and `y` are column names.

    Attributes:
        primary_space: The feature space that decides the verdict.
        colours: The colours of the top-ranked variants by name, in rank order.
    """

    def __init__(self, verdict: Verdict) -> None:
        """Assign colours and marker symbols to the top-ranked variants of `verdict`, and hover titles to all."""
        self._verdict = verdict
        self._inputs = verdict.ranking_inputs
        self._objective = self._inputs.objective
        self._recommended_w = verdict.best_recommendation.point.w
        self._results = {result.variant_name: result for result in verdict.variant_results}

        # A variant's name omits the values that all variants share. Its hover title includes them.
        self._hover_titles = {
            name: format_variant_name(result.get_column_values(self._inputs.variant_columns))
            for name, result in self._results.items()
        }
        self._symbols = dict(zip(self._results, MARKER_SYMBOLS, strict=False))
        self.colours = dict(zip(self._results, PALETTE, strict=False))
        self.primary_space = self._inputs.feature_spaces[0]

    def _format_axis_title(self, column: str, space: str | None = None) -> str:
        """Return the HTML-escaped axis title for `column`, which is "w" or a score in the feature space `space`."""
        if column == "w":
            return WEIGHT_AXIS_TITLE
        return escape_label(self._inputs.get_display_title(column, space))

    def _add_constraint_lines(self, figure: go.Figure, axis: Literal["x", "y"], score_name: str) -> None:
        """Add a dashed line to `figure` at each limit on `score_name`, which is plotted on `axis`."""
        for constraint in self._objective.constraints:
            if constraint.name == score_name:
                add_reference_line(figure, axis, constraint.limit, "allowed" if constraint.at_most else "required")

    def _select_points(self, space: str) -> pd.DataFrame:
        """Return the mean scores over seeds in the feature `space`, with a row for each variant and w."""
        return self._all_points[self._all_points.features == space]

    @cached_property
    def _all_points(self) -> pd.DataFrame:
        """The mean scores in every feature space, with the tooltips that all figures share."""
        return self._add_hover_texts(self._inputs.mean_scores)

    def _format_hover_text(self, point: Mapping[str, Any]) -> str:
        """Return the HTML tooltip of one row of `points`: its variant, w, seed count, scores and any remark."""
        title = self._hover_titles.get(point["setting"]) or point["setting"]
        lines = [f"<b>{escape_label(title)}</b>", f"w={format_config_value(point['w'])}, {point['seeds']} seed(s)"]
        for score_name in self._inputs.reported_scores:
            if pd.notna(point.get(score_name)):
                display_name = self._inputs.get_display_name(score_name, point.get("features"))
                lines.append(escape_label(f"{display_name} {format_score_with_interval(point, score_name)}"))
        if point.get("remark"):
            lines.append(point["remark"])
        return "<br>".join(lines)

    def _add_hover_texts(self, points: pd.DataFrame) -> pd.DataFrame:
        """Return `points` with each row's tooltip in the column "hover_text"."""
        return points.assign(hover_text=[self._format_hover_text(point) for point in points.to_dict("records")])

    def _build_scatter_arguments(self, points: pd.DataFrame, x: str, y: str, mode: str) -> dict[str, Any]:
        """Return the arguments of `add_scatter` for `points`, which must have passed through `_add_hover_texts`."""
        return {
            "x": points[x].tolist(),
            "y": points[y].tolist(),
            "mode": mode,
            "hovertext": points.hover_text.tolist(),
            "hoverinfo": "text",
        }

    def _interpolate_curves(self, points: pd.DataFrame, x: str, y: str) -> dict[str, np.ndarray]:
        """Interpolate each variant's `points` in the same way as the ranking.

        Returns:
            The values of `x` and `y` (V, 2) by variant name, in ascending w. A curve has only its `points` if the
            ranking does not interpolate it (see `_is_interpolated`).
        """
        values = points[[x, y]].to_numpy(float)
        weights = points.w.to_numpy(float)
        is_interpolated = self._is_interpolated(points, x, y)

        curves = {}
        for name, indices in points.groupby("setting").indices.items():
            curves[name] = values[indices]
            if not is_interpolated or name not in self._results:
                continue

            result = self._results[name]
            sampled_w = result.knots.w
            dense_w = np.union1d(sampled_w, np.linspace(sampled_w[0], sampled_w[-1], _INTERPOLATION_POINT_COUNT))
            curve = result.curves.resample(dense_w).average_seeds()
            # `to_loss` and `to_gain` are their own inverses, so these calls convert back to scores.
            columns = {
                "w": curve.w,
                self._objective.score_name: self._objective.to_loss(curve.loss[:, 0]),
                self._objective.constraint_name: self._objective.to_gain(curve.gain[:, 0]),
            }
            lower_values = curves[name][weights[indices] < sampled_w[0]]
            upper_values = curves[name][weights[indices] > sampled_w[-1]]
            curves[name] = np.concatenate([lower_values, np.column_stack([columns[x], columns[y]]), upper_values])
        return curves

    def _is_interpolated(self, points: pd.DataFrame, x: str, y: str) -> bool:
        """Return whether `x` and `y` are among w, the objective and the constraint, in the primary feature space."""
        columns = {"w", self._objective.score_name, self._objective.constraint_name}
        return points.iloc[0].get("features") == self.primary_space and {x, y} <= columns

    def _add_curves(self, figure: go.Figure, points: pd.DataFrame, x: str, y: str) -> None:
        """Add a curve for each variant in `points`. Higher-ranked variants are drawn later, and so on top."""
        grey_points = points[~points.setting.isin(list(self.colours))]
        if len(grey_points):
            self._add_grey_curves(figure, grey_points, x, y)

        for name in reversed(self.colours):
            variant_points = points[points.setting == name]
            if len(variant_points):
                self._add_coloured_curve(figure, name, variant_points, x, y)

    def _add_grey_curves(self, figure: go.Figure, points: pd.DataFrame, x: str, y: str) -> None:
        """Add all variants in `points` as one trace, in which None separates the curves. Each trace is expensive."""
        arguments = self._build_scatter_arguments(points, x, y, "lines+markers")
        indices_by_name = points.groupby("setting", sort=False).indices
        for key in ("x", "y", "hovertext"):
            values = arguments[key]
            arguments[key] = []
            for indices in indices_by_name.values():
                arguments[key] += [*(values[index] for index in indices), None]

        figure.add_scatter(
            **arguments,
            name=f"{len(indices_by_name)} more",
            legendgroup="more",
            showlegend=True,
            legendrank=len(self.colours),
            line={"color": LIGHT_GREY, "width": 1},
            marker={"color": LIGHT_GREY, "symbol": "circle", "size": 3},
        )

    def _add_coloured_curve(self, figure: go.Figure, name: str, points: pd.DataFrame, x: str, y: str) -> None:
        """Add the `points` of the top-ranked variant `name`, with error bars and their interpolated curve."""
        colour = self.colours[name]
        line = {"color": colour, "width": 2.5 if name == self._verdict.best.variant_name else 1.5}

        is_interpolated = self._is_interpolated(points, x, y)
        if is_interpolated:
            curve = self._interpolate_curves(points, x, y)[name]
            figure.add_scatter(
                x=curve[:, 0].tolist(),
                y=curve[:, 1].tolist(),
                mode="lines",
                hoverinfo="skip",
                line=line,
                legendgroup=name,
                showlegend=False,
            )

        marker_size = 3 if len(points) > _MAX_LARGE_MARKER_COUNT else 7
        figure.add_scatter(
            **self._build_scatter_arguments(points, x, y, "markers" if is_interpolated else "lines+markers"),
            name=format_legend_entry(name),
            legendgroup=name,
            showlegend=True,
            legendrank=list(self.colours).index(name),
            line=line,
            marker={"color": colour, "symbol": self._symbols[name], "size": marker_size},
            error_x=build_error_bars(points, x, colour),
            error_y=build_error_bars(points, y, colour),
        )

    def _add_weight_labels(
        self, figure: go.Figure, points: pd.DataFrame, visible_points: pd.DataFrame, x: str, y: str
    ) -> None:
        """Label the `points` of the top-ranked variants with their w.

        While several curves are shown, only `visible_points` are labelled, and a label that would overlap is omitted.
        Higher-ranked variants take priority, and then values near the recommended w. A curve that is shown alone has
        every label. `meta` holds both styles, and report.js switches between them. The labels share their curve's
        legend group, so they are hidden with it.
        """
        points = points.dropna(subset=[x, y])
        is_visible = points.index.isin(visible_points.index)
        if not is_visible.any():
            return
        y_values = np.log(points[y] + 1e-12) if y == "fid" else points[y]  # FID has a logarithmic axis.
        positions = np.column_stack([points[x], y_values])
        spans = np.ptp(positions[is_visible], axis=0)
        positions = positions / np.where(spans > 0, spans, 1)
        weights = points.w.tolist()

        labelled_indices: list[int] = []
        for name, colour in self.colours.items():
            indices = np.flatnonzero(points.setting == name).tolist()
            for index in sorted(indices, key=lambda index: abs(weights[index] - self._recommended_w)):
                distances = (np.abs(positions[labelled_indices] - positions[index]) / _MIN_LABEL_SPACING).max(1)
                if is_visible[index] and (distances > 1).all():
                    labelled_indices.append(index)

            labels = {index: f"w={format_config_value(weights[index])}" for index in indices}
            alone = {"text": list(labels.values()), "textposition": select_text_positions(positions[indices])}
            together = {
                "text": [label if index in labelled_indices else _NO_LABEL for index, label in labels.items()],
                "textposition": "bottom center",
            }
            figure.add_scatter(
                x=points[x].iloc[indices].tolist(),
                y=points[y].iloc[indices].tolist(),
                **(alone if len(self.colours) == 1 else together),
                meta={"together": together, "alone": alone},
                mode="markers+text",
                marker={"size": 18, "opacity": 0},  # The invisible marker offsets the label from its point.
                textfont={"size": 12, "color": colour, "shadow": LABEL_SHADOW},
                legendgroup=name,
                showlegend=False,
                hoverinfo="skip",
                cliponaxis=False,
            )
