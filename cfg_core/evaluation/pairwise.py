"""KID and the nearest-neighbour metrics, computed over all pairs in tiles of bounded size; and the Inception Score."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.evaluation.frechet import Gaussian
from cfg_core.evaluation.stratification import StratifiedSet, estimate_stratification_correction

DEFAULT_NEIGHBOUR_COUNT = 5
_TILE_ROWS = 4096
_CPU_TILE_ROWS = 384  # A tile of this size stays in the CPU cache.


class _Tile(NamedTuple):
    """KID's kernel and the squared distances between the slice `rows` of one set and the slice `columns` of another."""

    rows: slice
    columns: slice
    kernel: Tensor
    squared_distances: Tensor


def _iter_tiles(a: Tensor, b: Tensor) -> Iterator[_Tile]:
    """Yield KID's kernel (a·b/d + 1)³ and the squared distances between the rows of `a` and `b`, tile by tile.

    If `a` is `b`, only the tiles on and above the diagonal are yielded, and a row is not paired with itself.
    """
    tile_size = _CPU_TILE_ROWS if a.is_cpu else _TILE_ROWS
    feature_count = a.shape[1]
    is_symmetric = a is b

    # With k = a·b/d + 1, the squared distance is (‖a‖² + d) + (‖b‖² + d) − 2dk.
    row_terms = torch.cat([chunk.double().square().sum(1) + feature_count for chunk in a.split(tile_size)])
    column_terms = torch.cat([chunk.double().square().sum(1) + feature_count for chunk in b.split(tile_size)])
    one = row_terms.new_ones(())
    for row_start in range(0, len(a), tile_size):
        rows = slice(row_start, row_start + tile_size)
        row_features = a[rows].double()
        for column_start in range(row_start if is_symmetric else 0, len(b), tile_size):
            columns = slice(column_start, column_start + tile_size)
            kernel = torch.addmm(one, row_features, b[columns].double().T, alpha=1 / feature_count)
            squared_distances = (row_terms[rows, None] + column_terms[columns]).sub_(kernel, alpha=2 * feature_count)
            if is_symmetric and row_start == column_start:
                kernel.fill_diagonal_(0)
                squared_distances.fill_diagonal_(torch.inf)
            yield _Tile(rows, columns, kernel.pow_(3), squared_distances)


def _update_nearest(nearest: Tensor, distances: Tensor) -> None:
    """Update `nearest` (N, k) in place to the k smallest values, ascending, of each of its rows and of `distances`."""
    (rows,) = (distances.amin(1) < nearest[:, -1]).nonzero(as_tuple=True)
    nearest[rows] = torch.cat([nearest[rows], distances[rows]], 1).topk(nearest.shape[1], largest=False).values


