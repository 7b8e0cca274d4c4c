"""Compatibility with the output directory and the logged model that release 0.2.0 wrote."""

import shutil

import numpy as np
import pandas as pd
import pytest

import cfg_core
from tests.support import REFERENCE_DIRECTORY, get_stored_mtimes, read_results, read_verdict

RELEASE_DIRECTORY = REFERENCE_DIRECTORY / "release-0.2.0"
RELEASE_STUDY = RELEASE_DIRECTORY / "study"


def test_report_reproduces_results_without_computation(cli):
    shutil.copytree(RELEASE_STUDY, "study")
    modification_times = get_stored_mtimes("study", "")
    expected_table = read_results(RELEASE_STUDY)
    expected_best = read_verdict(RELEASE_STUDY)["best"]

    cli("report", "study")

    assert get_stored_mtimes("study", "") == modification_times
    pd.testing.assert_frame_equal(read_results("study")[expected_table.columns], expected_table)
    for key in ("w", "fid", "accuracy", "checkpoints"):
        assert read_verdict("study")["best"][key] == pytest.approx(expected_best[key])


def test_rerun_reuses_resized_data_and_checkpoints(cli):
    shutil.copytree(RELEASE_STUDY, "study")
    checkpoint_mtimes = get_stored_mtimes("study", "checkpoints")

    cli("sweep", "study")

    assert get_stored_mtimes("study", "checkpoints") == checkpoint_mtimes
    assert read_results("study").scoring.unique() == read_results(RELEASE_STUDY).scoring.unique()


def test_logged_model_reproduces_samples_of_release():
    from mlflow import pyfunc

    shutil.copytree(RELEASE_DIRECTORY, "release")
    expected = np.load("release/samples.npy").astype(int)

    samples = pyfunc.load_model("release/logged-model").predict(np.arange(10), params={"seed": 1})

    assert np.abs(samples - expected).max() <= 1
    assert np.array_equal(cfg_core.open("release/study").sample(range(10), seed=1), samples)
