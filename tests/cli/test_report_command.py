"""Tests of the `report` command: which inputs it accepts, and where it writes."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cfg_core.registry import PRESETS
from tests.support import REFERENCE_DIRECTORY, TINY_SETTINGS, read_results, read_verdict

PUBLISHED_TABLE = REFERENCE_DIRECTORY / "ho_salimans_imagenet64.csv"


def write_table(path, best_w=2, header="w,fid,accuracy"):
    """Write a table of three rows whose FID is lowest at `best_w`, and return `path`."""
    Path(path).write_text(f"{header}\n1,9,0.8\n{best_w},5,0.9\n7,8,0.95\n")
    return path


def read_best_weights():
    """Return the recommended w of every report below the working directory, by its directory."""
    return {str(path.parent): read_verdict(path.parent)["best"]["w"] for path in Path().rglob("verdict.json")}


def test_report_is_rebuilt_from_cells_without_loading_data(cli, finished_study, monkeypatch):
    shutil.copytree(finished_study, "moved", ignore=shutil.ignore_patterns("*.csv", "*.html", "verdict.json"))
    monkeypatch.setattr("cfg_core.data.loading.find_source", None)

    cli("report", "moved")

    assert read_verdict("moved") == read_verdict(finished_study)
    assert read_results("moved").equals(read_results(finished_study))


def test_results_table_gives_same_winner_unconfirmed(cli, finished_study):
    table_path = shutil.copy(finished_study / "results.csv", "results.csv")
    cli("report", table_path)

    assert Path(table_path).read_bytes() == (finished_study / "results.csv").read_bytes()
    table_verdict = read_verdict(".")
    study_verdict = read_verdict(finished_study)
    assert table_verdict["confirmed"] is False
    assert table_verdict["best"]["merit"] == pytest.approx(study_verdict["best"]["merit"])
    assert table_verdict["best"]["w"] in set(read_results(finished_study).w)
    expected_checkpoints = [tie["checkpoints"] for tie in study_verdict["ties"]]
    assert [tie["checkpoints"] for tie in table_verdict["ties"]] == expected_checkpoints


@pytest.mark.slow
def test_closed_stdout_causes_no_error_and_report_is_written():
    command = [sys.executable, "-m", "cfg_core", "report", PUBLISHED_TABLE, "out=."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert read_verdict(".")["best"]["w"] == 1.1


def test_published_table_gives_published_optimum(cli):
    assert "Use p=0.1 with w=1.1: FID 1.55" in cli("report", PUBLISHED_TABLE, "out=paper")
    assert [frontier["setting"] for frontier in read_verdict("paper")["frontiers"]] == ["p=0.1", "p=0.2", "p=0.5"]


def test_settings_key_selects_variant_columns(cli, finished_study):
    Path("table.csv").write_text("model,day,w,fid,accuracy\na,1,1,9,.8\na,2,2,5,.9\nb,3,1.5,6,.8\nb,4,2.5,4,.9\n")
    assert "settings=[model]" in cli("report", "table.csv", status=2)

    output = cli("report", "table.csv", "settings=[model]")
    assert "day" in output.splitlines()[0]  # The first line lists the ignored columns.
    assert "Use model=b with w=2.5" in output
    assert "Use the model with w=2.5" in cli("report", "table.csv", "settings=[]")

    assert "'size'" in cli("report", "table.csv", "settings=size", status=2)
    assert "Error: settings" in cli("report", finished_study, "settings=model", status=2)


def test_column_headers_are_not_parsed_as_yaml(cli):
    cli("report", write_table("a.csv", header="007,[lower],accuracy"), "columns.w=007", "columns.fid=[lower]")
    assert read_verdict(".")["best"]["w"] == 2


def test_any_file_except_study_file_is_read_as_table(cli, finished_study):
    cli("report", write_table("scores.log"))
    assert read_verdict(".")["best"]["w"] == 2

    # The error for a missing study lists the presets. A missing table is not a study.
    assert all(preset in cli("report", "missing", status=2) for preset in PRESETS)
    message = cli("report", "missing.xlsx", status=2)
    assert "missing.xlsx" in message
    assert not any(preset in message for preset in PRESETS)

    assert "Error: columns" in cli("report", finished_study, "columns.w=scale", status=2)


@pytest.mark.parametrize("arguments", [["study/results.csv"], ["study", "score.min_accuracy=0.999"]])
def test_different_verdict_does_not_replace_study_verdict(cli, finished_study, arguments):
    shutil.copytree(finished_study, "study")
    cli("report", *arguments)

    assert read_verdict("study") == read_verdict(finished_study)
    assert read_verdict("study/rebuilt") != read_verdict(finished_study)


def test_different_tolerance_does_not_replace_study_verdict(cli, finished_study):
    shutil.copytree(finished_study, "study")

    assert "rebuilt/report.html" in cli("report", "study", "score.tolerance=0")
    assert read_verdict("study") == read_verdict(finished_study)
    assert "score.tolerance" in cli("report", "study", "score.tolerance=-1", status=2)


def test_report_overwrites_earlier_report_but_not_user_files(cli):
    Path("summary.md").write_text("user content")
    for min_accuracy in (0.1, 0.2):
        cli("report", write_table("table.csv"), f"score.min_accuracy={min_accuracy}")

    assert read_verdict(".")["min_accuracy"] == 0.2
    assert Path("summary.md").read_text() == "user content"


def test_report_replaces_only_report_of_same_table(cli):
    cli("report", write_table("a.csv", best_w=2))
    assert "report-b/report.html" in cli("report", write_table("b.csv", best_w=3))
    cli("report", write_table("b.txt", best_w=4))
    assert read_best_weights() == {".": 2, "report-b": 3, "report-b-2": 4}

    cli("report", write_table("b.csv", best_w=5))
    cli("report", Path(write_table("a.csv", best_w=6)).absolute())
    assert read_best_weights() == {".": 6, "report-b": 5, "report-b-2": 4}


def test_explicit_output_directory_moves_earlier_report_to_subdirectory(cli):
    cli("report", write_table("a.csv", best_w=2), "out=shared")
    first_report = Path("shared/report.html").read_text()

    cli("report", write_table("b.csv", best_w=3), "out=shared")

    assert read_best_weights() == {"shared": 3, "shared/report-a": 2}
    assert Path("shared/report-a/report.html").read_text() == first_report


def test_table_is_recognised_after_directory_is_moved(cli):
    Path("before").mkdir()
    cli("report", write_table("before/a.csv", best_w=2))
    Path("before").rename("after")

    cli("report", write_table("after/a.csv", best_w=3))

    assert read_best_weights() == {"after": 3}


@pytest.mark.slow
def test_comparison_requires_equal_sample_counts(cli, finished_study):
    cli("sweep", *TINY_SETTINGS, "name=longer", "train.steps=300", "sample.count=300")
    cli("sweep", *TINY_SETTINGS, "name=fewer")

    cli("report", finished_study, "reports/longer")
    assert read_verdict("reports/comparison")["best"]["study"] == "longer"
    assert "300 samples" in cli("report", finished_study, "reports/fewer", status=2)

    report = Path("reports/comparison/report.html").read_text()
    sample_command = report.partition("<pre><code>")[2].partition("</code>")[0]
    cli(*shlex.split(sample_command)[1:])
    assert Path("samples.png").exists()


@pytest.mark.slow
def test_comparisons_of_different_studies_are_both_preserved(cli, finished_study):
    for name in "abc":
        shutil.copytree(finished_study, name)
    cli("report", "a", "b")
    first_results = Path("reports/comparison/results.csv").read_text()

    cli("report", "a", "c")

    assert Path("reports/comparison/results.csv").read_text() == first_results
    assert "reports/comparison/report.html" in cli("report", "b", "a")
    assert read_verdict("reports/comparison/report-a-c")["sources"] == ["../../a", "../../c"]


def test_report_with_different_objective_prints_command_that_stores_it(cli, finished_study):
    shutil.copytree(finished_study, "study")
    output = cli("report", "study", "score.maximise=recall", "score.min_accuracy=0.2")

    cli("evaluate", *shlex.split(output.rpartition("cfg-core evaluate ")[2]))

    verdict = read_verdict("study")
    assert verdict["objective"]["name"] == "recall"
    assert verdict["min_accuracy"] == 0.2
    assert verdict["best"]["merit"] == read_verdict("study/rebuilt")["best"]["merit"]
