"""The figures of a verdict's scores."""

from collections.abc import Mapping
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from cfg_core.analysis.formatting import format_gap
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.variant_result import Outcome
from cfg_core.reporting.report.plotting import (
    LOG_TICKS_1_2_5,
    TEXT_COLOUR,
    add_reference_line,
    build_error_bars,
    create_figure,
    escape_label,
    format_legend_entry,
)
from cfg_core.reporting.report.traces import MARKER_SYMBOLS, WEIGHT_AXIS_TITLE, VariantPlotter
from cfg_core.utils.formatting import format_config_value

_MAX_HEATMAP_CLASS_COUNT = 20
_MAX_ANNOTATED_WEIGHT_COUNT = 16  # A heatmap with more columns prints no values in its cells.
_MAX_CATEGORICAL_P_COUNT = 12  # More values of p are plotted on a numeric axis.
# The text colour has a contrast ratio of at least 4.5 with every colour of this scale, as WCAG requires.
_HEATMAP_COLOUR_SCALE = ((0, "#ec7a42"), (0.7, "#fbc99a"), (1, "#fffaf3"))
_SCHEDULE_COLOURS = (TEXT_COLOUR, "#9a6700", "#8250df", "#6e7781")  # These differ from all variant colours.


class Floor(NamedTuple):
    """The scores of held-out real data in one feature space, which a perfect model would match.

    Attributes:
        scores: The values by score name.
        label: The description of the data, for the reference line.
    """

    scores: Mapping[str, float]
    label: str

    def add_line(self, figure: go.Figure, score_name: str) -> None:
        """Add a horizontal reference line to `figure` at the value of `score_name`, if there is one."""
        label = f"floor: {self.label}" if score_name == "fid" else self.label
        add_reference_line(figure, "y", self.scores.get(score_name), label)


NO_FLOOR = Floor({}, "")


def compute_pareto_front(points: pd.DataFrame, objective: ConstrainedObjective) -> pd.DataFrame:
    """Return the rows of `points` that no other row dominates in the objective's score and the constraint's score.

    The rows are ordered from the worst to the best constraint score. Rows without that score are dropped.
    """
    points = points.dropna(subset=[objective.constraint_name])
    losses = objective.to_loss(points[objective.score_name])
    gains = objective.to_gain(points[objective.constraint_name])
    points = points.iloc[np.lexsort((losses, -gains))]

    # In order of decreasing gain, a point is on the front if its loss is below that of every preceding point.
    sorted_losses = objective.to_loss(points[objective.score_name].astype(float))
    preceding_minima = sorted_losses.cummin().shift(fill_value=np.inf)
    return points[sorted_losses < preceding_minima].iloc[::-1]


def _set_fid_axis_range(
    figure: go.Figure, points: pd.DataFrame, recommended: pd.DataFrame, floor: float | None
) -> None:
    """Fit the logarithmic y axis to the FID of `points`.

    The `floor` and the error bar of the `recommended` point (zero or one rows) extend the range by at most a factor of
    3, because they would otherwise compress the curves.
    """
    values = [*points.fid, *recommended.fid_low.clip(lower=recommended.fid / 3).dropna()]
    if floor and floor > points.fid.min() / 3:
        values.append(floor)

    exponents = np.log10(np.maximum(values, 1e-9))
    figure.update_yaxes(
        range=[exponents.min() - 0.15, exponents.max() + 0.1],
        dtick=LOG_TICKS_1_2_5 if np.ptp(exponents) > 0.7 else None,
    )


