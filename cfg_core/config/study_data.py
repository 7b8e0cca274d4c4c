"""Loading of a study's data set, consistently with the study's output directory and its stored runs."""

import os
from pathlib import Path

from cfg_core.config.loading import STUDY_FILE, load_stored_values
from cfg_core.config.schema import StudyConfig
from cfg_core.data.dataset import Dataset
from cfg_core.data.generated_files import exclude_output_directory, is_output_directory
from cfg_core.data.images import is_image
from cfg_core.data.loading import drop_unneeded_range, load_dataset, wrap_permission_errors
from cfg_core.data.source import iter_data_files
from cfg_core.errors import InputError
from cfg_core.storage.output_directory import contains_study_files, read_all_manifests
from cfg_core.storage.store import Store
from cfg_core.storage.stored_config import StoredDataConfig


def open_study_data(config: StudyConfig, keeps_size: bool) -> tuple[StudyConfig, Dataset, list[str]]:
    """Load `config.data`, without the study's output directory and with the resize method of its stored runs.

    Unless `data.resize` is given, a study whose stored runs resized the same data with "area" continues to do so.
    A run that recorded no `data.resize` used "area".

    Args:
        config: The config, with `out` resolved.
        keeps_size: Whether images keep a side of up to 256 pixels if `data.size` is not set.

    Returns:
        The config with the `data.resize` that was used, the data set, and a description of each part of the source
        that was skipped.

    Raises:
        InputError: If the data cannot be read, or `out` is a directory of its images.
    """
    store = Store(config.out or "")
    output_directory = None if store.is_remote else Path(store.location)
    if output_directory:
        _validate_output_directory(output_directory, Path(config.data.source))

    with exclude_output_directory(output_directory):
        area_runs = [] if "resize" in config.data.model_fields_set else _find_area_runs(store)
        if area_runs:
            area_config = config.model_copy(update={"data": config.data.model_copy(update={"resize": "area"})})
            dataset, skipped = _load_dataset(area_config, keeps_size)
            if not dataset.is_resampled:
                return config, dataset, skipped
            source = os.path.realpath(config.data.source)
            for run_source, data_key in area_runs:
                if data_key == dataset.info.key or os.path.realpath(run_source) == source:
                    return area_config, dataset, skipped
        return config, *_load_dataset(config, keeps_size)


def _load_dataset(config: StudyConfig, keeps_size: bool) -> tuple[Dataset, list[str]]:
    """Load `config.data`, and return the data set and a description of each skipped part of its source.

    If `keeps_size` is True and `data.size` is not set, images keep a side of up to 256 pixels.
    """
    # With model.samples there are two data sets, and data.range applies only to one whose range cannot be inferred.
    data_config = drop_unneeded_range(config.data) if config.model.samples else config.data
    return load_dataset(data_config, not config.model.is_external, keeps_size)


def _find_area_runs(store: Store) -> list[tuple[str, str | None]]:
    """Return `data.source` and the data key of each stored run whose resize method was "area".

    If there is no manifest, the run is read from study.yaml, and its data key is None.
    """
    runs: list[tuple[StoredDataConfig, str | None]] = [
        (run.study.data, run.data.key) for run in read_all_manifests(store)
    ]
    if not runs and store.is_file(STUDY_FILE) and contains_study_files(store):
        # The manifest is missing. A user may have edited study.yaml, so its values are validated only when it is run.
        values = load_stored_values(store).get("data", {})
        runs = [(StoredDataConfig.model_construct(**({"source": ""} | values)), None)]
    return [(data_config.source, data_key) for data_config, data_key in runs if data_config.resize == "area"]


def _validate_output_directory(output_directory: Path, source: Path) -> None:
    """Raise `InputError` if `output_directory` is inside `source`, has images, and is not yet an output directory.

    An output directory is never read as data, so those images would silently leave the data set.
    """
    if not os.path.isdir(output_directory) or source.resolve() not in output_directory.resolve().parents:  # noqa: PTH112
        return

    with wrap_permission_errors():
        if is_output_directory(output_directory):
            return
        image = next(filter(is_image, iter_data_files(output_directory)), None)
    if image:
        raise InputError(
            f"out={output_directory} is part of data.source={source} and contains images, such as {image.name}. "
            "An output directory is never read as data, so set out to a new or empty directory."
        )
