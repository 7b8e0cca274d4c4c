"""The correction that makes KID unbiased for stratified samples.

A set's term in KID is the mean kernel value between two independent samples. The standard estimate U averages over the
distinct pairs of rows. If each stratum, such as a class, has a fixed number of rows, then too few of those pairs share
a stratum, and U is too low. The unbiased estimate fills the diagonal of the kernel matrix with m_i, the mean kernel
value between row i and the other rows of its stratum:

    (n (n − 1) U + Σ m_i) / n² = U + (mean(m) − U) / n

A row that is alone in its stratum takes m_i from that stratum in the other set. For two sets with one row for each
caption, this gives the paired estimator of Gretton et al. (2012, eq. 4) times (n − 1) / n.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Pairs in different strata are computed and masked, so a tile has few rows, which span few strata.
_TILE_ROWS = 128
_TILE_COLUMNS = 1024


class StratifiedSet(NamedTuple):
    """A set of features with a fixed number of rows in each stratum.

    Attributes:
        features: The features (N, D).
        strata: An integer (N,) for each row's class, caption or vector condition.
        kernel_mean: U, the mean kernel value over distinct pairs of rows.
    """

    features: Tensor
    strata: Tensor
    kernel_mean: Tensor


def _apply_kernel(products: Tensor, feature_count: int) -> Tensor:
    """Compute KID's cubic kernel (x·y / feature_count + 1)³ from the dot products x·y in `products`."""
    return (products / feature_count).add_(1).pow_(3)


def _sum_kernel_within_strata(rows: StratifiedSet, columns: StratifiedSet) -> tuple[Tensor, Tensor]:
    """For each of `rows`, return the kernel's sum over the `columns` of its stratum, and their number."""
    row_strata, row_order = rows.strata.sort()
    column_strata, column_order = columns.strata.sort()
    starts = torch.searchsorted(column_strata, row_strata)
    stops = torch.searchsorted(column_strata, row_strata, right=True)

    sums = torch.zeros(len(row_order), dtype=torch.float64, device=rows.features.device)
    for tile in torch.arange(len(row_order), device=sums.device).split(_TILE_ROWS):
        row_features = rows.features[row_order[tile]].double()
        # Both sets are sorted by stratum, so a tile of rows matches one contiguous band of columns.
        for indices in column_order[starts[tile[0]] : stops[tile[-1]]].split(_TILE_COLUMNS):
            kernel = _apply_kernel(row_features @ columns.features[indices].double().T, row_features.shape[1])
            sums[tile] += kernel.mul_(row_strata[tile, None] == columns.strata[indices]).sum(1)

    original_order = row_order.argsort()
    return sums[original_order], (stops - starts)[original_order]


def estimate_stratification_correction(target: StratifiedSet, other: StratifiedSet) -> float:
    """Estimate what to add to the unstratified KID for the within-set term of `target`.

    Args:
        target: The set whose term is corrected. With a single stratum, the correction is 0.
        other: The other set of the comparison, which supplies m_i for a row that is alone in its stratum.
    """
    if target.strata.min() == target.strata.max():
        return 0.0

    squared_norms = torch.cat([tile.double().square().sum(1) for tile in target.features.split(_TILE_ROWS)])
    sums, counts = _sum_kernel_within_strata(target, target)
    sums -= _apply_kernel(squared_norms, target.features.shape[1])
    counts -= 1

    is_alone = counts == 0
    if is_alone.any():
        single_rows = target._replace(features=target.features[is_alone], strata=target.strata[is_alone])
        sums[is_alone], counts[is_alone] = _sum_kernel_within_strata(single_rows, other)

    diagonal = torch.where(counts > 0, sums / counts, target.kernel_mean)
    return float(diagonal.mean() - target.kernel_mean) / len(diagonal)
