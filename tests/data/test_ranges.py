"""Inference and reporting of the pixel values of black and white."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cfg_core.errors import InputError
from tests.data.samples import (
    build_noise_images,
    get_all_labelled_samples,
    load_source,
    load_with_messages,
    to_labelled_samples,
    write_class_directories,
    write_npz,
)

IMAGES, LABELS = build_noise_images(40)
IMAGES[0, 0, :2] = 0, 255


@pytest.mark.parametrize(
    ("black", "white", "outlier"),
    [(0, 1, -0.25), (0, 1, -0.02), (0, 1, -1), (0, 1, 255), (-1, 1, 7), (-1, 1, -300), (0, 255, -80), (0, 255, 6e4)],
)
def test_outlier_is_clamped_without_changing_other_pixels(black, white, outlier):
    x = black + IMAGES / 255 * (white - black)
    x[0, 0, int(outlier > white)] = outlier
    dataset = load_source(write_npz(x, LABELS))
    assert get_all_labelled_samples(dataset) == to_labelled_samples(IMAGES, LABELS)
    (note,) = dataset.notes
    assert f"with {black} as black and {white} as white" in note
    assert f"{outlier:g}" in note


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
@pytest.mark.parametrize("background", [0, 255])
def test_sparse_foreground_is_not_trimmed_as_outliers(black, white, background):
    images = np.full((40, 64, 64), background, np.uint8)
    images[np.arange(40), np.arange(40), 0] = 255 - background
    x = black + images / 255 * (white - black)
    assert get_all_labelled_samples(load_source(write_npz(x, LABELS))) == to_labelled_samples(images, LABELS)


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: (x - 0.45) / 0.22,
        lambda x: x - 0.5,
        lambda x: 1.3 * x - 0.3,
        lambda x: 16 * x,
        lambda x: np.where(np.arange(x.size).reshape(x.shape), 16 * x, 255),
        lambda x: (4095 * x).astype(np.uint16),
    ],
)
def test_nonstandard_range_raises(scale):
    with pytest.raises(InputError, match=r"range from \S+ to .* data\.range="):
        load_source(write_npz(scale(IMAGES / 255), LABELS))


@pytest.mark.parametrize(("black", "outlier"), [(0, -0.9), (-1, 200)])
def test_frequent_outliers_make_range_ambiguous(black, outlier):
    x = black + IMAGES / 255 * (1 - black)
    x[:10, 0, 0] = outlier
    with pytest.raises(InputError, match=r"data\.range="):
        load_source(write_npz(x, LABELS))


@pytest.mark.parametrize("dtype", ["uint16", ">u2", "int32", "int64"])
def test_16_bit_range_is_inferred_for_any_wide_integer_dtype(dtype):
    assert get_all_labelled_samples(
        load_source(write_npz((IMAGES.astype(int) * 257).astype(dtype), LABELS))
    ) == to_labelled_samples(IMAGES, LABELS)


@pytest.mark.parametrize(
    ("train", "test"), [(IMAGES[:30], IMAGES[30:] / 900), (IMAGES[:30] * 1.0, IMAGES[30:] / 60 - 2)]
)
def test_split_with_other_scale_does_not_inherit_range(train, test):
    np.savez("set.npz", x_train=train, y_train=LABELS[:30], x_test=test, y_test=LABELS[30:])
    with pytest.raises(InputError, match=r"x_test .* data\.range="):
        load_source("set.npz")


def test_configured_range_is_used_unless_values_are_far_outside():
    assert get_all_labelled_samples(
        load_source(write_npz(IMAGES / 255 - 0.5, LABELS), range=(-0.5, 0.5))
    ) == to_labelled_samples(IMAGES, LABELS)
    assert load_source(write_npz(IMAGES / 255, LABELS), range=(-1, 1)).train[:].min() == 128
    with pytest.raises(InputError, match=r"far outside \[0, 1\]"):
        load_source(write_npz(IMAGES, LABELS), range=(0, 1))


@pytest.mark.parametrize(
    ("train", "test"),
    [(IMAGES[:30], IMAGES[30:] / 255), (IMAGES[:30] / 255, IMAGES[30:] / 127.5 - 1)],
)
def test_range_is_inferred_per_split(train, test):
    np.savez("set.npz", x_train=train, y_train=LABELS[:30], x_test=test, y_test=LABELS[30:])
    dataset, messages = load_with_messages("set.npz")
    assert get_all_labelled_samples(dataset) == to_labelled_samples(IMAGES, LABELS)
    assert len(dataset.notes) == 2
    assert "x_test" in messages


def test_dark_split_inherits_range_of_other_split():
    images = np.concatenate([IMAGES[:30], IMAGES[30:] // 8])
    np.savez("set.npz", x=images[:30] * 1.0, y=LABELS[:30], x_test=images[30:] * 1.0, y_test=LABELS[30:])
    assert get_all_labelled_samples(load_source("set.npz")) == to_labelled_samples(images, LABELS)


@pytest.mark.parametrize("hot_pixel", [False, True])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_lower_bit_depth_in_16_bit_files_requires_range(bits, hot_pixel):
    white = 2**bits - 1
    pixels = (IMAGES / 255 * white).round().astype(np.uint16)
    pixels[0, 0, 1] = 65535 if hot_pixel else white
    with pytest.raises(InputError, match=r"data\.range="):
        load_source(write_class_directories(pixels, LABELS))
    dataset, messages = load_with_messages("class_directories", range=(0, white))
    assert get_all_labelled_samples(dataset) == to_labelled_samples(IMAGES, LABELS)
    assert f"{white} as white" in messages


def test_dark_16_bit_image_uses_range_of_whole_dataset():
    images = np.concatenate([IMAGES[:1] // 200, IMAGES[1:]])
    assert get_all_labelled_samples(
        load_source(write_class_directories(images.astype(np.uint16) * 257, LABELS))
    ) == to_labelled_samples(images, LABELS)


def test_float_tiff_files_are_read():
    for directory in ("set/0", "set/1"):
        Path(directory).mkdir(parents=True)
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Image.fromarray(np.float32(image / 255)).save(f"set/{label}/{index}.tif")
    assert get_all_labelled_samples(load_source("set")) == to_labelled_samples(IMAGES, LABELS)


def save_16_bit_colour(images, root):
    """Write 16-bit RGB PNG files, which Pillow cannot encode, and return `root`."""

    def build_png_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in image)
        header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
        content = (
            b"\x89PNG\r\n\x1a\n"
            + header
            + build_png_chunk(b"IDAT", zlib.compress(rows))
            + build_png_chunk(b"IEND", b"")
        )
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        Path(root, str(label), f"{index}.png").write_bytes(content)
    return root


def test_16_bit_colour_requires_full_range():
    pixels = IMAGES.astype(np.uint16)
    assert get_all_labelled_samples(
        load_source(save_16_bit_colour(pixels * 257, "full"), channels=1)
    ) == to_labelled_samples(IMAGES, LABELS)
    with pytest.raises(InputError, match=r"data\.range"):
        load_source(save_16_bit_colour(pixels * 16, "12 bits"))
    with pytest.raises(InputError, match=r"data\.range: .*\[0,65535\].*\[0,4095\]"):
        load_source("12 bits", range=(0, 4095))
