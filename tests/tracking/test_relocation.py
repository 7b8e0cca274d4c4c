"""The MLflow runs of an output directory or a database that is moved or copied."""

import itertools
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from cfg_core.storage.store import Store
from cfg_core.tracking import tracker
from cfg_core.tracking.experiment_copy import relocate_experiment
from cfg_core.tracking.mlflow_store import build_artifact_location
from cfg_core.tracking.relocation import detect_previous_location, write_tracking_state
from tests.support import TINY_SETTINGS, get_mlflow_runs, read_directory_contents, read_verdict
from tests.tracking.servers import serve_fixed_response

STUDY_SETTINGS = [*TINY_SETTINGS, "sweep.seeds=1"]


def get_database_uri(directory):
    return f"sqlite:///{Path(directory).absolute()}/mlflow.db"


def get_runs_by_id(directory="reports"):
    """Return the active runs of the experiment "digits" in `directory`/mlflow.db."""
    _, runs_by_kind = get_mlflow_runs(get_database_uri(directory), "digits")
    return {run.info.run_id: run for run in itertools.chain(*runs_by_kind.values())}


def get_tags_by_run_id():
    return {run_id: run.data.tags for run_id, run in get_runs_by_id().items()}


def delete_one_cell_run():
    run_id = next(run_id for run_id, tags in get_tags_by_run_id().items() if tags["kind"] == "cell")
    MlflowClient(get_database_uri("reports")).delete_run(run_id)


def get_run_contents(directory):
    """Return the content of each active run in `directory`/mlflow.db by its key, which a copy of the run shares."""
    client = MlflowClient(get_database_uri(directory))
    run_contents = {}
    for run_id, run in get_runs_by_id(directory).items():
        histories = {}
        for key in run.data.metrics:
            histories[key] = sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
        artifact_names = sorted(artifact.path for artifact in client.list_artifacts(run_id))
        times = (run.info.start_time, run.info.end_time)
        run_contents[run.data.tags["cfg_core.key"]] = (run.data.params, histories, artifact_names, times)
    return run_contents


@pytest.mark.parametrize(("transfer", "is_move"), [(shutil.move, True), (shutil.copytree, False)])
def test_previous_location_is_detected_only_after_move(transfer, is_move):
    store = Store("reports/old")
    store.write("manifest.json", "{}")
    write_tracking_state(store, str(store))

    transfer("reports/old", "reports/new")

    assert detect_previous_location(Store("reports/new")) == (str(store) if is_move else None)


@pytest.mark.slow
def test_output_directory_keeps_runs_after_repeated_moves(tracked_cli, database):
    tracked_cli("sweep", *STUDY_SETTINGS)
    delete_one_cell_run()
    expected_ids = set(get_runs_by_id())
    Path("reports/digits/.mlflow.json").unlink()  # The first release did not write this file.

    for old_name, new_name, command in [("digits", "b", "report"), ("b", "c", "report"), ("c", "d", "sweep")]:
        Path("reports", old_name).rename(Path("reports", new_name))
        tracked_cli(command, f"reports/{new_name}")
        assert set(get_runs_by_id()) == expected_ids
        assert not Path("reports", old_name).exists()
    tags_after_moves = get_tags_by_run_id()
    assert {tags["current"] for tags in tags_after_moves.values()} == {"true"}
    assert {tags.get("out") for tags in tags_after_moves.values()} == {None, str(Path("reports/d").absolute())}

    # A new study at the original path must not modify the runs of the moved one.
    tracked_cli("sweep", *STUDY_SETTINGS, "sample.w=[1,3]")
    assert tags_after_moves.items() <= get_tags_by_run_id().items()


@pytest.mark.slow
def test_move_during_mlflow_outage_keeps_runs(tracked_cli, database, monkeypatch):
    tracked_cli("sweep", *STUDY_SETTINGS)
    expected_ids = set(get_runs_by_id())
    Path("reports/digits/.mlflow.json").unlink()
    Path("reports/digits").rename("reports/moved")

    with serve_fixed_response(503, "Try again later") as uri, monkeypatch.context() as patch:
        patch.setattr(tracker, "_RETRY_DELAYS_SECONDS", [0])
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        output = tracked_cli("sweep", "reports/moved")
    assert "unavailable" in output
    assert "Rerun" in output

    tracked_cli("sweep", "reports/moved")
    assert set(get_runs_by_id()) == expected_ids


@pytest.mark.slow
def test_copied_output_directory_gets_new_runs(tracked_cli, database):
    tracked_cli("sweep", *STUDY_SETTINGS)
    original_tags = get_tags_by_run_id()

    shutil.copytree("reports/digits", "reports/copy")
    tracked_cli("sweep", "reports/copy", "sample.w=[1,2]")

    assert original_tags.items() <= get_tags_by_run_id().items()
    assert len(get_runs_by_id()) == 2 * len(original_tags) - 1  # The copy has one cell fewer.


