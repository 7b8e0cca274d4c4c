"""Decoding of image files of any size and mode to uint8 arrays of one shape."""

import io
import os
import re
import warnings
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cfg_core.data.config import IMAGE_SUFFIXES, DataConfig, ResizeMethod
from cfg_core.data.pixel_ranges import UINT8_RANGE, UINT16_RANGE, PixelHistogram, PixelRange, to_uint8
from cfg_core.data.resizing import conform_images, needs_resampling
from cfg_core.data.source import Caption, ConditionCells, Sample, Source, format_indented_list
from cfg_core.errors import InputError
from cfg_core.utils.progress import track_progress

_MAX_FILE_BYTES = 512 * 2**20
_MAX_PRELOADED_FILE_BYTES = 2**14  # Reading such a file at once saves a system call for each of Pillow's seeks.
_MAX_PIXEL_COUNT = 150_000_000
_PILLOW_FORMATS = ["JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP"]
_GREYSCALE_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_FIRST_TRANSPOSING_ORIENTATION = 5  # EXIF orientations 5 to 8 swap the height and the width.
_DRAFT_SCALE = 4  # With data.resize=area, fast downscaling stops at this multiple of the target side.
# Opening a small image takes longer than decoding it, so its pixels are retained from the pass over the headers.
_MAX_RETAINED_PIXEL_COUNT = 64 * 64
_MAX_RETAINED_BYTES = 256 * 2**20
_RETAINED_OVERHEAD_BYTES = 600  # The Python objects of one retained image.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError)  # Pillow raises all three for damaged files.
_JPEG_ORIENTATION_KEYS = {"exif", "xmp"}  # The entries of `Image.info` that can give a JPEG an orientation.


def is_image(path: Path | str) -> bool:
    """Return True if `path` has the suffix of a supported image format."""
    return str(path).lower().endswith(IMAGE_SUFFIXES)


class ImageEntry(NamedTuple):
    """An encoded image and its annotations.

    Attributes:
        name: Identifies the image in messages, and is unique within its source.
        content: The path of the image file, or its bytes, or a function that returns the image from a live data set.
        split: The name of its split, or "" if it has none.
        label: Its class name. None if the source has no labels, and "" if only this label is missing.
        caption: Its caption or vector condition, with None and "" as for `label`.
        cells: The cells that `data.conditions` names, or None if there are none.
    """

    name: str
    content: Path | str | bytes | Callable[[], Image.Image]
    split: str
    label: str | None = None
    caption: Caption | None = None
    cells: ConditionCells | None = None


@contextmanager
def _open_image(entry: ImageEntry) -> Iterator[Image.Image]:
    """Open `entry` without decoding its pixels, and suppress warnings within the block.

    Raises:
        ValueError: If the file exceeds `_MAX_FILE_BYTES`.
        DecompressionBombError: If the image exceeds `_MAX_PIXEL_COUNT`.
    """
    content = entry.content
    if callable(content):
        yield content()
        return

    byte_count = len(content) if isinstance(content, bytes) else os.path.getsize(content)  # noqa: PTH202 (no Path per image)
    if byte_count > _MAX_FILE_BYTES:
        raise ValueError(f"exceeds the limit of {_MAX_FILE_BYTES // 2**20} MiB")

    if not isinstance(content, bytes) and byte_count <= _MAX_PRELOADED_FILE_BYTES:
        with io.FileIO(content) as raw_file:
            content = raw_file.readall()
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_PILLOW_FORMATS) as image:
        if image.width * image.height > _MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        yield image


