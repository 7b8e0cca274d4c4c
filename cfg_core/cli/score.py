"""The `score` command, which compares two existing sets of samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cfg_core.analysis.checks import WEAK_EVALUATOR_ACCURACY
from cfg_core.cli.score_evaluator import MeasuredEvaluator, build_resizing_extractor, prepare_evaluator
from cfg_core.cli.score_inputs import iter_batches, open_sample_sets
from cfg_core.config.defaults import apply_photograph_defaults, is_photographic
from cfg_core.config.loading import parse_overrides
from cfg_core.config.paths import expand_globs, resolve_paths
from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.data.loading import load_dataset, wrap_permission_errors
from cfg_core.data.source import Sample, Source, format_indented_list
from cfg_core.data.statistics import has_statistics
from cfg_core.errors import InputError
from cfg_core.evaluation.config import LINEAR_PROBE, ScoreConfig
from cfg_core.evaluation.custom_metric import Conditions, CustomMetric
from cfg_core.evaluation.display_names import format_score_name
from cfg_core.evaluation.features import (
    EvaluatorFeatures,
    Extractor,
    FeatureSpace,
    PretrainedFeatures,
    StandardisedFeatures,
    extract_cached_features,
    extract_features,
)
from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.intervals import MIN_SAMPLES_PER_FEATURE, compute_mean_interval
from cfg_core.evaluation.metrics.base import MetricInputs, MetricValue, PairedSets
from cfg_core.evaluation.metrics.collection import compute_metrics, list_metrics
from cfg_core.evaluation.pairwise import FeatureSet
from cfg_core.evaluation.reference_statistics import STATISTICS_ONLY_NOTE, find_statistics_file, load_reference_gaussian
from cfg_core.registry import FEATURES
from cfg_core.reporting.console import print_message
from cfg_core.storage.store import Record
from cfg_core.utils.acceleration import get_default_device, use_runtime_settings
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.progress import report_stage, track_progress

# These keys of a result describe the sets, and are not printed as scores.
_METADATA_KEYS = ("real", "count", "dimensions", "statistics")


class _CommandConfig(BaseConfig):
    """The config sections that the `key=value` overrides of the `score` command may set."""

    data: DataConfig = DataConfig()
    score: ScoreConfig = ScoreConfig()


@dataclass
class _ExtractedSet:
    """The features (N, D), logits (N, K) and class names of one set of samples."""

    features: Tensor
    logits: Tensor | None
    labels: list[str]


@wrap_permission_errors()
def score_samples(real: str, fake: str, overrides: Sequence[str]) -> dict[str, Record]:
    """Score generated samples against real ones.

    Args:
        real: The path or name of the real samples, or a file of their statistics.
        fake: The path of the generated samples.
        overrides: `key=value` strings for the `data` and `score` sections.

    Returns:
        For each feature space, the scores, and `real_notes` and `fake_notes` on how the sets were read.

    Raises:
        InputError: If an override is invalid, or the sets cannot be read or compared.
    """
    device = get_default_device()
    with use_runtime_settings(torch.get_num_threads(), device):
        values = expand_globs(resolve_paths(parse_overrides(overrides), Path.cwd()))
        return _SetComparison(real, fake, _CommandConfig.from_mapping(values), device).compute_results()


class _SetComparison:
    """Scores one set of generated samples against a set of real ones.

    `_real_source` is None if `real_path` has only feature statistics.
    """

    def __init__(self, real_path: str, fake_path: str, config: _CommandConfig, device: torch.device) -> None:
        """Open both sets, validate that they are comparable, and select the default feature space if none is set."""
        self._real_path = real_path
        self._resize_method = config.data.resize
        self._device = device
        self._real_source, self._fake_source, self._data = open_sample_sets(real_path, fake_path, config.data)
        uses_statistics = bool(config.score.reference) or has_statistics(real_path)
        is_labelled = not uses_statistics and self._real_source is not None and self._real_source.has_classes
        self._config = _apply_default_features(config.score, self._data, is_labelled)

    @cached_property
    def _dataset(self) -> Dataset:
        """The real samples as a study loads them, for an evaluator or a feature space that is fitted to them.

        An InputError is raised if there are only statistics, or if a linear probe or the evaluator's features need
        classes that the samples do not have.
        """
        source = self._real_source
        if source is None:
            raise InputError(
                f"score: a judge and standardised features need real samples, and {self._real_path} has only their "
                "statistics. Give the samples, or change score.judge and score.features."
            )
        uses_linear_probe = self._config.judge == LINEAR_PROBE
        uses_evaluator_features = any(isinstance(space, EvaluatorFeatures) for space in self._config.features or ())
        if not source.has_classes and (uses_linear_probe or uses_evaluator_features):
            raise InputError(
                f"score.features: classifier features need real samples of at least two classes, which "
                f"{self._real_path} does not have. Give labelled samples, or change score.features and score.judge."
            )
        is_pretrained = uses_linear_probe or bool(self._config.real_count)
        return load_dataset(source.config, source.has_classes and not is_pretrained, keeps_size=is_pretrained)[0]

    def compute_results(self) -> dict[str, Record]:
        """Score the generated set in every configured feature space, and return the results as `score_samples` does."""
        custom_scores = self._compute_custom_scores()
        results: dict[str, Record] = {}
        for space in self._config.features or ():
            is_first_space = not results
            reference = self._config.reference if is_first_space else None
            statistics_file = find_statistics_file(space, reference, self._real_path, self._data)

            result = self._score_space(space, statistics_file, is_first_space) | custom_scores
            result["real_notes"] = _list_notes(self._real_source) if self._real_source is not None else []
            result["fake_notes"] = _list_notes(self._fake_source)
            if statistics_file:
                result["statistics"] = statistics_file
            results[space.label or space.name] = result
        return results

    def _compute_custom_scores(self) -> Record:
        """Return the mean of each `score.metrics` function over the generated samples, with its interval.

        The keys are NAME, NAME_low and NAME_high. The record is empty if there are no custom metrics.
        """
        metrics = CustomMetric.from_references(self._config.metrics or ())
        classes: Sequence[str] = ()
        if metrics and self._real_source is not None and self._real_source.has_classes:
            classes = self._dataset.info.classes
        class_indices = {name: index for index, name in enumerate(classes)}

        scores: Record = {}
        for metric in metrics:
            batch_values = [
                metric(self._data.to_source_layout(samples), _get_conditions(batch, class_indices), classes)
                for samples, batch in iter_batches(self._fake_source)
            ]
            values = torch.cat(batch_values).numpy()
            scores |= MetricValue(float(values.mean()), compute_mean_interval(values)).to_columns(metric.name)
        return scores

    def _score_space(self, space: FeatureSpace, statistics_file: str | None, is_first_space: bool) -> Record:
        """Extract the features of both sets in `space`, and return the scores of `_compute_scores`.

        This trains or fits a condition evaluator if the space or `score.judge` requires one.

        Args:
            space: The feature space.
            statistics_file: The real mean and covariance for FID, or None to fit them to the real samples.
            is_first_space: Whether `space` is the first of `score.features`, the only one that gets a linear probe.
        """
        source = self._real_source
        is_pretrained = isinstance(space, PretrainedFeatures)
        needs_evaluator = isinstance(space, EvaluatorFeatures) or (
            self._config.judge == LINEAR_PROBE and is_first_space
        )
        subset_count = self._config.real_count if source is not None and is_pretrained else None
        needs_dataset = needs_evaluator or subset_count or isinstance(space, StandardisedFeatures)
        data = self._dataset.info if needs_dataset else self._data
        weights_digest = space.validate_and_hash(data)

        evaluator = None
        if needs_evaluator:
            assert source is not None
            evaluator = prepare_evaluator(
                self._config, self._dataset, source.config.flips, space, weights_digest, self._device
            )
        extractor = build_resizing_extractor(space, evaluator, data, self._device, self._resize_method)

        real = None
        if subset_count:
            real = self._extract_real_subset(subset_count, space, weights_digest)
        elif source is not None:
            real = self._extract_set(source, extractor, space)
        if statistics_file:
            reference = load_reference_gaussian(statistics_file, self._device)
        else:
            assert real is not None
            reference = Gaussian.fit([real.features])

        fake = self._extract_set(self._fake_source, extractor, space)
        resized_features = fake.features
        if statistics_file and is_pretrained and data.shape != self._data.shape:
            # A file's statistics need not be of the data's size, so FID takes the samples at their original size.
            extractor = build_resizing_extractor(space, evaluator, self._data, self._device, self._resize_method)
            fake = self._extract_set(self._fake_source, extractor, space)
        with report_stage("computing the metrics"):
            return self._compute_scores(reference, real, fake, resized_features, evaluator)

    def _extract_set(self, source: Source, extractor: Extractor, space: FeatureSpace) -> _ExtractedSet:
        """Apply `extractor` to every sample of `source`, and raise an InputError if there are fewer than two."""
        feature_batches = []
        logit_batches = []
        labels = []
        description = "real features" if source is self._real_source else "generated features"
        for samples, batch in track_progress(iter_batches(source), description, get_count=lambda item: len(item[1])):
            features, logits = extract_features(extractor, samples, space.cpu_batch_size, self._device)
            feature_batches.append(features)
            if logits is not None:
                logit_batches.append(logits)
            labels += [sample.label for sample in batch]
        if len(labels) < 2:
            raise InputError(f"{source.path} has {len(labels)} sample, and each set needs at least two samples.")
        all_logits = torch.cat(logit_batches) if logit_batches else None
        return _ExtractedSet(torch.cat(feature_batches).to(self._device), all_logits, labels)

    def _extract_real_subset(self, count: int, space: FeatureSpace, weights_digest: str) -> _ExtractedSet:
        """Return the features and class names, without logits, of `count` real training samples, stratified by class.

        The features are cached on disk under `weights_digest`, the digest of the weights of `space`.
        """
        dataset = self._dataset
        indices = dataset.train.select_stratified(count)
        feature_batches = [
            extract_cached_features(space, weights_digest, dataset.info, batch, self._device)[0]
            for batch in track_progress(dataset.train.iter_batches(indices), "real features", len(indices), len)
        ]
        class_names = np.array(dataset.info.classes or [""])
        labels = class_names[dataset.train.labels[indices]].tolist()
        return _ExtractedSet(torch.cat(feature_batches).to(self._device), None, labels)

    def _compute_scores(
        self,
        reference: Gaussian,
        real: _ExtractedSet | None,
        fake: _ExtractedSet,
        resized_features: Tensor,
        evaluator: MeasuredEvaluator | None,
    ) -> Record:
        """Compute the registered metrics of the generated set.

        "accuracy" requires an `evaluator` whose classes include every generated label. "judge_accuracy" is the
        evaluator's accuracy on held-out real samples.

        Args:
            reference: The Gaussian of the real features, for FID.
            real: The real set, or None if there are only statistics.
            fake: The generated set.
            resized_features: The features of the generated samples at the size of the real ones, (N, D).
            evaluator: The classifier that measures the accuracy, if any.

        Returns:
            The scores by name, the sample counts ("real", "count") and the feature count ("dimensions").
        """
        paired_sets = None
        if real:
            paired_sets = PairedSets(
                real=FeatureSet.from_features(real.features, self._config.neighbours),
                generated_features=resized_features,
                strata=_encode_labels(real.labels, fake.labels),
                neighbour_count=self._config.neighbours,
            )

        is_correct = None
        if evaluator and set(fake.labels) <= set(evaluator.classes):
            model = evaluator.model
            logits = model.predict_from_features(resized_features) if model.takes_features else fake.logits
            assert logits is not None
            is_correct = torch.from_numpy(np.array(evaluator.classes)[logits.argmax(1)] == np.array(fake.labels))

        sample_count, feature_count = fake.features.shape
        inputs = MetricInputs(
            features=fake.features,
            reference=reference,
            # The class counts of these samples are not known to have been fixed, so they form one stratum.
            strata=torch.zeros(sample_count, dtype=torch.long),
            paired_sets=paired_sets,
            logits=fake.logits,
            is_correct=is_correct,
            extrapolate=self._config.extrapolate,
            needs_shuffling=True,
        )
        scores: Record = {"real": len(real.labels) if real else 0, "count": sample_count, "dimensions": feature_count}
        scores |= compute_metrics(inputs, list_metrics(first=("fid", "fid_infinity"), last=("accuracy",)))
        if evaluator:
            scores["judge_accuracy"] = evaluator.accuracy
        return scores


def _apply_default_features(config: ScoreConfig, data: DataInfo, is_labelled: bool) -> ScoreConfig:
    """Return `config` with a default feature space if `score.features` is not set.

    If `score.judge` is a linear probe, or the real samples are photographs with classes (`is_labelled`), this is
    DINOv2, and `score.judge` and `score.real_count` get the defaults of `apply_photograph_defaults`. Other images get
    "classifier" if `is_labelled`, and otherwise "inception". Tables get "standardised", and other arrays "raw".
    """
    if config.features:
        return config
    if config.judge == LINEAR_PROBE or (is_labelled and is_photographic(data)):
        return apply_photograph_defaults(config, 0, has_evaluator=True)
    if data.is_images:
        space_name = "classifier" if is_labelled else "inception"
    else:
        space_name = "standardised" if data.columns else "raw"
    return config.model_copy(update={"features": (FEATURES.build(space_name),)})


def _get_conditions(batch: list[Sample], class_indices: dict[str, int]) -> Conditions:
    """Return the vectors, prompts or class indices of `batch`. An unknown class has the index -1."""
    conditions = [sample.caption or class_indices.get(sample.label, -1) for sample in batch]
    if isinstance(conditions[0], str):
        return [str(condition) for condition in conditions]
    return torch.tensor(conditions)


def _encode_labels(real_labels: list[str], fake_labels: list[str]) -> tuple[Tensor, Tensor]:
    """Return `real_labels` and `fake_labels` as integer tensors, in which equal labels have the same integer."""
    _, indices = np.unique(real_labels + fake_labels, return_inverse=True)
    codes = torch.from_numpy(indices)
    return codes[: len(real_labels)], codes[len(real_labels) :]


def _list_notes(source: Source) -> list[str]:
    """Return the notes on how `source` was read, followed by a note for each part of it that was skipped."""
    skipped_notes = [f"Not part of the data: {note}" for note in source.skipped]
    return [*source.notes, *skipped_notes]


def print_scores(results: dict[str, Record]) -> None:
    """Print the `results` of `score_samples`: the notes on both sets, then each space's scores and warnings."""
    first_result = next(iter(results.values()))
    for title, key in (("The real samples", "real_notes"), ("The samples to score", "fake_notes")):
        if first_result[key]:
            print_message(f"{title}:{format_indented_list(first_result[key])}")

    for space_label, scores in results.items():
        if "statistics" in scores:
            reference = f"the statistics in {scores['statistics']}"
        else:
            reference = f"{scores['real']:,} real ones"
        print_message(f"In {space_label} features: {scores['count']:,} samples against {reference}")
        for name in scores:
            if name not in _METADATA_KEYS and not name.endswith(("_low", "_high", "_notes")):
                print_message(f"  {_format_score(scores, name, space_label)}")
        for warning in _iter_warnings(scores):
            print_message(f"  {warning}")


