"""Tests of ensemble training, in which several small models share each forward and backward pass."""

import pytest
import torch

from cfg_core.execution.scheduler import Scheduler
from cfg_core.training.ensemble import EnsembleTrainer
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker
from tests.support import (
    TINY_SETTINGS,
    build_test_plan,
    get_ema_weights,
    get_first_training_spec,
    get_stored_mtimes,
    prepare_network_data,
)


@pytest.mark.parametrize(
    ("network_name", "bf16", "tolerance"),
    [
        ("mlp", False, 1e-4),
        ("mlp", True, 0.02),
        ("series", False, 1e-4),
        pytest.param("series", True, 0.02, marks=pytest.mark.slow),
    ],
)
def test_ensemble_matches_individual_training(network_name, bf16, tolerance, set_bf16_support):
    set_bf16_support(True)
    data_overrides = prepare_network_data(network_name) or ["data.flips=true"]
    plan = build_test_plan(
        *TINY_SETTINGS, "train.steps=20", "train.clip=0.1", f"model.net={network_name}", *data_overrides
    )
    specs = [get_first_training_spec(plan).replace_fields(seed=seed, p=seed / 4) for seed in range(3)]

    members = [Trainer(spec, plan.dataset, Worker(bf16=bf16)) for spec in specs]
    members[0].network.compiled_net = lambda *inputs: pytest.fail("The ensemble called a member's compiled network.")
    ensemble = EnsembleTrainer(members)
    for _ in range(20):
        ensemble.train_step()

    for spec, member in zip(specs, members, strict=True):
        trainer = Trainer(spec, plan.dataset, Worker(bf16=bf16))
        initial_weights = get_ema_weights(trainer)
        trainer.run_remaining_steps()
        expected_weights = get_ema_weights(trainer)
        error = (get_ema_weights(member) - expected_weights).norm()
        assert error < tolerance * (expected_weights - initial_weights).norm()
        assert dict(member.get_loss_curve()) == pytest.approx(dict(trainer.get_loss_curve()), rel=tolerance)


def test_diverged_member_does_not_affect_other_members(cli, monkeypatch):
    original_get_batch = Trainer.get_batch

    def get_batch_with_nan(trainer: Trainer):
        batch = original_get_batch(trainer)
        return batch._replace(noise=batch.noise * torch.nan) if trainer.spec.seed == 1 else batch

    monkeypatch.setattr(Trainer, "get_batch", get_batch_with_nan)
    output = cli("train", *TINY_SETTINGS, "sweep.seeds=3", "out=out", status=1)

    assert "diverged" in output
    assert sorted(name.split("-")[2] for name in get_stored_mtimes("out", "checkpoints")) == ["seed0", "seed2"]


def test_progress_is_reported_for_every_member(cli, monkeypatch):
    progress_reports = []

    def record_progress(scheduler, keys, completed_steps, total_steps):
        progress_reports.append((len(keys), completed_steps))

    monkeypatch.setattr(Scheduler, "update_progress", record_progress)
    cli("train", *TINY_SETTINGS, "sweep.seeds=3", "train.cpus=1")
    assert progress_reports == [(3, step) for step in range(1, 61)]
