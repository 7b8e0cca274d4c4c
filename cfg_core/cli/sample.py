"""The `sample` command, which writes samples from a checkpoint or from the model that a study recommends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import format_variant_name
from cfg_core.analysis.study_results import StudyResults
from cfg_core.cli.sample_conditions import parse_condition_options, parse_vector, parse_weight_options
from cfg_core.cli.sample_output import ConditionGroups, resolve_output_path, write_adm_npz, write_samples
from cfg_core.config.loading import parse_overrides
from cfg_core.config.schema import MAX_SAMPLE_COUNT
from cfg_core.errors import InputError
from cfg_core.flow.sampling import Sampler
from cfg_core.inference import DEFAULT_SAMPLER, InferencePipeline, is_study_directory
from cfg_core.models.checkpoints import load_checkpoint
from cfg_core.models.networks.classifiers import GuidingClassifier
from cfg_core.models.specs import TrainedFlow
from cfg_core.reporting.console import print_message
from cfg_core.storage.store import Store
from cfg_core.utils.acceleration import get_default_device

# The default numbers of samples for each condition.
_DEFAULT_IMAGE_COUNT = 8
_DEFAULT_ARRAY_COUNT = 200
_MAX_PRINTED_CONDITION_COUNT = 20

_Network = TypeVar("_Network")


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The parsed arguments of the `sample` command. None selects the default.

    Attributes:
        source: The path or URI of a checkpoint or an output directory.
        labels: Class names or indices, for a class-conditional model.
        prompts: Prompts, for a text-conditional model.
        conditions: Unparsed vector conditions, such as "3.5,0.2" or "a=3.5,b=0.2". For a model with
            `data.conditions`, each is NAME=VALUE.
        negative: The label, prompt or vector condition to guide away from.
        weights: Unparsed guidance weights: a number, or NAME=NUMBER for one condition.
        samples_per_condition: The number of samples for each label, prompt or vector condition.
        seed: The seed of the initial noise.
        student_steps: The solver steps of the distilled student to sample in place of the verdict's model.
        sampler_overrides: Values for the fields of `Sampler`, by field name.
        weak_checkpoint: The path of the weak model, for autoguidance.
        classifier_checkpoint: The path of the classifier, for classifier guidance.
        output_path: The file or directory to write.
        adm_layout: Whether to write the .npz layout of ADM's evaluator.
        bf16: Whether to compute in bfloat16 where a study's cells do.
        force: Whether to overwrite an existing file at `output_path`.
        trust_code: Whether to run user code that is stored in `source`.
    """

    source: str
    labels: Sequence[str]
    prompts: Sequence[str]
    conditions: Sequence[str]
    negative: str | None
    weights: Sequence[str]
    samples_per_condition: int | None
    seed: int
    student_steps: int | None
    sampler_overrides: dict[str, Any]
    weak_checkpoint: str | None
    classifier_checkpoint: str | None
    output_path: Path | None
    adm_layout: bool
    bf16: bool
    force: bool
    trust_code: bool


class _BoundConditions(NamedTuple):
    """A pipeline that accepts the requested conditions as integer labels, those conditions, and the negative label."""

    pipeline: InferencePipeline
    groups: ConditionGroups
    negative_label: int | None


