"""Training on several conditions, of every kind and with every built-in network."""

import numpy as np
import pytest
import torch

from cfg_core.data.config import DataConfig
from cfg_core.data.loading import load_dataset
from cfg_core.models.conditions import bind_rows, get_input_shape, unpack_tensors
from cfg_core.models.specs import FlowSpec
from cfg_core.storage.store import Store
from cfg_core.training.batches import BatchLoader
from cfg_core.training.ensemble import EnsembleTrainer, can_share_ensemble
from cfg_core.training.trainer import Trainer, find_latest_snapshot
from cfg_core.training.worker import Worker

SAMPLE_COUNT = 60
LATER_P = {"label": 0.3, "pose": 0.3}


def create_dataset(directory, samples):
    """Load `samples` with an image, a class and a vector condition. The image is the sample if that is one."""
    rng = np.random.default_rng(0)
    images = samples if samples.ndim == 4 else rng.integers(0, 256, (SAMPLE_COUNT, 3, 10, 10), np.uint8)
    pose = rng.normal(size=(SAMPLE_COUNT, 2)).astype(np.float32)
    np.savez(directory / "data.npz", x=samples, y=np.arange(SAMPLE_COUNT) % 3, view=images, pose=pose)
    kind = "images" if samples.ndim == 4 else "values"
    config = DataConfig(source=str(directory / "data.npz"), kind=kind, conditions=["view", "label", "pose"])
    return load_dataset(config, True, False)[0]


@pytest.fixture
def images(tmp_path):
    return create_dataset(tmp_path, np.random.default_rng(1).integers(0, 256, (SAMPLE_COUNT, 1, 8, 8), np.uint8))


@pytest.fixture
def series(tmp_path):
    return create_dataset(tmp_path, np.random.default_rng(1).normal(size=(SAMPLE_COUNT, 2, 12)).astype(np.float32))


def build_spec(dataset, **fields):
    defaults = {"net": "mlp", "width": 8, "depth": 1, "predicts": "velocity", "schedule": "linear", "flips": False}
    training = {"steps": 6, "batch_size": 12, "lr": 0.01, "p": 0.3, "later_p": LATER_P}
    return FlowSpec(data=dataset.info, **defaults | training | fields)


@pytest.mark.parametrize(
    ("net", "data"), [("mlp", "images"), ("unet", "images"), ("dit", "images"), ("series", "series"), ("mlp", "series")]
)
def test_velocity_depends_on_exactly_the_conditions_that_are_kept(request, net, data):
    dataset = request.getfixturevalue(data)
    trainer = Trainer(build_spec(dataset, net=net), dataset, Worker())
    trainer.run_remaining_steps()
    indices = np.array([np.argmax(dataset.train.labels == label) for label in (0, 1)])
    flow, labels = bind_rows(trainer.network.eval(), dataset, dataset.train, indices)
    x = torch.ones(2, *flow.shape)

    def measure_difference(dropped):
        velocities = flow.velocity(x, torch.tensor([0.5]), flow.drop_conditions(labels, dropped.expand(2, -1)))
        return (velocities[0] - velocities[1]).abs().max().item()

    assert measure_difference(torch.ones(3, dtype=torch.bool)) < 1e-6
    assert min(map(measure_difference, ~torch.eye(3, dtype=torch.bool))) > 1e-5


def test_image_condition_is_flipped_with_its_sample(images):
    batch = BatchLoader(build_spec(images, flips=True), images, torch.device("cpu")).get_batch(0)
    unflipped_batch = BatchLoader(build_spec(images), images, torch.device("cpu")).get_batch(0)
    views, *_ = unpack_tensors(batch.labels, [get_input_shape(condition) for condition in images.info.conditions])

    assert not torch.equal(batch.clean, unflipped_batch.clean)
    assert torch.equal(views, batch.clean)


def test_resuming_accumulation_and_ensembles_give_the_same_weights(images, tmp_path):
    spec = build_spec(images)
    expected = Trainer(spec, images, Worker())
    expected.run_remaining_steps()

    store = Store(str(tmp_path / "out"))
    interrupted = Trainer(spec, images, Worker())
    interrupted.train_step()
    interrupted.save_snapshot(store)
    resumed = Trainer(spec, images, Worker())
    resumed.load_snapshot(store, find_latest_snapshot(store, spec))
    resumed.run_remaining_steps()
    assert torch.equal(resumed.optimizer.weights, expected.optimizer.weights)

    accumulated = Trainer(spec, images, Worker(accumulation_steps=3))
    accumulated.run_remaining_steps()
    torch.testing.assert_close(accumulated.optimizer.weights, expected.optimizer.weights, atol=1e-3, rtol=0)

    other_spec = build_spec(images, later_p=LATER_P | {"pose": 0.6})
    members = [Trainer(member_spec, images, Worker()) for member_spec in (other_spec, spec)]
    ensemble = EnsembleTrainer(members)
    for _ in range(spec.steps):
        ensemble.train_step()
    assert can_share_ensemble(spec, other_spec, Worker())
    assert other_spec.key != spec.key
    torch.testing.assert_close(members[1].optimizer.weights, expected.optimizer.weights, atol=1e-3, rtol=0)
