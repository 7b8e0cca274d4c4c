"""Guidance over several conditions, against an exact mixture with two label factors."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.special import softmax

import cfg_core
from cfg_core.errors import InputError
from cfg_core.flow.loss import draw_training_batch
from cfg_core.flow.noise import create_generator, sample_noise
from cfg_core.flow.sampling import Sampler, SamplingRequest

# The factors are correlated and the components overlap, so the order of the conditions matters.
WEIGHTS = np.array([0.35, 0.1, 0.15, 0.3, 0.1])
MEANS = np.array([[-1, -0.8], [-0.7, 1], [1, -1], [0.8, 0.9], [0.1, 0.2]])
STDS = np.array([[0.6, 0.5], [0.5, 0.7], [0.8, 0.5], [0.5, 0.6], [0.7, 0.7]])
FACTORS = {"side": np.array([0, 0, 1, 1, 0]), "height": np.array([0, 1, 0, 1, 1])}
CONDITIONS = {"side": [0, 0, 1, 1], "height": [0, 1, 0, 1]}
NOISE = sample_noise(0, range(4), (2,)).double()


@pytest.fixture
def mixture():
    return cfg_core.GaussianMixture(WEIGHTS, MEANS, STDS, FACTORS)


def compute_exact_velocity(x, t, is_selected):
    """Return the linear path's velocity of the selected components, independently of the package."""
    variances = t**2 * STDS**2 + (1 - t) ** 2
    residuals = x - t * MEANS
    log_joint = np.log(WEIGHTS) - (residuals**2 / variances + np.log(variances)).sum(1) / 2
    velocities = MEANS + (t * STDS**2 - (1 - t)) * residuals / variances
    return softmax(log_joint[is_selected]) @ velocities[is_selected]


def integrate_exactly(row, side_weight, height_weight):
    has_side = FACTORS["side"] == CONDITIONS["side"][row]
    has_both = has_side & (FACTORS["height"] == CONDITIONS["height"][row])

    def compute_guided_velocity(t, x):
        u0, u1, u2 = (compute_exact_velocity(x, t, mask) for mask in (np.ones(5, bool), has_side, has_both))
        return u0 + side_weight * (u1 - u0) + height_weight * (u2 - u1)

    return solve_ivp(compute_guided_velocity, (0, 1), NOISE[row].numpy(), rtol=1e-9, atol=1e-9).y[:, -1]


@pytest.mark.parametrize("weights", [(1, 1), (3, 1.5), (1, 4), (2, 0), (0, 2), (2.5, 2.5)])
def test_samples_match_the_exact_guided_flow(mixture, weights):
    samples = cfg_core.sample(mixture, CONDITIONS, weights, noise=NOISE, solver="rk4", steps=16)

    expected = np.stack([integrate_exactly(row, *weights) for row in range(4)])
    np.testing.assert_allclose(samples, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("weights", "expected_branches"),
    [((3, 2), {0, 1, 2}), ((1, 2), {1, 2}), ((2, 2), {0, 2}), ((2, 0), {0, 1}), ((1, 1), {2}), ((0, 0), {0})],
)
def test_branches_with_a_zero_coefficient_are_not_evaluated(mixture, weights, expected_branches):
    prefix_lengths = []

    def record_velocity(x, t, y):
        prefix_lengths.extend([sum(labels is not None for labels in y.values())] * len(x))
        return cfg_core.GaussianMixture.velocity(mixture, x, t, y)

    mixture.velocity = record_velocity
    sampler = Sampler(guidance="cfg", solver="euler", steps=1, later_weights={"height": weights[1]})
    (batch,) = sampler.iter_batches(SamplingRequest(mixture.bind_conditions(CONDITIONS), torch.arange(4), weights[0]))

    assert sorted(prefix_lengths) == sorted([*expected_branches] * 4)
    assert batch.forward_pass_count == len(expected_branches)
    assert sampler.effective_guidance.get_prefix_lengths(weights[0]) == expected_branches


@pytest.mark.parametrize(
    "options", [{}, {"interval": [0.3, 3]}, {"weight": "rising"}, {"rescale": 0.7}, {"channels": 1}]
)
def test_equal_weights_give_cfg_on_the_joint_label(mixture, options):
    joint_mixture = cfg_core.GaussianMixture(WEIGHTS, MEANS, STDS, 2 * FACTORS["side"] + FACTORS["height"])
    arguments = {"w": 2.5, "noise": NOISE, "guidance": {"name": "cfg", **options}, "steps": 4}

    expected = cfg_core.sample(joint_mixture, [0, 1, 2, 3], **arguments)
    torch.testing.assert_close(cfg_core.sample(mixture, CONDITIONS, **arguments), expected)


def test_batched_first_weights_equal_separate_calls(mixture):
    sampler = Sampler(guidance="cfg", solver="midpoint", steps=3, later_weights={"height": 2})
    request = SamplingRequest(mixture.bind_conditions(CONDITIONS), torch.arange(4), 1.5)

    expected = [cfg_core.sample(mixture, CONDITIONS, [w, 2], steps=3) for w in (1.5, 3)]
    torch.testing.assert_close(sampler.sample_at_weights(request, range(4), [1.5, 3]).samples, torch.cat(expected))


def test_plain_callable_receives_a_dictionary_of_conditions(mixture):
    samples = cfg_core.sample(mixture.velocity, CONDITIONS, {"height": 3}, noise=NOISE, steps=3)

    torch.testing.assert_close(samples, cfg_core.sample(mixture, CONDITIONS, [1, 3], noise=NOISE, steps=3))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"guidance": "apg"}, "apg"),
        ({"guidance": "vanilla", "w": [1, 2]}, "w.height=2"),
        ({"w": {"depth": 2}}, "depth"),
        ({"w": [1, 2, 3]}, r"w=\[1, 2, 3\]"),
        ({"labels": {"side": [0]}}, "height"),
        ({"labels": {"side": [0], "height": [0, 1]}}, "height has 2"),
        ({"labels": {"side": [0], "height": [2]}}, "height=2"),
        ({"w": 2, "negative": [1, 0, 3, 2]}, "negative"),
    ],
)
def test_invalid_arguments_are_rejected(mixture, arguments, expected_text):
    with pytest.raises(InputError, match=expected_text):
        cfg_core.sample(mixture, **{"labels": CONDITIONS} | arguments)


@pytest.mark.parametrize(("p", "valid_weights", "invalid_weights"), [(0, [1, 1], [2, 2]), (1, [2, 0], [1, 1])])
def test_untrained_branch_of_a_later_condition_is_rejected(mixture, p, valid_weights, invalid_weights):
    mixture.later_p = {"height": p}

    assert cfg_core.sample(mixture, CONDITIONS, valid_weights, steps=1).isfinite().all()
    with pytest.raises(InputError, match=f"p.height = {p}"):
        cfg_core.sample(mixture, CONDITIONS, invalid_weights)


def test_conditions_are_dropped_independently():
    clean = torch.zeros(40_000, 1)
    single = draw_training_batch(clean, clean, 0.2, "uniform", create_generator(0))
    dropped = draw_training_batch(clean, clean, 0.2, "uniform", create_generator(0), [0.5, 0.2]).dropped

    assert torch.equal(dropped[:, 0], single.dropped)
    torch.testing.assert_close(dropped.float().mean(0), torch.tensor([0.2, 0.5, 0.2]), atol=0.01, rtol=0)
    torch.testing.assert_close(dropped.float().T.corrcoef(), torch.eye(3), atol=0.02, rtol=0)
