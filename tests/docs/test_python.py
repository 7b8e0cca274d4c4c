"""Runs the examples in docs/guides/python.md."""

from pathlib import Path

import pytest
import torch

from tests.docs.pages import SMALL_STUDY, PageRunner
from tests.support import get_stored_mtimes, read_verdict


@pytest.mark.slow
def test_python_guide_runs_presets_and_objects_in_memory():
    with PageRunner("docs/guides/python.md", ["sample.count=600", "sample.steps=4", "score.judge_steps=150"]) as page:
        page.run_section("Run a study", [*SMALL_STUDY, "sweep.seeds=1", "sample.w=[1,2]", "score.min_accuracy=0.1"])
        assert page.variables["mean_scores"].index.tolist() == [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2)]
        assert page.variables["best_w"] == read_verdict("reports/digits")["best"]["w"]
        assert Path("trade-off.html").is_file()

        page.run_section("Sample a model directly")
        assert page.variables["images"].shape == (3, 1, 8, 8)
        assert page.variables["images"].dtype == torch.uint8

        page.run_section("Use data and models in memory")
        results = page.variables["results"]
        assert set(results.table.guidance) == {"cfg", "clipped"}
        assert results.verdict["best"]["accuracy"] >= 0.95
        assert page.variables["samples"].shape == (3, 2)
        cell_mtimes = get_stored_mtimes("reports/in-memory", "cells")

        page.run_section("Resume a study of objects in memory")
        assert set(page.variables["results"].table.solver) == {"midpoint", "euler"}
        assert get_stored_mtimes("reports/in-memory", "cells").items() > cell_mtimes.items()
