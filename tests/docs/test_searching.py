"""Runs the examples in docs/guides/searching.md."""

import pandas as pd
import pytest

from tests.docs.pages import SMALL_STUDY, PageRunner
from tests.support import get_stored_mtimes, read_results, read_verdict

SMALL_MODEL = [*SMALL_STUDY, "sweep.seeds=1", "score.features=raw"]
OVERRIDES = [*SMALL_MODEL, "score.min_accuracy=0.1"]


@pytest.mark.slow
def test_searching_guide_runs_every_kind_of_search():
    with PageRunner("docs/guides/searching.md", OVERRIDES) as page:
        page.run_section("Search for w")
        assert {1, 5} < set(read_results("reports/base").w)
        checkpoint_mtimes = get_stored_mtimes("reports/base", "checkpoints")

        page.run_section("Choose the objective and the constraints", SMALL_MODEL)
        assert read_verdict("reports/base")["constraint"] is None
        assert get_stored_mtimes("reports/base", "checkpoints") == checkpoint_mtimes

        page.run_section("Search several options together", [*OVERRIDES, "sample.steps=10"])
        initial_row_count = len(pd.read_csv("reports/joint/search.csv"))

        page.run_section("Set a budget", ["sample.budget=150000"])
        assert len(pd.read_csv("reports/joint/search.csv")) > initial_row_count

        page.run_section("Search the EMA length", [*OVERRIDES, "sample.w=2"])
        assert 0.01 <= read_results("reports/ema").ema.item() <= 0.25
        assert sum(name.startswith("averages-") for name in get_stored_mtimes("reports/ema", "checkpoints")) == 1

        page.run_section("Search the training hyperparameters", [*OVERRIDES, "sample.w=2"])
        models = pd.read_csv("reports/tuned/models.csv")
        assert models.p.nunique() == 8
        assert models.p.between(0.05, 0.5).all()
        assert 2 <= read_results("reports/tuned").p.nunique() < 8

        seed_overrides = [*OVERRIDES, "sample.w=2", "sweep.p=0.1", "sweep.seeds={until_decided: 3}"]
        page.run_section("Add seeds until the ranking is decided", seed_overrides)
        assert read_verdict("reports/decided")["until_decided"] == {"most": 3, "stopped": "winner"}

        pass_overrides = [override for override in OVERRIDES if not override.startswith("sample.steps")]
        page.run_section("Compare methods at equal cost", [*pass_overrides, "sample.w=2"])
        steps = read_results("reports/equal-cost").set_index(["pass_budget", "guidance"]).steps
        assert (steps[24, "vanilla"], steps[24, "cfg"]) == (12, 6)
        assert read_verdict("reports/equal-cost")["pass_budget"] == 48
