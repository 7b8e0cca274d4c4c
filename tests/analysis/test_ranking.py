"""Tests of the order of variants, their outcomes, and their frontiers."""

import numpy as np
import pandas as pd
import pytest

from cfg_core.analysis.ranking import rank_variants
from cfg_core.analysis.variant_result import Outcome
from tests.analysis.factories import (
    FEATURE_SPACE,
    build_curve_cells,
    build_fid_inputs,
    build_parabola_cells,
    build_single_weight_cells,
    compute_fid_verdict,
    concatenate_cells,
    get_check_ids,
    get_outcomes,
)


def test_variant_is_ranked_at_its_optimal_weight():
    cells = concatenate_cells(build_parabola_cells({0.1: 5}, best_w=1.5), build_parabola_cells({0.5: 4}, best_w=2.5))
    record = compute_fid_verdict(cells).to_json()
    assert (record["best"]["p"], record["best"]["w"], record["ties"]) == (0.5, 2.5, [])
    assert record["others"][0]["w"] == 1.5
    assert record["others"][0]["behind"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("accuracy", "expected_name"), [(0.9, "p=0.1"), (0.91, "p=0.5")])
def test_equal_fids_are_ordered_by_accuracy_independently_of_row_order(accuracy, expected_name):
    cells = concatenate_cells(
        build_parabola_cells({0.1: 5}, accuracy=0.9), build_parabola_cells({0.5: 5}, accuracy=accuracy)
    )
    assert compute_fid_verdict(cells).best.variant_name == expected_name
    assert compute_fid_verdict(cells[::-1]).best.variant_name == expected_name


def test_frontier_at_required_accuracy_matches_ranking():
    cells = concatenate_cells(build_parabola_cells({0.1: 5}, best_w=1.5), build_parabola_cells({0.5: 6}, best_w=2.5))
    verdict = compute_fid_verdict(cells, min_accuracy=0.88)
    expected_losses = {result.variant_name: result.optimal_loss for result in verdict.variant_results}
    assert verdict.frontiers[0.88].to_dict() == expected_losses
    assert list(verdict.frontiers.index) == ["p=0.1", "p=0.5"]
    assert verdict.frontiers[0.95].tolist() == pytest.approx([15, 8], rel=0.02)


@pytest.mark.parametrize(("min_accuracy", "middle_levels"), [(0.926, [0.926]), (0.93, [0.925, 0.93])])
def test_required_accuracy_replaces_adjacent_frontier_level(min_accuracy, middle_levels):
    frontiers = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.2: 6}), min_accuracy).frontiers
    assert list(frontiers.columns) == pytest.approx([0.9, 0.912, *middle_levels, 0.937, 0.95], abs=0.0011)


def test_seed_effect_is_removed_before_testing():
    record = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.2: 5.01, 0.5: 5.5})).to_json()
    assert {variant["p"] for variant in [record["best"], *record["ties"]]} == {0.1, 0.2}
    # The seeds' FIDs have a standard deviation of 1, and Student's quantile with two degrees of freedom is 4.303.
    assert record["best"]["fid_high"] - record["best"]["fid_low"] == pytest.approx(2 * 4.303 / 3**0.5, rel=0.1)


def test_variance_of_far_worse_variant_does_not_create_ties():
    unstable_cells = build_parabola_cells({0.9: 100}).assign(fid=lambda cells: cells.fid + 30 * cells.seed)
    assert compute_fid_verdict(concatenate_cells(build_parabola_cells({0.1: 5, 0.2: 6}), unstable_cells)).ties == []


@pytest.mark.parametrize("stable_fid", [9, 12])
def test_only_unstable_variant_ties(stable_fid):
    fids = {0.1: [5.0, 5.1, 4.9], 0.2: stable_fid + np.array([0, 0.1, 0.2]), 0.5: [50, 5.5, 300]}
    verdict = compute_fid_verdict(build_single_weight_cells(fids))
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.2": Outcome.BEHIND, "p=0.5": Outcome.TIE}


