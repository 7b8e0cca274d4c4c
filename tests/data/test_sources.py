"""Loading of images and arrays from every format, and the errors for invalid sources."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from cfg_core.data import images as image_module
from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import DataInfo, build_balanced_labels
from cfg_core.data.loading import find_source, load_dataset
from cfg_core.errors import InputError
from tests.data.samples import (
    CLASS_COLOURS,
    build_noise_images,
    get_all_labelled_samples,
    load_fashion_mnist,
    load_source,
    save_image,
    to_labelled_samples,
    write_class_directories,
    write_hub_parquet,
    write_metadata_directory,
    write_mixed_format_directory,
    write_npz,
)
from tests.support import require_fashion_mnist


def test_all_formats_load_same_samples_and_key():
    images, labels = load_fashion_mnist(300)
    sources = [write_class_directories(images, labels), write_hub_parquet(images, labels), write_npz(images, labels)]
    sources += [
        write_metadata_directory(images, {"label": labels}, name, name) for name in ("metadata.csv", "metadata.jsonl")
    ]
    expected = to_labelled_samples(images, labels)
    assert all(get_all_labelled_samples(load_source(source)) == expected for source in sources)
    assert len({load_source(source).info.key for source in sources}) == 1


@pytest.mark.slow
def test_fashion_mnist_idx_files_have_class_names_and_published_split():
    info = load_source(require_fashion_mnist(), size=4).info
    assert (info.classes[5], info.counts, info.held_out_counts) == ("Sandal", (6000,) * 10, (1000,) * 10)


def test_mixed_image_modes_and_sizes_are_decoded():
    dataset, skipped = load_dataset(DataConfig(source=write_mixed_format_directory(), size=8))
    totals = dict(zip(dataset.info.classes, np.add(dataset.info.counts, dataset.info.held_out_counts), strict=True))
    assert (totals, dataset.info.shape, skipped) == ({"deep red": 15, "绿色": 21, "blue 2": 27}, (3, 8, 8), [])
    for pixels, name in get_all_labelled_samples(dataset):
        mean = np.frombuffer(pixels, np.uint8).reshape(3, -1).mean(1)
        is_grey = np.ptp(mean) == 0
        if is_grey:
            assert np.abs(mean[0] - CLASS_COLOURS[name][:2]).min() < 12
        else:
            assert np.abs(mean - CLASS_COLOURS[name]).max() < 12


def test_exif_rotation_16_bits_and_transparency_are_applied():
    images, labels = build_noise_images()
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        save_image(np.rot90(image), f"rotated/{label}/{index}.png", exif=exif)
        save_image(image.astype(np.uint16) * 257, f"16-bit/{label}/{index}.png")
        save_image(np.dstack([0 * image, 255 - image]), f"alpha/{label}/{index}.png")  # Black, with an alpha channel.
    assert {load_source(root).info.key for root in ("rotated", "16-bit", "alpha")} == {
        load_source(write_class_directories(images, labels)).info.key
    }


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_held_out_split_of_source_is_used(held_out):
    images, labels = build_noise_images()
    for split, rows in (("train", slice(8)), (held_out, slice(8, None))):
        write_class_directories(images[rows], labels[rows], f"class_directories/{split}")
        write_hub_parquet(images[rows], labels[rows], split=split, class_names=["cat", "dog"])
    assert (
        load_source("class_directories").info.held_out_counts == load_source("parquet").info.held_out_counts == (2, 2)
    )
    assert load_source("parquet").info.classes == ("cat", "dog")


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: x / 255,
        lambda x: (x / 127.5 - 1).astype(np.float32),
        lambda x: x.astype(np.float32),
        lambda x: np.asfortranarray(x.astype(np.int64)),
    ],
)
def test_array_layout_and_range_do_not_change_key(transform):
    x = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 8), np.uint8)
    y = np.arange(12) % 2
    assert load_source(write_npz(transform(x), y, "other.npz")).info.key == load_source(write_npz(x, y)).info.key


@pytest.mark.parametrize(
    ("labels", "classes"), [([2, 10], ("2", "10")), (["b", "A"], ("A", "b")), ([1.0, -1.0], ("-1", "1"))]
)
def test_labels_may_be_strings_or_have_gaps(labels, classes):
    images, class_indices = build_noise_images()
    assert set(load_source(write_npz(images, np.array(labels)[class_indices])).info.classes) == set(classes)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace("file_name,label", "File_Name, LABEL"),
        lambda text: text.replace("\n", "\n\n,\n"),
        lambda text: text.replace(",1\n", ",1.0\n"),
    ],
)
def test_metadata_formatting_does_not_change_key(reformat):
    images, labels = build_noise_images()
    expected_key = load_source(write_metadata_directory(images, {"label": labels})).info.key
    path = Path("listed/metadata.csv")
    path.write_bytes(reformat(path.read_text()).encode())
    assert load_source("listed").info.key == expected_key


@pytest.mark.parametrize(
    ("corrupt", "expected_pattern"),
    [
        (lambda: Path("class_directories/0/2.png").write_bytes(b"not a picture"), "0/2.png: not an image"),
        (
            lambda: Path("class_directories/0/2.png").write_bytes(Path("class_directories/0/2.png").read_bytes()[:60]),
            "0/2.png",
        ),
        (lambda: Path("class_directories/empty").mkdir(), "/empty "),
        (lambda: shutil.rmtree("class_directories/1"), "single class '0'"),
    ],
)
def test_invalid_directory_raises_after_being_cached(corrupt, expected_pattern):
    load_source(write_class_directories(*build_noise_images()))
    corrupt()
    with pytest.raises(InputError, match=expected_pattern):
        load_source("class_directories")


def test_missing_image_raises_unless_skip_bad_is_set():
    images, labels = build_noise_images()
    Path(write_metadata_directory(images, {"label": labels}), "3.png").rename("listed/other.png")
    with pytest.raises(InputError, match=r"3.png \(metadata.csv, line 5\): no such file"):
        load_source("listed")
    _, skipped = load_dataset(DataConfig(source="listed", skip_bad=True))
    assert sorted(note.partition(":")[2] for note in skipped) == [" no such file", " not listed in metadata.csv"]


@pytest.mark.parametrize(
    ("x", "expected_pattern"),
    [
        (np.where(np.arange(24).reshape(12, 2) == 7, np.nan, 1.0), r"x\[3\] .* NaN"),
        (np.full((12, 3, 3, 3), 9, np.uint8), "data.channels_last"),
        (np.linspace(-4, 4, 12 * 64).reshape(12, 8, 8), "data.range"),
        (np.zeros((12, 9000)), "9000.* 8192"),
        (np.array([{"pickled": True}] * 12), "arrays.npz .*object"),
    ],
)
def test_invalid_array_raises(x, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        load_source(write_npz(x, np.arange(12) % 2))


def test_oversized_image_raises_before_decoding(monkeypatch):
    write_class_directories(*build_noise_images())
    Image.new("1", (13_000, 12_000)).save("class_directories/0/huge.png")
    monkeypatch.setattr(image_module, "_decode_image", None)
    with pytest.raises(InputError, match=r"huge.png: .*150 million"):
        load_source("class_directories")


def test_decode_saturates_and_inverts_encode():
    info = DataInfo(key="", shape=(1, 1, 4), classes=(), counts=(), held_out_counts=())
    assert info.decode(torch.tensor([-9, -1.01, 1.01, 1e9])).tolist() == [0, 0, 255, 255]
    levels = torch.arange(256).byte()
    assert torch.equal(info.decode(info.encode(levels)), levels)


@given(st.lists(st.integers(1, 500), min_size=2, max_size=12), st.integers(1, 400))
def test_balanced_label_prefixes_match_class_proportions(counts, length):
    labels = build_balanced_labels(tuple(counts), length)
    assert np.abs(np.bincount(labels, minlength=len(counts)) - length * np.divide(counts, sum(counts))).max() < 2
    assert labels.tolist() == build_balanced_labels(tuple(counts), 2 * length)[:length].tolist()


def test_recording_skipped_files_does_not_scan_earlier_entries(monkeypatch):
    comparisons = []

    class CountingString(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    monkeypatch.setattr("cfg_core.data.source.escape_invalid_utf8", CountingString)
    source = find_source(DataConfig())
    file_count = 300
    for index in [*range(file_count), 0]:
        source.skip_file(f"{index}.json", "not an image")

    assert len(source.skipped) == file_count
    assert 0 < len(comparisons) < file_count  # A linear search for duplicates would need about 45,000.


PEAK_MEMORY_SCRIPT = """
import re, sys, threading, time
from tests.support import get_first_training_spec, build_test_plan
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker

def record_memory():
    while True:
        peaks.append(int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.003)

peaks = []
threading.Thread(target=record_memory, daemon=True).start()
plan = build_test_plan(f"data.source={sys.argv[1]}", "model.net=mlp", "model.width=8", "train.steps=50")
Trainer(get_first_training_spec(plan), plan.dataset, Worker()).run_remaining_steps()
print(max(peaks) * 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_independent_of_dataset_size(request):
    peaks = []
    for count in (3000, 30_000):  # 37 MB and 369 MB
        x = np.random.default_rng(0).integers(0, 256, (count, 3, 64, 64), np.uint8)
        path = Path(write_npz(x, np.arange(count) % 2)).absolute()
        peaks.append(
            int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path], cwd=request.config.rootpath))
        )
    path.unlink()
    print(f"peak memory {peaks[0] / 1e6:.0f} MB and {peaks[1] / 1e6:.0f} MB")
    assert peaks[1] - peaks[0] < 0.15 * x.nbytes
