"""Layers and initializers that the networks share."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)

_FREQUENCY_COUNT = 16


def init_to_zero(layer: LayerT) -> LayerT:
    """Zero the parameters of `layer` and return it, so that a residual block that ends in it starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def modulate(hidden: Tensor, scale_and_shift: Tensor, dim: int) -> Tensor:
    """Return hidden · (1 + scale) + shift, where scale and shift are the halves of `scale_and_shift` along `dim`."""
    scale, shift = scale_and_shift.chunk(2, dim)
    return torch.addcmul(shift, hidden, 1 + scale)


def apply_blocks(blocks: nn.Module, hidden: Tensor, condition: Tensor) -> Tensor:
    """Apply each child module of `blocks` in order, as `hidden = block(hidden, condition)`."""
    for block in blocks.children():
        hidden = block(hidden, condition)
    return hidden


class Conditioning(nn.Module):
    """Embeds a time and a label in one vector: SiLU(MLP(Fourier features of t) + embedding of y).

    Args:
        class_count: The number of classes. The embedding table has one more row, for the null label.
        output_size: The size of the output vector.
        embedding_size: The size E of a condition embedding, such as a prompt's, that replaces the class label, or 0.
    """

    frequencies: Tensor

    def __init__(self, class_count: int, output_size: int, embedding_size: int = 0) -> None:
        super().__init__()
        frequencies = math.pi * torch.logspace(-1, 5, _FREQUENCY_COUNT, base=2)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.time = nn.Sequential(
            nn.Linear(2 * _FREQUENCY_COUNT, output_size), nn.SiLU(), nn.Linear(output_size, output_size)
        )
        self.label = (
            nn.Linear(embedding_size, output_size) if embedding_size else nn.Embedding(class_count + 1, output_size)
        )

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        """Map times `t`, (N,) or (1,), and labels `y`, (N,), or embeddings, (N, E), to (N, output_size)."""
        angles = t[:, None] * self.frequencies
        time_features = torch.cat([angles.sin(), angles.cos()], 1)
        return nn.functional.silu(self.time(time_features) + self.label(y))
