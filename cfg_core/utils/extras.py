"""Importing optional dependencies, and reading their versions."""

from importlib import import_module
from importlib.metadata import distributions
from types import ModuleType

from cfg_core.errors import InputError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, which the package extra `extra` installs.

    Raises:
        InputError: If the import fails.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is required, but cannot be imported ({error}). "
            f"To get it, install cfg-core with its [{extra}] extra."
        ) from None


def get_installed_versions(package: str) -> list[str]:
    """Return the version of each installation of `package` on `sys.path`, or [] if none, without importing it.

    Callers use it as a cache key for results that would take seconds of import time to compute again.
    """
    return [distribution.version for distribution in distributions(name=package)]
