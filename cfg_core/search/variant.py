"""The elements of a plan: trials, variants and planned evaluations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from cfg_core.analysis.variant_id import VariantId
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.base import Model, SamplerConfig
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.storage.store import Record

Purpose = Literal["result", "confirmation", "doubled steps"]


@dataclass(frozen=True, eq=False)
class Trial:
    """The networks of one point of the sweep, or one guiding classifier.

    Attributes:
        key: The key of the spec with seed 0, or of the guiding classifier.
        columns: Its values in the columns of the results.
        specs: The spec of each seed's model, and of any weak copies.
    """

    key: str
    columns: Record
    specs: tuple[TrainingSpec, ...]

    @property
    def flow_spec(self) -> FlowSpec | None:
        """The spec of its first seed's flow, or None if it trains a guiding classifier."""
        spec = self.specs[0]
        return spec if isinstance(spec, FlowSpec) else None

    @property
    def tasks(self) -> list[TrainModel]:
        """The training task of each network, in the order of `specs`."""
        return [TrainModel(spec, self.key) for spec in self.specs]


@dataclass(eq=False)
class Variant:
    """A trial's models and one sampler. Variants are what the verdict ranks.

    Attributes:
        trial_key: The key of the trial, or "" for an external model.
        models: A model for each seed. Only `Proposals.add_seeds` changes it.
        sampler: The sampler, or the options of a model that samples itself.
        columns: Its values in the columns of the results.
    """

    trial_key: str
    models: tuple[Model, ...]
    sampler: SamplerConfig
    columns: Record

    @cached_property
    def id(self) -> VariantId:
        """The identifier derived from `columns`, which equals the `variant_id` of its result in a ranking."""
        return VariantId.from_columns(self.columns)

    @property
    def has_weight(self) -> bool:
        """Whether its samples depend on the guidance weight."""
        return self.models[0].uses_weight(self.sampler)

    def get_rejection_reason(self, w: float) -> str | None:
        """Return why its models cannot be sampled at `w`, or None if they can."""
        return self.models[0].get_rejection_reason(w, self.sampler)


class PlannedEvaluation(NamedTuple):
    """An evaluation task that the results will list.

    Attributes:
        variant: The variant that it evaluates.
        purpose: Whether it is ranked ("result") or checks the winner.
        task: The evaluation task.
    """

    variant: Variant
    purpose: Purpose
    task: EvaluationTask
