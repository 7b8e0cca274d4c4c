"""A U-Net for images of any size."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_core.models.networks.dropout import append_dropout
from cfg_core.models.networks.layers import Conditioning, apply_blocks, init_to_zero
from cfg_core.models.networks.normalization import GroupNorm

_MAX_BOTTLENECK_RESOLUTION = 8  # The image is halved until its longer side has at most this many pixels.


class _Block(nn.Module):
    """A residual block of two 3×3 convolutions, whose second group norm is scaled and shifted by the condition."""

    def __init__(self, in_channels: int, out_channels: int, condition_size: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Sequential(
            GroupNorm(in_channels), nn.SiLU(), nn.Conv2d(in_channels, out_channels, 3, padding=1)
        )
        self.norm = GroupNorm(out_channels)
        self.modulation = init_to_zero(nn.Linear(condition_size, 2 * out_channels))
        self.second = nn.Sequential(
            append_dropout(nn.SiLU(), dropout), init_to_zero(nn.Conv2d(out_channels, out_channels, 3, padding=1))
        )
        self.skip = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        """Map `hidden`, (N, in_channels, H, W), and `condition`, (N, condition_size), to (N, out_channels, H, W)."""
        return self.skip(hidden) + self.second(self.norm(self.first(hidden), self.modulation(condition)))


class _Attention(nn.Module):
    """Residual single-head self-attention over the pixels of (N, C, H, W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.project = nn.Linear(channels, 3 * channels)
        self.out = init_to_zero(nn.Linear(channels, channels))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return `hidden`, (N, C, H, W), plus the output of self-attention over its pixels."""
        pixels = hidden.permute(0, 2, 3, 1)
        query, key, value = self.project(self.norm(pixels)).flatten(1, 2).chunk(3, -1)
        # The bottleneck has at most 64 pixels, which is too few for a fused attention kernel to be faster.
        attention_weights = (query @ key.mT / math.sqrt(key.shape[2])).softmax(2)
        return hidden + self.out(attention_weights @ value).reshape(pixels.shape).permute(0, 3, 1, 2)


class UNet(nn.Module):
    """A U-Net with additive skip connections, and self-attention at the lowest resolution.

    Args:
        shape: The shape of one sample, (C, H, W).
        classes: The number of classes.
        width: The number of channels at full resolution. All lower resolutions have twice as many.
        depth: The number of residual blocks at each resolution of the encoder and of the decoder.
        embedding: The size E of a condition embedding that replaces the class label, or 0.
        dropout: The dropout probability before the last layer of each residual block.
    """

    default_width = 32
    default_depth = 1
    sample_ndim = 3

    def __init__(
        self, shape: tuple[int, ...], classes: int, width: int, depth: int, embedding: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        image_channels = shape[0]
        downsample_count = max(1, math.ceil(math.log2(max(shape[1:]) / _MAX_BOTTLENECK_RESOLUTION)))
        widths = [width] + [2 * width] * downsample_count
        condition_size = 4 * width

        def build_stage(in_channels: int, out_channels: int) -> nn.ModuleList:
            """Build `depth` residual blocks, of which the first maps `in_channels` to `out_channels`."""
            blocks = nn.ModuleList()
            for _ in range(depth):
                blocks.append(_Block(in_channels, out_channels, condition_size, dropout))
                in_channels = out_channels
            return blocks

        self.conditioning = Conditioning(classes, condition_size, embedding)
        self.enter = nn.Conv2d(image_channels, width, 3, padding=1)
        self.down = nn.ModuleList(
            build_stage(in_channels, out_channels) for in_channels, out_channels in pairwise([width, *widths])
        )
        self.attention = _Attention(widths[-1])
        self.middle = build_stage(widths[-1], widths[-1])
        # `narrow` projects each level to the channel count of the next finer level, before upsampling.
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(build_stage(channels, channels) for channels in widths[:-1])
        self.leave = nn.Sequential(
            GroupNorm(width), nn.SiLU(), init_to_zero(nn.Conv2d(width, image_channels, 3, padding=1))
        )
        self.set_memory_format(torch.channels_last)

    def set_memory_format(self, memory_format: torch.memory_format) -> None:
        """Use `memory_format` for the weights and the activations."""
        self._layout = memory_format
        self.to(memory_format=memory_format)  # type: ignore[call-overload]

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Map `x`, (N, C, H, W), times `t`, (N,) or (1,), and conditions `y`, (N,) or (N, E), to (N, C, H, W)."""
        condition = self.conditioning(t, y)
        hidden = self.enter(x).contiguous(memory_format=self._layout)
        hidden = apply_blocks(self.down[0], hidden, condition)

        skips = []
        for stage in self.down[1:]:
            skips.append(hidden)
            hidden = apply_blocks(stage, functional.avg_pool2d(hidden, 2, ceil_mode=True), condition)

        hidden = apply_blocks(self.middle, self.attention(hidden), condition)

        decoder_levels = list(zip(self.narrow, self.up, skips, strict=True))
        for projection, stage, skip in reversed(decoder_levels):
            upsampled = functional.interpolate(projection(hidden), skip.shape[2:])
            hidden = apply_blocks(stage, skip + upsampled, condition)
        return self.leave(hidden)
