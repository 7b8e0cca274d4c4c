"""The report's section on distilled students: their table, quality against cost, and samples beside the teacher's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from cfg_core.analysis.formatting import format_score, format_score_with_interval
from cfg_core.analysis.students import DistillationResults, DistilledResult
from cfg_core.reporting.report.pass_curves import plot_pass_curves
from cfg_core.reporting.report.plotting import add_reference_line
from cfg_core.reporting.sample_images import render_preview, to_data_uri
from cfg_core.utils.formatting import format_config_value

_MAX_LINEAR_AXIS_RATIO = 5  # Scores that span more than this factor get a logarithmic axis.


class StudentSection(NamedTuple):
    """The template variables of students.html.

    Attributes:
        summary: The student to use, or why there is none.
        header: The column titles of the table.
        rows: The text of a row for the teacher and for each student.
        recommended_index: The index in `rows` of the recommended student, or None.
        repeat_count: The number of sets of fresh noise over which the scores are averaged.
        pictures: The data URI of each model's samples on the same noise, by caption.
    """

    summary: str
    header: list[str]
    rows: list[list[str]]
    recommended_index: int | None
    repeat_count: int
    pictures: dict[str, str]


def _format_name(distillation: DistillationResults, result: DistilledResult) -> str:
    """Return the display name of the teacher or of a student."""
    return "Teacher" if result is distillation.teacher else f"{result.steps}-step student"


def build_student_table(distillation: DistillationResults) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the table that compares the teacher with each student on fresh noise."""
    inputs = distillation.inputs
    score_names = [*inputs.objective.required_scores, "recall"]
    score_names = [name for name in dict.fromkeys(score_names) if inputs.has_score(name) and name != "passes"]
    header = ["Model", "Passes", "w", *map(inputs.get_display_title, score_names), "Gap", "Outcome"]

    rows = []
    for result in (distillation.teacher, *distillation.students):
        scores = distillation.get_mean_scores(result)
        gaps = distillation.format_gaps(result)
        row = [_format_name(distillation, result)]
        row.append(format_score("passes", scores.get("passes", result.steps)))
        row.append("–" if result.w is None else format_config_value(result.w))
        row += [format_score_with_interval(scores, name) if len(scores) else "–" for name in score_names]
        row.append(f"{gaps[0]} (at most {gaps[1]})" if gaps else "–")
        row.append(result.outcome or "–")
        rows.append(row)
    return header, rows


def build_student_section(distillation: DistillationResults) -> StudentSection:
    """Build the variables of the report's section on students."""
    models = [distillation.teacher, *distillation.students]
    pictures = {}
    for result in models:
        if len(result.repeats) and result.repeats.status.iloc[0] == "ok":
            study = result.results
            samples = study.load_preview(result.repeats.cell.iloc[0])
            image = render_preview(samples, study.build_preview_labels(len(samples)), study.real_preview)
            pictures[f"{_format_name(distillation, result)}, w={format_config_value(result.w)}"] = to_data_uri(image)

    header, rows = build_student_table(distillation)
    recommended_indices = [index for index, result in enumerate(models) if result is distillation.recommended]
    return StudentSection(
        summary=distillation.summary,
        header=header,
        rows=rows,
        recommended_index=next(iter(recommended_indices), None),
        repeat_count=len(distillation.teacher.repeats),
        pictures=pictures,
    )


def _build_point(method: str, scores: Mapping[str, Any], score_name: str, is_feasible: bool) -> dict[str, Any]:
    """Return a row for `plot_pass_curves` from one model's `scores`, which include its `passes` and `w`."""
    point = {"method": method, "passes": scores["passes"], "is_feasible": is_feasible}
    for suffix in ("", "_low", "_high"):
        point[f"score{suffix}"] = scores.get(score_name + suffix, np.nan)
    point["description"] = (
        f"{method}, {format_score('passes', scores['passes'])} passes, w={format_config_value(scores['w'])}: "
        f"{format_score(score_name, scores[score_name])}"
    )
    return point


def _iter_points(distillation: DistillationResults) -> Iterator[dict[str, Any]]:
    """Yield the points of the students and the teacher on fresh noise, and of the baselines on the study's noise."""
    objective = distillation.inputs.objective
    score_name = objective.score_name
    for student in distillation.students:
        if student.comparison and student.comparison.objective_gap:
            scores = distillation.get_mean_scores(student).to_dict()
            yield _build_point("Student", scores, score_name, student.comparison.is_feasible)
    yield _build_point("Teacher", distillation.get_mean_scores(distillation.teacher).to_dict(), score_name, True)

    for baseline in distillation.baselines:
        if baseline.w is not None:
            cells = baseline.cells.dropna(subset=score_name)
            curves = distillation.test.build_curves(cells).resample(np.array([baseline.w]))
            scores = {score_name: objective.to_loss(curves.loss[0, 0]), "passes": cells.passes.max(), "w": baseline.w}
            is_feasible = curves.is_feasible(distillation.inputs.min_gain)
            yield _build_point("Teacher with fewer steps", scores, score_name, is_feasible)


def build_student_figure(distillation: DistillationResults) -> go.Figure:
    """Plot the objective against the forward passes of the teacher, the students and the teacher with fewer steps."""
    inputs = distillation.inputs
    objective = inputs.objective
    points = pd.DataFrame(_iter_points(distillation))
    is_logarithmic = 0 < _MAX_LINEAR_AXIS_RATIO * points.score.min() < points.score.max()
    figure = plot_pass_curves(points, inputs.get_display_title(objective.score_name), log_y=bool(is_logarithmic))

    scale = distillation.test.result.scale
    teacher_loss = objective.to_loss(points.score[points.method == "Teacher"].item())
    worst_loss = scale.shift_loss(teacher_loss, scale.relative_to_gap(inputs.tolerance))
    add_reference_line(figure, "y", objective.to_loss(worst_loss), "tolerance")
    return figure
