"""Packaging of a study's winner as an MLflow model, which samples without the output directory."""

import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import get_interval_columns
from cfg_core.analysis.inference_spec import WINNER_FILE, InferenceSpec
from cfg_core.analysis.verdict import Verdict
from cfg_core.data.dataset import DataInfo
from cfg_core.storage.store import Store
from cfg_core.tracking.descriptions import describe_logged_model, describe_model_usage
from cfg_core.tracking.relocation import read_tracking_state
from cfg_core.utils.hashing import compute_hash


@dataclass(frozen=True)
class WinnerModel:
    """The recommended model of a study, ready to be logged.

    Attributes:
        store: The output directory that contains its checkpoints.
        spec: Its networks, sampler and guidance weight.
        params: The MLflow parameters of the logged model.
        verdict: The verdict that selected it.
        data: The description of its samples and conditions.
    """

    store: Store
    spec: InferenceSpec
    params: dict[str, str]
    verdict: Verdict
    data: DataInfo

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self | None:
        """Return the winner of the single study in `analysis`.

        Returns:
            None unless the study recommends a model that it trained, and all of that model's checkpoints are stored.
            A live guidance rule is not stored, so it also gives None.
        """
        (results,) = analysis.studies.values()
        verdict = analysis.verdict
        if not verdict or verdict.invalid_reason or results.external_models:
            return None

        spec = InferenceSpec.from_analysis(analysis)
        if spec.rule and spec.rule.is_live:
            return None
        if not all(name in results.records for name in spec.networks.values()):
            return None
        weights = {column: f"{weight:g}" for column, weight in spec.weight_columns.items()}
        params = {"setting": verdict.best.variant_name, **weights}
        return cls(results.store, spec, params, verdict, results.manifest.data)

    @property
    def scores(self) -> dict[str, float]:
        """The verdict's reported scores at the model's w, and the ends of their intervals. Unknown ones are omitted."""
        score_names = self.verdict.ranking_inputs.reported_scores
        point = self.verdict.best_recommendation.point
        names = [*score_names, *get_interval_columns(score_names)]
        return {name: float(point[name]) for name in names if math.isfinite(point[name])}

    def describe(self, model_uri: str) -> str:
        """Return the Markdown description of the model, which has been logged at `model_uri`."""
        return f"{describe_logged_model(self.verdict)}\n\n{describe_model_usage(model_uri, self.data)}"

    @property
    def key(self) -> str:
        """A hash of `spec`, which identifies the logged model."""
        return compute_hash(self.spec.model_dump_json())

    @contextmanager
    def save_to_temporary_directory(self) -> Iterator[str]:
        """Yield the path of a temporary directory that contains the model in MLflow's pyfunc format."""
        from mlflow import pyfunc
        from mlflow.models import ModelSignature
        from mlflow.types import ParamSchema, ParamSpec

        # MLflow warns about a model without an input example, but would run the model on an example.
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore", category=UserWarning):
            data_store = Store(str(Path(directory, "winner")))
            data_store.write(WINNER_FILE, self.spec.model_dump_json())
            for name in self.spec.networks.values():
                data_store.write(name, self.store.read_verified(name))

            model_directory = str(Path(directory, "model"))
            weights = [ParamSpec(name, "double", weight) for name, weight in self.spec.weight_columns.items()]
            params = ParamSchema([*weights, ParamSpec("seed", "long", 0)])
            pyfunc.save_model(
                model_directory,
                loader_module="cfg_core.commands.logged_model",
                data_path=data_store.format_path(),
                signature=ModelSignature(params=params),
                # cfg-core is not listed, because pip would search for it in a public index.
                pip_requirements=[f"torch=={version('torch').partition('+')[0]}"],
            )
            yield model_directory


def get_logged_model_uri(analysis: Analysis) -> str | None:
    """Return the URI of the verdict's winner, or None unless it has been logged from this output directory."""
    if len(analysis.studies) != 1:
        return None
    model = WinnerModel.from_analysis(analysis)
    if model is None:
        return None

    state = read_tracking_state(model.store)
    is_logged = state.get("out") == str(model.store) and state.get("model") == model.key
    return state.get("model_uri") if is_logged else None
