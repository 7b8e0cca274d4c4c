"""Retries and leases during temporary outages of object storage."""

import itertools
import pickle
import threading
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cfg_core.errors import InputError, WorkError
from cfg_core.storage import locking, retries
from cfg_core.storage.locking import _Lease, lock_output_directory
from cfg_core.storage.store import Store
from tests.storage.buckets import mock_bucket
from tests.storage.s3_server import serve_s3
from tests.support import TINY_SETTINGS, build_task_context, build_test_plan

NETWORK_ERROR = "AWS Error NETWORK_CONNECTION during HeadObject operation: curlCode: 7, Could not connect to server"


@pytest.fixture
def clock(monkeypatch):
    """A fake clock for the retry policy. Each sleep advances `now`, is appended to `delays`, and calls `on_sleep`."""
    clock = SimpleNamespace(now=0.0, delays=[], on_sleep=lambda: None)

    def sleep(seconds):
        clock.now += seconds
        clock.delays.append(seconds)
        clock.on_sleep()

    fake_time = SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(retries, "time", fake_time)
    return clock


@pytest.fixture
def bucket(monkeypatch, clock):
    """A mock remote directory at `uri`. Every request raises a network error while `is_down()` returns True."""
    bucket = SimpleNamespace(uri=mock_bucket(monkeypatch), is_down=lambda: False)

    def get_file_system(store):
        if store.is_remote and bucket.is_down():
            raise OSError(NETWORK_ERROR)
        return store._mount[0]

    monkeypatch.setattr(Store, "_file_system", property(get_file_system))
    return bucket


