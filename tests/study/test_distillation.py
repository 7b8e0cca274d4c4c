"""Whole distillations: their results, their cache, their report, and sampling from the students."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cfg_core
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.errors import InputError
from cfg_core.execution.tasks.sample_trajectories import WeightDistribution, build_trajectory_tasks
from cfg_core.flow.noise import sample_noise
from cfg_core.search.plan import MISSING_STUDENTS_NOTE
from cfg_core.storage.store import Store
from cfg_core.training import distillation
from cfg_core.training.trainer import Trainer
from tests.conftest import invoke_cli
from tests.execution.backends.processes import run_command
from tests.models.external.factories import QUICK_SETTINGS, write_sampler
from tests.support import (
    REPOSITORY_ROOT,
    SMALL_SETTINGS,
    TINY_SETTINGS,
    assert_report_fits,
    build_test_plan,
    get_mlflow_runs,
    get_stored_mtimes,
    prepare_network_data,
    read_verdict,
    require_hub_model,
    write_blobs,
)

TEACHER_SETTINGS = [*TINY_SETTINGS, "train.steps=200", "train.bf16=false", "sweep.seeds=1", "sample.steps=4"]
QUICK_DISTILLATION = ["distill.steps=2", "distill.trajectories=128", "distill.train_steps=8", "distill.repeats=2"]
UNCONSTRAINED = ["sweep.seeds=1", "sample.w=[1,2]", "score.min_accuracy=0", "score.confirm=false"]
USER_CODE = """
import torch
from torch import nn

import cfg_core

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.label = nn.Embedding(classes + 1, 64)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Dropout(0.1), nn.Linear(64, 64))

    def forward(self, x, t, y):
        return self.layers(x.flatten(1) + self.label(y) * (1 + t[:, None])).reshape(x.shape)

