"""Files that cfg-core and MLflow write under a data directory change neither the data nor its cache entry."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfg_core.config.study_data import open_study_data
from cfg_core.errors import InputError
from tests.data.samples import (
    build_noise_images,
    get_all_labelled_samples,
    load_source,
    save_image,
    to_labelled_samples,
    write_class_directories,
    write_hub_parquet,
    write_idx,
)
from tests.support import (
    REFERENCE_DIRECTORY,
    TINY_SETTINGS,
    build_two_class_images,
    get_stored_mtimes,
    load_test_config,
)

IMAGES, LABELS = build_noise_images(20)
DIGEST = "0123456789abcdef0123"


def write_parquet_table():
    pd.DataFrame({"x": np.arange(20) / 7, "label": LABELS}).to_parquet("train.parquet")


def write_splits():
    write_class_directories(IMAGES[:14], LABELS[:14], "train")
    write_class_directories(IMAGES[14:], LABELS[14:], "test")


LAYOUTS = {
    "classes": lambda: write_class_directories(IMAGES, LABELS, "."),
    "splits": write_splits,
    "wrapped": lambda: write_class_directories(IMAGES, LABELS, "archive"),
    "parquet images": lambda: write_hub_parquet(IMAGES, LABELS, "."),
    "parquet table": write_parquet_table,
    "idx": lambda: write_idx("train", IMAGES, LABELS),
}


def open_study(*overrides):
    """Return the data key, the notes and the skip descriptions of a study of the working directory."""
    _, dataset, skipped = open_study_data(load_test_config("data.source=.", *overrides), keeps_size=False)
    return dataset.info.key, dataset.notes, skipped


def write_study_output(out):
    shutil.copytree(REFERENCE_DIRECTORY / "format-1", out, dirs_exist_ok=True)
    manifest = json.loads(Path(out, "manifest.json").read_text())
    manifest["study"]["data"]["resize"] = "adm"
    Path(out, "manifest.json").write_text(json.dumps(manifest))
    save_image(IMAGES[0], f"{out}/samples/{DIGEST}/0.png")


def write_mlflow_store(directory, database="mlflow.db"):
    save_image(IMAGES[0], f"{directory}/mlartifacts/{DIGEST}/run/artifacts/preview.png")
    for name in (database, f"{database}.lock"):
        Path(directory, name).touch()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("out", ["reports/study", "out", "runs/2027/a", "."])
def test_generated_files_are_not_data_and_cause_no_decoding(layout, out, monkeypatch):
    LAYOUTS[layout]()
    monkeypatch.setenv("CFG_CORE_CACHE", str(Path("cache").absolute()))
    expected = open_study(f"out={out}")
    write_study_output(out)
    write_mlflow_store(Path(out).parent)
    write_mlflow_store("tracking", "runs.sqlite")
    for name in ("samples.png", "samples-2.png"):
        save_image(IMAGES[0], name)
    monkeypatch.setattr("cfg_core.data.loading.ingest_source", None)
    assert open_study(f"out={out}") == expected
    assert open_study("name=another") == expected


@pytest.mark.parametrize("parent", ["train", "train/0"])
def test_output_directory_inside_split_or_class_is_not_data(parent, monkeypatch):
    write_splits()
    expected = open_study(f"out={parent}/run")
    write_study_output(f"{parent}/run")
    write_mlflow_store(parent)
    save_image(IMAGES[0], f"{parent}/run/figure.png")
    monkeypatch.setattr("cfg_core.data.loading.ingest_source", None)
    assert open_study(f"out={parent}/run") == expected


@pytest.mark.parametrize("name", [".lock", f"pending/{DIGEST}.json", f"checkpoints/judge-{DIGEST}.safetensors"])
def test_incomplete_output_directories_are_not_classes(name):
    write_class_directories(IMAGES, LABELS, ".")
    expected = open_study("out=runs/empty")
    Path("runs/empty").mkdir(parents=True)
    Path("killed", name).parent.mkdir(parents=True)
    Path("killed", name).touch()
    assert open_study("out=runs/empty") == expected


def test_classes_and_images_with_similar_names_are_data():
    names = np.array(["reports", "cells", "history", "samples"])[np.arange(20) % 4]
    for index, (image, name) in enumerate(zip(IMAGES, names, strict=True)):
        save_image(image, f"{name}/samples-{index}.png")
    write_study_output("reports/study")
    assert get_all_labelled_samples(load_source(".")) == to_labelled_samples(IMAGES, names)


def test_empty_class_directory_raises():
    Path(write_class_directories(IMAGES, LABELS, "."), "empty").mkdir()
    with pytest.raises(InputError, match=r"data\.source: .*/empty "):
        open_study()


def test_class_directory_as_output_directory_raises():
    write_class_directories(IMAGES, np.arange(20) % 3, ".")
    with pytest.raises(InputError, match=r"^out="):
        open_study("out=2")


@pytest.mark.slow
def test_rerun_in_data_directory_recomputes_nothing(cli, monkeypatch):
    write_class_directories(*build_two_class_images(120), ".")
    command = ["sweep", "data.source=.", "name=study", *TINY_SETTINGS, "sweep.seeds=1", "sample.keep=true"]
    cli(*command)
    cli("sample", "reports/study")
    expected = get_stored_mtimes("reports/study", ".")
    monkeypatch.setattr("cfg_core.data.loading.ingest_source", None)
    cli(*command)
    assert get_stored_mtimes("reports/study", ".") == expected
