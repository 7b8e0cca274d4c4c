"""The condition evaluator (`score.judge`), which predicts a sample's class or vector condition.

Its outputs are logits, or estimates of the conditions in standard deviations from their mean. Studies and
`cfg-core score` use the same evaluator.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.errors import InputError
from cfg_core.evaluation.config import LINEAR_PROBE, ScoreConfig
from cfg_core.evaluation.evaluators.linear_probe import LinearProbe
from cfg_core.evaluation.features import EvaluatorFeatures, FeatureSpace, PretrainedFeatures
from cfg_core.flow.determinism import validate_determinism
from cfg_core.models.factories import compute_callable_digest, load_callable
from cfg_core.models.fingerprint import use_deterministic_mode
from cfg_core.models.specs import EvaluatorSpec
from cfg_core.storage.store import Store
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.hashing import compute_hash

_CONFIG_KEY = "score.judge"
_FINGERPRINT_SAMPLE_COUNT = 256

# A custom evaluator returns its outputs, or its features and its outputs.
_CustomNetwork = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]


def compute_condition_errors(estimates: Tensor, conditions: Tensor, data: DataInfo) -> Tensor:
    """Compute each sample's mean absolute error (N,), in standard deviations of the conditions.

    Args:
        estimates: The evaluator's outputs (N, K), which are standardised.
        conditions: The requested conditions (N, K), in their original units.
        data: The description of the real data.
    """
    return (estimates - _standardise_conditions(conditions, data)).abs().mean(1)


def _standardise_conditions(conditions: Tensor, data: DataInfo) -> Tensor:
    """Convert `conditions` (N, K) from their original units to standard deviations from the data's mean."""
    return (conditions - conditions.new_tensor(data.condition_centre)) / conditions.new_tensor(data.condition_spread)


def call_custom_network(network: _CustomNetwork, data: DataInfo, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Call a custom evaluator on decoded `samples`, and return its features (N, D) and outputs (N, K).

    The outputs are class logits, or estimated conditions, which this function standardises. If `network` returns a
    single tensor, that is also used as the features. Images are passed through `data.encode` first; other samples keep
    their original units and layout.

    Raises:
        InputError: If the outputs do not have one column for each class or condition.
    """
    result = network(data.encode(samples) if data.is_images else data.to_source_layout(samples))
    features, outputs = (result, result) if isinstance(result, Tensor) else result

    output_count = len(data.classes or data.condition_names)
    if outputs.shape != (len(samples), output_count):
        target_noun = "classes" if data.classes else "condition(s)"
        output_noun = "logits" if data.classes else "estimates"
        raise InputError(
            f"{_CONFIG_KEY}: {len(samples)} samples of {output_count} {target_noun} gave {tuple(outputs.shape)} "
            f"{output_noun}. Return the shape {(len(samples), output_count)}."
        )
    return features.flatten(1), outputs if data.classes else _standardise_conditions(outputs, data)


class CustomEvaluatorSpec(BaseConfig):
    """The spec of a custom evaluator.

    Attributes:
        code: The function that builds its network.
        weights: A fingerprint of that network.
    """

    code: UserCode
    weights: str

    @property
    def key(self) -> str:
        """A digest of the code and the network."""
        return compute_hash(self.code.key, self.weights)

    @classmethod
    def from_reference(cls, reference: str, dataset: Dataset) -> Self:
        """Load the evaluator that `reference` names, and validate it on held-out samples of `dataset`.

        Raises:
            InputError: If it cannot be loaded, or its outputs have the wrong shape, are not finite or are random.
        """
        code = UserCode.from_reference(reference, _CONFIG_KEY)
        data = dataset.info
        with wrap_user_errors(_CONFIG_KEY), torch.no_grad():
            network = load_callable(code, data, torch.device("cpu"))
            features, outputs = call_custom_network(network, data, dataset.held_out[:2])
            if not features.isfinite().all() or outputs.isnan().any():
                raise InputError(
                    f"{_CONFIG_KEY}: it gave NaN or infinity for real samples. {reference} must return finite values."
                )

            def compute_test_outputs() -> Tensor:
                """Return the features and outputs of the first held-out samples, for the fingerprint."""
                return torch.cat(call_custom_network(network, data, dataset.held_out[:_FINGERPRINT_SAMPLE_COUNT]), 1)

            def compute_noise_features(noise: Tensor) -> Tensor:
                """Decode `noise` as samples and return their features (N, D), for the determinism check."""
                return call_custom_network(network, data, data.decode(noise))[0]

            weights = compute_callable_digest(network, code, data, compute_test_outputs)
            # This must follow the fingerprint, since batch norm in training mode changes its buffers.
            validate_determinism(compute_noise_features, data.shape, _CONFIG_KEY)
            return cls(code=code, weights=weights)


AnyEvaluatorSpec = EvaluatorSpec | CustomEvaluatorSpec | LinearProbe


def build_evaluator_spec(
    config: ScoreConfig, dataset: Dataset, flips: bool, first_space: FeatureSpace, weights_digest: str
) -> AnyEvaluatorSpec | None:
    """Build the spec of the evaluator that `config.judge` selects.

    Args:
        config: The `score` section.
        dataset: The real data.
        flips: Whether training mirrors images.
        first_space: The first feature space, which a linear probe reads.
        weights_digest: The digest of that space's weights.

    Returns:
        The spec, or None if the data has neither classes nor vector conditions.

    Raises:
        InputError: If `config` needs labels that the data lacks, or the feature spaces do not allow a linear probe.
    """
    if not (dataset.info.classes or dataset.info.condition_names):
        if config.judge or config.min_accuracy:
            raise InputError(
                "score: a judge and min_accuracy need labels, and this data has none. "
                "Remove score.judge and score.min_accuracy."
            )
        return None

    if config.judge == LINEAR_PROBE:
        uses_evaluator_features = any(isinstance(space, EvaluatorFeatures) for space in config.features or ())
        if uses_evaluator_features or not isinstance(first_space, PretrainedFeatures):
            raise InputError(
                f"{_CONFIG_KEY}: a probe needs dinov2 or inception first in score.features, and provides no classifier "
                "features. Change score.features, or set score.judge=null for the small judge."
            )
        return LinearProbe(data=dataset.info, space=first_space, weights=weights_digest)
    if config.judge:
        return CustomEvaluatorSpec.from_reference(config.judge, dataset)
    return EvaluatorSpec(data=dataset.info, flips=flips, steps=config.judge_steps)


def train_evaluator(spec: EvaluatorSpec, dataset: Dataset, store: Store, device: torch.device) -> None:
    """Train the built-in evaluator `spec` on `dataset` and on `device`, and write its checkpoint to `store`.

    Training uses float32, and one CPU thread or deterministic cuDNN kernels. The same data therefore gets the same
    evaluator on the same hardware, and scores are comparable.
    """
    cudnn = torch.backends.cudnn
    with use_deterministic_mode(), ExitStack() as stack:
        for name, value in {"benchmark": False, "deterministic": True}.items():
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)

        trainer = Trainer(spec, dataset, Worker(device))
        trainer.run_remaining_steps()
        trainer.save_results(store)