class Wrapper(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.flow = cfg_core.load(checkpoint)

    def forward(self, x, t, y):
        assert not self.training
        return self.flow(x, t, y)

def load_function(checkpoint):
    flow = cfg_core.load(checkpoint)
    return lambda x, t, y: flow(x, t, y)

class Codec:
    def encode(self, x):
        return nn.functional.pixel_unshuffle(x, 2)

    def decode(self, latents):
        return nn.functional.pixel_shuffle(latents, 2)

def build_codec():
    return Codec()
"""


@pytest.fixture(scope="module")
def distilled_study(tmp_path_factory):
    """A study with students of 1 and 2 steps, at a tolerance that they meet. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("distilled") / "study"
    invoke_cli("sweep", *TEACHER_SETTINGS, "sample.w=[1,2,4]", "score.tolerance=0.6", f"out={output_directory}")
    settings = ["distill.steps=[1,2]", "distill.train_steps=400", "distill.trajectories=4096", "distill.repeats=4"]
    invoke_cli("distill", output_directory, *settings)
    return output_directory


@pytest.fixture
def copied_study(distilled_study):
    return Path(shutil.copytree(distilled_study, "copy"))


def get_student_mtimes(output_directory):
    return {name: get_stored_mtimes(output_directory, name) for name in ("checkpoints", "trajectories", "cells")}


def compute_distance(first_samples, second_samples):
    return (first_samples.float() - second_samples.float()).square().mean().sqrt()


def test_weights_cover_range_and_concentrate_near_recommendation():
    weights = np.array([WeightDistribution(0, 5, 1.5).get_weight(index) for index in range(160)])
    assert 0 <= weights.min() < 0.05
    assert 4.8 < weights.max() <= 5
    assert ((weights > 1.1) & (weights < 2)).mean() > 0.5
    assert {WeightDistribution(1.7, 1.7, 1.7).get_weight(index) for index in range(4)} == {1.7}


def test_more_trajectories_reuse_complete_shards():
    teacher_task = build_test_plan(*TINY_SETTINGS).evaluations[-1].task
    weights = WeightDistribution(0, 2, 1)
    few_keys = [task.key for task in build_trajectory_tasks(teacher_task, weights, 5000, False)]
    many_keys = [task.key for task in build_trajectory_tasks(teacher_task, weights, 9000, False)]
    assert few_keys[:2] == many_keys[:2]
    assert len({*few_keys, *many_keys}) == 6


@pytest.mark.parametrize("setting", ["distill.steps=0", "distill.steps=[]", "distill.repeats=1", "distill.step=2"])
def test_invalid_config_is_rejected(cli, setting):
    assert "distill" in cli("distill", setting, status=2)
    assert not Path("reports").exists()


def test_sampler_is_rejected_before_any_work(cli):
    assert "distill:" in cli("distill", *QUICK_SETTINGS, write_sampler(), status=2)
    assert not Path("out/cells").exists()


@pytest.mark.slow
def test_verdict_names_cheapest_non_inferior_student(distilled_study):
    verdict = read_verdict(distilled_study)
    students = verdict["students"]
    assert [(student["steps"], student["passes"]) for student in students] == [(1, 1), (2, 2)]
    assert verdict["student"] == min(student["steps"] for student in students if student["non_inferior"])
    assert cfg_core.open(distilled_study).verdict == verdict

    cells = pd.read_csv(distilled_study / "students.csv")
    repeats = cells[cells.purpose == "confirmation"]
    assert repeats[repeats.role == "teacher"].fid.mean() == pytest.approx(verdict["teacher"]["fid"])
    assert repeats[repeats.role == "teacher"].fid.nunique() == verdict["teacher"]["repeats"]
    for student in students:
        student_cells = repeats[(repeats.role == "student") & (repeats.steps == student["steps"])]
        assert set(student_cells.w) == {student["w"]}
        assert len(student_cells) == verdict["teacher"]["repeats"]
        assert set(student_cells.passes) == {student["passes"]}
        assert student_cells.fid.mean() == pytest.approx(student["fid"])
        assert student["gap"] < student["gap_high"]
    assert set(cells[(cells.role == "baseline") & (cells.w > 1)].passes) == {2}


@pytest.mark.slow
def test_interval_is_that_of_mean_over_repeats(distilled_study):
    results = DistillationResults.from_analysis(
        Analysis.from_studies([StudyResults.from_store(Store(str(distilled_study)))])
    )
    cell = results.teacher.repeats.iloc[0]
    scores = results.get_mean_scores(replace(results.teacher, repeats=results.teacher.repeats.iloc[[0] * 4]))
    assert scores.accuracy_high - scores.accuracy_low == pytest.approx((cell.accuracy_high - cell.accuracy_low) / 2)


@pytest.mark.slow
def test_student_matches_teacher_at_each_weight(distilled_study):
    results = cfg_core.open(distilled_study)
    labels = list(range(10)) * 5
    for w, other_w in ((1, 4), (4, 1)):
        samples = results.sample(labels, w=w, student=2)
        distance = compute_distance(samples, results.sample(labels, w=w))
        assert distance < 0.5 * compute_distance(samples, results.sample(labels, w=other_w))
        teacher_steps = cfg_core.sample(cfg_core.load(distilled_study), labels, w, solver="euler", steps=1)
        assert distance < compute_distance(cfg_core.load(distilled_study).decode(teacher_steps), samples)


@pytest.mark.slow
def test_sample_command_matches_python_and_rejects_invalid_options(cli, distilled_study):
    cli("sample", distilled_study, "--student", 2, "--label", 3, "--count", 4, "--out", "samples.npz")
    expected = cfg_core.open(distilled_study).sample([3] * 4, student=2)
    np.testing.assert_array_equal(np.load("samples.npz")["x"], expected)

    assert "distill.steps=[1, 2, 3]" in cli("sample", distilled_study, "--student", 3, status=2)
    assert "w=9" in cli("sample", distilled_study, "--student", 2, "--w", 9, status=2)
    assert "--steps" in cli("sample", distilled_study, "--student", 2, "--steps", 4, status=2)
    checkpoint = distilled_study / read_verdict(distilled_study)["students"][1]["checkpoint"]
    assert "--student 2" in cli("sample", checkpoint, status=2)


@pytest.mark.slow
def test_other_commands_retain_students_and_compute_nothing(cli, copied_study):
    students = read_verdict(copied_study)["students"]
    mtimes = get_student_mtimes(copied_study)
    cli("distill", copied_study)
    output = cli("sweep", *TEACHER_SETTINGS, "sample.w=[1,2,4]", "score.tolerance=0.6", f"out={copied_study}")
    assert MISSING_STUDENTS_NOTE not in output
    cli("report", copied_study)
    cli("prune", copied_study, "--delete")
    assert get_student_mtimes(copied_study) == mtimes
    assert read_verdict(copied_study)["students"] == students


@pytest.mark.slow
def test_sweep_with_another_winner_trains_no_student(cli, copied_study):
    trajectories = get_stored_mtimes(copied_study, "trajectories")
    assert MISSING_STUDENTS_NOTE in cli("sweep", copied_study, "sample.steps=3")
    assert "students" not in read_verdict(copied_study)
    assert "cfg-core distill" in (copied_study / "report.html").read_text()
    assert get_stored_mtimes(copied_study, "trajectories") == trajectories


@pytest.mark.slow
def test_no_student_within_tolerance_names_keys_to_raise(copied_study):
    settings = {"distill.train_steps": 1, "distill.steps": 1, "score.tolerance": 0.01, "tracking": False}
    verdict = cfg_core.open(copied_study).distill(settings).verdict
    assert verdict["student"] is None
    assert not verdict["students"][0]["non_inferior"]
    assert "distill.train_steps" in verdict["student_summary"]


@pytest.mark.slow
def test_diverged_training_names_student_learning_rate(cli, copied_study):
    assert "distill.lr" in cli(
        "distill", copied_study, "distill.steps=1", "distill.train_steps=8", "distill.lr=1e30", status=1
    )


@pytest.mark.slow
def test_interrupted_student_resumes_to_same_weights(cli, copied_study, monkeypatch):
    settings = ["distill.steps=3", "distill.train_steps=20", "train.snapshot_seconds=1e-9"]
    trajectories = get_stored_mtimes(copied_study, "trajectories")
    shutil.copytree(copied_study, "uninterrupted")
    cli("distill", "uninterrupted", *settings)

    steps = []
    train_step = Trainer.train_step

    def train_until_interrupt(trainer):
        steps.append(trainer.step)
        if len(steps) == 11:
            raise KeyboardInterrupt
        train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", train_until_interrupt)
    cli("distill", copied_study, *settings, status=130)
    cli("prune", copied_study, "--delete")
    cli("distill", copied_study, *settings)
    assert steps == [*range(11), *range(10, 20)]
    assert get_stored_mtimes(copied_study, "trajectories") == trajectories

    checkpoint = read_verdict(copied_study)["students"][0]["checkpoint"]
    weights = Store(str(copied_study)).read_tensors(checkpoint)
    torch.testing.assert_close(weights, Store("uninterrupted").read_tensors(checkpoint), atol=0, rtol=0)


@pytest.mark.slow
def test_loader_visits_every_trajectory_and_caches_two_shards(cli, copied_study, monkeypatch):
    monkeypatch.setattr(distillation, "_MAX_CACHED_BYTES", 1)
    loaders = []
    build_loader = distillation.TrajectoryLoader

    def record_loader(*arguments):
        loaders.append(build_loader(*arguments))
        return loaders[-1]

    monkeypatch.setattr(distillation, "TrajectoryLoader", record_loader)
    settings = ["distill.steps=1", "distill.trajectories=6400", "distill.train_steps=2", "distill.batch_size=100"]
    cli("distill", copied_study, *settings)

    (loader,) = loaders
    noise = torch.cat([loader.get_batch(step).x for step in range(64, 128)])
    assert len(noise.flatten(1).unique(dim=0)) == 6400
    assert loader._get_shard.cache_info().currsize == 2


@pytest.mark.slow
def test_report_and_mlflow_show_students(tracked_cli, shared_mlflow_uri, copied_study):
    tracked_cli("distill", copied_study, "name=distilled")
    verdict = read_verdict(copied_study)
    _, runs = get_mlflow_runs(shared_mlflow_uri, "distilled")
    assert {run.data.params["steps"] for run in runs["student"]} == {"1", "2"}
    assert all({"loss", "by_w/fid"} <= set(run.data.metrics) for run in runs["student"])
    assert runs["study"][0].data.tags["students"] == verdict["student_summary"]

    assert verdict["student_summary"] in assert_report_fits(copied_study / "report.html")
    traces = {trace.name: trace for trace in cfg_core.open(copied_study).figures["students-by-passes"].data}
    assert list(traces["Student"].y) == [student["fid"] for student in verdict["students"]]
    assert list(traces["Teacher with fewer steps"].x) == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["model.net=unet", "model.width=16", "train.batch_size=32", "sample.guidance=autoguidance"],
        ["model.net=dit", "model.width=32", "model.depth=1", "sample.solver=sde", "model.dropout=0.1"],
        ["model.net=series", "model.width=16", "sweep.schedule=cosine", "sample.guidance=classifier"],
        ["model.codec=user.py:build_codec", "sample.ema=0.1", "sample.solver=dopri5"],
        ["data.conditions=[label, {name: low, downsample: 2}]", "sample.w.low=1.5", "score.at_most=null"],
    ],
    ids=lambda settings: settings[0],
)
def test_built_in_student_takes_weight(cli, settings):
    Path("user.py").write_text(USER_CODE)
    data_settings = prepare_network_data(settings[0].removeprefix("model.net="))
    settings = [*SMALL_SETTINGS, "train.steps=150", *UNCONSTRAINED, *data_settings, *settings, *QUICK_DISTILLATION]
    cli("distill", *settings, "out=study")

    results = cfg_core.open("study")
    conditions = [1, 2]
    weights = [1, 2]
    if "w.low" in results.verdict["best"]:
        conditions = {"label": [1, 2], "low": np.zeros((1, 4, 4), np.uint8)}
        weights = [{"label": 1}, {"label": 2}]
        with pytest.raises(InputError, match=r"1\.5"):
            results.sample(conditions, w={"low": 2}, student=2)
    low_samples, high_samples = (results.sample(conditions, w=w, student=2) for w in weights)
    assert low_samples.shape == results.sample(conditions).shape
    assert not torch.equal(low_samples, high_samples)
    assert np.isfinite(results.verdict["students"][0]["gap_high"])


