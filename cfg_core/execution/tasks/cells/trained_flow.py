"""The evaluation task of a flow that the study trains."""

from dataclasses import dataclass
from typing import Any

from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.models.base import Model
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.training.precision import get_dtype_name


@dataclass(frozen=True, eq=False)
class TrainedFlowEvaluationTask(FlowEvaluationTask):
    """A `FlowEvaluationTask` that depends on the training of its model, and whose dtype the worker chooses."""

    model: FlowSpec

    @property
    def training_specs(self) -> list[TrainingSpec]:
        """The training specs of the model and of any weak model or guiding classifier."""
        return [self.model.training_spec, *super().training_specs]

    @property
    def _uses_model_grid(self) -> bool:
        """Whether `sampler.grid` is unset or equals the model's schedule, so that `samples_key` omits it."""
        return self.sampler.grid is None or self.sampler.grid.get_key_values() == self.model.schedule.get_key_values()

    def get_dtype(self, context: TaskContext) -> str | None:
        """Return the name of the dtype that the model computes in on this worker, loading the model if needed."""
        return get_dtype_name(self._load_network(context, self.model))

    def _load_network(self, context: TaskContext, source: Model | TrainingSpec | None) -> Any:
        """Return the cached network of `source`, or None for no `source`.

        For an adaptive solver, a flow is uncompiled and computes in float32.
        """
        # An adaptive solver would mistake bfloat16 rounding for truncation error, and reduce its step size.
        if self.sampler.solver.adaptive:
            return context.get_network(source, exact=True)
        return context.get_network(source)
