"""Conversion of a plan to its manifest and to the study's current results."""

from collections.abc import Iterator

from cfg_core.analysis.study_results import StudyResults
from cfg_core.evaluation.scorer import PREVIEW_PROMPT_COUNT
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.search.plan import Plan
from cfg_core.search.result_index import build_result_index
from cfg_core.search.strategies.sampler_checks import build_sampler_check_tasks
from cfg_core.storage.dataset_transfer import get_shared_directory
from cfg_core.storage.manifest import Manifest
from cfg_core.training.trainer import get_snapshot_directory

_MAX_SKIPPED_FILE_NOTES = 10


def build_study_results(plan: Plan) -> StudyResults:
    """Build the results of `plan` from its manifest and a snapshot of the scheduler's records."""
    return StudyResults(plan.store, build_manifest(plan), dict(plan.scheduler.records))


def build_manifest(plan: Plan) -> Manifest:
    """Build the manifest to store: the index of the results of `plan`, and what reports and `prune` also need."""
    result_index = build_result_index(plan)
    skipped_file_notes = [f"Not part of the data: {note}" for note in plan.skipped_files[:_MAX_SKIPPED_FILE_NOTES]]
    return result_index.model_copy(
        update={
            "pretrained": tuple(model.model_dump(mode="json") for model in plan.external_models),
            "prompts": tuple(plan.evaluation_spec.prompts[:PREVIEW_PROMPT_COUNT]),
            "keeps": tuple(_iter_retained_paths(plan)),
            "notes": (*plan.notes, *skipped_file_notes),
        }
    )


def _iter_retained_paths(plan: Plan) -> Iterator[str]:
    """Yield the files and directories that `prune` must retain, although the result index does not list them."""
    training_tasks: list[TrainModel] = []
    for trial in plan.trials.values():
        training_tasks += trial.tasks
    if plan.proposals.distillation:
        training_tasks += plan.proposals.distillation.training_tasks.values()

    indexed_keys = {evaluation.task.key for evaluation in plan.evaluations}
    indexed_keys.update(task.key for task in training_tasks)
    for search in plan.searches:
        indexed_keys.update(task.key for task in search.tasks)

    yield plan.sweep_state.file
    yield get_shared_directory(plan.dataset.info.key)
    if plan.sweep_space.init_source:
        yield plan.sweep_space.init_source.index_file
        yield from (model.initial_weights.file for model in plan.sweep_space.source_models)
    # For example, the proxy evaluations of an unfinished sweep are registered but not indexed.
    yield from (key for key in plan.scheduler.registered_tasks if key not in indexed_keys)
    yield from (search.file for search in plan.searches)
    for task in training_tasks:
        yield from task.output_files[1:]
    yield from (check.key for check in build_sampler_check_tasks(plan))
    yield from (get_snapshot_directory(task.spec) for task in training_tasks if not plan.scheduler.is_done(task))
    if plan.config.sample.keep:
        yield from (evaluation.task.samples_directory for evaluation in plan.evaluations)
