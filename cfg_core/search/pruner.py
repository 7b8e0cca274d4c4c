"""Successive halving (Jamieson and Talwalkar 2016), for the trials of a sweep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

Competitor = TypeVar("Competitor")
Resource = TypeVar("Resource", int, float)


@dataclass(frozen=True)
class SuccessiveHalvingPruner:
    """Promotes the best competitors of each rung to `reduction_factor` times the resource, and prunes the others.

    The resource is a number of training steps. Rungs are numbered from 0.

    Attributes:
        rung_count: The number of rungs at which competitors are pruned.
        reduction_factor: The factor by which each rung divides the competitors and multiplies the resource.
        min_promotion_count: The number of competitors that is promoted even if the factor would give fewer.
    """

    rung_count: int
    reduction_factor: int = 2
    min_promotion_count: int = 1

    def get_min_resource(self, max_resource: float) -> float:
        """Return the resource at rung 0 from which the last promotion reaches `max_resource`."""
        return max_resource / self.reduction_factor**self.rung_count

    def get_next_resource(self, resource: Resource, max_resource: Resource) -> Resource:
        """Return the resource to which a competitor with `resource` is promoted, which is at most `max_resource`."""
        return min(self.reduction_factor * resource, max_resource)

    def get_resources(self, min_resource: Resource, max_resource: Resource) -> list[Resource]:
        """Return the resource at each rung and after the last one, from `min_resource` up to `max_resource` at most."""
        resources = [min_resource]
        for _ in range(self.rung_count):
            resources.append(self.get_next_resource(resources[-1], max_resource))
        return resources

    def select_promoted(self, ranking: Sequence[Competitor]) -> list[Competitor]:
        """Return the competitors that a rung promotes. `ranking` lists all that have reached it, the best first."""
        return list(ranking[: max(self.min_promotion_count, math.ceil(len(ranking) / self.reduction_factor))])
