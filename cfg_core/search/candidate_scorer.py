"""Scoring and ranking of a joint search's candidates, each at its optimal guidance weight."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cfg_core.analysis.constrained_optimum import compute_relative_slack
from cfg_core.analysis.curves import get_interval_columns
from cfg_core.analysis.interpolation import Curves, interpolate_curves
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.scale import LossScale
from cfg_core.evaluation.display_names import PROPORTION_METRICS
from cfg_core.evaluation.intervals import Z_95
from cfg_core.search.joint_search import Candidate, JointSearch
from cfg_core.search.plan import Plan
from cfg_core.search.unit_points import Observations
from cfg_core.storage.store import Record

_CONTOUR_GRID_SIZE = 25
_CONTOUR_SMOOTHING = 0.01
_SAFETY_QUANTILE = 1.645  # The one-sided 95% quantile of the normal distribution.


class CandidateScore(NamedTuple):
    """A candidate's constrained optimum over w. All fields are NaN if none of its tasks has scores.

    Attributes:
        w: The optimal guidance weight.
        loss: The loss at `w`, transformed by the search's `LossScale`.
        slack: The margin by which the best constraint value over w satisfies the limit. It is negative if the
            candidate is infeasible, and 0 if there is no constraint.
    """

    w: float = math.nan
    loss: float = math.nan
    slack: float = math.nan


class CandidateScorer:
    """Scores the candidates of `search` from the results in `plan`.

    The objective and the loss scale are fixed at construction, so build a new scorer after more results arrive.
    """

    def __init__(self, plan: Plan, search: JointSearch) -> None:
        self._plan = plan
        self._search = search
        self._objective = plan.constrained_objective

        task_scores = filter(None, map(plan.get_scores, search.tasks))
        objective_values = np.array([scores[self._objective.score_name] for scores in task_scores])
        self._loss_scale = LossScale.from_losses(self._objective, self._objective.to_loss(objective_values))

    def score_candidate(self, candidate: Candidate) -> CandidateScore:
        """Find the constrained optimum of `candidate`, with the same interpolation over w as the verdict.

        The limit of a proportion is tightened by a safety margin, since the recommended w has one too. The slack is
        measured from the limit itself.
        """
        curves = self._build_curves(candidate)
        if curves is None:
            return CandidateScore()

        margin, *later_margins = map(self._compute_safety_margin, self._objective.split_constraints())
        min_gain = self._objective.to_gain(self._objective.effective_limit)
        tightened_curves = curves.relax_later_constraints([-later_margin for later_margin in later_margins])
        optimum = tightened_curves.find_optimum(None if min_gain is None else min_gain + margin)
        return CandidateScore(
            w=curves.w[optimum.indices[0]],
            loss=self._loss_scale.transform(optimum.losses[0]),
            slack=self._compute_slack(candidate, curves, self._get_score_rows(candidate)[-1]),
        )

    def select_finalist_weights(self, candidate: Candidate) -> list[float]:
        """Return the lowest scored weight of `candidate` and, if it has several, its optimal weight to three digits.

        The second is at least the geometric mean of the two lowest weights, since many options have no effect at w = 1.
        """
        weights = [row["w"] for row in self._get_score_rows(candidate)]
        if len(weights) == 1:
            return weights
        w = max(self.score_candidate(candidate).w, math.sqrt(weights[0] * weights[1]))
        return sorted({weights[0], float(np.clip(float(f"{w:.3g}"), weights[0], weights[-1]))})

    def rank_candidates(self, candidates: Sequence[Candidate]) -> list[int]:
        """Return the indices of the `candidates` that have scores, the best first.

        Feasible candidates come first, ordered by loss. Infeasible ones follow, ordered by constraint violation.
        """
        sort_keys = {}
        for index, candidate in enumerate(candidates):
            score = self.score_candidate(candidate)
            if math.isfinite(score.loss):
                sort_keys[index] = (max(0, -score.slack), score.loss)
        return sorted(sort_keys, key=lambda index: sort_keys[index])

    def build_observations(self) -> Observations:
        """Return the points, the losses and the slacks of the candidates at the initial sample count.

        A candidate without scores, such as one that diverged, gets the highest loss and the lowest slack of the others.
        """
        candidates = [candidate for candidate in self._search.candidates if not candidate.predecessor]
        _, losses, slacks = np.array([self.score_candidate(candidate) for candidate in candidates]).T
        return Observations(
            points=np.array([self._search.to_unit_point(candidate.point) for candidate in candidates]),
            losses=np.nan_to_num(losses, nan=np.nanmax(losses)),
            slacks=np.nan_to_num(slacks, nan=np.nanmin(slacks)),
        )

    def build_report_data(self, winner: Candidate) -> Record:
        """Build the data of the report's search figures.

        Returns:
            The `candidates` and `maps` fields of a `SearchEntry`. There is a contour map for each pair of ranges,
            in which the other ranges have the values of `winner`.
        """
        contour_maps = self._build_contour_maps(winner)

        candidate_records = []
        for candidate in self._search.candidates:
            score = self.score_candidate(candidate)
            if math.isfinite(score.loss):
                candidate_records.append(
                    {
                        "point": candidate.point,
                        "count": candidate.sample_count,
                        "meets": bool(score.slack >= 0),
                        "w": _round_for_report(score.w),
                        "objective": _round_for_report(self._to_objective_values(score.loss)),
                    }
                )
        return {"candidates": candidate_records, "maps": contour_maps}

    def _get_score_rows(self, candidate: Candidate) -> list[Record]:
        """Return the scores and the w of each task of `candidate` that has scores. A missing score is NaN."""
        missing_scores = dict.fromkeys([self._objective.constraint_name, *self._objective.required_scores], math.nan)
        rows = []
        for task in candidate.tasks:
            scores = self._plan.get_scores(task)
            if scores:
                rows.append(missing_scores | scores | {"w": task.w, "seed": 0})
        return rows

    def _build_curves(self, candidate: Candidate) -> Curves | None:
        """Interpolate the scores of `candidate` over w. It is None without scores, or if a finalist lacks any.

        A finalist has too few weights for a curve, so its predecessor's curves are shifted to pass through its scores.
        """
        rows = self._get_score_rows(candidate)
        if not rows or (candidate.predecessor and len(rows) < len(candidate.tasks)):
            return None
        knots = Curves.from_cells(pd.DataFrame(rows), self._objective, self._loss_scale)
        initial_curves = candidate.predecessor and self._build_curves(candidate.predecessor)
        if initial_curves and len(knots.w) > 1:
            return initial_curves.shift_to_knots(knots)
        return interpolate_curves(knots)

    def _compute_safety_margin(self, objective: ConstrainedObjective) -> float:
        """Return 1.645 √(p (1 − p) / n) for a limit p on a proportion and the full sample count n, and otherwise 0."""
        limit = objective.effective_limit
        if limit is None or objective.constraint_name not in PROPORTION_METRICS:
            return 0.0
        return _SAFETY_QUANTILE * math.sqrt(max(0, limit * (1 - limit)) / self._plan.evaluation_spec.count)

    def _compute_slack(self, candidate: Candidate, curves: Curves, last_scores: Record) -> float:
        """Return the highest margin over w by which all limits hold, or 0 without a limit.

        The margin includes the noise allowance, and is negative if `candidate` is infeasible. It is in logits for a
        proportion, and relative to the limit for any other of several scores. `curves` are the candidate's interpolated
        scores, and `last_scores` are those of its last scored task, whose confidence interval gives the allowance.
        """
        objectives = self._objective.split_constraints()
        slacks = []
        for objective, constraint_curves in zip(objectives, (curves, *curves.later_curves), strict=True):
            limit = objective.effective_limit
            if limit is None:
                return 0.0
            allowance = _compute_noise_allowance(candidate, objective.constraint_name, last_scores)
            gains = constraint_curves.gain + allowance
            if objective.constraint_name in PROPORTION_METRICS:  # A proportion saturates, and its logit is smoother.
                slacks.append(objective.to_gain(_compute_logit(objective.to_gain(gains)) - _compute_logit(limit)))
            elif len(objectives) > 1:
                slacks.append(compute_relative_slack(gains, objective.to_gain(limit)))
            else:
                slacks.append(gains - objective.to_gain(limit))
        return np.min(slacks, 0).max()

    def _build_contour_maps(self, winner: Candidate) -> list[Record]:
        """Interpolate the objective and the slack on a grid for each pair of ranges, with the others at `winner`.

        Each record has the two range names ("across", "up") and the two grids ("objective", and "excess" for the
        slack). The list is empty if the search has only one range.
        """
        from scipy.interpolate import RBFInterpolator

        range_names = list(self._search.ranges)
        points, *values = self.build_observations()
        interpolate = RBFInterpolator(
            points, np.column_stack(values), smoothing=_CONTOUR_SMOOTHING, kernel="multiquadric", epsilon=2
        )
        axis = np.linspace(0, 1, _CONTOUR_GRID_SIZE)

        contour_maps = []
        for x_index, y_index in combinations(range(len(range_names)), 2):
            grid = np.tile(self._search.to_unit_point(winner.point), (_CONTOUR_GRID_SIZE, _CONTOUR_GRID_SIZE, 1))
            grid[..., x_index], grid[..., y_index] = np.meshgrid(axis, axis)
            losses, slacks = interpolate(grid.reshape(-1, len(range_names))).T
            contour_maps.append(
                {
                    "across": range_names[x_index],
                    "up": range_names[y_index],
                    "objective": _round_for_report(self._to_objective_values(losses.reshape(_CONTOUR_GRID_SIZE, -1))),
                    "excess": _round_for_report(slacks.reshape(_CONTOUR_GRID_SIZE, -1)),
                }
            )
        return contour_maps

    def _to_objective_values(self, transformed_losses: np.ndarray | float) -> np.ndarray | float:
        """Convert losses on the search's `LossScale` back to the objective's units and sign."""
        # `to_loss` only changes the sign, so it is its own inverse.
        return self._objective.to_loss(self._loss_scale.inverse_transform(transformed_losses))


def _compute_logit(proportions: np.ndarray | float) -> np.ndarray:
    """Return the logit of `proportions`, after shrinking them towards 0.5 so that it is finite at 0 and 1."""
    return special.logit(0.99 * np.clip(proportions, 0, 1) + 0.005)


def _compute_noise_allowance(candidate: Candidate, score_name: str, scores: Record) -> float:
    """Return the margin added to a candidate's gain in `score_name`: one standard error, or 0 for a finalist.

    All candidates share their noise, so at the initial sample count they could all be infeasible by chance. The
    standard error comes from the confidence interval in `scores`, and is 0 if there is none.
    """
    low, high = (scores.get(column, 0) for column in get_interval_columns([score_name]))
    return 0 if candidate.predecessor else np.nan_to_num(high - low) / (2 * Z_95)


def _round_for_report(values: np.ndarray | float) -> list[list[float]] | float:
    """Round `values` to four significant digits, and convert them to JSON types."""
    return np.char.mod("%.4g", values).astype(float).tolist()
