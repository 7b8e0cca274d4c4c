"""The scorer, which extracts the features of a study's samples on a worker and compares them with the real data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import build_balanced_labels
from cfg_core.data.resizing import conform_images
from cfg_core.evaluation.condition_scores import ConditionScorer
from cfg_core.evaluation.copying import TrainingSet, score_copying
from cfg_core.evaluation.custom_metric import Conditions, get_real_conditions
from cfg_core.evaluation.evaluators.condition_evaluator import compute_condition_errors
from cfg_core.evaluation.evaluators.loaded import ConditionEvaluator, load_evaluator
from cfg_core.evaluation.features import (
    EvaluatorFeatures,
    PretrainedFeatures,
    extract_cached_features,
    extract_features,
    load_extractor,
)
from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.metrics.base import MetricInputs, PairedSets
from cfg_core.evaluation.metrics.collection import compute_cell_scores
from cfg_core.evaluation.pairwise import FeatureSet
from cfg_core.evaluation.sample_features import SampleFeatures
from cfg_core.evaluation.spec import EvaluationSpec, FeatureSpaceSpec
from cfg_core.models.conditions import select_condition_rows
from cfg_core.storage.dataset_transfer import fetch_dataset
from cfg_core.storage.store import Record, Store

PREVIEW_IMAGE_COUNT = 30
PREVIEW_VECTOR_COUNT = 500
PREVIEW_PROMPT_COUNT = 10
_PREVIEW_SIDE_PIXELS = 64
_PROMPT_PREVIEW_SIDE_PIXELS = 128  # The details that a prompt asks for need larger images.
_NO_LABEL = -1


@dataclass(frozen=True)
class Reference:
    """The real data in one feature space.

    Attributes:
        gaussian: The Gaussian of the training split, or of a statistics file.
        feature_set: The features of as many real samples as a cell has. None if there are only statistics.
    """

    gaussian: Gaussian
    feature_set: FeatureSet | None


def downscale_images(images: Tensor, max_side: int = _PREVIEW_SIDE_PIXELS) -> Tensor:
    """Resize uint8 `images` (N, C, H, W) for a preview, if a side exceeds `max_side` pixels."""
    channels, height, width = images.shape[1:]
    scale = min(1, max_side / max(height, width))
    shape = channels, max(1, round(height * scale)), max(1, round(width * scale))
    return torch.from_numpy(conform_images(images.numpy(), shape))


class Scorer:
    """Scores samples as an evaluation spec prescribes, and caches the networks and references that this needs.

    Attributes:
        evaluation_spec: The evaluation spec.
        store: The study's store, which holds the evaluator and the references.
        device: The device to compute on.
        dataset: The real data.
        training_set: The rows that samples may be copies of.
        copy_check_count: How many of a cell's first samples are checked for copies.
    """

    def __init__(self, evaluation_spec: EvaluationSpec, store: Store, device: torch.device) -> None:
        self.evaluation_spec = evaluation_spec
        self.store = store
        self.device = device
        self.dataset = fetch_dataset(store, evaluation_spec.data.key)
        self.training_set = TrainingSet(self.dataset.train, evaluation_spec.flips)
        self.copy_check_count = min(1000, max(100, evaluation_spec.count // 50))
        self._get_reference = cache(self._load_reference)

    @cached_property
    def evaluator(self) -> ConditionEvaluator[Any]:
        """The condition evaluator, which is loaded on first use. The spec must have one, with its weights stored."""
        assert self.evaluation_spec.judge is not None
        return load_evaluator(self.evaluation_spec.judge, self.dataset, self.store, self.device)

    @cached_property
    def condition_scorer(self) -> ConditionScorer:
        """The scorer of `data.conditions`, which is loaded on first use. Its evaluators' weights must be stored."""
        return ConditionScorer(self.dataset, self.evaluation_spec.condition_judges, self.store, self.device)

    @cached_property
    def evaluator_signature(self) -> Record:
        """The fields that identify the evaluator in a score record: `baseline`, a store path, and `judge`, a digest."""
        baseline = self.store.read_record(self.evaluation_spec.baseline_file) or {}
        return {"baseline": self.evaluation_spec.baseline_file, "judge": baseline.get("judge")}

    @cached_property
    def _alignment_function(self) -> Callable[[Tensor, Sequence[str]], Tensor] | None:
        """The function from images and prompts to their alignments (N,), or None without an alignment model."""
        return self.evaluation_spec.alignment.load(self.device) if self.evaluation_spec.alignment else None

    @cached_property
    def _real_distances(self) -> tuple[Tensor, Tensor]:
        """The distances to the training set of held-out data, and of leave-one-out training rows."""
        tensors = self.store.read_tensors(self.evaluation_spec.distances_file)
        return tensors["distances"], tensors["leave_one_out"]

    def build_labels(self, count: int) -> np.ndarray:
        """Return the class labels (count,) that a cell requests, in the proportions of the training split."""
        return build_balanced_labels(self.evaluation_spec.data.counts, count)

    def resize_samples(self, samples: Tensor) -> Tensor:
        """Crop and resize CPU images (N, C, H, W) as the real ones were, or return `samples` if `resizes` is False."""
        if not self.evaluation_spec.resizes:
            return samples
        channels, height, width = self.evaluation_spec.data.shape
        return torch.from_numpy(conform_images(samples.numpy(), (channels, height, width), self.evaluation_spec.resize))

    def build_conditions(self, labels: np.ndarray, rows: np.ndarray) -> Conditions:
        """Return the requested conditions of some rows of a cell.

        With `data.conditions`, they are those of held-out samples. Otherwise they are the study's prompts, if it has
        any. Otherwise, with captions or vector conditions, each row takes those of a training sample with its label.
        Otherwise they are the rows' labels.

        Args:
            labels: The labels of the whole cell.
            rows: Indices into `labels`.
        """
        if self.evaluation_spec.data.conditions:
            indices = select_condition_rows(self.dataset, len(labels))[rows]
            return get_real_conditions(self.dataset, self.dataset.held_out, indices)
        prompts = self.evaluation_spec.get_prompts(rows)
        if prompts:
            return prompts
        if not self.evaluation_spec.data.embedding:
            return torch.from_numpy(labels[rows])
        return get_real_conditions(self.dataset, self.dataset.train, self.dataset.train.select_by_labels(labels)[rows])

    def extract_sample_features(
        self,
        samples: Tensor,
        spaces: Sequence[FeatureSpaceSpec],
        labels: np.ndarray | None = None,
        conditions: Conditions | None = None,
        are_real: bool = False,
        rows: np.ndarray | None = None,
    ) -> SampleFeatures:
        """Compute a batch's features, predicted classes, per-sample metric values and preview.

        Images are resized to the data's shape, except for alignment, custom metrics, the preview and spaces with
        `keeps_sample_size`. No sample is marked as blocked.

        Args:
            samples: Samples (N, ...) on the CPU, as a user would save them.
            spaces: The feature spaces to extract.
            labels: The requested classes (N,). Without them, no class is predicted.
            conditions: The requested conditions. Without them, no per-sample value is computed.
            are_real: Whether the samples are real data, whose pretrained features may be cached.
            rows: The samples' ascending indices in their cell. Without them, `data.conditions` are not scored.
        """
        spec = self.evaluation_spec
        resized = self.resize_samples(samples)
        extract_resized = cache(lambda space: self._extract_features(space, resized, are_real))

        outputs = {}
        for space in spaces:
            outputs[space.label] = extract_resized(None if isinstance(space.choice, EvaluatorFeatures) else space)
        for space in spaces:
            # If the reference has only statistics, data.size can only be meant for the samples.
            if space.keeps_sample_size and spec.data.has_samples and resized.shape != samples.shape:
                outputs[space.resized_label] = outputs[space.label]
                outputs[space.label] = self._extract_features(space, samples, are_real)

        def compute_evaluator_outputs() -> Tensor:
            """Return the condition evaluator's logits or estimated conditions (N, K) for the resized samples."""
            if self.evaluator.takes_features:
                return self.evaluator.predict_from_features(extract_resized(spec.spaces[0])[0])
            _, evaluator_outputs = extract_resized(None)
            assert evaluator_outputs is not None
            return evaluator_outputs

        values = {}
        if isinstance(conditions, list) and self._alignment_function:
            values["alignment"] = self._alignment_function(samples, conditions)
        if isinstance(conditions, Tensor) and spec.data.condition_names:
            values["condition_error"] = compute_condition_errors(compute_evaluator_outputs(), conditions, spec.data)
        if spec.data.conditions and rows is not None:
            indices = select_condition_rows(self.dataset, rows[-1] + 1)[rows]
            values |= self.condition_scorer.compute_sample_values(
                resized, indices, lambda: extract_resized(spec.spaces[0])[0], self._alignment_function
            )
        if conditions is not None:
            for metric in spec.metrics:
                values[metric.name] = metric(spec.data.to_source_layout(samples), conditions, spec.data.classes)

        class_logits = {}
        if not spec.data.condition_names:
            class_logits = {label: logits for label, (_, logits) in outputs.items() if logits is not None}
        has_classes = bool(spec.first_condition_data.classes) and labels is not None and (labels >= 0).all()
        return SampleFeatures(
            features={label: features for label, (features, _) in outputs.items()},
            logits=class_logits,
            predictions=compute_evaluator_outputs().argmax(1) if has_classes else None,
            labels=torch.full([len(samples)], _NO_LABEL) if labels is None else torch.from_numpy(labels),
            values=values,
            blocked=torch.zeros(len(samples), dtype=torch.bool),
            head=resized[: self.copy_check_count].clone(),
            preview=self.build_preview(samples).clone(),
        )

    def build_preview(self, samples: Tensor) -> Tensor:
        """Return the first few `samples` for the report: downscaled images, or the first two columns of vectors.

        Samples that are neither images nor vectors keep their shape.
        """
        if samples.ndim == 2:
            return samples[:PREVIEW_VECTOR_COUNT, :2]
        if not self.evaluation_spec.data.is_images:
            return samples[:PREVIEW_IMAGE_COUNT]

        image_count = PREVIEW_PROMPT_COUNT if self.evaluation_spec.prompts else PREVIEW_IMAGE_COUNT
        max_side = _PROMPT_PREVIEW_SIDE_PIXELS if self.evaluation_spec.prompts else _PREVIEW_SIDE_PIXELS
        return downscale_images(samples[:image_count], max_side)

    def get_reference_indices(self, space: FeatureSpaceSpec) -> np.ndarray:
        """Return the training split's indices of the rows of the reference's feature set in `space`, in its order."""
        train = self.dataset.train
        if space.statistics:
            return train.select_stratified(self.evaluation_spec.count)
        if self.evaluation_spec.real_count:
            return train.select_stratified(min(self.evaluation_spec.count, self.evaluation_spec.real_count))
        return np.sort(train.select_stratified(self.evaluation_spec.count))

    def score_space(
        self,
        space: FeatureSpaceSpec,
        sample_features: SampleFeatures,
        is_low_fidelity: bool = False,
        caption_indices: Tensor | None = None,
        cell_scores: Mapping[str, float] | None = None,
    ) -> tuple[Record, dict[str, Tensor]]:
        """Compute the registered and custom metrics in one feature space.

        Args:
            space: The feature space.
            sample_features: The features of N samples, none of which is blocked.
            is_low_fidelity: Whether to compute only the metrics of a low-fidelity evaluation.
            caption_indices: Each sample's index among the data's captions (N,), or -1 for another prompt.
            cell_scores: The scores that do not depend on the feature space.

        Returns:
            The scores by column name, and the per-sample tensors that are stored with them.
        """
        reference = self._get_reference(space)
        features = sample_features.features[space.label].to(self.device)
        predictions = sample_features.predictions
        paired_sets = None
        if reference.feature_set and not is_low_fidelity:
            paired_sets = PairedSets(
                real=reference.feature_set,
                generated_features=sample_features.features.get(space.resized_label, features).to(self.device),
                strata=self._get_strata(space, sample_features.labels, caption_indices),
                neighbour_count=self.evaluation_spec.neighbours,
            )
        inputs = MetricInputs(
            features=features,
            reference=reference.gaussian,
            strata=sample_features.labels.clamp_min(0),
            paired_sets=paired_sets,
            logits=sample_features.logits.get(space.label),
            is_correct=None if predictions is None else predictions == sample_features.labels,
            sample_values=sample_features.values,
            cell_scores=cell_scores or {},
            is_low_fidelity=is_low_fidelity,
            extrapolate=self.evaluation_spec.extrapolate,
            floor_count=min(self.evaluation_spec.count, len(self.dataset.held_out)),
        )
        scores = compute_cell_scores(inputs)

        tensors = {"influence": inputs.frechet_estimate.influence.float()}
        if predictions is not None:
            tensors["predictions"] = predictions.short()
        if paired_sets:
            _, kid_influence = paired_sets.comparison
            tensors["kid_influence"] = (kid_influence.fake - kid_influence.fake.mean()).float()
            tensors["kid_real_influence"] = (kid_influence.real - kid_influence.real.mean()).float()
            tensors["kid_real_labels"] = torch.from_numpy(self.dataset.train.labels[self.get_reference_indices(space)])
        return scores, tensors

    def compute_class_accuracies(self, sample_features: SampleFeatures) -> list[float]:
        """Compute each class's accuracy, which is NaN if it has no sample. Without predictions, the list is empty.

        Samples that a safety checker blocked are not counted.
        """
        if sample_features.predictions is None:
            return []
        is_scored = ~sample_features.blocked
        labels = sample_features.labels[is_scored].numpy()
        is_correct = sample_features.predictions[is_scored].numpy() == labels
        class_count = len(self.evaluation_spec.data.classes)
        correct_counts = np.bincount(labels, weights=is_correct, minlength=class_count)
        with np.errstate(invalid="ignore"):
            return (correct_counts / np.bincount(labels, minlength=class_count)).round(5).tolist()

    def iter_scores(
        self, sample_features: SampleFeatures, spaces: Sequence[FeatureSpaceSpec], is_low_fidelity: bool
    ) -> Iterator[tuple[Record, dict[str, Tensor]]]:
        """Score a cell's samples, without those that a safety checker blocked.

        At full fidelity, `sample_features.head` is also checked for copies, if the data has real samples.

        Args:
            sample_features: The features of all samples of the cell.
            spaces: The feature spaces.
            is_low_fidelity: Whether to compute only FID and the metrics that it trades off against.

        Yields:
            For each of `spaces`, the scores by column name and the tensors that are stored with them.
        """
        is_blocked = sample_features.blocked
        is_scored = ~is_blocked
        scored_features = sample_features.select_rows(is_scored) if is_blocked.any() else sample_features

        cell_scores: dict[str, float] = {}
        caption_indices = None
        if self.evaluation_spec.data.has_samples and not is_low_fidelity:
            cell_scores |= self._score_copying(sample_features.head[is_scored[: len(sample_features.head)]])
            all_caption_indices = self._get_caption_indices(len(is_blocked))
            if all_caption_indices is not None:
                caption_indices = torch.from_numpy(all_caption_indices)[is_scored]
        if is_blocked.any():
            cell_scores["blocked"] = float(is_blocked.double().mean())

        for space in spaces:
            scores, tensors = self.score_space(space, scored_features, is_low_fidelity, caption_indices, cell_scores)
            # Cells are paired row by row, so a blocked sample keeps its row and has zero influence.
            for key in tensors.keys() & {"influence", "kid_influence"}:
                tensors[key] = torch.zeros(len(is_blocked)).masked_scatter(is_scored, tensors[key].cpu())
            for name, values in sample_features.values.items():
                tensors[f"values.{name}"] = values * is_scored
            tensors["preview"] = sample_features.preview
            yield scores, tensors

    def _extract_features(
        self, space: FeatureSpaceSpec | None, samples: Tensor, are_real: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the features and logits of `samples` in `space`, or the evaluator's if `space` is None.

        Pretrained features are cached on disk if `are_real` is True and the spec has a `real_count`.
        """
        if space is None:
            return extract_features(
                self.evaluator.predict_from_samples, samples, EvaluatorFeatures.cpu_batch_size, self.device
            )
        if are_real and self.evaluation_spec.real_count and isinstance(space.choice, PretrainedFeatures):
            return extract_cached_features(space.choice, space.weights, self.evaluation_spec.data, samples, self.device)
        extractor = load_extractor(space.choice, space.weights, self.evaluation_spec.data, self.device)
        assert extractor is not None
        return extract_features(extractor, samples, space.choice.cpu_batch_size, self.device)

    def _load_reference(self, space: FeatureSpaceSpec) -> Reference:
        """Load the real data's Gaussian in `space`, and its features if they are stored, onto the device."""
        stored_tensors = self.store.read_tensors(self.evaluation_spec.reference_files[space])
        tensors = {name: tensor.to(self.device) for name, tensor in stored_tensors.items()}
        gaussian = Gaussian(tensors.pop("mean"), tensors.pop("root"))
        return Reference(gaussian, FeatureSet(**tensors) if tensors else None)

    def _score_copying(self, samples: Tensor) -> dict[str, float]:
        """Compute the scores `train_distance` and `copied` of `samples` (N, ...) against the training set."""
        held_out_distances, leave_one_out_distances = self._real_distances
        distances = self.training_set.measure_distances(samples.to(self.device), held_out_distances)
        return score_copying(distances, held_out_distances, leave_one_out_distances)

    def _get_caption_indices(self, count: int) -> np.ndarray | None:
        """Return the index of the data's caption or vector condition for each row of a cell; -1 for another prompt.

        The result is None if the rows are conditioned on labels alone, or on the conditions of held-out samples.
        """
        if self.evaluation_spec.data.conditions:
            return None
        if self.evaluation_spec.prompts:
            indices = {caption: index for index, caption in enumerate(self.dataset.captions)}
            return np.array([indices.get(prompt, -1) for prompt in self.evaluation_spec.get_prompts(range(count))])
        if self.evaluation_spec.data.embedding:
            return self.dataset.train.caption_indices[self.dataset.train.select_by_labels(self.build_labels(count))]
        return None

    def _get_strata(
        self, space: FeatureSpaceSpec, labels: Tensor, caption_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the strata of the reference's rows and of the samples: captions if they share any, else labels."""
        train = self.dataset.train
        reference_indices = self.get_reference_indices(space)
        if caption_indices is not None and (caption_indices >= 0).any():
            return torch.from_numpy(train.caption_indices[reference_indices]), caption_indices
        return torch.from_numpy(train.labels[reference_indices]), labels
