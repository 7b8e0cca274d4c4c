"""Tests of the Python API: `run`, `open`, `load` and `Results`."""

import logging
import os
import shutil
import signal
import sys
from bdb import BdbQuit
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cfg_core
from cfg_core.config.loading import parse_overrides
from tests.execution.backends.processes import run_command
from tests.support import REFERENCE_DIRECTORY, TINY_SETTINGS, get_stored_mtimes, read_results, read_verdict, write_blobs

CONFIG = parse_overrides([*TINY_SETTINGS, "tracking=false"])
# The smallest study that has a verdict, for tests in which the scores do not matter.
MINIMAL_OVERRIDES = {"sweep.seeds": 1, "train.steps": 5, "score.confirm": False}
# A custom network that runs `statement` on each batch that is larger than the test input of planning.
NETWORK_TEMPLATE = """
from cfg_core.models.networks.mlp import MLP

class Net(MLP):
    def forward(self, x, t, y):
        if len(x) > 2:
            {statement}
        return super().forward(x, t, y)

def build_network(shape, classes):
    return Net(shape, classes, 16, 1)
"""


def get_process_state():
    """Return the global state that `run` must restore."""
    return {
        "environment": dict(os.environ),
        "signal_handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "thread_count": torch.get_num_threads(),
        "random_state": torch.get_rng_state().tolist(),
        "is_grad_enabled": torch.is_grad_enabled(),
        "mlflow_log_level": logging.getLogger("mlflow").level,
        "working_directory": Path.cwd(),
    }


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.mark.slow
def test_run_with_python_values_matches_sweep_command(cli):
    overrides = {"sweep.p": np.array([0.1, 0.3]), "sweep": {"seeds": range(1)}, "sample.w": (1, 2), "out": Path("a")}
    results = cfg_core.run(CONFIG, overrides)
    cli("sweep", *TINY_SETTINGS, "sweep.p=[0.1,0.3]", "sweep.seeds=1", "sample.w=[1,2]", "out=b")

    pd.testing.assert_frame_equal(results.table, read_results("b"), check_dtype=False)
    assert results.verdict == read_verdict("b") == read_verdict(results.folder)
    assert cfg_core.run("a").verdict == results.verdict


@pytest.mark.parametrize(
    ("study", "overrides", "expected_pattern"),
    [
        ("digits", {"sweep.pp": 0.1}, "sweep: .*'pp'"),
        ({"sample": {"w": "high"}}, {}, "sample.w: .*'high'"),
        ("digits", {"model.net": torch.nn.Linear}, "model.net: .*file.py:name"),
        ("digits", {"engine": "spark"}, "engine: .*'ray' or 'local'.*'spark'"),
        ("digits", {"train.gpus": 1}, "train.gpus.*GPU"),
        ("nowhere.yaml", {}, "nowhere.yaml .*digits"),
    ],
)
def test_invalid_config_raises_input_error(study, overrides, expected_pattern):
    with pytest.raises(cfg_core.InputError, match=expected_pattern):
        cfg_core.run(study, {"tracking": False, **overrides})


def test_failed_task_raises_work_error_and_other_results_can_be_opened():
    Path("net.py").write_text(NETWORK_TEMPLATE.format(statement="assert len(x) != 77, 'not 77'"))
    overrides = {"model.net": "net.py:build_network", "sweep.train.batch_size": [77, 64], "out": "out"}
    with pytest.raises(cfg_core.WorkError, match=r"errors\.log"):
        cfg_core.run(CONFIG, overrides | {"sweep.seeds": 1})

    results = cfg_core.open("out")
    assert set(results.table["train.batch_size"]) == {64}
    assert "AssertionError: not 77" in results.verdict["problems"][0]


def test_breakpoint_in_custom_network_is_reached_and_quitting_aborts_study(monkeypatch):
    Path("net.py").write_text(NETWORK_TEMPLATE.format(statement="breakpoint()"))
    input_shapes = []

    def record_shape_and_quit():
        input_shapes.append(sys._getframe(1).f_locals["x"].shape)
        raise BdbQuit

    monkeypatch.setattr(sys, "breakpointhook", record_shape_and_quit)
    with pytest.raises(BdbQuit):
        cfg_core.run(CONFIG, {"model.net": "net.py:build_network", "train.batch_size": 128})
    assert input_shapes == [(128, 1, 8, 8)]


@pytest.mark.parametrize("tracking", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_run_restores_process_state(monkeypatch, shared_mlflow_uri, tracking):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_mlflow_uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "77")
    with torch.no_grad():
        expected_state = get_process_state()
        cfg_core.run(CONFIG, MINIMAL_OVERRIDES | {"tracking": tracking, "train.cpus": 2})
        assert get_process_state() == expected_state


@pytest.mark.slow
def test_caller_torch_modes_do_not_affect_results():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            results = cfg_core.run(CONFIG, MINIMAL_OVERRIDES | {"out": "custom-modes"})
            assert torch.get_default_dtype() == torch.float64
            assert torch.is_inference_mode_enabled()
    finally:
        torch.set_default_dtype(torch.float32)

    assert results.table.equals(cfg_core.run(CONFIG, MINIMAL_OVERRIDES).table)


