"""Benchmarks of the joint search against a grid, and of post-hoc EMA against averages tracked during training."""

import math
import sys
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import cfg_core
from benchmarks.harness import OUTPUT_DIRECTORY, BenchmarkConfig, print_note_row
from benchmarks.held_out_workloads import WORKLOAD_NAMES, build_held_out_workload
from benchmarks.search_workloads import build_workload, get_workload_names, run_and_replay
from benchmarks.workloads import flatten_parameters
from cfg_core.analysis.interpolation import Curves, interpolate_curves
from cfg_core.config.loading import load_study
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.flow.noise import derive_seed
from cfg_core.search.plan import Plan
from cfg_core.search.queries import query_best_variants
from cfg_core.search.strategies import joint_candidates
from cfg_core.search.variant import Variant
from cfg_core.study.planning import plan_study
from cfg_core.study.runner import evaluate_study
from cfg_core.study.strategy_loop import replay_plan
from cfg_core.training.posthoc_ema import compute_power_ema_decay, reconstruct_ema_network, solve_power_ema_exponent
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker

_REPEAT_COUNT = 10
_TEST_SAMPLE_COUNT = 3000
_MAX_FID_RATIO = 1.05
_W_RANGE = (1, 5)
_GRID_WEIGHTS = np.geomspace(*_W_RANGE, 7).round(2).tolist()
_INTERVAL_LOW_RANGE = (0.05, 1)
_INTERVAL_HIGH_RANGE = (1.5, 30)
# By the divisor of the grid's forward passes. At 1,000 samples, the winner's curve alone would take a thirtieth.
_SAMPLE_COUNTS = {10: 1000, 30: 333}
_EMA_LENGTHS = (0.015, 0.03, 0.05, 0.1, 0.15, 0.2)


class _Outcome(NamedTuple):
    """A study's sampling cost, and the scores of its recommendation on noise that no study uses.

    Attributes:
        forward_pass_count: The cost.
        optimal_fid: The lowest FID of the recommended interval at a w that meets the limit, or ∞ if none does.
        fid: The FID at the recommended w.
        accuracy: The accuracy at the recommended w.
    """

    forward_pass_count: int
    optimal_fid: float
    fid: float
    accuracy: float


# One search against the grid: its fraction of the forward passes, its ratio of `optimal_fid`, and whether its
# recommendation is within 5% and meets the limit. A class could not be pickled: a study reloads this package's modules.
_Comparison = tuple[float, float, bool]


class _RecommendationScorer:
    """Scores the recommendations of one workload's studies on 3,000 samples of independent noise."""

    def __init__(self, grid_plan: Plan) -> None:
        self._plan = grid_plan
        self._context = TaskContext(grid_plan.config, grid_plan.store, Worker())
        self._scores: dict[tuple[tuple[bool, ...], float], tuple[float, float]] = {}

    def evaluate_plan(self, plan: Plan) -> _Outcome:
        """Score the recommendation of the finished `plan`. Its interval is also scored at the weights of the grid."""
        ((variant, _, recommendation),) = query_best_variants(plan)
        fids, accuracies = np.array([self._score_weight(variant, w) for w in _GRID_WEIGHTS]).T
        curves = interpolate_curves(Curves(np.array(_GRID_WEIGHTS), fids[:, None], accuracies[:, None]))
        limit = plan.constrained_objective.limit
        optimal_fid = float(curves.find_optimal_losses(limit)[0]) if curves.is_feasible(limit) else math.inf

        w = recommendation.safe_w or recommendation.point.w
        outcome = _Outcome(plan.proposals.count_forward_passes(), optimal_fid, *self._score_weight(variant, w))
        print(f"{plan.store}: {variant.columns['guidance']} at w={w}: {outcome}", file=sys.stderr, flush=True)
        return outcome

    def _score_weight(self, variant: Variant, w: float) -> tuple[float, float]:
        """Return the FID and the accuracy of `variant` at `w`. Intervals that cover the same steps are sampled once."""
        task = self._plan.build_task(
            variant.models[0],
            variant.sampler,
            w,
            count=_TEST_SAMPLE_COUNT,
            noise_seed=derive_seed("benchmark"),
            is_low_fidelity=True,
        )
        key = (tuple(task.guided_steps or ()), w)
        if key not in self._scores:
            if not self._plan.store.read_record(task.key):
                task.run(self._context)
            record = self._plan.store.read_record(task.key)
            assert record is not None
            self._scores[key] = record["scores"]["fid"], record["scores"]["accuracy"]
        return self._scores[key]


