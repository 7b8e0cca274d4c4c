"""Execution of a study: plan it, run the missing tasks on a backend, and publish the results."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import is_in_ray_working_directory
from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError, WorkError
from cfg_core.execution.backends.local import run_locally, select_local_device
from cfg_core.execution.backends.ray.capacity import Capacity
from cfg_core.execution.backends.ray.environment import prepare_environment, uses_external_cluster
from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.scheduler import ERROR_LOG, PollCallback
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.context import COMPILER_ERROR_FILE
from cfg_core.execution.tasks.sample_trajectories import SampleTrajectories
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.reporting import files
from cfg_core.reporting.console import print_conclusion, print_message
from cfg_core.search.plan import MISSING_STUDENTS_NOTE, Plan
from cfg_core.search.strategies.real_data import get_evaluator_failure
from cfg_core.storage.locking import lock_output_directory
from cfg_core.storage.output_directory import MODELS_FILE, delete_pending_manifests
from cfg_core.study.distillation import validate_distilled
from cfg_core.study.manifest_builder import build_manifest, build_study_results
from cfg_core.study.plan_display import print_introduction
from cfg_core.study.planning import plan_study
from cfg_core.study.progress import ProgressDisplay
from cfg_core.study.replanning import DependencyMonitor, run_with_dependencies
from cfg_core.study.report import publish_study
from cfg_core.study.strategy_loop import iter_task_batches, replay_plan
from cfg_core.study.validation import validate_data_source, validate_output_directory
from cfg_core.tracking.model_logging import get_logged_model_uri
from cfg_core.tracking.tracker import Tracker
from cfg_core.utils.progress import report_stage

_MIN_REFRESH_INTERVAL_SECONDS = 0.5
# A refresh is slow for a large study, so the interval is also at least this multiple of the last one's duration.
_REFRESH_INTERVAL_FACTOR = 20


def run_study(
    config: StudyConfig,
    backend_name: str,
    trains: bool,
    evaluates: bool,
    has_explicit_output_directory: bool,
    distills: bool = False,
) -> StudyResults:
    """Run the tasks of a study whose results are not stored, write its outputs, and print its verdict.

    Args:
        config: The study's config.
        backend_name: "local" or "ray".
        trains: Whether to train the flows that are not stored.
        evaluates: Whether to evaluate the models and write the report.
        has_explicit_output_directory: Whether the user named the output directory. Only then may this study replace
            a study of other data.
        distills: Whether to train and test the missing students of the verdict's model.

    Returns:
        The study's results.

    Raises:
        InputError: If the config, the output directory or the evaluator is unusable.
        WorkError: If any planned task failed. The results of the other tasks are written first.
    """
    with report_stage("planning"):
        plan = plan_study(config, trains, distills)
    print_introduction(plan)
    if is_in_ray_working_directory():
        print_message(f"Ray deletes this job's working directory, so the results are written to {plan.store}.")

    validate_output_directory(plan.store)  # This precedes the lock, which would create a file there.
    with (
        lock_output_directory(plan.store),
        Tracker(plan.store, config.name) if config.tracking else nullcontext() as tracker,
    ):
        if not has_explicit_output_directory:
            validate_data_source(plan)
        if not trains:
            _validate_models_exist(plan)

        execute_plan = partial(_execute_plan, backend_name=backend_name, evaluates=evaluates, tracker=tracker)
        plan = run_with_dependencies(plan, execute_plan, partial(plan_study, config, trains, distills))
        if evaluates or config.sweep.is_adaptive:
            _validate_evaluator(plan)

        with report_stage(_describe_publishing(plan, evaluates)):
            if not evaluates:
                replay_plan(plan)  # The manifest must still list the evaluations that earlier runs stored.
            results = build_study_results(plan)
            problems = _publish_evaluation(results, tracker) if evaluates else _publish_training(results, tracker)

    if plan.proposals.has_missing_students:
        print_message(MISSING_STUDENTS_NOTE)
    if problems:
        details = f" The details are in {plan.store.format_path(ERROR_LOG)}." if plan.scheduler.logged_errors else ""
        raise WorkError(f"some planned tasks are incomplete.{details} Run the command again to retry only those tasks.")
    if distills:
        validate_distilled(results)
    return results


def evaluate_study(config: StudyConfig, backend_name: str) -> StudyResults:
    """Run the missing tasks of a study and store its manifest, but write no report and log nothing to MLflow.

    The manifests of earlier runs in the output directory are deleted, so that repeated calls do not slow down.

    Raises:
        InputError: If the config, the output directory or the evaluator is unusable.
        WorkError: If a task failed. A cell whose samples diverged has not failed.
    """
    plan = plan_study(config)
    validate_output_directory(plan.store)
    with lock_output_directory(plan.store):
        execute_plan = partial(_execute_plan, backend_name=backend_name, evaluates=True, tracker=None)
        plan = run_with_dependencies(plan, execute_plan, partial(plan_study, config))
        _validate_evaluator(plan)
        results = build_study_results(plan)
        delete_pending_manifests(plan.store, exclude=results.manifest)

    if plan.scheduler.failures:
        details = f" The details are in {plan.store.format_path(ERROR_LOG)}." if plan.scheduler.logged_errors else ""
        raise WorkError(f"a task failed: {next(iter(plan.scheduler.failures.values()))}.{details}")
    return results


def describe_local_resources(plan: Plan, backend_name: str) -> str:
    """Describe the hardware of this machine that the backend would use for `plan`.

    Raises:
        InputError: If the machine does not have the resources that the config requests.
    """
    if backend_name == "local":
        device = select_local_device(plan.config.train)
        return f"this process, on its {'GPU' if device.type == 'cuda' else 'CPUs'}"

    capacity = Capacity.from_local_machine()
    return f"on this machine's {capacity}: {Placement.from_capacity(plan.config, plan.scheduler, capacity)}"


def _validate_models_exist(plan: Plan) -> None:
    """Raise `InputError` if the study evaluates trained flows and not one of its models is stored."""
    if plan.external_models or plan.scheduler.count_tasks(TrainModel).done:
        return

    message = (
        f"none of this study's models is in {plan.store}. Run cfg-core train first. If the models were trained with "
        "another config, pass their output directory as the study."
    )
    if plan.config.sample.ema != (None,):
        message += " sample.ema needs models that were trained with sample.ema set."
    raise InputError(message)


def _validate_evaluator(plan: Plan) -> None:
    """Raise `InputError` if the evaluator is too inaccurate on real data to use, and the study has no cell results."""
    failure = get_evaluator_failure(plan)
    if failure and build_study_results(plan).cells.empty:
        raise InputError(f"{failure} The study has stopped, since its scores would be meaningless.")


def _execute_plan(plan: Plan, backend_name: str, evaluates: bool, tracker: Tracker | None) -> None:
    """Run all missing tasks of `plan` on the backend, which is not started if there are none.

    The manifest and the decisions are stored before each batch and at the end, even after an error. If `evaluates` is
    False, only the evaluations that decide which models to train are run. `InputError` is raised if the tasks would run
    on this machine and it lacks the requested resources.
    """
    batches = iter_task_batches(plan, evaluates)
    with report_stage("reading the stored results"):
        first_batch = next(batches, None)
    if first_batch and (backend_name == "local" or not uses_external_cluster()):
        describe_local_resources(plan, backend_name)  # This rejects insufficient resources before any file changes.

    if plan.sweep_space.init_source:
        plan.sweep_space.init_source.save_copies(plan.sweep_space.source_models, plan.store)
    files.begin_run(plan.store, build_manifest(plan))
    try:
        if first_batch:
            with _monitor_execution(plan, evaluates, tracker) as poll:
                run_backend = _get_backend(backend_name, plan)
                poll(None)  # A backend does not poll while it starts.
                rounds = _iter_saved_batches(plan, chain([first_batch], batches), tracker)
                run_backend(plan.config, plan.scheduler, rounds, poll)
    finally:
        with suppress(OSError):  # If a full disk ended the run, this error must not hide the original one.
            _save_progress(plan)

    if first_batch and plan.store.is_file(COMPILER_ERROR_FILE):
        compiler_error = plan.store.read(COMPILER_ERROR_FILE).decode()
        print_message(f"torch.compile failed, so the networks ran in eager mode: {compiler_error}")
        plan.store.delete(COMPILER_ERROR_FILE)


def _get_backend(backend_name: str, plan: Plan) -> Callable[..., None]:
    """Return the function that executes task batches: in this process for "local", and otherwise on Ray.

    For Ray, this first sets its environment variables and imports it.
    """
    if backend_name == "local":
        return run_locally

    prepare_environment()  # Ray reads its environment variables on import.
    from cfg_core.execution.backends.ray.backend import run_on_ray

    return partial(run_on_ray, data_key=plan.dataset.info.key)


def _save_progress(plan: Plan) -> None:
    """Store the decisions and the manifest, so that later commands find this run's work even if it is killed."""
    plan.save_decisions()
    files.save_progress(plan.store, build_manifest(plan))


