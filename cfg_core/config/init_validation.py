"""Checks that a study's models can start from the models of `train.init`."""

from cfg_core.config.init_source import InitSource, SourceModel, get_axis_value
from cfg_core.config.ranges import SweepRange
from cfg_core.config.schema import SweepConfig
from cfg_core.data.compatibility import describe_samples, validate_same_samples
from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.models.specs import FlowSpec
from cfg_core.utils.formatting import format_config_value, format_short_repr

# The source's weights have no meaning under another value of these keys.
_FIXED_KEYS = ("model.net", "model.width", "model.depth", "model.predicts", "sweep.schedule")


def validate_sweep_axes(source: InitSource, sweep: SweepConfig) -> None:
    """Raise `InputError` for a range on an axis that selects the source model, or for sequential dependent seeds."""
    for axis in source.index.axes:
        if isinstance(sweep.axes.get(axis), SweepRange):
            raise InputError(
                f"sweep.{axis} is a range, and the trials of train.init={source.location} differ in {axis}. "
                "List the source's values, or set train.init to one of its checkpoints."
            )

    root_seeds = {model.initial_weights.root_seed for model in source.index.models}
    if sweep.max_seed_count and len(root_seeds) == 1:
        raise InputError(
            f"sweep.seeds: until_decided={sweep.max_seed_count} needs independent seeds, and all models of "
            f"train.init={source.location} descend from one seed. Set train.init to a study of that many seeds, or "
            "set sweep.seeds=1."
        )


def validate_source_data(source: InitSource, spec: FlowSpec) -> None:
    """Raise `InputError` unless `spec` has the kind of samples, the conditions and the codec of the source's models."""
    source_spec = source.index.models[0].spec
    _validate_data(source_spec.data, spec.data, source.location)
    _validate_codec(source_spec, spec, source.location)


def validate_source_model(model: SourceModel, spec: FlowSpec, location: str) -> None:
    """Raise `InputError` unless the network of `spec` can start from `model`, of the source at `location`.

    A custom network is built, so that the names and shapes of its tensors can be compared.
    """
    source_spec = model.spec
    both_are_custom = not (spec.is_built_in or source_spec.is_built_in)
    for key in _FIXED_KEYS:
        source_value = get_axis_value(source_spec, key)
        value = get_axis_value(spec, key)
        if value != source_value and not (key == "model.net" and both_are_custom):  # A factory may be renamed.
            raise InputError(
                f"{key}: train.init={location} was trained with {format_config_value(source_value)}, and cannot "
                f"continue with {format_config_value(value)}. Set {key} to the source's value."
            )
    if both_are_custom:
        _validate_custom_network(model, spec, location)


def _describe_condition(data: DataInfo) -> str:
    """Describe the condition. Networks for data with equal descriptions differ at most in their classes."""
    if data.conditions:
        descriptions = []
        for condition in data.conditions:
            describe = describe_samples if condition.kind == "image" else _describe_condition
            descriptions.append(f"{condition.name} ({describe(condition.data)})")
        return f"the conditions {', '.join(descriptions)}"
    if data.condition_names:
        return f"the vector condition {list(data.condition_names)}"
    if data.text_encoder:
        return f"captions embedded by {data.text_encoder}"
    return "class labels, if any"


def _validate_data(source_data: DataInfo, data: DataInfo, location: str) -> None:
    """Raise `InputError` if the samples' kind, shape or columns, or the kind of condition, differ from the source's."""
    validate_same_samples(source_data, data, f"train.init={location}")
    if _describe_condition(source_data) != _describe_condition(data):
        raise InputError(
            f"train.init={location} was trained on {_describe_condition(source_data)}, and the data has "
            f"{_describe_condition(data)}. Set the keys of data that select the condition to the source's values."
        )


def _validate_codec(source_spec: FlowSpec, spec: FlowSpec, location: str) -> None:
    """Raise `InputError` unless both specs have no codec, or codecs with the same weights and latent shape."""
    source_codec = source_spec.codec
    codec = spec.codec
    if source_codec is None and codec:
        raise InputError(f"model.codec: train.init={location} was trained without a codec. Remove model.codec.")
    if source_codec and (not codec or (codec.weights, codec.shape) != (source_codec.weights, source_codec.shape)):
        raise InputError(
            f"model.codec: train.init={location} was trained in the latent space of another codec. "
            "Set model.codec to the source's codec."
        )


def _validate_custom_network(model: SourceModel, spec: FlowSpec, location: str) -> None:
    """Raise `InputError` unless the custom network of `spec` has the classes and the tensors of `model`."""
    if spec.data.classes != model.spec.data.classes and not spec.takes_prompts:
        raise InputError(
            f"train.init={location} was trained on the classes {format_short_repr(model.spec.data.classes)}, and the "
            f"data has {format_short_repr(spec.data.classes)}. Only a built-in network can continue with other "
            "classes. Set data.source to data with the source's classes."
        )

    shapes = {name: tuple(tensor.shape) for name, tensor in spec.build_seeded_network().state_dict().items()}
    for name in shapes | model.shapes:
        if shapes.get(name) != model.shapes.get(name):
            raise InputError(
                f"model.net: the tensor {name} is {shapes.get(name, 'absent')} in this network, and "
                f"{model.shapes.get(name, 'absent')} in train.init={location}. Set model.net to the source's factory."
            )
