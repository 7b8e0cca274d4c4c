"""A plan: the immutable inputs of a study, and queries on what its strategies have proposed."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.config.schema import StudyConfig
from cfg_core.config.training_space import SweepSpace
from cfg_core.data.dataset import Dataset
from cfg_core.evaluation.metrics.collection import get_metric_names
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import AuxiliaryNetworks, EvaluationTask, build_evaluation_task
from cfg_core.flow.guidance import Autoguidance
from cfg_core.flow.model import Branch
from cfg_core.flow.sampling import Sampler
from cfg_core.models.base import FlowModel, Model, SamplerConfig
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.specs import to_flow_spec
from cfg_core.search.dry_run import DryRunner
from cfg_core.search.joint_search import JointSearch
from cfg_core.search.precision import PrecisionPolicy
from cfg_core.search.proposals import Proposals
from cfg_core.search.sweep_state import SweepState
from cfg_core.search.variant import PlannedEvaluation, Trial, Variant
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.store import Record, Store

MISSING_STUDENTS_NOTE = "This verdict has no distilled students. Run cfg-core distill to train them."


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """The state of a study that all of its strategies share.

    No field is ever reassigned. A strategy extends the study through the methods of `proposals`, and records the
    decisions that later runs must repeat in `sweep_state`.

    Attributes:
        config: The study's config, with its defaults resolved.
        dataset: The real data.
        skipped_files: A note for each file in the data source that is not part of the data.
        evaluation_spec: How samples are evaluated.
        external_models: The external models. If there are any, no flow is trained.
        sweep_space: The points of the sweep, and the training spec at each.
        precision: Selects the float32 keys where `train.bf16=false` needs them.
        previous_counts: The sample counts of the previous runs that stored their samples in the output directory.
        previous_manifests: The manifests of the previous runs in the output directory.
        scheduler: Tracks which tasks are done, and holds their records.
        sweep_state: The stored decisions of an adaptive sweep.
        distills: Whether this run trains the missing students of the verdict's model.
        proposals: What the strategies have proposed in this run.

    Raises:
        InputError: If the objective or the constraint names a score that the study does not compute.
    """

    config: StudyConfig
    dataset: Dataset
    skipped_files: Sequence[str]
    evaluation_spec: EvaluationSpec
    external_models: Sequence[ExternalModel]
    sweep_space: SweepSpace
    precision: PrecisionPolicy
    previous_counts: tuple[int, ...]
    previous_manifests: Sequence[Manifest]
    scheduler: Scheduler
    sweep_state: SweepState
    distills: bool = False
    proposals: Proposals = field(default_factory=Proposals)

    def __post_init__(self) -> None:
        """Raise `InputError` if the objective or the constraint names a score that the study does not compute."""
        objective = ConstrainedObjective.from_config(self.config.score, {})
        objective.validate_scores_available(self._get_score_names(), "this study's cells will have")

    def _get_score_names(self, is_low_fidelity: bool = False) -> list[str]:
        """Return the score names that every evaluation has in the first feature space.

        If `is_low_fidelity` is True, they are those of a low-fidelity evaluation, which skips the expensive metrics.
        """
        names = get_metric_names(self.evaluation_spec, is_low_fidelity)
        if not is_low_fidelity and all(model.counts_forward_passes for model in self.external_models):
            names.append("passes")
        return names

    @property
    def can_use_low_fidelity(self) -> bool:
        """Whether a low-fidelity evaluation computes all scores that the objective and the constraint require."""
        objective = ConstrainedObjective.from_config(self.config.score, {})
        return set(objective.required_scores) <= set(self._get_score_names(is_low_fidelity=True))

    @cached_property
    def dry_runner(self) -> DryRunner:
        """Tests samplers and counts their forward passes, without trained models."""
        return DryRunner(self.dataset)

    @property
    def store(self) -> Store:
        """The study's output directory."""
        return self.scheduler.store

    @property
    def trials(self) -> Mapping[str, Trial]:
        """The proposed trials by key, including those that were pruned."""
        return self.proposals.trials

    @property
    def variants(self) -> Sequence[Variant]:
        """The proposed variants, including those of pruned trials."""
        return self.proposals.variants

    @property
    def searches(self) -> Sequence[JointSearch]:
        """The proposed joint searches, including those of pruned trials."""
        return self.proposals.searches

    @property
    def evaluations(self) -> list[PlannedEvaluation]:
        """The proposed evaluations of the trials that were not pruned."""
        pruned_keys = set(filter(self.sweep_state.is_pruned, self.trials))
        evaluations = self.proposals.evaluations
        return [evaluation for evaluation in evaluations if evaluation.variant.trial_key not in pruned_keys]

    @property
    def active_trials(self) -> list[Trial]:
        """The trials that were not pruned."""
        return [trial for trial in self.trials.values() if not self.sweep_state.is_pruned(trial.key)]

    @property
    def active_searches(self) -> list[JointSearch]:
        """The joint searches of the trials that were not pruned."""
        return [search for search in self.searches if not self.sweep_state.is_pruned(search.trial_key)]

    def fits_budget(self, tasks: Iterable[EvaluationTask], reserved_pass_count: int = 0) -> bool:
        """Return True if `sample.budget` also covers `tasks`, and `reserved_pass_count` forward passes after them.

        Forward passes that are already allocated count too, and each task key counts once. Nothing is allocated. The
        result is always True without a budget.
        """
        forward_pass_count = self.proposals.count_forward_passes(tasks) + reserved_pass_count
        return forward_pass_count <= (self.config.sample.budget or math.inf)

    def save_decisions(self) -> None:
        """Store the decisions of the sweep, the precision policy and the joint searches, for later runs to repeat."""
        self.sweep_state.save()
        self.precision.save()
        for search in self.searches:
            if search.decisions:
                self.store.write_json(search.file, {"made": search.decisions})

    @property
    def remaining_trial_count(self) -> int:
        """The number of points that Optuna has yet to suggest."""
        if self.external_models:
            return 0
        return max(0, (self.config.sweep.trials or 0) - len(self.sweep_state.suggestions))

    def build_task(self, model: Model, sampler: SamplerConfig, w: float, **overrides: Any) -> EvaluationTask:
        """Build the task that samples `model` with `sampler` at guidance weight `w` and scores the samples.

        `overrides` replace fields of the task, such as `count`. The task is not proposed, but a guiding classifier that
        it needs is added to `trials`.
        """
        task = build_evaluation_task(self.evaluation_spec, model, sampler, w, self._resolve_auxiliary_networks)
        if isinstance(sampler, Sampler) and sampler.guidance.uses_network and not sampler.solver.adaptive:
            overrides["measured_pass_count"] = self.dry_runner.count_forward_passes(model, sampler)
        return replace(task, previous_counts=self.previous_counts, **overrides)

    def _resolve_auxiliary_networks(self, model: FlowModel, sampler: Sampler, w: float) -> AuxiliaryNetworks:
        """Return the auxiliary networks that `sampler` needs at `w`, and add a guiding classifier to `trials`."""
        guidance = sampler.guidance
        branches = guidance.get_required_branches(w)

        weak = None
        if Branch.WEAK in branches:
            assert isinstance(guidance, Autoguidance)
            weak = to_flow_spec(model).build_weak_spec(guidance.weak_steps, guidance.weak_width)
            weak = self.precision.select_spec(weak, [weak])

        guide = None
        if Branch.CLASSIFIER in branches:
            guide = self.sweep_space.build_guide_spec(model.guide_schedule)
            self.proposals.add_trial(Trial(guide.key, {"schedule": str(guide.schedule)}, (guide,)))

        # An adaptive solver always computes in float32, and an external model chooses its own dtype.
        float32_only = False
        if model.checkpoint_file and not sampler.solver.adaptive:
            specs = filter(None, [to_flow_spec(model), weak])
            float32_only = any(map(self.precision.may_have_bf16_samples, specs))
        return AuxiliaryNetworks(weak, guide, float32_only)

    def add_weight(self, variant: Variant, w: float) -> list[EvaluationTask]:
        """Add the evaluation of `variant` at guidance weight `w` to `proposals`, and return the tasks.

        There is one task for each seed, except a seed of `model.samples` that has no file for `w`. The tasks are not
        submitted.
        """
        tasks = [self.build_task(model, variant.sampler, w) for model in variant.models if model.is_available_at(w)]
        return [self.proposals.add_evaluation(variant, "result", task) for task in tasks]

    def get_scores(self, task: EvaluationTask) -> Record | None:
        """Return the scores of `task` in the first feature space: {} if it diverged, and None if it is not stored."""
        return self.scheduler.records.get(task.key, {}).get("scores")

    @property
    def baseline(self) -> Record:
        """The evaluator's scores on held-out real data, or {} until they are measured."""
        return self.scheduler.records.get(self.evaluation_spec.baseline_file, {})

    @property
    def constrained_objective(self) -> ConstrainedObjective:
        """The objective and its constraint, whose default limit depends on `baseline`."""
        baseline = self.baseline if self.evaluation_spec.has_labels else {}
        return ConstrainedObjective.from_config(self.config.score, baseline)

    @property
    def notes(self) -> list[str]:
        """The distinct messages for the user about the data, the evaluation, skipped cells and external models."""
        notes = [*self.dataset.notes, *self.evaluation_spec.notes, *self.precision.notes]
        for reason, cell_count in self.proposals.rejection_counts.items():
            notes.append(f"Skipped {cell_count} cell(s) of {reason}.")

        if self.proposals.has_missing_students:
            notes.append(MISSING_STUDENTS_NOTE)

        for model in self.external_models:
            for note in model.notes:
                applies_to_all = all(note in other.notes for other in self.external_models)
                notes.append(note if applies_to_all else f"{model.name}: {note}")
        return list(dict.fromkeys(notes))


# The iterator that a strategy returns. It is resumed when every task of its last batch has completed or failed.
TaskBatches = Iterator[Sequence[Task]]
