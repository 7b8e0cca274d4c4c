"""Tests that an output directory retains completed work, and that a study never overwrites unrelated files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cfg_core.storage.store import Store
from tests.storage.buckets import mock_bucket
from tests.support import (
    REFERENCE_DIRECTORY,
    TINY_SETTINGS,
    call_after_execution,
    get_stored_mtimes,
    raise_keyboard_interrupt,
    read_directory_contents,
    read_results,
    read_verdict,
    write_blobs,
)

SINGLE_MODEL_SETTINGS = [*TINY_SETTINGS, "sweep.seeds=1"]
NEW_TRIAL_SETTINGS = ["sweep.p=0.3", "sweep.schedule=linear", "sweep.seeds=1"]
REPORT_FILES = ("report.html", "results.csv", "verdict.json", "summary.md", "classes.csv", "manifest.json")


def read_report_files(directory):
    return {name: Path(directory, name).read_bytes() for name in REPORT_FILES}


def list_result_files(directory):
    """Return the names of the checkpoints, cells and references in `directory`."""
    names = set()
    for subdirectory in ("checkpoints", "cells", "references"):
        names.update(get_stored_mtimes(directory, subdirectory))
    return names


def run_interrupted(cli, *arguments):
    """Run a command that receives Ctrl-C after its tasks finish, and before it writes its report."""
    with pytest.MonkeyPatch.context() as patch:
        call_after_execution(patch, raise_keyboard_interrupt)
        cli(*arguments, status=130)


@pytest.mark.slow
def test_prune_retains_files_of_named_study(cli):
    Path("search.yaml").write_text("sample: {w: {search: [1, 5]}}")
    settings = [setting for setting in SINGLE_MODEL_SETTINGS if not setting.startswith("sample.w")]
    named_study = ["search.yaml", *settings, "out=out"]
    cli("sweep", *named_study)
    named_study_files = list_result_files("out")
    cli("sweep", "out", "sweep.p=0.2", "sample.w=2")
    unused_files = list_result_files("out") - named_study_files
    assert unused_files
    cli("sweep", "out", "sweep.p=0.3")
    all_files = list_result_files("out")

    cli("prune", *named_study, "--delete")
    assert list_result_files("out") == all_files - unused_files

    cli("prune", "out", "--delete")
    assert not any("p0.1" in name for name in list_result_files("out"))


def test_prune_does_not_load_data(cli, study_copy, monkeypatch):
    monkeypatch.setattr("cfg_core.data.loading.find_source", None)
    file_names = set(read_directory_contents(study_copy))
    cli("prune", study_copy, "--delete")
    assert file_names <= set(read_directory_contents(study_copy))


@pytest.mark.parametrize(
    "run_without_report",
    [
        pytest.param(lambda cli: run_interrupted(cli, "sweep", "copy", *NEW_TRIAL_SETTINGS), id="interrupted"),
        pytest.param(lambda cli: cli("train", "copy", *NEW_TRIAL_SETTINGS), id="training only", marks=pytest.mark.slow),
        pytest.param(
            lambda cli: cli("sweep", "copy", *NEW_TRIAL_SETTINGS, "train.lr=1e6", status=1),
            id="failed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_report_and_its_files_are_retained_until_replaced(cli, finished_study, study_copy, run_without_report):
    run_without_report(cli)
    assert read_report_files(study_copy) == read_report_files(finished_study)

    config_text = (study_copy / "study.yaml").read_text()
    result_files = list_result_files(study_copy)
    cli("prune", study_copy, "--delete")
    assert list_result_files(study_copy) == result_files

    assert "1 run(s)" in cli("report", study_copy)
    assert read_verdict(study_copy)["best"] == read_verdict(finished_study)["best"]
    assert (study_copy / "study.yaml").read_text() == config_text
    cli("sample", study_copy, "--count", "1", "--out", "actual.npz")
    cli("sample", finished_study, "--count", "1", "--out", "expected.npz")
    assert np.array_equal(np.load("actual.npz")["x"], np.load("expected.npz")["x"])

    cli("sweep", study_copy, "train.lr=0.003")
    assert set(read_results(study_copy).p) == {0.3}
    assert "checkpoints/p0.5" in cli("prune", study_copy)


def test_prune_retains_trained_models_until_later_run_finishes(cli):
    cli("train", *SINGLE_MODEL_SETTINGS, "out=out")
    shutil.rmtree("out/pending")  # The directories of earlier releases do not have it.
    for p in (0.2, 0.3):
        run_interrupted(cli, "train", "out", f"sweep.p={p}")
    assert "checkpoints/p0" not in cli("prune", "out")

    cli("train", "out")
    assert cli("prune", "out").count("checkpoints/p0") == 2


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[1]",
        b"null",
        b"\xff\xfe",
        b'{"a": 1}\n{"a": 2}',
        b'{"format": 1, "history": 2}',
        b'{"format": "x"}',
    ],
)
def test_foreign_manifest_is_rejected_without_modifying_files(cli, content):
    Path("foreign").mkdir()
    Path("foreign/manifest.json").write_bytes(content)
    Path("foreign/results.csv").write_text("unrelated")
    expected_contents = read_directory_contents(".")

    commands = [["sweep", *TINY_SETTINGS, "out=foreign"], ["report", "foreign"], ["prune", "out=foreign", "--delete"]]
    for command in commands:
        assert "manifest.json" in cli(*command, status=2)
    assert read_directory_contents(".") == expected_contents


def test_foreign_manifest_in_study_directory_is_rejected(cli, study_copy):
    manifest_path = study_copy / "manifest.json"
    manifest_path.write_text("unrelated")
    assert "copy/manifest.json" in cli("sweep", study_copy, status=2)
    assert manifest_path.read_text() == "unrelated"


@pytest.mark.parametrize(
    "truncated_size", [None, *(pytest.param(size, marks=pytest.mark.slow) for size in (0, 10, 2000))]
)
def test_missing_or_truncated_manifest_is_rebuilt(cli, truncated_size):
    shutil.copytree(REFERENCE_DIRECTORY / "format-1", "old")
    checkpoints = get_stored_mtimes("old", "checkpoints")
    manifest_path = Path("old/manifest.json")
    if truncated_size is None:
        manifest_path.unlink()
    else:
        manifest_path.write_bytes(manifest_path.read_bytes()[:truncated_size])
    assert "cfg-core sweep" in cli("prune", "old", "--delete", status=2)

    cli("sweep", "old", "score.confirm=false")
    cli("report", "old")
    assert get_stored_mtimes("old", "checkpoints") == checkpoints
    assert not Path("reports").exists()


@pytest.mark.parametrize("study_file", ["study.yaml", "history/*/study.yaml"])
@pytest.mark.slow
def test_study_file_in_copied_directory_writes_to_copy(cli, finished_study, study_file):
    shutil.copytree(finished_study, "original")
    cli("sweep", "original")
    shutil.copytree("original", "copy")
    original_contents = read_directory_contents("original")

    cli("sweep", next(Path("copy").glob(study_file)), "sweep.p=0.1")
    assert read_directory_contents("original") == original_contents
    assert set(read_results("copy").p) == {0.1}


def test_other_data_is_rejected_in_default_output_directory(cli, finished_study):
    shutil.copytree(finished_study, "reports/blobs")
    assert "data.source" in cli("train", f"data.source={write_blobs()}", *SINGLE_MODEL_SETTINGS, status=2)
    assert list_result_files("reports/blobs") == list_result_files(finished_study)


@pytest.mark.slow
def test_other_data_replaces_study_only_with_explicit_output_directory(cli):
    for directory, sample_count in (("shoes", 600), ("tops", 603)):
        Path(directory).mkdir()
        write_blobs(f"{directory}/images.npz", sample_count)
    cli("sweep", "data.source=shoes/images.npz", *SINGLE_MODEL_SETTINGS)
    expected_contents = read_directory_contents("reports/images")

    for command in ("sweep", "train"):
        assert "shoes/images.npz" in cli(command, "data.source=tops/images.npz", *SINGLE_MODEL_SETTINGS, status=2)
    assert read_directory_contents("reports/images") == expected_contents

    # Moved data and edited data are both accepted.
    Path("shoes").rename("moved")
    cli("sweep", "data.source=moved/images.npz", *SINGLE_MODEL_SETTINGS)
    cli("train", f"data.source={write_blobs('moved/images.npz', 606)}", *SINGLE_MODEL_SETTINGS)

    # Other data is accepted if the directory is named, with `out` or as the study.
    cli("train", "data.source=tops/images.npz", *SINGLE_MODEL_SETTINGS, "out=reports/images")
    cli("train", "reports/images", f"data.source={write_blobs('third.npz', 609)}")


def test_commands_accept_remote_directory_and_redact_credentials(cli, finished_study, monkeypatch):
    uri = mock_bucket(monkeypatch)
    shutil.copytree(finished_study, "bucket/study")

    output = cli("sweep", uri, "sweep.p=0.1")
    output += cli("report", uri)
    output += cli("prune", uri, "--delete")
    assert not any("p0.5" in name for name in Store(uri).get_file_sizes("checkpoints"))
    assert ", 0 to train" in cli("plan", uri.replace("?", "/study.yaml?"))

    output += cli("prune", uri.replace("study", "absent"), status=2)
    assert not any(b"hunter2" in content for content in [output.encode(), *read_directory_contents("bucket").values()])
