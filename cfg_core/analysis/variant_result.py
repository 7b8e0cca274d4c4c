"""The result of one variant: its curves over w, its constrained optimum and its outcome in the ranking."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cfg_core.analysis.constrained_optimum import compute_relative_slack
from cfg_core.analysis.curves import (
    get_independent_seeds,
    get_interval_columns,
    get_variant_columns,
    is_sampling_column,
    select_comparable_cells,
)
from cfg_core.analysis.interpolation import Curves, build_weight_lattice, interpolate_curves
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.scale import LossScale
from cfg_core.analysis.variant_id import VariantId
from cfg_core.evaluation.display_names import DISCRETE_METRICS, PROPORTION_METRICS
from cfg_core.evaluation.intervals import Z_95, Range, compute_hsu_quantile

_SLOPE_W_FACTOR = 1.1  # The gain's slope at w is measured between w / 1.1 and 1.1 w.


class Outcome(StrEnum):
    """The outcome of a variant in the ranking. The values are stored in verdict.json."""

    BEST = "best"
    TIE = "tie"  # The gap to the best is within the margin.
    UNTESTED = "not ranked"  # There are too few replicates for a test.
    GRID_LIMITED = "needs more values of w"  # It could match the best at a w that was not sampled.
    BEHIND = "behind"  # It is worse than the best with 95% confidence.
    INFEASIBLE = "misses the accuracy"  # No w satisfies the constraint.
    NO_CURVE = "has no curve"  # It has one w, and other variants have several.
    UNCONDITIONAL = "ignores its condition"  # Its condition score is at chance for every w.
    COPYING = "copies its training data"

    @property
    def is_ruled_out(self) -> bool:
        """Whether a variant with this outcome cannot be the best."""
        return self in (Outcome.BEHIND, Outcome.INFEASIBLE, Outcome.UNCONDITIONAL, Outcome.COPYING)


@dataclass(frozen=True)
class GapNoise:
    """The statistical noise in a variant's gap to the best, and the parameters of its test.

    Attributes:
        margin: The largest gap that noise alone explains: `quantile` · `standard_error`.
        degrees_of_freedom: Those of the variance estimate.
        comparison_count: The number of variants that are compared with the best.
        analysis_count: The number of analyses among which the 5% error rate is divided.
    """

    margin: float
    degrees_of_freedom: int
    comparison_count: int
    analysis_count: int = 1

    @property
    def quantile(self) -> float:
        """The critical value of Hsu's test, in standard errors."""
        return compute_hsu_quantile(self.comparison_count, self.degrees_of_freedom, self.analysis_count)

    @property
    def standard_error(self) -> float:
        """The standard error of the gap."""
        return self.margin / self.quantile


