"""Missing or truncated files in the dataset cache are rebuilt."""

from pathlib import Path

import pytest
import torch

from cfg_core.data.dataset import is_dataset_cached
from cfg_core.utils.cache import commit_directory, create_scratch_directory, get_cache_directory
from tests.data.samples import build_noise_images, load_source, write_metadata_directory
from tests.support import read_directory_contents

CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "last byte removed": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "last row removed": lambda path: path.write_bytes(path.read_bytes()[:-64]),
    "truncated header": lambda path: path.write_bytes(path.read_bytes()[:20]),
}


class FakeTextEncoder:
    """Embeds a text as its character codes. An embedding has 64 bytes, like one row of samples.bin."""

    def __init__(self, name):
        self.directory = Path("no model")

    def __call__(self, texts):
        return torch.tensor([list(text.ljust(16).encode()) for text in texts]).float()


@pytest.fixture
def captioned_source(monkeypatch, tmp_path):
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cfg_core.data.ingest.TextEncoder", FakeTextEncoder)
    images, labels = build_noise_images()
    return write_metadata_directory(images, {"label": labels, "caption": [f"picture {n}" for n in range(12)]})


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["info.json", "samples.bin", "train.npy", "held_out.npy", "embeddings.bin"])
def test_corrupt_dataset_file_is_rebuilt(captioned_source, name, corruption):
    original = load_source(captioned_source)
    key = original.info.key
    files = read_directory_contents(original.directory)
    assert is_dataset_cached(key)
    CORRUPTIONS[corruption](original.directory / name)
    assert not is_dataset_cached(key)
    rebuilt = load_source(captioned_source)
    assert (rebuilt.info.key, read_directory_contents(rebuilt.directory)) == (key, files)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_ingest_record_is_rebuilt(captioned_source, corruption):
    key = load_source(captioned_source).info.key
    (record,) = get_cache_directory("sources").iterdir()
    CORRUPTIONS[corruption](record)
    assert load_source(captioned_source).info.key == key


def test_cached_dataset_is_not_decoded_again(captioned_source, monkeypatch):
    key = load_source(captioned_source).info.key
    monkeypatch.setattr("cfg_core.data.loading.ingest_source", None)
    assert load_source(captioned_source).info.key == key


def test_commit_replaces_directory_only_if_content_differs():
    def commit_text(text):
        with create_scratch_directory() as scratch:
            (scratch / "file").write_text(text)
            commit_directory(scratch, get_cache_directory("test") / "entry")
        return get_cache_directory("test") / "entry/file"

    inode = commit_text("old").stat().st_ino
    assert commit_text("old").stat().st_ino == inode
    assert commit_text("newer").read_text() == "newer"
