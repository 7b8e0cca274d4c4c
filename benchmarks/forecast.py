"""How often adding the advised seeds or samples resolves a verdict's ties, in simulations and on real seeds."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import torch

from benchmarks.simulated import GRIDS, simulate_study
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.tie_break import find_unresolved_ties
from cfg_core.analysis.verdict import Verdict, compute_verdict
from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.intervals import compute_fid_interval, compute_standard_error

_INITIAL_SEED_COUNT = 3
_INITIAL_SAMPLE_COUNT = 500
_FEATURE_COUNT = 8
_REAL_SEED_COUNT = 12
_TRUE_FIDS = ((1, 1), (1, 1.05), (1, 1.15), (1, 1, 1, 1), (1, 1.03, 1.08, 1.2))
_TRUE_STDS = ((1, 1), (1, 1.03), (1.3, 1.3), (1.3, 1.31), (1.3, 1.33), (1.3, 1.31, 1.34))
_REAL_ACCURACY_LIMITS = (0.93, 0.95, 0.965, 0.98)

# Returns a study's verdict for a number of seeds or samples. A larger number extends the same study.
VerdictFunction = Callable[[int], Verdict]


def apply_advice(get_verdict: VerdictFunction, initial_size: int, best_variants: Sequence[str]) -> dict[str, float]:
    """Extend a study to the size that its verdict at `initial_size` advises.

    Returns:
        Whether the first verdict "has ties", has "advised" a size, or calls it "unaffordable", and the fraction of
        `best_variants` that the last verdict eliminates, as "best ruled out". If a size was advised, also that "size"
        and whether it "resolved" the ties.
    """
    verdict = get_verdict(initial_size)
    advised_size = verdict.tie_break.seed_count or verdict.tie_break.sample_count
    outcome: dict[str, float] = {
        "has ties": _has_unresolved_ties(verdict),
        "advised": bool(advised_size),
        "unaffordable": verdict.tie_break.is_unaffordable,
    }
    if advised_size:
        verdict = get_verdict(advised_size)
        outcome["size"] = advised_size
        outcome["resolved"] = not _has_unresolved_ties(verdict)

    best_results = [result for result in verdict.variant_results if result.variant_name in best_variants]
    outcome["best ruled out"] = float(np.mean([result.outcome.is_ruled_out for result in best_results]))
    return outcome


def _require_verdict(inputs: RankingInputs) -> Verdict:
    """Compute the verdict of `inputs`, and assert that there is one."""
    verdict = compute_verdict(inputs)
    assert verdict is not None
    return verdict


def _has_unresolved_ties(verdict: Verdict) -> bool:
    return bool(find_unresolved_ties(verdict.variant_results, verdict.ranking_inputs))


def simulate_seed_studies(study_count: int, true_fids: Sequence[float], limit: float = 0.95) -> pd.DataFrame:
    """Return a row from `apply_advice` for each simulated study, whose variants have the relative FIDs `true_fids`."""

    def get_verdict(study_index: int, seed_count: int) -> Verdict:
        rng = np.random.default_rng(study_index)
        cells = simulate_study(rng, GRIDS[8], true_fids, w_scales=[1] * len(true_fids), seed_count=seed_count)
        return _require_verdict(RankingInputs(cells, ConstrainedObjective(limit=limit)))

    best_variants = [f"p={index}" for index, fid in enumerate(true_fids) if fid == min(true_fids)]
    rows = [
        apply_advice(partial(get_verdict, study_index), _INITIAL_SEED_COUNT, best_variants)
        for study_index in range(study_count)
    ]
    return pd.DataFrame(rows, dtype=float)


def draw_real_studies(cells: pd.DataFrame, limit: float, stride: int = 1) -> pd.DataFrame:
    """Return a row from `apply_advice` for every `stride`-th subset of three of the real seeds in `cells`.

    The other seeds are added in a random order. Beyond those, seeds are drawn again with replacement.
    """
    seed_tables = [table for _, table in cells.groupby("seed")]
    seed_indices = range(len(seed_tables))
    rng = np.random.default_rng(0)
    objective = ConstrainedObjective(limit=limit)

    def get_verdict(order: Sequence[int], seed_count: int) -> Verdict:
        tables = [seed_tables[index].assign(seed=seed) for seed, index in enumerate(order[:seed_count])]
        return _require_verdict(RankingInputs(pd.concat(tables, ignore_index=True), objective))

    best_variants = [_require_verdict(RankingInputs(cells, objective)).best.variant_name]
    rows = []
    for initial_indices in list(combinations(seed_indices, _INITIAL_SEED_COUNT))[::stride]:
        remaining_indices = rng.permutation(np.setdiff1d(seed_indices, initial_indices))
        order = [*initial_indices, *remaining_indices, *rng.integers(len(seed_tables), size=100)]
        rows.append(apply_advice(partial(get_verdict, order), _INITIAL_SEED_COUNT, best_variants))
    return pd.DataFrame(rows, dtype=float)


def score_external_models(stds: Sequence[float], seed: int, sample_count: int) -> Verdict:
    """Return the verdict that ranks the models N(0, std² I), one for each of `stds`, by FID against N(0, I).

    Each model has `sample_count` samples, drawn from `seed`. Half of their variance is noise that all models share.
    """
    reference = Gaussian(torch.zeros(_FEATURE_COUNT).double(), torch.eye(_FEATURE_COUNT).double())
    labels = torch.zeros(sample_count, dtype=torch.long)
    noise = torch.from_numpy(np.random.default_rng(seed).normal(size=(sample_count, len(stds) + 2, _FEATURE_COUNT)))
    shared_noise = noise[:, -1]
    real_samples = noise[:_INITIAL_SAMPLE_COUNT, -2]

    rows = []
    influences = []
    for index, std in enumerate(stds):
        estimate = reference.estimate_distance(std * (noise[:, index] + shared_noise) / 2**0.5, labels)
        low, high = compute_fid_interval(estimate, labels.numpy(), _FEATURE_COUNT)
        rows.append({"model": str(index), "fid": estimate.distance, "fid_low": low, "fid_high": high})
        influences.append(estimate.influence.numpy())

    def compute_paired_error(first: pd.Series, second: pd.Series) -> float:
        return compute_standard_error(influences[int(first.model)] - influences[int(second.model)], labels.numpy())

    cells = pd.DataFrame(rows).assign(
        seed=0, w=1, count=sample_count, features="raw", purpose="result", scoring="", checkpoint=None
    )
    floors = {"raw": {"fid": reference.compute_distance(real_samples), "count": _INITIAL_SAMPLE_COUNT}}
    inputs = RankingInputs(cells, ConstrainedObjective(), compute_paired_error, is_finished=True, floors=floors)
    return _require_verdict(inputs)


def simulate_sample_studies(study_count: int, stds: Sequence[float]) -> pd.DataFrame:
    """Return a row from `apply_advice` for each simulated study of external models."""
    best_variants = [str(index) for index, std in enumerate(stds) if std == min(stds)]
    rows = [
        apply_advice(partial(score_external_models, stds, seed), _INITIAL_SAMPLE_COUNT, best_variants)
        for seed in range(study_count)
    ]
    return pd.DataFrame(rows, dtype=float)


def _format_row(title: str, outcomes: pd.DataFrame) -> str:
    """Return the row of `print_table` that summarizes `outcomes`, which has one `apply_advice` result per study."""
    outcomes = outcomes.reindex(columns=["has ties", "advised", "unaffordable", "best ruled out", "size", "resolved"])
    advised = outcomes.dropna(subset="size")
    within_real_seeds = advised[advised["size"] <= _REAL_SEED_COUNT]

    columns = [title]
    columns += [f"{outcomes[name].mean():.0%}" for name in ("has ties", "advised", "unaffordable")]
    columns.append(f"{advised['size'].median():.0f}")
    columns += [f"{group.resolved.sum():.0f} of {len(group)}" for group in (advised, within_real_seeds)]
    columns.append(f"{outcomes['best ruled out'].mean():.1%}")
    return f"| {' | '.join(columns)} |"


def print_table(titled_outcomes: Iterable[tuple[str, pd.DataFrame]]) -> None:
    """Print a Markdown table with a row for each title and its outcomes, and a last row for all of them."""
    header = (
        "| Studies | Have ties | Get a number | Unaffordable | Median | Resolved | Up to 12 | A best is ruled out |"
    )
    print(header, flush=True)
    tables = []
    for title, outcomes in titled_outcomes:
        tables.append(outcomes)
        print(_format_row(title, outcomes), flush=True)
    print(_format_row("All", pd.concat(tables)), flush=True)


def main() -> None:
    """Print the tables that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", type=int, metavar="STUDIES", help="simulated studies of trained models per row")
    parser.add_argument("--fixed", type=int, metavar="STUDIES", help="simulated studies of external models per row")
    parser.add_argument("--seeds", metavar="RESULTS.csv", help="the results of a study with many seeds")
    parser.add_argument("--stride", type=int, default=1, help="with --seeds, use every STRIDE-th subset of three seeds")
    options = parser.parse_args()

    if options.simulate:
        print_table((str(fids), simulate_seed_studies(options.simulate, fids)) for fids in _TRUE_FIDS)
    if options.seeds:
        cells = pd.read_csv(options.seeds).assign(features="classifier", purpose="result")
        print_table((str(limit), draw_real_studies(cells, limit, options.stride)) for limit in _REAL_ACCURACY_LIMITS)
    if options.fixed:
        print_table((str(stds), simulate_sample_studies(options.fixed, stds)) for stds in _TRUE_STDS)


if __name__ == "__main__":
    main()
