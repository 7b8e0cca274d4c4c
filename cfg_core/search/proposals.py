"""The record of what a study's strategies have proposed, which is the mutable part of a plan."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from cfg_core.analysis.variant_id import VariantId
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.models.specs import FlowSpec
from cfg_core.search.distillation import Distillation
from cfg_core.search.joint_search import JointSearch
from cfg_core.search.variant import PlannedEvaluation, Purpose, Trial, Variant


class Proposals:
    """The trials, variants, searches and evaluations proposed so far. Its properties are read-only views."""

    def __init__(self) -> None:
        self._trials: dict[str, Trial] = {}
        self._variants: list[Variant] = []
        self._variants_by_id: dict[VariantId, Variant] = {}
        self._searches: list[JointSearch] = []
        self._evaluations: dict[tuple[Variant, Purpose, str], PlannedEvaluation] = {}
        self._rejection_counts: Counter[str] = Counter()
        self._forward_passes_by_key: dict[str, int] = {}
        self._finished_strategies: set[Hashable] = set()
        self._contenders: frozenset[Variant] | None = None
        self._seeds_exceed_budget = False
        self._distillation: Distillation | None = None
        self._has_missing_students = False

    @property
    def trials(self) -> Mapping[str, Trial]:
        """The trials by key, including those that were pruned."""
        return MappingProxyType(self._trials)

    @property
    def variants(self) -> Sequence[Variant]:
        """The variants, in the order of the manifest's curves."""
        return tuple(self._variants)

    @property
    def searches(self) -> Sequence[JointSearch]:
        """The joint searches, including those of pruned trials."""
        return tuple(self._searches)

    @property
    def evaluations(self) -> Iterable[PlannedEvaluation]:
        """The evaluations, including those of pruned trials."""
        return self._evaluations.values()

    @property
    def rejection_counts(self) -> Mapping[str, int]:
        """The number of cells that cannot be sampled, by reason."""
        return MappingProxyType(self._rejection_counts)

    @property
    def seeds_exceed_budget(self) -> bool:
        """Whether `sample.budget` is what prevents more seeds."""
        return self._seeds_exceed_budget

    @property
    def distillation(self) -> Distillation | None:
        """The students of the verdict's model and their cells, or None if there are none."""
        return self._distillation

    @property
    def has_missing_students(self) -> bool:
        """Whether the verdict has a winner whose students are neither stored nor trained in this run."""
        return self._has_missing_students

    def set_distillation(self, distillation: Distillation | None) -> None:
        """Replace the students of the verdict's model. None records that they are missing."""
        self._distillation = distillation
        self._has_missing_students = distillation is None

    def add_trial(self, trial: Trial) -> None:
        """Add `trial`, unless there is one with its key."""
        self._trials.setdefault(trial.key, trial)

    def add_variant(self, variant: Variant) -> None:
        """Add `variant` to those that are ranked."""
        self._variants.append(variant)
        self._variants_by_id.setdefault(variant.id, variant)

    def has_variant(self, variant_id: VariantId) -> bool:
        """Return True if a variant with `variant_id` has been added."""
        return variant_id in self._variants_by_id

    def get_variant(self, variant_id: VariantId) -> Variant:
        """Return the first variant that was added with `variant_id`, or raise `KeyError` if there is none."""
        return self._variants_by_id[variant_id]

    def add_search(self, search: JointSearch) -> None:
        """Add a joint search. Its winner is added as a variant when it finishes."""
        self._searches.append(search)

    def add_evaluation(self, variant: Variant, purpose: Purpose, task: EvaluationTask) -> EvaluationTask:
        """Add `task` for `variant` and `purpose`, and return it.

        If they already have a task with the same key, that task is returned and nothing is added.
        """
        evaluation = PlannedEvaluation(variant, purpose, task)
        return self._evaluations.setdefault((variant, purpose, task.key), evaluation).task

    def add_rejection(self, reason: str, cell_count: int) -> None:
        """Record that `cell_count` more cells cannot be sampled, for `reason`."""
        self._rejection_counts[reason] += cell_count

    def add_seeds(self, variant: Variant, models: Sequence[FlowSpec], tasks: Sequence[EvaluationTask]) -> None:
        """Append `models` to `variant` in place, add their specs to its trial, and add `tasks` as ranked evaluations.

        Args:
            variant: A variant of trained models.
            models: The model of each new seed.
            tasks: The evaluation tasks of `models`. The trial also gets the weak models that they need.
        """
        variant.models += tuple(models)

        trial = self._trials[variant.trial_key]
        weak_models = filter(None, (task.auxiliary_networks.weak for task in tasks))
        specs_by_key = {spec.key: spec for spec in trial.specs}
        for model in (*models, *weak_models):
            specs_by_key[model.training_spec.key] = model.training_spec
        self._trials[trial.key] = replace(trial, specs=tuple(specs_by_key.values()))

        for task in tasks:
            self.add_evaluation(variant, "result", task)

    def set_contenders(self, variants: Iterable[Variant]) -> None:
        """Record that only `variants` may still get more seeds."""
        self._contenders = frozenset(variants)

    def is_contender(self, variant: Variant) -> bool:
        """Return True if the sequential test has not ruled out `variant`, so that it may get more seeds."""
        return self._contenders is None or variant in self._contenders

    def mark_seeds_over_budget(self) -> None:
        """Record that `sample.budget` is too small for the next seeds."""
        self._seeds_exceed_budget = True

    def allocate_forward_passes(self, tasks: Iterable[EvaluationTask]) -> None:
        """Charge `tasks` to the budget, whether or not their results are stored. Each key is charged once.

        This does not check the budget: see `Plan.fits_budget`.
        """
        self._forward_passes_by_key |= {task.key: task.forward_pass_count for task in tasks}

    def count_forward_passes(self, additional_tasks: Iterable[EvaluationTask] = ()) -> int:
        """Return the number of forward passes that are allocated, or would be with `additional_tasks`."""
        forward_passes_by_key = self._forward_passes_by_key | {
            task.key: task.forward_pass_count for task in additional_tasks
        }
        return sum(forward_passes_by_key.values())

    def mark_finished(self, strategy: Hashable) -> None:
        """Record that the function `strategy` will propose nothing more."""
        self._finished_strategies.add(strategy)

    def is_finished(self, strategy: Hashable) -> bool:
        """Return True if `strategy` has been marked as finished."""
        return strategy in self._finished_strategies
