"""The classes, captions and vectors of one condition as indices, and their files in a dataset's cache directory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfg_core.data.condition_cells import DecodedCondition
from cfg_core.data.dataset import (
    CAPTIONS_FILE,
    CONDITIONS_FILE,
    EMBEDDINGS_FILE,
    HELD_OUT_INDEX_FILE,
    TRAIN_INDEX_FILE,
    DataInfo,
)
from cfg_core.data.prompts import TextEncoder
from cfg_core.errors import InputError

_CONDITION_EXAMPLE_COUNT = 5
_EMBEDDING_BATCH_SIZE = 64


@dataclass
class Annotations:
    """One condition of the samples that are kept.

    Attributes:
        condition: The decoded condition.
        classes: Its class names, in label order.
        captions: Its distinct captions or vectors, sorted.
        table: The integer columns label and caption, which are indices into those two, and image_hash. Its index is
            each sample's row in the file of samples.
    """

    condition: DecodedCondition
    classes: tuple[str, ...]
    captions: list[Any]
    table: pd.DataFrame

    @property
    def has_texts(self) -> bool:
        """Whether `captions` are texts, and not vectors or absent."""
        return bool(self.captions) and not self.condition.component_names

    def write_files(
        self, info: DataInfo, is_held_out: np.ndarray, encoder: TextEncoder | None, directory: Path, prefix: str = ""
    ) -> DataInfo:
        """Write the index of each split and any captions, vectors and embeddings, as the files that `Dataset` reads.

        Args:
            info: The metadata of the samples, without conditions. Its `text_encoder` names `encoder`.
            is_held_out: Boolean mask over the rows of `table`.
            encoder: Embeds the captions. None stores them without embeddings.
            directory: The cache directory.
            prefix: The start of each file's name.

        Returns:
            `info`, completed with this condition.

        Raises:
            InputError: If a component of a vector is constant in the training split.
        """
        labels = self.table["label"].to_numpy()
        caption_indices = self.table["caption"].to_numpy()
        index = np.stack([self.table.index.to_numpy(), labels, caption_indices])
        np.save(directory / f"{prefix}{TRAIN_INDEX_FILE}", index[:, ~is_held_out])
        np.save(directory / f"{prefix}{HELD_OUT_INDEX_FILE}", index[:, is_held_out])

        embeddings_path = directory / f"{prefix}{EMBEDDINGS_FILE}"
        embedding_length = 0
        if self.has_texts:
            (directory / f"{prefix}{CAPTIONS_FILE}").write_text(json.dumps(self.captions))
            if encoder:
                embedding_length = _write_embeddings(self.captions, encoder, embeddings_path)

        fields = {
            "classes": self.classes,
            "counts": np.bincount(labels[~is_held_out], minlength=len(self.classes)).tolist(),
            "held_out_counts": np.bincount(labels[is_held_out], minlength=len(self.classes)).tolist(),
            "text_encoder": info.text_encoder if embedding_length else None,
            "embedding": embedding_length,
            "label_column": self.condition.label_column,
        }
        info = DataInfo.model_validate(dict(info) | fields)
        if self.condition.component_names:
            vectors = np.array(self.captions, np.float32)
            names = self.condition.component_names
            config_key = "data.conditions" if self.condition.name else "data.condition_columns"
            info = _add_condition_statistics(info, names, vectors, caption_indices[~is_held_out], config_key)
            np.save(directory / f"{prefix}{CONDITIONS_FILE}", vectors)
            info.embed_conditions(vectors).numpy().tofile(embeddings_path)
        return info


def _add_condition_statistics(
    info: DataInfo, names: Sequence[str], conditions: np.ndarray, train_indices: np.ndarray, config_key: str
) -> DataInfo:
    """Return a copy of `info` with `embedding` and the `condition_*` fields set from the training conditions.

    Args:
        info: The metadata without conditions.
        names: The names of the K components.
        conditions: The distinct conditions, sorted, of shape (M, K).
        train_indices: The row in `conditions` of each training sample.
        config_key: The key that selected the components, for errors.

    Raises:
        InputError: If a component is constant in the training split.
    """
    train_conditions = conditions[train_indices].astype(np.float64)
    for name, column in zip(names, train_conditions.T, strict=True):
        if not np.ptp(column):
            raise InputError(
                f"{config_key}: {name} is {column[0]:g} in every training sample. Remove it from {config_key}."
            )

    unique_conditions = conditions[np.unique(train_indices)]
    example_indices = np.unique(np.linspace(0, len(unique_conditions) - 1, _CONDITION_EXAMPLE_COUNT).astype(int))
    statistics = {
        "condition_names": names,
        "condition_centre": train_conditions.mean(0).tolist(),
        "condition_spread": train_conditions.std(0).tolist(),
        "condition_range": np.stack([train_conditions.min(0), train_conditions.max(0)], 1).tolist(),
        "condition_examples": unique_conditions[example_indices].tolist(),
        "embedding": len(names) + 1,
    }
    return DataInfo.model_validate(dict(info) | statistics)


def _write_embeddings(captions: Sequence[str], encoder: TextEncoder, path: Path) -> int:
    """Write the float32 embeddings of `captions` to `path`, and return the length of one embedding."""
    with path.open("wb") as file:
        for start in range(0, len(captions), _EMBEDDING_BATCH_SIZE):
            embeddings = encoder(captions[start : start + _EMBEDDING_BATCH_SIZE])
            file.write(embeddings.numpy().tobytes())
    return embeddings.shape[1]
