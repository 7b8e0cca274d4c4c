"""Inference of the values of black and white in arrays and high-depth images, and conversion to uint8."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from cfg_core.errors import InputError

PixelRange = tuple[float, float]  # The values of (black, white).

UINT8_RANGE = (0, 255)
UINT16_RANGE = (0, 2**16 - 1)
_STANDARD_RANGES = ((0, 1), (-1, 1), UINT8_RANGE)  # In order of preference.

_MAX_OVERSHOOT = 0.2  # Pixels may exceed a range by this fraction of its width, as a sampler's outputs do.
_OUTLIER_FRACTION = 0.001  # The fraction of the values that is trimmed at each end to infer a range.
_AMBIGUITY_OUTLIER_FRACTION = 0.01  # If trimming this fraction yields another range, the range is ambiguous.
_VALIDATION_OUTLIER_FRACTION = 0.1  # The fraction that is trimmed to validate a range that is already chosen.
_MIN_OUTLIER_COUNT = 3  # One RGB pixel.
_BIN_COUNT = 2**16
_BIN_VALUES = (np.arange(_BIN_COUNT, dtype=np.uint32) << 16).view(np.float32)


class PixelHistogram:
    """A streaming histogram of pixel values, from which their range is inferred.

    The bin of a value is the upper 16 bits of its float32 representation, so bins are narrow at every scale.

    Args:
        dtype: The dtype in which the pixels are stored.
        chunks: Arrays of initial values.

    Attributes:
        dtype: The dtype in which the pixels are stored.
        min_value: The exact minimum of all values.
        max_value: The exact maximum of all values.
    """

    def __init__(self, dtype: np.dtype, chunks: Iterable[np.ndarray] = ()) -> None:
        self.dtype = dtype
        self.min_value = np.inf
        self.max_value = -np.inf
        self._counts = np.zeros(_BIN_COUNT, np.int64)
        for chunk in chunks:
            self.add_values(chunk)

    def add_values(self, values: np.ndarray) -> None:
        """Add all elements of the non-empty array `values` to the histogram."""
        with np.errstate(over="ignore"):
            bins = values.astype(np.float32).ravel().view(np.uint32) >> 16
        self._counts += np.bincount(bins, minlength=_BIN_COUNT)
        self.min_value = min(self.min_value, float(values.min()))
        self.max_value = max(self.max_value, float(values.max()))

    def _compute_trimmed_range(self, outlier_fraction: float) -> PixelRange:
        """Return the minimum and the maximum after trimming `outlier_fraction` of the values at each end.

        The most frequent bin is taken as the background. It is never trimmed and does not count towards the total,
        because the foreground of a sparse image would otherwise be trimmed as outliers.
        """
        background_bin = self._counts.argmax()
        bins = np.setdiff1d(np.flatnonzero(self._counts), background_bin)
        bins = bins[np.argsort(_BIN_VALUES[bins])]
        counts = self._counts[bins]

        outlier_count = max(_MIN_OUTLIER_COUNT, outlier_fraction * counts.sum())
        counts_up_to_bin = counts.cumsum()
        counts_from_bin = counts[::-1].cumsum()[::-1]
        inlier_bins = bins[(counts_up_to_bin > outlier_count) & (counts_from_bin > outlier_count)]
        values = _BIN_VALUES[np.append(inlier_bins, background_bin)]
        return float(values.min()), float(values.max())

    def is_within_range(
        self, black: float, white: float, outlier_fraction: float = _VALIDATION_OUTLIER_FRACTION
    ) -> bool:
        """Return True if the values exceed [black, white] by at most a fifth of its width on either side.

        The lowest and the highest `outlier_fraction` of the values are ignored.
        """
        low, high = self._compute_trimmed_range(outlier_fraction)
        margin = _MAX_OVERSHOOT * (white - black)
        return black - margin <= low and high <= white + margin

    def spans_range(self, black: float, white: float, outlier_fraction: float = _OUTLIER_FRACTION) -> bool:
        """Return True if [black, white] is a plausible pixel range: the values fit it and cover over half of it.

        The fit ignores the lowest and the highest `outlier_fraction` of the values, and allows an overshoot of a fifth
        of the width. A range is rejected if only those outliers approach a negative `black`, or a `white` above 1.
        """
        low, high = self._compute_trimmed_range(outlier_fraction)
        if black < 0 and low > black / 2:  # The true range may start at 0, with overshoot.
            return False
        if white > 1 and high < white / 4:  # The true range may have fewer bits, with a hot pixel.
            return False
        span = min(self.max_value, white) - max(self.min_value, black)
        return self.is_within_range(black, white, outlier_fraction) and span > (white - black) / 2

    def infer_standard_range(self) -> PixelRange | None:
        """Return whichever of [0, 1], [-1, 1], [0, 255] and [0, 65535] the values indicate, or None if ambiguous.

        uint8 values are never ambiguous: they give [0, 1] if their maximum, with or without outliers, is 1, and
        otherwise [0, 255].
        """
        _, high = self._compute_trimmed_range(_OUTLIER_FRACTION)
        if self.dtype == np.uint8:
            is_binary = 1 in (self.max_value, high)
            return (0, 1) if is_binary else UINT8_RANGE
        # Integers with a lower maximum may have 10, 12 or 14 bits.
        if self.dtype.kind in "iu" and np.can_cast(np.uint16, self.dtype) and 2**14 <= high <= 2**16:
            return UINT16_RANGE

        pixel_range = self._find_spanned_range(_OUTLIER_FRACTION)
        alternative_range = self._find_spanned_range(_AMBIGUITY_OUTLIER_FRACTION)
        return pixel_range if alternative_range in (pixel_range, None) else None

    def _find_spanned_range(self, outlier_fraction: float) -> PixelRange | None:
        """Return the first of [0, 1], [-1, 1] and [0, 255] that the values fit and cover over half of, or None.

        The lowest and the highest `outlier_fraction` of the values need not fit.
        """
        for black, white in _STANDARD_RANGES:
            if self.spans_range(black, white, outlier_fraction):
                return black, white
        return None

    def _is_unclamped(self, black: float, white: float) -> bool:
        """Return True if every value, including outliers, is within [black, white]."""
        return black <= self.min_value and self.max_value <= white

    def infer_range(self, split_histograms: Iterable[Self] = ()) -> PixelRange | None:
        """Return the (black, white) inferred from these values, or else from another split's, or None if ambiguous.

        Args:
            split_histograms: The histograms of the source's splits. A split's range applies if its dtype is of the
                same kind and the range contains all values of this histogram.
        """
        if pixel_range := self.infer_standard_range():
            return pixel_range
        for histogram in split_histograms:
            if histogram.dtype.kind != self.dtype.kind:
                continue
            pixel_range = histogram.infer_standard_range()
            if pixel_range and self._is_unclamped(*pixel_range):
                return pixel_range
        return None

    def resolve_range(
        self, configured_range: PixelRange | None, description: str, split_histograms: Iterable[Self] = ()
    ) -> PixelRange:
        """Return the configured range, or else the inferred one.

        Args:
            configured_range: The value of `data.range`.
            description: Identifies the pixels in errors, such as "x in data.npz".
            split_histograms: See `infer_range`.

        Raises:
            InputError: If no range can be inferred, or if the values are far outside `configured_range`.
        """
        pixel_range = configured_range or self.infer_range(split_histograms)
        if pixel_range and self.is_within_range(*pixel_range):
            return pixel_range

        prefix = f"data.range: the pixels of {description} range from {self.min_value:g} to {self.max_value:g}"
        if configured_range:
            black, white = configured_range
            raise InputError(f"{prefix}, far outside [{black:g}, {white:g}]. Correct data.range, or remove it.")
        raise InputError(
            f"{prefix}, so the values of black and white cannot be inferred. "
            "Set data.range=[black,white], such as [-1,1], or [0,4095] for 12 bits."
        )

    def describe_range(self, subject: str, pixel_range: PixelRange) -> str:
        """Return a note that states `pixel_range` and any clamping. It starts with the plural noun `subject`."""
        black, white = pixel_range
        note = f"{subject} are read with {black:g} as black and {white:g} as white."
        if self._is_unclamped(black, white):
            return note
        return f"{note} They range from {self.min_value:g} to {self.max_value:g}, and are clamped."


def to_uint8(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `pixels` linearly from [black, white] to [0, 255], and round and clamp them to uint8."""
    if pixels.dtype == np.uint8 and (black, white) == UINT8_RANGE:
        return pixels
    scaled = (pixels.astype(np.float64) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)
