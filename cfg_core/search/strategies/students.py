"""Distillation of the verdict's model: train the students, choose the w of each, and compare them on fresh noise."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cfg_core.analysis.non_inferiority import get_stage_repeat_counts, needs_more_repeats
from cfg_core.analysis.students import DistillationResults
from cfg_core.config.distillation import DistillConfig
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.execution.tasks.cells.student import StudentEvaluationTask
from cfg_core.execution.tasks.sample_trajectories import WeightDistribution, build_trajectory_tasks
from cfg_core.flow.sampling import Sampler
from cfg_core.flow.students import build_student_sampler
from cfg_core.models.base import FlowModel
from cfg_core.models.students import has_built_in_network
from cfg_core.registry import SOLVERS
from cfg_core.search.distillation import Distillation, apply_distill_defaults, build_student_task
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.queries import BestVariant, build_analysis, query_winner
from cfg_core.search.variant import PlannedEvaluation, Purpose, Variant


def distill_winner(plan: Plan) -> TaskBatches:
    """Distill the verdict's model, unless the config has no `distill` section or the verdict recommends nothing.

    If `plan.distills` is False, nothing is computed: the students are proposed only if all their results are stored.

    Yields:
        The tasks of the students and of their curves over w, and then those of their repeats.
    """
    best = query_winner(plan) if plan.config.distill else None
    if not plan.config.distill or not best:
        return

    distillation = _propose_students(plan, plan.config.distill, best)
    plan.proposals.set_distillation(distillation)
    for tasks in _iter_batches(plan, distillation, best):
        plan.scheduler.load_records(tasks)
        if not plan.distills and not all(map(plan.scheduler.is_done, tasks)):
            plan.proposals.set_distillation(None)
            return
        yield tasks

    for task in distillation.training_tasks.values():
        plan.scheduler.register_tasks(task.trajectory_tasks)  # `prune` retains them, for students of other steps.


def _propose_students(plan: Plan, config: DistillConfig, best: BestVariant) -> Distillation:
    """Return the distillation of the first ranked seed of `best`, with its students and baselines but no cells."""
    model = next(model for model in best.variant.models if model.seed == best.result.cells.seed.iloc[0])
    sampler = best.variant.sampler
    assert isinstance(model, FlowModel)
    assert isinstance(sampler, Sampler)
    config = apply_distill_defaults(config, model, plan.evaluation_spec.count)
    distillation = Distillation(config, replace(best.variant, models=(model,)))

    weights = _get_weight_distribution(plan, best, model)
    # A cell at w = 0 or w = 1 may skip a branch, and so lack an auxiliary network.
    guided_task = plan.build_task(model, sampler, (weights.low + 1) / 2 if weights.high == 1 else weights.high)
    assert isinstance(guided_task, FlowEvaluationTask)
    shards = build_trajectory_tasks(guided_task, weights, config.trajectories or 0, not plan.config.train.bf16)
    for step_count in config.steps:
        training_task = build_student_task(config, step_count, shards)
        student_sampler = build_student_sampler(step_count, training_task.spec.weight_range)
        columns = {"guidance": str(student_sampler.guidance), "solver": "euler", "steps": step_count, "grid": "linear"}
        student = Variant("", (training_task.spec,), student_sampler, best.variant.columns | columns)
        distillation.students.append(student)
        distillation.training_tasks[student] = training_task

    distillation.baselines = build_baselines(plan, distillation.teacher, guided_task.w, config.steps)
    return distillation


def _get_weight_distribution(plan: Plan, best: BestVariant, model: FlowModel) -> WeightDistribution:
    """Return the range of w in which the study sampled `best`, or only its recommended w for a custom network."""
    recommended_w = float(best.recommendation.point.w)
    weights = [recommended_w]
    if has_built_in_network(model):
        weights += [
            task.w for variant, _, task in plan.evaluations if variant is best.variant and plan.get_scores(task)
        ]
    return WeightDistribution(float(min(weights)), float(max(weights)), recommended_w)


def build_baselines(plan: Plan, teacher: Variant, w: float, budgets: Sequence[int]) -> list[Variant]:
    """Return a variant of `teacher` with the Euler steps that fit each of `budgets` at `w`, or else the fewest."""
    assert isinstance(teacher.sampler, Sampler)
    sampler = teacher.sampler.model_copy(update={"solver": SOLVERS.build("euler")})
    guidance = sampler.guidance
    # The cost of a step is averaged, since a guidance interval makes some steps cheaper.
    step_pass_count = plan.build_task(teacher.models[0], sampler, w, count=1).forward_pass_count / sampler.steps

    baselines = []
    for step_count in sorted({max(1, int(budget / step_pass_count)) for budget in budgets}):
        if guidance.count_zero_velocity_steps(step_count) < step_count:
            columns = teacher.columns | {"solver": "euler", "steps": step_count}
            baselines.append(
                replace(teacher, sampler=sampler.model_copy(update={"steps": step_count}), columns=columns)
            )
    return baselines


def _iter_batches(plan: Plan, distillation: Distillation, best: BestVariant) -> TaskBatches:
    """Add the cells of `distillation` to it in batches, and yield their tasks: the curves, then the repeats."""
    curve_weights = best.result.knots.w.tolist()
    recommended_w = float(best.recommendation.point.w)
    study_seeds = [distillation.teacher.models[0].seed]

    tasks: list[Task] = list(distillation.training_tasks.values())
    for variant in (distillation.teacher, *distillation.baselines):
        tasks += _add_cells(plan, distillation, variant, "result", curve_weights, study_seeds)
    for student, training_task in distillation.training_tasks.items():
        low, high = training_task.spec.weight_range
        weights = curve_weights if low < high else [recommended_w]
        tasks += _add_cells(plan, distillation, student, "result", weights, study_seeds)
    repeat_counts = get_stage_repeat_counts(distillation.config.repeats or 0)
    stages = [distillation.repeat_seeds[start:stop] for start, stop in pairwise([0, *repeat_counts])]
    tasks += _add_cells(plan, distillation, distillation.teacher, "confirmation", [recommended_w], stages[0])
    yield tasks

    results = DistillationResults.from_analysis(build_analysis(plan))
    if results is None:
        return
    # Each student keeps the w that is chosen here, so that its repeats cannot influence it.
    weights_by_variant = {
        student: result.w for student, result in zip(distillation.students, results.students, strict=True)
    }
    for noise_seeds in stages:
        tasks = []
        for variant, w in weights_by_variant.items():
            if w is not None:
                tasks += _add_cells(plan, distillation, variant, "confirmation", [w], noise_seeds)
        yield tasks

        results = DistillationResults.from_analysis(build_analysis(plan))
        comparisons = [student.comparison for student in results.students if student.comparison] if results else []
        if not needs_more_repeats(comparisons):
            return
        weights_by_variant[distillation.teacher] = recommended_w


def _add_cells(
    plan: Plan,
    distillation: Distillation,
    variant: Variant,
    purpose: Purpose,
    weights: Sequence[float],
    noise_seeds: Sequence[int],
) -> list[EvaluationTask]:
    """Add a cell of `variant` for each of `weights` and of `noise_seeds` to `distillation`, and return the tasks."""
    training_task = distillation.training_tasks.get(variant)
    tasks: list[EvaluationTask] = []
    for w in weights:
        task: EvaluationTask
        if training_task:
            assert isinstance(variant.sampler, Sampler)
            spec = plan.evaluation_spec
            task = StudentEvaluationTask(
                spec, training_task.spec, w, spec.count, 0, variant.sampler, training_task=training_task
            )
        else:
            task = plan.build_task(variant.models[0], variant.sampler, w)
        tasks += [replace(task, noise_seed=seed) for seed in noise_seeds]

    distillation.evaluations += [PlannedEvaluation(variant, purpose, task) for task in tasks]
    return tasks