class FigureBuilder(VariantPlotter):
    """Builds the figures of one verdict."""

    def build_trade_off_figure(self, space: str, floor: Floor) -> go.Figure | None:
        """Plot each variant's objective against its constraint score, with the Pareto front and the recommended point.

        If `RankingInputs.trade_off_score` is None, the x axis is w and there is no Pareto front.

        Args:
            space: The feature space of the scores.
            floor: The scores of real data in that space.

        Returns:
            The figure, or None if `space` lacks the score of the x axis.
        """
        x = self._inputs.trade_off_score or "w"
        y = self._objective.score_name
        points = self._select_points(space).dropna(subset=[x])
        if points.empty:
            return None

        x_title = self._format_axis_title(x, space)
        y_title = self._format_axis_title(y, space)
        figure = create_figure(x_title, y_title, log_y=y == "fid", height=560)
        visible_points = self._select_initially_visible(points)
        if x != "w":
            self._add_pareto_front(figure, points, x)
        self._add_curves(figure, points, x, y)
        self._add_weight_labels(figure, points, visible_points, x, y)

        recommended = self._add_hover_texts(pd.DataFrame([self._verdict.best_recommendation.point]))
        if space != self.primary_space:
            recommended = recommended.iloc[:0]  # Its scores apply only to the primary feature space.
        elif self._verdict.has_winner:
            figure.add_scatter(
                **self._build_scatter_arguments(recommended, x, y, "markers"),
                marker={"symbol": "circle-open-dot", "size": 16, "color": TEXT_COLOUR, "line": {"width": 2}},
                name=f"Verdict, w={format_config_value(self._recommended_w)}",
            )

        x_values = [*visible_points[x].dropna(), *recommended[x].dropna()]
        if self._objective.effective_limit is not None and space in self._inputs.comparable_feature_spaces:
            x_values.append(self._objective.ranking_limit)
            self._add_constraint_lines(figure, "x", self._objective.constraint_name)
        padding = 0.06 * (np.ptp(x_values) or abs(x_values[0]) / 100 or 1)
        figure.update_xaxes(range=[min(x_values) - 2 * padding, max(x_values) + padding])

        if y == "fid":
            _set_fid_axis_range(figure, visible_points, recommended, floor.scores.get(y))
        floor.add_line(figure, y)
        return figure

    def _select_initially_visible(self, points: pd.DataFrame) -> pd.DataFrame:
        """Return the `points` that the initial axis ranges must include, or all if fewer than two would remain.

        Points below both w = 1 and the recommended w are omitted, because their poor scores would compress the others.
        """
        guided_points = points[(points.w >= 1) | (points.w >= self._recommended_w)]
        return guided_points if len(guided_points) > 1 else points

    def _add_pareto_front(self, figure: go.Figure, points: pd.DataFrame, x: str) -> None:
        """Add to `figure` the Pareto front of the variants' interpolated curves, as the objective against `x`.

        The front of the sampled points alone would include a worse variant whose accuracy is marginally higher.
        """
        y = self._objective.score_name
        values = np.concatenate(list(self._interpolate_curves(points, x, y).values()))
        front = compute_pareto_front(pd.DataFrame({x: values[:, 0], y: values[:, 1]}), self._objective)
        figure.add_scatter(
            x=front[x].tolist(),
            y=front[y].tolist(),
            name="Pareto front",
            hoverinfo="skip",
            mode="lines+markers",
            line={"color": "#f8f2a6", "width": 11},
            marker_size=11,
        )

    def build_score_by_w_figure(self, score_name: str, floor: Floor) -> go.Figure:
        """Plot `score_name` against w in the primary feature space, whose real-data scores are `floor`."""
        figure = create_figure(WEIGHT_AXIS_TITLE, self._format_axis_title(score_name), log_y=score_name == "fid")
        points = self._select_points(self.primary_space)
        self._add_curves(figure, points, "w", score_name)

        if score_name == "fid":
            values = list(points.fid)
            if floor.scores.get("fid"):
                values.append(floor.scores["fid"])
            if max(values) > 5 * min(values):
                figure.update_yaxes(dtick=LOG_TICKS_1_2_5)

        if score_name in ("fid", self._objective.score_name):
            floor.add_line(figure, score_name)
        self._add_constraint_lines(figure, "y", score_name)
        return figure

    def build_precision_recall_figure(self) -> go.Figure | None:
        """Plot precision against recall, or return None if they were not measured."""
        points = self._select_points(self.primary_space).dropna(subset=["precision", "recall"])
        if points.empty:
            return None

        figure = create_figure("Recall (variety)", "Precision (fidelity)")
        self._add_curves(figure, points, "recall", "precision")
        self._add_weight_labels(figure, points, points, "recall", "precision")
        return figure

    @property
    def _gap_axis_title(self) -> str:
        """The title of an axis of gaps to the best variant, such as "Gap in lowest FID, in %"."""
        unit = ", in %" if self._verdict.best.scale.sign else ""
        return escape_label(f"Gap in {self._verdict.objective_description}{unit}")

    @cached_property
    def _gap_points(self) -> pd.DataFrame:
        """A row for each variant in rank order, with its gap to the best, and its w and passes in the ranking.

        The gap is a percentage if `LossScale` compares losses by ratios, and otherwise a difference. "gap_low" and
        "gap_high" bound its interval. Competitors that copy their training data are omitted.
        """
        best = self._verdict.best
        scale = best.scale

        def to_axis_units(gap: float) -> float:
            """Convert a loss-scale `gap` to a percentage if the scale has ratios, or else to a score difference."""
            return scale.gap_to_reported(gap) * (100 if scale.sign else 1)

        rows = []
        for row in self._verdict.ranking_rows:
            result = row.result
            is_best = result is best
            if result.outcome is Outcome.COPYING and not is_best:
                continue

            gap = float(scale.transform(result.optimal_loss) - scale.transform(best.optimal_loss))
            first_cell = result.cells.iloc[0]
            rows.append(
                {
                    "setting": result.variant_name,
                    "p": first_cell.get("p"),
                    "schedule": first_cell.get("schedule"),
                    "w": row.point["w"],
                    "seeds": result.independent_seed_count,
                    "passes": row.point.get("passes", np.nan),
                    "is_feasible": result.is_feasible,
                    "gap": to_axis_units(gap),
                    "gap_low": to_axis_units(gap - result.margin),
                    "gap_high": to_axis_units(gap + result.margin),
                    "remark": f"the {self._verdict.best_noun}" if is_best else f"{format_gap(gap, scale)} worse",
                }
            )
        return self._add_hover_texts(pd.DataFrame(rows))

    def build_cost_figure(self) -> go.Figure | None:
        """Plot each variant's objective gap to the best variant against its forward passes per sample.

        Variants that violate the constraint are omitted, unless all do. Return None if the remaining variants have
        fewer than two distinct costs.
        """
        points = self._gap_points
        if points.is_feasible.any():
            points = points[points.is_feasible]
        if points.passes.nunique() < 2:
            return None

        figure = create_figure("Forward passes per sample", self._gap_axis_title)
        self._add_curves(figure, points, "passes", "gap")
        return figure.update_xaxes(rangemode="tozero")

    def build_p_by_schedule_figure(self) -> go.Figure | None:
        """Plot the objective gap to the overall best variant against the label-drop probability p, for each schedule.

        Each pair of p and schedule is represented by its top-ranked variant. A hollow marker denotes a variant that
        violates the constraint at every w.

        Returns:
            The figure, or None if there are fewer than two pairs of p and schedule.
        """
        points = self._gap_points.astype({"p": float, "schedule": object}).fillna({"schedule": ""})
        points = points.dropna(subset=["p"]).drop_duplicates(["p", "schedule"]).sort_values("p")
        if len(points) < 2:
            return None

        figure = create_figure("Label-drop probability p", self._gap_axis_title)
        p_values = sorted(points.p.unique())
        is_categorical = len(p_values) <= _MAX_CATEGORICAL_P_COUNT
        groups = points.groupby("schedule")
        styles = zip(cycle(_SCHEDULE_COLOURS), cycle(MARKER_SYMBOLS[::-1]))

        for index, (schedule, group) in enumerate(groups):
            colour, symbol = next(styles)
            # On a categorical axis, each schedule is offset horizontally so that the error bars do not overlap.
            offset = min(0.18, 0.6 / len(groups)) * (index - (len(groups) - 1) / 2)
            positions = [p_values.index(p) + offset if is_categorical else p for p in group.p]
            symbols = [symbol if is_feasible else f"{symbol}-open" for is_feasible in group.is_feasible]
            figure.add_scatter(
                **self._build_scatter_arguments(group.assign(position=positions), "position", "gap", "markers"),
                name=format_legend_entry(schedule),
                marker={"color": colour, "size": 10, "symbol": symbols},
                error_y=build_error_bars(group, "gap", colour),
            )

        if is_categorical:
            ticks = [format_config_value(float(p)) for p in p_values]
            figure.update_xaxes(tickvals=list(range(len(ticks))), ticktext=ticks, range=[-0.5, len(ticks) - 0.5])
        return figure

    def build_class_accuracy_figure(self, study: StudyResults) -> go.Figure | None:
        """Plot a heatmap of the best variant's accuracy by class and w, with the least accurate classes at the top.

        It averages over seeds, and has only the `_MAX_HEATMAP_CLASS_COUNT` least accurate classes near the best w.

        Args:
            study: The study that contains the best variant.

        Returns:
            The figure, or None if the variant has no accuracy.
        """
        best = self._verdict.best
        cells = self._inputs.ranked_cells
        cells = cells[(cells.setting == best.variant_name) & (cells.features == self.primary_space)]
        cells = cells[cells.accuracy.notna()]
        if cells.empty:
            return None

        accuracies = study.build_class_accuracy_table(cells).groupby(cells.w.to_numpy()).mean().T  # (classes, w)
        nearest_w = best.nearest_cells.w.iloc[0]
        class_order = np.lexsort((accuracies.mean(axis=1), accuracies[nearest_w]))
        accuracies = accuracies.iloc[class_order[:_MAX_HEATMAP_CLASS_COUNT][::-1]]  # Plotly draws rows bottom-up.

        figure = create_figure(WEIGHT_AXIS_TITLE, "", height=110 + 26 * len(accuracies))
        figure.add_heatmap(
            z=accuracies.to_numpy().tolist(),
            x=[format_config_value(w) for w in accuracies.columns],
            y=[escape_label(class_name) for class_name in accuracies.index],
            zmin=0,
            zmax=1,
            colorscale=_HEATMAP_COLOUR_SCALE,
            textfont={"color": TEXT_COLOUR},
            showscale=False,
            xgap=2,
            ygap=2,
            texttemplate="%{z:.2f}" if len(accuracies.columns) <= _MAX_ANNOTATED_WEIGHT_COUNT else None,
            hovertemplate="%{y} at w=%{x}: %{z:.3f}<extra></extra>",
        )
        figure.update_xaxes(type="category", showline=False)
        figure.update_yaxes(type="category", showline=False)
        return figure
