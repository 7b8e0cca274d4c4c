"""Classifier-free guidance over several conditions, each with its own weight."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from cfg_core.flow.branches import Branches
from cfg_core.flow.guidance import WEIGHT_SCHEDULES, ClassifierFreeGuidance, GuidanceState, GuidanceWeight
from cfg_core.flow.model import Branch


def compute_branch_coefficients(weights: Sequence[GuidanceWeight]) -> dict[int, GuidanceWeight]:
    """Return the nonzero coefficients w_k − w_{k+1} of u_k, by k, where w_0 = 1 and w_{K+1} = 0.

    A coefficient that involves a tensor of weights counts as nonzero.
    """
    coefficients = {}
    for prefix_length, (weight, next_weight) in enumerate(pairwise([1.0, *weights, 0.0])):
        coefficient = weight - next_weight
        if isinstance(coefficient, Tensor) or coefficient != 0:
            coefficients[prefix_length] = coefficient
    return coefficients


class ChainedGuidance(ClassifierFreeGuidance):
    """CFG over the conditions c_1 … c_K: u = u_0 + Σ w_k (u_k − u_{k−1}), where u_k is given the first k conditions.

    It takes K + 1 forward passes, less one for each coefficient that is zero. The first weight is the w of sampling.
    `interval` and `weight` apply to every weight, and `rescale` and `channels` refer to u_K.

    Brooks et al. 2023, "InstructPix2Pix" (arXiv 2211.09800).

    Attributes:
        later_weights: w_2 … w_K.
    """

    later_weights: tuple[float, ...]

    is_affine = False
    is_conditional_at_one = False

    def get_prefix_lengths(self, w: float) -> set[int]:
        """Return each k for which sampling at the first weight `w` evaluates u_k."""
        prefix_lengths = set(compute_branch_coefficients([w, *self.later_weights]))
        if self.interval or self.rescale or self.channels or self.weight != "constant":
            prefix_lengths.add(1 + len(self.later_weights))
        return prefix_lengths

    def get_required_branches(self, w: float) -> frozenset[Branch]:
        """Return the branches of the first condition that sampling at the first weight `w` evaluates."""
        return frozenset(Branch.CONDITIONAL if count else Branch.UNCONDITIONAL for count in self.get_prefix_lengths(w))

    def is_unguided(self, w: float) -> bool:
        """Return True if every weight is 1."""
        return {w, *self.later_weights} == {1}

    def can_batch_weight(self, w: float) -> bool:
        """Return True if `w` can share a batch with other weights, which it cannot if it skips u_0 or u_1."""
        return super().can_batch_weight(w) and w != self.later_weights[0]

    def apply_formula(
        self, branches: Branches, w: GuidanceWeight, state: GuidanceState, x: Tensor, t: float
    ) -> tuple[Tensor, Tensor | None]:
        """Return the guided velocity, from one network call on all required branches, and u_K if it is among them."""
        weights = [w, *self.later_weights]
        if self.weight != "constant":
            factor = WEIGHT_SCHEDULES[self.weight](float(branches.schedule.at(t).linear_time))
            weights[1:] = [1 + (weight - 1) * factor for weight in self.later_weights]
        coefficients = compute_branch_coefficients(weights)

        labels = branches.labels
        condition_indices = torch.arange(len(weights), device=labels.device)
        branch_labels = []
        for prefix_length in coefficients:
            dropped = (condition_indices >= prefix_length).expand(labels.shape[0], -1)
            branch_labels.append(branches.model.drop_conditions(labels, dropped))

        stacked = branches.compute_for_labels(torch.cat([x] * len(coefficients)), t, torch.cat(branch_labels))
        velocities = dict(zip(coefficients, stacked.unflatten(0, (len(coefficients), -1)).unbind(), strict=True))
        terms = [coefficient * velocities[prefix_length] for prefix_length, coefficient in coefficients.items()]
        return sum(terms[1:], terms[0]), velocities.get(len(weights))