def run_sample_command(options: SampleOptions) -> None:
    """Generate the samples that `options` request, write them, and print a summary.

    Raises:
        InputError: If an option does not fit the model, or the output path cannot be used.
        WorkError: If the samples diverge.
    """
    pipeline, groups, negative_label = _bind_conditions(options, _load_pipeline(options, get_default_device()))
    data = pipeline.data
    guidance = "its own sampler" if pipeline.external_sampler else Sampler.from_mapping(pipeline.sampler).guidance

    suffix = options.output_path.suffix.lower() if options.output_path else None
    is_grid = data.is_images or (len(data.shape) > 1 and suffix == ".png")
    samples_per_condition = options.samples_per_condition or (_DEFAULT_IMAGE_COUNT if is_grid else _DEFAULT_ARRAY_COUNT)
    sample_count = len(groups.names) * samples_per_condition
    if sample_count > MAX_SAMPLE_COUNT:
        raise InputError(
            f"--count: {samples_per_condition:,} samples for each of {len(groups.names):,} condition(s) make "
            f"{sample_count:,} samples, and the limit is {MAX_SAMPLE_COUNT:,}. Reduce --count or the conditions."
        )
    if options.adm_layout and not (data.is_images and suffix == ".npz"):
        raise InputError("--adm requires a model of images and an .npz file as --out. Set --out, or remove --adm.")
    output_path = resolve_output_path(options.output_path, options.force, data, sample_count)

    labels = torch.tensor(groups.labels).repeat_interleave(samples_per_condition)
    negative_labels = None if negative_label is None else torch.full_like(labels, negative_label)
    batches = pipeline.iter_batches(labels, options.seed, negative_labels)

    output_path.parent.mkdir(parents=True, exist_ok=True)
    if options.adm_layout:
        model_labels = np.array(pipeline.model_labels)[labels] if pipeline.model_labels else labels.numpy()
        write_adm_npz(output_path, batches, model_labels)
    else:
        write_samples(output_path, (batch.numpy() for batch in batches), data, groups, samples_per_condition)

    separator = "; " if groups.values is not None else ", "
    condition_list = separator.join(groups.names[:_MAX_PRINTED_CONDITION_COUNT])
    if len(groups.names) > _MAX_PRINTED_CONDITION_COUNT:
        condition_list += ", …"
    print_message(
        f"Wrote {output_path}: {guidance} at {format_variant_name(pipeline.weight_columns)}, "
        f"{samples_per_condition} samples each of {condition_list}."
    )


def _load_pipeline(options: SampleOptions, device: torch.device) -> InferencePipeline:
    """Load the model in `options.source`, and apply the options for its sampler, weight and auxiliary networks.

    An output directory gives its verdict's model, sampler and w. A checkpoint starts from `DEFAULT_SAMPLER`. An
    InputError is raised for a checkpoint of the wrong kind, and for a sampler option with an external sampler.
    """

    def load_network(path: str, expected_type: type[_Network], description: str) -> _Network:
        """Load the checkpoint at `path`. Unless it is an `expected_type`, raise an InputError naming `description`."""
        network = load_checkpoint(path, device, options.trust_code)
        if not isinstance(network, expected_type):
            raise InputError(f"{path} contains another kind of network. Pass the checkpoint of {description}.")
        return network

    if is_study_directory(options.source):
        analysis = Analysis.from_studies([StudyResults.from_store(Store(options.source))])
        pipeline = InferencePipeline.from_verdict(analysis, device, options.trust_code, options.student_steps)
    elif options.student_steps:
        raise InputError(f"--student: {options.source} is not an output directory. Pass that of a distilled study.")
    else:
        model = load_network(options.source, TrainedFlow, "a flow model")
        pipeline = InferencePipeline(model, model.data, device, DEFAULT_SAMPLER)
    if options.weak_checkpoint:
        pipeline.weak = load_network(options.weak_checkpoint, TrainedFlow, "a flow model")
    if options.classifier_checkpoint:
        pipeline.classifier = load_network(options.classifier_checkpoint, GuidingClassifier, "a guiding classifier")

    assignments = [f"{key}={value}" for key, value in options.sampler_overrides.items() if value is not None]
    sampler_overrides = parse_overrides(assignments)
    if pipeline.external_sampler and sampler_overrides:
        flag = f"--{next(iter(sampler_overrides))}"
        raise InputError(
            f"{flag}: this model has its own sampler, which uses the sample.options of its study. Remove {flag}."
        )
    if options.student_steps and sampler_overrides:
        flag = f"--{next(iter(sampler_overrides))}"
        raise InputError(f"{flag}: a student has only the sampler with which it was trained. Remove {flag}.")

    w = parse_weight_options(options.weights, pipeline.condition_order)
    pipeline = replace(pipeline, sampler=pipeline.sampler | sampler_overrides).replace_weights(w)
    if options.bf16:
        pipeline.enable_bf16()
    return pipeline


