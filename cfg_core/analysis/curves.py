"""Column conventions of a table of cells, and each variant's mean scores over seeds at each w."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from cfg_core.analysis.score_ranges import combine_seed_intervals, estimate_proportion_interval, get_score_range
from cfg_core.evaluation.display_names import PROPORTION_METRICS
from cfg_core.evaluation.intervals import Range, compute_t_quantile
from cfg_core.evaluation.metrics.collection import MetricNames, is_later_condition_score
from cfg_core.utils.formatting import format_config_value

# A variant's name shows only the value of these columns: "linear" instead of "schedule=linear".
_VALUE_ONLY_COLUMNS = ("study", "model", "schedule", "guidance", "solver")
# Variants that differ only in these columns sample the same trained models.
SAMPLING_COLUMNS = ("guidance", "solver", "steps", "pass_budget", "grid", "shift", "ema")
# Every registered metric. Curves and verdict.json list the scores of the main trade-offs first.
METRIC_NAMES = MetricNames(first=("fid", "accuracy", "alignment", "condition_error", "kid", "inception_score"))
# The scores that guidance improves at the cost of FID. The first that a table has is plotted against the objective.
TRADE_OFF_SCORES = ("accuracy", "condition_error", "alignment", "reconstruction_error", "inception_score")


def is_sampling_column(name: str) -> bool:
    """Return True if variants that differ only in the column `name` sample the same trained models."""
    return name in SAMPLING_COLUMNS or name.startswith("w.")


def is_dotted_axis(name: str) -> bool:
    """Return True for a dotted variant column, such as `train.lr` or `w.bold`, as opposed to `accuracy.bold`."""
    return "." in name and not is_later_condition_score(name)


def get_interval_columns(score_names: Iterable[str]) -> list[str]:
    """Return the column names `NAME_low` and `NAME_high` for each of `score_names`."""
    columns = []
    for name in score_names:
        columns += [f"{name}_low", f"{name}_high"]
    return columns


def get_scores_with_intervals(columns: Iterable[str]) -> list[str]:
    """Return the scores in `columns` for which both interval columns are also present."""
    names = dict.fromkeys(columns)
    return [name for name in names if f"{name}_low" in names and f"{name}_high" in names and not is_dotted_axis(name)]


def get_score_ranges(cells: pd.DataFrame) -> dict[str, Range]:
    """Return the lowest and highest possible value of each score that has interval columns in `cells`."""
    return {
        name: get_score_range(name, cells[name], cells[get_interval_columns([name])])
        for name in get_scores_with_intervals(cells)
    }


def get_variant_columns(columns: Iterable[str]) -> list[str]:
    """Return the `columns` that identify a variant: the built-in axes, and dotted names such as `train.lr`."""
    return [name for name in columns if name in ("p", *_VALUE_ONLY_COLUMNS, *SAMPLING_COLUMNS) or is_dotted_axis(name)]


def format_variant_name(column_values: Mapping[str, Any]) -> str:
    """Join the non-missing `column_values` into a name such as "p=0.1, linear, 20 steps"."""
    parts = []
    for column, value in column_values.items():
        if pd.isna(value):
            continue
        if column in _VALUE_ONLY_COLUMNS:
            parts.append(str(value))
        elif column == "steps":
            parts.append(f"{format_config_value(value)} steps")
        elif column == "pass_budget":
            parts.append(f"{format_config_value(value)} passes")
        else:
            label = column.removeprefix("column.").removeprefix("options.")
            parts.append(f"{label}={format_config_value(value)}")
    return ", ".join(parts)


def get_independent_seeds(cells: pd.DataFrame) -> pd.Series:
    """Return the seed that each cell counts as in statistics: its `source_seed` if it has one, and else its `seed`.

    Models that continue one source model share all of its training noise, so together they are one replicate.
    """
    if "source_seed" not in cells:
        return cells.seed
    return cells.source_seed.replace("", None).fillna(cells.seed)


def select_comparable_cells(cells: pd.DataFrame, score_name: str) -> pd.DataFrame:
    """Select cells so that each curve has the same seeds at every w. Means over different seeds are not comparable.

    Args:
        cells: Cells with the columns `features`, `setting`, `seed` and `w`.
        score_name: The objective score. A w at which any seed lacks it is dropped.

    Returns:
        The selected rows of `cells`, in their original order.
    """
    is_scored = cells[score_name].notna().groupby([cells.features, cells.setting, cells.w]).transform("all")
    scored_cells = cells[is_scored]

    columns = [scored_cells[name].tolist() for name in ("features", "setting", "w", "seed")]
    seeds_by_curve: dict[tuple[str, str], dict[float, set[Any]]] = defaultdict(lambda: defaultdict(set))
    for feature_space, variant_name, w, seed in zip(*columns, strict=True):
        seeds_by_curve[feature_space, variant_name][w].add(seed)

    selected_keys: set[tuple[Any, ...]] = set()
    for (feature_space, variant_name), seeds_by_w in seeds_by_curve.items():
        seeds, weights = _find_largest_complete_grid({w: frozenset(seeds_by_w[w]) for w in sorted(seeds_by_w)})
        selected_keys.update(product([feature_space], [variant_name], weights, seeds))
    return scored_cells[np.array([key in selected_keys for key in zip(*columns, strict=True)], bool)]


def _find_largest_complete_grid(seeds_by_w: dict[float, frozenset[Any]]) -> tuple[frozenset[Any], list[float]]:
    """Find the seeds and weights of the largest seeds × weights grid that a curve with `seeds_by_w` fills.

    The seeds are those of one w, and must number more than half of those of any other w. If two grids have the same
    size, the one with more seeds is selected.
    """
    max_seed_count = max(map(len, seeds_by_w.values()))

    grids = []
    for seeds in dict.fromkeys(seeds_by_w.values()):
        if 2 * len(seeds) > max_seed_count:
            weights = [w for w, available_seeds in seeds_by_w.items() if seeds <= available_seeds]
            grids.append((seeds, weights))
    return max(grids, key=lambda grid: (len(grid[0]) * len(grid[1]), len(grid[0])))


def average_over_seeds(cells: pd.DataFrame, score_ranges: Mapping[str, Range]) -> pd.DataFrame:
    """Average the scores of `cells` over seeds, with 95% intervals.

    With n > 1 seeds, the interval's half-width is Student's t(0.975, n − 1) · s / √n, so it includes training noise.
    `combine_seed_intervals` then widens it to the sampling noise. With one seed, it is the interval of the cell.
    Seeds that share a source count as one (see `get_independent_seeds`).

    Args:
        cells: Cells with the columns `features`, `setting`, `w`, `count` and all of `METRIC_NAMES`.
        score_ranges: The range of each score that has interval columns. The intervals lie inside these ranges.

    Returns:
        A row for each feature space, variant and w, with the seed count in the column `seeds`. Variants are in the
        order of `cells`, and w ascends within each.
    """
    groups = cells.groupby(["features", "setting", "w"], sort=False)
    interval_scores = get_scores_with_intervals(cells)
    score_columns = dict.fromkeys([*METRIC_NAMES, *interval_scores, *get_interval_columns(interval_scores)])
    points = groups[list(score_columns)].mean()

    seed_counts = get_independent_seeds(cells).groupby(groups.ngroup()).nunique().to_numpy()
    sample_counts = groups["count"].min().to_numpy(float)
    t_quantiles = np.array([compute_t_quantile(max(1, seed_count - 1)) for seed_count in seed_counts])
    standard_errors = groups[interval_scores].sem()

    interval_ends = {}
    for name in interval_scores:
        means, lows, highs = (points[column].to_numpy(float) for column in (name, f"{name}_low", f"{name}_high"))
        half_widths = t_quantiles * standard_errors[name].to_numpy(float)
        intervals = np.full((len(points), 2), np.nan)
        for row in np.flatnonzero(~np.isnan(means)):
            cell_interval = lows[row], highs[row]
            if name in PROPORTION_METRICS and seed_counts[row] > 1 and np.isnan(cell_interval).any():
                cell_interval = estimate_proportion_interval(means[row], sample_counts[row])
            intervals[row] = combine_seed_intervals(
                mean=means[row],
                seed_half_width=half_widths[row],
                cell_interval=cell_interval,
                seed_count=seed_counts[row],
                score_range=score_ranges[name],
            )
        interval_ends[f"{name}_low"], interval_ends[f"{name}_high"] = intervals.T
    points = points.assign(**interval_ends, seeds=seed_counts)

    variant_order = {name: index for index, name in enumerate(cells.setting.unique())}
    return points.reset_index().sort_values(
        ["setting", "w"],
        key=lambda column: column.map(variant_order) if column.name == "setting" else column,
        kind="stable",
    )
