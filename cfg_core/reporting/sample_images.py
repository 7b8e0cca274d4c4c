"""Rendering of samples as images: a grid of images or line plots, or a scatter plot of vectors."""

import base64
import io
import math
import textwrap

import numpy as np
from PIL import Image, ImageDraw

# Okabe and Ito's palette without its low-contrast yellow, and two of Paul Tol's colours. Both are colour-blind safe.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
LINE_PLOT_SIZE = (96, 64)  # The width and height in pixels of the plot of one series.
PREVIEW_COLUMN_COUNT = 10

_MAX_PLOTTED_CHANNELS = 4
_SCATTER_PLOT_SIDE_PIXELS = 360
# Pillow draws without antialiasing, so plots are drawn larger by these factors and then downsampled.
_LINE_PLOT_SUPERSAMPLING = 3
_SCATTER_PLOT_SUPERSAMPLING = 2


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 `pixels` (C, H, W) to an RGB image of the first 3 channels, or greyscale of the first if C < 3."""
    if len(pixels) >= 3:
        return Image.fromarray(pixels[:3].transpose(1, 2, 0))
    return Image.fromarray(pixels[0])


def tile_images(images: np.ndarray, column_count: int) -> Image.Image:
    """Arrange uint8 `images` (N, C, H, W) in rows of `column_count`, separated by white lines of one pixel."""
    image_count, channel_count, height, width = images.shape
    column_count = min(column_count, image_count)
    row_count = math.ceil(image_count / column_count)

    canvas = np.full((channel_count, row_count * (height + 1) - 1, column_count * (width + 1) - 1), 255, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        top = row * (height + 1)
        left = column * (width + 1)
        canvas[:, top : top + height, left : left + width] = image
    return to_pil_image(canvas)


def _normalize_channels(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Rescale `values` (N, C, ...) so that each channel's range in `reference` (M, C, ...) maps to [0, 1]."""
    values = np.nan_to_num(values).astype(np.float64)
    reference = np.nan_to_num(reference).astype(np.float64)

    reduced_axes = (0, *range(2, reference.ndim))
    low = reference.min(reduced_axes, keepdims=True)
    high = reference.max(reduced_axes, keepdims=True)
    return (values - low) / np.where(high > low, high - low, 1)


def _render_line_plot(series: np.ndarray) -> np.ndarray:
    """Plot up to `_MAX_PLOTTED_CHANNELS` channels of `series` (C, L), scaled to [0, 1], as uint8 pixels (3, H, W)."""
    width, height = (_LINE_PLOT_SUPERSAMPLING * side for side in LINE_PLOT_SIZE)
    image = Image.new("RGB", (width, height), "#f3f3f3")
    draw = ImageDraw.Draw(image)

    x = np.linspace(0.06 * width, 0.94 * width, series.shape[1])
    coloured_channels = list(zip(series[:_MAX_PLOTTED_CHANNELS], PALETTE, strict=False))
    for channel, colour in reversed(coloured_channels):
        # The margins of 15% above and below show guided samples that overshoot the reference range.
        y = (0.85 - 0.7 * channel).clip(0, 1) * (height - 1)
        draw.line(np.column_stack([x, y]).ravel().tolist(), fill=colour, width=_LINE_PLOT_SUPERSAMPLING)
    return np.asarray(image.reduce(_LINE_PLOT_SUPERSAMPLING)).transpose(2, 0, 1)


def render_grid(samples: np.ndarray, column_count: int, reference: np.ndarray) -> Image.Image:
    """Render a grid with one tile for each sample.

    Args:
        samples: Series (N, C, L), which are drawn as line plots, or images or other 2-D arrays (N, C, H, W).
        column_count: The number of tiles in a row.
        reference: Samples whose per-channel range sets the scale. It is ignored for uint8 images.
    """
    if samples.ndim == 3:
        tiles = np.stack([_render_line_plot(series) for series in _normalize_channels(samples, reference)])
    elif samples.dtype != np.uint8:
        tiles = (255 * _normalize_channels(samples, reference).clip(0, 1)).round().astype(np.uint8)
    else:
        tiles = samples
    return tile_images(tiles, column_count)


