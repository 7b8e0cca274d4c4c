"""The kind of external model that consists of sample files, which match a pattern such as runs/{model}/cfg{w}.npz."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import DataInfo
from cfg_core.data.loading import (
    compute_source_fingerprint,
    drop_unneeded_range,
    find_scoring_source,
    wrap_permission_errors,
)
from cfg_core.data.source import Sample, format_indented_list, list_subdirectories, truncate_list
from cfg_core.errors import InputError
from cfg_core.models.external.base import ExternalModel, ModelGroup
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.storage.store import Record
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_content_hash, compute_hash

_SAMPLES_KEY = "model.samples"
_NUMERIC_FIELD_PATTERNS = {"w": r"-?\d+(?:\.\d+)?", "seed": r"\d+"}
_TEXT_FIELD_PATTERN = "[^/]+?"
_SEED_FIELD_ADVICE = f"add {{seed}} to the pattern, as in {_SAMPLES_KEY}=runs/cfg{{w}}/{{seed}}"


class SampleFile(BaseConfig):
    """The samples of one model at one w.

    Attributes:
        path: A file, or a directory of images.
        key: A digest of the decoded samples, with their labels and captions.
        count: The number of samples.
    """

    path: str
    key: str
    count: int


class SampleFileSummary(BaseConfig):
    """The properties of a sample file that require reading all of it.

    Attributes:
        key: A digest of the decoded samples, with their labels and captions.
        shape: The shape of the last sample.
        labels: The label of each sample, which is an empty string if it has none.
        captions: The caption of each sample, which is an empty string if it has none.
    """

    key: str
    shape: tuple[int, ...]
    labels: list[str]
    captions: list[str]


class SampleFiles(ExternalModel):
    """The samples that one model generated outside cfg-core, with one seed and at several values of w.

    Attributes:
        settings: The config with which the files are read.
        columns: The values of the pattern's fields other than {w} and {seed}, by their column in the results.
        files: The file for each w.
    """

    kind: Literal["files"] = "files"
    settings: DataConfig
    columns: dict[str, Any]
    files: dict[float, SampleFile]

    evaluation_task: ClassVar[str] = "cfg_core.execution.tasks.cells.file:FileEvaluationTask"
    can_generate: ClassVar[bool] = False

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return True if `source` is the value of `model.samples`."""
        return source.key == _SAMPLES_KEY

    @classmethod
    def build_groups(
        cls, source: ModelSource, context: ModelContext, field_sets: Sequence[Mapping[str, Any]]
    ) -> list[ModelGroup]:
        """Read and validate the files that match the pattern in `source`, and return one group for each variant.

        The models of a group differ only in {seed}. The files are read with the data's format options.
        """
        data_config = context.data_config
        data = context.dataset.info
        # The data's label and caption columns do not apply to the samples.
        reader_config = DataConfig(**data_config.model_dump(include={"range", "channels_last", "skip_bad", "kind"}))
        if data.columns:  # The exception is a table, whose label column would otherwise be read as a value.
            reader_config = reader_config.model_copy(update={"label_column": data_config.label_column})

        has_prompts = bool(data_config.prompts)
        classes = field_sets[0]["classes"]
        return list(cls.from_pattern(source.location, reader_config, has_prompts, data=data, classes=classes))

    @classmethod
    def from_pattern(
        cls, pattern: str, reader_config: DataConfig, has_prompts: bool, data: DataInfo, classes: tuple[str, ...]
    ) -> list[tuple[Self, ...]]:
        """Find, read and validate the sample files that match `pattern`.

        Args:
            pattern: A path with the field {w}, and optionally {seed}, {model} and any other fields.
            reader_config: The config with which the files are read.
            has_prompts: Whether `data.prompts` is set.
            data: The description of the real data.
            classes: The model's class names in label order, or an empty tuple if they are the data's.

        Returns:
            One group for each combination of the fields other than {w} and {seed}, with one model for each seed.

        Raises:
            InputError: If no path matches, two files are duplicates, or a file cannot be scored against the data.
        """
        fields_by_path, ignored_paths = _match_pattern(pattern)
        notes = []
        if ignored_paths:
            formatted_paths = ", ".join(truncate_list(ignored_paths))
            notes.append(f"These paths do not match {_SAMPLES_KEY}, and are ignored: {formatted_paths}.")

        # The files are nested by the variant's fields, then by seed, then by w.
        files_by_variant: dict[tuple[tuple[str, str], ...], dict[int, dict[float, SampleFile]]] = {}
        for path, fields in fields_by_path.items():
            w = float(fields.pop("w"))
            seed = int(fields.pop("seed", 0))
            files = files_by_variant.setdefault(tuple(fields.items()), {}).setdefault(seed, {})
            if w in files:
                raise InputError(
                    f"{_SAMPLES_KEY}: {files[w].path} and {path} both have w={format_config_value(w)}. "
                    "Remove or rename one of them."
                )

            summary = summarize_sample_file(path, reader_config, data)
            _validate_no_duplicate(path, summary, files)
            _validate_samples(path, summary, data, has_prompts)
            notes += _build_label_notes(path, summary, data)
            files[w] = SampleFile(path=path, key=summary.key, count=len(summary.labels))

        unique_notes = tuple(dict.fromkeys(notes))
        groups = []
        for variant_fields, files_by_seed in files_by_variant.items():
            columns = {name if name == "model" else f"options.{name}": value for name, value in variant_fields}
            models = []
            for seed in sorted(files_by_seed):
                name_parts = list(columns.values())
                if len(files_by_seed) > 1:
                    name_parts.append(f"seed={seed}")
                model = cls(
                    name=", ".join(name_parts),
                    data=data,
                    classes=classes,
                    seed=seed,
                    notes=unique_notes,
                    settings=reader_config,
                    columns=columns,
                    files=files_by_seed[seed],
                )
                models.append(model)
            groups.append(tuple(models))
        return groups

    @classmethod
    def get_sample_overrides(cls, models: Sequence["SampleFiles"], sample_count: int | None) -> dict[str, Any]:
        """Return `w`, the files' sorted weights, and `count`, which is `sample_count` or the smallest file's size.

        Raises:
            InputError: If a file has fewer samples than `sample_count` or than 2, or has an unknown class label.
        """
        files: list[SampleFile] = []
        weights: set[float] = set()
        for model in models:
            files.extend(model.files.values())
            weights.update(model.files)

        smallest_file = min(files, key=lambda file: file.count)
        count = max(2, sample_count or smallest_file.count)
        if smallest_file.count < count:
            raise InputError(
                f"sample.count: {smallest_file.path} has {smallest_file.count:,} sample(s), but {count:,} are "
                "required. Add samples to it, or reduce sample.count, which must be at least 2."
            )

        for model in models:
            for file in model.files.values():
                model.read_label_indices(file.path)  # It raises for a label that is not a class of the data.
        return {"w": tuple(sorted(weights)), "count": count}

    @property
    def result_columns(self) -> Record:
        """The columns that identify the model in the results: the pattern's fields, with `p` and `schedule` None."""
        return {"p": None, "schedule": None} | self.columns

    @property
    def accepts_prompt_file(self) -> bool:
        """Always True: `data.prompts` may list the prompts that the samples were generated from."""
        return True

    def is_available_at(self, w: float) -> bool:
        """Return True if this seed has a sample file for `w`."""
        return w in self.files

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the pattern's field values, the seed and the contents of every file."""
        return compute_hash(self.kind, self.columns, self.seed, [file.key for file in self.files.values()])

    def __hash__(self) -> int:
        return hash(self.key)

    def read_prompts(self) -> list[str]:
        """Return the captions of the first file's samples, or an empty list unless every file has captions."""
        captions_by_file = []
        for file in self.files.values():
            captions = summarize_sample_file(file.path, self.settings, self.data).captions
            if not any(captions):
                return []
            captions_by_file.append(captions)
        return captions_by_file[0]

    def read_label_indices(self, path: str) -> np.ndarray:
        """Return the index in the data's classes of each sample in `path`.

        The labels of one file are either all class names or all label numbers of the model. If both readings are
        possible, numbers take precedence only when the model has a class list that differs from the data's.

        Returns:
            Integers of shape (N,), which are all -1 if the samples or the data have no labels.

        Raises:
            InputError: If a label is not a class of the data.
        """
        labels = summarize_sample_file(path, self.settings, self.data).labels
        if not (self.data.classes and any(labels)):
            return np.full(len(labels), -1)

        index_by_name = {name: index for index, name in enumerate(self.data.classes)}
        index_by_number = {str(number): index for index, number in enumerate(self.model_labels)}
        mappings = (index_by_number, index_by_name) if self.classes else (index_by_name, index_by_number)
        for mapping in mappings:
            if mapping.keys() >= set(labels):
                return np.array([mapping[label] for label in labels])

        unknown_labels = [label or "(none)" for label in dict.fromkeys(labels) if label not in index_by_name]
        if Path(path).is_dir():
            remedy = (
                "A subdirectory's name is the label of its images. If the subdirectories are seeds, "
                f"{_SEED_FIELD_ADVICE}. To score all images without labels, move them into one directory, or name the "
                "subdirectories shard0, shard1 and so on."
            )
        else:
            remedy = "Label all samples with the names of the data's classes, or all with their numbers."
        raise InputError(
            f"{_SAMPLES_KEY}: {path} has labels that are not classes of the data:"
            f"{format_indented_list(unknown_labels)}\n{remedy}"
        )


