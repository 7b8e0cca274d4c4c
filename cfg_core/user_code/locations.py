"""Classification of paths: user files, installed packages, caches and the operating system's files."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)
_INSTALLATION_NAMES = frozenset({"site-packages", "dist-packages"})
_VIRTUAL_DIRECTORIES = ("/proc", "/sys", "/dev", "/run")
_SYSTEM_DIRECTORIES = ("/etc", "/usr", "/lib", "/lib64", "/bin", "/sbin", "/var/cache", "/System", "/Library")
_CACHE_VARIABLES = (
    "CFG_CORE_CACHE",
    "HF_HUB_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
# These variables often name a scratch directory that also holds the user's files, so only these entries are caches.
_CACHE_ENTRIES = {
    "HF_HOME": (
        "hub",
        "xet",
        "assets",
        "modules",
        "datasets",
        "transformers",
        "diffusers",
        "accelerate",
        "metrics",
        "token",
        "stored_tokens",
    ),
    "TORCH_HOME": ("hub", "kernels"),
}
_MIN_PROJECT_DEPTH = 3  # The path depth of a project inside a system directory, such as /usr/src/app.


def get_absolute_path(path: str | bytes | os.PathLike[str]) -> str:
    """Return `path` absolute and normalised. It makes no file system call, so it raises no audit event."""
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100


def is_within(path: str, directories: Iterable[str]) -> bool:
    """Return True if the absolute `path` is one of `directories` or is below one."""
    return any(path == directory or path.startswith(directory.rstrip(os.sep) + os.sep) for directory in directories)


@cache
def _get_library_directories() -> tuple[str, ...]:
    """Return the directories of Python, cfg-core and the installed packages.

    torch and NumPy cannot be imported twice, so they are included even if they are source checkouts.
    """
    directories = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    for spec in filter(None, map(find_spec, ("torch", "numpy"))):
        directories += spec.submodule_search_locations or []
    return PACKAGE_DIRECTORY, *directories


@lru_cache(maxsize=8192)
def is_installed(path: str) -> bool:
    """Return True if `path` belongs to Python, cfg-core or an installed package, or is a name such as <string>."""
    if path.startswith("<") or not _INSTALLATION_NAMES.isdisjoint(Path(path).parts):
        return True
    return is_within(path, _get_library_directories())


def _get_cache_directories() -> list[str]:
    """Return the absolute cache directories of the user, cfg-core, Hugging Face, torch and Triton."""
    directories = [os.environ.get(name) for name in _CACHE_VARIABLES]
    directories += [str(user_cache_path()), "~/.cache"]
    for variable, entries in _CACHE_ENTRIES.items():
        if parent := os.environ.get(variable):
            directories += [str(Path(parent, entry)) for entry in entries]
    return [get_absolute_path(Path(directory).expanduser()) for directory in directories if directory]


def is_untracked(path: str, root: str, output_directory: str | None) -> bool:
    """Return True if `path` never counts as a dependency.

    That applies to installed packages, bytecode, virtual file systems such as /proc, caches and the output directory.

    Args:
        path: An absolute path.
        root: The directory of the user's code. A cache or output directory that contains it excludes nothing.
        output_directory: The study's output directory, if it is local.
    """
    if is_installed(path) or "__pycache__" in Path(path).parts:
        return True
    if path.startswith(f"{tempfile.gettempdir()}{os.sep}torchinductor_"):
        return True
    if is_within(path, _VIRTUAL_DIRECTORIES) and not is_within(path, ["/dev/shm", "/run/media"]):
        return True
    if (hf_home := os.environ.get("HF_HOME")) and path.startswith(f"{Path(hf_home).expanduser().absolute()}{os.sep}."):
        return True  # huggingface_hub's state files
    directories = [*_get_cache_directories(), *filter(None, [output_directory])]
    return is_within(path, [directory for directory in directories if not is_within(root, [directory])])


def is_system_file(path: str, root: str) -> bool:
    """Return True if `path` is in a system location, such as /etc, /usr or ~/.config, and not in the user's project.

    The project is the code directory `root`. If that is itself in a system location, it extends to an ancestor of at
    least `_MIN_PROJECT_DEPTH` components, such as /usr/src/app, unless the code is an installed package.
    """
    if is_within(path, [root]) or not _is_system_path(path):
        return False
    ancestor = os.path.commonpath([path, root])
    is_project = _is_system_path(ancestor) and ancestor.count(os.sep) >= _MIN_PROJECT_DEPTH and not is_installed(root)
    return not is_project


def _is_system_path(path: str) -> bool:
    """Return True if `path` is in a system directory such as /etc or /usr, in `sys.prefix`, or matches ~/.*."""
    return is_within(path, [*_SYSTEM_DIRECTORIES, sys.prefix]) or path.startswith(f"{Path.home()}{os.sep}.")
