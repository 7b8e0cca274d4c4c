"""The last line of a verdict: the work that would make it surer and its cost, or the remedy if nothing is feasible."""

import numpy as np

from cfg_core.analysis.certainty_text import (
    filter_by_outcome,
    find_limiting_weight,
    find_violated_constraint,
    format_gap_bound,
    format_name_or_count,
    group_by_limiting_weight,
)
from cfg_core.analysis.cost import Cost
from cfg_core.analysis.forecast import MAX_ADDED_SEEDS, MAX_COUNT_FACTOR
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.recommendation import Recommendation
from cfg_core.analysis.tie_break import TieBreakEstimate
from cfg_core.analysis.variant_result import Outcome, VariantResult
from cfg_core.utils.formatting import format_config_value, format_count


def describe_next_step(
    results: list[VariantResult], inputs: RankingInputs, tie_break: TieBreakEstimate, recommendation: Recommendation
) -> str:
    """Describe the work that would decide the ranking or, if it is decided, that would confirm the recommended weight.

    Args:
        results: A valid ranking, best first.
        inputs: The inputs from which it was computed.
        tie_break: The result of `estimate_tie_break`.
        recommendation: The recommendation of the best variant.
    """
    best = results[0]
    if not recommendation.is_feasible:
        if recommendation.next_w:
            return f"Sample w={format_config_value(recommendation.next_w)}, where its curve meets the constraint."
        return _describe_remedies(best, inputs)

    sentences = [
        _describe_tie_break(results, inputs, tie_break) or _describe_missing_data(results, inputs),
        _describe_missing_later_weights(results, inputs),
        _describe_better_unsampled_weight(best, inputs, recommendation),
    ]
    if any(sentences):
        return " ".join(filter(None, sentences))
    if recommendation.is_confirmed:
        return "No more work is needed to decide it."
    cost = _describe_cost(Cost(model_count=0, cell_count=len(best.seeds)), inputs)
    return f"Score it again on fresh samples, since those that selected it may flatter it. {cost}"


def _describe_remedies(best: VariantResult, inputs: RankingInputs) -> str:
    """Return a sentence with the changes that could let `best` satisfy the constraint that it violates."""
    violated, _ = find_violated_constraint(best)
    objective = violated.objective

    remedies = []
    column = find_limiting_weight(best)
    if column != "w":
        remedies.append(f"try a larger {_format_weight_key(column, inputs)}")
    elif best.outcome is Outcome.GRID_LIMITED:
        remedies.append("try a larger w" if violated.is_gain_increasing(best.best_w) else "try a smaller w")
    remedies.append("try another model" if inputs.has_external_models else "train for longer")
    remedies.append(f"or {'raise' if objective.at_most else 'lower'} {objective.constraint_config_key}")
    sentence = ", ".join(remedies)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _describe_tie_break(results: list[VariantResult], inputs: RankingInputs, tie_break: TieBreakEstimate) -> str:
    """Return advice on the seeds, samples or values of w that would resolve the ties, or "" if none is needed.

    It includes their cost or, if no count within the forecast's limits suffices, how much better a tie may be.
    """
    best = results[0]
    ties = filter_by_outcome(results, Outcome.TIE)
    if tie_break.needs_finer_grid:  # The grid is refined first, since a coarse curve also amplifies the noise.
        replicates = "samples" if inputs.has_external_models else "seeds"
        cost = _describe_weight_cost([best, *ties], inputs)
        return f"More values of w near {best.best_w:.2g} are needed, and perhaps more {replicates} after that. {cost}"

    if tie_break.is_unaffordable:
        max_data = f"{MAX_ADDED_SEEDS} added seeds"
        if inputs.has_external_models:
            max_data = f"{MAX_COUNT_FACTOR} times the samples"
        bound = format_gap_bound(min(tie.gap - tie.margin for tie in ties), best.scale)
        return f"Even {max_data} may leave this undecided. With 95% confidence, no tie is more than {bound} better."

    if tie_break.cost is None:
        return ""
    cost = _describe_cost(tie_break.cost, inputs)
    if tie_break.seed_count is None:
        return f"About {tie_break.sample_count:,} samples in each cell would decide it, 4 times in 5. {cost}"

    added_seeds = format_count(tie_break.seed_count - len(best.seeds), "more seed")
    advice = f"About {added_seeds} would decide it, 4 times in 5. {cost}"
    if tie_break.is_for_testing:
        advice = f"A test needs {added_seeds}. {cost}"
    if "source_seed" in inputs.cells:
        advice += " Each added seed needs its own source model, so train.init must be a study that has it."
    if filter_by_outcome(results, Outcome.BEHIND) and inputs.is_finished and not inputs.max_seed_count:
        advice += f" It is less with 'sweep.seeds={{until_decided: {tie_break.seed_count}}}'."
    return advice


