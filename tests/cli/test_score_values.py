"""Tests of the values and notes that the `score` command prints."""

import json

import numpy as np
import pytest

from tests.data.samples import load_fashion_mnist, write_class_directories
from tests.support import REFERENCE_DIRECTORY


def test_feature_arrays_match_reference_scores(cli):
    arrays = np.load(REFERENCE_DIRECTORY / "metrics.npz")
    expected = json.loads((REFERENCE_DIRECTORY / "metrics.json").read_text())["plain"]
    np.save("real.npy", arrays["plain_real"])
    np.savez("fake.npz", arrays["plain_fake"])

    scores = json.loads(cli("score", "real.npy", "fake.npz", "--json"))["raw"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)

    np.save("images.npy", np.zeros((4, 8, 8), np.uint8))
    assert "data.size" in cli("score", "real.npy", "images.npy", status=2)


@pytest.mark.slow
def test_flipped_images_score_worse_than_real_images(cli):
    images, labels = load_fashion_mnist(900)
    write_class_directories(images[:600], labels[:600], "real")

    def score_images(directory_name, fake_images):
        directory = write_class_directories(fake_images, labels[600:], directory_name)
        output = cli("score", "real", directory, "score.judge_steps=150", "data.size=14", "--json")
        return json.loads(output)["classifier"]

    upright_scores = score_images("upright", images[600:])
    flipped_scores = score_images("upside down", images[600:, ::-1])

    assert upright_scores["fid_high"] < flipped_scores["fid_low"]
    assert upright_scores["accuracy"] > 0.6 > flipped_scores["accuracy"]
    assert upright_scores["judge_accuracy"] == pytest.approx(upright_scores["accuracy"], abs=0.15)


def test_out_of_range_pixels_are_clamped(cli):
    images = load_fashion_mnist(200)[0][:, ::7, ::7]
    np.save("real.npy", images)
    np.save("fake.npy", np.select([images == 0, images == 255], [-1.3, 1.3], images / 127.5 - 1))

    scores = json.loads(cli("score", "real.npy", "fake.npy", "score.features=raw", "--json"))
    assert scores["raw"]["fid"] < 1e-9


def test_small_reference_weak_evaluator_and_missing_labels_are_noted(cli):
    images, labels = load_fashion_mnist(400)
    np.savez("real.npz", x=images[:100], y=labels[:100])
    np.save("fake.npy", images[100:])

    output = cli("score", "real.npz", "fake.npy", "score.judge_steps=1")

    for term in ("real samples are few", "judge is weak", "There is no accuracy"):
        assert term in output
