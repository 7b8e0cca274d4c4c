"""Collecting the source files that are serialized with a user function."""

import ast
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

from cfg_core.errors import InputError


def read_source(path: Path) -> str:
    """Return the text of a source file, without any byte order mark."""
    return path.read_text("utf-8-sig")


def has_sources(root: Path, sources: Mapping[str, str]) -> bool:
    """Return True if each file of `sources` is under `root` with the same text."""
    return all((root / name).is_file() and read_source(root / name) == text for name, text in sources.items())


def locate_package(package: str) -> Path:
    """Return the directory or file of the top-level `package`, searching the working directory and then `sys.path`.

    If it is in neither, the returned path does not exist.
    """
    for local_path in (Path(package), Path(f"{package}.py")):
        if local_path.exists():
            return local_path.absolute()
    return _find_on_sys_path(package) or Path(package)


def _find_on_sys_path(package: str) -> Path | None:
    """Return the directory or the .py file that `import package` would load, or None if there is neither."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):  # The name is invalid, or the module was created in memory.
        return None
    if spec is None:
        return None

    location = next(iter(spec.submodule_search_locations or [spec.origin or ""]), None)
    if location and (Path(location).is_dir() or location.endswith(".py")):
        return Path(location)
    return None


def list_python_files(top_level_path: Path) -> list[Path]:
    """Return the sorted Python files of a package directory, or a single module's file."""
    return sorted(top_level_path.rglob("*.py")) if top_level_path.is_dir() else [top_level_path]


def _iter_imported_packages(text: str, path: Path, key: str) -> Iterator[str]:
    """Yield the top-level package of each absolute import in `text`, the source of `path`.

    A syntax error raises InputError, which names the config `key`.
    """
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        raise InputError(f"{key}: {path}, line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def collect_sources(top_level_path: Path, key: str) -> dict[str, str]:
    """Read a module or package and, transitively, the sibling modules and packages that it imports.

    Args:
        top_level_path: The file of a top-level module, or the directory of a top-level package.
        key: The config key to name in errors.

    Returns:
        The source text, by POSIX path relative to the parent of `top_level_path`.

    Raises:
        InputError: If a file has a syntax error.
    """
    root = top_level_path.parent
    sources: dict[str, str] = {}
    pending_paths = list_python_files(top_level_path)
    while pending_paths:
        path = pending_paths.pop()
        name = path.relative_to(root).as_posix()
        if name in sources:
            continue

        sources[name] = read_source(path)
        for package in set(_iter_imported_packages(sources[name], path, key)) - {"cfg_core"}:
            for sibling in (root / package, root / f"{package}.py"):
                if sibling.exists():
                    pending_paths += list_python_files(sibling)
    return sources
