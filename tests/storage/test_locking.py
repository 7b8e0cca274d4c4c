"""The file lock of a local output directory, and the lease of a remote one."""

import time
from types import SimpleNamespace

import pytest
from filelock import Timeout

from cfg_core.errors import InputError, WorkError
from cfg_core.storage import locking
from cfg_core.storage.locking import _Lease, lock_output_directory
from cfg_core.storage.store import Store
from tests.storage.buckets import mock_bucket
from tests.support import TINY_SETTINGS, call_after_execution

FOREIGN_TOKEN = b"another driver's token"


@pytest.fixture
def bucket_uri(monkeypatch):
    """The URI of a mock bucket whose leases have no heartbeat, which simulates a stalled driver."""
    monkeypatch.setattr(_Lease, "_run_heartbeat", lambda lease: None)
    return mock_bucket(monkeypatch)


def test_local_lock_excludes_second_driver_until_released():
    store = Store("out")
    with lock_output_directory(store):
        with pytest.raises(InputError, match="locked") as error_info, lock_output_directory(Store("out")):
            pass
        assert f"out={store}" in str(error_info.value)

    with lock_output_directory(Store("out")):
        pass


def test_renewed_lease_cannot_be_acquired(bucket_uri, monkeypatch):
    owner = _Lease(Store(bucket_uri))
    owner.acquire()
    # The owner renews the lease whenever the competitor polls it.
    clock = SimpleNamespace(time=lambda: 0.0, monotonic=lambda: 0.0, sleep=lambda seconds: owner._renew())
    monkeypatch.setattr(locking, "time", clock)

    with pytest.raises(Timeout):
        _Lease(Store(bucket_uri)).acquire()
    owner.verify_ownership()


@pytest.mark.slow
def test_lease_is_taken_over_only_after_heartbeat_stops(monkeypatch):
    monkeypatch.setattr(locking, "_HEARTBEAT_INTERVAL_SECONDS", 0.1)
    first_lease = _Lease(Store("out"))
    first_lease.acquire()
    with pytest.raises(Timeout):
        _Lease(Store("out")).acquire()

    first_lease._release_event.set()  # As for a killed process, the heartbeat stops and the lock file remains.
    time.sleep(0.2)
    second_lease = _Lease(Store("out"))
    second_lease.acquire()
    second_lease.release()

    assert Store("out").get_file_sizes("") == {}


def test_stalled_driver_cannot_modify_store_after_takeover(bucket_uri):
    stalled_store = Store(bucket_uri)
    competitor_store = Store(bucket_uri)
    stalled_lock = lock_output_directory(stalled_store)
    stalled_lock.__enter__()

    with lock_output_directory(competitor_store):
        competitor_store.write("verdict.json", "current")
        token = competitor_store.read(".lock")

        stalled_store.guard._renew()
        with pytest.raises(WorkError, match="s3://bucket/study"):
            stalled_store.write("verdict.json", "stale")
        with pytest.raises(WorkError, match="s3://bucket/study"):
            stalled_store.delete("verdict.json")
        stalled_lock.__exit__(None, None, None)

        assert competitor_store.read(".lock") == token
        assert competitor_store.read("verdict.json") == b"current"


def test_stalled_driver_without_competitor_keeps_lease(bucket_uri):
    store = Store(bucket_uri)
    with lock_output_directory(store):
        store.guard._renewal_time -= 60
        store.guard._renew()
        store.write("file", "new")

    assert store.get_file_sizes("") == {"file": 3}


def test_late_heartbeat_does_not_regain_lease(bucket_uri, monkeypatch):
    stalled_lease = _Lease(Store(bucket_uri))
    competitor_lease = _Lease(Store(bucket_uri))
    stalled_lease.acquire()
    write_token = stalled_lease._write_token
    read_token = stalled_lease._read_token

    def read_after_competitor_heartbeat():
        competitor_lease._renew()
        return read_token()

    def write_after_takeover():
        competitor_lease.acquire()
        monkeypatch.setattr(stalled_lease, "_read_token", read_after_competitor_heartbeat)
        return write_token()

    monkeypatch.setattr(stalled_lease, "_write_token", write_after_takeover)
    stalled_lease._renew()

    competitor_lease.verify_ownership()
    with pytest.raises(WorkError, match="s3://bucket/study"):
        stalled_lease.raise_if_lost()


@pytest.mark.slow
def test_study_writes_no_report_after_losing_lease(cli, bucket_uri, monkeypatch):
    store = Store(bucket_uri)
    call_after_execution(monkeypatch, lambda: store.write(".lock", FOREIGN_TOKEN))

    output = cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", f"out={bucket_uri}", status=1)

    assert "lock on s3://bucket/study" in output
    assert store.read(".lock") == FOREIGN_TOKEN
    assert not store.is_file("verdict.json")
