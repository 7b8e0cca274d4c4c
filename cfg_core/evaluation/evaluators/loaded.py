"""Condition evaluators that are loaded on a device: one class for each kind of evaluator spec."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.evaluation.evaluators.condition_evaluator import (
    AnyEvaluatorSpec,
    CustomEvaluatorSpec,
    call_custom_network,
    compute_condition_errors,
    train_evaluator,
)
from cfg_core.evaluation.evaluators.linear_probe import PROBE_VALIDATION_COUNT, LinearProbe
from cfg_core.evaluation.features import EvaluatorFeatures, extract_cached_features, extract_features
from cfg_core.models.checkpoints import restore_network
from cfg_core.models.factories import load_callable
from cfg_core.models.fingerprint import compute_fingerprint
from cfg_core.models.specs import EvaluatorSpec
from cfg_core.storage.store import Record, Store

SpecType = TypeVar("SpecType", bound=AnyEvaluatorSpec)


class ConditionEvaluator(ABC, Generic[SpecType]):
    """A condition evaluator on the device where it runs.

    Its outputs (N, K) are the logits of K classes, or estimates of K standardised conditions.

    Attributes:
        takes_features: Whether its input is the features of the first feature space, for `predict_from_features`.
            Otherwise its input is the samples, for `predict_from_samples`.
    """

    takes_features: ClassVar[bool] = False

    def __init__(self, spec: SpecType, dataset: Dataset, store: Store, device: torch.device) -> None:
        self._spec = spec
        self._dataset = dataset
        self._device = device
        self._network = self._load_network(store)

    @classmethod
    @abstractmethod
    def prepare_weights(cls, spec: SpecType, dataset: Dataset, store: Store, device: torch.device) -> None:
        """Compute in this process any weights that loading `spec` reads from `store`, and save them there."""

    @abstractmethod
    def _load_network(self, store: Store) -> Any:
        """Load and return the network or the coefficients of the spec, reading any stored weights from `store`."""

    @property
    @abstractmethod
    def weights_digest(self) -> str:
        """A digest that identifies its weights."""

    def predict_from_samples(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (N, F) and the outputs (N, K) of decoded `samples`.

        An evaluator implements this method only if `takes_features` is False.
        """
        raise NotImplementedError

    def predict_from_features(self, features: Tensor) -> Tensor:
        """Return the outputs (N, K) for `features` (N, F) of the first feature space.

        An evaluator implements this method only if `takes_features` is True.
        """
        raise NotImplementedError

    def measure_held_out(self) -> Record:
        """Score the evaluator on held-out real data.

        Returns:
            `judge`, the digest of its weights, and `accuracy`. For vector conditions, `accuracy` is replaced by
            `condition_error` and by `guessing_error`, the error of always predicting the mean.
        """
        dataset = self._dataset
        predictions = self._predict_held_out()
        record = {"judge": self.weights_digest}
        if dataset.info.classes:
            is_correct = predictions.numpy() == dataset.held_out.labels[self._held_out_indices]
            return {"accuracy": float(is_correct.mean())} | record

        conditions = dataset.get_condition_values(dataset.held_out, self._held_out_indices)
        error = float(compute_condition_errors(predictions, conditions, dataset.info).mean())
        # Zero is the mean of a standardised condition, and so the best constant estimate.
        guessing_error = float(compute_condition_errors(0 * predictions, conditions, dataset.info).mean())
        return {"condition_error": error, "guessing_error": guessing_error} | record

    @cached_property
    def _held_out_indices(self) -> np.ndarray:
        """The indices of the held-out samples on which the evaluator is scored: all of them."""
        return np.arange(len(self._dataset.held_out))

    def _compute_real_outputs(self, samples: Tensor) -> Tensor:
        """Compute the logits or the estimated conditions (N, K) of real `samples`, in batches."""
        _, outputs = extract_features(
            self.predict_from_samples, samples, EvaluatorFeatures.cpu_batch_size, self._device
        )
        assert outputs is not None
        return outputs

    def _predict_held_out(self) -> Tensor:
        """Return the predicted classes (N,), or the estimated conditions (N, K), of the held-out samples."""
        predictions = []
        for batch in self._dataset.held_out.iter_batches(self._held_out_indices):
            outputs = self._compute_real_outputs(batch)
            predictions.append(outputs.argmax(1) if self._dataset.info.classes else outputs)
        return torch.cat(predictions)


