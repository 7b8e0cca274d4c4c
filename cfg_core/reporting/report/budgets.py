"""The report's figure of a study that compares guidance methods at several budgets of forward passes."""

import pandas as pd
import plotly.graph_objects as go

from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.formatting import format_score
from cfg_core.analysis.ranking_rows import estimate_scores
from cfg_core.analysis.score_ranges import move_interval
from cfg_core.analysis.variant_result import Outcome, VariantResult
from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.report.pass_curves import plot_pass_curves


def build_budget_figure(verdict: Verdict) -> go.Figure | None:
    """Plot the objective of each method's top-ranked variant against the budget, or return None for a single budget.

    A method is a guidance method with a solver. Variants that copy their training data are omitted.
    """
    if not verdict.lower_budget_verdicts:
        return None

    rows = []
    for budget_verdict in verdict.budget_verdicts:
        for result in budget_verdict.variant_results:
            if result.outcome is not Outcome.COPYING:
                rows.append(_build_point(budget_verdict, result))
    if len({row["passes"] for row in rows}) < 2:
        return None

    points = pd.DataFrame(rows).drop_duplicates(["guidance", "solver", "passes"])
    name_columns = ["guidance", "solver"] if points.solver.nunique() > 1 else ["guidance"]
    points["method"] = [format_variant_name(row) for row in points[name_columns].to_dict("records")]

    inputs = verdict.ranking_inputs
    score_name = inputs.objective.score_name
    return plot_pass_curves(points, inputs.get_display_title(score_name), log_y=score_name == "fid")


def _build_point(verdict: Verdict, result: VariantResult) -> dict[str, object]:
    """Return the row of `plot_pass_curves` for `result` at its optimum. `guidance` and `solver` replace `method`."""
    inputs = verdict.ranking_inputs
    score_name = inputs.objective.score_name
    merit = inputs.objective.to_loss(result.optimal_loss)
    score, low, high = estimate_scores(result, [score_name], result.best_w).values()
    low, high = move_interval((low, high), score, merit, result.score_ranges[score_name])
    merit_text = f"{verdict.objective_description} {format_score(score_name, merit, extra_digits=1)}"

    point: dict[str, object] = {"score": merit, "score_low": low, "score_high": high}
    for column in ("guidance", "solver"):
        name = str(result.cells.iloc[0].get(column, "the model"))
        # A joint search finds other options at each budget, so they are not part of the method's name.
        point[column] = name.partition("(")[0] if column in inputs.searched_columns else name
    return point | {
        "passes": verdict.pass_budget,
        "is_feasible": result.is_feasible,
        "description": f"{result.variant_name}: {merit_text}",
    }
