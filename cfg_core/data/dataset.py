"""A decoded dataset that is memory-mapped from the cache, its metadata, and class-balanced sample selection."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cfg_core.data.config import ConditionKind
from cfg_core.errors import InputError
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_cache_directory

# The files in the cache directory of a dataset.
INFO_FILE = "info.json"
SAMPLES_FILE = "samples.bin"
TRAIN_INDEX_FILE = "train.npy"
HELD_OUT_INDEX_FILE = "held_out.npy"
CAPTIONS_FILE = "captions.json"
EMBEDDINGS_FILE = "embeddings.bin"
CONDITIONS_FILE = "conditions.npy"

_CHUNK_VALUE_COUNT = 2**20
_VIEW_KEY_SEPARATOR = "-"  # The key of a condition's view is that of its dataset, this, and the condition's index.


class ConditionInfo(BaseConfig):
    """The metadata of one condition of a dataset.

    Attributes:
        name: Its name in `data.conditions`.
        kind: Whether it is a class, a caption, a vector or an image.
        data: The metadata of its view, which `Dataset(data.key)` opens, and which has the dataset's splits and order.
            For an image condition, the view's samples are the condition images. For any other, they are the dataset's
            samples, with only this condition.
    """

    name: str
    kind: ConditionKind
    data: "DataInfo"


class DataInfo(BaseConfig):
    """The metadata of a dataset, which is stored in checkpoints and manifests.

    Attributes:
        key: A digest of the decoded content.
        shape: The shape of one sample: (C, H, W) for images; (D,), (C, L) or (C, H, W) for values.
        classes: The class names, in label order. Empty for unlabelled data.
        counts: The number of training samples in each class, or their total as one entry for unlabelled data.
        held_out_counts: The number of held-out samples in each class.
        centre: The training mean of each entry of a sample's first axis. Empty for images.
        spread: The corresponding standard deviations, with 1 for a constant entry.
        text_encoder: The model that embedded the captions, if any.
        embedding: The length of the embedding of a caption or a vector condition. 0 if there are only labels.
        condition_names: The names of the K components of a vector condition.
        condition_centre: The training mean of each component.
        condition_spread: The training standard deviation of each component.
        condition_range: The training (minimum, maximum) of each component.
        condition_examples: Up to five conditions, spaced evenly among the sorted training conditions.
        columns: The names of a table's feature columns.
        label_column: The name of a table's label column.
        conditions: The conditions in order, if there are several or one is an image. The fields above then describe
            the first that is not an image. Empty for a single class, caption or vector.
        channels_last: Whether the source has values with their channels last. `shape` has them first regardless.
    """

    key: str
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    counts: tuple[int, ...]
    held_out_counts: tuple[int, ...]
    centre: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    text_encoder: str | None = None
    embedding: int = 0
    condition_names: tuple[str, ...] = ()
    condition_centre: tuple[float, ...] = ()
    condition_spread: tuple[float, ...] = ()
    condition_range: tuple[tuple[float, float], ...] = ()
    condition_examples: tuple[tuple[float, ...], ...] = ()
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    conditions: tuple[ConditionInfo, ...] = ()
    channels_last: bool = False

    def get_conditions(self) -> tuple[ConditionInfo, ...]:
        """Return `conditions`, or else the single class, caption or vector condition, or () for unlabelled data."""
        if self.conditions:
            return self.conditions
        if self.condition_names:
            return (ConditionInfo(name="condition", kind="vector", data=self),)
        if self.embedding:
            return (ConditionInfo(name="caption", kind="caption", data=self),)
        return (ConditionInfo(name="label", kind="class", data=self),) if self.classes else ()

    @property
    def is_images(self) -> bool:
        """Whether the samples are uint8 images rather than float32 values."""
        return len(self.shape) == 3 and not self.centre

    @property
    def has_samples(self) -> bool:
        """Whether there are training samples. A source that has only reference statistics has none."""
        return any(self.counts)

    def encode(self, samples: Tensor) -> Tensor:
        """Normalize `samples`, of shape (N, *shape), for the model: images to [-1, 1], and values to z-scores."""
        if self.is_images:
            return samples.float().div_(127.5).sub_(1)
        mean, std = self._get_mean_and_std(samples)
        return (samples - mean) / std

    def decode(self, x: Tensor) -> Tensor:
        """Invert `encode`: convert `x`, of shape (N, *shape), to uint8 images or to float32 values in their units."""
        if self.is_images:
            return ((x + 1) * 127.5).round().clamp(0, 255).byte()
        mean, std = self._get_mean_and_std(x).float()
        return x.float() * std + mean

    def to_source_layout(self, samples: Tensor) -> Tensor:
        """Return decoded `samples`, (N, *shape), as users receive them: with the channels last if `channels_last`."""
        return samples.movedim(1, -1).contiguous() if self.channels_last else samples

    def from_source_layout(self, samples: Tensor) -> Tensor:
        """Invert `to_source_layout`: return `samples` as (N, *shape)."""
        return samples.movedim(-1, 1) if self.channels_last else samples

    def _get_mean_and_std(self, batch: Tensor) -> Tensor:
        """Return the training mean (`centre`) and standard deviation (`spread`), stacked to shape (2, C, 1, ...).

        The result has the dtype and the device of `batch`, of shape (N, C, ...), and each half broadcasts against it.
        """
        moments = torch.tensor([self.centre, self.spread], dtype=batch.dtype).to(batch.device, non_blocking=True)
        broadcast_shape = [1] * (len(self.shape) - 1)
        return moments.reshape(2, -1, *broadcast_shape)

    def validate_conditions(self, values: ArrayLike | Tensor) -> Tensor:
        """Convert vector conditions to a float64 tensor of shape (N, K).

        Args:
            values: A tensor, array, DataFrame or nested list of shape (N, K). The shape may also be (N,) if K is 1,
                or (K,) if N is 1. A DataFrame's columns are selected by name if it has all `condition_names`.

        Raises:
            InputError: If the data has no vector conditions, or `values` has another shape or is not finite.
        """
        names = self.condition_names
        if not names:
            raise InputError(
                "This model was not trained on data.condition_columns, so it accepts no vector conditions. "
                "Remove the conditions from the request."
            )
        if isinstance(values, pd.DataFrame) and set(names) <= set(values):
            values = values[list(names)]

        with suppress(ValueError, TypeError):
            rows = values.double() if isinstance(values, Tensor) else torch.tensor(np.array(values, np.float64))
            is_single_column = rows.ndim < 2 and len(names) == 1
            rows = rows.reshape(-1, 1) if is_single_column else torch.atleast_2d(rows)
            if rows.shape[1:] == (len(names),) and len(rows) and rows.isfinite().all():
                return rows
        raise InputError(
            f"conditions must be finite numbers of shape (samples, {len(names)}), with the columns {', '.join(names)}."
        )

    def embed_conditions(self, values: ArrayLike | Tensor) -> Tensor:
        """Convert vector conditions in their original units to network inputs.

        Args:
            values: Conditions of shape (N, K), in any form that `validate_conditions` accepts.

        Returns:
            float32 tensor of shape (N, K + 1): the standardized conditions, followed by a 0. The last entry is 1 only
            in the null condition, which requests an unconditional prediction, so no real condition can equal it.
        """
        return self.standardize_conditions(self.validate_conditions(values))

    def standardize_conditions(self, rows: Tensor) -> Tensor:
        """Return `embed_conditions(rows)` for the float tensor `rows`, (N, K), without validating it."""
        mean, std = rows.new_tensor([self.condition_centre, self.condition_spread])
        return torch.nn.functional.pad(((rows - mean) / std).float(), (0, 1))


ConditionInfo.model_rebuild()


def build_balanced_labels(counts: tuple[int, ...], length: int) -> np.ndarray:
    """Return a label sequence in which every prefix has the class proportions of `counts`, up to rounding.

    The k-th occurrence of a class with proportion p has the sort key (k + 0.5) / p. A longer sequence therefore
    extends a shorter one.

    Args:
        counts: The number of samples in each class. For (0,), a dataset without samples, every label is 0.
        length: The number of labels to return.

    Returns:
        Integer array of shape (length,).
    """
    proportions = np.array(counts) / sum(counts) if any(counts) else np.ones(1)
    sort_keys = []
    for proportion in proportions:
        if proportion:
            occurrences = np.arange(int(proportion * length) + 2)
            sort_keys.append((occurrences + 0.5) / proportion)
        else:
            sort_keys.append(np.empty(0))

    labels = np.repeat(np.arange(len(counts)), [len(class_keys) for class_keys in sort_keys])
    order = np.argsort(np.concatenate(sort_keys), kind="stable")
    return labels[order[:length]]


def group_indices_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Map each distinct value of `labels`, of shape (N,), to the ascending indices at which it occurs."""
    order = np.argsort(labels, kind="stable")
    unique_labels, starts = np.unique(labels[order], return_index=True)
    return dict(zip(unique_labels.tolist(), np.split(order, starts)[1:], strict=True))


