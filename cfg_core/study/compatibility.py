"""Checks that the sections of a study's config are compatible with each other, with its data and with its models."""

import math
from collections.abc import Iterable, Sequence

from cfg_core.config.duplicates import validate_distinct_models
from cfg_core.config.schema import SampleConfig, StudyConfig, WeightSearch
from cfg_core.config.training_space import SweepSpace
from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.flow.model import Branch
from cfg_core.models.external.base import ExternalModel
from cfg_core.models.external.resolver import ResolvedSource
from cfg_core.search.strategies.grid import get_initial_weights
from cfg_core.search.strategies.weight import DEFAULT_WEIGHT_COUNT
from cfg_core.utils.formatting import format_config_value

MAX_CELL_COUNT = 100_000
_STUDY_SAMPLER_KEYS = ("guidance", "solver", "steps", "passes", "grid", "shift")


def validate_model_sources(config: StudyConfig, sources: Sequence[ResolvedSource]) -> None:
    """Raise `InputError` if a guidance method needs the conditional output of an unconditional external model."""
    weights = get_initial_weights(config)
    if Branch.CONDITIONAL in _get_required_branches(config, weights):
        for model_type, source in sources:
            if model_type.is_unconditional(source):
                raise InputError(
                    f"sample.w: {source.location} is an unconditional model, so it cannot be guided at "
                    f"w = {format_config_value(weights)}. Set sample.guidance=classifier to train a guiding "
                    "classifier on your data, or set sample.w=0 to evaluate it without guidance."
                )


def validate_compatibility(config: StudyConfig, data: DataInfo, external_models: Sequence[ExternalModel]) -> None:
    """Raise `InputError` if `config` sets a key that `data` or the study's models do not support."""
    required_branches = _get_required_branches(config, [2])
    if config.data.flips and not data.is_images:
        raise InputError(
            f"data.flips: only images can be flipped, but the samples are values of shape {tuple(data.shape)}. "
            "Set data.flips=false."
        )
    if data.conditions:
        _validate_conditions(data, required_branches)
    if Branch.CLASSIFIER in required_branches and (data.embedding or not data.classes):
        if data.classes:
            remedy = "Set data.caption_column=false to condition on the labels."
        else:
            remedy = "This data has none, so choose another method."
        raise InputError(f"sample.guidance: classifier guidance requires class labels as the condition. {remedy}")

    if external_models:
        _validate_no_training_required(config, required_branches)

    if config.sample.options and not any(model.accepts_options for model in external_models):
        raise InputError(
            "sample.options: only a diffusers pipeline or model.sampler accepts options. "
            f"Remove {', '.join(config.sample.options)} from sample.options."
        )
    if config.data.prompts and not any(model.accepts_prompt_file for model in external_models):
        raise InputError(
            f"data.prompts: this model takes no prompts from a file, such as {config.data.prompts}. Remove "
            "data.prompts. To train on captions, set data.caption_column."
        )
    if external_models and not any(model.uses_study_sampler for model in external_models):
        _validate_default_sampler_keys(config.sample)


def validate_sweep(config: StudyConfig, sweep_space: SweepSpace) -> None:
    """Raise `InputError` if the sweep has more than `MAX_CELL_COUNT` cells, or if two points are the same model."""
    weight_count = DEFAULT_WEIGHT_COUNT if isinstance(config.sample.w, WeightSearch) else len(config.sample.w)
    seed_count = config.sweep.max_seed_count or len(config.sweep.seeds)
    point_count = config.sweep.trials or math.prod(map(len, config.sweep.axes.values()))
    cell_count = point_count * seed_count * len(config.sample.build_search_spaces()) * weight_count
    if cell_count > MAX_CELL_COUNT:
        raise InputError(
            f"sweep: this study has {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}. "
            "Split it into several studies."
        )

    corner_specs = [(point, sweep_space.build_spec(point)) for point in sweep_space.get_corner_points()]
    validate_distinct_models(config.sweep, corner_specs)


def _get_required_branches(config: StudyConfig, weights: Iterable[float]) -> set[Branch]:
    """Return the branches (network outputs) that any guidance method of `config` needs at any of `weights`."""
    branches: set[Branch] = set()
    for w in weights:
        for method in config.sample.get_guidance_methods():
            branches.update(method.get_required_branches(w))
    return branches


def _validate_conditions(data: DataInfo, required_branches: set[Branch]) -> None:
    """Raise `InputError` for classifier guidance on `data.conditions`, or for a class without a held-out sample."""
    if Branch.CLASSIFIER in required_branches:
        raise InputError("sample.guidance: classifier guidance requires a class as the only condition. Use cfg.")
    for name, count, held_out_count in zip(data.classes, data.counts, data.held_out_counts, strict=False):
        if count and not held_out_count:
            raise InputError(
                "data.conditions: samples are generated for the conditions of held-out data, which has no sample of "
                f"the class {name!r}. Add one, or remove that class."
            )


def _validate_no_training_required(config: StudyConfig, required_branches: set[Branch]) -> None:
    """Raise `InputError` for autoguidance, post-hoc EMA or sequential seeds, which no external model supports."""
    if Branch.WEAK in required_branches:
        raise InputError(
            "sample.guidance: autoguidance trains a weaker copy of the model, which is not possible for an external "
            "model. Choose another method."
        )
    if config.sample.ema != SampleConfig().ema:
        raise InputError(
            "sample.ema: post-hoc EMA requires a model that the study trains. To compare averaged checkpoints of an "
            "external model, remove sample.ema and list their files in model.checkpoints."
        )
    if config.sweep.max_seed_count:
        raise InputError(
            f"sweep.seeds: until_decided={config.sweep.max_seed_count} trains more seeds, which is not possible for "
            "an external model. Remove it, and raise sample.count for a more precise comparison."
        )


def _validate_default_sampler_keys(sample_config: SampleConfig) -> None:
    """Raise `InputError` if a key of `_STUDY_SAMPLER_KEYS` is not at its default: external samplers ignore those."""
    default_config = SampleConfig()
    for key in _STUDY_SAMPLER_KEYS:
        if getattr(sample_config, key) != getattr(default_config, key):
            raise InputError(
                f"sample.{key}: this model has its own sampler, which does not use this key. Remove sample.{key}, and "
                "pass the sampler's arguments in sample.options."
            )
