"""Tests of the built-in guidance methods against their formulas and against diffusers' guiders."""

from itertools import pairwise

import pytest
import torch
from diffusers import guiders

from cfg_core import GaussianMixture, sample
from cfg_core.errors import InputError
from cfg_core.flow.guidance import Guidance
from cfg_core.registry import GUIDANCE, SCHEDULES
from tests.support import TINY_SETTINGS, build_reference_mixture, build_test_plan, sample_normal

LABELS = torch.tensor([0, 1, 2, 0])
NOISE = sample_normal(4, 4, 2, 2, seed=3)
STEP_COUNT = 10


def build_latent_mixture(schedule="linear", std_scale=1.0):
    """Build a three-class mixture whose samples have four channels, as latent images do."""
    stds = std_scale * (0.3 + sample_normal(3, 4, 2, 2, seed=2).abs())
    return GaussianMixture([0.2, 0.3, 0.5], sample_normal(3, 4, 2, 2, seed=1), stds, [0, 1, 2], schedule)


def sample_with_guidance(guidance, w=3.0, model=None, **options):
    """Sample `LABELS` from `NOISE` with cfg-core, by default in `STEP_COUNT` Euler steps."""
    options = {"solver": "euler", "steps": STEP_COUNT} | options
    return sample(model or build_latent_mixture(), LABELS, w, noise=NOISE, guidance=guidance, **options)


def sample_with_formula(formula, weak_model=None):
    """Run a reference Euler loop on the linear path, with the velocity `formula(step, conditional, base, x, t)`."""
    model = build_latent_mixture()
    x = NOISE
    for step, (t, next_t) in enumerate(pairwise(torch.linspace(0, 1, STEP_COUNT + 1, dtype=torch.float64))):
        times = t.expand(len(x))
        conditional = model.velocity(x, times, LABELS)
        if weak_model is None:
            base = model.velocity(x, times, torch.full_like(LABELS, model.null_label))
        else:
            base = weak_model.velocity(x, times, LABELS)
        x = x + (next_t - t) * formula(step, conditional, base, x, t)
    return x


def sample_with_diffusers(guider, uses_clean_estimates=False, weak_model=None):
    """Run the reference loop with a diffusers guider, applied to the velocities or to the clean estimates."""

    def apply_guider(step, conditional, base, x, t):
        guider.set_state(step, STEP_COUNT, t)
        guider._count_prepared = 2
        if not uses_clean_estimates:
            return guider.forward(conditional, base).pred

        if step == 0:
            guider.prepare_inputs({})  # This creates APG's momentum buffer.
        guided_clean = guider.forward(x + (1 - t) * conditional, x + (1 - t) * base).pred
        return (guided_clean - x) / (1 - t)

    return sample_with_formula(apply_guider, weak_model)


def test_cfg_matches_formula_on_all_channels():
    expected = sample_with_formula(lambda step, conditional, base, x, t: 2 * conditional - base)
    torch.testing.assert_close(sample_with_guidance("cfg", 2), expected)


@pytest.mark.parametrize(
    ("weight_schedule", "g"),
    [("rising", lambda t: 2 * t), ("falling", lambda t: 2 - 2 * t), ("middle", lambda t: 6 * t * (1 - t))],
)
def test_weight_schedule_matches_formula(weight_schedule, g):
    expected = sample_with_formula(lambda step, conditional, base, x, t: base + (1 + 2 * g(t)) * (conditional - base))
    torch.testing.assert_close(sample_with_guidance({"name": "cfg", "weight": weight_schedule}), expected)


@pytest.mark.parametrize(
    ("guidance", "guider_class", "guider_options"),
    [
        ("cfg", guiders.ClassifierFreeGuidance, {}),
        ({"name": "cfg", "rescale": 0.7}, guiders.ClassifierFreeGuidance, {"guidance_rescale": 0.7}),
        # Steps 2 to 6 of 10 run from t = 0.2 to 0.7, where the noise level (1 − t)/t falls from 4 to 3/7.
        ({"name": "cfg", "interval": [3 / 7, 4]}, guiders.ClassifierFreeGuidance, {"start": 0.2, "stop": 0.7}),
        ("cfg_zero_star", guiders.ClassifierFreeZeroStarGuidance, {"zero_init_steps": 0}),
        ({"name": "cfg_zero_star", "zero_init": 0.2}, guiders.ClassifierFreeZeroStarGuidance, {"zero_init_steps": 2}),
    ],
)
def test_cfg_variants_match_diffusers(guidance, guider_class, guider_options):
    expected = sample_with_diffusers(guider_class(3.0, **guider_options))
    torch.testing.assert_close(sample_with_guidance(guidance), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("eta", "momentum", "radius"), [(0, -0.5, None), (0.3, 0.4, 0.5), (0, 0, 1.0)])
