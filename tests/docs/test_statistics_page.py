"""Tests of the worked example in docs/explanation/statistics.md, against the product and the page's own formulas."""

import math
import re

import numpy as np
import pandas as pd
import pytest

from cfg_core.analysis.grid_error import estimate_interpolation_errors
from cfg_core.analysis.recommendation import recommend_weight
from cfg_core.analysis.tie_break import estimate_tie_break
from cfg_core.analysis.verdict import compute_verdict
from tests.analysis.factories import FEATURE_SPACE, build_fid_inputs
from tests.support import REPOSITORY_ROOT

PAGE = (REPOSITORY_ROOT / "docs/explanation/statistics.md").read_text("utf-8")
EXAMPLE = PAGE.partition("## Worked example")[2].partition("\n## ")[0]


def parse_table(markdown):
    """Return the rows of a Markdown table as lists of cells, starting with the header."""
    header, _, *lines = markdown.splitlines()
    return [line.strip("| ").split(" | ") for line in (header, *lines)]


SCORE_TABLE, OPTIMUM_TABLE, TEST_TABLE = map(parse_table, re.findall(r"(?:^\|.*\n)+", EXAMPLE, re.MULTILINE))


@pytest.fixture(scope="module")
def inputs():
    header, *rows = SCORE_TABLE
    cells = []
    for model, seed, *entries in rows:
        for w, entry in zip(header[2:], entries, strict=True):
            fid, accuracy = map(float, entry.split(","))
            cells.append({"model": model, "seed": int(seed), "w": float(w), "fid": fid, "accuracy": accuracy})
    return build_fid_inputs(pd.DataFrame(cells).assign(count=1000, features=FEATURE_SPACE, purpose="result"), 0.95)


@pytest.fixture(scope="module")
def results(inputs):
    return compute_verdict(inputs).variant_results


def test_tables_equal_the_ranking(results):
    for result, row in zip(results, OPTIMUM_TABLE[1:], strict=True):
        optima = [*result.curves.find_optimal_losses(0.95), result.optimal_loss]
        errors = estimate_interpolation_errors(result)
        formatted_optima = [f"{optimum:.3f}" for optimum in optima]
        assert row == [result.variant_name, *formatted_optima, f"{errors[1.5]:.4f}", f"{errors[2]:.4f}"]

    for result, row in zip(results[1:], TEST_TABLE[1:], strict=True):
        numbers = [f"{number:.4f}" for number in (result.gap, result.interpolation_margin, result.margin)]
        assert row == [result.variant_name, *numbers, result.outcome]


def test_formulas_on_the_printed_numbers_give_the_margins(results):
    numbers = np.array([row[1:] for row in OPTIMUM_TABLE[1:]], float)
    y = np.log(numbers[:, :3])
    residuals = y - y.mean(1, keepdims=True) - y.mean(0) + y.mean()
    deviation = math.sqrt(np.square(residuals).sum() / 4)
    quantile = results[1].noise.quantile
    noise_margin = quantile * deviation * math.sqrt(2 / 3)
    interpolation_margins = np.abs(numbers[1:, 4:] - numbers[0, 4:]).max(1)

    expected_margins = [result.margin for result in results[1:]]
    assert np.hypot(noise_margin, interpolation_margins) == pytest.approx(expected_margins, abs=2e-4)
    assert rf"{quantile:.3f} \times {deviation:.4f} \times \sqrt{{2 / 3}} = {results[1].noise_margin:.4f}" in EXAMPLE


def test_text_quotes_the_tie_the_forecast_and_the_recommended_weight(inputs, results):
    best, tie, _ = results
    w = np.array([recommend_weight(inputs, best).safe_w])
    point = best.curves.resample(w)
    expected_numbers = [
        f"{math.expm1(tie.gap):.1%}",
        f"−{-math.expm1(tie.gap - tie.margin):.1%}",
        f"{math.expm1(tie.gap + tie.margin):.1%}",
        f"{estimate_tie_break(results, inputs).seed_count} seeds",
        f"w = {w[0]:g},",
        f"A = {point.gain.mean():.4f}",
        f"s = {best.estimate_gain_deviation(w)[0]:.4f}",
        f"FID of {point.loss.mean():.2f}",
    ]
    for number in expected_numbers:
        assert number in EXAMPLE