@pytest.mark.slow
def test_local_study_without_tracking_imports_neither_ray_nor_mlflow():
    script = f"import sys, cfg_core; cfg_core.run({CONFIG!r}); print(*sys.modules)"
    imported_modules = set(run_command([sys.executable, "-c", script]).split())

    assert not {"ray", "mlflow"} & imported_modules
    assert [path.name for path in Path("reports").iterdir()] == ["digits"]


def test_open_returns_stored_results_without_writing(finished_study):
    expected_mtimes = get_mtimes(finished_study)
    results = cfg_core.open(finished_study)

    pd.testing.assert_frame_equal(results.table, read_results(finished_study), check_dtype=False)
    assert results.verdict == read_verdict(finished_study)
    assert len(results.figures["fid-by-w"].data) >= 4
    assert results.verdict["summary"] in repr(results)
    assert "cosine</td>" in results._repr_html_()
    assert get_mtimes(finished_study) == expected_mtimes


@pytest.mark.slow
def test_notebook_html_escapes_labels():
    schedules = ["linear", {"name": "cosine", "label": "<b>custom"}]
    html = cfg_core.run(CONFIG, {"sweep.schedule": schedules, "sweep.seeds": 1, "score.confirm": False})._repr_html_()
    assert "&lt;b&gt;custom</td>" in html
    assert "<b>" not in html


def test_results_sample_matches_sample_command(cli, finished_study):
    cli("sample", finished_study, "--label", "7", "--count", "3", "--out", "sevens.npz")
    results = cfg_core.open(finished_study)

    for labels in ([7, 7, 7], ["7"] * 3, torch.full([3], 7)):
        assert np.array_equal(results.sample(labels), np.load("sevens.npz")["x"])
    assert not torch.equal(results.sample([7], w=5), results.sample(7))


def test_sampling_rejects_invalid_labels(finished_study):
    results = cfg_core.open(finished_study)
    for label in (-1, 10, 11, 1.5):  # 10 is the null label.
        with pytest.raises(cfg_core.InputError, match=f"class '{label}'"):
            results.sample([label])
    with pytest.raises(cfg_core.InputError, match="labels is empty"):
        results.sample([])
    with pytest.raises(cfg_core.InputError, match="labels"):
        cfg_core.sample(cfg_core.load(finished_study), ["7"])


@pytest.mark.parametrize("first_class", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_vectors_are_sampled_by_class_name_in_data_units(first_class):
    blobs = np.load(write_blobs())
    np.savez("shifted.npz", x=blobs["x"], y=blobs["y"] + first_class)
    results = cfg_core.run(CONFIG, {"data.source": "shifted.npz", "train.steps": 200, "sweep.seeds": 1})

    assert results.folder.endswith("reports/shifted")
    samples = results.sample([first_class + 2] * 200, w=1)
    assert samples.mean(0).tolist() == pytest.approx([102, 40], abs=4)


@pytest.mark.parametrize(
    "net", ["mlp", pytest.param("unet", marks=pytest.mark.slow), pytest.param("dit", marks=pytest.mark.slow)]
)
def test_loaded_model_supports_torch_export(net):
    overrides = {"model.net": net, "model.width": 16, "train.steps": 5, "sweep.seeds": 1, "sample.w": 1, "out": "out"}
    cfg_core.run(CONFIG, overrides, evaluate=False)
    model = cfg_core.load(next(Path("out/checkpoints").iterdir()))

    example_inputs = (torch.randn(5, 1, 8, 8), torch.rand(5), torch.arange(5))
    dynamic_batch = {0: torch.export.Dim("batch_size", max=999)}
    exported_model = torch.export.export(model, example_inputs, dynamic_shapes=(dynamic_batch,) * 3).module()

    x = torch.randn(3, 1, 8, 8)
    t = torch.rand(3)
    y = torch.tensor([0, 9, model.null_label])
    assert torch.equal(model(x, t, y), model.velocity(x, t, y))
    torch.testing.assert_close(exported_model(x, t, y), model(x, t, y), atol=1e-4, rtol=1e-4)


def test_load_of_output_directory_returns_best_checkpoint(finished_study):
    expected_model = cfg_core.load(finished_study / read_verdict(finished_study)["best"]["checkpoints"][0])
    torch.testing.assert_close(cfg_core.load(finished_study).state_dict(), expected_model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_adding_weight_to_format_1_directory_reuses_checkpoints():
    shutil.copytree(REFERENCE_DIRECTORY / "format-1", "old")
    expected_mtimes = get_stored_mtimes("old", "checkpoints")
    results = cfg_core.run("old", {"sample.w": [*set(read_results("old").w), 1.7], "tracking": False})

    assert get_stored_mtimes("old", "checkpoints") == expected_mtimes
    assert 1.7 in set(results.table.w)
