"""Loading of a validated study config from a preset, a file, an output directory or a mapping, with overrides."""

import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from cfg_core.config.parsing import merge_values, parse_override_value, parse_study_file
from cfg_core.config.paths import expand_globs, resolve_paths
from cfg_core.config.python_values import convert_value
from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError
from cfg_core.evaluation.config import remove_overridden_keys, resolve_null_constraint
from cfg_core.registry import PRESETS
from cfg_core.storage.output_directory import contains_study_files, read_all_manifests
from cfg_core.storage.store import Store, split_location
from cfg_core.user_code.live import is_live_reference
from cfg_core.utils.formatting import format_short_repr
from cfg_core.utils.paths import expand_user, is_remote, redact_credentials, sanitize_directory_name

STUDY_FILE = "study.yaml"
STUDY_SUFFIXES = (".yaml", ".yml")
HOME_REPORTS_DIRECTORY = "~/cfg-core/reports"
_DEFAULT_PRESET = "digits"
_MAX_FILE_BYTES = 2**20

# A preset name, the path or URI of a study file or a directory, or a mapping of config values.
StudySource = str | os.PathLike[str] | Mapping[str, Any] | None


def is_study_source(argument: str) -> bool:
    """Return True if the command-line `argument` is a study source, and not a `key=value` override.

    It is a source if it is an existing path, or has no "=" before any "://". The source need not exist.
    """
    return "=" not in argument.partition("://")[0] or os.path.exists(argument)  # noqa: PTH110 (never raises)


def is_directory_source(source: str) -> bool:
    """Return True if `source` names a directory, and not a preset or a file. A URI is classified by its suffix."""
    if is_remote(source):
        return not source.partition("?")[0].lower().endswith(STUDY_SUFFIXES)
    return source not in PRESETS and Path(Store(source).location).is_dir()


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Parse command-line overrides, such as `sweep.p=[0.1,0.2]`, into nested values. Later overrides take precedence.

    Raises:
        InputError: If an override is not of the form `key=value`, or its value is not valid YAML.
    """
    values: dict[str, Any] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not key:
            raise InputError(
                f"{redact_credentials(override)!r} is not key=value. Only the first argument can name a study."
            )
        merge_values(values, {key: parse_override_value(key, text)})
    return values


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Split the command line `[STUDY] [key=value ...]` into the study source, or None, and the parsed overrides."""
    if arguments and is_study_source(arguments[0]):
        return arguments[0], parse_overrides(arguments[1:])
    return None, parse_overrides(arguments)


def has_explicit_output_directory(source: StudySource, overrides: Mapping[str, Any]) -> bool:
    """Return True if the caller names the output directory, either as `out` or by passing it as `source`."""
    if "out" in overrides:
        return True
    if source is None or isinstance(source, Mapping):
        return "out" in (source or {})
    return is_directory_source(str(source)) and contains_study_files(Store(str(source)))


def is_in_ray_working_directory() -> bool:
    """Return True if this process is a Ray job in the temporary copy of `--working-dir`, which Ray later deletes."""
    return "working_dir_files" in Path.cwd().parts


def _read_study_file(store: Store, file_name: str, display_name: str) -> dict[str, Any]:
    """Return the values in the study file `file_name` of `store`, with absolute paths and a default `name`.

    Relative paths are resolved against the file's directory, or the working directory if `store` is remote. `name`
    defaults to the file's stem. `InputError`, which names `display_name`, is raised if the file is missing, unreadable,
    over 1 MiB or not a YAML mapping.
    """
    if not store.is_file(file_name):
        raise InputError(f"{display_name} is neither a config file nor a preset; the presets are {', '.join(PRESETS)}.")
    if store.get_file_size(file_name) > _MAX_FILE_BYTES:
        raise InputError(f"{display_name} exceeds the size limit of 1 MiB for a config file. Pass a YAML file.")

    try:
        text = store.read(file_name).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{display_name} is not UTF-8 text. Save it with UTF-8 encoding.") from None
    except PermissionError:
        raise InputError(f"cannot read {display_name}: Permission denied. Make the file readable.") from None

    values = parse_study_file(text, display_name)
    base_directory = Path.cwd() if store.is_remote else Path(store.location)
    return {"name": Path(file_name).stem} | resolve_paths(values, base_directory)