@pytest.fixture
def server(monkeypatch):
    """An S3 server on the loopback interface."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serve_s3() as server:
        yield server


def check_write(store):
    store.write("new", "text")
    return Path("bucket/study/new").read_text() == "text"


def check_upload(store):
    store.upload(Path("bucket/study/file").absolute(), "new")
    return store.read_record("new") is not None


def check_download(store):
    store.download("file", Path("copy").absolute())
    return Store(".").read_record("copy") is not None


def check_delete(store):
    store.delete("file")
    return not Path("bucket/study/file").exists()


# Each function performs one operation on a store that contains "file", and returns True if the result is correct.
OPERATION_CHECKS = {
    "is_file": lambda store: store.is_file("file"),
    "exists": lambda store: store.exists("file"),
    "get_file_size": lambda store: store.get_file_size("file") > 0,
    "get_file_sizes": lambda store: "file" in store.get_file_sizes(""),
    "read_records": lambda store: store.read_records(["file"])["file"]["step"] == 3,
    "read_tensors": lambda store: store.read_tensors("file")["values"].sum() == 2,
    "write": check_write,
    "upload": check_upload,
    "download": check_download,
    "delete": check_delete,
}


@pytest.mark.parametrize("operation", OPERATION_CHECKS)
def test_worker_operation_is_retried_with_backoff(bucket, clock, operation):
    driver_store = Store(bucket.uri)
    driver_store.write_tensors("file", {"step": 3}, {"values": torch.ones(2)})
    worker_store = pickle.loads(pickle.dumps(driver_store))
    bucket.is_down = lambda: clock.now < 120

    assert OPERATION_CHECKS[operation](worker_store)
    assert clock.delays[0] < 1
    assert 5 <= clock.delays[-1] <= 10


def test_task_retries_during_outage_that_precedes_its_first_request(bucket, clock):
    plan = build_test_plan(*TINY_SETTINGS, f"out={bucket.uri}")
    plan.store.write("file", "text")
    bucket.is_down = lambda: clock.now < 120

    assert build_task_context(plan).store.read("file") == b"text"


def test_timeout_is_shorter_before_first_response(bucket, clock, caplog):
    connected_store = Store(bucket.uri)
    connected_store.write("file", "")
    bucket.is_down = lambda: True

    for store, timeout in [(Store(bucket.uri), 15), (connected_store, 300)]:
        clock.now = 0
        with pytest.raises(OSError, match="NETWORK_CONNECTION"):
            store.read("file")
        assert timeout <= clock.now <= timeout + 10
    assert "s3://bucket/study" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.slow
def test_study_completes_despite_repeated_outages(cli, bucket, clock):
    # Each thread has a counter. With a shared one, the heartbeat, which never retries, would take most of the outages.
    request_indices = defaultdict(itertools.count)
    bucket.is_down = lambda: next(request_indices[threading.current_thread()]) % 23 == 0

    cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", f"out={bucket.uri}")

    assert len(clock.delays) > 5
    assert Path("bucket/study/verdict.json").exists()


def test_lease_is_acquired_and_retained_during_outages(bucket, clock):
    store = Store(bucket.uri)
    bucket.is_down = lambda: clock.now < 7
    with lock_output_directory(store):
        bucket.is_down = lambda: clock.now < 60
        store.guard._renewal_time -= 60
        store.write("file", "new")

    assert store.get_file_sizes("") == {"file": 3}


def test_write_is_not_retried_after_takeover_during_outage(bucket, clock, monkeypatch):
    monkeypatch.setattr(_Lease, "_run_heartbeat", lambda lease: None)
    store = Store(bucket.uri)
    with lock_output_directory(store):
        verify_ownership = store.guard.verify_ownership

        def verify_then_start_outage():
            verify_ownership()
            bucket.is_down = lambda: not clock.delays

        monkeypatch.setattr(store.guard, "verify_ownership", verify_then_start_outage)
        clock.on_sleep = lambda: Path("bucket/study/.lock").write_text("the token of another driver")
        with pytest.raises(WorkError, match="s3://bucket/study"):
            store.write("verdict.json", "stale")

    assert store.get_file_sizes("").keys() == {".lock"}


def test_expired_lease_detects_takeover_hidden_by_its_late_write(bucket, monkeypatch):
    monkeypatch.setattr(_Lease, "_run_heartbeat", lambda lease: None)
    first_lease = _Lease(Store(bucket.uri))
    first_lease.acquire()
    late_token = first_lease._read_token()
    second_lease = _Lease(Store(bucket.uri))
    second_lease.acquire()

    Path("bucket/study/.lock").write_bytes(late_token)
    # The new owner writes its next heartbeat while the first lease polls the lock file.
    fake_time = SimpleNamespace(time=time.time, monotonic=lambda: 0.0, sleep=lambda _: second_lease._write_token())
    monkeypatch.setattr(locking, "time", fake_time)

    with pytest.raises(WorkError, match="s3://bucket/study"):
        first_lease.verify_ownership()


@pytest.mark.parametrize("fault", [(403, "AccessDenied"), (404, "NoSuchBucket"), (400, "ExpiredToken")])
def test_permanent_server_error_is_not_retried(server, clock, fault):
    server.fault = fault

    with pytest.raises(InputError, match=r"out=s3://bucket/study .*writable"), lock_output_directory(Store(server.uri)):
        pass
    assert clock.delays == []


@pytest.mark.slow  # pyarrow retries internally for 6 s before it raises.
def test_s3_client_error_is_classified_as_transient(server, clock):
    server.fault = (503, "ServiceUnavailable")
    clock.on_sleep = lambda: setattr(server, "fault", None)

    Store(server.uri).write("file", "text")

    assert len(clock.delays) == 1
    assert server.objects == {"/bucket/study/file": b"text"}


def test_verified_object_is_downloaded_again_only_if_etag_changes(server):
    Store(server.uri).write_tensors("file", {}, {"values": torch.ones(2**16)})
    assert Store(server.uri).read_record("file")

    server.requests.clear()
    assert Store(server.uri).read_record("file")
    assert [method for method, _ in server.requests] == ["HEAD", "GET"]

    server.objects["/bucket/study/file"] = server.objects["/bucket/study/file"][:-8] + bytes(8)
    assert Store(server.uri).read_record("file") is None
