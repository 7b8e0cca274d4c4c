"""Transfer of a decoded data set from the driver to other nodes, through the output directory."""

import time
from functools import cache
from pathlib import Path

from filelock import FileLock

from cfg_core.data.dataset import Dataset, get_dataset_directory, get_root_key, is_dataset_cached
from cfg_core.storage.file_store import TEMPORARY_SUFFIX
from cfg_core.storage.integrity import compute_crc32, read_chunks
from cfg_core.storage.store import Store
from cfg_core.utils.cache import commit_directory, create_scratch_directory

# The maximum wait for the whole data set. It is long because an upload is invisible until it is complete.
DATA_TIMEOUT_SECONDS = 7200.0
_FIRST_FILE_TIMEOUT_SECONDS = 60.0  # The driver must detect the node and start the upload within this time.
_POLL_INTERVAL_SECONDS = 1.0
_CHECKSUMS_FILE = "checksums.json"

Listing = dict[str, tuple[int, int | None]]  # The size and the modification time of each file, by name.

_open_dataset = cache(Dataset)


def get_shared_directory(key: str) -> str:
    """Return the directory of the data set `key`, relative to the output directory."""
    return f"data/{get_root_key(key)}"


def upload_dataset(store: Store, key: str) -> None:
    """Upload each file of the cached data set `key` that is missing from `store` or is damaged there."""
    local_directory = get_dataset_directory(key)
    shared_directory = get_shared_directory(key)

    # The first file signals to waiting nodes that the upload has started. Computing the checksums may take minutes.
    if not store.get_file_sizes(shared_directory):
        store.upload(local_directory / "info.json", f"{shared_directory}/info.json")

    checksums = {path.name: _compute_file_checksum(path) for path in sorted(local_directory.iterdir())}
    if _read_checksums(store, key) != checksums:
        store.write_json(f"{shared_directory}/{_CHECKSUMS_FILE}", {"crc32": checksums})

    for name, checksum in checksums.items():
        if not store.has_checksum(f"{shared_directory}/{name}", checksum):
            store.upload(local_directory / name, f"{shared_directory}/{name}")


def fetch_dataset(store: Store, key: str) -> Dataset:
    """Open the data set `key` from the local cache, after downloading it from `store` if the cache is incomplete.

    The download blocks until the driver's `upload_dataset` has finished. Later calls return the same object.

    Raises:
        FileNotFoundError: If `store` has no complete copy before the timeout expires.
    """
    if not is_dataset_cached(key):
        deadline = time.monotonic() + DATA_TIMEOUT_SECONDS
        with FileLock(get_dataset_directory(key).with_suffix(".lock")):
            listing: Listing = {}
            while not is_dataset_cached(key):
                listing = _wait_for_change(store, key, listing, deadline)
                _download_dataset(store, key, list(listing))
    return _open_dataset(key)


def _compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of the file at `path`."""
    with path.open("rb") as file:
        return compute_crc32(read_chunks(file))


def _read_checksums(store: Store, key: str) -> dict[str, int]:
    """Return the CRC-32 of each file of the data set `key` in `store` by name, or {} if none are stored yet."""
    record = store.read_json(f"{get_shared_directory(key)}/{_CHECKSUMS_FILE}") or {}
    return record.get("crc32", {})


def _wait_for_change(store: Store, key: str, previous_listing: Listing, deadline: float) -> Listing:
    """Poll the files of the data set `key` in `store`, and return their listing once it is not `previous_listing`.

    Raises:
        FileNotFoundError: If `time.monotonic()` passes `deadline` or, with an empty `previous_listing`, if no file
            appears within `_FIRST_FILE_TIMEOUT_SECONDS`.
    """
    if not previous_listing:
        deadline = min(deadline, time.monotonic() + _FIRST_FILE_TIMEOUT_SECONDS)

    directory = get_shared_directory(key)
    while True:
        listing = {
            name: (info.size, info.mtime_ns)
            for name, info in store.list_files(directory).items()
            if not name.endswith(TEMPORARY_SUFFIX)
        }
        if listing != previous_listing:
            return listing
        if time.monotonic() > deadline:
            raise FileNotFoundError(
                f"This node has no complete copy of the data set, and timed out waiting for one in "
                f"{store.format_path(directory)}. Make sure that every node can read the output directory."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


def _download_dataset(store: Store, key: str, names: list[str]) -> None:
    """Download the files `names` of the data set `key` from `store`, and commit them to the local cache together.

    If one is missing or fails its checksum, the cache is unchanged and no error is raised: the driver will upload it.
    """
    checksums = _read_checksums(store, key)
    file_names = {name.rpartition("/")[2] for name in names} - {_CHECKSUMS_FILE}
    if not file_names >= checksums.keys():
        return

    with create_scratch_directory() as scratch_directory:
        for name in file_names:
            store.download(f"{get_shared_directory(key)}/{name}", scratch_directory / name)
        if all(_compute_file_checksum(scratch_directory / name) == checksum for name, checksum in checksums.items()):
            commit_directory(scratch_directory, get_dataset_directory(key))
