"""Fixtures for tests that log to a private MLflow database."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """The path of a database with MLflow's tables and no runs. Tests copy it, because creating one takes seconds."""
    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def database(tracked_cli, empty_database, monkeypatch):
    """The path of an empty database at reports/mlflow.db, where `tracked_cli` then logs a study in reports/."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    Path("reports").mkdir()
    return Path(shutil.copy(empty_database, "reports")).absolute()
