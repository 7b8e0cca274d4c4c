"""Tests of `data.conditions`: decoding from each kind of source, content keys, and the refusal of bad input."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import Dataset, is_dataset_cached
from cfg_core.data.loading import load_dataset
from cfg_core.errors import InputError
from cfg_core.storage.dataset_transfer import fetch_dataset, upload_dataset
from cfg_core.storage.store import Store
from tests.data.test_cache import FakeTextEncoder

COUNT = 40
GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.integers(0, 256, (COUNT, 8, 8), np.uint8)
IMAGES[:, 0, 0] = np.arange(COUNT)  # The first pixel identifies the sample.
COLUMNS = {
    "label": np.arange(COUNT) % 2,
    "style": np.array(["bold", "italic", "plain"])[np.arange(COUNT) % 3],
    "caption": np.array([f"picture {index % 7}" for index in range(COUNT)]),
    "pose": GENERATOR.normal(size=(COUNT, 2)).astype(np.float32),
    "sketch": GENERATOR.integers(0, 256, (COUNT, 4, 4), np.uint8),
}
EVERY_KIND = ["sketch", "style", "caption", "pose"]
LOW_RESOLUTION = {"name": "low_resolution", "downsample": 4}


@pytest.fixture(autouse=True)
def _fake_text_encoder(monkeypatch):
    monkeypatch.setattr("cfg_core.data.ingest.TextEncoder", FakeTextEncoder)


def load_conditions(source, conditions=None, **options):
    return load_dataset(DataConfig.from_mapping({"source": str(source), "conditions": conditions, **options}))[0]


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_arrays(path="arrays.npz", order=slice(None), **overrides):
    arrays = {"x": IMAGES, **COLUMNS, **overrides}
    np.savez(path, **{name: array[order] for name, array in arrays.items()})
    return path


def write_parquet_images():
    columns = {name: values.tolist() for name, values in COLUMNS.items()}
    columns["sketch"] = [{"bytes": encode_png(pixels), "path": None} for pixels in COLUMNS["sketch"]]
    pq.write_table(pa.table(columns | {"target": list(map(encode_png, IMAGES))}), "images.parquet")
    return "images.parquet"


def write_image_files(directory, images):
    Path(directory).mkdir(parents=True)
    for index, pixels in enumerate(images):
        Path(directory, f"{index}.png").write_bytes(encode_png(pixels))
    return [f"{Path(directory).name}/{index}.png" for index in range(len(images))]


def write_metadata():
    columns = {name: values.tolist() for name, values in COLUMNS.items()}
    columns["file_name"] = write_image_files("listed/targets", IMAGES)
    columns["sketch"] = write_image_files("listed/sketches", COLUMNS["sketch"])
    pd.DataFrame(columns).to_json("listed/metadata.jsonl", orient="records", lines=True, double_precision=15)
    return "listed"


def write_table(**overrides):
    columns = {"a": np.arange(COUNT) / 2, "b": COLUMNS["pose"][:, 1], "Style": COLUMNS["style"]}
    pd.DataFrame(columns | {"dose": COLUMNS["pose"][:, 0], **overrides}).to_csv("table.csv", index=False)
    return "table.csv"


@pytest.mark.parametrize("write_source", [write_arrays, write_parquet_images, write_metadata])
def test_every_condition_is_aligned_with_sample_in_every_format(write_source):
    dataset = load_conditions(write_source(), EVERY_KIND)

    assert [condition.kind for condition in dataset.info.conditions] == ["image", "class", "caption", "vector"]
    assert dataset.info.classes == ("bold", "italic", "plain")
    assert dataset.info.key == load_conditions(write_arrays("reversed.npz", slice(None, None, -1)), EVERY_KIND).info.key
    assert len(dataset.train) + len(dataset.held_out) == COUNT
    for split in (dataset.train, dataset.held_out):
        rows = split[:][:, 0, 0, 0].numpy()
        values = dataset.get_raw_conditions(split, slice(None))
        assert np.array_equal(values["sketch"][:, 0], COLUMNS["sketch"][rows])
        assert np.array_equal(values["style"], rows % 3)
        assert values["caption"] == COLUMNS["caption"][rows].tolist()
        assert np.array_equal(values["pose"], COLUMNS["pose"][rows])

        sketch, style, caption, pose = dataset.get_condition_inputs(split, np.arange(len(split)))
        assert torch.allclose(sketch, values["sketch"] / 127.5 - 1)
        assert torch.equal(style, values["style"])
        assert torch.equal(caption, FakeTextEncoder("")(values["caption"]))
        assert torch.equal(pose, dataset.info.conditions[3].data.embed_conditions(values["pose"]))


def test_key_covers_every_condition_and_their_order():
    keys = {load_conditions(write_arrays(), EVERY_KIND).info.key}
    keys.add(load_conditions(write_arrays(), ["style", "sketch", "caption", "pose"]).info.key)
    for name in EVERY_KIND:
        keys.add(load_conditions(write_arrays(**{name: np.roll(COLUMNS[name], 1, 0)}), EVERY_KIND).info.key)
    assert len(keys) == 6


@pytest.mark.parametrize(
    ("write_source", "condition", "options"),
    [
        (write_arrays, "label", {}),
        (write_arrays, "pose", {"condition_columns": "pose"}),
        (write_metadata, "style", {"label_column": "style", "caption_column": False}),
        (write_metadata, "caption", {}),
        (write_table, "style", {"label_column": "style"}),
        (write_table, {"name": "input", "columns": ["dose", "b"]}, {"condition_columns": ["dose", "b"]}),
    ],
)
def test_single_condition_equals_the_keys_for_one_condition(write_source, condition, options):
    source = write_source()
    assert load_conditions(source, [condition]).info == load_conditions(source, **options).info


def test_downsampled_condition_is_the_block_mean():
    dataset = load_conditions(write_arrays(), [LOW_RESOLUTION, "label"])
    samples = dataset.info.encode(dataset.train[:4])

    low_resolution, labels = dataset.get_condition_inputs(dataset.train, slice(4))
    assert torch.allclose(low_resolution, torch.nn.functional.avg_pool2d(samples, 4), atol=0.51 / 127.5)
    assert labels.tolist() == dataset.train.labels[:4].tolist()


def test_image_condition_needs_no_labels():
    write_image_files("flat", IMAGES)
    info = load_conditions("flat", LOW_RESOLUTION).info
    assert (info.classes, info.counts, info.conditions[0].data.shape) == ((), (32,), (1, 2, 2))


@pytest.mark.parametrize("write_source", [write_arrays, write_metadata])
def test_image_condition_is_resized_by_the_factor_of_the_samples(write_source):
    info = load_conditions(write_source(), ["sketch"], size=4).info
    assert (info.shape, info.conditions[0].data.shape) == ((1, 4, 4), (1, 2, 2))


def test_table_takes_file_names_and_its_key_follows_their_content():
    source = write_table(view=write_image_files("views", IMAGES))
    info = load_conditions(source, ["view", "style", "dose"]).info
    assert info.columns == ("a", "b")
    assert [condition.kind for condition in info.conditions] == ["image", "class", "vector"]

    Path("views/3.png").write_bytes(encode_png(255 - IMAGES[3]))
    assert load_conditions(source, ["view", "style", "dose"]).info.key != info.key


def test_unusable_condition_is_rejected_or_skips_sample():
    config = DataConfig(source=write_metadata(), conditions=["sketch", "label"])
    assert not [description for description in load_dataset(config)[1] if ".png" in description]

    Path("listed/sketches/3.png").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"(?s)^data.conditions.*line 4, sketch"):
        load_dataset(config)
    dataset = load_conditions("listed", ["sketch", "label"], skip_bad=True)
    rows = dataset.train[:][:, 0, 0, 0].numpy()
    assert len(rows) + len(dataset.held_out) == COUNT - 1
    assert np.array_equal(
        dataset.get_raw_conditions(dataset.train, slice(None))["sketch"][:, 0], COLUMNS["sketch"][rows]
    )


def test_rare_class_of_a_later_condition_is_trained_on():
    names = np.array([f"class {index}" for index in range(COUNT)])
    names[COUNT // 2 :] = "common"
    dataset = load_conditions(write_arrays(style=names), ["label", {"name": "style", "kind": "class"}])
    assert min(dataset.info.conditions[1].data.counts) == 1


def test_views_are_transferred_and_verified_with_their_dataset(monkeypatch, tmp_path):
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "driver"))
    info = load_conditions(write_arrays(), ["label", "style", "sketch"]).info
    store = Store(str(tmp_path / "out"))
    upload_dataset(store, info.key)

    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "worker"))
    view = fetch_dataset(store, info.conditions[1].data.key)
    assert view.info.classes == ("bold", "italic", "plain")
    assert torch.equal(view.held_out[:], Dataset(info.key).held_out[:])
    (view.directory / "condition2-samples.bin").write_bytes(b"truncated")
    assert not is_dataset_cached(info.key)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_condition_images():
    sketches = np.random.default_rng(0).integers(0, 256, (8000, 3, 64, 64), np.uint8)
    np.savez("large.npz", x=sketches[:, :, ::-1], sketch=sketches)
    tracemalloc.start()
    try:
        load_conditions("large.npz", "sketch")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sketches.nbytes / 3


@pytest.mark.parametrize(
    ("conditions", "arrays", "expected"),
    [
        (["label", "absent"], {}, "absent"),
        (["label", "style"], {"style": COLUMNS["style"][:-1]}, r"style.*\(39,\).*40"),
        (["label", "style"], {"style": np.zeros(COUNT, int)}, "style.*'0'"),
        (["label", "style"], {"style": np.where(np.arange(COUNT) == 5, "", COLUMNS["style"])}, "row 5: style"),
        (["label", "style"], {"style": np.arange(COUNT)}, "style has 40 .*kind: vector"),
        (["label", "pose"], {"pose": np.full((COUNT, 2), np.inf)}, "row 0: pose"),
        (["label", "pose"], {"pose": np.ones((COUNT, 2))}, "pose_0 is 1"),
        ([{"name": "pose", "kind": "class"}], {}, "row 0: pose"),
        ([{"name": "style", "kind": "image"}], {}, "row 0: style='bold'"),
        ([{"name": "style", "kind": "vector"}], {}, "row 0: style='bold'"),
        (["sketch"], {"sketch": COLUMNS["sketch"] * 7.5}, "sketch.*range"),
        (["sketch"], {"sketch": np.full((COUNT, 4, 4), np.nan)}, "sketch.*NaN"),
        (["sketch"], {"sketch": np.zeros((COUNT, 4, 4), np.uint8)}, "sketch"),
        ([{"name": "small", "downsample": 3}], {}, "downsample=3.*8×8"),
        ([LOW_RESOLUTION], {"x": COLUMNS["pose"]}, r"downsample=4.*\(2,\)"),
    ],
)
def test_bad_arrays_are_rejected_with_the_key(conditions, arrays, expected):
    with pytest.raises(InputError, match=f"^data.conditions: .*{expected}"):
        load_conditions(write_arrays(**arrays), conditions)


@pytest.mark.parametrize("write_source", [write_table, write_metadata, write_parquet_images, lambda: "digits"])
def test_missing_column_is_rejected_with_the_key(write_source):
    with pytest.raises(InputError, match=r"^data.conditions: .*'absent'"):
        load_conditions(write_source(), ["absent"])


@pytest.mark.parametrize(
    "values",
    [
        {"conditions": list("abcde")},
        {"conditions": ["a", "a"]},
        {"conditions": ["a", {"name": "b", "columns": "a"}]},
        {"conditions": ["a.b"]},
        {"conditions": ["search"]},
        {"conditions": ["start"]},
        {"conditions": [{"name": "a", "downsample": 1}]},
        {"conditions": [{"name": "a", "downsample": 2, "kind": "class"}]},
        {"conditions": [{"name": "a", "columns": ["b", "c"], "kind": "image"}]},
        {"conditions": ["a"], "condition_columns": ["b"]},
    ],
)
def test_invalid_config_is_rejected(values):
    with pytest.raises(InputError, match="conditions"):
        DataConfig.from_mapping(values)
