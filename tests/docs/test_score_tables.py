"""Runs the examples in docs/guides/score-tables.md."""

from pathlib import Path

from tests.docs.pages import PageRunner
from tests.support import read_verdict


def test_score_tables_guide_ranks_both_tables():
    with PageRunner("docs/guides/score-tables.md") as page:
        page.run_section("Rank by FID and accuracy")
        verdict = read_verdict("ranking")
        assert verdict["best"]["column.model"] == "big"
        assert verdict["best"]["accuracy"] >= 0.96
        assert Path("ranking/report.html").is_file()

        page.run_section("Use your own columns")
        best = read_verdict("rewards")["best"]
        assert (float(best["column.lr"]), best["w"], best["reward"]) == (0.001, 3, 1.2)