def iter_chunks(array: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Iterate over `array[rows]`, or over all rows, in chunks of about a million values, to bound memory use."""
    if rows is None:
        rows = np.arange(len(array))
    chunk_size = max(1, _CHUNK_VALUE_COUNT // array[0].size)
    return (array[rows[start : start + chunk_size]] for start in range(0, len(rows), chunk_size))


class Split:
    """The training or the held-out samples of a dataset.

    The samples are sorted by content hash, so their order is pseudo-random and independent of the source's order.
    Indexing with an array or a slice returns a tensor of shape (N, *shape).

    Args:
        samples: The samples of all splits, of shape (M, *shape).
        index: Integer array of shape (3, N): each sample's row in `samples`, its label and its caption index.

    Attributes:
        labels: The class index of each sample, of shape (N,). All zeros for unlabelled data.
        caption_indices: The index of each sample's caption or vector condition, of shape (N,).
    """

    def __init__(self, samples: np.ndarray, index: np.ndarray) -> None:
        self._samples = samples
        self._rows, self.labels, self.caption_indices = index

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: np.ndarray | slice) -> Tensor:
        return torch.from_numpy(self._samples[self._rows[indices]])

    def iter_batches(self, indices: np.ndarray | slice = slice(None)) -> Iterator[Tensor]:
        """Iterate over the samples at `indices` in batches of shape (B, *shape) and of bounded memory."""
        return map(torch.from_numpy, iter_chunks(self._samples, self._rows[indices]))

    def select_by_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return, for each class index in `labels`, the index in this split of a sample of that class.

        The samples of a class are taken in order, and are repeated only after all of them have been used.

        Each class in `labels` must occur in this split.
        """
        indices = np.empty(len(labels), np.int64)
        class_indices = group_indices_by_label(self.labels)
        for label, output_indices in group_indices_by_label(labels).items():
            indices[output_indices] = np.resize(class_indices[label], len(output_indices))
        return indices

    def select_stratified(self, count: int) -> np.ndarray:
        """Return the indices of `min(count, len(self))` distinct samples, in the split's class proportions."""
        class_counts = tuple(np.bincount(self.labels))
        return self.select_by_labels(build_balanced_labels(class_counts, min(count, len(self))))


def get_view_key(key: str, condition_index: int) -> str:
    """Return the key of the view of one condition of the dataset `key`."""
    return f"{key}{_VIEW_KEY_SEPARATOR}{condition_index}"


def get_root_key(key: str) -> str:
    """Return the key of the dataset that the view `key` belongs to, or `key` itself if it is that of a dataset."""
    return key.partition(_VIEW_KEY_SEPARATOR)[0]


def get_file_prefix(condition_index: int) -> str:
    """Return the prefix of the names of a condition's files in the cache directory of its dataset."""
    return f"condition{condition_index}-"


def get_dataset_directory(key: str) -> Path:
    """Return the cache directory of the dataset with the content digest `key`, or of the one that has that view."""
    return get_cache_directory("data") / get_root_key(key)


def find_primary_index(kinds: Sequence[ConditionKind | None]) -> int | None:
    """Return the index of the first of `kinds` that is not an image, or None.

    A dataset's own labels, captions or vectors are those of that condition, whose view shares their files.
    """
    return next((index for index, kind in enumerate(kinds) if kind != "image"), None)


class Dataset:
    """A decoded dataset in the cache, with memory-mapped samples.

    Args:
        key: The content digest of the dataset, `DataInfo.key`, or the key of the view of one of its conditions.

    Attributes:
        directory: The cache directory of the dataset.
        info: Its metadata.
        train: The training split.
        held_out: The held-out split.
        captions: The distinct captions, sorted. Empty if there are none.
        notes: Messages for the user about how the source was read. `load_dataset` sets them.
        is_resampled: Whether the pixels depend on `data.resize`. `load_dataset` sets it.

    Raises:
        FileNotFoundError: If a cached file is missing.
        EOFError: If a cached .npy file is empty.
        ValueError: If a cached file is truncated.
    """

    def __init__(self, key: str) -> None:
        directory = get_dataset_directory(key)
        self.directory = directory
        self.notes: list[str] = []
        self.is_resampled = False
        self.info = DataInfo.model_validate_json((directory / INFO_FILE).read_bytes())

        prefix = ""
        samples_path = directory / SAMPLES_FILE
        if key != get_root_key(key):
            conditions = self.info.conditions
            index = [condition.data.key for condition in conditions].index(key)
            self.info = conditions[index].data
            if index != find_primary_index([condition.kind for condition in conditions]):
                prefix = get_file_prefix(index)
            if conditions[index].kind == "image":
                samples_path = directory / f"{prefix}{SAMPLES_FILE}"

        train_index = np.load(directory / f"{prefix}{TRAIN_INDEX_FILE}")
        held_out_index = np.load(directory / f"{prefix}{HELD_OUT_INDEX_FILE}")
        max_row, _, max_caption_index = np.hstack([train_index, held_out_index]).max(1, initial=-1)
        samples = _map_samples(samples_path, self.info, row_count=max_row + 1)
        self.train = Split(samples, train_index)
        self.held_out = Split(samples, held_out_index)

        captions_path = directory / f"{prefix}{CAPTIONS_FILE}"
        has_captions = self.info.text_encoder or captions_path.exists()
        self.captions: list[str] = json.loads(captions_path.read_bytes()) if has_captions else []
        if self.info.embedding:
            shape = (max_caption_index + 1, self.info.embedding)
            self._embeddings = np.memmap(directory / f"{prefix}{EMBEDDINGS_FILE}", np.float32, "r", shape=shape)
        if self.info.condition_names:
            self._conditions = np.load(directory / f"{prefix}{CONDITIONS_FILE}", "r")
        self._views = [Dataset(condition.data.key) for condition in self.info.conditions]

    def _iter_views(self, split: Split) -> Iterator[tuple[ConditionInfo, "Dataset", Split]]:
        """Yield each condition, its view, and the view's counterpart of `split`, which is `train` or `held_out`."""
        for condition, view in zip(self.info.get_conditions(), self._views or [self], strict=False):
            yield condition, view, view.train if split is self.train else view.held_out

    def get_condition_inputs(self, split: Split, indices: np.ndarray | slice) -> tuple[Tensor, ...]:
        """Return the network input of each of `info.get_conditions()` for the samples at `indices` in `split`.

        Args:
            split: `train` or `held_out`.
            indices: Selects N samples.

        Returns:
            int64 (N,) for a class, float32 (N, E) for a caption or a vector, and float32 (N, C, H, W) in [-1, 1] for
            an image.
        """
        inputs = []
        for condition, view, view_split in self._iter_views(split):
            if condition.kind == "class":
                values = torch.tensor(view_split.labels[indices])
            elif condition.kind == "image":
                values = condition.data.encode(view_split[indices])
            else:
                values = torch.from_numpy(np.asarray(view._embeddings[view_split.caption_indices[indices]]))
            inputs.append(values)
        return tuple(inputs)

    def get_raw_conditions(self, split: Split, indices: np.ndarray | slice) -> dict[str, Tensor | list[str]]:
        """Return each condition of the N samples at `indices` in `split`, by name, as the source has it.

        A class is int64 (N,), a caption is a list of strings, a vector is float32 (N, K) in its original units, and an
        image is uint8 (N, C, H, W).
        """
        values: dict[str, Tensor | list[str]] = {}
        for condition, view, view_split in self._iter_views(split):
            if condition.kind == "class":
                values[condition.name] = torch.tensor(view_split.labels[indices])
            elif condition.kind == "caption":
                values[condition.name] = [view.captions[index] for index in view_split.caption_indices[indices]]
            elif condition.kind == "vector":
                values[condition.name] = view.get_condition_values(view_split, indices)
            else:
                values[condition.name] = view_split[indices]
        return values

    def get_condition_values(self, split: Split, indices: np.ndarray | slice) -> Tensor:
        """Return the (N, K) vector conditions of the samples at `indices` in `split`, in their original units.

        The dataset must have vector conditions, that is, `info.condition_names` must not be empty.
        """
        return torch.from_numpy(np.asarray(self._conditions[split.caption_indices[indices]]))

    def get_train_embeddings(self, indices: np.ndarray) -> Tensor:
        """Return the (N, E) embeddings of the captions or vector conditions of the training samples at `indices`.

        E is `info.embedding`, which must not be 0.
        """
        return torch.from_numpy(np.asarray(self._embeddings[self.train.caption_indices[indices]]))


def _map_samples(path: Path, info: DataInfo, row_count: int) -> np.ndarray:
    """Memory-map the raw samples in `path` read-only, as (row_count, *info.shape) uint8 images or float32 values."""
    dtype = np.uint8 if info.is_images else np.float32
    shape = (row_count, *info.shape)
    if not row_count:  # A dataset without samples has no file to map.
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


def is_dataset_cached(key: str) -> bool:
    """Return True if every file of the dataset `key` is in the cache and none is truncated."""
    try:
        Dataset(key)  # The constructor reads or maps every file at its expected length.
    except (FileNotFoundError, EOFError, ValueError):
        return False
    return True
