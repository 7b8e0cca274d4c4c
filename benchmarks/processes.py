"""Timed Python subprocesses, which run either this checkout or the release that it is compared with."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.harness import OUTPUT_DIRECTORY, time_call

CHECKOUT_DIRECTORY = Path(__file__).parent.parent
# Release 0.2.0, which is the baseline of the rows that have no peer.
RELEASE_COMMIT = "7a80039"


def create_empty_directory(name: str) -> Path:
    """Create and return `OUTPUT_DIRECTORY`/`name`, after deleting any existing directory of that name."""
    directory = OUTPUT_DIRECTORY / name
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    return directory


@cache
def extract_release() -> Path:
    """Extract the source tree of `RELEASE_COMMIT` from git, compile its bytecode, and return its directory."""
    directory = create_empty_directory("release")
    archive_path = directory / "source.tar"
    subprocess.run(["git", "archive", "--output", archive_path, RELEASE_COMMIT], cwd=CHECKOUT_DIRECTORY, check=True)
    shutil.unpack_archive(archive_path, directory)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory / "cfg_core"], check=True)
    return directory


def time_python(directory: Path, *arguments: str, source_directory: Path = CHECKOUT_DIRECTORY) -> float:
    """Run Python with `arguments`, and return its wall-clock seconds.

    Args:
        directory: The directory for the process's caches, its reports, and its output in output.txt.
        arguments: The arguments of the interpreter.
        source_directory: The working directory, from which the process imports cfg_core.
    """
    environment = os.environ | {
        "CFG_CORE_CACHE": str(directory / "cache"),
        "CFG_CORE_REPORTS": str(directory),
        "PYTHONPATH": str(source_directory),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "cache/compiled"),
    }
    command = [sys.executable, *arguments]
    with (directory / "output.txt").open("w") as log:
        seconds, _ = time_call(
            lambda: subprocess.run(command, cwd=source_directory, env=environment, stdout=log, check=True)
        )
    return seconds
