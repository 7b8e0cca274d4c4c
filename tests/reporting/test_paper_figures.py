"""Tests of the report's figures as PDF and PNG files."""

import asyncio
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cfg_core
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.errors import WorkError
from cfg_core.reporting.paper import writer
from cfg_core.reporting.paper.point_labels import position_labels
from cfg_core.reporting.report.page import build_report_figures
from cfg_core.storage.store import Store
from tests.support import require_executable

MARKUP_NAME = "<b>é</b> $x^2$ &lt;"
COLUMN_WIDTH = 312


@pytest.fixture
def table_path():
    rows = []
    for (offset, model), w in product(enumerate([MARKUP_NAME, "other"], 3), (1, 2, 3, 4)):
        rows.append({"model": model, "w": w, "fid": offset + (w - 2) ** 2, "accuracy": 1 - 0.2 / w})
    pd.DataFrame(rows).to_csv("scores.csv", index=False)
    return "scores.csv"


@pytest.fixture(scope="module")
def analysis(finished_study):
    return Analysis.from_studies([StudyResults.from_store(Store(str(finished_study)))])


def run_pdf_tool(name, *arguments):
    command = [require_executable(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_every_chart_has_print_version_with_axis_titles_and_legend(analysis):
    figures = writer.build_paper_figures(analysis, COLUMN_WIDTH)
    chart_names = set(build_report_figures(analysis, analysis.verdict))

    assert figures.keys() == chart_names | {"samples-by-w", "samples-first", "samples-second", "samples-real"}
    for name in chart_names:
        layout = figures[name]["layout"]
        assert layout["xaxis"]["title"]["text"]
        assert layout["yaxis"]["title"]["text"]
        assert layout["showlegend"] == (name != "classes")
        assert "heatmap" not in [trace["type"] for trace in figures[name]["data"]]

    texts = [annotation["text"] for annotation in figures["samples-by-w"]["layout"]["annotations"]]
    assert tuple(texts[:10]) == analysis.first_study.manifest.data.classes
    assert sum(text.startswith("<b>w=") for text in texts) == analysis.verdict.has_winner


def test_point_labels_do_not_overlap():
    curve = {"x": [0.5, 0.5], "y": [0, 1]}
    labels = {"x": [0.5] * 12, "y": [0.5] * 12, "text": ["w=1"] * 12}
    layout = {"xaxis": {"range": [0, 1]}, "yaxis": {"range": [0, 1]}}

    position_labels(labels, [curve], layout, plot_size=(200, 200), label_size=(6, 13))

    positions = [position for position, text in zip(labels["textposition"], labels["text"], strict=True) if text]
    assert not positions[0].endswith("center")
    assert 2 <= len(positions) == len(set(positions)) <= 8


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--figures", "scores.csv"], "scores.csv"),
        (["--figures", "s3://bucket/figures"], "s3://bucket/figures"),
        (["--figures", "."], "--force"),
        (["--figures", "figures", "--figure-width", "nan"], "--figure-width"),
        (["--figures", "figures"], "BROWSER_PATH"),
    ],
)
def test_invalid_figure_request_is_rejected_before_report(cli, table_path, monkeypatch, arguments, expected):
    monkeypatch.setenv("BROWSER_PATH", "missing-browser")

    assert expected in cli("report", table_path, *arguments, status=2)
    assert [path.name for path in Path().iterdir()] == [table_path]


def test_missing_extra_is_named_before_report(cli, table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)

    assert "[figures]" in cli("report", table_path, "--figures", "figures", status=2)
    assert not Path("report.html").exists()


@pytest.mark.slow
def test_failing_browser_raises_work_error_and_writes_nothing(finished_study, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", require_executable("false"))

    with pytest.raises(WorkError, match="BROWSER_PATH"):
        cfg_core.open(finished_study).save_figures("figures")
    assert not Path("figures").exists()


@pytest.mark.slow
def test_report_command_writes_vector_pdf_with_literal_names(cli, table_path):
    require_executable("chromium")
    Path("figures").mkdir()
    Path("figures/teaser.pdf").write_text("mine")

    cli("report", table_path, "settings=model", "--figures", "figures", "--figure-width", "4", "--force")

    assert Path("figures/teaser.pdf").read_text() == "mine"
    for name in ("trade-off-0", "fid-by-w", "accuracy-by-w"):
        text = run_pdf_tool("pdftotext", "-layout", f"figures/{name}.pdf", "-")
        assert MARKUP_NAME in " ".join(text.split())
        assert "image " not in run_pdf_tool("pdfimages", "-list", f"figures/{name}.pdf")
        assert " 288 x " in run_pdf_tool("pdfinfo", f"figures/{name}.pdf")
        with Image.open(f"figures/{name}.png") as image:
            assert image.width / image.info["dpi"][0] == pytest.approx(4, rel=1e-3)
            assert image.getpixel((0, 0)) == (255, 255, 255)
            assert np.asarray(image).std() > 10


@pytest.mark.slow
def test_sample_grid_is_saved_inside_running_event_loop(finished_study, analysis, monkeypatch):
    require_executable("chromium")
    figures = writer.build_paper_figures(analysis, COLUMN_WIDTH)
    monkeypatch.setattr(writer, "build_paper_figures", lambda *arguments: {"grid": figures["samples-by-w"]})

    async def save_figures():
        return cfg_core.open(finished_study).save_figures("figures")

    pdf_path, png_path = asyncio.run(save_figures())

    assert "real" in run_pdf_tool("pdftotext", pdf_path, "-")
    with Image.open(png_path) as image:
        assert (np.asarray(image) < 64).mean() > 0.1
