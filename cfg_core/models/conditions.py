"""The conditions of a batch as one tensor, and their selection from a data set or from a user's values.

A batch of conditions is a float32 tensor (N, E). For `data.conditions`, each row holds the flattened network inputs of
all conditions in order: a class index, a caption's embedding, a standardised vector, or an image in [-1, 1].
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfg_core.data.dataset import ConditionInfo, DataInfo, Dataset, Split, build_balanced_labels
from cfg_core.data.prompts import TextEncoder
from cfg_core.data.source import format_indented_list
from cfg_core.errors import InputError
from cfg_core.flow.conditions import ConditionValues, count_condition_rows, validate_condition_names
from cfg_core.flow.model import Flow


def get_input_shape(condition: ConditionInfo) -> tuple[int, ...]:
    """Return the shape of one sample's value of `condition`, as `Dataset.get_condition_inputs` gives it."""
    if condition.kind == "image":
        return condition.data.shape
    return () if condition.kind == "class" else (condition.data.embedding,)


def get_embedding_size(data: DataInfo) -> int:
    """Return the size E of a row of a batch of conditions, or 0 if the only condition is a class label."""
    return sum(math.prod(get_input_shape(condition)) for condition in data.conditions) or data.embedding


def pack_tensors(inputs: Sequence[Tensor]) -> Tensor:
    """Flatten and concatenate the network inputs of each condition, (N, ...), to a batch of conditions, (N, E)."""
    return torch.cat([values.reshape(values.shape[0], -1).float() for values in inputs], 1)


