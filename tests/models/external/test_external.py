"""Tests that the flow adapters reproduce the samples of exact flows and of diffusers."""

import diffusers
import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.models.external.flow_adapter import CallableFlow
from cfg_core.registry import SCHEDULES
from tests.models.external.pipelines import build_pixel_unet
from tests.support import build_reference_mixture, require_hub_model, sample_normal


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("prediction", ["velocity", "clean", "noise"])
def test_callable_samples_are_independent_of_prediction_type(schedule, prediction):
    mixture = build_reference_mixture(schedule)

    def predict(x, t, y):
        velocity = mixture.velocity(x, t, y % 4)  # This network's null label is −1, and the mixture's is 3.
        if prediction == "velocity":
            return velocity
        coefficients = mixture.schedule.at(reshape_per_sample(t, x))
        return (
            coefficients.predict_clean(velocity, x)
            if prediction == "clean"
            else coefficients.predict_noise(velocity, x)
        )

    flow = CallableFlow(predict, prediction, mixture.shape, mixture.schedule, torch.tensor([0, 1, 2, -1]))
    options = {"labels": [0, 1, 2], "w": 2, "noise": sample_normal(3, 2), "solver": "heun", "steps": 50}

    actual = cfg_core.sample(flow, **options)

    torch.testing.assert_close(actual, cfg_core.sample(mixture, **options), atol=0.01, rtol=0)


@torch.no_grad()
def sample_reference_ddim(predict, scheduler_config, x, steps):
    """Run diffusers' DDIM scheduler from the noise `x`, with the model output `predict(x, t)`."""
    scheduler = diffusers.DDIMScheduler.from_config(scheduler_config, clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        x = scheduler.step(predict(x, t), t, x).prev_sample
    return x


@pytest.mark.slow
def test_cifar_model_ddim_matches_diffusers():
    hub_name = require_hub_model("google/ddpm-cifar10-32")
    noise = sample_normal(2, 3, 32, 32).float()
    unet = diffusers.UNet2DModel.from_pretrained(hub_name)
    scheduler_config = diffusers.DDIMScheduler.load_config(hub_name)
    expected = sample_reference_ddim(lambda x, t: unet(x, t).sample, scheduler_config, noise, steps=10)

    model = cfg_core.load_diffusers(hub_name)
    actual = cfg_core.sample(model, [model.null_label] * 2, 0, noise=noise, solver="ddim", steps=10)

    # The first step amplifies float32 rounding errors by 1/α = 157. One level of an 8-bit image is 0.0078.
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_unconditional_unet_rejects_guidance():
    unet = build_pixel_unet(num_class_embeds=None)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("model")
    model = cfg_core.load_diffusers("model")

    with pytest.raises(InputError, match=r"p = 1 .* conditional branch"):
        cfg_core.sample(model, [model.null_label], 3)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_guided_ddim_with_null_label_zero_matches_diffusers(prediction):
    unet = build_pixel_unet(num_class_embeds=4, block_out_channels=[32], norm_num_groups=32)
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("model")
    noise = sample_normal(2, 1, 8, 8).float()
    labels = torch.tensor([0, 2])

    def predict_guided(x, t):
        # Embedding 0 is the null label, so the classes have the embeddings 1 to 3.
        return unet(x, t, torch.zeros_like(labels)).sample.lerp(unet(x, t, labels + 1).sample, 2.0)

    expected = sample_reference_ddim(predict_guided, scheduler.config, noise, steps=5)

    model = cfg_core.load_diffusers("model", null_label=0)
    actual = cfg_core.sample(model, labels, 2, noise=noise, solver="ddim", steps=5)

    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
