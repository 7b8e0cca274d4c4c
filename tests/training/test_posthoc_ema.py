"""Tests of post-hoc EMA: its coefficients, its reconstruction and its use in a study."""

from pathlib import Path

import pytest
import torch

import cfg_core
from cfg_core.training.posthoc_ema import (
    TRACKED_LENGTHS,
    compute_power_ema_decay,
    reconstruct_ema_network,
    solve_posthoc_coefficients,
    solve_power_ema_exponent,
)
from cfg_core.training.trainer import Trainer, find_latest_snapshot
from cfg_core.training.worker import Worker
from tests.support import TINY_SETTINGS, build_test_trainer, get_stored_mtimes, read_results, read_verdict

OVERRIDES = [*TINY_SETTINGS, "out=out", "sweep.seeds=1", "score.confirm=false"]


def flatten_parameters(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).double()


def test_exponents_and_coefficients_match_paper():
    exponents = [solve_power_ema_exponent(length) for length in (0.05, 0.1, 0.15)]
    assert exponents == pytest.approx([16.9722, 6.9372, 3.5579], abs=5e-5)

    stored_profiles = [(500, 0.05), (500, 0.1), (1000, 0.05), (1000, 0.1)]
    coefficients = solve_posthoc_coefficients(stored_profiles, (1000, 0.075))
    assert coefficients == pytest.approx([0.000136, -0.002427, 0.342969, 0.659322], abs=1e-6)


@pytest.mark.parametrize("lr_schedule", ["cosine", pytest.param("constant", marks=pytest.mark.slow)])
def test_reconstructed_average_matches_directly_tracked_average(lr_schedule):
    trainer, plan = build_test_trainer(
        *OVERRIDES, "train.steps=400", "sample.ema=0.05", f"train.lr_schedule={lr_schedule}"
    )
    initial_weights = flatten_parameters(trainer.network)
    lengths = (0.01, 0.013, 0.03, 0.055, 0.09, 0.15, 0.21, 0.25)
    exponents = {length: solve_power_ema_exponent(length) for length in lengths}
    averages = {length: initial_weights.clone() for length in lengths}

    while trainer.step < 400:
        trainer.train_step()
        weights = flatten_parameters(trainer.network)
        for length, average in averages.items():
            average.lerp_(weights, 1 - compute_power_ema_decay(exponents[length], trainer.step))
    trainer.save_results(plan.store)

    for length, expected in averages.items():
        actual = flatten_parameters(reconstruct_ema_network(plan.store, trainer.spec.replace_fields(ema_length=length)))
        assert (actual - expected).norm() < 0.005 * (expected - initial_weights).norm()
    # Neighboring lengths differ by more than that tolerance, so the comparison distinguishes them.
    assert (averages[0.15] - averages[0.21]).norm() > 0.02 * (averages[0.15] - initial_weights).norm()


def test_snapshot_without_tracked_averages_is_not_resumed():
    untracked_trainer, plan = build_test_trainer(*OVERRIDES)
    untracked_trainer.train_step()
    untracked_trainer.save_snapshot(plan.store)

    trainer, _ = build_test_trainer(*OVERRIDES, "sample.ema=0.1")
    assert find_latest_snapshot(plan.store, untracked_trainer.spec) is not None
    assert find_latest_snapshot(plan.store, trainer.spec) is None


def test_tracked_averages_are_exact_after_resume():
    trainer, plan = build_test_trainer(*OVERRIDES, "sample.ema=0.1")
    for _ in range(20):
        trainer.train_step()
    trainer.save_snapshot(plan.store)
    resumed_trainer = Trainer(trainer.spec, plan.dataset, Worker())
    resumed_trainer.load_snapshot(plan.store, find_latest_snapshot(plan.store, trainer.spec))

    trainer.run_remaining_steps()
    resumed_trainer.run_remaining_steps()

    expected = trainer._collect_tracked_averages()
    torch.testing.assert_close(resumed_trainer._collect_tracked_averages(), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_new_ema_length_requires_no_training_and_yields_loadable_checkpoint(cli, monkeypatch):
    cli("sweep", *OVERRIDES)
    initial_cells = get_stored_mtimes("out", "cells")
    initial_checkpoints = get_stored_mtimes("out", "checkpoints")
    error_output = cli("evaluate", "out", "sample.ema=0.1", status=2)
    assert "sample.ema" in error_output
    assert "cfg-core train" in error_output  # The model is missing, and the value is valid.

    # Tracking the averages retrains the model once, keeps all stored files, and adds the size that the plan states.
    plan_output = cli("plan", "out", "sample.ema=[null,0.02,0.25]")
    cli("sweep", "out", "sample.ema=[null,0.02,0.25]")
    checkpoints = get_stored_mtimes("out", "checkpoints")
    assert initial_cells.items() < get_stored_mtimes("out", "cells").items()
    assert initial_checkpoints.items() < checkpoints.items()
    added_names = checkpoints.keys() - initial_checkpoints.keys()
    added_bytes = sum(Path("out/checkpoints", name).stat().st_size for name in added_names)
    assert "post-hoc EMA" in plan_output
    assert f"{added_bytes / 2**20:.1f} MiB" in plan_output

    # Any further training step would now raise a TypeError.
    monkeypatch.setattr(Trainer, "train_step", None)
    cli("evaluate", "out", "sample.ema=[0.02,0.07,0.25]")
    best = read_verdict("out")["best"]
    best_checkpoint = best["checkpoints"][0]
    assert read_results("out").groupby("ema").fid.sum().nunique() == 3
    assert f"-ema{best['ema']:g}-" in best_checkpoint
    expected_weights = flatten_parameters(cfg_core.load(Path("out", best_checkpoint)))
    assert torch.equal(flatten_parameters(cfg_core.load("out")), expected_weights)

    cli("report", "out/results.csv", "out=table")
    assert read_verdict("table")["best"]["ema"] == best["ema"]

    cli("prune", "out", "--delete")
    cli("evaluate", "out", "sample.ema=0.11")


@pytest.mark.parametrize(
    ("length", "expected_text"),
    [(TRACKED_LENGTHS[0] / 2, "0.005"), (0.999, "0.999"), ("{search: [0.01, 0.3]}", "0.3")],
)
def test_unsupported_ema_length_is_rejected(cli, length, expected_text):
    output = cli("sweep", *OVERRIDES, f"sample.ema={length}", status=2)
    assert "sample.ema" in output
    assert expected_text in output