@pytest.mark.slow
def test_trajectories_have_classifier_if_weights_end_at_one(cli):
    settings = [*SMALL_SETTINGS, "train.steps=150", *UNCONSTRAINED, "sample.guidance=classifier", "sample.w=[0,1]"]
    cli("distill", *settings, *QUICK_DISTILLATION, "out=study")
    assert np.isfinite(read_verdict(Path("study"))["students"][0]["gap"])


@pytest.mark.slow
def test_student_follows_vector_condition(cli):
    points = np.load(write_blobs())
    pd.DataFrame(points["x"], columns=["a", "b"]).assign(c=points["y"] * 1.5).to_csv("points.csv", index=False)
    settings = [*SMALL_SETTINGS, "train.steps=150", "sweep.seeds=1", "sample.w=[1,2]", "score.at_most=null"]
    settings += ["data.source=points.csv", "data.condition_columns=c"]
    cli("distill", *settings, *QUICK_DISTILLATION, "distill.train_steps=60", "out=study")

    samples = cfg_core.open("study").sample([0.0] * 20 + [3.0] * 20, student=2)
    assert samples[:20, 1].mean() == pytest.approx(0, abs=8)
    assert samples[20:, 1].mean() == pytest.approx(40, abs=8)


@pytest.mark.slow
def test_student_follows_caption(cli):
    require_hub_model("sentence-transformers/all-MiniLM-L6-v2")
    captions = ["a dark night", "a bright snowfield"]
    generator = np.random.default_rng(0)
    Path("images").mkdir()
    rows = []
    for index in range(120):
        label = index % 2
        pixels = generator.integers(160 * label, 160 * label + 90, (8, 8), np.uint8)
        Image.fromarray(pixels).save(f"images/{index}.png")
        rows.append({"file_name": f"{index}.png", "label": label, "caption": captions[label]})
    pd.DataFrame(rows).to_csv("images/metadata.csv", index=False)
    settings = [*SMALL_SETTINGS, "train.steps=150", *UNCONSTRAINED, "data.source=images", "score.alignment=false"]
    cli("distill", *settings, *QUICK_DISTILLATION, "distill.train_steps=60", "out=study")

    dark_sample, bright_sample = cfg_core.open("study").sample(captions, student=2).float()
    assert dark_sample.mean() < 100
    assert bright_sample.mean() > 150


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model.net=user.py:Net", "model.pretrained=user.py:Wrapper"])
def test_custom_module_is_distilled_at_recommended_weight(cli, distilled_study, source):
    Path("user.py").write_text(USER_CODE)
    settings = [*SMALL_SETTINGS, "train.steps=300", *UNCONSTRAINED]
    if "pretrained" in source:
        checkpoint = distilled_study / read_verdict(distilled_study)["best"]["checkpoints"][0]
        settings = [*QUICK_SETTINGS, "sample.w=[1,2]", "score.min_accuracy=0", f"model.checkpoints={checkpoint}"]
    cli("distill", *settings, source, *QUICK_DISTILLATION, "distill.train_steps=60", "distill.lr=2e-3", "out=study")

    results = cfg_core.open("study")
    assert results.verdict["students"][0]["w"] == results.verdict["best"]["w"]
    with pytest.raises(InputError, match="w=3"):
        results.sample([1], w=3, student=2)

    labels = list(range(10)) * 5
    noise = sample_noise(5, range(len(labels)), (1, 8, 8))
    teacher = cfg_core.load("study")
    untrained = teacher.decode(cfg_core.sample(teacher, labels, 1.0, noise=noise, solver="euler", steps=2))
    expected = results.sample(labels, noise=noise)
    assert compute_distance(results.sample(labels, noise=noise, student=2), expected) < compute_distance(
        untrained, expected
    )


