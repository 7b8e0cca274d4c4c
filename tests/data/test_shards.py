"""Labels from dataset.json, and numbered directories that are not classes."""

import json
from pathlib import Path

import numpy as np
import pytest

from cfg_core.data.config import DataConfig
from cfg_core.data.loading import find_scoring_source, load_dataset
from cfg_core.errors import InputError
from cfg_core.models.external.sample_files import SampleFiles
from tests.data.samples import (
    build_noise_images,
    get_all_labelled_samples,
    load_source,
    load_with_messages,
    save_image,
    to_labelled_samples,
    write_class_directories,
)

IMAGES, _ = build_noise_images(30)
LABELS = [index % 3 for index in range(30)]
SHARDED_NAMES = [f"{index // 10:05}/img{index:08}.png" for index in range(30)]


def write_images(names, root="data"):
    for name, image in zip(names, IMAGES, strict=True):
        save_image(image, f"{root}/{name}")
    return root


def write_labels(entries, root="data"):
    Path(root, "dataset.json").write_text(json.dumps({"labels": entries}))
    return root


def write_dataset(labels=LABELS, names=SHARDED_NAMES, root="data"):
    return write_labels(list(zip(names, labels, strict=True)), write_images(names, root))


def read_scored_labels(root):
    return [sample.label for sample in find_scoring_source(root, DataConfig()).iter_samples()]


@pytest.mark.parametrize(
    "labels", [LABELS, list(map(float, LABELS)), list(map(str, LABELS)), np.eye(3)[LABELS].tolist()]
)
@pytest.mark.parametrize(
    "names",
    [SHARDED_NAMES, [f"00000/img{index:08}.png" for index in range(30)], [f"{index}.png" for index in range(30)]],
)
def test_labels_come_from_dataset_json(labels, names):
    assert get_all_labelled_samples(load_source(write_dataset(labels, names))) == to_labelled_samples(IMAGES, LABELS)


def test_dataset_json_is_detected_in_wrapper_and_split_directories():
    write_dataset(root="archive/data")
    assert get_all_labelled_samples(load_source("archive")) == to_labelled_samples(IMAGES, LABELS)
    for split, rows in (("train", range(21)), ("test", range(21, 30))):
        for row in rows:
            save_image(IMAGES[row], f"splits/{split}/{SHARDED_NAMES[row]}")
        write_labels([[SHARDED_NAMES[row].replace("/", "\\"), LABELS[row]] for row in rows], f"splits/{split}")
    assert load_source("splits").info.held_out_counts == (3, 3, 3)


def test_edited_labels_change_key():
    first_key = load_source(write_dataset()).info.key
    write_labels(list(zip(SHARDED_NAMES, LABELS[::-1], strict=True)))
    assert load_source("data").info.key != first_key


def test_class_directories_that_agree_with_dataset_json_keep_their_names():
    names = [f"{['cat', 'dog', 'emu'][label]}/{index}.png" for index, label in enumerate(LABELS)]
    key_without_file = load_source(write_images(names)).info.key
    assert load_source(write_dataset(LABELS, names)).info.key == key_without_file
    assert load_source(write_dataset([2 - label for label in LABELS], names)).info.classes == ("emu", "dog", "cat")


@pytest.mark.parametrize("content", [{"labels": {"background": 0}}, {"labels": ["a", "b"]}, {"labels": None}, [1]])
def test_dataset_json_without_label_entries_leaves_named_classes(content):
    root = write_class_directories(IMAGES, np.array(["a", "b", "c"])[LABELS])
    Path(root, "dataset.json").write_text(json.dumps(content))
    assert load_source(root).info.classes == ("a", "b", "c")


def test_null_labels_raise_for_training_and_load_unlabelled_otherwise():
    root = write_labels(None, write_images([f"{index % 3:05}/{index}.png" for index in range(30)]))
    with pytest.raises(InputError, match=r"dataset\.json has no labels"):
        load_source(root)
    info = load_dataset(DataConfig(source=root), for_training=False)[0].info
    assert (info.classes, sum(info.counts + info.held_out_counts)) == ((), 30)


def test_vector_labels_are_vector_conditions_on_request():
    root = write_dataset([[index / 4, -index] for index in range(30)])
    with pytest.raises(InputError, match=r"data\.condition_columns=labels"):
        load_source(root)
    dataset = load_source(root, condition_columns="labels")
    assert dataset.info.condition_names == ("labels_0", "labels_1")
    for pixels, (first, second) in zip(
        dataset.train[:], dataset.get_condition_values(dataset.train, slice(None)), strict=True
    ):
        np.testing.assert_array_equal(pixels[0], IMAGES[int(-second)])
        assert first == -second / 4
    assert read_scored_labels(root) == [""] * 30


@pytest.mark.parametrize("bad_label", [[1.0], [1.0, None], [1.0, float("nan")], None])
def test_malformed_vector_error_names_image(bad_label):
    root = write_dataset([[index, 0.5] for index in range(29)] + [bad_label])
    with pytest.raises(InputError, match=SHARDED_NAMES[-1]):
        load_source(root, condition_columns="labels")


