"""The linear probe: a condition evaluator for photographs, fitted to a pretrained network's features."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo, Dataset, group_indices_by_label
from cfg_core.evaluation.features import AnyFeatureSpace
from cfg_core.storage.store import Store
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.hashing import compute_hash

# The training and held-out samples are limited, since a CPU extracts the features of only about ten each second.
PROBE_TRAIN_COUNT = 3000
PROBE_VALIDATION_COUNT = 1000
_MIN_SAMPLES_PER_CLASS = 10


class LinearProbe(BaseConfig):
    """The spec of a linear probe.

    Attributes:
        data: The description of the real data.
        space: The feature space that it reads.
        weights: The digest of that space's weights.
    """

    data: DataInfo
    space: AnyFeatureSpace
    weights: str

    @cached_property
    def key(self) -> str:
        """A digest of all that determines the fitted coefficients."""
        return compute_hash(
            "probe", self.data.key, self.space.name, self.weights, PROBE_TRAIN_COUNT, _MIN_SAMPLES_PER_CLASS
        )

    @property
    def file(self) -> str:
        """The store path of the fitted coefficients."""
        return f"checkpoints/probe-{self.key}.safetensors"

    def get_training_indices(self, dataset: Dataset) -> np.ndarray:
        """Return the indices in the training split of the samples to which the probe is fitted.

        A stratified subset of up to `PROBE_TRAIN_COUNT` comes first. It is followed by those of each class's first
        `_MIN_SAMPLES_PER_CLASS` samples that it lacks, so that rare classes are represented.
        """
        reference_indices = dataset.train.select_stratified(PROBE_TRAIN_COUNT)
        indices_by_class = group_indices_by_label(dataset.train.labels).values()
        required_indices = np.concatenate([indices[:_MIN_SAMPLES_PER_CLASS] for indices in indices_by_class])
        return np.concatenate([reference_indices, np.setdiff1d(required_indices, reference_indices)])

    def fit(self, dataset: Dataset, features: Sequence[Tensor], store: Store) -> None:
        """Fit a ridge regression to the one-hot classes or the standardised conditions, and store it.

        The penalty is the one with the lowest leave-one-out error.

        Args:
            dataset: The real data.
            features: Batches of features (N, D) of the samples of `get_training_indices`. Further rows are ignored.
            store: The store that receives `file`.
        """
        from sklearn.linear_model import RidgeCV

        indices = self.get_training_indices(dataset)
        inputs = torch.cat(list(features))[: len(indices)].double().numpy()
        if self.data.condition_names:
            targets = dataset.get_train_embeddings(indices)[:, : len(self.data.condition_names)].numpy()
        else:
            targets = (dataset.train.labels[indices, None] == np.arange(len(self.data.classes))).astype(np.float32)

        penalties = inputs.var(0).sum() * np.logspace(-3, 2, 11) + 1e-9
        regression = RidgeCV(penalties).fit(inputs, targets)
        tensors = {
            "weight": torch.tensor(regression.coef_).float().reshape(-1, inputs.shape[1]).contiguous(),
            "bias": torch.tensor(regression.intercept_).float().reshape(-1),
        }
        store.write_tensors(self.file, {"fitted": len(inputs)}, tensors)
