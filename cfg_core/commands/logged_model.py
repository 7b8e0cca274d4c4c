"""The MLflow loader for a study's logged model. Every logged model stores this module's path, so it must not change."""

from pathlib import Path
from typing import Any

import numpy as np

from cfg_core.analysis.inference_spec import WINNER_FILE, InferenceSpec
from cfg_core.inference import InferencePipeline
from cfg_core.storage.store import Store
from cfg_core.utils.acceleration import get_default_device


class LoggedModel:
    """An MLflow pyfunc model that samples with the checkpoint, sampler and w of a study's verdict.

    Args:
        directory: The logged model's data directory, which contains the inference spec and the checkpoints.
    """

    def __init__(self, directory: str) -> None:
        """Load the inference spec and its networks from `directory` onto the default device."""
        spec = InferenceSpec.model_validate_json(Path(directory, WINNER_FILE).read_bytes())
        # Loading any MLflow model already runs the code that it names, so a trust check would add no protection.
        self._pipeline = InferencePipeline.from_spec(Store(directory), spec, get_default_device(), trust_code=True)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Return one decoded sample for each condition, (N, *shape).

        Args:
            model_input: Class names, class indices or prompts, (N,) or (N, 1), or vector conditions, (N, K). For
                `data.conditions`, a dictionary or a data frame with the values of each.
            params: Optionally `seed`, and the weights `w` and `w.NAME`, as in the columns of the results.
        """
        pipeline = self._pipeline
        params = params or {}
        weights = [params.get(column, weight) for column, weight in pipeline.weight_columns.items()]

        conditions = model_input
        if not pipeline.condition_order:
            conditions = np.asarray(model_input)
            if not pipeline.takes_vectors:
                conditions = conditions.ravel()  # A data frame with one column has the shape (N, 1).
        return pipeline.sample(conditions, weights, params.get("seed", 0)).numpy()


def _load_pyfunc(path: str) -> LoggedModel:
    """Load the model in the directory `path`. MLflow requires this function name."""
    return LoggedModel(path)
