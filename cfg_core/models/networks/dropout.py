"""Dropout whose masks are a function of one seed for each sample, so that batching and sharding do not change them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# Seeds and multipliers are below this modulus, so that their int64 products cannot overflow.
SEED_MODULUS = 2**31
_HASH_MULTIPLIER = 0x45D9F3B
_HASH_SHIFT = 16
_HASH_ROUND_COUNT = 3


def _compute_multipliers(sample: Tensor) -> Tensor:
    """Return an odd hash of the index of each element of `sample`, as int64 with its shape and memory format."""
    values = torch.arange(1, sample.numel() + 1, device=sample.device)
    for _ in range(_HASH_ROUND_COUNT):
        values = ((values ^ (values >> _HASH_SHIFT)) * _HASH_MULTIPLIER) & (SEED_MODULUS - 1)
    values = values ^ (values >> _HASH_SHIFT)
    return torch.empty_like(sample, dtype=torch.int64).copy_((values | 1).view(sample.shape))


class SeededDropout(nn.Dropout):
    """Dropout (Srivastava et al. 2014) that uses no random generator inside `use_dropout_seeds`.

    Element j of sample n is kept if (s_n · h_j) mod 2³¹ ≥ p · 2³¹, where s_n is the sample's seed and h_j is an odd
    hash of j. For a uniform s_n, the product is uniform too. Without seeds, as in a custom loop, it is `nn.Dropout`.

    Attributes:
        seeds: The seed of each sample of the next inputs, (N,), or None.
    """

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.seeds: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        """In training mode, zero each element of `x`, (N, ...), with probability p, and divide the rest by 1 − p."""
        if not self.training or self.seeds is None:
            return super().forward(x)
        seeds = self.seeds.view(-1, *[1] * (x.ndim - 1))
        draws = (_compute_multipliers(x[:1]) * seeds).bitwise_and_(SEED_MODULUS - 1)
        return x * (draws >= round(self.p * SEED_MODULUS)) / (1 - self.p)


def append_dropout(activation: nn.Module, p: float) -> nn.Module:
    """Return `activation` followed by dropout with probability `p`, or `activation` itself if `p` is 0.

    Neither has parameters, so the keys of the enclosing network's `state_dict` do not depend on `p`.
    """
    return nn.Sequential(activation, SeededDropout(p)) if p else activation


def find_dropout_layers(network: nn.Module) -> list[SeededDropout]:
    """Return the `SeededDropout` layers of `network`, in the order of `network.modules()`."""
    return [layer for layer in network.modules() if isinstance(layer, SeededDropout)]


@contextmanager
def use_dropout_seeds(layers: Sequence[SeededDropout], seeds: Tensor) -> Iterator[None]:
    """Make the L `layers` derive their masks from `seeds`, (N, L), in forward passes on batches of N samples."""
    for index, layer in enumerate(layers):
        layer.seeds = seeds[:, index].contiguous()
    try:
        yield
    finally:
        for layer in layers:
            layer.seeds = None