@pytest.mark.parametrize(("competitor_fids", "expected_tie_count"), [([5.1, 5.4], 1), ([5.5, 5.8], 0)])
def test_rounding_error_bounds_variance_from_below(competitor_fids, expected_tie_count):
    verdict = compute_fid_verdict(build_single_weight_cells({0.1: [5.0, 5.3], 0.2: competitor_fids}))
    assert len(verdict.ties) == expected_tie_count


def test_variant_gains_no_advantage_from_missing_bad_seeds():
    verdict = compute_fid_verdict(build_single_weight_cells({0.1: [5.0, 5.2, 5.1], 0.2: [4.5, 4.6, 4.6, 6.9, 7.1]}))
    assert get_outcomes(verdict) == {"p=0.2": Outcome.BEST, "p=0.1": Outcome.BEHIND}
    assert "3 to 5 seeds" in verdict.lines.certainty
    assert verdict.to_json()["others"][0]["behind"] == pytest.approx(0.117 * verdict.best.optimal_loss, rel=0.01)
    assert get_check_ids(verdict) == ["incomplete"]


def test_seed_with_zero_fid_does_not_create_ties():
    cells = build_single_weight_cells({0.1: [0, 0.1, 0.1], 0.2: [5.1, 5, 5.3], 0.3: [50, 51, 52]})
    assert compute_fid_verdict(cells).ties == []


def test_seed_effects_are_fitted_when_shared_seeds_connect_variants():
    cells = build_single_weight_cells({0.1: [10, 12.01, 14], 0.2: [10.5, 12.6], 0.5: [0, 0, 19]}).query("fid > 0")
    verdict = compute_fid_verdict(cells.assign(accuracy=0.9), min_accuracy=0.8)
    assert (verdict.best.variant_name, verdict.ties) == ("p=0.1", [])
    assert get_check_ids(verdict) == ["incomplete"]


def test_variants_without_common_seed_are_ranked():
    other_cells = build_parabola_cells({0.5: 9, 0.2: 5.2}).assign(seed=lambda cells: cells.seed + 10)
    verdict = compute_fid_verdict(concatenate_cells(build_parabola_cells({0.1: 5}), other_cells))
    assert [tie.variant_name for tie in verdict.ties] == ["p=0.2"]


def test_competitor_without_replicates_is_untested():
    verdict = compute_fid_verdict(build_single_weight_cells({0.1: [4, 4.1, 3.9], 0.2: [50]}))
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.2": Outcome.UNTESTED}
    assert "too few repeats" in verdict.lines.certainty


def test_studies_with_shared_checkpoints_are_not_replicates():
    cells = build_parabola_cells(
        {0.1: 5, 0.2: 5.01}, scoring="s", checkpoint=lambda cells: cells.p.astype(str) + cells.seed.astype(str)
    )
    duplicated_cells = pd.concat([cells.assign(study=name) for name in "ab"], ignore_index=True)

    def compute_max_margin(cells):
        return max(result.margin for result in rank_variants(build_fid_inputs(cells), FEATURE_SPACE)[1:])

    assert compute_max_margin(duplicated_cells) >= compute_max_margin(cells) - 1e-12


def test_single_seed_cannot_rank_trained_models():
    verdict = compute_fid_verdict(build_parabola_cells({0.1: 5, 0.5: 50}, seed_count=1))
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.5": Outcome.UNTESTED}
    assert (verdict.tie_break.seed_count, verdict.tie_break.is_for_testing) == (3, True)
    assert "cannot rank p or schedules" in verdict.lines.certainty
    assert "2 more seeds" in verdict.lines.next_step


def build_method_cells(**columns):
    """Build one seed's cells for two guidance methods of one model, whose FIDs differ by 1."""
    tables = [
        build_parabola_cells({0.1: fid}, seed_count=1, guidance=method, fid_low=0, fid_high=99, **columns)
        for method, fid in (("cfg", 5), ("apg", 6))
    ]
    return concatenate_cells(*tables)


