"""Tests of the labels of compared studies."""

import pytest

from cfg_core.analysis.study_labels import label_studies
from cfg_core.analysis.study_results import StudyResults
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.store import Store
from tests.support import REFERENCE_DIRECTORY


def build_study(directory, name="digits", **sections):
    """Build a study in `directory` with the released study's config, updated by the values of each of `sections`."""
    manifest = Store(str(REFERENCE_DIRECTORY / "release-0.2.0/study")).read_json("manifest.json")
    del manifest["format"]
    manifest["study"]["name"] = name
    for section, values in sections.items():
        manifest["study"][section] |= values
    return StudyResults(Store(directory), Manifest.model_validate(manifest), records={})


@pytest.mark.parametrize(
    ("first_values", "second_values", "expected"),
    [
        ({"name": "small"}, {"name": "large", "train": {"steps": 7}}, ["small", "large"]),
        ({"train": {"steps": 5}}, {"train": {"steps": 7, "workers": 4}}, ["train.steps=5", "train.steps=7"]),
        (
            {"model": {"net": "/home/code/old/net.py:build"}, "train": {"lr": 0.1}},
            {"model": {"net": "/home/code/new/net.py:build"}, "train": {"lr": 0.2}},
            ["model.net=old/net.py:build, train.lr=0.1", "model.net=new/net.py:build, train.lr=0.2"],
        ),
        ({}, {"data": {"source": "/moved"}}, ["run-1/out", "run-2/out"]),
    ],
    ids=["names", "one key", "paths", "equal configs"],
)
def test_labels_have_differences_and_no_absolute_path(first_values, second_values, expected):
    studies = [build_study("runs/run-1/out", **first_values), build_study("runs/run-2/out", **second_values)]
    assert label_studies(studies) == expected


def test_only_studies_that_share_name_get_keys():
    studies = [build_study("a", train={"steps": 5}), build_study("b", "other"), build_study("c", train={"steps": 7})]
    assert label_studies(studies) == ["digits, train.steps=5", "other", "digits, train.steps=7"]
