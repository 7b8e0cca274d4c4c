"""The typed config of a manifest, and the migration of manifests that earlier releases wrote."""

import json
import pickle

import pytest

from cfg_core.storage.migrations import migrate_manifest
from cfg_core.storage.output_directory import read_manifest, write_manifest
from cfg_core.storage.store import Store
from tests.support import REFERENCE_DIRECTORY


@pytest.mark.parametrize("directory", ["format-1", "release-0.2.0/study", "pinned/custom_rule", "pinned/pipeline"])
def test_config_is_written_exactly_as_read(directory):
    expected = json.loads((REFERENCE_DIRECTORY / directory / "manifest.json").read_text())["study"]
    manifest = read_manifest(Store(str(REFERENCE_DIRECTORY / directory)))
    output_store = Store("copy")

    write_manifest(output_store, pickle.loads(pickle.dumps(manifest)))

    assert json.dumps(output_store.read_json("manifest.json")["study"]) == json.dumps(expected)
    assert read_manifest(output_store) == manifest


def test_missing_keys_default_to_behaviour_of_first_release():
    manifest = read_manifest(Store(str(REFERENCE_DIRECTORY / "format-1")))
    config = manifest.study

    assert (config.tracking, config.train.bf16, config.data.resize) == (True, False, "area")
    assert "bf16" not in config.to_dict()["train"]
    assert manifest.floors == manifest.references


@pytest.mark.parametrize(
    ("stored_value", "expected"), [(None, []), ({"key": "a"}, [{"key": "a"}]), ([{}, {}], [{}, {}])]
)
def test_external_models_are_migrated_to_list(stored_value, expected):
    assert migrate_manifest({"pretrained": stored_value})["pretrained"] == expected
