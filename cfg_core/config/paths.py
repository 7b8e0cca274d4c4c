"""Resolution of the paths and globs in a study's config.

A path that exists is taken literally. Any other path that contains `*`, `?` or `[...]` is a glob. A key that takes
several paths receives every match, in natural order, and any other key requires exactly one match.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from cfg_core.data.ingest import get_natural_sort_key
from cfg_core.data.source import format_indented_list
from cfg_core.errors import InputError
from cfg_core.registry import DATASETS
from cfg_core.user_code import is_code_reference
from cfg_core.utils.paths import expand_user

_PATH_KEYS = (
    *("data.source", "data.text_encoder", "data.prompts", "train.init"),
    *("model.net", "model.pretrained", "model.sampler", "model.checkpoints", "model.samples", "model.classes"),
    *("model.codec", "model.schedule.betas", "sweep.model.net", "sample.guidance", "sample.guidance.name"),
    *("score.judge", "score.reference", "score.alignment", "score.metrics", "score.features.weights"),
)
_MULTIPLE_PATH_KEYS = ("model.pretrained", "score.metrics", "sweep.model.net", "sample.guidance")
# For these keys, a bare word is a built-in name, even if a file has that name.
_NAME_OR_CODE_KEYS = ("model.net", "sweep.model.net", "score.judge", "sample.guidance", "sample.guidance.name")
_WILDCARD = re.compile(r"[*?]|\[[^\]/]+\]")
_TEMPLATE_FIELD = re.compile(r"\{\w+\}")  # A placeholder in model.samples, such as {w}.


class _Location(NamedTuple):
    """The location `container[name]` of one config value. `key` is its dotted key, for errors."""

    key: str
    container: dict[str, Any]
    name: str


class _Glob(str):
    """An absolute glob, followed by ":function" if it names code. It is expanded once all overrides are merged.

    Attributes:
        raw_value: The same value without the escaping of special characters in its base directory.
    """

    raw_value: str


def _find_mappings(values: dict[str, Any], path: list[str]) -> list[dict[str, Any]]:
    """Return the mappings at `path`. If a key along `path` holds a list, each of its entries is searched."""
    mappings = [values]
    for name in path:
        children = [mapping.get(name) for mapping in mappings]
        entries: list[Any] = []
        for child in children:
            entries += child if isinstance(child, list) else [child]
        mappings = [entry for entry in entries if isinstance(entry, dict)]
    return mappings


def _find_path_values(values: dict[str, Any]) -> list[_Location]:
    """Return the location of each key of `_PATH_KEYS` that is present in the nested config `values`."""
    locations = []
    for key in _PATH_KEYS:
        *path, name = key.split(".")
        locations += [_Location(key, mapping, name) for mapping in _find_mappings(values, path) if name in mapping]
    return locations


def _find_file_options(values: dict[str, Any]) -> list[_Location]:
    """Return the location of each entry of `sample.options` that may name a file, since it contains "." or "/".

    A bare word is text, even if a file has that name.
    """
    locations = []
    for options in _find_mappings(values, ["sample", "options"]):
        for name, value in options.items():
            if re.search(r"[./]", str(value)):
                locations.append(_Location("sample.options", options, name))
    return locations


def _resolve_path(value: Any, key: str, directory: Path) -> Any:
    """Resolve the value of the config key `key` against `directory`. A list is resolved entry by entry.

    An existing path, a "file.py:function" reference, a `model.samples` template and the path `train.init`, which may
    have been deleted, become absolute, and a pattern becomes a `_Glob`. Anything else is returned unchanged, since it
    may be a name, a module or a URI. So are a built-in data set's name, and a value of `_NAME_OR_CODE_KEYS` that is not
    a code reference, even if such a path exists.
    "name:function" is read as "name.py:function" if that file exists.
    """
    if isinstance(value, list) and key != "model.classes":  # That list holds class names, not paths.
        return [_resolve_path(entry, key, directory) for entry in value]
    if not isinstance(value, str) or not value or (key == "data.source" and value in DATASETS):
        return value

    if is_code_reference(value):
        path, _, function = value.rpartition(":")
        suffix = f":{function}"
        if not path.endswith(".py") and os.path.isfile(directory / f"{path}.py"):  # noqa: PTH113 (never raises)
            path += ".py"
        if not path.endswith(".py"):
            return value
    elif key in _NAME_OR_CODE_KEYS or "://" in value:
        return value
    else:
        path = value
        suffix = ""

    absolute_path = directory / expand_user(path)
    if os.path.exists(absolute_path):  # noqa: PTH110 (never raises)
        return f"{absolute_path}{suffix}"
    if key in _PATH_KEYS and _WILDCARD.search(path):
        pattern = _Glob(f"{Path(glob.escape(str(directory))) / expand_user(path)}{suffix}")
        pattern.raw_value = f"{absolute_path}{suffix}"
        return pattern
    is_template = key == "model.samples" and _TEMPLATE_FIELD.search(path)
    return f"{absolute_path}{suffix}" if suffix or is_template or key == "train.init" else value


def resolve_paths(values: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Make the paths in `values` absolute, in place, since workers have other working directories.

    Args:
        values: Nested config values. Pass them to `expand_globs` once all overrides are merged into them.
        directory: The directory against which relative paths are resolved.

    Returns:
        `values`.
    """
    for key, container, name in [*_find_path_values(values), *_find_file_options(values)]:
        container[name] = _resolve_path(container[name], key, directory)
    return values


