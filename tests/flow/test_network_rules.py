"""Tests of custom guidance functions that call the network, of CFG++ and of the option `channels`."""

from itertools import pairwise

import pytest
import torch

import cfg_core
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.models.external.discrete import DDPM
from cfg_core.models.external.flow_adapter import TimestepFlow
from cfg_core.registry import SCHEDULES, SOLVERS
from tests.support import build_reference_mixture, sample_normal

LABELS = torch.tensor([0, 1, 0, 1])
STEP_COUNT = 8
FIXED_STEP_SOLVERS = [name for name in SOLVERS if not SOLVERS[name].adaptive]


def apply_cfg_in_two_calls(velocity, x, t, y, null_label, w):
    unconditional = velocity(x, t, null_label)
    return unconditional + w * (velocity(x, t, y) - unconditional)


def apply_cfg_in_one_call(velocity, x, t, y, null_label, w):
    labels = torch.cat([torch.full_like(y, null_label), y])
    unconditional, conditional = velocity(torch.cat([x, x]), t, labels).chunk(2)
    return unconditional.lerp(conditional, w)


def apply_cfg_plus_plus(conditional, unconditional, w, x, t, t_next):
    clean = x + (1 - t) * unconditional.lerp(conditional, w)
    noise = x - t * unconditional
    return (t_next * clean + (1 - t_next) * noise - x) / (t_next - t)


def draw_batch(model, guidance, w=2.5, solver="euler", negative=None, **options):
    sampler = Sampler.from_mapping({"guidance": guidance, "solver": solver, "steps": STEP_COUNT} | options)
    noise = sample_normal(len(LABELS), *model.shape)
    (batch,) = sampler.iter_batches(SamplingRequest(model, LABELS, w, noise=noise, negative=negative))
    return batch


def assert_batches_match(actual, expected):
    torch.testing.assert_close(actual.samples, expected.samples)
    assert actual.forward_pass_count == expected.forward_pass_count


@pytest.mark.parametrize("solver", FIXED_STEP_SOLVERS)
@pytest.mark.parametrize("schedule", ["linear", "polynomial"])
@pytest.mark.parametrize(
    ("function", "options"), [(apply_cfg_in_two_calls, {"interval": [0.5, 3]}), (apply_cfg_in_one_call, {})]
)
def test_cfg_through_velocity_equals_cfg_in_samples_and_forward_passes(solver, schedule, function, options):
    model = build_reference_mixture(schedule)
    actual = draw_batch(model, {"name": function} | options, solver=solver)
    assert_batches_match(actual, draw_batch(model, {"name": "cfg"} | options, solver=solver))


def test_cfg_through_velocity_equals_cfg_with_negative_labels_on_another_grid():
    model = build_reference_mixture()
    options = {"negative": 1 - LABELS, "grid": "cosine", "shift": 2}
    assert_batches_match(draw_batch(model, apply_cfg_in_one_call, **options), draw_batch(model, "cfg", **options))


def test_external_model_with_discrete_timesteps_receives_keyword_arguments():
    def predict_noise(x, t, y, gain=1.0):
        return gain * torch.tanh(x + y[:, None] + t[:, None] / 1000)

    def build_flow(network):
        return TimestepFlow(network, "noise", (2,), DDPM(name="ddpm_linear"), torch.arange(3), (999, 0), 1)

    def apply_gain(velocity, x, t, y, model):
        assert model is predict_noise
        return velocity(x, t, y, gain=0.5)

    model = build_flow(predict_noise)
    options = {"solver": "midpoint"}  # Its times lie halfway between two timesteps, where rounding matters.
    assert_batches_match(draw_batch(model, apply_cfg_in_two_calls, **options), draw_batch(model, "cfg", **options))

    scaled_model = build_flow(lambda x, t, y: predict_noise(x, t, y, gain=0.5))
    assert_batches_match(draw_batch(model, apply_gain, w=1), draw_batch(scaled_model, "vanilla", w=1))


def test_velocity_at_another_time_is_on_linear_path():
    linear_model = build_reference_mixture()

    def assert_linear_velocity(velocity, x, y):
        actual = velocity(x, 0.3, y)
        torch.testing.assert_close(actual, linear_model.velocity(x, x.new_full([len(x)], 0.3), y))
        return actual

    assert draw_batch(build_reference_mixture("cosine"), assert_linear_velocity, w=1).forward_pass_count == STEP_COUNT


def test_partial_batches_and_backward_passes_are_counted():
    def evaluate_half_batch(conditional, velocity, x, t, y):
        velocity(x[:2], t, y[:2])
        return conditional

    def compute_velocity_gradient(velocity, x, t, y):
        with torch.enable_grad():
            x = x.requires_grad_()
            return torch.autograd.grad(velocity(x, t, y).sum(), x)[0]

    model = build_reference_mixture()
    assert draw_batch(model, evaluate_half_batch, w=1).forward_pass_count == 1.5 * STEP_COUNT
    assert draw_batch(model, compute_velocity_gradient, w=1).forward_pass_count == 2 * STEP_COUNT


