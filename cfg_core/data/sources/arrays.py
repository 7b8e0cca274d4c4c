"""The reader of .npz and .npy files, and the conversion of image arrays for all array-based sources."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, repeat

import numpy as np

from cfg_core.data.config import MAX_IMAGE_SIDE, MAX_VECTOR_LENGTH
from cfg_core.data.dataset import iter_chunks
from cfg_core.data.pixel_ranges import UINT8_RANGE, PixelHistogram, PixelRange, to_uint8
from cfg_core.data.resizing import conform_images, needs_resampling
from cfg_core.data.source import Caption, ConditionCells, RowLocation, Sample, Source
from cfg_core.data.sources.array_files import ArrayFileSource
from cfg_core.data.sources.array_types import (
    describe_value_shape,
    get_non_image_evidence,
    to_channels_first,
    validate_no_image_options,
)
from cfg_core.errors import InputError

_MAX_AXIS_LENGTH = 8 * MAX_IMAGE_SIDE  # Applies to samples with more than one axis, before any resizing.


def iter_converted_images(
    images: np.ndarray, source: Source, pixel_range: PixelRange = UINT8_RANGE, rows: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Iterate over `images` as uint8 arrays in the dataset's final (C, H, W) shape.

    Args:
        images: Array of shape (N, C, H, W).
        source: Determines the final shape. Its `is_resampled` is updated.
        pixel_range: The values of black and white in `images`.
        rows: The indices of the images to convert. None selects all.
    """
    size = images.shape[2:]
    shape = source.infer_image_shape({size: 1}, images.shape[1])
    source.is_resampled |= needs_resampling(size, shape)

    method = source.config.resize
    batches = (conform_images(to_uint8(chunk, *pixel_range), shape, method) for chunk in iter_chunks(images, rows))
    return chain.from_iterable(batches)


