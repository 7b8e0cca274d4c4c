"""The studies and networks on which cfg-core and the peer are timed."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import BenchmarkConfig
from cfg_core.config.loading import load_study, split_arguments
from cfg_core.models.specs import FlowSpec
from cfg_core.search.plan import Plan
from cfg_core.study.planning import plan_study
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker

# A network's speed does not depend on the image content, so the GPU workloads resize Fashion-MNIST to CIFAR-10's shape.
_CIFAR_SHAPE = ["data.size=32", "data.channels=3", "score.features=classifier"]
_CPU_ARGUMENTS = {
    "MLP": ["fashion-small"],
    "U-Net": ["fashion", "data.size=28"],
    "small U-Net": ["fashion", "data.size=14"],
    "transformer": ["fashion", "data.size=28", "model.net=dit"],
}
_GPU_ARGUMENTS = {
    "MLP": ["fashion-small"],
    "U-Net": ["cifar10", *_CIFAR_SHAPE],
    "small U-Net": ["fashion", "data.size=28"],
    "transformer": ["fashion", "model.net=dit", *_CIFAR_SHAPE],
}


def plan_arguments(arguments: Sequence[str]) -> Plan:
    """Return the plan of the study that the command-line `arguments` describe."""
    return plan_study(load_study(*split_arguments(arguments)))


@cache
def build_plan(config: BenchmarkConfig, network_name: str) -> Plan:
    """Return the plan of the study that trains `network_name`, such as "U-Net"."""
    arguments = (_GPU_ARGUMENTS if config.uses_gpu else _CPU_ARGUMENTS)[network_name]
    return plan_arguments([*arguments, f"data.source={config.fashion_source}"])


def build_spec(config: BenchmarkConfig, network_name: str, **spec_overrides: Any) -> FlowSpec:
    """Return the training spec of the study's first model, with the fields in `spec_overrides` replaced."""
    space = build_plan(config, network_name).sweep_space
    return space.build_spec(space.get_corner_points()[0]).replace_fields(**spec_overrides)


def build_worker(config: BenchmarkConfig, compiled: bool = False) -> Worker:
    """Return a worker with the precision of `config`, which exits if `torch.compile` fails."""

    def exit_on_compile_failure(cause: str) -> None:
        raise SystemExit(f"torch.compile failed: {cause}")

    return Worker(config.device, bf16=config.bf16, compiled=compiled, on_compile_failure=exit_on_compile_failure)


def build_trainer(
    config: BenchmarkConfig, network_name: str, worker: Worker | None = None, **spec_overrides: Any
) -> Trainer:
    """Return a trainer for the study's first model. Without a `worker`, it computes in float32."""
    spec = build_spec(config, network_name, **spec_overrides)
    return Trainer(spec, build_plan(config, network_name).dataset, worker or Worker(config.device))


def flatten_parameters(network: nn.Module) -> Tensor:
    """Return all parameters of `network` as one detached vector."""
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])
