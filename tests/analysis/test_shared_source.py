"""Tests of the verdict on models that continue source models, whose seeds may not be independent."""

import numpy as np
import pandas as pd
import pytest

from cfg_core.analysis.variant_result import Outcome
from tests.analysis.factories import (
    build_parabola_cells,
    build_single_weight_cells,
    compute_fid_verdict,
    concatenate_cells,
    get_outcomes,
)


def test_paired_sources_give_verdict_of_independent_seeds():
    cells = build_parabola_cells({0.1: 10, 0.2: 20})
    assert compute_fid_verdict(cells.assign(source_seed=cells.seed)).to_json() == compute_fid_verdict(cells).to_json()


def test_seeds_with_shared_source_count_as_one():
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 10, 0.2: 20}, source_seed=0))
    record = verdict.to_json()

    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.2": Outcome.UNTESTED}
    assert (record["seeds"], record["best"]["seeds"], record["seeds_needed"]) == (1, 1, None)
    assert record["best"]["fid_low"] is None  # The cells have no intervals, and their spread over seeds gives none.
    assert "train.init" in record["summary"]


def test_shared_source_widens_safety_margin_of_recommended_weight():
    cells = build_parabola_cells({0.1: 10}, count=1000)
    independent = compute_fid_verdict(cells, min_accuracy=0.91)
    shared = compute_fid_verdict(cells.assign(source_seed=0), min_accuracy=0.91)

    assert shared.best.gain_standard_errors == pytest.approx(np.sqrt(3) * independent.best.gain_standard_errors)
    assert shared.best_recommendation.safe_w > independent.best_recommendation.safe_w


def test_shared_source_is_paired_with_its_seed_in_a_comparison():
    independent_fids = {0.1: [10, 12, 14], 0.2: [10.6, 12.4, 14.9]}
    independent_cells = build_single_weight_cells(independent_fids)
    continued_fids = [12.5, 13, 13.5]
    continued_cells = build_single_weight_cells({0.3: continued_fids}).assign(source_seed=pd.array([1] * 3, "Int64"))
    mean_cell = build_single_weight_cells({0.3: [np.exp(np.log(continued_fids).mean())]}).assign(seed=1)

    def get_gap_and_margin(cells):
        results = compute_fid_verdict(concatenate_cells(independent_cells, cells)).variant_results
        result = next(result for result in results if result.variant_name == "p=0.3")
        return result.gap, result.margin

    assert get_gap_and_margin(continued_cells) == pytest.approx(get_gap_and_margin(mean_cell))