@pytest.mark.slow
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_database_keeps_runs_artifacts_and_logged_model(tracked_cli, database, transfer):
    from mlflow import pyfunc

    tracked_cli("sweep", *STUDY_SETTINGS)
    delete_one_cell_run()
    original_ids = set(get_runs_by_id())
    expected = get_run_contents("reports")

    transfer("reports", "new reports")
    original_files = read_directory_contents("reports")
    tracked_cli("report", "new reports/digits")
    assert get_run_contents("new reports") == expected
    assert {run.data.tags["cfg_core.copied_from"] for run in get_runs_by_id("new reports").values()} == original_ids

    artifacts_uri = Path("new reports/mlartifacts").absolute().as_uri()
    model_uri = read_verdict("new reports/digits")["model_uri"]
    assert model_uri.startswith(artifacts_uri)
    assert len(pyfunc.load_model(model_uri).predict([3])) == 1

    copy_ids = set(get_runs_by_id("new reports"))
    tracked_cli("sweep", "new reports/digits", "sample.w=[1,3]")
    assert copy_ids < set(get_runs_by_id("new reports"))
    assert read_directory_contents("reports") == original_files
    assert Path("reports").exists() == (transfer is shutil.copytree)
    for run in get_runs_by_id("new reports").values():
        assert run.info.artifact_uri.startswith(artifacts_uri)
        if run.data.tags["kind"] == "cell":
            assert len(list(Path("new reports/mlartifacts").glob(f"*/{run.info.run_id}/artifacts/samples.png"))) == 1


@pytest.mark.parametrize(
    ("failing_method", "deletes_staging"),
    [("set_terminated", False), ("set_terminated", True), ("rename_experiment", False)],
)
def test_interrupted_copy_resumes_with_artifacts_from_old_path(database, monkeypatch, failing_method, deletes_staging):
    client = MlflowClient(f"sqlite:///{database}")
    experiment_id = client.create_experiment("digits", build_artifact_location(database, "digits"))
    run_id = client.create_run(experiment_id, tags={"note": "custom"}).info.run_id
    client.log_text(run_id, "content", "note.txt")
    client.set_terminated(run_id)
    Path("new").mkdir()
    moved_database = Path(shutil.copy(database, "new")).absolute()
    client = MlflowClient(f"sqlite:///{moved_database}")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, failing_method, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            relocate_experiment(client, "digits", moved_database)
    if deletes_staging:
        client.delete_experiment(client.get_experiment_by_name("digits (incomplete copy)").experiment_id)
    relocate_experiment(client, "digits", moved_database)

    (copy,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
    assert copy.data.tags["note"] == "custom"
    (artifact_path,) = Path("new/mlartifacts").glob(f"*/{copy.info.run_id}/artifacts/note.txt")
    assert artifact_path.read_text() == "content"
    assert client.get_run(run_id).info.lifecycle_stage == "active"


def test_copy_interrupted_between_renames_keeps_metric_history_and_deleted_runs(database, monkeypatch):
    client = MlflowClient(f"sqlite:///{database}")
    experiment_id = client.create_experiment("digits", build_artifact_location(database, "digits"))
    run_id = client.create_run(experiment_id).info.run_id
    expected_points = [(0, 10, 3.0), (0, 20, 2.0), (1, 30, 1.0)]
    for step, timestamp, value in expected_points:
        client.log_metric(run_id, "loss", value, timestamp, step)
    client.delete_run(run_id)
    Path("new").mkdir()
    moved_database = Path(shutil.copy(database, "new")).absolute()
    client = MlflowClient(f"sqlite:///{moved_database}")
    rename_experiment = client.rename_experiment

    def rename_only_original(renamed_id, name):
        if renamed_id != experiment_id:
            raise KeyboardInterrupt
        rename_experiment(renamed_id, name)

    with monkeypatch.context() as patch:
        patch.setattr(client, "rename_experiment", rename_only_original)
        with pytest.raises(KeyboardInterrupt):
            relocate_experiment(client, "digits", moved_database)
    relocate_experiment(client, "digits", moved_database)

    copy_id = client.get_experiment_by_name("digits").experiment_id
    assert copy_id != experiment_id
    (copy,) = client.search_runs([copy_id], run_view_type=ViewType.DELETED_ONLY)
    history = client.get_metric_history(copy.info.run_id, "loss")
    assert sorted((point.step, point.timestamp, point.value) for point in history) == expected_points
