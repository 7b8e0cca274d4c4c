"""Decoding of image conditions from files, encoded bytes and arrays, and their derivation from the samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfg_core.data.config import ConditionConfig
from cfg_core.data.dataset import iter_chunks
from cfg_core.data.images import EncodedImageSource, ImageEntry
from cfg_core.data.pixel_ranges import PixelHistogram
from cfg_core.data.resizing import conform_images
from cfg_core.data.source import RowLocation, Source
from cfg_core.data.sources.array_types import get_non_image_evidence, to_channels_first
from cfg_core.data.sources.arrays import iter_converted_images
from cfg_core.errors import InputError
from cfg_core.utils.hashing import compute_integer_hash

# The (C, H, W) of a condition's images, and the content hash of each, indexed by the row of its sample.
WrittenImages = tuple[tuple[int, ...], pd.Series]


@dataclass(frozen=True, slots=True)
class SpooledCell:
    """The location of a cell in a spool file.

    Attributes:
        start: The offset of its first byte.
        end: The offset after its last byte.
        layout: The dtype and the shape of an array, or None for an encoded image.
    """

    start: int
    end: int
    layout: tuple[np.dtype, tuple[int, ...]] | None


class ConditionImages:
    """The large cells of one column, which are spooled to a file and can then be decoded as images.

    Args:
        source: The source of the samples, which provides the config and receives the notes.
        spool_path: The file to create for the cells.
    """

    def __init__(self, source: Source, spool_path: Path) -> None:
        self._source = source
        self._spool_path = spool_path
        self._byte_count = 0

    def write_cell(self, cell: bytes | np.ndarray) -> SpooledCell | None:
        """Append an encoded image or an array to the spool file, and return its location, or None if it is empty."""
        content = cell if isinstance(cell, bytes) else cell.tobytes()
        if not content:
            return None
        with self._spool_path.open("ab") as file:
            file.write(content)
        start = self._byte_count
        self._byte_count += len(content)
        return SpooledCell(start, self._byte_count, None if isinstance(cell, bytes) else (cell.dtype, cell.shape))

    @cached_property
    def _spooled_bytes(self) -> np.ndarray:
        """The memory-mapped spool file. No cell may be spooled after the first access."""
        return np.asarray(np.memmap(self._spool_path, np.uint8, "r"))

    def read_array(self, cell: Any) -> Any:
        """Return the array that `cell` locates, or `cell` itself if it is not a spooled array."""
        if not isinstance(cell, SpooledCell) or not cell.layout:
            return cell
        dtype, shape = cell.layout
        return self._spooled_bytes[cell.start : cell.end].view(dtype).reshape(shape)

    def read_content(self, cell: Path | SpooledCell) -> Path | bytes:
        """Return the bytes of the spooled `cell`, or `cell` itself if it is a path."""
        return cell if isinstance(cell, Path) else self._spooled_bytes[cell.start : cell.end].tobytes()

    def write_images(
        self,
        config: ConditionConfig,
        cells: Mapping[int, Path | SpooledCell],
        locations: Sequence[RowLocation],
        example: np.ndarray,
        path: Path,
    ) -> WrittenImages:
        """Decode `cells`, which are keyed by row, to uint8 images of one shape, and write them to `path`.

        Args:
            config: The condition.
            cells: The image of each row that has one.
            locations: The description of each row, for errors.
            example: One sample, which has the shape and the dtype of all.
            path: The file to write.

        Raises:
            InputError: If an image is unusable and `data.skip_bad` is not set, or if arrays differ or are not images.
        """
        rows_by_name = {f"{locations[row]}, {config.column_names[0]}": row for row in cells}
        reader = _ConditionImageSource(self, self._source, config, example, cells, rows_by_name)
        layouts = {getattr(cell, "layout", None) for cell in cells.values()}
        if len(layouts) > 1:
            descriptions = sorted(f"{layout[0]} {layout[1]}" if layout else "image files" for layout in layouts)
            raise InputError(
                f"data.conditions: {config.name} has {descriptions[0]} and {descriptions[1]}. "
                "Save it with one shape and dtype for all samples."
            )

        layout = layouts.pop()
        if layout:
            arrays = self._spooled_bytes.view(layout[0]).reshape(-1, *layout[1])
            images = zip(cells, _iter_array_images(arrays, config, reader), strict=True)
            written_images = _write_images(config, images, path)
        else:
            decoded_entries = reader.iter_decoded_entries()
            written_images = _write_images(
                config, ((rows_by_name[entry.name], image) for entry, image in decoded_entries), path
            )

        self._source.is_resampled |= reader.is_resampled
        for note in reader.notes:
            self._source.add_note(f"{config.name}: {note}")
        for description in reader.skipped:
            self._source.skip_part(description)
        return written_images


class _ConditionImageSource(EncodedImageSource):
    """The images of one condition, which are scaled by the same factor as the samples."""

    config_key = "data.conditions"

    def __init__(
        self,
        images: ConditionImages,
        source: Source,
        condition: ConditionConfig,
        example: np.ndarray,
        cells: Mapping[int, Path | SpooledCell],
        rows_by_name: Mapping[str, int],
    ) -> None:
        options = {"channels": None, "range": condition.range or source.config.range}
        super().__init__(source.path, source.config.model_copy(update=options))
        self.for_training = False
        self.max_image_side = source.max_image_side
        self._images = images
        self._cells = cells
        self._rows_by_name = rows_by_name
        self._sample_size = example.shape[1:]
        self._original_sample_side = source.original_image_side

    def iter_entries(self) -> Iterator[ImageEntry]:
        """Yield the encoded image of each row."""
        for name, row in self._rows_by_name.items():
            yield ImageEntry(name, self._images.read_content(self._cells[row]), split="")

    def infer_image_shape(self, size_counts: Mapping[tuple[int, int], int], channel_count: int) -> tuple[int, int, int]:
        """Return the samples' final size, reduced by the ratio of the images' original side to that of the samples.

        If the samples are not images, the shape is inferred as for any source.
        """
        shape = super().infer_image_shape(size_counts, channel_count)
        if not self._original_sample_side:
            return shape
        ratio = min(1, self.original_image_side / self._original_sample_side)
        height, width = (max(1, round(side * ratio)) for side in self._sample_size)
        return channel_count, height, width


def _iter_array_images(arrays: np.ndarray, config: ConditionConfig, reader: Source) -> Iterator[np.ndarray]:
    """Iterate over `arrays`, of shape (N, H, W), (N, C, H, W) or (N, H, W, C), as uint8 images in the final shape.

    Raises:
        InputError: If the channel axis or the pixel range is ambiguous, or the arrays do not resemble images.
    """
    prefix = f"data.conditions: {config.name}, of shape {arrays.shape},"
    vector_remedy = f"To read it as numbers, write {config.format_with('kind', 'vector')}."
    channels_last = reader.config.channels_last if to_channels_first(arrays, None) is None else None
    images = to_channels_first(arrays, channels_last)
    if arrays.ndim > 4 or images is None:
        raise InputError(
            f"{prefix} is not (N, H, W), (N, C, H, W) or (N, H, W, C) with an evident channel axis. "
            f"Set data.channels_last to true or false. {vector_remedy}"
        )
    if not all(np.isfinite(chunk).all() for chunk in iter_chunks(arrays)):
        raise InputError(f"{prefix} contains NaN or infinity. Correct or remove those samples.")

    histogram = PixelHistogram(arrays.dtype, iter_chunks(arrays))
    pixel_range = reader.config.range or histogram.infer_range()
    if not pixel_range or not histogram.is_within_range(*pixel_range):
        raise InputError(
            f"{prefix} has values from {histogram.min_value:g} to {histogram.max_value:g}. To read it as images, give "
            f"the values of black and white, as in {config.format_with('range', '[-1, 1]')}. {vector_remedy}"
        )
    evidence = get_non_image_evidence(arrays, pixel_range, channels_last)
    if evidence and not config.declared_kind:
        raise InputError(
            f"{prefix} may not be images: {evidence}. To read it as images, write "
            f"{config.format_with('kind', 'image')}. {vector_remedy}"
        )
    reader.add_note(histogram.describe_range("The pixels", pixel_range))
    return iter_converted_images(images, reader, pixel_range)


def write_downsampled_images(
    config: ConditionConfig, samples_path: Path, example: np.ndarray, path: Path
) -> WrittenImages:
    """Write to `path` the mean of each square block of `config.downsample` pixels of the samples in `samples_path`.

    Raises:
        InputError: If the samples, of which `example` is one, are not images whose sides the factor divides.
    """
    factor = config.downsample or 1
    prefix = f"data.conditions: {config.name} has downsample={factor}, but the samples"
    if example.dtype != np.uint8:
        raise InputError(f"{prefix} are values of shape {example.shape}, not images. Remove that condition.")
    channel_count, height, width = example.shape
    if height % factor or width % factor:
        raise InputError(
            f"{prefix} have {height}×{width} pixels. Choose a factor that divides both sides, or set data.size."
        )

    samples = np.memmap(samples_path, np.uint8, "r").reshape(-1, *example.shape)
    shape = (channel_count, height // factor, width // factor)
    batches = (conform_images(chunk, shape, "area") for chunk in iter_chunks(samples))
    return _write_images(config, enumerate(chain.from_iterable(batches)), path)


def _write_images(config: ConditionConfig, images: Iterable[tuple[int, np.ndarray]], path: Path) -> WrittenImages:
    """Write each (row, image) of `images` at that row of the file `path`. Raise InputError if all are equal."""
    hashes = {}
    shape: tuple[int, ...] = ()
    with path.open("wb") as file:
        for row, image in images:
            content = image.tobytes()
            file.seek(row * len(content))
            file.write(content)
            hashes[row] = compute_integer_hash(content)
            shape = image.shape
    if len(set(hashes.values())) < 2:
        raise InputError(
            f"data.conditions: {config.name} is the same image for every sample. Remove it, or correct its range."
        )
    return shape, pd.Series(hashes)
