"""Tests of data in the caller's memory, which must give the same data set as a file with the same content."""

import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from cfg_core.config.loading import load_study
from cfg_core.data.loading import load_dataset
from cfg_core.errors import InputError
from cfg_core.user_code.live import use_live_objects
from cfg_core.utils.cache import get_cache_directory
from tests.support import build_two_class_images

IMAGES, LABELS = build_two_class_images(40)
CLASS_NAMES = ["night", "day"]  # They are not in alphabetical order.
FLOAT_IMAGES = torch.from_numpy(IMAGES)[:, None] / 255


class ItemDataset(Dataset):
    """A data set whose item at an index is `get_item(index)`."""

    def __init__(self, get_item, length=40, classes=None):
        self.get_item, self.length, self.classes = get_item, length, classes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_item(index)


class ShuffledStream(IterableDataset):
    def __iter__(self):
        return ((FLOAT_IMAGES[index], LABELS[index]) for index in torch.randperm(40).tolist())


def load_data(source, **options):
    """Return the data set of `source` with the `data` keys `options`, and its skipped parts."""
    with use_live_objects():
        return load_dataset(load_study({"data": {"source": source, **options}}).data)


def compute_key(source, **options):
    return load_data(source, **options)[0].info.key


def compute_npz_key(arrays, **options):
    np.savez("data.npz", **arrays)
    return compute_key("data.npz", **options)


def get_pil_item(index):
    return Image.fromarray(IMAGES[index]), LABELS[index]


def build_frame():
    values = np.random.default_rng(0).normal(size=(40, 2))
    return pd.DataFrame({"width": values[:, 0], "height": values[:, 1], "label": np.array(["a", "b"])[LABELS]})


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.parametrize(
    "source",
    [
        {"x": IMAGES, "y": LABELS},
        {"images": FLOAT_IMAGES.clone().requires_grad_(), "labels": LABELS.tolist()},
        {"x": list(torch.from_numpy(IMAGES).bfloat16()), "y": pd.Series(LABELS, dtype=object)},
        TensorDataset(FLOAT_IMAGES * 2 - 1, torch.from_numpy(LABELS)),
        ItemDataset(get_pil_item),
        ItemDataset(get_pil_item, classes=["crane", "crane"]),
        ItemDataset(lambda index: {"image": IMAGES[index], "label": int(LABELS[index]), "path": f"{index}.png"}),
        ShuffledStream(),
    ],
)
def test_live_images_have_key_of_npz_file(source):
    assert compute_key(source) == compute_npz_key({"x": IMAGES, "y": LABELS})


def test_changed_value_changes_key():
    arrays = {"x": IMAGES.copy(), "y": LABELS}
    key = compute_key(arrays)
    arrays["x"][3, 0, 0] += 1
    assert compute_key(arrays) != key


@pytest.mark.parametrize("get_item", [get_pil_item, lambda index: (FLOAT_IMAGES[index], LABELS[index])])
def test_mapping_of_splits_has_declared_classes_and_held_out_split(get_item):
    dataset = ItemDataset(get_item, classes=CLASS_NAMES)
    info = load_data({"train": Subset(dataset, range(30)), "test": Subset(dataset, range(30, 40))})[0].info
    assert (info.classes, info.counts, info.held_out_counts) == (tuple(CLASS_NAMES), (15, 15), (5, 5))


def test_data_frame_has_key_of_csv_file():
    frame = build_frame()
    frame.to_csv("data.csv", index=False)
    assert compute_key(frame.sample(frac=1, random_state=0)) == compute_key("data.csv")


@pytest.mark.slow
def test_hugging_face_dataset_has_key_of_its_parquet_file(datasets):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASS_NAMES))
    dataset = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, IMAGES)), "label": LABELS}, features)
    dataset = dataset.shuffle(seed=0).select(range(36))
    dataset.to_parquet("images.parquet")
    expected_key = compute_key("images.parquet")

    def normalize_batch(batch):
        return batch | {"image": [torch.tensor(np.array(image))[None] / 127.5 - 1 for image in batch["image"]]}

    assert compute_key(dataset) == expected_key
    assert compute_key(dataset.with_format("torch")) == expected_key
    assert compute_key(dataset.with_transform(normalize_batch)) == expected_key
    assert compute_key(dataset.to_iterable_dataset()) == expected_key
    assert load_data(dataset.train_test_split(6, seed=0))[0].info.classes == tuple(CLASS_NAMES)

    paths = [f"{index}.png" for index in range(40)]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    path_dataset = datasets.Dataset.from_dict({"image": paths, "label": LABELS}).cast_column("image", datasets.Image())
    assert compute_key(path_dataset) == compute_npz_key({"x": IMAGES, "y": LABELS})

    frame = build_frame()
    assert compute_key(datasets.Dataset.from_pandas(frame)) == compute_key(frame)
    arrays = {"x": frame[["width", "height"]].to_numpy(), "y": LABELS}
    assert compute_key(datasets.Dataset.from_dict(arrays)) == compute_npz_key(arrays)


