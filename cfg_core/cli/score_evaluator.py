"""The condition evaluator of the `score` command, which is the one that a study of the real samples would have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfg_core.data.config import ResizeMethod
from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.data.resizing import conform_images
from cfg_core.evaluation.config import ScoreConfig
from cfg_core.evaluation.evaluators.condition_evaluator import build_evaluator_spec
from cfg_core.evaluation.evaluators.loaded import ConditionEvaluator, load_evaluator, prepare_evaluator_weights
from cfg_core.evaluation.features import Extractor, FeatureSpace
from cfg_core.storage.store import Store
from cfg_core.utils.cache import create_scratch_directory


@dataclass
class MeasuredEvaluator:
    """A condition evaluator with its accuracy.

    Attributes:
        model: The loaded evaluator.
        classes: The class names, in the order of its logits.
        accuracy: Its accuracy on held-out real samples.
    """

    model: ConditionEvaluator[Any]
    classes: Sequence[str]
    accuracy: float


def prepare_evaluator(
    config: ScoreConfig, dataset: Dataset, flips: bool, space: FeatureSpace, weights_digest: str, device: torch.device
) -> MeasuredEvaluator:
    """Train, fit or load the evaluator that `config` selects, and measure its accuracy.

    Args:
        config: The `score` section.
        dataset: The real samples, which must have classes.
        flips: Whether training mirrors images.
        space: The feature space of a linear probe.
        weights_digest: The digest of that space's weights.
        device: The device to run the evaluator on.
    """
    spec = build_evaluator_spec(config, dataset, flips, space, weights_digest)
    assert spec is not None
    with create_scratch_directory() as directory:
        store = Store(str(directory))
        prepare_evaluator_weights(spec, dataset, store, device)
        model = load_evaluator(spec, dataset, store, device)
    return MeasuredEvaluator(model, dataset.info.classes, model.measure_held_out()["accuracy"])


def build_resizing_extractor(
    space: FeatureSpace,
    evaluator: MeasuredEvaluator | None,
    data: DataInfo,
    device: torch.device,
    resize_method: ResizeMethod,
) -> Extractor:
    """Build an extractor of features and logits in `space`, which first resizes images to `data.shape`.

    If `space` has no network of its own, the features are those of `evaluator`, which is then required.
    """
    extractor = space.build_extractor(data, device)
    if extractor is None:
        assert evaluator is not None
        extractor = evaluator.model.predict_from_samples

    def resize_and_extract(samples: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features and the logits, if any, of `samples`, after resizing images to `data.shape`."""
        if data.is_images and samples.shape[1:] != data.shape:
            channels, height, width = data.shape
            resized = conform_images(samples.cpu().numpy(), (channels, height, width), resize_method)
            samples = torch.from_numpy(resized).to(device)
        return extractor(samples)

    return resize_and_extract
