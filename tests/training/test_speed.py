"""Tests that bfloat16, thread pools, shared batches and compilation preserve a study's results."""

import copy
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from cfg_core.execution.backends.thread_pool import can_run_in_thread
from cfg_core.execution.runtime_config import should_compile
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.training.worker import Worker
from tests.support import (
    SMALL_SETTINGS,
    TINY_SETTINGS,
    build_reference_mixture,
    build_test_plan,
    build_test_trainer,
    read_results,
    sample_normal,
)


def read_scores(output_directory):
    return read_results(output_directory)[["fid", "accuracy", "passes"]].to_numpy()


@pytest.mark.parametrize("network_name", ["mlp", "unet", "dit"])
def test_bf16_velocity_matches_float32_within_rounding(network_name, set_bf16_support):
    set_bf16_support(True)
    overrides = [f"model.net={network_name}", "model.width=16", "model.depth=1", "train.batch_size=16"]
    trainer, _ = build_test_trainer(*SMALL_SETTINGS, *overrides)
    trainer.run_remaining_steps()
    float32_model = trainer.network.eval()
    bf16_model = copy.deepcopy(float32_model)
    Worker(bf16=True).accelerate_network(bf16_model, trainer.spec)

    batch = trainer.get_batch()
    x = batch.compute_noisy_samples(float32_model.schedule)
    actual = bf16_model.velocity(x, batch.t, batch.labels).detach()
    expected = float32_model.velocity(x, batch.t, batch.labels).detach()

    assert 0 < (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "expected_dtype"),
    [("train.bf16=true", torch.bfloat16), ("train.bf16=false", torch.float32), ("sample.solver=dopri5", torch.float32)],
)
def test_study_samples_in_bf16_unless_disabled_or_solver_is_adaptive(
    cli, override, expected_dtype, set_bf16_support, monkeypatch
):
    sampling_dtypes = set()
    original_velocity = NeuralFlow.conditioned_velocity

    def record_dtype(model, *args):
        if not model.training:
            sampling_dtypes.add(model.compute_dtype)
        return original_velocity(model, *args)

    set_bf16_support(True)
    monkeypatch.setattr(NeuralFlow, "conditioned_velocity", record_dtype)
    # `should_compile` times a forward pass, whose dtype would be recorded too.
    monkeypatch.setattr("cfg_core.execution.backends.local.should_compile", lambda *args, **kwargs: False)
    cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", override)
    assert sampling_dtypes == {expected_dtype}


@pytest.mark.slow
@pytest.mark.parametrize("network_name", ["mlp", "unet"])
def test_thread_pool_matches_single_thread(cli, monkeypatch, network_name):
    overrides = [*TINY_SETTINGS, "sweep.p=[0.1,0.2,0.3]", f"model.net={network_name}"]
    cli("sweep", *overrides, "train.cpus=1", "out=serial")
    threads = set()
    original_load = TaskContext._load_network

    def record_thread(*args, **kwargs):
        threads.add(threading.current_thread())
        return original_load(*args, **kwargs)

    monkeypatch.setattr(TaskContext, "_load_network", record_thread)
    cli("sweep", *overrides, "train.cpus=3", "out=parallel")

    assert len(threads - {threading.main_thread()}) > 1
    assert read_scores("parallel") == pytest.approx(read_scores("serial"), rel=1e-4)


@pytest.mark.parametrize(
    ("override", "expected"), [("sweep.seeds=2", True), ("sweep.seeds=1", False), ("model.width=1024", False)]
)
def test_only_small_unets_of_several_seeds_train_in_threads(override, expected):
    plan = build_test_plan("model.net=unet", override)

    task = plan.scheduler.get_unfinished_tasks(TrainModel)[0]

    assert can_run_in_thread(task, plan.config) == expected


@pytest.mark.parametrize(("network_name", "expected"), [("unet", True), ("mlp", False)])
def test_long_training_enables_compilation_except_for_ensembles(monkeypatch, network_name, expected):
    monkeypatch.setattr("cfg_core.execution.runtime_config.measure_forward_pass_seconds", lambda spec, worker: 1e-4)
    plan = build_test_plan(f"model.net={network_name}", "train.steps=100000", "sample.count=100")

    assert should_compile(plan.config, plan.scheduler, worker_count=2, on_gpus=False) == expected