@dataclass(frozen=True)
class FeatureSet:
    """A set of features, with the statistics that depend on this set alone.

    Attributes:
        features: The features (N, D).
        radii: Each row's squared distance to its k-th nearest neighbour (N,).
        kernel_mean: The mean of KID's kernel over distinct pairs.
        kernel_row_means: Each row's mean kernel value with the other rows (N,). A stored reference has none.
    """

    features: Tensor
    radii: Tensor
    kernel_mean: Tensor
    kernel_row_means: Tensor | None = None

    @classmethod
    def from_features(cls, features: Tensor, k: int = DEFAULT_NEIGHBOUR_COUNT) -> Self:
        """Compute the statistics of N >= 2 `features` (N, D). The radii reach the min(`k`, N − 1)-th neighbour."""
        row_count = len(features)
        nearest = features.new_full((row_count, min(k, row_count - 1)), torch.inf, dtype=torch.float64)
        row_sums = nearest.new_zeros(row_count)
        for rows, columns, kernel, squared_distances in _iter_tiles(features, features):
            row_sums[rows] += kernel.sum(1)
            _update_nearest(nearest[rows], squared_distances)
            if rows != columns:
                row_sums[columns] += kernel.sum(0)
                _update_nearest(nearest[columns], squared_distances.T)
        row_means = row_sums / (row_count - 1)
        return cls(
            features=features,
            radii=nearest[:, -1].clamp_min(0),
            kernel_mean=row_means.mean(),
            kernel_row_means=row_means,
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Return `features`, `radii` and `kernel_mean` by name, as a reference file stores them."""
        return {"features": self.features, "radii": self.radii, "kernel_mean": self.kernel_mean}


class KidInfluence(NamedTuple):
    """Each row's first-order influence on KID, up to a constant. It gives the error of a difference of two KIDs.

    Attributes:
        real: That of the real rows (M,), without the within-set term, which cancels between KIDs of one real set.
        fake: That of the generated rows (N,).
    """

    real: Tensor
    fake: Tensor


def _estimate_kid_correction(real: FeatureSet, fake: FeatureSet, real_strata: Tensor, fake_strata: Tensor) -> float:
    """Estimate the term to add to KID so that it is unbiased when both sets have fixed counts in each stratum.

    `real_strata` (M,) and `fake_strata` (N,) identify the condition of each row.
    """
    real_set = StratifiedSet(real.features, real_strata.to(real.features.device), real.kernel_mean)
    fake_set = StratifiedSet(fake.features, fake_strata.to(fake.features.device), fake.kernel_mean)
    real_correction = estimate_stratification_correction(real_set, fake_set)
    return real_correction + estimate_stratification_correction(fake_set, real_set)


def compare_feature_sets(
    real: FeatureSet, fake: FeatureSet, k: int = DEFAULT_NEIGHBOUR_COUNT, strata: tuple[Tensor, Tensor] | None = None
) -> dict[str, float]:
    """Compute KID, precision, recall, density and coverage of the generated set `fake` against `real`, by name.

    `k` must be the value with which both sets were built; it only normalizes density. `strata` identifies the condition
    of each real and each generated row, which makes KID unbiased for fixed counts of each condition.
    """
    scores, _ = compare_feature_sets_with_influence(real, fake, k, strata)
    return scores


def compare_feature_sets_with_influence(
    real: FeatureSet, fake: FeatureSet, k: int = DEFAULT_NEIGHBOUR_COUNT, strata: tuple[Tensor, Tensor] | None = None
) -> tuple[dict[str, float], KidInfluence]:
    """Compute KID, precision, recall, density and coverage in one pass over all pairs of a real and a generated row.

    KID is from Bińkowski et al. (2018), precision and recall from Kynkäänniemi et al. (2019), and density and coverage
    from Naeem et al. (2020).

    Args:
        real: The real features.
        fake: The generated features, from `FeatureSet.from_features`.
        k: The number of neighbours with which the radii of both sets were computed. It normalizes density.
        strata: For `real` and for `fake`, an integer (N,) that identifies each row's condition. KID is then unbiased
            for fixed counts of each condition. Without it, the rows are taken to be independent draws.

    Returns:
        The scores by name, and each row's influence on KID.
    """
    assert fake.kernel_row_means is not None
    real_cross_means = torch.zeros_like(real.radii)
    fake_cross_means = torch.zeros_like(fake.radii)
    containing_ball_counts = torch.zeros_like(fake.radii)
    is_covered = torch.zeros_like(real.radii, dtype=torch.bool)
    is_recalled = torch.zeros_like(real.radii, dtype=torch.bool)
    # The slice is a distinct object, so a set that is compared with itself still gets every tile and the diagonal.
    for rows, columns, kernel, squared_distances in _iter_tiles(real.features, fake.features[:]):
        real_cross_means[rows] += kernel.sum(1) / len(fake.radii)
        fake_cross_means[columns] += kernel.sum(0) / len(real.radii)
        real_radii = real.radii[rows]
        contains_fake = squared_distances.amin(1).clamp_min(0) < real_radii
        is_covered[rows] |= contains_fake
        containing_ball_counts[columns] += (squared_distances[contains_fake] < real_radii[contains_fake, None]).sum(0)
        is_recalled[rows] |= squared_distances.clamp_min_(0).sub_(fake.radii[columns]).amin(1) < 0

    kid = float(real.kernel_mean + fake.kernel_mean - 2 * real_cross_means.mean())
    if strata:
        real_strata, fake_strata = strata
        kid += _estimate_kid_correction(real, fake, real_strata, fake_strata)
    scores = {
        "kid": kid,
        "precision": float((containing_ball_counts > 0).double().mean()),
        "recall": float(is_recalled.double().mean()),
        "density": float(containing_ball_counts.mean() / min(k, len(real.radii) - 1)),
        "coverage": float(is_covered.double().mean()),
    }
    return scores, KidInfluence(real=-2 * real_cross_means, fake=2 * (fake.kernel_row_means - fake_cross_means))


def compare_features(
    real: ArrayLike | Tensor, fake: ArrayLike | Tensor, k: int = DEFAULT_NEIGHBOUR_COUNT
) -> dict[str, float]:
    """Compute the distances and nearest-neighbour metrics of generated features against real features.

    Args:
        real: The real features (M, D), as an array or a tensor.
        fake: The generated features (N, D).
        k: The number of neighbours for precision, recall, density and coverage.

    Returns:
        `fid`, `kid`, `precision`, `recall`, `density` and `coverage`.

    Raises:
        InputError: If the shapes do not match, a set has fewer than two rows, or a value is not finite.
    """
    real_features = torch.as_tensor(real).detach()
    fake_features = torch.as_tensor(fake).detach()
    are_matrices = real_features.ndim == fake_features.ndim == 2
    has_same_width = are_matrices and real_features.shape[1] == fake_features.shape[1]
    if not has_same_width or min(len(real_features), len(fake_features)) < 2:
        raise InputError(
            f"real has the shape {tuple(real_features.shape)} and fake {tuple(fake_features.shape)}. Both must be "
            "(samples, features), with the same features and at least two samples each."
        )
    for name, features in (("real", real_features), ("fake", fake_features)):
        if not all(rows.isfinite().all() for rows in features.split(_TILE_ROWS)):
            raise InputError(f"{name} contains NaN or infinity. Remove the rows that are not finite.")

    fid = Gaussian.fit([real_features]).compute_distance(fake_features)
    return {
        "fid": fid,
        **compare_feature_sets(
            FeatureSet.from_features(real_features, k), FeatureSet.from_features(fake_features, k), k
        ),
    }


def compute_inception_score(logits: Tensor) -> float:
    """Compute exp(E[KL(p(y|x) ‖ p(y))]) over the whole set of `logits` (N, K), as in Salimans et al. (2016)."""
    marginal = logits.new_zeros(logits.shape[1], dtype=torch.float64)
    conditional_entropy = 0.0
    for rows in logits.split(_TILE_ROWS):
        probabilities = rows.double().softmax(1)
        marginal += probabilities.sum(0) / len(logits)
        conditional_entropy += float(torch.special.entr(probabilities).sum()) / len(logits)
    return float((torch.special.entr(marginal).sum() - conditional_entropy).exp())
