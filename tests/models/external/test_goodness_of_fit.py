"""Convention detection rejects a model unless its best candidate fits, and the suggested remedies work."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from benchmarks import denoisers
from cfg_core.errors import InputError
from cfg_core.models.external.conventions import Conventions
from tests.support import REPOSITORY_ROOT, build_test_plan

FACTORY_TEMPLATE = """
import torch
from denoisers import *

def load_weights(network):
    network.load_state_dict(torch.load("weights.pt"))
    return network

def build():
    denoiser = build_exact_denoiser()
    return {expression}
"""


def write_factory(expression):
    Path("denoisers.py").write_text((REPOSITORY_ROOT / "benchmarks/denoisers.py").read_text())
    Path("factory.py").write_text(FACTORY_TEMPLATE.format(expression=expression))


def detect_model(expression, *settings):
    """Plan a study of the callable that `expression` builds from the exact `denoiser`, and return its model."""
    write_factory(expression)
    return build_test_plan("data.source=digits", "model.pretrained=factory.py:build", *settings).external_models[0]


def assert_samples_are_exact(model):
    """Compare samples at a study's default steps with exact ones. In [-1, 1], a wrong convention has RMSE ≥ 0.1."""
    network = denoisers.wrap_velocity(denoisers.build_exact_denoiser())
    expected = cfg_core.sample(network, range(10), 2, shape=(1, 8, 8), null_label=10, steps=40)
    actual = cfg_core.sample(model.load(torch.device("cpu")), range(10), 2, steps=10)
    assert (actual - expected).square().mean().sqrt() < 0.04


def test_edm_denoiser_is_detected_and_sampled_correctly():
    detected = detect_model("denoiser")
    assert (detected.declared_schedule, detected.predicts, detected.null_label) == ("edm", "clean", 10)
    assert detect_model("denoiser", "model.schedule=edm", "model.predicts=clean").key == detected.key
    assert_samples_are_exact(detected)


def test_edm_denoiser_that_rejects_zero_sigma_is_detected():
    expression = "lambda x, sigma, y: denoiser(x, sigma, y) if float(sigma.min()) > 0 else 1 / 0"
    assert detect_model(expression).declared_schedule == "edm"


@pytest.mark.parametrize(
    "convention",
    [
        "betas to 0.015",
        pytest.param("2000 timesteps", marks=pytest.mark.slow),
        pytest.param("4000 timesteps", marks=pytest.mark.slow),
        pytest.param("log-SNR, clean", marks=pytest.mark.slow),
        "data times 0.8, EDM",
        pytest.param("log sigma", marks=pytest.mark.slow),
    ],
)
def test_unknown_convention_is_rejected_with_declarable_settings(convention):
    with pytest.raises(InputError, match=r"model\.pretrained: .*model\.predicts") as error:
        detect_model(f"build_unknown_conventions(denoiser)[{convention!r}]")
    assert all(setting in str(error.value) for setting in ("model.schedule=edm", "beta_start", "timesteps", "betas:"))


@pytest.mark.parametrize(
    "schedule",
    [
        "{name: ddpm_linear, beta_start: 0.0002, beta_end: 0.03, timesteps: 800}",
        "{name: ddpm, betas: betas.txt}",
        "{name: ddpm, betas: betas.npy}",
    ],
)
def test_declared_betas_are_accepted_and_sampled_correctly(schedule):
    np.savetxt("betas.txt", np.linspace(2e-4, 0.03, 800))
    np.save("betas.npy", np.linspace(2e-4, 0.03, 800))
    model = detect_model("wrap_ddpm(denoiser, torch.linspace(2e-4, 0.03, 800))", f"model.schedule={schedule}")
    assert (model.predicts, model.unusual) == ("noise", {})
    assert len(model.schedule_name) < 80
    assert_samples_are_exact(model)


def test_documented_log_snr_wrapper_is_detected():
    network = "lambda x, t, y: denoiser(x, (-t / 2).exp(), y)"
    assert detect_model(f"lambda x, sigma, y: ({network})(x, -2 * sigma.log(), y)").declared_schedule == "edm"


