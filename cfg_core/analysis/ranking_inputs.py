"""The inputs of a ranking: the cells, the objective and the evaluator's scores on real data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cfg_core.analysis.chance import EvaluatorScores, compute_above_chance_threshold, compute_max_condition_error
from cfg_core.analysis.cost import Cost
from cfg_core.analysis.curves import (
    METRIC_NAMES,
    TRADE_OFF_SCORES,
    average_over_seeds,
    format_variant_name,
    get_interval_columns,
    get_score_ranges,
    get_scores_with_intervals,
    get_variant_columns,
    select_comparable_cells,
)
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.evaluation.config import DEFAULT_TOLERANCE
from cfg_core.evaluation.display_names import FEATURE_DEPENDENT_METRICS, format_score_name
from cfg_core.evaluation.intervals import Range

UNNAMED_FEATURE_SPACE = "unnamed"  # The label for an imported table that has no `features` column.
_DEFAULT_VARIANT_NAME = "the model"
_MAX_CHANCE_ACCURACY = 0.6  # A higher accuracy at w = 0 in an imported table is not taken as the chance level.
_MIN_ABOVE_CHANCE_ACCURACY = 1e-6  # An accuracy of 0 is never above chance.


@dataclass
class RankingInputs:
    """All data from which a ranking and a verdict are computed.

    Attributes:
        cells: A row for each cell and feature space, with the variant columns, `seed`, `w`, `features`, `purpose` and
            the scores.
        objective: The constrained objective.
        estimate_paired_error: A function of two rows of `cells` that returns the standard error of their difference in
            the objective score, or NaN. It is None if there are no per-sample values.
        evaluator_scores: The condition evaluator's scores on held-out real data.
        class_counts: The number of training samples in each class.
        unsampled_classes: The names of the classes that are too rare to be sampled.
        tolerance: The relative difference in the objective below which variants are equivalent.
        is_finished: Whether the cells come from a study that has every planned cell.
        feature_kinds: The registry name of each feature space, by its label.
        searched_columns: The variant columns whose values a search selected.
        max_seed_count: The seed limit of a sequential study, or None for a fixed number of seeds.
        seeds_exceed_budget: Whether `sample.budget` prevented a sequential study from adding seeds.
        seed_cost: The cost of one seed of a study, or None for an imported table.
        floors: The scores of held-out real data, by feature space.
    """

    cells: pd.DataFrame
    objective: ConstrainedObjective
    estimate_paired_error: Callable[[pd.Series, pd.Series], float] | None = None
    evaluator_scores: EvaluatorScores = field(default_factory=EvaluatorScores)
    class_counts: Sequence[int] = ()
    unsampled_classes: Sequence[str] = ()
    tolerance: float = DEFAULT_TOLERANCE
    is_finished: bool = False
    feature_kinds: Mapping[str, str] = field(default_factory=dict)
    searched_columns: Collection[str] = ()
    max_seed_count: int | None = None
    seeds_exceed_budget: bool = False
    seed_cost: Cost | None = None
    floors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """If the objective has no limit, set its `constraint_name` to the score that it is plotted against.

        That is the first of `TRADE_OFF_SCORES` and FID that the cells have, other than the objective score.
        """
        objective = self.objective
        candidates = [
            name for name in (*TRADE_OFF_SCORES, "fid") if name != objective.score_name and self.has_score(name)
        ]
        if objective.effective_limit is None and candidates and candidates[0] != objective.constraint_name:
            at_most = candidates[0] in ("condition_error", "reconstruction_error", "fid")
            self.objective = replace(objective, constraint_name=candidates[0], at_most=at_most, limit=None)

    def split_by_pass_budget(self) -> dict[int | None, "RankingInputs"]:
        """Return the inputs of each separate ranking, by its `pass_budget`, with the highest budget first.

        Cells without a budget, as those of another study may be, enter every ranking. The result is `{None: self}` if
        no cell has a budget, or if the objective or a constraint is on the forward passes, which compares the budgets.
        """
        if not self.has_score("pass_budget") or "passes" in self.objective.required_scores:
            return {None: self}

        budgets = self.cells.pass_budget
        return {
            int(budget): replace(self, cells=self.cells[budgets.isna() | (budgets == budget)])
            for budget in sorted(budgets.dropna().unique(), reverse=True)
        }

    def has_score(self, score_name: str) -> bool:
        """Return whether any cell has a value for `score_name`."""
        return score_name in self.cells and bool(self.cells[score_name].notna().any())

    def get_display_name(self, score_name: str, feature_space: str | None = None) -> str:
        """Return the name of a score within a sentence, for `feature_space` or else the first feature space.

        In an imported table without a `features` column, the Fréchet distance keeps the name FID.
        """
        feature_space = feature_space or self.feature_spaces[0]
        default_kind = "inception" if feature_space == UNNAMED_FEATURE_SPACE else feature_space
        return format_score_name(score_name, self.feature_kinds.get(feature_space, default_kind))

    def get_display_title(self, score_name: str, feature_space: str | None = None) -> str:
        """Return the display name for a heading or an axis. Only the names of built-in metrics are capitalized."""
        name = self.get_display_name(score_name, feature_space)
        return name[0].upper() + name[1:] if score_name in METRIC_NAMES else name

    @cached_property
    def reported_scores(self) -> list[str]:
        """The scores that are reported with intervals: those of the objective first, and custom scores last."""
        names = [
            *self.objective.required_scores,
            *("fid", "accuracy", "alignment", "condition_error"),
            *get_scores_with_intervals(self.cells),
        ]
        return [name for name in dict.fromkeys(names) if self.has_score(name)]

    @cached_property
    def variant_columns(self) -> list[str]:
        """The columns of `cells` that identify a variant."""
        return get_variant_columns(self.cells.columns)

    @cached_property
    def _named_cells(self) -> pd.DataFrame:
        """The cells with each variant's name in the column `setting`, and with NaN columns for missing scores."""
        interval_scores = ("fid", "accuracy", "alignment", *self.reported_scores, *self.objective.required_scores)
        required_columns = ("count", *METRIC_NAMES, *interval_scores, *get_interval_columns(interval_scores))
        missing_columns = [name for name in dict.fromkeys(required_columns) if name not in self.cells]
        cells = self.cells.reindex(columns=[*self.cells, *missing_columns])

        has_doubled_steps = cells.purpose == "doubled steps"
        name_columns = self._select_name_columns(cells[~has_doubled_steps])
        if not name_columns:
            return cells.assign(setting=_DEFAULT_VARIANT_NAME)

        if "steps" in name_columns:
            # A cell with doubled steps has the name of the variant that it repeats.
            cells.loc[has_doubled_steps, "steps"] //= 2
        names = [format_variant_name(row) or _DEFAULT_VARIANT_NAME for row in cells[name_columns].to_dict("records")]
        return cells.assign(setting=names)

    def _select_name_columns(self, cells: pd.DataFrame) -> list[str]:
        """Select the columns that appear in variant names: those that vary in `cells`, and `searched_columns`.

        A budget of passes is always named, with the method and the steps that fit it.
        If there are none, they are `p` and `schedule` for trained models, and the list is empty for external models.
        """
        budget_columns = ("guidance", "steps", "pass_budget") if self.has_score("pass_budget") else ()
        distinguishing_columns = [
            name
            for name in self.variant_columns
            if cells[name].nunique(dropna=False) > 1 or name in (*self.searched_columns, *budget_columns)
        ]
        if distinguishing_columns or self.has_external_models:
            return distinguishing_columns
        return [name for name in self.variant_columns if name in ("p", "schedule")]

    @cached_property
    def score_ranges(self) -> dict[str, Range]:
        """The lowest and highest possible value of each required or reported score."""
        return get_score_ranges(self._named_cells)

    def select_cells(self, *purposes: str) -> pd.DataFrame:
        """Return the cells that have one of `purposes`, with their variant's name in the column `setting`."""
        return self._named_cells[self._named_cells.purpose.isin(purposes)]

    def select_repeated_cells(self, variant_cells: pd.DataFrame, purpose: str) -> pd.DataFrame:
        """Return the scored cells with `purpose` that have the variant and the feature space of `variant_cells`.

        `purpose` is "confirmation" or "doubled steps". A w is omitted unless it has as many seeds as `variant_cells`.
        """
        curve_key = (purpose, variant_cells.features.iat[0], variant_cells.setting.iat[0])
        cells = self._scored_cells.iloc[self._scored_row_indices.get(curve_key, slice(0))]
        if cells.empty:
            return cells
        return cells[cells.groupby("w").seed.transform("nunique") == variant_cells.seed.nunique()]

    @cached_property
    def _scored_cells(self) -> pd.DataFrame:
        """The cells of every purpose that have the objective score."""
        return self._named_cells.dropna(subset=self.objective.score_name)

    @cached_property
    def _scored_row_indices(self) -> dict[tuple[str, str, str], np.ndarray]:
        """The row indices in `_scored_cells`, by purpose, feature space and variant name."""
        return self._scored_cells.groupby(["purpose", "features", "setting"]).indices

    @cached_property
    def feature_spaces(self) -> list[str]:
        """The labels of the feature spaces. The first determines the verdict."""
        return list(self.select_cells("result").features.unique())

    @property
    def comparable_feature_spaces(self) -> list[str]:
        """All feature spaces, or only the first if a limit is on a score that depends on the feature space."""
        if any(constraint.name in FEATURE_DEPENDENT_METRICS for constraint in self.objective.constraints):
            return self.feature_spaces[:1]
        return self.feature_spaces

    @cached_property
    def ranked_cells(self) -> pd.DataFrame:
        """The result cells that enter the ranking. Each curve has the same seeds at every w."""
        return select_comparable_cells(self.select_cells("result"), self.objective.score_name)

    @cached_property
    def mean_scores(self) -> pd.DataFrame:
        """The mean of `ranked_cells` over seeds, with a row for each feature space, variant and w."""
        return average_over_seeds(self.ranked_cells, self.score_ranges).copy()  # The copy consolidates the columns.

    @cached_property
    def mean_score_indices(self) -> dict[tuple[str, str, float], int]:
        """The row index in `mean_scores`, by feature space, variant name and w."""
        columns = [self.mean_scores[name].tolist() for name in ("features", "setting", "w")]
        return {key: index for index, key in enumerate(zip(*columns, strict=True))}

    @cached_property
    def chance_accuracy(self) -> float:
        """The accuracy of always generating the majority class, or 0 if it is unknown.

        An imported table has no class counts, so its median accuracy at w = 0 is used.
        """
        if self.class_counts:
            return max(self.class_counts) / sum(self.class_counts)
        unconditional_accuracy = self.ranked_cells.accuracy[self.ranked_cells.w == 0].median()
        return unconditional_accuracy if unconditional_accuracy < _MAX_CHANCE_ACCURACY else 0.0

    @cached_property
    def above_chance_constraint(self) -> ConstrainedObjective:
        """The constraint that samples violate if they ignore their condition.

        It has no limit if the cells have no condition score. If the chance accuracy is unknown, the limit is a quarter
        of the highest accuracy.
        """
        sample_count = np.fmin(self.ranked_cells["count"].min(), np.inf)  # An unknown count (NaN) becomes infinite.
        guessing_error = self.evaluator_scores.guessing_error
        if guessing_error and self.has_score("condition_error"):
            max_error = compute_max_condition_error(guessing_error, sample_count)
            return ConstrainedObjective(constraint_name="condition_error", at_most=True, limit=max_error)

        if self.chance_accuracy:
            min_accuracy = compute_above_chance_threshold(self.chance_accuracy, sample_count)
        else:
            min_accuracy = np.fmax(self.ranked_cells.accuracy.max() / 4, _MIN_ABOVE_CHANCE_ACCURACY)
        return ConstrainedObjective(limit=float(min_accuracy) if self.has_score("accuracy") else None)

    @property
    def constrains_condition_score(self) -> bool:
        """Whether the objective bounds the same score, in the same direction, as `above_chance_constraint`."""
        constraint = self.above_chance_constraint
        is_same_score = self.objective.constraint_name == constraint.constraint_name
        return is_same_score and self.objective.at_most == constraint.at_most

    @cached_property
    def min_gain(self) -> float | None:
        """The gain that a variant must reach, or None for no constraint.

        The gain is the constrained score, negated if its limit is an upper bound. If that score is the accuracy or the
        condition error, the result is at least the threshold for being better than chance.
        """
        constraints = [self.objective]
        if self.constrains_condition_score:
            constraints.append(self.above_chance_constraint)
        gains = [constraint.to_gain(constraint.limit) for constraint in constraints if constraint.limit is not None]
        return max(gains, default=None)

    @cached_property
    def has_external_models(self) -> bool:
        """Whether the cells come from a study of external models, which have no training noise."""
        return {"scoring", "checkpoint"} <= set(self.cells) and bool(self.cells.checkpoint.isna().all())

    @cached_property
    def trade_off_score(self) -> str | None:
        """The name of the constrained score, such as "accuracy", against which the objective score is plotted.

        Without a limit, it is the score that `__post_init__` selected. It is None if no cell has that score, or if it
        is the objective score itself and has no limit.
        """
        objective = self.objective
        if objective.effective_limit is None and objective.constraint_name == objective.score_name:
            return None
        return objective.constraint_name if self.has_score(objective.constraint_name) else None
