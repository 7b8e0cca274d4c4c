"""Parsing, sanitizing and redacting user-supplied paths and URIs."""

import os
import re
from pathlib import Path

from cfg_core.errors import InputError

_PUBLIC_URI_OPTIONS = {"region", "scheme", "endpoint_override", "allow_bucket_creation", "anonymous", "sslmode"}


def is_remote(location: str) -> bool:
    """Return True if `location` is a URI with a scheme other than file://."""
    return "://" in location and not location.startswith("file://")


def expand_user(path: str | Path) -> Path:
    """Return `path` with a leading ~ expanded. Unlike `Path.expanduser`, an unknown ~user does not raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def find_existing_path(path: Path) -> Path:
    """Return the absolute `path` if it exists, and otherwise its nearest existing ancestor."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def resolve_local_directory(location: str | os.PathLike[str], option: str) -> Path:
    """Return the absolute path of the directory `location`, which need not exist yet.

    Raises:
        InputError: If it is a URI, or is or lies below a file. The message starts with `option`.
    """
    if "://" in str(location):
        remedy = "Write to a local directory, and upload that." if is_remote(str(location)) else "Pass a plain path."
        raise InputError(f"{option}: {location} is a URI. {remedy}")

    path = expand_user(Path(location)).resolve()
    existing_path = find_existing_path(path)
    if not existing_path.is_dir():
        raise InputError(f"{option}: {existing_path} is a file. Choose a directory.")
    return path


def sanitize_directory_name(text: str) -> str:
    """Return `text` as a directory name, with "-" for the characters that are unsafe in a file system or a shell."""
    return re.sub(r"[^\w.+@-]+", "-", text).strip("-.")


def redact_credentials(text: str) -> str:
    """Remove the user name and password from each URI in `text`, and mask query options that may be secret."""

    def redact_option(match: re.Match[str]) -> str:
        """Return the matched query option name=value, with *** as its value unless the name is known to be public."""
        return match[0] if match[1] in _PUBLIC_URI_OPTIONS else f"{match[1]}=***"

    def redact_uri(match: re.Match[str]) -> str:
        """Return the matched URI, from "://" on, without its user name and password and with secret options masked."""
        # A password may contain a slash, so an @ is treated as part of the path only if a port precedes the slash.
        address = re.sub(r"^://[^/:]*(:(?!\d+/).*)?@", "://", match[0])
        return re.sub(r"(?<=[?&])([^=&]+)=[^&]*", redact_option, address)

    return re.sub(r"://\S+", redact_uri, text)