def load_stored_values(store: Store) -> dict[str, Any]:
    """Return the config values of the latest run in the output directory `store`.

    They are read from its study.yaml or, if that file is missing, from its manifests.

    Raises:
        InputError: If study.yaml is invalid, or it is missing and no run is recorded.
    """
    if not store.is_file(STUDY_FILE):
        runs = read_all_manifests(store)
        if runs:
            return runs[0].study.to_dict()
    return _read_study_file(store, STUDY_FILE, store.format_path(STUDY_FILE))


def _find_containing_output_directory(store: Store, out: Any) -> Store | None:
    """Return the output directory that wrote the study.yaml in `store`, or None if that file's `out` should be used.

    `store` may be the output directory or an entry of its history. After an output directory is copied or moved, the
    `out` in its study.yaml still names the old location. An `out` that no recorded run used was edited by the user, and
    is respected outside the history.
    """
    parent, _ = split_location(store.location)
    grandparent, parent_name = split_location(parent.location)
    if parent_name == "history" and contains_study_files(grandparent):
        return grandparent
    if not contains_study_files(store):
        return None

    recorded_outs = [run.study.out for run in read_all_manifests(store)]
    return store if out in recorded_outs or not recorded_outs else None


def _load_preset(name: str) -> dict[str, Any]:
    """Return the config values of the built-in preset `name`, which is also the study's default name."""
    text = (files("cfg_core.config") / f"presets/{name}.yaml").read_text("utf-8")
    return {"name": name} | parse_study_file(text, name)


def _load_directory(store: Store) -> dict[str, Any]:
    """Return the config values of an output directory, with `out` set to it, or of another directory's study.yaml.

    `InputError` is raised if `store` is neither.
    """
    if contains_study_files(store):
        return load_stored_values(store) | {"out": store.location}
    if not store.is_file(STUDY_FILE):
        raise InputError(
            f"{store} is not a study's output directory, and has no {STUDY_FILE}. "
            "Pass a preset, a config file or an output directory."
        )
    return _read_study_file(store, STUDY_FILE, store.format_path(STUDY_FILE))


def _load_file(location: str) -> dict[str, Any]:
    """Return the config values in the study file at the path or URI `location`.

    For the study.yaml of an output directory that was moved or copied, `out` becomes that directory's current location.
    """
    store, file_name = split_location(location)
    values = _read_study_file(store, file_name, location)
    if file_name == STUDY_FILE and "out" in values:
        output_store = _find_containing_output_directory(store, values["out"])
        if output_store:
            values["out"] = output_store.location
    return values


def _load_mapping(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Convert config values from Python to nested values, with paths resolved against the working directory."""
    values: dict[str, Any] = {}
    merge_values(values, convert_value(mapping))
    return resolve_paths(values, Path.cwd())


def _get_value(values: dict[str, Any], dotted_key: str) -> Any:
    """Return the value of `dotted_key`, which has the form "section.key", or None if `values` has none."""
    section_name, key = dotted_key.split(".")
    section = values.get(section_name)
    return section.get(key) if isinstance(section, dict) else None


def _load_base_values(source: StudySource, overrides: dict[str, Any]) -> dict[str, Any]:
    """Load the config values of `source`, to which the caller applies `overrides`.

    If `source` is None, the result is {} if `overrides` set `data.source` or `score.reference`, and otherwise the
    preset "digits". In that last case, an override that needs the user's real data (`model.sampler`, `model.samples` or
    `data.prompts`) raises `InputError`.
    """
    if isinstance(source, Mapping):
        return _load_mapping(source)
    if source is None:
        if any(_get_value(overrides, key) for key in ("data.source", "score.reference")):
            return {}
        for key in ("model.sampler", "model.samples", "data.prompts"):
            if _get_value(overrides, key):
                raise InputError(
                    f"data.source: {key} requires real data to compare with. Set data.source to that data, or "
                    "score.reference to its statistics."
                )

    location = str(source or _DEFAULT_PRESET)
    if location in PRESETS:
        return _load_preset(location)
    if is_directory_source(location):
        return _load_directory(Store(location))
    return _load_file(location)


def _build_default_output_location(study_name: str) -> str:
    """Return the directory for `study_name` below $CFG_CORE_REPORTS or ./reports, keeping a URI's query string."""
    root = os.environ.get("CFG_CORE_REPORTS") or "reports"
    directory_name = sanitize_directory_name(study_name) or "study"
    base, separator, query = root.partition("?") if is_remote(root) else (root, "", "")
    return f"{base.rstrip('/')}/{directory_name}{separator}{query}"


