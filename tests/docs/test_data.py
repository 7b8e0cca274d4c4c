"""Runs the examples in docs/guides/data.md."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cfg_core
from tests.docs.pages import ONE_MODEL, SMALL_STUDY, PageRunner
from tests.support import read_results, read_verdict


@pytest.mark.slow
def test_data_guide_trains_on_every_kind_of_data(clip_directory):
    overrides = [*SMALL_STUDY, *ONE_MODEL, "sample.w=[1,2]"]
    with PageRunner("docs/guides/data.md", overrides) as page:
        plan_output, *_ = page.run_section("Images")
        assert "even" in plan_output
        assert len(list(Path("generated").glob("odd/*.png"))) == 100

        page.run_section("Arrays")
        series = np.load("generated.npz")
        assert series["x"].shape[1:] == (2, 32)
        assert set(series["y"]) == {"0", "1", "2"}

        page.run_section("Tables")
        wines = pd.read_csv("wine.csv")
        generated_wines = pd.read_csv("generated.csv")
        assert set(generated_wines) == set(wines)
        assert generated_wines.proline.mean() == pytest.approx(wines.proline.mean(), rel=0.3)

        page.run_section("Continuous conditions")
        assert read_verdict("reports/flavanoids")["constraint"]["name"] == "condition_error"
        mean_phenols = pd.read_csv("conditioned.csv").groupby("flavanoids").total_phenols.mean()
        assert mean_phenols[3] > mean_phenols[1]  # The two are correlated in the real data.

        page.run_section("Captions", [*overrides, f"data.text_encoder={clip_directory}"])
        assert read_results("reports/captions").accuracy.notna().all()
        assert cfg_core.open("reports/captions").sample(["a handwritten 3"]).shape == (1, 1, 8, 8)
        assert Path("threes.png").is_file()