def _format_score(scores: Record, name: str, space_label: str) -> str:
    """Format the score `name` as one line, with its 95% interval if it has one. `space_label` names FID and KID."""
    label = format_score_name(name, space_label) if name in ("fid", "kid") else name
    line = f"{label:16}{scores[name]:.5g}"
    low = scores.get(f"{name}_low", np.nan)
    if np.isnan(low):
        return line
    return f"{line}  (95%: {low:.4g} to {scores[f'{name}_high']:.4g})"


def _iter_warnings(scores: Record) -> Iterator[str]:
    """Yield a warning for each limitation of one feature space's `scores`, such as few samples or a weak evaluator."""
    min_count = MIN_SAMPLES_PER_FEATURE * scores["dimensions"]
    if scores["count"] < min_count:
        yield f"The count is too small for {scores['dimensions']} features: the distance is biased, with no interval."
    if not scores["real"]:
        yield STATISTICS_ONLY_NOTE
    if "statistics" not in scores and scores["real"] < max(min_count, scores["count"] / 2):
        yield "The real samples are few. That biases the distance upwards, and its interval leaves their noise out."
    if scores.get("judge_accuracy", 1) < WEAK_EVALUATOR_ACCURACY:
        yield "The judge is weak, so these scores say little. Raise score.judge_steps, or give your own as score.judge."
    if "judge_accuracy" in scores and "accuracy" not in scores:
        yield "There is no accuracy, since the samples' directories or y do not name the real classes."
