"""Versioned JSON records and checksummed tensor files in a study's output directory."""

import io
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import safetensors.torch
from torch import Tensor

from cfg_core.storage.file_store import FileStore, retry_if_remote, to_local_path
from cfg_core.storage.integrity import (
    FIRST_READ_BYTES,
    DamagedFileError,
    IntegrityError,
    TensorFileReader,
    VerificationCache,
    compute_crc32,
    describe_damage,
    read_chunks,
    serialize_tensors,
)
from cfg_core.storage.migrations import FORMAT_VERSION, validate_format
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.paths import is_remote

_SMALL_LOCAL_FILE_BYTES = 2**20  # Up to this size, verifying a file costs too little to be worth caching.
_REMOTE_READ_THREAD_COUNT = 16

_logger = logging.getLogger(__name__)

Record = dict[str, Any]


class Store(FileStore):
    """A `FileStore` that also reads and writes records and tensors, and verifies their format and checksum."""

    def __init__(self, location: str) -> None:
        """Refer to the directory at `location`, a local path or a URI, without creating it or connecting."""
        super().__init__(location)
        self._reported_damaged_names: set[str] = set()

    def __reduce__(self) -> tuple[type["Store"], tuple[str], Record]:
        """Pickle only the location and the retry policy, without the connection or the lease guard."""
        # Each machine connects with its own credentials.
        return Store, (self.location,), {"retry_policy": self.retry_policy}

    def write_json(self, name: str, record: Record) -> None:
        """Write `record` and the format version to the JSON file `name`."""
        self.write(name, json.dumps({"format": FORMAT_VERSION, **record}, ensure_ascii=False))

    def read_json(self, name: str) -> Record | None:
        """Return the record in the JSON file `name`, or None if the file is missing or truncated.

        Raises:
            InputError: If the file has a later format than this version reads.
        """
        try:
            record = json.loads(self.read(name))
        except (FileNotFoundError, ValueError):
            return None
        validate_format(record, self.format_path(name))
        return record

    def write_tensors(self, name: str, record: Record, tensors: Mapping[str, Tensor]) -> None:
        """Write `tensors` to the safetensors file `name`, with `record` as JSON in its header."""
        cpu_tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        self.write(name, serialize_tensors({"format": FORMAT_VERSION, **record}, cpu_tensors))

    def _get_version(self, name: str, file: pa.NativeFile) -> str:
        """Return a value that changes whenever the open `file` is written to or replaced."""
        if self.is_remote:  # On S3, the metadata includes the ETag.
            metadata = sorted(file.metadata().items()) or self._file_system.get_file_info(self._get_path(name)).mtime_ns
            return compute_hash(file.size(), repr(metadata))
        status = Path(self._get_path(name)).stat()
        return compute_hash(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def _verify_once(self, name: str, file: pa.NativeFile, verify: Callable[[], None], checksum: int = 0) -> None:
        """Call `verify`, which raises IntegrityError if the open `file` is damaged, and cache a success locally.

        The call is skipped if the file `name` is unchanged since it passed with the same expected `checksum` (0 if the
        file contains its checksum). A small file is always verified.
        """
        if file.size() <= (FIRST_READ_BYTES if self.is_remote else _SMALL_LOCAL_FILE_BYTES):
            verify()
            return

        cache = VerificationCache(self.format_path(name))
        version = f"{self._get_version(name, file)} {checksum}"
        if not cache.has_version(version):
            verify()
            cache.save_version(version)

    def _report_damage(self, name: str, reason: IntegrityError) -> None:
        """Log a warning that the file `name` is damaged, unless this object has already reported that file."""
        if name not in self._reported_damaged_names:
            self._reported_damaged_names.add(name)
            description = describe_damage(name, self.format_path(), reason)
            _logger.warning("%s It is ignored, and running the study recomputes it.", description)

    def invalidate_verification(self, name: str) -> None:
        """Make the next `read_record` verify the file `name`, even if its size and change time are the same."""
        VerificationCache(self.format_path(name)).clear()

    @retry_if_remote
    def has_checksum(self, name: str, checksum: int) -> bool:
        """Return True if the file `name` exists and its CRC-32 is `checksum`. A mismatch is logged as damage.

        A large file is not read again if it is unchanged since it last passed on this machine.
        """

        def verify_checksum() -> None:
            """Read the open file, and raise IntegrityError if its CRC-32 is not `checksum`."""
            if compute_crc32(read_chunks(file)) != checksum:
                raise IntegrityError("its content does not match its checksum")

        try:
            with self._file_system.open_input_file(self._get_path(name)) as file:
                self._verify_once(name, file, verify_checksum, checksum)
        except FileNotFoundError:
            return False
        except IntegrityError as reason:
            self._report_damage(name, reason)
            return False
        return True

    @retry_if_remote
    def read_record(self, name: str) -> Record | None:
        """Return the JSON header record of the tensor file `name`, or None if it is missing, damaged or not cfg-core's.

        This reads the whole file to verify its checksum, unless it is large and unchanged since it last passed on this
        machine. Damage is logged, once for each file.

        Raises:
            InputError: If the file has a later format than this version reads.
        """
        try:
            with self._file_system.open_input_file(self._get_path(name)) as file:
                reader = TensorFileReader(file, file.size())
                self._verify_once(name, file, reader.verify_checksum)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except IntegrityError as reason:
            if name.endswith(".safetensors"):
                self._report_damage(name, reason)
            return None
        if reader.record is not None:
            validate_format(reader.record, self.format_path(name))
        return reader.record

    def read_records(self, names: Iterable[str]) -> dict[str, Record]:
        """Return the record of each intact tensor file among `names`, by name."""
        unique_names = list(dict.fromkeys(names))
        with ThreadPoolExecutor(_REMOTE_READ_THREAD_COUNT if self.is_remote else 1) as pool:
            records = pool.map(self.read_record, unique_names)
            return {name: record for name, record in zip(unique_names, records, strict=True) if record}

    def read_verified(self, name: str) -> bytes:
        """Return the content of a file that `write_tensors` wrote. Its checksum is verified on every call.

        Raises:
            DamagedFileError: If the content is not what was written.
        """
        content = self.read(name)
        try:
            TensorFileReader(io.BytesIO(content), len(content)).verify_checksum()
        except IntegrityError as reason:
            self.invalidate_verification(name)
            description = describe_damage(name, self.format_path(), reason)
            raise DamagedFileError(f"{description} Run the study again to recompute it.") from None
        return content

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        """Return the tensors in the file `name`, or raise DamagedFileError if its checksum does not match."""
        return safetensors.torch.load(self.read_verified(name))


def split_location(location: str) -> tuple[Store, str]:
    """Split the path or URI of a file into the store of its parent directory and its name in that store."""
    if is_remote(location):
        path, separator, options = location.partition("?")
        query = separator + options
    else:
        path = str(to_local_path(location))
        query = ""

    directory, _, name = path.rpartition("/")
    return Store(f"{directory or '/'}{query}"), name
