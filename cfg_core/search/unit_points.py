"""The points in the unit cube that a joint search tries: an initial design, and the suggestions of Optuna."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

_HALTON_POINT_COUNT = 500


class Observations(NamedTuple):
    """A loss, which is minimized, and a constraint's slack, which must be at least 0, at N points.

    Attributes:
        points: The points in the unit cube, (N, D).
        losses: The loss at each point, (N,).
        slacks: The slack at each point, (N,). They are all 0 if there is no constraint.
    """

    points: np.ndarray
    losses: np.ndarray
    slacks: np.ndarray


def sample_halton_points(dimension_count: int, seed: int) -> np.ndarray:
    """Return 500 scrambled Halton points, (500, dimension_count). Every prefix covers the unit cube evenly."""
    from scipy.stats import qmc

    return qmc.Halton(dimension_count, seed=seed).random(_HALTON_POINT_COUNT)


def build_initial_points(dimension_count: int, required_count: int, seed: int) -> np.ndarray:
    """Return the corners of the unit cube, its centre and Halton points, in that order, as rows (N, dimension_count).

    A score often improves monotonically up to the ends of the ranges, so the corners come first. They are omitted if
    they would be all of the `required_count` points that the caller uses.
    """
    corners = product((0, 1), repeat=dimension_count) if 2**dimension_count < required_count else []
    return np.vstack([*corners, np.full(dimension_count, 0.5), sample_halton_points(dimension_count, seed)])


def iter_suggested_points(observations: Observations, seed: int) -> Iterator[np.ndarray]:
    """Yield points (D,) of high constrained expected improvement over `observations`, from Optuna's `GPSampler`.

    The points yielded so far count as running trials, so that those of one batch differ.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    names = [str(index) for index in range(observations.points.shape[1])]
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.FloatDistribution(0, 1) for name in names
    }
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=1))
    for point, loss, slack in zip(*observations, strict=True):
        trial = optuna.trial.create_trial(
            params=dict(zip(names, point.clip(0, 1).tolist(), strict=True)),
            distributions=distributions,
            value=float(loss),
            constraints={"violation": -float(slack)} if observations.slacks.any() else None,
        )
        study.add_trial(trial)

    while True:
        values = study.ask(distributions).params
        yield np.array([values[name] for name in names])
