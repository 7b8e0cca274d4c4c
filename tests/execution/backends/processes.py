"""Test helpers that run drivers, Ray nodes and servers as subprocesses on loopback, and compare their results."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import pandas as pd
import psutil
import torch

from cfg_core.storage.store import Store
from tests.support import OFFLINE_MLFLOW_ENVIRONMENT, REPOSITORY_ROOT, get_mlflow_runs, read_results

BIN_DIRECTORY = Path(sys.executable).parent
SWEEP_COMMAND = [sys.executable, REPOSITORY_ROOT / "workflows/sweep.py"]
TIMEOUT_SECONDS = 400

# The prefixes of Ray's process titles. Ray derives them from the name of the actor class or the remote function.
TRAIN_WORKER_TITLE = "ray::RayTrainWorker"
TRIAL_ACTOR_TITLE = "ray::ImplicitFunc"
TASK_WORKER_TITLE = "ray::run_tasks"


def wait_until(condition, description, process=None):
    """Poll `condition` until its result is truthy, and return that result.

    The test fails with `description` after `TIMEOUT_SECONDS`, or as soon as `process` has exited.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        assert process is None or process.poll() is None, f"exited before {description}:\n{process.output}"
        time.sleep(0.05)


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_url_reachable(url):
    """Return True if a GET request to `url` succeeds."""
    with suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


def has_exited(process):
    """Return True if the psutil `process` no longer exists or is a zombie."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def build_clean_environment(**variables):
    """Return `os.environ` with `variables`, and without the Ray and MLflow settings that cfg-core must set itself."""
    excluded_prefixes = ("RAY_", "MLFLOW_", "GLOO_", "DO_NOT_TRACK")
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)} | variables


def _reset_sigint_handler():
    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class ManagedProcess(subprocess.Popen):
    """A subprocess that logs its output to a file. As a context manager, it kills its process tree on exit, by PID."""

    def __init__(self, command, env=None, **popen_options):
        self._log_path = Path(f"output-{secrets.token_hex(4)}.txt").absolute()
        self._known_processes = set()
        with self._log_path.open("w") as log_file:
            super().__init__(
                [str(argument) for argument in command],
                env=env or build_clean_environment(),
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                preexec_fn=_reset_sigint_handler,
                **popen_options,
            )

    @property
    def output(self):
        """The text written to stdout and stderr so far."""
        return self._log_path.read_text()

    def get_process_tree(self):
        """Return this process and its running descendants, including those orphaned since an earlier call."""
        with suppress(psutil.Error):
            if self.poll() is None:
                root = psutil.Process(self.pid)
                self._known_processes |= {root, *root.children(recursive=True)}
        return [process for process in self._known_processes if process.is_running()]

    def has_tree_exited(self):
        """Return True if this process and all of its descendants have exited."""
        return all(map(has_exited, self.get_process_tree()))

    def find_by_title(self, prefix):
        """Return the processes in the tree whose command line starts with `prefix`."""
        matches = []
        for process in self.get_process_tree():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith(prefix):
                    matches.append(process)
        return matches

    def wait_for_exit(self, status=0):
        """Assert that the process exits with `status` and prints no traceback, and return its output."""
        assert self.wait(TIMEOUT_SECONDS) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def kill_tree(self):
        """Send SIGKILL to this process and its descendants."""
        for process in self.get_process_tree():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.wait()

    def __exit__(self, *exception_info):
        self.kill_tree()


def run_command(command, status=0, **popen_options):
    """Run `command`, assert that it exits with `status`, and return its output."""
    with ManagedProcess(command, **popen_options) as process:
        return process.wait_for_exit(status)


def build_cluster_environment(home_directory, **variables):
    """Return the environment of a user's Ray cluster that is offline, requires a token and uses `home_directory`."""
    Path(home_directory).mkdir(exist_ok=True)
    # Without this file, Ray queries cloud metadata addresses.
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
    defaults = {
        "HOME": str(home_directory),
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RES_OPTIONS": "attempts:0",  # With several nodes, torch makes DNS queries for its peers.
    }
    return build_clean_environment(**defaults | variables)


