"""Tests of `sweep.seeds.until_decided` in complete studies."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import cfg_core
from cfg_core.config.loading import parse_overrides
from cfg_core.execution.scheduler import Scheduler
from cfg_core.search.budget import estimate_unplanned_forward_passes
from cfg_core.study.strategy_loop import replay_plan
from tests.execution.backends.processes import SWEEP_COMMAND, assert_same_study, run_command
from tests.support import TINY_SETTINGS, build_test_plan, get_stored_mtimes, read_results, read_verdict

OUTPUT_DIRECTORY = "reports/digits"
# Two trials are nearly identical, and the third has a learning rate that is too low.
SEQUENTIAL_SETTINGS = [
    *TINY_SETTINGS,
    "sweep.train.lr=[0.01,0.01001,0.0005]",
    "sweep.seeds={until_decided: 4}",
    "sample.w={search: [1, 5]}",
    "sample.steps=1",
    "score.tolerance=0",
    "train.cpus=1",
]


@pytest.fixture(scope="module")
def uninterrupted_study(tmp_path_factory):
    """The output directory of the study with `SEQUENTIAL_SETTINGS`."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    cfg_core.run("digits", parse_overrides([*SEQUENTIAL_SETTINGS, f"out={output_directory}", "tracking=false"]))
    return output_directory


def count_seeds_by_learning_rate(output_directory):
    return pd.read_csv(f"{output_directory}/models.csv").groupby("train.lr").size().to_dict()


def get_model_and_cell_mtimes():
    return get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints") | get_stored_mtimes(OUTPUT_DIRECTORY, "cells")


def test_only_contenders_get_more_seeds(uninterrupted_study):
    assert count_seeds_by_learning_rate(uninterrupted_study) == {0.0005: 3, 0.01: 4, 0.01001: 4}
    weights = read_results(uninterrupted_study).groupby(["train.lr", "seed"]).w.agg(frozenset)
    assert (weights.groupby("train.lr").nunique() == 1).all()

    verdict = read_verdict(uninterrupted_study)
    assert verdict["until_decided"] == {"most": 4, "stopped": "most"}
    assert [(other["train.lr"], other["seeds"]) for other in verdict["others"]] == [(0.0005, 3)]


@pytest.mark.slow
def test_report_and_rerun_reproduce_sequential_verdict(cli, monkeypatch, uninterrupted_study):
    shutil.copytree(uninterrupted_study, OUTPUT_DIRECTORY)
    assert "stopped at 4 seeds" in cli("report", OUTPUT_DIRECTORY)
    assert read_verdict(OUTPUT_DIRECTORY) == read_verdict(uninterrupted_study)

    monkeypatch.setattr("cfg_core.study.runner.run_locally", None)  # A second run must not start the backend.
    cli("sweep", OUTPUT_DIRECTORY)


@pytest.mark.slow
def test_study_interrupted_after_interim_analysis_repeats_decisions(cli, monkeypatch, uninterrupted_study):
    finalize_task = Scheduler.finalize_task

    def interrupt_at_fourth_seed(scheduler, key, error):
        model = getattr(scheduler.pending_tasks.get(key), "model", None)
        if model is not None and model.seed == 3:
            raise KeyboardInterrupt
        finalize_task(scheduler, key, error)

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "finalize_task", interrupt_at_fourth_seed)
        cli("sweep", *SEQUENTIAL_SETTINGS, status=130)
    mtimes = get_model_and_cell_mtimes()

    cli("prune", OUTPUT_DIRECTORY, "--delete")
    cli("sweep", OUTPUT_DIRECTORY)
    assert mtimes.items() <= get_model_and_cell_mtimes().items()
    assert_same_study(OUTPUT_DIRECTORY, uninterrupted_study)


@pytest.mark.slow
def test_higher_seed_limit_adds_seeds_only_with_training_and_budget(cli, uninterrupted_study):
    plan = build_test_plan(shutil.copytree(uninterrupted_study, OUTPUT_DIRECTORY))
    replay_plan(plan)
    allocated_count = plan.proposals.count_forward_passes()
    checkpoints = get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints")
    assert estimate_unplanned_forward_passes(plan) == 0
    assert estimate_unplanned_forward_passes(build_test_plan(OUTPUT_DIRECTORY, "sweep.seeds.until_decided=12")) > 0

    assert "from 4 to 5" in cli("evaluate", OUTPUT_DIRECTORY, "sweep.seeds.until_decided=5")
    assert read_verdict(OUTPUT_DIRECTORY)["until_decided"]["stopped"] == "open"

    cli("sweep", OUTPUT_DIRECTORY, f"sample.budget={allocated_count}")
    assert read_verdict(OUTPUT_DIRECTORY)["until_decided"]["stopped"] == "budget"
    assert get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints") == checkpoints

    cli("train", OUTPUT_DIRECTORY, f"sample.budget={2 * allocated_count}")
    assert count_seeds_by_learning_rate(OUTPUT_DIRECTORY) == {0.0005: 3, 0.01: 5, 0.01001: 5}
    assert checkpoints.items() < get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints").items()


@pytest.mark.slow
def test_sequential_seeds_combine_with_tpe_early_stopping_and_joint_search(cli):
    cli(
        "sweep",
        *SEQUENTIAL_SETTINGS,
        "sweep.train.lr={range: [0.01, 0.01001]}",
        "sweep.trials=3",
        "sweep.early_stop=true",
        "sample.guidance={name: autoguidance, rescale: {search: [0, 0.01]}}",
        "sample.w=2",
        "sample.ema=0.1",
        "score.confirm=false",
    )

    models = pd.read_csv(f"{OUTPUT_DIRECTORY}/models.csv").query("status == 'ok'")
    assert models.groupby("role").size().to_dict() == {"model": 8, "weak model": 8}
    assert read_results(OUTPUT_DIRECTORY).groupby("train.lr").seed.nunique().tolist() == [4, 4]


@pytest.mark.parametrize(
    ("setting", "expected_terms"),
    [
        ("sweep.seeds={until_decided: 2}", ["sweep.seeds", "until_decided", "greater than or equal to 3"]),
        ("sweep.seeds={until: 9}", ["'until'", "until_decided"]),
        ("sample.w={search: [-1, 0]}", ["sample.w", "[-1, 0]"]),
    ],
)
def test_invalid_search_config_is_rejected(cli, setting, expected_terms):
    output = cli("sweep", setting, status=2)
    for term in expected_terms:
        assert term in output


def test_sequential_seeds_are_rejected_for_external_model(cli):
    Path("sampler.py").write_text("def make():\n    return lambda conditions, seeds, w: None\n")
    settings = ["model.sampler=sampler.py:make", "data.source=digits", "sweep.seeds.until_decided=5"]
    assert "sweep.seeds: until_decided=5" in cli("sweep", *settings, status=2)


@pytest.mark.slow
def test_ray_backend_makes_same_decisions(uninterrupted_study):
    run_command([*SWEEP_COMMAND, *SEQUENTIAL_SETTINGS, "tracking=false"])
    assert_same_study(OUTPUT_DIRECTORY, uninterrupted_study)
