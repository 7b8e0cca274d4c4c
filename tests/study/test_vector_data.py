"""End-to-end tests of tables, latents, series and vector conditions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_wine

import cfg_core
from cfg_core.reporting.sample_images import LINE_PLOT_SIZE, render_preview

SINGLE_MODEL_SETTINGS = [
    "out=study",
    "model.width=16",
    "model.depth=1",
    "train.batch_size=32",
    "sweep.p=0.2",
    "sweep.schedule=linear",
    "sweep.seeds=1",
    "sample.w=[1,2]",
    "sample.steps=4",
    "sample.count=60",
    "score.judge_steps=60",
]


def test_table_samples_have_original_columns_and_units(cli):
    wine = load_wine(as_frame=True).frame
    wine.to_csv("wine.csv")
    cli("sweep", "data.source=wine.csv", "train.steps=100", *SINGLE_MODEL_SETTINGS)
    assert Path("study/report.html").exists()

    cli("sample", "study", "--w", 1)
    samples = pd.read_csv("samples.csv")
    assert list(samples) == list(wine)
    assert set(samples.target) == {0, 1, 2}
    assert ((samples.mean() - wine.mean()).abs() < 0.5 * wine.std()).all()

    assert {"600", "178"} <= set(cli("score", "wine.csv", "samples.csv").split())
    assert "data.condition_columns" in cli("sample", "study", "--condition", 1, status=2)


@pytest.mark.slow
def test_latent_samples_are_floats_in_original_units(cli):
    channel_means = np.array([-50, 0, 3, 900])
    latents = np.random.default_rng(0).normal(size=(80, 4, 6, 6)) + channel_means[:, None, None]
    latents[::2, 1] += 1
    latents[1::2, 1] -= 1
    np.savez("latents.npz", x=latents, y=np.arange(80) % 2)
    assert "data.kind=values" in cli("sweep", "data.source=latents.npz", *SINGLE_MODEL_SETTINGS, status=2)

    cli("sweep", "data.source=latents.npz", "data.kind=values", "train.steps=10", *SINGLE_MODEL_SETTINGS)
    samples = cfg_core.open("study").sample([0, 1] * 10)
    assert (samples.shape, samples.dtype) == ((20, 4, 6, 6), torch.float32)
    assert samples.mean((0, 2, 3)).tolist() == pytest.approx(channel_means, abs=0.5)

    cli("sample", "study", "--out", "latents.png")
    assert np.asarray(Image.open("latents.png")).std() > 20
    assert "(4, 6, 6)" in cli("sample", "study", "--out", "latents.csv", status=2)


@pytest.mark.slow
def test_series_follow_vector_conditions(cli):
    rng = np.random.default_rng(0)
    conditions = rng.uniform([10, -1], [20, 1], (300, 2))
    series = conditions[..., None] + rng.normal(0, 0.05, (300, 2, 12))
    np.savez("series.npz", x=series, heat=conditions[:, 0], tilt=conditions[:, 1])
    data_settings = ["data.source=series.npz", "data.kind=values", "data.condition_columns=[heat,tilt]"]
    cli("sweep", *data_settings, "model.net=series", "train.steps=200", "train.lr=0.005", *SINGLE_MODEL_SETTINGS)
    study = cfg_core.open("study")

    def generate_samples(*options):
        cli("sample", "study", "--count", 20, "--out", "samples.npz", "--force", *options)
        return dict(np.load("samples.npz"))

    arrays = generate_samples("--condition", "12,0.5", "--condition", "tilt=-0.5, heat=18", "--w", 1)
    assert (arrays["x"].shape, arrays["x"].dtype) == ((40, 2, 12), np.float32)
    assert arrays["y"].tolist() == [[12, 0.5]] * 20 + [[18, -0.5]] * 20
    # A model that ignores its condition has errors of 3 and 0.5.
    assert (np.abs(arrays["x"].mean(2) - arrays["y"]).mean(0) < [1, 0.2]).all()
    np.testing.assert_allclose(study.sample(arrays["y"], w=1), arrays["x"], atol=1e-4)

    hot_samples = generate_samples("--condition", "15,0", "--w", 2, "--negative", "12,0")["x"]
    cold_samples = generate_samples("--condition", "15,0", "--w", 2, "--negative", "18,0")["x"]
    assert hot_samples[:, 0].mean() > cold_samples[:, 0].mean() + 1
    assert np.ptp(generate_samples()["y"][:, 0]) > 9

    # A condition outside the training range gets a warning that names it.
    assert "heat" in cli("sample", "study", "--condition", "40,0", "--out", "series.png")
    for invalid_condition in ("12", "12,warm", "heat=12,size=1", "heat=12,0"):
        assert repr(invalid_condition) in cli("sample", "study", "--condition", invalid_condition, status=2)
    assert "--condition" in cli("sample", "study", "--label", "0", status=2)
    for invalid_conditions in ([1, 2, 3], [[1, np.nan]], ["warm", "flat"]):
        with pytest.raises(cfg_core.InputError, match=r"shape \(\w+, 2\)"):
            study.sample(invalid_conditions)


def test_series_preview_uses_axis_limits_of_real_data():
    real_series = np.float32([[[0, 0]], [[10, 10]]])
    samples = np.full((30, 1, 2), 10, np.float32)
    preview = np.asarray(render_preview(samples, np.zeros(30, int), real_series))

    width, height = LINE_PLOT_SIZE
    assert preview.shape == (3 * height + 2, 10 * width + 9, 3)
    assert preview[:height, width // 2, 0].argmin() == int(0.15 * height)
