"""Tests of `GuidanceMonitor` in a training loop."""

import gc
import logging
import os
import pickle
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import utils as hub_utils

import cfg_core
from cfg_core import GuidanceMonitor, InputError, WorkError
from cfg_core.flow.determinism import get_random_state
from cfg_core.utils.matmul import use_matmul_precision
from tests.monitor.workload import DECLARATIONS, SETTINGS, Flow, seed_generators, train_model
from tests.support import REPOSITORY_ROOT, get_stored_mtimes, open_browser_page

DECLARED_SETTINGS = SETTINGS | DECLARATIONS


def train_with_custom_torch_settings(monitor):
    """Train with a non-default matmul precision, and return the model, the verdicts and the global state."""
    with use_matmul_precision("high"):
        seed_generators(0)
        model = Flow()
        verdicts = train_model(model, 300, monitor)
        state = get_random_state(), torch.get_float32_matmul_precision()
    return SimpleNamespace(model=model, verdicts=verdicts, state=state, monitor=monitor)


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """A training of 300 steps, with a monitor that evaluated every 100th. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("monitor") / "guidance"
    return train_with_custom_torch_settings(GuidanceMonitor(DECLARED_SETTINGS | {"out": output_directory}))


@pytest.fixture
def resumed_monitor(training_run):
    """A new monitor in a copy of the output directory of `training_run`, which is the default directory."""
    shutil.copytree(training_run.monitor.output_directory, "reports/guidance")
    return GuidanceMonitor(DECLARED_SETTINGS)


def scale_weights(model, factor):
    """Return a copy of `model` whose parameters are multiplied by `factor`."""
    scaled_model = deepcopy(model)
    for parameter in scaled_model.parameters():
        parameter.data *= factor
    return scaled_model


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"model.pretrained": Flow()}, "model.pretrained"),
        ({"model.checkpoints": __file__}, "checkpoints"),
        ({"sample.w": {"search": [1, 5], "start": 0}}, "sample.w"),
        ({"sample.cuont": 1}, "cuont"),
    ],
)
def test_constructor_rejects_invalid_config(overrides, key):
    with pytest.raises(InputError, match=key):
        GuidanceMonitor(SETTINGS | overrides)


@pytest.mark.parametrize(("model", "step", "key"), [(Flow(), -1, "step"), (Flow(), 1.5, "step"), ({}, 1, "model")])
def test_evaluate_rejects_invalid_argument_without_writing(model, step, key):
    monitor = GuidanceMonitor(SETTINGS)
    with pytest.raises(InputError, match=f"^{key}"):
        monitor.evaluate(model, step)
    assert not Path(monitor.output_directory).exists()
    assert monitor.table.empty
    assert list(monitor.table.columns[:2]) == ["step", "w"]
    assert monitor.figures == {}


def test_constructor_rejects_directory_with_other_report():
    Path("report.html").write_text("mine")
    with pytest.raises(InputError, match=r"^out"):
        GuidanceMonitor(SETTINGS | {"out": "."})


@pytest.mark.slow
def test_training_is_bit_identical_without_monitor(training_run):
    expected = train_with_custom_torch_settings(monitor=None)
    assert training_run.state == expected.state
    assert training_run.model.training
    for parameter, expected_parameter in zip(training_run.model.parameters(), expected.model.parameters(), strict=True):
        assert torch.equal(parameter, expected_parameter)
        assert torch.equal(parameter.grad, expected_parameter.grad)


@pytest.mark.slow
@pytest.mark.usefixtures("resumed_monitor")
def test_thread_count_is_restored_and_inference_mode_is_accepted(training_run, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    with torch.inference_mode():
        verdict = GuidanceMonitor(DECLARED_SETTINGS | {"train.cpus": 1}).evaluate(training_run.model, 400)
        assert torch.is_inference_mode_enabled()
    assert torch.get_num_threads() == 2
    assert verdict["best"]["meets_constraint"]


@pytest.mark.slow
def test_table_and_figures_match_verdicts(training_run):
    table = training_run.monitor.table
    assert table.step.tolist() == [100, 200, 300]
    for name in ("w", "fid", "fid_low", "accuracy"):
        assert table[name].tolist() == [verdict["best"][name] for verdict in training_run.verdicts]
    assert (table.accuracy >= SETTINGS["score.min_accuracy"]).all()

    stored_table = pd.read_csv(Path(training_run.monitor.output_directory, "steps.csv"), float_precision="round_trip")
    pd.testing.assert_frame_equal(stored_table, table)
    figures = training_run.monitor.figures
    assert list(figures["w-by-step"].data[-1].y) == table.w.tolist()
    assert list(figures["accuracy-by-step"].data[0].y) == table.accuracy.tolist()


@pytest.mark.slow
def test_unmoved_optimum_needs_four_cells_and_no_new_reference(training_run, resumed_monitor, capfd):
    study_directory = Path(resumed_monitor.output_directory, "study")
    resumed_monitor.evaluate(training_run.model, 301)
    stored_before = {name: get_stored_mtimes(study_directory, name) for name in ("cells", "references", "checkpoints")}

    model = scale_weights(training_run.model, 1.0001)
    verdict = resumed_monitor.evaluate(model, np.int64(400))
    assert 3 <= len(get_stored_mtimes(study_directory, "cells")) - len(stored_before["cells"]) <= 4
    for name in ("references", "checkpoints"):
        assert get_stored_mtimes(study_directory, name) == stored_before[name]
    assert len(list(study_directory.glob("pending/*"))) == 1
    assert capfd.readouterr() == ("", "")

    grid = {"model.pretrained": model, "sample.w": np.arange(1, 2.5, 0.1), "score.confirm": False, "tracking": False}
    expected = cfg_core.run(DECLARED_SETTINGS, grid | {"out": study_directory}, verbose=False).verdict
    assert verdict["best"]["merit_w"] == pytest.approx(expected["best"]["merit_w"], rel=0.1)


@pytest.mark.slow
def test_restart_resumes_table_and_replaces_abandoned_steps(training_run, resumed_monitor):
    original_table = training_run.monitor.table
    pd.testing.assert_frame_equal(resumed_monitor.table, original_table)

    verdict = resumed_monitor.evaluate(training_run.model, 200)
    table = GuidanceMonitor(DECLARED_SETTINGS).table
    assert table.step.tolist() == [100, 200]
    assert table.fid.tolist() == [original_table.fid[0], verdict["best"]["fid"]]
    assert table.fid[1] != original_table.fid[1]

    resumed_monitor.evaluate(training_run.model, 300)
    stored_cells = get_stored_mtimes(resumed_monitor.output_directory, "study/cells")
    unpickled_monitor = pickle.loads(pickle.dumps(resumed_monitor))
    assert unpickled_monitor.evaluate(training_run.model, 200) == verdict
    assert unpickled_monitor.table.step.tolist() == [100, 200, 300]
    assert get_stored_mtimes(resumed_monitor.output_directory, "study/cells") == stored_cells


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("declarations", [{}, DECLARATIONS], ids=["detected", "declared"])
@pytest.mark.parametrize("factor", [1, 0, float("nan")], ids=["untrained", "zero", "diverged"])
@pytest.mark.usefixtures("resumed_monitor")
def test_weak_model_gives_row_without_w(factor, declarations, capfd):
    torch.manual_seed(0)
    monitor = GuidanceMonitor(SETTINGS | declarations)
    verdict = monitor.evaluate(scale_weights(Flow(), factor), 400)

    assert verdict["best"] is None
    assert monitor.table.w.isna().tolist() == [False, False, False, True]
    assert monitor.table.summary.iloc[-1] == verdict["summary"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.usefixtures("resumed_monitor")
def test_inconclusive_detection_uses_conventions_of_earlier_step():
    seed_generators(0)
    model = Flow()
    train_model(model, 31)
    monitor = GuidanceMonitor(SETTINGS)
    assert monitor.evaluate(model, 400)["best"]["meets_constraint"]

    assert monitor.evaluate(model, 0)["best"] is None  # Step 0 has no earlier step.
    assert monitor.table.cells.tolist() == [0]


@pytest.mark.slow
@pytest.mark.usefixtures("resumed_monitor")
def test_violated_constraint_gives_row_without_w(training_run):
    overrides = {"sample.w": {"search": [0.2, 0.8], "extend": False}}
    monitor = GuidanceMonitor(DECLARED_SETTINGS | overrides)
    verdict = monitor.evaluate(training_run.model, 400)
    assert verdict["best"] is None
    assert [(entry["w"], entry["meets_constraint"]) for entry in verdict["others"]] == [(0.8, False)]
    assert monitor.table.iloc[-1][["w", "fid"]].isna().all()


@pytest.mark.slow
def test_task_failure_raises_and_stores_no_row(training_run, resumed_monitor):
    def fail_in_sampling(x, t, y):
        if len(x) % batch_size == 0:
            raise RuntimeError("out of memory")
        return model(x, t, y)

    model = training_run.model
    batch_size = 97
    with pytest.raises(WorkError, match="out of memory"):
        GuidanceMonitor(DECLARED_SETTINGS | {"sample.batch_size": batch_size}).evaluate(fail_in_sampling, 400)
    assert resumed_monitor.table.step.tolist() == [100, 200, 300]


@pytest.mark.slow
def test_failure_after_first_call_logs_warning_and_does_not_raise(training_run, resumed_monitor, caplog):
    def raise_memory_error(x, t, y):
        raise RuntimeError("out of memory")

    verdict = resumed_monitor.evaluate(training_run.model, 400)
    failed_verdict = resumed_monitor.evaluate(raise_memory_error, 500)
    assert failed_verdict["best"] is None
    assert "out of memory" in failed_verdict["summary"]
    assert "out of memory" in caplog.text
    assert resumed_monitor.table.step.tolist() == [100, 200, 300, 400]
    assert resumed_monitor.evaluate(training_run.model, 400) == verdict


@pytest.mark.slow
def test_mlflow_failure_logs_warning_and_returns_verdict(training_run, resumed_monitor, monkeypatch, caplog):
    mock_mlflow = Mock(**{"log_metrics.side_effect": ConnectionError("connection refused")})
    monkeypatch.setitem(sys.modules, "mlflow", mock_mlflow)
    assert resumed_monitor.evaluate(training_run.model, 400)["best"]["meets_constraint"]
    assert "connection refused" in caplog.text


@pytest.mark.slow
def test_model_copy_is_freed_on_return(training_run, resumed_monitor, request):
    def count_models():
        return sum(type(value).__name__ == "Flow" and isinstance(value, torch.nn.Module) for value in gc.get_objects())

    request.addfinalizer(gc.enable)
    gc.collect()
    gc.disable()
    expected_count = count_models()
    resumed_monitor.evaluate(training_run.model, 400)
    assert count_models() == expected_count


def test_hub_output_is_disabled_only_during_evaluation(monkeypatch, capfd, caplog):
    def download_and_fail(*_):
        list(hub_utils.tqdm(range(2), disable=False))
        logging.getLogger("huggingface_hub.utils").warning("unauthenticated request")
        raise WorkError("mock failure")

    monkeypatch.setattr("cfg_core.monitor.evaluate_study", download_and_fail)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    hub_utils.enable_progress_bars()
    with pytest.raises(WorkError):
        GuidanceMonitor(SETTINGS).evaluate(Flow(), 0)
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")

    with pytest.raises(WorkError):
        download_and_fail()
    assert capfd.readouterr().err
    assert "unauthenticated request" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("resumed_monitor")
def test_sampler_is_evaluated_with_custom_objective(training_run):
    def sample_points(conditions, seeds, w):
        noise = torch.tensor(np.array([np.random.default_rng(seed).normal(size=2) for seed in seeds])).float()
        return cfg_core.sample(model, conditions, w, noise=noise, steps=4, shape=(2,), null_label=3, schedule="linear")

    def squared_radius(samples, conditions):
        return samples.square().sum(1)

    model = training_run.model
    settings = {key: value for key, value in SETTINGS.items() if key != "sample.steps"}
    monitor = GuidanceMonitor(settings | {"score.metrics": [squared_radius], "score.minimise": "squared_radius"})
    verdict = monitor.evaluate(sample_points, 400, is_sampler=True)
    assert monitor.table.step.tolist() == [400]  # The other rows have another objective.
    assert monitor.table.squared_radius[0] == verdict["best"]["squared_radius"]
    assert "squared_radius-by-w" in monitor.figures


@pytest.mark.slow
def test_metrics_are_logged_to_active_mlflow_run(training_run, resumed_monitor, shared_mlflow_uri, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_mlflow_uri)
    client = mlflow.MlflowClient()
    experiment_id = client.create_experiment("own-loop", Path("artifacts").absolute().as_uri())
    resumed_monitor.evaluate(training_run.model, 350)
    assert mlflow.active_run() is None

    with mlflow.start_run(experiment_id=experiment_id) as run:
        environment = dict(os.environ)
        random_state = get_random_state()
        verdict = resumed_monitor.evaluate(training_run.model, 400)
        resumed_monitor.evaluate(scale_weights(training_run.model, 0), 500)
        GuidanceMonitor(DECLARED_SETTINGS | {"tracking": False}).evaluate(training_run.model, 600)
        assert (dict(os.environ), get_random_state()) == (environment, random_state)
        assert mlflow.active_run().info.run_id == run.info.run_id
        mlflow.log_metric("loss", 1.0)

    (logged_run,) = client.search_runs([experiment_id])
    assert (logged_run.data.params, logged_run.data.tags) == ({}, run.data.tags)
    assert logged_run.data.metrics["loss"] == 1
    for name in ("w", "fid", "accuracy"):
        history = client.get_metric_history(run.info.run_id, f"guidance/{name}")
        assert [(metric.step, metric.value) for metric in history] == [(400, verdict["best"][name])]
    assert not list(Path().rglob("mlflow.db"))


@pytest.mark.slow
@pytest.mark.usefixtures("resumed_monitor")
def test_report_draws_every_figure_and_escapes_name():
    name = "<b>run</b>"
    monitor = GuidanceMonitor(SETTINGS | {"name": name, "out": "reports/guidance"})
    monitor.evaluate(scale_weights(Flow(), 0), 400)

    errors = []
    with open_browser_page(390, offline=True) as page:
        page.on("pageerror", errors.append)
        page.goto(Path(monitor.output_directory, "report.html").as_uri())
        for figure_id in monitor.figures:
            page.wait_for_selector(f"#{figure_id} .scatterlayer .trace", state="attached")
        assert page.inner_text("h1") == name
        assert page.locator("#steps tbody td:first-child").all_inner_texts() == ["100", "200", "300", "400"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert errors == []


@pytest.mark.slow
def test_ddp_job_evaluates_silently_on_rank_0(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.monitor.workload"]
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(rank), tmp_path], **options) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [line for line in "".join(outputs).splitlines() if not line.startswith("[Gloo]")] == []

    first_rank, second_rank = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert second_rank["all"]["verdicts"] == [None]
    assert first_rank["all"]["verdicts"] == first_rank["first"]["verdicts"]
    assert first_rank["all"]["verdicts"][0]["best"]["meets_constraint"]
    for results in (*first_rank.values(), *second_rank.values()):
        assert torch.equal(results["weights"], first_rank["none"]["weights"])
