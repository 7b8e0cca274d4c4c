"""Detection of training and held-out splits in every source format."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.data.dataset import is_dataset_cached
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
    write_metadata_directory,
    write_npz,
    write_parquet,
)

IMAGES, LABELS = build_noise_images(24)
TRAIN_ROWS = slice(12)
HELD_OUT_ROWS = slice(12, 18)
EXTRA_ROWS = slice(18, 24)
SPLIT_NAME_PAIRS = [
    *(("train", word) for word in ("validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation")),
    ("Training", "Testing"),
    ("TRAIN", "TEST"),
    ("tRaIn", "vAL"),
    ("train_set", "test_set"),
    ("training-data", "Test Set"),
    ("trainset", "testset"),
    ("TrainImages", "ValImages"),
    ("seg_train", "seg_test"),
    ("train2017", "val2017"),
    ("trainval", "holdout"),
    ("train", "held_out"),
    ("trn", "tst"),
    ("trainsamples", "testsamples"),
]


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    """Isolate the cache, because most of these tests produce the same key and must not reuse decoded data."""
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "cache"))


# Each writer saves {split: (images, labels)} in one layout, and returns the value of data.source.


def write_split_directories(splits):
    for name, split in splits.items():
        write_class_directories(*split, f"set/{name}")
    return "set"


def write_metadata_per_split(splits):
    for name, (images, labels) in splits.items():
        write_metadata_directory(images, {"label": labels}, f"set/{name}")
    return "set"


def write_parquet_files(splits):
    for name, split in splits.items():
        write_hub_parquet(*split, "set", name)
    return "set"


def write_parquet_directories(splits):
    for name, (images, labels) in splits.items():
        write_parquet(f"set/default/{name}/0000.parquet", images[:4], {"label": labels[:4]})
        write_parquet(f"set/default/{name}/0001.parquet", images[4:], {"label": labels[4:]})
    return "set"


def concatenate_splits(splits):
    """Return the images of all `splits`, and their label and split columns."""
    images, labels = (np.concatenate(arrays) for arrays in zip(*splits.values(), strict=True))
    split_names = []
    for name, (split_images, _) in splits.items():
        split_names.extend([name] * len(split_images))
    return images, {"label": labels, "split": split_names}


def write_parquet_split_column(splits):
    write_parquet("set/data/train-00000-of-00001.parquet", *concatenate_splits(splits))
    return "set"


def write_csv_split_column(splits):
    return write_metadata_directory(*concatenate_splits(splits))


def write_jsonl_split_column(splits):
    return write_metadata_directory(*concatenate_splits(splits), name="metadata.jsonl")


def write_splits_in_metadata_paths(splits, pattern="images/{split}/{index}.png"):
    rows = []
    for name, split in splits.items():
        for index, (image, label) in enumerate(zip(*split, strict=True)):
            rows.append({"file_name": pattern.format(split=name, index=index), "label": label})
            save_image(image, f"set/{rows[-1]['file_name']}")
    pd.DataFrame(rows).to_csv("set/metadata.csv", index=False)
    return "set"


def write_splits_in_file_names(splits):
    return write_splits_in_metadata_paths(splits, "{split}_{index:03}.png")


def write_splits_below_classes(splits):
    for name, split in splits.items():
        for index, (image, label) in enumerate(zip(*split, strict=True)):
            save_image(image, f"set/{label}/{name}/{index}.png")
    return "set"


def write_arrays_per_split(splits, patterns=("x_{}", "y_{}")):
    image_pattern, label_pattern = patterns
    arrays = {}
    for name, (images, labels) in splits.items():
        arrays[image_pattern.format(name)] = images
        arrays[label_pattern.format(name)] = labels
    np.savez("set.npz", **arrays)
    return "set.npz"


def write_npz_split_column(splits):
    images, columns = concatenate_splits(splits)
    np.savez("set.npz", x=images, y=columns["label"], split=columns["split"])
    return "set.npz"


SPLIT_WRITERS = [
    write_split_directories,
    write_metadata_per_split,
    write_parquet_files,
    write_parquet_directories,
    write_parquet_split_column,
    write_csv_split_column,
    write_jsonl_split_column,
    write_splits_in_metadata_paths,
    write_splits_below_classes,
    write_arrays_per_split,
    write_npz_split_column,
]


def build_splits(**rows):
    """Map each split name to the (images, labels) that its rows select."""
    return {name: (IMAGES[selection], LABELS[selection]) for name, selection in rows.items()}


def assert_splits(dataset, train=TRAIN_ROWS, held_out=HELD_OUT_ROWS):
    assert get_labelled_samples(dataset, dataset.train) == to_labelled_samples(IMAGES[train], LABELS[train])
    assert get_labelled_samples(dataset, dataset.held_out) == to_labelled_samples(IMAGES[held_out], LABELS[held_out])


def compute_train_only_key():
    return load_source(write_npz(IMAGES[TRAIN_ROWS], LABELS[TRAIN_ROWS])).info.key


@pytest.mark.parametrize("write_source", [*SPLIT_WRITERS, write_splits_in_file_names])
def test_split_name_spelling_does_not_change_key(write_source, monkeypatch, tmp_path):
    keys = set()
    for number, (train, held_out) in enumerate(SPLIT_NAME_PAIRS):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        dataset, messages = load_with_messages(
            write_source(build_splits(**{train: TRAIN_ROWS, held_out: HELD_OUT_ROWS}))
        )
        assert_splits(dataset)
        assert "split" not in messages
        keys.add(dataset.info.key)
    assert len(keys) == 1


@pytest.mark.parametrize(
    "patterns",
    [("X_{}", "Y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y"), ("X{}", "y{}"), ("{}_set_x", "{}_set_y")],
)
def test_array_naming_conventions_are_detected(patterns):
    assert_splits(load_source(write_arrays_per_split(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS), patterns)))


@pytest.mark.parametrize(("train", "held_out"), [("train", "t10k"), ("Training", "test"), ("k-train", "k-val")])
def test_idx_splits_are_detected(train, held_out):
    for name, split in build_splits(**{train: TRAIN_ROWS, held_out: HELD_OUT_ROWS}).items():
        write_idx(f"set/{name}", *split)
    assert_splits(load_source("set"))


@pytest.mark.parametrize("write_source", SPLIT_WRITERS)
@pytest.mark.parametrize("third", ["test", "ood", "train_extra"])
def test_third_split_is_skipped_and_reported(write_source, third):
    dataset, messages = load_with_messages(
        write_source(build_splits(train=TRAIN_ROWS, val=HELD_OUT_ROWS, **{third: EXTRA_ROWS}))
    )
    assert_splits(dataset)
    assert f"{third} split, since" in messages


@pytest.mark.parametrize(
    "write_source", [write_source for write_source in SPLIT_WRITERS if write_source is not write_splits_below_classes]
)
def test_unknown_split_beside_train_is_skipped_and_reported(write_source):
    dataset, messages = load_with_messages(write_source(build_splits(train=TRAIN_ROWS, ood=HELD_OUT_ROWS)))
    assert dataset.info.key == compute_train_only_key()
    assert "ood split, since" in messages


@pytest.mark.parametrize("write_source", SPLIT_WRITERS)
def test_missing_training_split_raises(write_source):
    with pytest.raises(InputError, match=r"(?s)no split named train.*val"):
        load_source(write_source(build_splits(val=TRAIN_ROWS, test=HELD_OUT_ROWS)))


@pytest.mark.parametrize(
    "write_source", [write_split_directories, write_parquet_files, write_csv_split_column, write_arrays_per_split]
)
def test_single_unknown_split_is_used_for_training_and_reported(write_source):
    dataset = load_source(write_source(build_splits(learn=TRAIN_ROWS, test=HELD_OUT_ROWS)))
    assert_splits(dataset)
    assert any("learn" in note for note in dataset.notes)


def test_numbered_splits_raise():
    with pytest.raises(InputError, match=r"(?s)no split named train.*0.*1.*2"):
        load_source(write_csv_split_column(build_splits(**{"0": TRAIN_ROWS, "1": HELD_OUT_ROWS, "2": EXTRA_ROWS})))


def test_missing_training_split_error_names_split_column():
    for source in write_sources_with_columns(partition=np.arange(24) % 3):
        with pytest.raises(InputError, match=r"no split named train.*read from partition"):
            load_source(source)


def test_equally_ranked_splits_are_merged_and_reported():
    dataset, messages = load_with_messages(
        write_split_directories(build_splits(train_1=TRAIN_ROWS, train_2=HELD_OUT_ROWS, test=EXTRA_ROWS))
    )
    assert_splits(dataset, slice(18), EXTRA_ROWS)
    assert "train_1, train_2" in messages


def write_sources_with_columns(**columns):
    """Write the same rows with `columns` as Parquet, .npz and metadata.csv, and return the three sources."""
    images, labels = (array[: len(next(iter(columns.values())))] for array in (IMAGES, LABELS))
    write_parquet("one.parquet", images, {"label": labels, **columns})
    np.savez("one.npz", x=images, y=labels, **columns)
    return "one.parquet", "one.npz", write_metadata_directory(images, {"label": labels, **columns})


@pytest.mark.parametrize(
    ("column", "train", "held_out"),
    [("Subset", "train", "test"), ("Usage", "Training", "PublicTest"), ("is_train", 1, 0), ("is_valid", False, True)],
)
def test_split_column_with_other_name_is_detected(column, train, held_out):
    for source in write_sources_with_columns(**{column: [train] * 12 + [held_out] * 6}):
        dataset, messages = load_with_messages(source)
        assert_splits(dataset)
        assert f"The splits are read from {column.lower()}" in messages.replace(column, column.lower())


@pytest.mark.parametrize("column", ["set", "data_split", "partition"])
def test_unknown_value_in_split_column_is_skipped(column):
    for source in write_sources_with_columns(**{column: ["train"] * 12 + ["ood"] * 6}):
        dataset, messages = load_with_messages(source)
        assert dataset.info.key == compute_train_only_key()
        assert "ood split, since" in messages


@pytest.mark.parametrize("flags", [("is_test", "is_val"), ("test_mask", "val_mask", "train_mask")])
def test_flag_columns_define_splits(flags):
    split_indices = np.repeat([2, 1, 0], [12, 6, 6])
    for source in write_sources_with_columns(**{flag: split_indices == number for number, flag in enumerate(flags)}):
        assert_splits(load_source(source))


@pytest.mark.parametrize("column", ["valid", "is_valid_image"])
def test_validity_flag_is_not_split_column(column):
    for source in write_sources_with_columns(**{column: np.arange(24) < 20}):
        assert load_source(source).info.key == load_source(write_npz(IMAGES, LABELS)).info.key


@pytest.mark.parametrize("split", ["train", ["test"] * 24])
def test_constant_split_array_is_ignored(split):
    np.savez("set.npz", x=IMAGES, y=LABELS, split=split)
    assert load_source("set.npz").info.key == load_source(write_npz(IMAGES, LABELS)).info.key


def test_file_without_split_keyword_is_skipped():
    for index, (image, label) in enumerate(zip(IMAGES[:18], LABELS[:18], strict=True)):
        save_image(image, f"set/{label}/{index}_{'train' if index < 12 else 'test'}.png")
    save_image(IMAGES[18], "set/0/cover.png")
    dataset, messages = load_with_messages("set")
    assert_splits(dataset)
    assert "the samples outside every split" in messages
    assert dataset.notes == []


def test_parquet_table_beside_image_directories_is_ignored():
    root = write_split_directories(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS))
    pd.DataFrame({"mean": [0.5]}).to_parquet("set/statistics.parquet")
    assert_splits(load_source(root))


def test_row_without_split_is_skipped_and_reported():
    dataset, messages = load_with_messages(
        write_csv_split_column(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS, **{"": EXTRA_ROWS}))
    )
    assert_splits(dataset)
    assert "the samples outside every split" in messages


def test_split_values_are_normalized():
    columns = {"label": LABELS[:18], "split": ["train", "Train", "train.", "ｔｒａｉｎ"] * 3 + ["test", " TEST"] * 3}
    assert_splits(load_source(write_metadata_directory(IMAGES[:18], columns)))


def test_categorical_split_column_is_detected_among_other_dtypes():
    table = pd.read_parquet(write_parquet_split_column(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS)))
    other_columns = {
        "split": table.split.astype("category"),
        "when": pd.Timestamp(0),
        "none": None,
        "half": np.float16(1),
    }
    table.assign(**other_columns).to_parquet("one.parquet", row_group_size=5)
    assert_splits(load_source("one.parquet"))


def test_sibling_datasets_raise():
    Path(write_split_directories(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS))).rename("small")
    for name in ("large", "small"):
        shutil.copytree("small", f"both/{name}")
    with pytest.raises(InputError, match=r"(?s)nested datasets.*both/large"):
        load_source("both")


def test_nested_split_directories_are_not_classes():
    write_split_directories(
        build_splits(**{"train_test_split/train": TRAIN_ROWS, "train_test_split/test": HELD_OUT_ROWS})
    )
    assert_splits(load_source("set"))
    Path("set/train_test_split").rename("set/train")
    with pytest.raises(InputError, match=r"set/train .*nested splits"):
        load_source(write_split_directories(build_splits(test=EXTRA_ROWS)))


def test_parquet_metadata_defines_splits():
    root = Path(write_csv_split_column(build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS)))
    pd.read_csv(root / "metadata.csv").to_parquet(root / "metadata.parquet")
    (root / "metadata.csv").unlink()
    assert_splits(load_source(root))


@pytest.mark.parametrize(
    "names",
    [
        *[("car", "train"), ("bullet_train", "test tube"), ("train", "training"), ("test1", "test2")],
        *[("contest", "strain"), ("train", "test", "cat", "dog"), ("test", "valid", "cat")],
    ],
)
def test_class_names_may_contain_split_keywords(names):
    labels = np.resize(names, len(IMAGES))
    class_root = write_class_directories(IMAGES, labels)
    metadata_root = shutil.copytree(class_root, "listed")
    files = [f"{label}/{index}.png" for index, label in enumerate(labels)]
    pd.DataFrame({"file_name": files, "label": labels}).to_csv("listed/metadata.csv", index=False)
    assert (
        load_source(class_root).info.key
        == load_source(metadata_root).info.key
        == load_source(write_npz(IMAGES, labels)).info.key
    )


def test_classes_within_splits_may_have_split_names():
    labels = np.resize(["train", "valid", "bus"], len(IMAGES))
    splits = {"train": (IMAGES[TRAIN_ROWS], labels[TRAIN_ROWS]), "test": (IMAGES[HELD_OUT_ROWS], labels[HELD_OUT_ROWS])}
    assert load_source(write_split_directories(splits)).info.key == load_source(write_arrays_per_split(splits)).info.key


def test_class_with_split_name_gets_note():
    assert (
        "directory test " in load_with_messages(write_class_directories(IMAGES, np.array(["cat", "test"])[LABELS]))[1]
    )


def test_subdirectories_of_classes_get_note():
    assert "A/0" in load_with_messages(write_split_directories(build_splits(A=TRAIN_ROWS, B=HELD_OUT_ROWS)))[1]


@pytest.mark.parametrize("names", [("train", "test"), ("cars_train", "cars_test"), ("trainA", "testA")])
def test_splits_without_classes_raise(names):
    with pytest.raises(InputError, match="no class subdirectories"):
        load_source(write_class_directories(IMAGES, np.array(names)[LABELS]))


def write_flat_test_directory():
    write_class_directories(IMAGES[HELD_OUT_ROWS], ["test"] * 6, "set")
    return write_split_directories(build_splits(train=TRAIN_ROWS))


def write_placeholder_test_class():
    return write_split_directories(build_splits(train=TRAIN_ROWS) | {"test": (IMAGES[HELD_OUT_ROWS], ["unknown"] * 6)})


def write_negative_test_labels():
    write_parquet("set/train/0000.parquet", IMAGES[TRAIN_ROWS], {"label": LABELS[TRAIN_ROWS]}, ["0", "1"])
    write_parquet("set/test/0000.parquet", IMAGES[HELD_OUT_ROWS], {"label": [-1] * 6}, ["0", "1"])
    return "set"


def write_test_parquet_without_labels():
    write_parquet("set/test.parquet", IMAGES[HELD_OUT_ROWS], {})
    return write_parquet_files(build_splits(train=TRAIN_ROWS))


def write_test_metadata_without_labels():
    write_metadata_directory(IMAGES[HELD_OUT_ROWS], {}, "set/test")
    return write_metadata_per_split(build_splits(train=TRAIN_ROWS))


def write_blank_test_labels():
    return write_csv_split_column(
        {"train": (IMAGES[TRAIN_ROWS], LABELS[TRAIN_ROWS].astype(str)), "test": (IMAGES[HELD_OUT_ROWS], [""] * 6)}
    )


def write_npz_without_test_labels():
    np.savez("set.npz", x_train=IMAGES[TRAIN_ROWS], y_train=LABELS[TRAIN_ROWS], x_test=IMAGES[HELD_OUT_ROWS])
    return "set.npz"


def build_npz_writer(labels):
    return lambda: write_arrays_per_split(build_splits(train=TRAIN_ROWS) | {"test": (IMAGES[HELD_OUT_ROWS], labels)})


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    "write_source",
    [
        *(
            write_flat_test_directory,
            write_placeholder_test_class,
            write_negative_test_labels,
            write_test_parquet_without_labels,
            write_test_metadata_without_labels,
            write_blank_test_labels,
        ),
        *(
            write_npz_without_test_labels,
            build_npz_writer([-1] * 6),
            build_npz_writer([np.nan] * 6),
            build_npz_writer([]),
        ),
    ],
)
def test_unlabelled_held_out_split_is_skipped(write_source, skip_bad):
    dataset, messages = load_with_messages(write_source(), skip_bad=skip_bad)
    assert dataset.info.key == compute_train_only_key()
    assert "the test split, since it has no labels" in messages


def test_next_held_out_split_replaces_unlabelled_one():
    assert_splits(
        load_source(
            write_parquet_files(
                build_splits(train=TRAIN_ROWS, test=HELD_OUT_ROWS) | {"val": (IMAGES[EXTRA_ROWS], [-1] * 6)}
            )
        )
    )


def test_skipped_row_does_not_affect_same_row_of_other_file():
    write_negative_test_labels()
    write_parquet("set/test/0000.parquet", IMAGES[11:18], {"label": [-1, *LABELS[HELD_OUT_ROWS]]}, ["0", "1"])
    dataset, messages = load_with_messages("set", skip_bad=True)
    assert_splits(dataset)
    assert messages == "test/0000.parquet, row 0: no label"


@pytest.mark.parametrize("write_source", SPLIT_WRITERS)
def test_held_out_duplicates_are_dropped_and_counted(write_source):
    dataset, messages = load_with_messages(
        write_source(build_splits(train=TRAIN_ROWS, test=[0, 12, 13, 3, 14, 15, 16, 5, 17]))
    )
    assert_splits(dataset)
    assert "3 of the 9 held-out" in messages
    assert is_dataset_cached(dataset.info.key)


def test_duplicate_with_other_label_is_dropped():
    test = IMAGES[[0, *range(12, 18)]], np.array([1, *LABELS[HELD_OUT_ROWS]])
    assert_splits(load_source(write_split_directories(build_splits(train=TRAIN_ROWS) | {"test": test})))


def test_fully_duplicated_held_out_split_is_replaced():
    dataset, messages = load_with_messages(write_split_directories(build_splits(train=TRAIN_ROWS, test=TRAIN_ROWS)))
    assert dataset.info.key == compute_train_only_key()
    assert "12 of the 12 held-out samples" in messages


def test_declared_classes_without_samples_are_dropped():
    dataset, messages = load_with_messages(
        write_hub_parquet(IMAGES, 2 * LABELS + 1, class_names=["ant", "dog", "bee", "cat"])
    )
    assert dataset.info.classes == ("dog", "cat")
    assert "ant, bee" in messages


def test_missing_parquet_shards_are_counted():
    write_parquet("set/data/train-00001-of-00003.parquet", IMAGES, {"label": LABELS})
    assert "2 of the 3 files of data/train" in load_with_messages("set")[1]


@pytest.mark.parametrize(("classes", "class_size", "held_out"), [(21_000, 5, 10_000), (50, 2, 20)])
def test_small_classes_hold_out_at_most_one_sample_each(classes, class_size, held_out):
    labels = np.arange(classes * class_size) % classes
    dataset = load_source(write_npz(np.random.default_rng(0).normal(size=(len(labels), 4)), labels))
    assert (len(dataset.info.classes), len(dataset.held_out)) == (classes, held_out)
    assert (min(dataset.info.counts), max(dataset.info.held_out_counts)) == (class_size - 1, 1)
    assert len(set(dataset.held_out.select_stratified(held_out))) == held_out