def _describe_missing_data(results: list[VariantResult], inputs: RankingInputs) -> str:
    """Return advice on the variants that could not be tested or that lack values of w, or "" if there are none."""
    if any(result.has_shared_source for result in results):
        return "For independent seeds, set train.init to a study that has several."

    coarse_results = group_by_limiting_weight(results).get("w", []) + filter_by_outcome(results, Outcome.NO_CURVE)
    if coarse_results:
        cost = _describe_weight_cost(coarse_results, inputs)
        return f"Sample more values of w for {format_name_or_count(coarse_results)}. {cost}"

    if not filter_by_outcome(results, Outcome.UNTESTED):
        return ""
    if not inputs.has_external_models:
        return "A test needs every setting to have the same two or more seeds."
    if inputs.objective.score_name == "fid":
        return "A test needs a larger sample.count."
    return "A test needs an objective that has a value for each sample, or several seeds."


def _describe_missing_later_weights(results: list[VariantResult], inputs: RankingInputs) -> str:
    """Return advice on the variants that narrowly violate a later condition's constraint, or "" if there are none."""
    sentences = []
    for column, limited_results in group_by_limiting_weight(results).items():
        if column == "w":
            continue
        weight = limited_results[0].cells[column].iloc[0]
        cell_count = sum(len(result.cells) for result in results if result.cells[column].iloc[0] == weight)
        sentences.append(
            f"Add values of {_format_weight_key(column, inputs)} just above {format_config_value(weight)}. "
            f"Each value is about {_format_cell_work(cell_count, inputs)}."
        )
    return " ".join(sentences)


def _format_weight_key(column: str, inputs: RankingInputs) -> str:
    """Return the config key of the weight in `column` or, for an imported table, the column itself."""
    return f"sample.{column}" if "scoring" in inputs.cells else column


def _describe_better_unsampled_weight(
    best: VariantResult, inputs: RankingInputs, recommendation: Recommendation
) -> str:
    """Suggest the interpolated weight if the sampled one is worse by more than the tolerance, or return ""."""
    next_w = recommendation.next_w
    if next_w is None:
        return ""

    interpolated_loss, sampled_loss = best.curves.resample(np.array([next_w, recommendation.point.w])).loss.mean(1)
    if not best.scale.is_worse(sampled_loss, interpolated_loss, inputs.tolerance):
        return ""
    direction = "higher" if inputs.objective.maximises else "lower"
    return (
        f"Its curve suggests a {direction} {inputs.get_display_name(inputs.objective.score_name)} at "
        f"w={format_config_value(next_w)}, which is worth sampling."
    )


def _describe_cost(cost: Cost, inputs: RankingInputs) -> str:
    """Return a sentence with the number of models to train and of cells to sample, or of table rows to add."""
    work = _format_cell_work(cost.cell_count, inputs)
    if cost.model_count:
        work = f"{format_count(cost.model_count, 'model')} to train and {work}"
    return f"That is at most {work}." if inputs.max_seed_count else f"That is {work}."


def _describe_weight_cost(results: list[VariantResult], inputs: RankingInputs) -> str:
    """Return a sentence with the cost of adding one value of w to each of `results`."""
    cell_count = sum(len(result.seeds) for result in results)
    return f"Each value is {_format_cell_work(cell_count, inputs)}."


def _format_cell_work(cell_count: int, inputs: RankingInputs) -> str:
    """Format `cell_count` as a number of cells to sample or, for an imported table, of rows to add."""
    if "scoring" in inputs.cells:  # An imported table does not have this column.
        return f"{format_count(cell_count, 'cell')} to sample"
    return f"{format_count(cell_count, 'row')} to add to the table"
