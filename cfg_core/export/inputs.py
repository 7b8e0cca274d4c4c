"""The inputs of an exported program: their names, types and shapes, and their conversion to network inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfg_core.data.dataset import ConditionInfo, DataInfo
from cfg_core.data.prompts import TextEncoder
from cfg_core.flow.noise import create_generator

EXAMPLE_COUNT = 2
_EXAMPLE_PROMPTS = ["a first prompt", "another prompt"]


class ProgramInputs(NamedTuple):
    """The arguments of an exported program, for N samples.

    Attributes:
        noise: The initial noise, (N, *noise_shape).
        labels: The values of the only condition or, for `data.conditions`, those of each condition by name.
        w: The guidance weights, (N,), or if the sampler has several, those of each condition by name.
    """

    noise: Tensor
    labels: Tensor | dict[str, Tensor]
    w: Tensor | dict[str, Tensor]

    def get_named_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by their ONNX input names, such as "w" or, for an entry of a dict, "w.NAME"."""
        tensors: dict[str, Tensor] = {}
        for argument_name, value in self._asdict().items():
            if isinstance(value, dict):
                tensors |= {f"{argument_name}.{name}": tensor for name, tensor in value.items()}
            else:
                tensors[argument_name] = value
        return tensors


def to_labels_argument(data: DataInfo, values: list[Any]) -> Any:
    """Return the `labels` argument that holds `values`, which has an entry for each of `data.get_conditions()`."""
    if data.conditions:
        return {condition.name: value for condition, value in zip(data.conditions, values, strict=True)}
    (value,) = values
    return value


def to_weight_argument(weights: dict[str, Any]) -> Any:
    """Return the `w` argument for `weights` by condition name: the only weight, or else all of them."""
    return weights if len(weights) > 1 else next(iter(weights.values()))


def build_example_values(condition: ConditionInfo) -> Any:
    """Return `EXAMPLE_COUNT` values of `condition`, in the form that `Results.sample` takes."""
    data = condition.data
    if condition.kind == "class":
        return [data.classes[0], data.classes[-1]]
    if condition.kind == "caption":
        return _EXAMPLE_PROMPTS
    if condition.kind == "vector":
        return torch.tensor([data.condition_examples[0], data.condition_examples[-1]])
    return torch.randint(256, (EXAMPLE_COUNT, *data.shape), generator=create_generator("export"), dtype=torch.uint8)


def build_example_tensor(condition: ConditionInfo) -> Tensor:
    """Return `build_example_values(condition)` in the form that the program takes.

    That is int64 class indices, (N,); float32 prompt embeddings, (N, E); float32 vectors in the data's units, (N, K);
    or uint8 images, (N, C, H, W).
    """
    values = build_example_values(condition)
    if condition.kind == "class":
        return torch.tensor([condition.data.classes.index(name) for name in values])
    if condition.kind == "caption":
        return TextEncoder(condition.data.text_encoder or "")(values)
    return values


def to_network_input(condition: ConditionInfo, values: Tensor) -> Tensor:
    """Convert the program's input `values` of `condition` to the form of `Dataset.get_condition_inputs`."""
    if condition.kind == "vector":
        return condition.data.standardize_conditions(values)
    return condition.data.encode(values) if condition.kind == "image" else values
