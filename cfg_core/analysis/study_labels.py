"""The labels that tell the studies of a comparison apart."""

import os
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from cfg_core.analysis.study_results import StudyResults
from cfg_core.utils.formatting import format_config_value

_MAX_KEY_COUNT = 3
# The sections whose keys can appear in a label, in order of preference. The ranking has its own columns for most keys
# of "sweep" and "sample".
_SECTIONS = ("model", "train", "data", "sample", "sweep", "score")
# These have no effect on a ranking. Compared studies have the same data, wherever it is stored.
_IGNORED_KEYS = frozenset(
    ("data.source", "train.workers", "train.gpus", "train.cpus", "train.snapshot_seconds", "sample.keep")
)
_PATH_PATTERN = re.compile(r"(?<![^\s\[{'])(?:\w+:/)?/[^,\]}']*")  # An absolute path or a URI within a formatted value.


def label_studies(studies: Sequence[StudyResults]) -> list[str]:
    """Return a label for each of `studies`. Studies in different output directories get different labels.

    A label is the study's name. Studies that share a name are labelled with the config keys in which they differ, as in
    "train.steps=300", or with their directories if those keys do not tell them apart.
    """
    names = [study.name for study in studies]
    labels = list(names)
    for name in dict.fromkeys(names):
        indices = [index for index, other_name in enumerate(names) if other_name == name]
        if len(indices) == 1:
            continue
        prefix = f"{name}, " if len(indices) < len(studies) else ""
        for index, label in zip(indices, _describe_differences([studies[index] for index in indices]), strict=True):
            labels[index] = prefix + label
    return labels


def _describe_differences(studies: list[StudyResults]) -> list[str]:
    """Return each study's values of the first config keys that differ, and its directory if they are not unique."""
    configs = [_flatten_config(study) for study in studies]
    columns = []
    for key in dict.fromkeys(chain.from_iterable(configs)):
        values = [config.get(key) for config in configs]
        texts = ["null" if value is None else format_config_value(value) for value in values]
        if len(set(texts)) > 1:
            columns.append([f"{key}={text}" for text in _shorten_paths(texts)])

    columns = columns[:_MAX_KEY_COUNT]
    if len(set(zip(*columns, strict=True))) < len(studies):
        directories = [study.store.format_path() for study in studies]
        columns.append(_remove_common_directory(directories, directories))
    return [", ".join(parts) for parts in zip(*columns, strict=True)]


def _flatten_config(study: StudyResults) -> dict[str, Any]:
    """Return the values of the config keys of `study` that can appear in a label, by dotted key."""
    config = study.manifest.study.to_dict()
    values: dict[str, Any] = {}
    for section in _SECTIONS:
        values |= {f"{section}.{key}": value for key, value in config[section].items()}
    return {key: value for key, value in values.items() if key not in _IGNORED_KEYS}


def _shorten_paths(texts: list[str]) -> list[str]:
    """Remove from `texts` the directory that all absolute paths in them share."""
    return _remove_common_directory(texts, _PATH_PATTERN.findall(", ".join(texts)))


def _remove_common_directory(texts: list[str], paths: list[str]) -> list[str]:
    """Remove from `texts` the deepest directory that contains all of `paths`, unless it is the root."""
    directory, _, _ = os.path.commonprefix(paths).rpartition("/")  # noqa: RUF071 - A path may be a URI.
    return [text.replace(f"{directory}/", "") for text in texts] if directory else texts
