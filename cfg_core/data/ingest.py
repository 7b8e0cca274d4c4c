"""Decoding of a source into a content-addressed cache directory."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cfg_core.data.annotations import Annotations
from cfg_core.data.condition_cells import ConditionDecoder, DecodedCondition
from cfg_core.data.dataset import (
    HELD_OUT_INDEX_FILE,
    INFO_FILE,
    SAMPLES_FILE,
    TRAIN_INDEX_FILE,
    ConditionInfo,
    DataInfo,
    find_primary_index,
    get_dataset_directory,
    get_file_prefix,
    get_view_key,
    group_indices_by_label,
    is_dataset_cached,
    iter_chunks,
)
from cfg_core.data.prompts import TextEncoder
from cfg_core.data.source import Caption, Sample, Source, format_indented_list, truncate_list
from cfg_core.errors import InputError
from cfg_core.utils.cache import commit_directory, create_scratch_directory
from cfg_core.utils.hashing import SHA256_DIGIT_COUNT, compute_content_hash, compute_hash, compute_integer_hash
from cfg_core.utils.hub import compute_model_digest

MAX_CLASS_COUNT = 25_000
_MIN_HELD_OUT_COUNT = 2
_MAX_HELD_OUT_COUNT = 10_000  # Applies only if the source has no held-out split.


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a case-insensitive sort key that compares digit sequences as numbers, so that "a2" precedes "a10"."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def ingest_source(source: Source) -> str:
    """Decode `source` into the cache, in the files that `Dataset` reads.

    Held-out duplicates of training samples are dropped, unless `source.is_benchmark`. If there is no held-out split,
    about `data.held_out` of each class is held out. If `source.for_training`, captions are embedded, which may
    download `data.text_encoder`.

    Returns:
        The key of the dataset. It depends on the decoded content, and not on the order or the format of the files.

    Raises:
        InputError: If the source is invalid, conflicts with its config, or has too few samples or classes.
    """
    with create_scratch_directory() as directory:
        example, table, conditions = _decode_source(source, directory)
        table = _drop_leaked_samples(table, source)
        annotations = [_index_annotations(condition, table.index, source) for condition in conditions]
        primary_index = find_primary_index([condition.kind for condition in conditions])
        if primary_index is None:
            primary = _index_annotations(DecodedCondition(), table.index, source)
        else:
            primary = annotations[primary_index]

        table = table[["hash", "held_out"]].join(primary.table)[["hash", "label", "caption", "held_out"]]
        has_views = len(conditions) > 1 or primary_index is None
        if has_views:
            table = table.join([item.table.add_suffix(str(index)) for index, item in enumerate(annotations)])
        table = table.sort_values(list(table))
        for item in (primary, *annotations):
            item.table = item.table.loc[table.index]
        is_held_out = _select_held_out_samples(table, annotations, source)
        table["held_out"] = is_held_out

        encoder = None
        if source.for_training and any(item.has_texts for item in annotations):
            encoder = TextEncoder(source.config.text_encoder)

        content_key = compute_content_hash([table.to_numpy(np.int64).T.tobytes()], SHA256_DIGIT_COUNT)
        encoder_key = compute_model_digest(encoder.directory) if encoder else None
        key_parts: list[object] = [content_key, example.shape, primary.classes, primary.captions, encoder_key]
        if source.columns or primary.condition.component_names:
            key_parts.append([source.columns, primary.condition.label_column, primary.condition.component_names])
        if has_views:
            key_parts.extend(map(_get_key_parts, annotations))
        channels_last = source.config.has_channels_last_values and example.ndim > 1
        if channels_last:
            key_parts.append("channels_last")

        mean: list[float] = []
        std: list[float] = []
        if example.dtype != np.uint8:
            train_rows = table.index.to_numpy()[~is_held_out]
            mean, std = _compute_mean_and_std(directory / SAMPLES_FILE, example.shape, train_rows)
        samples_info = DataInfo(
            key=compute_hash(*key_parts),
            shape=example.shape,
            classes=(),
            counts=(),
            held_out_counts=(),
            centre=mean,
            spread=std,
            text_encoder=source.config.text_encoder,
            columns=source.columns,
            channels_last=channels_last,
        )
        info = primary.write_files(samples_info, is_held_out, encoder, directory)
        if has_views:
            views = _write_views(annotations, info, samples_info, is_held_out, encoder, directory)
            info = info.model_copy(update={"conditions": views})

        (directory / INFO_FILE).write_text(info.model_dump_json(), "utf-8")
        if not is_dataset_cached(info.key):
            commit_directory(directory, get_dataset_directory(info.key))
    return info.key


def ingest_empty_dataset(shape: tuple[int, ...], is_size_explicit: bool) -> str:
    """Cache a dataset without samples, for a study that has only reference statistics, and return its key.

    Args:
        shape: The (C, H, W) of the images to score.
        is_size_explicit: Whether `data.size` is set. It is part of the key.
    """
    info = DataInfo(key=compute_hash(shape, is_size_explicit), shape=shape, classes=(), counts=[0], held_out_counts=[0])
    with create_scratch_directory() as directory:
        for name in (TRAIN_INDEX_FILE, HELD_OUT_INDEX_FILE):
            np.save(directory / name, np.empty((3, 0), np.int64))
        (directory / INFO_FILE).write_text(info.model_dump_json(), "utf-8")
        commit_directory(directory, get_dataset_directory(info.key))
    return info.key


def _decode_source(source: Source, directory: Path) -> tuple[np.ndarray, pd.DataFrame, list[DecodedCondition]]:
    """Write the samples of `source` and the images of its conditions to `directory`.

    Returns:
        The two results of `_write_samples`, without the skipped samples, and each of `data.conditions`. If that is not
        set, the one condition is the source's own labels, captions or vectors.
    """
    with create_scratch_directory() as spool_directory:
        decoder = ConditionDecoder(source, spool_directory)
        example, table = _write_samples(source, directory / SAMPLES_FILE, decoder)
        if not (source.requires_annotations or source.has_classes):
            table["label"] = ""  # The name of a single directory of images is not a class.
        conditions = decoder.decode_conditions(table.label, example, directory)

    source_condition = DecodedCondition(
        labels=table.label,
        captions=table.caption,
        declared_classes=source.classes,
        component_names=source.condition_names,
        label_column=source.label_column,
    )
    return example, table.drop(list(decoder.skipped_rows)), conditions or [source_condition]


def _index_annotations(condition: DecodedCondition, rows: pd.Index, source: Source) -> Annotations:
    """Convert the class names and the captions or vectors of `condition` at `rows` to indices."""
    columns = {"label": condition.labels, "caption": condition.captions, "image_hash": condition.image_hashes}
    table = pd.DataFrame(columns, rows)
    classes = _order_classes(source, condition.declared_classes, set(table.label.unique()) - {""})
    captions = sorted(set(table.caption.unique()) - {""})
    table = table.assign(label=_to_indices(table.label, classes), caption=_to_indices(table.caption, captions))
    return Annotations(condition, classes, captions, table)


def _get_key_parts(annotations: Annotations) -> list[object]:
    """Return what identifies one of several conditions in the dataset's key, apart from its indices."""
    condition = annotations.condition
    names = [condition.name, condition.kind, condition.component_names, condition.label_column]
    return [*names, annotations.classes, annotations.captions, condition.image_shape]


