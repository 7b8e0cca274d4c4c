"""Resolution of a study's `model` section to the external models that it names."""

import glob
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from cfg_core.data.dataset import DataInfo
from cfg_core.data.ingest import get_natural_sort_key
from cfg_core.data.source import format_indented_list, read_lines
from cfg_core.errors import InputError
from cfg_core.models.config import ModelConfig
from cfg_core.models.external.base import ExternalModel, ModelGroup
from cfg_core.models.external.native import is_flow_header, read_header
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.registry import MODEL_KINDS
from cfg_core.storage.store import Record
from cfg_core.user_code import UserCode, is_code_reference, wrap_user_errors
from cfg_core.utils.file_digests import compute_path_digest

_DEFAULT_KIND = "flow"  # The kind of a manifest entry that has no `kind` field.
_LOAD_OPTIONS = ("dtype", "offload")
_WEIGHTS_FILE_MESSAGE = """\
model.pretrained: {source} contains weights but no network definition. Write a factory in my_model.py:

{factory}
        return model  # called as model(x, t, y)

Then set model.pretrained=my_model.py:load model.checkpoints={source}"""
_TORCH_FACTORY = """\
    import argparse
    import torch

    def load(checkpoint):
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        model = MyNetwork()
        model.load_state_dict(state.get("ema", state))  # a training checkpoint has an entry for the EMA"""
_SAFETENSORS_FACTORY = """\
    from safetensors.torch import load_file

    def load(checkpoint):
        model = MyNetwork()
        model.load_state_dict(load_file(checkpoint))"""


class ResolvedSource(NamedTuple):
    """A source with the kind of model that it names."""

    kind: type[ExternalModel]
    source: ModelSource


def resolve_sources(config: ModelConfig) -> list[ResolvedSource]:
    """Determine the kind of each external model in the `model` section, without loading a model or the data.

    Returns:
        The sources in the order of the config. There are none if the study trains its models.

    Raises:
        InputError: If no kind matches a source, or if `model.dtype` or `model.offload` does not apply to every model.
    """
    resolved = [ResolvedSource(_find_kind(source), source) for source in _list_sources(config)]

    accepts_load_options = bool(resolved) and all(kind.accepts_load_options for kind, _ in resolved)
    for name in _LOAD_OPTIONS:
        if getattr(config, name) is not None and not accepts_load_options:
            raise InputError(
                f"model.{name}: this key applies only to diffusers pipelines in model.pretrained, and this study has "
                f"another kind of model. Remove model.{name}."
            )
    return resolved


def build_model_groups(sources: Sequence[ResolvedSource], context: ModelContext) -> list[ModelGroup]:
    """Construct and validate the external models of `sources`.

    Returns:
        One group for each variant. Only repeated runs of `model.samples` give groups of several models.

    Raises:
        InputError: If a model cannot be used with the config or the data, or if two models are identical.
    """
    if not sources:
        return []
    config = context.model_config
    data = context.dataset.info
    if data.conditions:
        sources = [_resolve_for_conditions(source) for source in sources]
    elif data.condition_names:
        key = "data.conditions" if context.data_config.conditions else "data.condition_columns"
        raise InputError(
            f"{key}: an external model of one condition accepts only labels or prompts, not the vector "
            f"[{', '.join(data.condition_names)}]. Remove {key}."
        )
    common_fields = {"data": data, "classes": _resolve_class_names(config.classes, data)}

    groups: list[ModelGroup] = []
    if config.checkpoints:
        ((kind, source),) = sources  # `ModelConfig` requires exactly one factory.
        field_sets = [common_fields | fields for fields in _list_checkpoint_fields(config.checkpoints, source.location)]
        groups += kind.build_groups(source, context, field_sets)
    else:
        names = _get_model_names([source.location for _, source in sources])
        for (kind, source), name in zip(sources, names, strict=True):
            groups += kind.build_groups(source, context, [common_fields | {"name": name}])

    for first, second in combinations([group[0] for group in groups], 2):
        if first.key == second.key:
            raise InputError(
                f"model: {first.name} and {second.name} are identical models. Verify that the factory loads each "
                "one's weights, or remove one of them."
            )
    return groups


def _resolve_for_conditions(resolved: ResolvedSource) -> ResolvedSource:
    """Return the factory `resolved` as a model of `data.conditions`, or raise `InputError` for any other model."""
    kind, source = resolved
    if kind is not MODEL_KINDS[_DEFAULT_KIND] or not is_code_reference(source.location):
        raise InputError(
            f"data.conditions: {source.key}={source.location} cannot take several conditions or an image. Set "
            "model.pretrained to a factory of a callable (x, t, y), whose y is a dictionary of the conditions."
        )
    return ResolvedSource(MODEL_KINDS["conditioned"], source)


def parse_external_model(record: Record) -> ExternalModel:
    """Construct the model that `record`, an entry of a manifest's `pretrained`, describes."""
    kind: type[ExternalModel] = MODEL_KINDS[record.get("kind", _DEFAULT_KIND)]
    return kind.from_mapping(record)


