"""The verdict: the recommended variant and weight, the certainty of the ranking, and their form in verdict.json."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from cfg_core.analysis.certainty_text import describe_certainty, describe_copying
from cfg_core.analysis.checks import CHECKS, CheckInputs
from cfg_core.analysis.copying import find_copying_variants
from cfg_core.analysis.curves import format_variant_name, get_interval_columns
from cfg_core.analysis.formatting import format_score_with_interval
from cfg_core.analysis.ignored_conditions import describe_ignored_condition
from cfg_core.analysis.next_step_text import describe_next_step
from cfg_core.analysis.ranking import compute_frontiers, rank_variants
from cfg_core.analysis.ranking_inputs import UNNAMED_FEATURE_SPACE, RankingInputs
from cfg_core.analysis.ranking_rows import RankingRow, build_ranking_rows
from cfg_core.analysis.recommendation import Recommendation, recommend_weight
from cfg_core.analysis.sequential import InterimAnalysis, run_sequential_test
from cfg_core.analysis.tie_break import TieBreakEstimate, estimate_tie_break
from cfg_core.analysis.variant_result import Outcome, VariantResult
from cfg_core.utils.formatting import format_config_value, format_duration

# The summary quotes these scores in addition to those of the objective.
_SUMMARY_SCORES = ("fid", "accuracy", "alignment", "condition_error", "reconstruction_error")


class VerdictLines(NamedTuple):
    """A verdict in words.

    Attributes:
        recommendation: The variant and the weight to use, or a statement that there is none.
        certainty: How certain that is, or why there is none.
        next_step: The work that would make it more certain, and its cost. It is empty for an invalid ranking, whose
            reason includes the remedy.
    """

    recommendation: str
    certainty: str
    next_step: str


@dataclass(eq=False)
class Verdict:
    """A ranking, and the recommendation, checks and text that are derived from it on demand.

    Attributes:
        ranking_inputs: The cells and the objective that were ranked.
        variant_results: The result of each variant, best first. There is at least one.
        interim_analysis: The last interim analysis of a sequential study, or None.
        pass_budget: The entry of `sample.passes` whose variants were ranked, or None.
        lower_budget_verdicts: The separate verdict of each lower entry of `sample.passes`, the highest first.
    """

    ranking_inputs: RankingInputs
    variant_results: list[VariantResult]
    interim_analysis: InterimAnalysis | None = None
    pass_budget: int | None = None
    lower_budget_verdicts: list["Verdict"] = field(default_factory=list)

    @property
    def budget_verdicts(self) -> list["Verdict"]:
        """This verdict, followed by those of the lower budgets."""
        return [self, *self.lower_budget_verdicts]

    @property
    def best(self) -> VariantResult:
        """The first variant of the ranking. It is recommended only if `has_winner` is True."""
        return self.variant_results[0]

    @property
    def ties(self) -> list[VariantResult]:
        """The variants after the best that are not ruled out: ties, untested ones and those that need more weights."""
        return [result for result in self.variant_results[1:] if not result.outcome.is_ruled_out]

    @cached_property
    def invalid_reason(self) -> str | None:
        """A message that explains why the ranking is meaningless, or None if it is valid.

        It is invalid if the evaluator is at chance, or if every variant copies or ignores its condition.
        """
        inputs = self.ranking_inputs
        evaluator_failure = inputs.evaluator_scores.failure_reason
        if evaluator_failure:
            return evaluator_failure

        if self.best.outcome is Outcome.COPYING:
            reason = describe_copying(self.variant_results)
            if any(result.outcome is not Outcome.COPYING for result in self.variant_results):
                reason += " The rest ignore the condition."
            return reason
        return describe_ignored_condition(inputs) if self.best.outcome is Outcome.UNCONDITIONAL else None

    @cached_property
    def best_recommendation(self) -> Recommendation:
        """The recommended weight of the best variant."""
        return recommend_weight(self.ranking_inputs, self.best)

    @cached_property
    def recommendations(self) -> dict[str, Recommendation]:
        """The recommended weight of every variant, by its name."""
        recommendations = {self.best.variant_name: self.best_recommendation}
        for result in self.variant_results[1:]:
            recommendations[result.variant_name] = recommend_weight(self.ranking_inputs, result)
        return recommendations

    @cached_property
    def ranking_rows(self) -> list[RankingRow]:
        """A row for each variant, best first. The first has the recommended weight."""
        return build_ranking_rows(self.ranking_inputs, self.variant_results, self.recommendations, self.is_confirmed)

    @property
    def has_winner(self) -> bool:
        """Whether the ranking is valid, and the best variant's recommended weight satisfies the constraint."""
        return not self.invalid_reason and self.best_recommendation.is_feasible

    @property
    def is_confirmed(self) -> bool:
        """Whether the recommendation is valid, and satisfied the constraint on new initial noise."""
        return self.best_recommendation.is_confirmed and not self.invalid_reason

    @cached_property
    def tie_break(self) -> TieBreakEstimate:
        """The additional data that would resolve the ties. The estimate is empty if the ranking is invalid."""
        if self.invalid_reason:
            return TieBreakEstimate()
        return estimate_tie_break(self.variant_results, self.ranking_inputs)

    @cached_property
    def frontiers(self) -> pd.DataFrame | None:
        """Each variant's optimal objective score (rows) at several limits of the constraint (columns).

        Variants that copy their training data are omitted. It is None if the ranking is invalid, or if no score is
        traded against the objective.
        """
        if self.invalid_reason or not self.ranking_inputs.trade_off_score:
            return None
        results = [result for result in self.variant_results if result.outcome is not Outcome.COPYING]
        return compute_frontiers(results, self.ranking_inputs.objective)

    @cached_property
    def diagnostic_warnings(self) -> list[dict[str, str]]:
        """The warnings of the diagnostic checks, each with the keys "check" and "message".

        If the ranking is invalid, only the check for copying runs, and only if the best variant is ruled out for it.
        The warnings that apply only to a lower budget come last, and name it.
        """
        check_ids = list(CHECKS)
        if self.invalid_reason:
            check_ids = ["copying"] if self.best.outcome is Outcome.COPYING else []

        check_inputs = CheckInputs(
            ranking_inputs=self.ranking_inputs,
            variant_results=self.variant_results,
            interim_analysis=self.interim_analysis,
            recommendation=self.best_recommendation,
            best_noun=self.best_noun,
        )
        warnings = []
        for check_id in check_ids:
            for message in CHECKS[check_id](check_inputs):
                warnings.append({"check": check_id, "message": message})

        lower_budget_warnings = []
        for verdict in self.lower_budget_verdicts:
            for warning in verdict.diagnostic_warnings:
                if warning not in warnings:
                    message = f"At {verdict.pass_budget} passes: {warning['message']}"
                    lower_budget_warnings.append(warning | {"message": message})
        return warnings + lower_budget_warnings

    @property
    def best_noun(self) -> str:
        """The noun for the first variant in messages: "winner" if it is recommended, and otherwise "first setting"."""
        return "winner" if self.has_winner else "first setting"

    @property
    def fid_qualifier(self) -> str:
        """The feature space and sample count that follow a FID, as in " in raw features at 1,000 samples".

        The feature space is omitted if it is unknown, or if the display name of the distance includes it.
        """
        cell = self.best.cells.iloc[0]
        is_in_display_name = self.ranking_inputs.get_display_name("fid").endswith(f"-{cell.features}")
        qualifier = ""
        if cell.features != UNNAMED_FEATURE_SPACE and not is_in_display_name:
            qualifier += f" in {cell.features} features"
        if pd.notna(cell.get("count")):
            qualifier += f" at {cell['count']:,.0f} samples"
        return qualifier

    @property
    def constraint_description(self) -> str:
        """The constraints as a phrase, such as "an accuracy of at least 0.950 and recall of at least 0.8"."""
        inputs = self.ranking_inputs
        first, *others = inputs.objective.split_constraints()
        limits = [first.to_gain(inputs.min_gain or 0), *(objective.limit for objective in others)]

        phrases = []
        for objective, limit in zip((first, *others), limits, strict=True):
            name = objective.constraint_name
            subject = "an accuracy" if name == "accuracy" else inputs.get_display_name(name)
            direction = "at most" if objective.at_most else "at least"
            number_format = ".3f" if name.partition(".")[0] == "accuracy" else ".4g"
            phrases.append(f"{subject} of {direction} {limit:{number_format}}")
        return " and ".join(phrases)

    @property
    def objective_description(self) -> str:
        """The objective as a phrase, such as "lowest FID"."""
        objective = self.ranking_inputs.objective
        direction = "highest" if objective.maximises else "lowest"
        return f"{direction} {self.ranking_inputs.get_display_name(objective.score_name)}"

    @cached_property
    def lines(self) -> VerdictLines:
        """The verdict in words. They are identical for every run of the same study, so they include no duration."""
        if self.invalid_reason:
            return VerdictLines("No setting can be recommended.", self.invalid_reason, next_step="")
        next_step = describe_next_step(
            self.variant_results, self.ranking_inputs, self.tie_break, self.best_recommendation
        )
        return VerdictLines(self._describe_recommendation(), self._describe_certainty(), next_step)

    @property
    def summary(self) -> str:
        """The three `lines` as one paragraph."""
        return " ".join(filter(None, self.lines))

    def describe_outcome(self, result: VariantResult) -> str:
        """Return the outcome of `result` as it appears in reports and in verdict.json."""
        if result.outcome is Outcome.INFEASIBLE and self.ranking_inputs.objective.limit_noun != "accuracy":
            return "misses the limit"
        return result.outcome.value

    def _describe_recommendation(self) -> str:
        """Name the variant and weight to use, with their scores, any confirmation and any copying of training data.

        If no weight is known to satisfy the constraint, it says so, and names the nearest variant and weight.
        """
        name = self.best.variant_name
        quoted_name = f"“{name}”" if "," in name else name
        selection = f"{quoted_name} with {self._format_recommended_point()}"
        if self.best_recommendation.is_feasible:
            status = "confirmed on fresh noise" if self.is_confirmed else "unconfirmed"
            warning = " It copies the training data." if find_copying_variants(self.ranking_inputs, [self.best]) else ""
            return f"Use {selection}, {status}.{warning}"

        if self.best.is_feasible:
            return f"No w is known to hold {self.constraint_description}; the nearest is {selection}."
        has_feasible_variant = any(result.is_feasible for result in self.variant_results)
        subject = "No ranked setting" if has_feasible_variant else "No setting"
        return f"{subject} reaches {self.constraint_description}; the nearest is {selection}."

    def _format_recommended_point(self) -> str:
        """Format the recommended weights and main scores with intervals, as in "w=2: FID 4.10 (3.90 to 4.30)"."""
        inputs = self.ranking_inputs
        point = self.best_recommendation.point
        summary_scores = (*inputs.objective.required_scores, *_SUMMARY_SCORES)

        phrases = []
        for name in inputs.reported_scores:
            if name.partition(".")[0] in summary_scores and pd.notna(point[name]):
                qualifier = self.fid_qualifier if name == "fid" else ""
                phrases.append(f"{inputs.get_display_name(name)} {format_score_with_interval(point, name)}{qualifier}")
        if len(phrases) > 1:
            phrases[-1] = f"and {phrases[-1]}"
        # The variant's name already has the later weights that the study varies.
        weight_columns = [name for name in inputs.variant_columns if name.startswith("w.")]
        fixed_columns = [name for name in weight_columns if f"{name}=" not in self.best.variant_name]
        later_weights = self.best.get_column_values(fixed_columns)
        return f"{format_variant_name({'w': point.w} | later_weights)}: {', '.join(phrases)}"

    def _describe_certainty(self) -> str:
        """Describe any failure of the weight, the outcomes of the other variants, and why a sequential study ended."""
        sentences = []
        recommendation = self.best_recommendation
        if not recommendation.is_feasible and len(recommendation.failed_confirmations):
            sentences.append(f"On fresh noise, w={format_config_value(recommendation.point.w)} missed the constraint.")
        sentences.append(describe_certainty(self.variant_results, self.ranking_inputs))
        analysis = self.interim_analysis
        if analysis:
            sentences.append(f"The study stopped at {analysis.seed_count} seeds, since {analysis.stop_reason}.")
        return " ".join(sentences)

    def describe_added_time(self) -> str:
        """Return a sentence with the duration of the work in `tie_break`, or "" if there is none or it is unknown."""
        cost = self.tie_break.cost
        if cost is None or cost.seconds is None:
            return ""
        return f"At the recorded speed, it takes one worker about {format_duration(cost.seconds)}."

    def to_json(self) -> dict[str, Any]:
        """Return the contents of verdict.json, as in docs/reference/output.md. Non-finite numbers become None."""
        inputs = self.ranking_inputs
        objective = inputs.objective
        best_record = None
        tie_rows = []
        other_rows = self.ranking_rows
        if not self.invalid_reason:
            best_row, *competitor_rows = self.ranking_rows
            best_record = self._serialize_variant(best_row)
            tie_rows = [row for row in competitor_rows if not row.result.outcome.is_ruled_out]
            other_rows = [row for row in competitor_rows if row.result.outcome.is_ruled_out]

        cost = self.tie_break.cost
        cost_record = {"model_count": cost.model_count, "cell_count": cost.cell_count} if cost else None
        sequential_record = None
        if self.interim_analysis:
            stop_reason = self.interim_analysis.stop_reason
            sequential_record = {"most": inputs.max_seed_count, "stopped": stop_reason.name.lower()}
        constraint_records = [
            {"name": item.constraint_name, "direction": item.constraint_key, "limit": item.limit}
            for item in objective.split_constraints()
            if item.effective_limit is not None
        ]

        record = {
            "summary": self.summary,
            "lines": self.lines._asdict(),
            "best": best_record,
            "confirmed": self.is_confirmed,
            "ties": [self._serialize_variant(row) for row in tie_rows],
            "others": [self._serialize_variant(row) for row in other_rows],
            "ranking": [] if self.invalid_reason else [self._serialize_row(row) for row in self.ranking_rows],
            "gap_unit": "fraction" if self.best.scale.sign else "score",
            "features": inputs.feature_spaces[0],
            "seeds": self.best.independent_seed_count,
            "seeds_needed": self.tie_break.seed_count,
            "count_needed": self.tie_break.sample_count,
            "cost": cost_record,
            "until_decided": sequential_record,
            "objective": {"name": objective.score_name, "direction": objective.objective_key},
            "constraint": next(iter(constraint_records), None),
            "min_accuracy": objective.min_accuracy,
            "tolerance": inputs.tolerance,
            "frontiers": self._serialize_frontiers(),
            "checks": self.diagnostic_warnings,
        }
        if self.pass_budget:
            record["pass_budget"] = self.pass_budget
        if self.lower_budget_verdicts:
            record["lower_budgets"] = [verdict.to_json() for verdict in self.lower_budget_verdicts]
        if objective.later_constraints:
            record["constraints"] = constraint_records
        return replace_nan_with_none(record)

    def _serialize_row(self, row: RankingRow) -> dict[str, Any]:
        """Return an entry of "ranking" in verdict.json, which has the unrounded numbers of the ranking table."""
        result = row.result
        gaps = [result.scale.gap_to_reported(gap) for gap in (row.gap, *row.gap_interval)]
        return {
            "setting": result.variant_name,
            "merit": row.optimum,
            **dict(zip(("gap", "gap_low", "gap_high"), gaps, strict=True)),
            "outcome": self.describe_outcome(result),
            "seeds": result.independent_seed_count,
            "meets_constraint": row.meets_constraint,
            "interpolated": row.is_interpolated,
        } | dict(row.point)

    def _serialize_variant(self, row: RankingRow) -> dict[str, Any]:
        """Return a variant's entry in verdict.json: its columns, recommended w, scores, checkpoints and outcome.

        The best variant has the scores of its recommendation, which may be a confirmation. Every other has those of its
        `row`, and also `behind` and `margin`: its gap to the best and the largest gap that is a tie, in the units of
        the objective score. Both are None for a variant that is ruled out for copying.
        """
        inputs = self.ranking_inputs
        result = row.result
        recommendation = self.recommendations[result.variant_name]
        point = recommendation.point.to_dict() if result is self.best else row.point
        score_names = dict.fromkeys(["fid", "accuracy", "alignment", *inputs.reported_scores])
        checkpoints = result.cells.checkpoint.dropna().unique().tolist() if "checkpoint" in result.cells else []

        record: dict[str, Any] = dict.fromkeys(("p", "schedule", "guidance"))
        record |= result.get_column_values(inputs.variant_columns)
        record |= {name: point.get(name) for name in ("w", *score_names, *get_interval_columns(score_names))}
        record |= {
            "meets_constraint": row.meets_constraint,
            "checkpoints": checkpoints,
            "outcome": None if self.invalid_reason else self.describe_outcome(result),
            "merit": inputs.objective.to_loss(result.optimal_loss),
            "merit_w": round(result.best_w, 3),
            "safe_w": recommendation.safe_w,
            "seeds": result.independent_seed_count,
        }
        if result is self.best:
            return record
        if result.outcome is Outcome.COPYING:
            return record | {"behind": None, "margin": None}

        # The file gives the gap and the margin in the units of the objective score.
        best_loss = self.best.optimal_loss
        margin = result.scale.get_reference_magnitude(best_loss) * result.scale.gap_to_relative(result.margin)
        return record | {"behind": result.optimal_loss - best_loss, "margin": margin}

    def _serialize_frontiers(self) -> list[dict[str, Any]]:
        """Return each variant's optimal score at several limits for verdict.json, or [] if `frontiers` is None."""
        if self.frontiers is None:
            return []
        objective = self.ranking_inputs.objective
        key = f"{objective.score_name}_at_{objective.constraint_name}"
        return [{"setting": name, key: row} for name, row in self.frontiers.to_dict("index").items()]


def replace_nan_with_none(value: Any) -> Any:
    """Replace NaN, infinities and `pd.NA` with None in nested dicts and lists, so that `value` is valid JSON."""
    if isinstance(value, dict):
        return {key: replace_nan_with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_nan_with_none(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value


def compute_verdict(inputs: RankingInputs) -> Verdict | None:
    """Rank the variants of `inputs` in the first feature space. Return None if no result cell has a score.

    A sequential study, which has `inputs.max_seed_count`, is ranked by `run_sequential_test`. Each budget of forward
    passes is ranked separately: the result is the verdict of the highest, and holds those of the others.
    """
    verdicts = []
    for pass_budget, budget_inputs in inputs.split_by_pass_budget().items():
        if not (budget_inputs.cells.purpose == "result").any():
            continue
        analysis = run_sequential_test(budget_inputs) if inputs.max_seed_count else None
        results = (
            analysis.variant_results if analysis else rank_variants(budget_inputs, budget_inputs.feature_spaces[0])
        )
        if results:
            verdicts.append(Verdict(budget_inputs, results, analysis, pass_budget))
    return replace(verdicts[0], lower_budget_verdicts=verdicts[1:]) if verdicts else None