def _iter_saved_batches(plan: Plan, batches: Iterable[list[Task]], tracker: Tracker | None) -> Iterator[list[Task]]:
    """Yield each of `batches` after saving the decisions that produced it, and then start to log the cells."""
    for batch in batches:
        _save_progress(plan)
        yield batch
    if tracker:
        tracker.log_cells(build_study_results(plan))


@contextmanager
def _monitor_execution(plan: Plan, evaluates: bool, tracker: Tracker | None) -> Iterator[PollCallback]:
    """Yield the backend's poll callback, which checks the lock and the user code's reads, and reports progress."""
    dependency_monitor = DependencyMonitor()
    next_refresh_time = 0.0
    task_types: dict[str, type] = {"models": TrainModel}
    if evaluates:
        task_types |= {"trajectory shards": SampleTrajectories, "cells": EvaluationTask}

    def poll(wait_reason: str | None) -> None:
        """Raise if the lock is lost or the plan is outdated, then update the display and MLflow if a refresh is due."""
        nonlocal next_refresh_time
        plan.store.guard.raise_if_lost()
        dependency_monitor.raise_if_outdated()

        start_time = time.monotonic()
        if start_time <= next_refresh_time:
            return
        display.refresh(wait_reason)
        if tracker:
            tracker.log_progress(partial(build_study_results, plan))
        refresh_seconds = time.monotonic() - start_time
        next_refresh_time = start_time + max(_MIN_REFRESH_INTERVAL_SECONDS, _REFRESH_INTERVAL_FACTOR * refresh_seconds)

    with report_stage("starting") as stage:
        display = ProgressDisplay(plan, task_types, stage)
        yield poll


