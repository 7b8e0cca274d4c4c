"""The sentences that accompany a verdict in the report, the console and the summaries."""

import math
from itertools import product

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.formatting import format_score
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.variant_result import Outcome
from cfg_core.analysis.verdict import Verdict
from cfg_core.evaluation.config import ObjectiveConfig
from cfg_core.reporting.ranking_table import format_optimum_title, has_gaps
from cfg_core.utils.formatting import format_config_value

_SAME_WEIGHT_TOLERANCE = 0.02  # A smaller relative difference between two weights may come from rounding.


def label_verdict_lines(verdict: Verdict, has_duration: bool = False) -> dict[str, str]:
    """Return the non-empty lines of `verdict` that follow its recommendation, by their labels.

    With `has_duration`, the last includes the duration of the added work, which differs between runs of a study.
    """
    _, certainty, next_step = verdict.lines
    if has_duration:
        next_step = f"{next_step} {verdict.describe_added_time()}".strip()
    labels = ("How sure", "To be surer") if verdict.has_winner else ("Why", "What to do")
    return {label: text for label, text in zip(labels, (certainty, next_step), strict=True) if text}


def label_explanations(verdict: Verdict) -> dict[str, str]:
    """Return the selection rule of a valid `verdict`, and the reason for any recommended weight, by their labels."""
    if verdict.invalid_reason:
        return {}
    explanations = {"The rule": describe_selection_rule(verdict)}
    if verdict.has_winner and len(verdict.best.knots.w) > 1:
        explanations["Why this w"] = _describe_weight_choice(verdict)
    return explanations


def describe_selection_rule(verdict: Verdict) -> str:
    """Return the sentences that state the objective and the constraint by which `verdict` ranks the variants."""
    objective = verdict.ranking_inputs.objective
    subject = "The objective is"
    if any(result.outcome is Outcome.COPYING for result in verdict.variant_results):
        subject = "Among the settings that do not copy, the objective is"

    rule = f"{subject} the {_describe_constrained_objective(verdict)}"
    if objective.effective_limit is None:
        return f"{rule}, with no constraint."
    if objective.later_constraints:
        source = "are set by held-out real data" if objective.has_default_limits else "were given in the config"
        return f"{rule}. Those thresholds {source}."
    return f"{rule}. That threshold {_describe_limit_source(verdict.ranking_inputs)}."


def _describe_constrained_objective(verdict: Verdict) -> str:
    """Return the objective and any constraints as a phrase, such as "lowest FID with an accuracy of at least 0.950"."""
    objective = verdict.ranking_inputs.objective
    if objective.effective_limit is None:
        return verdict.objective_description
    if objective.constrains_accuracy and not objective.later_constraints:
        return f"{verdict.objective_description} with an accuracy of at least {objective.effective_limit:.3f}"
    return f"{verdict.objective_description} with {verdict.constraint_description}"


def _describe_weight_choice(verdict: Verdict) -> str:
    """Explain how the winner's recommended weight relates to its optimum, which a point of a figure may be nearer."""
    best = verdict.best
    row = verdict.ranking_rows[0]
    w = format_config_value(row.point["w"])
    subject = "The winner's curve" if best.min_gain is None else "Under the constraint, the winner's curve"
    optimum = f"{subject} has its {verdict.objective_description} at w={best.best_w:.3g}"
    if math.isclose(row.point["w"], best.best_w, rel_tol=_SAME_WEIGHT_TOLERANCE):
        return f"{optimum}."

    (best_sampled_index,) = best.knots.average_seeds().find_optimal_indices(best.min_gain)
    if best.min_gain is None or row.point["w"] == best.knots.w[best_sampled_index]:
        return f"{optimum}, which was not sampled. w={w} is the best that was."

    weight = f"The verdict's w={w}" if row.is_interpolated else f"Of the sampled values, w={w}"
    return (
        f"{optimum}. {weight} was chosen to keep a margin from the constraint, so that other runs meet it too. "
        "A point with less margin can score better."
    )


def _describe_limit_source(inputs: RankingInputs) -> str:
    """Return the phrase that completes "That threshold ..." with the origin of the constraint's limit.

    The origin is the evaluator's score on held-out real data, the default, or the user's config key.
    """
    objective = inputs.objective
    baseline_scores = {"accuracy": inputs.evaluator_scores.accuracy, "condition_error": inputs.evaluator_scores.error}
    if objective.limit == baseline_scores.get(objective.constraint_name):
        return "is the judge's own score on held-out real data"

    default = ConstrainedObjective.from_config(ObjectiveConfig(), baseline_scores)
    if (objective.constraint_name, objective.limit) == (default.constraint_name, default.limit):
        return "is the default for a judge that is nearly perfect on held-out real data"
    if objective.has_default_limits:
        return "is set by held-out real data"
    return f"was given as {objective.constraint_config_key}"


