"""Loading and hashing the callable that a user's factory returns: a model, sampler, codec or evaluator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cfg_core.data.dataset import DataInfo
from cfg_core.models.fingerprint import compute_fingerprint, use_deterministic_mode
from cfg_core.user_code import UserCode
from cfg_core.user_code.session import select_absolute_paths


def load_callable(code: UserCode, data: DataInfo, device: torch.device, **extra_arguments: Any) -> Any:
    """Call a user's factory in deterministic mode, so that every process builds an identical object.

    Deterministic mode is that of `use_deterministic_mode`: one CPU thread, and torch's seed 0.

    Args:
        code: The factory. It receives those of the arguments that its signature names. A live object is copied instead.
        data: Supplies the arguments `shape` and `classes`.
        device: The argument `device`.
        **extra_arguments: Additional or overriding arguments, such as `checkpoint`. A value of None is omitted, so that
            the default applies.

    Returns:
        The factory's return value. A module is frozen, in eval mode and on `device`.
    """
    arguments = {"shape": data.shape, "classes": len(data.classes), "device": device}
    arguments |= {name: value for name, value in extra_arguments.items() if value is not None}
    code.declare_paths(select_absolute_paths([extra_arguments.get("checkpoint")]))

    with use_deterministic_mode():
        network = code.restore_live_object(device) if code.is_live else code.call_factory(**arguments)
    if isinstance(network, nn.Module):
        return network.to(device).eval().requires_grad_(False)
    return network


def compute_callable_digest(
    network: Any, code: UserCode, data: DataInfo, compute_test_outputs: Callable[[], Tensor]
) -> str:
    """Return a digest of the state of `network`, and of the additional modules and files that `code` reads.

    Args:
        network: The return value of the factory.
        code: The factory.
        data: The metadata that the factory was called with.
        compute_test_outputs: Returns the outputs of `network` on fixed inputs. It is called only if some of the state
            cannot be inspected.
    """
    if code.is_live:  # Its key covers all of its state.
        return code.extend_key(code.key)
    package = code.module.partition(".")[0]
    factory_arguments = (data.shape, len(data.classes))
    with use_deterministic_mode():
        fingerprint = compute_fingerprint(network, compute_test_outputs, package, factory_arguments)
    return code.extend_key(fingerprint)
