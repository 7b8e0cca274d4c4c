"""Tests of `cfg_core.open` on standalone reports, and of the package's other entry points."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import cfg_core
from tests.support import REFERENCE_DIRECTORY, read_results, read_verdict


@pytest.fixture
def comparable_studies(finished_study):
    """The directories of two studies that differ only in p. Their names are not in alphabetical order."""
    for name, p in [("z-first", 0.5), ("a-second", 0.1)]:
        shutil.copytree(finished_study, f"project/{name}")
        cfg_core.run(f"project/{name}", {"name": name, "sweep.p": p, "sweep.schedule": "linear", "tracking": False})
    return ["project/z-first", "project/a-second"]


@pytest.mark.slow
def test_open_comparison_after_move_and_source_changes(cli, comparable_studies):
    cli("report", *comparable_studies, "out=project/comparison", "score.min_accuracy=0.12")
    Path("project").rename("moved")
    report = cfg_core.open("moved/comparison")
    assert report.verdict == read_verdict("moved/comparison")
    pd.testing.assert_frame_equal(report.table, read_results("moved/comparison"))
    assert "trade-off-0" in report.figures
    assert report.verdict["summary"] in repr(report)
    assert "z-first" in report._repr_html_()

    best = report.verdict["best"]
    (best_study_name,) = report.table.study[report.table.checkpoint.isin(best["checkpoints"])].unique()
    best_directory = f"moved/{best_study_name}"
    assert torch.equal(report.sample([3, 7]), cfg_core.open(best_directory).sample([3, 7], w=best["w"]))

    cfg_core.run(best_directory, {"sample.w": [0.5, 1.5]})
    with pytest.raises(cfg_core.InputError, match="cfg-core report"):
        cfg_core.open("moved/comparison").sample([3])

    shutil.rmtree(best_directory)
    assert cfg_core.open("moved/comparison").table.equals(report.table)
    with pytest.raises(cfg_core.InputError, match=best_study_name):
        cfg_core.open("moved/comparison").sample([3])


@pytest.mark.parametrize("has_report_config", [True, False])
def test_open_report_with_other_objective(cli, study_copy, has_report_config):
    cli("report", study_copy, "score.maximise=accuracy", "score.at_most.fid=10000")
    report_directory = study_copy / "rebuilt"
    if not has_report_config:  # The reports of earlier releases do not have it.
        verdict = read_verdict(report_directory)
        del verdict["report_settings"]
        (report_directory / "verdict.json").write_text(json.dumps(verdict))

    report = cfg_core.open(report_directory)
    assert report.verdict["objective"]["name"] == "accuracy"
    assert report.sample([1]).shape == (1, 1, 8, 8)


def test_open_table_report(cli):
    shutil.copy(REFERENCE_DIRECTORY / "ho_salimans_imagenet64.csv", "table.csv")
    cli("report", "table.csv", "out=table_report")

    report = cfg_core.open("table_report")
    assert report.verdict == read_verdict("table_report")
    assert report.table.fid.min() == pd.read_csv("table.csv").fid.min()
    assert report.figures
    with pytest.raises(cfg_core.InputError, match="table_report"):
        report.sample([0])


def test_open_rejects_foreign_verdict_file():
    Path("unrelated").mkdir()
    Path("unrelated/verdict.json").write_text('{"guilty": false}')
    with pytest.raises(cfg_core.InputError, match="unrelated"):
        cfg_core.open("unrelated")


def test_dir_lists_public_names():
    assert {"run", "open", "load", "sample", *cfg_core.__all__} <= set(dir(cfg_core))


@pytest.mark.parametrize("device", ["cuda", "cuda:99", "gpu", torch.device("cuda")])
def test_unavailable_device_raises_input_error(finished_study, device):
    with pytest.raises(cfg_core.InputError, match=f"device='{device}'"):
        cfg_core.load(finished_study, device)
    with pytest.raises(cfg_core.InputError, match=f"device='{device}'"):
        cfg_core.open(finished_study).sample([0], device=device)
