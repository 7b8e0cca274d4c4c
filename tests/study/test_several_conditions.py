"""Whole studies of several conditions, and sampling from them."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cfg_core
from cfg_core.errors import InputError
from cfg_core.evaluation.condition_scores import compute_reconstruction_errors
from cfg_core.models.conditions import select_condition_rows
from tests.conftest import invoke_cli
from tests.execution.backends.processes import SWEEP_COMMAND, run_command
from tests.support import (
    REPOSITORY_ROOT,
    SMALL_SETTINGS,
    build_test_plan,
    build_two_class_images,
    get_mlflow_runs,
    read_results,
    read_verdict,
    require_fashion_mnist,
)

SETTINGS = [
    *SMALL_SETTINGS,
    "data.conditions=[{name: low, downsample: 2}, label]",
    "model.width=64",
    "train.steps=200",
    "train.bf16=false",
    "sweep.p=0.3",
    "sweep.seeds=1",
    "sample.w=[0,1,2]",
    "sample.w.label=[0,2]",
]
CODEC_SOURCE = """
import torch

class Codec:
    def encode(self, x):
        return torch.nn.functional.pixel_unshuffle(x, 4)

    def decode(self, z):
        return torch.nn.functional.pixel_shuffle(z, 4)

def build():
    return Codec()
