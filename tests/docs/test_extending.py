"""Runs the examples in docs/guides/extending.md."""

from pathlib import Path

import numpy as np
import pytest

import cfg_core
from tests.docs.pages import PageRunner
from tests.support import SMALL_SETTINGS, TINY_SETTINGS, assert_report_fits, read_results, read_verdict


def check_guidance_rule(page):
    page.run_section("A guidance rule")

    fid = read_results("reports/clipped").groupby(["guidance", "w"]).fid.mean().unstack(0)  # (w, guidance)
    assert len(fid.columns) == 3
    assert np.allclose(fid.loc[1], fid.cfg[1], rtol=1e-3)
    assert fid.loc[2].nunique() == 3


def check_skip_layer_rule_at_two_budgets(page):
    settings = [setting for setting in TINY_SETTINGS if not setting.startswith(("sample.steps", "sample.w"))]
    page.run_section("A rule that calls the network", [*settings, "model.depth=2", "sweep.seeds=1"])

    results = read_results("reports/rules")
    guided_results = results[results.w == 2.5]
    assert guided_results.passes.tolist() == guided_results.pass_budget.tolist()
    fid = guided_results.set_index(["pass_budget", "guidance"]).fid
    assert fid.nunique() == 8

    # At w = 1 the perturbed pass has no weight, and at any other w it must change the samples.
    fid = results[results.pass_budget == 12].set_index(["guidance", "w"]).fid
    assert fid["skip_layer", 1] == pytest.approx(fid["cfg", 1], rel=1e-3)
    assert fid["skip_layer", 2.5] != pytest.approx(fid["skip_layer", 1], rel=1e-2)

    verdict = read_verdict("reports/rules")
    for record, pass_budget in zip((verdict, *verdict["lower_budgets"]), (24, 12), strict=True):
        variants = [record["best"], *record["ties"], *record["others"]]
        assert {variant["guidance"] for variant in variants} == {"cfg", "apg", "cfg_pp", "skip_layer"}
        assert {variant["pass_budget"] for variant in variants} == {pass_budget}
        assert record["confirmed"]
    assert 'id="budgets"' in Path("reports/rules/report.html").read_text()
    assert Path("reports/rules/summary.tex").read_text().count(r"\begin{table*}") == 2
    assert_report_fits("reports/rules/report.html")


def check_metric_as_constraint(page):
    training = ["sweep.p=0.2", "sweep.schedule=linear", "sweep.seeds=1", "train.steps=900", "score.judge_steps=200"]
    sampling = ["sample.w=[0,1,2]", "sample.count=400", "score.confirm=false"]
    page.run_section("A metric", [*training, *sampling])

    results = read_results("reports/waves")
    assert results.frequency_error.is_monotonic_decreasing
    assert results.frequency_error_low[0] > 2 * results.frequency_error_high[2]
    assert results.condition_error.is_monotonic_decreasing
    expected_constraint = {"name": "frequency_error", "direction": "at_most", "limit": 0.1}
    assert read_verdict("reports/waves")["constraint"] == expected_constraint
    assert_report_fits("reports/waves/report.html")

    samples = np.load("generated.npz")["x"]
    assert samples.dtype == np.float32
    assert samples.shape[1:] == (2, 48)
    assert np.allclose(samples.mean((0, 2)), [0, 5], atol=0.3)
    # Zero-padding to ten times the length gives a frequency resolution of 0.1.
    peak_frequencies = np.abs(np.fft.rfft(samples[:, 0], 480)).argmax(1) / 10
    assert abs(np.median(peak_frequencies) - 3.5) < 0.5


@pytest.mark.slow
def test_extending_guide_runs_every_kind_of_component():
    with PageRunner("docs/guides/extending.md", TINY_SETTINGS) as page:
        check_guidance_rule(page)
        check_skip_layer_rule_at_two_budgets(page)
        check_metric_as_constraint(page)

        page.run_section("A network", [*SMALL_SETTINGS, "sweep.seeds=1"])
        assert "Conv2d(10, 32" in str(cfg_core.load("reports/my-net"))

        page.run_section("A codec")
        assert "through the codec" in Path("reports/latent/report.html").read_text()
        assert Path("sevens.png").is_file()

        page.run_section("A judge", [])
        results = read_results("reports/clipped")
        assert set(results.dimensions) == {64}
        assert results[results.w == 0].accuracy.max() < 0.25 < results[results.w == 2].accuracy.min()
