"""Idempotent logging of one output directory's runs and model to an MLflow experiment."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from cfg_core.analysis.verdict import Verdict
from cfg_core.errors import InputError
from cfg_core.reporting.files import REPORT_FILE
from cfg_core.tracking import mlflow_store
from cfg_core.tracking.descriptions import (
    DESCRIPTION_TAG,
    EXPERIMENT_DESCRIPTION,
    build_description_update,
    describe_experiment,
)
from cfg_core.tracking.experiment_copy import relocate_experiment
from cfg_core.tracking.model_logging import WinnerModel
from cfg_core.tracking.runs import MAX_RUN_NAME_LENGTH, Metrics, RunSpec, build_image_files
from cfg_core.tracking.views import SAMPLES_VIEW, TRADE_OFF_VIEW, VIEW_TAG_PREFIX, render_views
from cfg_core.utils.hashing import compute_hash

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel

_KEY_TAG = "cfg_core.key"
_STATE_TAG = "cfg_core.state"
_LOCATION_TAG = "cfg_core.out"
_CURRENT_TAG = "current"

_WORKFLOW_QUERY = "workflowType=machine_learning"  # Without it, the UI shows its pages for language models.
_RUNS_PER_PAGE = 250
# MLflow rejects longer strings.
_MAX_PARAM_LENGTH = 6000
_MAX_TAG_LENGTH = 5000


class _LoggedRun(NamedTuple):
    """A run that exists in MLflow. Its `state` is the `RunSpec.state` that was last logged completely, if any."""

    run_id: str
    state: str | None
    is_current: bool
    start_time_ms: int
    is_deleted: bool = False


class Experiment:
    """The runs of one output directory in an MLflow experiment. Logging a run twice has no further effect.

    Several directories may share an experiment. Each run is tagged with a hash of its directory's location.
    """

    def __init__(self, uri: str, name: str, location: str) -> None:
        """Connect to the tracking store, and create or restore the experiment if necessary.

        A SQLite database is created if it is missing. If it was moved, `relocate_experiment` copies the experiment.

        Args:
            uri: The tracking URI.
            name: The experiment's name.
            location: The path or URI of the output directory.

        Raises:
            InputError: If `uri` is Databricks and `name` is not a workspace path.
        """
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.CRITICAL)
        if mlflow_store.is_databricks(uri) and not name.startswith("/"):
            raise InputError(
                f"name={name} is invalid on Databricks, which names an experiment by its workspace path. Set a name "
                f"such as name=/Users/you@example.com/{name}, and set out={location} to keep the output directory."
            )

        self._location_hash = compute_hash(location)
        self._database = mlflow_store.get_database_path(uri)
        with mlflow_store.prepare_database(self._database) if self._database else nullcontext():
            self._client = MlflowClient(uri)
            if self._database:
                relocate_experiment(self._client, name, self._database)
            self._experiment_id = self._get_or_create_experiment(name)
        self._logged_runs = dict(self._iter_logged_runs(location))

    def get_charts_url(self) -> str | None:
        """Return the URL of the charts of this directory's current models, or None if it has no runs.

        It opens the view of the trade-off, once `log_overview` has saved that. The URL is relative to the root of
        MLflow's UI.
        """
        if not self._logged_runs:
            return None
        if VIEW_TAG_PREFIX + self._get_view_key(TRADE_OFF_VIEW) in self._read_tags():
            return self._get_view_url(TRADE_OFF_VIEW)
        return f"{self._charts_page_url}&searchFilter={quote(self._model_filter)}"

    @property
    def _charts_page_url(self) -> str:
        """The relative URL of the experiment's charts."""
        return f"#/experiments/{self._experiment_id}/runs?{_WORKFLOW_QUERY}&compareRunsMode=CHART"

    @property
    def _model_filter(self) -> str:
        """The search filter of this directory's model runs that are complete and not tagged current=false."""
        return (
            f"tags.kind = 'model' and tags.{_CURRENT_TAG} = 'true' and tags.`{_LOCATION_TAG}` = '{self._location_hash}'"
        )

    def _get_view_key(self, view_name: str) -> str:
        """Return the key under which the view `view_name` of this directory is saved."""
        return f"{view_name}-{self._location_hash}"

    def _get_view_url(self, view_name: str) -> str:
        """Return the relative URL that opens the saved view `view_name`."""
        return f"{self._charts_page_url}&viewStateShareKey={self._get_view_key(view_name)}"

    def _read_tags(self) -> dict[str, str]:
        """Return the experiment's tags."""
        return self._client.get_experiment(self._experiment_id).tags

    def log_overview(self, study_run: RunSpec, verdict: Verdict) -> None:
        """Save the views of `verdict`, and describe the experiment with links to them and to the logged `study_run`."""
        views = render_views(verdict, self._model_filter)
        run_url = f"#/experiments/{self._experiment_id}/runs/{self._logged_runs[study_run.key].run_id}"
        links = {
            "Trade-off": self._get_view_url(TRADE_OFF_VIEW),
            "Samples": self._get_view_url(SAMPLES_VIEW),
            "Report": f"{run_url}/artifacts/{REPORT_FILE}?{_WORKFLOW_QUERY}",
            "Study": f"{run_url}?{_WORKFLOW_QUERY}",
        }

        current_tags = self._read_tags()
        tags = {VIEW_TAG_PREFIX + self._get_view_key(name): view for name, view in views.items()}
        tags |= build_description_update(current_tags, describe_experiment(verdict, links))
        for key, value in tags.items():
            if current_tags.get(key) != value:
                self._client.set_experiment_tag(self._experiment_id, key, value)

    def reassign_runs(self, previous_location: str) -> None:
        """Tag the runs that this directory logged from `previous_location` with its current location.

        If the current location already has a run with the same key, the old run is tagged current=false instead.
        """
        for key, logged_run in list(self._iter_logged_runs(previous_location)):
            if key in self._logged_runs:  # An earlier directory at the current location logged the same run.
                if not logged_run.is_deleted:
                    self._client.set_tag(logged_run.run_id, _CURRENT_TAG, "false")
                continue

            # MLflow cannot tag a deleted run, and without the tag the run would be logged again.
            if logged_run.is_deleted:
                self._client.restore_run(logged_run.run_id)
            self._client.set_tag(logged_run.run_id, _LOCATION_TAG, self._location_hash)
            if logged_run.is_deleted:
                self._client.delete_run(logged_run.run_id)
            self._logged_runs[key] = logged_run

    def log_run(self, run: RunSpec) -> None:
        """Create or update the MLflow run for `run`, unless it is up to date or the user has deleted it.

        The writes are ordered so that the next call completes an interrupted one without duplicates.
        """
        from mlflow.entities import Metric, Param, RunTag

        logged_run = self._logged_runs.get(run.key)
        if logged_run and (logged_run.is_deleted or (logged_run.state == run.state and logged_run.is_current)):
            return

        new_metrics = self._select_unlogged_metrics(logged_run.run_id, run.metrics) if logged_run else run.metrics
        logged_run = self._get_or_create_run(run)
        run_id = logged_run.run_id
        now_ms = int(time.time() * 1000)

        # The artifacts precede the metrics, because a logged metric point implies that its image is uploaded.
        self._upload_artifacts(run_id, run, new_metrics)
        metrics = [Metric(name, value, now_ms, step) for (name, step), value in new_metrics.items()]
        params = [Param(key, value[:_MAX_PARAM_LENGTH]) for key, value in run.params.items()]
        self._client.log_batch(run_id, metrics, params)
        self._client.set_terminated(run_id, run.status, logged_run.start_time_ms + run.duration_ms)

        # The state tag is written last, because it marks the run as complete.
        image_tags = {"mlflow.loggedImages": "True"} if run.images else {}
        tags = {**run.tags, **image_tags, _CURRENT_TAG: "true", _STATE_TAG: run.state}
        self._client.log_batch(run_id, tags=[RunTag(key, value[:_MAX_TAG_LENGTH]) for key, value in tags.items()])
        self._logged_runs[run.key] = logged_run._replace(state=run.state, is_current=True)

    def log_model(self, model: WinnerModel, study_run: RunSpec) -> str:
        """Log `model` as an output of `study_run` unless it is logged already, and update its scores and description.

        Returns:
            Its URI. For a local database this is its artifact location, which loads without a tracking URI.
        """
        key = compute_hash(self._location_hash, model.key)
        matches = self._client.search_logged_models([self._experiment_id], f"tags.`{_KEY_TAG}` = '{key}'")
        source_run = self._get_or_create_run(study_run)
        if matches:
            logged_model = matches[0]
        else:
            logged_model = self._client.create_logged_model(
                self._experiment_id, "winner", source_run.run_id, tags={_KEY_TAG: key}, params=model.params
            )
        model_id = logged_model.model_id
        model_uri = logged_model.artifact_location if self._database else logged_model.model_uri

        if logged_model.status != "READY":
            with model.save_to_temporary_directory() as directory:
                self._client.log_model_artifacts(model_id, directory)
            self._client.finalize_logged_model(model_id, "READY")
        self._client.set_logged_model_tags(
            model_id, build_description_update(logged_model.tags, model.describe(model_uri))
        )
        if not source_run.is_deleted:  # MLflow logs a model's metrics through a run, and rejects a deleted one.
            self._link_model(logged_model, source_run.run_id, model.scores)
        return model_uri

    def _link_model(self, model: "LoggedModel", run_id: str, scores: dict[str, float]) -> None:
        """Make `model` an output of the run `run_id`, and log through that run the `scores` that `model` lacks."""
        from mlflow.entities import LoggedModelOutput, Metric

        outputs = self._client.get_run(run_id).outputs
        if not outputs or model.model_id not in [output.model_id for output in outputs.model_outputs]:
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])

        get_timestamp = attrgetter("timestamp")
        logged_scores = {point.key: point.value for point in sorted(model.metrics or [], key=get_timestamp)}
        metrics = []
        for name, value in scores.items():
            if logged_scores.get(name) == value:
                continue
            # If the run has the value already, as after a move, its timestamp keeps MLflow from repeating the point.
            last_point = max(self._client.get_metric_history(run_id, name), key=get_timestamp, default=None)
            timestamp = last_point.timestamp if last_point and last_point.value == value else int(time.time() * 1000)
            metrics.append(Metric(name, value, timestamp, step=0, model_id=model.model_id))
        self._client.log_batch(run_id, metrics)

    def mark_stale_runs(self, current_keys: set[str]) -> None:
        """Tag current=false each run of this directory whose key is not in `current_keys`, so a filter can hide it."""
        for key, logged_run in self._logged_runs.items():
            if key not in current_keys and logged_run.is_current and not logged_run.is_deleted:
                self._client.set_tag(logged_run.run_id, _CURRENT_TAG, "false")

    def _get_or_create_experiment(self, name: str) -> str:
        """Return the id of the experiment `name`, after creating or restoring it if necessary."""
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            artifact_location = mlflow_store.build_artifact_location(self._database, name) if self._database else None
            tags = {"mlflow.experimentKind": "custom_model_development", DESCRIPTION_TAG: EXPERIMENT_DESCRIPTION}
            return self._client.create_experiment(name, artifact_location, tags)

        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        if DESCRIPTION_TAG not in experiment.tags:
            self._client.set_experiment_tag(experiment.experiment_id, DESCRIPTION_TAG, EXPERIMENT_DESCRIPTION)
        return experiment.experiment_id

    def _iter_logged_runs(self, location: str) -> Iterator[tuple[str, _LoggedRun]]:
        """Yield the `RunSpec.key` and the record of each run, deleted or not, of the output directory `location`."""
        from mlflow.entities import ViewType

        page_token = None
        while True:
            page = self._client.search_runs(
                [self._experiment_id],
                filter_string=f"tags.`{_LOCATION_TAG}` = '{compute_hash(location)}'",
                run_view_type=ViewType.ALL,
                max_results=_RUNS_PER_PAGE,
                page_token=page_token,
            )
            for run in page:
                tags = run.data.tags
                logged_run = _LoggedRun(
                    run_id=run.info.run_id,
                    state=tags.get(_STATE_TAG),
                    is_current=tags.get(_CURRENT_TAG) == "true",
                    start_time_ms=run.info.start_time,
                    is_deleted=run.info.lifecycle_stage == "deleted",
                )
                yield tags[_KEY_TAG], logged_run

            page_token = page.token
            if not page_token:
                return

    def _get_or_create_run(self, run: RunSpec) -> _LoggedRun:
        """Return the record of `run`, after creating an empty run with the tags that identify it if necessary."""
        if run.key not in self._logged_runs:
            start_time_ms = int(time.time() * 1000) - run.duration_ms
            tags = {"kind": run.kind, _KEY_TAG: run.key, _LOCATION_TAG: self._location_hash}
            created_run = self._client.create_run(
                self._experiment_id, start_time_ms, tags, run.name[:MAX_RUN_NAME_LENGTH]
            )
            self._logged_runs[run.key] = _LoggedRun(created_run.info.run_id, None, False, start_time_ms)
        return self._logged_runs[run.key]

    def _select_unlogged_metrics(self, run_id: str, metrics: Metrics) -> Metrics:
        """Return the points of `metrics` that differ from the latest logged value at their step."""
        logged_metrics: Metrics = {}
        for name in {name for name, _ in metrics}:
            history = self._client.get_metric_history(run_id, name)
            for point in sorted(history, key=lambda point: point.timestamp):
                logged_metrics[name, point.step] = point.value
        return {key: value for key, value in metrics.items() if logged_metrics.get(key) != value}

    def _upload_artifacts(self, run_id: str, run: RunSpec, new_metrics: Metrics) -> None:
        """Upload the artifacts of `run`, and the images that belong to the points in `new_metrics`."""
        files = run.build_artifacts()
        for (metric_name, step), image in run.images.items():
            if (metric_name, step) in new_metrics:
                files |= build_image_files(image.key, step, image.render())
        if not files:
            return

        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                path = Path(directory, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(run_id, directory)


def find_charts_url(uri: str, name: str, location: str) -> str | None:
    """Return the URL of the charts of one output directory's models, relative to the root of MLflow's UI.

    This sets MLflow's client options in `os.environ` and opens an `Experiment`, which may create, restore or copy the
    experiment. A missing SQLite database is not created.

    Args:
        uri: The tracking URI.
        name: The experiment's name.
        location: The path or URI of the output directory.

    Returns:
        The URL, or None if nothing has been logged from `location`.

    Raises:
        InputError: If the tracking store cannot be opened.
    """
    database = mlflow_store.get_database_path(uri)
    if database and not database.exists():
        return None

    os.environ.update(mlflow_store.NO_TELEMETRY_ENVIRONMENT | mlflow_store.CLIENT_ENVIRONMENT)
    try:
        experiment = Experiment(uri, name, location)
    except Exception as error:  # Database drivers and HTTP clients raise many unrelated types.
        raise InputError(f"MLflow: {mlflow_store.describe_permanent_error(error, uri)}") from None
    return experiment.get_charts_url()
