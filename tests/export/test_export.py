"""Tests of `cfg-core export` and `Results.export`: the written files, the model card and the output directory."""

import ast
import hashlib
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.export.description import build_model_record, remove_directories
from cfg_core.export.formats import build_format
from cfg_core.export.model_card import render_model_card
from cfg_core.export.output_directory import resolve_output_directory, stage_files, write_model_record
from cfg_core.export.verification import ReferenceBatch
from cfg_core.flow.noise import sample_noise
from tests.export.pipelines import (
    FINDINGS,
    assert_samples_match,
    build_data,
    build_pipeline,
    export_test_pipeline,
    read_card_example,
    run_isolated,
)
from tests.support import REFERENCE_DIRECTORY, REPOSITORY_ROOT, read_directory_contents, read_verdict

RELEASED_STUDY = REFERENCE_DIRECTORY / "release-0.2.0/study"
WEIGHTS = [0.0, 1.0, 2.5]
# Each script follows the card's example, and samples the labels 0, 1, 2 at `WEIGHTS` as one batch and one by one.
BATCH_SCRIPTS = {
    "pt2": """
import numpy as np
def sample_rows(rows):
    return model(torch.tensor(np.load("../noise.npy"))[rows], torch.tensor(rows), torch.tensor({weights})[rows])
""",
    "onnx": """
session = onnxruntime.InferenceSession("model.onnx")
def sample_rows(rows):
    w = np.array({weights}, "float32")[rows]
    return session.run(None, dict(noise=np.load("../noise.npy")[rows], labels=np.array(rows), w=w))[0]
""",
}
COLLECT_SCRIPT = """
assert len(samples) == 2
samples = np.concatenate([sample_rows(rows) for rows in ([0, 1, 2], [0], [1], [2])])
"""


def read_uncompressed_bytes(path):
    """Return the content of the file `path` or, for a zip archive, the names and contents of its members."""
    if path.suffix != ".pt2":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def run_batch_script(directory, format_name, noise, weights):
    """Run the card's example and `BATCH_SCRIPTS` without cfg-core, and return the six samples."""
    np.save(directory.parent / "noise.npy", noise.numpy())
    script = read_card_example(directory) + BATCH_SCRIPTS[format_name].format(weights=weights) + COLLECT_SCRIPT
    return run_isolated(script, directory, ["torch"] if format_name == "onnx" else ["onnx", "onnxruntime"])


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["pt2", "onnx"])
def test_export_runs_without_cfg_core_and_matches_results_sample(cli, finished_study, tmp_path, format_name):
    study_contents = read_directory_contents(finished_study)
    cli("export", finished_study, "--out", "models/new", "--format", format_name)
    directory = tmp_path / "models/new"
    assert {path.name for path in directory.iterdir()} == {f"model.{format_name}", "model.json", "README.md"}
    assert read_directory_contents(finished_study) == study_contents

    record = json.loads((directory / "model.json").read_text())
    best = read_verdict(finished_study)["best"]
    assert (record["noise_shape"], record["classes"], record["passes"]) == ([1, 8, 8], list("0123456789"), 8)
    for key in ("w", "fid", "fid_low", "fid_high", "accuracy", "accuracy_low", "accuracy_high"):
        assert record[key] == best[key]
    assert len(read_card_example(directory).splitlines()) == 5

    results = cfg_core.open(finished_study)
    noise = torch.randn(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([results.sample([index], w=w, noise=noise[[index]]) for index, w in enumerate(WEIGHTS)])
    assert_samples_match(run_batch_script(directory, format_name, noise, WEIGHTS), torch.cat([expected, expected]))

    for path in directory.iterdir():
        content = read_uncompressed_bytes(path)
        for local_path in (REPOSITORY_ROOT, tmp_path, finished_study.parent, sys.prefix, "site-packages"):
            assert str(local_path).encode() not in content


def test_noise_argument_replaces_seeded_noise():
    results = cfg_core.open(RELEASED_STUDY)
    noise = sample_noise(5, range(2), (1, 6, 6))
    assert torch.equal(results.sample([3, 7], noise=noise.double().numpy()), results.sample([3, 7], seed=5))
    assert not torch.equal(results.sample([3, 7], noise=-noise), results.sample([3, 7], seed=5))

    for invalid_noise in (noise[:1], noise[:, 0], torch.cat([noise, noise]), "noise.npy"):
        with pytest.raises(InputError, match="noise"):
            results.sample([3, 7], noise=invalid_noise)


@pytest.mark.parametrize("format_name", ["pt2", "onnx"])
def test_class_names_stay_text_in_card_and_example(format_name):
    classes = ("']); raise SystemExit #\n```\n# heading", "a | b", '<img src="x"> [link](y) \\ é')
    pipeline = build_pipeline(build_data(classes=classes))
    reference = ReferenceBatch.from_pipeline(pipeline, [1.0])
    record = build_model_record(pipeline, reference, FINDINGS, build_format(format_name), 4)
    card = render_model_card(pipeline.data, record, FINDINGS)
    Path("README.md").write_text(card, "utf-8")

    example = read_card_example(Path())
    constants = {node.value for node in ast.walk(ast.parse(example)) if isinstance(node, ast.Constant)}
    assert {classes[0], classes[-1]} <= constants
    assert card.count("```") == 2

    prose = card.replace(example, "")
    assert r"\<img" in prose
    assert r"a \| b" in prose
    assert r"\[link\]" in prose
    assert "\n# heading" not in prose


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rule(table=/home/me/my files/a.npy), 2 steps", "rule(table=a.npy), 2 steps"),
        ("Use “/runs/a/best.pt” or /runs/b.pt", "Use “best.pt” or b.pt"),
        ("T-shirt/top, 1/2 and owner/name", "T-shirt/top, 1/2 and owner/name"),
    ],
)
def test_directories_are_removed_from_absolute_paths(text, expected):
    assert remove_directories(text) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--out", "existing"], "--force"),
        (["--out", "existing/notes.txt", "--force"], "notes.txt"),
        (["--out", "existing/notes.txt/model"], "notes.txt"),
        (["--out", "s3://bucket/model"], "s3://bucket/model"),
        (["--out", "new", "--format", "pb"], "pt2, onnx"),
    ],
)
def test_invalid_arguments_change_nothing(cli, arguments, expected_text):
    Path("existing").mkdir()
    Path("existing/notes.txt").write_text("mine")
    assert expected_text in cli("export", RELEASED_STUDY, *arguments, status=2)
    assert [str(path) for path in sorted(Path().rglob("*"))] == ["existing", "existing/notes.txt"]


