"""Validation of a network's size without allocating its weights."""

from contextlib import suppress

import torch

from cfg_core.errors import InputError
from cfg_core.models.specs import FlowSpec
from cfg_core.user_code import UserCode

# Each worker holds the weights, their gradient, two moments and an average in float32, which is 40 GB at this limit.
MAX_WEIGHT_COUNT = 2_000_000_000
# Beyond these sizes, even counting the weights overflows or is slow.
MAX_SIZES = {"width": 1_000_000, "depth": 2000}
# torch takes a second to load its meta kernels, and networks within these sizes are far below the limit.
_MAX_UNCOUNTED_SIZES = {"width": 512, "depth": 32}


def validate_network_size(spec: FlowSpec, config_keys: dict[str, str]) -> None:
    """Validate the size of a network. Its weights are counted on the meta device, which allocates no memory.

    Args:
        spec: The training spec of the network.
        config_keys: For `width` and `depth`, the config key that set the value.

    Raises:
        InputError: If the width or the depth exceeds `MAX_SIZES`, or the number of weights exceeds
            `MAX_WEIGHT_COUNT`. The weights are counted only if a size exceeds `_MAX_UNCOUNTED_SIZES`.
    """
    sizes = spec.network_sizes
    for name, size in sizes.items():
        if size > MAX_SIZES[name]:
            raise InputError(f"{config_keys[name]}={size} exceeds the limit of {MAX_SIZES[name]:,}. Lower it.")
    if all(size <= _MAX_UNCOUNTED_SIZES[name] for name, size in sizes.items()):
        return

    weight_count = _count_weights(spec)
    if weight_count > MAX_WEIGHT_COUNT:
        assignments = " with ".join(f"{config_keys[name]}={size}" for name, size in sizes.items())
        size_gb = torch.float32.itemsize * weight_count / 1e9
        raise InputError(
            f"{assignments} gives a network of {weight_count:,} weights ({size_gb:,.0f} GB in float32), "
            f"and the limit is {MAX_WEIGHT_COUNT:,} weights. Lower {' or '.join(config_keys[name] for name in sizes)}."
        )


def _count_weights(spec: FlowSpec) -> int:
    """Return the weight count, or 0 if a custom factory fails on the meta device.

    A factory that reads tensor values always fails there. `FlowSpec.validate_network` reports real errors.
    """
    if not isinstance(spec.net, UserCode):
        return _count_meta_weights(spec)
    with suppress(Exception):
        spec.net.load_function()  # Import first, so that module-level tensors are not meta tensors.
        try:
            return _count_meta_weights(spec)
        finally:
            spec.net.unload_function()  # Its modules may have cached meta tensors.
    return 0


def _count_meta_weights(spec: FlowSpec) -> int:
    """Return the parameter count of the network of `spec`, built on the meta device to allocate no memory."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in spec.build_network().parameters())
