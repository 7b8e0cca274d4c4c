"""Live objects: the data, modules and functions that a caller passes to a study from its own memory.

The config holds a reference to each, such as "<live>:DiT", which is valid within `use_live_objects`. Only the
references are stored, so an output directory contains nothing of a live object that could be run.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

from cfg_core.errors import InputError

LIVE_MODULE = "<live>"  # The location in a reference, which is neither an importable name nor a Python file.

# The `Snapshot` or `LiveData` of each reference.
LiveObjects = dict[str, Any]

_active_objects: ContextVar[LiveObjects | None] = ContextVar("live_objects", default=None)


@contextmanager
def use_live_objects(inherited: LiveObjects | None = None) -> Iterator[LiveObjects]:
    """Let configs that are loaded in the block contain live objects, and yield those objects by reference.

    Args:
        inherited: The objects of an earlier block, whose references are valid in this one too. It is not modified.
    """
    objects = dict(inherited or {})
    token = _active_objects.set(objects)
    try:
        yield objects
    finally:
        _active_objects.reset(token)


def get_live_objects() -> LiveObjects | None:
    """Return the objects of the innermost `use_live_objects` block, or None outside of one."""
    return _active_objects.get()


def is_live_reference(value: Any) -> bool:
    """Return True if `value` is the reference of a live object."""
    return isinstance(value, str) and value.startswith(f"{LIVE_MODULE}:")


def add_live_object(live_object: Any, name: str) -> str:
    """Add `live_object` to the active objects, and return its reference.

    If another object has the same `name`, it gets the suffix _2, _3 and so on.
    """
    objects = _active_objects.get()
    assert objects is not None, "live objects require use_live_objects"
    reference = f"{LIVE_MODULE}:{name}"
    suffixes = count(2)
    while objects.setdefault(reference, live_object) is not live_object:
        reference = f"{LIVE_MODULE}:{name}_{next(suffixes)}"
    return reference


def add_live_callable(value: Any, key: str) -> str:
    """Add a snapshot of the module or function `value` to the active objects, and return its reference.

    Raises:
        InputError: If it cannot be copied. The message names the config `key`.
    """
    # These imports are deferred, because they import torch.
    from cfg_core.user_code.calling import wrap_user_errors
    from cfg_core.user_code.capture import capture_snapshot, unwrap_module

    with wrap_user_errors(f"{key}: cannot copy the live object"):
        snapshot = capture_snapshot(value)

    named_value = unwrap_module(value.func if isinstance(value, partial) else value)
    name = str(getattr(named_value, "__name__", type(named_value).__name__)).strip("<>")
    return add_live_object(snapshot, name if name.isidentifier() else "function")


def get_live_object(reference: str, key: str) -> Any:
    """Return the active object of `reference`, which is the value of the config `key`.

    Raises:
        InputError: If there is none, as when a stored study is run without the object.
    """
    objects = get_live_objects() or {}
    if reference not in objects:
        raise InputError(describe_required_objects({key: reference}))
    return objects[reference]


def validate_live_references(values: Mapping[str, Any], directory: str) -> None:
    """Raise `InputError` unless each live reference in the config `values` of the study in `directory` is active."""
    active_references = set(get_live_objects() or ())
    live_values = find_live_values(values)
    missing_keys = [key for key in live_values if set(list_live_references(live_values[key])) - active_references]
    if missing_keys:
        raise InputError(describe_required_objects({key: live_values[key] for key in missing_keys}, directory))


def get_snapshot(digest: str | None, name: str, stored_path: str) -> Any:
    """Return the `Snapshot` with `digest` of the live object `name`, which the study at `stored_path` ran on.

    Raises:
        InputError: If nothing in this process holds it.
    """
    from cfg_core.user_code.snapshot import find_snapshot

    snapshot = find_snapshot(digest)
    if snapshot is None:
        raise InputError(
            f"{stored_path} needs the live Python object {name}, which is not stored. Pass it to cfg_core.run again, "
            "as the top of the study's study.yaml shows, and use the results that it returns. If the object is "
            "unchanged, nothing is computed again."
        )
    return snapshot


def find_live_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in the nested config `values` that contain a live reference, by their key "section.name"."""
    live_values: dict[str, Any] = {}
    for section_name, section in values.items():
        if isinstance(section, Mapping):
            entries = {f"{section_name}.{name}": value for name, value in section.items()}
            live_values |= {key: value for key, value in entries.items() if list_live_references(value)}
    return live_values


def list_live_references(value: Any) -> list[str]:
    """Return the live references in the config value `value`, which may be a nested list or mapping."""
    if not isinstance(value, Mapping | list | tuple):
        return [value] if is_live_reference(value) else []
    references = []
    for entry in value.values() if isinstance(value, Mapping) else value:
        references += list_live_references(entry)
    return references


def format_run_call(directory: str | None, overrides: Mapping[str, Any]) -> str:
    """Return the Python call that runs the study in `directory` with `overrides`. A live object appears as <name>."""
    arguments = repr(dict(overrides))
    for reference in list_live_references(overrides):
        arguments = arguments.replace(repr(reference), f"<{reference.partition(':')[2]}>")
    return f"cfg_core.run({'DIRECTORY' if directory is None else repr(directory)}, {arguments})"


def describe_required_objects(live_values: Mapping[str, Any], directory: str | None = None) -> str:
    """Return the message that says how to run the study in `directory` again, given its `find_live_values`."""
    return (
        f"{', '.join(live_values)}: the study needs live Python objects, which are not stored.\n"
        "To run it again, pass them from Python, each in place of its <name>:\n"
        f"    {format_run_call(directory, live_values)}"
    )
