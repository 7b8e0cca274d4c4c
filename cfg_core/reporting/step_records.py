"""Conversion of the analysis of one training step to the record that a monitor stores."""

import json
import math
from typing import Any

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.verdict import Verdict
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.external.pretrained import PretrainedFlow
from cfg_core.reporting.caveats import collect_notices, describe_selection_rule
from cfg_core.reporting.files import render_verdict_json
from cfg_core.reporting.report.figures import NO_FLOOR
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.reporting.report.page import build_floors
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.migrations import FORMAT_VERSION
from cfg_core.storage.monitor_log import PlottedScore
from cfg_core.utils.hashing import compute_hash

_UNSCORED_SAMPLE_KEYS = ("w", "keep", "batch_size", "budget")


def build_unscored_fields(reason: str) -> dict[str, Any]:
    """Return the fields of a `StepRecord` for a model that has no scores. `reason` explains why."""
    summary = f"No w can be recommended. {reason}"
    return {"verdict": {"format": FORMAT_VERSION, "summary": summary, "best": None, "ties": []}}


def build_result_fields(analysis: Analysis) -> dict[str, Any]:
    """Return the fields of a `StepRecord` that come from `analysis`, the study of one step's model."""
    (study,) = analysis.studies.values()
    fields: dict[str, Any] = {
        "scoring_key": _compute_scoring_key(study.manifest),
        "conventions": _get_conventions(study.external_models[0]),
        "cell_count": len(study.manifest.cells),
        "notices": collect_notices(analysis),
    }
    verdict = analysis.verdict
    if verdict is None:
        return fields | build_unscored_fields(" ".join(analysis.list_problems()[:1]))

    verdict_record = json.loads(render_verdict_json(analysis, model_uri=None))
    if verdict.has_winner:
        later_weights = {name: value for name, value in verdict_record["best"].items() if name.startswith("w.")}
        fields["scores"] = later_weights | _select_scores(verdict.best_recommendation.point.drop(["w", "seeds"]))
        if len(verdict.variant_results) > 1:
            fields["setting"] = verdict.best.variant_name
    elif verdict_record["best"]:  # This is the nearest infeasible point, whose w a training loop must not adopt.
        verdict_record["others"] = [verdict_record["best"], *verdict_record["ties"], *verdict_record["others"]]
        verdict_record |= {"best": None, "ties": []}

    gallery = build_gallery(analysis, verdict)
    if gallery:
        frame = next(frame for frame in gallery.variants[0]["frames"] if frame["best"])
        fields["preview"] = frame["row"] or frame["picture"]
        fields["real_preview"] = gallery.real_row_image or gallery.real_image

    plotted_scores = _build_plotted_scores(analysis, verdict)
    points = verdict.best.mean_scores[["w", *plotted_scores]]
    return fields | {
        "verdict": verdict_record,
        "curve": [_select_scores(point) for _, point in points.iterrows()],
        "plotted_scores": plotted_scores,
        "selection_rule": describe_selection_rule(verdict),
    }


def _get_conventions(model: ExternalModel) -> dict[str, Any]:
    """Return the `model` values that declare the conventions and labels of `model`, or {} if it is a sampler."""
    if not isinstance(model, PretrainedFlow):
        return {}
    values = {"predicts": model.predicts, "schedule": model.declared_schedule, "null_label": model.null_label}
    return values | model.unusual | {"classes": model.classes or None}


def _compute_scoring_key(manifest: Manifest) -> str:
    """Return a digest of the data and of the config values that affect the scores of a given model and w."""
    config = manifest.study.to_dict()
    sampler_values = {key: value for key, value in config["sample"].items() if key not in _UNSCORED_SAMPLE_KEYS}
    return compute_hash(manifest.data.key, sampler_values, config["score"])


def _select_scores(point: pd.Series) -> dict[str, float]:
    """Return the finite numbers in `point`, by name."""
    numbers = {name: value for name, value in point.items() if not isinstance(value, str)}
    return {name: float(value) for name, value in numbers.items() if math.isfinite(value)}


def _build_plotted_scores(analysis: Analysis, verdict: Verdict) -> dict[str, PlottedScore]:
    """Return the title, the limit and the floor of each score that a study's report plots against w."""
    (study,) = analysis.studies.values()
    inputs = verdict.ranking_inputs
    floor = build_floors(study).get(inputs.feature_spaces[0], NO_FLOOR)
    limits = {constraint.name: constraint.limit for constraint in inputs.objective.constraints}
    return {
        name: PlottedScore(title=inputs.get_display_title(name), limit=limits.get(name), floor=floor.scores.get(name))
        for name in inputs.reported_scores
    }
