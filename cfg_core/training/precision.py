"""The dtype names with which stored results record the precision that they were computed in."""

from collections.abc import Iterable

import torch

BFLOAT16 = "bfloat16"
FLOAT32 = "float32"


def get_compute_dtype(network: object) -> torch.dtype:
    """Return the `compute_dtype` of `network`, or float32 if it lacks that attribute, as a classifier does."""
    return getattr(network, "compute_dtype", torch.float32)


def get_dtype_name(network: object) -> str:
    """Return the name of the dtype that `network` computes in, such as "bfloat16"."""
    return str(get_compute_dtype(network)).removeprefix("torch.")


def combine_dtype_names(names: Iterable[str | None]) -> str | None:
    """Return the dtype name of a result whose parts were computed in the dtypes `names`, where None means unknown.

    Returns:
        "bfloat16" if any part used it, or else the name that all parts share, or else None.
    """
    distinct_names = set(names)
    if BFLOAT16 in distinct_names:
        return BFLOAT16
    return distinct_names.pop() if len(distinct_names) == 1 else None


def get_bf16_marker(spec_key: str) -> str:
    """Return the store path of the file that marks the model with `spec_key` as having been sampled in bfloat16."""
    return f"dtypes/sampled-{spec_key}.json"