def test_several_conditions_have_key_of_file():
    arrays = {"x": IMAGES, "y": LABELS, "angle": np.linspace(0.5, 3, 40), "mask": IMAGES[:, ::2, ::2]}
    conditions = ["label", "angle", "mask"]
    expected_key = compute_npz_key(arrays, conditions=conditions)

    def get_item(index):
        return {name: array[index] for name, array in arrays.items()}

    def get_image_item(index):
        images = {"image": Image.fromarray(IMAGES[index]), "mask": Image.fromarray(arrays["mask"][index])}
        return images | {"label": LABELS[index], "angle": arrays["angle"][index]}

    for source in (arrays, ItemDataset(get_item), ItemDataset(get_image_item)):
        info = load_data(source, conditions=conditions)[0].info
        assert [condition.kind for condition in info.conditions] == ["class", "vector", "image"]
        assert info.key == expected_key

    frame = build_frame().assign(angle=arrays["angle"])
    frame.to_csv("data.csv", index=False)
    assert compute_key(frame, conditions=conditions[:2]) == compute_key("data.csv", conditions=conditions[:2])


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1), np.random.default_rng().random])
def test_random_augmentation_is_rejected_without_changing_random_state(draw):
    def get_item(index):
        return FLOAT_IMAGES[index].flip(-1) if draw() < 0.5 else FLOAT_IMAGES[index], LABELS[index]

    def get_states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    states = get_states()
    with pytest.raises(InputError, match=r"data\.flips"):
        load_data(ItemDataset(get_item))
    assert get_states() == states


def test_normalized_images_require_their_range():
    mean, std = 0.13, 0.31
    dataset = TensorDataset((FLOAT_IMAGES - mean) / std, torch.from_numpy(LABELS))
    with pytest.raises(InputError, match=r"data\.range"):
        load_data(dataset)
    assert compute_key(dataset, range=[-mean / std, (1 - mean) / std]) == compute_key({"x": IMAGES, "y": LABELS})


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        (IMAGES, "ndarray"),
        (DataLoader(ItemDataset(get_pil_item)), "DataLoader"),
        ({"x": [[1.0], [1.0, 2.0]], "y": [0, 1]}, "x in <live>:dict"),
        ({"x": IMAGES, "y": [None] * 40}, "y in <live>:dict"),
        ({"train": build_frame(), "y": LABELS}, "'y'"),
        ({"../train": build_frame()}, "'../train'"),
        (build_frame().assign(width=[np.nan, *np.linspace(0, 1, 39)]), "<live>:DataFrame, row"),
        (ItemDataset(get_pil_item, length=0), "ItemDataset"),
        (ItemDataset(lambda index: (np.zeros(2 + index), 0)), "item 1"),
        (ItemDataset(lambda index: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_invalid_data_is_rejected_and_leaves_no_files(source, expected_text):
    with pytest.raises(InputError, match=r"data\.source") as error:
        load_data(source)
    assert expected_text in str(error.value)
    assert "scratch" not in str(error.value)
    assert not [path for path in get_cache_directory("scratch").iterdir() if path.is_dir()]


def test_data_is_read_once_for_repeated_plans():
    indices = []
    with use_live_objects():
        config = load_study({"data.source": ItemDataset(lambda index: indices.append(index) or get_pil_item(index))})
        key = load_dataset(config.data)[0].info.key
        indices.clear()
        assert load_dataset(config.data)[0].info.key == key
    assert not indices


@pytest.mark.slow
@pytest.mark.parametrize("is_mapping", [True, False])
def test_large_data_is_not_copied_in_memory(is_mapping):
    images = np.random.default_rng(0).random((4000, 3, 64, 64), np.float32)
    labels = np.arange(4000) % 2
    source = {"x": images, "y": labels} if is_mapping else ItemDataset(lambda i: (images[i], labels[i]), 4000)
    tracemalloc.start()
    try:
        load_data(source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 4