def _project_to_plane(vectors: np.ndarray) -> np.ndarray:
    """Return the first two coordinates of `vectors` (N, D). If D = 1, the second is the row index scaled to [0, 1]."""
    if vectors.shape[1] > 1:
        return vectors[:, :2]
    return np.column_stack([vectors, np.linspace(0, 1, len(vectors))])


def render_scatter_plot(points: np.ndarray, labels: np.ndarray, reference: np.ndarray) -> Image.Image:
    """Render a scatter plot of the first two coordinates of `points`.

    Args:
        points: Vectors, (N, D). Those outside the axis limits are drawn on the border.
        labels: Integer labels that select the colours, (N,).
        reference: Vectors whose range, padded by 25% on each side, sets the axis limits, (M, D).
    """
    reference = _project_to_plane(reference)
    low = reference.min(0)
    high = reference.max(0)
    padding = 0.25 * np.where(high > low, high - low, 1)
    low = low - padding
    high = high + padding

    side = _SCATTER_PLOT_SUPERSAMPLING * _SCATTER_PLOT_SIDE_PIXELS
    image = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(image)
    positions = ((_project_to_plane(points) - low) / (high - low)).clip(0, 1) * side
    for (x, y), label in zip(positions, labels, strict=False):
        draw.ellipse((x - 4, side - y - 4, x + 4, side - y + 4), PALETTE[label % len(PALETTE)])

    draw.rectangle((0, 0, side - 1, side - 1), outline="#999999", width=2)
    for position, anchor, corner in (((8, side - 8), "ld", low), ((side - 8, 8), "ra", high)):
        draw.text(position, f"({corner[0]:.3g}, {corner[1]:.3g})", "#555555", anchor=anchor, font_size=22)
    return image.reduce(_SCATTER_PLOT_SUPERSAMPLING)


def get_preview_order(labels: np.ndarray) -> np.ndarray:
    """Return the index of the sample in each tile of a preview's grid, in which each row is sorted by `labels` (N,)."""
    row_indices = np.arange(len(labels)) // PREVIEW_COLUMN_COUNT
    return np.lexsort((labels, row_indices))


def render_preview(samples: np.ndarray, labels: np.ndarray, real_samples: np.ndarray | None) -> Image.Image:
    """Render vectors as a scatter plot, and other samples as a grid in which each row is sorted by label.

    Args:
        samples: The samples, (N, ...).
        labels: Their integer labels, (N,).
        real_samples: Real data that sets the scale, (M, ...). If None, `samples` sets it.
    """
    reference = samples if real_samples is None else real_samples
    if samples.ndim <= 2:
        return render_scatter_plot(samples, labels, reference)

    return render_grid(samples[get_preview_order(labels)], PREVIEW_COLUMN_COUNT, reference)


def upscale_image(image: Image.Image, max_width: int) -> Image.Image:
    """Enlarge `image` without smoothing, by the largest integer factor that fits `max_width`. It is never shrunk."""
    factor = max(1, max_width // image.width)
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def add_caption(image: Image.Image, caption: str) -> Image.Image:
    """Return a copy of `image` with `caption` wrapped in a white band above it."""
    lines = textwrap.wrap(caption, max(10, image.width // 9))
    band_height = 6 + 20 * len(lines)

    canvas = Image.new(image.mode, (image.width, image.height + band_height), "white")
    canvas.paste(image, (0, band_height))
    ImageDraw.Draw(canvas).multiline_text((2, 2), "\n".join(lines), "black", font_size=16)
    return canvas


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as the bytes of a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def from_data_uri(data_uri: str) -> Image.Image:
    """Decode the result of `to_data_uri`."""
    return Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2])))


def to_data_uri(image: Image.Image) -> str:
    """Return `image` as a base64 PNG data URI, for embedding in HTML."""
    return f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}"
