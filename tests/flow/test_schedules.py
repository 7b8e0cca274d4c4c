"""Tests of the noise schedules and of the conversions between velocity, data and noise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfg_core.flow.schedules import Schedule
from cfg_core.registry import SCHEDULES
from tests.support import sample_normal

SCHEDULE_STRATEGY = st.sampled_from([*SCHEDULES, {"name": "polynomial", "n": 3.5}]).map(SCHEDULES.build)
TIME_STRATEGY = st.floats(0.01, 0.99)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_interpolates_from_noise_to_data(name):
    schedule: Schedule = SCHEDULES.build(name)
    coefficients = schedule.exactly_at(torch.tensor([0.0, 1.0], dtype=torch.float64))
    assert coefficients.alpha.tolist() == pytest.approx([0, 1])
    assert coefficients.beta.tolist() == pytest.approx([1, 0])


@given(SCHEDULE_STRATEGY, TIME_STRATEGY)
def test_derivatives_match_finite_differences(schedule: Schedule, t: float):
    h = 1e-6
    before = schedule.at(t - h)
    after = schedule.at(t + h)
    coefficients = schedule.at(t)

    d_alpha = float(after.alpha - before.alpha) / (2 * h)
    d_beta = float(after.beta - before.beta) / (2 * h)
    assert d_alpha == pytest.approx(float(coefficients.d_alpha), rel=1e-5, abs=1e-8)
    assert d_beta == pytest.approx(float(coefficients.d_beta), rel=1e-5, abs=1e-8)


@given(SCHEDULE_STRATEGY, TIME_STRATEGY)
def test_conversions_recover_clean_sample_and_noise(schedule: Schedule, t: float):
    coefficients = schedule.at(t)
    clean, noise = sample_normal(2, 5)
    x = coefficients.add_noise(clean, noise)
    u = coefficients.compute_velocity(clean, noise)

    torch.testing.assert_close(coefficients.predict_clean(u, x), clean)
    torch.testing.assert_close(coefficients.predict_noise(u, x), noise)
    torch.testing.assert_close(coefficients.to_linear(u, x), clean - noise)
    torch.testing.assert_close(coefficients.from_linear(clean - noise, x), u)


@given(SCHEDULE_STRATEGY, TIME_STRATEGY)
def test_time_of_inverts_linear_time(schedule: Schedule, t: float):
    assert float(schedule.time_of(schedule.at(t).linear_time)) == pytest.approx(t)