@pytest.mark.parametrize(("paired_error", "expected_tie_count"), [(0.1, 0), (2.0, 1)])
def test_single_seed_ranks_guidance_methods_by_paired_error(paired_error, expected_tie_count):
    verdict = compute_fid_verdict(build_method_cells(), estimate_paired_error=lambda first, second: paired_error)
    assert len(verdict.ties) == expected_tie_count


def test_advised_sample_count_resolves_tie_of_external_model():
    cells = build_method_cells(count=1000, scoring="s", checkpoint=None)
    verdict = compute_fid_verdict(cells, estimate_paired_error=lambda first, second: 1.0)
    sample_count = verdict.tie_break.sample_count
    assert f"{sample_count:,} samples" in verdict.lines.next_step

    reduced_error = (1000 / sample_count) ** 0.5
    assert compute_fid_verdict(cells, estimate_paired_error=lambda first, second: reduced_error).ties == []


def test_infeasible_variant_is_not_reported_as_beaten():
    cells = concatenate_cells(build_parabola_cells({0.1: 8}), build_parabola_cells({0.3: 3}, accuracy=0.5))
    verdict = compute_fid_verdict(cells, min_accuracy=0.9)
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.3": Outcome.INFEASIBLE}
    assert verdict.lines.certainty == "1 other setting never meets the constraint."


def test_marginal_constraint_violation_at_one_knot_is_tie():
    def build_cells(p, accuracy_offset):
        cells = build_parabola_cells({p: 5})
        return cells.assign(accuracy=cells.accuracy + accuracy_offset + 0.002 * np.sin(cells.seed * 2 + 10 * cells.p))

    # The variants have the same frontier. At w = 2, one accuracy is just above 0.9 and the other is just below.
    cells = concatenate_cells(build_cells(0.1, 0.001), build_cells(0.2, -0.001), build_parabola_cells({0.5: 9}))
    outcomes = get_outcomes(compute_fid_verdict(cells, min_accuracy=0.9))
    assert {outcomes["p=0.1"], outcomes["p=0.2"]} == {Outcome.BEST, Outcome.TIE}
    assert outcomes["p=0.5"] is Outcome.BEHIND


@pytest.mark.parametrize(
    ("competitor_cells", "min_accuracy"),
    [(build_parabola_cells({0.5: 1}, best_w=4.25), None), (build_parabola_cells({0.5: 3}, weights=[1, 1.5, 2]), 0.91)],
    ids=["FID is still falling", "accuracy is still rising"],
)
def test_variant_with_optimum_beyond_grid_is_not_ruled_out(competitor_cells, min_accuracy):
    verdict = compute_fid_verdict(concatenate_cells(build_parabola_cells({0.1: 5}), competitor_cells), min_accuracy)
    assert [tie.outcome for tie in verdict.ties] == [Outcome.GRID_LIMITED]
    assert verdict.lines.certainty == "At values of w that were not sampled, “p=0.5” may be as good."


@pytest.mark.parametrize("w", [1, 2])
@pytest.mark.parametrize("fid", [0, 50])
def test_single_point_among_curves_neither_wins_nor_is_ruled_out(w, fid):
    cells = concatenate_cells(build_parabola_cells({0.1: 5}), build_parabola_cells({0.5: fid}, weights=[w]))
    verdict = compute_fid_verdict(cells)
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.5": Outcome.NO_CURVE}
    assert "“p=0.5”" in verdict.lines.certainty


@pytest.mark.parametrize(("p", "is_finished"), [(0, False), (0.5, True)])
@pytest.mark.parametrize(("fid", "expected_outcome"), [(0, Outcome.BEST), (5, Outcome.BEHIND)])
def test_unguided_baseline_is_ranked_with_single_point(p, is_finished, fid, expected_outcome):
    cells = concatenate_cells(build_parabola_cells({0.1: 5}), build_parabola_cells({p: fid}, weights=[1]))
    assert get_outcomes(compute_fid_verdict(cells, is_finished=is_finished))[f"p={p:g}"] is expected_outcome


