"""The contours of an objective over two parameters, with an overlay where its constraints are violated."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.reporting.report.plotting import TEXT_COLOUR, escape_label

STAR_MARKER = {"size": 16, "color": "#D55E00", "symbol": "star"}


def build_objective_contours(
    x: Sequence[float], y: Sequence[float], scores: np.ndarray, slacks: np.ndarray, inputs: RankingInputs
) -> list[go.Contour]:
    """Build the contours of the objective score, and a grey overlay where a constraint is violated.

    Args:
        x: The X values of the first parameter.
        y: The Y values of the second parameter.
        scores: The objective score (Y, X). The map is blank where it is NaN.
        slacks: The margin by which all constraints hold (Y, X). It is negative where one is violated.
        inputs: The ranking inputs, for the objective and its display name.
    """
    objective = inputs.objective
    # The colour scale spans only the best 70% of the scores, for more contrast near the optimum.
    low, high = np.nanquantile(scores, (0.3, 1) if objective.maximises else (0, 0.7))
    colour_bar_title = escape_label(inputs.get_display_title(objective.score_name))
    objective_contours = go.Contour(
        x=x,
        y=y,
        z=scores.tolist(),
        line={"width": 0},
        hoverinfo="skip",
        colorbar={"title": {"text": colour_bar_title, "side": "right"}, "thickness": 10},
        colorscale="Blues",
        reversescale=not objective.maximises,
        zmin=low,
        zmax=high,
    )
    if objective.effective_limit is None or not (slacks < 0).any():
        return [objective_contours]

    infeasible_region = go.Contour(
        x=x,
        y=y,
        z=slacks.tolist(),
        line={"color": TEXT_COLOUR, "width": 1, "dash": "dash"},
        name=f"grey: misses the {objective.limit_noun}",
        hoverinfo="skip",
        contours={"type": "constraint", "operation": ">=", "value": 0},
        fillcolor="rgba(90,90,90,0.35)",
    )
    return [objective_contours, infeasible_region]