def test_compile_decision_excludes_time_in_which_thread_is_blocked(monkeypatch):
    plan = build_test_plan("model.net=unet", "train.steps=10000", "sample.count=100")
    monkeypatch.setattr("cfg_core.execution.timing._MIN_MEASUREMENT_SECONDS", 0)
    network = SimpleNamespace(batch_rows=1, conditioned_velocity=lambda *inputs: time.sleep(0.05))
    monkeypatch.setattr("cfg_core.execution.timing._build_network", lambda *args, **kwargs: network)

    # The cost of 50 ms for each forward pass would far exceed the threshold.
    assert not should_compile(plan.config, plan.scheduler, worker_count=1000, on_gpus=False)


def test_keyboard_interrupt_stops_pool_threads(cli, monkeypatch):
    initial_threads = set(threading.enumerate())

    def interrupt_during_training(*args):
        if any(thread.name.startswith("ThreadPoolExecutor") for thread in set(threading.enumerate()) - initial_threads):
            raise KeyboardInterrupt

    monkeypatch.setattr("cfg_core.study.progress.ProgressDisplay.refresh", interrupt_during_training)
    cli("train", *TINY_SETTINGS, "train.steps=100000000", "train.cpus=2", "out=out", status=130)
    assert threading.active_count() <= len(initial_threads)


@pytest.mark.slow
def test_each_model_is_loaded_once_for_all_weights(cli, monkeypatch):
    loaded_sources = []
    original_load = TaskContext._load_network

    def record_source(context, source):
        if source:
            loaded_sources.append(source)
        return original_load(context, source)

    monkeypatch.setattr(TaskContext, "_load_network", record_source)
    cli("sweep", *TINY_SETTINGS, "sweep.seeds=7", "score.confirm=false")
    assert len(loaded_sources) == len(set(loaded_sources)) == 7


@pytest.mark.slow
@pytest.mark.parametrize("sampler_override", ["sample.guidance=[cfg,apg,classifier]", "sample.solver=sde"])
def test_shared_batches_match_separate_batches(cli, monkeypatch, sampler_override):
    overrides = [*TINY_SETTINGS, "sweep.seeds=1", "sample.w=[0,1,1.5,2,3]", "train.bf16=false", sampler_override]
    cli("sweep", *overrides, "out=separate")
    batch_sizes = []
    original_velocity = NeuralFlow.velocity

    def record_batch_size(model, x, t, y):
        batch_sizes.append(len(x))
        return original_velocity(model, x, t, y)

    monkeypatch.setattr(Worker, "shares_batches", True)
    monkeypatch.setattr(NeuralFlow, "velocity", record_batch_size)
    cli("sweep", *overrides, "out=shared")

    assert max(batch_sizes) == 2 * 3 * 60  # Two branches, three weights above 1, and 60 samples.
    assert read_scores("shared") == pytest.approx(read_scores("separate"), rel=1e-3)


@pytest.mark.slow
def test_compile_failure_is_reported_and_study_completes(cli, monkeypatch):
    error_message = "no kernel for this GPU"

    def raise_compile_error(*inputs):
        raise RuntimeError(error_message)

    cli("sweep", *TINY_SETTINGS, "train.bf16=false", "out=eager")
    monkeypatch.setattr("cfg_core.execution.backends.local.should_compile", lambda *args, **kwargs: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: raise_compile_error)

    assert error_message in cli("sweep", *TINY_SETTINGS, "train.bf16=false", "out=fallback")
    assert read_scores("fallback") == pytest.approx(read_scores("eager"), rel=1e-3)


def test_multi_weight_batch_matches_separate_batches():
    sampler = Sampler(guidance="apg", solver="sde", steps=3)
    weights = [1.5, 3.0]
    requests = [
        SamplingRequest(build_reference_mixture(), torch.tensor([0, 1, 2]), w, noise=sample_normal(3, 2))
        for w in weights
    ]

    actual = sampler.sample_at_weights(requests[0], range(3), weights).samples

    expected = torch.cat([next(sampler.iter_batches(request)).samples for request in requests])
    torch.testing.assert_close(actual, expected)
