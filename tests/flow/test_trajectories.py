"""Tests of a teacher's trajectories and of the student's loss and sampler, against exact flows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cfg_core import GaussianMixture, sample
from cfg_core.errors import InputError
from cfg_core.flow.model import Flow
from cfg_core.flow.noise import sample_noise
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.flow.students import WeightEmbedding, build_student_sampler, use_guidance_weight
from cfg_core.flow.trajectories import (
    SEGMENT_COUNT,
    TrajectoryBatch,
    build_trajectory_sampler,
    compute_trajectory_loss,
    interpolate_states,
    sample_trajectories,
)
from cfg_core.registry import SCHEDULES
from tests.support import build_reference_mixture, sample_normal

MEAN = 2.0
STD = 0.5
LABELS = torch.zeros(7, dtype=torch.long)


def compute_exact_states(noise, step_count):
    """Return the states of the flow of N(MEAN, STD²) on the linear path, (N, step_count + 1, D)."""
    t = torch.linspace(0, 1, step_count + 1)[:, None]
    return t * MEAN + ((t * STD) ** 2 + (1 - t) ** 2).sqrt() * noise[:, None]


class PerfectStudent(nn.Module, Flow):
    """Has the exact mean velocity of N(MEAN, STD²) over each of `step_count` steps, on `schedule`."""

    def __init__(self, schedule, step_count):
        super().__init__()
        self.schedule = SCHEDULES.build(schedule)
        self.shape = (2,)
        self.null_label = 1
        self.step_count = step_count

    def get_network(self):
        return self

    def velocity(self, x, t, y):
        coefficients = self.schedule.at(reshape_per_sample(t, x))
        start = coefficients.linear_time
        end = start + 1 / self.step_count
        linear_x = x / coefficients.scale
        noise = (linear_x - start * MEAN) / torch.hypot(start * STD, 1 - start)
        next_x = end * MEAN + torch.hypot(end * STD, 1 - end) * noise
        return coefficients.from_linear((next_x - linear_x) * self.step_count, x)


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("linear", {"solver": "midpoint", "steps": 40}),
        ("cosine", {"solver": "rk4", "steps": 50}),
        ("cosine", {"solver": "heun", "steps": 60, "grid": "polynomial", "shift": 2}),
        ("linear_vp", {"solver": "dopri5", "steps": 1, "grid": "linear"}),
        ("cosine", {"solver": "sde", "steps": 600}),
    ],
)
def test_trajectories_match_exact_gaussian_flow(schedule, settings):
    model = GaussianMixture([1.0], [[MEAN, MEAN]], [[STD, STD]], [0], schedule=schedule)
    sampler = build_trajectory_sampler(Sampler.from_mapping({"guidance": "cfg", **settings}))
    states = sample_trajectories(sampler, SamplingRequest(model, LABELS, 1.0, seed=3), batch_size=4)
    expected = compute_exact_states(sample_noise(3, range(len(LABELS)), (2,)), SEGMENT_COUNT)
    torch.testing.assert_close(states.float(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("guidance", ["cfg", "apg", "cfg_pp", {"name": "cfg", "interval": [0.5, 3]}], ids=str)
def test_trajectories_end_at_teacher_samples(guidance):
    model = build_reference_mixture("cosine")
    settings = {"guidance": guidance, "solver": "euler", "steps": 5}
    states = sample_trajectories(Sampler.from_mapping(settings), SamplingRequest(model, LABELS, 2.0), batch_size=3)
    torch.testing.assert_close(states[:, -1], sample(model, LABELS, 2.0, batch_size=3, **settings), atol=0, rtol=0)


@given(st.lists(st.floats(0.01, 0.99), max_size=6, unique=True), st.integers(1, 12))
def test_interpolation_is_exact_on_straight_trajectory(inner_times, segment_count):
    times = [0.0, *sorted(inner_times), 1.0]
    start, slope = sample_normal(2, 3, 4).double()
    states = interpolate_states([start + t * slope for t in times], times, segment_count)
    expected = [start + index / segment_count * slope for index in range(segment_count + 1)]
    torch.testing.assert_close(states, torch.stack(expected, 1))


@pytest.mark.parametrize("schedule", ["linear", "cosine", "polynomial", "linear_vp"])
@pytest.mark.parametrize("step_count", [1, 3])
def test_student_with_zero_loss_reproduces_teacher(schedule, step_count):
    noise = sample_normal(len(LABELS), 2)
    states = compute_exact_states(noise, step_count)
    batch = TrajectoryBatch.from_states(states, torch.arange(len(LABELS)) % step_count, LABELS, torch.ones(len(LABELS)))
    student = PerfectStudent(schedule, step_count)
    assert compute_trajectory_loss(student, batch).max() < 1e-4

    (result,) = build_student_sampler(step_count, (1, 3)).iter_batches(
        SamplingRequest(student, LABELS, 2.0, noise=noise)
    )
    torch.testing.assert_close(result.samples, states[:, -1], atol=1e-3, rtol=0)
    assert result.forward_pass_count == step_count

    shifted_losses = compute_trajectory_loss(student, batch._replace(velocity=batch.velocity + 0.5))
    torch.testing.assert_close(shifted_losses, torch.full([len(LABELS)], 0.4901), atol=1e-3, rtol=0)


def test_student_refuses_weight_outside_training_range():
    request = SamplingRequest(PerfectStudent("linear", 1), LABELS, 3.5)
    with pytest.raises(InputError, match=r"w=3\.5.*w=1.*w=3\b"):
        next(build_student_sampler(1, (1, 3)).iter_batches(request))


def test_weight_embedding_starts_as_identity_without_using_global_generator():
    random_state = torch.get_rng_state()
    embedding = WeightEmbedding(5)
    assert torch.equal(torch.get_rng_state(), random_state)

    time_embedding = sample_normal(3, 5)
    flow = PerfectStudent("linear", 1)
    flow.embedding = embedding
    with use_guidance_weight(flow, torch.tensor([-1.0, 0.0, 7.0])):
        assert torch.equal(embedding(time_embedding), time_embedding)
    assert embedding.w is None