def _match_paths(pattern: str) -> list[str]:
    """Return the distinct paths that match the glob `pattern`, in natural order (2 before 10). `**` is recursive."""
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (the pattern is absolute)
    return sorted(set(matches), key=get_natural_sort_key)


def _build_template_regex(pattern: str) -> str:
    """Translate the glob `pattern` to a regular expression with one group for each field, such as {w}."""
    expression = ""
    for token in re.findall(r"\{\w+\}|\*\*/|\[[^\]/]+\]|.", pattern):
        if _TEMPLATE_FIELD.fullmatch(token):
            expression += r"(-?\d+(?:\.\d+)?)" if token in ("{w}", "{seed}") else "([^/]+?)"
        elif token == "**/":
            expression += "(?:.*/)?"
        elif _WILDCARD.fullmatch(token):
            expression += "[^/]*?" if token == "*" else "[^/]"  # `glob` has already checked any character class.
        else:
            expression += re.escape(token)
    return expression


def _match_templates(pattern: str) -> list[str]:
    """Expand the wildcards of `pattern` against existing files, but retain its fields, such as {w}.

    For example, "run*/{w}.npz" may give ["run1/{w}.npz", "run2/{w}.npz"]. The results are distinct.
    """
    fields = _TEMPLATE_FIELD.findall(pattern)
    expression = _build_template_regex(pattern)

    templates = []
    for path in _match_paths(_TEMPLATE_FIELD.sub("?*", pattern)):
        if match := re.fullmatch(expression, path):
            for index in range(len(fields), 0, -1):
                path = path[: match.start(index)] + fields[index - 1] + path[match.end(index) :]
            templates.append(path)
    return list(dict.fromkeys(templates))


def _expand_glob(pattern: _Glob, key: str) -> list[str]:
    """Return the paths that match `pattern`, the value of the config key `key`.

    A pattern of `model.checkpoints` is returned unexpanded, and one without `*` that matches nothing is returned as a
    literal path. `InputError` is raised if a pattern with `*` matches nothing, or if `key` takes one path and several
    match.
    """
    if key == "model.checkpoints":  # Planning expands it, so that a rerun of a stored study finds new checkpoints.
        return [str(pattern)]

    if key == "model.samples":
        matches = _match_templates(pattern)
    elif is_code_reference(pattern):
        path, _, function = pattern.rpartition(":")
        matches = [f"{match}:{function}" for match in _match_paths(path)]
    else:
        matches = _match_paths(pattern)

    if not matches and "*" in pattern:
        raise InputError(f"{key}: nothing matches {pattern.raw_value}. Correct the pattern.")
    if len(matches) > 1 and key not in _MULTIPLE_PATH_KEYS:
        raise InputError(
            f"{key} takes one path, but {pattern.raw_value} matches {len(matches)} paths. "
            f"Give one of them:{format_indented_list(matches)}"
        )
    # A stored study may name a deleted file such as data[1].npz, and `report` and `prune` do not need that file.
    return matches or [pattern.raw_value]


def expand_globs(values: dict[str, Any]) -> dict[str, Any]:
    """Replace each glob that `resolve_paths` created with its matches, in place, and return `values`.

    Raises:
        InputError: If a glob with `*` matches nothing, or a key that takes one path has several matches.
    """
    for key, container, name in _find_path_values(values):
        is_list = isinstance(container[name], list)
        entries: list[Any] = []
        for entry in container[name] if is_list else [container[name]]:
            entries += _expand_glob(entry, key) if isinstance(entry, _Glob) else [entry]
        container[name] = entries if is_list or len(entries) > 1 else entries[0]
    return values
