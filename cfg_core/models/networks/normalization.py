"""Group normalization with a per-sample scale and shift, optimized for the channels-last memory format."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from cfg_core.models.networks.layers import modulate

_MAX_GROUP_COUNT = 8


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm` with gcd(8, `channels`) groups, followed by an optional per-sample scale and shift."""

    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(_MAX_GROUP_COUNT, channels), channels)

    def forward(self, x: Tensor, scale_and_shift: Tensor | None = None) -> Tensor:
        """Return group_norm(x) · (1 + scale) + shift.

        Args:
            x: The input, (N, C, H, W).
            scale_and_shift: The concatenated scale and shift, (N, 2C), or None to apply neither.

        Returns:
            A tensor with the shape and memory format of `x`.
        """
        if not x.is_contiguous(memory_format=torch.channels_last):
            normalized = super().forward(x)
            if scale_and_shift is None:
                return normalized
            return modulate(normalized, _broadcast_over_pixels(scale_and_shift, normalized), dim=1)

        # Folding the modulation into the affine parameters, (N, C), saves an operation on every pixel.
        scale = self.weight.expand(x.shape[0], -1)
        shift = self.bias.expand(x.shape[0], -1)
        if scale_and_shift is not None:
            modulation_scale, _ = scale_and_shift.chunk(2, 1)
            scale = scale * (1 + modulation_scale)
            shift = modulate(shift, scale_and_shift, dim=1)

        # The compiler derives and fuses the backward pass itself, and the explicit one would break its graph.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _ChannelsLastGroupNorm.apply(x, scale, shift, self.num_groups, self.eps)
        output, _, _ = _normalize_groups(x, scale, shift, self.num_groups, self.eps)
        return output


def _broadcast_over_pixels(values: Tensor, x: Tensor) -> Tensor:
    """Reshape `values` from (N, C) to (N, C, 1, 1), cast to the dtype of `x` so that results keep that dtype."""
    return values.to(x.dtype)[..., None, None]


def _compute_group_means(channel_sums: Tensor, group_count: int, x: Tensor) -> Tensor:
    """Convert sums over the pixels of `x`, (N, C), to the mean of each channel's group, (N, C), in float32 or wider."""
    _, channels, height, width = x.shape
    channel_sums = channel_sums.to(torch.promote_types(channel_sums.dtype, torch.float32))
    group_means = channel_sums.unflatten(1, (group_count, -1)).mean(2, keepdim=True) / (height * width)
    return group_means.expand(-1, -1, channels // group_count).flatten(1)


def _normalize_groups(
    x: Tensor, scale: Tensor, shift: Tensor, group_count: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute (x − mean) / std · scale + shift for `x`, (N, C, H, W), with `scale` and `shift` of shape (N, C).

    Returns:
        The output, (N, C, H, W), and the mean and the inverse standard deviation of each channel's group, (N, C).
    """
    mean = _compute_group_means(x.sum((2, 3)), group_count, x)
    mean_square = _compute_group_means((x * x).sum((2, 3)), group_count, x)
    inverse_std = ((mean_square - mean * mean).clamp_min(0) + eps).rsqrt()

    gain = scale * inverse_std
    # Stacking materializes both tensors. Otherwise torch.compile recomputes them at every pixel.
    gain, offset = torch.stack([gain, shift - mean * gain])
    output = torch.addcmul(_broadcast_over_pixels(offset, x), x, _broadcast_over_pixels(gain, x))
    return output, mean, inverse_std


class _ChannelsLastGroupNorm(torch.autograd.Function):
    """`_normalize_groups` with an explicit backward pass.

    In the channels-last format, torch's CPU kernel is slow for groups of few channels, and its CUDA kernel converts
    both the format and the dtype. Here every full-size operation is a sum over pixels or a single multiply-add.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, group_count: int, eps: float) -> Tensor:
        """Return group_norm(x) · scale + shift for `x`, (N, C, H, W), and save its statistics in `ctx`."""
        output, mean, inverse_std = _normalize_groups(x, scale, shift, group_count, eps)
        ctx.save_for_backward(x, scale, mean, inverse_std)
        ctx.group_count = group_count
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Return the gradients of x, scale and shift, and None for `group_count` and `eps`."""
        x, scale, mean, inverse_std = ctx.saved_tensors
        product = x * grad_output
        grad_shift = grad_output.sum((2, 3))
        grad_scale = (product.sum((2, 3)) - mean * grad_shift) * inverse_std

        # grad_x = grad_output · scale / std + slope · x + offset. The last two terms are the gradient through the
        # group's mean and variance. The result reuses the memory of `product`.
        slope = -_compute_group_means(scale * grad_scale, ctx.group_count, x) * inverse_std * inverse_std
        offset = -_compute_group_means(scale * grad_shift, ctx.group_count, x) * inverse_std - slope * mean
        grad_x = torch.addcmul(_broadcast_over_pixels(offset, x), x, _broadcast_over_pixels(slope, x), out=product)
        grad_x.addcmul_(grad_output, _broadcast_over_pixels(scale * inverse_std, x))
        return grad_x, grad_scale, grad_shift, None, None
