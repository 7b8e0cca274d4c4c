"""Construction of a study's initial plan from its config. Invalid input is rejected here, before any task runs."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from cfg_core.config.defaults import apply_defaults
from cfg_core.config.init_source import open_init_source
from cfg_core.config.schema import StudyConfig
from cfg_core.config.study_data import open_study_data
from cfg_core.config.training_space import SweepSpace
from cfg_core.data.dataset import Dataset, build_balanced_labels
from cfg_core.data.source import read_lines
from cfg_core.errors import InputError, UndertrainedModelError
from cfg_core.evaluation.custom_metric import get_real_conditions
from cfg_core.evaluation.evaluators.alignment import DEFAULT_ALIGNMENT_MODEL
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.external.resolver import build_model_groups, resolve_sources
from cfg_core.models.external.source import ModelContext
from cfg_core.models.latents import build_training_codec
from cfg_core.search.budget import validate_budget
from cfg_core.search.plan import Plan
from cfg_core.search.precision import PrecisionPolicy
from cfg_core.search.strategies.grid import add_trial, add_variants, update_expected_tasks
from cfg_core.search.strategies.tpe import get_initial_points
from cfg_core.search.sweep_state import SweepState
from cfg_core.storage.corrections import describe_faults
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.output_directory import read_all_manifests
from cfg_core.storage.store import Store
from cfg_core.storage.stored_config import StoredConfig
from cfg_core.study.compatibility import validate_compatibility, validate_model_sources, validate_sweep
from cfg_core.study.distillation import resolve_distill_section, validate_teachers
from cfg_core.study.replanning import plan_with_dependencies

_METRIC_TEST_SAMPLE_COUNT = 100


def plan_study(config: StudyConfig, trains: bool = True, distills: bool = False) -> Plan:
    """Load the data and the external models of `config`, and plan the initial trials and variants.

    Args:
        config: The study's config.
        trains: If False, flows that are not stored are not trained.
        distills: Whether to train the missing students of the verdict's model.

    Returns:
        A plan to which no strategy has been applied.

    Raises:
        InputError: If the config is invalid for its data or its models.
    """
    return plan_with_dependencies(config, partial(_build_plan, config, trains, distills))


def _build_plan(config: StudyConfig, trains: bool, distills: bool) -> Plan:
    """Make one attempt at `plan_study`: load the inputs, resolve the defaults, validate, and add the initial variants.

    `plan_with_dependencies` repeats it if user code read a file that the plan's keys do not cover. It also calls custom
    metrics, guidance rules and networks on test inputs.
    """
    store = Store(config.out or "")
    init_source = open_init_source(config, store)
    if init_source:
        config = init_source.apply_defaults(config)

    # Load the data and the external models.
    model_config = config.model
    sources = resolve_sources(model_config)
    validate_model_sources(config, sources)
    keeps_image_size = bool(model_config.codec) or any(
        model_type.keeps_image_size(source, model_config) for model_type, source in sources
    )
    config, dataset, skipped_files = open_study_data(config, keeps_image_size)
    sampler_options = config.sample.build_option_spaces()[0].get_extremes()[0].values["options"]
    model_context = ModelContext(model_config, config.data, dataset, sampler_options, config.train.gpus)
    model_groups = build_model_groups(sources, model_context)
    external_models = list(chain.from_iterable(model_groups))
    validate_compatibility(config, dataset.info, external_models)
    if distills:
        validate_teachers(external_models)

    # Resolve the defaults, which depend on the data, the models and the previous runs on the same data.
    codec = build_training_codec(model_config.codec, dataset) if model_config.codec and not external_models else None
    if init_source and codec:
        codec = init_source.apply_latent_scale(codec)
    sample_shape = (codec or dataset.info).shape
    class_count = max([len(dataset.info.counts), *(len(model.class_names) for model in external_models)])
    previous_manifests = read_all_manifests(store)
    previous_configs = [manifest.study for manifest in previous_manifests if manifest.data.key == dataset.info.key]
    config = _apply_sample_overrides(config, external_models)
    config = apply_defaults(config, dataset.info, class_count, sample_shape, previous_configs)
    config = resolve_distill_section(config, previous_configs, distills)

    # Specify the evaluation.
    prompts = _load_prompts(config, dataset, external_models)
    if prompts and config.score.alignment is None:
        score_config = config.score.model_copy(update={"alignment": DEFAULT_ALIGNMENT_MODEL})
        config = config.model_copy(update={"score": score_config})
    sample_count = config.sample.count or 0
    evaluation_spec = EvaluationSpec.from_config(config.score, config.data, dataset, sample_count, prompts, codec)
    dataset.notes += _test_custom_metrics(evaluation_spec, dataset)
    dataset.notes += _describe_seed_limit_change(config, previous_configs)
    dataset.notes += _describe_corrections(previous_manifests)
    if init_source:
        dataset.notes += init_source.build_notes(dataset.info)

    # A study of external models trains only guiding classifiers, which `evaluate` also requires.
    can_train = trains or bool(external_models)
    precision = PrecisionPolicy(store, previous_manifests, allows_bf16=config.train.bf16, trains=can_train)
    previous_counts = dict.fromkeys(previous.sample.count for previous in previous_configs if previous.sample.keep)
    plan = Plan(
        config=config,
        dataset=dataset,
        skipped_files=skipped_files,
        evaluation_spec=evaluation_spec,
        external_models=external_models,
        sweep_space=SweepSpace(config, dataset.info, codec, precision.select_spec, init_source),
        sweep_state=SweepState(config, evaluation_spec, store),
        precision=precision,
        previous_counts=tuple(previous_counts),
        previous_manifests=previous_manifests,
        scheduler=Scheduler(store, skipped_types=() if can_train else (TrainModel,)),
        distills=distills,
    )

    # Add the initial variants. Their keys depend on the files that a custom method reads in its test call.
    input_shapes = [model.input_shape for model in external_models] or [sample_shape]
    for input_shape in dict.fromkeys(input_shapes):
        _validate_samplers(config, input_shape)
    for model_group in model_groups:
        add_variants(plan, "", model_group, model_group[0].result_columns)
    if not external_models:
        _add_initial_trials(plan)

    _validate_not_empty(plan)
    validate_budget(plan)
    update_expected_tasks(plan)
    plan.dry_runner.release_flow()
    return plan


def _validate_samplers(config: StudyConfig, input_shape: tuple[int, ...]) -> None:
    """Raise `InputError` if a guidance method cannot be used with its solver, or fails on inputs of `input_shape`."""
    for sampler in config.sample.build_samplers():
        sampler.validate_guidance(input_shape)
    for method in config.sample.get_guidance_methods():
        if isinstance(method, CustomGuidance):
            method.validate_on_test_input(input_shape)


def _add_initial_trials(plan: Plan) -> None:
    """Validate the sweep, and add to `plan` a trial for each grid point, or for each initial point of an Optuna search.

    If every trial with a stored outcome was pruned, those outcomes are discarded.
    """
    validate_sweep(plan.config, plan.sweep_space)
    if plan.sweep_space.init_source:
        plan.sweep_space.init_source.validate_availability(plan.sweep_space.source_models, plan.store)
    points = get_initial_points(plan) if plan.config.sweep.trials else plan.sweep_space.get_corner_points()
    for point in points:
        add_trial(plan, point)
    plan.sweep_state.reset_obsolete_pruning(plan.trials)


def _validate_not_empty(plan: Plan) -> None:
    """Raise `InputError`, with the reasons for the rejected cells, if `plan` has no variant, search or future trial."""
    if plan.variants or plan.searches or plan.remaining_trial_count:
        return

    reasons = list(plan.proposals.rejection_counts)
    message = f"sample: no cell of this study can be sampled: {'; '.join(reasons)}."
    if any("p = 1" in reason for reason in reasons):
        error_type = UndertrainedModelError if plan.external_models else InputError
        raise error_type(f"{message} An unconditional model takes sample.w=0.")
    raise InputError(f"{message} Change sample.w or sample.guidance.")


def _apply_sample_overrides(config: StudyConfig, models: Sequence[ExternalModel]) -> StudyConfig:
    """Return `config` with the values of `sample` that its external models determine, such as the w of stored files."""
    for model_type in dict.fromkeys(type(model) for model in models):
        models_of_type = [model for model in models if type(model) is model_type]
        overrides = model_type.get_sample_overrides(models_of_type, config.sample.count)
        if overrides:
            config = config.model_copy(update={"sample": config.sample.model_copy(update=overrides)})
    return config


def _load_prompts(config: StudyConfig, dataset: Dataset, external_models: Sequence[ExternalModel]) -> list[str]:
    """Return the prompts for the generated samples, or [] if none are supplied and nothing needs the text.

    The prompts come from the first available source: the file `data.prompts`, the prompts stored with the first
    external model, or the captions of class-balanced training samples.
    """
    if dataset.info.conditions:  # A caption among them comes from a held-out sample, with the other conditions.
        return []
    if config.data.prompts:
        return read_lines(config.data.prompts, "data.prompts")

    stored_prompts = external_models[0].read_prompts() if external_models else None
    if stored_prompts is not None:
        return stored_prompts

    # A flow is conditioned on embeddings, so it needs the text only for the alignment score.
    is_required_by_model = any(model.requires_prompt_text for model in external_models)
    is_required_by_alignment = config.score.alignment and dataset.info.text_encoder
    if not (is_required_by_model or is_required_by_alignment):
        return []

    # Each generated sample uses the caption of a training sample of its class.
    labels = build_balanced_labels(dataset.info.counts, config.sample.count or 0)
    indices = dataset.train.select_by_labels(labels)
    return [dataset.captions[caption_index] for caption_index in dataset.train.caption_indices[indices]]


def _test_custom_metrics(spec: EvaluationSpec, dataset: Dataset) -> list[str]:
    """Call each custom metric on held-out real samples, so that an error in it is raised before any training.

    Returns:
        A note with each metric's mean, which helps to choose a limit. There are no notes unless the conditions that
        the metrics receive are those of the real samples.
    """
    if not (spec.metrics and spec.data.has_samples):
        return []

    held_out = dataset.held_out
    indices = held_out.select_stratified(_METRIC_TEST_SAMPLE_COUNT)
    samples = spec.data.to_source_layout(held_out[indices])
    captions = [dataset.captions[index] for index in held_out.caption_indices[indices] if dataset.captions]
    real_conditions = get_real_conditions(dataset, held_out, indices)
    conditions = (captions or spec.get_prompts(range(len(indices)))) if spec.prompts else real_conditions
    means = {metric.name: metric(samples, conditions, spec.data.classes).mean() for metric in spec.metrics}

    has_matching_conditions = bool(captions or spec.data.conditions) or (not spec.prompts and bool(spec.judge))
    if not has_matching_conditions:
        return []
    return [f"On {len(indices)} held-out real samples, {name} is {mean:.3g}." for name, mean in means.items()]


def _describe_seed_limit_change(config: StudyConfig, previous_configs: Sequence[StoredConfig]) -> list[str]:
    """Return one note if `sweep.seeds.until_decided` differs from the latest run's and both are set, or else []."""
    previous_limit = previous_configs[0].sweep.until_decided if previous_configs else None
    current_limit = config.sweep.max_seed_count
    if not previous_limit or not current_limit or previous_limit == current_limit:
        return []
    return [
        f"sweep.seeds.until_decided changed from {previous_limit} to {current_limit}. The test's margins depend on "
        "the number of interim analyses, so it restarts on the stored seeds, and may retain different settings."
    ]


def _describe_corrections(manifests: Sequence[Manifest]) -> list[str]:
    """Return a note for each of `manifests` whose stored results have a known fault and will be recomputed."""
    descriptions = filter(None, map(describe_faults, manifests))
    return [f"{description} All affected results are computed again." for description in descriptions]
