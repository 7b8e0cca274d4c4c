"""Device configuration, torch.compile with a fallback, and batch size reduction on out-of-memory errors."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.utils.cache import get_cache_directory
from cfg_core.utils.matmul import get_cpu_feature, get_fastest_cpu_precision, use_matmul_precision

ResultT = TypeVar("ResultT")

# The parameter ids of glibc's mallopt, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 2**25
_WORKER_TRIM_THRESHOLD_BYTES = 2**30
_DEFAULT_TRIM_THRESHOLD_BYTES = 2**26  # The maximum that glibc's dynamic threshold reaches.

# All networks of a class share one cache of graphs. At torch's limit of 8, further widths and depths would run eagerly.
_MAX_GRAPH_COUNT = 128


def count_usable_gpus() -> int:
    """Return the number of usable GPUs. `torch.cuda.device_count` also counts GPUs whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def get_default_device() -> torch.device:
    """Return the CUDA device if a GPU is usable, and otherwise the CPU."""
    return torch.device("cuda" if count_usable_gpus() else "cpu")


def _set_malloc_thresholds(trim_threshold_bytes: int) -> None:
    """Make glibc retain up to `trim_threshold_bytes` of freed memory. Without `mallopt`, do nothing.

    By default, glibc returns freed activations to the kernel, so that every step page-faults them in again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, trim_threshold_bytes)


def configure_device(threads: int, device: torch.device) -> None:
    """Configure this process's thread count, memory allocator, matmul precision and CUDA device.

    For a CUDA device, this enables TF32 and `cudnn.benchmark`. Otherwise it applies `get_fastest_cpu_precision`.

    Args:
        threads: The number of CPU threads for torch.
        device: The device that the process computes on.

    Raises:
        InputError: If `device` is a CUDA device and torch cannot use any GPU.
    """
    torch.set_num_threads(threads)
    _set_malloc_thresholds(_WORKER_TRIM_THRESHOLD_BYTES)
    if device.type != "cuda":
        torch.set_float32_matmul_precision(get_fastest_cpu_precision())
        return

    torch.set_float32_matmul_precision("high")  # "high" enables TF32.
    if not count_usable_gpus():
        raise InputError(
            f"train.gpus requests the device {device}, but torch cannot use any GPU on this node. "
            "Repair the GPU driver or the torch installation, or set train.gpus=0."
        )
    torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device.index)
    torch.backends.cudnn.benchmark = True


@contextmanager
def use_runtime_settings(threads: int, device: torch.device) -> Iterator[None]:
    """Apply `configure_device(threads, device)` temporarily, for work inside the caller's process.

    On exit, restore the thread count, the matmul precision and `cudnn.benchmark`, and set the allocator's trim
    threshold to `_DEFAULT_TRIM_THRESHOLD_BYTES`. The current CUDA device is not restored.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(_set_malloc_thresholds, _DEFAULT_TRIM_THRESHOLD_BYTES)
        stack.enter_context(use_matmul_precision("highest"))
        if device.type == "cuda":
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        configure_device(threads, device)
        yield


def has_bf16(device: torch.device) -> bool:
    """Return True if `device` supports bfloat16 without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(get_cpu_feature("avx512_bf16"))


def retry_on_oom(function: Callable[[int], ResultT], batch_size: int) -> ResultT:
    """Return `function(batch_size)`, retrying with half the batch size whenever the GPU runs out of memory.

    Raises:
        torch.OutOfMemoryError: If a batch size of 1 does not fit either.
    """
    while True:
        try:
            return function(batch_size)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
        # This is outside the except block, where the traceback would keep the failed call's tensors allocated.
        batch_size //= 2
        torch.cuda.empty_cache()


def compile_with_fallback(network: nn.Module, on_failure: Callable[[str], None]) -> Callable[..., Tensor]:
    """Compile `network` with torch.compile, and fall back to eager execution permanently if that fails.

    CUDA graphs are not used. They share a workspace that is freed when any one graph is destroyed, and no fallback
    can recover from that.

    Args:
        network: A module that takes tensors and returns one tensor.
        on_failure: Called once, with the first line of the error message, if the compiled function fails.

    Returns:
        A function with the signature of `network.forward`. It compiles on the first call with each input shape,
        unless this process has already compiled a network of the same architecture for that shape.
    """
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_cache_directory("compiled")))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    compiled_forward: Callable[..., Tensor] | None = torch.compile(network.forward, dynamic=False)
    shapes_with_backward = set()

    def call_with_fallback(*inputs: Tensor) -> Tensor:
        """Call the compiled network, or the eager one if this or an earlier call failed other than by GPU memory."""
        nonlocal compiled_forward
        if compiled_forward is not None:
            try:
                with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPH_COUNT):
                    if torch.is_grad_enabled() and inputs[0].shape not in shapes_with_backward:
                        # The backward pass is compiled on first use. Run it here, where a failure can be caught.
                        shapes_with_backward.add(inputs[0].shape)
                        output_sum = compiled_forward(*inputs).sum()
                        torch.autograd.grad(output_sum, list(network.parameters()), allow_unused=True)
                    return compiled_forward(*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                compiled_forward = None
                first_line = str(error).strip().partition("\n")[0]
                on_failure(first_line or type(error).__name__)
        return network(*inputs)

    return call_with_fallback


def wrap_with_fixed_batch_size(function: Callable[..., Tensor], batch_size: int) -> Callable[..., Tensor]:
    """Wrap `function` so that it receives batches of a fixed size, and is not recompiled for each input size.

    Args:
        function: Maps tensors of N rows to one tensor of N rows, treating each row independently.
        batch_size: The number of rows in each call. It is halved permanently whenever the GPU runs out of memory.

    Returns:
        A function that accepts any positive row count. It pads the last batch with rows from the start of the input.
    """

    def call_in_batches(*inputs: Tensor) -> Tensor:
        """Apply `function` to `inputs` in batches of a fixed size, which is halved if the GPU runs out of memory."""

        def call_with_batch_size(current_batch_size: int) -> Tensor:
            """Store `current_batch_size` for later calls, and return the outputs computed in batches of that size."""
            nonlocal batch_size
            batch_size = current_batch_size

            row_count = len(inputs[0])
            padding = -row_count % batch_size
            row_indices = torch.arange(row_count + padding, device=inputs[0].device) % row_count
            outputs = []
            for batch_indices in row_indices.split(batch_size):
                outputs.append(function(*(tensor[batch_indices] for tensor in inputs)))
            return torch.cat(outputs)[:row_count]

        return retry_on_oom(call_with_batch_size, batch_size)

    return call_in_batches
