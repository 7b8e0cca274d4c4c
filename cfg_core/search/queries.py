"""Typed queries by which a strategy reads a plan's results so far, in terms of the plan's variants.

They use the same analysis as the verdict, so a strategy and the verdict cannot disagree.
"""

from typing import NamedTuple

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.recommendation import Recommendation
from cfg_core.analysis.sequential import InterimAnalysis, run_interim_analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.variant_result import VariantResult, build_variant_results
from cfg_core.search.plan import Plan
from cfg_core.search.result_index import build_result_index
from cfg_core.search.variant import Variant


class InterimResult(NamedTuple):
    """The outcome of one interim analysis of the sequential test.

    Attributes:
        analysis: The ranking, and whether the test stops.
        contenders: The variants that it has not ruled out, the best first.
    """

    analysis: InterimAnalysis
    contenders: list[Variant]


class BestVariant(NamedTuple):
    """The variant that the verdict ranks first.

    Attributes:
        variant: The variant.
        result: Its curves and scores.
        recommendation: The w to use with it.
    """

    variant: Variant
    result: VariantResult
    recommendation: Recommendation


def query_variant_results(plan: Plan) -> dict[Variant, VariantResult]:
    """Return the unranked result of each variant of `plan` that has scores, in the first feature space."""
    inputs = _get_ranking_inputs(plan)
    if inputs is None:
        return {}
    results = build_variant_results(inputs, inputs.feature_spaces[0])
    return {plan.proposals.get_variant(result.variant_id): result for result in results}


def query_pass_budgets(plan: Plan) -> list[int | None]:
    """Return the budget of each separate ranking, as in `RankingInputs.split_by_pass_budget`, or [] without scores."""
    inputs = _get_ranking_inputs(plan)
    return list(inputs.split_by_pass_budget()) if inputs else []


def query_interim_result(
    plan: Plan, pass_budget: int | None, seed_count: int, previous: InterimResult | None
) -> InterimResult | None:
    """Run an interim analysis of the sequential test.

    Args:
        plan: The plan whose results to analyze.
        pass_budget: The entry of `query_pass_budgets` whose variants to rank.
        seed_count: The number of seeds to include.
        previous: The preceding analysis, if any. The variants that it ruled out are excluded.

    Returns:
        The outcome, or None if there are no scores.
    """
    inputs = _get_ranking_inputs(plan)
    if inputs is None:
        return None
    budget_inputs = inputs.split_by_pass_budget()[pass_budget]
    analysis = run_interim_analysis(budget_inputs, seed_count, previous.analysis if previous else None)
    if analysis is None:
        return None
    contenders = [plan.proposals.get_variant(result.variant_id) for result in analysis.contenders]
    return InterimResult(analysis, contenders)


def query_best_variants(plan: Plan) -> list[BestVariant]:
    """Return the best variant of `plan` so far at each budget of passes, except where the ranking is invalid.

    The list has at most one entry without `sample.passes`. A variant may violate the constraint.
    """
    verdict = build_analysis(plan).verdict
    best_variants = []
    for budget_verdict in verdict.budget_verdicts if verdict else []:
        if not budget_verdict.invalid_reason:
            variant = plan.proposals.get_variant(budget_verdict.best.variant_id)
            best_variants.append(BestVariant(variant, budget_verdict.best, budget_verdict.best_recommendation))
    return best_variants


def query_winner(plan: Plan) -> BestVariant | None:
    """Return the variant that the verdict of `plan` recommends, or None if it recommends none."""
    verdict = build_analysis(plan).verdict
    if verdict is None or not verdict.has_winner:
        return None
    return BestVariant(plan.proposals.get_variant(verdict.best.variant_id), verdict.best, verdict.best_recommendation)


def build_analysis(plan: Plan) -> Analysis:
    """Analyze the results that `plan` has so far, without storing a manifest."""
    return Analysis.from_studies([StudyResults(plan.store, build_result_index(plan), dict(plan.scheduler.records))])


def _get_ranking_inputs(plan: Plan) -> RankingInputs | None:
    """Build the inputs for ranking the variants of `plan`, or return None while no completed cell has scores."""
    tasks = (evaluation.task for evaluation in plan.evaluations)
    has_scores = any(plan.get_scores(task) and plan.scheduler.is_done(task) for task in tasks)
    return build_analysis(plan).ranking_inputs if has_scores else None
