"""Tests of the `sample` command."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cfg_core
from tests.support import read_results, read_verdict

USER_CONTENT = b"user content"


def test_output_directory_is_sampled_with_verdict_model_and_weight(cli, finished_study):
    cli("sample", finished_study, "--label", "7", "--label", "2", "--count", "3", "--out", "samples.npz")

    best = read_verdict(finished_study)["best"]
    model = cfg_core.load(finished_study / best["checkpoints"][0])
    expected = model.data.decode(cfg_core.sample(model, [7, 7, 7, 2, 2, 2], best["w"], steps=2))
    arrays = np.load("samples.npz")
    assert arrays["y"].tolist() == list("777222")
    assert np.array_equal(arrays["x"], expected)


def test_default_output_path_is_never_overwritten(cli, finished_study):
    checkpoint = finished_study / read_results(finished_study).checkpoint[0]
    for w in (1, 2):
        cli("sample", checkpoint, "--w", w, "--guidance", "{name: cfg, rescale: 0.5}")

    assert Image.open("samples.png").tobytes() != Image.open("samples-2.png").tobytes()


@pytest.mark.parametrize("name", ["data.npz", "figure.PNG"])
def test_existing_file_is_replaced_only_with_force(cli, finished_study, name):
    Path(name).write_bytes(USER_CONTENT)

    assert "--force" in cli("sample", finished_study, "--count", "1", "--out", name, status=2)
    assert Path(name).read_bytes() == USER_CONTENT

    cli("sample", finished_study, "--count", "1", "--out", name, "--force")
    assert Path(name).read_bytes().startswith((b"PK", b"\x89PNG"))


@pytest.mark.parametrize("directory", ["photos", "photos.png", "."])
def test_nonempty_directory_is_rejected_even_with_force(cli, finished_study, directory):
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "cat.png").write_bytes(USER_CONTENT)

    message = cli("sample", finished_study, "--out", directory, "--force", status=2)

    assert f"--out: {directory} " in message
    assert "directory" in message
    assert [path.name for path in Path(directory).iterdir()] == ["cat.png"]


@pytest.mark.parametrize(
    ("options", "expected_term"),
    [
        (["--label", "cat"], "'cat'"),
        (["--prompt", "a cat"], "--label"),
        (["--guidance", "autoguidance", "--w", "2"], "weak"),
        (["--solver", "rk9"], "rk9"),
        (["--out", "x.gif"], "--out: x.gif"),
    ],
)
def test_invalid_option_is_rejected(cli, finished_study, options, expected_term):
    assert expected_term in cli("sample", finished_study, *options, status=2)
