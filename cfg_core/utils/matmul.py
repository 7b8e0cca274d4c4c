"""Selection of the kernels and the precision that torch uses for float32 matrix products."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

_TEST_MATRIX_SIZE = 256


def get_cpu_feature(name: str) -> str | bool:
    """Return the entry `name` of `torch.cpu.get_capabilities()`, such as "avx512_bf16" or "cpu_name".

    The result is False if this version of torch lacks that function, and for an AVX-512 feature if torch does not use
    AVX-512, for example because of $ATEN_CPU_CAPABILITY.
    """
    if name.startswith("avx512") and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get(name, False)


@contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Apply `torch.set_float32_matmul_precision(precision)`. On exit, restore the global and per-backend settings."""
    backends = (torch.backends.cuda, torch.backends.mkldnn)
    backend_precisions = {backend: backend.matmul.fp32_precision for backend in backends}
    # `get_float32_matmul_precision` raises while a backend's setting conflicts with the global one.
    for backend in backends:
        backend.matmul.fp32_precision = "ieee"
    previous_precision = torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)
        for backend, backend_precision in backend_precisions.items():
            backend.matmul.fp32_precision = backend_precision


@contextmanager
def use_full_float32(device: torch.device) -> Iterator[None]:
    """Disable TF32 in the matrix products and convolutions of a CUDA `device`, and restore the settings on exit.

    Published scores are computed without TF32, which keeps 10 of float32's 23 mantissa bits. A CPU never uses it.
    """
    if device.type != "cuda":
        yield
        return

    conv_settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = conv_settings.fp32_precision
    conv_settings.fp32_precision = "ieee"
    try:
        with use_matmul_precision("highest"):
            yield
    finally:
        conv_settings.fp32_precision = previous_precision


@cache
def get_fastest_cpu_precision() -> str:
    """Return the matmul precision setting, "medium" or "highest", that is fastest on this CPU at full float32 accuracy.

    On AMD CPUs with AVX-512, oneDNN is twice as fast as MKL, and "medium" dispatches matrix products to it. "medium"
    also permits rounding to bfloat16. oneDNN does that only with Intel AMX, which one test product verifies.
    """
    if "AMD" not in str(get_cpu_feature("cpu_name")) or not get_cpu_feature("avx512_f"):
        return "highest"

    size = _TEST_MATRIX_SIZE
    matrix = torch.linspace(1, 2, size**2, dtype=torch.float32, device="cpu").view(size, size)
    with use_matmul_precision("medium"), torch.autocast("cpu", enabled=False):
        is_exact = torch.equal(matrix @ torch.eye(size).to(matrix), matrix)
    return "medium" if is_exact else "highest"


def use_fast_matmul(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that applies `get_fastest_cpu_precision` if `device` is a CPU.

    It is for work outside a study. Inside one, `configure_device` has already applied the same setting.
    """
    if device.type == "cpu" and get_fastest_cpu_precision() == "medium":
        return use_matmul_precision("medium")
    return nullcontext()


def compute_l2_norm(vector: torch.Tensor) -> torch.Tensor:
    """Return the Euclidean norm of a one-dimensional tensor, as a scalar tensor.

    It uses `torch.dot`, or `torch.linalg.vector_norm` under the "medium" matmul precision, which dispatches `dot` to
    oneDNN, where it is 15 times slower. The two round differently. Evaluators are trained without that precision, so
    their weights match those of stored evaluators.
    """
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return torch.linalg.vector_norm(vector)
    return torch.dot(vector, vector).sqrt()
