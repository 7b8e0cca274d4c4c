"""The index of a plan's results: the part of its manifest that an analysis reads."""

from collections.abc import Iterator

from cfg_core.analysis.curves import format_variant_name
from cfg_core.config.sampler_space import SearchedComponentConfig
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.models.specs import TrainingSpec
from cfg_core.search.joint_search import JointSearch
from cfg_core.search.plan import Plan
from cfg_core.search.strategies.real_data import get_real_data_failures
from cfg_core.search.variant import PlannedEvaluation, Variant
from cfg_core.storage.corrections import REVISION
from cfg_core.storage.manifest import (
    CellEntry,
    CurveEntry,
    DistillationEntry,
    DistilledEntry,
    LowFidelityEntry,
    Manifest,
    ModelEntry,
    SearchEntry,
)
from cfg_core.utils.base_config import serialize_config
from cfg_core.utils.hashing import compute_hash


def build_result_index(plan: Plan) -> Manifest:
    """Build a manifest of the models, cells, searches and failures of `plan`.

    It must not be stored: it lacks the external models, the notes, the prompts and the files that `prune` must retain.
    """
    evaluation_spec = plan.evaluation_spec
    cells = list(_iter_cell_entries(plan))
    result_files = [cell.files for cell in cells if cell.purpose == "result"]

    problems = [f"Scoring the real data failed: {failure}." for failure in get_real_data_failures(plan)]
    problems += _iter_search_problems(plan)

    return Manifest(
        study=plan.config.to_dict() | {"out": plan.store.redacted_location},
        data=plan.dataset.info,
        baseline=evaluation_spec.baseline_file,
        references={space.label: name for space, name in evaluation_spec.reference_files.items()},
        models=list(_iter_model_entries(plan)),
        curves=[_build_curve_entry(plan, variant) for variant in plan.variants],
        cells=cells,
        history=f"history/{compute_hash(result_files, serialize_config(plan.config.score, key_fields_only=True))}",
        revision=REVISION,
        floors={space.label: name for space, name in evaluation_spec.floor_files.items()},
        codec_floors={space.label: name for space, name in evaluation_spec.codec_floor_files.items()},
        searches=[_build_search_entry(plan, search) for search in plan.active_searches],
        seeds_exceed_budget=plan.proposals.seeds_exceed_budget,
        problems=problems,
        distillation=_build_distillation_entry(plan),
    )


def _build_distillation_entry(plan: Plan) -> DistillationEntry | None:
    """Build the manifest's entry for the students of `plan`, or return None if it has none."""
    distillation = plan.proposals.distillation
    if distillation is None:
        return None

    def build_entry(variant: Variant) -> DistilledEntry:
        """Build the entry of the teacher, a student or a baseline."""
        evaluations = [evaluation for evaluation in distillation.evaluations if evaluation.variant is variant]
        cells = [_build_cell_entry(plan, evaluation, curve_index=0) for evaluation in evaluations]
        model = None
        if task := distillation.training_tasks.get(variant):
            columns = variant.columns | {"seed": task.spec.seed}
            model = ModelEntry(file=task.key, role="student", settings=columns, problem=failures.get(task.key))
        return DistilledEntry(curve=_build_curve_entry(plan, variant), cells=cells, model=model)

    failures = plan.scheduler.failures
    shards = next(iter(distillation.training_tasks.values())).trajectory_tasks
    errors = dict.fromkeys(failures[shard.key] for shard in shards if shard.key in failures)
    return DistillationEntry(
        config=serialize_config(distillation.config),
        teacher=build_entry(distillation.teacher),
        students=list(map(build_entry, distillation.students)),
        baselines=list(map(build_entry, distillation.baselines)),
        problems=[f"Sampling the teacher's trajectories failed: {error}." for error in errors],
    )


def _build_curve_entry(plan: Plan, variant: Variant) -> CurveEntry:
    """Build the manifest's entry for `variant`: its columns, its sampler and the index of its external model.

    The index is 0 for a trained model. `guided_steps` is set only for guidance with an interval, and `rule` only for
    custom guidance.
    """
    model = variant.models[0]
    model_index = next((index for index, external in enumerate(plan.external_models) if external is model), 0)

    guidance = getattr(variant.sampler, "guidance", None)
    guided_steps = None
    if guidance and guidance.interval:
        guided_steps = plan.build_task(model, variant.sampler, 1.0).guided_steps

    sampler = serialize_config(variant.sampler)
    if guidance and not sampler["later_weights"]:  # The stored sampler is hashed to identify a logged model.
        del sampler["later_weights"]

    return CurveEntry(
        settings=variant.columns,
        sampler=sampler,
        model=model_index,
        guided_steps=guided_steps,
        rule=guidance.code if isinstance(guidance, CustomGuidance) else None,
    )


