"""Diagnostic checks of a verdict. Each check yields one warning for each problem that it detects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cfg_core.analysis.copying import MIN_COPYING_CUTOFF, get_copying_cutoff, measure_copying
from cfg_core.analysis.curves import average_over_seeds, get_interval_columns
from cfg_core.analysis.grid_error import estimate_extrapolation_improvement
from cfg_core.analysis.ranking import rank_variants
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.recommendation import Recommendation
from cfg_core.analysis.sequential import InterimAnalysis, get_interim_seed_counts
from cfg_core.analysis.variant_result import Outcome, VariantResult
from cfg_core.evaluation.display_names import DISCRETE_METRICS
from cfg_core.evaluation.intervals import MIN_SAMPLES_PER_FEATURE
from cfg_core.utils.formatting import format_config_value

WEAK_EVALUATOR_ACCURACY = 0.8
_LOW_ACCURACY_FRACTION = 0.8  # Of the highest accuracy of any variant at any w.
_MAX_LISTED_CLASSES = 10
_IMPROVEMENT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class CheckInputs:
    """The parts of a verdict that the checks read.

    Attributes:
        ranking_inputs: The cells and the objective that were ranked.
        variant_results: The result of each variant, best first.
        interim_analysis: The last interim analysis of a sequential study, or None.
        recommendation: The recommended w of the best variant, and its scores.
        best_noun: The term for the best variant in messages.
    """

    ranking_inputs: RankingInputs
    variant_results: list[VariantResult]
    interim_analysis: InterimAnalysis | None
    recommendation: Recommendation
    best_noun: str

    @property
    def best(self) -> VariantResult:
        """The result of the first variant in the ranking."""
        return self.variant_results[0]


def check_grid_edge(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if the best variant is feasible, and extrapolation beyond its grid of w improves its objective."""
    inputs = check_inputs.ranking_inputs
    best = check_inputs.best
    if best.is_feasible and estimate_extrapolation_improvement(best) > _IMPROVEMENT_TOLERANCE:
        title = inputs.get_display_title(inputs.objective.score_name)
        trend = "rising" if inputs.objective.maximises else "falling"
        direction = "larger" if best.best_w > np.median(best.curves.w) else "smaller"
        advice = "Widen sample.w" if "scoring" in inputs.cells else "Add rows for such a w to the table"
        yield f"{title} is still {trend} at the grid's edge, so a {direction} w may be better. {advice}."


def check_feature_space_agreement(check_inputs: CheckInputs) -> Iterator[str]:
    """Yield a warning for each secondary feature space that contradicts the verdict of the first.

    A space does so if it rules out the best variant, or if that variant's loss at the selected w exceeds its optimum in
    that space by more than the tolerance. Nothing is checked if the best variant is infeasible.
    """
    inputs = check_inputs.ranking_inputs
    best = check_inputs.best
    if not best.is_feasible:
        return

    analysis_count = len(get_interim_seed_counts(inputs.max_seed_count))
    for feature_space in inputs.comparable_feature_spaces[1:]:
        ranking = rank_variants(inputs, feature_space, analysis_count=analysis_count)
        counterpart = next((result for result in ranking if result.variant_name == best.variant_name), None)
        if counterpart is None:
            continue

        weights = np.array([best.best_w, counterpart.best_w])
        selected_loss, optimal_loss = counterpart.curves.average_seeds().resample(weights).loss[:, 0]
        is_weight_worse = counterpart.scale.is_worse(selected_loss, optimal_loss, inputs.tolerance)
        if counterpart.outcome.is_ruled_out or is_weight_worse:
            yield (
                f"The feature spaces disagree: {feature_space} prefers {ranking[0].variant_name} at "
                f"w={ranking[0].best_w:.3g}."
            )


