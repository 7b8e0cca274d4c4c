"""Random numbers derived from a seed and an index, so that batching, sharding and resuming do not change them."""

import hashlib

import torch
from torch import Tensor

_SAMPLES_PER_GENERATOR = 32


def derive_seed(*parts: int | str) -> int:
    """Hash `parts`, such as ("step", seed, step), to a 56-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def create_generator(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Create a random generator on `device`, seeded with the hash of `parts`."""
    return torch.Generator(device).manual_seed(derive_seed(*parts))


def sample_noise(seed: int, indices: range, shape: tuple[int, ...], draw_index: int = 0) -> Tensor:
    """Draw standard normal noise, in which sample i depends only on `seed`, i and `draw_index`.

    Args:
        seed: The seed of the whole set of samples.
        indices: Consecutive sample indices.
        shape: The shape of one sample.
        draw_index: Selects an independent stream. 0 is the initial noise, and k + 1 is that of a solver's step k.

    Returns:
        Noise on the CPU, (len(indices), *shape).
    """
    first_block, offset = divmod(indices.start, _SAMPLES_PER_GENERATOR)
    last_block = (indices.stop - 1) // _SAMPLES_PER_GENERATOR

    blocks = []
    for block_index in range(first_block, last_block + 1):
        generator = create_generator("sample", seed, draw_index, block_index)
        blocks.append(torch.randn(_SAMPLES_PER_GENERATOR, *shape, generator=generator))
    return torch.cat(blocks)[offset : offset + len(indices)]
