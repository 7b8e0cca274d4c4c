"""A server that forks Ray's worker processes from one that has imported Ray, and lets each sleep instead.

The nodes of a cluster start their processes in parallel. On one machine, the imports of hundreds of processes would
queue for a few cores, and exceed its memory. Every Python process imports this module, so it must stay light.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Ray runs the first script, which applies the runtime environment and executes the second.
_WORKER_SCRIPTS = ("setup_worker.py", "default_worker.py")
_STANDARD_DESCRIPTORS = (0, 1, 2)


@contextmanager
def use_fork_server(startup_seconds: float) -> Iterator[None]:
    """Fork the workers of a Ray instance that starts in the block. Each sleeps for `startup_seconds` before it runs.

    PYTHONPATH and `sys.path` gain a directory with a `sitecustomize` module, and are not restored.
    """
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(directory, "server"))
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        Path(directory, "sitecustomize.py").write_text(f"import {__name__}\n{__name__}.delegate_worker({address!r})\n")
        sys.path.insert(0, directory)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

        code = f"import {__name__}; {__name__}.serve_requests({listener.fileno()}, {startup_seconds})"
        with subprocess.Popen([sys.executable, "-c", code], pass_fds=[listener.fileno()]) as server:
            try:
                yield
            finally:
                server.kill()


def delegate_worker(address: str) -> None:
    """If this process is a Ray worker, let the server at `address` run it, and exit when that has ended."""
    script_indices = [index for index, argument in enumerate(sys.orig_argv) if argument.endswith(_WORKER_SCRIPTS)]
    if not script_indices:
        return

    request = [sys.orig_argv[script_indices[0] :], dict(os.environ), str(Path.cwd())]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], _STANDARD_DESCRIPTORS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        connection.recv(1)
    os._exit(0)


def serve_requests(listener_descriptor: int, startup_seconds: float) -> None:
    """Import what Ray Tune's and Ray Train's processes import, and fork a process for each connection."""
    import ray.data  # noqa: F401

    import cfg_core.execution.backends.ray.trainer  # noqa: F401

    listener = socket.socket(fileno=listener_descriptor)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _run_worker(connection, startup_seconds)
            return
        connection.close()


def _run_worker(connection: socket.socket, startup_seconds: float) -> None:
    """Take over the descriptors, environment and directory of the process at `connection`, and run its script."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.set_inheritable(True)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, len(_STANDARD_DESCRIPTORS))
    for descriptor, standard_descriptor in zip(descriptors, _STANDARD_DESCRIPTORS, strict=True):
        os.dup2(descriptor, standard_descriptor)

    sys.argv, environment, directory = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    if sys.argv[0].endswith(_WORKER_SCRIPTS[-1]):
        time.sleep(startup_seconds)
    runpy.run_path(sys.argv[0], run_name="__main__")