def check_sample_count(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn for each feature space that has fewer than `MIN_SAMPLES_PER_FEATURE` samples per dimension."""
    inputs = check_inputs.ranking_inputs
    sizes = inputs.select_cells("result").reindex(columns=["features", "count", "dimensions"])
    for feature_space, sample_count, feature_count in sizes.drop_duplicates().dropna().to_numpy():
        min_sample_count = MIN_SAMPLES_PER_FEATURE * feature_count
        if sample_count < min_sample_count:
            yield (
                f"The count is too small: {sample_count:.0f} samples for the {feature_count:.0f} features of "
                f"{feature_space}. {inputs.get_display_name('fid', feature_space)} is biased upwards, and single cells "
                f"get no interval. Raise sample.count to {min_sample_count:.0f} or more."
            )


def check_unsampled_classes(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if a class is too rare to get a sample at the study's sample count."""
    class_names = check_inputs.ranking_inputs.unsampled_classes
    if not class_names:
        return

    listed_names = ", ".join(class_names[:_MAX_LISTED_CLASSES])
    if len(class_names) > _MAX_LISTED_CLASSES:
        listed_names += ", …"
    class_counts = check_inputs.ranking_inputs.class_counts
    min_sample_count = -(-sum(class_counts) // min(class_counts))  # This is the division rounded up.
    yield (
        f"{len(class_names):,} class(es) are too rare to get a sample, so the scores leave them out: {listed_names}. "
        f"Raise sample.count to {min_sample_count} or more."
    )


def check_evaluator_accuracy(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn for each condition whose evaluator's accuracy on held-out data is below `WEAK_EVALUATOR_ACCURACY`."""
    first_scores = check_inputs.ranking_inputs.evaluator_scores
    later_scores = {f"The judge of {name}": scores for name, scores in first_scores.later_scores.items()}
    for subject, scores in {"The judge": first_scores, **later_scores}.items():
        if scores.accuracy is not None and scores.accuracy < WEAK_EVALUATOR_ACCURACY:
            yield (
                f"{subject} is weak: it is right on only {scores.accuracy:.0%} of held-out real data, so its "
                f"accuracy and its features say little. To improve it, {scores.remedy}."
            )


def check_copying(check_inputs: CheckInputs) -> Iterator[str]:
    """Yield one warning if a variant's fraction of copied training samples exceeds `MIN_COPYING_CUTOFF`.

    It names the variant with the highest fraction, among the best variant and those ruled out for copying.
    """
    inputs = check_inputs.ranking_inputs
    if not inputs.has_score("copied"):
        return

    copying_results = [result for result in check_inputs.variant_results if result.outcome is Outcome.COPYING]
    copied_by_variant = {
        result.variant_name: measure_copying(inputs, result) for result in [check_inputs.best, *copying_results]
    }
    variant_name = max(copied_by_variant, key=lambda name: np.nan_to_num(copied_by_variant[name]))
    copied = copied_by_variant[variant_name]
    if copied > MIN_COPYING_CUTOFF:
        verb = "copy" if copied > get_copying_cutoff(inputs) else "may copy"
        yield (
            f"Samples of “{variant_name}” {verb} the training set: {copied:.0%} lie as close to one training "
            f"sample as only 1% of held-out data does. {inputs.get_display_name('fid')} rewards that. "
            "Train for fewer steps, or on more data."
        )


def check_blocked_samples(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if a pipeline's safety checker blocked any samples."""
    max_fraction = check_inputs.ranking_inputs.mean_scores.blocked.max()
    if max_fraction > 0:
        yield (
            f"The safety checker blocked up to {max_fraction:.1%} of a cell's samples. They are excluded from its "
            "scores, so a cell with many is scored on fewer samples, which may be unrepresentative. "
            "The column blocked has each cell's fraction."
        )


def check_solver_convergence(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if doubling the solver steps changes the best variant's score by more than its interval's half-width.

    Only stored "doubled steps" cells are compared. The score is the objective's, or FID if that is a count.
    """
    inputs = check_inputs.ranking_inputs
    score_name = inputs.objective.score_name
    if score_name in DISCRETE_METRICS:
        score_name = "fid"  # Doubling the steps always doubles the forward pass count.

    points = check_inputs.best.mean_scores.set_index("w")
    doubled_cells = inputs.select_repeated_cells(check_inputs.best.cells, "doubled steps")
    doubled_scores = average_over_seeds(doubled_cells, inputs.score_ranges).set_index("w")[score_name]
    for w in points.index.intersection(doubled_scores.index):
        score, low, high = points.loc[w, [score_name, *get_interval_columns([score_name])]]
        if abs(doubled_scores[w] - score) > (high - low) / 2:
            yield (
                f"Doubling the solver's steps moves the {check_inputs.best_noun}'s "
                f"{inputs.get_display_name(score_name)} at w={format_config_value(w)} from {score:.3g} to "
                f"{doubled_scores[w]:.3g}, which is more than its interval. The verdict partly reflects the solver's "
                "error; raise sample.steps."
            )


def check_pass_budget(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn for each variant that took more forward passes than its `pass_budget`, which only a custom rule can."""
    inputs = check_inputs.ranking_inputs
    if not inputs.has_score("pass_budget"):
        return

    cells = inputs.ranked_cells
    for variant_name, pass_count in cells[cells.passes > cells.pass_budget].groupby("setting").passes.max().items():
        yield (
            f"“{variant_name}” took up to {pass_count:.4g} passes, so the costs are not equal. Its rule calls the "
            "network more often for some samples or weights than in the dry run that set its steps."
        )


def check_low_accuracy(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if accuracy has no minimum, and that at the recommended w is below 80% of the highest of any variant."""
    objective = check_inputs.ranking_inputs.objective
    accuracy = check_inputs.recommendation.point.accuracy
    max_accuracy = check_inputs.ranking_inputs.mean_scores.accuracy.max()
    if objective.min_accuracy is None and accuracy < _LOW_ACCURACY_FRACTION * max_accuracy:
        advice = " Set a constraint with score.min_accuracy." if objective.limit is None else ""
        yield (
            f"No accuracy is required, and the {check_inputs.best_noun}'s is {accuracy:.3f}, where another setting or "
            f"w reaches {max_accuracy:.3f}.{advice}"
        )


def check_completeness(check_inputs: CheckInputs) -> Iterator[str]:
    """Warn if result cells are excluded from the ranking, and if the compared variants have different seeds."""
    inputs = check_inputs.ranking_inputs
    excluded_cells = inputs.select_cells("result").drop(index=inputs.ranked_cells.index)
    if len(excluded_cells):
        first_cell = excluded_cells.iloc[0]
        # A cell has a row for each feature space, and is counted once.
        cell_count = len(excluded_cells.drop_duplicates(["setting", "seed", "w"]))
        yield (
            f"{cell_count} cell(s) are not ranked, since a curve needs a score for the same seeds at each w. "
            f"The first is {first_cell.setting} at w={format_config_value(first_cell.w)}."
        )

    analysis = check_inputs.interim_analysis
    results = analysis.contenders if analysis else check_inputs.variant_results
    seed_sets = {
        frozenset(result.seeds)
        for result in results
        if result.is_feasible and result.outcome not in (Outcome.NO_CURVE, Outcome.COPYING)
    }
    if len(seed_sets) > 1:
        yield (
            "The settings do not all have the same seeds. The ranking corrects for seeds that are good or bad for "
            "every setting, so it can differ from the order of the mean scores."
        )


# verdict.json stores these keys as `check`, so they must not change.
CHECKS: dict[str, Callable[[CheckInputs], Iterator[str]]] = {
    "edge": check_grid_edge,
    "spaces_disagree": check_feature_space_agreement,
    "small_count": check_sample_count,
    "unsampled_classes": check_unsampled_classes,
    "weak_judge": check_evaluator_accuracy,
    "copying": check_copying,
    "blocked": check_blocked_samples,
    "few_steps": check_solver_convergence,
    "over_budget": check_pass_budget,
    "low_accuracy": check_low_accuracy,
    "incomplete": check_completeness,
}
