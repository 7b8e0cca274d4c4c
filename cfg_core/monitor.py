"""The Python API for following the best guidance weight of a model that the caller trains."""

import gc
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import pandas as pd
import torch

from cfg_core.analysis.analysis import Analysis
from cfg_core.config.loading import load_study
from cfg_core.config.schema import LocalWeightSearch, WeightSearch
from cfg_core.errors import InputError, UndertrainedModelError
from cfg_core.reporting.files import REPORT_FILE
from cfg_core.reporting.report.monitor_page import build_step_figures, build_step_table, render_monitor_report
from cfg_core.reporting.step_records import build_result_fields, build_unscored_fields
from cfg_core.storage.locking import lock_output_directory
from cfg_core.storage.monitor_log import MonitorLog, StepRecord, select_current_records
from cfg_core.storage.output_directory import contains_study_files
from cfg_core.storage.store import Store
from cfg_core.study.isolation import isolate_study
from cfg_core.study.runner import evaluate_study
from cfg_core.tracking.active_run import log_to_active_run
from cfg_core.user_code.live import LIVE_MODULE, add_live_callable, use_live_objects
from cfg_core.utils.formatting import format_short_repr
from cfg_core.utils.paths import redact_credentials
from cfg_core.utils.progress import report_stage, show_progress
from cfg_core.utils.tables import to_csv

_logger = logging.getLogger(__name__)

_TABLE_FILE = "steps.csv"
_STUDY_DIRECTORY = "study"
# Keys such as `model.schedule` are valid only with a model, so this reference is used until `evaluate` receives one.
_PLACEHOLDER_MODEL = f"{LIVE_MODULE}:model"
_DEFAULT_VALUES = {"name": "guidance", "model.pretrained": _PLACEHOLDER_MODEL, "score.confirm": False}


