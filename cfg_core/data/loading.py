"""Resolution of `data.source` to a reader, and loading of its decoded dataset through the cache."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from stat import S_ISREG

from cfg_core.data.config import MAX_IMAGE_SIDE, DataConfig
from cfg_core.data.dataset import DataInfo, Dataset, is_dataset_cached
from cfg_core.data.images import is_image
from cfg_core.data.ingest import ingest_empty_dataset, ingest_source
from cfg_core.data.live import LiveData, remove_scratch_paths
from cfg_core.data.source import Source, escape_invalid_utf8, iter_data_file_names, iter_data_files, list_files
from cfg_core.data.sources.arrays import ArraySource
from cfg_core.data.sources.dataset_json import DATASET_JSON
from cfg_core.data.sources.directories import UNSUPPORTED_FORMAT_HINT, ImageDirectorySource
from cfg_core.data.sources.idx import IdxSource, is_idx
from cfg_core.data.sources.metadata import METADATA_NAMES
from cfg_core.data.sources.parquet import ParquetImageSource, has_image_column, is_parquet
from cfg_core.data.sources.table import TABLE_SUFFIXES, TableSource
from cfg_core.data.statistics import has_only_statistics, has_statistics
from cfg_core.errors import InputError
from cfg_core.registry import DATASETS
from cfg_core.user_code.live import get_live_object, is_live_reference
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_cache_directory
from cfg_core.utils.hashing import compute_content_hash
from cfg_core.utils.hub import wrap_load_errors
from cfg_core.utils.paths import expand_user
from cfg_core.utils.progress import report_stage

HUB_PREFIX = "hf://"
_BENCHMARK_IMAGE_SIDE = 256  # The side, in pixels, at which published models are usually scored.
_DECODER_VERSION = 5  # Increment this whenever the same files would decode to different samples.
_FINGERPRINT_DIGIT_COUNT = 32
_AREA_RESIZE_NOTE = (
    "The images are resized with data.resize=area, which remains in effect for a study that has stored results with "
    "it. It blurs more than ADM's filter, which published scores use. Set data.resize=adm to switch. That changes the "
    "data, so the study is recomputed."
)


class _IngestRecord(BaseConfig):
    """The cached result of decoding a source: the key of its dataset, and the attributes that decoding set on it."""

    key: str
    skipped: list[str]
    notes: list[str]
    is_resampled: bool
    linked_files: list[str]  # The files that the source's cells name, which its fingerprint does not cover.
    linked_files_fingerprint: str


def load_dataset(config: DataConfig, for_training: bool = True, keeps_size: bool = False) -> tuple[Dataset, list[str]]:
    """Load the dataset at `config.source`, and decode it first if it is not cached.

    A built-in or hub dataset is downloaded if necessary. Unless `for_training`, an .npz file that has only reference
    statistics (`mu` and `sigma`) gives a dataset without samples.

    Args:
        config: The `data` section of the study.
        for_training: Whether a model is trained on the data. If so, conditions are required and captions are embedded.
        keeps_size: Whether images keep a side of up to 256 pixels, instead of 64, if `data.size` is not set.

    Returns:
        The dataset, and a description of each file, column or split of the source that was skipped.

    Raises:
        InputError: If the source is missing, unreadable or invalid.
    """
    if not for_training and has_only_statistics(config.source):
        side = config.size or _BENCHMARK_IMAGE_SIDE
        key = ingest_empty_dataset((config.channels or 3, side, side), is_size_explicit=bool(config.size))
        return Dataset(key), []

    if is_live_reference(config.source):
        record = _ingest_live_data(config, for_training, keeps_size)
    else:
        record = _ingest_files(config, for_training, keeps_size)

    dataset = Dataset(record.key)
    dataset.notes = list(record.notes)
    dataset.is_resampled = record.is_resampled
    if record.is_resampled and config.resize == "area":
        dataset.notes.append(_AREA_RESIZE_NOTE)
    # The encoder's directory may have moved since the captions were embedded.
    dataset.info = _replace_text_encoder(dataset.info, config.text_encoder)
    return dataset, record.skipped


def _configure_source(source: Source, for_training: bool, keeps_size: bool) -> None:
    """Apply the arguments of `load_dataset` to `source`."""
    source.for_training = for_training
    if keeps_size:
        source.max_image_side = _BENCHMARK_IMAGE_SIDE


def _ingest_files(config: DataConfig, for_training: bool, keeps_size: bool) -> _IngestRecord:
    """Decode the files at `config.source`, unless they are cached. The arguments are those of `load_dataset`."""
    with wrap_permission_errors(), report_stage("loading the data"):
        source = find_source(config)
        _configure_source(source, for_training, keeps_size)
        if not for_training and config.resize == "adm" and has_statistics(config.source):
            # The file's statistics were computed from its images at their original size.
            source.max_image_side = MAX_IMAGE_SIDE
        return _ingest_unless_cached(source)


def _ingest_live_data(config: DataConfig, for_training: bool, keeps_size: bool) -> _IngestRecord:
    """Decode the live data of `config.source`, once for each set of the arguments of `load_dataset`."""
    data: LiveData = get_live_object(config.source, "data.source")
    options = (config.model_dump_json(), for_training, keeps_size)
    if options not in data.records or not is_dataset_cached(data.records[options].key):
        with report_stage("loading the data"), data.open_source(config) as source:
            _configure_source(source, for_training, keeps_size)
            record = _ingest(source)
        messages = {name: list(map(remove_scratch_paths, getattr(record, name))) for name in ("skipped", "notes")}
        data.records[options] = record.model_copy(update=messages)
    return data.records[options]


def _replace_text_encoder(info: DataInfo, text_encoder: str) -> DataInfo:
    """Return `info` with `text_encoder` wherever it, or one of its conditions, has embedded captions."""
    conditions = tuple(
        condition.model_copy(update={"data": _replace_text_encoder(condition.data, text_encoder)})
        for condition in info.conditions
    )
    return info.model_copy(update={"text_encoder": info.text_encoder and text_encoder, "conditions": conditions})


def find_source(config: DataConfig) -> Source:
    """Return the reader for `config.source`. A built-in or hub dataset is downloaded if it is not cached.

    Raises:
        InputError: If the source does not exist, cannot be downloaded, or has an unsupported format.
    """
    name = config.source
    if name in DATASETS:
        return DATASETS[name](config)

    path = _download_hub_dataset(name) if name.startswith(HUB_PREFIX) else expand_user(name).absolute()
    if not path.exists():
        raise InputError(
            f"data.source: {name} does not exist. Set it to a path, {HUB_PREFIX}owner/name, or one of {DATASETS}."
        )
    reader = _detect_directory_reader(path, config) if path.is_dir() else _detect_file_reader(path, config)
    return reader(path, config)


def _detect_directory_reader(directory: Path, config: DataConfig) -> type[Source]:
    """Return the source class for the files in `directory`: IDX, Parquet images, Parquet tables, or else images."""
    if any(map(is_idx, list_files(directory))):
        return IdxSource
    parquet_paths = [directory / name for name in iter_data_file_names(directory) if is_parquet(name)]
    if any(has_image_column(path, config) for path in parquet_paths):
        return ParquetImageSource
    if parquet_paths and not any(map(is_image, iter_data_files(directory))):
        return TableSource
    return ImageDirectorySource


def _detect_file_reader(path: Path, config: DataConfig) -> type[Source]:
    """Return the source class for the file `path`, from its name and, for Parquet, its columns.

    Raises:
        InputError: If it is a label file or has an unsupported format.
    """
    suffix = path.suffix.lower()
    if is_idx(path):
        return IdxSource
    if suffix in (".npz", ".npy"):
        return ArraySource
    if suffix == ".parquet" and has_image_column(path, config):
        return ParquetImageSource
    if path.name.lower() in (*METADATA_NAMES, DATASET_JSON):
        raise InputError(f"data.source: {config.source} is a label file. Set data.source to its directory.")
    if suffix in TABLE_SUFFIXES:
        return TableSource
    raise InputError(
        f"data.source: {config.source} is neither a directory nor an .npz, .csv, .parquet or IDX file. "
        f"{UNSUPPORTED_FORMAT_HINT}"
    )


def _download_hub_dataset(name: str) -> Path:
    """Download `hf://owner/name[/subpath]` from the Hugging Face hub, and return its local path."""
    from huggingface_hub import snapshot_download

    parts = name.removeprefix(HUB_PREFIX).removeprefix("datasets/").split("/")
    repository = "/".join(parts[:2])
    subpath = "/".join(parts[2:])
    remedy = "\nRun the command again to resume an interrupted download."
    with wrap_load_errors(f"data.source: cannot download {repository} from the Hugging Face hub", remedy):
        directory = snapshot_download(repository, repo_type="dataset", allow_patterns=f"{subpath}*")
    return Path(directory) / subpath


def compute_source_fingerprint(source: Source) -> str:
    """Return a digest of the decoding options and of each file's path, size and timestamps. No file is read.

    The digest includes the ctime, because a program can restore the mtime of a file that it has changed.
    """
    return compute_content_hash(_iter_fingerprint_chunks(source), _FINGERPRINT_DIGIT_COUNT)


def _iter_fingerprint_chunks(source: Source) -> Iterator[bytes]:
    """Yield as bytes the decoder version and options, then the path, size and timestamps of each input file.

    The files of a local `data.text_encoder` directory count as inputs.
    """
    decoding_config = source.config.model_dump(exclude={"flips", "prompts"})
    decoding_options = json.dumps([decoding_config, source.for_training, source.max_image_side])
    yield f"{_DECODER_VERSION}{decoding_options}".encode()

    encoder_directory = Path(source.config.text_encoder)
    encoder_paths = iter_data_files(encoder_directory) if encoder_directory.is_dir() else ()
    yield from _iter_file_states(chain(source.get_input_paths(), encoder_paths))


def _iter_file_states(paths: Iterable[Path]) -> Iterator[bytes]:
    """Yield as bytes each of `paths`, with its size and timestamps if it is a file."""
    for path in paths:
        yield repr((str(path), _get_file_state(path))).encode()


def _get_file_state(path: Path) -> tuple[int, int, int] | None:
    """Return the size, the mtime and the ctime of the file at `path`, or None if it is not a file."""
    try:
        stat = path.stat()
    except PermissionError:
        raise
    except (OSError, ValueError):
        return None
    # A directory's timestamps also change when generated files are written into it.
    return (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if S_ISREG(stat.st_mode) else None


def _ingest_unless_cached(source: Source) -> _IngestRecord:
    """Return the dataset key and the messages from decoding `source`, which are cached by its fingerprint.

    If that record or its dataset is missing or damaged, the source is decoded and both are written to the cache.
    """
    record_path = get_cache_directory("sources") / f"{compute_source_fingerprint(source)}.json"
    with suppress(FileNotFoundError, ValueError):
        record = _IngestRecord.model_validate_json(record_path.read_bytes())
        linked_files_fingerprint = compute_content_hash(_iter_file_states(map(Path, record.linked_files)))
        if linked_files_fingerprint == record.linked_files_fingerprint and is_dataset_cached(record.key):
            return record

    record = _ingest(source)
    # The write need not be atomic, because a truncated record fails validation and is rebuilt.
    record_path.write_text(record.model_dump_json(), "utf-8")
    return record


def _ingest(source: Source) -> _IngestRecord:
    """Decode `source` into the cache, and return the dataset's key and the messages from decoding."""
    key = ingest_source(source)
    return _IngestRecord(
        key=key,
        skipped=source.skipped,
        notes=source.notes,
        is_resampled=source.is_resampled,
        linked_files=[escape_invalid_utf8(str(path)) for path in source.linked_files],
        linked_files_fingerprint=compute_content_hash(_iter_file_states(source.linked_files)),
    )