class ArraySource(ArrayFileSource):
    """An .npz or .npy file of images or values."""

    def iter_samples(self) -> Iterator[Sample]:
        """Yield each row of the selected splits as a resized uint8 image or as float32 values, with its condition.

        Raises:
            InputError: If an array is invalid, or if only some samples of a split have a label.
        """
        for split, is_held_out in self._selected_splits:
            array = self._sample_arrays[split.sample_array]
            rows = np.arange(len(array))[split.rows]
            labels = self._validate_label_count(split.labels, len(rows)).tolist()
            if any(labels) and "" in labels:
                raise InputError(
                    f"data.source: y[{rows[labels.index('')]}] in {self.path} is empty or NaN. "
                    "Label that sample, or remove it."
                )

            if self._is_images:
                images = self._to_channels_first(array)
                values = iter_converted_images(images, self, self._resolve_pixel_range(split.sample_array), rows)
            else:
                if self.config.has_channels_last_values:
                    array = np.moveaxis(array, -1, 1)
                values = (array[row].astype(np.float32) for row in rows)
            captions: Iterator[Caption] = repeat("")
            cells: Iterator[ConditionCells | None] = repeat(None)
            if split.condition_arrays and self.config.conditions:
                cells = self._iter_cells(split.condition_arrays, len(array), rows)
            elif split.condition_arrays:
                captions = self._iter_conditions(split.condition_arrays, len(array), rows)
            yield from map(Sample, values, labels, repeat(is_held_out), captions, cells)

    def get_pixel_histogram(self) -> PixelHistogram | None:
        """Return the histogram of the first training array, or None for vectors and with `data.kind=values`."""
        if self.config.kind == "values":
            return None
        return next(iter(self._histograms.values()), None)

    @cached_property
    def _sample_arrays(self) -> dict[str, np.ndarray]:
        """The validated sample arrays of the selected splits, keyed by name. The first is a training array."""
        names = dict.fromkeys(split.sample_array for split, _ in self._selected_splits)
        arrays = {name: self._load_sample_array(name) for name in names}
        shapes = {array.shape[1:] for array in arrays.values()}
        if len(shapes) > 1:
            raise InputError(
                f"data.source: the splits in {self.path} differ in shape: {sorted(shapes)}. Save them with one shape."
            )
        return arrays

    def _load_sample_array(self, name: str) -> np.ndarray:
        """Memory-map the array `name`. Raise InputError unless it is numeric and finite, with 2 to 4 bounded axes."""
        array = self._map_array(name)
        prefix = f"data.source: {name} in {self.path}"
        if array.ndim not in (2, 3, 4) or not array.size or array.dtype.kind not in "biuf":
            raise InputError(
                f"{prefix} must be numeric, with one to three axes for each sample, not {array.dtype} {array.shape}."
            )

        max_length = MAX_VECTOR_LENGTH if array.ndim == 2 else _MAX_AXIS_LENGTH
        if max(array.shape[1:]) > max_length:
            raise InputError(
                f"{prefix} has shape {array.shape}, but the limit on each axis of a sample is {max_length}. "
                "Save smaller samples."
            )
        self._validate_finite("data.source", name, array)
        return array

    def _iter_cells(
        self, array_names: tuple[str, ...], sample_count: int, rows: np.ndarray
    ) -> Iterator[ConditionCells]:
        """Yield each of `rows` of the arrays `array_names`. Raise InputError unless they have `sample_count` rows."""
        arrays = [self._map_array(name) for name in array_names]
        for name, array in zip(array_names, arrays, strict=True):
            if array.shape[:1] != (sample_count,):
                raise InputError(
                    f"data.conditions: {name} in {self.path} has shape {array.shape}, but there are {sample_count:,} "
                    "samples. Save one entry for each sample."
                )

        arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
        for row in rows.tolist():
            yield ConditionCells(RowLocation(self.path, "row", row), tuple(array[row] for array in arrays))

    def _iter_conditions(self, array_names: tuple[str, ...], sample_count: int, rows: np.ndarray) -> Iterator[Caption]:
        """Iterate over the vector condition of each of `rows`, and set `condition_names`.

        A condition concatenates one row of each of `array_names`, which have `sample_count` rows. An (N, K) array y has
        the components y_0, y_1, ...
        """
        arrays = [self._load_condition_array(name, sample_count) for name in array_names]
        component_names = []
        for column, array in zip(self.config.condition_columns, arrays, strict=True):
            if array.shape[1] == 1:
                component_names.append(column)
            else:
                component_names.extend(f"{column}_{index}" for index in range(array.shape[1]))
        self.set_condition_names(component_names)
        return map(tuple, np.hstack(arrays)[rows].astype(np.float32).tolist())

    def _load_condition_array(self, name: str, sample_count: int) -> np.ndarray:
        """Return the array `name` with the shape (sample_count, K).

        Raises:
            InputError: Unless it has one finite number, or one row of finite numbers, for each sample.
        """
        array = self._map_array(name)
        if array.ndim not in (1, 2) or len(array) != sample_count or not array.size or array.dtype.kind not in "biuf":
            raise InputError(
                f"data.condition_columns: {name} in {self.path} must contain a number, or a row of numbers, for each "
                f"of the {sample_count:,} samples, not {array.dtype} {array.shape}."
            )
        self._validate_finite("data.condition_columns", name, array)
        return array.reshape(sample_count, -1)

    def _validate_finite(self, config_key: str, name: str, array: np.ndarray) -> None:
        """Raise InputError for the first row of `array` that is not finite after conversion to float32."""
        finite_masks = []
        with np.errstate(over="ignore"):
            for chunk in iter_chunks(array):
                is_finite = np.isfinite(chunk.astype(np.float32))
                finite_masks.append(is_finite.reshape(len(chunk), -1).all(1))

        invalid_rows = np.flatnonzero(~np.concatenate(finite_masks))
        if len(invalid_rows):
            raise InputError(
                f"{config_key}: {name}[{invalid_rows[0]}] in {self.path} contains NaN or infinity. "
                "Correct that sample, or remove it."
            )

    @cached_property
    def _is_images(self) -> bool:
        """Whether the samples are images rather than float32 values.

        Samples with one axis are values. For others, `data.kind` decides if it is set, and `data.range` implies images.
        Otherwise they are images if the training array resembles pixels, and raise InputError if it does not.
        """
        name, array = next(iter(self._sample_arrays.items()))
        config = self.config
        if array.ndim == 2:
            return False
        if config.kind == "values":
            validate_no_image_options(config)
            self.add_note(describe_value_shape(array.shape[1:], config.has_channels_last_values))
            return False
        if config.kind == "images" or config.range:
            return True

        prefix = f"data.kind: {name} in {self.path}, of shape {array.shape}, could be images or other values"
        values_remedy = (
            "Set data.kind=values to keep them as floats in their original units, as for series and latents."
        )
        histogram = self._histograms[name]
        pixel_range = histogram.infer_range(self._histograms.values())
        if not pixel_range:
            raise InputError(
                f"{prefix}: they range from {histogram.min_value:g} to {histogram.max_value:g}, so the values of black "
                f"and white cannot be inferred. {values_remedy} "
                "Set data.range=[black,white] for images, such as [-1,1], or [0,4095] for 12 bits."
            )
        if evidence := get_non_image_evidence(array, pixel_range, config.channels_last):
            raise InputError(
                f"{prefix}: {evidence}. {values_remedy} Set data.kind=images to read them as 8-bit pixels."
            )
        return True

    def _to_channels_first(self, array: np.ndarray) -> np.ndarray:
        """Return a view of the images `array` as (N, C, H, W). Raise InputError if the channel axis is ambiguous."""
        images = to_channels_first(array, self.config.channels_last)
        if images is None:
            raise InputError(
                f"data.channels_last: x of shape {array.shape} could have its channels first or last. "
                "Set data.channels_last to true or false."
            )
        return images

    @cached_property
    def _histograms(self) -> dict[str, PixelHistogram]:
        """The histogram of each sample array with more than two axes, which could be images, keyed by name."""
        return {
            name: PixelHistogram(array.dtype, iter_chunks(array))
            for name, array in self._sample_arrays.items()
            if array.ndim > 2
        }

    def _resolve_pixel_range(self, name: str) -> PixelRange:
        """Return the (black, white) of the array `name`, from `data.range` or inferred, and state it in a note."""
        histogram = self._histograms[name]
        pixel_range = histogram.resolve_range(self.config.range, f"{name} in {self.path}", self._histograms.values())
        subject = f"The pixels of {name}" if len(self._histograms) > 1 else "The pixels"
        self.add_note(histogram.describe_range(subject, pixel_range))
        return pixel_range
