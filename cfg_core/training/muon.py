"""The Muon optimizer (Jordan et al. 2024), which updates a weight matrix along its orthogonalized momentum.

`torch.optim.Muon` is not used, because it rejects convolution weights, and computes in bfloat16 even on CPUs that must
emulate it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_MIN_NORM = 1e-7
_ADAMW_UPDATE_RMS = 0.2  # The typical RMS of an AdamW update at a learning rate of 1 (Liu et al. 2025).
_MIN_CHANNELS = 16  # Excludes the input and output layers, which have as few channels as an image.


class MuonMatrix(NamedTuple):
    """One weight, its gradient and its momentum buffer, each viewed as a matrix (out_channels, fan_in)."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


def select_muon_weights(network: nn.Module) -> set[Tensor]:
    """Return the weights of the linear and convolutional layers with at least 16 input and 16 output channels."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]
    return {layer.weight for layer in layers if min(layer.weight.shape[:2]) >= _MIN_CHANNELS}


def _orthogonalize_matrices(x: Tensor) -> Tensor:
    """Move the singular values of each matrix of `x`, (B, rows, columns), close to 1.

    After dividing by the Frobenius norm, it runs the Newton-Schulz iteration X ← a X + (b G + c G²) X, with G = X Xᵀ.
    """
    if x.shape[1] > x.shape[2]:
        return _orthogonalize_matrices(x.mT).mT  # The transpose has the smaller Gram matrix.

    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(_MIN_NORM)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def apply_muon_update(matrices: Sequence[MuonMatrix], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
    """Update each weight W and momentum M in place from its gradient G, with Nesterov momentum μ = 0.95.

        M ← μ M + (1 − μ) G
        W ← (1 − lr · weight_decay) W − lr · 0.2 √max(rows, columns) · orthogonalize(μ M + (1 − μ) G)

    The scale matches the RMS of AdamW's update, so that one learning rate serves both optimizers (Liu et al. 2025).

    Args:
        matrices: The weights, with their gradients and momentum buffers.
        lr: The learning rate.
        weight_decay: The coefficient of decoupled weight decay.
        dtype: The dtype of the Newton-Schulz iteration.
    """
    # Matrices of equal shape are orthogonalized in one batch.
    weights_by_shape = defaultdict(list)
    directions_by_shape = defaultdict(list)
    for weight, gradient, momentum in matrices:
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        weights_by_shape[weight.shape].append(weight)
        directions_by_shape[weight.shape].append(gradient.lerp(momentum, _MOMENTUM))

    for shape, weights in weights_by_shape.items():
        updates = _orthogonalize_matrices(torch.stack(directions_by_shape[shape]).to(dtype))
        step_size = lr * _ADAMW_UPDATE_RMS * math.sqrt(max(shape))
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - lr * weight_decay).sub_(update, alpha=step_size)
