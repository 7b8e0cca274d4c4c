"""A mock of object storage that needs no server. tests/execution/backends/test_nodes.py runs a real server."""

from pathlib import Path

from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from cfg_core.storage import locking
from cfg_core.storage.store import Store


def mock_bucket(monkeypatch):
    """Map every s3:// URI to a path under the working directory, and shorten the heartbeat interval of leases.

    Returns:
        The URI, with a password and an option, of a remote directory whose files are in ./bucket/study.
    """
    root_directory = Path.cwd()
    get_original_mount = Store._mount.func
    file_system = fs.PyFileSystem(fs.FSSpecHandler(LocalFileSystem(auto_mkdir=True)))

    def get_mock_mount(store):
        if not store.is_remote:
            return get_original_mount(store)
        return file_system, f"{root_directory}/{store.format_path().removeprefix('s3://')}"

    monkeypatch.setattr(Store, "_mount", property(get_mock_mount))
    monkeypatch.setattr(locking, "_HEARTBEAT_INTERVAL_SECONDS", 0.05)
    return "s3://me:hunter2@bucket/study?region=local"
