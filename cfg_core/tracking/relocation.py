"""Detection of a moved output directory, which keeps its MLflow runs, as opposed to a copy, which gets new runs."""

from pathlib import Path

from cfg_core.errors import InputError
from cfg_core.storage.manifest import MANIFEST_FILE
from cfg_core.storage.store import Record, Store
from cfg_core.tracking.mlflow_store import get_tracking_uri
from cfg_core.utils.paths import is_remote

_STATE_FILE = ".mlflow.json"


def write_tracking_state(store: Store, location: str, **fields: str | None) -> None:
    """Replace `.mlflow.json`, the tracking state, which records what an output directory has logged to MLflow.

    Args:
        store: The output directory.
        location: The path or URI that its runs are tagged with.
        **fields: What has been logged from `location`: `model` (the winner's key), `model_uri`, `runs` (a hash of all
            runs) and `database` (the version of the SQLite file afterwards).
    """
    store.write_json(_STATE_FILE, {"out": location, **fields})


def read_tracking_state(store: Store) -> Record:
    """Return the record that `write_tracking_state` last wrote to `store`, or an empty one."""
    return store.read_json(_STATE_FILE) or {}


def detect_previous_location(store: Store) -> str | None:
    """Return the location that `store` was last logged from if it was moved, or None if it is new, unmoved or a copy.

    For a moved or copied directory, this also resets the tracking state to only that location. The location may be
    recorded only in the manifest's `out`, which the next run overwrites.
    """
    previous_location = _read_last_location(store)
    if previous_location is None or previous_location == str(store):
        return None
    write_tracking_state(store, previous_location)
    return previous_location if _is_moved_from(store, previous_location) else None


def _read_last_location(store: Store) -> str | None:
    """Return the location in the tracking state of `store`, or else the manifest's `out`, or None if it has neither."""
    if state := read_tracking_state(store):
        return state["out"]
    try:
        manifest = store.read_json(MANIFEST_FILE) or {}
        return str(Store(manifest["study"]["out"]))
    except (LookupError, TypeError):  # No study has run in this directory.
        return None


def _is_moved_from(store: Store, previous_location: str) -> bool:
    """Return True if `store` was moved from `previous_location`, and False if it is a copy of the directory there.

    It counts as moved if that location has no manifest, has another tracking store, or is the same directory. If that
    cannot be determined, return False, so that the runs of the original are not modified.
    """
    if is_remote(previous_location):
        if previous_location.partition("://")[0] != store.redacted_location.partition("://")[0]:
            return False
        _, separator, options = store.redacted_location.partition("?")
        previous_location += separator + options

    previous_store = Store(previous_location)
    try:
        if get_tracking_uri(previous_store) != get_tracking_uri(store) or not previous_store.is_file(MANIFEST_FILE):
            return True
        if previous_store.is_remote or store.is_remote:
            return False
        return Path(previous_location).samefile(str(store))  # One path may be a symbolic link to the other.
    except (OSError, InputError):
        return False
