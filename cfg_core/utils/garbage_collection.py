"""The tuning of Python's garbage collector in processes that cfg-core owns."""

import atexit
import gc

_ALLOCATIONS_PER_COLLECTION = 50_000


def reduce_garbage_collection() -> None:
    """Collect garbage less often, and not at exit, for the remainder of the process.

    The imported libraries allocate millions of long-lived objects. Scanning them for garbage, during the imports and
    at exit, would take most of a second.
    """
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
