"""Matching of a results table's headers to the standard column names, such as `w` and `fid`.

In this package, a *header* is the text in the file, a *name* is the column's name in the analysis, and a *custom*
column is one that has no standard name. A *raw table* holds strings, has the headers as its columns, and is indexed by
line number.
"""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import yaml

from cfg_core.analysis.curves import METRIC_NAMES, get_interval_columns
from cfg_core.errors import InputError
from cfg_core.evaluation.metrics.collection import is_later_condition_score
from cfg_core.utils.tables import normalize_column_name, read_table

NUMERIC_COLUMNS = (
    *("w", "p", "steps", "pass_budget", "shift", "ema", "count", "dimensions", "min_accuracy"),
    *METRIC_NAMES,
    *get_interval_columns(("fid", "accuracy", "alignment", "condition_error")),
)
TEXT_COLUMNS = (
    *("study", "schedule", "guidance", "solver", "grid", "seed", "source_seed"),
    *("features", "status", "failed", "scoring", "cell"),
)
STANDARD_COLUMNS = (*NUMERIC_COLUMNS, *TEXT_COLUMNS)

# The space-separated aliases of each standard name. docs/reference/data-formats.md lists them in the same order.
HEADER_ALIASES = {
    "w": "cfg cfg_scale cfg_weight cfg_strength guidance_scale guidance_weight guidance_strength cond_scale omega ω",
    "fid": "fid_score gfid fid50k_full frechet_inception_distance",
    "accuracy": (
        "acc acc1 accuracy1 top1 top1_acc top1_accuracy acc_top1 accuracy_top1 classifier_accuracy classifier_acc "
        "classification_accuracy classification_acc class_accuracy class_acc cls_accuracy cls_acc clf_accuracy "
        "clf_acc cas classification_accuracy_score"
    ),
    "alignment": (
        "clip_score clip clip_s clip_t clip_sim clip_similarity clip_text clip_alignment text_alignment siglip "
        "siglip_score"
    ),
    "inception_score": "is isc inception_score_mean",
    "p": "p_uncond uncond_prob p_drop label_drop label_dropout cond_drop_prob class_dropout_prob cfg_dropout",
    "seed": "random_seed train_seed training_seed repeat replicate",
    "schedule": "noise_schedule",
    "solver": "sampler",
    "steps": "sampling_steps num_sampling_steps inference_steps num_inference_steps",
    "count": "num_samples n_samples",
    "precision": "prec",
    "recall": "rec",
    "status": "state success",
    "failed": "crashed diverged",
}

_TRACKER_PREFIX = re.compile(
    r"^((params|metrics|tags|config|summary|eval|val|validation|test)([./]|_(?=fid|acc|top|clip)))+"
)
_HEADER_ANNOTATION = re.compile(r"\(.*\)|\[.*\]|\d+k\b|\\(up|down)arrow|\\text\w*")
_NUMBER_PATTERN = r"[-−+]?[.,]?\d[\d\s.,eE+\-±%]*"


def _strip_annotations(header: str) -> str:
    """Return the normalized `header` without tracker prefixes, bracketed remarks, sample counts and LaTeX commands."""
    return _HEADER_ANNOTATION.sub("", _TRACKER_PREFIX.sub("", normalize_column_name(header)))


def to_match_key(header: str) -> str:
    """Return the letters and digits by which `header` is matched. For example, `metrics.FID-50K (↓)` gives `fid`."""
    return re.sub(r"[\W_]", "", _strip_annotations(header))


def to_custom_score_name(header: str) -> str:
    """Return the name for a custom score column.

    A dot would mark a variant column, so only a later condition's score, such as accuracy.label, keeps it.
    """
    if is_later_condition_score(header):
        return header
    return re.sub(r"\W+", "_", _strip_annotations(header)).strip("_") or "score"


def _build_name_lookup() -> dict[str, str]:
    """Map the match key (see `to_match_key`) of each standard column name and alias to the standard name."""
    name_by_match_key = {}
    for name in STANDARD_COLUMNS:
        for alias in (name, *HEADER_ALIASES.get(name, "").split()):
            name_by_match_key[to_match_key(alias)] = name
    return name_by_match_key


_NAME_BY_MATCH_KEY = _build_name_lookup()


def format_columns_argument(name: str, header: str) -> str:
    """Return the shell-quoted argument `columns.NAME=HEADER`, for an error to suggest."""
    return shlex.quote(f"columns.{name}={header}")


def format_settings_argument(headers: list[str]) -> str:
    """Return the shell-quoted argument `settings=[HEADER, ...]`, for an error to suggest."""
    yaml_list = yaml.safe_dump(headers, default_flow_style=True, allow_unicode=True, width=math.inf)
    return shlex.quote(f"settings={yaml_list.strip()}")


def format_missing_column(path: Path, raw_table: pd.DataFrame, name: str) -> str:
    """Return the error for a table without the column `name`. It has no final period, so that it can be extended."""
    return (
        f"{path} has no column for {name}; its headers are {', '.join(raw_table)}. "
        f"If one of them holds {name}, select it with columns.{name}=HEADER"
    )