def _resolve_output_location(config: StudyConfig) -> str:
    """Return `config.out`, or its default, as a URI or an absolute path that outlives a Ray job.

    In a Ray job's temporary working directory, a relative path is moved below `HOME_REPORTS_DIRECTORY`.
    """
    location = config.out or _build_default_output_location(config.name)
    if is_remote(location):
        return location

    path = expand_user(location.removeprefix("file://"))
    if is_in_ray_working_directory() and not path.is_absolute():
        parts = path.parts[1:] if path.parts[:1] == ("reports",) else path.parts
        path = Path(HOME_REPORTS_DIRECTORY, *parts).expanduser()
    # Symbolic links are not resolved, since their targets may not exist on other nodes.
    return os.path.abspath(path)  # noqa: PTH100


def _remove_replaced_step_key(values: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Remove `sample.steps` from `values` if `overrides` set `sample.passes`, and the reverse."""
    for key, replaced_key in (("steps", "passes"), ("passes", "steps")):
        if _get_value(overrides, f"sample.{key}") and _get_value(values, f"sample.{replaced_key}"):
            del values["sample"][replaced_key]


def load_study(source: StudySource = None, overrides: Mapping[str, Any] | None = None) -> StudyConfig:
    """Load and validate a study config.

    An objective or a constraint in `overrides` replaces that of `source`, even if the two use different keys.
    `sample.steps` and `sample.passes` replace each other likewise.
    `data.source` defaults to `score.reference`.

    Args:
        source: A preset name, the path or URI of a study file or an output directory, or a mapping of config values.
            If it is None, the preset "digits" is used, unless `overrides` name the data.
        overrides: Values that take precedence over those of `source`, with nested or dotted keys.

    Returns:
        The config, with absolute paths, expanded globs and `out` set. `apply_defaults` adds the defaults that depend
        on the data.

    Raises:
        InputError: If `source` cannot be read, or a key or a value is invalid.
    """
    if not isinstance(source, str | os.PathLike | Mapping | None):
        raise InputError(
            f"study must be a preset, a path or a mapping of config values, not {format_short_repr(source)}."
        )
    if not isinstance(overrides, Mapping | None):
        raise InputError(
            f"overrides must be a mapping, such as {{'sweep.p': 0.1}}, not {format_short_repr(overrides)}."
        )

    updates = _load_mapping(overrides or {})
    values = _load_base_values(source, updates)
    if isinstance(values.get("score"), dict) and isinstance(updates.get("score"), dict):
        updates["score"] = resolve_null_constraint(updates["score"])
        values["score"] = remove_overridden_keys(values["score"], updates["score"])
    _remove_replaced_step_key(values, updates)
    merge_values(values, updates)
    expand_globs(values)

    # A reference file can also serve as the data source, since it may contain images.
    reference = _get_value(values, "score.reference")
    if reference and not _get_value(values, "data.source"):
        merge_values(values, {"data.source": reference})

    data_source = _get_value(values, "data.source") or _DEFAULT_PRESET
    default_name = "live" if is_live_reference(data_source) else Path(str(data_source)).stem or "study"
    config = StudyConfig.from_mapping({"name": default_name} | values)
    return config.model_copy(update={"out": _resolve_output_location(config)})
