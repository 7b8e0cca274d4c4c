"""A statistics file is compared with samples at their original size."""

import shutil

import numpy as np
import pytest
import torch

from cfg_core.cli.score import score_samples
from cfg_core.evaluation.features import extract_features
from cfg_core.registry import FEATURES
from tests.support import read_results

CPU = torch.device("cpu")
FEATURES_OVERRIDE = "score.features={name: dinov2, weights: dino}"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A tiny DINOv2, samples of 300 pixels, and their statistics. A study downscales real data to 256 pixels."""
    from transformers import Dinov2Config, Dinov2Model

    directory = tmp_path_factory.mktemp("statistics")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 224, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.2)).save_pretrained(directory / "dino")
    images = torch.randint(0, 256, (30, 3, 300, 300), dtype=torch.uint8)
    extractor = FEATURES.build({"name": "dinov2", "weights": str(directory / "dino")}).build_extractor(None, CPU)
    features = extract_features(extractor, images, 16, CPU)[0].double().numpy()

    statistics = {"mu": features.mean(0), "sigma": np.cov(features.T)}
    np.savez(directory / "statistics.npz", **statistics)
    np.savez(directory / "adm.npz", arr_0=images.permute(0, 2, 3, 1), **statistics)
    np.savez(directory / "w1.npz", x=images)
    return directory


@pytest.fixture(autouse=True)
def _input_files(input_directory, tmp_path):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["score.reference=statistics.npz"], marks=pytest.mark.slow),
        pytest.param(["score.reference=adm.npz"], marks=pytest.mark.slow),
        pytest.param(["score.reference=statistics.npz", "data.source=w1.npz"], marks=pytest.mark.slow),
        ["score.reference=statistics.npz", "data.source=w1.npz", "data.size=32"],
    ],
)
def test_study_computes_fid_at_original_sample_size(cli, overrides):
    cli("evaluate", "model.samples=w{w}.npz", FEATURES_OVERRIDE, "out=out", *overrides)
    assert read_results("out").fid[0] < 1e-6
    if "data.source=w1.npz" in overrides:  # Pairwise metrics compare the samples with the real images at one size.
        assert read_results("out").coverage[0] == 1


@pytest.mark.parametrize("overrides", [[], ["score.real_count=20"]])
def test_score_command_computes_fid_at_original_sample_size(overrides):
    scores = score_samples("w1.npz", "w1.npz", [FEATURES_OVERRIDE, "score.reference=statistics.npz", *overrides])[
        "dinov2"
    ]
    assert scores["fid"] < 1e-6
    assert scores["coverage"] == 1
