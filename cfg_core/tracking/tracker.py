"""Synchronization of MLflow with the output directory. Only the driver logs, and logging is idempotent."""

import importlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import Verdict
from cfg_core.errors import InputError
from cfg_core.reporting.console import find_executable, print_message
from cfg_core.storage.store import Store
from cfg_core.tracking import mlflow_store
from cfg_core.tracking.experiment import Experiment
from cfg_core.tracking.mlflow_store import describe_permanent_error, is_transient_error, summarize_error
from cfg_core.tracking.model_logging import WinnerModel
from cfg_core.tracking.relocation import detect_previous_location, read_tracking_state, write_tracking_state
from cfg_core.tracking.runs import RunSpec, iter_cell_runs, iter_model_runs
from cfg_core.tracking.students import iter_student_runs
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.paths import redact_credentials
from cfg_core.utils.progress import report_stage

_CONNECT_TIMEOUT_SECONDS = 3.0  # After this time, the study starts without a response from the server.
_SHUTDOWN_TIMEOUT_SECONDS = 10.0  # An interrupted study waits this long for the run that is being logged.
_FIRST_SYNC_DELAY_SECONDS = 15.0
_MIN_SYNC_INTERVAL_SECONDS = 5.0
_SYNC_INTERVAL_FACTOR = 3  # The pause after a sync is at least this multiple of its duration.
_RETRY_DELAYS_SECONDS = (0, 2, 5, 10)  # The delay before each attempt of the final sync.


class StudyCompletion(NamedTuple):
    """The items that are logged only for a study with a report.

    Attributes:
        run: The run of the whole study.
        verdict: The verdict, if any.
        model: The winner to log as an MLflow model, if any.
        on_model_logged: Called after the attempt to log `model` and before `run` is logged, so that the artifacts of
            `run` can include the model's URI.
    """

    run: RunSpec
    verdict: Verdict | None
    model: WinnerModel | None
    on_model_logged: Callable[[], None]


