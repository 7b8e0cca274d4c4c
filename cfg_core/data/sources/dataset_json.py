"""Labels in a dataset.json, as the dataset_tool.py of StyleGAN and edm2 writes it."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from cfg_core.data.images import ImageEntry, is_image
from cfg_core.data.source import Source, format_label, iter_data_files
from cfg_core.data.sources.metadata import normalize_unicode
from cfg_core.data.sources.shards import is_numbered
from cfg_core.data.splits import PathSplitDetector, is_training_split, resolve_nested_split
from cfg_core.errors import InputError
from cfg_core.utils.tables import read_text

DATASET_JSON = "dataset.json"
_LABELS_KEY = "labels"
_MAX_VALUE_LENGTH = 80

# The raw JSON label of each image, keyed by its path relative to the directory of dataset.json.
_Labels = dict[PurePosixPath, Any]


def read_label_entries(directory: Path) -> list[Any] | None:
    """Return the [file name, label] entries of the dataset.json in `directory`.

    Returns:
        An empty list if the file declares the images unlabelled. None if there is no such file, or if it has another
        schema, as nnU-Net's has.

    Raises:
        InputError: If the file mentions labels and is not valid JSON.
    """
    path = directory / DATASET_JSON
    if not path.is_file():
        return None
    text = read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if _LABELS_KEY not in text:  # It may be JSON Lines from another tool.
            return None
        raise InputError(
            f"data.source: {path}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}). "
            "Correct the file, or remove it."
        ) from None
    if not isinstance(content, dict) or _LABELS_KEY not in content:
        return None
    entries = content[_LABELS_KEY]
    if isinstance(entries, dict) and any(is_image(Path(name)) for name in entries):
        return [list(pair) for pair in entries.items()]
    if not entries:
        return []
    return entries if isinstance(entries, list) and any(isinstance(entry, list) for entry in entries) else None


def iter_labelled_images(source: Source, directory: Path, entries: list[Any], outer_split: str) -> Iterator[ImageEntry]:
    """Yield each image that `entries` list, with its class or its vector condition.

    Other images under `directory` are recorded as skipped.

    Args:
        source: Receives the notes, the order of the classes and the names of the conditions.
        directory: The directory of the dataset.json.
        entries: The result of `read_label_entries`.
        outer_split: The name of the split that `directory` is, or an empty string.

    Raises:
        InputError: If an entry is malformed, or if the labels are not the vectors that `data.condition_columns`
            requests, or else the classes that training requires.
    """
    json_path = directory / DATASET_JSON
    labels = _parse_entries(json_path, entries)
    classes: Mapping[PurePosixPath, str] = {}
    vectors: Mapping[PurePosixPath, tuple[float, ...]] = {}
    if source.config.condition_columns and not source.for_scoring:
        vectors = _parse_vectors(source, json_path, labels)
    else:
        classes = _parse_classes(source, json_path, labels)
    if not outer_split or is_training_split(outer_split):
        source.add_note(f"The labels are read from {source.get_display_name(json_path)}.")

    split_detector = PathSplitDetector((name, classes.get(name)) for name in labels)
    unlisted = {normalize_unicode(str(path)): path for path in iter_data_files(directory) if is_image(path)}
    for name in labels:
        path = unlisted.pop(normalize_unicode(str(directory / name)), directory / name)
        description = f"{source.get_display_name(path)} ({DATASET_JSON})"
        yield ImageEntry(
            description,
            path,
            resolve_nested_split(outer_split, split_detector.get_split(name)),
            classes.get(name),
            vectors.get(name),
        )
    for path in unlisted.values():
        source.skip_file(source.get_display_name(path), f"not listed in {DATASET_JSON}")


def _format_value(value: Any) -> str:
    """Return `value` as JSON for an error message, truncated with "..." after `_MAX_VALUE_LENGTH` characters."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def _parse_entries(json_path: Path, entries: list[Any]) -> _Labels:
    """Validate the [file name, label] `entries`, and return the label of each file.

    Raises:
        InputError: If an entry is not such a pair or names an .npy file, or if a file has two different labels.
    """
    labels: _Labels = {}
    for index, entry in enumerate(entries):
        if not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)):
            raise InputError(
                f"data.source: labels[{index}] in {json_path} is {_format_value(entry)}, "
                'but must be a file name and a label, such as ["00000/img00000000.png", 3].'
            )
        name = PurePosixPath(normalize_unicode(entry[0].strip().replace("\\", "/")))
        if name.suffix.lower() == ".npy":
            raise InputError(
                f"data.source: {json_path} lists arrays, such as {name}, instead of images. Set data.source to the "
                "images that they were encoded from, or save the arrays as x and y in one .npz file."
            )
        if name in labels and labels[name] != entry[1]:
            raise InputError(
                f"data.source: {json_path} gives {name} two labels, {_format_value(labels[name])} and "
                f"{_format_value(entry[1])}. Remove one of the entries."
            )
        labels[name] = entry[1]
    return labels


