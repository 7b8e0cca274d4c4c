"""Permanent and transient errors of the MLflow tracking store."""

import json
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest

from cfg_core.storage.store import Store
from cfg_core.tracking import tracker
from cfg_core.tracking.tracker import Tracker
from tests.support import TINY_SETTINGS
from tests.tracking.servers import serve_fixed_response

STUDY_SETTINGS = [*TINY_SETTINGS, "sweep.seeds=1"]

DATABASE_CORRUPTIONS = {
    "foreign_content": lambda content: b"not a database" * 99,
    "truncated": lambda content: content[:9000],
    "last_pages_overwritten": lambda content: content[:-8192] + b"\xff" * 8192,
}


def assert_permanent_error(tracked_cli, finished_study, *expected_terms):
    """Assert that `sweep` exits before training, `report` does not retry, and both print `expected_terms`."""
    sweep_output = tracked_cli("sweep", *STUDY_SETTINGS, status=2)
    assert not Path("reports/digits/checkpoints").exists()

    shutil.copytree(finished_study, "reports/finished")
    with patch.object(Tracker, "_try_sync", autospec=True, side_effect=Tracker._try_sync) as try_sync:
        report_output = tracked_cli("report", "reports/finished")
    assert try_sync.call_count == 1

    for term in expected_terms:
        assert term in sweep_output
        assert term in report_output


def test_file_store_requires_opt_in(tracked_cli, finished_study, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(Path("mlruns").absolute()))
    assert_permanent_error(tracked_cli, finished_study, "MLFLOW_ALLOW_FILE_STORE=true")

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert "cfg-core ui" in tracked_cli("sweep", *STUDY_SETTINGS)
    assert list(Path("mlruns").rglob("fid"))


@pytest.mark.parametrize("corruption", DATABASE_CORRUPTIONS)
def test_damaged_database_is_rejected_and_not_modified(tracked_cli, finished_study, database, corruption):
    damaged_content = DATABASE_CORRUPTIONS[corruption](database.read_bytes())
    database.write_bytes(damaged_content)

    assert_permanent_error(tracked_cli, finished_study, f"{database} is damaged", "backup")
    assert database.read_bytes() == damaged_content


def test_outdated_database_is_rejected_with_upgrade_command(tracked_cli, finished_study, database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")

    assert_permanent_error(tracked_cli, finished_study, f"db upgrade sqlite:///{database}")


def test_databricks_requires_workspace_path_as_name(tracked_cli, finished_study, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setattr("mlflow.MlflowClient", lambda uri: pytest.fail("The name must be validated without a client."))

    assert_permanent_error(tracked_cli, finished_study, "name=/Users/you@example.com/digits")


@pytest.mark.parametrize(
    ("status", "body", "expected_cause"),
    [
        (400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE", "message": "must be a path"}), "must be a path"),
        (401, "Unauthorized", "401"),
        (200, "<html>Another program</html>", "not in a valid JSON format"),
    ],
    ids=["400", "401", "200-html"],
)
def test_permanent_server_error_is_reported_before_training(
    tracked_cli, finished_study, monkeypatch, status, body, expected_cause
):
    monkeypatch.setattr(tracker, "_CONNECT_TIMEOUT_SECONDS", None)
    with serve_fixed_response(status, body) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert_permanent_error(tracked_cli, finished_study, expected_cause, "MLFLOW_TRACKING_URI")


@pytest.mark.parametrize("status", [429, 500, 503, 522])
def test_transient_server_error_does_not_stop_study(monkeypatch, capsys, status):
    monkeypatch.setattr(tracker, "_CONNECT_TIMEOUT_SECONDS", None)
    with serve_fixed_response(status, "Try again later") as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with Tracker(Store("study"), "digits"):
            assert "unavailable" in capsys.readouterr().out


def test_refused_connection_does_not_stop_study(monkeypatch, capsys):
    monkeypatch.setattr(tracker, "_CONNECT_TIMEOUT_SECONDS", None)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with Tracker(Store("study"), "digits"):
            assert "unavailable" in capsys.readouterr().out


def test_unresponsive_server_does_not_block_study(monkeypatch):
    monkeypatch.setattr(tracker, "_CONNECT_TIMEOUT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server_socket.getsockname()[1]}")
        with Tracker(Store("study"), "digits") as study_tracker:
            server_socket.settimeout(60)
            connection, _ = server_socket.accept()
            with connection:
                assert study_tracker._thread.is_alive()  # The request is still waiting for a response.
            server_socket.close()
