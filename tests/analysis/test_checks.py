"""Tests of the diagnostic checks of a verdict."""

import numpy as np
import pytest

from cfg_core.analysis.chance import EvaluatorScores
from tests.analysis.factories import (
    WEIGHTS,
    build_parabola_cells,
    compute_fid_verdict,
    concatenate_cells,
    get_check_ids,
)


def test_valid_study_triggers_no_check():
    cells = concatenate_cells(
        build_parabola_cells({0.1: 5, 0.5: 9}, count=1000, dimensions=64, copied=0.01),
        build_parabola_cells({0.1: 5.2}, weights=[2], purpose="doubled steps"),
        build_parabola_cells({0.1: 50, 0.5: 90}, features="dinov2"),
    )
    evaluator_scores = EvaluatorScores(accuracy=0.9, held_out_counts=[50] * 10)
    assert compute_fid_verdict(cells, min_accuracy=0.85, evaluator_scores=evaluator_scores).diagnostic_warnings == []


VALID_CELLS = build_parabola_cells({0.1: 5})


@pytest.mark.parametrize(
    ("check_id", "tables", "options"),
    [
        ("edge", [build_parabola_cells({0.1: 5}, best_w=4)], {}),
        ("edge", [build_parabola_cells({0.1: 5}, best_w=0, weights=WEIGHTS[1:])], {}),
        ("unsampled_classes", [VALID_CELLS], {"unsampled_classes": ["c"], "class_counts": [900, 900, 1]}),
        ("low_accuracy", [VALID_CELLS.assign(accuracy=VALID_CELLS.w / 3)], {}),
        ("incomplete", [VALID_CELLS, build_parabola_cells({0.5: np.nan})], {}),
        ("incomplete", [VALID_CELLS.drop(index=0)], {}),
        ("spaces_disagree", [VALID_CELLS, build_parabola_cells({0.1: 5}, best_w=2.5, features="dinov2")], {}),
        (
            "spaces_disagree",
            [build_parabola_cells({0.1: 5, 0.5: 9}), build_parabola_cells({0.1: 9, 0.5: 5}, features="dinov2")],
            {},
        ),
        ("small_count", [VALID_CELLS.assign(count=10, dimensions=2048)], {}),
        ("weak_judge", [VALID_CELLS], {"evaluator_scores": EvaluatorScores(accuracy=0.6, held_out_counts=[50] * 10)}),
        (
            "weak_judge",
            [VALID_CELLS],
            {"evaluator_scores": EvaluatorScores(later_scores={"bold": EvaluatorScores(0.6, [50] * 10)})},
        ),
        ("copying", [VALID_CELLS.assign(copied=0.4)], {}),
        ("blocked", [VALID_CELLS.assign(blocked=0.02)], {}),
        ("few_steps", [VALID_CELLS, build_parabola_cells({0.1: 1}, weights=[2], purpose="doubled steps")], {}),
    ],
)
def test_fault_triggers_only_its_check(check_id, tables, options):
    assert set(get_check_ids(compute_fid_verdict(concatenate_cells(*tables), **options))) == {check_id}


@pytest.mark.parametrize(("best_w", "expected_direction"), [(4, "larger w"), (0, "smaller w")])
def test_edge_check_names_direction_of_improvement(best_w, expected_direction):
    (check,) = compute_fid_verdict(
        build_parabola_cells({0.1: 5}, best_w=best_w, weights=WEIGHTS[1:])
    ).diagnostic_warnings
    assert expected_direction in check["message"]
