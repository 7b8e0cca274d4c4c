"""A diffusion transformer (DiT) with adaLN-Zero blocks (Peebles and Xie 2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_core.models.networks.dropout import append_dropout
from cfg_core.models.networks.layers import Conditioning, apply_blocks, init_to_zero, modulate
from cfg_core.utils.matmul import get_cpu_feature

# On these CPUs, matrix products go through oneDNN, which is slow on the small tiles of torch's fused attention.
_CPU_USES_ONEDNN = get_cpu_feature("avx512_bf16")
_TARGET_HEAD_SIZE = 32
_MIN_PATCH_SIZE = 2
_MAX_PATCHES_PER_SIDE = 16


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return softmax(Q Kᵀ / √d) V. All three inputs and the result have shape (N, heads, tokens, d)."""
    if query.is_cpu and _CPU_USES_ONEDNN:
        scaled_query = query / math.sqrt(query.shape[-1])
        return (scaled_query @ key.mT).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value)


class _GELU(nn.Module):
    """The tanh approximation of GELU. Under torch.compile it uses (1 + tanh a) / 2 = sigmoid(2a), which is faster."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return x * torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        return functional.gelu(x, approximate="tanh")


class _Block(nn.Module):
    """An adaLN-Zero block on (N, tokens, width): self-attention and an MLP, modulated and gated by the condition."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(1, width // _TARGET_HEAD_SIZE))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.modulation = init_to_zero(nn.Linear(width, 6 * width))
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), append_dropout(_GELU(), dropout), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        """Add the attention and MLP residuals to `hidden`, (N, tokens, width), under `condition`, (N, 1, width)."""
        attention_modulation, mlp_modulation, gates = self.modulation(condition).chunk(3, -1)
        attention_gate, mlp_gate = gates.chunk(2, -1)

        qkv = self.project(modulate(self.norm(hidden), attention_modulation, dim=-1))
        query, key, value = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention_output = _compute_attention(query, key, value).transpose(1, 2).flatten(2)
        hidden = hidden + attention_gate * self.out(attention_output)

        return hidden + mlp_gate * self.mlp(modulate(self.norm(hidden), mlp_modulation, dim=-1))


class Transformer(nn.Module):
    """A diffusion transformer on square image patches.

    The patch size is the smallest, from 2 pixels up, that gives at most 16 patches along each side.

    Args:
        shape: The shape of one sample, (C, H, W).
        classes: The number of classes.
        width: The size of a token.
        depth: The number of blocks.
        embedding: The size E of a condition embedding that replaces the class label, or 0.
        dropout: The dropout probability before the last layer of each block's MLP.

    Attributes:
        patch: The side length of a patch, in pixels.
        patches: The number of patches along the height and along the width.
    """

    default_width = 128
    default_depth = 4
    sample_ndim = 3

    def __init__(
        self, shape: tuple[int, ...], classes: int, width: int, depth: int, embedding: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        channels, image_height, image_width = shape
        self.patch = max(_MIN_PATCH_SIZE, math.ceil(max(image_height, image_width) / _MAX_PATCHES_PER_SIDE))
        self.patches = (math.ceil(image_height / self.patch), math.ceil(image_width / self.patch))

        self.conditioning = Conditioning(classes, width, embedding)
        self.enter = nn.Conv2d(channels, width, kernel_size=self.patch, stride=self.patch)
        self.position = nn.Parameter(0.5 * torch.randn(math.prod(self.patches), width))
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.modulation = init_to_zero(nn.Linear(width, 2 * width))
        self.leave = init_to_zero(nn.Linear(width, channels * self.patch**2))

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Map `x`, (N, C, H, W), times `t`, (N,) or (1,), and conditions `y`, (N,) or (N, E), to (N, C, H, W)."""
        image_height, image_width = x.shape[2:]
        condition = self.conditioning(t, y)[:, None]

        padded = functional.pad(x, (0, -image_width % self.patch, 0, -image_height % self.patch))
        tokens = self.enter(padded).flatten(2).transpose(1, 2) + self.position
        tokens = apply_blocks(self.blocks, tokens, condition)

        patches = self.leave(modulate(self.norm(tokens), self.modulation(condition), dim=-1))
        image = functional.pixel_shuffle(patches.transpose(1, 2).unflatten(2, self.patches), self.patch)
        return image[..., :image_height, :image_width]