def _write_views(
    annotations: Sequence[Annotations],
    info: DataInfo,
    samples_info: DataInfo,
    is_held_out: np.ndarray,
    encoder: TextEncoder | None,
    directory: Path,
) -> tuple[ConditionInfo, ...]:
    """Write the files of each condition's view, and return their metadata.

    The first condition that is not an image shares the dataset's own files, which `info` describes. `samples_info`
    and the later arguments are those of `Annotations.write_files`.
    """
    primary_index = find_primary_index([item.condition.kind for item in annotations])
    views = []
    for index, item in enumerate(annotations):
        view_info = info
        if index != primary_index:
            base_info = _get_view_samples_info(samples_info, item.condition)
            view_info = item.write_files(base_info, is_held_out, encoder, directory, get_file_prefix(index))
        view_info = view_info.model_copy(update={"key": get_view_key(info.key, index)})
        views.append(ConditionInfo(name=item.condition.name, kind=item.condition.kind, data=view_info))
    return tuple(views)


def _get_view_samples_info(samples_info: DataInfo, condition: DecodedCondition) -> DataInfo:
    """Return the metadata of the samples in the view of `condition`: its own images, or else the dataset's samples."""
    if condition.kind != "image":
        return samples_info
    return DataInfo(key=samples_info.key, shape=condition.image_shape, classes=(), counts=(), held_out_counts=())