def test_apg_matches_diffusers(eta, momentum, radius):
    # use_original_formulation selects the paper's formula, in which the scale is w − 1.
    guider = guiders.AdaptiveProjectedGuidance(2.0, momentum, radius or 0, eta=eta, use_original_formulation=True)
    actual = sample_with_guidance({"name": "apg", "eta": eta, "momentum": momentum, "radius": radius})
    torch.testing.assert_close(actual, sample_with_diffusers(guider, uses_clean_estimates=True))


def test_autoguidance_matches_diffusers():
    weak_model = build_latent_mixture(std_scale=1.5)
    guider = guiders.AutoGuidance(3.0, auto_guidance_layers=0, dropout=0.1)
    actual = sample_with_guidance("autoguidance", weak=weak_model)
    torch.testing.assert_close(actual, sample_with_diffusers(guider, weak_model=weak_model))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "guidance",
    [
        {"name": "apg", "eta": 1, "momentum": 0},
        {"name": "cfg", "interval": [0, 1e9]},
        {"name": "cfg", "rescale": 1e-12},
        "classifier",
    ],
    ids=str,
)
def test_neutral_options_reduce_to_cfg(guidance, schedule):
    options = {"model": build_latent_mixture(schedule), "solver": "midpoint"}
    actual = sample_with_guidance(guidance, **options)
    torch.testing.assert_close(actual, sample_with_guidance("cfg", **options), atol=1e-4, rtol=0)


def test_autoguidance_with_unconditional_weak_model_equals_cfg():
    model = build_latent_mixture()
    weak_model = build_latent_mixture()
    weak_model.velocity = lambda x, t, y: model.velocity(x, t, torch.full_like(y, model.null_label))
    torch.testing.assert_close(sample_with_guidance("autoguidance", weak=weak_model), sample_with_guidance("cfg"))


@pytest.mark.parametrize("name", [name for name in GUIDANCE if GUIDANCE[name].is_conditional_at_one])
def test_method_equals_vanilla_at_weight_one(name):
    torch.testing.assert_close(sample_with_guidance(name, 1), sample_with_guidance("vanilla", 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "guidance",
    [
        "cfg_zero_star",
        {"name": "apg", "momentum": 0},
        {"name": "cfg", "rescale": 0.7},
        {"name": "classifier", "weight": "rising"},
        {"name": "cfg", "interval": [0.5, 3]},
    ],
    ids=str,
)
def test_guidance_is_invariant_to_schedule(guidance):
    solver = {"name": "dopri5", "tolerance": 1e-6}
    linear_samples = sample_with_guidance(guidance, 2, build_latent_mixture("linear"), solver=solver)
    cosine_samples = sample_with_guidance(guidance, 2, build_latent_mixture("cosine"), solver=solver)
    torch.testing.assert_close(linear_samples, cosine_samples, atol=2e-3, rtol=0)


def test_apg_momentum_updates_once_per_step():
    """Both evaluations of a single midpoint step must read the initial, empty momentum buffer."""
    options = {"solver": "midpoint", "steps": 1}
    expected = sample_with_guidance({"name": "apg", "momentum": 0}, **options)
    torch.testing.assert_close(sample_with_guidance("apg", **options), expected)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guidance": "apg", "solver": "dopri5"}, "apg.*momentum.*dopri5"),
        ({"guidance": {"name": "cfg_zero_star", "zero_init": 0.04}, "steps": 1}, r"steps=1.*zero_init=0\.04"),
        ({"guidance": "vanilla"}, "w=2.*vanilla"),
        ({"guidance": "autoguidance"}, "autoguidance.*`weak`"),
        ({"guidance": {"name": "autoguidance", "weak_steps": 1}}, "weak_steps=1.*weak_width=1"),
        ({"guidance": {"name": "cfg", "interval": [3, 1]}}, r"interval=\[3, 1\]"),
        ({"guidance": {"name": "cfg", "eta": 1}}, r"\beta\b"),
    ],
)
def test_invalid_guidance_config_is_rejected(options, pattern):
    with pytest.raises(InputError, match=pattern):
        sample(build_reference_mixture(), [0], 2, **options)


class AmplifiedGuidance(Guidance):
    """A method that only this module defines: CFG at the weight 1 + `gain` (w − 1)."""

    gain: float = 2.0

    is_affine = False

    def combine_velocities(self, base, conditional, w, x, coefficients, state):
        return conditional + self.gain * (w - 1) * (conditional - base)


def test_new_method_requires_only_class_and_registry_entry(monkeypatch):
    # Registry entries are import paths within cfg_core, so the class is attached to one of its modules.
    monkeypatch.setattr("cfg_core.flow.guidance.AmplifiedGuidance", AmplifiedGuidance, raising=False)
    monkeypatch.setitem(GUIDANCE._import_paths, "amplified", "flow.guidance:AmplifiedGuidance")

    torch.testing.assert_close(sample_with_guidance("amplified", 2), sample_with_guidance("cfg", 3))

    plan = build_test_plan(*TINY_SETTINGS, "sample.guidance=[{name: amplified, gain: 3}]")
    assert "amplified(gain=3)" in {str(row.task.sampler.guidance) for row in plan.evaluations}
