"""A teacher's trajectories from noise to samples, and the loss that fits a student's few steps to them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfg_core.flow.model import Flow
from cfg_core.flow.sampling import Sampler, SamplingRequest
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.flow.solvers import SDESolver, Solver, SolverContext, SolverStep, VelocityField
from cfg_core.flow.students import use_guidance_weight
from cfg_core.registry import SOLVERS

# A trajectory is stored at the ends of this many equal segments of the linear path, whatever the students' steps are.
SEGMENT_COUNT = 8
_ADAPTIVE_SUBSTITUTE_STEPS = 32
_HUBER_THRESHOLD = 0.01  # The RMS error c below which the loss is quadratic.


def build_trajectory_sampler(sampler: Sampler) -> Sampler:
    """Return `sampler`, with a deterministic fixed-step solver in place of any other.

    A student's sample is a function of its initial noise, so it cannot follow an SDE: DDIM, which has the same
    marginals, replaces that solver. Many midpoint steps replace an adaptive solver, whose states are not observable.
    """
    if isinstance(sampler.solver, SDESolver):
        return sampler.model_copy(update={"solver": SOLVERS.build("ddim")})
    if sampler.solver.adaptive:
        return sampler.model_copy(update={"solver": SOLVERS.build("midpoint"), "steps": _ADAPTIVE_SUBSTITUTE_STEPS})
    return sampler


def interpolate_states(states: Sequence[Tensor], times: Sequence[float], segment_count: int) -> Tensor:
    """Interpolate a trajectory linearly, at the ends of `segment_count` equal segments of [0, 1].

    Args:
        states: The states at `times`, each (N, *shape).
        times: Increasing times from 0 to 1.
        segment_count: The number of segments, K.

    Returns:
        The states at the times k / K, (N, K + 1, *shape). The first and the last are those of `states`.
    """
    positions = np.interp(np.linspace(0, 1, segment_count + 1), times, np.arange(len(times)))
    interpolated = []
    for position in positions.tolist():
        index = min(int(position), len(times) - 2)
        interpolated.append(states[index].lerp(states[index + 1], position - index))
    return torch.stack(interpolated, 1)


class _RecordingSolver(Solver):
    """Runs `solver`, and passes each batch's trajectory on the linear path to `on_trajectory`."""

    solver: Any
    on_trajectory: Callable[[Tensor], None]

    def integrate(self, x: Tensor, steps: Iterable[SolverStep], context: SolverContext) -> Tensor:
        """Return the samples of `solver`, and report its states, (N, `SEGMENT_COUNT` + 1, *shape)."""
        states_by_time = {0.0: x}

        def record_and_evaluate(field: VelocityField, start: float, state: Tensor, t: float) -> Tensor:
            """Evaluate `field`. The first evaluation of a step is at the solver's state at `start`."""
            if start > 0:
                coefficients = context.schedule.at(start)
                states_by_time.setdefault(float(coefficients.linear_time), state / coefficients.scale)
            return field(state, t)

        recorded_steps = (step._replace(field=partial(record_and_evaluate, step.field, step.start)) for step in steps)
        samples = self.solver.integrate(x, recorded_steps, context)
        states_by_time[1.0] = samples
        self.on_trajectory(interpolate_states(list(states_by_time.values()), list(states_by_time), SEGMENT_COUNT))
        return samples


def sample_trajectories(sampler: Sampler, request: SamplingRequest, batch_size: int) -> Tensor:
    """Sample `request`, and return each sample's states on the linear path, from its noise to its end point.

    Args:
        sampler: A sampler that `build_trajectory_sampler` has returned.
        request: The N samples to draw.
        batch_size: The maximum number of samples to integrate at once.

    Returns:
        The states at the linear times k / `SEGMENT_COUNT`, (N, `SEGMENT_COUNT` + 1, *shape).
    """
    trajectories: list[Tensor] = []
    solver = _RecordingSolver(name=sampler.solver.name, solver=sampler.solver, on_trajectory=trajectories.append)
    for _ in sampler.model_copy(update={"solver": solver}).iter_batches(request, batch_size):
        pass
    return torch.cat(trajectories)


class TrajectoryBatch(NamedTuple):
    """One training batch of a student that takes K steps. Each row is one step k of one trajectory.

    Attributes:
        x: The teacher's state x_k on the linear path, (N, *shape).
        linear_time: The time k / K of that state, (N,).
        velocity: The teacher's mean velocity over the step, K (x_{k+1} − x_k), (N, *shape).
        labels: Class indices or, for any other conditions, the indices of the training samples that have them, (N,).
        w: The teacher's guidance weights, (N,).
    """

    x: Tensor
    linear_time: Tensor
    velocity: Tensor
    labels: Tensor
    w: Tensor

    @classmethod
    def from_states(cls, states: Tensor, step_indices: Tensor, labels: Tensor, w: Tensor) -> "TrajectoryBatch":
        """Select the step `step_indices`, (N,), of each trajectory in `states`, (N, K + 1, *shape)."""
        step_count = states.shape[1] - 1
        rows = torch.arange(len(states))
        x = states[rows, step_indices].float()
        velocity = (states[rows, step_indices + 1].float() - x) * step_count
        return cls(x, step_indices / step_count, velocity, labels, w)

    def select_rows(self, indices: slice) -> "TrajectoryBatch":
        """Return the sub-batch of the rows at `indices`."""
        return TrajectoryBatch._make(tensor[indices] for tensor in self)


def compute_trajectory_loss(student: Flow, batch: TrajectoryBatch) -> Tensor:
    """Compute the pseudo-Huber loss of the student's velocity on the linear path for each row of `batch`, (N,).

        loss = √(mean((u(x_k | y, w) − K (x_{k+1} − x_k))²) + c²) − c

    K Euler steps of a student with zero loss end at the teacher's sample. The squared error would be dominated by the
    few trajectories that lie between two modes, and would blur the others. `batch.labels` must be labels of `student`.
    """
    t = student.schedule.time_of(batch.linear_time)
    coefficients = student.schedule.at(reshape_per_sample(t, batch.x))
    x = batch.x * coefficients.scale
    with use_guidance_weight(student, batch.w):
        velocity = coefficients.to_linear(student.velocity(x, t, batch.labels), x)
    squared_error = (velocity - batch.velocity).square().flatten(1).mean(1)
    return (squared_error + _HUBER_THRESHOLD**2).sqrt() - _HUBER_THRESHOLD
