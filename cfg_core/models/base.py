"""The interface of every model that a study evaluates, whether the study trains it or loads it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cfg_core.flow.model import get_untrained_branch_reason
from cfg_core.flow.sampling import Sampler
from cfg_core.flow.schedules import Schedule

# A `Sampler` (guidance method and solver) or, for an external sampler, one entry of `sample.options`.
SamplerConfig = Sampler | dict[str, Any]


class Model(ABC):
    """The capabilities of a model. Callers query these, and never test the model's class.

    Attributes:
        seed: The training seed, which also selects the sampling noise.
        evaluation_task: The import path, as `module:class`, of the `EvaluationTask` subclass that samples and scores
            the model. It is a string because `cfg_core.execution` is a higher layer than this package.
        uses_study_sampler: Whether `sample.guidance`, `sample.solver`, `sample.steps`, `sample.grid` and
            `sample.shift` apply. If so, its `SamplerConfig` is a `Sampler`; otherwise it is a dictionary of options.
        accepts_options: Whether `sample.options` applies.
        can_generate: Whether the model can generate samples from new noise.
        counts_forward_passes: Whether its cells have the score `passes`.
        requires_sampler_check: Whether external code receives the seeds and w, so that a study must verify that they
            affect the samples.
    """

    if TYPE_CHECKING:  # At run time, pydantic would take the annotation for the first field of every subclass.
        seed: int

    evaluation_task: ClassVar[str]
    uses_study_sampler: ClassVar[bool] = False
    accepts_options: ClassVar[bool] = False
    can_generate: ClassVar[bool] = True
    counts_forward_passes: ClassVar[bool] = False
    requires_sampler_check: ClassVar[bool] = False

    @property
    @abstractmethod
    def key(self) -> str:
        """The cache key: a digest of all inputs that determine the model's samples."""

    @property
    def checkpoint_file(self) -> str | None:
        """The checkpoint that its training writes to the study's store, or None if the study does not train it."""
        return None

    @property
    def averaged_checkpoint_file(self) -> str | None:
        """The checkpoint of its post-hoc EMA weights in the study's store, or None if it uses none."""
        return None

    def get_sample_labels(self, count: int) -> np.ndarray | None:
        """Return the labels, (count,), of a cell's `count` samples, or None if the study's default labels apply."""
        return None

    def uses_weight(self, sampler: SamplerConfig) -> bool:
        """Return True if w affects the model's samples under `sampler`."""
        return True

    def is_available_at(self, w: float) -> bool:
        """Return False if the model has no cell at `w`, as when this seed has no sample file for it.

        Such a cell is skipped silently, whereas a reason from `get_rejection_reason` is reported to the user.
        """
        return True

    def get_rejection_reason(self, w: float, sampler: SamplerConfig) -> str | None:
        """Return why the model cannot be sampled at `w` with `sampler`, or None if it can. It loads no weights."""
        return None

    def validate_options(self, options: Mapping[str, Any]) -> None:
        """Raise an `InputError` if `options`, one entry of `sample.options`, is invalid for this model.

        An option is invalid if its name is unsupported, or if its value would disable w. The default accepts all
        options.
        """
        return


class FlowModel(Model):
    """A velocity field, which the study samples with cfg-core's guidance methods and solvers."""

    if TYPE_CHECKING:

        @property
        def p(self) -> float | None:
            """The probability of label dropout in training, or None if it is unknown."""

    evaluation_task: ClassVar[str] = "cfg_core.execution.tasks.cells.flow:FlowEvaluationTask"
    uses_study_sampler: ClassVar[bool] = True
    counts_forward_passes: ClassVar[bool] = True

    @property
    @abstractmethod
    def continuous_schedule(self) -> Schedule | None:
        """The continuous noise schedule, or None if it is discrete or is unknown until the model is loaded."""

    @property
    @abstractmethod
    def guide_schedule(self) -> Any:
        """The schedule of the guiding classifier, as a `Schedule` or as a config value.

        Raises:
            InputError: If a classifier that is trained on the study's data cannot guide the model.
        """

    def uses_weight(self, sampler: SamplerConfig) -> bool:
        """Return True if the guidance method of `sampler` has a weight w."""
        assert isinstance(sampler, Sampler)
        return sampler.guidance.has_weight

    def get_rejection_reason(self, w: float, sampler: SamplerConfig) -> str | None:
        """Return a message if guidance at `w` requires a conditional or unconditional branch that was not trained.

        Return None if all required branches were trained, or if the label dropout probability `p` is unknown.
        """
        assert isinstance(sampler, Sampler)
        if self.p is None:
            return None
        reason = get_untrained_branch_reason(sampler.effective_guidance.get_required_branches(w), self.p)
        reason = reason or sampler.get_untrained_later_reason(w, self.get_later_p())
        if not reason:
            return None
        return f"{sampler.guidance}: {self._format_untrained_branch_reason(reason)}"

    def get_later_p(self) -> Mapping[str, float]:
        """Return the dropout probability of each condition after the first by name, where it is known."""
        return {}

    def _format_untrained_branch_reason(self, reason: str) -> str:
        """Return the text that tells the user why the conditional or unconditional branch is untrained.

        The default is `reason`, which names the label dropout probability p. A subclass may name a config key instead.
        """
        return reason
