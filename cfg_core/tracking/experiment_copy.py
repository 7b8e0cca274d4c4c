"""Copying an experiment whose SQLite database was moved, so that its artifacts are found beside that database.

MLflow stores the absolute artifact path of each experiment, run and logged model, and has no API that changes one.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Metric, Run
    from mlflow.store.entities import PagedList

_SOURCE_TAG = "cfg_core.copied_from"  # It holds the original's id. It is written last, so it marks a complete copy.
_MANAGED_LOCATION = re.compile(r"file:///.*/mlartifacts/[0-9a-f]{20}")  # See `build_artifact_location`.


def relocate_experiment(client: "MlflowClient", name: str, database: Path) -> None:
    """Replace the experiment `name` by a copy, if its artifact directory is not the one beside `database`.

    The copied runs and logged models have new ids. The original stays under another name. It is not deleted, because
    `mlflow gc` would then remove the artifacts at the old path, which the original of a copied database still uses.
    Dataset inputs, traces, unfinished logged models and the links from models to runs remain only in the original.
    An interrupted copy continues in the next call.

    Args:
        client: A client of `database`. The caller holds the database's lock.
        name: The experiment's name. Nothing is done if it is missing, or if cfg-core did not choose its location.
        database: The current path of the SQLite file.
    """
    staging_name = f"{name} (incomplete copy)"
    original = client.get_experiment_by_name(name)
    if original is None:
        if staged := client.get_experiment_by_name(staging_name):  # A call was interrupted between the two renames.
            client.rename_experiment(staged.experiment_id, name)
        return
    if not _MANAGED_LOCATION.fullmatch(original.artifact_location or ""):
        return
    old_directory = _to_path(original.artifact_location)
    new_directory = database.parent / "mlartifacts" / old_directory.name
    if new_directory.resolve() == old_directory.resolve():
        return

    if original.lifecycle_stage == "deleted":  # MLflow does not rename a deleted experiment.
        client.restore_experiment(original.experiment_id)
    if staged := client.get_experiment_by_name(staging_name):
        copy_id = staged.experiment_id
        if staged.lifecycle_stage == "deleted":  # A deleted experiment reserves its name, but accepts no runs.
            client.restore_experiment(copy_id)
    else:
        copy_id = client.create_experiment(staging_name, new_directory.as_uri(), original.tags)

    copier = _ExperimentCopier(client, original, copy_id, new_directory)
    copier.copy_logged_models(copier.copy_runs())

    client.rename_experiment(original.experiment_id, f"{name} (before move {original.experiment_id})")
    client.rename_experiment(copy_id, name)


def _to_path(file_uri: str) -> Path:
    """Convert a percent-encoded file:// URI to a local path."""
    return Path(unquote(urlparse(file_uri).path))


def _iter_pages(search: Callable[..., "PagedList"]) -> Iterator[Any]:
    """Yield the results of all pages of `search`, which takes `page_token`."""
    page = search(page_token=None)
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


