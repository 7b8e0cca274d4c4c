"""Tests of GPU behavior that run without a GPU.

Like a GPU, torch's meta device rejects operands that are on the CPU. It also cannot copy values to the host, so any
host-device synchronization raises an error.
"""

import gc
import runpy
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.capacity import Capacity
from cfg_core.execution.runtime_config import should_compile
from cfg_core.flow.loss import TrainingBatch
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.registry import GUIDANCE, NETS, SOLVERS
from cfg_core.training.batches import BatchLoader
from cfg_core.training.ensemble import EnsembleTrainer
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker
from cfg_core.utils.acceleration import configure_device
from cfg_core.utils.matmul import use_matmul_precision
from tests.models.external.factories import write_gaussian_model
from tests.support import TINY_SETTINGS, build_test_plan, build_test_trainer, prepare_network_data

META = torch.device("meta")


class MetaBatchLoader(BatchLoader):
    """Draws batches on the CPU and moves them to the meta device, which has no random generator."""

    def __init__(self, spec, dataset, device):
        super().__init__(spec, dataset, torch.device("cpu"))

    def get_batch(self, step):
        return TrainingBatch._make(tensor.to(META) for tensor in super().get_batch(step))


class ConversionRecorder(TorchDispatchMode):
    """Records the operations that copy a feature map, or pass it to torch's group norm, which converts it on CUDA."""

    def __init__(self):
        super().__init__()
        self.operation_names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_conversion = function.__name__.startswith(("_to_copy", "clone", "native_group_norm"))
        if is_conversion and args[0].ndim == 4 and args[0].shape[2] > 3:
            self.operation_names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=NETS)
def classifier_guidance_plan(request):
    """A plan that trains a built-in network of depth 1 and a guiding classifier."""
    return build_test_plan(
        *prepare_network_data(request.param),
        f"model.net={request.param}",
        "model.depth=1",
        "sample.guidance=classifier",
    )


@pytest.mark.parametrize("optimizer_name", ["adamw", "muon"])
def test_training_step_does_not_synchronize_with_device(classifier_guidance_plan, optimizer_name, monkeypatch):
    monkeypatch.setattr("cfg_core.training.trainer.BatchLoader", MetaBatchLoader)
    task = classifier_guidance_plan.evaluations[-1].task
    dataset = classifier_guidance_plan.dataset
    flow_trainer = Trainer(task.model.replace_fields(optimiser=optimizer_name), dataset, Worker(META))
    classifier_trainer = Trainer(task.guide.replace_fields(optimiser=optimizer_name), dataset, Worker(META))

    flow_trainer.train_step()
    classifier_trainer.train_step()
    if task.model.net == "mlp":
        EnsembleTrainer([flow_trainer]).train_step()

    for trainer in (flow_trainer, classifier_trainer):
        assert trainer.step > 0
        assert all(tensor.is_meta for tensor in trainer.optimizer.state.values())


def test_sampling_does_not_synchronize_with_device(classifier_guidance_plan):
    task = classifier_guidance_plan.evaluations[-1].task
    model = task.model.build_network().to(META)
    classifier = task.guide.build_network().to(META)

    # Guidance methods and solvers are independent of the network, so all of them are tested with the fastest one.
    sampler_cases = [("cfg", "euler"), ("classifier", "euler")]
    if task.model.net == "mlp":
        sampler_cases = [(guidance, "euler") for guidance in GUIDANCE]
        sampler_cases += [("cfg", solver) for solver in SOLVERS if not SOLVERS[solver].adaptive]

    for guidance, solver in sampler_cases:
        sampler = Sampler(guidance=guidance, solver=solver, steps=1, grid="cosine")
        w = 2 if sampler.guidance.has_weight else 1
        request = SamplingRequest(model, torch.arange(2), w, weak=model, classifier=classifier)
        assert next(sampler.iter_batches(request)).samples.is_meta
    assert sampler.sample_at_weights(request, range(2), [2, 3]).samples.is_meta


def test_external_gaussian_mixture_runs_on_input_device():
    write_gaussian_model()
    velocity_function = runpy.run_path("gaussian_model.py")["load"]()
    with META:
        assert velocity_function(torch.zeros(2, 1, 8, 8), torch.zeros(2), torch.arange(2)).is_meta


def test_unusable_gpu_is_not_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Capacity.from_local_machine().max_resources.gpus == 0

    # A cluster may count that GPU regardless, and assign it to a worker.
    with use_matmul_precision("highest"), pytest.raises(InputError, match=r"train\.gpus=0"):
        configure_device(1, torch.device("cuda"))


def test_trainer_is_freed_without_garbage_collection():
    trainer, _ = build_test_trainer(*TINY_SETTINGS)
    trainer.run_remaining_steps()
    references = [weakref.ref(owner) for owner in (trainer, trainer.optimizer, trainer.network, trainer._batch_loader)]

    gc.disable()
    try:
        del trainer
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_unet_group_norm_preserves_channels_last_and_bf16():
    with META:
        network = NETS["unet"]((3, 32, 32), classes=10, width=32, depth=1).bfloat16()
    norm_layers = [module for module in network.modules() if isinstance(module, torch.nn.GroupNorm)]
    recorder = ConversionRecorder()

    for layer in norm_layers:
        shape = (2, layer.num_channels, 8, 8)
        x = torch.empty(shape, dtype=torch.bfloat16, device=META, memory_format=torch.channels_last)
        with recorder:
            output = layer(x)
        assert output.dtype == torch.bfloat16
        assert output.is_contiguous(memory_format=torch.channels_last)
    assert recorder.operation_names == []


@pytest.mark.parametrize(("overrides", "expected"), [([], False), (["train.steps=5000", "train.batch_size=256"], True)])
def test_gpu_compiles_only_long_workloads(overrides, expected):
    plan = build_test_plan("sweep.seeds=2", *overrides)
    assert should_compile(plan.config, plan.scheduler, 1, on_gpus=True) == expected


def test_sample_command_halves_batch_size_on_out_of_memory(cli, finished_study, monkeypatch):
    cli("sample", finished_study, "--out", "expected.npz")
    max_batch_size = 25
    failed_batch_sizes = []
    original_velocity = NeuralFlow.velocity

    def compute_with_limited_memory(model, x, t, y):
        if len(x) > max_batch_size:
            failed_batch_sizes.append(len(x))
            raise torch.OutOfMemoryError
        return original_velocity(model, x, t, y)

    # Only a GPU raises this error, and its batches never run in threads.
    monkeypatch.setattr("cfg_core.flow.sampling.Sampler._can_run_in_threads", lambda sampler, request: False)
    monkeypatch.setattr(NeuralFlow, "velocity", compute_with_limited_memory)
    cli("sample", finished_study, "--out", "actual.npz")

    assert len(failed_batch_sizes) in (2, 3)
    assert np.abs(np.load("actual.npz")["x"].astype(int) - np.load("expected.npz")["x"]).max() <= 1
