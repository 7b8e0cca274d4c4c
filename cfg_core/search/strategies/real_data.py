"""Measurement of the real data. It runs first, so that an unusable evaluator stops a study early."""

from cfg_core.analysis.chance import EvaluatorScores
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.floor import ScoreHeldOutSamples
from cfg_core.execution.tasks.held_out_distances import MeasureHeldOutDistances
from cfg_core.execution.tasks.reference import MeasureReference
from cfg_core.execution.tasks.train_evaluator import build_evaluator_tasks
from cfg_core.search.plan import Plan, TaskBatches


def measure_real_data(plan: Plan) -> TaskBatches:
    """Train and test the evaluator, and then compute the statistics of the real data.

    Yields:
        The evaluator's training tasks and the baseline task, and then all other real-data tasks if the evaluator is
        usable.
    """
    evaluator_tasks = build_evaluator_tasks(plan.evaluation_spec)
    baseline_task = ValidateEvaluator(plan.evaluation_spec)
    if not all(map(plan.scheduler.is_done, evaluator_tasks)):
        yield [*evaluator_tasks, baseline_task]
        plan.scheduler.reload_records()  # Training an evaluator deletes the scores of a different one.

    yield [baseline_task]

    if not get_evaluator_failure(plan):
        yield build_real_data_tasks(plan.evaluation_spec)


def build_real_data_tasks(spec: EvaluationSpec) -> list[Task]:
    """Build every task of `spec` that depends only on the real data."""
    tasks: list[Task] = [*build_evaluator_tasks(spec), ValidateEvaluator(spec)]
    tasks += [MeasureReference(spec, space) for space in spec.spaces]
    if spec.data.has_samples:
        tasks.append(MeasureHeldOutDistances(spec))
    tasks += [ScoreHeldOutSamples(spec, space) for space in spec.floor_files]
    tasks += [ScoreHeldOutSamples(spec, space, spec.codec) for space in spec.codec_floor_files]
    return tasks


def get_evaluator_failure(plan: Plan) -> str | None:
    """Return why the evaluator's accuracy on real data makes it unusable, or None if it is usable or untested."""
    return EvaluatorScores.from_baseline(plan.baseline, plan.dataset.info, plan.config.score.judge).failure_reason


def get_real_data_failures(plan: Plan) -> list[str]:
    """Return the error message of each real-data task that failed in this run."""
    failures = [plan.scheduler.failures.get(task.key) for task in build_real_data_tasks(plan.evaluation_spec)]
    return [failure for failure in failures if failure]
