"""The `ui` command, which serves MLflow's web UI for a study on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import requests

from cfg_core.errors import InputError, WorkError
from cfg_core.reporting.console import print_message
from cfg_core.storage.output_directory import require_manifest
from cfg_core.study.report import resolve_store
from cfg_core.tracking import mlflow_store
from cfg_core.tracking.experiment import find_charts_url
from cfg_core.utils.paths import redact_credentials

_HOST = "127.0.0.1"
# MLflow's job execution is disabled, because it would use gigabytes of memory.
_SERVER_ENVIRONMENT = mlflow_store.NO_TELEMETRY_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
_POLL_INTERVAL_SECONDS = 0.2
_HEALTH_CHECK_TIMEOUT_SECONDS = 2
_MAX_LOG_TAIL_CHARACTERS = 2000


def serve_mlflow_ui(study: str, port: int | None) -> None:
    """Print the URL of a study's charts in MLflow, and run a local server until it is interrupted.

    If the study is tracked on an MLflow server, only that server's URL is printed.

    Args:
        study: An output directory, a preset or a study file.
        port: The port to listen on, or None for any free port.

    Raises:
        InputError: If the study has not been logged to MLflow, or if `port` is unavailable.
        WorkError: If the server exits without being interrupted.
    """
    store = resolve_store(study)
    manifest = require_manifest(store)
    tracking_uri = mlflow_store.get_tracking_uri(store)
    study_name = manifest.study.name

    charts_url = find_charts_url(tracking_uri, study_name, str(store))
    if not charts_url:
        raise InputError(f"{store} is not in MLflow yet. Log it with: cfg-core report {store} tracking=true")

    if mlflow_store.is_tracking_server(tracking_uri):
        print_message(f"{redact_credentials(tracking_uri).rstrip('/')}/{charts_url}")
    else:
        _run_server(tracking_uri, _select_port(port), charts_url, study_name)


def _run_server(tracking_uri: str, port: int, charts_url: str, study_name: str) -> None:
    """Run `mlflow server` until it is interrupted, and print the absolute form of `charts_url` once it is ready."""
    base_url = f"http://{_HOST}:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--host={_HOST}", f"--port={port}"]
    # The URI is passed in the environment, because a command line would expose its password to other users.
    environment = os.environ | _SERVER_ENVIRONMENT | {"MLFLOW_BACKEND_STORE_URI": tracking_uri}
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # Closing the terminal must also stop the server.

    print_message("Starting MLflow…")
    with tempfile.TemporaryFile("w+") as log_file:
        server = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file, process_group=0)
        try:
            while server.poll() is None and not _is_server_healthy(base_url):
                time.sleep(_POLL_INTERVAL_SECONDS)
            if server.poll() is None:
                print_message(
                    f"{base_url}/{charts_url}\nThis URL opens the curves of {study_name}. Ctrl-C stops the server."
                )
                server.wait()
        except KeyboardInterrupt:
            return
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()

        log_file.seek(0)
        log_tail = log_file.read()[-_MAX_LOG_TAIL_CHARACTERS:]
        raise WorkError(f"The MLflow server exited with status {server.returncode}. Its log ends with:\n{log_tail}")


def _select_port(requested_port: int | None) -> int:
    """Return `requested_port` after checking that it is free, or any free port if it is None."""
    try:
        with socket.create_server((_HOST, requested_port or 0)) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise InputError(
            f"--port: cannot listen on {requested_port} ({error.strerror}). Omit --port to use any free port."
        ) from None


def _is_server_healthy(base_url: str) -> bool:
    """Return True if the MLflow server at `base_url` answers its /health request successfully within the timeout."""
    with suppress(requests.RequestException), requests.Session() as session:
        session.trust_env = False  # A loopback request must not use the proxy that the environment configures.
        return session.get(f"{base_url}/health", timeout=_HEALTH_CHECK_TIMEOUT_SECONDS).ok
    return False
