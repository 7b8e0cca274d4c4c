"""Parsing of study files and `key=value` overrides into nested dictionaries, and the merging of those."""

import json
import re
from itertools import islice, product
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cfg_core.config.condition_values import DEFAULT_KEY
from cfg_core.config.python_values import PartialUpdate
from cfg_core.errors import InputError

# The paths of the mappings that merge key by key. Any other mapping is one value, such as a method with options.
_SECTION_PATHS = {
    ("data",),
    ("model",),
    ("train",),
    ("sweep",),
    ("sample",),
    ("score",),
    ("sample", "options"),
    ("sweep", "model"),
    ("sweep", "train"),
    ("columns",),
}
# A dotted key that sets one condition's value of these keys leaves the existing value to the other conditions.
_PER_CONDITION_PATHS = {("sweep", "p"), ("sample", "w")}
# The keys of these mappings are the names of scores, in which a dot does not mark nesting, as in accuracy.label.
_CONSTRAINT_PATHS = {("score", "at_least"), ("score", "at_most")}
# Overrides of these keys are not parsed as YAML, which would read 007 and 1e3 as numbers, and {w} as a mapping.
_TEXT_KEYS = {"name", "out", "data.source", "data.label_column", "model.samples"}

# Matches a quoted string, or an unquoted scalar of a YAML list or mapping, including character classes such as [0-9].
_CHARACTER_CLASS = r"\[[^\[\]{},\s]+\]"
_SCALAR_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*"|'[^']*'"""
    rf"""|(?P<unquoted>(?:{_CHARACTER_CLASS})*[^\s,:\[\]{{}}"'](?:[^,:\[\]{{}}]|:(?![\s\[{{])|{_CHARACTER_CLASS})*)"""
)
_GLOB_SYNTAX = re.compile(r"\*|\w[?[]|\][\w.]")
# A group of alternatives in the shell's brace syntax, such as {a,b}, and an unquoted path that may contain such groups.
_BRACE_GROUP = re.compile(r"(\{[^\s,:{}]*(?:,[^\s,:{}]*)+\})")
_PATH_TOKEN = re.compile(rf"""(?:[^\s,{{}}\[\]"']|{_BRACE_GROUP.pattern})+""")
_MAX_SUGGESTED_PATH_COUNT = 8


def _get_line(text: str, index: int) -> str:
    """Return line `index` of `text`, counted from 0, or "" if `text` has fewer lines."""
    lines = text.splitlines()
    return lines[index] if index < len(lines) else ""


def _format_brace_expansion(path: str) -> str:
    """Return the YAML list to which the braces in `path` expand. For {a,b}*.pt, it is ["a*.pt", "b*.pt"]."""
    parts = _BRACE_GROUP.split(path)
    alternatives = [part[1:-1].split(",") if part.startswith("{") else [part] for part in parts]
    combinations = islice(product(*alternatives), _MAX_SUGGESTED_PATH_COUNT + 1)
    entries = [json.dumps("".join(combination), ensure_ascii=False) for combination in combinations]
    if len(entries) > _MAX_SUGGESTED_PATH_COUNT:
        entries[-1] = "..."
    return f"[{', '.join(entries)}]"


def _suggest_yaml_fix(line: str) -> str:
    """Return the remedy for a YAML syntax error in `line`."""
    for match in _PATH_TOKEN.finditer(line):
        path = match[0]
        if _BRACE_GROUP.search(path) and not _BRACE_GROUP.fullmatch(path):  # A lone {a,b} is a valid YAML mapping.
            return f"Globs do not support braces, so write {path} as the list {_format_brace_expansion(path)}."
    if _GLOB_SYNTAX.search(line):
        return "Put a glob in quotes, as in checkpoints: '*.ckpt'."
    return "Correct the syntax."