def read_samples(path: str, reader_config: DataConfig, data: DataInfo) -> Iterator[Sample]:
    """Yield the decoded samples in the file or directory `path`. A table's columns are matched to those of `data`.

    Raises:
        InputError: If the samples cannot be read. The message names `model.samples`.
    """
    try:
        with wrap_permission_errors():
            config = _resolve_numbered_classes(path, reader_config, data).model_copy(update={"source": path})
            source = find_scoring_source(path, drop_unneeded_range(config))
            source.real_columns = data.columns
            yield from source.iter_samples()
    except InputError as error:
        raise InputError(str(error).replace("data.source", _SAMPLES_KEY, 1)) from None


def summarize_sample_file(path: str, reader_config: DataConfig, data: DataInfo) -> SampleFileSummary:
    """Return the summary of the samples in `path`. It reads every sample, so it is cached until the files change."""

    def read_summary() -> Record:
        """Read every sample in `path`, and return the fields of its `SampleFileSummary`."""
        shape: tuple[int, ...] = ()
        labels = []
        captions = []

        def iter_sample_bytes() -> Iterator[bytes]:
            """Yield each sample's values and metadata as bytes, and record its shape, label and caption."""
            nonlocal shape
            for sample in read_samples(path, reader_config, data):
                shape = sample.values.shape
                labels.append(sample.label)
                captions.append(sample.caption)
                metadata = (shape, *sample[1:])
                yield sample.values.tobytes() + repr(metadata).encode()

        content_key = compute_content_hash(iter_sample_bytes())
        return {"key": content_key, "shape": shape, "labels": labels, "captions": captions}

    source = find_scoring_source(path, _resolve_numbered_classes(path, reader_config, data))
    cache_key = compute_hash(compute_source_fingerprint(source), data.columns)
    return SampleFileSummary(**get_or_compute("surveys", cache_key, read_summary))


