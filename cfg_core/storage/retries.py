"""Retries of operations on object storage, with exponential backoff."""

import logging
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from cfg_core.utils.paths import redact_credentials

OUTAGE_TIMEOUT_SECONDS = 300.0
CONNECT_TIMEOUT_SECONDS = 15.0  # This applies until the first response, because the address may be wrong.
_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 10.0
_WARNING_INTERVAL_SECONDS = 60.0
# pyarrow raises a plain OSError for every S3 error, and names its kind only in the message.
_TRANSIENT_ERROR = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT"
    r"|NO_SUCH_UPLOAD)|HTTP status (408|429|5(?!01)\d\d)"
)

_logger = logging.getLogger(__name__)
_jitter = random.Random()  # Drawing from the global generator would change the caller's random sequence.

Result = TypeVar("Result")


def is_transient_error(error: OSError) -> bool:
    """Return True if the server is unreachable or overloaded, and False if it has rejected the request."""
    return isinstance(error, ConnectionError | TimeoutError) or bool(_TRANSIENT_ERROR.search(str(error)))


class RetryPolicy:
    """Retries the operations on one store.

    The timeout is `OUTAGE_TIMEOUT_SECONDS` after an operation has succeeded. It is the shorter
    `CONNECT_TIMEOUT_SECONDS` before that, and after a timeout. The policy is pickled with the store, so a worker uses
    the longer timeout if the driver has connected.
    """

    def __init__(self) -> None:
        """Start with the short timeout, which applies until an operation has succeeded."""
        self._has_connected = False
        self._next_warning_time = 0.0

    def run(self, operation: Callable[[], Result], store_name: str) -> Result:
        """Call `operation` until it returns, fails with an error that is not transient, or the timeout expires.

        Args:
            operation: An idempotent function. An attempt may take effect and then fail.
            store_name: The store's path or URI, for the warning about an outage.

        Returns:
            The result of `operation`.

        Raises:
            OSError: The error of the last attempt.
        """
        timeout = OUTAGE_TIMEOUT_SECONDS if self._has_connected else CONNECT_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        delay = _FIRST_DELAY_SECONDS
        while True:
            try:
                result = operation()
            except OSError as error:
                if not is_transient_error(error):
                    raise
                if time.monotonic() >= deadline:
                    self._has_connected = False  # Otherwise each write during cleanup would wait as long again.
                    raise
                self._log_outage(store_name, error, timeout)
                time.sleep(delay * _jitter.uniform(0.5, 1))
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
            else:
                self._has_connected = True
                return result

    def _log_outage(self, store_name: str, error: OSError, timeout: float) -> None:
        """Warn, at most once per warning interval, that the store is unavailable and retried for `timeout` seconds."""
        if time.time() >= self._next_warning_time:
            self._next_warning_time = time.time() + _WARNING_INTERVAL_SECONDS
            _logger.warning(
                "%s is unavailable (%s). Retrying for up to %g s.", store_name, redact_credentials(str(error)), timeout
            )