def _run_study(config: dict[str, Any]) -> Plan:
    """Run the study of `config` without a report, and return its finished plan."""
    evaluate_study(load_study(config), "local")
    plan = plan_study(load_study(config))
    replay_plan(plan)
    return plan


def _run_grid(config: dict[str, Any]) -> tuple[Plan, int]:
    """Run a log-spaced grid of 7 weights × 5 lower × 5 upper ends of the guidance interval.

    Intervals that cover the same solver steps give the same samples, so only one of them is sampled.

    Returns:
        The finished plan, and the forward passes of the whole grid.
    """
    interval_lows = np.geomspace(*_INTERVAL_LOW_RANGE, 5).round(2).tolist()
    interval_highs = np.geomspace(*_INTERVAL_HIGH_RANGE, 5).round(2).tolist()
    methods = [{"name": "cfg", "interval": interval} for interval in product(interval_lows, interval_highs)]
    config = config | {"sample.w": _GRID_WEIGHTS, "sample.guidance": methods}
    plan = plan_study(load_study(config))
    forward_pass_count = plan.proposals.count_forward_passes(evaluation.task for evaluation in plan.evaluations)

    methods_by_steps = {}
    for variant, method in zip(plan.variants, methods, strict=True):
        guided_steps = plan.build_task(variant.models[0], variant.sampler, 1).guided_steps
        methods_by_steps[tuple(guided_steps or ())] = method
    return _run_study(config | {"sample.guidance": list(methods_by_steps.values())}), forward_pass_count


def _derive_repeat_seed(repeat: int, *parts: Any) -> int:
    """Replace `derive_seed(*parts)` in the joint search, so that each `repeat` has different random draws."""
    return derive_seed(*parts, repeat)