@contextmanager
def wrap_permission_errors() -> Iterator[None]:
    """Convert a PermissionError within the block to an InputError that names `data.source` and the file."""
    try:
        yield
    except PermissionError as error:
        raise InputError(
            f"data.source: no permission for {error.filename}. Grant access to it, or move it out of the data."
        ) from None


def find_scoring_source(name: str, config: DataConfig) -> Source:
    """Return a reader for samples to score, which need no labels and keep their size unless `data.size` is set.

    The reader yields only the training split, or the only split. Images larger than `MAX_IMAGE_SIDE` are reduced.

    Args:
        name: A path or a dataset name, which replaces `config.source`. An existing path takes precedence.
        config: The decoding options.
    """
    path = expand_user(name).absolute()
    source = find_source(config.model_copy(update={"source": str(path) if path.exists() else name}))
    source.for_training = False
    source.for_scoring = True
    source.max_image_side = MAX_IMAGE_SIDE
    return source


def drop_unneeded_range(config: DataConfig) -> DataConfig:
    """Return `config` with `data.range` unset, unless its source has pixels whose range cannot be inferred.

    This may read the source's pixels. If the source has only reference statistics, `config` is returned unchanged.
    """
    if config.range is None or has_only_statistics(config.source):
        return config
    if is_live_reference(config.source):
        with get_live_object(config.source, "data.source").open_source(config) as source:
            source.for_training = False
            histogram = source.get_pixel_histogram()
    else:
        histogram = find_scoring_source(config.source, config).get_pixel_histogram()
    if histogram and histogram.infer_standard_range() is None:
        return config
    return config.model_copy(update={"range": None})