def _select_held_out_samples(table: pd.DataFrame, annotations: Sequence[Annotations], source: Source) -> np.ndarray:
    """Return the boolean mask of the held-out rows of `table`: the source's own, or else a fraction of each label.

    Raises:
        InputError: If fewer than two samples are held out, or if the classes of one of `annotations` are invalid.
    """
    is_held_out = table["held_out"].to_numpy()
    class_annotations = [item for item in annotations if item.classes]
    if not is_held_out.any():
        is_held_out = _build_held_out_mask(table["hash"].to_numpy(), table["label"].to_numpy(), source.config.held_out)
        for item in class_annotations:  # The mask is stratified by one condition, and may take a rare class of another.
            labels = item.table["label"].to_numpy()
            is_held_out &= np.isin(labels, labels[~is_held_out])

    for item in class_annotations:
        _validate_classes(item, item.table["label"].to_numpy()[~is_held_out], source.path)
    if is_held_out.sum() < _MIN_HELD_OUT_COUNT:
        raise InputError(
            f"data.source: {source.path} has too few distinct samples: {is_held_out.sum()} can be held out, and "
            f"scoring requires {_MIN_HELD_OUT_COUNT}. Add more samples."
        )
    return is_held_out


def _write_samples(source: Source, path: Path, decoder: ConditionDecoder) -> tuple[np.ndarray, pd.DataFrame]:
    """Write the raw bytes of all samples of `source` to `path`, and add their condition cells to `decoder`.

    Returns:
        One sample, which has the shape and the dtype of all, and a table with the columns hash, label, caption and
        held_out. The table's index is each sample's row in the file.

    Raises:
        InputError: If there are no samples, if only some have a label or a caption, or if the source cannot apply
            `data.kind` or `data.condition_columns`.
    """
    hashes: list[int] = []
    labels: list[str] = []
    captions: list[Caption] = []
    held_out_flags: list[bool] = []
    example = None
    with path.open("wb") as file:
        for batch in source.iter_serialized_batches():
            if example is None:
                _validate_config_applies(source, batch.example)
            example = batch.example.values
            file.write(b"".join(batch.contents))
            if source.config.condition_cell_columns:
                for cells in batch.cells:
                    decoder.add_cells(cells)
            hashes += map(compute_integer_hash, batch.contents)
            labels += batch.labels
            captions += batch.captions
            held_out_flags += batch.held_out
    if example is None:
        raise InputError(f"data.source: {source.path} contains no usable samples. Set data.source to other data.")

    table = pd.DataFrame(
        {"hash": np.array(hashes), "label": labels, "caption": captions, "held_out": np.array(held_out_flags)}
    )
    for column in ("label", "caption"):
        is_missing = table[column] == ""
        if is_missing.any() and not is_missing.all():
            raise InputError(
                f"data.source: only some samples in {source.path} have a {column}. "
                "Use the same label and caption columns in every split."
            )
    return example, table


def _validate_config_applies(source: Source, sample: Sample) -> None:
    """Raise InputError if `sample` shows that the source ignored `data.kind` or `data.condition_columns`."""
    config = source.config
    kind = "images" if sample.values.dtype == np.uint8 else "values"
    if config.kind not in (None, kind):
        raise InputError(f"data.kind={config.kind}: {config.source} can only be read as {kind}. Remove data.kind.")
    if config.condition_columns and not isinstance(sample.caption, tuple):
        raise InputError(
            f"data.condition_columns=[{','.join(config.condition_columns)}]: {config.source} has no columns. "
            "Set data.source to a table, an .npz file, or images with a metadata.csv."
        )


