"""End-to-end tests of what studies recommend, and of when they recommend nothing."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.storage.store import Store
from tests.support import TINY_SETTINGS, get_mlflow_runs, get_stored_mtimes, read_results, read_verdict, write_blobs

EXACT_FLOW_TEMPLATE = """
import torch
import cfg_core

def load():
    means = torch.tensor([[-1.0], [1.0]]).expand(2, 2) / 2**0.5
    model = cfg_core.GaussianMixture(torch.ones(2), means, torch.full((2, 2), 2**-0.5), range(2), "linear")
    return lambda x, t, y: model.velocity(x, t, {label_expression})
"""
EXACT_FLOW_SETTINGS = [
    "data.source=overlapping.npz",
    "out=out",
    "model.pretrained=model.py:load",
    "model.predicts=velocity",
    "model.schedule=linear",
    "model.null_label=2",
    "sample.w=[0,1,1.5,2,3]",
    "sample.steps=8",
    "score.judge_steps=200",
    "score.min_accuracy=0.96",
]
SWAPPED_LABELS = "torch.where(y < 2, 1 - y, y)"
# The signed distance from the class boundary, which guidance increases.
REACH_METRIC_SOURCE = "def reach(samples, conditions):\n    return samples.sum(1) * (2 * conditions - 1)\n"


def evaluate_exact_flow(cli, *settings, label_expression="y", status=0):
    """Evaluate the exact flow of two overlapping classes, whose accuracy is 0.92 at w = 1 and rises with w."""
    labels = np.arange(4000) % 2
    samples = np.random.default_rng(0).normal(size=(4000, 2)) + 2 * labels[:, None] - 1
    np.savez("overlapping.npz", x=samples, y=labels)
    Path("model.py").write_text(EXACT_FLOW_TEMPLATE.format(label_expression=label_expression))
    return cli("evaluate", *EXACT_FLOW_SETTINGS, *settings, status=status)


def read_confirmations():
    return pd.read_csv("out/extra_cells.csv").query("purpose == 'confirmation'")


def read_unsampled_class_warnings():
    return [check["message"] for check in read_verdict("out")["checks"] if check["check"] == "unsampled_classes"]


def run_tie_break_command(cli, output):
    """Run the command that `output` prints after "Decide:"."""
    _, *arguments = shlex.split(re.search(r"Decide: (.*)", output)[1])
    cli(*arguments)


def test_interpolated_weight_is_confirmed_and_used_for_sampling(cli):
    evaluate_exact_flow(cli)
    verdict = read_verdict("out")
    best = verdict["best"]
    assert verdict["confirmed"] is True
    assert best["merit_w"] < best["w"] < 1.5
    assert best["accuracy"] >= 0.96

    confirmation = read_confirmations().iloc[-1]
    for name in ("w", "fid", "accuracy"):
        assert best[name] == pytest.approx(confirmation[name])
    assert f"w={best['w']}" in cli("sample", "out")


@pytest.mark.slow
def test_failed_confirmation_is_retried_at_higher_weight(cli):
    evaluate_exact_flow(cli)
    failed_confirmation = read_confirmations().iloc[0]
    store = Store("out")
    record = store.read_record(failed_confirmation.cell)
    record["scores"]["accuracy"] = 0.955
    store.write_tensors(failed_confirmation.cell, record, store.read_tensors(failed_confirmation.cell))
    cli("report", "out")
    assert read_verdict("out")["confirmed"] is False

    evaluate_exact_flow(cli)
    verdict = read_verdict("out")
    assert read_confirmations().w.tolist() == [failed_confirmation.w, verdict["best"]["w"]]
    assert verdict["best"]["w"] > failed_confirmation.w
    assert verdict["confirmed"] is True
    assert f"w={failed_confirmation.w} missed the constraint" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("label_expression", "expected_cause"),
    [
        ("torch.full_like(y, 2)", "ignores its condition"),
        (SWAPPED_LABELS, "below chance"),
    ],
)
@pytest.mark.slow
def test_model_not_following_labels_has_scores_but_no_winner(cli, monkeypatch, label_expression, expected_cause):
    # With a significance level of 0, the detection of conventions cannot reject the model before it is sampled.
    monkeypatch.setenv("CFG_CORE_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("cfg_core.models.external.autodetect.denoising._SIGNIFICANCE_LEVEL", 0)
    output = evaluate_exact_flow(cli, "score.min_accuracy=0", label_expression=label_expression)

    assert expected_cause in output
    assert "Use " not in output  # A recommendation starts with this word.
    assert read_verdict("out")["best"] is None
    assert read_results("out").fid.count() == 5
    assert read_confirmations().empty

    report_html = Path("out/report.html").read_text()
    assert expected_cause in report_html
    assert 'id="fid-by-w"' in report_html
    assert expected_cause in cli("sample", "out")


@pytest.mark.slow
def test_swapped_labels_are_rejected_before_sampling(cli):
    assert """'model.classes=["1","0"]'""" in evaluate_exact_flow(cli, label_expression=SWAPPED_LABELS, status=2)
    assert not Path("out").exists()

    evaluate_exact_flow(cli, "model.classes=[1,0]", label_expression=SWAPPED_LABELS)
    assert read_verdict("out")["confirmed"] is True


def test_evaluator_at_chance_stops_study_before_flow_training(cli):
    np.savez("shuffled.npz", x=np.random.default_rng(0).normal(size=(900, 2)), y=np.arange(900) % 3)
    assert "chance" in cli("sweep", "data.source=shuffled.npz", *TINY_SETTINGS, "out=out", status=2)

    (checkpoint_name,) = get_stored_mtimes("out", "checkpoints")
    assert checkpoint_name.startswith("judge")
    assert not get_stored_mtimes("out", "cells")


@pytest.mark.slow
def test_unsampled_class_warning_names_class_and_sufficient_count(cli):
    blobs = np.load(write_blobs())
    np.savez("rare.npz", x=blobs["x"], y=np.where(np.arange(600) < 2, "minority", blobs["y"].astype(str)))
    output = cli("sweep", "data.source=rare.npz", *TINY_SETTINGS, "sweep.seeds=1", "out=out")
    (warning,) = read_unsampled_class_warnings()
    assert "minority" in warning
    assert warning in output

    sample_count = re.search(r"sample\.count to (\d+)", warning)[1]
    cli("sweep", "out", f"sample.count={sample_count}")
    assert not read_unsampled_class_warnings()


@pytest.mark.slow
def test_tie_break_command_adds_required_seeds(cli):
    output = cli("sweep", *TINY_SETTINGS, "sweep.p=[0.1,0.2]", "sweep.seeds=[5]", "out=out")
    for text in ("2 more seeds", "4 models to train", "12 cells to sample", "takes one worker"):
        assert text in output

    run_tie_break_command(cli, output)
    assert set(read_results("out").seed) == {5, 0, 1}
    assert read_verdict("out")["seeds"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "expected_weights"), [("[0,1,4]", [0, 1, 2, 4]), ("[0,1,2,16]", [0, 1, 1.4, 2, 16])]
)
def test_tie_break_command_refines_coarse_grid_before_adding_samples(cli, weights, expected_weights):
    settings = [f"sample.w={weights}", "sample.solver=[euler,midpoint]", "score.min_accuracy=0.985"]
    output = evaluate_exact_flow(cli, *settings)
    assert "perhaps more samples" in output

    run_tie_break_command(cli, output)
    results = read_results("out")
    assert sorted(set(results.w)) == expected_weights
    assert set(results["count"]) == {1000}


@pytest.mark.slow
def test_all_outputs_have_same_ranking(tracked_cli, study_copy, shared_mlflow_uri):
    tracked_cli("sweep", study_copy, "name=one ranking")
    verdict = read_verdict(study_copy)
    ranking = [frontier["setting"] for frontier in verdict["frontiers"]]
    entries = sorted([verdict["best"], *verdict["ties"], *verdict["others"]], key=lambda entry: entry["merit"])
    assert ranking == [f"p={entry['p']}, {entry['schedule']}" for entry in entries]
    assert ranking[0] in verdict["summary"].partition(" with w=")[0]

    row_prefixes = {"report.html": "<td>", "summary.md": "| ", "summary.tex": "\n\\raggedright "}
    for file_name, prefix in row_prefixes.items():
        text = (study_copy / file_name).read_text().replace(r"\allowbreak{}", "")
        offsets = [text.index(prefix + name) for name in ranking]
        assert offsets == sorted(offsets)

    _, runs_by_kind = get_mlflow_runs(shared_mlflow_uri, "one ranking")
    (study_run,) = runs_by_kind["study"]
    assert [line.partition(":")[0] for line in study_run.data.tags["ranking"].splitlines()] == ranking


@pytest.mark.slow
@pytest.mark.parametrize("is_reproducible", [True, False])
def test_retrained_evaluator_invalidates_cells_only_if_weights_differ(cli, monkeypatch, is_reproducible):
    cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", "out=out")
    previous_fids = read_results("out").fid.tolist()
    cell_mtimes = get_stored_mtimes("out", "cells")
    (evaluator_path,) = Path("out/checkpoints").glob("judge-*")
    evaluator_path.unlink()
    if not is_reproducible:  # This simulates training on another CPU.
        monkeypatch.setattr("cfg_core.models.specs.derive_seed", lambda *arguments: 1)

    cli("sweep", "out", "sample.w=[0,1,2,3]")
    assert evaluator_path.exists()
    reused_cells = cell_mtimes.items() & get_stored_mtimes("out", "cells").items()
    assert len(reused_cells) == (len(cell_mtimes) if is_reproducible else 0)
    assert (read_results("out").fid[:3].tolist() == previous_fids) == is_reproducible


def test_report_requires_baseline_and_sweep_restores_it(cli, finished_study, study_copy):
    (baseline_path,) = (study_copy / "references").glob("baseline-*")
    baseline_path.unlink()
    assert baseline_path.name in cli("report", study_copy, status=2)

    cli("sweep", study_copy)
    assert read_verdict(study_copy) == read_verdict(finished_study)


@pytest.mark.slow
def test_custom_metric_constraint_appears_in_all_outputs(tracked_cli, shared_mlflow_uri):
    Path("metric.py").write_text(REACH_METRIC_SOURCE)
    output = evaluate_exact_flow(
        tracked_cli,
        "name=custom objective",
        "score.metrics=metric.py:reach",
        "score.features={name: raw, label: inception}",
        "score.min_accuracy=null",
        "score.maximise=accuracy",
        "score.at_most.reach=2.6",  # This holds only at small w.
    )

    verdict = read_verdict("out")
    best = verdict["best"]
    assert verdict["confirmed"] is True
    assert 1 < best["w"] < best["merit_w"] < 2
    assert best["reach_low"] < best["reach"] < min(2.6, best["reach_high"])
    assert ", reach 2." in output
    assert "FD-raw" in output
    assert "FID" not in output  # The label "inception" does not make raw features those of FID.
    assert "| Accuracy at w | reach at w | FD-raw at w |" in Path("out/summary.md").read_text()
    assert 'id="reach-by-w"' in Path("out/report.html").read_text()

    _, runs_by_kind = get_mlflow_runs(shared_mlflow_uri, "custom objective")
    (study_run,) = runs_by_kind["study"]
    assert study_run.data.tags["constraint"] == "reach of at most 2.6"
    assert "best.reach_low" in study_run.data.tags
    (model_run,) = runs_by_kind["model"]
    assert {"reach", "by_w/reach", "intervals_by_w/reach_low", "by_w/fid"} <= set(model_run.data.metrics)
    assert "FD-raw" in model_run.data.tags["mlflow.note.content"]

    tracked_cli("report", "out/results.csv", "out=table_report")
    assert read_verdict("table_report")["best"]["merit"] == pytest.approx(best["merit"], rel=1e-4)
    tracked_cli("report", "out", "score.minimise=reach", "score.min_accuracy=0.96")
    assert read_verdict("out/rebuilt")["best"]["accuracy"] >= 0.96


@pytest.mark.slow
def test_paired_samples_rank_step_counts_on_custom_metric(cli):
    Path("metric.py").write_text(REACH_METRIC_SOURCE)
    objective_settings = ["score.metrics=metric.py:reach", "score.maximise=reach", "score.min_accuracy=0"]
    output = evaluate_exact_flow(cli, *objective_settings, "sample.w=3", "sample.solver=euler", "sample.steps=[1,8]")
    assert "From the same noise, it beats “8 steps”" in output


@pytest.mark.slow
def test_weight_search_supports_scores_missing_from_low_fidelity_evaluations(cli):
    objective_settings = ["score.min_accuracy=null", "score.maximise=precision", "score.at_most.kid=0.5"]
    evaluate_exact_flow(cli, *objective_settings, "sample.w={search: [1, 5], extend: false}", "sample.count=400")

    assert read_results("out").kid.count() == 5
    verdict = read_verdict("out")
    assert verdict["best"]["kid"] <= 0.5
    assert "KD-raw" in verdict["summary"]


def test_objective_with_unavailable_score_is_rejected(cli, finished_study):
    output = cli("sweep", *TINY_SETTINGS, "score.maximise=alignment", "out=new", status=2)
    for term in ("score.maximise", "alignment", "fid, accuracy, kid"):
        assert term in output
    assert not Path("new").exists()

    output = cli("report", finished_study, "score.at_most.reach=1", status=2)
    for term in ("reach", "fid, accuracy"):
        assert term in output


def test_changed_objective_reuses_all_cells(cli, finished_study, study_copy):
    cli("sweep", study_copy, "score.maximise=recall", "score.at_most.kid=99")
    assert read_results(study_copy).cell.tolist() == read_results(finished_study).cell.tolist()

    verdict = read_verdict(study_copy)
    assert verdict["objective"]["name"] == "recall"
    assert verdict["constraint"]["name"] == "kid"
