"""End-to-end tests of studies on the local backend."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.study.plan_display import print_introduction
from cfg_core.study.strategy_loop import can_add_cells
from tests.data.samples import (
    load_fashion_mnist,
    write_class_directories,
    write_hub_parquet,
    write_mixed_format_directory,
    write_npz,
)
from tests.support import (
    SMALL_SETTINGS,
    TINY_SETTINGS,
    build_test_plan,
    build_two_class_images,
    get_stored_mtimes,
    read_results,
    read_verdict,
    write_blobs,
)

OUTPUT_DIRECTORY = "reports/digits"


def count_added_files(cli, output_directory, *settings):
    """Rerun a study with `settings`, and assert that no stored file changes.

    Returns:
        The numbers of new checkpoints, cells and references.
    """
    subdirectories = ("checkpoints", "cells", "references")
    previous_mtimes = {name: get_stored_mtimes(output_directory, name) for name in subdirectories}
    cli("sweep", output_directory, "score.confirm=false", *settings)

    counts = []
    for name in subdirectories:
        mtimes = get_stored_mtimes(output_directory, name)
        assert previous_mtimes[name].items() <= mtimes.items()
        counts.append(len(mtimes) - len(previous_mtimes[name]))
    return tuple(counts)


def read_check_ids(output_directory):
    return [check["check"] for check in read_verdict(output_directory)["checks"]]


def test_output_directory_has_documented_files_and_columns(finished_study):
    results = read_results(finished_study)
    columns = ["p", "schedule", "seed", "guidance", "w", "solver", "steps", "count", "features", "checkpoint"]
    columns += ["fid", "fid_low", "fid_high", "accuracy", "accuracy_low", "accuracy_high"]
    assert len(results[columns].dropna()) == 4 * 2 * 3
    assert all((finished_study / name).is_file() for name in [*results.checkpoint, "report.html", "study.yaml"])
    assert ((results.fid_low < results.fid) & (results.fid < results.fid_high)).all()

    best = read_verdict(finished_study)["best"]
    extra_cells = pd.read_csv(finished_study / "extra_cells.csv")
    confirmations = extra_cells[extra_cells.purpose == "confirmation"]
    assert best["fid"] == pytest.approx(confirmations.fid.mean())
    assert set(confirmations.w) == {best["w"]}
    assert not set(extra_cells.cell) & set(results.cell)
    assert set(extra_cells.steps[extra_cells.purpose == "doubled steps"]) == {4}

    class_accuracies = pd.read_csv(finished_study / "classes.csv").filter(like="accuracy: ")
    assert class_accuracies.mean(axis=1).tolist() == pytest.approx(results.accuracy.tolist(), abs=0.02)


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    [
        ([], (0, 0, 0)),
        (["train.workers=2", "train.accumulate=2", "sample.batch_size=7", "name=other"], (0, 0, 0)),
        (["sample.w=[0,1,2,3]"], (0, 8, 0)),
        (["sweep.seeds=3", "sweep.p=0.1"], (2, 6, 0)),
        pytest.param(["sweep.p=[0.1,0.3]", "sweep.schedule=linear"], (2, 6, 0), marks=pytest.mark.slow),
        pytest.param(["sample.guidance=[cfg,vanilla]"], (0, 0, 0), marks=pytest.mark.slow),
        pytest.param(["sample.steps=3", "sweep.p=0.1"], (0, 12, 0), marks=pytest.mark.slow),
        pytest.param(["train.lr=0.001", "sweep.p=0.1", "sweep.seeds=1"], (2, 6, 0), marks=pytest.mark.slow),
        pytest.param(["data.size=4", "sweep.p=0.1", "sweep.seeds=1"], (3, 6, 4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_config_change_computes_only_missing_results(cli, study_copy, settings, expected_counts):
    assert count_added_files(cli, study_copy, *settings) == expected_counts


@pytest.mark.slow
def test_changed_data_at_same_path_gets_new_references(cli):
    for sample_count in (600, 603):
        cli("sweep", f"data.source={write_blobs(count=sample_count)}", *TINY_SETTINGS, "sweep.seeds=1")
    # Each version of the data has a baseline, a reference, a floor and held-out distances.
    assert len(get_stored_mtimes("reports/blobs", "references")) == 2 * 4


@pytest.mark.slow
def test_new_feature_space_rescores_stored_samples(cli, monkeypatch):
    cli("sweep", *TINY_SETTINGS, "sample.keep=true")
    monkeypatch.setattr(FlowEvaluationTask, "generate_samples", None)
    assert count_added_files(cli, OUTPUT_DIRECTORY, "score.features=[classifier,raw]") == (0, 6, 2)
    assert read_results(OUTPUT_DIRECTORY).groupby("features").size().to_dict() == {"classifier": 6, "raw": 6}


def test_previous_results_are_retained_until_pruned(cli, study_copy):
    previous_results = read_results(study_copy)
    cli("sweep", study_copy, "sweep.p=0.1")
    assert any(read_results(path.parent).equals(previous_results) for path in study_copy.glob("history/*/results.csv"))

    user_file = study_copy / "data/pets/1.png"
    user_file.parent.mkdir(parents=True)
    user_file.touch()
    assert "checkpoints/p0.5-linear-seed0" in cli("prune", study_copy)
    assert len(get_stored_mtimes(study_copy, "checkpoints")) == 9

    cli("prune", study_copy, "--delete")
    assert len(get_stored_mtimes(study_copy, "checkpoints")) == 5
    assert user_file.exists()
    output = cli("plan", study_copy)
    assert ", 0 to train" in output
    assert ", 0 to sample" in output


def test_plan_counts_stored_and_missing_cells(cli, study_copy):
    assert "Cells      24 of 32 done, at least 8 to sample" in cli("plan", study_copy, "sample.w=[0,1,2,3]")
    output = cli("plan", study_copy, "sample.w=[0,1,2,3]", "score.confirm=false")
    assert "Cells      24 of 32 done, 8 to sample" in output


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], False), (["sample.w={search: [1, 5]}"], True), (["sweep.seeds={until_decided: 6}"], True)],
)
def test_search_or_sequential_test_can_add_cells(overrides, expected):
    assert can_add_cells(build_test_plan(*TINY_SETTINGS, "score.confirm=false", *overrides)) is expected


def test_run_with_another_name_prints_the_modified_directory(study_copy, capsys):
    print_introduction(build_test_plan(study_copy))
    assert "out=" not in capsys.readouterr().out

    print_introduction(build_test_plan(study_copy, "name=renamed"))
    (note,) = [line for line in capsys.readouterr().out.splitlines() if "out=" in line]
    assert study_copy.name in note


@pytest.mark.slow
def test_plan_describes_data_and_writes_no_files(cli):
    Path(write_mixed_format_directory(), "绿色/notes.txt").touch()
    output = cli("plan", "data.source=photos")
    for text in ("3×", "deep red", "net=unet", "Skipped    绿色/notes.txt"):
        assert text in output
    assert not Path("reports").exists()


@pytest.mark.slow
def test_train_then_evaluate_equals_sweep(cli):
    cli("train", *TINY_SETTINGS)
    assert len(get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints")) == 2
    assert not get_stored_mtimes(OUTPUT_DIRECTORY, "cells")

    cli("evaluate", *TINY_SETTINGS)
    cli("sweep", *TINY_SETTINGS, "out=sweep")
    pd.testing.assert_frame_equal(read_results(OUTPUT_DIRECTORY), read_results("sweep"))

    cli("train", OUTPUT_DIRECTORY)
    cli("report", OUTPUT_DIRECTORY)
    assert read_verdict(OUTPUT_DIRECTORY)["confirmed"] is True


def test_truncated_checkpoint_and_cell_are_recomputed(cli, study_copy):
    expected_results = read_results(study_copy)
    for name in (expected_results.checkpoint[0], expected_results.cell[0]):
        path = study_copy / name
        path.write_bytes(path.read_bytes()[:-9])

    cli("sweep", study_copy)
    pd.testing.assert_frame_equal(read_results(study_copy), expected_results)


@pytest.mark.slow
def test_cells_requiring_untrained_branch_are_skipped_with_note(cli):
    output = cli("sweep", *TINY_SETTINGS, "sweep.p=[0,1]", "sweep.seeds=1", "sample.guidance=[cfg,autoguidance]")
    weights = read_results(OUTPUT_DIRECTORY).groupby(["p", "guidance"]).w.agg(list).to_dict()
    assert weights == {(0, "cfg"): [1], (0, "autoguidance"): [0, 1, 2], (1, "cfg"): [0]}
    assert "2 cell(s) of cfg: p = 0" in output


@pytest.mark.slow
def test_methods_solvers_and_axes_get_distinct_rows(cli):
    methods = [
        "classifier",
        "{name: autoguidance, weak_width: 0.5}",
        "{name: apg, momentum: 0, interval: [0.2, 5], label: labelled}",
    ]
    cli(
        "sweep",
        *TINY_SETTINGS,
        "sweep.seeds=1",
        "sweep.train.lr=[0.003,0.01]",
        f"sample.guidance=[{', '.join(methods)}]",
        "sample.solver=[euler,dopri5]",
        "sample.steps=[2,3]",
        "sample.grid=[null,cosine]",
        "sample.w=2",
        "sample.count=20",
    )

    results = read_results(OUTPUT_DIRECTORY)
    assert len(results) == results.fid.nunique() == 3 * 3 * 2 * 2
    two_step_results = results[(results.steps == 2) & (results.grid == "own")]
    forward_pass_counts = two_step_results.groupby("guidance").passes.max().to_dict()
    assert forward_pass_counts == {"classifier": 6, "autoguidance(weak_width=0.5)": 4, "labelled": 4}
    role_counts = pd.read_csv(f"{OUTPUT_DIRECTORY}/models.csv").role.value_counts().to_dict()
    assert role_counts == {"model": 2, "weak model": 2, "guiding classifier": 1}


@pytest.mark.slow
def test_trained_classifier_guidance_raises_accuracy(cli):
    settings = ["train.steps=300", "sweep.p=0.5", "sweep.seeds=1", "sample.guidance=classifier", "sample.steps=8"]
    cli("sweep", *TINY_SETTINGS, *settings)
    unguided_accuracy, _, guided_accuracy = read_results(OUTPUT_DIRECTORY).accuracy
    assert unguided_accuracy < 0.25 < 0.8 < guided_accuracy


def test_diverged_trial_is_reported_and_other_trials_finish(cli):
    output = cli("sweep", *TINY_SETTINGS, "sweep.train.lr=[0.003,1e6]", status=1)
    for text in (output, Path(OUTPUT_DIRECTORY, "report.html").read_text()):
        assert "train.lr=1000000, seed=0: training diverged" in text
    assert read_verdict(OUTPUT_DIRECTORY)["best"]["train.lr"] == 0.003


@pytest.mark.slow
def test_diverged_cell_is_failed_and_not_ranked(cli):
    Path("model.py").write_text("def make():\n    return lambda x, t, y: (y == 10)[:, None, None, None] * 1e38 * x\n")
    model_settings = [
        "model.pretrained=model.py:make",
        "model.predicts=velocity",
        "model.schedule=linear",
        "model.null_label=10",
    ]
    assert "NaN" in cli("evaluate", *TINY_SETTINGS, *model_settings, "sample.w=[1,3]", status=1)
    assert read_results(OUTPUT_DIRECTORY).status.tolist() == ["ok", "failed"]
    assert [entry["w"] for entry in read_verdict(OUTPUT_DIRECTORY)["others"]] == [1]


@pytest.mark.slow
def test_ten_samples_give_finite_fid_and_warning(cli):
    assert "10 samples for the 64 features" in cli("sweep", *TINY_SETTINGS, "sample.count=10")
    assert "small_count" in read_check_ids(OUTPUT_DIRECTORY)
    results = read_results(OUTPUT_DIRECTORY)
    assert np.isfinite(results.fid).all()
    assert results.fid_low.isna().all()


@pytest.mark.slow
def test_weight_search_uses_same_weights_for_all_seeds_and_is_cached(cli):
    settings = ["train.steps=200", "sample.w={search: [1, 5]}", "sample.count=300", "sample.guidance=[cfg,vanilla]"]
    cli("sweep", *TINY_SETTINGS, *settings)

    weights = read_results(OUTPUT_DIRECTORY).groupby(["guidance", "seed"]).w.agg(sorted)
    assert weights["cfg", 0] == weights["cfg", 1]
    assert len(weights["cfg", 0]) == 5
    assert weights["vanilla", 0] == [1]
    assert count_added_files(cli, OUTPUT_DIRECTORY) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("write_dataset", [write_class_directories, write_hub_parquet, write_npz])
def test_fashion_mnist_format_produces_report(cli, write_dataset):
    source = write_dataset(*load_fashion_mnist(300))
    settings = ["train.steps=2", "model.width=8", "sample.count=10", "sweep.seeds=1", "score.judge_steps=20"]
    cli("sweep", f"data.source={source}", *SMALL_SETTINGS, *settings, "out=out")
    assert "1×28×28" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_mixed_format_color_images_produce_verdict(cli):
    source = write_mixed_format_directory()
    cli("sweep", f"data.source={source}", *SMALL_SETTINGS, "data.size=8", "sweep.seeds=1", "score.extrapolate=true")
    assert read_verdict("reports/photos")["best"]["accuracy"] > 0.9
    assert read_results("reports/photos").fid_infinity.notna().all()


@pytest.mark.slow
def test_vectors_are_scored_and_sampled_in_original_units(cli):
    settings = ["train.steps=300", "sample.steps=6", "sample.count=300"]
    cli("sweep", f"data.source={write_blobs()}", *TINY_SETTINGS, *settings)
    assert set(read_results("reports/blobs").features) == {"raw"}

    cli("sample", "reports/blobs", "--label", "2", "--w", "1")
    assert np.load("samples.npz")["x"].mean(0) == pytest.approx([102, 40], abs=2)


@pytest.mark.slow
def test_model_that_memorizes_training_images_is_not_recommended(cli):
    source = write_npz(*build_two_class_images(40, 4))
    settings = ["train.steps=700", "model.width=64", "sweep.seeds=1", "sample.steps=10", "score.min_accuracy=0"]
    output = cli("sweep", f"data.source={source}", *SMALL_SETTINGS, *settings)

    assert read_verdict("reports/arrays")["best"] is None
    assert read_check_ids("reports/arrays") == ["copying"]
    assert "score.allow_copying" in output
