"""Tests of the training loop: convergence, weight averaging, gradient accumulation, resuming and batches."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.training.batches import BatchLoader
from cfg_core.training.trainer import DivergedError, find_latest_snapshot
from cfg_core.training.worker import Worker
from tests.data.samples import write_npz
from tests.support import SMALL_SETTINGS, TINY_SETTINGS, build_test_trainer, get_ema_weights, sample_normal

MIXTURE_WEIGHTS = [0.25, 0.25, 0.5]
MIXTURE_MEANS = np.array([[-1.2, 0.8], [1.0, 1.0], [0.1, -0.9]])
MIXTURE_STDS = np.array([[0.4, 0.5]] * 3)
MIXTURE_LABELS = np.array([0, 0, 1])


def write_mixture_dataset(sample_count=20_000):
    """Write samples of the Gaussian mixture to an .npz file, and return its path."""
    components = np.random.default_rng(0).choice(3, sample_count, p=MIXTURE_WEIGHTS)
    samples = MIXTURE_MEANS[components] + MIXTURE_STDS[components] * sample_normal(sample_count, 2).numpy()
    return write_npz(samples, MIXTURE_LABELS[components])


@pytest.mark.parametrize(
    ("schedule", "prediction", "time_sampling"),
    [
        ("linear", "velocity", "uniform"),
        pytest.param("cosine", "clean", "logit_normal", marks=pytest.mark.slow),
        pytest.param("polynomial", "noise", "uniform", marks=pytest.mark.slow),
        pytest.param("linear_vp", "velocity", "uniform", marks=pytest.mark.slow),
    ],
)
def test_trained_network_converges_to_exact_velocity_fields(schedule, prediction, time_sampling):
    trainer, plan = build_test_trainer(
        f"data.source={write_mixture_dataset()}",
        f"sweep.schedule={schedule}",
        f"model.predicts={prediction}",
        f"train.time_sampling={time_sampling}",
        "model.width=48",
        "train.steps=1500",
        "train.batch_size=256",
        "sweep.p=0.4",
    )
    info = plan.dataset.info
    encoded_means = info.encode(torch.tensor(MIXTURE_MEANS, dtype=torch.float32))
    encoded_stds = np.divide(MIXTURE_STDS, info.spread)
    exact_model = cfg_core.GaussianMixture(MIXTURE_WEIGHTS, encoded_means, encoded_stds, MIXTURE_LABELS, schedule)

    sample_count = 2000
    t = torch.linspace(0.2, 0.8, sample_count)
    labels = torch.from_numpy(plan.dataset.held_out.labels[:sample_count])
    clean = info.encode(plan.dataset.held_out[:sample_count])
    coefficients = exact_model.schedule.at(reshape_per_sample(t, clean))
    x = coefficients.add_noise(clean, sample_normal(sample_count, 2).float())

    @torch.no_grad()
    def compute_relative_errors(model):
        """Return the conditional and unconditional error on the linear path, where all schedules have one scale."""
        errors = []
        for y in (labels, torch.full_like(labels, exact_model.null_label)):
            actual = coefficients.to_linear(model.velocity(x, t, y), x)
            expected = coefficients.to_linear(exact_model.velocity(x, t, y), x)
            errors.append(float((actual - expected).square().mean() / expected.square().mean()))
        return np.array(errors)

    initial_errors = compute_relative_errors(trainer.network)
    trainer.run_remaining_steps()
    with trainer.use_ema_weights() as model:
        final_errors = compute_relative_errors(model)
    assert (final_errors < np.minimum(0.03, initial_errors / 5)).all(), (initial_errors, final_errors)


def test_ema_warmup_discounts_initial_weights_in_short_run():
    trainer, _ = build_test_trainer(*TINY_SETTINGS, "train.ema=0.9999")
    initial_weights = get_ema_weights(trainer)
    trainer.run_remaining_steps()
    final_weights = torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])
    assert 0 < (get_ema_weights(trainer) - final_weights).norm() < 0.1 * (initial_weights - final_weights).norm()


def test_constant_learning_rate_follows_linear_warmup():
    trainer, _ = build_test_trainer(*TINY_SETTINGS, "train.steps=100", "train.lr=0.01", "train.lr_schedule=constant")
    for step, expected_rate in {0: 0.002, 4: 0.01, 50: 0.01, 99: 0.01}.items():
        trainer.step = step
        assert trainer._compute_learning_rate() == pytest.approx(expected_rate)


def test_gradient_accumulation_matches_full_batch():
    full_batch_trainer, _ = build_test_trainer(*TINY_SETTINGS, "train.batch_size=50")
    accumulating_trainer, _ = build_test_trainer(
        *TINY_SETTINGS, "train.batch_size=50", worker=Worker(accumulation_steps=3)
    )
    full_batch_trainer.run_remaining_steps()
    accumulating_trainer.run_remaining_steps()
    expected = get_ema_weights(full_batch_trainer)
    torch.testing.assert_close(get_ema_weights(accumulating_trainer), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("network_name", ["mlp", "unet", "dit"])
def test_resume_is_exact_when_latest_snapshot_is_truncated(network_name):
    overrides = [
        *TINY_SETTINGS,
        f"model.net={network_name}",
        "model.width=8",
        "train.steps=15",
        "train.batch_size=8",
        "data.flips=true",
    ]
    trainer, plan = build_test_trainer(*overrides)
    for step in range(1, 16):
        trainer.train_step()
        if step in (3, 6, 10):
            trainer.save_snapshot(plan.store)

    previous_file, latest_file = sorted(Path(plan.store.format_path("partial")).rglob("*.safetensors"))
    latest_file.write_bytes(latest_file.read_bytes()[:-1])
    snapshot_path = find_latest_snapshot(plan.store, trainer.spec)
    assert Path(snapshot_path).name == previous_file.name
    assert plan.store.read_record(snapshot_path)["step"] == 6

    resumed_trainer, _ = build_test_trainer(*overrides)
    resumed_trainer.load_snapshot(plan.store, snapshot_path)
    resumed_trainer.run_remaining_steps()
    assert torch.equal(get_ema_weights(resumed_trainer), get_ema_weights(trainer))
    assert resumed_trainer.get_loss_curve() == trainer.get_loss_curve()


def test_epoch_contains_each_sample_once_and_flips_half():
    # The first column identifies an image, and is zero after a horizontal flip.
    images = np.zeros((400, 1, 2, 5), np.uint8)
    images[:, 0, 0, 0] = np.arange(400) % 200 + 1
    images[:, 0, 1, 0] = np.arange(400) // 200 + 1
    source = write_npz(images, np.arange(400) % 2)
    trainer, plan = build_test_trainer(
        f"data.source={source}", "data.kind=images", "data.flips=true", "train.batch_size=64"
    )

    loader = BatchLoader(trainer.spec, plan.dataset, torch.device("cpu"))
    epoch_images = plan.dataset.info.decode(torch.cat([loader.get_batch(step).clean for step in range(5)]))

    assert len(epoch_images.sum(3).unique(dim=0)) == len(plan.dataset.train) == 320
    assert float((epoch_images[:, 0, 0, 0] == 0).double().mean()) == pytest.approx(0.5, abs=0.1)


def test_excessive_learning_rate_raises_diverged_error():
    trainer, _ = build_test_trainer(*TINY_SETTINGS, "train.lr=1e6")
    with pytest.raises(DivergedError, match=r"1000000.*train\.lr"):
        trainer.run_remaining_steps()


@pytest.mark.parametrize("class_count", [3, 200])
def test_null_label_has_separate_trained_embedding(class_count):
    labels = np.arange(2000) % class_count
    source = write_npz(labels[:, None] + sample_normal(2000, 2).numpy() / 9, labels)
    trainer, _ = build_test_trainer(f"data.source={source}", "train.steps=10", "sweep.p=0.1", "sweep.schedule=linear")
    embeddings = trainer.network.net.conditioning.label.weight
    initial_embeddings = embeddings.detach().clone()

    trainer.run_remaining_steps()

    assert trainer.network.null_label == class_count == len(embeddings) - 1
    assert not torch.equal(embeddings[class_count], initial_embeddings[class_count])


@pytest.mark.slow
def test_muon_reaches_lower_unet_loss_than_adamw():
    final_losses = {}
    for name in ("adamw", "muon"):
        trainer, _ = build_test_trainer(*SMALL_SETTINGS, "model.net=unet", "model.width=16", f"train.optimiser={name}")
        trainer.run_remaining_steps()
        final_losses[name] = sum(loss for _, loss in trainer.get_loss_curve()[-10:])
    assert final_losses["muon"] < final_losses["adamw"]