def _drop_leaked_samples(table: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return `table` without the held-out duplicates of training samples, and report them on `source`.

    They would bias the evaluator's accuracy and the score of held-out data. A published benchmark retains them. If
    fewer than two held-out samples would remain, all held-out rows are dropped, so that the caller splits anew.
    """
    is_leaked = table.held_out & table.hash.isin(table.hash[~table.held_out])
    if not is_leaked.any():
        return table

    description = f"{is_leaked.sum():,} of the {table.held_out.sum():,} held-out samples"
    if source.is_benchmark:
        source.add_note(f"{description} duplicate training samples. They are retained to match the published split.")
        return table

    source.skip_part(f"{description}, since they duplicate training samples")
    if (table.held_out & ~is_leaked).sum() < _MIN_HELD_OUT_COUNT:
        source.add_note("Too few held-out samples remain, so a fraction of each training class is held out instead.")
        return table[~table.held_out]
    return table[~is_leaked]


def _to_indices(values: pd.Series, vocabulary: Sequence[Caption]) -> np.ndarray:
    """Return the index in `vocabulary` of each of `values`, or 0 for one that it lacks, such as "" for no label."""
    index_by_value = {value: index for index, value in enumerate(vocabulary)}
    codes, distinct_values = pd.factorize(values, use_na_sentinel=False)
    return np.array([index_by_value.get(value, 0) for value in distinct_values.tolist()], np.int64)[codes]


def _order_classes(source: Source, declared_names: Sequence[str], labels: set[str]) -> tuple[str, ...]:
    """Return `labels` in the order of `declared_names`, followed by the others in natural order ("2" before "10").

    Declared classes that are not in `labels` are recorded on `source` as skipped.
    """
    empty_classes = [name for name in declared_names if name not in labels]
    if empty_classes:
        source.skip_part(f"the declared classes that have no samples: {', '.join(truncate_list(empty_classes))}")

    declared_classes = [name for name in declared_names if name in labels]
    undeclared_classes = sorted(labels - set(declared_names), key=get_natural_sort_key)
    return tuple(declared_classes + undeclared_classes)


def _validate_classes(annotations: Annotations, train_labels: np.ndarray, path: Path) -> None:
    """Raise InputError unless there are 2 to `MAX_CLASS_COUNT` classes, and each index occurs in `train_labels`."""
    classes = annotations.classes
    name = annotations.condition.name
    config_key = "data.conditions" if name else "data.source"
    subject = f"{name} in {path}" if name else str(path)
    if len(classes) < 2:
        raise InputError(
            f"{config_key}: {subject} has the single class {classes[0]!r}, but guidance requires at least two. "
            "Add samples of another class."
        )
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"{config_key}: {subject} has {len(classes)} classes, but the limit is {MAX_CLASS_COUNT}. "
            "Merge or remove classes."
        )

    counts = np.bincount(train_labels, minlength=len(classes))
    empty_classes = [name for name, count in zip(classes, counts, strict=True) if not count]
    if empty_classes:
        raise InputError(
            f"{config_key}: some classes in {subject} have no training samples. "
            f"Add samples to them, or remove them from the held-out split:{format_indented_list(empty_classes)}"
        )


def _compute_held_out_counts(class_sizes: np.ndarray, fraction: float) -> np.ndarray:
    """Return how many samples of each class to hold out: about `fraction`, and never the whole class.

    The fraction is reduced if the total would exceed about `_MAX_HELD_OUT_COUNT`.
    """
    max_fraction = _MAX_HELD_OUT_COUNT / class_sizes.sum()
    exact_counts = min(fraction, max_fraction) * class_sizes
    counts = exact_counts.round()

    min_total = _MAX_HELD_OUT_COUNT / 2 if max_fraction < fraction else _MIN_HELD_OUT_COUNT
    if counts.sum() < min_total:
        # The counts of small classes round to zero. Rounding the cumulative sum preserves the total instead.
        counts = np.diff(exact_counts.cumsum().round(), prepend=0)
    return np.minimum(counts, class_sizes - 1).astype(int)


def _build_held_out_mask(hashes: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return a boolean (N,) mask of the samples to hold out: about `fraction` of each class in `labels`.

    `hashes` are the samples' content hashes, in ascending order. The mask is a threshold on them, so duplicates within
    a class are in the same split.
    """
    class_indices = list(group_indices_by_label(labels).values())
    class_sizes = np.array([len(indices) for indices in class_indices])
    is_held_out = np.zeros(len(labels), bool)
    for indices, count in zip(class_indices, _compute_held_out_counts(class_sizes, fraction), strict=True):
        is_held_out[indices] = hashes[indices] < hashes[indices[count]]
    return is_held_out


def _compute_mean_and_std(path: Path, shape: tuple[int, ...], rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation of each vector coordinate, or of each channel of other values.

    A standard deviation of 0 is returned as 1, so that it is safe to divide by.

    Args:
        path: A file of float32 samples.
        shape: The shape of one sample. Both lists have the length `shape[0]`.
        rows: The rows of the file to include.
    """
    values = np.memmap(path, np.float32, "r").reshape(-1, shape[0], math.prod(shape[1:]))
    count = len(rows) * values.shape[2]

    total = sum(chunk.sum((0, 2), dtype=np.float64) for chunk in iter_chunks(values, rows))
    mean = np.asarray(total) / count
    squared_deviation = sum(np.square(chunk - mean[:, None]).sum((0, 2)) for chunk in iter_chunks(values, rows))
    std = np.sqrt(squared_deviation / count)
    return mean.tolist(), np.where(std > 0, std, 1).tolist()