@pytest.mark.slow
def test_checkpoint_of_another_study_gets_weight_input_and_function_is_rejected(cli, distilled_study):
    checkpoint = distilled_study / read_verdict(distilled_study)["best"]["checkpoints"][0]
    settings = [*QUICK_SETTINGS, "sample.w=[1,2]", "score.min_accuracy=0", *QUICK_DISTILLATION]
    cli("distill", *settings, f"model.pretrained={checkpoint}", "out=study")
    results = cfg_core.open("study")
    assert not torch.equal(results.sample([1, 2], w=1, student=2), results.sample([1, 2], w=2, student=2))

    Path("user.py").write_text(USER_CODE)
    function_settings = ["model.pretrained=user.py:load_function", f"model.checkpoints={checkpoint}"]
    assert "torch.nn.Module" in cli("distill", *settings, *function_settings, "out=function", status=2)


@pytest.mark.slow
def test_live_module_is_distilled_and_unchanged(distilled_study):
    module = cfg_core.load(distilled_study)
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    settings = {"model.pretrained": module, "sample.w": [1, 2], "sample.count": 60, "sample.steps": 2, "out": "study"}
    results = cfg_core.run(None, settings | {"score.min_accuracy": 0, "score.judge_steps": 150, "tracking": False})
    results = results.distill({"distill": {"steps": 2, "trajectories": 128, "train_steps": 8, "repeats": 2}})
    assert results.sample([1, 2], student=2).shape == (2, 1, 8, 8)
    torch.testing.assert_close(module.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.slow
def test_study_without_recommendation_is_rejected(cli, copied_study):
    output = cli("distill", copied_study, "score.at_most.fid=0.001", "score.maximise=accuracy", status=2)
    assert "distill:" in output
    assert "students" not in read_verdict(copied_study)


@pytest.mark.slow
def test_two_ray_workers_train_same_student_as_local_backend(cli, copied_study):
    settings = ["distill.steps=3", "distill.train_steps=30", "distill.trajectories=256", "train.workers=2"]
    shutil.copytree(copied_study, "local")
    cli("distill", "local", *settings)
    command = [sys.executable, REPOSITORY_ROOT / "workflows/distill.py", copied_study, *settings, "engine=ray"]
    run_command(command)

    checkpoint = read_verdict(copied_study)["students"][0]["checkpoint"]
    weights = Store(str(copied_study)).read_tensors(checkpoint)
    torch.testing.assert_close(weights, Store("local").read_tensors(checkpoint), atol=2e-3, rtol=0)