def test_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "[onnx]" in cli("export", RELEASED_STUDY, "--out", "new", "--format", "onnx", status=2)


def test_onnxruntime_telemetry_is_disabled_before_any_import(monkeypatch):
    values = []
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(
        "cfg_core.export.formats.import_extra", lambda *_: values.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
    )
    build_format("onnx")
    assert set(values) == {"1"}


def test_external_sampler_is_rejected():
    pipeline = build_pipeline()
    pipeline.external_sampler = object()
    with pytest.raises(InputError, match="cfg-core sample"):
        export_test_pipeline(pipeline)


def write_mock_export(program_name, text):
    """Write an export whose program and card contain `text` to the directory "out", as with `force=True`."""
    with stage_files(resolve_output_directory("out", force=True)) as staging_directory:
        for name in (program_name, "README.md"):
            (staging_directory / name).write_text(text)
        write_model_record(staging_directory, {})


def test_force_replaces_earlier_export_and_keeps_other_files():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("old")
    write_mock_export("model.pt2", "old")
    write_mock_export("model.onnx", "new")

    contents = read_directory_contents("out")
    assert json.loads(contents.pop("model.json"))["sha256"]["model.onnx"] == hashlib.sha256(b"new").hexdigest()
    assert contents == {"model.onnx": b"new", "README.md": b"new", "notes.txt": b"old"}


@pytest.mark.parametrize("has_earlier_export", [False, True])
@pytest.mark.parametrize("name", ["README.md", "model.json", "model.pt2", "model.onnx"])
def test_force_rejects_file_that_user_wrote_or_edited(name, has_earlier_export):
    Path("out").mkdir()
    if has_earlier_export:
        write_mock_export("model.pt2", "old")
    Path("out", name).write_text("[1]")

    with pytest.raises(InputError, match=name):
        resolve_output_directory("out", force=True)


def test_file_that_appears_during_export_is_not_replaced():
    def write_both_cards():
        with stage_files(resolve_output_directory("out", force=False)) as staging_directory:
            (staging_directory / "README.md").write_text("new")
            Path("out").mkdir()
            Path("out/README.md").write_text("mine")

    with pytest.raises(InputError, match=r"README\.md"):
        write_both_cards()
    assert read_directory_contents("out") == {"README.md": b"mine"}


def test_force_rejects_study_directory():
    with pytest.raises(InputError, match="--out"):
        resolve_output_directory(RELEASED_STUDY, force=True)


@pytest.mark.parametrize("location", ["out", "new/nested"])
def test_interrupted_export_changes_nothing(location):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("old")

    def write_and_interrupt():
        with stage_files(resolve_output_directory(location, force=True)) as staging_directory:
            (staging_directory / "notes.txt").write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [str(path) for path in sorted(Path().rglob("*"))] == ["out", "out/notes.txt"]
    assert Path("out/notes.txt").read_text() == "old"


def test_missing_student_is_rejected_with_distill_command(cli):
    assert "distill.steps=[2]" in cli("export", RELEASED_STUDY, "--out", "new", "--steps", 2, status=2)
    assert not Path("new").exists()


@pytest.mark.slow
def test_student_is_exported_with_student_scores(finished_study, tmp_path):
    shutil.copytree(finished_study, "study")
    overrides = {"distill.steps": 1, "distill.trajectories": 256, "distill.train_steps": 30, "distill.repeats": 2}
    results = cfg_core.open("study").distill(overrides | {"engine": "local", "tracking": False})
    directory = results.export("student", steps=1)
    assert directory == tmp_path / "student"

    record = json.loads((directory / "model.json").read_text())
    (student,) = results.verdict["students"]
    for key in ("w", "passes", "fid", "fid_low", "fid_high", "accuracy"):
        assert record[key] == student[key]
    assert record["recommended"] == student["non_inferior"]

    weights = [0.0, 1.0, 2.0]
    noise = sample_noise(0, range(3), (1, 8, 8))
    rows = [results.sample([index], w=w, noise=noise[[index]], student=1) for index, w in enumerate(weights)]
    assert_samples_match(run_batch_script(directory, "pt2", noise, weights), torch.cat(rows * 2))
