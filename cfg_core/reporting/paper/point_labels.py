"""Placement of the w labels of a curve beside their points, where they cover the least of a small plot."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

# The direction from a point to its label, by Plotly's `textposition`.
_DIRECTIONS = {
    f"{vertical} {horizontal}": np.array([x, y])
    for (vertical, y), (horizontal, x) in product(
        {"bottom": -1, "top": 1, "middle": 0}.items(), {"center": 0, "left": -1, "right": 1}.items()
    )
    if x or y
}
_POINTS_PER_CURVE = 400
_LABEL_OFFSET = 4  # In pixels, as are all lengths in this module.
_COLLISION_COST = 2  # That of crossing an axis or another label. Covering all curves costs 1.


def position_labels(
    label_trace: dict[str, Any],
    curves: Sequence[Mapping[str, Any]],
    layout: Mapping[str, Any],
    plot_size: tuple[float, float],
    label_size: tuple[float, float],
) -> None:
    """Set the position of each label of `label_trace` in place, and remove the labels that fit nowhere.

    Args:
        label_trace: A scatter trace with a text, which may be blank, for each point.
        curves: The scatter traces that the labels should not cover.
        layout: The figure's layout, for the type and the range of each axis.
        plot_size: The approximate width and height of the area between the axes.
        label_size: The width of one character, and the height of a label.
    """
    curve_points = np.concatenate([_densify_curve(_get_points(curve, layout)) for curve in curves])
    low, high = np.nanmin(curve_points, 0), np.nanmax(curve_points, 0)
    for index, axis in enumerate(("xaxis", "yaxis")):
        padding = 0.06 * (high[index] - low[index]) or 1
        low[index], high[index] = layout[axis].get("range", (low[index] - padding, high[index] + padding))
    pixels_per_unit = np.array(plot_size) / (high - low)
    curve_points = (curve_points - low) * pixels_per_unit
    label_points = (_get_points(label_trace, layout) - low) * pixels_per_unit

    boxes: list[tuple[np.ndarray, np.ndarray]] = []
    positions = []
    for index, (point, text) in enumerate(zip(label_points, label_trace["text"], strict=True)):
        half_size = np.array([label_size[0] * len(text), label_size[1]]) / 2
        centres = {name: point + direction * (half_size + _LABEL_OFFSET) for name, direction in _DIRECTIONS.items()}
        costs = {}
        for name, centre in centres.items():
            collides = any((np.abs(centre - other) < half_size + other_size).all() for other, other_size in boxes)
            is_outside = (centre < half_size).any() or (centre + half_size > plot_size).any()
            covered_fraction = (np.abs(curve_points - centre) < half_size).all(1).mean()
            costs[name] = covered_fraction + _COLLISION_COST * (collides or is_outside)

        position = min(costs, key=costs.__getitem__)
        positions.append(position)
        if costs[position] >= _COLLISION_COST:
            label_trace["text"][index] = ""
        elif text.strip():
            boxes.append((centres[position], half_size))
    label_trace["textposition"] = positions
    label_trace["marker"] = {"size": 2 * _LABEL_OFFSET, "opacity": 0}


def _get_points(trace: Mapping[str, Any], layout: Mapping[str, Any]) -> np.ndarray:
    """Return the points (N, 2) of `trace` in the units of the axis ranges: exponents on a logarithmic axis."""
    points = np.array([trace["x"], trace["y"]], float).T
    if layout["yaxis"].get("type") == "log":
        points[:, 1] = np.log10(np.where(points[:, 1] > 0, points[:, 1], np.nan))
    return points


def _densify_curve(points: np.ndarray) -> np.ndarray:
    """Return `points` (N, 2), and further points on the straight lines between consecutive ones."""
    indices = np.arange(len(points))
    dense_indices = np.union1d(indices, np.linspace(0, len(points) - 1, _POINTS_PER_CURVE))
    return np.column_stack([np.interp(dense_indices, indices, values) for values in points.T])
