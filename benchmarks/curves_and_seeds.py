"""Benchmarks of the search for w against a fine grid, and of sequential seeds against a fixed number."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import OUTPUT_DIRECTORY, BenchmarkConfig, print_note_row
from benchmarks.search_workloads import StudySource, build_workload, get_workload_names, run_and_replay
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.verdict import Verdict
from cfg_core.study.manifest_builder import build_study_results

_GRID_OVERRIDES: dict[str, Any] = {"sample.w": np.linspace(1, 5, 21).round(1)}
_SEARCH_OVERRIDES: dict[str, Any] = {"sample.w": {"search": [1, 5]}}
_NEIGHBOURHOOD_RADIUS = 0.4  # This is two steps of the grid of w.


class _StudyOutcome(NamedTuple):
    """A study's verdict and its cost in forward passes, which includes the work that was read from the cache."""

    verdict: Verdict
    sampling_pass_count: int
    training_pass_count: int


def _run_study(study: StudySource, overrides: dict[str, Any]) -> _StudyOutcome:
    """Run or resume `study` with `overrides`, and return its verdict and its forward passes, cached work included."""
    plan, _ = run_and_replay(study, overrides)
    training_pass_count = 0
    for trial in plan.trials.values():
        training_pass_count += sum(task.forward_pass_count for task in trial.tasks)

    verdict = Analysis.from_studies([build_study_results(plan)]).verdict
    assert verdict is not None
    return _StudyOutcome(
        verdict=verdict,
        sampling_pass_count=plan.proposals.count_forward_passes(),
        training_pass_count=training_pass_count,
    )


def benchmark_weight_search(config: BenchmarkConfig) -> None:
    """Print the cost of searching for w relative to a grid, and the error of its FID curve near the best w."""
    for name in get_workload_names():
        study, overrides = build_workload(config, name)
        grid = _run_study(study, overrides | _GRID_OVERRIDES)
        search = _run_study(study, overrides | _SEARCH_OVERRIDES)

        grid_best = grid.verdict.best
        search_best = search.verdict.best
        is_near_best = np.abs(grid_best.knots.w - grid_best.best_w) <= _NEIGHBOURHOOD_RADIUS
        grid_points = grid_best.knots.select_rows(is_near_best)
        relative_error = np.abs(search_best.curves.resample(grid_points.w).loss / grid_points.loss - 1).max()
        print_note_row(
            f"The curve, {name}",
            f"{search.sampling_pass_count / grid.sampling_pass_count:.1%} of the grid's forward passes; "
            f"FID within {relative_error:.1%} near the best w; "
            f"the optimum is {search_best.optimal_loss:.4g} at w={search_best.best_w:.2f}, "
            f"and the grid's {grid_best.optimal_loss:.4g} at w={grid_best.best_w:.2f}",
        )


def benchmark_sequential_seeds(config: BenchmarkConfig) -> None:
    """Print the cost and the ranking of a study with twelve seeds, and of one that adds seeds until it is decided."""
    shared_overrides = {
        "out": OUTPUT_DIRECTORY / "seeds",
        "engine": "local",
        "tracking": False,
        "score.confirm": False,
        "data.source": config.fashion_source,
    }
    overrides_by_title = {
        "Twelve seeds on the grid": _GRID_OVERRIDES | {"sweep.seeds": 12},
        "Seeds until decided": _SEARCH_OVERRIDES | {"sweep.seeds": {"until_decided": 12}},
    }

    total_pass_counts = []
    for title, overrides in overrides_by_title.items():
        verdict, sampling_pass_count, training_pass_count = _run_study("fashion-small", shared_overrides | overrides)
        total_pass_counts.append(sampling_pass_count + training_pass_count)
        ranking = "; ".join(
            f"{result.variant_name}: {result.outcome}, {result.optimal_loss:.3g}, {len(result.seeds)} seeds"
            for result in verdict.variant_results
        )
        print_note_row(
            title,
            f"{training_pass_count:,} forward passes of training and {sampling_pass_count:,} of sampling, "
            f"{total_pass_counts[-1] / total_pass_counts[0]:.1%}; {ranking}. {verdict.lines.certainty}",
        )
