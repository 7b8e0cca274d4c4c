"""The Fréchet distance between Gaussians fitted to two sets of features, and each sample's influence on it.

d² = ‖μ − μ_ref‖² + tr(Σ + Σ_ref − 2 (Σ Σ_ref)^½)
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_CHUNK_ROWS = 4096
_BLOCK_COLUMNS = 256
_LOG_TIME_STEP = 0.75
_EXTRAPOLATION_POINT_COUNT = 8


class FrechetEstimate(NamedTuple):
    """A Fréchet distance, with the terms of its variance.

    Attributes:
        distance: The squared Fréchet distance, which is FID in Inception's features.
        influence: Each sample's leave-one-out influence on it (N,).
        second_order: The variance that it would have even between equal distributions, if each class were Gaussian.
    """

    distance: float
    influence: Tensor
    second_order: float


@dataclass(frozen=True)
class Gaussian:
    """The Gaussian of the real features, which generated features are compared with.

    Attributes:
        mean: The mean (D,), in float64.
        root: A factor R (D, rank) of the covariance RRᵀ, with one column for each direction of non-zero variance.
    """

    mean: Tensor
    root: Tensor

    @classmethod
    def fit(cls, batches: Iterable[Tensor]) -> Self:
        """Fit a Gaussian to `batches` of features (N, D), in one pass."""
        mean, covariance = _compute_moments(batches)
        return cls.from_moments(mean, covariance)

    @classmethod
    def from_moments(cls, mean: Tensor, covariance: Tensor) -> Self:
        """Build a Gaussian from its `mean` (D,) and `covariance` (D, D)."""
        variances, directions = torch.linalg.eigh(covariance)
        is_retained = _is_nonzero(variances)
        is_retained[-1] = True  # Constant features would otherwise leave the factor without a column.
        root = directions[:, is_retained] * variances[is_retained].clamp_min(0).sqrt()
        return cls(mean, root.contiguous())

    def compute_distance(self, features: Tensor) -> float:
        """Compute the squared Fréchet distance (FID) between this Gaussian and one fitted to `features` (N, D)."""
        mean, covariance = _compute_moments([features])
        eigenvalues = torch.linalg.eigvalsh(self._project_covariance(covariance))
        return self._compute_distance_from_moments(mean, covariance, eigenvalues)

    def estimate_distance(self, features: Tensor, labels: Tensor) -> FrechetEstimate:
        """Compute the Fréchet distance of `features`, and each sample's influence on it.

        With d = f − μ, a sample's first-order influence is 2 d·(μ − μ_ref) + ‖d‖² − Σ (dᵀRQ)²/√λ, where λ and Q are
        the non-zero eigenvalues of RᵀΣR and their vectors. That is the derivative at moments which include the sample.
        The next term of the series converts it to the effect of leaving the sample out.

        Args:
            features: The generated features (N, D).
            labels: Each sample's class (N,), on the same device. Class counts are taken to be fixed.
        """
        sample_count = len(features)
        mean, covariance = _compute_moments([features])
        eigenvalues, eigenvectors = torch.linalg.eigh(self._project_covariance(covariance))
        is_retained = _is_nonzero(eigenvalues)
        variances = eigenvalues[is_retained].sqrt()  # These are the variances of the projected features.

        # Influences only set an interval's width, so float32 is precise enough.
        projection = self.root.float() @ (eigenvectors[:, is_retained] / variances.sqrt()).float()
        mean_gradient = 2 * (mean - self.mean).float()
        curvature_factor = _factorize_cauchy_matrix(variances).float()
        influences = []
        class_sums = projection.new_zeros(int(labels.max()) + 1, len(variances))
        for rows, row_labels in zip(features.split(_CHUNK_ROWS), labels.split(_CHUNK_ROWS), strict=True):
            d = (rows - mean).float()
            projected = d @ projection
            squares = projected.square()
            first_order = d @ mean_gradient + d.square().sum(1) - squares.sum(1)
            correction = (squares @ curvature_factor).double().square().sum(1) / (2 * sample_count)
            influences.append(first_order.double() - correction)
            class_sums.index_add_(0, row_labels, projected)

        between_variances = (class_sums.square() / labels.bincount().clamp_min(1)[:, None]).sum(0) / sample_count
        within_variances = (variances - between_variances).clamp_min(0)
        curvature = 1 / (variances[:, None] + variances)
        pair_terms = (torch.outer(variances, variances) - torch.outer(between_variances, between_variances)) * curvature
        second_order = (2 * within_variances.square().sum() + pair_terms.square().sum()) / sample_count**2
        return FrechetEstimate(
            distance=self._compute_distance_from_moments(mean, covariance, eigenvalues),
            influence=torch.cat(influences),
            second_order=float(second_order),
        )

    def extrapolate_distance(self, features: Tensor) -> float:
        """Estimate the distance at infinite count from prefixes of `features` (N, D), by a line in 1/n.

        The rows must be ordered so that each prefix is representative. The result is clamped to at least 0. See Chong
        and Forsyth (2020).
        """
        min_count = max(2, len(features) // 4)
        counts = np.unique(np.linspace(min_count, len(features), _EXTRAPOLATION_POINT_COUNT).astype(int))
        distances = [self.compute_distance(features[:count]) for count in counts]
        intercept, _ = np.polynomial.polynomial.polyfit(1 / counts, distances, 1)
        return max(0.0, float(intercept))

    def _project_covariance(self, covariance: Tensor) -> Tensor:
        """Return RᵀΣR, (rank, rank), where Σ is `covariance`, (D, D), and R is `self.root`, (D, rank).

        The result is symmetric and has the non-zero eigenvalues of Σ Σ_ref, where Σ_ref = RRᵀ is the reference's.
        """
        return _multiply_symmetric(self.root, covariance @ self.root)

    def _compute_distance_from_moments(self, mean: Tensor, covariance: Tensor, eigenvalues: Tensor) -> float:
        """Compute the squared Fréchet distance of the Gaussian with `mean` (D,) and `covariance` (D, D) from this one.

        `eigenvalues` are those of the product of the two covariances. The result is clamped to at least 0.
        """
        cross_trace = eigenvalues[_is_nonzero(eigenvalues)].sqrt().sum()
        covariance_term = covariance.trace() + self.root.square().sum() - 2 * cross_trace
        return max(0.0, float((mean - self.mean).square().sum() + covariance_term))


def _multiply_symmetric(a: Tensor, b: Tensor) -> Tensor:
    """Compute aᵀb, which must be symmetric, from the blocks on and below its diagonal."""
    product = a.new_empty(a.shape[1], a.shape[1])
    for start in range(0, len(product), _BLOCK_COLUMNS):
        stop = start + _BLOCK_COLUMNS
        product[start:stop, :stop] = a[:, start:stop].T @ b[:, :stop]
        product[:start, start:stop] = product[start:stop, :start].T
    return product


def _compute_moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute the mean (D,) and the covariance (D, D) of `batches` in float64, in one pass."""
    count = 0
    origin = None
    total = torch.zeros(())
    products = torch.zeros(())
    for batch in batches:
        for rows in batch.split(_CHUNK_ROWS):
            centred = rows.to(torch.float64, copy=True)
            if origin is None:
                origin = centred.mean(0)  # Centring keeps the final subtraction well-conditioned.
            centred -= origin
            count += len(rows)
            total = total + centred.sum(0)
            products = products + _multiply_symmetric(centred, centred)
    assert origin is not None
    return origin + total / count, (products - torch.outer(total, total) / count) / (count - 1)


def _is_nonzero(eigenvalues: Tensor) -> Tensor:
    """Return a mask of the `eigenvalues` that exceed the rounding error of the largest one."""
    return eigenvalues > eigenvalues.max().clamp_min(0) * torch.finfo(torch.float64).eps * 10


def _factorize_cauchy_matrix(values: Tensor) -> Tensor:
    """Return L with (LLᵀ)_kl = 1/(v_k + v_l) to four digits, from 1/x = ∫ exp(−xt) dt summed over a grid in log t."""
    if not len(values):
        return values.new_zeros(0, 1)
    log_values = values.log()
    log_times = torch.arange(-float(log_values.max()) - 10, 2 - float(log_values.min()), _LOG_TIME_STEP)
    times = log_times.to(values).exp()
    return (_LOG_TIME_STEP * times).sqrt() * (-values[:, None] * times).exp()
