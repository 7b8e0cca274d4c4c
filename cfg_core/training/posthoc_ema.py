"""Post-hoc EMA: a weight average of any length, reconstructed after training from a few tracked averages.

Karras et al. 2024 (arXiv 2312.02696). The power-function EMA at step t weights the parameters of step τ by the profile

    p(τ) = (γ + 1) τ^γ / t^(γ + 1),  for 0 ≤ τ ≤ t

Its length σ, which the paper calls σ_rel, is the standard deviation of that profile divided by t.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cfg_core.models.checkpoints import restore_network
from cfg_core.models.specs import FlowSpec
from cfg_core.storage.store import Store

# At the last step, these reconstruct the profile of any length from 0.01 to 0.25 with an error of about 1%.
TRACKED_LENGTHS = (0.01, 0.02, 0.04, 0.07, 0.12, 0.18, 0.25)

# The step t at which an average is taken, and its length σ.
EmaProfile = tuple[float, float]


def solve_power_ema_exponent(length: float) -> float:
    """Return the exponent γ for the length σ: the largest root of σ² = (γ + 1) / ((γ + 2)² (γ + 3))."""
    cubic_coefficients = [1, 7, 16 - length**-2, 12 - length**-2]
    return float(np.roots(cubic_coefficients).real.max())


def compute_power_ema_decay(gamma: float, update_count: int) -> float:
    """Return the decay (1 − 1/t)^(γ + 1) of a power-function EMA at update t = `update_count`, counted from 1."""
    return (1 - 1 / update_count) ** (gamma + 1)


def _compute_inner_product(profile_a: EmaProfile, profile_b: EmaProfile) -> float:
    """Return ∫ p_a(τ) p_b(τ) dτ = (γ_a + 1) (γ_b + 1) (t_a / t_b)^γ_b / ((γ_a + γ_b + 1) t_b), where t_a ≤ t_b.

    The profiles may be in either order: a denotes the one with the earlier step.
    """
    steps_and_exponents = [(step, solve_power_ema_exponent(length)) for step, length in (profile_a, profile_b)]
    (t_a, gamma_a), (t_b, gamma_b) = sorted(steps_and_exponents)
    return (gamma_a + 1) * (gamma_b + 1) * (t_a / t_b) ** gamma_b / ((gamma_a + gamma_b + 1) * t_b)


def solve_posthoc_coefficients(stored_profiles: Sequence[EmaProfile], target_profile: EmaProfile) -> np.ndarray:
    """Find the linear combination of stored averages whose profile best approximates the target in least squares.

    It solves A c = b, with A_ij = ⟨p_i, p_j⟩ and b_i = ⟨p_i, p_target⟩, and normalizes c to sum to 1.

    Args:
        stored_profiles: The (step, length) of each of the K stored averages.
        target_profile: The (step, length) of the average to reconstruct.

    Returns:
        The coefficients c, (K,). Some may be negative.
    """
    gram_rows = []
    for profile in stored_profiles:
        gram_rows.append([_compute_inner_product(profile, other) for other in stored_profiles])
    target_products = [_compute_inner_product(profile, target_profile) for profile in stored_profiles]

    coefficients = np.linalg.solve(np.array(gram_rows), np.array(target_products))
    return coefficients / coefficients.sum()


def reconstruct_ema_network(store: Store, spec: FlowSpec) -> Any:
    """Reconstruct the model whose weights are the post-hoc EMA of length `spec.ema_length`.

    Args:
        store: Holds the trained checkpoint and its tracked averages.
        spec: The model's spec, with `ema_length` set.

    Returns:
        The model, on the CPU.
    """
    assert spec.ema_length
    assert spec.averages_file
    network = restore_network(store, spec.training_spec.file, spec, "cpu")
    tracked_averages = store.read_tensors(spec.averages_file)

    # All averages are taken at the last step, and the coefficients do not depend on its value.
    stored_profiles = [(1, length) for length in TRACKED_LENGTHS]
    coefficients = torch.from_numpy(solve_posthoc_coefficients(stored_profiles, (1, spec.ema_length)))

    for name, parameter in network.named_parameters():
        if name in tracked_averages:  # Frozen parameters have no averages.
            parameter.copy_(torch.tensordot(coefficients, tracked_averages[name].double(), dims=1))
    return network
