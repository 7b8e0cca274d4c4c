"""Starting a private Ray instance or connecting to the user's cluster, and shutting down afterwards."""

import gc
import json
import logging
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.capacity import Capacity
from cfg_core.execution.backends.ray.environment import (
    is_ray_initialized,
    use_short_temp_directory,
    uses_external_cluster,
)
from cfg_core.user_code.locations import PACKAGE_DIRECTORY
from cfg_core.utils.garbage_collection import reduce_garbage_collection

_OBJECT_STORE_BYTES = 2**30
_CONNECT_TIMEOUT_SECONDS = 20
# Each Ray Train run queries the dashboard when it ends, and would search 12 s for one. Port 0 fails immediately.
_DISABLED_DASHBOARD_ADDRESS = "http://127.0.0.1:0"
_LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Initialize Ray for the duration of the block. If the caller has initialized it, it is used and stays running.

    Raises:
        InputError: If the cluster at RAY_ADDRESS is unreachable, or runs another version of Python or Ray.
    """
    with ExitStack() as stack:
        if not uses_external_cluster():
            stack.enter_context(use_short_temp_directory())
        if not is_ray_initialized():
            stack.enter_context(_open_ray_session())
        for name in ("ray", "ray.tune", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


@contextmanager
def _open_ray_session() -> Iterator[None]:
    """Connect to the user's cluster or start a private Ray instance on entry, and shut Ray down on exit.

    The caller's SIGTERM handler is preserved. A `SystemExit` is converted to `KeyboardInterrupt`.
    """
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        # If Ray is interrupted during startup, it may hang, or crash the process at exit.
        with _defer_sigint():
            if uses_external_cluster():
                _connect_to_cluster()
            else:
                _start_private_instance()
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaces the handler.
        yield
    except SystemExit:  # Ray's handler raises this if SIGTERM arrives during startup.
        raise KeyboardInterrupt from None
    finally:
        _shut_down_ray()


def _build_private_runtime_env(home_directory: str) -> dict[str, Any]:
    """Return the runtime environment of a private instance's workers, whose HOME is `home_directory`.

    They import from this process's `sys.path`. An uploaded copy of the package would have to be compiled again.
    """
    return {
        "env_vars": {
            "HOME": home_directory,
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "RAY_API_SERVER_ADDRESS": _DISABLED_DASHBOARD_ADDRESS,
        },
        "worker_process_setup_hook": f"{reduce_garbage_collection.__module__}.{reduce_garbage_collection.__name__}",
    }


def _build_cluster_runtime_env() -> dict[str, Any]:
    """Return a runtime environment with this package's code, unless an enclosing Ray job sets `py_modules`.

    Ray rejects entries that conflict with the job's.
    """
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_runtime_env = job_config.get("runtime_env") or {}
    return {} if job_runtime_env.get("py_modules") else {"py_modules": [PACKAGE_DIRECTORY]}


def _start_private_instance() -> None:
    """Start Ray on this machine with all usable CPUs and GPUs, and without a dashboard.

    HOME points to a temporary directory during startup, which disables Ray's detection of a cloud provider.
    """
    home_directory = str(Path.home())
    (local_node,) = Capacity.from_local_machine().nodes
    with tempfile.TemporaryDirectory() as temporary_home:
        # Unless this file is in its home directory, Ray queries cloud metadata addresses to detect its provider.
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = temporary_home
        try:
            ray.init(
                address="local",
                num_cpus=int(local_node.cpus),
                num_gpus=int(local_node.gpus),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                runtime_env=_build_private_runtime_env(home_directory),
                **_LOGGING_OPTIONS,
            )
        finally:
            os.environ["HOME"] = home_directory


def _connect_to_cluster() -> None:
    """Connect to the existing cluster of RAY_ADDRESS or of the enclosing Ray job.

    Raises:
        InputError: If the cluster is unreachable, or runs another version of Python or Ray.
    """
    try:
        # Ray would retry a closed port for 15 minutes, so the port is tested first.
        if match := re.fullmatch(r"([\w.-]+):(\d+)", os.environ.get("RAY_ADDRESS", "")):
            socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(runtime_env=_build_cluster_runtime_env(), **_LOGGING_OPTIONS)
    except (OSError, ValueError, RuntimeError) as error:  # A Python or Ray version mismatch is a RuntimeError.
        raise InputError(f"RAY_ADDRESS: cannot connect to the Ray cluster: {error}") from None


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Defer the first SIGINT until the block ends. A second SIGINT is delivered immediately."""
    original_handler = signal.getsignal(signal.SIGINT)

    def restore_handler(*_: object) -> None:
        signal.signal(signal.SIGINT, original_handler)

    signal.signal(signal.SIGINT, restore_handler)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, original_handler) is not restore_handler
        if was_interrupted:
            signal.raise_signal(signal.SIGINT)


def _shut_down_ray() -> None:
    """Call `ray.shutdown` with garbage collection disabled, and enable garbage collection afterwards."""
    # Ray aborts the process if garbage collection in another thread, such as MLflow's, frees an ObjectRef now.
    gc.disable()
    try:
        ray.shutdown()
    finally:
        gc.enable()
