"""Heuristics that distinguish arrays of images, which are stored as uint8, from arrays of float32 values."""

import numpy as np

from cfg_core.data.config import DataConfig
from cfg_core.data.pixel_ranges import PixelRange
from cfg_core.errors import InputError

_MAX_CHANNEL_COUNT = 4  # Applies only if data.channels_last is not set.
_INSPECTED_VALUE_COUNT = 2**20
_MIN_NEIGHBOUR_CORRELATION = 0.25
_UINT8_LEVEL_COUNT = 256


def to_channels_first(array: np.ndarray, channels_last: bool | None) -> np.ndarray | None:
    """Return a view of `array` as (N, C, H, W), or None if the channel axis is ambiguous.

    Args:
        array: Images of shape (N, H, W), (N, C, H, W) or (N, H, W, C).
        channels_last: Whether the channels are the last axis. None infers it from the shape.
    """
    if array.ndim == 3:
        return array[:, None]
    if channels_last is None:
        channels_first = array.shape[1] <= _MAX_CHANNEL_COUNT
        channels_last = array.shape[3] <= _MAX_CHANNEL_COUNT
        if channels_first == channels_last:
            return None
    return array.transpose(0, 3, 1, 2) if channels_last else array


def _is_spatially_correlated(array: np.ndarray) -> bool:
    """Return True if adjacent values of (N, H, W) `array` correlate along both H and W, unlike a series' channels."""
    # Two values with variance v and correlation r have a mean squared difference of 2 (1 - r) v.
    max_squared_difference = 2 * (1 - _MIN_NEIGHBOUR_CORRELATION) * array.var()
    return all(np.square(np.diff(array, axis=axis)).mean() < max_squared_difference for axis in (1, 2))


def get_non_image_evidence(array: np.ndarray, pixel_range: PixelRange, channels_last: bool | None) -> str | None:
    """Return a clause that explains why `array` may not be images, or None if nothing suggests so.

    Args:
        array: Samples of shape (N, A, B) or (N, A, B, C).
        pixel_range: The values that would be black and white.
        channels_last: The value of `data.channels_last`.
    """
    is_float = array.dtype.kind == "f"
    images = to_channels_first(array, channels_last)
    if images is None:
        return "its shape is not that of greyscale or colour images" if is_float else None

    channel_count, height, width = images.shape[1:]
    shorter_side, longer_side = sorted((height, width))
    is_thin_strip = shorter_side < 8 and longer_side > 2 * shorter_side
    is_float_strip = is_float and longer_side > 4 * shorter_side
    if is_thin_strip or is_float_strip:
        return f"its images would be strips of {height}×{width} pixels"
    if not is_float:
        return None

    subsample = array[:: 1 + array.size // _INSPECTED_VALUE_COUNT].astype(np.float64)
    if len(np.unique(subsample.clip(*pixel_range))) <= _UINT8_LEVEL_COUNT:
        return None
    if channel_count not in (1, 3):
        return f"its images would have {channel_count} channels"
    if array.ndim == 3 and not _is_spatially_correlated(subsample):
        return "its adjacent values are less correlated than pixels are"
    return None


def validate_no_image_options(config: DataConfig) -> None:
    """Raise InputError if `config` sets an image option, which would have no effect with `data.kind=values`."""
    for key in ("size", "channels", "range"):
        if value := getattr(config, key):
            raise InputError(
                f"data.{key}={value} applies only to images. With data.kind=values, samples keep their shape and "
                f"units. Remove data.{key}."
            )


def describe_value_shape(shape: tuple[int, ...], channels_last: bool) -> str:
    """Return a note on how values of `shape` are interpreted: (C, L) or (C, H, W), or with C last."""
    channel_count, *sizes = (shape[-1], *shape[:-1]) if channels_last else shape
    note = f"The samples are read as values, with {channel_count} channel(s) of {'×'.join(map(str, sizes))}."
    if not channels_last and shape[0] > shape[-1]:
        note += " If the channels are the last axis, set data.channels_last=true."
    return note