def _bind_conditions(options: SampleOptions, pipeline: InferencePipeline) -> _BoundConditions:
    """Convert the labels, prompts or vector conditions in `options`, whichever the model accepts, to integer labels.

    An option for another kind of condition raises an InputError.
    """
    if pipeline.condition_order:
        return _bind_named_conditions(options, pipeline)
    if pipeline.takes_vectors:
        return _bind_vector_conditions(options, pipeline)
    if options.conditions:
        flag = "--prompt" if pipeline.takes_prompts else "--label"
        raise InputError(f"--condition: this model was not trained on data.condition_columns. Pass {flag} instead.")
    if pipeline.takes_prompts:
        return _bind_prompts(options, pipeline)
    return _bind_class_labels(options, pipeline)


def _bind_named_conditions(options: SampleOptions, pipeline: InferencePipeline) -> _BoundConditions:
    """Bind each combination of the `--condition NAME=VALUE` options to a label of a new pipeline."""
    if options.labels or options.prompts or options.negative:
        raise InputError(
            f"This model has the condition(s) {', '.join(pipeline.condition_order)}, and takes no --label, --prompt or "
            "--negative. Pass each value as --condition NAME=VALUE."
        )
    values, groups = parse_condition_options(pipeline.data.conditions, options.conditions)
    return _BoundConditions(pipeline.bind_named_conditions(values), groups, negative_label=None)


def _bind_class_labels(options: SampleOptions, pipeline: InferencePipeline) -> _BoundConditions:
    """Convert the `--label` classes (by default all) and `--negative` to class indices. `--prompt` is rejected."""
    if options.prompts:
        raise InputError("--prompt: this model was trained on labels. Pass --label instead.")

    class_names = pipeline.data.classes
    labels = [pipeline.get_label(name) for name in options.labels or class_names]
    negative_label = pipeline.get_label(options.negative) if options.negative else None
    groups = ConditionGroups(names=[class_names[label] for label in labels], labels=labels)
    return _BoundConditions(pipeline, groups, negative_label)


def _bind_prompts(options: SampleOptions, pipeline: InferencePipeline) -> _BoundConditions:
    """Bind the `--prompt` texts to the labels 0, 1, ... of a new pipeline, and `--negative` to the next label.

    Raises:
        InputError: If there is no `--prompt`, or there is a `--label`.
    """
    if options.labels or not options.prompts:
        raise InputError("This model was trained on captions. Pass at least one --prompt, and no --label.")

    prompts = list(options.prompts)
    groups = ConditionGroups(names=prompts, labels=range(len(prompts)))
    if not options.negative:
        return _BoundConditions(pipeline.bind_prompts(prompts), groups, negative_label=None)
    return _BoundConditions(pipeline.bind_prompts([*prompts, options.negative]), groups, negative_label=len(prompts))


def _bind_vector_conditions(options: SampleOptions, pipeline: InferencePipeline) -> _BoundConditions:
    """Bind the `--condition` vectors to the labels 0, 1, ... of a new pipeline, and `--negative` to the next label.

    The default vectors are the examples stored with the model. A warning is printed for each component that is outside
    its training range.
    """
    data = pipeline.data
    names = data.condition_names
    if options.labels or options.prompts:
        raise InputError(
            f"This model was trained on the vector condition {', '.join(names)}. "
            "Pass --condition instead of --label or --prompt."
        )

    vectors = [parse_vector(text, names, "--condition") for text in options.conditions]
    if not vectors:
        vectors = [list(example) for example in data.condition_examples]
    negative_vectors = [parse_vector(options.negative, names, "--negative")] if options.negative else []
    bound_pipeline = pipeline.bind_conditions(vectors + negative_vectors)

    values = np.array(vectors, np.float32)
    for name, column, (low, high) in zip(names, values.T, data.condition_range, strict=True):
        if column.min() < low or column.max() > high:
            print_message(
                f"The model was trained on {name} only from {low:.4g} to {high:.4g}. "
                "Samples for values outside that range may not match their condition."
            )

    group_names = [_format_vector(vector, names) for vector in vectors]
    groups = ConditionGroups(names=group_names, labels=range(len(vectors)), values=values)
    return _BoundConditions(bound_pipeline, groups, negative_label=len(vectors) if negative_vectors else None)


def _format_vector(vector: Sequence[float], names: Sequence[str]) -> str:
    """Format `vector` with its component `names`, as in "frequency=3.5,amplitude=0.2"."""
    return ",".join(f"{name}={value:.6g}" for name, value in zip(names, vector, strict=True))
