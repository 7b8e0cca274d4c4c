"""The classifier that evaluates samples, and the noise-aware classifier that guides them. They share no weights."""

import math

import torch
from torch import Tensor, nn

from cfg_core.flow.schedules import Schedule, reshape_per_sample
from cfg_core.models.networks.layers import Conditioning, init_to_zero, modulate
from cfg_core.models.networks.preconditioning import FittedGaussian

_FEATURE_SIZE = 64
_TIME_EMBEDDING_SIZE = 64
_HIDDEN_SIZE = 128
_INITIAL_CHANNELS = 16
_MAX_CHANNELS = 128
_MAX_FINAL_RESOLUTION = 4


def _build_encoder(shape: tuple[int, ...], activation: type[nn.Module]) -> nn.Sequential:
    """Build a network from (N, *shape) to (N, `_HIDDEN_SIZE`): an MLP for vectors, and a CNN for series and images."""
    if len(shape) == 1:
        return nn.Sequential(nn.Linear(shape[0], _HIDDEN_SIZE), activation(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE))

    resolution = shape[1:]
    is_series = len(resolution) == 1
    conv_class = nn.Conv1d if is_series else nn.Conv2d
    kernel_size = 5 if is_series else 3
    padding = kernel_size // 2

    channels = _INITIAL_CHANNELS
    layers = [conv_class(shape[0], channels, kernel_size, padding=padding), activation()]
    while max(resolution) > _MAX_FINAL_RESOLUTION:
        out_channels = min(2 * channels, _MAX_CHANNELS)
        layers += [conv_class(channels, out_channels, kernel_size, stride=2, padding=padding), activation()]
        channels = out_channels
        resolution = tuple(math.ceil(size / 2) for size in resolution)

    encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(resolution), _HIDDEN_SIZE))
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class EvaluatorNetwork(nn.Module):
    """A small classifier of clean samples, which provides the features and predictions that score a model.

    Args:
        shape: The shape of one sample: (D,), (C, L) or (C, H, W).
        output_size: The number of classes, or the size of a vector condition to regress.
    """

    def __init__(self, shape: tuple[int, ...], output_size: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _build_encoder(shape, nn.ReLU), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _FEATURE_SIZE), nn.ReLU()
        )
        self.head = nn.Linear(_FEATURE_SIZE, output_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, (N, 64), and the logits or regression outputs, (N, output_size), of `x`, (N, *shape)."""
        features = self.features(x)
        return features, self.head(features)


class GuidingClassifier(nn.Module):
    """The noise-aware classifier of classifier guidance.

        log p_t(y|x) = log_softmax(log prior(y) + α / √(α² + β²) · f(x, t))

    f is the network. Its factor makes the gradient with respect to x vanish in proportion to α, as the exact gradient
    does, so that a_t ∇ log p_t(y|x) stays finite at t = 0.

    Args:
        shape: The shape of one sample: (D,), (C, L) or (C, H, W).
        class_counts: The number of training samples of each class, which defines the prior.
        schedule: The noise schedule that the inputs follow.
    """

    log_prior: Tensor

    def __init__(self, shape: tuple[int, ...], class_counts: tuple[int, ...], schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule
        self.gaussian = FittedGaussian(shape)
        self.register_buffer("log_prior", torch.tensor(class_counts).log())
        self.encoder = _build_encoder(shape, nn.SiLU)
        self.time = Conditioning(class_count=0, output_size=_TIME_EMBEDDING_SIZE)
        self.modulation = init_to_zero(nn.Linear(_TIME_EMBEDDING_SIZE, 2 * _HIDDEN_SIZE))
        self.head = nn.Sequential(
            nn.SiLU(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE), nn.SiLU(), nn.Linear(_HIDDEN_SIZE, len(class_counts))
        )

    def log_posterior(self, x: Tensor, t: Tensor) -> Tensor:
        """Return log p_t(y|x), (N, classes), for noisy samples `x`, (N, *shape), at times `t`, (N,)."""
        x = x.float()
        t = t.float()
        coefficients = self.schedule.at(reshape_per_sample(t, x))
        standardized_x, _ = self.gaussian.standardise(x, coefficients)

        time_embedding = self.time(t, torch.zeros_like(t, dtype=torch.long))
        logits = self.head(modulate(self.encoder(standardized_x), self.modulation(time_embedding), dim=1))

        signal_fraction = (coefficients.alpha / torch.hypot(coefficients.alpha, coefficients.beta)).reshape(-1, 1)
        return (self.log_prior + signal_fraction * logits).log_softmax(1)
