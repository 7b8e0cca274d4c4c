"""The choice of a student's w, and the test of whether the student is non-inferior to its teacher.

The student's w is chosen on the study's noise. The test then uses R repeats: sets of fresh noise, from each of which
both the teacher and the student are sampled. It is a paired one-sided t-test over those repeats, so it applies to any
score. Repeats are added in up to three stages while the answer is open.
docs/explanation/distillation.md gives the formulas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cfg_core.analysis.constrained_optimum import ConstrainedOptimum
from cfg_core.analysis.interpolation import Curves, interpolate_curves
from cfg_core.analysis.variant_result import VariantResult

# The bound is the upper end of a two-sided 95% interval. That leaves room, below an error rate of 5%, for the error in
# the estimated exchange rates.
_ERROR_RATE = 0.025
# The teacher's recommended w satisfies the constraint with a margin of at most this many standard deviations.
_MAX_SAFETY_DEVIATIONS = 1.645 * math.sqrt(2)
# An exchange rate is estimated on the flatter side of a noisy curve, so the true one can be higher by this fraction.
_EXCHANGE_RATE_MARGIN = 0.5
_STAGE_DIVISORS = (4, 2, 1)
_MIN_REPEAT_COUNT = 2
_MIN_RECALL = 1e-3  # Keeps the logarithm of a recall of 0 finite.


def get_stage_repeat_counts(max_repeat_count: int) -> list[int]:
    """Return the repeat count at each analysis: a quarter, half and all of `max_repeat_count`, without duplicates."""
    return sorted({max(_MIN_REPEAT_COUNT, math.ceil(max_repeat_count / divisor)) for divisor in _STAGE_DIVISORS})


class StudentOutcome(StrEnum):
    """The outcome of a student's test. The values are stored in verdict.json."""

    NON_INFERIOR = "non-inferior"
    UNDECIDED = "undecided"  # Each gap is within the tolerance, but an upper bound is not.
    WORSE = "worse"  # The gap in the objective exceeds the tolerance.
    LESS_DIVERSE = "loses diversity"  # The loss of recall exceeds the tolerance.
    INFEASIBLE = "misses the constraint"
    COPYING = "copies its training data"
    DIVERGED = "diverged"


@dataclass(frozen=True)
class Gap:
    """How much worse a student is than its teacher, on a logarithmic or otherwise relative scale.

    Attributes:
        differences: The gap in each repeat, (R,).
        tolerance: The largest gap that is too small to matter.
        test_count: The number of tests among which the error rate is divided: the students times the stages.
    """

    differences: np.ndarray
    tolerance: float
    test_count: int

    @property
    def mean(self) -> float:
        """The estimate of the gap."""
        return float(self.differences.mean())

    def compute_upper_bound(self, repeat_count: int | None = None) -> float:
        """Return mean + t(1 − 0.025 / `test_count`, R − 1) · s / √R. R is `repeat_count` or the actual count."""
        repeat_count = repeat_count or len(self.differences)
        quantile = special.stdtrit(repeat_count - 1, 1 - _ERROR_RATE / self.test_count)
        return self.mean + float(quantile * self.differences.std(ddof=1)) / math.sqrt(repeat_count)

    @property
    def is_clearly_beyond_tolerance(self) -> bool:
        """Whether `mean` exceeds `tolerance` by more than one standard error, so that more repeats are futile."""
        return self.mean - float(self.differences.std(ddof=1)) / math.sqrt(len(self.differences)) > self.tolerance

    def is_within_tolerance(self, repeat_count: int | None = None) -> bool:
        """Return True if `compute_upper_bound(repeat_count)` is at most `tolerance`."""
        return self.compute_upper_bound(repeat_count) <= self.tolerance


@dataclass(frozen=True)
class Comparison:
    """The result of one student's test.

    Attributes:
        outcome: The conclusion.
        objective_gap: The gap in the objective, on the ranking's scale, or None if the student diverged.
        recall_gap: The logarithm of the teacher's recall over the student's, or None if there is no recall.
        is_feasible: Whether the student's mean score on the repeats satisfies the constraint.
    """

    outcome: StudentOutcome
    objective_gap: Gap | None = None
    recall_gap: Gap | None = None
    is_feasible: bool = False

    @property
    def gaps(self) -> list[Gap]:
        """Those of `objective_gap` and `recall_gap` that were measured."""
        return [gap for gap in (self.objective_gap, self.recall_gap) if gap]

    def find_deciding_repeat_count(self, max_count: int) -> int | None:
        """Return the lowest count up to `max_count` at which the observed gaps would be within the tolerance."""
        for repeat_count in range(_MIN_REPEAT_COUNT, max_count + 1):
            if all(gap.is_within_tolerance(repeat_count) for gap in self.gaps):
                return repeat_count
        return None


