"""The score of each of `data.conditions`, which are measured on the conditions of held-out samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo, Dataset, Split
from cfg_core.evaluation.evaluators.condition_evaluator import AnyEvaluatorSpec, compute_condition_errors
from cfg_core.evaluation.evaluators.loaded import load_evaluator
from cfg_core.evaluation.features import EvaluatorFeatures, extract_features
from cfg_core.models.conditions import pack_tensors, select_condition_rows
from cfg_core.storage.store import Record, Store

RECONSTRUCTION_ERROR = "reconstruction_error"
_METRIC_BY_KIND = {"class": "accuracy", "vector": "condition_error", "caption": "alignment"}
_RETRIEVAL_QUERY_COUNT = 500
# The nearest condition is sought in a prefix of the training split, with at most this many values and this many rows.
_MAX_RETRIEVAL_VALUE_COUNT = 2**26
_MAX_RETRIEVAL_ROW_COUNT = 100_000
_RETRIEVAL_BATCH_VALUE_COUNT = 2**22

AlignmentFunction = Callable[[Tensor, Sequence[str]], Tensor]


def get_score_names(data: DataInfo) -> dict[str, str]:
    """Return the column of the score of each of `data.conditions`, by the condition's name.

    The first condition has the metric's name, and a later one appends its own, as in `accuracy.bold`. All image
    conditions share `reconstruction_error`.
    """
    names = {}
    for index, condition in enumerate(data.conditions):
        if condition.kind == "image":
            names[condition.name] = RECONSTRUCTION_ERROR
        else:
            suffix = f".{condition.name}" if index else ""
            names[condition.name] = _METRIC_BY_KIND[condition.kind] + suffix
    return names


def compute_reconstruction_errors(samples: Tensor, real_samples: Tensor, data: DataInfo) -> Tensor:
    """Return the RMSE, (N,), of each pair of decoded samples: of pixels from 0 to 1, or of standardised values."""
    errors = (data.encode(samples) - data.encode(real_samples)).flatten(1).square().mean(1).sqrt()
    return errors / 2 if data.is_images else errors


class ConditionScorer:
    """Measures how well samples match each of `data.conditions`.

    Args:
        dataset: The real data.
        evaluator_specs: The evaluator of each class or vector condition, by its name.
        store: The store with the evaluators' weights.
        device: The device to compute on.
    """

    def __init__(
        self, dataset: Dataset, evaluator_specs: Mapping[str, AnyEvaluatorSpec], store: Store, device: torch.device
    ) -> None:
        self._dataset = dataset
        self._device = device
        self._score_names = get_score_names(dataset.info)
        self._evaluators = {}
        for condition in dataset.info.conditions:
            if condition.name in evaluator_specs:
                view = Dataset(condition.data.key)
                self._evaluators[condition.name] = load_evaluator(evaluator_specs[condition.name], view, store, device)

    def compute_sample_values(
        self,
        samples: Tensor,
        indices: np.ndarray,
        get_features: Callable[[], Tensor],
        compute_alignment: AlignmentFunction | None,
    ) -> dict[str, Tensor]:
        """Return each sample's value, (N,), of each condition's score, by the score's column.

        Args:
            samples: Decoded samples, (N, *shape).
            indices: The held-out samples whose conditions they were given, (N,).
            get_features: Returns their features in the first feature space, for a linear probe.
            compute_alignment: The function that scores a caption. Without it, a caption has no score.
        """
        data = self._dataset.info
        held_out = self._dataset.held_out
        requested_values = self._dataset.get_raw_conditions(held_out, indices)

        values = {}
        for condition in data.conditions:
            score_name = self._score_names[condition.name]
            requested = requested_values[condition.name]
            if isinstance(requested, list):
                if compute_alignment:
                    values[score_name] = compute_alignment(samples, requested)
            elif condition.kind == "image":
                values[score_name] = compute_reconstruction_errors(samples, held_out[indices], data)
            elif condition.kind == "class":
                predictions = self._predict_condition(condition.name, samples, get_features).argmax(1)
                values[score_name] = (predictions == requested).float()
            else:
                estimates = self._predict_condition(condition.name, samples, get_features)
                values[score_name] = compute_condition_errors(estimates, requested, condition.data)
        return values

    def measure_held_out(self) -> Record:
        """Return the real data's value of each score by its column, which is the default limit of that score.

        The record also has that of the first condition's evaluator, and those of the later ones under "judges".
        """
        first_name = self._dataset.info.conditions[0].name
        later_records = {name: evaluator.measure_held_out() for name, evaluator in self._evaluators.items()}
        main_digest = next((record["judge"] for record in later_records.values()), None)
        record = later_records.pop(first_name, {}) | {"judge": main_digest, "judges": later_records}
        for name, later_record in later_records.items():
            score_name = self._score_names[name]
            record[score_name] = later_record[score_name.partition(".")[0]]
        if RECONSTRUCTION_ERROR in self._score_names.values():
            record[RECONSTRUCTION_ERROR] = measure_retrieval_error(self._dataset)
        return record

    def _predict_condition(self, name: str, samples: Tensor, get_features: Callable[[], Tensor]) -> Tensor:
        """Return the logits or the standardised estimates, (N, K), of the evaluator of the condition `name`."""
        evaluator = self._evaluators[name]
        if evaluator.takes_features:
            return evaluator.predict_from_features(get_features())
        batch_size = EvaluatorFeatures.cpu_batch_size
        _, outputs = extract_features(evaluator.predict_from_samples, samples, batch_size, self._device)
        assert outputs is not None
        return outputs


def measure_retrieval_error(dataset: Dataset) -> float:
    """Return the reconstruction error of answering each held-out image condition with a training sample.

    That sample is the one whose image conditions are nearest. With enough data it is a draw from the true conditional
    distribution, so a model that follows its condition does at least as well.
    """
    conditions = dataset.info.conditions
    is_image = [condition.kind == "image" for condition in conditions]

    def load_images(split: Split, indices: np.ndarray) -> Tensor:
        """Return the flattened image conditions of the samples at `indices` in `split`, (N, E)."""
        return pack_tensors(list(compress(dataset.get_condition_inputs(split, indices), is_image)))

    query_indices = select_condition_rows(dataset, min(_RETRIEVAL_QUERY_COUNT, len(dataset.held_out)))
    queries = load_images(dataset.held_out, query_indices)
    candidate_count = min(len(dataset.train), _MAX_RETRIEVAL_ROW_COUNT, _MAX_RETRIEVAL_VALUE_COUNT // queries.shape[1])
    batch_count = math.ceil(candidate_count * max(queries.shape) / _RETRIEVAL_BATCH_VALUE_COUNT)
    batches = np.array_split(np.arange(candidate_count), min(batch_count, candidate_count))
    distances = torch.cat([torch.cdist(queries, load_images(dataset.train, batch)) for batch in batches], 1)

    retrieved = dataset.train[distances.argmin(1).numpy()]
    return float(compute_reconstruction_errors(retrieved, dataset.held_out[query_indices], dataset.info).mean())
