"""Reading of a results table that another tool wrote, or of a study's results.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cfg_core.analysis.curves import get_variant_columns
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.tables.headers import NUMERIC_COLUMNS, find_header, match_headers, read_raw_table
from cfg_core.analysis.tables.scores import apply_stored_objective, infer_objective, resolve_score_columns
from cfg_core.analysis.tables.summary_rows import drop_summary_rows
from cfg_core.analysis.tables.values import drop_failed_rows, parse_values, validate_rows
from cfg_core.analysis.tables.variant_columns import (
    infer_variant_headers,
    validate_ambiguous_headers,
    validate_no_merged_variants,
    validate_unique_rows,
)
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.utils.tables import SpellingValidator, normalize_column_name


def read_results_table(
    path: Path,
    settings: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    objective_overrides: ObjectiveConfig | None = None,
) -> tuple[pd.DataFrame, list[str], ConstrainedObjective]:
    """Read and validate a table with one row for each variant, seed and guidance weight.

    docs/reference/data-formats.md has the rules.

    Args:
        path: A delimited text file or a Markdown table.
        settings: The headers of the custom columns that identify a variant. If None, they are inferred.
        columns: The header for each standard column name that is not to be inferred, as in `{"w": "scale"}`.
        objective_overrides: The user's objective and constraint, which take precedence over those in the table.

    Returns:
        The parsed table, with standard column names and indexed by line number; the names of the ignored columns; and
        the objective, in terms of the parsed table's columns.

    Raises:
        InputError: If the table is invalid or ambiguous. The message gives the line to correct or the argument to add.
    """
    raw_table = read_raw_table(path, columns or {})
    requested_headers = [find_header(path, raw_table, "settings", header) for header in settings or ()]
    column_overrides = _select_standard_variant_headers(requested_headers) | dict(columns or {})
    objective_config = apply_stored_objective(path, raw_table, objective_overrides or ObjectiveConfig())
    if "scoring" in raw_table:
        raw_table = raw_table.drop(columns="goal", errors="ignore")

    # Identify the standard columns and the scores.
    header_by_name = match_headers(path, raw_table, column_overrides, requested_headers)
    raw_table = drop_summary_rows(raw_table, header_by_name["w"], header_by_name.get("seed"))
    objective_config = infer_objective(raw_table, header_by_name, requested_headers, objective_config)
    objective = ConstrainedObjective.from_config(objective_config, {})
    objective, header_by_name = resolve_score_columns(path, raw_table, header_by_name, objective)

    # Parse those columns.
    name_by_header = {header: name for name, header in header_by_name.items()}
    text_table = raw_table[raw_table.columns.intersection(list(name_by_header))].rename(columns=name_by_header)
    text_table = drop_failed_rows(path, text_table, objective.score_name)
    table = parse_values(path, text_table, objective.score_name)
    custom_columns = raw_table.drop(columns=list(name_by_header)).loc[text_table.index]

    # Add the custom columns that identify a variant.
    if settings is None:
        variant_headers = infer_variant_headers(table, custom_columns)
    else:
        variant_headers = [header for header in custom_columns if header in requested_headers]
    for header in variant_headers:
        name = normalize_column_name(header) if "." in header else f"column.{normalize_column_name(header)}"
        table[name] = text_table[name] = custom_columns[header]
    for name in text_table.columns.intersection([*get_variant_columns(text_table), "features"]):
        table[name] = table[name].mask(text_table[name] == "")
        _validate_variant_column(path, table, name)

    # Check that the variants are unambiguous.
    unused_columns = custom_columns.drop(columns=variant_headers)
    if "scoring" not in table:
        inferred_headers = {name: header for name, header in header_by_name.items() if name not in column_overrides}
        validate_ambiguous_headers(path, table, inferred_headers, unused_columns)
    validate_unique_rows(path, table, unused_columns, variant_headers)
    if settings is None:
        validate_no_merged_variants(path, table, unused_columns, variant_headers)

    objective = _resolve_constraint(path, table, objective)
    if "checkpoint" in custom_columns:
        table = table.assign(checkpoint=custom_columns["checkpoint"])
    ignored_names = [normalize_column_name(header) for header in unused_columns if header != "checkpoint"]
    return table, ignored_names, objective


def _select_standard_variant_headers(headers: Sequence[str]) -> dict[str, str]:
    """Return those of `headers` that are standard variant columns, such as `p`, by name.

    `model` is treated as a custom column, since another tool's table may use it for each row's file.
    """
    header_by_name = {normalize_column_name(header): header for header in headers if "." not in header}
    return {name: header_by_name[name] for name in get_variant_columns(header_by_name) if name != "model"}


def _validate_variant_column(path: Path, table: pd.DataFrame, name: str) -> None:
    """Raise an InputError if the column `name` has inconsistent spellings, or empty values that look accidental.

    Empty values look accidental if `name` is `features`, or if the table has several values of w and the column is
    empty at only one of them or, except in a study's results.csv, filled at only one.
    """
    if name not in NUMERIC_COLUMNS:
        spelling_validator = SpellingValidator(path)
        for line, value in table[name].dropna().drop_duplicates().items():
            spelling_validator.validate_spelling(value, line)

    # A column may be empty for a whole curve to which it does not apply. If it is empty at only one w, a value was
    # omitted. If it is filled at only one w, the spreadsheet had merged cells.
    is_empty = table[name].isna()
    has_omitted_value = table.w[is_empty].nunique() == 1
    has_merged_cells = table.w[~is_empty].nunique() == 1 and "scoring" not in table
    if name == "features" or ((has_omitted_value or has_merged_cells) and table.w.nunique() > 1):
        validate_rows(path, is_empty, f"{name.removeprefix('column.')} is missing. Fill it in on every row.")


def _resolve_constraint(path: Path, table: pd.DataFrame, objective: ConstrainedObjective) -> ConstrainedObjective:
    """Return `objective`, with the highest value of the column `min_accuracy` as its limit if it has none.

    Raises:
        InputError: If a row has the objective score but lacks a score that has a limit.
    """
    if objective.limit is None and "min_accuracy" in table and table.min_accuracy.notna().any():
        objective = replace(objective, limit=float(table.min_accuracy.max()))

    for name, _, _ in objective.constraints:
        is_missing = table[objective.score_name].notna() & table[name].isna()
        validate_rows(path, is_missing, f"{name} is missing, but the constraint requires it. Fill it in on every row.")
    return objective
