"""Tests of the TPE search over a sweep's ranges, and of early stopping."""

import numpy as np
import pandas as pd
import pytest

import cfg_core
from cfg_core.config.loading import parse_overrides
from cfg_core.execution.scheduler import Scheduler
from cfg_core.training.trainer import Trainer
from tests.execution.backends.processes import assert_same_study
from tests.support import TINY_SETTINGS, build_test_plan, get_stored_mtimes, read_results

OUTPUT_DIRECTORY = "reports/digits"
RANGE_SETTINGS = [
    *TINY_SETTINGS,
    "sweep.seeds=1",
    "sweep.p={range: [0.05, 0.6]}",
    "sweep.model.width={range: [8, 32]}",
    "train.steps=20",
    "score.judge_steps=60",
]
EARLY_STOPPING_SETTINGS = [
    *TINY_SETTINGS,
    "train.steps=200",
    "sweep.early_stop=true",
    "sweep.train.lr=[1e-6,0.003,1e-5,1e-4,0.01]",
]


@pytest.fixture(scope="module")
def uninterrupted_study(tmp_path_factory):
    """The output directory of a sweep with ranges and early stopping."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    settings = [*RANGE_SETTINGS, "sweep.trials=7", "sweep.early_stop=true", f"out={output_directory}", "tracking=false"]
    cfg_core.run("digits", parse_overrides(settings))
    return output_directory


def read_statuses_by_learning_rate():
    return pd.read_csv(f"{OUTPUT_DIRECTORY}/models.csv").groupby("train.lr").status.agg(set).to_dict()


def get_model_and_cell_mtimes():
    return get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints") | get_stored_mtimes(OUTPUT_DIRECTORY, "cells")


def test_narrow_range_gives_distinct_points():
    plan = build_test_plan("sweep.train.ema={range: [0.999, 0.9999]}", "sweep.trials=8", "train.steps=100000")
    assert len({trial.columns["train.ema"] for trial in plan.trials.values()}) == 5
    assert plan.remaining_trial_count == 3


@pytest.mark.slow
def test_range_search_reuses_models_when_extended(cli):
    cli("sweep", *RANGE_SETTINGS, "sweep.trials=6")
    results = read_results(OUTPUT_DIRECTORY)
    checkpoints = get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints")
    assert results.p.nunique() == 6
    assert results.p.between(0.05, 0.6).all()
    assert results["model.width"].dtype == np.int64

    cli("sweep", OUTPUT_DIRECTORY, "sample.w=[0,1,2,3]")
    assert get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints") == checkpoints
    assert len(read_results(OUTPUT_DIRECTORY)) == 24

    cli("sweep", OUTPUT_DIRECTORY, "sweep.trials=7")
    assert len(get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints").items() - checkpoints.items()) == 1
    assert len(read_results(OUTPUT_DIRECTORY)) == 28


@pytest.mark.slow
def test_tpe_suggests_points_near_best_startup_trials(cli):
    learning_rate_range = "sweep.train.lr={range: [1e-8, 1e-2], log: true}"
    cli("train", *TINY_SETTINGS, "sweep.seeds=1", learning_rate_range, "sweep.trials=13")
    log_learning_rates = np.log10(pd.read_csv(f"{OUTPUT_DIRECTORY}/models.csv")["train.lr"])
    assert log_learning_rates[5:].median() > -3.5 > log_learning_rates[:5].median()


@pytest.mark.slow
def test_early_stopping_promotes_better_half_without_changing_its_results(cli, monkeypatch):
    step_roles = []
    train_step = Trainer.train_step

    def record_train_step(trainer):
        step_roles.append(trainer.spec.role)
        train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", record_train_step)
    cli("sweep", *EARLY_STOPPING_SETTINGS)
    expected_statuses = {1e-6: {"stopped"}, 1e-5: {"stopped"}, 1e-4: {"stopped"}, 0.003: {"ok"}, 0.01: {"ok"}}
    assert read_statuses_by_learning_rate() == expected_statuses
    assert step_roles.count("flow") == 5 * 50 + 3 * 50 + 2 * 100 + 2 * 200

    with monkeypatch.context() as patch:
        patch.setattr("cfg_core.study.runner.run_locally", None)  # A second run must not start the backend.
        cli("sweep", OUTPUT_DIRECTORY)

    cli("sweep", *EARLY_STOPPING_SETTINGS, "sweep.early_stop=false", "sweep.train.lr=[0.003,0.01]", "out=unpruned")
    pd.testing.assert_frame_equal(read_results(OUTPUT_DIRECTORY), read_results("unpruned"))


@pytest.mark.slow
def test_trial_that_diverges_before_rung_is_failed_not_pruned(cli):
    settings = [*EARLY_STOPPING_SETTINGS, "sweep.train.lr=[0.003,0.01,1e6]", "sweep.seeds=1", "train.steps=60"]
    assert "train.lr=1000000, seed=0: training diverged" in cli("sweep", *settings, status=1)
    assert read_statuses_by_learning_rate()[1e6] == {"failed"}


@pytest.mark.parametrize("completed_task_count", [pytest.param(4, marks=pytest.mark.slow), 17])
def test_interrupted_sweep_repeats_decisions(cli, monkeypatch, uninterrupted_study, completed_task_count):
    countdown = iter(range(completed_task_count))
    finalize_task = Scheduler.finalize_task

    def finalize_or_interrupt(*arguments):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        finalize_task(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "finalize_task", finalize_or_interrupt)
        cli("sweep", uninterrupted_study, f"out={OUTPUT_DIRECTORY}", status=130)

    mtimes = get_model_and_cell_mtimes()
    cli("prune", OUTPUT_DIRECTORY, "--delete")
    assert get_model_and_cell_mtimes() == mtimes

    cli("sweep", OUTPUT_DIRECTORY, "sample.batch_size=512")
    assert_same_study(OUTPUT_DIRECTORY, uninterrupted_study)


def test_pruned_trial_resumes_when_competitors_are_removed():
    settings = ["sweep.early_stop=true", "sweep.schedule=linear"]
    plan = build_test_plan(*settings)
    promoted_key, pruned_key = plan.trials
    plan.sweep_state.record_outcome(promoted_key, rungs={"1": 1.0})
    plan.sweep_state.record_outcome(pruned_key, rungs={"1": 2.0}, stopped=True)
    plan.sweep_state.save()

    assert build_test_plan(*settings, "sample.w=[1,2]").sweep_state.is_pruned(pruned_key)
    assert not build_test_plan(*settings, "sweep.p=0.3").sweep_state.is_pruned(pruned_key)
