"""Downloading and validating pretrained models, from the Hugging Face hub or a local directory."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath

from cfg_core.errors import InputError
from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.file_digests import compute_files_digest, get_file_stamp, get_remote_checksums
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.weight_files import (
    Library,
    WeightFiles,
    describe_weight_formats,
    read_stored_dtypes,
    select_weight_files,
)

METADATA_PATTERNS = ("*.json", "*.txt", "*.model")  # configs, shard indexes and tokenizers
_LOGIN_ADVICE = (
    "accept its licence on its Hugging Face page, and log in on every node with `hf auth login` or by setting HF_TOKEN"
)


@cache
def _download_cached_snapshot(name: str, patterns: tuple[str, ...]) -> Path:
    """Download the files that match `patterns` from the hub, once per process, and return the snapshot directory.

    `name` is `repository` or `repository@revision`.
    """
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))


def _fetch_checksums(repository: str, commit: str) -> dict[str, str | None]:
    """Map the path of every file of the hub `repository` at `commit` to its SHA-256, or to None if it is not in LFS."""
    from huggingface_hub import list_repo_tree
    from huggingface_hub.hf_api import RepoFile

    entries = list_repo_tree(repository, revision=commit, recursive=True)
    return {entry.path: entry.lfs.sha256 if entry.lfs else None for entry in entries if isinstance(entry, RepoFile)}


def _describe_access_error(error: BaseException | None) -> str | None:
    """Return an explanation and a remedy if `error` or one of its causes is the hub's denial of access, else None."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    while error is not None:
        if isinstance(error, GatedRepoError):
            return f"the repository is gated, so {_LOGIN_ADVICE}"
        status_code = getattr(error.response, "status_code", None) if isinstance(error, HfHubHTTPError) else None
        if status_code in (401, 403):  # The hub also returns 401 for a repository that does not exist.
            return (
                f"access was denied with HTTP status {status_code}. Check the name. "
                f"If the repository is gated or private, {_LOGIN_ADVICE}"
            )
        error = error.__cause__
    return None


