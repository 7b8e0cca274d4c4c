"""The lock that gives one driver process exclusive write access to an output directory."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cfg_core.errors import InputError, WorkError
from cfg_core.storage.file_store import LeaseGuard
from cfg_core.storage.retries import RetryPolicy
from cfg_core.storage.store import Store
from cfg_core.utils.paths import redact_credentials

_LOCK_FILE = ".lock"
_HEARTBEAT_INTERVAL_SECONDS = 2.0
_MAX_MISSED_HEARTBEATS = 5
_POLLS_PER_HEARTBEAT = 8
_OWNER_ID_BYTES = 16


@contextmanager
def lock_output_directory(store: Store) -> Iterator[None]:
    """Hold the lock of `store` within the block: a file lock on a local disk, or a lease in object storage.

    If a lease is lost, every further modification through `store` raises a WorkError.

    Raises:
        InputError: If another process holds the lock, or the directory is not writable.
    """
    try:
        lock = _Lease(store) if store.is_remote else FileLock(Path(store.format_path(_LOCK_FILE)), timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"out={store} is locked by another cfg-core process. Wait for it to exit, or set out to another directory."
        ) from None
    except OSError as error:
        reason = error.strerror or redact_credentials(str(error))
        raise InputError(f"out={store} is not writable ({reason}). Set out to a writable directory.") from None

    store.guard = lock if isinstance(lock, _Lease) else LeaseGuard()
    try:
        yield
    finally:
        store.guard = LeaseGuard()
        lock.release()


class _Lease(LeaseGuard):
    """A lock for object storage, which has no locking primitive.

    At each heartbeat, the owner writes a new token to the lock file: its owner id, followed by random bytes. Another
    driver may take over once it has observed no change for `_MAX_MISSED_HEARTBEATS` intervals. No timestamps are
    exchanged, so the clocks of the machines need not agree.
    """

    def __init__(self, store: Store) -> None:
        """Prepare a lease on `store` with a new owner id. Nothing is read or written until `acquire`."""
        self._store = Store(store.location)  # This copy has no guard, which would call back into the lease.
        # Repeating only a write could overwrite the token of a driver that took over during the outage. So only whole
        # steps that read first are retried: `acquire`, the next heartbeat, and the store's call of `verify_ownership`.
        self._store.retry_policy = None
        self._retry_policy = store.retry_policy or RetryPolicy()

        self._owner_id = uuid.uuid4().bytes
        self._previous_owner_id: bytes | None = None  # It is set if this driver took over an expired lease.
        self._renewal_time = 0.0  # This is wall-clock time, which advances while the machine is suspended.
        self._is_lost = False

        self._renewal_lock = threading.RLock()
        self._release_event = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)

    def acquire(self) -> None:
        """Acquire the lease and start the heartbeat, or raise `Timeout` if another driver holds it."""
        if not self._retry_policy.run(self._try_acquire, self._store.format_path()):
            raise Timeout(_LOCK_FILE)
        self._heartbeat_thread.start()

    def release(self) -> None:
        """Stop the heartbeat, and delete the lock file if this driver still owns it."""
        self._release_event.set()
        self._heartbeat_thread.join()
        with suppress(OSError):  # A lease that cannot be deleted expires.
            if not self._is_lost and self._is_held():
                self._store.delete(_LOCK_FILE)

    def raise_if_lost(self) -> None:
        """Raise a WorkError if an earlier check or heartbeat found that the lease is lost. This does no I/O."""
        if self._is_lost:
            raise WorkError(
                f"This run lost its lock on {self._store}, and another cfg-core process may have acquired it. "
                "Run the command again once no other process uses that directory."
            )

    def verify_ownership(self) -> None:
        """Read the lock file, renew the lease if it has expired, and raise a WorkError if it is lost."""
        # The lock file is read here because, after a stall, a modification may precede the next heartbeat.
        with self._renewal_lock:
            self._is_lost = self._is_lost or not self._is_held()
            if self._has_expired():
                self._renew()
        self.raise_if_lost()

    def _read_token(self) -> bytes | None:
        """Return the content of the lock file, or None if there is no lock file."""
        return self._store.read(_LOCK_FILE) if self._store.is_file(_LOCK_FILE) else None

    def _write_token(self) -> bytes:
        """Overwrite the lock file with this driver's owner id and new random bytes, and return that token."""
        token = self._owner_id + uuid.uuid4().bytes
        self._store.write(_LOCK_FILE, token)
        return token

    def _has_expired(self) -> bool:
        """Return True if the last renewal is so old that another driver may have taken over."""
        return time.time() > self._renewal_time + _MAX_MISSED_HEARTBEATS * _HEARTBEAT_INTERVAL_SECONDS

    def _wait_for_overwrite(self, token: bytes, heartbeat_count: float) -> bool:
        """Poll the lock file, and return True if another token replaces `token` within `heartbeat_count` intervals."""
        deadline = time.monotonic() + heartbeat_count * _HEARTBEAT_INTERVAL_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS / _POLLS_PER_HEARTBEAT)
            if self._read_token() not in (token, None):
                return True
        return False

    def _is_held(self) -> bool:
        """Read the lock file, and return True if its token is from this driver or from the owner that it replaced.

        The last write of the previous owner may arrive late, and must not return the lease to it.
        """
        token = self._read_token()
        return token is not None and token[:_OWNER_ID_BYTES] in (self._owner_id, self._previous_owner_id)

    def _try_acquire(self) -> bool:
        """Write this driver's token, unless another driver holds the lease, and return whether it was acquired.

        This blocks for up to `_MAX_MISSED_HEARTBEATS` intervals to detect whether an existing token is still renewed,
        and for half an interval after the write to detect a concurrent driver.
        """
        existing_token = self._read_token()
        # A failed attempt of this driver may have written a token.
        if existing_token and not existing_token.startswith(self._owner_id):
            if self._wait_for_overwrite(existing_token, heartbeat_count=_MAX_MISSED_HEARTBEATS):
                return False
            self._previous_owner_id = existing_token[:_OWNER_ID_BYTES]

        # If two drivers start at the same time, the last writer acquires the lease.
        self._renewal_time = time.time()
        return not self._wait_for_overwrite(self._write_token(), heartbeat_count=0.5)

    def _renew(self) -> None:
        """Write a new token, or mark the lease as lost if another driver has taken over."""
        with self._renewal_lock:
            if self._is_lost or not self._is_held():
                self._is_lost = True
                return

            start_time = time.time()
            token = self._write_token()
            if self._has_expired():  # The write may have replaced the token of a driver that has taken over.
                self._is_lost = self._wait_for_overwrite(token, heartbeat_count=2)
            # This is set last, so that a renewal that an outage interrupts does not count.
            self._renewal_time = start_time

    def _run_heartbeat(self) -> None:
        """Renew the lease at each heartbeat interval until it is released or lost. I/O errors are ignored."""
        while not self._is_lost and not self._release_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                self._renew()