def needs_more_repeats(comparisons: Sequence[Comparison]) -> bool:
    """Return True if a student that is cheaper than every non-inferior one could still pass with more repeats.

    `comparisons` must be in ascending order of the students' steps.
    """
    for comparison in comparisons:
        if comparison.outcome is StudentOutcome.NON_INFERIOR:
            return False
        is_ruled_out = comparison.outcome in (StudentOutcome.COPYING, StudentOutcome.DIVERGED)
        if not is_ruled_out and not any(gap.is_clearly_beyond_tolerance for gap in comparison.gaps):
            return True
    return False


class ConstraintTarget(NamedTuple):
    """What one constraint requires of a student.

    Attributes:
        required_gain: The constrained score that a student must reach on the study's noise, or None without a limit.
        exchange_rate: The transformed loss that one unit of that score costs on the teacher's curve. It is the slope of
            the constrained optimum just below the teacher's w, and so is 0 if the constraint does not determine w.
    """

    required_gain: float | None
    exchange_rate: float

    @classmethod
    def from_teacher(cls, result: VariantResult, w: float, study_gain: float, repeat_gain: float) -> "ConstraintTarget":
        """Compute the target of one of the teacher's `constraint_results`.

        The required gain is `study_gain`, whose sampling error a student shares. It is raised if the teacher is within
        one standard deviation of the limit, and lowered to that margin if the constraint does not determine w.

        Args:
            result: The teacher's variant, with this constraint as its first.
            w: The teacher's recommended weight.
            study_gain: The distilled seed's constrained score at `w`, on the study's noise.
            repeat_gain: Its mean over the repeats.
        """
        if result.min_gain is None:
            return cls(None, 0.0)
        weights = np.array([w])
        deviation = float(np.nan_to_num(result.estimate_gain_deviation(weights)[0]))
        curves = replace(result.curves, later_curves=(), later_min_gains=()).average_seeds()
        level = min(curves.resample(weights).gain[0, 0], result.min_gain + _MAX_SAFETY_DEVIATIONS * deviation)
        strict_loss = result.scale.transform(curves.find_optimal_losses(level)[0])
        relaxed_loss = result.scale.transform(curves.find_optimal_losses(level - deviation)[0])
        exchange_rate = float(strict_loss - relaxed_loss) / deviation if deviation else 0.0

        shortfall = result.min_gain + deviation - repeat_gain
        return cls(study_gain + (max(0.0, shortfall) if exchange_rate else shortfall), exchange_rate)


def _stack_gains(curves: Curves) -> np.ndarray:
    """Return the gain of each constraint, (constraints, S), of `curves` that have one w."""
    return np.concatenate([item.gain for item in (curves, *curves.later_curves)])


def _find_optimum(curves: Curves, min_gains: Sequence[float | None]) -> ConstrainedOptimum:
    """Minimize the loss of `curves` subject to `min_gains`, which has an entry for each constraint."""
    min_gain, *later_min_gains = min_gains
    return replace(curves, later_min_gains=tuple(gain or 0.0 for gain in later_min_gains)).find_optimum(min_gain)


def adapt_scale(result: VariantResult, repeats: pd.DataFrame) -> VariantResult:
    """Return `result`, on the linear scale if a loss in `repeats` reaches or crosses zero, as an estimated KID can."""
    losses = result.objective.to_loss(repeats[result.objective.score_name].to_numpy(float))
    if (result.scale.sign * losses <= 0).any():
        return replace(result, scale=replace(result.scale, sign=0))
    return result


