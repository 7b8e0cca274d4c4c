"""The task that trains the evaluator, which classifies generated samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfg_core.evaluation.evaluators.condition_evaluator import train_evaluator
from cfg_core.evaluation.evaluators.linear_probe import LinearProbe
from cfg_core.evaluation.evaluators.loaded import load_evaluator
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.fit_linear_probe import FitLinearProbe
from cfg_core.models.specs import EvaluatorSpec
from cfg_core.storage.dataset_transfer import fetch_dataset
from cfg_core.storage.store import Store
from cfg_core.utils.cache import create_scratch_directory

# The name prefixes of the reference files that depend on the evaluator's weights.
_DEPENDENT_REFERENCE_PREFIXES = ("references/classifier-", "references/floor-", "references/codec-")


@dataclass(frozen=True, eq=False)
class TrainEvaluator(Task):
    """Trains the evaluator, and deletes the stored results that were computed with other evaluator weights.

    Retraining a deleted evaluator gives identical weights on the same hardware, and the results then remain valid.

    Attributes:
        evaluation_spec: The evaluation that uses the evaluator.
        spec: The evaluator's training spec.
    """

    evaluation_spec: EvaluationSpec
    spec: EvaluatorSpec

    @property
    def output_files(self) -> Sequence[str]:
        """The evaluator's checkpoint."""
        return [self.spec.file]

    def run(self, context: TaskContext) -> None:
        """Train the evaluator, delete the results that were scored with other evaluator weights, and store it.

        It trains in a scratch directory, so the checkpoint reaches the store only after the deletion.
        """
        store = context.store
        dataset = fetch_dataset(store, self.spec.data.key)
        with create_scratch_directory() as scratch_directory:
            scratch_store = Store(str(scratch_directory))
            train_evaluator(self.spec, dataset, scratch_store, context.worker.device)
            weights_digest = load_evaluator(self.spec, dataset, scratch_store, context.worker.device).weights_digest

            # The checkpoint is written last, so an interruption cannot leave it beside stale results.
            self._delete_stale_results(store, weights_digest)
            store.write(self.spec.file, scratch_store.read(self.spec.file))

    def _delete_stale_results(self, store: Store, weights_digest: str | None) -> None:
        """Delete this evaluation's cells, reference files and baseline that were scored with other evaluator weights.

        `weights_digest` identifies the current weights. A result that records no digest is assumed to have that of the
        stored baseline.
        """
        baseline_file = self.evaluation_spec.baseline_file
        baseline_record = store.read_record(baseline_file) or {}
        if self.spec != self.evaluation_spec.judge:
            # Cells record only the main evaluator's digest, so all of them are stale if this one's has changed.
            stored_digests = [record["judge"] for record in baseline_record.get("judges", {}).values()]
            if not stored_digests or weights_digest in stored_digests:
                return
        previous_digest = baseline_record.get("judge", weights_digest)

        reference_files = [
            name for name in store.get_file_sizes("references") if name.startswith(_DEPENDENT_REFERENCE_PREFIXES)
        ]
        records = store.read_records([*store.get_file_sizes("cells"), *reference_files, baseline_file])
        for name, record in records.items():
            has_same_baseline = record.get("baseline", baseline_file) == baseline_file
            if has_same_baseline and record.get("judge", previous_digest) != weights_digest:
                store.delete(name)


def build_evaluator_tasks(evaluation_spec: EvaluationSpec) -> list[Task]:
    """Return the tasks that train the evaluator of each class or vector condition. A custom one needs none."""
    tasks: list[Task] = []
    for evaluator in evaluation_spec.condition_judges.values() or [evaluation_spec.judge]:
        if isinstance(evaluator, LinearProbe):
            tasks.append(FitLinearProbe(evaluator))
        elif isinstance(evaluator, EvaluatorSpec):
            tasks.append(TrainEvaluator(evaluation_spec, evaluator))
    return tasks
