"""The output path and file formats of the `sample` command."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.reporting.sample_images import (
    LINE_PLOT_SIZE,
    render_grid,
    render_scatter_plot,
    to_pil_image,
    upscale_image,
)
from cfg_core.utils.tables import to_csv

_FILE_SUFFIXES = (".png", ".npz", ".csv")
_MAX_GRID_PIXELS = 10**8
_MAX_GRID_COLUMN_COUNT = 32
_UPSCALED_GRID_WIDTH_PIXELS = 640
_MAX_DIRECTORY_NAME_LENGTH = 60
_UNSAFE_FILE_NAME_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]')


class ConditionGroups(NamedTuple):
    """The G conditions to sample. Each receives the same number of consecutive samples.

    Attributes:
        names: The class name, prompt or formatted vector of each condition.
        labels: The integer label of each condition.
        values: The vector conditions, or the text of each of `data.conditions`, (G, K). None for classes and prompts.
    """

    names: Sequence[str]
    labels: Sequence[int]
    values: np.ndarray | None = None


def resolve_output_path(path: Path | None, force: bool, data: DataInfo, sample_count: int) -> Path:
    """Validate the output path, or choose a default.

    Args:
        path: The value of `--out`. If None, an unused file name in the working directory is chosen.
        force: Whether an existing file may be overwritten.
        data: The description of the samples.
        sample_count: The total number of samples.

    Returns:
        The path of a .png, .npz or .csv file, or of a directory if it has no suffix.

    Raises:
        InputError: If the format cannot represent the samples, or if existing data would be overwritten.
    """
    if path is None:
        path = _find_unused_path(data)
    _validate_format(path, data, sample_count)

    if not path.suffix:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(
                f"--out: {path} exists and is not an empty directory. Choose another path, because --force "
                "replaces only a file."
            )
    elif path.is_dir():
        raise InputError(f"--out: {path} is a directory, but its suffix denotes a file. Choose another path.")
    elif path.exists() and not force:
        raise InputError(f"--out: {path} already exists. Choose another path, or add --force to replace it.")
    return path


def _find_unused_path(data: DataInfo) -> Path:
    """Return the first of samples.EXT, samples-2.EXT, ... that does not exist in the working directory.

    EXT is png if `data` describes images, csv if it has table columns, and otherwise npz.
    """
    if data.is_images:
        suffix = ".png"
    elif data.columns:
        suffix = ".csv"
    else:
        suffix = ".npz"

    stems = ("samples" if number == 1 else f"samples-{number}" for number in count(1))
    paths = (Path(stem + suffix) for stem in stems)
    return next(path for path in paths if not path.exists())


def _validate_format(path: Path, data: DataInfo, sample_count: int) -> None:
    """Raise an InputError if the format that the suffix of `path` selects cannot hold these samples.

    A .png grid has a pixel limit, a .csv file requires vectors, and a directory (no suffix) requires greyscale or RGB
    images. An .npz file holds any samples, and other suffixes are rejected.
    """
    suffix = path.suffix.lower()
    tile_size = LINE_PLOT_SIZE if len(data.shape) == 2 else data.shape[1:]
    if suffix == ".png" and sample_count * math.prod(tile_size) > _MAX_GRID_PIXELS:
        raise InputError(
            f"--out: a grid of {sample_count:,} samples in {path} would exceed {_MAX_GRID_PIXELS:,} pixels. "
            "Write an .npz file or a directory, or reduce --count."
        )
    if suffix == ".csv" and len(data.shape) > 1:
        raise InputError(
            f"--out: {path} requires vector samples, but these have shape {data.shape}. Write a .png or .npz file."
        )

    is_image_directory = not suffix and data.is_images and data.shape[0] in (1, 3)
    if suffix not in _FILE_SUFFIXES and not is_image_directory:
        raise InputError(
            f"--out: {path} is not a supported output for these samples. Pass a .png or .npz file, a .csv file for "
            "vectors, or a directory without a suffix for greyscale or RGB images."
        )


def write_samples(
    path: Path, batches: Iterator[np.ndarray], data: DataInfo, groups: ConditionGroups, samples_per_condition: int
) -> None:
    """Write samples in the format that the suffix of `path` selects.

    An .npz file has the samples as `x` and their conditions as `y`. A .csv file has a row for each sample, with its
    condition. A .png file is a grid, or a scatter plot of vectors. A directory gets a PNG file for each sample.

    Args:
        path: A path from `resolve_output_path`.
        batches: Batches of decoded samples (B, ...), ordered by condition.
        data: The description of the samples, for the column names of a .csv file.
        groups: The conditions.
        samples_per_condition: The number of samples for each condition.
    """
    suffix = path.suffix.lower()
    if not suffix:
        _write_image_directory(path, batches, groups, samples_per_condition)
        return

    samples = np.concatenate(list(batches))
    conditions = np.repeat(groups.names if groups.values is None else groups.values, samples_per_condition, 0)
    if suffix == ".npz":
        with path.open("wb") as file:
            np.savez(file, x=data.to_source_layout(torch.from_numpy(samples)).numpy(), y=conditions)
    elif suffix == ".csv":
        sample_columns = data.columns or [f"x_{index}" for index in range(samples.shape[1])]
        single_columns = data.condition_names or [data.label_column or "label"]
        condition_columns = [condition.name for condition in data.conditions] or single_columns
        tables = [pd.DataFrame(samples, columns=sample_columns), pd.DataFrame(conditions, columns=condition_columns)]
        path.write_text(to_csv(pd.concat(tables, axis=1)), "utf-8")
    elif samples.ndim > 2:
        grid = render_grid(samples, min(samples_per_condition, _MAX_GRID_COLUMN_COUNT), reference=samples)
        upscale_image(grid, _UPSCALED_GRID_WIDTH_PIXELS).save(path, "PNG")
    else:
        group_indices = np.arange(len(samples)) // samples_per_condition
        render_scatter_plot(samples, group_indices, reference=samples).save(path, "PNG")


def _write_image_directory(
    directory: Path, batches: Iterator[np.ndarray], groups: ConditionGroups, samples_per_condition: int
) -> None:
    """Write one PNG file for each sample, in a subdirectory that is named after its condition."""
    for index, pixels in enumerate(chain.from_iterable(batches)):
        name = _UNSAFE_FILE_NAME_CHARACTERS.sub("_", groups.names[index // samples_per_condition])
        subdirectory = directory / (name.strip(". ")[:_MAX_DIRECTORY_NAME_LENGTH] or "_")
        subdirectory.mkdir(parents=True, exist_ok=True)
        to_pil_image(pixels).save(subdirectory / f"{index:06}.png")


def write_adm_npz(path: Path, batches: Iterator[Tensor], labels: np.ndarray) -> None:
    """Write the .npz layout of ADM's evaluator: `arr_0` has uint8 images (N, H, W, 3), and `arr_1` has `labels` (N,).

    The `batches` are uint8 (B, C, H, W). A greyscale channel is repeated three times.
    """
    images = torch.cat([batch.expand(-1, 3, -1, -1).permute(0, 2, 3, 1) for batch in batches])
    with path.open("wb") as file:
        np.savez(file, images.numpy(), labels)
