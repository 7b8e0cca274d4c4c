"""Detection and recomputation of results that an earlier revision computed incorrectly."""

import shutil

import pytest

from cfg_core.analysis.study_results import StudyResults
from cfg_core.storage.corrections import describe_faults
from cfg_core.storage.store import Store
from tests.support import REFERENCE_DIRECTORY, get_stored_mtimes, read_results


def normalize_whitespace(text):
    return " ".join(text.split())


def test_rerun_corrects_kid_and_reports_fault_once(cli):
    shutil.copytree(REFERENCE_DIRECTORY / "format-1", "old")
    old_results = StudyResults.from_store(Store("old"))
    faults = describe_faults(old_results.manifest)
    assert "KID" in faults
    assert faults in old_results.notes[0]
    checkpoint_mtimes = get_stored_mtimes("old", "checkpoints")
    reference_mtimes = get_stored_mtimes("old", "references")

    output = cli("sweep", "old", "train.bf16=false")

    assert normalize_whitespace(faults) in normalize_whitespace(output)
    assert get_stored_mtimes("old", "checkpoints") == checkpoint_mtimes
    assert get_stored_mtimes("old", "references").items() >= reference_mtimes.items()
    old_table = read_results(REFERENCE_DIRECTORY / "format-1")
    new_table = read_results("old")
    assert new_table.fid.to_numpy() == pytest.approx(old_table.fid.to_numpy(), rel=0.01)
    assert (new_table.kid > old_table.kid)[new_table.w > 0].all()
    new_results = StudyResults.from_store(Store("old"))
    assert new_results.floors["classifier"]["kid"] > old_results.floors["classifier"]["kid"]

    cell_mtimes = get_stored_mtimes("old", "cells")
    assert "KID" not in cli("sweep", "old")
    assert get_stored_mtimes("old", "cells") == cell_mtimes


def test_new_study_has_no_faults(finished_study):
    results = StudyResults.from_store(Store(str(finished_study)))
    assert describe_faults(results.manifest) is None