@dataclass(eq=False)
class VariantResult:
    """One variant's curves over w, and its position in the ranking.

    `rank_variants` sets `outcome` and the attributes after it. Gaps and margins are differences on `scale`.

    Attributes:
        variant_name: The display name, which is the `setting` column of `cells`.
        cells: The variant's cells in one feature space, with the same seeds at each w.
        objective: The objective that defines the loss and the gain.
        scale: The scale on which losses are averaged and compared.
        min_gain: The gain that the first constraint requires, or None for no constraint.
        is_baseline: Whether the variant has no guidance, so that w = 1 is its whole curve.
        ranking_inputs: The inputs from whose ranked cells `cells` were selected.
        outcome: The outcome of the ranking test.
        optimal_loss: The mean on `scale` of each seed's lowest feasible loss, adjusted for seed effects. Documents
            and verdict.json call the corresponding score `merit`.
        gap: The difference from the best variant's `optimal_loss`, or NaN if the two were not compared.
        noise: The noise in `gap`, or None if the gap cannot be tested or needs no test.
        interpolation_margin: The largest gap that interpolation error explains.
        is_grid: Whether the weights in `cells` alone determine the curves.
    """

    variant_name: str
    cells: pd.DataFrame
    objective: ConstrainedObjective
    scale: LossScale
    min_gain: float | None
    is_baseline: bool
    ranking_inputs: RankingInputs
    outcome: Outcome = Outcome.UNCONDITIONAL
    optimal_loss: float = math.nan
    gap: float = math.nan
    noise: GapNoise | None = None
    interpolation_margin: float = math.nan

    is_grid: ClassVar[bool] = True

    @cached_property
    def variant_id(self) -> VariantId:
        """The identity of the variant."""
        return VariantId.from_columns(self.get_column_values(get_variant_columns(self.cells.columns)))

    @cached_property
    def seeds(self) -> list[Any]:
        """The seeds, in the order of the curves' columns."""
        return sorted(self.cells.seed.unique(), key=str)

    @cached_property
    def independent_seeds(self) -> list[Any]:
        """For each of `seeds`, the seed that it counts as in statistics. Seeds that share a source have equal ones."""
        independent_seed_by_seed = dict(zip(self.cells.seed, get_independent_seeds(self.cells), strict=True))
        return [independent_seed_by_seed[seed] for seed in self.seeds]

    @property
    def independent_seed_count(self) -> int:
        """The number of replicates, in which seeds that share a source count as one."""
        return len(set(self.independent_seeds))

    @property
    def has_shared_source(self) -> bool:
        """Whether several of its seeds continue the same source model."""
        return self.independent_seed_count < len(self.seeds)

    @cached_property
    def mean_scores(self) -> pd.DataFrame:
        """A row for each sampled w, with the mean scores over seeds and their intervals."""
        inputs = self.ranking_inputs
        feature_space = self.cells.features.iat[0]
        indices = [inputs.mean_score_indices[feature_space, self.variant_name, w] for w in self.knots.w]
        return inputs.mean_scores.take(indices)

    @property
    def score_ranges(self) -> Mapping[str, Range]:
        """The range of each score."""
        return self.ranking_inputs.score_ranges

    @cached_property
    def knots(self) -> Curves:
        """The loss and the gain at the weights of `cells`."""
        return Curves.from_cells(self.cells, self.objective, self.scale)

    @property
    def support_points(self) -> Curves:
        """The points from which `curves` is interpolated. Here they are `knots`, the values at the sampled weights."""
        return self.knots

    @cached_property
    def curves(self) -> Curves:
        """The dense interpolated curves."""
        return self.interpolate_support_points(self.support_points)

    def interpolate_support_points(self, support_points: Curves) -> Curves:
        """Build dense curves from `support_points`, which is `self.support_points` or a subset of its rows."""
        return interpolate_curves(support_points)

    @property
    def unsampled_improvement(self) -> float:
        """The change in the transformed optimal loss that low-fidelity cells cause: 0, since this class has none."""
        return 0

    @cached_property
    def is_exact(self) -> bool:
        """Whether the loss is a count that is equal for all seeds."""
        return self.knots.has_exact_loss and bool((self.knots.loss == self.knots.loss[:, :1]).all())

    @cached_property
    def is_feasible(self) -> bool:
        """Whether the means over seeds satisfy all constraints at one w."""
        return self.curves.is_feasible(self.min_gain)

    @cached_property
    def constraint_results(self) -> list["VariantResult"]:
        """This result once for each constraint, in order. The `objective`, gain and `min_gain` of each are its own."""
        _, *later_objectives = self.objective.split_constraints()
        later_results = [
            replace(self, objective=later, min_gain=later.to_gain(later.limit)) for later in later_objectives
        ]
        return [self, *later_results]

    def find_tightest_constraint(self, w: float) -> "VariantResult":
        """Return the one of `constraint_results` whose mean gain has the least relative slack at `w`."""

        def compute_slack(result: VariantResult) -> float:
            """Return the relative slack of the constraint of `result`, or ∞ if it has no limit."""
            gain = result.curves.resample(np.array([w])).gain
            return math.inf if result.min_gain is None else compute_relative_slack(gain, result.min_gain).mean()

        return min(self.constraint_results, key=compute_slack)

    @property
    def noise_margin(self) -> float:
        """The largest gap that noise explains, or NaN if there is no test."""
        return self.noise.margin if self.noise else math.nan

    @property
    def margin(self) -> float:
        """The largest gap that is still a tie, √(noise_margin² + interpolation_margin²), or NaN without a test."""
        return math.hypot(self.noise_margin, self.interpolation_margin)

    @cached_property
    def best_w(self) -> float:
        """The interpolated w with the lowest mean loss that is feasible or, if none is, that has the highest gain."""
        (index,) = self.curves.average_seeds().find_optimal_indices(self.min_gain)
        return float(self.curves.w[index])

    @cached_property
    def nearest_cells(self) -> pd.DataFrame:
        """The cells at the sampled weight that is nearest to `best_w`."""
        nearest_w = self.knots.w[np.abs(self.knots.w - self.best_w).argmin()]
        return self.cells[self.cells.w.to_numpy() == nearest_w]

    def interpolate_score(self, score_name: str, w: float) -> float:
        """Return the mean over seeds of the score `score_name`, interpolated at `w`.

        The objective score is read from `curves`. Any other is interpolated monotonically between sampled weights, and
        a count takes the higher of the two adjacent values.
        """
        weights = np.array([w])
        if score_name == self.objective.score_name:
            return float(self.objective.to_loss(self.curves.resample(weights).loss.mean()))

        at_most = score_name in DISCRETE_METRICS
        objective = replace(self.objective, constraint_name=score_name, at_most=at_most, later_constraints=())
        curves = self._replace_objective(objective).curves
        return float(objective.to_gain(curves.resample(weights).gain.mean()))

    def _replace_objective(self, objective: ConstrainedObjective) -> "VariantResult":
        """Return a copy with `objective`, whose curves are computed again on demand."""
        return replace(self, objective=objective)

    def estimate_gain_deviation(self, w: np.ndarray) -> np.ndarray:
        """Estimate the standard deviation (V,) of one seed's gain at each of `w` (V,).

        It is the larger of the sample deviation over seeds and the sampling deviation of one cell. The latter is
        √(p (1 − p) / n) for a proportion p of n samples, and otherwise the half-width of the cells' intervals / 1.96.
        """
        gain = self.curves.resample(w).gain
        constraint_name = self.objective.constraint_name
        if constraint_name in PROPORTION_METRICS:
            gain = self.objective.to_gain(gain).clip(0, 1)
            proportion = gain.mean(1)
            sampling_deviation = np.sqrt(proportion * (1 - proportion) / self.cells["count"].min())
        else:
            intervals = self.cells.reindex(columns=get_interval_columns([constraint_name]))
            low, high = intervals.groupby(self.cells.w).mean().to_numpy().T
            sampling_deviation = np.interp(w, self.knots.w, (high - low) / 2 / Z_95)

        seed_deviation = gain.std(1, ddof=1) if len(self.seeds) > 1 else np.zeros(len(w))
        return np.fmax(seed_deviation, sampling_deviation)

    @cached_property
    def gain_standard_errors(self) -> np.ndarray:
        """The standard error of each constraint's mean gain at `best_w`."""
        deviations = [result.estimate_gain_deviation(np.array([self.best_w]))[0] for result in self.constraint_results]
        return np.array(deviations) / math.sqrt(self.independent_seed_count)

    def is_gain_increasing(self, w: float) -> bool:
        """Return whether the mean gain is non-decreasing around `w`. It is always True for a minimum accuracy."""
        neighbours = np.array([w / _SLOPE_W_FACTOR, w * _SLOPE_W_FACTOR])
        gain_below, gain_above = self.curves.resample(neighbours).gain.mean(1)
        return self.objective.constrains_accuracy or bool(gain_above >= gain_below)

    def compute_optimal_loss(self, min_gain: float | None) -> float:
        """Compute the mean on `scale` of each seed's lowest loss subject to `min_gain`.

        A seed that never reaches `min_gain` contributes its loss at its highest gain.
        An exact loss is taken from the mean curves instead, so that it remains one of the sampled counts.
        """
        if self.is_exact:
            return float(self.curves.average_seeds().find_optimal_losses(min_gain)[0])
        return self.scale.compute_mean(self.curves.find_optimal_losses(min_gain))

    def relax_constraints(self, curves: Curves, z: float) -> tuple[Curves, float | None]:
        """Lower every required gain by `z` standard errors. Return `curves` with the later ones, and the first."""
        if not z:
            return curves, self.min_gain
        slack, *later_slacks = z * self.gain_standard_errors
        return curves.relax_later_constraints(later_slacks), None if self.min_gain is None else self.min_gain - slack

    def compute_transformed_optimum(self, curves: Curves, z: float = 0) -> float:
        """Compute the transformed optimal loss of the seed mean of `curves`, relaxed by `z` standard errors."""
        curves, min_gain = self.relax_constraints(curves, z)
        (loss,) = curves.average_seeds().find_optimal_losses(min_gain)
        return float(self.scale.transform(loss))

    def get_column_values(self, columns: list[str]) -> dict[str, Any]:
        """Return the first cell's value in each of `columns`, as built-in Python types."""
        return {name: self.cells[name].tolist()[0] for name in columns}

    def get_training_id(self, inputs: RankingInputs) -> str:
        """Return an id that is equal for variants that sample the same models, and so share their training noise."""
        if inputs.has_external_models:
            return ""
        if {"study", "scoring", "checkpoint"} <= set(self.cells) and self.cells.checkpoint.notna().all():
            return str(sorted(set(self.cells.checkpoint)))  # Two studies may share checkpoints.
        training_columns = [column for column in inputs.variant_columns if not is_sampling_column(column)]
        return str(self.get_column_values(training_columns))


