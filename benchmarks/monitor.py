"""The CPU time of `GuidanceMonitor.evaluate` outside the model and the feature network.

`python -m benchmarks.monitor CHECKPOINT DATA [key=value ...]` takes a cfg-core checkpoint and its data. Each call
evaluates slightly perturbed weights, so that no cell is cached and the optimum stays where it is.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import cfg_core
from cfg_core.config.loading import parse_overrides

_CALL_COUNT = 2
_RELATIVE_PERTURBATION = 1e-4


class Model(nn.Module):
    """A network as a user's module. The timer recognises its copies by the name of this class."""

    def __init__(self, flow: nn.Module) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, x: torch.Tensor, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Return the velocity."""
        return self.flow(x, t, y)


@contextmanager
def measure_network_seconds() -> Iterator[Counter[str]]:
    """Yield the CPU seconds of the outermost module calls in the block: "model", and "features" for all others.

    The monitor runs copies of the model, so the hooks are global.
    """
    seconds: Counter[str] = Counter()
    start_times: list[float] = []

    def start_timer(*_: Any) -> None:
        start_times.append(time.process_time())

    def stop_timer(module: nn.Module, *_: Any) -> None:
        start_time = start_times.pop()
        if not start_times:
            category = "model" if type(module).__name__ == Model.__name__ else "features"
            seconds[category] += time.process_time() - start_time

    with register_module_forward_pre_hook(start_timer), register_module_forward_hook(stop_timer, always_call=True):
        yield seconds


def main(checkpoint: str, data_source: str, *arguments: str) -> None:
    """Print the cell count, the CPU seconds and their division for each call of `evaluate`."""
    flow = cfg_core.load(checkpoint)
    model = Model(flow)
    with tempfile.TemporaryDirectory() as output_directory:
        overrides = {"data.source": data_source, "data.size": flow.data.shape[-1], "out": output_directory}
        monitor = cfg_core.GuidanceMonitor(overrides | parse_overrides(arguments))

        print("call      w  cells  CPU seconds  model  features  other")
        for step in range(_CALL_COUNT):
            for parameter in model.parameters():
                parameter.data *= 1 + _RELATIVE_PERTURBATION * torch.randn_like(parameter)

            start_time = time.process_time()
            with measure_network_seconds() as seconds:
                monitor.evaluate(model, step)
            total_seconds = time.process_time() - start_time

            row = monitor.table.iloc[-1]
            model_fraction = seconds["model"] / total_seconds
            feature_fraction = seconds["features"] / total_seconds
            print(
                f"{step + 1:4} {row.w:6.2f} {row.cells:6} {total_seconds:12.1f} {model_fraction:6.1%} "
                f"{feature_fraction:9.1%} {1 - model_fraction - feature_fraction:6.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
