"""Images are resized as ADM resizes them, and stored studies keep the pixels that they were computed from."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cfg_core.config.study_data import open_study_data
from cfg_core.data.config import DataConfig
from cfg_core.data.loading import load_dataset
from cfg_core.data.resizing import conform_images
from tests.data.samples import (
    get_all_labelled_samples,
    load_source,
    save_image,
    to_labelled_samples,
    write_class_directories,
    write_hub_parquet,
    write_npz,
)
from tests.support import REFERENCE_DIRECTORY, load_test_config

# The pixels are computed, because random streams may differ between NumPy versions.
IMAGES = (np.arange(20 * 70 * 90 * 3, dtype=np.int64).reshape(20, 70, 90, 3) ** 2 % 65521 % 256).astype(np.uint8)
LABELS = np.arange(20) % 2


def evaluate_box_kernel(x):
    return float(-0.5 < x <= 0.5)


def evaluate_cubic_kernel(x):
    """Evaluate Keys' cubic kernel with a = -0.5."""
    x = abs(x)
    if x < 1:
        return 1.5 * x**3 - 2.5 * x**2 + 1
    if x < 2:
        return -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    return 0.0


def resample_rows(pixels, row_count, kernel):
    """Filter the first axis in Pillow's 22-bit fixed point, without Pillow."""
    ratio = len(pixels) / row_count
    rows = []
    for row in range(row_count):
        center = (row + 0.5) * ratio
        radius = (0.5 if kernel is evaluate_box_kernel else 2) * max(ratio, 1)
        weights = np.zeros(len(pixels))
        for index in range(max(0, int(center - radius + 0.5)), min(len(pixels), int(center + radius + 0.5))):
            weights[index] = kernel((index - center + 0.5) * (1 / max(ratio, 1)))
        weights = weights / weights.sum() * 2**22
        fixed_point = np.trunc(weights + np.copysign(0.5, weights)).astype(np.int64)
        rows.append((np.tensordot(fixed_point, pixels.astype(np.int64), 1) + 2**21) >> 22)
    return np.clip(rows, 0, 255).astype(np.uint8)


def resample_in_numpy(pixels, height, width, kernel):
    return resample_rows(resample_rows(pixels.swapaxes(0, 1), width, kernel).swapaxes(0, 1), height, kernel)


def resample_in_pillow(pixels, height, width, kernel):
    return np.asarray(
        Image.fromarray(pixels).resize((width, height), Image.BOX if kernel is evaluate_box_kernel else Image.BICUBIC)
    )


def resize_like_adm(pixels, side, resample=resample_in_pillow):
    """Resize and crop (H, W, C) `pixels` to (C, side, side), as ADM's `center_crop_arr` does."""
    while min(pixels.shape[:2]) >= 2 * side:
        pixels = resample(pixels, pixels.shape[0] // 2, pixels.shape[1] // 2, evaluate_box_kernel)
    scale = side / min(pixels.shape[:2])
    pixels = resample(pixels, round(pixels.shape[0] * scale), round(pixels.shape[1] * scale), evaluate_cubic_kernel)
    top_edge = (pixels.shape[0] - side) // 2
    left_edge = (pixels.shape[1] - side) // 2
    return pixels[top_edge : top_edge + side, left_edge : left_edge + side].transpose(2, 0, 1)


@given(st.integers(3, 90), st.integers(3, 90), st.integers(2, 24))
def test_conform_matches_adm_bit_for_bit(height, width, side):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    actual = conform_images(pixels.transpose(2, 0, 1)[None], (3, side, side))[0]
    np.testing.assert_array_equal(actual, resize_like_adm(pixels, side))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("height", "width", "side"), [(28, 28, 14), (45, 61, 8), (33, 33, 32), (8, 11, 20)])
def test_conform_matches_numpy_reference(height, width, side, channels):
    """No image is tall, since Pillow's versions differ in which axis of a tall image they filter first."""
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    actual = conform_images(pixels.transpose(2, 0, 1)[None], (channels, side, side))[0]
    np.testing.assert_array_equal(actual, resize_like_adm(pixels, side, resample_in_numpy))


@pytest.mark.parametrize("write_source", [write_class_directories, write_npz, write_hub_parquet])
@pytest.mark.parametrize("side", [6, 48])
def test_every_source_matches_adm(write_source, side):
    expected = to_labelled_samples([resize_like_adm(image, side) for image in IMAGES[:10]], LABELS[:10])
    assert get_all_labelled_samples(load_source(write_source(IMAGES[:10], LABELS[:10]), size=side)) == expected