def unpack_tensors(embeddings: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Invert `pack_tensors` for conditions whose inputs have `shapes`. Class indices remain floats."""
    parts = embeddings.split([math.prod(shape) for shape in shapes], 1)
    return [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]


def flip_image_conditions(embeddings: Tensor, conditions: Sequence[ConditionInfo]) -> Tensor:
    """Return the batch `embeddings`, (N, E), with each image among `conditions` flipped horizontally."""
    inputs = unpack_tensors(embeddings, [get_input_shape(condition) for condition in conditions])
    return pack_tensors([values.flip(-1) if values.ndim == 4 else values for values in inputs])


def load_embeddings(dataset: Dataset, split: Split, indices: np.ndarray) -> Tensor:
    """Return the conditions of the samples at `indices` in `split`, (N, E). `get_embedding_size` must not be 0."""
    return pack_tensors(dataset.get_condition_inputs(split, indices))


def bind_rows(flow: Any, dataset: Dataset, split: Split, indices: np.ndarray) -> tuple[Flow, Tensor]:
    """Return a flow and the labels, (N,), that give it the conditions of the samples at `indices` in `split`."""
    if not get_embedding_size(dataset.info):
        return flow, torch.from_numpy(split.labels[indices])
    if hasattr(flow, "bind_embeddings"):
        return flow.bind_embeddings(load_embeddings(dataset, split, indices)), torch.arange(len(indices))
    return flow.bind_raw_conditions(dataset.get_raw_conditions(split, indices)), torch.arange(len(indices))


def select_condition_rows(dataset: Dataset, count: int) -> np.ndarray:
    """Return the indices, (count,), of the held-out samples whose `data.conditions` the rows of a cell request.

    With training samples, a model that memorizes its pairs would win. The classes are those of `build_balanced_labels`,
    so a longer cell extends a shorter one.
    """
    return dataset.held_out.select_by_labels(build_balanced_labels(dataset.info.counts, count))


def format_condition_values(condition: ConditionInfo, values: Tensor | list[str]) -> list[str]:
    """Return the class name, the prompt or the comma-separated vector of each row of `values`, which are no images."""
    if isinstance(values, list):
        return values
    if condition.kind == "class":
        return [condition.data.classes[label] for label in values.tolist()]
    return [",".join(map("{:.4g}".format, row)) for row in values.tolist()]


def find_class_index(classes: Sequence[str], class_name: str) -> int:
    """Return the index of `class_name` in `classes`.

    An exact match takes precedence over a unique case-insensitive match. If no class has a numeric name, `class_name`
    may also be the index itself.

    Raises:
        InputError: If no class matches.
    """
    if class_name in classes:
        return classes.index(class_name)

    matches = [index for index, name in enumerate(classes) if name.casefold() == class_name.strip().casefold()]
    if len(matches) == 1:
        return matches[0]

    has_numeric_names = any(name.isdecimal() for name in classes)
    if class_name.isdecimal() and int(class_name) < len(classes) and not has_numeric_names:
        return int(class_name)
    raise InputError(f"there is no class {class_name!r}. Use one of these classes:{format_indented_list(classes)}")


def parse_conditions(data: DataInfo, values: Any) -> ConditionValues:
    """Convert a user's values of `data.conditions` to the form of `Dataset.get_raw_conditions`.

    Args:
        data: The description of the model's data.
        values: A mapping or a DataFrame with N values for each condition: class names or indices, prompts, vectors in
            their own units, or uint8 images, (N, C, H, W). A single value is used for every sample.

    Raises:
        InputError: If a condition is missing, unknown or invalid, or if the lengths differ.
    """
    if isinstance(values, pd.DataFrame):
        values = {name: column.tolist() for name, column in values.items()}
    names = [condition.name for condition in data.conditions]
    validate_condition_names(values, names)

    parsed = {}
    for condition in data.conditions:
        try:
            parsed[condition.name] = _parse_values(condition, values[condition.name])
        except InputError as error:
            raise InputError(f"{condition.name}: {error}") from None

    row_count = max(map(len, parsed.values()))
    for name, rows in parsed.items():
        if len(rows) == 1:
            parsed[name] = rows.expand(row_count, *rows.shape[1:]) if isinstance(rows, Tensor) else rows * row_count
    count_condition_rows(parsed, names)
    return parsed


def _parse_values(condition: ConditionInfo, values: Any) -> Tensor | list[str]:
    """Convert a user's `values` of `condition` to class indices, prompts, vectors or uint8 images."""
    if condition.kind == "vector":
        return condition.data.validate_conditions(values).float()
    if condition.kind == "image":
        return _parse_images(values, condition.data.shape)

    texts = [str(value) for value in np.ravel(values.cpu() if isinstance(values, Tensor) else values).tolist()]
    if condition.kind == "caption":
        return texts
    indices = {text: find_class_index(condition.data.classes, text) for text in dict.fromkeys(texts)}
    return torch.tensor([indices[text] for text in texts], dtype=torch.long)


def _parse_images(values: Any, shape: tuple[int, ...]) -> Tensor:
    """Convert one image or N images of integers from 0 to 255 to uint8 (N, *shape). One channel may be omitted."""
    requirement = f"Pass integers from 0 to 255 with the shape (samples, {', '.join(map(str, shape))})."
    try:
        images = values.cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (TypeError, ValueError):
        raise InputError(f"the values are not an array of images. {requirement}") from None

    accepted_shapes = [shape, shape[1:]] if shape[0] == 1 else [shape]
    has_valid_shape = images.shape in accepted_shapes or images.shape[1:] in accepted_shapes
    if not has_valid_shape or images.is_floating_point() or (images != images.byte()).any():
        raise InputError(f"the images have the shape {tuple(images.shape)} and the dtype {images.dtype}. {requirement}")
    return images.byte().reshape(-1, *shape)


def pack_conditions(data: DataInfo, values: Mapping[str, Any]) -> Tensor:
    """Convert the result of `parse_conditions` to a batch of conditions, (N, E). A caption loads its text encoder."""
    inputs = []
    for condition in data.conditions:
        rows = values[condition.name]
        if condition.kind == "caption":
            rows = TextEncoder(condition.data.text_encoder or "")(rows)
        elif condition.kind == "vector":
            rows = condition.data.embed_conditions(rows)
        elif condition.kind == "image":
            rows = condition.data.encode(rows)
        inputs.append(rows)
    return pack_tensors(inputs)
