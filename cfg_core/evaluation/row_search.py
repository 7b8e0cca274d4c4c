"""Exact nearest-neighbour search over the rows of a split, in tiles of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cfg_core.data.dataset import Split

_TILE_ROWS = 4096


class Neighbourhoods(NamedTuple):
    """For each of N queries, a summary of the rows within a radius of a centre. Each field has the shape (N,).

    Attributes:
        row_count: The number of rows inside the radius.
        squared_extent: The squared distance from the centre to the furthest row inside.
        squared_clearance: The squared distance from the centre to the nearest row outside.
        query_distance: The distance from the query to the nearest row outside.
    """

    row_count: Tensor
    squared_extent: Tensor
    squared_clearance: Tensor
    query_distance: Tensor


@dataclass(frozen=True)
class RowSearch:
    """Euclidean search over the rows of a split.

    Each search takes `excluded_radii` (N,): a query ignores the rows within its entry, and none if that is −∞.

    Attributes:
        split: The rows.
        flips: Whether to search mirrored rows too. Row i + len(split) is then row i mirrored.
    """

    split: Split
    flips: bool = False

    def read_rows(self, indices: Tensor) -> Tensor:
        """Return the rows (N, ...) at the CPU tensor `indices` (N,)."""
        rows = self.split[indices.numpy() % len(self.split)]
        is_mirrored = indices >= len(self.split)
        rows[is_mirrored] = rows[is_mirrored].flip(-1)
        return rows

    def find_two_nearest(self, queries: Tensor, excluded_radii: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float64 distances and the indices, each (N, 2), of the two rows nearest to `queries` (N, ...).

        A distance is infinite, and its index meaningless, if `excluded_radii` leaves the query too few rows.
        """
        nearest = torch.full((len(queries), 2), torch.inf, dtype=torch.float64, device=queries.device)
        indices = torch.zeros_like(nearest, dtype=torch.long)
        has_exclusions = bool((excluded_radii >= 0).any())
        for first_index, squared in self._iter_squared_distances(queries):
            if has_exclusions:
                squared.masked_fill_(squared <= excluded_radii[:, None] ** 2, torch.inf)
            is_improved = squared.amin(1) < nearest[:, 1]
            tile_nearest = squared[is_improved].topk(min(2, squared.shape[1]), largest=False)
            candidate_distances = torch.cat([nearest[is_improved], tile_nearest.values], 1)
            candidate_indices = torch.cat([indices[is_improved], tile_nearest.indices + first_index], 1)
            selected = candidate_distances.topk(2, largest=False)
            nearest[is_improved] = selected.values
            indices[is_improved] = candidate_indices.gather(1, selected.indices)
        return nearest.clamp_min(0).sqrt(), indices

    def measure_neighbourhoods(
        self, queries: Tensor, centres: Tensor, radius: float, excluded_radii: Tensor
    ) -> Neighbourhoods:
        """Summarise, for each of `queries` (N, ...), the rows within `radius` of its row of `centres` (N, ...)."""
        row_count = torch.zeros(len(queries), dtype=torch.float64, device=queries.device)
        squared_extent = torch.zeros_like(row_count)
        squared_clearance = torch.full_like(row_count, torch.inf)
        squared_query_distance = torch.full_like(row_count, torch.inf)
        signed_squared_radii = (excluded_radii * excluded_radii.abs())[:, None]

        for _, squared in self._iter_squared_distances(torch.cat([queries.to(centres), centres])):
            to_queries, to_centres = squared.chunk(2)
            is_included = ~(to_queries <= signed_squared_radii)
            is_beyond_radius = to_centres > radius**2
            is_inside = is_included & ~is_beyond_radius
            is_outside = is_included & is_beyond_radius
            row_count += is_inside.sum(1)
            squared_extent = squared_extent.maximum(to_centres.where(is_inside, 0).amax(1))
            squared_clearance = squared_clearance.minimum(to_centres.where(is_outside, torch.inf).amin(1))
            squared_query_distance = squared_query_distance.minimum(to_queries.where(is_outside, torch.inf).amin(1))
        return Neighbourhoods(row_count, squared_extent, squared_clearance, squared_query_distance.clamp_min(0).sqrt())

    def _iter_squared_distances(self, queries: Tensor) -> Iterator[tuple[int, Tensor]]:
        """For each tile of rows, yield the index of its first row and the squared distances (N, rows of the tile)."""
        # ‖q‖² + ‖r‖² − 2 q·r suffers from cancellation. float32 is precise enough for pixels, but not for close
        # vectors, nor where a GPU rounds it to TF32.
        dtype = torch.float32 if queries.is_cpu and queries.dtype == torch.uint8 else torch.float64
        flat_queries = queries.flatten(1).to(dtype)
        origin = flat_queries.mean(0)
        centred_queries = flat_queries - origin
        squared_norms = centred_queries.square().sum(1, keepdim=True)
        for first_index, tile in self._iter_tiles():
            rows = tile.to(centred_queries).flatten(1) - origin
            squared = torch.addmm(torch.linalg.vecdot(rows, rows), centred_queries, rows.T, alpha=-2)
            yield first_index, squared.add_(squared_norms)

    def _iter_tiles(self) -> Iterator[tuple[int, Tensor]]:
        """Yield (index of the first row, rows) for each tile, followed by its mirror image if `flips` is set."""
        first_index = 0
        for batch in self.split.iter_batches():
            for tile in batch.split(_TILE_ROWS):
                yield first_index, tile
                if self.flips:
                    yield first_index + len(self.split), tile.flip(-1)
                first_index += len(tile)
