"""The hash functions that compute every cache key, and every content digest that becomes part of one."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SHA256_DIGIT_COUNT = 64
_KEY_DIGIT_COUNT = 20


def compute_hash(*parts: Any) -> str:
    """Hash `parts` to a cache key, or to a digest that becomes part of one.

    The result is the first 20 hexadecimal digits of the SHA-256 of `parts` encoded as JSON with sorted keys. For raw
    bytes, use `compute_content_hash`. The caller must pass everything that determines the stored result:

    - For a checkpoint, the fields of its training spec, which include the data set's key (`models/specs.py`).
    - For a cell, its model's key, w, and the sampler's guidance, solver, steps and grid (`execution/tasks/cells/`).
    - For user code, its source and the content of every file that it reads (`UserCode.extend_key`).
    - For an external model, the tensors and values that it holds (`models/fingerprint.py`).

    A config section contributes the fields that `get_key_fields` selects. Changing the encoding, or the `parts` that an
    existing caller passes, invalidates all results that are stored under those keys.

    Args:
        *parts: JSON-serializable values. Their order matters, and a tuple is equivalent to a list.
    """
    return compute_content_hash([json.dumps(parts, sort_keys=True).encode()])


def compute_content_hash(chunks: Iterable[bytes], digit_count: int = _KEY_DIGIT_COUNT) -> str:
    """Return the first `digit_count` hexadecimal digits of the SHA-256 of the concatenated `chunks`.

    The chunks are consumed one at a time, and their boundaries do not affect the result. Changing the `digit_count`
    that an existing caller passes invalidates the results that are stored under its keys.
    """
    sha256 = hashlib.sha256()
    for chunk in chunks:
        sha256.update(chunk)
    return sha256.hexdigest()[:digit_count]


def compute_file_sha256(path: Path) -> bytes:
    """Return the 32-byte SHA-256 of the file at `path`. Every call reads the whole file, in bounded memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compute_integer_hash(content: bytes) -> int:
    """Return the 56-bit BLAKE2b hash of `content` as an integer, which fits a non-negative int64."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
