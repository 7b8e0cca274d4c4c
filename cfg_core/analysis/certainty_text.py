"""The second line of a verdict: how the best variant compares with the others, and how certain that is."""

import math

from cfg_core.analysis.formatting import MIN_RELATIVE_GAP_FOR_FACTOR, format_gap
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.scale import LossScale
from cfg_core.analysis.variant_result import Outcome, VariantResult

_MAX_LISTED_NAMES = 5


def describe_certainty(results: list[VariantResult], inputs: RankingInputs) -> str:
    """Describe how the best variant compares with all others. Several others are counted, since the ranking names them.

    Args:
        results: The ranking, best first.
        inputs: The inputs from which it was computed.

    Returns:
        A few sentences. If the best variant is infeasible, they give its violation instead of a comparison.
    """
    best = results[0]
    if not best.is_feasible:
        sentences = [_describe_constraint_violation(best, inputs)]
    elif len(results) == 1:
        sentences = ["It is the only setting."]
    elif all(result.is_exact for result in results if not math.isnan(result.gap)):
        sentences = _describe_exact_comparison(results, inputs) + _describe_remaining_outcomes(results)
    else:
        sentences = _describe_tests(results, inputs) + _describe_remaining_outcomes(results)
    return " ".join(filter(None, [*sentences, _describe_shared_source(results), describe_copying(results)]))


def describe_copying(results: list[VariantResult]) -> str:
    """Return a sentence that names the `results` ruled out for copying training data, or "" if there are none."""
    copying_results = filter_by_outcome(results, Outcome.COPYING)
    if not copying_results:
        return ""
    predicate = "copies the training data, and is" if len(copying_results) == 1 else "copy the training data, and are"
    return f"{_format_names(copying_results)} {predicate} ruled out unless you set score.allow_copying=true."


def _describe_shared_source(results: list[VariantResult]) -> str:
    """Return the sentences that explain why seeds with one source count as one, or "" if no seeds share a source."""
    dependent_results = [result for result in results if result.has_shared_source]
    if not dependent_results:
        return ""
    subject = "each setting" if dependent_results == results else _format_names(dependent_results)
    return f"The seeds of {subject} share one source model, so they are not independent and count as one seed."


def find_violated_constraint(result: VariantResult) -> tuple[VariantResult, float]:
    """Return the tightest of `result.constraint_results` at the most nearly feasible sampled w, and its violation."""
    (index,) = result.knots.average_seeds().find_optimal_indices(result.min_gain)
    violated = result.find_tightest_constraint(result.knots.w[index])
    return violated, (violated.min_gain or 0) - violated.knots.gain[index].mean()


def find_limiting_weight(result: VariantResult) -> str:
    """Return "w.NAME" if `result` violates a constraint on a score of the later condition NAME, and otherwise "w"."""
    if result.is_feasible:
        return "w"
    violated, _ = find_violated_constraint(result)
    _, _, condition_name = violated.objective.constraint_name.partition(".")
    column = f"w.{condition_name}"
    return column if column in result.ranking_inputs.variant_columns else "w"


def group_by_limiting_weight(results: list[VariantResult]) -> dict[str, list[VariantResult]]:
    """Group the `results` that lack values of a weight by the column of that weight, from `find_limiting_weight`."""
    groups: dict[str, list[VariantResult]] = {}
    for result in filter_by_outcome(results, Outcome.GRID_LIMITED):
        groups.setdefault(find_limiting_weight(result), []).append(result)
    return groups


def _describe_constraint_violation(best: VariantResult, inputs: RankingInputs) -> str:
    """Return a sentence that states by how much the infeasible `best` violates a constraint."""
    violated, violation = find_violated_constraint(best)
    return f"It fell {violation:.2g} short in {inputs.get_display_name(violated.objective.constraint_name)}."


def _describe_exact_comparison(results: list[VariantResult], inputs: RankingInputs) -> list[str]:
    """Return a sentence on the worse variants and one on the ties, if any, for an objective that is an exact count."""
    score_name = inputs.get_display_name(inputs.objective.score_name)
    beaten_results = filter_by_outcome(results, Outcome.BEHIND)
    ties = filter_by_outcome(results, Outcome.TIE)

    sentences = []
    if beaten_results:
        sentences.append(f"By an exact count of {score_name}, it beats {format_name_or_count(beaten_results)}.")
    if ties:
        sentences.append(f"It has exactly as many {score_name} as {format_name_or_count(ties)}.")
    return sentences


def _describe_tests(results: list[VariantResult], inputs: RankingInputs) -> list[str]:
    """Return sentences on the variants that are significantly worse than the best, tied with it or untested."""
    best = results[0]
    compared_results = [result for result in results if result.is_feasible and not math.isnan(result.gap)]
    seed_counts = [result.independent_seed_count for result in [best, *compared_results]]
    replicates = _describe_replicates(min(seed_counts), max(seed_counts), inputs)

    sentences = []
    beaten_results = filter_by_outcome(results, Outcome.BEHIND)
    if beaten_results:
        sentences.append(f"{replicates}, it beats {format_name_or_count(beaten_results)} with 95% confidence.")

    ties = filter_by_outcome(results, Outcome.TIE)
    if ties:
        subject = "It" if beaten_results else f"{replicates}, it"
        sentences.append(f"{subject} ties with {format_name_or_count(ties)}, {_describe_tie_range(ties, inputs)}.")

    untested_results = filter_by_outcome(results, Outcome.UNTESTED)
    if untested_results:
        reason = _explain_missing_test(best, untested_results, inputs, has_single_seed=max(seed_counts) == 1)
        sentences.append(f"{reason}, so {format_name_or_count(untested_results)} may be as good.")
    return sentences