def _match_pattern(pattern: str) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Find the paths that match `pattern`.

    Returns:
        The text of each field, by matching path, and the paths that match only if the fields are wildcards, such as
        those where {w} is not a number.

    Raises:
        InputError: If `pattern` has no field {w}, or matches no path.
    """
    tokens = re.split(r"\{(\w+)\}", pattern.rstrip("/"))
    literals = tokens[::2]
    field_names = tokens[1::2]
    if "w" not in field_names:
        raise InputError(
            f"{_SAMPLES_KEY}: {pattern} has no {{w}} field. Mark the guidance weight in it, as in runs/cfg{{w}}.npz."
        )

    expression = re.escape(literals[0])
    for index, name in enumerate(field_names):
        if name in field_names[:index]:
            expression += f"(?P={name})"  # A repeated field must have the same text.
        else:
            expression += f"(?P<{name}>{_NUMERIC_FIELD_PATTERNS.get(name, _TEXT_FIELD_PATTERN)})"
        expression += re.escape(literals[index + 1])
    regex = re.compile(expression)

    fields_by_path = {}
    ignored_paths = []
    wildcard_pattern = "*".join(glob.escape(literal) for literal in literals)
    for path in sorted(glob.glob(wildcard_pattern)):  # noqa: PTH207 (Path.glob rejects an absolute pattern.)
        if match := regex.fullmatch(path):
            fields_by_path[path] = match.groupdict()
        else:
            ignored_paths.append(path)
    if not fields_by_path:
        raise InputError(
            f"{_SAMPLES_KEY}: nothing matches {pattern}. Check the path, in which {{w}} matches a number such as 1.5."
        )
    return fields_by_path, ignored_paths


def _validate_no_duplicate(path: str, summary: SampleFileSummary, other_files: Mapping[float, SampleFile]) -> None:
    """Raise an `InputError` if `path` has the same samples as one of `other_files`, the model's files at other w."""
    for file in other_files.values():
        if file.key == summary.key:
            raise InputError(
                f"{_SAMPLES_KEY}: {file.path} and {path} contain identical samples. Check that the sampler uses w."
            )


