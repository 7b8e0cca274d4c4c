"""Tests of training in the latent space of `model.codec`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.models.latents import get_or_encode_latents
from cfg_core.training.batches import BatchLoader
from cfg_core.utils.cache import get_cache_directory
from tests.support import TINY_SETTINGS, build_test_plan, get_first_training_spec, read_results

CODECS_SOURCE = """
import torch

class Codec:
    def __init__(self, encode, decode):
        self.encode, self.decode = encode, decode

def build_flattening_codec():
    return Codec(lambda x: 64 * x.flatten(1), lambda z: z.reshape(-1, 1, 8, 8) / 64)

def build_pooling_codec():
    return Codec(lambda x: torch.nn.functional.avg_pool2d(x, (2, 1)), lambda z: z.repeat_interleave(2, 2))

def build_wrong_units_codec():
    return Codec(lambda x: x, lambda z: (z + 1) / 2)

def build_single_pixel_codec():
    return Codec(lambda x: x[..., :1, :1], lambda z: z.expand(-1, 1, 8, 8))
"""
POOLING_CODEC = "model.codec=my_codecs.py:build_pooling_codec"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _codecs_module(_temporary_working_directory):
    Path("my_codecs.py").write_text(CODECS_SOURCE)


def load_training_batch(*settings):
    plan = build_test_plan(*TINY_SETTINGS, *settings)
    return BatchLoader(get_first_training_spec(plan), plan.dataset, CPU).get_batch(3)


@pytest.mark.parametrize("flips", [False, True])
def test_latent_batch_equals_encoded_pixel_batch_at_unit_scale(flips):
    pixel_batch = load_training_batch(f"data.flips={flips}")
    latent_batch = load_training_batch(f"data.flips={flips}", "model.codec=my_codecs.py:build_flattening_codec")

    assert torch.equal(latent_batch.labels, pixel_batch.labels)
    # The standard deviation of the digits is about 0.5, so unit scale doubles them.
    assert torch.equal(latent_batch.clean, 2 * pixel_batch.clean.flatten(1))


def test_truncated_latent_cache_is_completed_and_complete_cache_is_reused(monkeypatch, tmp_path):
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "cache"))
    plan = build_test_plan(*TINY_SETTINGS, POOLING_CODEC)
    codec = plan.evaluation_spec.codec
    expected = get_or_encode_latents(codec, plan.dataset, CPU).copy()

    (cache_path,) = get_cache_directory("latents").glob("*.bin")
    cache_path.write_bytes(cache_path.read_bytes()[:10_001])
    assert np.array_equal(get_or_encode_latents(codec, plan.dataset, CPU), expected)

    monkeypatch.setattr("cfg_core.models.latents.load_latent_space", None)
    assert np.array_equal(get_or_encode_latents(codec, plan.dataset, CPU), expected)


@pytest.mark.slow
def test_latent_study_scores_decoded_images_against_codec_floor(cli, monkeypatch, tmp_path):
    settings = ["out=out", "sweep.seeds=1", "train.steps=300", "score.features=raw", "score.confirm=false"]
    cli("sweep", *TINY_SETTINGS, *settings, POOLING_CODEC, "sample.guidance=[cfg,classifier]")

    assert read_results("out").query("w == 2").accuracy.min() > 0.5
    assert cfg_core.load("out").shape == (1, 4, 8)
    images = cfg_core.open("out").sample([0, 1])
    assert (images.shape, images.dtype) == ((2, 1, 8, 8), torch.uint8)
    assert torch.equal(images[:, :, ::2], images[:, :, 1::2])

    # The floor is the score of held-out images after a round trip through the codec.
    plan = build_test_plan("out")
    held_out = plan.dataset.held_out
    real_images = held_out[held_out.select_stratified(60)].float()
    reconstructions = torch.nn.functional.avg_pool2d(real_images, (2, 1)).repeat_interleave(2, 2)
    train_features = plan.dataset.train[:].flatten(1) / 255
    expected_fid = cfg_core.compare_features(train_features, reconstructions.flatten(1) / 255)["fid"]
    (floor_file,) = plan.evaluation_spec.codec_floor_files.values()
    assert plan.store.read_record(floor_file)["floor"]["fid"] == pytest.approx(expected_fid, rel=0.01)

    assert "0 file(s)" in cli("prune", "out")

    # A changed codec gives the model a new key.
    changed_source = CODECS_SOURCE.replace("avg_pool2d(x, (2, 1))", "max_pool2d(x, (2, 1)) - 0.2")
    Path("my_codecs.py").write_text(changed_source)
    assert Path("out", get_first_training_spec(plan).file).exists()
    assert not Path("out", get_first_training_spec(build_test_plan("out")).file).exists()

    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "another machine"))
    assert "--trust-code" in cli("sample", "out", status=2)


@pytest.mark.parametrize("factory", ["build_wrong_units_codec", "build_single_pixel_codec"])
def test_codec_with_high_reconstruction_error_is_rejected_before_training(cli, factory):
    output = cli("sweep", *TINY_SETTINGS, "out=out", f"model.codec=my_codecs.py:{factory}", status=2)

    assert "model.codec" in output
    assert "50%" in output
    assert not Path("out").exists()