def _describe_publishing(plan: Plan, evaluates: bool) -> str:
    """Return the description of the last stage, such as "writing the results · cells 36/36"."""
    name, task_type = ("cells", EvaluationTask) if evaluates else ("models", TrainModel)
    done_count, total_count = plan.scheduler.count_tasks(task_type)
    return f"writing the results · {name} {done_count}/{total_count}"


def _publish_training(results: StudyResults, tracker: Tracker | None) -> list[str]:
    """Write models.csv, log the run to MLflow, print a summary, and return a description of each incomplete model.

    If all models are complete, the pending manifests of other runs are deleted.
    """
    files.save_models(results)
    problems = results.list_model_problems()
    if not problems:
        delete_pending_manifests(results.store, exclude=results.manifest)

    mlflow_message = tracker.log_results(results) if tracker else None
    print_conclusion(None, problems, {"Models": results.store.format_path(MODELS_FILE), "MLflow": mlflow_message})
    return problems


def _publish_evaluation(results: StudyResults, tracker: Tracker | None) -> list[str]:
    """Write the report, log to MLflow, print the verdict, and return a description of each incomplete result.

    If the run has no verdict and a report exists, that report is retained and only models.csv is written.
    """
    analysis = Analysis.from_studies([results])
    if analysis.verdict is None and files.has_report(results.store):
        files.save_models(results)
        mlflow_message = tracker.log_results(results) if tracker else None
        print_conclusion(None, analysis.list_problems(), {"MLflow": mlflow_message})
        print_message(f"This run has no verdict, so the report in {results.store} is still that of an earlier run.")
    else:
        report_files = files.render_study_files(analysis, get_logged_model_uri(analysis))
        files.replace_report(results, report_files)
        publish_study(analysis, report_files, tracker)
    return analysis.list_problems()
