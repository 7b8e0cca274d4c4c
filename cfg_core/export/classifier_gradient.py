"""The gradient of classifier guidance as forward operations, since `torch.export` cannot trace a backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from cfg_core.flow.branches import Branches, compute_log_posterior_gradient
from cfg_core.models.networks.classifiers import GuidingClassifier

# `make_fx` gives equal sizes one symbol, so the batch size of the trace is a prime that no layer is likely to have.
_TRACE_BATCH_SIZE = 10_007


def _compute_convolution_input_gradient(
    output_gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    *_: object,
) -> tuple[Tensor, None, None]:
    """Return the gradient of `x` for `aten.convolution_backward` as a transposed convolution.

    It covers the classifier's convolutions, which have no dilation and one group.
    """
    sizes = zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True)
    output_padding = [int((size + 2 * pad - kernel_size) % step) for size, kernel_size, step, pad in sizes]
    convolve = nn.functional.conv_transpose1d if x.ndim == 3 else nn.functional.conv_transpose2d
    return convolve(output_gradient, weight, None, stride, padding, output_padding), None, None


# The replacements for operations that ONNX lacks.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution_backward.default: _compute_convolution_input_gradient,
    torch.ops.aten.silu_backward.default: lambda gradient, x: gradient * x.sigmoid() * (1 + x * (-x).sigmoid()),
    torch.ops.aten.hypot.default: lambda a, b: (a * a + b * b).sqrt(),
}


class _EagerGradient(nn.Module):
    """`compute_log_posterior_gradient` as a module, whose weights `torch.func.functional_call` can replace."""

    def __init__(self, classifier: GuidingClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        return compute_log_posterior_gradient(self.classifier, x, t, labels)


class ClassifierGradient(nn.Module):
    """Computes ∇ log p_t(y|x) by replaying a recorded forward and backward pass of `classifier`.

    Args:
        classifier: The noise-aware classifier, which is converted in place to the contiguous memory format.
        shape: The shape of one sample.
    """

    def __init__(self, classifier: GuidingClassifier, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.gradient = _EagerGradient(classifier).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

        def compute_gradient(weights: dict[str, Tensor], x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
            return torch.func.functional_call(self.gradient, weights, (x, t, labels))

        x = torch.empty(_TRACE_BATCH_SIZE, *shape)
        t = torch.empty(_TRACE_BATCH_SIZE)
        labels = torch.empty(_TRACE_BATCH_SIZE, dtype=torch.long)
        graph = make_fx(compute_gradient, _DECOMPOSITIONS, tracing_mode="symbolic")(self._get_weights(), x, t, labels)
        self._run_graph = graph.forward

    def _get_weights(self) -> dict[str, Tensor]:
        """Return the classifier's parameters and buffers by name."""
        return dict(self.gradient.named_parameters()) | dict(self.gradient.named_buffers())

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        """Return the gradient, (N, *shape), for noisy samples `x`, (N, *shape), times `t`, (N,), and `labels`, (N,)."""
        return self._run_graph(self._get_weights(), x, t, labels)


@dataclass
class TraceableBranches(Branches):
    """`Branches` in which `classifier_gradient` replaces the classifier's backward pass."""

    classifier_gradient: ClassifierGradient | None = None

    def compute_classifier_gradient(self, x: Tensor, t: Tensor) -> Tensor:
        """Return ∇ log p_t(y|x), (N, *shape), from `classifier_gradient`."""
        assert self.classifier_gradient is not None
        return self.classifier_gradient(x, t, self.labels)