class TrainedEvaluator(ConditionEvaluator[EvaluatorSpec]):
    """The small network that a study trains on its data."""

    @classmethod
    def prepare_weights(cls, spec: EvaluatorSpec, dataset: Dataset, store: Store, device: torch.device) -> None:
        """Train the network on `device`, and save its checkpoint in `store`."""
        train_evaluator(spec, dataset, store, device)

    def _load_network(self, store: Store) -> Any:
        """Restore the trained network from its checkpoint in `store`, on the evaluator's device."""
        return restore_network(store, self._spec.file, self._spec, self._device)

    @property
    def weights_digest(self) -> str:
        """The digest of the trained network's weights, from `compute_fingerprint`."""
        return compute_fingerprint(self._network, self._predict_held_out)

    def predict_from_samples(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `samples` as in training, and return the network's features (N, F) and outputs (N, K)."""
        return self._network(self._dataset.info.encode(samples))


class CustomEvaluator(ConditionEvaluator[CustomEvaluatorSpec]):
    """The callable that the factory in `score.judge` returns."""

    @classmethod
    def prepare_weights(cls, spec: CustomEvaluatorSpec, dataset: Dataset, store: Store, device: torch.device) -> None:
        """Do nothing, since the factory loads the weights."""

    def _load_network(self, store: Store) -> Any:
        """Return the callable that the user's factory builds. `store` is unused."""
        return load_callable(self._spec.code, self._dataset.info, self._device)

    @property
    def weights_digest(self) -> str:
        """The fingerprint of the user's network, which was computed when the spec was built."""
        return self._spec.weights

    def predict_from_samples(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (N, F) and outputs (N, K) of `samples`, as `call_custom_network` validates them."""
        return call_custom_network(self._network, self._dataset.info, samples)


class LinearProbeEvaluator(ConditionEvaluator[LinearProbe]):
    """A linear layer on pretrained features. Those are slow to extract, so it is measured on a subset of the data."""

    takes_features = True

    @classmethod
    def prepare_weights(cls, spec: LinearProbe, dataset: Dataset, store: Store, device: torch.device) -> None:
        """Fit the probe to the features of a subset of the training split, and save its coefficients in `store`."""
        batches = dataset.train.iter_batches(spec.get_training_indices(dataset))
        spec.fit(dataset, [_extract_probe_features(spec, batch, device) for batch in batches], store)

    def _load_network(self, store: Store) -> Any:
        """Read the fitted `weight` and `bias` tensors from `store`."""
        return store.read_tensors(self._spec.file)

    @property
    def weights_digest(self) -> str:
        """The key of the spec, which digests the inputs of the fit and not the fitted coefficients."""
        return self._spec.key

    def predict_from_features(self, features: Tensor) -> Tensor:
        """Apply the fitted linear layer to `features` (N, F), and return its outputs (N, K) on the CPU."""
        return torch.nn.functional.linear(features.cpu(), **self._network)

    def measure_held_out(self) -> Record:
        """Score the probe on a subset of the held-out data, and add the subset's size to the record as `judged`."""
        return super().measure_held_out() | {"judged": len(self._held_out_indices)}

    @cached_property
    def _held_out_indices(self) -> np.ndarray:
        """The indices of a stratified subset of at most `PROBE_VALIDATION_COUNT` held-out samples."""
        return self._dataset.held_out.select_stratified(PROBE_VALIDATION_COUNT)

    def _compute_real_outputs(self, samples: Tensor) -> Tensor:
        """Apply the probe to the pretrained features of real `samples`, and return its outputs (N, K)."""
        return self.predict_from_features(_extract_probe_features(self._spec, samples, self._device))


def _extract_probe_features(spec: LinearProbe, samples: Tensor, device: torch.device) -> Tensor:
    """Return the features (N, D) of real `samples` in the probe's feature space, cached on disk."""
    return extract_cached_features(spec.space, spec.weights, spec.data, samples, device)[0]


_EVALUATOR_CLASSES: dict[type, type[ConditionEvaluator[Any]]] = {
    EvaluatorSpec: TrainedEvaluator,
    CustomEvaluatorSpec: CustomEvaluator,
    LinearProbe: LinearProbeEvaluator,
}


def prepare_evaluator_weights(spec: AnyEvaluatorSpec, dataset: Dataset, store: Store, device: torch.device) -> None:
    """Train or fit the evaluator of `spec` in this process, if it needs that, and save its weights in `store`."""
    _EVALUATOR_CLASSES[type(spec)].prepare_weights(spec, dataset, store, device)


def load_evaluator(
    spec: AnyEvaluatorSpec, dataset: Dataset, store: Store, device: torch.device
) -> ConditionEvaluator[Any]:
    """Load the evaluator of `spec` on `device`. Any weights that it needs must be in `store`."""
    return _EVALUATOR_CLASSES[type(spec)](spec, dataset, store, device)