def _compare_searches(fashion_source: str, repeat_count: int, name: str) -> dict[int, list[_Comparison]]:
    """Compare `repeat_count` searches with the grid on the workload `name`, for each divisor of its forward passes."""
    config = build_held_out_workload(name, OUTPUT_DIRECTORY / "joint", fashion_source)
    if "model.pretrained" in config:
        # An exact flow needs no guidance to match the real data's accuracy, so the limit allows a third of its errors.
        real_accuracy = _run_study(config | {"sample.w": 1}).baseline["accuracy"]
        config["score.min_accuracy"] = round(1 - (1 - real_accuracy) / 3, 3)

    grid_plan, grid_pass_count = _run_grid(config)
    scorer = _RecommendationScorer(grid_plan)
    grid = scorer.evaluate_plan(grid_plan)
    min_accuracy = min(grid.accuracy, grid_plan.constrained_objective.ranking_limit)

    method = {"name": "cfg", "interval": [{"search": _INTERVAL_LOW_RANGE}, {"search": _INTERVAL_HIGH_RANGE}]}
    config |= {"sample.w": {"search": _W_RANGE}, "sample.guidance": method}
    comparisons: dict[int, list[_Comparison]] = {divisor: [] for divisor in _SAMPLE_COUNTS}
    for (divisor, sample_count), repeat in product(_SAMPLE_COUNTS.items(), range(repeat_count)):
        with patch.object(joint_candidates, derive_seed.__name__, partial(_derive_repeat_seed, repeat)):
            plan = _run_study(config | {"sample.count": sample_count, "sample.budget": grid_pass_count // divisor})
        search = scorer.evaluate_plan(plan)
        cost_fraction = search.forward_pass_count / grid_pass_count
        is_close = search.fid <= _MAX_FID_RATIO * grid.fid and search.accuracy >= min_accuracy
        comparisons[divisor].append((cost_fraction, search.optimal_fid / grid.optimal_fid, bool(is_close)))
    return comparisons


def _format_comparisons(comparisons: list[_Comparison]) -> str:
    """Describe the cost of `comparisons`, and how many of them are within 5% of the grid."""
    cost_fractions, fid_ratios, close_flags = np.array(comparisons).T
    return (
        f"{cost_fractions.mean():.1%} of its forward passes; the interval's FID at the limit is within 5% in "
        f"{(fid_ratios <= _MAX_FID_RATIO).sum()} of {len(comparisons)} (median {np.median(fid_ratios):.2f} times, at "
        f"most {fid_ratios.max():.2f}); at the recommended w, with its limit met, in {close_flags.sum():.0f}"
    )


def benchmark_joint_search(config: BenchmarkConfig) -> None:
    """Compare repeated searches for w and the guidance interval with a grid of 7 × 5 × 5 points.

    Every cell is sampled by the product's own study, and the repeats differ in the search's noise and random points.
    The first count compares the two chosen intervals at exactly the accuracy limit. The second compares the two
    recommendations, so it includes the noise in both choices of w.
    """
    with config.start_worker_pool() as pool:
        results = list(pool.map(partial(_compare_searches, config.fashion_source, _REPEAT_COUNT), WORKLOAD_NAMES))

    for divisor in _SAMPLE_COUNTS:
        all_comparisons = []
        for name, comparisons in zip(WORKLOAD_NAMES, results, strict=True):
            all_comparisons += comparisons[divisor]
            print_note_row(f"Joint search, 1/{divisor} of the grid, {name}", _format_comparisons(comparisons[divisor]))
        print_note_row(f"Joint search, 1/{divisor} of the grid, in all", _format_comparisons(all_comparisons))


def _measure_reconstruction_error(plan: Plan) -> float:
    """Train the plan's model again while tracking each EMA length, and compare with the post-hoc reconstructions.

    Returns:
        The largest distance between the two averages, relative to the tracked one's distance from the initial weights.
    """
    models: list[Any] = [variant.models[0] for variant in plan.variants]
    spec = models[0].training_spec.replace_fields(tracks_averages=False)
    trainer = Trainer(spec, plan.dataset, Worker(bf16=True))
    initial_weights = flatten_parameters(trainer.network).double()

    gammas = [solve_power_ema_exponent(length) for length in _EMA_LENGTHS]
    tracked_averages = [initial_weights.clone() for _ in _EMA_LENGTHS]
    while trainer.step < trainer.spec.steps:
        trainer.train_step()
        for average, gamma in zip(tracked_averages, gammas, strict=True):
            decay = compute_power_ema_decay(gamma, trainer.step)
            average.lerp_(flatten_parameters(trainer.network).double(), 1 - decay)

    errors = []
    for model, average in zip(models, tracked_averages, strict=True):
        reconstruction = flatten_parameters(reconstruct_ema_network(plan.store, model)).double()
        errors.append(float((reconstruction - average).norm() / (average - initial_weights).norm()))
    return max(errors)


def benchmark_posthoc_ema(config: BenchmarkConfig) -> None:
    """Print the error of six post-hoc EMA lengths and the best length at each w, for two learning rate schedules."""
    trained_workloads = [name for name in get_workload_names() if name != "mixture"]
    for name, schedule in product(trained_workloads, ("cosine", "constant")):
        study, overrides = build_workload(config, name)
        overrides |= {
            "out": OUTPUT_DIRECTORY / f"ema-{name}",
            "sample.ema": _EMA_LENGTHS,
            "sample.w": [1, 1.5, 2, 3],
            "train.lr_schedule": schedule,
        }
        plan, _ = run_and_replay(study, overrides)
        table = cfg_core.open(overrides["out"]).table
        error = _measure_reconstruction_error(plan)

        best_lengths = [
            f"{cells.ema[cells.fid.idxmin()]:g} at w={w:g} (worst {cells.fid.max() / cells.fid.min() - 1:+.0%})"
            for w, cells in table.groupby("w")
        ]
        print_note_row(
            f"Six EMA lengths, {name}, {schedule} rate",
            f"{len(plan.trials)} training; weights within {error:.3%}; the best length is {', '.join(best_lengths)}",
        )
