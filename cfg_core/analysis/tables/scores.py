"""Resolution of a results table's objective, and of the custom columns that hold scores."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cfg_core.analysis.curves import METRIC_NAMES, get_interval_columns, get_scores_with_intervals, get_variant_columns
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.tables.headers import (
    STANDARD_COLUMNS,
    format_missing_column,
    is_score_like,
    to_custom_score_name,
    to_match_key,
)
from cfg_core.errors import InputError
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.evaluation.metrics.collection import MetricNames
from cfg_core.utils.tables import normalize_column_name

# The analysis uses these column names, so a custom score cannot have one of them.
_RESERVED_NAMES = (
    *STANDARD_COLUMNS,
    *("setting", "seeds", "purpose", "checkpoint", "merit", "margin", "behind", "outcome"),
)
_MINIMIZED_METRICS = MetricNames(lambda metric: metric.direction == "minimise")
_MAXIMIZED_METRICS = MetricNames(lambda metric: metric.direction == "maximise")
_DISTANCE_HEADER = re.compile(r"fd|fdd|(fd|fid)dino(v2)?|dino(v2)?(fd|fid)|clipfid|fidclip|sfid|fvd|fad|cmmd")
_PREFERENCE_HEADER = re.compile(r"imagereward|hps(v\d+)?|pickscore|aesthetics?(score)?|geneval|vqascore")


def apply_stored_objective(path: Path, raw_table: pd.DataFrame, overrides: ObjectiveConfig) -> ObjectiveConfig:
    """Return `overrides` merged over the column `goal`, in which results.csv stores a non-default objective.

    Raises:
        InputError: If that column does not hold a valid objective.
    """
    if not {"scoring", "goal"} <= set(raw_table):
        return overrides
    stored_json = raw_table["goal"].max()
    if not stored_json:
        return overrides

    try:
        return overrides.merge_over(json.loads(stored_json))
    except (ValueError, AttributeError):
        raise InputError(f"{path}: the column goal does not hold a valid objective. Remove that column.") from None


def _get_direction(header: str, name: str | None) -> str | None:
    """Return "minimise" or "maximise" for a score column, or None if the direction is unknown.

    It is inferred from the standard `name`, an arrow in `header`, or a well-known header such as FVD or PickScore.
    """
    match_key = to_match_key(header)
    if name in _MINIMIZED_METRICS or re.search(r"↓|\\downarrow", header) or _DISTANCE_HEADER.fullmatch(match_key):
        return "minimise"
    if name in _MAXIMIZED_METRICS or re.search(r"↑|\\uparrow", header) or _PREFERENCE_HEADER.fullmatch(match_key):
        return "maximise"
    return None


def infer_objective(
    raw_table: pd.DataFrame,
    header_by_name: Mapping[str, str],
    variant_headers: Collection[str],
    config: ObjectiveConfig,
) -> ObjectiveConfig:
    """Return `config` with an inferred objective score, if `config` names none and the table has no FID column.

    The score is inferred only if the table has exactly one score column, and its direction is known.

    Args:
        raw_table: The table's text.
        header_by_name: The header of each standard column.
        variant_headers: The headers that the user has listed in `settings`.
        config: The user's objective and constraint. It is returned unchanged if no score is inferred.
    """
    if config.minimise or config.maximise or "fid" in header_by_name:
        return config

    name_by_header = {header: name for name, header in header_by_name.items()}
    directed_metrics = (*_MINIMIZED_METRICS, *_MAXIMIZED_METRICS)
    candidates = [header for header, name in name_by_header.items() if name in directed_metrics]
    for header in raw_table:
        is_uncertainty = to_custom_score_name(header).endswith(("_low", "_high", "_std"))
        if header in name_by_header or header in variant_headers or header.startswith("unnamed_") or is_uncertainty:
            continue
        if _get_direction(header, None) or is_score_like(raw_table[header]):
            candidates.append(header)
    if len(candidates) != 1:
        return config

    (header,) = candidates
    direction = _get_direction(header, name_by_header.get(header))
    if direction is None:
        return config
    return config.model_copy(update={direction: name_by_header.get(header, header)})


def _find_score_header(path: Path, raw_table: pd.DataFrame, key: str, requested_name: str) -> str:
    """Return the header that matches `requested_name`, ignoring annotations such as "(↓)" if none does with them.

    Raises:
        InputError: If none or several match. The message names `key`, the config key that requested the score.
    """
    normalized_name = normalize_column_name(requested_name)
    matches = [header for header in raw_table if normalize_column_name(header) == normalized_name]
    if not matches:
        matches = [header for header in raw_table if to_match_key(header) == to_match_key(requested_name)]

    if not matches:
        raise InputError(f"{key}: {path} has no {requested_name} column; its headers are {', '.join(raw_table)}.")
    if len(matches) > 1:
        raise InputError(
            f"{key}: {path} has several columns that may be {requested_name}: {', '.join(matches)}. "
            "Give the exact header."
        )
    return matches[0]


def _resolve_score(
    path: Path, raw_table: pd.DataFrame, header_by_name: Mapping[str, str], key: str, requested_name: str
) -> tuple[str, str]:
    """Return the column name in the analysis, and the header in the file, of the score `requested_name`.

    Raises:
        InputError: If no single column matches, or its name is reserved. `key` is the config key to report.
    """
    if requested_name in METRIC_NAMES and requested_name in header_by_name:
        return requested_name, header_by_name[requested_name]
    if requested_name == "fid":
        raise InputError(
            f"{format_missing_column(path, raw_table, 'fid')}, "
            "or choose another score with score.minimise=HEADER or score.maximise=HEADER."
        )

    header = _find_score_header(path, raw_table, key, requested_name)
    existing_name = next((name for name in header_by_name if header_by_name[name] == header), None)
    name = existing_name or to_custom_score_name(header)
    if name not in METRIC_NAMES and (name in _RESERVED_NAMES or get_variant_columns([name])):
        raise InputError(f"{key}: {name} is not a score, but a reserved name. If the column holds a score, rename it.")
    if name in header_by_name and not existing_name:  # Another header already has this name.
        name = normalize_column_name(header).replace(".", "_")
    return name, header


def resolve_score_columns(
    path: Path, raw_table: pd.DataFrame, header_by_name: Mapping[str, str], objective: ConstrainedObjective
) -> tuple[ConstrainedObjective, dict[str, str]]:
    """Find the columns of the scores that `objective` requires.

    Args:
        path: The table's file, for errors.
        raw_table: The table's text.
        header_by_name: The header of each standard column.
        objective: The objective, with the score names that the user has given.

    Returns:
        The objective with the column names that the analysis uses, and `header_by_name` extended by the custom scores
        and their confidence intervals.

    Raises:
        InputError: If a score matches no column or several, or its name is reserved.
    """
    resolved_headers = dict(header_by_name)
    resolved_names = {}
    for requested_name in objective.required_scores:
        key = objective.get_config_key(requested_name)
        name, header = _resolve_score(path, raw_table, resolved_headers, key, requested_name)
        resolved_names[requested_name] = name
        resolved_headers[name] = header
    constraints = [constraint._replace(name=resolved_names[constraint.name]) for constraint in objective.constraints]
    objective = replace(objective, score_name=resolved_names[objective.score_name]).replace_constraints(constraints)

    custom_headers = {
        to_custom_score_name(header): header for header in raw_table if header not in header_by_name.values()
    }
    score_names = list(resolved_names.values())
    if "scoring" in resolved_headers:  # In a study's results.csv, each column with an interval is a custom metric.
        score_names += get_scores_with_intervals(custom_headers)
    column_names = [*score_names, *get_interval_columns(score_names)]
    score_headers = {name: custom_headers[name] for name in column_names if name in custom_headers}
    return objective, score_headers | resolved_headers
