"""Tests of the report of a study with several conditions: its map of two weights, and its gallery."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.reporting.report.page import build_report_figures
from cfg_core.storage.store import Store
from tests.conftest import invoke_cli
from tests.support import SMALL_SETTINGS, assert_report_fits

pytestmark = pytest.mark.slow

MAX_ERROR = 0.21
MIN_ACCURACY = 0.79
SETTINGS = [
    *SMALL_SETTINGS,
    "data.conditions=[{name: low, downsample: 2}, label]",
    "model.width=64",
    "train.steps=200",
    "sweep.p=0.3",
    "sweep.seeds=1",
    f"score.at_most.reconstruction_error={MAX_ERROR}",
    f"score.at_least.accuracy.label={MIN_ACCURACY}",
]


def open_analysis(directory):
    return Analysis.from_studies([StudyResults.from_store(Store(str(directory)))])


def decode_tiles(data_uri):
    """Return the 8×8 tiles of the first row of a greyscale grid, as (10, 8, 8)."""
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2]))), float)
    return np.stack([pixels[:8, 9 * index : 9 * index + 8] for index in range(10)])


@pytest.fixture(scope="module")
def grid_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conditions") / "study"
    invoke_cli("sweep", *SETTINGS, "sample.w=[0.5,1,2,4]", "sample.w.label=[0,1,3]", f"out={directory}")
    return directory


def test_map_has_the_cell_score_and_feasibility_at_every_sampled_pair(grid_study):
    analysis = open_analysis(grid_study)
    scores, slacks, *_ = build_report_figures(analysis, analysis.verdict)["weight-map-0"].data
    cells = analysis.cells[analysis.cells.purpose == "result"]
    is_feasible = (cells.reconstruction_error <= MAX_ERROR) & (cells["accuracy.label"] >= MIN_ACCURACY)
    assert 0 < is_feasible.sum() < len(cells) == 12

    rows = [scores.y.index(value) for value in cells["w.label"]]
    columns = [scores.x.index(value) for value in cells.w]
    assert np.array(scores.z)[rows, columns] == pytest.approx(cells.fid.to_numpy())
    assert (np.array(slacks.z)[rows, columns] >= 0).tolist() == is_feasible.tolist()


def test_gallery_aligns_every_condition_with_real_sample(grid_study):
    analysis = open_analysis(grid_study)
    gallery = build_gallery(analysis, analysis.verdict)
    low, label = gallery.conditions

    block_means = decode_tiles(gallery.real_row_image).reshape(10, 4, 2, 4, 2).mean((2, 4))
    assert decode_tiles(low.row)[:, ::2, ::2] == pytest.approx(block_means, abs=0.5)
    assert label.texts[:10] == list("0123456789")


def test_report_fits_wide_and_narrow_screens(grid_study):
    text = assert_report_fits(grid_study / "report.html")
    evaluator_accuracy = open_analysis(grid_study).first_study.evaluator_scores.later_scores["label"].accuracy
    assert "w.label" in text
    assert f"{evaluator_accuracy:.3f}" in text.partition("Judge of label")[2]


def test_searched_weight_is_mapped_from_its_candidates(cli):
    cli("sweep", *SETTINGS, "sample.w={search: [1,4]}", "out=out")
    analysis = open_analysis("out")
    scores = build_report_figures(analysis, analysis.verdict)["weight-map-0"].data[0]
    assert set(scores.y) == set(analysis.first_study.build_search_table()["w.label"])
