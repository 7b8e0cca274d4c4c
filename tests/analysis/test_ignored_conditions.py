"""Tests of ruling out variants that ignore a condition after the first."""

import numpy as np
import pytest

from cfg_core.analysis.chance import EvaluatorScores
from cfg_core.analysis.variant_result import Outcome
from tests.analysis.factories import build_parabola_cells, compute_fid_verdict, get_outcomes

CLASS_CASE = (EvaluatorScores(accuracy=0.99, held_out_counts=[200, 200]), "accuracy.style", 0.51, 0.95)
VECTOR_CASE = (
    EvaluatorScores(error=0.1, guessing_error=0.8, held_out_counts=[400]),
    "condition_error.style",
    0.79,
    0.2,
)

pytestmark = pytest.mark.parametrize(
    ("scores", "score_name", "chance_score", "good_score"), [CLASS_CASE, VECTOR_CASE], ids=["class", "vector"]
)


def rank_with_later_condition(scores, score_name, values_by_p, **columns):
    cells = build_parabola_cells({0.1: 5, 0.2: 9}, count=1000, **columns)
    cells[score_name] = cells.p.map(values_by_p)
    return compute_fid_verdict(cells, evaluator_scores=EvaluatorScores(later_scores={"style": scores}))


def test_variant_that_ignores_later_condition_cannot_win(scores, score_name, chance_score, good_score):
    verdict = rank_with_later_condition(scores, score_name, {0.1: chance_score, 0.2: good_score})
    assert get_outcomes(verdict) == {"p=0.2": Outcome.BEST, "p=0.1": Outcome.UNCONDITIONAL}


def test_later_condition_that_all_variants_ignore_is_named(scores, score_name, chance_score, good_score):
    verdict = rank_with_later_condition(scores, score_name, {0.1: chance_score, 0.2: chance_score})
    assert verdict.to_json()["best"] is None
    assert "data.conditions: style" in verdict.invalid_reason
    assert str(chance_score) in verdict.invalid_reason


def test_later_condition_with_zero_weight_is_not_checked(scores, score_name, chance_score, good_score):
    columns = {"w.style": lambda cells: np.where(cells.p == 0.1, 0, 1)}
    verdict = rank_with_later_condition(scores, score_name, {0.1: chance_score, 0.2: good_score}, **columns)
    assert verdict.to_json()["best"]["p"] == 0.1
