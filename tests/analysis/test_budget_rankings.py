"""Tests of the separate ranking of each budget of forward passes."""

from itertools import product

import pandas as pd
import pytest

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.verdict import compute_verdict
from cfg_core.reporting.report.budgets import build_budget_figure

FID_BY_VARIANT = {("cfg", 12): 20, ("apg", 12): 10, ("cfg", 48): 4, ("apg", 48): 8}


@pytest.fixture
def cells():
    rows = []
    for (guidance, pass_budget), seed, w in product(FID_BY_VARIANT, range(3), (1, 2, 3, 4)):
        fid = FID_BY_VARIANT[guidance, pass_budget] * (1 + (w - 2) ** 2 / 10) * (1 + seed / 1000)
        variant = {"guidance": guidance, "solver": "euler", "steps": pass_budget // 2, "pass_budget": pass_budget}
        rows.append(variant | {"seed": seed, "w": w, "fid": fid, "passes": pass_budget})
    return pd.DataFrame(rows).assign(features="raw", purpose="result", count=1000)


def test_each_budget_is_ranked_separately(cells):
    record = compute_verdict(RankingInputs(cells, ConstrainedObjective())).to_json()

    (lower_record,) = record["lower_budgets"]
    for budget_record, pass_budget, guidance in ((record, 48, "cfg"), (lower_record, 12, "apg")):
        assert budget_record["pass_budget"] == pass_budget
        assert budget_record["best"]["guidance"] == guidance
        assert [other["pass_budget"] for other in budget_record["others"]] == [pass_budget]


def test_variant_without_budget_enters_every_ranking(cells):
    other_cells = cells.query("guidance == 'cfg' and pass_budget == 48").assign(guidance="other", pass_budget=None)
    verdict = compute_verdict(RankingInputs(pd.concat([cells, other_cells], ignore_index=True), ConstrainedObjective()))
    assert [len(budget_verdict.variant_results) for budget_verdict in verdict.budget_verdicts] == [3, 3]


def test_objective_on_forward_passes_ranks_budgets_together(cells):
    verdict = compute_verdict(RankingInputs(cells, ConstrainedObjective("passes", False, "fid", True, 11)))
    best = verdict.to_json()["best"]
    assert (best["guidance"], best["pass_budget"], len(verdict.variant_results)) == ("apg", 12, 4)


def test_variant_over_its_budget_is_reported(cells):
    def list_messages():
        warnings = compute_verdict(RankingInputs(cells, ConstrainedObjective())).diagnostic_warnings
        return [warning["message"] for warning in warnings if warning["check"] == "over_budget"]

    assert not list_messages()
    cells.loc[(cells.guidance == "apg") & (cells.pass_budget == 12), "passes"] = 15
    (message,) = list_messages()
    assert "apg" in message
    assert "15" in message


def test_figure_has_one_curve_for_each_method(cells):
    figure = build_budget_figure(compute_verdict(RankingInputs(cells, ConstrainedObjective())))

    assert [trace.name for trace in figure.data] == ["cfg", "apg"]
    for trace in figure.data:
        assert trace.x == (12, 48)
        assert trace.y == pytest.approx([FID_BY_VARIANT[trace.name, 12], FID_BY_VARIANT[trace.name, 48]], rel=0.02)
    assert (
        build_budget_figure(compute_verdict(RankingInputs(cells[cells.passes == 12], ConstrainedObjective()))) is None
    )