class Tracker:
    """Logs a study to MLflow. Progress is logged in a thread, so a slow or unreachable server never blocks the study.

    Use it as a context manager, while holding the lock of the output directory.
    """

    def __init__(self, store: Store, experiment_name: str) -> None:
        """Prepare to log `store` to the experiment `experiment_name`, without connecting.

        This sets MLflow's client options in `os.environ`. If the directory was moved or copied, its previous location
        is saved in its tracking state file.
        """
        os.environ.update(mlflow_store.NO_TELEMETRY_ENVIRONMENT | mlflow_store.CLIENT_ENVIRONMENT)
        self._store = store
        self._experiment_name = experiment_name
        self._uri = mlflow_store.get_tracking_uri(store)
        self._previous_location = detect_previous_location(store)

        self._experiment: Experiment | None = None
        self._last_error: Exception | None = None
        self._model_error: Exception | None = None
        self._thread = threading.Thread()
        self._shutdown_event = threading.Event()
        self._next_sync_time = time.monotonic() + _FIRST_SYNC_DELAY_SECONDS

    def __enter__(self) -> Self:
        """Check the tracking store before any work starts, and raise an InputError if it has a permanent error.

        A transient error is only printed. A server is awaited for at most `_CONNECT_TIMEOUT_SECONDS`, and the check is
        skipped for a SQLite database that is unchanged since the last complete sync.
        """
        if self._is_database_unchanged():
            return self

        with report_stage("connecting to MLflow"):
            if mlflow_store.is_local_store(self._uri):
                self._check_connection()
            else:
                importlib.import_module("mlflow")  # The import takes seconds, which must not count towards the timeout.
                self._thread = threading.Thread(target=self._check_connection, daemon=True)
                self._thread.start()
                self._thread.join(_CONNECT_TIMEOUT_SECONDS)

        if error := self._last_error:
            if not is_transient_error(error):
                raise InputError(f"MLflow: {describe_permanent_error(error, self._uri)}")
            print_message(
                f"MLflow is unavailable ({summarize_error(error)}). "
                "The study continues, and is logged when MLflow is available again."
            )
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Signal the background sync to stop, and wait up to `_SHUTDOWN_TIMEOUT_SECONDS` for it.

        The sync must not outlive the directory's lock or race the interpreter's exit.
        """
        self._shutdown_event.set()
        if self._thread.is_alive():
            self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def log_progress(self, load_results: Callable[[], StudyResults]) -> None:
        """Log the model and cell runs of the results that `load_results` returns, in a background thread.

        Do nothing if a sync is running, or if the pause after the last one (at least `_MIN_SYNC_INTERVAL_SECONDS`) has
        not elapsed. Errors of the tracking store are not raised.
        """
        if time.monotonic() <= self._next_sync_time or self._thread.is_alive():
            return
        results = load_results()
        self._start_sync(chain(iter_model_runs(results), iter_cell_runs(results), iter_student_runs(results)))

    def log_cells(self, results: StudyResults) -> None:
        """Log the cell runs of `results` in a background thread, unless a sync is running or the last one failed.

        Unlike the other runs, they do not depend on the verdict, so they can be logged while the backend shuts down.
        """
        if not self._thread.is_alive() and self._last_error is None:
            self._start_sync(iter_cell_runs(results))

    def log_results(self, results: StudyResults, completion: StudyCompletion | None = None) -> str:
        """Log all results in the calling thread, with retries. Errors of the tracking store are reported, not raised.

        This first waits for a running background sync. It does nothing more if the SQLite database is up to date.

        Args:
            results: The stored results.
            completion: If given, the study is complete: its run and its winner are logged too, and any run of this
                directory that is not part of it is tagged current=false.

        Returns:
            The command or URI that opens MLflow, or a description of the failure.
        """
        if self._thread.is_alive():
            self._thread.join()

        verdict = completion.verdict if completion else None
        model = completion.model if completion else None
        runs = [*iter_model_runs(results, verdict), *iter_cell_runs(results), *iter_student_runs(results)]
        if completion:
            runs.append(completion.run)
        run_states = [(run.key, run.state) for run in runs]
        runs_hash = compute_hash(self._experiment_name, model.key if model else None, run_states)

        ui_command = f"{find_executable('cfg-core')} ui {shlex.quote(self._store.redacted_location)}"
        if self._is_database_unchanged(runs=runs_hash):
            return ui_command

        if failure_message := self._sync_with_retries(partial(self._log_final_state, runs, runs_hash, completion)):
            return failure_message
        if self._model_error:
            print_message(
                "The runs and the verdict are logged to MLflow, but logging the winner as a model failed "
                f"({summarize_error(self._model_error)}). That requires a server with the logged models of MLflow 3, "
                "so model_uri is null."
            )
        return redact_credentials(self._uri) if mlflow_store.is_databricks(self._uri) else ui_command

    def _is_database_unchanged(self, **expected_fields: str) -> bool:
        """Return True if the SQLite database is unchanged since this directory's last complete sync.

        The tracking state that the sync saved must also contain `expected_fields`. Any other kind of tracking store
        gives False. This reads only the tracking state, because querying MLflow takes two seconds.
        """
        database_version = mlflow_store.compute_database_version(self._uri)
        if not database_version:
            return False
        expected_state = {"out": str(self._store), "database": database_version, **expected_fields}
        return expected_state.items() <= read_tracking_state(self._store).items()

    def _check_connection(self) -> None:
        """Open the experiment, or only test write access if the database is new. Record an error in `_last_error`."""
        database = mlflow_store.get_database_path(self._uri)
        try:
            if database and not database.exists():
                # Creating the tables takes seconds, so the first sync does that at once, while the backend starts.
                self._next_sync_time = 0.0
                with mlflow_store.get_database_lock(database):  # The lock tests for write access.
                    return
            Experiment(self._uri, self._experiment_name, str(self._store))
        except Exception as error:  # Database drivers and HTTP clients raise many unrelated types.
            self._last_error = error

    def _open_experiment(self) -> Experiment:
        """Open the experiment, and reassign this directory's runs if it was moved."""
        location = str(self._store)
        experiment = Experiment(self._uri, self._experiment_name, location)
        if self._previous_location:
            experiment.reassign_runs(self._previous_location)
        if read_tracking_state(self._store).get("out") != location:
            write_tracking_state(self._store, location)
        return experiment

    def _start_sync(self, runs: Iterable[RunSpec]) -> None:
        """Start a background thread that logs `runs`."""
        self._thread = threading.Thread(target=self._try_sync, args=(partial(self._log_runs, runs),), daemon=True)
        self._thread.start()

    def _try_sync(self, sync: Callable[[Experiment], None]) -> None:
        """Call `sync` once with the experiment, set `_last_error` to its error or None, and schedule the next sync.

        After an error, the next attempt reconnects.
        """
        start_time = time.monotonic()
        try:
            self._experiment = self._experiment or self._open_experiment()
            sync(self._experiment)
            self._last_error = None
        except Exception as error:  # Database drivers and HTTP clients raise many unrelated types.
            self._experiment = None
            self._last_error = error

        duration = time.monotonic() - start_time
        self._next_sync_time = time.monotonic() + max(_MIN_SYNC_INTERVAL_SECONDS, _SYNC_INTERVAL_FACTOR * duration)

    def _sync_with_retries(self, sync: Callable[[Experiment], None]) -> str | None:
        """Call `sync` until it succeeds, a new connection has a permanent error, or the attempts are exhausted.

        Returns:
            None on success, and otherwise a description of the failure for the user.
        """
        for delay in _RETRY_DELAYS_SECONDS:
            time.sleep(delay)
            is_new_connection = self._experiment is None
            self._try_sync(sync)
            error = self._last_error
            if error is None:
                return None
            # On an older connection, a permanent error may only mean that a run has been deleted since it was listed.
            if is_new_connection and not is_transient_error(error):
                return f"not up to date: {describe_permanent_error(error, self._uri)} The results are stored."
            failure_message = (
                f"not up to date ({summarize_error(error)}). The results are stored. Rerun the command to log them."
            )
        return failure_message

    def _log_runs(self, runs: Iterable[RunSpec], experiment: Experiment) -> None:
        """Create or update each of `runs` in `experiment`, and stop early if the tracker is shutting down."""
        for run in runs:
            if self._shutdown_event.is_set():
                return
            experiment.log_run(run)

    def _log_final_state(
        self, runs: list[RunSpec], runs_hash: str, completion: StudyCompletion | None, experiment: Experiment
    ) -> None:
        """Log the winner and `runs`, and record `runs_hash` in the tracking state if all of that succeeds.

        With a `completion`, this also calls its `on_model_logged`, marks the directory's other runs as stale, and
        logs the experiment's overview. An error from logging the winner is recorded in `_model_error`, and is raised
        at the end if it is transient.
        """
        location = str(self._store)
        model_fields = {}
        self._model_error = None
        if completion and completion.model:
            try:
                model_uri = experiment.log_model(completion.model, completion.run)
                model_fields = {"model": completion.model.key, "model_uri": model_uri}
            except Exception as error:  # The server may not support logged models. The runs do not depend on them.
                self._model_error = error
        write_tracking_state(self._store, location, **model_fields)

        if completion:
            completion.on_model_logged()
        self._log_runs(runs, experiment)
        if completion:
            experiment.mark_stale_runs({run.key for run in runs})
            if completion.verdict:
                experiment.log_overview(completion.run, completion.verdict)

        if self._model_error is None:
            database_version = mlflow_store.compute_database_version(self._uri)
            write_tracking_state(self._store, location, database=database_version, runs=runs_hash, **model_fields)
        elif is_transient_error(self._model_error):
            raise self._model_error
