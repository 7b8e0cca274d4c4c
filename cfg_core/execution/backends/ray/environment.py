"""The environment variables that Ray reads when it is imported or started. This module must not import Ray."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from cfg_core.errors import InputError

# For the driver, on any cluster. Ray Tune must not intercept SIGINT, and its logs would only duplicate the store.
_DRIVER_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new reporter prints a banner even with verbose=0.
}
# For the process that launches Ray Train.
TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # Each `ray.train.report` blocks until the next health check.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1e7",  # The driver decides how long to wait for resources.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # It costs one process per trial, and snapshots handle preemption.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
# For a private Ray instance, which must listen only on loopback and make no outbound connection.
_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # The token is constant within a process, since Ray reads it only once.
    # Prestarted workers would lack the runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # An idle worker that has imported torch outlives a short training, instead of being killed after one second.
    "RAY_idle_worker_killing_time_threshold_ms": "120000",
    # Each Ray Train run has several helper actors, and Ray would print a warning about their number.
    "RAY_DEDUP_LOGS_SKIP_REGEX": "worker processes have been started",
}
# A Unix socket's path has at most 103 bytes, of which Ray's subdirectories and the socket's name use up to 68.
_MAX_TMPDIR_BYTES = 35
_SHORT_TMPDIR = "/tmp"


def is_ray_initialized() -> bool:
    """Return True if Ray is initialized in this process and has not been shut down. It does not import Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def uses_external_cluster() -> bool:
    """Return True if RAY_ADDRESS names a cluster, this process is a Ray job, or Ray is already initialized."""
    has_address = os.environ.get("RAY_ADDRESS", "local") not in ("", "local")
    return has_address or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or is_ray_initialized()


def prepare_environment() -> None:
    """Set Ray's environment variables. This must precede the import of Ray.

    They disable Ray Tune's logging and SIGINT handling. Without an external cluster, they also restrict Ray to
    loopback, enable token authentication and disable usage statistics. They are not restored.

    Raises:
        InputError: If a private instance is required, but the caller has already imported Ray.
    """
    os.environ.update(_DRIVER_ENVIRONMENT)
    if not uses_external_cluster():
        _validate_ray_not_imported()
        loopback_interface = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.update(
            _PRIVATE_ENVIRONMENT, GLOO_SOCKET_IFNAME=loopback_interface, NCCL_SOCKET_IFNAME=loopback_interface
        )


@cache  # After the first success, cfg-core imports Ray itself, so the check must not run again.
def _validate_ray_not_imported() -> None:
    """Raise an `InputError` if Ray is already imported. After one success, later calls do nothing."""
    if "ray" in sys.modules:
        raise InputError(
            "engine: Ray is already imported, so a private instance can no longer be restricted to this machine. "
            "Either call ray.init() first, or set engine=local."
        )


@contextmanager
def use_short_temp_directory() -> Iterator[None]:
    """Set RAY_TMPDIR to a short symlink if the temporary directory's path is too long for Ray's sockets.

    Batch systems often set such a TMPDIR. The variable is restored on exit.

    Raises:
        InputError: If the path is too long and the symlink's directory cannot be created.
    """
    original_value = os.environ.get("RAY_TMPDIR")
    directory = original_value or (os.environ.get("TMPDIR") if sys.platform == "linux" else None)
    if directory is None or len(os.fsencode(directory)) <= _MAX_TMPDIR_BYTES:
        yield
        return

    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        link_directory = tempfile.TemporaryDirectory(prefix="cfg-core-", dir=_SHORT_TMPDIR)
    except OSError as error:
        raise InputError(
            f"The temporary directory {directory} has too long a path for Ray's sockets, and a symlink to it cannot "
            f"be created ({error}). Set RAY_TMPDIR to a directory whose path has at most {_MAX_TMPDIR_BYTES} "
            "characters."
        ) from None

    with link_directory:
        link = Path(link_directory.name, "tmp")
        link.symlink_to(Path(directory).absolute())
        os.environ["RAY_TMPDIR"] = str(link)
        try:
            yield
        finally:
            if original_value:
                os.environ["RAY_TMPDIR"] = original_value
            else:
                del os.environ["RAY_TMPDIR"]