@contextmanager
def wrap_load_errors(problem: str, advice: str = "") -> Iterator[None]:
    """Convert any exception from the block to an `InputError`. An `InputError` propagates unchanged.

    Hugging Face libraries propagate the exceptions of their HTTP clients and file parsers, so no narrower type can be
    caught. If the hub denied access, the message says how to log in.

    Args:
        problem: The start of the message, which names the config key and the failed operation.
        advice: Text to append after the first line of the original error.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if access_error := _describe_access_error(error):
            raise InputError(f"{problem}: {access_error}") from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{problem}: {cause}{advice}") from None


class ModelRepository:
    """A model's files, in a local directory or at one commit on the hub.

    Args:
        name: A directory, or the hub's `name` or `name@revision`.
        key: The config key to name in errors.
        patterns: The files to download immediately. They must include the shard indexes of the models to be selected.

    Attributes:
        is_local: Whether `name` is a directory.
        directory: That directory, or the local snapshot, whose name is the commit hash.
    """

    def __init__(self, name: str, key: str, patterns: Sequence[str]) -> None:
        self.name = name
        self.key = key
        self.is_local = Path(name).is_dir()
        self.directory = Path(name) if self.is_local else self._download_snapshot(name, patterns)
        self._listing_error: Exception | None = None

    def download_files(self, patterns: Sequence[str]) -> None:
        """Download the files that match the glob `patterns` to `directory`, from the same commit.

        Nothing is done for a local directory. A failed download raises InputError.
        """
        if self.is_local:
            return
        names = [name for name in self._checksums if _matches_any_pattern(name, patterns)]
        # A redundant download is skipped because it would print a progress bar.
        if not names or not all((self.directory / name).is_file() for name in names):
            self._download_snapshot(pin_revision(self.name, self.directory), patterns)

    def list_files(self, component: str = "") -> set[str]:
        """Return the names of the files in the subdirectory `component`, downloaded or not.

        If the hub's file listing is unavailable, only the downloaded files are returned.
        """
        if not self._checksums:
            return _list_directory(self.directory / component)
        return {path.name for path in map(PurePosixPath, self._checksums) if path.parent == PurePosixPath(component)}

    def select_weights(self, component: str, library: Library) -> WeightFiles:
        """Select one format of the model in the subdirectory `component`, without downloading it.

        `component` is "" for the top level. `select_weight_files` defines the order of preference.

        Raises:
            InputError: No format is complete.
        """
        problem = f"{self.key}: cannot load a model from {PurePosixPath(self.name, component)}"
        with wrap_load_errors(f"{problem}, whose shard index is invalid"):
            weights = select_weight_files(self.directory / component, self.list_files(component), library)
        if weights is not None:
            return weights
        if self._listing_error:
            with wrap_load_errors(
                f"{problem}: its weights are not cached, and the Hugging Face hub did not list its files"
            ):
                raise self._listing_error
        raise InputError(f"{problem}: it has no weights. Expected {describe_weight_formats(library)}")

    def fetch_weights(self, component: str, library: Library) -> WeightFiles:
        """Select, download and validate the weights of the model in the subdirectory `component`."""
        weights = self.select_weights(component, library)
        self.download_files([glob.escape(path.relative_to(self.directory).as_posix()) for path in weights.paths])
        self.validate_weights(weights)
        return weights

    def validate_weights(self, weights: WeightFiles) -> set[str]:
        """Return the dtypes in the downloaded `weights`, by their safetensors names, such as "F16".

        Raises:
            InputError: If a file is missing or damaged, or is a pickle of objects other than tensors.
        """
        dtypes = set()
        for path in weights.paths:
            component = path.parent.relative_to(self.directory)
            with wrap_load_errors(
                f"{self.key}: cannot load a model from {PurePosixPath(self.name, component)}: {path.name}"
            ):
                cache_key = compute_hash(get_file_stamp(path))
                dtypes.update(get_or_compute("dtypes", cache_key, partial(read_stored_dtypes, path)))
        return dtypes

    def _download_snapshot(self, name: str, patterns: Sequence[str]) -> Path:
        """Download the files of the hub repository `name` that match `patterns`, and return the snapshot directory.

        Raises:
            InputError: If the download fails.
        """
        with wrap_load_errors(
            f"{self.key}: {self.name} is not a directory, and its download from the Hugging Face hub failed"
        ):
            return _download_cached_snapshot(name, tuple(patterns))

    @cached_property
    def _checksums(self) -> dict[str, str | None]:
        """The SHA-256 of each file of the hub repository, by relative path, with None for a file that is not in LFS.

        It is empty for a local directory, and if the listing is neither cached nor reachable, which sets
        `_listing_error`. The first access adds the safetensors files to `get_remote_checksums()`.
        """
        if self.is_local:
            return {}
        repository = self.name.partition("@")[0]
        commit = self.directory.name
        try:
            checksums = get_or_compute(
                "listings", compute_hash(repository, commit), partial(_fetch_checksums, repository, commit)
            )
        except Exception as error:  # Its type depends on the version of huggingface_hub and on its HTTP client.
            self._listing_error = error
            return {}
        for name, checksum in checksums.items():
            if checksum and name.endswith(".safetensors"):
                get_remote_checksums()[self.directory / name] = checksum
        return checksums


def _matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _list_directory(directory: Path) -> set[str]:
    """Return the names of the files directly in `directory`, or an empty set if it does not exist."""
    return {path.name for path in directory.glob("*") if path.is_file()}


def fetch_model_directory(name: str, key: str) -> Path:
    """Return the local directory of a transformers model, downloading one format of its weights if necessary.

    Args:
        name: A directory, or the hub's `name` or `name@revision`.
        key: The config key to name in errors.

    Returns:
        The directory `name`, or the snapshot directory, whose name is the commit hash.
    """
    repository = ModelRepository(name, key, METADATA_PATTERNS)
    repository.fetch_weights("", "transformers")
    return repository.directory


def pin_revision(name: str, directory: Path) -> str:
    """Return `repository@commit` for the snapshot in `directory`, so that every node loads the same files.

    If `name` is a local directory, it is returned unchanged.
    """
    return name if Path(name).is_dir() else f"{name.partition('@')[0]}@{directory.name}"


def compute_model_digest(directory: Path, weights: WeightFiles | None = None) -> str:
    """Return a digest of the metadata and safetensors files under `directory`, and of the weights that are loaded.

    It includes the hub's safetensors files that were not downloaded, so it equals the digest of a full download.

    Args:
        directory: A local directory, or one that a `ModelRepository` has downloaded weights to.
        weights: The weights that are loaded. By default, those of a transformers model in `directory`.
    """
    weights = weights or _select_transformer_weights(directory)
    paths: set[Path] = set()
    for pattern in (*METADATA_PATTERNS, "*.safetensors"):
        paths.update(directory.rglob(pattern))
    paths.update(path for path in list(get_remote_checksums()) if path.is_relative_to(directory))
    paths.update(weights.paths if weights else ())
    return compute_files_digest(sorted(paths))


def _select_transformer_weights(directory: Path) -> WeightFiles | None:
    """Return the weight files that are loaded for the transformers model in `directory`, or None if it has none."""
    return select_weight_files(directory, _list_directory(directory), "transformers")