class GuidanceMonitor:
    """Finds the best guidance weight of a model at steps of the caller's training loop, and records it by step.

    The real data is measured once, and each search starts at the optimum of the preceding step. A monitor with the
    same output directory resumes the records of an earlier process.

    Args:
        overrides: Config values as for `cfg_core.run`, without the model. `name` defaults to "guidance", and
            `score.confirm` to False.
        verbose: Whether to show the progress of a slow evaluation on stderr.

    Attributes:
        output_directory: The path or URI of the output directory.

    Raises:
        InputError: If a config value is invalid or names a model, or if `out` holds other results.
    """

    def __init__(self, overrides: Mapping[str, Any], *, verbose: bool = True) -> None:
        with isolate_study(verbose=False), use_live_objects() as live_objects:
            config = load_study(_DEFAULT_VALUES, overrides)
        if config.model.pretrained != _PLACEHOLDER_MODEL:
            raise InputError("model.pretrained: a monitor takes its model in evaluate(model, step). Remove this key.")

        self._config = config
        self._verbose = verbose
        self._live_objects = live_objects
        self._store = Store(config.out or "")
        self._log = MonitorLog(self._store)
        self._has_evaluated = False
        self.output_directory = self._store.redacted_location
        self._validate_output_directory()

    @property
    def table(self) -> pd.DataFrame:
        """A row for each evaluated step, with `step`, `w`, the scores at that w, `cells` and `summary`."""
        return build_step_table(self._read_current_records())

    @property
    def figures(self) -> dict[str, Any]:
        """The report's plotly figures by name, such as "w-by-step". It is empty before the first evaluation."""
        return build_step_figures(self._read_current_records())

    def evaluate(self, model: Callable[..., Any], step: int, *, is_sampler: bool = False) -> dict[str, Any] | None:
        """Find the best w of `model`, record it at `step`, update the report and log to the active MLflow run.

        A copy of `model` is sampled, and the caller's random state and torch flags are restored.
        No collective operation is used, so a distributed program may call this on all ranks or on rank 0 alone.

        Once a call of this monitor has succeeded, a failed evaluation logs a warning and returns a verdict without a w
        instead of raising, so that the training continues.

        Args:
            model: A module or function `(x, t, y)`, as for `model.pretrained`. It may be in training mode, compiled or
                wrapped by `DistributedDataParallel`.
            step: The training step. Unless this step is recorded with the same weights, it supersedes all later steps.
            is_sampler: Whether `model` is a whole sampler, as for `model.sampler`.

        Returns:
            The verdict, as in verdict.json. Its "best" is None if no w can be recommended, as for a model that is
            undertrained or has diverged, and its "summary" then gives the reason. On ranks other than 0 it is None.

        Raises:
            InputError: If an argument is invalid or, in the first call, the data or a declared convention is.
            WorkError: If a task of the first call failed. No record is stored.
        """
        step = _validate_step(step)
        if not callable(model):
            raise InputError(f"model must be a module or a function, not {format_short_repr(model)}.")
        if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank():
            return None

        try:
            with show_progress("evaluating", self._verbose), report_stage(f"evaluating step {step}"):
                record = self._record_step(model, "model.sampler" if is_sampler else "model.pretrained", step)
            verdict = deepcopy(record.verdict)
        except Exception as error:  # The model, the device and the file system may raise any type.
            if not self._has_evaluated:
                raise
            reason = redact_credentials(f"The evaluation of step {step} failed: {type(error).__name__}: {error}")
            _logger.warning("%s: %s", self._config.name, reason)
            verdict = build_unscored_fields(reason)["verdict"]

        self._has_evaluated = True
        gc.collect()  # The study's copy of the model is in a reference cycle, and the training needs its device memory.
        return verdict

    def __repr__(self) -> str:
        records = self._read_current_records()
        status = f"step {records[-1].step}: {records[-1].verdict['summary']}" if records else "no step is evaluated."
        return f"<GuidanceMonitor in {self.output_directory}: {status}>"

    def _read_current_records(self) -> list[StepRecord]:
        """Return the record of each step of the latest training run, by increasing step."""
        return select_current_records(self._log.read_records())

    def _validate_output_directory(self) -> None:
        """Raise `InputError` if the monitor would overwrite the report of a study, or a file that it did not write."""
        has_report_files = self._store.exists(REPORT_FILE) or self._store.exists(_TABLE_FILE)
        if contains_study_files(self._store) or (has_report_files and not self._log.read_records()):
            raise InputError(
                f"out: {self._store} holds a study, or a {REPORT_FILE} or {_TABLE_FILE} that no monitor wrote. "
                "Set name or out to use another directory."
            )

    def _record_step(self, model: Callable[..., Any], config_key: str, step: int) -> StepRecord:
        """Store and return the record of `_evaluate_step`, rewrite the table and the report, and log to MLflow."""
        with isolate_study(verbose=False), lock_output_directory(self._store):
            record = self._evaluate_step(model, config_key, step)
            self._log.append_record(record)

            records = self._read_current_records()
            self._store.write(_TABLE_FILE, to_csv(build_step_table(records)))
            self._store.write(REPORT_FILE, render_monitor_report(self._config.name, records))
            if self._config.tracking:
                log_to_active_run(record, self._config.name)
        return record

    def _evaluate_step(self, model: Callable[..., Any], config_key: str, step: int) -> StepRecord:
        """Run the study that has `model` as the value of `config_key`, and return its record for `step`.

        If detection is inconclusive, the study is repeated with the conventions of the last step that has any.
        """
        earlier_records = [record for record in self._read_current_records() if record.step < step]
        conventions = next((record.conventions for record in reversed(earlier_records) if record.conventions), None)
        with use_live_objects(self._live_objects) as live_objects:
            reference = add_live_callable(model, config_key)
            overrides = {"model.pretrained": None} | {config_key: reference}
            try:
                fields = self._run_study(overrides, earlier_records)
            except UndertrainedModelError as error:
                fields = build_unscored_fields(str(error).partition("\n")[0])
                if conventions:
                    with suppress(InputError):  # The model may contradict them, and the user has not declared them.
                        fields = self._run_study({"model": conventions} | overrides, earlier_records)
            return StepRecord(step=step, model_key=live_objects[reference].digest, **fields)

    def _run_study(self, overrides: Mapping[str, Any], earlier_records: Sequence[StepRecord]) -> dict[str, Any]:
        """Run the study with `overrides` from the last optimum of `earlier_records`, and return its record's fields."""
        config = load_study(self._config.to_dict(), {**overrides, "out": _get_study_location(self._store)})
        search = config.sample.w
        if isinstance(search, WeightSearch):
            start = _select_start_weight(search, earlier_records)
            local_search = LocalWeightSearch(search=search.search, extend=search.extend, start=start)
            config = config.model_copy(update={"sample": config.sample.model_copy(update={"w": local_search})})
        return build_result_fields(Analysis.from_studies([evaluate_study(config, config.engine or "local")]))


def _validate_step(step: Any) -> int:
    """Return `step` as an int, or raise `InputError` unless it is a non-negative integer of Python, NumPy or torch."""
    with suppress(TypeError):
        if operator.index(step) >= 0:
            return operator.index(step)
    raise InputError(f"step must be a non-negative integer, not {format_short_repr(step)}.")


def _get_study_location(store: Store) -> str:
    """Return the path or URI of the study's directory within the monitor's `store`, keeping a URI's options."""
    base, separator, options = store.location.partition("?") if store.is_remote else (store.location, "", "")
    return f"{base.rstrip('/')}/{_STUDY_DIRECTORY}{separator}{options}"


def _select_start_weight(search: WeightSearch, earlier_records: Sequence[StepRecord]) -> float:
    """Return the last optimum in `earlier_records`, or else `search.start`, or else the centre of the range."""
    for record in reversed(earlier_records):
        if record.w is not None:
            return record.verdict["best"]["merit_w"]
    if isinstance(search, LocalWeightSearch):
        return search.start
    return search.interpolate_weight(search.initial_weights[0], search.initial_weights[-1])
