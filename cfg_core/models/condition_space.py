"""The conversion of several conditions, or of an image condition, to the inputs of a network."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_core.data.dataset import ConditionInfo
from cfg_core.flow.conditions import BoundFlow
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.models.conditions import get_input_shape, unpack_tensors
from cfg_core.models.networks.preconditioning import FittedGaussian

_FEATURE_SIZE = 64
_ENCODED_IMAGE_SIDE = 32  # Three convolutions of stride 2 reduce it to 4.
_IMAGE_ENCODER_WIDTH = 32


class _Encoder(nn.Module):
    """Maps the values of one condition to features of about unit variance.

    Attributes:
        output_shape: The shape of one sample's features: (F,), or (C, H, W) for additional input channels.
    """

    output_shape: tuple[int, ...]

    def fit(self, values: Tensor) -> None:
        """Fit any statistics to the training `values`, (N, ...)."""


class _ClassEncoder(_Encoder):
    """A learned embedding of class indices."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.table = nn.Embedding(class_count, _FEATURE_SIZE)
        self.output_shape = (_FEATURE_SIZE,)

    def forward(self, labels: Tensor) -> Tensor:
        """Map class indices, (N,), to (N, F)."""
        return self.table(labels.long())


class _StandardisingEncoder(_Encoder):
    """Standardises a vector or a caption's embedding, or resizes an image to `shape` and standardises each pixel.

    An image that is larger than `shape`, as it is beside latents, moves blocks of `block_size`² pixels to channels.
    """

    def __init__(self, shape: tuple[int, ...], block_size: int = 1) -> None:
        super().__init__()
        self.gaussian = FittedGaussian(shape)
        self.output_shape = shape
        self._block_size = block_size

    def _resize(self, values: Tensor) -> Tensor:
        """Convert images, (N, c, h, w), to (N, *output_shape). Vectors are returned unchanged."""
        if values.ndim == 2:
            return values
        size = [side * self._block_size for side in self.output_shape[1:]]
        return functional.pixel_unshuffle(functional.interpolate(values, size, mode="bilinear"), self._block_size)

    def fit(self, values: Tensor) -> None:
        """Fit the mean and the standard deviation of each feature to the training `values`, (N, ...)."""
        self.gaussian.fit(self._resize(values))

    def forward(self, values: Tensor) -> Tensor:
        """Map `values`, (N, ...), to (N, *output_shape)."""
        return (self._resize(values) - self.gaussian.mean) / self.gaussian.deviation


class _ConvolutionalEncoder(_Encoder):
    """A small convolutional network that embeds an image, for samples that are vectors or series."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        width = _IMAGE_ENCODER_WIDTH
        self.layers = nn.Sequential()
        for in_channels in (channel_count, width, width):
            self.layers.extend([nn.Conv2d(in_channels, width, 3, stride=2, padding=1), nn.SiLU()])
        flat_size = width * (_ENCODED_IMAGE_SIDE // 8) ** 2
        self.layers.extend([nn.Flatten(), nn.Linear(flat_size, _FEATURE_SIZE), nn.LayerNorm(_FEATURE_SIZE)])
        self.output_shape = (_FEATURE_SIZE,)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, (N, c, h, w), to (N, F)."""
        return self.layers(functional.adaptive_avg_pool2d(images, _ENCODED_IMAGE_SIDE))


def _build_encoder(condition: ConditionInfo, sample_shape: tuple[int, ...]) -> _Encoder:
    """Build the encoder of `condition` for a network whose samples or latents have `sample_shape`."""
    shape = get_input_shape(condition)
    if condition.kind == "class":
        return _ClassEncoder(len(condition.data.classes))
    if condition.kind != "image":
        return _StandardisingEncoder(shape)
    if len(sample_shape) != 3:
        return _ConvolutionalEncoder(shape[0])

    block_size = math.ceil(max(shape[1] / sample_shape[1], shape[2] / sample_shape[2]))
    return _StandardisingEncoder((shape[0] * block_size**2, *sample_shape[1:]), block_size)


class ConditionSpace(nn.Module):
    """The counterpart of `PromptSpace` for the conditions of `data.conditions`.

    Beside image samples or their latents, an image condition becomes additional input channels. Every other condition
    becomes a part of the network's condition embedding. A dropped condition is all zeros, and sets an indicator in the
    embedding and, for additional channels, an indicator channel. The network's weights on them are its learned null.

    Args:
        conditions: The K conditions, in order.
        sample_shape: The shape of one sample or of its latents.

    Attributes:
        embedding_size: The size of the network's condition embedding.
        channel_count: The number of additional input channels.
    """

    def __init__(self, conditions: Sequence[ConditionInfo], sample_shape: tuple[int, ...]) -> None:
        super().__init__()
        encoders = [_build_encoder(condition, sample_shape) for condition in conditions]
        self.encoders: Any = nn.ModuleList(encoders)
        self._input_shapes = [get_input_shape(condition) for condition in conditions]

        shapes = [encoder.output_shape for encoder in encoders]
        self.embedding_size = len(conditions) + sum(shape[0] for shape in shapes if len(shape) == 1)
        self.channel_count = sum(shape[0] + 1 for shape in shapes if len(shape) > 1)

    def fit(self, embeddings: Tensor) -> None:
        """Fit the statistics of each condition to the packed training conditions `embeddings`, (N, E)."""
        for encoder, values in zip(self.encoders, unpack_tensors(embeddings, self._input_shapes), strict=True):
            encoder.fit(values)

    def forward(self, embeddings: Tensor) -> list[Tensor]:
        """Return the features of each condition, (N, F) or (N, C, H, W), for the packed `embeddings`, (N, E)."""
        inputs = unpack_tensors(embeddings, self._input_shapes)
        return [encoder(values) for encoder, values in zip(self.encoders, inputs, strict=True)]


class BoundNetwork(BoundFlow):
    """A `NeuralFlow` with a `ConditionSpace`, and the encoded conditions of M rows.

    Args:
        model: The flow.
        features: The output of its `ConditionSpace` for the M rows.
    """

    def __init__(self, model: Any, features: Sequence[Tensor]) -> None:
        super().__init__(model, features[0].shape[0])
        self._features = features

    def _compute_velocity(self, x: Tensor, t: Tensor, rows: Tensor, dropped: Tensor, **arguments: Any) -> Tensor:
        """Assemble the embedding and the additional channels of `rows`, and evaluate the model."""
        indicators = dropped.float()
        embedding_parts = [indicators]
        channel_parts = []
        for table, indicator in zip(self._features, indicators.unbind(1), strict=True):
            # Unlike indexing, `index_select` has a deterministic backward pass on a CPU with several threads.
            features = table.index_select(0, rows)
            indicator_map = reshape_per_sample(indicator, features)
            features = features * (1 - indicator_map)
            if features.ndim == 2:
                embedding_parts.append(features)
            else:
                channel_parts += [features, indicator_map.expand_as(features[:, :1])]

        planes = torch.cat(channel_parts, 1) if channel_parts else None
        return self.model.conditioned_velocity(x, t, torch.cat(embedding_parts, 1), planes, **arguments)
