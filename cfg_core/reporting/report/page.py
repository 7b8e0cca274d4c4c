"""Rendering of the report, a single HTML file that needs no network access."""

import json
from typing import Any

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.formatting import format_number
from cfg_core.analysis.interval_units import UNIT_DESCRIPTIONS, get_winner_interval
from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.caveats import collect_notices, label_explanations, label_verdict_lines, list_ranking_notes
from cfg_core.reporting.next_steps import build_sample_command, build_student_commands, build_tie_break_command
from cfg_core.reporting.ranking_table import build_frontier_rows, build_ranking_table
from cfg_core.reporting.report.budgets import build_budget_figure
from cfg_core.reporting.report.figures import NO_FLOOR, FigureBuilder, Floor
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.reporting.report.losses import build_loss_figure
from cfg_core.reporting.report.scores import build_score_rows, describe_score
from cfg_core.reporting.report.search_maps import build_search_figures
from cfg_core.reporting.report.students import build_student_figure, build_student_section
from cfg_core.reporting.report.weight_maps import FIGURE_ID_PREFIX, build_weight_maps
from cfg_core.reporting.summaries import SUMMARY_RENDERERS
from cfg_core.storage.manifest import SearchEntry
from cfg_core.utils.formatting import format_config_value


def _format_optional_number(value: float | None) -> str:
    """Format `value` with `format_number`, or return a dash if it is None or NaN."""
    return "–" if value is None or pd.isna(value) else format_number(value)


class _EagerUndefined(jinja2.StrictUndefined):
    """Raises `UndefinedError` as soon as a template reads an undefined variable or attribute.

    Type checkers do not see templates, and `StrictUndefined` silently accepts an undefined value in `x is none`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Raise `UndefinedError`. Jinja constructs this object whenever a template reads an undefined name."""
        super().__init__(*args, **kwargs)
        self._fail_with_undefined_error()


TEMPLATE_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("cfg_core.reporting.report"),
    autoescape=True,
    undefined=_EagerUndefined,
    trim_blocks=True,
)
TEMPLATE_ENVIRONMENT.filters |= {
    "format_number": _format_optional_number,
    "format_config_value": format_config_value,
    "format_variant_name": format_variant_name,
    "describe_score": describe_score,
    "build_ranking_table": build_ranking_table,
    "label_verdict_lines": label_verdict_lines,
    "label_explanations": label_explanations,
}


def build_floors(study: StudyResults) -> dict[str, Floor]:
    """Return the scores of held-out real data, which a perfect model would match, by feature space.

    A latent model cannot outperform its codec, so its floor is that of the reconstructed data. A floor with another
    sample count than the cells is omitted, because its scores are not comparable with theirs.
    """
    label = "held-out real data through the codec" if study.codec_floors else "held-out real data"
    scores_by_space = study.codec_floors or study.floors
    sample_count = study.manifest.study.sample.count
    return {space: Floor(scores, label) for space, scores in scores_by_space.items() if scores["count"] == sample_count}


def _get_scores_by_figure_id(verdict: Verdict) -> dict[str, str]:
    """Return the names of the scores that are plotted against w, by figure id.

    They are the reported scores and the constraint's score, each with the id "SCORE-by-w". If the constraint is on the
    alignment or the Inception score and no accuracy is reported, its figure has the id "accuracy-by-w".
    """
    inputs = verdict.ranking_inputs
    trade_off_score = inputs.trade_off_score
    score_names = list(inputs.reported_scores)
    replaces_accuracy = trade_off_score in ("alignment", "inception_score") and "accuracy" not in score_names
    if trade_off_score:
        score_names.append(trade_off_score)

    scores_by_id = {}
    for name in score_names:
        stem = "accuracy" if replaces_accuracy and name == trade_off_score else name
        scores_by_id[f"{stem}-by-w"] = name
    return scores_by_id


def _find_reported_search(analysis: Analysis, verdict: Verdict) -> SearchEntry | None:
    """Return the joint search that produced the best variant, or else its study's first finished search, or None."""
    if not analysis.studies:
        return None

    best_cell = verdict.best.cells.iloc[0]
    finished_searches = [search for search in analysis.get_study(best_cell).manifest.searches if search.winner]
    for search in finished_searches:
        if search.curve == best_cell.curve:
            return search
    return finished_searches[0] if finished_searches else None


