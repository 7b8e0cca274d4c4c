"""Tests of `model.dropout`: the distribution of its masks, and their independence of how training is executed."""

from pathlib import Path

import pytest
import torch

from cfg_core.errors import InputError
from cfg_core.models.networks.dropout import SEED_MODULUS, SeededDropout, find_dropout_layers, use_dropout_seeds
from cfg_core.training.ensemble import EnsembleTrainer
from cfg_core.training.trainer import Trainer, find_latest_snapshot
from cfg_core.training.worker import Worker
from tests.support import (
    TINY_SETTINGS,
    build_test_plan,
    build_test_trainer,
    get_first_training_spec,
    prepare_network_data,
    require_executable,
)

NETWORK_NAMES = ["mlp", "unet", "dit", "series"]
DROPOUT_SETTINGS = [
    *TINY_SETTINGS,
    *("model.dropout=0.3", "model.width=8", "train.batch_size=12", "train.steps=6"),
    "train.clip=1000",  # The optimizer clips the stored gradient in place, and the tests compare that gradient.
]


def draw_seeds(sample_count, layer_count=1, seed=0):
    return torch.randint(SEED_MODULUS, (sample_count, layer_count), generator=torch.Generator().manual_seed(seed))


def build_perturbed_trainer(spec, dataset, worker):
    """Return a trainer with nonzero output layers, so that dropout affects the gradient of the first step."""
    trainer = Trainer(spec, dataset, worker)
    weights = trainer.optimizer.weights
    weights.add_(0.1 * torch.randn(weights.shape, generator=torch.Generator().manual_seed(0)))
    return trainer


def compute_first_gradient(spec, dataset, worker):
    trainer = build_perturbed_trainer(spec, dataset, worker)
    trainer.train_step()
    return trainer.optimizer.gradient_and_loss.clone()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_are_independent_bernoulli_draws(p):
    layer = SeededDropout(p)
    sample_count, element_count = 4000, 256
    with use_dropout_seeds([layer], draw_seeds(sample_count)):
        output = layer(torch.ones(sample_count, element_count))
    is_dropped = (output == 0).double()

    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert is_dropped.mean() == pytest.approx(p, abs=0.002)
    # The number of dropped elements of a sample is binomial, and no two elements are correlated.
    assert is_dropped.sum(1).var() == pytest.approx(element_count * p * (1 - p), rel=0.1)
    correlations = is_dropped.T.corrcoef().triu(1)
    assert correlations.abs().max() < 5.5 / sample_count**0.5


def test_masks_do_not_depend_on_memory_format():
    layer = SeededDropout(0.5)
    x = torch.ones(3, 4, 5, 6)
    with use_dropout_seeds([layer], draw_seeds(3)):
        expected = layer(x)
        actual = layer(x.contiguous(memory_format=torch.channels_last))
    assert torch.equal(actual, expected)
    assert actual.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
def test_gradient_does_not_depend_on_sharding_or_global_generator(network_name, monkeypatch):
    monkeypatch.setattr("torch.distributed.all_reduce", lambda tensor: None)
    plan = build_test_plan(*DROPOUT_SETTINGS, f"model.net={network_name}", *prepare_network_data(network_name))
    spec = get_first_training_spec(plan)
    random_state = torch.get_rng_state()

    expected = compute_first_gradient(spec, plan.dataset, Worker())
    workers = [Worker(rank=rank, world_size=2, accumulation_steps=3) for rank in range(2)]
    sharded = sum(compute_first_gradient(spec, plan.dataset, worker) for worker in workers)
    without_dropout = compute_first_gradient(spec.replace_fields(dropout=0.0), plan.dataset, Worker())

    assert (sharded - expected).norm() < 1e-5 * expected.norm()
    assert (without_dropout - expected).norm() > 1e-3 * expected.norm()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
def test_dropout_is_inactive_in_eval_mode_and_adds_no_checkpoint_keys(network_name):
    plan = build_test_plan(*DROPOUT_SETTINGS, f"model.net={network_name}", *prepare_network_data(network_name))
    spec = get_first_training_spec(plan)
    network = build_perturbed_trainer(spec, plan.dataset, Worker()).network.eval()
    plain_network = spec.replace_fields(dropout=0.0).build_seeded_network()
    plain_network.load_state_dict(network.state_dict())

    inputs = spec.build_test_inputs(4)
    assert find_dropout_layers(network)
    assert not find_dropout_layers(plain_network)
    assert torch.equal(network(*inputs), plain_network(*inputs))


