"""The download layouts of well-known datasets either load, or raise an error that names a remedy."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from cfg_core.errors import InputError
from tests.data.samples import (
    build_noise_images,
    get_labelled_samples,
    load_source,
    load_with_messages,
    save_image,
    to_labelled_samples,
    write_class_directories,
    write_hub_parquet,
    write_idx,
    write_npz,
    write_parquet,
)

IMAGES, LABELS = build_noise_images(24)


def write_layout(*paths):
    """Write five images under each of `paths` that ends in a slash, and a text file at each other path."""
    images = iter(build_noise_images(5 * len(paths))[0])
    for path in paths:
        if path.endswith("/"):
            for index in range(5):
                save_image(next(images), f"set/{path}{index}.png")
        else:
            Path("set", path).parent.mkdir(parents=True, exist_ok=True)
            Path("set", path).write_text("x")
    return "set"


SUPPORTED_LAYOUTS = {
    "Tiny ImageNet": (
        "train/a/images/ train/a/a_boxes.txt train/b/images/ val/images/ val/val_annotations.txt test/images/",
        (8, 2),
        "the val split, since it has no labels",
    ),
    "ImageNet": ("train/a/ train/b/ val/", (8, 2), "the val split, since it has no labels"),
    "AFHQ": ("afhq/train/a/ afhq/train/b/ afhq/val/a/ afhq/val/b/", (10, 10), "directory afhq"),
    "Intel scenes": (
        "seg_train/seg_train/a/ seg_train/seg_train/b/ seg_test/seg_test/a/ seg_test/seg_test/b/ seg_pred/seg_pred/",
        (10, 10),
        "the seg_pred split",
    ),
    "Fruits-360": (
        "Training/a/ Training/b/ Test/a/ Test/b/ test-multiple_fruits/ papers/paper.pdf",
        (10, 10),
        "the test-multiple_fruits split",
    ),
}
NESTED_LAYOUTS = {
    "CUB": ("CUB/images/a/ CUB/images/b/ CUB/parts/parts.txt CUB/train_test_split.txt attributes.txt", "CUB/images"),
    "Food-101": ("images/a/ images/b/ meta/train.txt meta/test.txt", "images"),
    "Stanford Dogs": ("Images/a/ Images/b/ Annotation/a/0", "Images"),
    "ImageNet from Kaggle": (
        "Annotations/CLS-LOC/0.xml Data/CLS-LOC/train/a/ Data/CLS-LOC/train/b/ Data/CLS-LOC/val/",
        "Data/CLS-LOC",
    ),
}
UNSUPPORTED_LAYOUTS = {
    "Flowers": ("jpg/ segmim/ imagelabels.mat setid.mat", "metadata.csv"),
    "Oxford Pets": ("images/ annotations/trimaps/ annotations/trainval.txt", "metadata.csv"),
    "CelebA": ("img_align_celeba/ list_attr_celeba.txt list_eval_partition.txt", "metadata.csv"),
    "CelebA from Kaggle": ("img_align_celeba/img_align_celeba/ list_attr_celeba.csv", "metadata.csv"),
    "COCO": ("train2017/ val2017/ annotations/captions_train2017.json", "metadata.csv"),
    "SVHN's photographs": ("train/ train/digitStruct.mat test/ extra/", "metadata.csv"),
    "SVHN": ("train_32x32.mat test_32x32.mat", "x_train, y_train"),
    "STL-10": ("stl10_binary/train_X.bin stl10_binary/train_y.bin stl10_binary/test_X.bin", "x_train, y_train"),
    "CIFAR's pickles": ("cifar-10-batches-py/data_batch_1 cifar-10-batches-py/test_batch", "cifar10"),
    "CIFAR's binaries": ("data_batch_1.bin test_batch.bin", "cifar10"),
    "ImageNet's archives": ("train/n01.tar train/n02.tar val/", "Unpack"),
    "MedMNIST directory": ("pathmnist.npz bloodmnist.npz", "bloodmnist.npz, set data.source"),
}


@pytest.mark.parametrize("name", SUPPORTED_LAYOUTS)
def test_supported_layout_loads(name):
    layout, sizes, expected_message = SUPPORTED_LAYOUTS[name]
    dataset, messages = load_with_messages(write_layout(*layout.split()))
    assert (dataset.info.classes, (len(dataset.train), len(dataset.held_out))) == (("a", "b"), sizes)
    assert expected_message in messages


@pytest.mark.parametrize("name", NESTED_LAYOUTS)
def test_nested_layout_error_names_class_parent_directory(name):
    layout, subdirectory = NESTED_LAYOUTS[name]
    with pytest.raises(InputError, match=re.escape(f"data.source to {Path('set', subdirectory).absolute()}.")):
        load_source(write_layout(*layout.split()))
    assert load_source(f"set/{subdirectory}").info.classes == ("a", "b")


@pytest.mark.parametrize("name", UNSUPPORTED_LAYOUTS)
def test_unsupported_layout_error_names_remedy(name):
    layout, expected_remedy = UNSUPPORTED_LAYOUTS[name]
    with pytest.raises(InputError, match=expected_remedy):
        load_source(write_layout(*layout.split()))


def test_unsupported_file_format_error_suggests_npz():
    with pytest.raises(InputError, match="x_train, y_train"):
        load_source(write_layout("train_32x32.mat") + "/train_32x32.mat")


def test_medmnist_uses_validation_split():
    rows = {"train": slice(12), "val": slice(12, 18), "test": slice(18, 24)}
    images = {f"{split}_images": IMAGES[selection] for split, selection in rows.items()}
    np.savez("set.npz", **images, **{f"{split}_labels": LABELS[selection, None] for split, selection in rows.items()})
    dataset = load_source("set.npz")
    assert get_labelled_samples(dataset, dataset.held_out) == to_labelled_samples(IMAGES[12:18], LABELS[12:18])


def test_unused_arrays_are_reported_and_not_unpickled():
    np.savez("set.npz", x=IMAGES, y=LABELS, train_idx=[0, 1], x_mean=IMAGES[0], about=np.array({"by": "me"}))
    dataset, messages = load_with_messages("set.npz")
    assert dataset.info.key == load_source(write_npz(IMAGES, LABELS)).info.key
    assert all(f"the array {name}" in messages for name in ("train_idx", "x_mean", "about"))


def test_emnist_is_selected_by_file_and_transposed():
    for name in ("digits", "letters"):
        write_idx(f"set/emnist-{name}-train", IMAGES[:12].transpose(0, 2, 1), LABELS[:12])
        write_idx(f"set/emnist-{name}-test", IMAGES[12:].transpose(0, 2, 1), LABELS[12:])
    with pytest.raises(InputError, match="several datasets") as error_info:
        load_source("set")
    dataset = load_source(str(error_info.value).splitlines()[-1].strip())
    assert get_labelled_samples(dataset, dataset.held_out) == to_labelled_samples(IMAGES[12:], LABELS[12:])


def test_torchvision_layout_error_names_idx_file():
    write_idx("set/KMNIST/raw/train", IMAGES[:12], LABELS[:12])
    write_idx("set/KMNIST/raw/t10k", IMAGES[12:], LABELS[12:])
    with pytest.raises(InputError, match="ubyte") as error_info:
        load_source("set")
    assert load_source(re.search(r"(/\S+-ubyte)", str(error_info.value))[1]).info.held_out_counts == (6, 6)


@pytest.mark.parametrize("pattern", ["{config}/{split}-00000-of-00001.parquet", "{config}/{split}/0000.parquet"])
def test_multiple_hub_configurations_error_lists_loadable_paths(pattern):
    for config in ("cropped", "full"):
        for split, rows in (("train", slice(12)), ("test", slice(12, 24))):
            write_parquet("set/" + pattern.format(config=config, split=split), IMAGES[rows], {"label": LABELS[rows]})
    with pytest.raises(InputError, match="several datasets") as error_info:
        load_source("set")
    assert load_source(str(error_info.value).splitlines()[-1].strip()).info.held_out_counts == (6, 6)


def test_held_out_directory_can_be_source():
    write_parquet("set/test/0000.parquet", IMAGES, {"label": LABELS})
    assert (
        load_source("set/test").info.key
        == load_source(write_class_directories(IMAGES, LABELS, "class_directories/test")).info.key
    )


def test_non_utf8_names_are_escaped(cli):
    cafe = os.fsdecode(b"caf\xe9")
    cafo = os.fsdecode(b"caf\xf6")
    write_class_directories(IMAGES, np.array([cafe, cafo])[LABELS], "set")
    Path("set", cafe, f"{cafo}.txt").touch()
    dataset, messages = load_with_messages("set")
    assert dataset.info.classes == (r"caf\xe9", r"caf\xf6")
    assert r"caf\xe9/caf\xf6.txt" in messages
    assert r"caf\xe9" in cli("plan", "data.source=set")
    write_hub_parquet(IMAGES, LABELS, f"parquet/{cafe}")
    assert load_source("parquet").info.classes == ("0", "1")
    Path("set").rename(cafe)
    assert re.search(r"\b24\b.*\b24\b", cli("score", cafe, cafe, "score.judge_steps=1"))