@contextmanager
def start_head_node(environment, cpu_count, *flags, dashboard=False, port=None, **popen_options):
    """Run `ray start --head` with the further command-line `flags`.

    Yields:
        The process, with the attributes `address` (for nodes and drivers), `url` (for jobs) and `log_directory`.
    """
    port = port or find_free_port()
    dashboard_port = find_free_port()
    # Ray's sockets need a shorter path than pytest's temporary directory has.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as temp_directory:
        command = [
            BIN_DIRECTORY / "ray",
            "start",
            "--block",
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
            f"--dashboard-agent-listen-port={find_free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--num-cpus={cpu_count}",
            "--object-store-memory=200000000",
            f"--include-dashboard={dashboard}",
            *flags,
            f"--temp-dir={temp_directory}",
        ]
        with ManagedProcess(command, environment, **popen_options) as head:
            head.address = f"127.0.0.1:{port}"
            head.url = f"http://127.0.0.1:{dashboard_port}"
            head.log_directory = Path(temp_directory, "session_latest/logs")
            wait_until(lambda: "Ray runtime started" in head.output, "the head node's startup", head)
            yield head


@contextmanager
def start_mlflow_server(port):
    """Yield the process of an MLflow server on `port`, whose database is in the working directory."""
    environment = build_clean_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **OFFLINE_MLFLOW_ENVIRONMENT)
    options = ["--workers=1", f"--port={port}", "--backend-store-uri=sqlite:///server.db"]
    with ManagedProcess([BIN_DIRECTORY / "mlflow", "server", *options], environment) as server:
        wait_until(lambda: is_url_reachable(f"http://127.0.0.1:{port}/health"), "the MLflow server's startup", server)
        yield server


def get_tracking_uri():
    """Return the URI of the default MLflow database. Its path is absolute, since MLflow caches connections by URI."""
    return f"sqlite:///{Path.cwd()}/reports/mlflow.db"


def load_checkpoint_weights(output_directory):
    """Return the tensors of every checkpoint in `output_directory`, by file name."""
    store = Store(str(output_directory))
    return {name: store.read_tensors(name) for name in store.get_file_sizes("checkpoints")}


def assert_same_study(actual_directory, expected_directory):
    """Assert that two output directories have bitwise identical checkpoints, result tables and verdicts."""
    torch.testing.assert_close(
        load_checkpoint_weights(actual_directory), load_checkpoint_weights(expected_directory), atol=0, rtol=0
    )

    actual_store = Store(str(actual_directory))
    expected_store = Store(str(expected_directory))
    for name in ("results.csv", "extra_cells.csv"):
        assert actual_store.read(name) == expected_store.read(name)

    actual_verdict = json.loads(actual_store.read("verdict.json"))
    expected_verdict = json.loads(expected_store.read("verdict.json"))
    assert actual_verdict | {"model_uri": None} == expected_verdict | {"model_uri": None}


def assert_logged_once(uri, results, name="digits"):
    """Assert that MLflow has one finished run for the study and for each model and cell, without duplicate steps.

    Args:
        uri: The tracking URI.
        results: The study's output directory, or its results.csv as a data frame.
        name: The experiment's name.
    """
    client, runs_by_kind = get_mlflow_runs(uri, name)
    table = results if isinstance(results, pd.DataFrame) else read_results(results)
    run_counts = {kind: len(runs) for kind, runs in runs_by_kind.items()}
    assert run_counts == {"study": 1, "model": table.checkpoint.nunique(), "cell": len(table)}

    for run in chain.from_iterable(runs_by_kind.values()):
        assert run.info.status == "FINISHED"
        for metric in {"loss", "by_w/fid"} & set(run.data.metrics):
            steps = [point.step for point in client.get_metric_history(run.info.run_id, metric)]
            assert len(steps) == len(set(steps))