@pytest.mark.parametrize("solver", FIXED_STEP_SOLVERS)
def test_t_next_is_first_step_boundary_after_t(solver):
    time_pairs = []

    def record_times(conditional, t, t_next):
        time_pairs.append((t, t_next))
        return conditional

    draw_batch(build_reference_mixture(), record_times, w=1, solver=solver, steps=10)
    assert len(time_pairs) >= 10
    for t, t_next in time_pairs:
        assert t_next == pytest.approx((int(t * 10 + 1e-6) + 1) / 10)


def test_variadic_function_receives_no_network_arguments():
    def assert_basic_arguments(**arguments):
        assert set(arguments) == {"conditional", "unconditional", "w", "x", "t"}
        return arguments["conditional"]

    draw_batch(build_reference_mixture(), assert_basic_arguments)


def test_out_of_memory_error_is_not_wrapped():
    def raise_out_of_memory(velocity):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        draw_batch(build_reference_mixture(), raise_out_of_memory, w=1)


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda velocity, x, t, y: velocity(x[0], t, y), r"x of shape \(2,\)"),
        (lambda velocity, x, y: velocity(x, 1.5, y), r"t=1\.5"),
        (lambda velocity, x, t, y: velocity(x, t, y[:1]), r"y of shape \(1,\)"),
        (lambda velocity, x, t, y: velocity(x, t, y, skip=1), "skip"),
    ],
)
def test_invalid_velocity_call_is_rejected(function, pattern):
    with pytest.raises(cfg_core.InputError, match=rf"sample\.guidance.*{pattern}"):
        draw_batch(build_reference_mixture(), function, w=1)


@pytest.mark.parametrize("guidance", ["cfg_pp", apply_cfg_plus_plus])
def test_method_that_uses_step_times_rejects_adaptive_solver(guidance):
    with pytest.raises(cfg_core.InputError, match=r"sample\.solver=dopri5"):
        draw_batch(build_reference_mixture(), guidance, solver="dopri5")


@pytest.mark.parametrize(("schedule", "solver"), [("linear", "euler"), ("linear", "ddim"), ("cosine", "ddim")])
@pytest.mark.parametrize("scale", [0, 0.6, 1])
def test_cfg_pp_matches_published_update(schedule, solver, scale):
    model = build_reference_mixture(schedule)
    path = SCHEDULES.build(schedule)

    x = sample_normal(len(LABELS), *model.shape)
    for start, end in pairwise(torch.linspace(0, 1, STEP_COUNT + 1, dtype=torch.float64)):
        conditional = model.velocity(x, start.expand(len(x)), LABELS)
        unconditional = model.velocity(x, start.expand(len(x)), torch.full_like(LABELS, model.null_label))
        clean = path.at(start).predict_clean(unconditional + scale * (conditional - unconditional), x)
        x = path.at(end).alpha * clean + path.at(end).beta * path.at(start).predict_noise(unconditional, x)

    batch = draw_batch(model, {"name": "cfg_pp", "normalize": False}, w=scale, solver=solver)
    torch.testing.assert_close(batch.samples, x)
    assert batch.forward_pass_count == (2 if scale else 1) * STEP_COUNT
    torch.testing.assert_close(draw_batch(model, apply_cfg_plus_plus, w=scale, solver=solver).samples, x)


@pytest.mark.parametrize("step_count", [1, 6, 50])
def test_normalized_cfg_pp_weight_is_mean_cfg_weight(step_count):
    def compute_constant_velocity(x, t, y):
        return torch.ones_like(x) * (y[:, None] == 0)

    def compute_displacement(guidance, w):
        noise = torch.zeros(1, 1, dtype=torch.float64)
        options = {"noise": noise, "null_label": 1, "solver": "euler", "steps": step_count}
        return cfg_core.sample(compute_constant_velocity, [0], w, guidance=guidance, **options).item()

    assert compute_displacement("cfg_pp", 2.5) == pytest.approx(compute_displacement("cfg", 2.5))
    scale = 2.5 * 6 * step_count / ((step_count + 1) * (step_count + 2))
    assert compute_displacement({"name": "cfg_pp", "normalize": False}, scale) == pytest.approx(2.5)


@pytest.mark.parametrize("w", [0, 2.5])
def test_channels_guides_leading_channels_and_leaves_others_conditional(w):
    def guide_first_channel(conditional, unconditional, w):
        return torch.cat([unconditional.lerp(conditional, w)[:, :1], conditional[:, 1:]], 1)

    model = build_reference_mixture("cosine")
    expected = draw_batch(model, guide_first_channel, w)
    assert_batches_match(draw_batch(model, {"name": "cfg", "channels": 1}, w), expected)
    actual = draw_batch(model, {"name": apply_cfg_in_two_calls, "channels": 1}, w)
    torch.testing.assert_close(actual.samples, expected.samples)


@pytest.mark.parametrize(
    "function",
    [
        lambda conditional, channels: conditional,
        lambda conditional, channels=2: conditional,
        lambda conditional, **options: conditional,
    ],
)
def test_channels_is_rejected_for_function_that_accepts_it(function):
    with pytest.raises(cfg_core.InputError, match=r"sample\.guidance: channels=1"):
        draw_batch(build_reference_mixture(), {"name": function, "channels": 1}, w=1)


@pytest.mark.parametrize("name", ["cfg", "vanilla"])
def test_invalid_channels_is_rejected(name):
    with pytest.raises(cfg_core.InputError, match="channels=3"):
        draw_batch(build_reference_mixture(), {"name": name, "channels": 3}, w=1)
