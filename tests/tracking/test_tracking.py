"""The content of a study's MLflow runs, and the idempotence of logging."""

import itertools
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from PIL import Image

from cfg_core.analysis.study_results import StudyResults
from cfg_core.storage.store import Store
from cfg_core.tracking import tracker
from cfg_core.tracking.descriptions import DESCRIPTION_TAG, EXPERIMENT_DESCRIPTION, build_description_update
from cfg_core.tracking.runs import build_image_files
from cfg_core.tracking.tracker import Tracker
from tests.execution.backends.processes import ManagedProcess, assert_logged_once, get_tracking_uri, wait_until
from tests.support import TINY_SETTINGS, get_mlflow_runs, open_browser_page, read_results, read_verdict

EXPECTED_RUN_COUNTS = {"study": 1, "model": 8, "cell": 24}  # These are the runs of `finished_study`.


def get_metric_history(client, run, metric_name):
    """Return the sorted (step, value) pairs of one metric of `run`."""
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, metric_name))


def list_artifact_paths(client, run, directory=None):
    return [artifact.path for artifact in client.list_artifacts(run.info.run_id, directory)]


def count_runs(runs_by_kind):
    return {kind: len(runs) for kind, runs in runs_by_kind.items()}


def assert_model_run_matches_tables(client, run, output_directory):
    """Assert that the metrics, duration and images of a model's `run` agree with results.csv and models.csv."""
    checkpoint = "checkpoints/" + Path(run.data.tags["checkpoint"]).name
    table = read_results(output_directory)
    rows = table[table.checkpoint == checkpoint]
    assert get_metric_history(client, run, "by_w/accuracy") == list(zip(1000 * rows.w, rows.accuracy, strict=True))
    assert [step for step, _ in get_metric_history(client, run, "loss")] == list(range(2, 61, 2))
    assert run.data.metrics["fid"] <= rows.fid[rows.w > 0].min() + 1e-9  # This metric is at the model's best w.

    expected_seconds = pd.read_csv(output_directory / "models.csv", index_col="checkpoint").seconds[checkpoint]
    assert (run.info.end_time - run.info.start_time) / 1000 == pytest.approx(expected_seconds, abs=1e-3)

    image_steps = [path.split("+")[2] for path in list_artifact_paths(client, run, "images")]
    assert sorted(image_steps) == sorted(2 * ["0", "1000", "2000"])  # Each image also has a compressed copy.


def test_study_models_and_cells_have_separate_runs(tracked_cli, finished_study, shared_mlflow_uri):
    tracked_cli("sweep", shutil.copytree(finished_study, "copy"), "name=complete")

    client, runs = get_mlflow_runs(shared_mlflow_uri, "complete")
    assert count_runs(runs) == EXPECTED_RUN_COUNTS

    logged_fids = {}
    for run in runs["cell"]:
        params = run.data.params
        logged_fids[params["p"], params["schedule"], params["seed"], params["w"]] = run.data.metrics["fid"]
    for row in read_results(finished_study).itertuples():
        assert logged_fids[f"{row.p:g}", row.schedule, str(row.seed), f"{row.w:g}"] == pytest.approx(row.fid)
    for run in runs["model"]:
        assert_model_run_matches_tables(client, run, finished_study)

    assert all(run.data.tags["mlflow.note.content"] for run in itertools.chain(*runs.values()))
    first_line = client.get_experiment_by_name("complete").tags["mlflow.note.content"].splitlines()[0]
    assert f"runs/{runs['study'][0].info.run_id}/artifacts/report.html" in first_line
    assert list_artifact_paths(client, runs["cell"][0]) == ["images", "samples.png"]
    assert {"report.html", "results.csv"} <= set(list_artifact_paths(client, runs["study"][0]))

    best = read_verdict("copy")["best"]
    for run in runs["model"]:
        is_winner = "checkpoints/" + Path(run.data.tags["checkpoint"]).name in best["checkpoints"]
        assert run.info.run_name.startswith("★") == (run.data.metrics["rank"] == 1) == is_winner
        assert run.data.tags["winner"] == str(is_winner).lower()

    (model,) = client.search_logged_models([runs["study"][0].info.experiment_id])
    assert model.source_run_id == runs["study"][0].info.run_id
    assert {metric.key: metric.value for metric in model.metrics}["fid"] == best["fid"]
    assert repr(read_verdict("copy")["model_uri"]) in model.tags["mlflow.note.content"]


def test_generated_description_is_replaced_and_edited_one_is_preserved():
    tags = build_description_update({DESCRIPTION_TAG: EXPERIMENT_DESCRIPTION}, "first")
    assert build_description_update(tags, "second")[DESCRIPTION_TAG] == "second"
    assert build_description_update(tags | {DESCRIPTION_TAG: "first, with a remark"}, "second") == {}


@pytest.mark.slow
def test_extended_study_adds_runs_and_points_without_duplicates(tracked_cli, shared_mlflow_uri):
    for weights in ("[1,2]", "[1,2]", "[1,3]"):
        tracked_cli("sweep", *TINY_SETTINGS, "name=extended", "sweep.seeds=1", f"sample.w={weights}")

    client, runs = get_mlflow_runs(shared_mlflow_uri, "extended")
    (model_run,) = runs["model"]
    assert [step for step, _ in get_metric_history(client, model_run, "by_w/fid")] == [1000, 2000, 3000]
    current_tags = sorted((run.data.params["w"], run.data.tags["current"]) for run in runs["cell"])
    assert current_tags == [("1", "true"), ("2", "false"), ("3", "true")]


