"""GPU results, compared with CPU results and with repeated GPU runs."""

import copy
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import cfg_core
from cfg_core.evaluation.copying import TrainingSet
from cfg_core.evaluation.evaluators.condition_evaluator import train_evaluator
from cfg_core.evaluation.features import extract_features
from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.pairwise import FeatureSet, compare_feature_sets
from cfg_core.flow.loss import TrainingBatch
from cfg_core.registry import GUIDANCE, NETS, SOLVERS
from cfg_core.storage.store import Store
from cfg_core.training.batches import BatchLoader
from cfg_core.training.trainer import Trainer, find_latest_snapshot
from cfg_core.training.worker import Worker
from cfg_core.utils.acceleration import configure_device, retry_on_oom
from tests.support import (
    SMALL_SETTINGS,
    TINY_SETTINGS,
    build_split,
    build_test_plan,
    build_test_trainer,
    get_ema_weights,
    prepare_network_data,
    read_results,
    sample_normal,
    write_blobs,
)

# With CFG_CORE_TEST_DEVICE=cpu, the tests that do not require CUDA run on the CPU as a dry run.
DEVICE = torch.device(os.environ.get("CFG_CORE_TEST_DEVICE", "cuda"))
HAS_EXPLICIT_DEVICE = "CFG_CORE_TEST_DEVICE" in os.environ
# A loose bound on the relative error that the 8 significant bits of bfloat16 cause in a small network.
BF16_TOLERANCE = 0.03

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU and -m gpu")
pytestmark = [pytest.mark.gpu] if HAS_EXPLICIT_DEVICE else [pytest.mark.gpu, requires_cuda]


@pytest.fixture(autouse=True)
def _worker_device_settings():
    configure_device(1, DEVICE)


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


def build_small_network_overrides(net):
    return [*SMALL_SETTINGS, *prepare_network_data(net), f"model.net={net}", "model.depth=1", "model.width=32"]


