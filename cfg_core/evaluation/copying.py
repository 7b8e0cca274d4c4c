"""Detection of samples that copy the training set.

Guidance moves samples towards typical data, and so nearer to many training rows at once. A copy is near to just one
row. So the test statistic is the distance to the nearest training row, divided by the distance to the nearest row that
is not a duplicate of that one. Held-out data gives the statistic's distribution without copying.
So do training rows that are each left out in turn, which matters where the held-out split has another distribution.
"""

import torch
from torch import Tensor

from cfg_core.data.dataset import Split
from cfg_core.evaluation.row_search import Neighbourhoods, RowSearch

# Two training rows can be duplicates within this fraction of held-out data's median distance to the training set.
_DUPLICATE_RADIUS_FRACTION = 0.5
_EQUALITY_RADIUS_FRACTION = 0.01  # Rows within this fraction of the duplicate radius differ only by rounding.
_ISOLATION_FACTOR = 2  # Every other row must be this many times further from a row than its furthest duplicate.
# A group of rows that exceeds both of these is a mode of the data, such as blank images, and not a set of duplicates.
_MAX_DUPLICATE_FRACTION = 0.02
_MAX_DUPLICATE_COUNT = 20
# Data is discrete if at least this fraction and this number of rows have the same, smallest distance to another row.
_MIN_LATTICE_FRACTION = 0.1
_MIN_LATTICE_COUNT = 4
_SHIFT_FACTOR = 1.1  # Above this ratio of median distances, the held-out split has another distribution.
_MIN_HELD_OUT_COUNT = 100  # Fewer samples do not resolve a quantile of 1%.
_MIN_DISTANCE = 1e-12
_RELATIVE_TOLERANCE = 1e-3
_FALSE_POSITIVE_RATE = 0.01


class TrainingSet:
    """The rows that a model may have copied: those of `split` and, with `flips`, their mirror images."""

    def __init__(self, split: Split, flips: bool = False) -> None:
        self._search = RowSearch(split, flips)
        self._max_duplicate_count = max(_MAX_DUPLICATE_COUNT, _MAX_DUPLICATE_FRACTION * len(split))

    def measure_distances(self, queries: Tensor, held_out_distances: Tensor | None = None) -> Tensor:
        """Measure each query's distance to its nearest row, and to the nearest row that is no duplicate of that one.

        Args:
            queries: Samples (N, ...) in the data's shape and type, on the device to compute on.
            held_out_distances: This method's result for held-out data, which sets the radius of a duplicate.
                None if `queries` are the held-out data.

        Returns:
            A float32 tensor (N, 2) on the CPU. Both distances are equal if the nearest row has so many equal rows that
            it is a mode of the data, such as a blank image, so that the query does not count as a copy.
        """
        return self._measure_distances(queries, held_out_distances, _build_empty_exclusions(queries))

    def measure_leave_one_out_distances(self, rows: Tensor, held_out_distances: Tensor) -> Tensor:
        """Measure the two distances of `measure_distances` for training `rows`, as if each had been held out.

        Each distinct row is compared with the training set without itself and its duplicates. The result has the shape
        (M, 2), and omits the rows that then lack two neighbours.
        """
        rows = rows.unique(dim=0)
        radius = _compute_duplicate_radius(held_out_distances)
        groups = self._search.measure_neighbourhoods(rows, rows, radius, _build_empty_exclusions(rows))
        excluded_radii = torch.where(self._is_duplicate_group(groups), radius, _EQUALITY_RADIUS_FRACTION * radius)
        distances = self._measure_distances(rows, held_out_distances, excluded_radii)
        return distances[distances.isfinite().all(1)]

    def _measure_distances(self, queries: Tensor, held_out_distances: Tensor | None, excluded_radii: Tensor) -> Tensor:
        """Return each query's distances (N, 2) to its nearest row and to the nearest non-duplicate of that row.

        A query ignores the rows within its entry of `excluded_radii` (N,). `held_out_distances` sets the radius of a
        duplicate, and is None if `queries` are the held-out data.
        """
        distances, indices = self._search.find_two_nearest(queries, excluded_radii)
        nearest_rows = self._search.read_rows(indices[:, 0].cpu()).to(queries.device)
        second_rows = self._search.read_rows(indices[:, 1].cpu()).to(queries.device)
        separations = (nearest_rows.float() - second_rows.float()).flatten(1).norm(dim=1)

        def measure_groups(selected: Tensor, radius: float) -> Neighbourhoods:
            """Summarise the rows within `radius` of the nearest row of each query at the indices `selected`."""
            return self._search.measure_neighbourhoods(
                queries[selected], nearest_rows[selected], radius, excluded_radii[selected]
            )

        # Close rows are duplicates if they form a small, isolated group.
        duplicate_radius = _compute_duplicate_radius(distances if held_out_distances is None else held_out_distances)
        pending = (separations <= duplicate_radius).nonzero().flatten()
        if len(pending):
            groups = measure_groups(pending, duplicate_radius)
            is_duplicate = self._is_duplicate_group(groups)
            distances[pending[is_duplicate], 1] = groups.query_distance[is_duplicate]
            pending = pending[~is_duplicate]

        # In a dense region of the data, only equal rows are duplicates. A mode gets the ratio 1, which is no copy.
        equality_radius = duplicate_radius * _EQUALITY_RADIUS_FRACTION
        pending = pending[separations[pending] <= equality_radius]
        if len(pending):
            groups = measure_groups(pending, equality_radius)
            distances[pending, 1] = torch.where(self._is_mode(groups), distances[pending, 0], groups.query_distance)
        return distances.float().cpu()

    def _is_mode(self, groups: Neighbourhoods) -> Tensor:
        """Return a mask (N,) of the `groups` with too many rows to be duplicates, which are modes of the data."""
        return groups.row_count > self._max_duplicate_count

    def _is_duplicate_group(self, groups: Neighbourhoods) -> Tensor:
        """Return a mask (N,) of the `groups` that are sets of duplicates: small, and isolated from all other rows."""
        is_isolated = groups.squared_clearance >= _ISOLATION_FACTOR**2 * groups.squared_extent
        return is_isolated & ~self._is_mode(groups)


