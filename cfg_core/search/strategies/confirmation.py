"""Confirmation of the best variant: at the recommended w on new noise, and with twice the solver steps."""

from cfg_core.analysis.recommendation import Recommendation
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.flow.noise import derive_seed
from cfg_core.flow.sampling import Sampler
from cfg_core.models.base import Model
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.queries import BestVariant, query_best_variants
from cfg_core.search.variant import Purpose, Variant
from cfg_core.utils.formatting import format_config_value


def can_confirm(plan: Plan) -> bool:
    """Return True if `score.confirm` is set and the models can generate new samples."""
    return plan.config.score.confirm and all(model.can_generate for model in plan.external_models)


def confirm_winner(plan: Plan) -> TaskBatches:
    """Evaluate the best variant at the recommended w on new noise, and with twice the solver steps.

    Each entry of `sample.passes` has its own best variant.
    It does nothing unless `can_confirm` is True. A confirmation that violates the constraint changes the recommended w,
    so this repeats until there is no new task.

    Yields:
        The tasks of each attempt that fit `sample.budget`.
    """
    if not can_confirm(plan):
        return

    while True:
        previous_evaluation_count = len(plan.evaluations)
        batch: list[EvaluationTask] = []
        for best in query_best_variants(plan):
            for purpose, tasks in _build_tasks_by_purpose(plan, best).items():
                if plan.fits_budget([*batch, *tasks]):
                    batch += [plan.proposals.add_evaluation(best.variant, purpose, task) for task in tasks]

        if len(plan.evaluations) == previous_evaluation_count:
            return
        yield batch


def _build_tasks_by_purpose(plan: Plan, best: BestVariant) -> dict[Purpose, list[EvaluationTask]]:
    """Return the tasks that check `best` on each of its ranked seeds, by their purpose.

    "confirmation" samples the recommended w on new noise, and may be empty. "doubled steps" repeats the cell nearest to
    the best w with twice the solver steps, and is present only for a built-in sampler that `sample.steps` applies to.
    """
    models = [model for model in best.variant.models if model.seed in best.result.seeds]
    tasks_by_purpose: dict[Purpose, list[EvaluationTask]] = {
        "confirmation": _build_confirmation_tasks(plan, best.variant, models, best.recommendation)
    }

    sampler = best.variant.sampler
    if isinstance(sampler, Sampler) and not sampler.solver.adaptive and not plan.config.sample.passes:
        doubled_sampler = sampler.model_copy(update={"steps": 2 * sampler.steps})
        w = float(best.result.nearest_cells.w.iloc[0])
        tasks_by_purpose["doubled steps"] = [
            plan.build_task(model, doubled_sampler, w, is_low_fidelity=plan.can_use_low_fidelity) for model in models
        ]
    return tasks_by_purpose


def _build_confirmation_tasks(
    plan: Plan, variant: Variant, models: list[Model], recommendation: Recommendation
) -> list[EvaluationTask]:
    """Return a task on new noise for each of `models`, at the interpolated `recommendation.next_w`.

    If the same tasks at the best sampled w are all stored, those are returned instead. The result is [] if
    `recommendation` is already confirmed, has no next w, or has one that `variant` cannot be sampled at.
    """
    next_w = recommendation.next_w
    if next_w is None or recommendation.is_confirmed or variant.get_rejection_reason(next_w):
        return []

    # Each attempt uses new noise, since the noise of the failed attempts has influenced the choice of w.
    failed_weights = [format_config_value(w) for w in recommendation.failed_confirmations.w]
    noise_seeds = {model: derive_seed("confirmation", model.seed, *failed_weights) for model in models}

    def build_tasks(w: float) -> list[EvaluationTask]:
        """Return a task at `w` for each model, on its confirmation noise."""
        return [plan.build_task(model, variant.sampler, w, noise_seed=seed) for model, seed in noise_seeds.items()]

    tasks_at_sampled_weight = build_tasks(float(recommendation.point.w))
    plan.scheduler.load_records(tasks_at_sampled_weight)
    if all(map(plan.scheduler.is_done, tasks_at_sampled_weight)):
        return tasks_at_sampled_weight
    return build_tasks(next_w)
