"""The device, the distributed rank and the acceleration settings of one worker process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.models.specs import TrainingSpec
from cfg_core.utils.acceleration import has_bf16


def enable_bf16(network: NeuralFlow, device: torch.device, is_built_in: bool) -> None:
    """Make `network` compute in bfloat16 in place if `device` supports that, but a custom one only on a GPU."""
    if has_bf16(device) and (is_built_in or device.type != "cpu"):
        network.use_bf16(casts_weights=is_built_in and not network.training)


@dataclass(frozen=True)
class Worker:
    """The compute settings of a process that trains or samples. Several workers can train one model data-parallel.

    Attributes:
        device: The device that the worker computes on.
        rank: The worker's index among those that train the model.
        world_size: The number of workers that train the model.
        accumulation_steps: The number of micro-batches into which each worker splits its part of a batch.
        bf16: Whether to compute in bfloat16 if the device supports it.
        compiled: Whether to apply torch.compile to built-in networks.
        on_compile_failure: Called with the error message if compilation fails and eager execution takes over.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1
    bf16: bool = False
    compiled: bool = False
    on_compile_failure: Callable[[str], None] = print

    @property
    def is_leader(self) -> bool:
        """Whether this worker has rank 0, and so writes the snapshots and the checkpoint."""
        return self.rank == 0

    @property
    def shares_batches(self) -> bool:
        """Whether small evaluation tasks that differ only in w are sampled in one batch.

        On a CPU they are not: it gains little, and its rounding must not depend on which other tasks are pending.
        """
        return self.device.type != "cpu"

    def get_micro_batch_slices(self, batch_size: int) -> list[slice]:
        """Return this worker's non-empty micro-batches, as slices of a global batch of `batch_size` samples.

        The batch is split evenly into `world_size * accumulation_steps` parts, and each rank takes consecutive ones.
        """
        total_count = self.world_size * self.accumulation_steps
        first_index = self.rank * self.accumulation_steps
        boundaries = [
            (first_index + offset) * batch_size // total_count for offset in range(self.accumulation_steps + 1)
        ]
        return [slice(start, stop) for start, stop in pairwise(boundaries) if start < stop]

    def accelerate_network(self, network: NeuralFlow, spec: TrainingSpec, allow_compile: bool = True) -> None:
        """Enable bfloat16 and torch.compile on `network` in place, as far as this worker's settings request them.

        A custom network is never compiled. It uses bfloat16 only on a GPU, where user code usually supports autocast.

        Args:
            network: The model, already on `device` and in training or eval mode.
            spec: The model's spec, which states whether its network is built in.
            allow_compile: If False, the network is not compiled, regardless of `compiled`.
        """
        if self.bf16:
            enable_bf16(network, self.device, spec.is_built_in)
        if self.compiled and allow_compile and spec.is_built_in:
            network.use_compiler(self.on_compile_failure)