"""
METRIC_SOURCE = """
def brightness_error(samples, conditions):
    return (samples.float().mean((1, 2, 3)) - conditions["low"].float().mean((1, 2, 3))).abs()
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The output directory of a super-resolution study of the digits, with the class as a second condition."""
    output_directory = tmp_path_factory.mktemp("conditions") / "study"
    invoke_cli("sweep", *SETTINGS, "score.at_least={accuracy.label: 0.5}", f"out={output_directory}")
    return output_directory


@pytest.fixture(scope="module")
def dataset():
    return build_test_plan(*SETTINGS).dataset


def test_plan_has_the_product_of_all_grids(cli):
    overrides = [*SETTINGS, "sweep.p=[0.1,0.2]", "sweep.p.label=[0,0.3]"]
    plan = build_test_plan(*overrides)

    assert len(plan.trials) == 2  # With p.label = 0, no pair of these weights can be sampled.
    assert any("p.label = 0" in note for note in plan.notes)
    assert {variant.columns["w.label"] for variant in plan.variants} == {0, 2}
    assert len({evaluation.task.key for evaluation in plan.evaluations}) == 2 * 3 * 2


def test_searched_weight_of_an_undropped_condition_is_1():
    plan = build_test_plan(*SETTINGS, "sweep.p.label=[0,0.3]", "sample.w={search: [1,4]}")

    assert [(cell.variant.columns["p.label"], cell.task.w) for cell in plan.evaluations] == [(0, 1)]
    assert plan.variants[0].columns["w.label"] == 1
    assert [search.columns["p.label"] for search in plan.searches] == [0.3]


def test_external_model_is_rejected_for_a_single_vector_condition(cli):
    Path("user.py").write_text("def load():\n    return lambda x, t, y: x\n")
    values = np.random.default_rng(0).normal(size=(100, 3))
    np.savez("data.npz", x=values[:, :2], angle=values[:, 2])

    with pytest.raises(InputError, match=r"data\.conditions: .*angle"):
        build_test_plan("data.source=data.npz", "data.conditions=[angle]", "model.pretrained=user.py:load")


def test_named_single_condition_has_the_keys_of_the_plain_study():
    plain_plan = build_test_plan(*SMALL_SETTINGS)
    named_plan = build_test_plan(*SMALL_SETTINGS, "data.conditions=[label]", "sample.w=5", "sample.w.label=[0,1,2]")

    assert [cell.task.key for cell in named_plan.evaluations] == [cell.task.key for cell in plain_plan.evaluations]


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        (["sample.guidance=autoguidance"], "autoguidance"),
        (["score.min_accuracy=0.5"], "accuracy.label"),
        (["data.source=digits", "model.samples=w{w}.npz"], "data.conditions"),
    ],
)
def test_unsupported_settings_are_rejected_in_planning(overrides, expected_text):
    with pytest.raises(InputError, match=expected_text):
        build_test_plan(*SETTINGS, *overrides)


@pytest.mark.slow
def test_each_weight_moves_its_own_score_and_the_verdict_has_both(study):
    cells = read_results(study).set_index(["w", "w.label"])
    verdict = read_verdict(study)

    assert cells.reconstruction_error[1, 0] < 0.8 * cells.reconstruction_error[0, 0]
    assert cells["accuracy.label"][0, 2] > cells["accuracy.label"][0, 0] + 0.2
    assert (cells.passes / 4).to_dict() == {(0, 0): 1, (1, 0): 1, (2, 0): 2, (0, 2): 3, (1, 2): 2, (2, 2): 2}
    assert verdict["confirmed"]
    assert verdict["best"]["w.label"] == 2


@pytest.mark.slow
def test_cell_is_scored_on_held_out_conditions(study, dataset):
    cell = read_results(study).set_index(["w", "w.label"]).loc[1, 2]
    indices = select_condition_rows(dataset, int(cell["count"]))
    conditions = dataset.get_raw_conditions(dataset.held_out, indices)

    samples = cfg_core.open(study).sample(conditions, w=[1, 2])
    errors = compute_reconstruction_errors(samples, dataset.held_out[indices], dataset.info)
    assert errors.mean().item() == pytest.approx(cell.reconstruction_error, abs=1e-4)


@pytest.mark.slow
def test_results_table_gives_the_same_winner(study, cli):
    cli("report", study / "results.csv", "score.at_least={accuracy.label: 0.5}", "out=table")

    assert float(read_verdict("table")["best"]["w.label"]) == 2


@pytest.mark.slow
def test_every_interface_gives_the_same_samples(study, dataset, tracked_cli, shared_mlflow_uri):
    import mlflow

    image = dataset.get_raw_conditions(dataset.held_out, np.arange(1))["low"][0]
    Image.fromarray(image[0].numpy()).save("low.png")
    conditions = {"low": image, "label": ["7", "2"]}
    expected = cfg_core.open(study).sample(conditions, w={"low": 1.5})

    options = ["--condition", "low=low.png", "--condition", "label=7", "--condition", "label=2", "--w", "low=1.5"]
    tracked_cli("sample", study, *options, "--count", "1", "--out", "samples.npz")
    with np.load("samples.npz") as arrays:
        assert np.array_equal(arrays["x"], expected)
        assert arrays["y"].tolist() == [["low.png", "7"], ["low.png", "2"]]
    assert "low=" in tracked_cli("sample", study, "--condition", "label=7", status=2)

    model = cfg_core.load(study)
    assert torch.equal(model.decode(cfg_core.sample(model, conditions, [1.5, 2], steps=2)), expected)

    shutil.copytree(study, "copy")
    tracked_cli("evaluate", "copy", "name=conditions")
    logged_model = mlflow.pyfunc.load_model(read_verdict("copy")["model_uri"])
    frame = pd.DataFrame({"low": [image.numpy()] * 2, "label": [7, 2]})
    for model_input in (conditions, frame):
        assert np.array_equal(logged_model.predict(model_input, params={"w": 1.5}), expected)
    assert not np.array_equal(logged_model.predict(frame, params={"w": 1.5, "w.label": 0.0}), expected)

    _, runs = get_mlflow_runs(shared_mlflow_uri, "conditions")
    assert {run.data.params["w.label"] for run in runs["cell"]} == {"0", "2"}
    assert all("accuracy.label" in run.data.metrics for run in runs["cell"])
    assert runs["study"][0].data.tags["best.w.label"] == "2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conditions", "expected_text"),
    [
        ([7, 2], "low, label"),
        ({"low": np.zeros((2, 1, 8, 8), np.uint8), "label": 7}, r"low: .*\(2, 1, 8, 8\)"),
        ({"low": np.zeros((2, 1, 4, 4)), "label": 7}, "float64"),
        ({"low": np.zeros((2, 4, 4), np.uint8), "label": [1, 2, 3]}, "label has 3"),
        ({"low": np.zeros((4, 4), np.uint8), "label": "cat"}, "label: .*'cat'"),
    ],
)
def test_invalid_conditions_are_rejected(study, conditions, expected_text):
    with pytest.raises(InputError, match=expected_text):
        cfg_core.open(study).sample(conditions)


@pytest.mark.slow
def test_latent_model_is_searched_jointly_with_a_custom_metric(cli):
    Path("user.py").write_text(CODEC_SOURCE + METRIC_SOURCE)
    overrides = ["model.codec=user.py:build", "score.metrics=user.py:brightness_error", "sample.w={search: [1,4]}"]
    cli("sweep", *SETTINGS, *overrides, "score.at_least={accuracy.label: 0.5}", "out=out")

    best = read_verdict("out")["best"]
    assert pd.read_csv("out/search.csv")["w.label"].nunique() > 3
    assert 1 <= best["w.label"] <= 4
    assert best["brightness_error"] < 10


@pytest.mark.slow
def test_image_as_the_only_condition_allows_other_methods(cli):
    overrides = ["data.conditions=[{name: low, downsample: 2}]", "sample.guidance=[apg,autoguidance]"]
    cli("sweep", *SMALL_SETTINGS, *overrides, "sweep.seeds=1", "score.features=raw", "out=out")

    errors = read_results("out").groupby(["guidance", "w"]).reconstruction_error.mean()
    assert errors["apg", 1] < errors["apg", 0]
    assert errors["autoguidance", 2] != errors["autoguidance", 1]


@pytest.mark.slow
def test_caption_vector_and_class_each_have_a_score(cli, clip_directory):
    images, labels = build_two_class_images(300)
    brightness = images.mean((1, 2))[:, None] / 7
    np.savez("data.npz", x=images, y=labels, brightness=brightness, caption=[f"digit {label}" for label in labels])
    overrides = ["data.source=data.npz", "data.conditions=[label,brightness,caption]", "sample.w=2", "sweep.seeds=1"]
    overrides += [f"data.text_encoder={clip_directory}", f"score.alignment={clip_directory}"]
    cli("sweep", *SMALL_SETTINGS, *overrides, "out=out")

    (cell,) = read_results("out").to_dict("records")
    assert np.isfinite([cell[name] for name in ("accuracy", "condition_error.brightness", "alignment.caption")]).all()
    assert set(json.loads(cell["goal"])["at_most"]) == {"condition_error.brightness"}
    results = cfg_core.open("out")
    samples = [results.sample({"label": 1, "brightness": 25.3, "caption": text}) for text in ("digit 0", "digit 1")]
    assert not torch.equal(*samples)
    cli("sample", "out", "--condition", "caption=digit 1", "--count", "1", "--out", "samples.npz")
    assert np.load("samples.npz")["y"].shape == (2 * 5, 3)


@pytest.mark.slow
def test_super_resolution_example_gives_the_same_results_on_both_engines(cli):
    example = REPOSITORY_ROOT / "examples/super-resolution.yaml"
    directory = require_fashion_mnist()
    images = np.frombuffer(gzip.decompress((directory / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((directory / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    np.savez("fashion.npz", x=images.reshape(-1, 28, 28)[:500], y=labels[:500])
    overrides = ["data.source=fashion.npz", "model.width=8", "train.steps=10", "train.batch_size=16"]
    overrides += ["train.bf16=false", "sample.w=[1,2]", "sample.steps=2", "sample.count=20", "score.judge_steps=60"]
    overrides += ["score.confirm=false"]
    cli("sweep", example, *overrides, "out=local")
    run_command([*SWEEP_COMMAND, example, *overrides, "out=ray", "train.workers=2", "train.cpus=1", "tracking=false"])

    columns = ["w", "w.label", "reconstruction_error", "passes"]
    assert len(read_results("local")) == 4
    pd.testing.assert_frame_equal(read_results("ray")[columns], read_results("local")[columns], atol=2e-3)
