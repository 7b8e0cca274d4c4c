"""Regression tests of keys and outputs against the studies in tests/reference/pinned."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.pinned_studies import PINNED_DIRECTORY, STUDY_SETTINGS, run_study
from tests.support import get_stored_mtimes, read_results, read_verdict

pytestmark = [pytest.mark.parametrize("name", STUDY_SETTINGS), pytest.mark.usefixtures("_copy_pinned_studies")]


@pytest.fixture
def _copy_pinned_studies():
    shutil.copytree(PINNED_DIRECTORY, ".", dirs_exist_ok=True)


def flatten_verdict(value, path=""):
    """Return the verdict's values by their paths, without its sentences, whose wording may change."""
    if not isinstance(value, dict | list):
        return {path: value}
    flattened = {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if key not in ("summary", "lines", "message"):
            flattened |= flatten_verdict(item, f"{path}/{key}")
    return flattened


def test_rerun_computes_nothing_and_reproduces_pinned_outputs(name):
    modification_times = get_stored_mtimes(name, "")
    for file_name in ("results.csv", "verdict.json"):
        Path(name, file_name).unlink()

    run_study(name)

    assert get_stored_mtimes(name, "") == modification_times
    pd.testing.assert_frame_equal(read_results(name), read_results(PINNED_DIRECTORY / name))
    expected = flatten_verdict(read_verdict(PINNED_DIRECTORY / name))
    assert flatten_verdict(read_verdict(name)) == pytest.approx(expected)


@pytest.mark.slow
def test_recomputed_cells_have_pinned_scores(name):
    expected = read_results(name)
    for cell_file in set(expected.cell):
        Path(name, cell_file).unlink()

    run_study(name)

    actual = read_results(name)
    assert actual.cell.tolist() == expected.cell.tolist()
    # Another CPU may round a pixel value differently.
    assert actual.fid.tolist() == pytest.approx(expected.fid.tolist(), rel=1e-3)
    assert actual.kid.tolist() == pytest.approx(expected.kid.tolist(), abs=1e-4)
    assert actual.accuracy.tolist() == pytest.approx(expected.accuracy.tolist(), abs=0.03)
