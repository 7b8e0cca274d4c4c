"""Parsing of the `sample` command's options `--w` and `--condition`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cfg_core.cli.sample_output import ConditionGroups
from cfg_core.config.schema import MAX_SAMPLE_COUNT
from cfg_core.data.dataset import ConditionInfo
from cfg_core.data.images import is_image, read_image_file
from cfg_core.errors import InputError
from cfg_core.models.conditions import find_class_index
from cfg_core.utils.tables import normalize_column_name

# A value of a condition: its text in the output, and what the model receives.
_NamedValue = tuple[str, Any]


def parse_weight_options(texts: Sequence[str], names: Sequence[str]) -> float | dict[str, float] | None:
    """Convert each `--w`, a number for every condition or NAME=NUMBER for one of `names`, to the argument `w`.

    Raises:
        InputError: If a value is not a number.
    """
    shared_weight = None
    named_weights = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            raise InputError(
                f"--w: {text!r} is not a weight. Pass a number, or NAME=NUMBER for one condition."
            ) from None
        if name:
            named_weights[name] = weight
        else:
            shared_weight = weight

    if not named_weights:
        return shared_weight
    return named_weights if shared_weight is None else dict.fromkeys(names, shared_weight) | named_weights


def parse_condition_options(
    conditions: Sequence[ConditionInfo], texts: Sequence[str]
) -> tuple[dict[str, list[Any]], ConditionGroups]:
    """Convert each `--condition NAME=VALUE` to every combination of the conditions' values.

    A class that is not given takes all classes, and a vector takes the examples that are stored with the model.

    Returns:
        The value of each condition in each combination, by name; and the combinations, with the labels 0, 1, ...

    Raises:
        InputError: If a name is unknown, a value is invalid, a caption or an image is missing, or there are too many.
    """
    texts_by_name: dict[str, list[str]] = {condition.name: [] for condition in conditions}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator or name not in texts_by_name:
            raise InputError(f"--condition: {text!r} is not NAME=VALUE with one of {', '.join(texts_by_name)} as NAME.")
        texts_by_name[name].append(value)

    axes = [_parse_values(condition, texts_by_name[condition.name]) for condition in conditions]
    combination_count = math.prod(map(len, axes))
    if combination_count > MAX_SAMPLE_COUNT:
        raise InputError(f"--condition: the values have {combination_count:,} combinations. Give fewer of them.")

    values: dict[str, list[Any]] = {name: [] for name in texts_by_name}
    text_rows = []
    for combination in product(*axes):
        text_rows.append([text for text, _ in combination])
        for name, (_, value) in zip(values, combination, strict=True):
            values[name].append(value)

    group_names = [" ".join(map("{}={}".format, values, row)) for row in text_rows]
    return values, ConditionGroups(group_names, range(combination_count), np.array(text_rows))


def _parse_values(condition: ConditionInfo, texts: Sequence[str]) -> list[_NamedValue]:
    """Return the values of `condition` that `texts` give, or its default values if there are none."""
    data = condition.data
    if condition.kind == "class":
        class_names = [data.classes[find_class_index(data.classes, text)] for text in texts] or list(data.classes)
        return [(name, name) for name in class_names]
    if condition.kind == "vector":
        vectors = [parse_vector(text, data.condition_names, "--condition") for text in texts]
        return [(",".join(map("{:.6g}".format, vector)), vector) for vector in vectors or data.condition_examples]

    if not texts:
        placeholder = "PROMPT" if condition.kind == "caption" else "IMAGE_FILE"
        raise InputError(f"--condition: {condition.name} is missing. Pass --condition {condition.name}={placeholder}.")
    if condition.kind == "caption":
        return [(text, text) for text in texts]

    paths = []
    for path in map(Path, texts):
        paths += sorted(filter(is_image, path.iterdir())) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"--condition: {texts[0]} has no image. Pass an image file, or a directory of them.")
    return [(path.name, read_image_file(path, data.shape)) for path in paths]


def parse_vector(text: str, names: Sequence[str], flag: str) -> list[float]:
    """Parse a vector condition such as "3.5,0.2" or "frequency=3.5,amplitude=0.2".

    Args:
        text: The value of the command-line option.
        names: The names of the vector's components.
        flag: The option's flag, for the error message.

    Returns:
        The components, in the order of `names`.

    Raises:
        InputError: If `text` does not have exactly one number for each component.
    """
    keys, _, numbers = zip(*(part.rpartition("=") for part in text.split(",")), strict=True)
    with suppress(ValueError):
        values = [float(number) for number in numbers]
        if not any(keys) and len(values) == len(names):
            return values

        expected_keys = [normalize_column_name(name) for name in names]
        parsed_keys = [normalize_column_name(key) for key in keys]
        if sorted(parsed_keys) == sorted(expected_keys):
            return [values[parsed_keys.index(key)] for key in expected_keys]

    example = ",".join(f"{name}=1.5" for name in names)
    raise InputError(
        f"{flag}: {text!r} is not a valid condition. Pass {len(names)} number(s), with or without names, "
        f"as in {example}."
    )
