"""Defaults for the config values that depend on the data set."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from cfg_core.config.schema import StudyConfig, TrainConfig, WeightSearch
from cfg_core.data.dataset import DataInfo
from cfg_core.data.statistics import has_statistics
from cfg_core.errors import InputError
from cfg_core.evaluation.config import LINEAR_PROBE, ScoreConfig
from cfg_core.evaluation.evaluators.linear_probe import PROBE_TRAIN_COUNT
from cfg_core.evaluation.features import EvaluatorFeatures, PretrainedFeatures
from cfg_core.models.config import ModelConfig
from cfg_core.registry import NETS
from cfg_core.storage.stored_config import StoredConfig, StoredSampleConfig, StoredScoreConfig
from cfg_core.utils.base_config import BaseConfig

_MAX_MLP_PIXEL_COUNT = 16 * 16
_DATA_KIND_BY_NDIM = {1: "vectors", 2: "series", 3: "images"}

_EPOCH_COUNT = 200
_MIN_STEP_COUNT = 300
_MAX_STEP_COUNT = 3000
_SMALL_DATASET_SIZE = 2000
_LEARNING_RATE_BY_NET = {"mlp": 3e-3, "unet": 2e-3}
_DEFAULT_LEARNING_RATE = 1e-3
_MUON_LEARNING_RATE_FACTOR = 5  # Relative to AdamW.

_MIN_PHOTOGRAPH_SIDE_PIXELS = 24
_SMALL_DINO = {"name": "dinov2", "weights": "facebook/dinov2-small"}
_DEFAULT_SAMPLE_COUNT = 1000
# A confidence interval needs 4 samples for each feature. The evaluator has 64 features, and DINOv2-small has 384.
_MIN_SAMPLE_COUNT = 4 * 64
_MIN_PHOTOGRAPH_SAMPLE_COUNT = 4 * 384
_MAX_STANDARDISED_VALUE_COUNT = _DEFAULT_SAMPLE_COUNT // 4

# Stored studies that did not set `sample.w` may have been sampled on this grid.
_LEGACY_DEFAULT_WEIGHTS = (0.0, 1.0, 1.25, 1.5, 1.75, 2.0, 3.0, 5.0)

_Config = TypeVar("_Config", bound=BaseConfig)


def _fill_missing(config: _Config, **defaults: Any) -> _Config:
    """Return a validated copy of `config` in which each field that is None has its value from `defaults`."""
    missing = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return config.from_mapping(dict(config) | missing)


def _select_default_net(shape: tuple[int, ...]) -> str:
    """Return the default `model.net` for `shape`: "series" if 2-D, "unet" above 16×16 pixels, or else "mlp"."""
    if len(shape) == 2:
        return "series"
    return "unet" if math.prod(shape[1:]) > _MAX_MLP_PIXEL_COUNT else "mlp"


def apply_model_defaults(model: ModelConfig, shape: tuple[int, ...]) -> ModelConfig:
    """Return `model` with defaults for `net`, `predicts` and, for a built-in network, `width` and `depth`.

    Args:
        model: The config's `model` section.
        shape: The shape of one network input, which is a sample or its latents, such as (C, H, W).

    Raises:
        InputError: If the built-in network `model.net` does not accept inputs of this shape.
    """
    net = model.net or _select_default_net(shape)
    if net not in NETS:
        return _fill_missing(model, net=net, predicts="velocity")

    network_class = NETS[net]
    if network_class.sample_ndim not in (None, len(shape)):
        raise InputError(
            f"model.net: {net} needs {_DATA_KIND_BY_NDIM[network_class.sample_ndim]}, but the data consists of "
            f"{_DATA_KIND_BY_NDIM[len(shape)]}. Set model.net=mlp."
        )
    return _fill_missing(
        model, net=net, predicts="velocity", width=network_class.default_width, depth=network_class.default_depth
    )


def apply_train_defaults(train: TrainConfig, model: ModelConfig, data: DataInfo) -> TrainConfig:
    """Return `train` with defaults for `batch_size`, `steps` and `lr`, based on `model.net` and the size of `data`."""
    sample_count = sum(data.counts)
    if model.net == "mlp":
        batch_size = 128
    elif sample_count < _SMALL_DATASET_SIZE:
        batch_size = 32
    else:
        batch_size = 64

    step_count = int(round(_EPOCH_COUNT * sample_count / batch_size, -2))
    step_count = min(max(step_count, _MIN_STEP_COUNT), _MAX_STEP_COUNT)

    learning_rate = _LEARNING_RATE_BY_NET.get(model.net or "", _DEFAULT_LEARNING_RATE)
    if train.optimiser == "muon":
        learning_rate *= _MUON_LEARNING_RATE_FACTOR
    return _fill_missing(train, batch_size=batch_size, steps=step_count, lr=learning_rate)


def is_photographic(data: DataInfo) -> bool:
    """Return True if `data` consists of RGB images of at least 24×24 pixels, which are treated as photographs."""
    return data.is_images and data.shape[0] == 3 and min(data.shape[1:]) >= _MIN_PHOTOGRAPH_SIDE_PIXELS


def apply_photograph_defaults(score: ScoreConfig, sample_count: int, has_evaluator: bool) -> ScoreConfig:
    """Return `score` with DINOv2 features and a linear probe as the defaults for `features` and `judge`.

    The small evaluator that a study trains misclassifies photographs, and its features overrate generated ones. A
    pretrained network has neither problem. If `features` is unset, `real_count` also defaults to the larger of
    `PROBE_TRAIN_COUNT` and `sample_count`. The linear probe is the default only if `has_evaluator` is True, the first
    feature space is pretrained, and no feature space uses the evaluator's features.

    Args:
        score: The config's `score` section.
        sample_count: The number of generated samples for each cell, or 0 if it is not set.
        has_evaluator: Whether the data has classes or vector conditions that an evaluator can predict.
    """
    if score.features is None:
        score = _fill_missing(score, features=_SMALL_DINO, real_count=max(PROBE_TRAIN_COUNT, sample_count))

    feature_spaces = score.features or ()
    is_pretrained = isinstance(feature_spaces[0], PretrainedFeatures)
    uses_evaluator_features = any(isinstance(space, EvaluatorFeatures) for space in feature_spaces)
    if has_evaluator and is_pretrained and not uses_evaluator_features:
        return _fill_missing(score, judge=LINEAR_PROBE)
    return score


def _apply_score_defaults(config: StudyConfig, data: DataInfo, stored_score: StoredScoreConfig | None) -> ScoreConfig:
    """Return `config.score` with defaults for `features` and, for photographs, `judge` and `real_count`.

    `features` defaults to the first that applies: "inception" with reference statistics; DINOv2 for photographs and for
    images that have no classes or set a linear probe as `judge`; "classifier" for other images, and for large series or
    arrays with classes or vector conditions; "raw" for vectors without named columns; and otherwise "standardised".

    Photographs, and images with a linear probe, go through `apply_photograph_defaults`. `stored_score` is the `score`
    section of the latest run on this data, or None. If it has neither a linear probe nor a `real_count`, photographs
    are treated like other images, so that the run's stored cells remain valid.
    """
    score = config.score
    has_evaluator = bool(data.classes or data.condition_names)
    if score.reference or has_statistics(config.data.source):
        score = _fill_missing(score, features="inception")

    lacks_photograph_defaults = (
        stored_score is not None and stored_score.judge != LINEAR_PROBE and not stored_score.real_count
    )
    requests_linear_probe = data.is_images and score.judge == LINEAR_PROBE
    if (is_photographic(data) and not lacks_photograph_defaults) or requests_linear_probe:
        return apply_photograph_defaults(score, config.sample.count or 0, has_evaluator)

    if data.is_images:
        return _fill_missing(score, features="classifier" if data.classes else _SMALL_DINO)
    if len(data.shape) == 1:
        return _fill_missing(score, features="standardised" if data.columns else "raw")
    is_large = math.prod(data.shape) > _MAX_STANDARDISED_VALUE_COUNT
    return _fill_missing(score, features="classifier" if is_large and has_evaluator else "standardised")


def _compute_default_sample_count(data: DataInfo, class_count: int, min_count: int) -> int:
    """Return the default `sample.count`: the training set's size, capped at `_DEFAULT_SAMPLE_COUNT`.

    It is then raised to at least `min_count`, and rounded up to a multiple of `class_count`. Data that has only
    statistics counts as `_DEFAULT_SAMPLE_COUNT` samples.
    """
    data_size = sum(data.counts) or _DEFAULT_SAMPLE_COUNT
    sample_count = max(min(data_size, _DEFAULT_SAMPLE_COUNT), min_count)
    return math.ceil(sample_count / class_count) * class_count


def _resolve_weights(config: StudyConfig, stored_sample: StoredSampleConfig | None) -> tuple[float, ...] | WeightSearch:
    """Return `sample.w`, or `_LEGACY_DEFAULT_WEIGHTS` if the user omitted it and the latest run used those weights.

    `stored_sample` is that run's `sample` section, or None. Using its weights again reuses its stored cells.
    """
    has_legacy_grid = stored_sample is not None and stored_sample.w == list(_LEGACY_DEFAULT_WEIGHTS)
    if has_legacy_grid and "w" not in config.sample.model_fields_set:
        return _LEGACY_DEFAULT_WEIGHTS
    return config.sample.w


def apply_defaults(
    config: StudyConfig, data: DataInfo, class_count: int, shape: tuple[int, ...], runs: Sequence[StoredConfig]
) -> StudyConfig:
    """Return `config` with all data-dependent defaults.

    The `model` and `train` sections are returned unchanged for an external model, and if `model.net` or
    `train.batch_size` is swept. `SweepSpace` then applies their defaults for each trial.

    Args:
        config: The config as it was loaded.
        data: The description of the data set.
        class_count: The number of classes. The default `sample.count` is a multiple of it.
        shape: The shape of one network input, which is a sample or its latents.
        runs: The configs of the output directory's earlier runs on this data, latest first.

    Raises:
        InputError: If the built-in network `model.net` does not accept inputs of this shape.
    """
    latest_run = runs[0] if runs else None
    score = _apply_score_defaults(config, data, latest_run.score if latest_run else None)

    has_photograph_features = score.real_count != config.score.real_count
    min_count = _MIN_PHOTOGRAPH_SAMPLE_COUNT if has_photograph_features else _MIN_SAMPLE_COUNT
    sample_count = config.sample.count or _compute_default_sample_count(data, class_count, min_count)
    weights = _resolve_weights(config, latest_run.sample if latest_run else None)
    sample = config.sample.model_copy(update={"count": sample_count, "w": weights})

    sections: dict[str, BaseConfig] = {"score": score, "sample": sample}
    if not config.model.is_external and "net" not in config.sweep.model and "batch_size" not in config.sweep.train:
        model = apply_model_defaults(config.model, shape)
        sections["model"] = model
        sections["train"] = apply_train_defaults(config.train, model, data)
    return config.model_copy(update=sections)
