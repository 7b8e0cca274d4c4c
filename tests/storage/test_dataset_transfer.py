"""Transfer of a data set to another node through the output directory."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from cfg_core.data.dataset import Dataset, get_dataset_directory
from cfg_core.storage import dataset_transfer
from cfg_core.storage.dataset_transfer import DATA_TIMEOUT_SECONDS, fetch_dataset, upload_dataset
from cfg_core.storage.store import Store
from tests.support import build_test_plan, read_directory_contents, write_blobs


@pytest.fixture
def dataset_key(monkeypatch):
    """The key of a data set that is in ./original, and not in this node's cache."""
    monkeypatch.setenv("CFG_CORE_CACHE", "cache")
    monkeypatch.setattr(dataset_transfer, "_open_dataset", Dataset)
    key = build_test_plan(f"data.source={write_blobs()}").dataset.info.key
    get_dataset_directory(key).rename("original")
    return key


def assert_fetch_returns_original(store, dataset_key):
    dataset = fetch_dataset(store, dataset_key)
    assert read_directory_contents(dataset.directory) == read_directory_contents("original")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-8])


def test_fetch_waits_for_upload_to_complete(dataset_key, monkeypatch):
    shared_directory = Path("out/data", dataset_key)
    shared_directory.mkdir(parents=True)
    pending_writes = []
    for name, content in read_directory_contents("original").items():
        pending_writes += [(name, content[:64]), (name, content)]

    def perform_next_write(seconds):
        name, content = pending_writes.pop(0)
        (shared_directory / name).write_bytes(content)

    monkeypatch.setattr(dataset_transfer.time, "sleep", perform_next_write)

    assert_fetch_returns_original(Store("out"), dataset_key)


@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
def test_incomplete_copy_in_store_or_cache_is_repaired(dataset_key, damage_file):
    from cfg_core.execution.backends.ray.pool_worker import check_node_storage

    store = Store("out")
    cache_directory = get_dataset_directory(dataset_key)
    shared_directory = Path("out/data", dataset_key)
    shutil.copytree("original", cache_directory)
    shutil.copytree("original", shared_directory)

    damage_file(shared_directory / "samples.bin")
    upload_dataset(store, dataset_key)
    damage_file(cache_directory / "samples.bin")

    assert check_node_storage(store, "marker", dataset_key) == (False, False)
    assert_fetch_returns_original(store, dataset_key)


def test_fetch_times_out_if_upload_never_starts(dataset_key, monkeypatch):
    monkeypatch.setattr(dataset_transfer, "_FIRST_FILE_TIMEOUT_SECONDS", -1)

    with pytest.raises(FileNotFoundError, match=f"out/data/{dataset_key}"):
        fetch_dataset(Store("out"), dataset_key)


def test_damaged_shared_file_is_rejected_and_uploaded_again(dataset_key, monkeypatch, caplog):
    store = Store("out")
    shutil.copytree("original", get_dataset_directory(dataset_key))
    upload_dataset(store, dataset_key)
    shutil.rmtree(get_dataset_directory(dataset_key))
    shared_file = Path("out/data", dataset_key, "samples.bin")
    shared_file.write_bytes(bytes(shared_file.stat().st_size))

    def upload_from_driver(seconds):
        with monkeypatch.context() as patch:
            patch.setattr(dataset_transfer, "get_dataset_directory", lambda key: Path("original"))
            upload_dataset(store, dataset_key)

    monkeypatch.setattr(dataset_transfer.time, "sleep", upload_from_driver)

    assert_fetch_returns_original(store, dataset_key)
    assert "samples.bin" in caplog.text


def test_process_group_timeout_exceeds_data_timeout(dataset_key, monkeypatch):
    from cfg_core.execution.backends.ray import train_worker
    from cfg_core.training.worker import Worker

    shared_directory = Path("out/data", dataset_key)
    shared_directory.mkdir(parents=True)
    (shared_directory / "0.bin").touch()
    delays = []

    def add_file_slowly(seconds):
        delays.append(600)
        if len(delays) < 10:  # New files must not extend the deadline.
            (shared_directory / f"{len(delays)}.bin").touch()

    monkeypatch.setattr(dataset_transfer, "time", SimpleNamespace(monotonic=lambda: sum(delays), sleep=add_file_slowly))
    with pytest.raises(FileNotFoundError):
        fetch_dataset(Store("out"), dataset_key)

    arguments = {}
    monkeypatch.setattr(train_worker, "broadcast_from_rank_zero", lambda value: value)
    monkeypatch.setattr(train_worker.ray, "nodes", lambda: [{}])
    monkeypatch.setattr(train_worker.distributed, "init_process_group", lambda _, **kwargs: arguments.update(kwargs))
    train_worker._init_process_group(Worker())

    assert arguments["store"].timeout == arguments["timeout"]
    assert 3600 <= sum(delays) <= DATA_TIMEOUT_SECONDS + 600 < arguments["timeout"].total_seconds()