def _get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Return the (height, width) of `image` after EXIF rotation."""
    # Test `image.info` first, because getexif() decodes a PNG that has no EXIF block.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    if orientation >= _FIRST_TRANSPOSING_ORIENTATION:
        return image.width, image.height
    return image.height, image.width


def _is_high_depth_greyscale(image: Image.Image) -> bool:
    """Return True if `image` is greyscale with 16-bit or 32-bit integer pixels, or with float pixels."""
    return image.mode.startswith("I") or image.mode == "F"


def _read_high_depth_pixels(image: Image.Image) -> np.ndarray | None:
    """Return the pixels of an image with more than 8 bits per channel, or None for any other image.

    The shape is (H, W) for greyscale and (H, W, 3) for colour. A NaN or infinite pixel raises ValueError.
    """
    if _is_high_depth_greyscale(image):
        pixels = np.asarray(image)
        if not np.isfinite(pixels).all():
            raise ValueError("contains NaN or infinity")
        return pixels
    if image.format != "JPEG" and re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        # Pillow returns only the upper 8 bits of 16-bit colour, so scale them back to [0, 65535].
        return np.asarray(image.convert("RGB"), np.uint16) * 257
    return None


def _to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """Decode `image` to the mode L or RGB, with EXIF rotation applied and transparency composited on white.

    `pixel_range`, the values of black and white, applies only to greyscale of more than 8 bits.
    """
    if image.format != "JPEG" or image.info.keys() & _JPEG_ORIENTATION_KEYS:
        image = ImageOps.exif_transpose(image)
    if _is_high_depth_greyscale(image):
        image = Image.fromarray(to_uint8(np.asarray(image), *pixel_range))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if image.mode in _GREYSCALE_MODES else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_channels_first(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image`, which has the mode L or RGB, as uint8 (C, H, W)."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1).transpose(2, 0, 1)


def _decode_image(
    image: Image.Image, shape: tuple[int, int, int], pixel_range: PixelRange, method: ResizeMethod
) -> np.ndarray:
    """Decode `image` with `_to_eight_bits`, and resize and crop it to uint8 of `shape` (C, H, W)."""
    draft_side = _DRAFT_SCALE * max(shape[1:])
    if method == "area":  # draft() and reduce() are faster, but ADM filters the fully decoded image.
        image.draft(None, (draft_side, draft_side))
    image = _to_eight_bits(image, pixel_range)
    if method == "area":
        image = image.reduce(max(1, min(image.size) // draft_side))
    return conform_images(_to_channels_first(image)[None], shape, method)[0]


def read_image_file(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Decode the image at `path` to uint8 of `shape` (C, H, W). A larger image is averaged, as `downsample` does.

    Raises:
        InputError: If the file is missing or is not an image.
    """
    channel_count, height, width = shape
    try:
        with _open_image(ImageEntry(path.name, path, split="")) as image:
            return _decode_image(image, (channel_count, height, width), UINT16_RANGE, "area")
    except UnidentifiedImageError:
        raise InputError(f"cannot read the image {path}: not an image, or corrupt") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


@dataclass
class _ImageStatistics:
    """The sizes, channels and high-depth pixel values of a source's images, accumulated before decoding."""

    size_counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    channel_count: int = 1
    high_depth_histogram: PixelHistogram | None = None
    has_high_depth_colour: bool = False

    def add_image(self, image: Image.Image) -> None:
        """Count the size of `image`, update `channel_count`, and add any pixels of over 8 bits to the histogram."""
        size = _get_oriented_size(image)
        pixels = _read_high_depth_pixels(image)
        if pixels is not None:
            if self.high_depth_histogram is None:
                self.high_depth_histogram = PixelHistogram(pixels.dtype)
            self.high_depth_histogram.add_values(pixels)
            self.has_high_depth_colour |= not _is_high_depth_greyscale(image)

        self.size_counts[size] += 1
        if image.mode not in _GREYSCALE_MODES:
            self.channel_count = 3


