"""Sampling outside a study: concurrent batches, the caller's settings, and the precision."""

import threading

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.flow.batch_runner import is_stateless_network, iter_concurrent_batches
from cfg_core.models.students import copy_as_student

LABELS = torch.arange(100) % 10


@pytest.fixture
def _two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("_two_threads")
def test_batches_overlap_and_arrive_in_order_with_caller_thread_count():
    barrier = threading.Barrier(2, timeout=60)

    def sample_batch(start, batch_size):
        barrier.wait()
        assert torch.get_num_threads() == 1
        return torch.arange(start, min(start + batch_size, 119))

    batches = []
    for batch in iter_concurrent_batches(sample_batch, 119, 3):
        assert torch.get_num_threads() == 2
        batches.append(batch)
    assert torch.cat(batches).tolist() == list(range(119))


@pytest.mark.usefixtures("_two_threads")
def test_batch_error_propagates_and_restores_thread_count():
    with pytest.raises(ZeroDivisionError):
        list(iter_concurrent_batches(lambda start, batch_size: 1 / 0, 10, 1))
    assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("_two_threads")
def test_concurrent_samples_equal_sequential_samples(finished_study):
    model = cfg_core.load(finished_study)
    options = {"w": 2.0, "steps": 2, "batch_size": 16}
    samples = cfg_core.sample(model, LABELS, **options)
    torch.set_num_threads(1)
    assert torch.equal(samples, cfg_core.sample(model, LABELS, **options))


@pytest.mark.usefixtures("_two_threads")
def test_user_code_runs_in_calling_thread(finished_study):
    model = cfg_core.load(finished_study)
    thread_ids = set()

    def compute_velocity(x, t, y):
        thread_ids.add(threading.get_ident())
        return model(x, t, y)

    cfg_core.sample(compute_velocity, LABELS, steps=1, batch_size=16, shape=model.shape)
    assert thread_ids == {threading.get_ident()}


def test_student_and_training_network_are_not_stateless(finished_study):
    model = cfg_core.load(finished_study)
    assert is_stateless_network(model.net)
    assert not is_stateless_network(copy_as_student(model, (1.0, 2.0)).eval().net)
    assert not is_stateless_network(model.train().net)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_bf16_is_opt_in_and_requires_hardware(cli, finished_study, monkeypatch, has_bf16):
    monkeypatch.setattr("cfg_core.training.worker.has_bf16", lambda device: has_bf16)
    expected_dtype = torch.bfloat16 if has_bf16 else torch.float32
    assert cfg_core.load(finished_study).compute_dtype == torch.float32
    assert cfg_core.load(finished_study, bf16=True).compute_dtype == expected_dtype

    results = cfg_core.open(finished_study)
    samples = results.sample([3] * 20, bf16=True)
    difference = (samples.float() - results.sample([3] * 20)).abs()
    assert difference.any() == has_bf16
    assert difference.mean() < 1

    cli("sample", finished_study, "--label", 3, "--count", 20, "--bf16", "--out", "samples.npz")
    assert np.array_equal(np.load("samples.npz")["x"].ravel(), samples.numpy().ravel())