@dataclass(eq=False, kw_only=True)
class LowFidelityVariantResult(VariantResult):
    """A variant from the weight search of release 0.1.0, which no later release writes.

    That search stored few full cells, all near the best w, and low-fidelity cells (purpose "probe") over the whole
    range. The low-fidelity cells give the shape of the curves, which is shifted to pass through the full cells. They
    cannot be converted to full cells on loading: their distances are biased, and their w may not be recommended.

    Attributes:
        low_fidelity_cells: Cells at two or more values of w, with the same seeds as `cells`.
    """

    low_fidelity_cells: pd.DataFrame

    is_grid: ClassVar[bool] = False

    @cached_property
    def support_points(self) -> Curves:
        """The loss and the gain at the weights of `low_fidelity_cells`, which give `curves` its shape and range."""
        return Curves.from_cells(self.low_fidelity_cells, self.objective, self.scale)

    def interpolate_support_points(self, support_points: Curves) -> Curves:
        """Interpolate `support_points`, and add a piecewise linear offset so that the curves pass through `knots`."""
        knots = self.knots
        w = np.union1d(build_weight_lattice(support_points.w), knots.w)
        biased_curves = interpolate_curves(support_points).resample(w)
        biased_knots = biased_curves.resample(knots.w)
        knot_offsets = knots.replace_points(knots.w, knots.loss - biased_knots.loss, knots.gain - biased_knots.gain)
        offsets = knot_offsets.resample(w)

        loss = np.maximum(biased_curves.loss + offsets.loss, knots.scale.get_dip_bound(knots.loss.min(0)))
        if knots.scale.sign < 0:
            # The offset must not move a loss across zero, where its logarithm is undefined.
            loss = loss.clip(max=knots.loss.max(0) / 1000)
        return knots.replace_points_stepwise(w, loss, biased_curves.gain + offsets.gain)

    @property
    def unsampled_improvement(self) -> float:
        """The absolute difference between the transformed optimal loss of `curves` and that of the full cells alone."""
        return abs(self.compute_transformed_optimum(self.curves) - self.compute_transformed_optimum(self.knots))

    def _replace_objective(self, objective: ConstrainedObjective) -> VariantResult:
        """Return a copy with `objective`. It omits the low-fidelity cells if any lacks the constrained score."""
        if self.low_fidelity_cells[objective.constraint_name].notna().all():
            return replace(self, objective=objective)
        # The low-fidelity cells lack the score, so only the full cells can be interpolated.
        base_fields = {field.name: getattr(self, field.name) for field in fields(VariantResult)}
        return replace(VariantResult(**base_fields), objective=objective)


