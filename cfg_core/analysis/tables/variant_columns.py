"""Inference and validation of the columns that identify the variants in a results table.

An ambiguous column raises an error that gives the arguments with which the user can resolve it. A *curve* is the set
of rows of one variant in one feature space.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from cfg_core.analysis.curves import get_variant_columns
from cfg_core.analysis.tables.headers import format_columns_argument, format_settings_argument, to_match_key
from cfg_core.errors import InputError
from cfg_core.utils.tables import normalize_column_name

_COMMON_VARIANT_NAMES = ("model", "method")
_AMBIGUOUS_NAME_DESCRIPTIONS = {"p": "the label dropout probability", "steps": "the number of solver steps"}
_PROGRESS_HEADER = re.compile(r"(global|train|training)?(step|iter|iteration|epoch)s?|kimg|ckpt")
_MAX_SOLVER_STEP_COUNT = 1000


def infer_variant_headers(table: pd.DataFrame, custom_columns: pd.DataFrame) -> list[str]:
    """Return the headers of the custom columns that identify variants even if the user does not list them.

    These are `model`, `method` and columns of training progress, provided that rows would be duplicates without them
    and that at least one of their values spans several weights and seeds, where the table has several.

    Args:
        table: The parsed standard columns.
        custom_columns: The text of all other columns, with the same index.
    """
    candidates = []
    for header in custom_columns:
        column = custom_columns[header]
        is_common = normalize_column_name(header) in _COMMON_VARIANT_NAMES or _is_training_progress(column)
        if is_common and len(_find_subcurves(table, column)) > 0:
            candidates.append(header)
    return _find_distinguishing_headers(table, custom_columns[candidates])


def validate_ambiguous_headers(
    path: Path, table: pd.DataFrame, inferred_headers: Mapping[str, str], unused_columns: pd.DataFrame
) -> None:
    """Raise an InputError if the column `p` may hold precision, or the column `steps` may hold training steps.

    Args:
        path: The table's file, for errors.
        table: The parsed table.
        inferred_headers: The header of each standard column that the user has not specified, by name.
        unused_columns: The text of the columns that are not in `table`.
    """
    for name, description in _AMBIGUOUS_NAME_DESCRIPTIONS.items():
        if name not in inferred_headers or table[name].nunique() < 2:
            continue

        varies_with_weight = table.w.nunique() > 1 and table.groupby(name).w.transform("nunique").median() == 1
        if name == "p":
            suggests_other_meaning = "r" in map(normalize_column_name, unused_columns)
        else:
            suggests_other_meaning = table.steps.max() > _MAX_SOLVER_STEP_COUNT
        if varies_with_weight or suggests_other_meaning:
            header = inferred_headers[name]
            raise InputError(
                f"{path}: the column {header} is ambiguous. Add {format_columns_argument(name, header)} if it is "
                f"{description}, or columns.{name}=none if it is not."
            )


def validate_unique_rows(
    path: Path, table: pd.DataFrame, unused_columns: pd.DataFrame, variant_headers: list[str]
) -> None:
    """Raise an InputError if two rows have the same variant, seed and w.

    Args:
        path: The table's file, for errors.
        table: The parsed table.
        unused_columns: The text of the columns that are not in `table`. The error names those that distinguish rows.
        variant_headers: The headers of the custom columns that already identify variants.
    """
    row_ids = _compute_group_ids(_compute_curve_ids(table), table.seed, table.w)
    duplicate_ids = row_ids[row_ids.duplicated()]
    if duplicate_ids.empty:
        return

    headers = _find_distinguishing_headers(table, unused_columns)
    if headers:
        settings_argument = format_settings_argument(variant_headers + headers)
        remedy = f"Rows differ in {' and '.join(headers)}. If that identifies a setting, add {settings_argument}"
        if table.seed.nunique() == 1:
            remedy += f"; if it identifies repeated runs, add {format_columns_argument('seed', headers[0])}"
    else:
        remedy = "Remove one of them, or add a column for the seed or the setting."

    first_line, second_line = row_ids.index[row_ids == duplicate_ids.iloc[0]][:2]
    raise InputError(f"{path}, lines {first_line} and {second_line} have the same setting, seed and w. {remedy}")


def validate_no_merged_variants(
    path: Path, table: pd.DataFrame, unused_columns: pd.DataFrame, variant_headers: list[str]
) -> None:
    """Raise an InputError if an unused column suggests that one curve consists of several variants.

    Two variants with different seeds or different values of w have no duplicate rows, so `validate_unique_rows` does
    not detect them. The arguments are those of that function.
    """
    curve_ids = _compute_curve_ids(table)

    def is_splitting_column(column: pd.Series) -> bool:
        """Return True if `column` appears to distinguish several variants within one curve.

        A `model` or `method` column does if it varies within a curve. Any other must be a function of the seed or of w,
        and split a curve into parts whose ranges of w overlap.
        """
        if normalize_column_name(column.name) in _COMMON_VARIANT_NAMES:
            return column.groupby(curve_ids).nunique().max() > 1

        is_function_of_seed_or_weight = any(
            column.groupby([curve_ids, axis]).nunique().max() == 1 for axis in (table.seed, table.w)
        )
        subcurves = _find_subcurves(table, column).sort_values("min_weight")
        has_overlap = (subcurves.min_weight <= subcurves.groupby(level=0).max_weight.shift()).any()
        return is_function_of_seed_or_weight and has_overlap

    headers = [header for header in unused_columns if is_splitting_column(unused_columns[header])]
    if headers:
        raise InputError(
            f"{path}: {' and '.join(headers)} may identify different settings, or may only annotate the rows. Add "
            f"{format_settings_argument(variant_headers + headers)} in the first case, or "
            f"{format_settings_argument(variant_headers)} in the second."
        )


def _is_training_progress(column: pd.Series) -> bool:
    """Return True if the header of `column` names training progress, such as `step` or `epoch`.

    It is False for `steps`, which may be solver steps, and for values such as 0, 1, 2, which may number repeats.
    """
    match_key = to_match_key(column.name)
    if not _PROGRESS_HEADER.fullmatch(match_key) or match_key == "steps":  # "steps" may mean solver steps.
        return False
    return not set(column) <= {str(number) for number in range(column.nunique() + 1)}


def _compute_group_ids(*columns: pd.Series) -> pd.Series:
    """Return an integer for each row. Two rows have the same integer if they are equal in all `columns`."""
    return columns[0].groupby(list(columns), dropna=False).ngroup()


def _compute_curve_ids(table: pd.DataFrame) -> pd.Series:
    """Return an integer for each row, which is equal for rows of the same variant and feature space."""
    return _compute_group_ids(*(table[name] for name in ("features", *get_variant_columns(table))))


def _find_distinguishing_headers(table: pd.DataFrame, custom_columns: pd.DataFrame) -> list[str]:
    """Return a minimal subset of `custom_columns` that distinguishes as many rows of `table` as all of them do.

    Columns are eliminated greedily, starting with those that have many distinct values, such as timestamps.
    """
    curve_ids = _compute_curve_ids(table)

    def count_distinct_rows(headers: list[str]) -> int:
        """Count the distinct combinations of curve, seed, w and the values under `headers`."""
        columns = [custom_columns[header] for header in headers]
        return _compute_group_ids(curve_ids, table.seed, table.w, *columns).nunique()

    required_headers = [header for header in custom_columns if custom_columns[header].nunique() > 1]
    max_row_count = count_distinct_rows(required_headers)
    headers_by_cardinality = sorted(required_headers, key=lambda header: custom_columns[header].nunique())
    for candidate in reversed(headers_by_cardinality):
        remaining_headers = [header for header in required_headers if header != candidate]
        if count_distinct_rows(remaining_headers) == max_row_count:
            required_headers = remaining_headers
    return required_headers


def _find_subcurves(table: pd.DataFrame, column: pd.Series) -> pd.DataFrame:
    """Split each curve by the values of `column`, and return the parts that span several weights and seeds.

    One w suffices if the table has only one, and one seed suffices if every curve has only one.

    Returns:
        The `seed_count`, `min_weight` and `max_weight` of each part, indexed by curve id and value of `column`.
    """
    curve_ids = _compute_curve_ids(table)
    subcurves = table.groupby([curve_ids, column]).agg(
        seed_count=("seed", "nunique"), min_weight=("w", "min"), max_weight=("w", "max")
    )
    spans_weights = (subcurves.min_weight < subcurves.max_weight) | (table.w.nunique() == 1)
    spans_seeds = (subcurves.seed_count > 1) | (table.seed.groupby(curve_ids).nunique().max() == 1)
    return subcurves[spans_weights & spans_seeds]
