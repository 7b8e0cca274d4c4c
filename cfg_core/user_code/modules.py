"""Separate instances of user modules for each user function.

A module that two functions shared would read its files once, and only one of their keys would cover them.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from cfg_core.user_code.locations import get_absolute_path, is_installed

Modules = dict[str, Any]

_permanent_names = {"__main__", "__mp_main__"}  # These modules are never removed from `sys.modules`.


def get_package_name(module_name: str) -> str:
    """Return the top-level package of the dotted `module_name`."""
    return module_name.partition(".")[0]


def get_module_file(module: Any) -> str | None:
    """Return the absolute path of the file of `module`, or None if it has no file."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return get_absolute_path(file) if isinstance(file, str) else None


def _get_locations(module: Any) -> list[str]:
    """Return the file of `module` in a list, or the directories of a namespace package, or [] if it has neither."""
    attributes = getattr(module, "__dict__", {})  # Attribute access on a lazy module would trigger an import.
    file = attributes.get("__file__")
    return [file] if isinstance(file, str) else list(attributes.get("__path__") or ())


def _is_user_module(name: str) -> bool:
    """Return True if `sys.modules[name]` is Python code outside the standard library and the installed packages.

    Extension modules are excluded, because they cannot be initialised twice.
    """
    package_locations = _get_locations(sys.modules.get(get_package_name(name)))
    if all(map(is_installed, package_locations)):
        return False
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
    return not file.endswith(tuple(EXTENSION_SUFFIXES))


def is_library_module(name: str) -> bool:
    """Return True if the module `name` belongs to Python, cfg-core or an installed package, or is an extension module.

    `__main__` never does, nor does a module that was created in memory.
    """
    package_name = get_package_name(name)
    if package_name in ("__main__", "__mp_main__"):
        return False
    if package_name in sys.builtin_module_names:
        return True
    file = get_module_file(sys.modules.get(name)) or ""
    locations = _get_locations(sys.modules.get(package_name))
    return file.endswith(tuple(EXTENSION_SUFFIXES)) or (bool(locations) and all(map(is_installed, locations)))


def remove_user_modules() -> Modules:
    """Remove the user's Python modules from `sys.modules`, and return them by name.

    Installed modules, extension modules and `__main__` remain.
    """
    candidates = sys.modules.keys() - _permanent_names
    user_names = set(filter(_is_user_module, candidates))
    _permanent_names.update(candidates - user_names)
    return {name: sys.modules.pop(name) for name in user_names}


def overlay_modules(base: Modules, overlay: Modules) -> Modules:
    """Return `overlay`, plus the modules of `base` whose top-level package is not in `overlay`."""
    packages = set(map(get_package_name, overlay))
    return {name: module for name, module in base.items() if get_package_name(name) not in packages} | overlay


@contextmanager
def preserve_user_modules() -> Iterator[None]:
    """Restore the caller's instances of user modules after the block, so that its objects can still be pickled."""
    caller_modules = {
        name: sys.modules[name] for name in sys.modules.keys() - _permanent_names if _is_user_module(name)
    }
    try:
        yield
    finally:
        sys.modules.update(overlay_modules(remove_user_modules(), caller_modules))


def unload_modules(source_files: Collection[str]) -> None:
    """Remove the packages that have a module in `source_files` from `sys.modules`."""
    modules = remove_user_modules()
    stale = {
        name for name, module in modules.items() if getattr(module, "__dict__", {}).get("__file__") in source_files
    }
    packages = set(map(get_package_name, stale))
    sys.modules.update({name: module for name, module in modules.items() if get_package_name(name) not in packages})
