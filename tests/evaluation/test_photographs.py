"""The defaults for colour photographs: DINOv2 features and a linear probe. Most tests use a tiny random DINOv2."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from cfg_core.config import defaults
from cfg_core.errors import WorkError
from cfg_core.evaluation.evaluators.loaded import load_evaluator
from cfg_core.evaluation.features import load_extractor
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.utils.hub import fetch_model_directory
from tests.support import build_test_plan, get_stored_mtimes, read_results, require_hub_model, run_tasks

CPU = torch.device("cpu")
IMAGE_COUNT = 120
OVERRIDES = [
    "data.source=photos.npz",
    "train.steps=5",
    "model.net=mlp",
    "model.width=8",
    "sweep.p=0.1",
    "sweep.seeds=1",
    "sweep.schedule=linear",
    "sample.w=[1,2]",
    "sample.steps=1",
    "sample.count=12",
    "score.confirm=false",
]


def write_photographs(side=24, **conditions):
    """Write photos.npz with three classes, each tinted in one colour. `conditions` replace the labels."""
    labels = np.arange(IMAGE_COUNT) % 3
    noise = np.random.default_rng(0).integers(0, 156, (IMAGE_COUNT, side, side, 3))
    images = noise + 100 * np.eye(3)[labels, None, None]
    np.savez("photos.npz", x=images.astype(np.uint8), **(conditions or {"y": labels}))


@pytest.fixture
def tiny_dino(monkeypatch, tmp_path):
    """Replace the default DINOv2 by a tiny one with random weights, and start with an empty feature cache."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=224, patch_size=56)
    Dinov2Model(config).save_pretrained(tmp_path / "dino")
    monkeypatch.setattr(defaults, "_SMALL_DINO", {"name": "dinov2", "weights": str(tmp_path / "dino")})
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_photographs_default_to_pinned_dinov2_and_linear_probe():
    model_name = require_hub_model("facebook/dinov2-small")
    write_photographs()
    plan = build_test_plan("data.source=photos.npz")
    assert plan.config.sample.count == 1536  # This is the minimum that gives an interval for 384 features.
    assert plan.config.score.features[0].weights == model_name
    assert plan.config.score.judge == "probe"

    # Workers must load the driver's revision.
    pinned_name = f"{model_name}@{fetch_model_directory(model_name, 'test').name}"
    assert plan.evaluation_spec.spaces[0].choice.weights == pinned_name
    assert plan.evaluation_spec.judge.space.weights == pinned_name


@pytest.mark.parametrize(
    ("side", "overrides"), [(24, ["score.features=classifier"]), (24, ["data.channels=1"]), (16, [])]
)
def test_trained_evaluator_is_used_on_request_and_for_grey_or_small_images(side, overrides):
    write_photographs(side=side)
    config = build_test_plan("data.source=photos.npz", *overrides).config.score
    assert [space.name for space in config.features] == ["classifier"]
    assert config.judge is None
    assert config.real_count is None


@pytest.mark.slow
def test_real_features_are_extracted_once_and_score_command_uses_same_probe(cli, tiny_dino, monkeypatch):
    from transformers import Dinov2Model

    write_photographs()
    batch_sizes = []
    original_forward = Dinov2Model.forward

    def record_forward(model, images):
        batch_sizes.append(len(images))
        return original_forward(model, images)

    monkeypatch.setattr(Dinov2Model, "forward", record_forward)
    cli("sweep", *OVERRIDES, "sample.count=24", "out=out")
    assert sum(batch_sizes) == IMAGE_COUNT + 2 * 24  # The study has two cells of 24 samples.

    batch_sizes.clear()
    plan = build_test_plan("out")
    baseline = plan.store.read_record(plan.evaluation_spec.baseline_file)
    assert (baseline["accuracy"], baseline["judged"]) == (1, 24)
    assert set(read_results("out").features) == {"dinov2"}
    assert read_results("out").accuracy.count() == 2
    scores = json.loads(cli("score", "photos.npz", "photos.npz", "--json"))["dinov2"]
    assert (scores["judge_accuracy"], scores["accuracy"]) == (1, 1)
    assert sum(batch_sizes) == IMAGE_COUNT

    # A probe that is fitted again invalidates no cell and leaves no unused file.
    cells = get_stored_mtimes("out", "cells")
    Path("out", plan.evaluation_spec.judge.file).unlink()
    cli("sweep", *OVERRIDES, "sample.count=24", "out=out")
    assert get_stored_mtimes("out", "cells") == cells
    files = get_stored_mtimes("out", "")
    cli("prune", "out", "--delete")
    assert get_stored_mtimes("out", "") == files


@pytest.mark.slow
def test_existing_output_directory_keeps_trained_evaluator(cli, tiny_dino):
    write_photographs()
    cli("sweep", *OVERRIDES, "score.judge_steps=40", "score.features=classifier")
    cells = get_stored_mtimes("reports/photos", "cells")
    cli("sweep", *OVERRIDES, "score.judge_steps=40")
    assert get_stored_mtimes("reports/photos", "cells") == cells

    cli("sweep", *OVERRIDES, "score.judge=probe")
    assert set(read_results("reports/photos").features) == {"dinov2"}
    assert "score.judge=null" in cli("sweep", "reports/photos", "score.features=classifier", status=2)


def test_real_count_limits_reference_and_is_reported(cli, tiny_dino):
    write_photographs()
    assert "30 of the 96" in cli("sweep", *OVERRIDES, "score.real_count=30", "out=out")

    plan = build_test_plan("out")
    (space,) = plan.evaluation_spec.spaces
    train = plan.dataset.train
    features, _ = space.choice.build_extractor(plan.dataset.info, CPU)(train[train.select_stratified(30)])
    reference_mean = plan.store.read_tensors(plan.evaluation_spec.reference_files[space])["mean"]
    assert torch.allclose(reference_mean.float(), features.mean(0), atol=1e-5)


def test_linear_probe_of_vector_conditions_matches_ridge_regression(tiny_dino):
    write_photographs(red=np.where(np.arange(IMAGE_COUNT) % 3 == 0, 10.0, 0.0))
    plan = build_test_plan("data.source=photos.npz", "data.condition_columns=red")
    run_tasks(plan, [ValidateEvaluator(plan.evaluation_spec)])
    baseline = plan.store.read_record(plan.evaluation_spec.baseline_file)
    assert baseline["condition_error"] < baseline["guessing_error"] / 5

    dataset = plan.dataset
    features, _ = plan.evaluation_spec.spaces[0].choice.build_extractor(dataset.info, CPU)(dataset.train[:])
    targets = dataset.get_train_embeddings(np.arange(len(features)))[:, 0]
    expected = Ridge(1e-3 * float(features.var(0).sum())).fit(features, targets).predict(features)
    estimates = load_evaluator(plan.evaluation_spec.judge, dataset, plan.store, CPU).predict_from_features(features)[
        :, 0
    ]
    assert estimates.numpy() == pytest.approx(expected, abs=0.05)


def test_extractor_copies_class_token_and_rejects_changed_weights(tiny_dino):
    write_photographs()
    spec = build_test_plan(*OVERRIDES).evaluation_spec
    (space,) = spec.spaces
    images = torch.zeros(2, 3, 24, 24, dtype=torch.uint8)
    features, _ = load_extractor(space.choice, space.weights, spec.data, CPU)(images)
    assert features.untyped_storage().nbytes() == features.nbytes

    with pytest.raises(WorkError, match=r"score\.features.*dinov2.*0123abcd"):
        load_extractor(space.choice, "0123abcd", spec.data, CPU)