def collect_notices(analysis: Analysis) -> dict[str, list[str]]:
    """Collect the diagnostic warnings, unfinished work, early-stopped trials and notes of `analysis`.

    Returns:
        The distinct messages of each non-empty section, by section title.
    """
    checks = analysis.verdict.diagnostic_warnings if analysis.verdict else []
    pruned_trials: list[str] = []
    notes: list[str] = []
    for study in analysis.studies.values():
        notes.extend(study.notes)
        for model in study.manifest.models:
            if model.stopped:
                pruned_trials.append(format_variant_name(model.settings | {"seed": None}))

    sections = {
        "Checks": [check["message"] for check in checks],
        "Unfinished work": analysis.list_problems(),
        "Stopped early, for poor guided samples": pruned_trials,
        "Notes": notes,
    }
    return {title: list(dict.fromkeys(messages)) for title, messages in sections.items() if messages}


def describe_ranking_caption(verdict: Verdict) -> str:
    """Return a short caption with what a reader needs to interpret the ranking table of `verdict` on its own."""
    if verdict.invalid_reason:
        return "No setting can be recommended, so these scores are not a ranking."

    inputs = verdict.ranking_inputs
    sentences = [f"Settings ranked by their {_describe_constrained_objective(verdict)}."]
    if inputs.has_score("fid") and verdict.fid_qualifier:
        sentences.append(f"{inputs.get_display_name('fid')} is measured{verdict.fid_qualifier}.")
    if any(row.is_interpolated for row in verdict.ranking_rows):
        sentences.append("Scores are interpolated in w.")
    elif any(row.is_compared and len(row.result.knots.w) > 1 for row in verdict.ranking_rows):
        sentences.append(f"The {verdict.objective_description} is interpolated in w.")
    return " ".join(filter(None, [*sentences, _describe_intervals(verdict)]))


def _describe_intervals(verdict: Verdict) -> str:
    """Return a sentence on the intervals in the ranking table of `verdict`, or "" if its scores have none."""
    low_columns = [f"{name}_low" for name in verdict.ranking_inputs.reported_scores]
    seed_counts = {result.independent_seed_count for result in verdict.variant_results}
    if len(seed_counts) > 1:
        return "Parentheses give 95% intervals over seeds."
    if seed_counts != {1}:
        return f"Parentheses give 95% intervals over {seed_counts.pop()} seeds."
    if any(math.isfinite(row.point[column]) for row, column in product(verdict.ranking_rows, low_columns)):
        return "Parentheses give 95% intervals of the sampling error."
    return ""


def _list_column_notes(verdict: Verdict) -> list[str]:
    """Return the footnotes that define the optimum, the gap and the weight in the table of a valid `verdict`."""
    rows = verdict.ranking_rows
    is_constrained = verdict.ranking_inputs.objective.effective_limit is not None
    optimum_title = format_optimum_title(verdict)
    notes = []
    if any(row.is_compared for row in rows):
        domain = "any w that meets the constraint" if is_constrained else "any w"
        note = f"“{optimum_title}” decides the order. It is the best score on a setting's curve at {domain}."
        if any(len(row.result.seeds) > 1 for row in rows):
            mean = "geometric mean" if verdict.best.scale.sign else "mean"
            note += f" It is found for each seed, and the {mean} of those can differ from the best of the mean curve."
        notes.append(note)
    if has_gaps(verdict):
        note = f"The gap compares a setting's “{optimum_title}” with that of the first row."
        if any(row.result.margin >= 0 for row in rows):
            note += " If its interval reaches 0, the setting ties."
        notes.append(note)

    if any(row.meets_constraint for row in rows):
        note = "Every w to use is chosen by the same rule"
        note += ", which keeps a margin from the constraint." if is_constrained else "."
        notes.append(note)
    if any(row.is_interpolated for row in rows):
        notes.append("The scores at w are interpolated between the sampled values of w.")
    else:
        notes.append("The scores at w are measured, since each w is one of the sampled values.")
    if not all(row.meets_constraint for row in rows):
        notes.append("Where no w is known to meet the constraint, the scores are those of the nearest w.")
    return notes


def describe_confirmation(verdict: Verdict) -> str:
    """Explain why the scores of a confirmed `verdict` differ from those in the first row of its ranking table."""
    inputs = verdict.ranking_inputs
    score_name = inputs.objective.score_name
    score = format_score(score_name, verdict.best_recommendation.point[score_name])
    return (
        f"The verdict's {inputs.get_display_name(score_name)} of {score} was measured again on fresh noise. The "
        "table keeps the winner's earlier samples, so that all rows are comparable."
    )


def list_ranking_notes(verdict: Verdict) -> list[str]:
    """Return the footnotes that explain the columns, intervals and score names in the ranking table of `verdict`."""
    inputs = verdict.ranking_inputs
    notes = [] if verdict.invalid_reason else _list_column_notes(verdict)
    if verdict.is_confirmed:
        notes.append(describe_confirmation(verdict))
    elif verdict.has_winner:
        notes.append("Unconfirmed means that no fresh samples back the winner's scores, so luck may flatter them.")
    if _describe_intervals(verdict):
        notes.append(_describe_intervals(verdict))
    if inputs.has_score("passes"):
        notes.append("Passes are the forward passes of a network for each sample.")

    fid_name = inputs.get_display_name("fid")
    if inputs.has_score("fid") and fid_name != "FID":
        notes.append(
            f"{fid_name} is computed like FID, but not in Inception's features, so it cannot be compared with papers."
        )
    return notes