def _parse_class(label: Any) -> str | None:
    """Return the class of an integer, a string or a one-hot vector, "" for null, and None for anything else."""
    if isinstance(label, list):
        is_one_hot = len(label) > 1 and label.count(1) == 1 and label.count(0) == len(label) - 1
        if is_one_hot:
            return str(label.index(1))
        return _parse_class(label[0]) if len(label) == 1 else None
    if isinstance(label, dict) or (isinstance(label, float) and not label.is_integer()):
        return None
    return normalize_unicode(format_label(label))


def _parse_classes(source: Source, json_path: Path, labels: _Labels) -> dict[PurePosixPath, str]:
    """Return the class name of each image in `labels`, the raw labels of the dataset.json at `json_path`.

    If integer labels correspond one to one to named directories, those names are used and added to `source.classes`. A
    label that is not a class, such as a real vector, raises InputError if `source.requires_annotations`. Otherwise
    it adds a note, and the result is empty.
    """
    classes = {}
    for name, label in labels.items():
        class_name = _parse_class(label)
        if class_name is None:
            problem = f"The label of {name} in {json_path} is {_format_value(label)}, which is not a class"
            if source.requires_annotations:
                raise InputError(
                    f"data.source: {problem}. To condition on its values, set data.condition_columns={_LABELS_KEY}"
                )
            source.add_note(f"{problem}, so the images are read without labels.")
            return {}
        classes[name] = class_name

    directory_names = _find_class_directories(classes)
    if not directory_names:
        return classes
    source.classes = list(dict.fromkeys([*source.classes, *directory_names.values()]))
    return {name: directory_names[class_name] for name, class_name in classes.items()}


def _find_class_directories(classes: Mapping[PurePosixPath, str]) -> dict[str, str]:
    """Map each integer label, in ascending order, to the name of the directory that contains its images.

    `classes` is the label of each image path. The result is empty unless all labels are integers and correspond one to
    one to directories whose names are not numbers or shard names.
    """
    pairs = {(class_name, name.parent.name) for name, class_name in classes.items()}
    directory_names = dict(pairs)
    if not len(pairs) == len(directory_names) == len(set(directory_names.values())):
        return {}
    if not all(label.isdecimal() and name and not is_numbered(name) for label, name in pairs):
        return {}
    return {label: directory_names[label] for label in sorted(directory_names, key=int)}


def _parse_vectors(source: Source, json_path: Path, labels: _Labels) -> dict[PurePosixPath, tuple[float, ...]]:
    """Return the vector condition of each image, and set the names of its components on `source`.

    Raises:
        InputError: Unless `data.condition_columns` is "labels", and all `labels` are finite vectors of one length or
            are single numbers.
    """
    if source.config.condition_columns != (_LABELS_KEY,):
        raise InputError(
            f"data.condition_columns=[{','.join(source.config.condition_columns)}]: {json_path} has only the "
            f"column {_LABELS_KEY}. Set data.condition_columns={_LABELS_KEY}"
        )

    vectors = {}
    length = 0
    for name, label in labels.items():
        values = label if isinstance(label, list) else [label]
        length = length or max(1, len(values))
        if len(values) != length or not all(isinstance(x, int | float) and math.isfinite(x) for x in values):
            raise InputError(
                f"data.condition_columns: the label of {name} in {json_path} is {_format_value(label)}, "
                f"but each label must be {length} finite number(s)."
            )
        vectors[name] = tuple(map(float, values))

    names = [_LABELS_KEY] if length == 1 else [f"{_LABELS_KEY}_{index}" for index in range(length)]
    source.set_condition_names(names)
    return vectors
