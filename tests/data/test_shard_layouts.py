"""Directory layouts that resemble shards or dataset.json labels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cfg_core.errors import InputError
from tests.data.samples import load_source


def write_images(root, directory_names):
    generator = np.random.default_rng(list(root.encode()))
    for name in directory_names:
        Path(root, name).mkdir(parents=True)
        for index in range(20):
            pixels = generator.integers(0, 80, (8, 8), np.uint8) + 80 * directory_names.index(name)
            Image.fromarray(pixels).save(Path(root, name, f"{index}.png"))


def read_classes(source):
    return load_source(source).info.classes


@pytest.mark.parametrize("text", ['{"width": 8}\n{"width": 8}\n', ""])
def test_dataset_json_of_another_format_is_ignored(text):
    write_images("images", ["cat", "dog"])
    Path("images/dataset.json").write_text(text)
    assert read_classes("images") == ("cat", "dog")


def test_zero_padded_parts_are_shards():
    write_images("images", ["part-00000", "part-00001"])
    with pytest.raises(InputError, match=r"part-00000.*data\.numbered_classes=true"):
        read_classes("images")


def test_unpadded_batches_are_classes():
    write_images("images", ["batch_1", "batch_2"])
    assert read_classes("images") == ("batch_1", "batch_2")


def test_numbered_sample_directories_get_note_about_seed_field(cli):
    write_images("images", ["cat", "dog", "fox"])
    write_images("cfg1", ["0", "1"])
    output = cli("evaluate", "data.source=images", "model.samples=cfg{w}", "score.judge_steps=50", "out=out")
    assert "{seed}" in output
