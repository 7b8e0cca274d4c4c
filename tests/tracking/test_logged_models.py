"""Logging of the winner as an MLflow model, including to servers without logged models (MLflow 2, Azure ML)."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import cfg_core
from cfg_core.tracking import tracker
from tests.support import TINY_SETTINGS, get_mlflow_runs, read_verdict
from tests.tracking.servers import serve_fixed_response

CUSTOM_RULE_SOURCE = "def interpolate(conditional, unconditional, w):\n    return unconditional.lerp(conditional, w)"


@contextmanager
def reject_logged_models(monkeypatch, status, body):
    """Send the search for logged models to a server that responds with `status` and `body`."""
    with serve_fixed_response(status, body) as uri, monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "search_logged_models", staticmethod(MlflowClient(uri).search_logged_models))
        yield


@pytest.mark.parametrize(
    "guidance",
    [
        "apg",
        pytest.param("autoguidance", marks=pytest.mark.slow),
        pytest.param("rule.py:interpolate", marks=pytest.mark.slow),
    ],
)
def test_logged_model_matches_sample_command_without_output_directory(tracked_cli, guidance, monkeypatch):
    Path("rule.py").write_text(CUSTOM_RULE_SOURCE)
    overrides = ["sweep.seeds=1", "sample.w=[2,3]", f"sample.guidance={guidance}", "name=winner", "out=out"]
    tracked_cli("sweep", *TINY_SETTINGS, *overrides)
    tracked_cli("sample", "out", "--label", "7", "--label", "2", "--count", "2", "--out", "samples.npz")
    with np.load("samples.npz") as arrays:
        expected = arrays["x"]
    model_uri = read_verdict("out")["model_uri"]
    assert cfg_core.open("out").verdict["model_uri"] == model_uri

    shutil.rmtree("out")
    Path("rule.py").unlink()
    monkeypatch.chdir(tempfile.mkdtemp(dir="."))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    model = mlflow.pyfunc.load_model(model_uri)

    for labels in ([7, 7, 2, 2], np.array([7, 7, 2, 2]), pd.DataFrame({"label": ["7", "7", "2", "2"]})):
        assert np.array_equal(model.predict(labels), expected)
    assert not np.array_equal(model.predict([7, 7, 2, 2], params={"seed": 1}), expected)
    assert not np.array_equal(model.predict([7, 7, 2, 2], params={"w": 1.0}), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "body", "is_transient"),
    [
        (404, "<!doctype html>\n<title>404 Not Found</title>", False),
        (404, json.dumps({"error_code": "ENDPOINT_NOT_FOUND", "message": "No API found"}), False),
        (501, "Not Implemented", False),
        (503, "Try again later", True),
    ],
    ids=["404-html", "404-json", "501", "503"],
)
def test_verdict_is_logged_if_model_logging_fails(
    tracked_cli, finished_study, shared_mlflow_uri, monkeypatch, tmp_path, status, body, is_transient
):
    monkeypatch.setattr(tracker, "_RETRY_DELAYS_SECONDS", [0])
    shutil.copytree(finished_study, "study")

    with reject_logged_models(monkeypatch, status, body):
        output = tracked_cli("sweep", "study", f"name={tmp_path.name}", "sweep.p=0.1", "sweep.schedule=linear")

    assert output.count("model_uri") == (0 if is_transient else 1)
    assert ("cfg-core ui" in output) == (not is_transient)
    client, runs = get_mlflow_runs(shared_mlflow_uri, tmp_path.name)
    assert runs.keys() == {"study", "model", "cell"}
    assert "verdict.json" in [artifact.path for artifact in client.list_artifacts(runs["study"][0].info.run_id)]
    assert read_verdict("study")["model_uri"] is None

    if is_transient:
        tracked_cli("report", "study")
        assert read_verdict("study")["model_uri"]
