"""Tests of the sampler: forward pass counts, batching, noise, argument validation and the time shift."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfg_core import sample
from cfg_core.errors import InputError
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.registry import SCHEDULES, SOLVERS
from tests.support import build_reference_mixture, sample_normal


def record_labels(model):
    """Wrap `model.velocity`, and return a list that receives the labels of each call."""
    recorded_labels = []
    original_velocity = model.velocity

    def record_and_call(x, t, y):
        recorded_labels.append(y)
        return original_velocity(x, t, y)

    model.velocity = record_and_call
    return recorded_labels


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("guidance", "w"), [("cfg", 0), ("cfg", 1), ("cfg", 2), ({"name": "cfg", "interval": [0.5, 2]}, 2)], ids=str
)
def test_forward_pass_count_matches_model_calls(solver, guidance, w):
    model = build_reference_mixture()
    recorded_labels = record_labels(model)
    labels = torch.tensor([0, 1, 2])

    sampler = Sampler(guidance=guidance, solver=solver, steps=6)
    (batch,) = sampler.iter_batches(SamplingRequest(model, labels, w))

    assert batch.forward_pass_count == len(torch.cat(recorded_labels)) / len(labels)


@pytest.mark.parametrize(("w", "expected_labels"), [(0, {3}), (1, {0}), (2, {0, 3})])
def test_branch_with_zero_weight_is_not_evaluated(w, expected_labels):
    model = build_reference_mixture()
    recorded_labels = record_labels(model)
    sample(model, [0], w)
    assert set(torch.cat(recorded_labels).tolist()) == expected_labels


def test_negative_label_replaces_null_label():
    model = build_reference_mixture()
    recorded_labels = record_labels(model)
    sample(model, [0], 2, negative=[1])
    assert set(torch.cat(recorded_labels).tolist()) == {0, 1}


@given(st.integers(1, 120), st.sampled_from(["midpoint", "sde"]))
def test_samples_are_independent_of_batch_size(batch_size, solver):
    options = {"labels": torch.arange(101) % 3, "w": 2, "solver": solver, "steps": 2, "seed": 5}
    samples = sample(build_reference_mixture(), batch_size=batch_size, **options)
    torch.testing.assert_close(samples, sample(build_reference_mixture(), **options))
    assert len(samples.unique(dim=0)) == 101


def test_noise_depends_only_on_seed_and_sample_index():
    samples = sample(build_reference_mixture(), [0] * 5, seed=1)
    assert torch.equal(samples, sample(build_reference_mixture(), [0] * 70, seed=1)[:5])
    assert not torch.isclose(samples, sample(build_reference_mixture(), [0] * 5, seed=2)).any()


@pytest.mark.parametrize(("p", "valid_weight", "invalid_weights"), [(0, 1, [0, 2]), (1, 0, [1, 2])])
def test_weight_that_requires_untrained_branch_is_rejected(p, valid_weight, invalid_weights):
    model = build_reference_mixture()
    model.p = p
    assert sample(model, [0], valid_weight).isfinite().all()
    for w in invalid_weights:
        with pytest.raises(InputError, match=rf"w={w}\b.*p = {p}\b"):
            sample(model, [0], w)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"labels": ["cat"]}, r"labels=\['cat'\]"),
        ({"labels": [0.5]}, "labels.*float32"),
        ({"labels": [0, 7]}, r"labels.*\b7\b"),
        ({"negative": [-2]}, "negative.*-2"),
        ({"negative": [1, 2]}, r"negative.*\b2\b.*labels.*\b1\b"),
        ({"noise": torch.zeros(3, 2)}, r"noise.*\(3, 2\).*\(1, 2\)"),
        ({"w": float("nan")}, "w=nan"),
        ({"null_label": 9}, "null_label=9"),
    ],
)
def test_invalid_argument_error_names_argument_and_value(arguments, pattern):
    with pytest.raises(InputError, match=pattern):
        sample(build_reference_mixture(), **({"labels": [0], "w": 2} | arguments))


@pytest.mark.slow
def test_python_api_does_not_import_ray_or_mlflow():
    code = "import sys, cfg_core; [getattr(cfg_core, name) for name in cfg_core.__all__]; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    module_names = set(process.stdout.split())
    assert "torch" in module_names
    assert not {"ray", "mlflow"} & module_names


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_shift_scales_noise_level_of_every_step(schedule):
    def collect_noise_levels(shift):
        times = []

        def record_time(conditional, t):
            times.append(t)
            return conditional

        sample(build_reference_mixture(schedule), [0], guidance=record_time, solver="euler", steps=4, shift=shift)
        return [(1 - t) / t for t in times[1:]]  # The noise level at t = 0 is infinite.

    assert collect_noise_levels(3) == pytest.approx([3 * level for level in collect_noise_levels(1)])


def test_shifted_and_uniform_grids_converge_to_same_end_point():
    options = {"noise": sample_normal(3, *build_reference_mixture().shape), "solver": "rk4", "steps": 100}
    shifted_samples = sample(build_reference_mixture(), [0, 1, 0], 2, shift=3, **options)
    uniform_samples = sample(build_reference_mixture(), [0, 1, 0], 2, shift=1, **options)
    assert 0 < (shifted_samples - uniform_samples).abs().max() < 1e-4