@dataclass
class Teacher:
    """The results of the model that is distilled.

    Attributes:
        result: The teacher's variant in the ranking, with all of its seeds.
        w: The w that the verdict recommends.
        cells: The cells of the distilled seed on the study's noise, with a row for each w.
        repeats: Its cells at `w`, with a row for each repeat.
        tolerance: The relative difference that is too small to matter.
        copying_cutoff: The highest `copied` score that a student may have.
    """

    result: VariantResult
    w: float
    cells: pd.DataFrame
    repeats: pd.DataFrame
    tolerance: float
    copying_cutoff: float = math.inf

    @cached_property
    def targets(self) -> list[ConstraintTarget]:
        """What each constraint requires of a student, in the order of the objective's constraints."""
        study_gains = _stack_gains(self.build_curves(self.cells).resample(np.array([self.w])))[:, 0]
        repeat_gains = _stack_gains(self._to_repeat_scores(self.repeats)).mean(1)
        return [
            ConstraintTarget.from_teacher(result, self.w, study_gain, repeat_gain)
            for result, study_gain, repeat_gain in zip(
                self.result.constraint_results, study_gains, repeat_gains, strict=True
            )
        ]

    def build_curves(self, cells: pd.DataFrame) -> Curves:
        """Interpolate the scored `cells` of one model, which has a row for each w."""
        cells = cells.dropna(subset=self.result.objective.score_name)
        return interpolate_curves(Curves.from_cells(cells, self.result.objective, self.result.scale))

    def select_weight(self, cells: pd.DataFrame) -> float | None:
        """Return the w with the best objective within `targets`, from a student's `cells` on the study's noise.

        It has three significant digits unless it is a sampled w. It is None if every cell diverged.
        """
        cells = cells.dropna(subset=self.result.objective.score_name)
        if cells.empty:
            return None
        curves = self.build_curves(cells)
        weights = np.union1d([float(f"{w:.3g}") for w in curves.w], cells.w)
        weights = weights[(weights >= cells.w.min()) & (weights <= cells.w.max())]
        (index,) = _find_optimum(curves.resample(weights), [target.required_gain for target in self.targets]).indices
        return float(weights[index])

    def compare_student(self, cells: pd.DataFrame, repeats: pd.DataFrame, test_count: int) -> Comparison:
        """Test a student for non-inferiority.

        The gap compares the two at the same constrained scores, as the ranking does. For repeat r it is

            T(student's loss) − T(teacher's loss) + Σ exchange_rate · (teacher's gain − student's gain),

        so a student gains nothing from a w that happens to be less strict than the teacher's. A term with a
        positive mean is raised by `_EXCHANGE_RATE_MARGIN` times that mean. The negative terms are scaled down to the
        loss that the student could save at another w, since its own curve may be flatter.

        Args:
            cells: The student's cells on the study's noise, with a row for each w.
            repeats: The student's cells at its w, in the order of the teacher's `repeats`.
            test_count: The number of students times the number of stages.
        """
        result = self.result
        teacher = self._to_repeat_scores(self.repeats)
        student = self._to_repeat_scores(repeats)
        differences = (result.scale.transform(student.loss) - result.scale.transform(teacher.loss))[0]
        if not np.isfinite(differences).all():
            return Comparison(StudentOutcome.DIVERGED)

        surpluses = _stack_gains(student) - _stack_gains(teacher)
        reductions = np.zeros(len(repeats))
        for target, surplus in zip(self.targets, surpluses, strict=True):
            if target.exchange_rate and surplus.mean() > 0:
                reductions += target.exchange_rate * surplus
            elif target.exchange_rate:
                differences -= target.exchange_rate * (surplus + _EXCHANGE_RATE_MARGIN * surplus.mean())
        if reductions.mean() > 0:
            max_reduction = self._compute_max_reduction(cells, float(repeats.w.iloc[0]), surpluses.mean(1))
            differences -= min(1, max_reduction / reductions.mean()) * reductions

        objective_gap = Gap(differences, result.scale.relative_to_gap(self.tolerance), test_count)
        recall_gap = self._compute_recall_gap(repeats, test_count)
        is_feasible = student.is_feasible(result.min_gain)

        if "copied" in repeats and repeats.copied.mean() > self.copying_cutoff:
            outcome = StudentOutcome.COPYING
        elif objective_gap.mean > objective_gap.tolerance:
            outcome = StudentOutcome.WORSE
        elif recall_gap and recall_gap.mean > recall_gap.tolerance:
            outcome = StudentOutcome.LESS_DIVERSE
        elif not is_feasible:
            outcome = StudentOutcome.INFEASIBLE
        elif objective_gap.is_within_tolerance() and (not recall_gap or recall_gap.is_within_tolerance()):
            outcome = StudentOutcome.NON_INFERIOR
        else:
            outcome = StudentOutcome.UNDECIDED
        return Comparison(outcome, objective_gap, recall_gap, is_feasible)

    def _compute_max_reduction(self, cells: pd.DataFrame, w: float, surpluses: np.ndarray) -> float:
        """Return the transformed loss that a student saves if it leaves `w` and lowers its gains by `surpluses`.

        `cells` are the student's, on the study's noise. `surpluses`, (constraints,), are its gains minus the teacher's.
        The result is 0 if `w` is the student's only weight, or already has its lowest loss.
        """
        curves = self.build_curves(cells)
        point = curves.resample(np.array([w]))
        relaxed_gains = _stack_gains(point)[:, 0] - surpluses.clip(0)
        min_gains = [
            gain if target.exchange_rate else target.required_gain
            for target, gain in zip(self.targets, relaxed_gains, strict=True)
        ]
        transform = self.result.scale.transform
        return max(0.0, float(transform(point.loss[0, 0]) - transform(_find_optimum(curves, min_gains).losses[0])))

    def _compute_recall_gap(self, repeats: pd.DataFrame, test_count: int) -> Gap | None:
        """Return the gap in log recall between the teacher and a student's `repeats`, or None without that score."""
        if "recall" not in repeats or repeats.recall.isna().any():
            return None
        teacher_recall = self.repeats.recall.to_numpy(float).clip(_MIN_RECALL)
        student_recall = repeats.recall.to_numpy(float).clip(_MIN_RECALL)
        tolerance = -math.log(max(1 - self.tolerance, _MIN_RECALL))
        return Gap(np.log(teacher_recall / student_recall), tolerance, test_count)

    def _to_repeat_scores(self, repeats: pd.DataFrame) -> Curves:
        """Return the loss and the gain of `repeats`, which have one w, as curves of shape (1, R)."""
        return Curves.from_cells(repeats.assign(seed=range(len(repeats))), self.result.objective, self.result.scale)
