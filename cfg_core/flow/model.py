"""The interfaces that the sampler requires of a flow model and of a guiding classifier."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from cfg_core.flow.schedules import Schedule


class Branch(Enum):
    """A network evaluation that a guidance method can require."""

    CONDITIONAL = "conditional"  # u(x|y) of the main model.
    UNCONDITIONAL = "unconditional"  # u(x|∅) of the main model.
    WEAK = "weak"  # u(x|y) of the weak model of autoguidance.
    CLASSIFIER = "classifier"  # ∇ log p_t(y|x) of a noise-aware classifier.


def get_untrained_branch_reason(branches: frozenset[Branch], p: float) -> str | None:
    """Return a message if label dropout with probability `p` leaves one of `branches` untrained, or else None."""
    if p == 0 and Branch.UNCONDITIONAL in branches:
        return "p = 0 never trains the unconditional branch"
    if p == 1 and branches & {Branch.CONDITIONAL, Branch.WEAK}:
        return "p = 1 never trains the conditional branch"
    return None


class Flow(ABC):
    """Base class of flow models: a velocity field u(x|y) for each class label y and for the null label.

    Attributes:
        schedule: The noise schedule on which `velocity` is defined.
        shape: The shape of one sample.
        null_label: The label that selects the unconditional field. It is greater than every class index, and usually
            equals the number of classes.
        p: The probability of label dropout in training, or None if it is unknown.
        condition_order: The names of the conditions, or () if the only condition has no name. `p` is that of the first.
        later_p: The dropout probability of each later condition by name, where it is known.
        accepts_shared_time: Whether `velocity` accepts `t` of shape (1,) for the whole batch, which saves computation.
    """

    schedule: Schedule
    shape: tuple[int, ...]
    null_label: int
    p: float | None = None
    condition_order: tuple[str, ...] = ()
    later_p: Mapping[str, float] = MappingProxyType({})
    accepts_shared_time = False

    @abstractmethod
    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Evaluate the velocity field u(x|y).

        Args:
            x: Noisy samples, (N, *shape).
            t: Times in [0, 1], (N,).
            y: Class indices or `null_label`, (N,).
            **network_arguments: Keyword arguments that a custom guidance function passes to the network.

        Returns:
            The velocities, (N, *shape).
        """

    def drop_conditions(self, labels: Tensor, dropped: Tensor) -> Tensor:
        """Return `labels`, (N,), without the conditions for which `dropped`, (N, K) or for K = 1 also (N,), is True."""
        return labels.masked_fill(dropped.flatten(), self.null_label)

    def get_network(self) -> Any:
        """Return the module or function that `velocity` calls, or the flow itself if it wraps none."""
        return self

    @property
    def device(self) -> torch.device:
        """The device on which `velocity` expects its inputs."""
        return torch.device("cpu")

    @property
    def has_singular_end(self) -> bool:
        """Whether the field is singular at t = 1, so that a solver must not evaluate it there.

        By default it is singular if the schedule's `max_time` is below 1.
        """
        return self.schedule.max_time < 1

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling."""
        return 4096


@runtime_checkable
class NoiseAwareClassifier(Protocol):
    """A classifier of noisy samples, as classifier guidance requires.

    Attributes:
        schedule: The noise schedule that its inputs follow.
    """

    schedule: Schedule

    def log_posterior(self, x: Tensor, t: Tensor) -> Tensor:
        """Return log p_t(y|x), (N, classes), for noisy samples `x`, (N, *shape), at times `t`, (N,)."""
