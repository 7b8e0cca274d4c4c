"""Tests of the report's figures, tables and templates that need no browser."""

import re
from itertools import product
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
import pytest
from jinja2 import nodes

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.reporting.ranking_table import build_ranking_table
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.reporting.report.page import TEMPLATE_ENVIRONMENT, build_report_figures, render_report
from cfg_core.reporting.report.students import StudentSection
from cfg_core.reporting.report.traces import select_text_positions
from cfg_core.reporting.step_records import build_unscored_fields
from cfg_core.reporting.summaries import render_latex, render_markdown
from cfg_core.storage.monitor_log import PlottedScore, StepRecord
from cfg_core.storage.store import Store

GALLERY_TEMPLATES = ("report.html", "samples.html", "students.html")
LAYOUT_TEMPLATES = {"base.html", "summary.html"}  # These read no attribute of the variables that are checked.


@pytest.fixture(scope="module")
def study(finished_study):
    return StudyResults.from_store(Store(str(finished_study)))


@pytest.fixture(scope="module")
def two_curve_analysis(tmp_path_factory):
    """Two models. The FID of "b" is 30% worse at every accuracy, but its accuracy at each w < 5 is 0.001 higher."""
    rows = []
    for (model, fid_factor), seed, w in product([("a", 1), ("b", 1.3)], range(3), [1, 1.5, 2, 3, 5]):
        seed_factor = 1 + np.sin(seed + 9 * fid_factor) / 50
        fid = fid_factor * (5 + (w - 2) ** 2) * seed_factor
        accuracy_offset = 0.001 if model == "b" and w < 5 else 0
        rows.append({"model": model, "seed": seed, "w": w, "fid": fid, "accuracy": 1 - 0.2 / w**2 + accuracy_offset})

    path = tmp_path_factory.mktemp("two_curves") / "table.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    return Analysis.from_table(path)


def test_dominated_curve_has_no_point_on_pareto_front(two_curve_analysis):
    figure = build_report_figures(two_curve_analysis, two_curve_analysis.verdict)["trade-off-0"]
    (front,) = figure.select_traces({"name": "Pareto front"})
    (dominated,) = figure.select_traces({"name": "model=b"})

    assert len(front.x) > 10
    assert (np.interp(dominated.x, front.x, front.y) < np.array(dominated.y) / 1.1).all()


def test_gap_interval_spans_margin(two_curve_analysis):
    verdict = two_curve_analysis.verdict
    competitor = verdict.variant_results[1]
    header, rows = build_ranking_table(verdict)

    percentages = [float(text) for text in re.findall(r"-?[\d.]+(?=%)", rows[1][header.index("Gap to best")])]
    expected = [100 * np.expm1(competitor.gap + sign * competitor.margin) for sign in (0, -1, 1)]
    assert percentages == pytest.approx(expected, abs=0.051)


@pytest.mark.parametrize(("forward_pass_count", "has_cost_figure"), [(40, False), (80, True)])
def test_cost_figure_exists_only_if_costs_differ(forward_pass_count, has_cost_figure):
    path = Path("table.csv")
    path.write_text(f"solver,w,fid,accuracy,passes\neuler,2,5,0.9,40\nheun,2,4,0.9,{forward_pass_count}\n")
    assert ('id="cost"' in render_report(Analysis.from_table(path))) == has_cost_figure


def compute_luminance(colour):
    """Return the relative luminance of "#rrggbb", as WCAG 2 defines it."""
    channels = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear_channels = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear_channels @ [0.2126, 0.7152, 0.0722]


def test_heatmap_text_contrasts_with_every_colour(study):
    analysis = Analysis.from_studies([study])
    (heatmap,) = build_report_figures(analysis, analysis.verdict)["classes"].data
    for _, colour in heatmap.colorscale:
        assert (compute_luminance(colour) + 0.05) / (compute_luminance(heatmap.textfont.color) + 0.05) >= 4.5


