"""Runs the examples in docs/guides/conditions.md."""

from pathlib import Path

import pytest
import torch

import cfg_core
from tests.docs.pages import SMALL_STUDY, PageRunner
from tests.support import get_stored_mtimes, read_results, read_verdict


@pytest.mark.slow
def test_conditions_guide_recommends_one_weight_per_condition():
    with PageRunner("docs/guides/conditions.md", [*SMALL_STUDY, "sweep.seeds=1", "train.steps=200"]) as page:
        page.run_section("Train a model with two conditions")
        assert len(read_results("reports/upscale").groupby(["w", "w.label"])) == 12
        checkpoint_mtimes = get_stored_mtimes("reports/upscale", "checkpoints")

        page.run_section("Read the results")
        limits = {entry["name"]: entry["limit"] for entry in read_verdict("reports/upscale")["constraints"]}
        assert limits == {"accuracy.label": 0.9, "reconstruction_error": 0.25}
        assert get_stored_mtimes("reports/upscale", "checkpoints") == checkpoint_mtimes

        page.run_section("Generate samples")
        assert page.variables["samples"].shape == (3, 1, 8, 8)
        assert page.variables["strongly_guided_samples"].dtype == torch.uint8
        assert Path("upscaled.png").is_file()

        page.run_section("Use your own model", ["score.judge_steps=200", "sample.steps=4"])
        cells = read_results("reports/quadrants").set_index(["w", "w.height"])
        assert cells.accuracy[2, 1] > cells.accuracy[1, 1] + 0.02
        assert cells["accuracy.height"][1, 2] > cells["accuracy.height"][1, 1] + 0.02
        assert read_verdict("reports/quadrants")["confirmed"]
        samples = cfg_core.open("reports/quadrants").sample({"side": [0, 1], "height": 1}, w=5)
        assert samples.sign().tolist() == [[-1, 1], [1, 1]]
