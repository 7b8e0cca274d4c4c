"""Evaluation tasks: sharding, batching, reuse of stored samples, and agreement with the Python API."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from tests.support import TINY_SETTINGS, build_task_context, build_test_plan, read_results

MAX_SHARD_SAMPLE_COUNT = "cfg_core.execution.tasks.cells.base._MAX_SHARD_SAMPLE_COUNT"
# The change in a feature if rounding moves a pixel by one 8-bit level.
FEATURE_TOLERANCE = 0.02


@pytest.fixture
def plan(finished_study):
    return build_test_plan(finished_study)


def compute_features(task, context):
    """Run every shard of `task`, and return the classifier features (N, D) of its samples."""
    shard_results = [task.run_shard(context, shard) for shard in task.shards]
    return torch.cat([result.sample_features.features["classifier"] for result in shard_results])


def assert_features_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=FEATURE_TOLERANCE, rtol=0)


def test_samples_do_not_depend_on_sharding(plan, monkeypatch):
    task = replace(plan.evaluations[-1].task, count=101)
    expected = compute_features(task, build_task_context(plan))

    monkeypatch.setattr(MAX_SHARD_SAMPLE_COUNT, 60)

    assert task.shards == [range(51), range(51, 101)]
    assert_features_close(compute_features(task, build_task_context(plan)), expected)
    assert len(expected.unique(dim=0)) == 101


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_features_do_not_depend_on_batch_size(plan, batch_size, monkeypatch):
    task = replace(plan.evaluations[-1].task, count=70)
    expected = compute_features(task, build_task_context(plan))

    monkeypatch.setattr("cfg_core.evaluation.features.EvaluatorFeatures.cpu_batch_size", batch_size)

    assert_features_close(compute_features(task, build_task_context(plan, batch_size=batch_size)), expected)


def test_out_of_memory_error_halves_batch_size(plan):
    task = replace(plan.evaluations[-1].task, noise_seed=99)
    context = build_task_context(plan)
    batch_sizes = []

    def limit_batch_size(module, inputs):
        batch_sizes.append(len(inputs[0]))
        if batch_sizes[-1] > 100:
            raise torch.OutOfMemoryError

    context.get_network(task.model).net.register_forward_pre_hook(limit_batch_size)
    features = compute_features(task, context)

    assert batch_sizes[:4] == [600, 300, 150, 74]
    assert_features_close(features, compute_features(task, build_task_context(plan)))


def test_python_api_reproduces_result_row(plan, finished_study):
    row = read_results(finished_study).iloc[-1]
    scorer = build_task_context(plan).get_scorer(plan.evaluation_spec)
    spaces = plan.evaluation_spec.spaces
    model = cfg_core.load(finished_study / row.checkpoint)
    labels = scorer.build_labels(row["count"])

    samples = cfg_core.sample(model, labels, row.w, seed=int(row.seed), solver=row.solver, steps=int(row.steps))
    generated = scorer.extract_sample_features(model.data.decode(samples), spaces, labels)
    real = scorer.extract_sample_features(plan.dataset.train[:], spaces)
    scores = cfg_core.compare_features(real.features["classifier"], generated.features["classifier"])

    assert scores["fid"] == pytest.approx(row.fid)
    assert (generated.predictions.numpy() == labels).mean() == row.accuracy
    assert row.passes == 2 * 2 * row.steps  # Each step has two solver stages, and each stage has two branches.


@pytest.fixture
def checkpoint_copy(finished_study):
    checkpoint = finished_study / read_results(finished_study).checkpoint[0]
    return Path(shutil.copyfile(checkpoint, "copy.safetensors"))


def test_checkpoint_loads_without_study_cache_or_pickle(checkpoint_copy, monkeypatch, tmp_path):
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(torch, "load", None)

    model = cfg_core.load(str(checkpoint_copy))

    assert (model.p, model.schedule.name, model.data.classes[3], model.null_label) == (0.1, "linear", "3", 10)


def test_truncated_checkpoint_is_rejected(checkpoint_copy):
    checkpoint_copy.write_bytes(checkpoint_copy.read_bytes()[:-4])

    with pytest.raises(InputError, match=checkpoint_copy.name):
        cfg_core.load(str(checkpoint_copy))


@pytest.mark.parametrize(
    ("stored_count", "new_count", "expected_rows"),
    [(60, 100, range(60, 100)), pytest.param(100, 60, range(0), marks=pytest.mark.slow)],
)
def test_changed_sample_count_generates_only_missing_rows(cli, monkeypatch, stored_count, new_count, expected_rows):
    monkeypatch.setattr(MAX_SHARD_SAMPLE_COUNT, 35)
    overrides = [*TINY_SETTINGS, "sweep.seeds=1", "sample.w=2", "score.confirm=false"]
    cli("sweep", *overrides, "out=out", f"sample.count={stored_count}", "sample.keep=true")
    shutil.copytree("out/checkpoints", "expected/checkpoints")
    cli("sweep", *overrides, "out=expected", f"sample.count={new_count}")

    generated_rows = []
    generate_samples = FlowEvaluationTask.generate_samples

    def record_rows(task, context, shard):
        generated_rows.extend(shard)
        return generate_samples(task, context, shard)

    monkeypatch.setattr(FlowEvaluationTask, "generate_samples", record_rows)
    cli("sweep", "out", f"sample.count={new_count}")

    assert generated_rows == list(expected_rows)
    columns = ["fid", "accuracy", "passes"]
    expected_scores = read_results("expected")[columns].to_numpy()
    assert read_results("out")[columns].to_numpy() == pytest.approx(expected_scores, rel=1e-3)