def _list_sources(config: ModelConfig) -> list[ModelSource]:
    """Return the external models that `config` names, or an empty list if the study trains its models.

    cfg-core files that contain no flow, such as the classifiers that a glob matches beside a study's flows, are
    skipped. If there are only such files, an `InputError` is raised.
    """
    if config.sampler:
        return [ModelSource("model.sampler", config.sampler)]
    if config.samples:
        return [ModelSource("model.samples", config.samples)]

    entries = [ModelSource("model.pretrained", entry, read_header(entry)) for entry in config.pretrained_entries]
    sources = [entry for entry in entries if entry.header is None or is_flow_header(entry.header)]
    if entries and not sources:
        raise InputError(
            f"model.pretrained: {entries[0].location} is a cfg-core file that contains no flow model. "
            "Set model.pretrained to the checkpoint of a flow."
        )
    return sources


def _find_kind(source: ModelSource) -> type[ExternalModel]:
    """Return the last registered model class that matches `source`, or raise an `InputError` if none does."""
    for name in reversed(list(MODEL_KINDS)):
        kind: type[ExternalModel] = MODEL_KINDS[name]
        if kind.matches_source(source):
            return kind

    # The kind "flow" matches every other source, so this one is a file of weights that cfg-core did not store.
    factory = _SAFETENSORS_FACTORY if source.location.endswith(".safetensors") else _TORCH_FACTORY
    raise InputError(_WEIGHTS_FILE_MESSAGE.format(source=source.location, factory=factory))


def _list_checkpoint_fields(patterns: Sequence[str], factory: str) -> list[dict[str, Any]]:
    """Return `name`, `checkpoint` (the path) and `checkpoint_key` (its digest) for each match of `patterns`.

    Raises:
        InputError: If a pattern has no match, or if `factory` has no argument `checkpoint`.
    """
    paths = expand_checkpoint_patterns(patterns)
    with wrap_user_errors("model.checkpoints"):
        if not UserCode.from_reference(factory, "model.checkpoints").accepts_argument("checkpoint"):
            raise InputError(
                f"model.checkpoints: {factory} has no argument checkpoint. Add that argument, and load the file that "
                "it names."
            )
    return [
        {"name": name, "checkpoint": path, "checkpoint_key": compute_path_digest(Path(path))}
        for path, name in zip(paths, _get_model_names(paths), strict=True)
    ]


def _get_model_names(locations: Sequence[str]) -> list[str]:
    """Return a name for each of `locations`: its trailing path components, enough to tell all of them apart.

    A single model has the name "", so that its results have no column `model`.
    """
    return _find_unique_suffixes(locations) if len(locations) > 1 else [""]


def expand_checkpoint_patterns(patterns: Sequence[str]) -> list[str]:
    """Return the distinct paths that match `patterns`, with the matches of each pattern in natural sort order.

    A pattern that is an existing path is matched literally, even if it contains glob characters.

    Raises:
        InputError: If a pattern has no match.
    """
    paths = []
    for pattern in patterns:
        glob_pattern = glob.escape(pattern) if Path(pattern).exists() else pattern
        matches = sorted(glob.glob(glob_pattern, recursive=True), key=get_natural_sort_key)  # noqa: PTH207
        if not matches:
            raise InputError(f"model.checkpoints: nothing matches {pattern}. Set it to existing paths or a glob.")
        paths += matches
    return list(dict.fromkeys(paths))


def _find_unique_suffixes(paths: Sequence[str]) -> list[str]:
    """Return the last k components of each path, for the smallest k at which all results differ.

    If two paths have the same components, as "a" and "./a" do, the paths are returned unchanged.
    """
    split_paths = [Path(path).parts for path in paths]
    for length in range(1, max(map(len, split_paths)) + 1):
        suffixes = ["/".join(parts[-length:]) for parts in split_paths]
        if len(set(suffixes)) == len(suffixes):
            return suffixes
    return list(paths)


def _resolve_class_names(declared: int | str | Sequence[str] | None, data: DataInfo) -> tuple[str, ...]:
    """Return the model's class names in label order, or an empty tuple if they equal `data.classes`.

    None gives an empty tuple. A count gives the names "0", "1", ... for unlabelled data, and otherwise an empty tuple.

    Args:
        declared: The value of `model.classes`: a count, the path of a file with one name on each line, the names,
            or None.
        data: The metadata of the study's data.

    Raises:
        InputError: If a count differs from that of the data's classes, or if the names omit or repeat one of them.
    """
    if isinstance(declared, int):
        if not data.classes:
            return tuple(map(str, range(declared)))
        if declared != len(data.classes):
            raise InputError(
                f"model.classes: the data has {len(data.classes)} classes and the model has {declared}. "
                "Set model.classes to the model's class names, in label order."
            )
        return ()

    if isinstance(declared, str):
        declared = read_lines(declared, "model.classes")
    names = tuple(declared or ())

    missing_names = [name for name in data.classes if name not in names]
    if names and missing_names:
        raise InputError(
            "model.classes: the following classes of the data are missing. Add them at their label positions:"
            f"{format_indented_list(missing_names)}"
        )
    duplicate_names = [name for name, count in Counter(names).items() if count > 1 and name in data.classes]
    if duplicate_names:
        raise InputError(
            "model.classes: the following classes are listed more than once. Use a distinct name for each label:"
            f"{format_indented_list(duplicate_names)}"
        )
    return () if names == data.classes else names