def test_resumed_training_is_bitwise_identical_and_masks_change_with_step():
    uninterrupted, plan = build_test_trainer(*DROPOUT_SETTINGS)
    first_seeds = uninterrupted.get_dropout_seeds()
    for _ in range(3):
        uninterrupted.train_step()
    uninterrupted.save_snapshot(plan.store)
    assert (uninterrupted.get_dropout_seeds() != first_seeds).all()
    uninterrupted.run_remaining_steps()

    resumed = Trainer(uninterrupted.spec, plan.dataset, Worker())
    resumed.load_snapshot(plan.store, find_latest_snapshot(plan.store, resumed.spec))
    resumed.run_remaining_steps()
    assert torch.equal(resumed.optimizer.weights, uninterrupted.optimizer.weights)


@pytest.mark.parametrize("network_name", ["mlp", "series"])
def test_ensemble_members_get_masks_of_individual_training(network_name):
    plan = build_test_plan(*DROPOUT_SETTINGS, f"model.net={network_name}", *prepare_network_data(network_name))
    specs = [get_first_training_spec(plan).replace_fields(seed=seed) for seed in range(3)]
    members = [build_perturbed_trainer(spec, plan.dataset, Worker()) for spec in specs]
    EnsembleTrainer(members).train_step()

    for member in members:
        expected = compute_first_gradient(member.spec, plan.dataset, Worker())
        assert (member.optimizer.gradient_and_loss - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.slow
def test_compiled_network_has_eager_masks_and_is_compiled_once():
    require_executable("g++")
    plan = build_test_plan(*DROPOUT_SETTINGS, "model.depth=2")
    spec = get_first_training_spec(plan)
    eager = build_perturbed_trainer(spec, plan.dataset, Worker())
    compiled = build_perturbed_trainer(spec, plan.dataset, Worker())
    compiled.network.use_compiler(pytest.fail)

    for stance in ("default", "fail_on_recompile"):
        eager.train_step()
        with torch.compiler.set_stance(stance):
            compiled.train_step()
        expected = eager.optimizer.gradient_and_loss
        assert (compiled.optimizer.gradient_and_loss - expected).norm() < 1e-3 * expected.norm()


def test_only_nonzero_dropout_changes_key():
    settings = [[], ["model.dropout=0"], ["model.dropout=0.1"]]
    keys = [get_first_training_spec(build_test_plan(*TINY_SETTINGS, *setting)).key for setting in settings]
    assert keys[0] == keys[1] != keys[2]

    plan = build_test_plan(*TINY_SETTINGS, "sweep.model.dropout=[0,0.1]")
    assert list(plan.trials) == keys[1:]


@pytest.mark.parametrize("value", ["1", "-0.1", "true"])
def test_invalid_dropout_is_rejected(value):
    with pytest.raises(InputError, match=r"model\.dropout"):
        build_test_plan(f"model.dropout={value}")


def test_custom_factory_must_accept_dropout():
    Path("nets.py").write_text(
        "from cfg_core.models.networks.mlp import MLP\n"
        "def build_plain(shape, classes): return MLP(shape, classes, 8, 1)\n"
        "def build_with_dropout(shape, classes, dropout): return MLP(shape, classes, 8, 1, dropout=dropout)\n"
    )
    with pytest.raises(InputError, match=r"model\.dropout=0\.3"):
        build_test_plan(*DROPOUT_SETTINGS, "model.net=nets.py:build_plain")

    spec = get_first_training_spec(build_test_plan(*DROPOUT_SETTINGS, "model.net=nets.py:build_with_dropout"))
    assert [layer.p for layer in find_dropout_layers(spec.build_network())] == [0.3]

    settings = [*DROPOUT_SETTINGS, "model.net=nets.py:build_plain"]
    assert get_first_training_spec(build_test_plan(*settings, "model.dropout=null")).dropout is None


@pytest.mark.parametrize(("setting", "expected"), [("model.dropout=null", [0.2]), ("model.dropout=0", [])])
def test_zero_dropout_overrides_default_of_custom_factory(setting, expected):
    Path("nets.py").write_text(
        "from cfg_core.models.networks.mlp import MLP\n"
        "def build_network(shape, classes, dropout=0.2): return MLP(shape, classes, 8, 1, dropout=dropout)\n"
    )
    spec = get_first_training_spec(build_test_plan(*TINY_SETTINGS, "model.net=nets.py:build_network", setting))
    assert [layer.p for layer in find_dropout_layers(spec.build_network())] == expected