def _validate_samples(path: str, summary: SampleFileSummary, data: DataInfo, has_prompts: bool) -> None:
    """Raise an `InputError` if the samples cannot be paired with their prompts, or compared with the data.

    With `has_prompts`, the images in a directory must have captions. The samples must have the data's shape, unless
    they are images, which can be resized.
    """
    if has_prompts and Path(path).is_dir() and not any(summary.captions):
        raise InputError(
            f"{_SAMPLES_KEY}: the images in {path} have no order, so they cannot be paired with data.prompts. "
            "List their prompts in that directory's metadata.csv."
        )

    can_resize = data.is_images and len(summary.shape) == 3
    if summary.shape != data.shape and not can_resize:
        raise InputError(
            f"{_SAMPLES_KEY}: the samples in {path} have the shape {summary.shape}, but the data has the shape "
            f"{data.shape}. Save the samples in the data's shape."
        )


def _build_label_notes(path: str, summary: SampleFileSummary, data: DataInfo) -> list[str]:
    """Return notes if `path` has no labels, covers few classes, or has numbered subdirectories that may be seeds.

    The list is empty if the data has no classes.
    """
    if not data.classes:
        return []
    if not any(summary.labels):
        return [
            "Samples without labels get no accuracy. "
            "Move them into one subdirectory for each class, or add their labels as the array y."
        ]

    labels = set(summary.labels)
    notes = []
    if 2 * len(labels) < min(len(data.classes), len(summary.labels)):
        notes.append(f"{path} has only {len(labels)} of the {len(data.classes)} classes, which raises its FID.")

    has_class_directories = labels <= _get_subdirectory_names(path)
    if has_class_directories and all(label.isdecimal() for label in labels) and len(labels) < len(data.classes):
        notes.append(
            f"The numbered subdirectories in {_SAMPLES_KEY} are read as classes. "
            f"If they are seeds, {_SEED_FIELD_ADVICE}."
        )
    return notes


def _resolve_numbered_classes(path: str, reader_config: DataConfig, data: DataInfo) -> DataConfig:
    """Return a copy of `reader_config` that states whether the numbered subdirectories of `path` are classes.

    They are classes if every subdirectory is named after a class of `data`, and are shards otherwise.
    """
    names = _get_subdirectory_names(path)
    return reader_config.model_copy(update={"numbered_classes": bool(names) and names <= set(data.classes)})


def _get_subdirectory_names(path: str) -> set[str]:
    """Return the names of the subdirectories of `path`, or an empty set if it is not a directory."""
    if not Path(path).is_dir():
        return set()
    return {directory.name for directory in list_subdirectories(Path(path))}