class _ExperimentCopier:
    """Copies the runs and logged models of `original` that the experiment `copy_id` does not have yet."""

    def __init__(self, client: "MlflowClient", original: "Experiment", copy_id: str, new_directory: Path) -> None:
        """Prepare to copy `original` into the experiment `copy_id`, whose artifact directory is `new_directory`."""
        self._client = client
        self._original_id = original.experiment_id
        self._copy_id = copy_id
        self._old_directory = _to_path(original.artifact_location)
        self._new_directory = new_directory

    def copy_runs(self) -> dict[str, str]:
        """Copy each run that has no complete copy, after deleting the partial copies of an interrupted call.

        A deleted run is copied and then deleted, because it would otherwise be logged again.

        Returns:
            The id of each run's copy, by the run's id.
        """
        copy_ids = {}
        for run in self._list_runs(self._copy_id):
            if _SOURCE_TAG in run.data.tags:
                copy_ids[run.data.tags[_SOURCE_TAG]] = run.info.run_id
            else:
                self._client.delete_run(run.info.run_id)

        for run in self._list_runs(self._original_id):
            copy_id = copy_ids.get(run.info.run_id) or self._copy_run(run)
            copy_ids[run.info.run_id] = copy_id
            if run.info.lifecycle_stage == "deleted":
                self._client.delete_run(copy_id)
        return copy_ids

    def copy_logged_models(self, copy_ids: dict[str, str]) -> None:
        """Copy each logged model whose upload was completed. `copy_ids` is the result of `copy_runs`."""
        search = self._client.search_logged_models
        source_ids = {model.tags.get(_SOURCE_TAG) for model in _iter_pages(partial(search, [self._copy_id]))}

        for model in list(_iter_pages(partial(search, [self._original_id]))):
            if model.status != "READY" or model.model_id in source_ids:
                continue
            copy = self._client.create_logged_model(
                self._copy_id,
                name=model.name,
                source_run_id=copy_ids.get(model.source_run_id),
                params=model.params,
                model_type=model.model_type,
            )
            self._copy_artifacts(model.artifact_location, copy.artifact_location)
            self._client.finalize_logged_model(copy.model_id, "READY")
            self._copy_model_metrics(model.metrics or [], copy.model_id, copy_ids)
            self._client.set_logged_model_tags(copy.model_id, model.tags | {_SOURCE_TAG: model.model_id})

    def _copy_model_metrics(self, points: list["Metric"], model_id: str, copy_ids: dict[str, str]) -> None:
        """Log `points` for the model `model_id`, through the copies of their runs, unless those are deleted.

        Each point keeps its timestamp, so MLflow does not repeat it in the run's own history.
        """
        from mlflow.entities import Metric

        for point in points:
            run_id = copy_ids.get(point.run_id)
            if run_id and self._client.get_run(run_id).info.lifecycle_stage == "active":
                metric = Metric(point.key, point.value, point.timestamp, point.step, model_id=model_id)
                self._client.log_batch(run_id, [metric])

    def _list_runs(self, experiment_id: str) -> list["Run"]:
        """Return all runs of the experiment `experiment_id`, including the deleted ones."""
        from mlflow.entities import ViewType

        return list(_iter_pages(partial(self._client.search_runs, [experiment_id], run_view_type=ViewType.ALL)))

    def _copy_run(self, run: "Run") -> str:
        """Copy the parameters, metric histories, artifacts, status and tags of `run`, and return the copy's id."""
        from mlflow.entities import Param, RunTag

        client = self._client
        copy = client.create_run(self._copy_id, run.info.start_time, run_name=run.info.run_name)
        copy_id = copy.info.run_id

        metrics = []
        for key in run.data.metrics:
            metrics.extend(client.get_metric_history(run.info.run_id, key))
        client.log_batch(copy_id, metrics, [Param(key, value) for key, value in run.data.params.items()])
        self._copy_artifacts(run.info.artifact_uri, copy.info.artifact_uri)
        if run.info.end_time is not None:
            client.set_terminated(copy_id, run.info.status, run.info.end_time)

        tags = run.data.tags | {_SOURCE_TAG: run.info.run_id}
        client.log_batch(copy_id, tags=[RunTag(key, value) for key, value in tags.items()])
        return copy_id

    def _copy_artifacts(self, source_uri: str, target_uri: str) -> None:
        """Copy the artifact directory of a run or model, recorded as `source_uri`, to `target_uri`.

        The source is the directory that moved with the database or, if the database was moved alone, the one at the
        recorded path. Nothing is copied if neither exists.
        """
        old_path = _to_path(source_uri)
        moved_path = self._new_directory / old_path.relative_to(self._old_directory)
        source_path = moved_path if moved_path.is_dir() else old_path
        if source_path.is_dir():
            shutil.copytree(source_path, _to_path(target_uri), dirs_exist_ok=True)
