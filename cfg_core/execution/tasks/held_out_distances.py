"""The task that measures the distances from held-out data to the training set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext

_QUERY_COUNT = 1000
_LEAVE_ONE_OUT_COUNT = 500


@dataclass(frozen=True, eq=False)
class MeasureHeldOutDistances(Task):
    """Stores the nearest-neighbour distances of real samples, which calibrate the check for copied training data.

    Attributes:
        evaluation_spec: The data.
    """

    evaluation_spec: EvaluationSpec

    @property
    def output_files(self) -> Sequence[str]:
        """The file of the nearest-neighbour distances, which all feature spaces share."""
        return [self.evaluation_spec.distances_file]

    def run(self, context: TaskContext) -> None:
        """Store the distances to the two nearest distinct training samples, for two sets of real samples.

        "distances" is for up to 1,000 held-out samples. "leave_one_out" is for up to 500 training samples, each of
        which is excluded from its own search.
        """
        scorer = context.get_scorer(self.evaluation_spec)
        train = scorer.dataset.train
        held_out = scorer.dataset.held_out

        queries = held_out[held_out.select_stratified(_QUERY_COUNT)].to(scorer.device)
        distances = scorer.training_set.measure_distances(queries)

        # Equal rows are adjacent in a split, so an even stride finds more distinct rows than a prefix does.
        stride = math.ceil(len(train) / _LEAVE_ONE_OUT_COUNT)
        rows = train[::stride].to(scorer.device)
        leave_one_out_distances = scorer.training_set.measure_leave_one_out_distances(rows, distances)

        context.store.write_tensors(self.key, {}, {"distances": distances, "leave_one_out": leave_one_out_distances})
