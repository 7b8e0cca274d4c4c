"""Input preconditioning, which gives a network inputs of zero mean and unit variance at every noise level."""

import torch
from torch import Tensor, nn

from cfg_core.flow.schedules import ScheduleCoefficients

_MIN_STD = 0.1  # Without a lower bound, the scale factor of a constant pixel diverges as β → 0.


class FittedGaussian(nn.Module):
    """An axis-aligned Gaussian N(μ, s²) fitted to the training data, whose samples have the given `shape`.

    Attributes:
        mean: The elementwise mean μ, (*shape).
        deviation: The elementwise standard deviation s, (*shape).
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))

    def fit(self, data: Tensor) -> None:
        """Set `mean` and `deviation` from the clean samples `data`, (N, *shape)."""
        self.mean.copy_(data.mean(0))
        self.deviation.copy_(data.std(0, correction=0).clamp_min(_MIN_STD))

    def standardise(self, x: Tensor, coefficients: ScheduleCoefficients) -> tuple[Tensor, Tensor]:
        """Standardize noisy samples: (x − αμ) / √(α²s² + β²).

        Args:
            x: Noisy samples, (N, *shape).
            coefficients: The schedule's coefficients at the samples' times, broadcastable against `x`.

        Returns:
            The standardized samples, (N, *shape), and the factor 1 / √(α²s² + β²), which broadcasts against them.
        """
        inverse_std = ((coefficients.alpha * self.deviation).square() + coefficients.beta.square()).rsqrt()
        return (x - coefficients.alpha * self.mean) * inverse_std, inverse_std
