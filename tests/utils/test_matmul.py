"""Tests of the selection of float32 matrix product kernels."""

import pytest
import torch

from cfg_core.models.fingerprint import use_deterministic_mode
from cfg_core.utils.acceleration import has_bf16
from cfg_core.utils.matmul import get_fastest_cpu_precision, use_fast_matmul, use_matmul_precision
from tests.support import sample_normal

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(1, 7, 5), (128, 256, 256), (4000, 384, 1536), (9, 128, 196, 256)])
def test_fast_matmul_keeps_float32_accuracy(shape):
    *batch_shape, row_count, inner_size, column_count = shape
    a = sample_normal(*batch_shape, row_count, inner_size).float()
    b = sample_normal(*batch_shape, inner_size, column_count, seed=1).float()
    with use_fast_matmul(CPU):
        product = a @ b
    # Rounding to bfloat16 would give a relative error of 3e-3.
    assert (product - a.double() @ b.double()).norm() < 1e-6 * product.norm()


def test_kernel_that_rounds_to_bf16_is_not_selected(monkeypatch):
    monkeypatch.setattr("cfg_core.utils.matmul.get_cpu_feature", lambda name: "AMD")
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16().float(), b))
    assert get_fastest_cpu_precision.__wrapped__() == "highest"


def test_deterministic_mode_overrides_matmul_precision():
    matrix = sample_normal(200, 300).float()
    with use_deterministic_mode():
        expected = matrix @ matrix.T
    with use_matmul_precision("medium"), use_deterministic_mode():
        assert torch.equal(matrix @ matrix.T, expected)


def test_global_precision_is_restored_on_exit():
    with use_matmul_precision("high"):
        with use_matmul_precision("medium"):
            assert torch.get_float32_matmul_precision() == "medium"
        assert torch.get_float32_matmul_precision() == "high"


def test_backend_precision_is_restored_on_exit():
    with use_matmul_precision("highest"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with use_matmul_precision("highest"):
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(("capability", "expected"), [("AVX512", True), ("AVX2", False)])
def test_bf16_support_respects_torch_cpu_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert has_bf16(CPU) is expected