@pytest.mark.slow
def test_complete_declaration_with_poor_fit_is_accepted_with_note():
    expression = "wrap_ddpm(denoiser, torch.linspace(1e-4, 0.015, 1000))"
    model = detect_model(expression, "model.schedule=ddpm_linear", "model.predicts=noise")
    assert "model.schedule" in model.notes[0]
    assert re.search(r"\d+%", model.notes[0])

    # The linear schedule is closer than the declared one, but it does not fit either, so it must not be suggested.
    with pytest.raises(InputError, match=r"^model\.pretrained: .*\d+%"):
        detect_model(expression, "model.schedule=ddpm_cosine", "model.predicts=noise")


@pytest.mark.parametrize(
    ("objective", "steps"),
    [
        pytest.param("velocity", 300, marks=pytest.mark.slow),
        pytest.param("clean", 400, marks=pytest.mark.slow),
        ("edm", 100),
    ],
)
def test_briefly_trained_model_is_detected(objective, steps):
    """These models fail the regression test, so the perturbation test determines the result."""
    (network,) = denoisers.train_models("mlp", objective, [steps], seed=0)
    torch.save(network.state_dict(), "weights.pt")
    expression = f"load_weights(SmallModel('mlp', {objective!r}))"
    model = detect_model(expression)
    assert (model.predicts, model.declared_schedule) == denoisers.OBJECTIVES[objective]


@pytest.mark.parametrize("predicts", ["clean", "noise"])
def test_ddim_on_edm_schedule_equals_euler_on_karras_sigmas(predicts):
    denoiser = denoisers.build_exact_denoiser()
    labels = torch.arange(10)

    def predict(x, sigma, y):
        clean = denoiser(x, sigma, y)
        return clean if predicts == "clean" else (x - clean) / sigma.view(-1, 1, 1, 1)

    noise = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    sigmas = torch.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 18) ** 7
    x = noise * (1 + 80**2) ** 0.5
    for sigma, next_sigma in zip(sigmas[:-1], sigmas[1:], strict=True):  # noqa: RUF007
        x = x + (next_sigma - sigma) * (x - denoiser(x, sigma.repeat(10), labels)) / sigma
    flow = Conventions.from_values("edm", predicts).build_flow(predict, (1, 8, 8), torch.arange(11))
    torch.testing.assert_close(
        cfg_core.sample(flow, labels, noise=noise, solver="ddim", steps=17), x, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["model.schedule={name: ddpm_linear, beta_end: 0.01}"], "beta_start"),
        (["model.schedule={name: ddpm_cosine, beta_start: 0.001, beta_end: 0.01}"], "ddpm_cosine"),
        (["model.schedule=ddpm"], "betas"),
        (["model.schedule={name: ddpm, betas: [0.9, 0.5, 0.1]}"], "cumulative alphas"),
        (["model.schedule={name: ddpm, betas: [0.1, 1.5]}"], "1.5"),
        (["model.schedule={name: ddpm, betas: missing.txt}"], "missing.txt"),
        (["model.schedule={name: edm, sigma_min: 100}"], "sigma_max"),
        (["model.schedule=edm", "model.predicts=velocity"], "clean.*noise"),
        (["model.schedule=edm", "model.time=[1,0]"], "sigma_max"),
    ],
)
def test_invalid_schedule_is_rejected(settings, expected):
    with pytest.raises(InputError, match=expected):
        detect_model("denoiser", *settings)


@pytest.mark.parametrize(
    ("expression", "settings", "remedy"),
    [
        ("lambda x, t, y: (denoiser(x, t, y), [])", [], "network(x, t, y)[0]"),
        ("lambda t, x, y: denoiser(x, t, y)", [], "network(t, x, y)"),
        ("lambda x, t, y: denoiser(x, t, y.get('label'))", [], '{"label": y}'),
        ("lambda x, t, y: denoiser(x, torch.ones(250)[t], y)", [], "timesteps: 250"),
        (
            "lambda x, t, y: 0 * x * torch.ones(950)[t, None, None, None]",
            ["model.schedule=ddpm_linear", "model.predicts=noise"],
            "timesteps: 250",
        ),
    ],
)
def test_call_error_includes_signature_and_remedy(expression, settings, remedy):
    with pytest.raises(InputError, match=r"model\.pretrained") as error:
        detect_model(expression, *settings)
    assert all(text in str(error.value) for text in ("model(x, t, y)", "float32 (N, 1, 8, 8)", "int64", remedy))


def test_call_error_includes_integer_timestep_error():
    with pytest.raises(InputError, match=r"With 1,000 integer timesteps: .*out of bounds.* 250"):
        detect_model("lambda x, t, y: denoiser(x, torch.ones(250)[t], y)")
