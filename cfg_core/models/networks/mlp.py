"""A residual MLP for vectors and small images."""

import math

from torch import Tensor, nn

from cfg_core.models.networks.dropout import append_dropout
from cfg_core.models.networks.layers import Conditioning, apply_blocks, init_to_zero, modulate

_CONDITION_SIZE = 64


class _Block(nn.Module):
    """A residual block on (N, width), whose layer norm is scaled and shifted by the condition."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.modulation = init_to_zero(nn.Linear(_CONDITION_SIZE, 2 * width))
        self.layers = nn.Sequential(
            nn.Linear(width, width), append_dropout(nn.SiLU(), dropout), nn.Linear(width, width)
        )

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        """Return `hidden`, (N, width), plus the block's residual under `condition`, (N, `_CONDITION_SIZE`)."""
        return hidden + self.layers(modulate(self.norm(hidden), self.modulation(condition), dim=1))


class MLP(nn.Module):
    """A residual MLP on flattened samples, conditioned on time and label through adaptive layer norm.

    Args:
        shape: The shape of one sample, with any number of dimensions.
        classes: The number of classes.
        width: The number of hidden units.
        depth: The number of residual blocks.
        embedding: The size E of a condition embedding that replaces the class label, or 0.
        dropout: The dropout probability before the last layer of each residual block.
    """

    default_width = 256
    default_depth = 2
    sample_ndim = None

    def __init__(
        self, shape: tuple[int, ...], classes: int, width: int, depth: int, embedding: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        input_size = math.prod(shape)
        self.conditioning = Conditioning(classes, _CONDITION_SIZE, embedding)
        self.enter = nn.Linear(input_size, width)
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(depth))
        self.leave = init_to_zero(nn.Linear(width, input_size))
        # Noise has full rank, so hidden layers narrower than the input lose it. This gated skip connection carries it.
        self.bypass = init_to_zero(nn.Linear(_CONDITION_SIZE, input_size))

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Map `x`, (N, *shape), times `t`, (N,) or (1,), and conditions `y`, (N,) or (N, E), to (N, *shape)."""
        condition = self.conditioning(t, y)
        flat_x = x.flatten(1)
        hidden = apply_blocks(self.blocks, self.enter(flat_x), condition)
        return (self.leave(hidden) + self.bypass(condition) * flat_x).reshape(x.shape)
