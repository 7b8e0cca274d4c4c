"""Runs the examples in docs/tutorial.md."""

from pathlib import Path

import pytest

from tests.docs.pages import SMALL_STUDY, PageRunner
from tests.support import get_stored_mtimes, read_results, read_verdict


@pytest.mark.slow
def test_tutorial_ranks_samples_and_extends_the_digits_study():
    overrides = [*SMALL_STUDY, "score.min_accuracy=0.5"]
    with PageRunner("docs/tutorial.md", overrides) as page:
        page.run_section("Run the study")
        results = read_results("reports/digits")
        assert (results.checkpoint.nunique(), len(results)) == (12, 96)
        assert read_verdict("reports/digits")["confirmed"]
        checkpoint_mtimes = get_stored_mtimes("reports/digits", "checkpoints")
        cell_mtimes = get_stored_mtimes("reports/digits", "cells")

        page.run_section("Generate samples")
        assert Path("sevens.png").read_bytes() != Path("sevens-w5.png").read_bytes()

        page.run_section("Change the study")
        assert len(read_results("reports/digits").groupby(["p", "schedule", "guidance"])) == 8
        assert get_stored_mtimes("reports/digits", "checkpoints") == checkpoint_mtimes
        assert get_stored_mtimes("reports/digits", "cells").items() > cell_mtimes.items()

        results = read_results("reports/my-study")
        assert set(results.p) == {0.05, 0.5}
        assert {1, 5} < set(results.w)