def build_report_figures(analysis: Analysis, verdict: Verdict) -> dict[str, go.Figure]:
    """Build every figure for which `analysis` has data, by the id of its HTML element."""
    builder = FigureBuilder(verdict)
    floors = build_floors(analysis.first_study) if analysis.first_study else {}
    primary_floor = floors.get(builder.primary_space, NO_FLOOR)

    figures: dict[str, go.Figure | None] = {}
    for index, space in enumerate(verdict.ranking_inputs.feature_spaces):
        figures[f"trade-off-{index}"] = builder.build_trade_off_figure(space, floors.get(space, NO_FLOOR))
    figures["p-by-schedule"] = builder.build_p_by_schedule_figure()
    for figure_id, score_name in _get_scores_by_figure_id(verdict).items():
        figures[figure_id] = builder.build_score_by_w_figure(score_name, primary_floor)
    figures["precision-recall"] = builder.build_precision_recall_figure()
    figures["cost"] = None if verdict.pass_budget else builder.build_cost_figure()
    figures["budgets"] = build_budget_figure(verdict)

    if analysis.studies:
        figures["classes"] = builder.build_class_accuracy_figure(analysis.get_study(verdict.best.cells.iloc[0]))
        figures["losses"] = build_loss_figure(analysis.studies, builder.colours)
    search = _find_reported_search(analysis, verdict)
    if search:
        figures |= build_search_figures(search, verdict.ranking_inputs)
    figures |= build_weight_maps(analysis, verdict, search)
    if distillation := DistillationResults.from_analysis(analysis):
        figures["students-by-passes"] = build_student_figure(distillation)
    return {figure_id: figure for figure_id, figure in figures.items() if figure is not None}


def _build_summary_context(analysis: Analysis) -> dict[str, Any]:
    """Return the template variables that summary.html and report.html share."""
    return {"name": analysis.name, "verdict": analysis.verdict, "notices": collect_notices(analysis)}


def _build_verdict_context(analysis: Analysis, verdict: Verdict) -> dict[str, Any]:
    """Return the template variables of the sections of report.html that require a verdict."""
    figures = build_report_figures(analysis, verdict)
    guidance_interval = get_winner_interval(analysis) or {}
    distillation = DistillationResults.from_analysis(analysis)
    return {
        "students": build_student_section(distillation) if distillation else None,
        "student_commands": build_student_commands(distillation) if distillation else {},
        "inputs": verdict.ranking_inputs,
        "objective": verdict.ranking_inputs.objective,
        "sample_command": build_sample_command(analysis),
        "tie_break_command": build_tie_break_command(analysis),
        "ranking_notes": list_ranking_notes(verdict),
        "score_rows": build_score_rows(verdict, analysis.first_study),
        "frontier_rows": build_frontier_rows(verdict),
        "scores_by_figure_id": _get_scores_by_figure_id(verdict),
        "figures": {figure_id: json.loads(figure.to_json()) for figure_id, figure in figures.items()},
        "weight_map_ids": [figure_id for figure_id in figures if figure_id.startswith(FIGURE_ID_PREFIX)],
        "search": _find_reported_search(analysis, verdict),
        "interval_rows": [(UNIT_DESCRIPTIONS[unit], bounds) for unit, bounds in guidance_interval.items()],
        "gallery": build_gallery(analysis, verdict),
        "summaries": {name: render(analysis, verdict) for name, render in SUMMARY_RENDERERS.items()},
        "plotly_source": get_plotlyjs(),
    }


def render_report(analysis: Analysis) -> str:
    """Return the text of `report.html`, with its scripts, styles and images inlined."""
    context = _build_summary_context(analysis)
    context["study"] = analysis.first_study
    if analysis.verdict:
        context |= _build_verdict_context(analysis, analysis.verdict)
    return TEMPLATE_ENVIRONMENT.get_template("report.html").render(context)


def render_summary(analysis: Analysis) -> str:
    """Return an HTML fragment with the verdict, the ranking and the notices, for display in a notebook."""
    return TEMPLATE_ENVIRONMENT.get_template("summary.html").render(_build_summary_context(analysis))