def test_unlisted_image_is_skipped_and_reported():
    root = write_labels(list(zip(SHARDED_NAMES, LABELS, strict=True))[1:], write_images(SHARDED_NAMES))
    dataset, messages = load_with_messages(root)
    assert get_all_labelled_samples(dataset) == to_labelled_samples(IMAGES[1:], LABELS[1:])
    assert f"{SHARDED_NAMES[0]}: not listed in dataset.json" in messages


def test_null_label_and_missing_file_need_skip_bad():
    root = write_dataset([None, *LABELS[1:]])
    Path(root, SHARDED_NAMES[1]).unlink()
    with pytest.raises(InputError, match=rf"(?s){SHARDED_NAMES[0]}.*no label.*{SHARDED_NAMES[1]}.*no such file"):
        load_source(root)
    assert get_all_labelled_samples(load_source(root, skip_bad=True)) == to_labelled_samples(IMAGES[2:], LABELS[2:])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"labels": [["a.png", 0],\n', "line 2"),
        ('{"labels": [["a.png", 0], ["b.png"]]}', r"labels\[1\]"),
        ('{"labels": [["a.png", 0], ["a.png", 1]]}', r"a\.png two labels"),
        ('{"labels": [["00000/img00000000.npy", 0]]}', r"\.npz"),
    ],
)
def test_malformed_dataset_json_error_names_entry(text, expected):
    Path(write_images(SHARDED_NAMES), "dataset.json").write_text(text)
    with pytest.raises(InputError, match=rf"dataset\.json.*{expected}|{expected}.*dataset\.json"):
        load_source("data")


SHARD_LAYOUTS = {
    "dataset_tool": SHARDED_NAMES,
    "generate --subdirs": [f"{seed - seed % 1000:06}/{seed:06}.png" for seed in range(50_985, 51_015)],
    "unpadded": [f"{index - index % 1000}/{index}.png" for index in range(985, 1015)],
    "single shard": [f"000000/{seed:06}.png" for seed in range(30)],
    "seeds": [f"seed_{index % 3}/{index // 3}.png" for index in range(30)],
}


@pytest.mark.parametrize("layout", SHARD_LAYOUTS)
def test_shards_without_labels_are_never_classes(layout):
    root = write_images(SHARD_LAYOUTS[layout])
    with pytest.raises(InputError, match=r"data\.numbered_classes=true"):
        load_source(root)
    assert read_scored_labels(root) == [""] * 30


def test_full_shards_are_detected_by_image_count():
    for index in range(1003):
        Path(f"data/{index // 1000:03}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{index // 1000:03}/{index % 1000}.png").touch()
    with pytest.raises(InputError, match=r"data\.numbered_classes=true"):
        load_source("data")


def test_directory_beside_shards_is_skipped_and_reported():
    save_image(IMAGES[0], f"{write_images(SHARDED_NAMES)}/grids/all.png")
    dataset, skipped = load_dataset(DataConfig(source="data"), for_training=False)
    assert (dataset.info.classes, len(dataset.train) + len(dataset.held_out)) == ((), 30)
    assert "grids" in skipped[0]


@pytest.mark.parametrize(
    "names",
    [
        [f"{index // 3}/{index:06}.png" for index in range(30)],
        [f"{index // 10:04}/{index:06}.png" for index in range(30)],
        [f"{index % 3:05}/00000_{index // 3:05}.png" for index in range(30)],
        [f"{index % 3:05}/{index}.png" for index in range(30)],
        [f"{2019 + index // 10}/IMG_{index:04}.png" for index in range(30)],
    ],
)
def test_numbered_classes_stay_classes(names):
    assert get_all_labelled_samples(load_source(write_images(names))) == to_labelled_samples(
        IMAGES, [name.partition("/")[0] for name in names]
    )


def test_numbered_classes_option_overrides_shard_detection():
    assert load_source(write_images(SHARDED_NAMES), numbered_classes=True).info.classes == ("00000", "00001", "00002")


def read_sample_file_labels(names, data):
    path = str(Path(write_images(names, "runs/cfg2")).absolute())
    ((run,),) = SampleFiles.from_pattern(path.replace("cfg2", "cfg{w}"), DataConfig(), False, data=data, classes=())
    return run.read_label_indices(path).tolist()


@pytest.mark.parametrize("layout", SHARD_LAYOUTS)
def test_sample_files_in_shards_are_unlabelled(layout):
    assert (
        read_sample_file_labels(SHARD_LAYOUTS[layout], load_source(write_class_directories(IMAGES, LABELS)).info)
        == [-1] * 30
    )


def test_sample_files_in_class_named_directories_are_labelled():
    data = load_source(write_class_directories(IMAGES, [f"{label:05}" for label in LABELS])).info
    assert read_sample_file_labels(SHARDED_NAMES, data) == [index // 10 for index in range(30)]


def test_unknown_sample_subdirectory_error_names_seed_field():
    names = [f"{41 + index % 3}/{index}.png" for index in range(30)]
    with pytest.raises(InputError, match=r"\{seed\}"):
        read_sample_file_labels(names, load_source(write_class_directories(IMAGES, LABELS)).info)
