"""Tests of `model.codec` and `model.units` for external models."""

from pathlib import Path
from unittest.mock import Mock

import diffusers
import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.models.codecs import Codec, ModelSpace
from tests.support import build_test_plan, build_two_class_images, sample_normal, write_blobs

CPU = torch.device("cpu")
CALLABLE_SETTINGS = ["model.pretrained=factory.py:load", "model.predicts=velocity", "model.schedule=linear"]

# The reshape fails unless the factory receives the latent shape.
ZERO_FLOW_SOURCE = """
def load(shape):
    return lambda x, t, y: x.reshape(-1, *shape) * 0
"""
LABEL_FLOW_SOURCE = """
def load():
    return lambda x, t, y: x * 0 + y.reshape(-1, 1, 1, 1)
"""
SCALING_CODEC_SOURCE = """
FACTOR = float(open("factor").read())

class Codec:
    def encode(self, x):
        return x * FACTOR

    def decode(self, z):
        return z / FACTOR
"""
HALVING_CODEC_SOURCE = """
import types

def build_codec():
    return types.SimpleNamespace(encode=lambda x: x / 2, decode=lambda z: z * 2)
"""
CHANNEL_RULE_SOURCE = """
def guide(conditional, channel_count):
    assert conditional.shape[1] == channel_count, tuple(conditional.shape[1:])
    return conditional
"""
# The exact flow of `write_blobs`, in the data's units.
MIXTURE_SOURCE = """
import cfg_core

def load():
    return cfg_core.GaussianMixture([1] * 3, [[100, 0], [104, 0], [102, 40]], [[0.6, 6]] * 3, range(3)).velocity
"""


@pytest.fixture(autouse=True)
def _zero_flow_factory(_temporary_working_directory):
    Path("factory.py").write_text(ZERO_FLOW_SOURCE)


def save_vae(channels=1, **config):
    """Save a small VAE that halves the resolution to pipeline/vae, and return it."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=[4, 4],
        norm_num_groups=2,
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **config,
    )
    vae.save_pretrained("pipeline/vae")
    return vae.eval()


@torch.no_grad()
def test_vae_latents_are_scaled_shifted_and_decoded_in_bounded_batches(monkeypatch):
    vae = save_vae(scaling_factor=1.5, shift_factor=0.1)
    dataset = build_test_plan().dataset
    images = dataset.train[:5]
    latents = (vae.encode(images / 127.5 - 1).latent_dist.mean - 0.1) * 1.5
    expected_images = dataset.info.decode(vae.decode(latents / 1.5 + 0.1).sample)

    codec = Codec.from_source("pipeline", dataset.info)
    space = ModelSpace(dataset.info, CPU, codec=codec.load(dataset.info, CPU))
    assert codec.shape == (4, 4, 4)
    torch.testing.assert_close(space.encode(images), latents)

    decode_spy = Mock(wraps=space.codec.decode)
    monkeypatch.setattr(space.codec, "decode", decode_spy)
    monkeypatch.setattr("cfg_core.models.codecs._CPU_BATCH_VALUE_COUNT", 128)
    torch.testing.assert_close(space.decode(latents), expected_images, atol=1, rtol=0)
    assert [len(call.args[0]) for call in decode_spy.call_args_list] == [2, 2, 1]


def test_vae_config_changes_model_key():
    keys = []
    for scaling_factor in (1.0, 2.0):
        save_vae(scaling_factor=scaling_factor)
        (model,) = build_test_plan(*CALLABLE_SETTINGS, "model.codec=pipeline/vae").external_models
        keys.append(model.key)

    assert keys[0] != keys[1]


def test_custom_guidance_is_validated_at_latent_shape():
    save_vae()
    Path("factory.py").write_text(LABEL_FLOW_SOURCE)
    Path("rule.py").write_text(CHANNEL_RULE_SOURCE)
    settings = [*CALLABLE_SETTINGS, "model.codec=pipeline/vae"]

    plan = build_test_plan(*settings, "sample.guidance={name: 'rule.py:guide', channel_count: 4}")
    assert plan.variants

    with pytest.raises(InputError, match=r"(?s)sample\.guidance.*\(4, 4, 4\)"):
        build_test_plan(*settings, "sample.guidance={name: 'rule.py:guide', channel_count: 1}")


def test_data_is_not_downscaled_for_model_with_codec():
    images, labels = build_two_class_images(40, side=72)
    np.savez("large.npz", x=images, y=labels)
    Path("halving.py").write_text(HALVING_CODEC_SOURCE)
    settings = [*CALLABLE_SETTINGS, "data.source=large.npz", "model.codec=halving.py:build_codec"]

    with pytest.raises(InputError, match=r"sample\.w=0"):  # The zero flow ignores its labels.
        build_test_plan(*settings)
    plan = build_test_plan(*settings, "sample.w=0")

    assert plan.dataset.info.shape == (1, 72, 72)


def test_custom_codec_state_changes_model_key_and_codec_is_user_code():
    Path("scaling.py").write_text(SCALING_CODEC_SOURCE)

    keys = []
    for factor in ("1", "2", "1"):
        Path("factor").write_text(factor)
        (model,) = build_test_plan(*CALLABLE_SETTINGS, "model.codec=scaling.py:Codec").external_models
        keys.append(model.key)

    assert keys[0] == keys[2] != keys[1]
    assert [code.module for code in model.user_code] == ["factory", "scaling"]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        (["model.codec=pipeline"], r"(?s)model\.codec: .*pipeline.*\(1, 8, 8\).*data\.channels"),
        (["model.codec=pipeline", "data.channels=3", "data.size=7"], r"\(3, 7, 7\).*\(3, 6, 6\).*data\.size"),
        (["model.codec=."], r"model\.codec: .*vae/config\.json"),
        (["model.codec=factory.py:load"], r"model\.codec: AttributeError"),
        (["model.codec=pipeline", "model.pretrained=pipeline"], r"codec=\S*pipeline .*model\.pretrained"),
        (["model.time=[1,1]"], r"model\.time: .*\[1, 1\]"),
        (["model.units=metres"], r"model\.units: .*standardised, own.*metres"),
        (["model.schedule=unknown"], r"'unknown'.*linear, .*ddpm_cosine"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, pattern):
    save_vae(channels=3)

    with pytest.raises(InputError, match=pattern):
        build_test_plan(*CALLABLE_SETTINGS, *settings)


def test_data_units_are_detected_and_samples_are_not_rescaled():
    Path("factory.py").write_text(MIXTURE_SOURCE)
    settings = [*CALLABLE_SETTINGS, f"data.source={write_blobs()}"]

    with pytest.raises(InputError, match=r":\nmodel\.units=own$"):
        build_test_plan(*settings, "model.units=standardised")
    model = build_test_plan(*settings).external_models[0].load(CPU)
    samples = model.decode(cfg_core.sample(model, [2] * 500, noise=sample_normal(500, 2).float()))

    assert samples.mean(0).tolist() == pytest.approx([102, 40], abs=0.6)


@pytest.mark.parametrize(("units", "expected_range"), [("standardised", [-1, 1]), ("own", [0, 255]), ((0, 1), [0, 1])])
def test_unit_conversion_preserves_every_pixel_value(units, expected_range):
    space = ModelSpace(build_test_plan().dataset.info, CPU, units)
    pixels = torch.arange(256).byte().reshape(4, 1, 8, 8)

    encoded = space.encode(pixels)

    assert [float(bound) for bound in encoded.aminmax()] == expected_range
    assert torch.equal(space.decode(encoded), pixels)
