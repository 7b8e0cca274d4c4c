"""Loading of non-image arrays and of vector conditions."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cfg_core.data.config import DataConfig
from cfg_core.errors import InputError
from cfg_core.models.prompted import VectorSpace
from tests.data.samples import (
    build_noise_images,
    load_source,
    load_with_messages,
    write_class_directories,
    write_metadata_directory,
    write_npz,
    write_parquet,
)

LABELS = np.arange(40) % 2
IMAGES = build_noise_images(40)[0]
ANGLE = np.arange(40) / 8 - 1
SIZE = np.arange(40) % 7


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=(40, *shape))


def build_waves(channels, length):
    return np.sin(np.linspace(0, 12, length) + 5 * sample_normal(channels, 1))


def build_smooth_images(height, width):
    return np.stack([Image.fromarray(np.float32(image / 255)).resize((width, height), 2) for image in IMAGES])


@pytest.mark.parametrize(
    "x",
    [
        build_waves(2, 64),
        build_waves(2, 8),
        build_waves(32, 32),
        build_waves(9, 128).round(2),
        np.sign(build_waves(2, 64)),
        build_waves(3, 50).transpose(0, 2, 1),
        build_waves(2, 64)[:, None],
        (100 * build_waves(2, 500) + 100).astype(np.uint8),
        sample_normal(4, 32, 32),
        sample_normal(3, 8, 8),
        sample_normal(16, 8, 8) / 3,
        np.tanh(sample_normal(4, 8, 8)),
        np.tanh(sample_normal(4, 4, 4)),
    ],
)
def test_ambiguous_array_requires_kind_and_is_stored_exactly(x):
    with pytest.raises(InputError, match=r"data.kind: .* data.kind=values"):
        load_source(write_npz(x, LABELS))
    dataset = load_source("arrays.npz", kind="values")
    stored = torch.cat([dataset.train[:], dataset.held_out[:]]).numpy()
    assert (dataset.info.shape, dataset.info.is_images) == (x.shape[1:], False)
    assert sorted(sample.tobytes() for sample in stored) == sorted(sample.tobytes() for sample in x.astype(np.float32))


@pytest.mark.parametrize(
    "x",
    [
        build_smooth_images(28, 28),
        build_smooth_images(62, 47),
        np.stack([build_smooth_images(16, 24)] * 3, -1),
        np.stack([IMAGES / 255] * 4, 1),
    ],
)
def test_unambiguous_float_images_need_no_kind(x):
    assert load_source(write_npz(x, LABELS)).info == load_source("arrays.npz", kind="images").info


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_channels_are_standardized_and_decoded_to_original_units(shape):
    units = 10.0 ** np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    dataset = load_source(write_npz((sample_normal(*shape) + 3) * units, LABELS), kind="values")
    encoded = dataset.info.encode(dataset.train[:])
    spread, centre = torch.std_mean(encoded.transpose(0, 1).flatten(1), 1, correction=0)
    assert max(centre.abs().max(), (spread - 1).abs().max()) < 1e-5
    torch.testing.assert_close(
        dataset.info.decode(encoded) / torch.tensor(units), dataset.train[:] / torch.tensor(units), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("source", "options", "expected_pattern"),
    [
        (lambda: write_class_directories(IMAGES, LABELS), {"kind": "values"}, "data.kind=values: .* images"),
        (lambda: write_npz(sample_normal(3), LABELS), {"kind": "images"}, "data.kind=images: .* values"),
        (lambda: write_npz(build_waves(2, 64), LABELS), {"kind": "values", "size": 8}, "data.size=8"),
        (lambda: write_npz(IMAGES, ANGLE), {}, "set data.condition_columns=y"),
        (lambda: write_npz(IMAGES, sample_normal(2)), {}, "set data.condition_columns=y"),
        (lambda: write_npz(IMAGES, ANGLE), {"condition_columns": "angle"}, "no array angle"),
        (lambda: write_npz(IMAGES, ANGLE[1:]), {"condition_columns": "y"}, r"40 samples.*\(39,\)"),
        (lambda: write_npz(IMAGES, ["a"] * 40), {"condition_columns": "y"}, "data.condition_columns: y .*U1"),
        (lambda: write_npz(IMAGES, np.where(ANGLE, 1, np.nan)), {"condition_columns": "y"}, r"y\[8\] .* NaN"),
        (lambda: write_npz(IMAGES, np.ones(40)), {"condition_columns": "y"}, "data.condition_columns: y is 1 "),
        (
            lambda: write_class_directories(IMAGES, LABELS),
            {"condition_columns": "y"},
            r"data.condition_columns=\[y\]: class_directories",
        ),
        (
            lambda: write_metadata_directory(IMAGES, {"y": [1, "big"] * 20}),
            {"condition_columns": "y"},
            "line 3: y is 'big'",
        ),
        (
            lambda: write_metadata_directory(IMAGES, {"y": [1, ""] * 20}),
            {"condition_columns": "y"},
            "line 3: y is missing",
        ),
    ],
)
def test_config_that_conflicts_with_data_raises(source, options, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        load_source(source(), **options)


def test_label_column_conflicts_with_condition_columns():
    with pytest.raises(InputError, match=r"label_column=kind.*condition_columns=\[age\]"):
        DataConfig.from_mapping({"condition_columns": "age", "label_column": "kind"})


@pytest.mark.parametrize(("label_column", "expected_note_count"), [("false", 1), ("species", 1), ("y", 0), (None, 0)])
def test_label_column_that_npz_ignores_is_reported(label_column, expected_note_count):
    np.savez("set.npz", x=IMAGES, y=LABELS, species=SIZE)
    dataset = load_source("set.npz", label_column=label_column)
    assert dataset.info.classes == ("0", "1")
    assert sum(f"data.label_column={label_column}" in note for note in dataset.notes) == expected_note_count


def test_every_format_pairs_images_with_their_conditions():
    columns = {"angle": ANGLE, "size": SIZE, "label": LABELS}
    np.savez("set.npz", x=IMAGES, **columns)
    write_parquet("set.parquet", IMAGES, columns)
    sources = ["set.npz", "set.parquet"]
    sources += [write_metadata_directory(IMAGES, columns, name, name) for name in ("metadata.csv", "metadata.jsonl")]
    sources.append(write_metadata_directory(IMAGES, columns, "commas"))
    metadata_path = Path("commas/metadata.csv")
    metadata_path.write_text(metadata_path.read_text().replace(",", ";").replace(".", ",").replace(",png", ".png"))
    results = [load_with_messages(source, condition_columns=["size", "angle"]) for source in sources]
    assert len({dataset.info.key for dataset, _ in results}) == 1
    assert all("label" in messages for _, messages in results)
    dataset, _ = results[0]
    assert (dataset.info.classes, dataset.info.counts, dataset.info.embedding, dataset.captions) == ((), (32,), 3, [])
    expected_conditions = {
        image.tobytes(): [size, angle] for image, size, angle in zip(IMAGES, SIZE, ANGLE, strict=True)
    }
    for split in (dataset.train, dataset.held_out):
        assert dataset.get_condition_values(split, slice(None)).tolist() == [
            expected_conditions[x.tobytes()] for x in split[:].numpy()
        ]
    conditions = dataset.get_condition_values(dataset.train, slice(None))
    expected = torch.cat([(conditions - conditions.mean(0)) / conditions.std(0, correction=0), torch.zeros(32, 1)], 1)
    torch.testing.assert_close(dataset.get_train_embeddings(np.arange(32)), expected)


def test_key_depends_on_condition_values_and_names():
    np.savez("set.npz", x=IMAGES, a=ANGLE, b=ANGLE)
    np.savez("other.npz", x=IMAGES, a=ANGLE + 1)
    choices = [("set.npz", "a"), ("set.npz", "b"), ("other.npz", "a")]
    assert len({load_source(source, condition_columns=name).info.key for source, name in choices}) == 3


def test_multicolumn_condition_array_is_read_per_split():
    y = np.column_stack([ANGLE, SIZE])
    np.savez("set.npz", x_train=IMAGES[:30], y_train=y[:30], x_test=IMAGES[30:], y_test=y[30:])
    info = load_source("set.npz", condition_columns="y").info
    assert (info.condition_names, info.held_out_counts) == (("y_0", "y_1"), (10,))
    assert info.condition_centre == pytest.approx(y[:30].mean(0))


@given(st.floats(-1e6, 1e6))
def test_condition_embedding_is_separated_from_null(value):
    info = load_source(write_npz(IMAGES, ANGLE), condition_columns="y").info
    condition, null = VectorSpace()(info.embed_conditions([value]))
    assert (condition - null).norm() >= 1
