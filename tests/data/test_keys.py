"""Dataset keys are stable across releases. A changed key would retrain every model."""

import numpy as np
import pytest

from tests.data.samples import (
    load_source,
    write_class_directories,
    write_hub_parquet,
    write_idx,
    write_metadata_directory,
    write_npz,
    write_parquet,
)

# The pixels are computed, because random streams may differ between NumPy versions.
IMAGES = (np.arange(60 * 64).reshape(60, 8, 8) ** 2 % 65521 % 256).astype(np.uint8)
LABELS = np.arange(60) % 3


def write_split_directories(*names):
    for name, rows in zip(names, np.array_split(np.arange(60), len(names)), strict=True):
        write_class_directories(IMAGES[rows], LABELS[rows], f"set/{name}")
    return "set"


def write_parquet_files(*names):
    for name, rows in zip(names, np.array_split(np.arange(60), len(names)), strict=True):
        write_parquet(f"set/{name}.parquet", IMAGES[rows], {"label": LABELS[rows]})
    return "set"


def write_idx_files():
    write_idx("set/train", IMAGES[:30], LABELS[:30])
    write_idx("set/t10k", IMAGES[30:], LABELS[30:])
    return "set"


def write_keras_npz():
    np.savez("set.npz", x_train=IMAGES[:30], y_train=LABELS[:30], x_test=IMAGES[30:], y_test=LABELS[30:])
    return "set.npz"


SOURCES = {
    "digits": lambda: "digits",
    "class directories": lambda: write_class_directories(IMAGES, LABELS),
    "classes with split keywords": lambda: write_class_directories(
        IMAGES, np.array(["car", "train", "test tube"])[LABELS]
    ),
    "subdirectories in classes": lambda: write_class_directories(
        IMAGES, [f"{label}/{n % 2}" for n, label in enumerate(LABELS)]
    ),
    "train alone": lambda: write_split_directories("train"),
    "train and test": lambda: write_split_directories("Train", "Test"),
    "val before test": lambda: write_split_directories("train", "test", "val"),
    "test before a longer name": lambda: write_split_directories("train", "test", "val_set"),
    "train before a longer name": lambda: write_split_directories("train", "test", "train2"),
    "16 bits": lambda: write_class_directories(IMAGES.astype(np.uint16) * 200 + 99, LABELS),
    "metadata": lambda: write_metadata_directory(IMAGES, {"label": LABELS}),
    "one split in a column": lambda: write_metadata_directory(IMAGES, {"label": LABELS, "split": ["test"] * 60}),
    "named classes": lambda: write_hub_parquet(IMAGES, LABELS, class_names=["c", "a", "b"]),
    "unnamed Parquet files": lambda: write_parquet_files("one", "two"),
    "lettered shards": lambda: write_parquet_files("train-a", "train-b", "test"),
    "numbered shards": lambda: write_parquet_files("part-0-af3", "part-1-9be", "test"),
    "split directories": lambda: write_parquet_files("train/train-0", "test/test-0", "validation/validation-0"),
    "IDX": write_idx_files,
    "Keras": write_keras_npz,
    "floats from -1": lambda: write_npz(IMAGES / 128 - 1, LABELS),
    "dark floats": lambda: write_npz((IMAGES / 255) ** 12, LABELS),
    "zeros and ones": lambda: write_npz(IMAGES // 128, LABELS),
    "uneven classes": lambda: write_npz(IMAGES, np.minimum(np.arange(60) // 2, 20)),
    "many vectors": lambda: write_npz(np.arange(120_000).reshape(-1, 2), np.arange(60_000) % 7),
}
EXPECTED_KEYS = {
    "digits": "61c63ec453a9cf9061e7",
    "class directories": "c6bf56c04b3e2bb6a37b",
    "classes with split keywords": "e43551f3ebd4817d9bec",
    "subdirectories in classes": "c6bf56c04b3e2bb6a37b",
    "train alone": "c6bf56c04b3e2bb6a37b",
    "train and test": "1f9fcde2eaed5d91345e",
    "val before test": "961e6bfac3f02a84a452",
    "test before a longer name": "0c17d4b92b40d8a30459",
    "train before a longer name": "0c17d4b92b40d8a30459",
    "16 bits": "8a3b84c6c57740c42f7e",
    "metadata": "c6bf56c04b3e2bb6a37b",
    "one split in a column": "c6bf56c04b3e2bb6a37b",
    "named classes": "89c9545afa1ba3e408ad",
    "unnamed Parquet files": "c6bf56c04b3e2bb6a37b",
    "lettered shards": "10bb30a711e44aa947c4",
    "numbered shards": "10bb30a711e44aa947c4",
    "split directories": "961e6bfac3f02a84a452",
    "IDX": "1f9fcde2eaed5d91345e",
    "Keras": "1f9fcde2eaed5d91345e",
    "floats from -1": "555e4af67560682892a3",
    "dark floats": "39a4339f189a33b025b1",
    "zeros and ones": "08314f93200632cf3362",
    "uneven classes": "df0a1c985cba5ef834d5",
    "many vectors": "a36965c94064c1183d0b",
}


@pytest.mark.parametrize("name", SOURCES)
def test_dataset_key_matches_first_release(name):
    assert load_source(SOURCES[name]()).info.key == EXPECTED_KEYS[name]
