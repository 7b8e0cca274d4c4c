"""The launcher of the scripts in this directory, which works whether or not the virtual environment is activated."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
_VENV_DIRECTORY = _REPOSITORY_ROOT / ".venv"


def run_command(command: str) -> None:
    """Run the cfg-core `command` with `sys.argv`. If Ray is not installed, restart in the checkout's .venv first."""
    if find_spec("ray") is None and _VENV_DIRECTORY.is_dir() and Path(sys.prefix) != _VENV_DIRECTORY:
        interpreter = str(_VENV_DIRECTORY / "bin/python")
        os.execv(interpreter, [interpreter, *sys.argv])

    sys.path.insert(0, str(_REPOSITORY_ROOT))
    from cfg_core.cli.app import main

    main(command)
