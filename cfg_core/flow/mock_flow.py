"""A flow that evaluates no network, for testing a guidance method and counting its forward passes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Linear, Schedule, reshape_per_sample


@dataclass
class MockFlow(Flow):
    """A flow with a bounded velocity that depends on x and on the label. It is also a noise-aware classifier.

    Attributes:
        shape: The shape of one sample.
        schedule: The noise schedule.
        null_label: The null label, which equals the number of classes.
        network: The result of `get_network`, which `velocity` does not call.
        condition_order: The names of the conditions.
    """

    shape: tuple[int, ...]
    schedule: Schedule = field(default_factory=lambda: Linear(name="linear"))
    null_label: int = 1
    network: Any = None
    condition_order: tuple[str, ...] = ()

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return sin(3x + y), (N, *shape)."""
        return torch.sin(3 * x + reshape_per_sample(y.reshape(len(x), -1).sum(1), x))

    def drop_conditions(self, labels: Tensor, dropped: Tensor) -> Tensor:
        """Return `labels` unchanged, since the cost of a call does not depend on them."""
        return labels

    def log_posterior(self, x: Tensor, t: Tensor) -> Tensor:
        """Return the mean of each sample of `x` as the log posterior of every class, (N, classes)."""
        return x.flatten(1).mean(1, keepdim=True).expand(-1, self.null_label)

    def get_network(self) -> Any:
        """Return `network`."""
        return self.network
