"""The checksum of a stored safetensors file, and the detection of damage.

The checksum is the CRC-32 of the whole file, computed with zeros in place of its own eight digits. It is the first
entry of the JSON record in the header, so the file is valid safetensors and its scores are covered too.
"""

import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import safetensors.torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.utils.cache import get_cache_directory
from cfg_core.utils.hashing import compute_hash

FIRST_READ_BYTES = 2**14
_CHUNK_BYTES = 2**24
_MAX_HEADER_BYTES = 10**8  # This is the limit of the safetensors format.
_LENGTH_PREFIX_BYTES = 8  # A file starts with the length of its header.
_METADATA_KEY = "cfg_core"
_ZERO_DIGITS = b"00000000"
_CHECKSUM_PATTERN = re.compile(rb'\{\\"checksum\\": \\"crc32:(.{8})', re.DOTALL)
_DAMAGE_PATTERN = re.compile(r"The file (\S+) in .* is damaged")


class IntegrityError(Exception):
    """The content of a file is not what was written. The message describes the mismatch."""


class DamagedFileError(InputError):
    """A stored file is damaged, so its content cannot be used."""


def describe_damage(name: str, store_name: str, reason: IntegrityError) -> str:
    """Return a sentence about the damaged file `name`, in the form that `find_damaged_file` parses."""
    return f"The file {name} in {store_name} is damaged: {reason}."


def find_damaged_file(error: str) -> str | None:
    """Return the name of the file that a `describe_damage` message in `error` reports, or None if there is none."""
    match = _DAMAGE_PATTERN.search(error)
    return match[1] if match else None


def serialize_tensors(record: Mapping[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """Return a safetensors file with `record` and a checksum in its header."""
    metadata = json.dumps({"checksum": f"crc32:{_ZERO_DIGITS.decode()}", **record})
    content = safetensors.torch.save(tensors, {_METADATA_KEY: metadata})
    match = _CHECKSUM_PATTERN.search(content)
    assert match is not None
    view = memoryview(content)
    return b"".join([view[: match.start(1)], b"%08x" % zlib.crc32(content), view[match.end(1) :]])


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the remaining content of `file` in chunks of bounded size."""
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def compute_crc32(chunks: Iterable[bytes], checksum: int = 0) -> int:
    """Return the CRC-32 of `chunks`, continued from `checksum`."""
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return checksum


class TensorFileReader:
    """Reads the header of an open safetensors file, and the tensor data only to verify the checksum.

    Attributes:
        record: The JSON record in the header, or None for a safetensors file of another program.

    Raises:
        IntegrityError: If the header cannot be parsed, or `size` is not what the header declares.
    """

    def __init__(self, file: IO[bytes], size: int) -> None:
        """Read and parse the header of `file`, which is positioned at its start and has `size` bytes."""
        self._file = file
        self._prefix = file.read(FIRST_READ_BYTES)
        try:
            self._header_end = _LENGTH_PREFIX_BYTES + struct.unpack_from("<Q", self._prefix)[0]
            if self._header_end > min(size, _MAX_HEADER_BYTES):
                raise IntegrityError("its header is incomplete")
            self._prefix += file.read(max(0, self._header_end - len(self._prefix)))

            header = json.loads(self._prefix[_LENGTH_PREFIX_BYTES : self._header_end])
            metadata = header.pop("__metadata__", None) or {}
            data_size = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
            self.record = json.loads(metadata[_METADATA_KEY]) if _METADATA_KEY in metadata else None
            if self.record is not None:
                self.record.pop("checksum", None)

            if size != self._header_end + data_size:
                raise IntegrityError(f"it has {size:,} bytes instead of {self._header_end + data_size:,}")
        except (ValueError, LookupError, TypeError, AttributeError, struct.error):
            raise IntegrityError("its header cannot be parsed") from None

    def verify_checksum(self) -> None:
        """Read the remaining bytes, and raise IntegrityError on a mismatch. A file without a checksum is accepted."""
        match = _CHECKSUM_PATTERN.search(self._prefix, 0, self._header_end)
        if match is None:
            return
        checksum = compute_crc32([self._prefix[: match.start(1)], _ZERO_DIGITS, self._prefix[match.end(1) :]])
        if b"%08x" % compute_crc32(read_chunks(self._file), checksum) != match[1]:
            raise IntegrityError("its content does not match its checksum")


class VerificationCache:
    """The version of one stored file that this machine last verified, so that a rerun need not read it again.

    A version is a string that changes whenever the file does. Without a writable cache directory, every file is
    verified each time.
    """

    def __init__(self, location: str) -> None:
        """Select the cache entry of the stored file whose path or URI is `location`."""
        self._name = compute_hash(location)

    def _get_path(self) -> Path:
        """Return the path of the local cache file that holds the last verified version."""
        return get_cache_directory("verified") / self._name

    def has_version(self, version: str) -> bool:
        """Return True if `version` is the last verified version."""
        with suppress(OSError):
            return self._get_path().read_bytes() == version.encode()
        return False

    def save_version(self, version: str) -> None:
        """Record `version` as verified."""
        with suppress(OSError):
            self._get_path().write_bytes(version.encode())

    def clear(self) -> None:
        """Delete the cache entry, so that the file is verified again."""
        with suppress(OSError):
            self._get_path().unlink()
