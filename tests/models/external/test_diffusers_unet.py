"""Tests of diffusers U-Nets with each supported scheduler config, against diffusers' DDIM sampler."""

import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.unets.unet_2d import UNet2DOutput

import cfg_core
from cfg_core.errors import InputError
from cfg_core.utils.hub import compute_model_digest
from tests.models.external.pipelines import build_pixel_unet
from tests.support import build_test_plan, sample_normal

LABELS = torch.tensor([0, 3, 9])
COSINE = {"beta_schedule": "squaredcos_cap_v2"}
NULL_LABEL = 10


def save_pipeline(unet, **scheduler_config):
    """Save `unet` with a DDPM scheduler to the directory "model", and return the scheduler."""
    scheduler = diffusers.DDPMScheduler(**scheduler_config)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("model")
    return scheduler


@torch.no_grad()
def sample_reference_ddim(predict, scheduler, x, labels):
    """Run 10 steps of diffusers' DDIM `scheduler` from the noise `x`, with CFG at w = 2."""
    null_labels = torch.full_like(labels, NULL_LABEL)
    scheduler.set_timesteps(10)
    for t in scheduler.timesteps:
        prediction = predict(x, t, null_labels).lerp(predict(x, t, labels), 2.0)
        x = scheduler.step(prediction, t, x).prev_sample
    return x


@pytest.mark.parametrize(
    ("unet_config", "scheduler_config"),
    [
        ({}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}),
        ({}, {"prediction_type": "sample", "rescale_betas_zero_snr": True}),
        ({}, {"prediction_type": "v_prediction", "num_train_timesteps": 4000}),
        ({}, {"prediction_type": "v_prediction", "num_train_timesteps": 4000, **COSINE}),
        ({}, {"prediction_type": "sample", "num_train_timesteps": 10_000}),
        ({}, {"prediction_type": "v_prediction", "beta_schedule": "sigmoid"}),
        ({"class_embed_type": "timestep", "num_class_embeds": None}, {"prediction_type": "v_prediction"}),
        ({"time_embedding_type": "learned", "num_train_timesteps": 1000}, {"prediction_type": "v_prediction"}),
    ],
    ids=str,
)
def test_ddim_matches_diffusers_and_other_samplers_are_finite(unet_config, scheduler_config):
    unet = build_pixel_unet(**unet_config)
    scheduler = save_pipeline(unet, **scheduler_config)
    noise = sample_normal(3, 1, 8, 8).float()
    ddim_scheduler = diffusers.DDIMScheduler(
        len(scheduler),
        trained_betas=scheduler.betas.tolist(),
        prediction_type=scheduler_config["prediction_type"],
        clip_sample=False,
        timestep_spacing="trailing",
    )
    expected = sample_reference_ddim(lambda *inputs: unet(*inputs).sample, ddim_scheduler, noise, LABELS)

    model = cfg_core.load_diffusers("model", null_label=NULL_LABEL)
    actual = cfg_core.sample(model, LABELS, 2, noise=noise, solver="ddim", steps=10)

    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
    for options in ({"solver": "heun"}, {"solver": "sde"}, {"grid": "linear"}, {"guidance": "apg"}):
        assert cfg_core.sample(model, LABELS, 2, steps=3, **options).isfinite().all()


@pytest.mark.parametrize("solver", ["ddim", "midpoint"])
@pytest.mark.parametrize(
    "scheduler_config", [COSINE, {"num_train_timesteps": 4000}, {"rescale_betas_zero_snr": True}], ids=str
)
def test_noise_prediction_error_is_not_amplified(monkeypatch, scheduler_config, solver):
    """The data is Gaussian, and the network is exact except for a constant error of about 0.01."""
    data_std = 0.3
    alphas_cumprod = save_pipeline(build_pixel_unet(), **scheduler_config).alphas_cumprod
    noise = sample_normal(50, 1, 8, 8).float()
    labels = torch.zeros(50).long()
    prediction_error = 0.01 * sample_normal(1, 8, 8, seed=1).float()

    def predict_noise(x, t, labels):
        alpha_squared = alphas_cumprod[t.round().long()].reshape(-1, 1, 1, 1)
        exact_noise = (1 - alpha_squared).sqrt() * x / (data_std**2 * alpha_squared + 1 - alpha_squared)
        return exact_noise + prediction_error

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", lambda self, *inputs: UNet2DOutput(predict_noise(*inputs)))
    model = cfg_core.load_diffusers("model", null_label=NULL_LABEL)
    samples = cfg_core.sample(model, labels, 2, noise=noise, solver=solver, steps=10)
    ddim_scheduler = diffusers.DDIMScheduler.from_pretrained("model/scheduler")
    reference_samples = sample_reference_ddim(predict_noise, ddim_scheduler, noise, labels)

    exact_samples = data_std * noise
    assert (samples - exact_samples).std() < min(0.15, (reference_samples - exact_samples).std() * 1.1)


@pytest.mark.parametrize(
    ("scheduler_config", "has_format_1_key"),
    [
        ({}, True),
        ({"prediction_type": "v_prediction", **COSINE}, True),
        ({"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}, False),
        ({"prediction_type": "v_prediction", "num_train_timesteps": 4000}, False),
        (COSINE, False),
    ],
    ids=str,
)
def test_key_differs_from_file_digest_only_if_noise_levels_are_adjusted(scheduler_config, has_format_1_key):
    save_pipeline(build_pixel_unet(), **scheduler_config)

    (model,) = build_test_plan("model.pretrained=model").external_models

    assert (model.weights == compute_model_digest(Path("model"))) == has_format_1_key


def test_timestep_class_embedding_is_conditional():
    save_pipeline(build_pixel_unet(class_embed_type="timestep", num_class_embeds=None))

    guided_plan = build_test_plan("model.pretrained=model", "model.null_label=10", "sample.w=[0,1,2]")
    assert [evaluation.task.w for evaluation in guided_plan.evaluations] == [0, 1, 2]

    unguided_plan = build_test_plan("model.pretrained=model", "sample.w=[0,1,2]")
    assert [evaluation.task.w for evaluation in unguided_plan.evaluations] == [1]
    assert "model.null_label" in unguided_plan.notes[0]

    assert cfg_core.load_diffusers("model", classes=4).null_label == 4
    with pytest.raises(InputError, match="classes="):
        cfg_core.load_diffusers("model")


@pytest.mark.parametrize("embedding_type", ["identity", "projection"])
def test_unsupported_class_embedding_is_rejected(embedding_type):
    save_pipeline(build_pixel_unet(class_embed_type=embedding_type))

    with pytest.raises(InputError, match=f"class_embed_type='{embedding_type}'"):
        build_test_plan("model.pretrained=model")


@pytest.mark.parametrize("removed_entry", [None, "model_index.json", "vqvae"])
def test_latent_unet_is_rejected(removed_entry):
    autoencoder = diffusers.VQModel(1, 1, block_out_channels=[8], latent_channels=1, norm_num_groups=4)
    diffusers.LDMPipeline(autoencoder, build_pixel_unet(), diffusers.DDIMScheduler()).save_pretrained("model")
    if removed_entry:
        shutil.move(Path("model", removed_entry), "removed")

    with pytest.raises(InputError, match=r"latents.*vqvae"):
        build_test_plan("model.pretrained=model")
    with pytest.raises(InputError, match=r"latents.*vqvae"):
        cfg_core.load_diffusers("model")
