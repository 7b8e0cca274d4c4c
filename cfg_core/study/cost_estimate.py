"""Estimates of the forward passes, the disk space and the time that the remainder of a study requires."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from cfg_core.config.ranges import SearchRange
from cfg_core.execution import timing
from cfg_core.execution.batching import get_architecture_key
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.reference import MeasureReference
from cfg_core.execution.tasks.train_evaluator import TrainEvaluator
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.specs import FlowSpec, TrainingSpec, to_flow_spec
from cfg_core.search.budget import estimate_unplanned_forward_passes
from cfg_core.search.distillation import apply_distill_defaults
from cfg_core.search.plan import Plan
from cfg_core.training.posthoc_ema import TRACKED_LENGTHS
from cfg_core.training.worker import Worker


@dataclass
class CostEstimate:
    """The estimated cost of a study's remaining work.

    Attributes:
        forward_pass_count: The number of forward passes of the remaining sampling.
        is_approximate: Whether `forward_pass_count` depends on results that do not exist yet.
        seconds_by_stage: The time of each stage in one process, or None if it cannot be measured quickly.
        posthoc_ema_bytes: The disk space for post-hoc EMA.
        distillation_seconds: The time that `cfg-core distill` adds if it needs all its repeats. It is None if the
            config has no `distill` section, the students are finished, or the teacher is an external model.
    """

    forward_pass_count: int
    is_approximate: bool
    seconds_by_stage: dict[str, float] | None
    posthoc_ema_bytes: int
    distillation_seconds: float | None


def estimate_cost(plan: Plan, device: torch.device) -> CostEstimate:
    """Estimate the remaining cost of `plan`, by timing its networks on `device` or from its stored results."""
    planned_cost = plan.scheduler.count_remaining_forward_passes(EvaluationTask)
    unplanned_cost = estimate_unplanned_forward_passes(plan)
    forward_pass_count = round((planned_cost + unplanned_cost) * _get_trial_scale_factor(plan))

    if plan.external_models:
        seconds_by_stage = _extrapolate_stored_seconds(plan, forward_pass_count)
    else:
        seconds_by_stage = _measure_stage_seconds(plan, forward_pass_count, device)

    return CostEstimate(
        forward_pass_count=forward_pass_count,
        is_approximate=bool(unplanned_cost or plan.remaining_trial_count),
        seconds_by_stage=seconds_by_stage,
        posthoc_ema_bytes=_estimate_posthoc_ema_bytes(plan),
        distillation_seconds=_measure_distillation_seconds(plan, device),
    )


def _get_trial_scale_factor(plan: Plan) -> float:
    """Return the number of trials including those that Optuna has yet to suggest, divided by the current number.

    It scales a cost of the current trials to the whole sweep, and is 1 if no suggestion remains.
    """
    return 1 + plan.remaining_trial_count / max(1, len(plan.trials))


def _get_active_specs(plan: Plan) -> list[TrainingSpec]:
    """Return the training spec of every network of the unpruned trials, whether or not it is already trained."""
    specs: list[TrainingSpec] = []
    for trial in plan.active_trials:
        specs += trial.specs
    return specs


def _group_by_architecture(specs: Iterable[TrainingSpec]) -> list[list[TrainingSpec]]:
    """Group `specs` by `get_architecture_key`, so that only one network of each group must be built."""
    groups = defaultdict(list)
    for spec in specs:
        groups[get_architecture_key(spec)].append(spec)
    return list(groups.values())


def _extrapolate_stored_seconds(plan: Plan, forward_pass_count: int) -> dict[str, float] | None:
    """Estimate the seconds of `forward_pass_count` forward passes from the recorded durations of stored cells.

    An external model may be too large to load and time. The result has the single stage "sampling and scoring", or is
    None if no cell has scores yet.
    """
    scored_tasks = [evaluation.task for evaluation in plan.evaluations if plan.get_scores(evaluation.task)]
    if not scored_tasks:
        return None

    recorded_seconds = 0.0
    for task in scored_tasks:
        for file in task.output_files:
            recorded_seconds += plan.scheduler.records.get(file, {}).get("seconds", 0)
    recorded_pass_count = sum(task.forward_pass_count for task in scored_tasks)
    return {"sampling and scoring": forward_pass_count * recorded_seconds / recorded_pass_count}


def _measure_stage_seconds(plan: Plan, forward_pass_count: int, device: torch.device) -> dict[str, float]:
    """Estimate the remaining seconds of each stage by timing the study's networks on `device`.

    The stages are "training", "sampling", "decoding" and "features". `forward_pass_count` is the remaining sampling
    cost. If it is 0, the result has only "training".
    """
    worker = Worker(device, bf16=plan.config.train.bf16)
    training_seconds = _measure_training_seconds(plan, worker)
    if not forward_pass_count:
        return {"training": training_seconds}

    groups = _group_by_architecture(_get_active_specs(plan))
    flow_specs = [group[0] for group in groups if isinstance(group[0], FlowSpec)]
    total_pass_seconds = sum(timing.measure_forward_pass_seconds(spec, worker) for spec in flow_specs)

    evaluation_spec = plan.evaluation_spec
    guided_task = _build_typical_task(plan)
    generated_count = forward_pass_count * evaluation_spec.count / guided_task.forward_pass_count
    real_count = 0
    if plan.scheduler.get_unfinished_tasks(MeasureReference):
        real_count = (evaluation_spec.real_count or sum(evaluation_spec.data.counts)) + evaluation_spec.count

    return {
        "training": training_seconds * _get_trial_scale_factor(plan),
        "sampling": forward_pass_count * total_pass_seconds / len(flow_specs),
        "decoding": generated_count * timing.measure_decode_seconds(evaluation_spec, device),
        "features": (generated_count + real_count) * timing.measure_feature_seconds(evaluation_spec, device),
    }


def _build_typical_task(plan: Plan) -> EvaluationTask:
    """Build a guided cell of the first variant of `plan`."""
    variant = plan.variants[0] if plan.variants else plan.active_searches[0].representative_variant
    return plan.build_task(variant.models[0], variant.sampler, 2)


def _measure_distillation_seconds(plan: Plan, device: torch.device) -> float | None:
    """Estimate `CostEstimate.distillation_seconds` from the start, with the first variant in place of the winner.

    It counts the trajectories, the students' training, and the repeats of the teacher and of each student.
    """
    if not plan.config.distill or plan.proposals.distillation or plan.external_models:
        return None

    teacher_task = _build_typical_task(plan)
    teacher = to_flow_spec(teacher_task.model)
    evaluation_spec = plan.evaluation_spec
    config = apply_distill_defaults(plan.config.distill, teacher, evaluation_spec.count)
    worker = Worker(device, bf16=plan.config.train.bf16)

    repeated_count = (config.repeats or 0) * evaluation_spec.count
    teacher_pass_count = teacher_task.forward_pass_count / evaluation_spec.count
    pass_count = ((config.trajectories or 0) + repeated_count) * teacher_pass_count + repeated_count * sum(config.steps)
    sampling_seconds = pass_count * timing.measure_forward_pass_seconds(teacher, worker)

    student = teacher.model_copy(update={"batch_size": config.batch_size})
    step_count = len(config.steps) * (config.train_steps or 0)
    training_seconds = step_count * timing.measure_training_step_seconds(student, worker)

    seconds_per_sample = timing.measure_decode_seconds(evaluation_spec, device)
    seconds_per_sample += timing.measure_feature_seconds(evaluation_spec, device)
    return sampling_seconds + training_seconds + (1 + len(config.steps)) * repeated_count * seconds_per_sample


def _measure_training_seconds(plan: Plan, worker: Worker) -> float:
    """Estimate the seconds to train all unfinished models and evaluators from step 0, by timing each architecture."""
    specs = []
    for task_type in (TrainModel, TrainEvaluator):
        specs += [task.spec for task in plan.scheduler.get_unfinished_tasks(task_type)]

    seconds = 0.0
    for group in _group_by_architecture(specs):
        step_count = sum(spec.last_step for spec in group)
        seconds += timing.measure_training_step_seconds(group[0], worker) * step_count
    return seconds


def _estimate_posthoc_ema_bytes(plan: Plan) -> int:
    """Estimate the disk space of post-hoc EMA, in bytes, which is 0 if no model tracks averages.

    It counts each model's tracked averages, and one checkpoint for each EMA length that becomes a variant.
    """
    ema = plan.config.sample.ema
    if isinstance(ema, SearchRange):
        checkpoint_count = len(plan.config.sample.build_search_spaces())
    else:
        checkpoint_count = len([length for length in ema if length])

    total_bytes = 0
    for group in _group_by_architecture(spec for spec in _get_active_specs(plan) if spec.averages_file):
        network_bytes = sum(parameter.nbytes for parameter in group[0].build_network().parameters())
        total_bytes += len(group) * network_bytes * (len(TRACKED_LENGTHS) + checkpoint_count)
    return round(total_bytes * _get_trial_scale_factor(plan))
