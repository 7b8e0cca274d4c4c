"""The MLflow tracking store: its location, the setup of a SQLite database, and the classification of its errors."""

import os
import re
import shlex
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlparse

from filelock import FileLock

from cfg_core.config.loading import HOME_REPORTS_DIRECTORY
from cfg_core.errors import InputError
from cfg_core.reporting.console import find_executable
from cfg_core.storage.store import Store
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.paths import redact_credentials

NO_TELEMETRY_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
CLIENT_ENVIRONMENT = {
    # A repeated request can create a duplicate run. Instead, the next sync reads what the server has received.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_SQLITE_URI_PREFIX = "sqlite:///"
_TRANSIENT_SQLITE_ERRORS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL")
_TRANSIENT_HTTP_STATUSES = (408, 409, 429, 499, 500, *range(502, 600))  # 501 (Not Implemented) is permanent.
_MAX_ERROR_SUMMARY_LENGTH = 200


def get_tracking_uri(store: Store) -> str:
    """Return $MLFLOW_TRACKING_URI, or else the URI of the default database for the output directory `store`.

    The default is mlflow.db beside a local directory, and in the user's reports directory for a remote one.
    """
    directory = Path(HOME_REPORTS_DIRECTORY).expanduser() if store.is_remote else Path(store.format_path()).parent
    return os.environ.get("MLFLOW_TRACKING_URI") or _to_sqlite_uri(directory / "mlflow.db")


def get_database_path(uri: str) -> Path | None:
    """Return the absolute path of the SQLite file that `uri` names, or None for any other tracking store."""
    if not uri.startswith(_SQLITE_URI_PREFIX):
        return None
    quoted_path = uri.removeprefix(_SQLITE_URI_PREFIX).partition("?")[0]
    return Path(unquote(quoted_path)).absolute()


def compute_database_version(uri: str) -> str | None:
    """Return a hash that changes whenever the SQLite file at `uri` does, or None if `uri` names no such file."""
    database = get_database_path(uri)
    if not database or not database.is_file():
        return None
    status = database.stat()
    return compute_hash(str(database), status.st_size, status.st_ctime_ns)


def is_databricks(uri: str) -> bool:
    """Return True if `uri` names a Databricks workspace, with or without a profile."""
    return uri.partition("://")[0] == "databricks"


def is_local_store(uri: str) -> bool:
    """Return True if `uri` names a SQLite database or a file store on this machine."""
    return urlparse(uri).scheme in ("", "file", "sqlite") and not is_databricks(uri)


def is_tracking_server(uri: str) -> bool:
    """Return True if `uri` names an HTTP server or Databricks, which serve their own UI."""
    return uri.startswith(("http://", "https://")) or is_databricks(uri)


def build_artifact_location(database: Path, experiment_name: str) -> str:
    """Return the URI of the artifact directory of `experiment_name`, which is beside `database`."""
    return (database.parent / "mlartifacts" / compute_hash(experiment_name)).as_uri()


def get_database_lock(database: Path) -> FileLock:
    """Return the lock for the setup of `database`. Concurrent creation of its tables would corrupt them."""
    return FileLock(f"{database}.lock")


@contextmanager
def prepare_database(database: Path) -> Iterator[None]:
    """Lock `database` for the block, create it if it is missing, and validate it.

    An error is raised if it is read-only or corrupt, or has the schema of another MLflow version.
    """
    from mlflow import MlflowClient

    with get_database_lock(database):
        if not database.exists():
            _create_database(database)
        _validate_database(database)
        MlflowClient(_to_sqlite_uri(database))  # The constructor checks the schema version.
        yield


def is_transient_error(error: Exception) -> bool:
    """Return True if `error` means that the tracking store is unreachable or busy, so that a retry may succeed."""
    import requests
    from mlflow.exceptions import RestException
    from sqlalchemy.exc import OperationalError

    if sqlite_error := _find_sqlite_cause(error):
        return getattr(sqlite_error, "sqlite_errorname", "").startswith(_TRANSIENT_SQLITE_ERRORS)
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if isinstance(error, RestException):
        return error.get_http_status_code() in _TRANSIENT_HTTP_STATUSES or error.error_code == "RESOURCE_ALREADY_EXISTS"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in _TRANSIENT_HTTP_STATUSES
    # For a response that is not JSON, such as a proxy's, MLflow gives the status only in the message.
    if match := re.search(r"failed with error code (\d+)", str(error)):
        return int(match[1]) in _TRANSIENT_HTTP_STATUSES

    connection_errors = (
        ConnectionError,
        TimeoutError,
        OperationalError,
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.RetryError,
    )
    return any(isinstance(cause, connection_errors) for cause in _iter_causes(error))


def summarize_error(error: Exception) -> str:
    """Return the first line of `error`, or of the SQLite error that caused it, truncated and without credentials."""
    message = str(_find_sqlite_cause(error) or error)
    first_line = message.strip().partition("\n")[0]
    return redact_credentials(first_line)[:_MAX_ERROR_SUMMARY_LENGTH]


def describe_permanent_error(error: Exception, uri: str) -> str:
    """Return a message with the cause of `error`, which the tracking store at `uri` raised, and its remedy."""
    if isinstance(error, InputError):
        return str(error)

    redacted_uri = redact_credentials(uri)
    if "MLFLOW_ALLOW_FILE_STORE" in str(error):
        return (
            f"{redacted_uri} is a file store, which MLflow rejects by default. Unset MLFLOW_TRACKING_URI, set it to a "
            "database such as sqlite:///mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true to keep using the directory."
        )
    if "mlflow db upgrade" in str(error):
        return (
            f"{redacted_uri} has the schema of another MLflow version. If that version is older, back up the database "
            f"and run `{find_executable('mlflow')} db upgrade {shlex.quote(redacted_uri)}`. "
            "Otherwise upgrade MLflow, or set MLFLOW_TRACKING_URI to another store."
        )

    database = get_database_path(uri)
    if database and _find_sqlite_cause(error):
        return (
            f"{database} is damaged ({summarize_error(error)}). Restore it from a backup, or rename it: "
            "a new database is then filled from the output directory."
        )
    return (
        f"Logging to {redacted_uri} failed ({summarize_error(error)}). "
        "Fix that error, or set MLFLOW_TRACKING_URI to another store."
    )


def _to_sqlite_uri(database: Path) -> str:
    """Return the sqlite:/// URI of `database`, with "%" and "?" percent-encoded."""
    return _SQLITE_URI_PREFIX + str(database).replace("%", "%25").replace("?", "%3F")


def _create_database(database: Path) -> None:
    """Create `database` atomically. A process that is killed while it creates the tables corrupts them permanently."""
    from mlflow import MlflowClient

    scratch_directory = database.with_name(f".{database.name}.new")
    scratch_directory.mkdir(exist_ok=True)
    # The path must be unique, because MLflow initializes each path only once in a process.
    temporary_path = Path(tempfile.mkdtemp(dir=scratch_directory), database.name)
    MlflowClient(_to_sqlite_uri(temporary_path))
    temporary_path.rename(database)
    shutil.rmtree(scratch_directory, ignore_errors=True)  # This also removes the files of interrupted attempts.


def _validate_database(database: Path) -> None:
    """Raise an error if `database` is read-only or corrupt.

    MLflow would retry a corrupt file for minutes, or detect the corruption only when it writes to the affected page.
    """
    if not os.access(database, os.W_OK):
        raise PermissionError(f"{database.name} is read-only")
    with closing(sqlite3.connect(database)) as connection:
        if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("database disk image is malformed")


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes. MLflow wraps network and database errors in its exception types."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _find_sqlite_cause(error: Exception) -> sqlite3.Error | None:
    """Return the first SQLite error among `error` and its chain of causes, or None if there is none."""
    return next((cause for cause in _iter_causes(error) if isinstance(cause, sqlite3.Error)), None)
