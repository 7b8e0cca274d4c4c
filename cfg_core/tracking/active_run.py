"""Logging of a monitor's results to the MLflow run that the caller has started."""

import logging
import re
import sys

from cfg_core.storage.monitor_log import StepRecord
from cfg_core.utils.paths import redact_credentials

_logger = logging.getLogger(__name__)

# MLflow also permits some other characters in a metric's name, but not on every platform.
_INVALID_NAME_CHARACTERS = re.compile(r"[^\w\- ]")


def log_to_active_run(record: StepRecord, monitor_name: str) -> None:
    """Log the w and the scores of `record` at its step, as the metrics `monitor_name`/SCORE.

    Nothing is logged if `record` has no w, or if this thread has no active run. No run is started or ended. If
    MLflow fails, a warning is logged.
    """
    if record.w is None or "mlflow" not in sys.modules:  # A program that has not imported MLflow has no active run.
        return
    import mlflow

    if mlflow.active_run():
        prefix = _INVALID_NAME_CHARACTERS.sub("_", monitor_name)
        values = {"w": record.w} | record.scores
        try:
            mlflow.log_metrics({f"{prefix}/{name}": value for name, value in values.items()}, step=record.step)
        except Exception as error:  # Its type depends on the tracking store.
            reason = redact_credentials(str(error))
            _logger.warning("%s: step %d was not logged to MLflow: %s", monitor_name, record.step, reason)