class EncodedImageSource(Source):
    """Base class for sources of encoded images. Subclasses implement `iter_entries`.

    The entries are read three times: their labels select the splits, their headers determine the target shape, and
    then their pixels are decoded. Small images are decoded with their headers, up to `_MAX_RETAINED_BYTES`.

    Attributes:
        config_key: The key that errors about unusable images name.
    """

    config_key = "data.source"

    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self._failures: dict[str, str] = {}  # The reason why each unusable entry failed, keyed by its name.
        self._retained_pixels: dict[str, np.ndarray] = {}  # At the image's own size, keyed by the entry's name.
        self._retained_byte_count = 0
        self._entry_counts: Counter[str] = Counter()  # By split. `_selected_splits` fills it.

    @abstractmethod
    def iter_entries(self) -> Iterator[ImageEntry]:
        """Yield the images of all splits, without decoding them. Every call must yield the same entries."""

    def iter_samples(self) -> Iterator[Sample]:
        """Yield the decoded images of the selected splits, with their annotations."""
        for entry, pixels in self.iter_decoded_entries():
            yield Sample(
                pixels, entry.label or "", self._selected_splits[entry.split], entry.caption or "", entry.cells
            )

    def iter_decoded_entries(self) -> Iterator[tuple[ImageEntry, np.ndarray]]:
        """Yield each entry of the selected splits with its uint8 pixels, all of one shape, and set `is_resampled`.

        Unusable images are reported together in one InputError, or are skipped if `data.skip_bad` is set.
        """
        statistics = self._statistics
        shape = self.infer_image_shape(statistics.size_counts, statistics.channel_count)
        pixel_range = self._resolve_pixel_range()
        self.is_resampled = any(needs_resampling(size, shape) for size in statistics.size_counts)

        for entry in track_progress(self._iter_usable_entries(), "decoding images", statistics.size_counts.total()):
            if entry.name in self._retained_pixels:
                yield entry, conform_images(self._retained_pixels.pop(entry.name)[None], shape)[0]
                continue
            with self._record_failure(entry), _open_image(entry) as image:
                pixels = _decode_image(image, shape, pixel_range, self.config.resize)
            if entry.name not in self._failures:
                yield entry, pixels

    def get_pixel_histogram(self) -> PixelHistogram | None:
        """Return the histogram of the images with more than 8 bits per channel, or None if there are none."""
        return self._statistics.high_depth_histogram

    @cached_property
    def _selected_splits(self) -> dict[str, bool]:
        """Whether each split that is read is held out, keyed by its name.

        The first access calls `select_splits`, and raises InputError if there are no images.
        """
        labels_by_split = defaultdict(set)
        captioned_splits = set()
        for entry in track_progress(self.iter_entries(), "listing images"):
            self._entry_counts[entry.split] += 1
            labels_by_split[entry.split].add(entry.label or "")
            if entry.caption or entry.cells:
                captioned_splits.add(entry.split)
        if not labels_by_split:
            raise InputError(f"data.source: {self.path} contains no images. Set data.source to a path with images.")
        return self.select_splits(labels_by_split, captioned_splits)

    def _iter_usable_entries(self) -> Iterator[ImageEntry]:
        """Yield the entries of the selected splits, except those for which a read failure is recorded.

        After the last entry, raise one InputError that lists all failures, or record them as skipped if `data.skip_bad`
        is set.
        """
        selected_splits = self._selected_splits
        for entry in self.iter_entries():
            if entry.split in selected_splits and entry.name not in self._failures:
                yield entry

        if self._failures and not self.config.skip_bad:
            failures = [f"{name}: {reason}" for name, reason in self._failures.items()]
            raise InputError(
                f"{self.config_key}: {len(failures)} image(s) in {self.path} cannot be used. "
                f"Fix them, or skip them with data.skip_bad=true:{format_indented_list(failures)}"
            )
        for name, reason in self._failures.items():
            self.skip_file(name, reason)

    @contextmanager
    def _record_failure(self, entry: ImageEntry) -> Iterator[None]:
        """Suppress an error from reading `entry` within the block, and record its reason."""
        try:
            yield
        except FileNotFoundError:
            self._failures[entry.name] = "no such file"
        except UnidentifiedImageError:
            self._failures[entry.name] = "not an image, or corrupt"
        except Image.DecompressionBombError:
            self._failures[entry.name] = f"exceeds the limit of {_MAX_PIXEL_COUNT // 10**6} million pixels"
        except _DECODING_ERRORS as error:
            self._failures[entry.name] = str(error)

    @cached_property
    def _statistics(self) -> _ImageStatistics:
        """The sizes, channel count and high-depth pixel histogram of the usable images in the selected splits.

        The first access opens every image, and records a failure for each that is unreadable or lacks a required label
        or caption. It raises InputError if none is usable, or if any fails and `data.skip_bad` is not set.
        """
        statistics = _ImageStatistics()
        entry_count = sum(self._entry_counts[split] for split in self._selected_splits)
        for entry in track_progress(self._iter_usable_entries(), "reading images", entry_count):
            with self._record_failure(entry), _open_image(entry) as image:
                if "" in (entry.label, entry.caption) and (self.has_classes or self.requires_annotations):
                    raise ValueError("no label" if entry.label == "" else "no caption")
                statistics.add_image(image)
                self._retain_pixels(entry, image)
        if not statistics.size_counts:
            raise InputError(
                f"{self.config_key}: {self.path} contains no usable images. Set data.skip_bad=false to list the errors."
            )
        return statistics

    def _retain_pixels(self, entry: ImageEntry, image: Image.Image) -> None:
        """Decode and retain a small `image`, unless its pixels depend on the target shape or on the pixel range."""
        if self.config.resize == "area" or _is_high_depth_greyscale(image):
            return
        if image.width * image.height > _MAX_RETAINED_PIXEL_COUNT or self._retained_byte_count > _MAX_RETAINED_BYTES:
            return
        with suppress(*_DECODING_ERRORS):  # The pass over the pixels records the failure.
            pixels = _to_channels_first(_to_eight_bits(image, UINT8_RANGE))
            self._retained_pixels[entry.name] = pixels
            self._retained_byte_count += pixels.nbytes + _RETAINED_OVERHEAD_BYTES

    def _resolve_pixel_range(self) -> PixelRange:
        """Return the (black, white) values of the images of more than 8 bits, and add a note that states them.

        The range is `data.range`, or else is inferred from all such images together, because a single dark image would
        suggest a wrong range. Without such images, it is (0, 255) and no note is added.

        Raises:
            InputError: If the range is ambiguous or does not fit the pixels, or is not (0, 65535) for 16-bit colour.
        """
        histogram = self._statistics.high_depth_histogram
        if histogram is None:
            return UINT8_RANGE

        pixel_range = histogram.resolve_range(self.config.range, f"the images in {self.path}")
        if self._statistics.has_high_depth_colour and pixel_range != UINT16_RANGE:
            black, white = pixel_range
            raise InputError(
                f"data.range: 16-bit colour images support only the range [0,65535], not [{black:g},{white:g}]. "
                f"Save the images in {self.path} with 8 bits."
            )
        self.add_note(histogram.describe_range("The images of more than 8 bits", pixel_range))
        return pixel_range
