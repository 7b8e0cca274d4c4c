"""Tracing of sampling code with `torch.export`, for any batch size."""

import builtins
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from cfg_core.models.networks.unet import UNet

_SOURCE_METADATA_KEYS = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


def list_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, which may be nested in lists, tuples and dicts, in depth-first order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return list(chain.from_iterable(map(list_tensors, value)))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return `value`, a tensor or nested tuples and dicts of tensors, with `function` applied to each tensor."""
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    return function(value)


def _is_schedule_constant(tensor: Tensor) -> bool:
    """Return True if `tensor` is a scalar or float64, and is not one of the tracer's tensor subclasses."""
    return type(tensor) is Tensor and (tensor.ndim == 0 or tensor.dtype == torch.float64)


class _ConstantFoldingMode(TorchFunctionMode):
    """Evaluates the operations on schedule constants in `executor`'s thread, where the tracer is not active."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list_tensors([args, kwargs])
        if tensors:
            is_constant = all(map(_is_schedule_constant, tensors))
        else:
            is_constant = function is torch.tensor and kwargs.get("dtype") == torch.float64

        if is_constant:
            return self._executor.submit(function, *args, **kwargs).result()
        return function(*args, **kwargs)


@contextmanager
def fold_schedule_constants() -> Iterator[None]:
    """Compute the time grid and the schedule's coefficients with real values while the block is traced.

    The sampler converts them to floats and branches on them, which a traced tensor does not allow. They are float64
    tensors that depend on no input. Operations on weights are not folded, since every step would store the result.
    """
    with ThreadPoolExecutor(1) as executor, _ConstantFoldingMode(executor):
        yield


@contextmanager
def use_symbolic_len() -> Iterator[None]:
    """Make `len(tensor)` return `tensor.shape[0]` within the block, in every module but only in this thread.

    The built-in `len` converts its result to an int, which fixes the batch size of a trace. Users' networks call it,
    and editing their source would change the study's keys, so that it would have to be trained again.
    `torch.export` has no option for this, and replaces the built-in `min` and `max` in the same way.
    """
    builtin_len = builtins.len
    tracing_thread_id = threading.get_ident()

    def get_length(value: Any) -> Any:
        if threading.get_ident() == tracing_thread_id and isinstance(value, Tensor) and value.ndim:
            return value.shape[0]
        return builtin_len(value)

    with patch.object(builtins, "len", get_length):
        yield


def _use_contiguous_layout(module: nn.Module) -> None:
    """Convert `module` in place to the contiguous memory format, in which a U-Net has a third of the operations."""
    module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    for submodule in module.modules():
        if isinstance(submodule, UNet):
            submodule.set_memory_format(torch.contiguous_format)


def build_dynamic_shapes(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the `dynamic_shapes` argument that gives all tensors of `inputs` one variable first dimension."""
    batch = torch.export.Dim("batch")
    return map_tensors(lambda tensor: {0: batch}, inputs)


def trace_program(module: nn.Module, inputs: tuple[Any, ...]) -> ExportedProgram:
    """Trace `module`, which is converted in place to the contiguous memory format.

    Args:
        module: The module to trace.
        inputs: Example arguments, whose tensors have the same first dimension of at least 2.

    Returns:
        A program that accepts any batch size. It has no stack traces, which would contain local paths.
    """
    _use_contiguous_layout(module)
    with torch.no_grad():
        program = torch.export.export(module, inputs, dynamic_shapes=build_dynamic_shapes(inputs))

    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            for key in _SOURCE_METADATA_KEYS:
                node.meta.pop(key, None)
    return program