def test_labels_of_coincident_points_get_different_positions():
    assert len(set(select_text_positions(np.zeros((4, 2))))) == 4


def test_latent_model_uses_codec_floor(study):
    manifest = study.manifest.model_copy(update={"codec_floors": {"classifier": "codec"}})
    records = {**study.records, "codec": {"floor": {"fid": 123.0, "count": 300}}}
    analysis = Analysis.from_studies([StudyResults(study.store, manifest, records)])

    (floor_line,) = build_report_figures(analysis, analysis.verdict)["fid-by-w"].layout.shapes
    assert floor_line.y0 == 123
    assert "codec" in floor_line.label.text

    report = render_report(analysis)
    assert "round trip they score 123" in report
    assert "real samples score FD-classifier" in report


def test_variant_names_are_escaped_in_every_format():
    name = "</script><img src=x> 50% \\input{x}"
    pd.DataFrame({"model": [name, "b"], "w": 2, "fid": [4, 5], "accuracy": 0.9}).to_csv("table.csv", index=False)
    analysis = Analysis.from_table(Path("table.csv"))

    report = render_report(analysis)
    assert "&lt;img src=x&gt;" in report
    assert "<img src=x>" not in report
    assert r"\<img src=x\>" in render_markdown(analysis, analysis.verdict)
    assert r"50\% \textbackslash{}input\{x\}" in render_latex(analysis, analysis.verdict)


@pytest.mark.parametrize(
    "source",
    [
        "{{ missing }}",
        "{% if value.missing %}{% endif %}",
        "{{ value.missing is none }}",
        "{{ [value] | selectattr('missing') | list }}",
    ],
)
def test_undefined_name_in_template_raises(source):
    with pytest.raises(jinja2.UndefinedError, match="missing"):
        TEMPLATE_ENVIRONMENT.from_string(source).render(value=object())


def get_attribute_path(node):
    """Return ["a", "b", "c"] for the template expression `a.b.c`, or None for any other kind of expression."""
    if isinstance(node, nodes.Name):
        return [node.name]
    if not isinstance(node, nodes.Getattr):
        return None
    parent_path = get_attribute_path(node.node)
    return [*parent_path, node.attr] if parent_path else None


@pytest.mark.parametrize("template_name", sorted(set(TEMPLATE_ENVIRONMENT.list_templates(["html"])) - LAYOUT_TEMPLATES))
def test_template_attributes_exist_in_all_branches(study, template_name):
    analysis = Analysis.from_studies([study])
    verdict = analysis.verdict
    variables = {
        "verdict": verdict,
        "inputs": verdict.ranking_inputs,
        "objective": verdict.ranking_inputs.objective,
        "gallery": build_gallery(analysis, verdict) if template_name in GALLERY_TEMPLATES else None,
        "study": study,
        "config": study.manifest.study,
        "data": study.manifest.data,
        "evaluator_scores": study.evaluator_scores,
        "students": StudentSection("", header=[], rows=[], recommended_index=None, repeat_count=0, pictures={}),
    }
    if template_name == "monitor.html":
        record = StepRecord(step=0, model_key="", **build_unscored_fields(""))
        variables = dict.fromkeys(["latest", "record", "last_record"], record)
        variables |= {"score": PlottedScore(title=""), "plotted_scores": {}}
    source, _, _ = TEMPLATE_ENVIRONMENT.loader.get_source(TEMPLATE_ENVIRONMENT, template_name)
    paths = map(get_attribute_path, TEMPLATE_ENVIRONMENT.parse(source).find_all(nodes.Getattr))
    checked_paths = [path for path in paths if path and path[0] in variables]

    assert checked_paths
    for variable_name, *attribute_names in checked_paths:
        value = variables[variable_name]
        for attribute_name in attribute_names:
            value = TEMPLATE_ENVIRONMENT.getattr(value, attribute_name)  # This raises if it is undefined.