@pytest.mark.slow
def test_interrupted_logging_resumes_without_duplicates(tracked_cli, finished_study, shared_mlflow_uri, monkeypatch):
    shutil.copytree(finished_study, "study")
    manifest_path = Path("study/manifest.json")
    manifest_path.write_text(manifest_path.read_text().replace('"name": "digits"', '"name": "flaky"', 1))
    monkeypatch.setattr(tracker, "_RETRY_DELAYS_SECONDS", [0] * 40)
    call_numbers = itertools.count(1)

    def inject_lost_responses(method):
        def call_then_fail_periodically(*args, **kwargs):
            result = method(*args, **kwargs)
            if next(call_numbers) % 11 == 0:
                raise ConnectionError("The response was lost.")
            return result

        return call_then_fail_periodically

    with monkeypatch.context() as patch:
        for name in ("create_run", "log_batch", "set_terminated"):
            patch.setattr(MlflowClient, name, inject_lost_responses(getattr(MlflowClient, name)))
        assert "cfg-core ui" in tracked_cli("report", "study")  # The command is printed only after a complete sync.

    client, runs = get_mlflow_runs(shared_mlflow_uri, "flaky")
    assert count_runs(runs) == EXPECTED_RUN_COUNTS
    assert {len(get_metric_history(client, run, "loss")) for run in runs["model"]} == {30}
    assert {len(get_metric_history(client, run, "fid")) for run in runs["cell"]} == {1}


@pytest.mark.slow
def test_interrupt_during_database_creation_leaks_no_thread_or_file(tracked_cli, finished_study, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr(tracker, "_SHUTDOWN_TIMEOUT_SECONDS", None)
    stale_directory = Path("reports/.mlflow.db.new/killed")
    stale_directory.mkdir(parents=True)
    (stale_directory / "mlflow.db").write_text("incomplete tables")
    started_threads = set()
    log_progress = Tracker.log_progress

    def log_progress_then_interrupt(self, load_results):
        existing_threads = set(threading.enumerate())
        log_progress(self, lambda: StudyResults.from_store(Store(str(finished_study))))
        started_threads.update(set(threading.enumerate()) - existing_threads)
        wait_until(lambda: len(list(Path("reports").rglob("mlflow.db"))) > 1, "the new database")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "log_progress", log_progress_then_interrupt)
        tracked_cli("sweep", *TINY_SETTINGS, status=130)

    assert [thread.is_alive() for thread in started_threads] == [False]
    assert not list(Path("reports").glob(".*"))
    _, runs = get_mlflow_runs(get_tracking_uri(), "digits")
    assert not runs  # The sync stopped before its first run.

    tracked_cli("sweep", *TINY_SETTINGS)
    assert_logged_once(get_tracking_uri(), "reports/digits")


@pytest.mark.slow
def test_rerun_connects_to_mlflow_only_if_database_changed(tracked_cli, shared_mlflow_uri, monkeypatch):
    tracked_cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", "name=rerun", "out=out")
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "Experiment", None)
        assert "cfg-core ui" in tracked_cli("sweep", "out")

    client, runs = get_mlflow_runs(shared_mlflow_uri, "rerun")
    run_id = runs["cell"][0].info.run_id
    client.set_tag(run_id, "current", "false")
    tracked_cli("sweep", "out")

    assert client.get_run(run_id).data.tags["current"] == "true"


def test_ui_suggests_tracking_for_unlogged_study(tracked_cli, finished_study):
    assert "tracking=true" in tracked_cli("ui", finished_study, status=2)


@pytest.mark.slow
def test_ui_link_opens_curves_and_image_grid(tracked_cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    tracked_cli("sweep", *TINY_SETTINGS, "out=out")

    with ManagedProcess([sys.executable, "-m", "cfg_core", "ui", "out"]) as server:
        url = wait_until(lambda: re.search(r"http://\S+(?=\n)", server.output), "the URL", server)[0]
        connections = itertools.chain.from_iterable(process.net_connections() for process in server.get_process_tree())
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}

        with open_browser_page(1600) as page:
            page.set_default_timeout(120_000)
            page.goto(url)
            card = page.locator("[data-testid=experiment-view-compare-runs-card]").first
            card.locator(".scatterlayer .trace").nth(1).wait_for(state="attached")  # Each of the two seeds has a curve.
            assert "by_w/fid" in card.text_content()
            assert "by_w/accuracy" in card.text_content()
            assert "★" in card.text_content()

            with page.expect_popup() as popup:
                page.get_by_role("link", name="Samples", exact=True).click()
            card = popup.value.locator("[data-testid=experiment-view-compare-runs-card]").first
            card.locator("img[src^='blob:']").nth(1).wait_for(state="attached", timeout=120_000)  # One for each seed.
            assert card.locator("[role=slider]").get_attribute("aria-valuemax") == "2000"

        server.send_signal(signal.SIGINT)
        server.wait_for_exit()
        wait_until(server.has_tree_exited, "MLflow to exit")


def test_image_file_names_match_mlflow_log_image(shared_mlflow_uri, tmp_path):
    def strip_timestamps_and_ids(names):
        return {re.sub(r"\d+\+[\w-]{36}", "", name) for name in names}

    client = MlflowClient(shared_mlflow_uri)
    image = Image.new("L", (9, 9))
    run = client.create_run(client.create_experiment("images", (tmp_path / "artifacts").as_uri()))
    client.log_image(run.info.run_id, image, key="samples/apg", step=1500, synchronous=True)
    expected = strip_timestamps_and_ids(list_artifact_paths(client, run, "images"))

    assert strip_timestamps_and_ids(build_image_files("samples/apg", 1500, image)) == expected
    assert client.get_run(run.info.run_id).data.tags["mlflow.loggedImages"] == "True"
