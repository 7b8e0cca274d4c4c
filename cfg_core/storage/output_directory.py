"""The manifests of an output directory, and the identification of the files that cfg-core wrote there.

`manifest.json` describes the run that the directory's report is based on, or the latest run while there is no report.
Every run also has a manifest under `pending/`, from its start until its report is written or a later run finishes.
"""

import json
import re
from collections.abc import Iterable

from cfg_core.errors import InputError
from cfg_core.storage.file_store import TEMPORARY_SUFFIX
from cfg_core.storage.manifest import MANIFEST_FILE, Manifest
from cfg_core.storage.migrations import migrate_manifest, validate_format
from cfg_core.storage.store import Store
from cfg_core.utils.hashing import compute_hash

MODELS_FILE = "models.csv"
_PENDING_DIRECTORY = "pending"
_WORK_DIRECTORIES = (
    "checkpoints",
    "trajectories",
    "partial",
    "references",
    "cells",
    "samples",
    "searches",
    "data",
    "history",
    "init",
)
# The user's files may be in directories with the same names. Every file of cfg-core has a hash in its path.
_MANAGED_FILE = re.compile(
    r"\w+/("
    r"([\w.+-]+-)?[0-9a-f]{20}\.(safetensors|json)"  # A file that is named by its key.
    r"|[0-9a-f]{20}/[^/]+"  # A file in a directory that is named by its key.
    r"|\.[0-9a-f]{32}\.tmp"  # The temporary file of an interrupted write.
    r")"
)
_REQUIRED_MANIFEST_KEYS = {"format", "study", "baseline", "cells", "history"}
_MANIFEST_PREFIX = b'{"format": 1, "study": {"name": '


def read_manifest(store: Store, name: str = MANIFEST_FILE) -> Manifest | None:
    """Return the manifest in the file `name`, or None if the file is missing, truncated or another program's.

    Raises:
        InputError: If the manifest has a later format than this version reads, or an invalid field.
    """
    try:
        content = json.loads(store.read(name)) if store.is_file(name) else None
    except ValueError:
        return None
    if not isinstance(content, dict) or not content.keys() >= _REQUIRED_MANIFEST_KEYS:
        return None

    validate_format(content, store.format_path(name))
    return Manifest.from_mapping(migrate_manifest(content))


def require_manifest(store: Store) -> Manifest:
    """Return the main manifest of `store`, or raise an InputError if it has no valid one."""
    if manifest := read_manifest(store):
        return manifest
    if contains_study_files(store):
        raise InputError(
            f"{MANIFEST_FILE} in {store} is missing or incomplete. Run cfg-core sweep on that directory to recreate it."
        )
    raise InputError(
        f"{store} is not a study's output directory: it has no {MANIFEST_FILE} that cfg-core wrote. "
        "Pass the directory that cfg-core sweep wrote, which is reports/NAME by default."
    )


def write_manifest(store: Store, manifest: Manifest, name: str = MANIFEST_FILE) -> None:
    """Write `manifest` to the file `name` as JSON."""
    store.write_json(name, manifest.model_dump(mode="json"))


def contains_study_files(store: Store) -> bool:
    """Return True if a study has run in `store`, even if its manifest is lost."""
    if read_manifest(store) or _list_managed_files(store, [_PENDING_DIRECTORY, "references", "history"]):
        return True
    # Checkpoints alone are not sufficient, because users copy them to other directories.
    return store.is_file(MODELS_FILE) and bool(_list_managed_files(store, ["checkpoints"]))


def has_foreign_manifest(store: Store) -> bool:
    """Return True if manifest.json exists but cfg-core did not write it.

    A truncated manifest counts as cfg-core's only if `store` contains other files of a study.
    """
    if not store.exists(MANIFEST_FILE) or read_manifest(store):
        return False
    if not store.is_file(MANIFEST_FILE) or not contains_study_files(store):
        return True

    content = store.read(MANIFEST_FILE).rstrip(b"\0")  # A crash may replace the end of a file by zeros.
    return not (content.startswith(_MANIFEST_PREFIX) or _MANIFEST_PREFIX.startswith(content))


def write_pending_manifest(store: Store, manifest: Manifest) -> None:
    """Record `manifest` under `pending/`, where it replaces the manifest of a run with the same config and data."""
    write_manifest(store, manifest, _get_pending_name(manifest))


def delete_pending_manifests(store: Store, exclude: Manifest | None = None) -> None:
    """Delete every manifest under `pending/`, except that of the run `exclude`."""
    for name in _list_managed_files(store, [_PENDING_DIRECTORY]):
        if exclude is None or name != _get_pending_name(exclude):
            store.delete(name)


def read_pending_manifests(store: Store) -> list[Manifest]:
    """Return the valid manifests under `pending/`."""
    manifests = [read_manifest(store, name) for name in _list_managed_files(store, [_PENDING_DIRECTORY])]
    return [manifest for manifest in manifests if manifest]


def read_all_manifests(store: Store) -> list[Manifest]:
    """Return the main manifest, if it is valid, followed by the pending manifests."""
    manifests = [read_manifest(store), *read_pending_manifests(store)]
    return [manifest for manifest in manifests if manifest]


def find_unused_files(store: Store, manifests: Iterable[Manifest]) -> dict[str, int]:
    """Return the size in bytes of each file that cfg-core wrote and that none of `manifests` uses, by name.

    Only the directories in `_WORK_DIRECTORIES` are searched, so reports and manifests are never returned.
    """
    used_names: set[str] = set()
    for manifest in manifests:
        used_names.update(manifest.list_result_files(), manifest.keeps, [manifest.history])

    def is_used(name: str) -> bool:
        """Return True if a manifest lists the file `name` or its parent directory. A temporary file is never used."""
        if name.endswith(TEMPORARY_SUFFIX):
            return False
        directory = name.rpartition("/")[0]
        return name in used_names or directory in used_names

    return {name: size for name, size in _list_managed_files(store, _WORK_DIRECTORIES).items() if not is_used(name)}


def _list_managed_files(store: Store, directories: Iterable[str]) -> dict[str, int]:
    """Return the size in bytes of each file that cfg-core wrote under `directories`, by name.

    Such a file is recognized only by the hash in its path, as `_MANAGED_FILE` specifies.
    """
    sizes = {}
    for directory in directories:
        for name, size in sorted(store.get_file_sizes(directory).items()):
            if _MANAGED_FILE.fullmatch(name):
                sizes[name] = size
    return sizes


def _get_pending_name(manifest: Manifest) -> str:
    """Return `pending/HASH.json`, where HASH covers the config (except `out`) and the data set of `manifest`."""
    key = compute_hash(manifest.study.to_dict() | {"out": None}, manifest.data.key)
    return f"{_PENDING_DIRECTORY}/{key}.json"