def _build_search_entry(plan: Plan, search: JointSearch) -> SearchEntry:
    """Build the manifest's entry for `search`: its constant columns, ranges, low-fidelity tasks and figure data.

    The winner's point and the index of its variant are None until the search finishes.
    """
    searched_columns: set[str] = set()
    for name in search.ranges:
        searched_columns.update((name, name.partition(".")[0]))

    if plan.config.sample.passes:  # The steps that fit depend on the options.
        searched_columns.add("steps")

    # A guidance method or solver with a searched option is listed by its name alone.
    constant_columns = {}
    for name, value in search.representative_variant.columns.items():
        component = search.search_space.values.get(name)
        if isinstance(component, SearchedComponentConfig):
            constant_columns[name] = component.label or component.name.rpartition(":")[2]
        elif name not in searched_columns:
            constant_columns[name] = value

    entries = []
    for candidate in search.candidates:
        for task in candidate.tasks:
            entries.append(LowFidelityEntry(point={"w": task.w, **candidate.point}, count=task.count, file=task.key))

    variants = plan.variants
    return SearchEntry(
        settings=constant_columns,
        ranges={name: parameter_range.bounds for name, parameter_range in search.ranges.items()},
        probes=entries,
        winner=search.winner and search.winner.point,
        curve=variants.index(search.variant) if search.variant in variants else None,
        **search.report_data,
    )


def _iter_search_problems(plan: Plan) -> Iterator[str]:
    """Yield a message for each unpruned joint search in which a task failed or every candidate diverged."""
    for search in plan.active_searches:
        tasks = search.tasks
        name = format_variant_name(_build_search_entry(plan, search).settings)
        failures = [plan.scheduler.failures[task.key] for task in tasks if task.key in plan.scheduler.failures]
        if failures:
            yield f"{len(failures)} low-fidelity evaluation(s) of the search for {name} failed: {failures[0]}."
        elif tasks and all(plan.get_scores(task) == {} for task in tasks):
            yield f"Every candidate of the search for {name} diverged to NaN or infinity. Narrow its ranges."


def _iter_model_entries(plan: Plan) -> Iterator[ModelEntry]:
    """Yield a manifest entry for each network of each trial, including auxiliary networks and pruned trials."""
    sampled_files: set[str | None] = set()
    for variant in [*plan.variants, *(search.representative_variant for search in plan.searches)]:
        sampled_files.update(model.checkpoint_file for model in variant.models)

    for trial in plan.trials.values():
        for spec in trial.specs:
            yield ModelEntry(
                file=spec.file,
                role="model" if spec.file in sampled_files else spec.auxiliary_role,
                settings=trial.columns | {"seed": spec.seed},
                stopped=plan.sweep_state.is_pruned(trial.key),
                problem=plan.scheduler.failures.get(spec.file),
            )


def _iter_cell_entries(plan: Plan) -> Iterator[CellEntry]:
    """Yield a manifest entry for each proposed evaluation of an unpruned trial, whether or not it is complete."""
    curve_indices = {variant: index for index, variant in enumerate(plan.variants)}
    for evaluation in plan.evaluations:
        yield _build_cell_entry(plan, evaluation, curve_indices[evaluation.variant])


def _build_cell_entry(plan: Plan, evaluation: PlannedEvaluation, curve_index: int) -> CellEntry:
    """Build the manifest's entry for `evaluation`, which belongs to the curve at `curve_index`."""
    _, purpose, task = evaluation
    weak, guide, _ = task.auxiliary_networks
    init = task.model.init if isinstance(task.model, TrainingSpec) else None
    return CellEntry(
        curve=curve_index,
        seed=task.model.seed,
        w=task.w,
        count=task.count,
        purpose=purpose,
        files={space.label: name for space, name in zip(task.spaces, task.output_files, strict=True)},
        checkpoint=task.model.checkpoint_file,
        averaged=task.model.averaged_checkpoint_file,
        weak=weak.file if weak else None,
        guide=guide.file if guide else None,
        problem=plan.scheduler.failures.get(task.key),
        source_seed=init.root_seed if init else None,
    )