def _describe_replicates(min_seed_count: int, max_seed_count: int, inputs: RankingInputs) -> str:
    """Return the opening phrase that states how many seeds a test used, such as "Over 3 seeds" or "With one seed"."""
    if max_seed_count == 1:
        return "From the same noise" if inputs.has_external_models else "With one seed"
    if min_seed_count == max_seed_count:
        return f"Over {min_seed_count} seeds"
    return f"Over {min_seed_count} to {max_seed_count} seeds"


def _describe_tie_range(ties: list[VariantResult], inputs: RankingInputs) -> str:
    """Return a clause with the range of the confidence intervals of the gaps of `ties`.

    It advises "take any" only if every upper confidence bound is within the tolerance.
    """
    scale = ties[0].scale
    upper_bound = max(tie.gap + tie.margin for tie in ties)
    upper_text = format_gap_bound(upper_bound, scale)
    if upper_bound <= scale.relative_to_gap(inputs.tolerance):
        return f"which {'is' if len(ties) == 1 else 'are'} within {upper_text} of it with 95% confidence: take any"

    lower_text = format_gap_bound(min(tie.gap - tie.margin for tie in ties), scale)
    return f"which may be from {lower_text} better to {upper_text} worse"


def _explain_missing_test(
    best: VariantResult, untested_results: list[VariantResult], inputs: RankingInputs, has_single_seed: bool
) -> str:
    """Return a clause that explains why `untested_results` could not be tested against `best`.

    The reason is too few samples or seeds, or an objective score without per-sample values. `has_single_seed` is True
    if every compared variant has one seed.
    """
    score_name = inputs.objective.score_name
    if inputs.has_external_models and inputs.estimate_paired_error:
        if score_name == "fid":
            return "sample.count is too small to test the difference"
        return f"There is no test of {inputs.get_display_name(score_name)} on one set of samples"

    best_training_id = best.get_training_id(inputs)
    if has_single_seed and any(result.get_training_id(inputs) != best_training_id for result in untested_results):
        axes = "p or schedules" if {"p", "schedule"} & set(inputs.variant_columns) else "models"
        return f"With one seed this study cannot rank {axes}"
    return "There are too few repeats to test"


def _describe_remaining_outcomes(results: list[VariantResult]) -> list[str]:
    """Describe the variants that lack values of w, violate the constraint or ignore their condition."""
    sentences = []
    for column, limited_results in group_by_limiting_weight(results).items():
        names = format_name_or_count(limited_results)
        if column == "w":
            sentences.append(f"At values of w that were not sampled, {names} may be as good.")
        else:
            sentences.append(f"With a slightly larger {column}, {names} may meet the constraints and be as good.")

    single_point_results = filter_by_outcome(results, Outcome.NO_CURVE)
    if single_point_results:
        sentences.append(f"There are too few values of w to rank {format_name_or_count(single_point_results)}.")

    infeasible_results = filter_by_outcome(results, Outcome.INFEASIBLE)
    if infeasible_results:
        verb = "meets" if len(infeasible_results) == 1 else "meet"
        sentences.append(f"{_format_variant_count(infeasible_results)} never {verb} the constraint.")

    unconditional_results = filter_by_outcome(results, Outcome.UNCONDITIONAL)
    if unconditional_results:
        verb = "ignores" if len(unconditional_results) == 1 else "ignore"
        sentences.append(f"{_format_variant_count(unconditional_results)} {verb} the condition.")
    return sentences


def filter_by_outcome(results: list[VariantResult], *outcomes: Outcome) -> list[VariantResult]:
    """Return the `results` that have one of `outcomes`."""
    return [result for result in results if result.outcome in outcomes]


def _format_names(results: list[VariantResult]) -> str:
    """List the quoted variant names, as in "“a”, “b” and “c”". Those beyond `_MAX_LISTED_NAMES` become "N more"."""
    names = [f"“{result.variant_name}”" for result in results[:_MAX_LISTED_NAMES]]
    if len(results) > _MAX_LISTED_NAMES:
        names.append(f"{len(results) - _MAX_LISTED_NAMES} more")
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _format_variant_count(results: list[VariantResult]) -> str:
    """Format the number of `results` as "1 other setting" or "N other settings"."""
    return "1 other setting" if len(results) == 1 else f"{len(results)} other settings"


def format_name_or_count(results: list[VariantResult]) -> str:
    """Return the quoted variant name if there is one result, and otherwise "N other settings"."""
    return _format_names(results) if len(results) == 1 else _format_variant_count(results)


def format_gap_bound(gap: float, scale: LossScale) -> str:
    """Format the magnitude of a bound on a gap as a percentage that is rounded up to an integer of at least 1.

    A ratio of 10 or more is formatted as a factor, and a gap on a linear `scale` as a difference.
    """
    magnitude = abs(scale.gap_to_relative(gap))
    if not scale.sign or magnitude >= MIN_RELATIVE_GAP_FOR_FACTOR:
        return format_gap(gap, scale).removeprefix("-")
    return f"{max(1, math.ceil(100 * magnitude - 1e-6)):,}%"