def _parse_yaml(text: str, origin: str, raw_text: str | None = None) -> Any:
    """Parse `text` without resolving `${...}` interpolations, or raise `InputError` if it is invalid.

    Errors name `origin`, which is a file name or an override. If `text` was derived from the user's `raw_text`, their
    remedy is based on `raw_text`.
    """
    try:
        return OmegaConf.to_container(OmegaConf.create(text), resolve=False)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"{origin}, line {mark.line + 1}" if mark and "\n" in text else origin
        line = _get_line(raw_text or text, mark.line) if mark else ""
        raise InputError(f"{location}: broken YAML: {error.problem}. {_suggest_yaml_fix(line)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"{origin} must hold keys and values: {first_line}") from None


def merge_values(target: dict[str, Any], updates: dict[Any, Any], path: tuple[str, ...] = ()) -> None:
    """Merge `updates` into `target`, in place.

    Config sections merge recursively, and a dotted key changes one key of a mapping. Any other value, such as a
    guidance method with options, replaces the existing value.

    Args:
        target: Nested config values.
        updates: Config values, which may be nested or have dotted keys.
        path: The keys that lead from the root of the config to `target`.
    """
    for dotted_key, raw_value in updates.items():
        key, _, subkey = (str(dotted_key), "", "") if path in _CONSTRAINT_PATHS else str(dotted_key).partition(".")
        value = PartialUpdate({subkey: raw_value}) if subkey else raw_value
        key_path = (*path, key)

        if key_path in _SECTION_PATHS and isinstance(value, dict | None):
            section = target.setdefault(key, {})
            if isinstance(section, dict):
                merge_values(section, value or {}, key_path)
        elif isinstance(value, PartialUpdate):
            if key_path in _PER_CONDITION_PATHS and not isinstance(target.get(key, {}), dict):
                target[key] = {DEFAULT_KEY: target[key]}
            target[key] = _to_mapping(target[key]) if key in target else PartialUpdate()
            merge_values(target[key], value, key_path)
        else:
            target[key] = value


def _to_mapping(value: Any) -> dict[str, Any]:
    """Convert an existing config value to a mapping, so that a dotted key can update one of its entries.

    A list of one item is unwrapped first. A string becomes `{"name": value}`, a dictionary is returned itself, and any
    other value becomes {}.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return {"name": value}
    return value if isinstance(value, dict) else {}


def parse_study_file(text: str, origin: str) -> dict[str, Any]:
    """Parse the YAML `text` of a study file into nested values, expanding its dotted keys.

    Raises:
        InputError: If `text` is not a non-empty YAML mapping. The message names `origin`.
    """
    document = _parse_yaml(text, origin)
    if not isinstance(document, dict) or not document:
        raise InputError(f"{origin} must hold keys and values, such as 'sweep: {{p: [0.1, 0.2]}}'.")

    values: dict[str, Any] = {}
    merge_values(values, document)
    return values


def _quote_globs(text: str) -> str:
    """Return the value of an override with its globs quoted, since YAML reads `*`, `?` and `[` as syntax."""

    def quote_token(match: re.Match[str]) -> str:
        """Return the matched YAML scalar, in quotes if it is an unquoted glob."""
        if match["unquoted"] and re.search(r"[*?[]", match[0]):
            return json.dumps(match[0].rstrip(), ensure_ascii=False)
        return match[0]

    if text.lstrip().startswith(("*", "?")):
        return json.dumps(text.strip(), ensure_ascii=False)
    if text.lstrip().startswith(("[", "{")):
        return _SCALAR_TOKEN.sub(quote_token, text)
    return text


def parse_override_value(key: str, text: str) -> Any:
    """Parse the value of the override `key=text` as YAML. Globs in `text` need no quotes.

    For a key that takes text (`_TEXT_KEYS`, such as `name` and `out`, and `columns.*`), `text` is returned unparsed.

    Raises:
        InputError: If `text` is not valid YAML.
    """
    if key in _TEXT_KEYS or key.startswith("columns."):
        return text
    return _parse_yaml(f"value: {_quote_globs(text)}", f"{key}={text}", raw_text=text)["value"]