@contextmanager
def forbid_cuda_synchronization():
    """Make every operation that synchronizes the host with the GPU raise an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("net", NETS)
def test_training_resumes_from_snapshot_and_matches_cpu(net, monkeypatch):
    overrides = [*build_small_network_overrides(net), "train.steps=30", "train.batch_size=101", "train.lr=3e-4"]
    worker = Worker(DEVICE, accumulation_steps=2, bf16=True)
    trainer, plan = build_test_trainer(*overrides, worker=worker)
    initial_weights = get_ema_weights(trainer)
    for _ in range(10):
        trainer.train_step()
    trainer.save_snapshot(plan.store)
    trainer.run_remaining_steps()
    update = get_ema_weights(trainer) - initial_weights

    # The result is not bitwise identical, since the order of a GPU's summations is not deterministic.
    resumed_trainer, _ = build_test_trainer(*overrides, worker=worker)
    resumed_trainer.load_snapshot(plan.store, find_latest_snapshot(plan.store, trainer.spec))
    resumed_trainer.run_remaining_steps()
    assert compute_relative_error(get_ema_weights(resumed_trainer) - initial_weights, update) < BF16_TOLERANCE

    # The CPU trainer receives the GPU's batches, since the two devices have different random number generators.
    cpu_trainer, _ = build_test_trainer(*overrides)
    batch_loader = BatchLoader(trainer.spec, plan.dataset, DEVICE)

    def get_batch_on_cpu(step):
        return TrainingBatch._make(tensor.cpu() for tensor in batch_loader.get_batch(step))

    monkeypatch.setattr(cpu_trainer._batch_loader, "get_batch", get_batch_on_cpu)
    cpu_trainer.run_remaining_steps()
    assert compute_relative_error(update, get_ema_weights(cpu_trainer) - initial_weights.cpu()) < 0.1


@requires_cuda
@pytest.mark.parametrize("is_preloaded", [True, False])
@pytest.mark.parametrize("data_kind", ["images", "vectors"])
def test_training_step_does_not_synchronize(data_kind, is_preloaded, monkeypatch):
    monkeypatch.setattr("cfg_core.training.batches._MAX_PRELOAD_MEMORY_FRACTION", 0.125 if is_preloaded else 0.0)
    data_override = "data.flips=true" if data_kind == "images" else f"data.source={write_blobs()}"
    worker = Worker(DEVICE, bf16=True)
    trainer, _ = build_test_trainer(*SMALL_SETTINGS, data_override, "train.optimiser=muon", worker=worker)

    trainer.train_step()
    with forbid_cuda_synchronization():
        for _ in range(59):  # These steps span several epochs.
            trainer.train_step()

    losses = [loss for _, loss in trainer.get_loss_curve()]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("net", NETS)
def test_every_guidance_method_and_solver_matches_cpu(net):
    plan = build_test_plan(*build_small_network_overrides(net), "sample.guidance=classifier")
    task = plan.evaluations[-1].task
    cpu_networks = []
    for spec in (task.model, task.guide):
        trainer = Trainer(spec, plan.dataset, Worker(DEVICE))
        trainer.run_remaining_steps()
        cpu_networks.append(copy.deepcopy(trainer.network).cpu().eval().requires_grad_(False))
    gpu_networks = [copy.deepcopy(network).to(DEVICE) for network in cpu_networks]
    Worker(DEVICE, bf16=True).accelerate_network(gpu_networks[0], task.model)

    def generate_samples(networks, guidance, solver):
        model, classifier = networks
        w = 2 if GUIDANCE.build(guidance).has_weight else 1
        options = {"guidance": guidance, "solver": solver, "steps": 4, "grid": "cosine", "batch_size": 7}
        return cfg_core.sample(model, range(10), w, weak=model, classifier=classifier, **options)

    cases = [(guidance, "euler") for guidance in GUIDANCE]
    cases += [("cfg", solver) for solver in SOLVERS if solver != "dopri5"]
    for guidance, solver in cases:
        actual = generate_samples(gpu_networks, guidance, solver)
        expected = generate_samples(cpu_networks, guidance, solver)
        assert compute_relative_error(actual, expected) < BF16_TOLERANCE, (guidance, solver)


def test_evaluator_training_is_reproducible():
    plan = build_test_plan(*SMALL_SETTINGS)
    spec = plan.evaluation_spec.judge

    stores = [Store("first"), Store("second")]
    for store in stores:
        train_evaluator(spec, plan.dataset, store, DEVICE)

    torch.testing.assert_close(*(store.read_tensors(spec.file) for store in stores), atol=0, rtol=0)


def test_feature_metrics_match_cpu():
    real = sample_normal(3000, 64).float() + 3
    generated = 1.1 * sample_normal(2500, 64, seed=1).float() + 3
    labels = torch.arange(2500) % 5

    expected_scores = cfg_core.compare_features(real, generated)
    assert cfg_core.compare_features(real.to(DEVICE), generated.to(DEVICE)) == pytest.approx(expected_scores)

    actual = Gaussian.fit([real.to(DEVICE)]).estimate_distance(generated.to(DEVICE), labels.to(DEVICE))
    expected = Gaussian.fit([real]).estimate_distance(generated, labels)
    assert compute_relative_error(actual.influence, expected.influence) < 0.01
    assert actual.second_order == pytest.approx(expected.second_order, rel=0.01)


@requires_cuda
def test_nearest_neighbour_distances_match_cpu():
    images = (40 * sample_normal(2000, 1, 14, 14) + 128).clamp(0, 255).byte()
    training_set = TrainingSet(build_split(torch.cat([images[100:], images[100:1000]])), flips=True)

    held_out_distances = training_set.measure_distances(images[:100].to(DEVICE))
    copy_distances = training_set.measure_distances(images[100:200].to(DEVICE), held_out_distances)

    torch.testing.assert_close(held_out_distances, training_set.measure_distances(images[:100]), rtol=1e-4, atol=0)
    assert copy_distances[:, 0].max() < 0.01


def test_stratified_kid_matches_cpu():
    strata = (torch.arange(3000) % 7, torch.arange(2500) % 2000)
    real, generated = (sample_normal(len(labels), 64).float() + labels[:, None] % 7 for labels in strata)

    def compute_scores(device):
        real_set = FeatureSet.from_features(real.to(device))
        generated_set = FeatureSet.from_features(generated.to(device))
        return compare_feature_sets(real_set, generated_set, strata=strata)

    assert compute_scores(DEVICE) == pytest.approx(compute_scores("cpu"))


def test_feature_extraction_keeps_float32_precision():
    layers = [torch.nn.Conv2d(64, 64, 3), torch.nn.Flatten(), torch.nn.Linear(64 * 14 * 14, 256)]
    network = torch.nn.Sequential(*layers).requires_grad_(False)
    images = sample_normal(64, 64, 16, 16).float()
    expected = network(images)

    network.to(DEVICE)
    features, _ = extract_features(lambda batch: (network(batch), None), images, 8, DEVICE)

    assert compute_relative_error(features, expected) < 1e-5  # The error of TF32 is about 4e-4.


@requires_cuda
def test_batch_size_is_halved_until_it_fits_in_memory():
    memory_gibibytes = 1 + torch.cuda.mem_get_info()[1] // 2**30

    def allocate_gibibytes(count):
        return len(torch.empty(count, 2**28, device=DEVICE))

    assert 1 <= retry_on_oom(allocate_gibibytes, 3 * memory_gibibytes) < memory_gibibytes
    torch.cuda.empty_cache()


def test_compiled_training_matches_eager_training():
    overrides = [*TINY_SETTINGS, "train.steps=30"]
    compiled_trainer, _ = build_test_trainer(*overrides, worker=Worker(DEVICE, bf16=True))
    eager_trainer, _ = build_test_trainer(*overrides, worker=Worker(DEVICE, bf16=True))
    compiled_trainer.network.use_compiler(pytest.fail)
    initial_weights = get_ema_weights(compiled_trainer)

    compiled_trainer.run_remaining_steps()
    eager_trainer.run_remaining_steps()

    compiled_update = get_ema_weights(compiled_trainer) - initial_weights
    eager_update = get_ema_weights(eager_trainer) - initial_weights
    assert compute_relative_error(compiled_update, eager_update) < 0.1


def test_study_with_many_models_and_adaptive_solver_matches_cpu(cli):
    overrides = ["sweep.seeds=7", "sample.w=[1,2,3]", "sample.solver=[euler,dopri5]", "score.confirm=false"]
    overrides.append("score.features=raw")  # Each device trains another evaluator, with other features.
    gpu_count = 1 if DEVICE.type == "cuda" else 0
    cli("train", *TINY_SETTINGS, *overrides, f"train.gpus={gpu_count}", "out=gpu")
    shutil.copytree("gpu", "cpu")

    cli("evaluate", "gpu")
    cli("evaluate", "cpu", "train.gpus=0", "train.bf16=false")

    expected_fids = read_results("cpu").fid.to_numpy()
    assert read_results("gpu").fid.to_numpy() == pytest.approx(expected_fids, rel=BF16_TOLERANCE)


def test_student_of_two_conditions_with_dropout_matches_cpu(cli):
    overrides = ["data.conditions=[label, {name: low, downsample: 2}]", "model.dropout=0.1", "train.steps=150"]
    overrides += ["sweep.seeds=1", "sample.w=[1,2]", "sample.w.low=1.5", "score.at_most=null"]
    overrides += ["distill={steps: [1, 2], trajectories: 256, train_steps: 20, repeats: 2}"]
    cli("distill", *TINY_SETTINGS, *overrides, f"train.gpus={int(DEVICE.type == 'cuda')}", "out=out")

    results = cfg_core.open("out")
    conditions = {"label": [1, 2, 3], "low": torch.zeros(1, 4, 4, dtype=torch.uint8)}
    samples = results.sample(conditions, student=2, device=DEVICE).float()
    assert compute_relative_error(samples, results.sample(conditions, student=2).float()) < BF16_TOLERANCE


@requires_cuda
@pytest.mark.skipif(HAS_EXPLICIT_DEVICE, reason="gpu-check does not use Ray")
def test_guidance_raises_accuracy_in_ray_study_with_fractional_gpus(cli):
    from tests.execution.backends.processes import SWEEP_COMMAND, run_command

    overrides = ["train.steps=600", "sample.count=5001", "sample.steps=5", "train.gpus=0.25", "out=out"]
    run_command([*SWEEP_COMMAND, *SMALL_SETTINGS, *overrides])

    assert json.loads(Path("out/placement.json").read_text())["gpus"] == 0.25
    accuracy_by_weight = read_results("out").groupby("w").accuracy.mean()
    assert accuracy_by_weight[0] < 0.2
    assert accuracy_by_weight[2] > 0.8
    assert "Wrote" in cli("sample", "out")
