"""A one-dimensional U-Net for series of any length."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_core.models.networks.dropout import append_dropout
from cfg_core.models.networks.layers import Conditioning, apply_blocks, init_to_zero, modulate

_CONDITION_SIZE = 64
_STRIDE = 4  # Each level merges this many adjacent positions into one.
_MAX_WIDTH_MULTIPLIER = 4


class _Block(nn.Module):
    """A residual block on (N, L, width) with a convolution of kernel size 3.

    The convolution is a linear layer on the concatenated neighbors, because a matrix product is faster on a CPU.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.modulation = init_to_zero(nn.Linear(_CONDITION_SIZE, 2 * width))
        self.layers = nn.Sequential(
            nn.Linear(3 * width, width), append_dropout(nn.SiLU(), dropout), nn.Linear(width, width)
        )

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        """Return `hidden`, (N, L, width), plus the block's residual under `condition`, (N, 1, `_CONDITION_SIZE`)."""
        modulated = modulate(self.norm(hidden), self.modulation(condition), dim=2)
        padded = functional.pad(modulated, (0, 0, 1, 1))
        neighborhoods = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 2)
        return hidden + self.layers(neighborhoods)


def _build_stages(widths: list[int], depth: int, dropout: float) -> nn.ModuleList:
    """Build one list of `depth` blocks for each of `widths`."""
    stages = nn.ModuleList()
    for width in widths:
        stages.append(nn.ModuleList(_Block(width, dropout) for _ in range(depth)))
    return stages


def _merge_positions(hidden: Tensor) -> Tensor:
    """Reshape (N, L, C) to (N, ceil(L / `_STRIDE`), `_STRIDE` · C), padding the end of the series with zeros."""
    padded = functional.pad(hidden, (0, 0, 0, -hidden.shape[1] % _STRIDE))
    return padded.unflatten(1, (-1, _STRIDE)).flatten(2)


def _split_positions(hidden: Tensor, length: int) -> Tensor:
    """Invert `_merge_positions`, and crop the result to (N, `length`, C)."""
    return hidden.unflatten(2, (_STRIDE, -1)).flatten(1, 2)[:, :length]


class SeriesNet(nn.Module):
    """A one-dimensional U-Net that downsamples to a single position, whose receptive field is the whole series.

    Args:
        shape: The shape of one sample, (C, L).
        classes: The number of classes.
        width: The number of channels at the first level. The second has twice as many, and all others four times.
        depth: The number of blocks at each level of the encoder and of the decoder.
        embedding: The size E of a condition embedding that replaces the class label, or 0.
        dropout: The dropout probability before the last layer of each residual block.
    """

    default_width = 32
    default_depth = 1
    sample_ndim = 2

    def __init__(
        self, shape: tuple[int, ...], classes: int, width: int, depth: int, embedding: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        channels, length = shape
        level_count = max(1, math.ceil(math.log2(length) / math.log2(_STRIDE)))
        level_widths = [width * min(2**level, _MAX_WIDTH_MULTIPLIER) for level in range(level_count)]
        width_pairs = list(pairwise([channels, *level_widths]))

        self.conditioning = Conditioning(classes, _CONDITION_SIZE, embedding)
        # `merge` holds the downsampling projections, and `part` the upsampling ones. `part[0]` is the output layer.
        self.merge = nn.ModuleList(nn.Linear(_STRIDE * fine, coarse) for fine, coarse in width_pairs)
        upsampling_layers = [nn.Linear(coarse, _STRIDE * fine) for fine, coarse in width_pairs]
        init_to_zero(upsampling_layers[0])
        self.part = nn.ModuleList(upsampling_layers)
        self.down = _build_stages(level_widths, depth, dropout)
        self.up = _build_stages(level_widths, depth, dropout)
        # Noise has full rank, so hidden layers narrower than the input lose it. This gated skip connection carries it.
        self.bypass = init_to_zero(nn.Linear(_CONDITION_SIZE, channels))

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Map `x`, (N, C, L), times `t`, (N,) or (1,), and conditions `y`, (N,) or (N, E), to (N, C, L)."""
        condition = self.conditioning(t, y)[:, None]
        hidden = x.transpose(1, 2)

        skips = [self.bypass(condition) * hidden]
        for downsample, stage in zip(self.merge, self.down, strict=True):
            hidden = apply_blocks(stage, downsample(_merge_positions(hidden)), condition)
            skips.append(hidden)

        # The output of the coarsest level is the decoder's input, and not a skip connection.
        decoder_levels = list(zip(self.part, self.up, skips[:-1], strict=True))
        for upsample, stage, skip in reversed(decoder_levels):
            hidden = apply_blocks(stage, hidden, condition)
            hidden = skip + _split_positions(upsample(hidden), skip.shape[1])
        return hidden.transpose(1, 2)
