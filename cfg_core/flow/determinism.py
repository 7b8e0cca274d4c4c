"""Checks that a user's model is deterministic, which a module left in training mode usually is not."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.flow.model import Flow
from cfg_core.flow.noise import sample_noise

_BATCH_SIZE = 8
# Two evaluations of 64 batches (512 samples) miss a per-sample dropout rate of 1% with probability 3e-5.
_MAX_BATCH_COUNT = 64
# A model that uses no global random generator is tested on this many input elements, up to this many batches.
_DEFAULT_ELEMENT_COUNT = 2**14
_MAX_DEFAULT_BATCH_COUNT = 16
# The tolerances bound a sample's RMS difference relative to the RMS of the output. Rounding draws no random numbers, so
# a model that draws none may differ by the rounding error of bfloat16, and one that draws some only by that of float16.
_ROUNDING_TOLERANCE = 3e-2
_RANDOM_TOLERANCE = 3e-3
# At these times the output depends on the label, and the conversion to a velocity barely amplifies rounding errors.
_LINEAR_TIMES = (0.3, 0.5, 0.7)


def get_random_state() -> tuple[Any, ...]:
    """Return the state of the global generators of torch, NumPy and Python, as a value that `==` compares."""
    torch_states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        torch_states += torch.cuda.get_rng_state_all()
    _, numpy_key, *numpy_position = np.random.get_state()
    return (
        [state.numpy().tobytes() for state in torch_states],
        np.asarray(numpy_key).tobytes(),
        numpy_position,
        random.getstate(),
    )


@torch.no_grad()
def validate_determinism(
    function: Callable[..., Tensor],
    shape: Sequence[int],
    key: str,
    build_arguments: Callable[[Tensor, int], Sequence[Tensor]] = lambda noise, batch_index: [noise],
) -> None:
    """Validate that each row of the output of `function` depends only on the same row of its input.

    Each batch is evaluated twice, with no reseeding in between. If `function` draws from a global random generator,
    the test continues to 512 rows, to detect a low rate of label dropout. The first batch is also evaluated with
    its rows rearranged, which detects batch normalization in training mode and a model that seeds itself.

    Args:
        function: Takes tensors with one row for each sample, and returns one such tensor. It must not reseed.
        shape: The shape of one sample.
        key: The config key to name in the error message.
        build_arguments: Maps standard normal noise on the CPU, (N, *shape), and the batch index to the
            arguments of `function`. By default the noise is the only argument.

    Raises:
        InputError: If two outputs for one input differ by more than the rounding tolerance.
    """
    elements_per_batch = _BATCH_SIZE * math.prod(shape)
    default_batch_count = min(_MAX_DEFAULT_BATCH_COUNT, math.ceil(_DEFAULT_ELEMENT_COUNT / elements_per_batch))
    draws_random_numbers = False

    with torch.random.fork_rng(devices=[]):
        for batch_index in range(_MAX_BATCH_COUNT):
            if batch_index >= default_batch_count and not draws_random_numbers:
                return
            sample_indices = range(batch_index * _BATCH_SIZE, (batch_index + 1) * _BATCH_SIZE)
            arguments = build_arguments(sample_noise(0, sample_indices, tuple(shape)), batch_index)

            random_state = get_random_state()
            output = _call_on_copies(function, arguments)
            repeated_output = _call_on_copies(function, arguments)
            draws_random_numbers |= get_random_state() != random_state
            tolerance = _RANDOM_TOLERANCE if draws_random_numbers else _ROUNDING_TOLERANCE
            _validate_outputs_match(output, repeated_output, tolerance, key, "in two identical calls")

            if batch_index == 0:
                indices = torch.arange(_BATCH_SIZE).flip(0) // 4  # [1, 1, 1, 1, 0, 0, 0, 0]
                reordered = _call_on_copies(function, [argument[indices] for argument in arguments])
                _validate_outputs_match(output[indices], reordered, _ROUNDING_TOLERANCE, key, "in different batches")


def validate_flow_determinism(flow: Flow, labels: Tensor, key: str, dtype: torch.dtype = torch.float32) -> None:
    """Apply `validate_determinism` to the velocity of `flow`, cycling through `labels` and `_LINEAR_TIMES`.

    Args:
        flow: The model to test.
        labels: Valid labels of `flow`, as a one-dimensional tensor of any length.
        key: The config key to name in the error message.
        dtype: The dtype of the inputs x and t.

    Raises:
        InputError: If the velocity is not deterministic.
    """
    times = flow.schedule.time_of(torch.tensor(_LINEAR_TIMES))

    def build_arguments(noise: Tensor, batch_index: int) -> list[Tensor]:
        t = times[batch_index % len(times)].repeat(len(noise))
        y = labels[(torch.arange(len(noise)) + batch_index * len(noise)) % len(labels)]
        return [noise.to(flow.device, dtype), t.to(flow.device, dtype), y.to(flow.device)]

    validate_determinism(flow.velocity, flow.shape, key, build_arguments)


def depends_on_training_mode(function: Callable[[], Tensor], modules: Sequence[nn.Module]) -> bool:
    """Return True if `function` draws different random numbers or changes its output with `modules` in eval mode.

    Unlike a comparison of two calls, this detects rare label dropout, and dropout in a function that seeds itself.

    Args:
        function: Runs the user's model on fixed inputs.
        modules: All modules that `function` can reach. Their modes are restored afterwards.
    """
    training_modules = [module for module in modules if module.training]
    if not training_modules:
        return False

    output, random_states = _call_and_record_states(function, training_modules)
    try:
        for module in training_modules:
            module.training = False
        eval_output, eval_random_states = _call_and_record_states(function, training_modules)
    finally:
        for module in training_modules:
            module.training = True

    difference = float((output - eval_output).abs().mean() / (eval_output.std() + 1e-12))
    return random_states != eval_random_states or difference > _ROUNDING_TOLERANCE


def _call_and_record_states(function: Callable[[], Tensor], modules: Sequence[nn.Module]) -> tuple[Tensor, set[int]]:
    """Call `function`, and return its float64 output and the hashes of the torch random states that occurred.

    The state is hashed before the call, after each forward pass of one of `modules`, and after the call. It is restored
    afterwards.
    """
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    state_hashes = set()

    def record_state(*_: Any) -> None:
        torch_states = get_random_state()[0]
        state_hashes.add(hash(tuple(torch_states)))

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpu_indices))
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # A ScriptModule does not support hooks.
                stack.enter_context(module.register_forward_hook(torch.compiler.disable(record_state)))
        record_state()
        output = function().double()
        record_state()
    return output, state_hashes


def _call_on_copies(function: Callable[..., Tensor], arguments: Sequence[Tensor]) -> Tensor:
    """Call `function` on copies of `arguments`, and return a float64 copy of its output, flattened to (N, D).

    The copies are required because label dropout may modify `y` in place, and a model may reuse its output buffer.
    """
    output = function(*(argument.clone() for argument in arguments))
    return output.to("cpu", torch.float64, copy=True).reshape(len(output), -1)


def _validate_outputs_match(expected: Tensor, actual: Tensor, tolerance: float, key: str, comparison: str) -> None:
    """Raise `InputError` if a row's RMS difference exceeds `tolerance` times the RMS of `expected`, (N, D).

    A NaN difference passes, as another check reports non-finite outputs. The message names the config `key`, and
    includes the phrase `comparison`, such as "in different batches".
    """
    max_sample_rms = (expected - actual).square().mean(1).max().sqrt()
    difference = float(max_sample_rms / expected.square().mean().sqrt())
    if difference > tolerance:
        raise InputError(
            f"{key}: the model is not deterministic. For the same input, its outputs {comparison} differ by "
            f"{difference:.1%}. The most common cause is a module in training mode, which applies dropout, label "
            "dropout or batch statistics. Call .eval() on every module that the model uses. cfg-core does so only for "
            "a module that a factory returns directly, and not for one inside a function or another object."
        )