def score_copying(
    sample_distances: Tensor, held_out_distances: Tensor, leave_one_out_distances: Tensor
) -> dict[str, float]:
    """Compute `train_distance` and `copied`.

    `train_distance` is the samples' median distance to the nearest training row, divided by that of held-out data.

    `copied` is the fraction of samples whose ratio of distances is below that of all but 1% of held-out data. If
    held-out data is small, or further from the training set than leave-one-out training rows are, the same must hold
    for those rows. New samples of discrete data equal training rows by chance, so there no distance counts as less
    than the step between adjacent rows.

    Args:
        sample_distances: `TrainingSet.measure_distances` of the samples.
        held_out_distances: `TrainingSet.measure_distances` of held-out data.
        leave_one_out_distances: The result of `TrainingSet.measure_leave_one_out_distances`.
    """
    held_out_median = held_out_distances[:, 0].median().clamp_min(_MIN_DISTANCE)
    references = [held_out_distances]
    min_distance = _MIN_DISTANCE
    if len(leave_one_out_distances):
        min_distance = max(min_distance, _find_lattice_step(leave_one_out_distances[:, 0]))
        is_shifted = held_out_median > _SHIFT_FACTOR * leave_one_out_distances[:, 0].median()
        if is_shifted or len(held_out_distances) < _MIN_HELD_OUT_COUNT:
            references.append(leave_one_out_distances)

    reference_ratios = [_compute_ratios(distances, min_distance) for distances in references]
    threshold = min(float(ratios.quantile(_FALSE_POSITIVE_RATE)) for ratios in reference_ratios)
    is_copy = _compute_ratios(sample_distances, min_distance) < threshold * (1 - _RELATIVE_TOLERANCE)
    return {
        "train_distance": float(sample_distances[:, 0].median() / held_out_median),
        "copied": float(is_copy.double().mean()),
    }


def _build_empty_exclusions(queries: Tensor) -> Tensor:
    """Return an exclusion radius of −∞ for each query (N,), with which `RowSearch` ignores no row."""
    return torch.full((len(queries),), -torch.inf, device=queries.device)


def _compute_duplicate_radius(held_out_distances: Tensor) -> float:
    """Return the maximum distance between duplicates: half of held-out data's median nearest-row distance."""
    return _DUPLICATE_RADIUS_FRACTION * float(held_out_distances[:, 0].median())


def _compute_ratios(distances: Tensor, min_distance: float) -> Tensor:
    """Divide the first column of `distances` (N, 2) by the second, after clamping both to at least `min_distance`."""
    nearest, second = distances.clamp_min(min_distance).T
    return nearest / second


def _find_lattice_step(nearest_distances: Tensor) -> float:
    """Return the step between adjacent rows of discrete data, or 0 if the data does not appear to be discrete.

    The step is the smallest of `nearest_distances` (N,), each row's distance to its nearest other row. The data is
    discrete if at least 10% of the rows, and at least four, have that distance.
    """
    step = float(nearest_distances.min())
    adjacent_count = int((nearest_distances <= step * (1 + _RELATIVE_TOLERANCE)).sum())
    min_adjacent_count = max(_MIN_LATTICE_COUNT, _MIN_LATTICE_FRACTION * len(nearest_distances))
    return step if adjacent_count >= min_adjacent_count else 0.0