def compute_above_chance_mask(cells: pd.DataFrame, constraint: ConstrainedObjective) -> pd.Series:
    """Mark the cells whose variant follows its condition at that w.

    Args:
        cells: Cells of one feature space.
        constraint: `RankingInputs.above_chance_constraint`.

    Returns:
        A boolean for each cell. It is False only if the mean over seeds is known and violates `constraint`.
    """
    mean_scores = cells[constraint.constraint_name].groupby([cells.setting, cells.w]).transform("mean")
    min_gain = -math.inf if constraint.limit is None else constraint.to_gain(constraint.limit)
    return ~(constraint.to_gain(mean_scores) < min_gain)


def build_variant_results(
    inputs: RankingInputs, feature_space: str, excluded_names: Collection[str] = ()
) -> list[VariantResult]:
    """Build an unranked result for each variant, with one common loss scale.

    Weights at which the condition is ignored are omitted (see `_group_eligible_cells`). A constraint does not apply to
    a variant if any of its cells lacks the constrained score.

    Args:
        inputs: The cells and the objective.
        feature_space: The label of the feature space whose scores are used.
        excluded_names: The names of variants to omit. Their losses do not affect the scale.
    """
    objective = inputs.objective
    full_cells_by_variant = _group_eligible_cells(inputs.ranked_cells, inputs, feature_space, excluded_names)
    low_fidelity_by_variant = {}
    all_low_fidelity_cells = inputs.select_cells("probe")
    if len(all_low_fidelity_cells):
        comparable_cells = select_comparable_cells(all_low_fidelity_cells, objective.score_name)
        low_fidelity_by_variant = _group_eligible_cells(comparable_cells, inputs, feature_space, excluded_names)

    objective_values: list[float] = []
    for cells in (*full_cells_by_variant.values(), *low_fidelity_by_variant.values()):
        objective_values.extend(cells[objective.score_name])
    scale = LossScale.from_losses(objective, objective.to_loss(np.array(objective_values)))

    results = []
    for variant_name, cells in full_cells_by_variant.items():
        build_result: Callable[..., VariantResult] = VariantResult
        low_fidelity_cells = low_fidelity_by_variant.get(variant_name)
        if (
            low_fidelity_cells is not None
            and not objective.later_constraints  # Low-fidelity cells may lack their scores.
            and low_fidelity_cells.w.nunique() > 1
            and set(low_fidelity_cells.seed) == set(cells.seed)
        ):
            build_result = partial(LowFidelityVariantResult, low_fidelity_cells=low_fidelity_cells)

        first_cell = cells.iloc[0]
        # A finished study lacks no cell, so a variant that it sampled only at w = 1 is unguided.
        has_zero_p = any(value == 0 for name, value in first_cell.dropna().items() if name.partition(".")[0] == "p")
        is_unguided = inputs.is_finished or has_zero_p or first_cell.get("guidance") == "vanilla"
        later_constraints = tuple(item for item in objective.later_constraints if cells[item.name].notna().all())
        result = build_result(
            variant_name=variant_name,
            cells=cells,
            objective=replace(objective, later_constraints=later_constraints),
            scale=scale,
            min_gain=inputs.min_gain if cells[objective.constraint_name].notna().all() else None,
            is_baseline=is_unguided and set(cells.w) == {1},
            ranking_inputs=inputs,
        )
        results.append(result)
    return results


def _group_eligible_cells(
    cells: pd.DataFrame, inputs: RankingInputs, feature_space: str, excluded_names: Collection[str]
) -> dict[str, pd.DataFrame]:
    """Group the cells of `feature_space` by variant name, without the weights at which the condition is ignored.

    Those are w <= 0, and any w whose condition score is at chance, unless the constraint already makes it infeasible.
    A variant with no eligible w keeps its largest, so that it still appears in the ranking.
    """
    cells = cells[(cells.features == feature_space) & ~cells.setting.isin(excluded_names)]
    is_eligible = cells.w > 0
    if not inputs.constrains_condition_score:
        is_eligible &= compute_above_chance_mask(cells, inputs.above_chance_constraint)

    has_eligible_w = is_eligible.groupby(cells.setting).transform("any")
    is_largest_w = cells.w == cells.groupby("setting").w.transform("max")
    is_selected = is_eligible | (~has_eligible_w & is_largest_w)
    return dict(list(cells[is_selected].groupby("setting", sort=False)))