@pytest.mark.parametrize(("fid_offset", "is_ruled_out"), [(5, False), (15, True)])
def test_coarse_grid_alone_does_not_rule_out_variant(fid_offset, is_ruled_out):
    cells = concatenate_cells(build_parabola_cells({0.1: 5}), build_parabola_cells({0.5: fid_offset}, weights=[1, 3]))
    assert get_outcomes(compute_fid_verdict(cells))["p=0.5"].is_ruled_out == is_ruled_out


def test_spline_minimum_alone_does_not_rule_out_competitor():
    steep_points = [(1, 12, 0.83), (2, 7, 0.97), (4, 60, 0.99), (8, 200, 0.99)]
    lower_points = [(1, 10, 0.83), (2, 6, 0.97), (4, 12, 0.99), (8, 25, 0.99)]
    verdict = compute_fid_verdict(build_curve_cells({0.1: steep_points, 0.2: lower_points}), min_accuracy=0.95)
    assert not get_outcomes(verdict)["p=0.2"].is_ruled_out


def test_infeasible_single_point_with_lower_fid_is_grid_limited():
    cells = build_curve_cells({0.1: [(7.5, 5, 0.949)], 0.2: [(7.5, 9, 0.951)]})
    assert get_outcomes(compute_fid_verdict(cells, min_accuracy=0.95))["p=0.1"] is Outcome.GRID_LIMITED


def test_low_fidelity_curve_is_shifted_to_full_cells():
    cells = concatenate_cells(
        build_parabola_cells({0.1: 5}, weights=[2.5]),
        build_parabola_cells({0.5: 5.5}, weights=[2]),
        build_parabola_cells({0.1: 9, 0.5: 8}, purpose="probe"),
    )
    results = rank_variants(build_fid_inputs(cells), FEATURE_SPACE)
    optimal_losses = {result.variant_name: result.optimal_loss for result in results}
    assert optimal_losses == pytest.approx({"p=0.1": 5.95, "p=0.5": 6.45}, abs=0.1)


def test_low_fidelity_cells_alone_do_not_rule_out_competitor():
    full_cells = build_curve_cells({0.1: [(2, 6.0, 0.9)], 0.2: [(2, 5.8, 0.9)]})
    points = {p: [(0.6, 30, 0.9), (1.2, fid, 0.9), (2, 7, 0.9), (5, 40, 0.9)] for p, fid in ((0.1, 4), (0.2, 7))}
    cells = concatenate_cells(full_cells, build_curve_cells(points).assign(purpose="probe"))
    assert not get_outcomes(compute_fid_verdict(cells))["p=0.2"].is_ruled_out


@pytest.mark.parametrize("last_accuracy", [0.99, np.nan])
@pytest.mark.parametrize("weights", [(0, 1, 2), (1, 2, 3)])
def test_variant_at_chance_never_wins_without_class_counts(weights, last_accuracy):
    accuracies = (0.8 if weights[0] else 0.1, 0.9, last_accuracy)
    conditional_points = list(zip(weights, (9, 6, 7), accuracies, strict=True))
    cells = build_curve_cells({0.9: [(w, 3, 0.1) for w in weights], 0.1: conditional_points})
    assert get_outcomes(compute_fid_verdict(cells)) == {"p=0.1": Outcome.BEST, "p=0.9": Outcome.UNCONDITIONAL}


def test_variant_at_chance_never_wins_with_zero_min_accuracy():
    cells = concatenate_cells(build_parabola_cells({0.1: 9}), build_parabola_cells({0.99: 2}, accuracy=0.11))
    verdict = compute_fid_verdict(cells, min_accuracy=0, class_counts=[1] * 10)
    assert get_outcomes(verdict) == {"p=0.1": Outcome.BEST, "p=0.99": Outcome.UNCONDITIONAL}
