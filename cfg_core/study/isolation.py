"""Isolation of a study from the process that calls it."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from cfg_core.user_code.modules import preserve_user_modules
from cfg_core.utils.progress import suppress_output
from cfg_core.utils.random_state import preserve_random_state

# A study changes the levels of these loggers, and `isolate_study` restores them.
_THIRD_PARTY_LOGGERS = ("diffusers", "mlflow", "optuna", "ray", "ray.train", "ray.tune", "transformers")


@contextmanager
def isolate_study(verbose: bool = True) -> Iterator[None]:
    """Run a study in the block with torch's default modes, and restore the caller's state on exit.

    That state is the environment, the loggers' levels, torch's modes, the imported user modules, and the random state
    of Python, NumPy and torch. Unless `verbose`, nothing is printed.
    """
    with (
        _preserve_environment(),
        _use_default_torch_modes(),
        preserve_random_state(),
        preserve_user_modules(),
        nullcontext() if verbose else suppress_output(),
        nullcontext() if verbose else _suppress_hub_output(),
    ):
        yield


@contextmanager
def _suppress_hub_output() -> Iterator[None]:
    """Disable the progress bars and the warnings of huggingface_hub, which it prints even for a cached download."""
    # In a notebook without ipywidgets, the first import of tqdm warns that it cannot draw widgets.
    with warnings.catch_warnings(action="ignore"):
        from huggingface_hub import logging as hub_logging
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        stack.callback(hub_logging.set_verbosity, hub_logging.get_verbosity())
        hub_logging.set_verbosity_error()
        yield


@contextmanager
def _preserve_environment() -> Iterator[None]:
    """On exit, restore the environment variables and the levels of `_THIRD_PARTY_LOGGERS`.

    A study must set environment variables, since MLflow, Ray and torch's compiler read some options only from there.
    """
    environment = dict(os.environ)
    logger_levels = {name: logging.getLogger(name).level for name in _THIRD_PARTY_LOGGERS}
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for name, level in logger_levels.items():
            logging.getLogger(name).setLevel(level)


@contextmanager
def _use_default_torch_modes() -> Iterator[None]:
    """Use torch's default dtype, device, gradient and autocast modes. On exit, restore them and the random state.

    Otherwise the caller's modes would change the stored results, and the study's seeds would change the caller's
    random state.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)

        gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        autocast_device_types = [name for name in ("cpu", "cuda") if torch.is_autocast_enabled(name)]
        stack.enter_context(torch.random.fork_rng(range(gpu_count)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in autocast_device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
