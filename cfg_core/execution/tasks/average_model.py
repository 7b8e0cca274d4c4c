"""The task that stores a post-hoc EMA model as a regular checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.checkpoints import save_checkpoint
from cfg_core.models.specs import FlowSpec
from cfg_core.training.posthoc_ema import reconstruct_ema_network


@dataclass(frozen=True, eq=False)
class AverageModel(Task):
    """Reconstructs the weights of one EMA length and writes them as a checkpoint.

    Evaluation tasks do not depend on this task, since they reconstruct the weights in memory.

    Attributes:
        spec: The model, with its `ema_length`.
    """

    spec: FlowSpec

    @property
    def output_files(self) -> Sequence[str]:
        """The checkpoint of the model with the weights of `spec.ema_length`."""
        return [self.spec.file]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The task that trains the model and stores the weight averages from which the EMA is reconstructed."""
        return [TrainModel(self.spec.training_spec)]

    def run(self, context: TaskContext) -> None:
        """Combine the averages that training tracked into the EMA of `spec.ema_length`, and save the checkpoint."""
        store = context.store
        network = reconstruct_ema_network(store, self.spec)
        averages_record = store.read_record(self.spec.averages_file or "") or {}
        save_checkpoint(store, self.spec, network, {"dtype": averages_record.get("dtype")})
