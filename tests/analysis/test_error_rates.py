"""Error rates of the ranking in studies with a known best variant. `python -m benchmarks.verdicts` runs many more."""

import math
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest

from benchmarks.simulated import GRIDS, add_custom_scores, add_second_scores, compute_true_accuracy, simulate_study
from benchmarks.verdicts import CUSTOM_OBJECTIVES, TWO_CONSTRAINT_OBJECTIVES, compute_elimination_rates
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking import rank_variants
from tests.analysis.factories import (
    FEATURE_SPACE,
    build_fid_inputs,
    build_single_weight_cells,
    compute_fid_verdict,
    load_twelve_seed_cells,
)

EQUAL_W_SCALES = (1, 1, 1, 1)
UNEQUAL_W_SCALES = (1, 1.06, 1.13, 1.2)


def iter_simulated_studies(study_count, weights, **options):
    generator = np.random.default_rng(0)
    for _ in range(study_count):
        yield simulate_study(generator, weights, **options)


def compute_max_error_rate(trial_count):
    """Return the nominal error rate of 5% plus two binomial standard errors."""
    return 0.05 + 2 * math.sqrt(0.05 * 0.95 / trial_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "w_scales", "limit"),
    [
        pytest.param(GRIDS[4], EQUAL_W_SCALES, compute_true_accuracy(2), id="on knot of 4"),
        pytest.param(GRIDS[8], EQUAL_W_SCALES, compute_true_accuracy(1.75), id="on knot of 8"),
        pytest.param(GRIDS[4], EQUAL_W_SCALES, compute_true_accuracy(3), id="on last knot"),
        pytest.param(GRIDS[4], UNEQUAL_W_SCALES, 0.95, id="between knots of 4"),
        pytest.param(GRIDS[8], UNEQUAL_W_SCALES, 0.975, id="between knots of 8"),
        pytest.param((1, 2, 4), UNEQUAL_W_SCALES, 0.95, id="between knots of 3"),
    ],
)
def test_true_best_is_eliminated_at_most_at_nominal_rate(weights, w_scales, limit):
    studies = iter_simulated_studies(60, weights, w_scales=w_scales)
    elimination_rates = compute_elimination_rates(studies, ConstrainedObjective(limit=float(limit)))
    assert elimination_rates.mean() <= compute_max_error_rate(4 * 60)


@pytest.mark.parametrize("knot_count", [pytest.param(4, marks=pytest.mark.slow), 8])
def test_thirty_percent_worse_variant_is_eliminated_in_majority_of_studies(knot_count):
    studies = iter_simulated_studies(30, GRIDS[knot_count], fid_factors=(1, 1, 1, 1.3), w_scales=UNEQUAL_W_SCALES)
    assert compute_elimination_rates(studies, ConstrainedObjective(limit=0.95))["p=3"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("objective", CUSTOM_OBJECTIVES, ids=lambda objective: objective.score_name)
def test_error_rates_hold_for_custom_objectives(objective):
    studies = iter_simulated_studies(40, GRIDS[4], fid_factors=(1, 1, 1, 1.5), w_scales=(1, 1.1, 1.2, 1))
    elimination_rates = compute_elimination_rates(map(add_custom_scores, studies), objective)
    assert elimination_rates.drop("p=3").mean() <= compute_max_error_rate(3 * 40)
    assert elimination_rates["p=3"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("feasible_range", TWO_CONSTRAINT_OBJECTIVES)
def test_error_rates_hold_for_two_constraints(feasible_range):
    generator = np.random.default_rng(1)
    studies = iter_simulated_studies(40, GRIDS[8], fid_factors=(1, 1, 1, 1.5), w_scales=UNEQUAL_W_SCALES)
    studies = (add_second_scores(generator, cells, UNEQUAL_W_SCALES) for cells in studies)
    elimination_rates = compute_elimination_rates(studies, TWO_CONSTRAINT_OBJECTIVES[feasible_range])
    assert elimination_rates.drop("p=3").mean() <= compute_max_error_rate(3 * 40)
    assert elimination_rates["p=3"] > 0.5


@pytest.mark.slow
def test_three_real_seeds_rarely_eliminate_best_of_twelve():
    # Without interpolation, the best variant is eliminated in half of these studies.
    cells = load_twelve_seed_cells()
    best_name = compute_fid_verdict(cells, min_accuracy=0.965).best.variant_name
    studies = (cells[cells.seed.isin(seeds)] for seeds in list(combinations(range(12), 3))[::4])
    assert compute_elimination_rates(studies, ConstrainedObjective(limit=0.965))[best_name] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean_fid", "lead_in_standard_errors", "min_rate", "max_rate"),
    [(20, 0, 0, 0.1), (20, 4, 0.5, 1), (6.5, 4, 0.5, 1)],
)
def test_sole_winner_rate_matches_size_and_power_of_test(mean_fid, lead_in_standard_errors, min_rate, max_rate):
    # With a mean of 6.5, the best variant has about half the others' FID, which is the boundary between two tiers.
    generator = np.random.default_rng(0)
    sole_winner_count = 0
    for _ in range(100):
        fids = mean_fid + generator.normal(size=(6, 3))
        fids[0] -= lead_in_standard_errors * np.sqrt(2 / 3)
        cells = build_single_weight_cells(dict(enumerate(fids.clip(0.1))))
        best, *competitors = rank_variants(build_fid_inputs(cells), FEATURE_SPACE)
        is_true_best = best.variant_name == "p=0" or not lead_in_standard_errors
        if is_true_best and all(competitor.outcome.is_ruled_out for competitor in competitors):
            sole_winner_count += 1
    assert min_rate <= sole_winner_count / 100 <= max_rate


@pytest.mark.slow
def test_samplers_of_one_model_are_not_counted_as_replicates():
    # The two values of p are equally good, so Hsu's test eliminates each in 5% of the studies.
    generator = np.random.default_rng(0)
    cells = pd.DataFrame(product([0.1, 0.2], range(3), range(6)), columns=["p", "seed", "steps"])
    cells = cells.assign(w=2, features=FEATURE_SPACE, purpose="result")
    elimination_count = 0
    for _ in range(150):
        fids = 10 + generator.normal(size=6).repeat(6) + generator.normal(0, 0.05, 36)
        results = rank_variants(build_fid_inputs(cells.assign(fid=fids)), FEATURE_SPACE)
        remaining_p = {result.cells.p.iloc[0] for result in results if not result.outcome.is_ruled_out}
        if len(remaining_p) == 1:
            elimination_count += 1
    assert elimination_count / 150 < 0.14


@pytest.mark.parametrize("limit", [0.95, pytest.param(0.975, marks=pytest.mark.slow)])
def test_interpolated_weight_satisfies_limit_with_small_excess(limit):
    studies = iter_simulated_studies(40, GRIDS[8], fid_factors=(1,), w_scales=(1,))
    weights = np.array([compute_fid_verdict(cells, limit).best_recommendation.next_w for cells in studies])
    true_accuracies = compute_true_accuracy(weights)
    run_accuracies = np.random.default_rng(0).binomial(1000, true_accuracies, (100, 40)) / 1000
    assert (run_accuracies >= limit).mean() > 0.9
    assert np.median(true_accuracies) < limit + 0.02
