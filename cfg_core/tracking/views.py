"""The saved views of MLflow's chart page, which show a study's trade-off and compare its samples.

A saved view is an experiment tag with the JSON that the UI's "Share" button writes.
"""

import json
from typing import Any

from cfg_core.analysis.verdict import Verdict
from cfg_core.tracking.runs import CURVE_PREFIX, RANK_METRIC, STEPS_PER_W, format_curve_name

VIEW_TAG_PREFIX = "mlflow.sharedViewState."
TRADE_OFF_VIEW = "trade-off"
SAMPLES_VIEW = "samples"

_CURVE_CARD_HEIGHT = 400  # In pixels.
_IMAGE_CARD_HEIGHT = 900
_SECTION_ID = "cfg-core"
_WEIGHT_METRIC = f"{CURVE_PREFIX}w"


def render_views(verdict: Verdict, search_filter: str) -> dict[str, str]:
    """Return the JSON of each view of the runs that `search_filter` selects, by the view's name."""
    inputs = verdict.ranking_inputs
    score_name = inputs.objective.score_name
    curve_charts = [_build_line_chart(score_name, _WEIGHT_METRIC)]
    section_title = f"{inputs.get_display_title(score_name)} against w"
    other_name = inputs.trade_off_score
    if other_name:
        curve_charts.insert(0, _build_line_chart(score_name, format_curve_name(other_name)))
        curve_charts.append(_build_line_chart(other_name, _WEIGHT_METRIC))
        section_title = f"{inputs.get_display_title(score_name)} against {inputs.get_display_name(other_name)}"

    sampled_w = verdict.best.knots.w
    nearest_w = sampled_w[abs(sampled_w - verdict.best_recommendation.point.w).argmin()]
    image_chart = {
        "type": "IMAGE",
        "imageKeys": ["samples"],
        "step": round(STEPS_PER_W * nearest_w),
        "showRunParams": False,
    }
    return {
        TRADE_OFF_VIEW: _render_view(section_title, curve_charts, _CURVE_CARD_HEIGHT, search_filter),
        SAMPLES_VIEW: _render_view("Samples", [image_chart], _IMAGE_CARD_HEIGHT, search_filter),
    }


def _build_line_chart(score_name: str, x_metric: str) -> dict[str, Any]:
    """Return a chart with each model's curve of `score_name` against the metric `x_metric`."""
    return {
        "type": "LINE",
        "metricKey": format_curve_name(score_name),
        "scaleType": "log" if score_name == "fid" else "linear",
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": x_metric,
        "useGlobalXaxisKey": False,
        "displayPoints": True,
        "lineSmoothness": 0,  # MLflow smooths a curve if this is missing.
        "useGlobalLineSmoothing": False,
    }


def _render_view(title: str, charts: list[dict[str, Any]], card_height: int, search_filter: str) -> str:
    """Return the JSON of a view whose first section, `title`, has `charts`. MLflow appends its default charts."""
    section = {
        "uuid": _SECTION_ID,
        "name": title,
        "display": True,
        "isReordered": True,
        "columns": 1,
        "cardHeight": card_height,
    }
    placement = {"metricSectionId": _SECTION_ID, "isGenerated": False, "deleted": False}
    view = {
        "searchFilter": search_filter,
        # MLflow plots only the first ten runs.
        "orderByKey": f"metrics.`{RANK_METRIC}`",
        "orderByAsc": True,
        "compareRunSections": [section],
        "compareRunCharts": [chart | placement | {"uuid": f"chart-{index}"} for index, chart in enumerate(charts)],
        "isAccordionReordered": True,
    }
    return json.dumps(view)