def read_raw_table(path: Path, column_overrides: Mapping[str, str]) -> pd.DataFrame:
    """Read the table at `path` as strings, indexed by line number.

    Args:
        path: A delimited text file or a Markdown table.
        column_overrides: The user's header for each standard name. These headers also help to locate the header row.

    Raises:
        InputError: If a key of `column_overrides` is not a standard name, or the file is not a valid table.
    """
    for name in column_overrides:
        if name not in _NAME_BY_MATCH_KEY.values():
            raise InputError(f"columns.{name}: unknown column; choose from {', '.join(STANDARD_COLUMNS)}.")

    requested_headers = set(map(normalize_column_name, column_overrides.values()))

    def is_known_header(header: str) -> bool:
        """Return True if `header` matches a standard name, an alias or a value of `column_overrides`."""
        return to_match_key(header) in _NAME_BY_MATCH_KEY or normalize_column_name(header) in requested_headers

    return read_table(path, is_known_header)


def find_header(path: Path, raw_table: pd.DataFrame, key: str, requested_header: str) -> str:
    """Return the header that equals `requested_header`, or else the first that does so after normalization.

    Raises:
        InputError: If there is none. The message names `path` and `key`, the argument that requested the header.
    """
    if requested_header in raw_table.columns:
        return requested_header
    for header in raw_table:
        if normalize_column_name(header) == normalize_column_name(requested_header):
            return header
    raise InputError(f"{key}: {path} has no column {requested_header!r}; its headers are {', '.join(raw_table)}.")


def is_score_like(column: pd.Series) -> bool:
    """Return True if `column` has more distinct numbers than half of its non-empty values.

    That distinguishes a score from a variant column, which repeats its value at each w.
    """
    numbers = column[column.str.fullmatch(_NUMBER_PATTERN)]
    return 2 * numbers.nunique() > (column != "").sum()


def _infer_name(raw_table: pd.DataFrame, header: str) -> str | None:
    """Infer the standard column name of `header` from its text and its values, or return None for a custom column.

    In a study's results.csv, which has the column `scoring`, aliases do not apply and a dotted header is its own name.
    """
    # A study's results.csv has exact names, and a name with a dot is a sweep axis.
    if "scoring" in map(normalize_column_name, raw_table):
        normalized_header = normalize_column_name(header)
        return normalized_header if "." in header or normalized_header in _NAME_BY_MATCH_KEY.values() else None
    if header in ("P", "R") and {"P", "R"} <= set(raw_table):
        return "precision" if header == "P" else "recall"

    name = _NAME_BY_MATCH_KEY.get(to_match_key(header))
    column = raw_table[header]
    values = column[column != ""]
    has_numbers = values.str.fullmatch(_NUMBER_PATTERN).any()
    if name == "guidance" and has_numbers:
        return "w"
    if to_match_key(header) == "clip" and "CLIP" not in header and not is_score_like(column):
        return None  # The column is a threshold for clipping gradients or samples.

    # A numeric name over text has another meaning, as in a column `precision` that holds "fp16".
    has_unexpected_text = name in NUMERIC_COLUMNS and len(values) > 0 and not has_numbers
    if has_unexpected_text and header.lower() not in ("w", "fid"):
        return None
    return name


def _select_header(path: Path, raw_table: pd.DataFrame, name: str, candidates: list[str]) -> str:
    """Return the header for `name` among `candidates`, preferring the name itself to its aliases.

    Raises:
        InputError: If the preferred candidates are several columns with different values.
    """
    exact_matches = [header for header in candidates if normalize_column_name(header) == name]
    headers = exact_matches or candidates
    if not all(raw_table[header].equals(raw_table[headers[0]]) for header in headers):
        arguments = " or ".join(format_columns_argument(name, header) for header in headers)
        raise InputError(f"{path} has several columns that may be {name}. Select one by adding {arguments}")
    return headers[0]


def match_headers(
    path: Path, raw_table: pd.DataFrame, column_overrides: Mapping[str, str], custom_headers: Sequence[str]
) -> dict[str, str]:
    """Return the header for each standard name that the table has.

    Args:
        path: The table's file, for errors.
        raw_table: The table's text.
        column_overrides: The user's header for each standard name. The value "none" means that there is no such column.
        custom_headers: Headers for which no standard name is inferred.

    Raises:
        InputError: If an override is invalid, several different columns match one name, or no column matches `w`.
    """
    header_by_name = {}
    for name, requested_header in column_overrides.items():
        if requested_header != "none":
            header_by_name[name] = find_header(path, raw_table, f"columns.{name}", requested_header)

    assigned_headers = list(header_by_name.values())
    for header in assigned_headers:
        if assigned_headers.count(header) > 1:
            keys = [f"columns.{name}" for name in header_by_name if header_by_name[name] == header]
            raise InputError(f"{' and '.join(keys)} select the same header {header!r}. Use each header only once.")

    candidates_by_name: dict[str, list[str]] = {}
    for header in raw_table:
        if header in assigned_headers or header in custom_headers:
            continue
        inferred_name = _infer_name(raw_table, header)
        if inferred_name and inferred_name not in column_overrides:
            candidates_by_name.setdefault(inferred_name, []).append(header)
    for name, candidates in candidates_by_name.items():
        header_by_name[name] = _select_header(path, raw_table, name, candidates)

    if "w" not in header_by_name:
        raise InputError(format_missing_column(path, raw_table, "w"))
    return header_by_name
