"""The error rates of verdicts: in simulations, in studies drawn from many real seeds, and in reruns of a real w."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd

from benchmarks.simulated import GRIDS, add_custom_scores, add_second_scores, simulate_study
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.objective import ConstrainedObjective, Constraint
from cfg_core.analysis.ranking import rank_variants
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import load_study
from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.flow.noise import derive_seed
from cfg_core.models.base import Model
from cfg_core.study.planning import plan_study
from cfg_core.training.worker import Worker

# Each maximises a score of `add_custom_scores` subject to an error of at most 1.5, which is an accuracy of 0.95.
CUSTOM_OBJECTIVES = (
    ConstrainedObjective("reward", True, "error", True, 1.5),
    ConstrainedObjective("quality", True, "error", True, 1.5),
)
# Each minimises FID subject to two constraints. FID is lowest at w = 1.56, and the accuracy is 0.95 at w = 1.70.
TWO_CONSTRAINT_OBJECTIVES = {
    "w from 1.70 to 2.25": ConstrainedObjective(limit=0.95, later_constraints=(Constraint("recall", False, 0.65),)),
    "w from 1.70 to 1.81": ConstrainedObjective(limit=0.95, later_constraints=(Constraint("recall", False, 0.71),)),
    "w from 1.26 to 1.42": ConstrainedObjective(limit=0.9, later_constraints=(Constraint("recall", False, 0.782),)),
    "w from 1.70, by both": ConstrainedObjective(
        limit=0.95, later_constraints=(Constraint("accuracy.style", False, 0.95),)
    ),
}
# The simulated accuracy is 0.9655 at w = 2, which is on both grids.
_SIMULATED_ACCURACY_LIMITS = (0.93, 0.95, 0.9655, 0.98)
_REAL_ACCURACY_LIMITS = (0.93, 0.95, 0.965, 0.98)
_UNEQUAL_W_SCALES = (1, 1.06, 1.13, 1.2)
_W_SCALES_BY_TITLE = {"at one w": (1, 1, 1, 1), "at w up to 1.2 times as large": _UNEQUAL_W_SCALES}
_INFERIOR_FID_FACTOR = 1.3
_RERUN_COUNT = 20


def compute_elimination_rates(studies: Iterable[pd.DataFrame], objective: ConstrainedObjective) -> pd.Series:
    """Return, by variant name, the fraction of `studies` whose ranking rules the variant out."""
    rows = []
    for cells in studies:
        ranking = rank_variants(RankingInputs(cells, objective), "classifier")
        rows.append({result.variant_name: result.outcome.is_ruled_out for result in ranking})
    return pd.DataFrame(rows).mean()


def _simulate_rate_columns(
    study_count: int,
    grid_size: int,
    w_scales: Sequence[float],
    objective: ConstrainedObjective,
) -> str:
    """Simulate studies of four variants, and return three elimination rates as Markdown table columns.

    The first two are the mean and the maximum over variants of equal true FID, in `study_count` studies. The third is
    the rate of a variant whose FID is 30% worse, in a quarter as many. `grid_size` is a key of `GRIDS`, `w_scales` is
    passed to `simulate_study`, and the scores that `objective` requires are added.
    """
    rng = np.random.default_rng(0)

    def iter_studies(count: int, fid_factors: Sequence[float]) -> Iterator[pd.DataFrame]:
        for _ in range(count):
            cells = simulate_study(rng, GRIDS[grid_size], fid_factors, w_scales)
            yield add_second_scores(rng, cells, w_scales) if objective.later_constraints else add_custom_scores(cells)

    equal_rates = compute_elimination_rates(iter_studies(study_count, (1, 1, 1, 1)), objective)
    unequal_rates = compute_elimination_rates(
        iter_studies(study_count // 4, (1, 1, 1, _INFERIOR_FID_FACTOR)), objective
    )
    return f"{equal_rates.mean():.1%} | {equal_rates.max():.1%} | {unequal_rates['p=3']:.0%}"


def print_simulated_rates(study_count: int) -> None:
    """Print the error rates of minimising FID at each accuracy limit, from `study_count` studies for each row."""
    print("| Values of w | Equal frontiers | Limit | A best is ruled out | The same, at worst | 30% worse |")
    for grid_size, (title, w_scales), limit in product(GRIDS, _W_SCALES_BY_TITLE.items(), _SIMULATED_ACCURACY_LIMITS):
        objective = ConstrainedObjective(limit=limit)
        rates = _simulate_rate_columns(study_count, grid_size, w_scales, objective)
        print(f"| {grid_size} | {title} | {limit} | {rates} |", flush=True)


def print_custom_objective_rates(study_count: int) -> None:
    """Print the error rates of each of `CUSTOM_OBJECTIVES`, from `study_count` studies for each row."""
    print("| Values of w | Objective | A best is ruled out | The same, at worst | 30% worse |")
    for grid_size, objective in product(GRIDS, CUSTOM_OBJECTIVES):
        rates = _simulate_rate_columns(study_count, grid_size, _UNEQUAL_W_SCALES, objective)
        print(f"| {grid_size} | {objective.score_name} | {rates} |", flush=True)


def print_two_constraint_rates(study_count: int) -> None:
    """Print the error rates of each of `TWO_CONSTRAINT_OBJECTIVES`, from `study_count` studies for each row."""
    print("| Values of w | Feasible | A best is ruled out | The same, at worst | 30% worse |")
    for grid_size, (title, objective) in product(GRIDS, TWO_CONSTRAINT_OBJECTIVES.items()):
        rates = _simulate_rate_columns(study_count, grid_size, _UNEQUAL_W_SCALES, objective)
        print(f"| {grid_size} | {title} | {rates} |", flush=True)


def _iter_three_seed_studies(cells: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the rows of `cells` for every combination of three of its seeds."""
    for seeds in combinations(cells.seed.unique(), 3):
        yield cells[cells.seed.isin(seeds)]


