"""Tests of loading study files, applying overrides and resolving the output directory."""

import shutil
from pathlib import Path

import pytest
import yaml

from cfg_core.config.ranges import SweepRange
from cfg_core.config.schema import StudyConfig
from cfg_core.registry import PRESETS
from tests.support import REFERENCE_DIRECTORY, load_test_config

STUDY_YAML = "train: {lr: 0.001}\nsweep:\n  p: [0.1]\n  schedule: [cosine]\n  train: {steps: [10, 20]}\n"


def load_yaml(text, *overrides):
    """Write `text` to a study file, and return its config with the command-line `overrides`."""
    Path("custom.yaml").write_bytes(text.encode())
    return load_test_config("custom.yaml", *overrides)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + STUDY_YAML,
        STUDY_YAML.replace("\n", "\r\n"),
        STUDY_YAML.replace("0.001", "1e-3"),
        STUDY_YAML.replace("[0.1]", "0.1").replace("[cosine]", "cosine"),
        STUDY_YAML.replace("[0.1]", "[0.1, 0.10]"),
        STUDY_YAML.replace("train: {steps: [10, 20]}", "train.steps: [10, 20]"),
        f"---\n# a comment\n{STUDY_YAML}score:\n\n",
    ],
)
def test_equivalent_study_files_give_equal_configs(text):
    assert load_yaml(text) == load_yaml(STUDY_YAML)


@pytest.mark.parametrize("preset", PRESETS)
def test_config_round_trips_through_yaml(preset):
    config = load_test_config(preset, "sweep.train.lr={range: [1e-4, 1e-2], log: true}", "sweep.trials=3")
    assert load_yaml(yaml.safe_dump(config.to_dict())) == config


def test_overrides_change_only_their_keys():
    config = load_test_config("fashion-small", "train.steps=3000", "sample.w=[2,1]")
    assert (config.train.steps, config.train.batch_size, config.sample.w) == (3000, 128, (1, 2))


def test_name_is_neither_parsed_as_number_nor_interpolated():
    assert load_test_config("fashion-small", "name=007").name == "007"
    assert load_yaml("name: ${oc.env:HOME}").name == "${oc.env:HOME}"


def test_paths_are_relative_to_study_file(tmp_path):
    (tmp_path / "project/images").mkdir(parents=True)
    (tmp_path / "project/nets.py").touch()
    (tmp_path / "project/s.yaml").write_text("data: {source: images}\nmodel: {net: 'nets:build'}")

    config = load_test_config("project/s.yaml")
    assert config.data.source == f"{tmp_path}/project/images"
    assert config.model.net == f"{tmp_path}/project/nets.py:build"


def test_default_output_directory_uses_sanitized_study_name(tmp_path):
    assert load_test_config().out == f"{tmp_path}/reports/digits"
    assert load_test_config("data.source=some/My Cats.npz").out == f"{tmp_path}/reports/My-Cats"
    assert load_test_config("name=../up").out == f"{tmp_path}/reports/up"


def test_output_directory_of_ray_job_is_outside_temporary_working_directory(tmp_path, monkeypatch):
    working_directory = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    working_directory.mkdir(parents=True)
    monkeypatch.chdir(working_directory)

    assert load_test_config().out == str(Path.home() / "cfg-core/reports/digits")
    assert load_test_config("out=custom").out == str(Path.home() / "cfg-core/reports/custom")
    monkeypatch.setenv("CFG_CORE_REPORTS", "s3://bucket/all?region=eu-west-1")
    assert load_test_config().out == "s3://bucket/all/digits?region=eu-west-1"


def test_config_reference_documents_every_key(request):
    page = (request.config.rootpath / "docs/reference/config.md").read_text("utf-8")
    for section, values in StudyConfig(name="any", distill={}).to_dict().items():
        keys = [f"{section}.{name}" for name in values] if isinstance(values, dict) else [section]
        for key in keys:
            assert f"`{key}`" in page


@pytest.mark.parametrize(
    ("file_value", "overrides"),
    [
        ("", ["sweep.train.lr.range=[1e-4,1e-2]", "sweep.train.lr.log=true"]),
        ("", ["sweep.train.lr={range: [1e-4,1e-2]}", "sweep.train.lr.log=true"]),
        ("lr.range: [1e-4, 1e-2], lr.log: true", []),
        ("lr: {range: [1e-4, 1e-2]}", ["sweep.train.lr.log=true"]),
        ("lr: {range: [1, 2], log: true}", ["sweep.train.lr.range=[1e-4,1e-2]"]),
        ("lr: [0.1, 0.2]", ["sweep.train.lr.log=true", "sweep.train.lr.range=[1e-4,1e-2]"]),
    ],
)
def test_dotted_key_updates_one_key_of_mapping(file_value, overrides):
    config = load_yaml(f"sweep: {{trials: 3, train: {{{file_value}}}}}", *overrides)
    assert config.sweep.train["lr"] == SweepRange(range=(1e-4, 1e-2), log=True)


@pytest.mark.parametrize(
    ("file_value", "override_suffixes", "expected"),
    [
        ("[{name: cfg, rescale: 0.5}]", [".label=custom"], {"name": "cfg", "rescale": 0.5, "label": "custom"}),
        ("apg", [".momentum=0"], {"name": "apg", "momentum": 0}),
        ("{name: cfg, rescale: 0.5}", ["={name: apg}"], "apg"),
        ("{name: cfg, rescale: 0.5}", ["=apg", ".momentum=0"], {"name": "apg", "momentum": 0}),
    ],
)
def test_guidance_options_are_updated_by_dotted_key_and_replaced_by_value(file_value, override_suffixes, expected):
    overrides = [f"sample.guidance{suffix}" for suffix in override_suffixes]
    config = load_yaml(f"sample: {{guidance: {file_value}}}", *overrides)
    assert config.to_dict()["sample"]["guidance"] == [expected]


def test_copied_study_file_uses_its_directory_unless_out_is_changed(tmp_path):
    path = shutil.copytree(REFERENCE_DIRECTORY / "format-1", tmp_path / "copy") / "study.yaml"
    assert load_test_config("copy/study.yaml").out == f"{tmp_path}/copy"
    assert load_test_config("copy/study.yaml", "out=override").out == f"{tmp_path}/override"

    path.write_text(path.read_text().replace("out: reports/format-1", "out: edited"))
    assert load_test_config("copy/study.yaml").out == f"{tmp_path}/edited"


@pytest.mark.parametrize("source", [".", "study.yaml"])
def test_project_directory_is_not_treated_as_output_directory(tmp_path, source):
    Path("study.yaml").write_text("out: results")
    Path("manifest.json").write_text('{"name": "a web page"}')
    Path("history").write_text("a file")
    assert load_test_config(source).out == f"{tmp_path}/results"
