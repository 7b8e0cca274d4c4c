"""Runs the examples in docs/guides/training.md."""

import pytest

import cfg_core
from tests.docs.pages import ONE_MODEL, SMALL_EVALUATION, SMALL_STUDY, PageRunner
from tests.support import get_stored_mtimes, read_results

EVALUATION = [*SMALL_EVALUATION, "sample.w=[1,2]", "score.min_accuracy=0", "score.confirm=false"]


@pytest.mark.slow
def test_training_guide_compares_and_continues_models():
    with PageRunner("docs/guides/training.md", [*SMALL_STUDY, *EVALUATION, "sweep.seeds=1"]) as page:
        page.run_section("Choose the network and the hyperparameters", [*EVALUATION, *ONE_MODEL, "train.steps=5"])
        (checkpoint,) = set(read_results("reports/unet").checkpoint)
        assert "UNet" in str(cfg_core.load(f"reports/unet/{checkpoint}"))

        page.run_section("Compare hyperparameters")
        results = read_results("reports/hyperparameters")
        assert results[results.w == 2].fid.nunique() == 4

        page.run_section("Continue from trained weights", [*SMALL_STUDY, *EVALUATION, *ONE_MODEL])
        assert read_results("reports/longer").fid.min() < read_results("reports/short").fid.min()
        assert len(read_results("reports/comparison")) == 4

        page.run_section("Fine-tune on new data", [*EVALUATION, "train.steps=20"])
        assert len(get_stored_mtimes("reports/inverted", "init")) == 1
        assert cfg_core.open("reports/inverted").sample(range(10)).float().mean() > 128

        page.run_section("Make a study smaller", [])
        results = read_results("reports/quick")
        assert (results.checkpoint.nunique(), len(results)) == (1, 3)
