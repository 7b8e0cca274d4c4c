"""The task that measures the evaluator's accuracy on real data."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cfg_core.evaluation.scorer import PREVIEW_IMAGE_COUNT, PREVIEW_VECTOR_COUNT, Scorer, downscale_images
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_evaluator import build_evaluator_tasks
from cfg_core.models.conditions import format_condition_values, select_condition_rows


@dataclass(frozen=True, eq=False)
class ValidateEvaluator(Task):
    """Stores the results that need no feature space: the evaluator's held-out scores and a preview of real data.

    Attributes:
        evaluation_spec: The data and the evaluator.
    """

    evaluation_spec: EvaluationSpec

    is_chained = True  # An unusable evaluator must stop the study, even if training occupies all other CPUs.

    @property
    def output_files(self) -> Sequence[str]:
        """The baseline file, which holds the evaluator's held-out scores and the preview."""
        return [self.evaluation_spec.baseline_file]

    @property
    def dependencies(self) -> Sequence[Task]:
        """The task that trains the evaluator, or no task if the study trains no evaluator."""
        return build_evaluator_tasks(self.evaluation_spec)

    def run(self, context: TaskContext) -> None:
        """Store the evaluator's scores on the held-out split, and a preview of the training samples.

        The file is always written. It has no scores without an evaluator, and no preview without training samples.
        With `data.conditions`, it has the real data's score of each condition, and the preview is of held-out samples.
        """
        start_time = time.perf_counter()
        scorer = context.get_scorer(self.evaluation_spec)
        data = self.evaluation_spec.data
        preview_count = PREVIEW_IMAGE_COUNT if len(data.shape) > 1 else PREVIEW_VECTOR_COUNT

        if data.conditions:
            texts, tensors = _build_condition_preview(scorer, preview_count)
            record = scorer.condition_scorer.measure_held_out() | {"conditions": texts}
        else:
            record = scorer.evaluator.measure_held_out() if self.evaluation_spec.judge else {}
            tensors = {}
            if data.has_samples:
                train = scorer.dataset.train
                indices = train.select_by_labels(scorer.build_labels(preview_count))
                tensors["preview"] = scorer.build_preview(train[indices])

        context.store.write_tensors(self.key, record | {"seconds": time.perf_counter() - start_time}, tensors)


def _build_condition_preview(scorer: Scorer, preview_count: int) -> tuple[dict[str, list[str]], dict[str, Tensor]]:
    """Describe the held-out samples whose `data.conditions` the first rows of every cell request.

    Returns:
        The text of each row for each condition that is not an image; and the samples as "preview", with each image
        condition as "preview.NAME".
    """
    dataset = scorer.dataset
    indices = select_condition_rows(dataset, preview_count)
    values_by_name = dataset.get_raw_conditions(dataset.held_out, indices[:PREVIEW_IMAGE_COUNT])

    texts = {}
    tensors = {"preview": scorer.build_preview(dataset.held_out[indices])}
    for condition in dataset.info.conditions:
        values = values_by_name[condition.name]
        if condition.kind == "image":
            tensors[f"preview.{condition.name}"] = downscale_images(torch.as_tensor(values))
        else:
            texts[condition.name] = format_condition_values(condition, values)
    return texts, tensors
