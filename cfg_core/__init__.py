"""Guidance studies for conditional flow-matching models.

The public names are imported on first use, so that `--help` and Ray's helper processes do not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cfg_core.errors import InputError, WorkError

if TYPE_CHECKING:
    from cfg_core.api import Results, run
    from cfg_core.api import open as open
    from cfg_core.evaluation.pairwise import compare_features
    from cfg_core.flow.mixture import GaussianMixture
    from cfg_core.flow.sampling import sample
    from cfg_core.inference import load
    from cfg_core.models.external.pretrained import load_diffusers
    from cfg_core.monitor import GuidanceMonitor

# `open` is omitted, so that `from cfg_core import *` does not shadow the built-in.
__all__ = [
    "GaussianMixture",
    "GuidanceMonitor",
    "InputError",
    "Results",
    "WorkError",
    "compare_features",
    "load",
    "load_diffusers",
    "run",
    "sample",
]

_MODULE_BY_NAME = {
    "Results": "api",
    "open": "api",
    "run": "api",
    "GuidanceMonitor": "monitor",
    "GaussianMixture": "flow.mixture",
    "compare_features": "evaluation.pairwise",
    "load": "inference",
    "load_diffusers": "models.external.pretrained",
    "sample": "flow.sampling",
}


def __dir__() -> list[str]:
    """List the module's names, including the public names that are not imported yet."""
    return sorted({*globals(), *_MODULE_BY_NAME})


def __getattr__(name: str) -> Any:
    """Import and return the public object `name`, or raise `AttributeError` if there is none."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cfg_core.utils.random_state import preserve_random_state

    # The first use may follow the caller's seeding, and importing rich draws from Python's global generator.
    with preserve_random_state():
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
