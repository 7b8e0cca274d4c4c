"""Validation of the `device` argument of the Python API."""

import torch

from cfg_core.errors import InputError
from cfg_core.utils.formatting import format_short_repr


def resolve_device(device: torch.device | str) -> torch.device:
    """Return `device` as a `torch.device`.

    Raises:
        InputError: If it is not the name of a device, or torch cannot use that device on this machine.
    """
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(
            f"device={format_short_repr(device)} is not a torch device, such as 'cpu' or 'cuda:0'"
        ) from None
    if resolved.type in ("cpu", "meta"):
        return resolved
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_count = torch.accelerator.device_count() if accelerator and accelerator.type == resolved.type else 0
    if (resolved.index or 0) >= device_count:
        raise InputError(
            f"device='{resolved}' is not available: torch can use {device_count} {resolved.type} device(s) on this "
            "machine. Use device='cpu'."
        )
    return resolved