def test_large_jpeg_is_fully_decoded_before_resizing():
    paths = [f"photos/{label}/{index}.jpg" for index, label in enumerate(LABELS[:10])]
    for image, path in zip(IMAGES, paths, strict=False):
        save_image(image, path)
    expected = [resize_like_adm(np.asarray(Image.open(path)), 4) for path in paths]
    assert get_all_labelled_samples(load_source("photos", size=4)) == to_labelled_samples(expected, LABELS[:10])


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 30), st.integers(1, 30))
def test_constant_image_stays_constant_for_any_target(height, width, target_height, target_width):
    actual = conform_images(np.full((2, 1, height, width), 77, np.uint8), (3, target_height, target_width))
    np.testing.assert_array_equal(actual, np.full((2, 3, target_height, target_width), 77))


def test_thin_strip_is_cropped_before_upscaling(monkeypatch):
    pixel_counts = []
    resize = Image.Image.resize

    def record_resize(image, size, resample):
        pixel_counts.append(math.prod(size))
        assert pixel_counts[-1] <= 2**26
        return resize(image, size, resample)

    monkeypatch.setattr(Image.Image, "resize", record_resize)
    assert conform_images(np.zeros((1, 1, 1, 50_000), np.uint8), (1, 256, 256)).shape == (1, 1, 256, 256)
    assert pixel_counts == [256 * 256]


@pytest.mark.parametrize(
    ("write_source", "options", "expected_key"),
    [
        (write_class_directories, {}, "5768cb306f392c0223e6"),
        (write_class_directories, {"size": 6}, "c55a29b8487d03b7aa63"),
        (write_npz, {"size": 48, "channels": 1}, "561c6a32d05f10327d0c"),
        (write_npz, {"size": 80}, "b805305e8770583efe24"),
    ],
)
def test_area_resize_reproduces_format_1_keys(write_source, options, expected_key):
    assert load_source(write_source(IMAGES, LABELS), resize="area", **options).info.key == expected_key


def test_images_beside_statistics_keep_their_size():
    images = np.random.default_rng(0).integers(0, 256, (10, 300, 300, 3), np.uint8)
    np.savez("reference.npz", images, mu=np.zeros(2), sigma=np.eye(2))
    dataset, _ = load_dataset(DataConfig(source="reference.npz"), for_training=False, keeps_size=True)
    assert dataset.info.shape == (3, 300, 300)


def write_stored_run(source, size, **recorded_config):
    """Write the manifest of a format 1 run, which records no data.resize, and return the key of its data."""
    manifest = json.loads((REFERENCE_DIRECTORY / "format-1/manifest.json").read_text())
    info = load_source(source, size=size, resize=recorded_config.get("resize", "area")).info
    manifest["study"]["data"] |= {"source": str(Path(source).absolute()), "size": size, **recorded_config}
    Path("out").mkdir()
    Path("out/manifest.json").write_text(json.dumps(manifest | {"data": info.model_dump(mode="json")}))
    return info.key


def open_study(*overrides):
    study, dataset, _ = open_study_data(
        load_test_config("data.source=class_directories", "out=out", *overrides), keeps_size=False
    )
    return study.data.resize, dataset


def test_stored_study_keeps_data_key_with_empty_cache(monkeypatch, tmp_path):
    stored_key = write_stored_run(write_class_directories(IMAGES, LABELS), 6)
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "empty_cache"))
    method, dataset = open_study("data.size=6")
    assert (method, dataset.info.key) == ("area", stored_key)
    assert any("data.resize=adm" in note for note in dataset.notes)
    Path("class_directories").rename("moved")
    assert open_study("data.source=moved", "data.size=6")[1].info.key == stored_key


def test_stored_study_without_manifest_keeps_data_key():
    stored_key = write_stored_run(write_class_directories(IMAGES, LABELS), 6)
    Path("out/manifest.json").unlink()
    Path("out/study.yaml").write_text(f"data: {{source: {Path('class_directories').absolute()}, size: 6}}")
    Path("out/references").mkdir()
    Path(f"out/references/baseline-{'0' * 20}.safetensors").touch()
    assert open_study("data.size=6")[1].info.key == stored_key


@pytest.mark.parametrize("override", ["data.resize=adm", "out=new", "data.source=other.npz"])
def test_adm_is_used_on_request_and_for_another_study(override):
    stored_key = write_stored_run(write_class_directories(IMAGES, LABELS), 6)
    write_npz(255 - IMAGES, LABELS, "other.npz")
    method, dataset = open_study("data.size=6", override)
    assert method == "adm"
    assert dataset.info.key != stored_key
    assert not any("data.resize" in note for note in dataset.notes)


@pytest.mark.parametrize(("size", "recorded_config"), [(70, {}), (6, {"resize": "adm"})])
def test_stored_study_that_never_applied_area_uses_adm(size, recorded_config):
    stored_key = write_stored_run(write_class_directories(IMAGES, LABELS), size, **recorded_config)
    method, dataset = open_study(f"data.size={size}")
    assert (method, dataset.info.key) == ("adm", stored_key)
