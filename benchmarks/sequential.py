"""The error rates of `until_decided`, in simulated studies and in studies drawn from many real seeds."""

import argparse
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from benchmarks.simulated import simulate_study
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking import rank_variants
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.sequential import (
    INITIAL_SEED_COUNT,
    InterimAnalysis,
    StopReason,
    get_interim_seed_counts,
    run_interim_analysis,
)
from cfg_core.analysis.variant_result import build_variant_results
from cfg_core.config.schema import WeightSearch
from cfg_core.evaluation.config import DEFAULT_TOLERANCE
from cfg_core.search.strategies.weight import propose_next_weights

OBJECTIVE = ConstrainedObjective(limit=0.95)
# A false claim of equivalence is most likely if a variant's true FID only just exceeds the tolerance.
JUST_BEYOND_TOLERANCE = 1.001 + DEFAULT_TOLERANCE

_WEIGHT_SEARCH = WeightSearch(search=(1, 5))
_CANDIDATE_WEIGHTS = (1, 1.26, 1.6, 2, 2.5, 3.5, 5)  # The search's five cells are always among these.
# Each scenario gives every variant's true FID, relative to the best.
_SCENARIOS = (
    (1, 1, 1, 1),
    (1, 1),
    (1, JUST_BEYOND_TOLERANCE),
    (1, JUST_BEYOND_TOLERANCE, JUST_BEYOND_TOLERANCE, JUST_BEYOND_TOLERANCE),
    (1, 1, 1, JUST_BEYOND_TOLERANCE),
)


def select_searched_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the simulated `cells` at the search's initial weights and at each variant's first proposed weight."""
    is_selected = cells.w.isin(_WEIGHT_SEARCH.initial_weights)
    initial_cells = cells[is_selected & (cells.seed < INITIAL_SEED_COUNT)]
    for result in build_variant_results(RankingInputs(initial_cells, OBJECTIVE), "classifier"):
        next_weights = propose_next_weights(_WEIGHT_SEARCH, _WEIGHT_SEARCH.initial_weights, result)[:1]
        is_selected |= (cells.p == result.cells.p.iloc[0]) & cells.w.isin(next_weights)
    return cells[is_selected]


def run_sequential_test(cells: pd.DataFrame) -> InterimAnalysis:
    """Return the interim analysis at which a study stops, if the seeds in `cells` are available to it."""
    max_seed_count = cells.seed.nunique()
    inputs = RankingInputs(cells, OBJECTIVE, max_seed_count=max_seed_count)
    analysis = None
    for seed_count in get_interim_seed_counts(max_seed_count):
        analysis = run_interim_analysis(inputs, seed_count, analysis)
        if analysis is not None and analysis.stop_reason is not StopReason.OPEN:
            break
    assert analysis is not None
    return analysis


def compute_error_rates(studies: Iterable[pd.DataFrame], fid_factors: Sequence[float]) -> pd.Series:
    """Run the sequential test on each of `studies`, in which variant i has `fid_factors[i]` times the best FID.

    Returns:
        The means of "ruled out" (the fraction of the best variants that are eliminated), "wrongly within" (a variant
        beyond the tolerance is declared within it), "decided" (the study does not stop for lack of seeds) and "seeds"
        (the number for each variant).
    """
    factor_by_variant = {f"p={index}": factor for index, factor in enumerate(fid_factors)}
    rows = []
    for cells in studies:
        analysis = run_sequential_test(cells)
        remaining_factors = [factor_by_variant[result.variant_name] for result in analysis.contenders]
        claims_equivalence = analysis.stop_reason is StopReason.WITHIN
        row = {
            "ruled out": 1 - remaining_factors.count(1) / fid_factors.count(1),
            "wrongly within": claims_equivalence and remaining_factors[0] > 1 + DEFAULT_TOLERANCE,
            "decided": analysis.stop_reason is not StopReason.MOST,
            "seeds": np.mean([len(result.seeds) for result in analysis.variant_results]),
        }
        rows.append(row)
    return pd.DataFrame(rows).mean()


def simulate_error_rates(study_count: int, fid_factors: Sequence[float], max_seed_count: int = 12) -> pd.Series:
    """Return `compute_error_rates` for `study_count` simulated studies."""
    rng = np.random.default_rng(0)
    w_scales = [1] * len(fid_factors)
    studies = (
        select_searched_cells(simulate_study(rng, _CANDIDATE_WEIGHTS, fid_factors, w_scales, max_seed_count))
        for _ in range(study_count)
    )
    return compute_error_rates(studies, fid_factors)


def bootstrap_error_rates(study_count: int, fid_factors: Sequence[float], results_path: str) -> pd.Series:
    """Return `compute_error_rates` for studies whose seeds are drawn with replacement from a real results.csv.

    FID is rescaled so that, over all seeds, the optimum of variant i is `fid_factors[i]`.
    """
    inputs = RankingInputs(pd.read_csv(results_path).assign(features="", purpose="result"), OBJECTIVE)
    results = sorted(rank_variants(inputs, ""), key=lambda result: result.variant_name)
    rescaled_tables = []
    for index, (result, factor) in enumerate(zip(results, fid_factors, strict=False)):
        rescaled_tables.append(result.cells.assign(fid=result.cells.fid / result.optimal_loss * factor, p=index))
    cells = pd.concat(rescaled_tables).drop(columns=["schedule", "setting"])
    seed_tables = [table for _, table in cells.groupby("seed")]

    def iter_studies() -> Iterator[pd.DataFrame]:
        for indices in np.random.default_rng(0).integers(len(seed_tables), size=(study_count, len(seed_tables))):
            tables = [seed_tables[index].assign(seed=seed) for seed, index in enumerate(indices)]
            yield pd.concat(tables, ignore_index=True)

    return compute_error_rates(iter_studies(), fid_factors)


def main() -> None:
    """Print a Markdown table with the error rates of each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=int, help="the number of studies for each row")
    parser.add_argument("--most", type=int, default=12, help="the maximum number of seeds of a simulated study")
    parser.add_argument("--seeds", metavar="RESULTS.csv", help="resample this study's seeds instead of simulating")
    options = parser.parse_args()

    print(
        "| True FID factors | A best is ruled out | Wrongly within the tolerance | Decided | Seeds for each setting |"
    )
    for fid_factors in _SCENARIOS:
        if options.seeds:
            rates = bootstrap_error_rates(options.studies, fid_factors, options.seeds)
        else:
            rates = simulate_error_rates(options.studies, fid_factors, options.most)
        percentages = " | ".join(f"{rates[name]:.1%}" for name in ("ruled out", "wrongly within", "decided"))
        print(f"| {fid_factors} | {percentages} | {rates['seeds']:.1f} |", flush=True)


if __name__ == "__main__":
    main()