def print_real_seed_rates(results_path: str) -> None:
    """Print the error rates over all subsets of three seeds in the results.csv at `results_path`.

    FID is rescaled so that, over all seeds, the variants are equal, or the last one is 30% worse.
    """
    cells = pd.read_csv(results_path).assign(features="classifier", purpose="result")
    print("| Limit | The best is ruled out | One of four equals is | 30% worse |")
    for limit in _REAL_ACCURACY_LIMITS:
        objective = ConstrainedObjective(limit=limit)
        ranking = rank_variants(RankingInputs(cells, objective), "classifier")
        best_name = ranking[0].variant_name
        last_name = ranking[-1].variant_name
        equal_cells = pd.concat(result.cells.assign(fid=result.cells.fid / result.optimal_loss) for result in ranking)
        fid_factors = np.where(equal_cells.setting == last_name, _INFERIOR_FID_FACTOR, 1)
        unequal_cells = equal_cells.assign(fid=equal_cells.fid * fid_factors)

        best_rate = compute_elimination_rates(_iter_three_seed_studies(cells), objective)[best_name]
        equal_rate = compute_elimination_rates(_iter_three_seed_studies(equal_cells), objective).mean()
        inferior_rate = compute_elimination_rates(_iter_three_seed_studies(unequal_cells), objective)[last_name]
        print(f"| {limit} | {best_rate:.1%} | {equal_rate:.1%} | {inferior_rate:.0%} |", flush=True)


def print_rerun_rates(output_directory: str) -> None:
    """Print how often the recommendation of a finished study meets its accuracy limit on new noise."""
    plan = plan_study(load_study(output_directory))
    verdict = Analysis.from_studies([StudyResults.from_store(plan.store)]).verdict
    assert verdict is not None
    variant = plan.proposals.get_variant(verdict.best.variant_id)
    w = verdict.best_recommendation.point.w
    context = TaskContext(plan.config, plan.store, Worker())

    def measure_accuracy(model: Model, rerun: int) -> float:
        noise_seed = derive_seed("rerun", rerun, model.seed)
        task = plan.build_task(model, variant.sampler, w, noise_seed=noise_seed, is_low_fidelity=True)
        features = SampleFeatures.concatenate([task.run_shard(context, shard).sample_features for shard in task.shards])
        scorer = context.get_scorer(plan.evaluation_spec)
        return next(scorer.iter_scores(features, task.spaces, is_low_fidelity=True))[0]["accuracy"]

    rows = []
    for rerun in range(_RERUN_COUNT):
        rows.append([measure_accuracy(model, rerun) for model in variant.models])
    accuracies = np.array(rows)

    limit = verdict.ranking_inputs.objective.min_accuracy
    success_count = (accuracies.mean(1) >= limit).sum()
    print(f"At w={w}, the mean of the seeds meets {limit} in {success_count} of {_RERUN_COUNT} reruns.")
    print(f"The counts for the individual seeds are {(accuracies >= limit).sum(0).tolist()}.")


def main() -> None:
    """Print the tables that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", type=int, metavar="STUDIES", help="simulate this many studies for each row")
    parser.add_argument("--goals", type=int, metavar="STUDIES", help="like --simulate, with custom objectives")
    parser.add_argument("--constraints", type=int, metavar="STUDIES", help="like --simulate, with two constraints")
    parser.add_argument("--seeds", metavar="RESULTS.csv", help="the results of a study with many seeds")
    parser.add_argument("--reruns", metavar="DIRECTORY", help="the output directory of a finished study")
    options = parser.parse_args()

    if options.simulate:
        print_simulated_rates(options.simulate)
    if options.goals:
        print_custom_objective_rates(options.goals)
    if options.constraints:
        print_two_constraint_rates(options.constraints)
    if options.seeds:
        print_real_seed_rates(options.seeds)
    if options.reruns:
        print_rerun_rates(options.reruns)


if __name__ == "__main__":
    main()
