"""The conditional flow-matching loss, and the random inputs of one training step."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Schedule, reshape_per_sample

Prediction = Literal["velocity", "clean", "noise"]
TimeSampling = Literal["uniform", "logit_normal"]

# The velocity target of linear_vp has infinite variance at t = 1, where a few samples would dominate the gradient.
# The error is scaled down where |β̇| exceeds this bound, which no other schedule does. The optimal field is unchanged,
# because the factor depends on t alone.
_MAX_BETA_SLOPE = 6.0


class TrainingBatch(NamedTuple):
    """One training batch, together with all of its random draws.

    Attributes:
        clean: Clean samples z, (N, *shape).
        labels: Class indices, (N,), or condition embeddings, (N, E). Label dropout has not been applied.
        noise: Standard normal noise ε, (N, *shape).
        t: Times in [0, 1], (N,).
        dropped: True for each sample whose label is to be replaced by the null label, (N,). For K conditions,
            True for each condition that is to be dropped, (N, K).
    """

    clean: Tensor
    labels: Tensor
    noise: Tensor
    t: Tensor
    dropped: Tensor

    def select_rows(self, indices: slice) -> "TrainingBatch":
        """Return the sub-batch of the samples at `indices`."""
        return TrainingBatch._make(tensor[indices] for tensor in self)

    def compute_noisy_samples(self, schedule: Schedule) -> Tensor:
        """Return the noisy samples x = α(t) z + β(t) ε on `schedule`, (N, *shape)."""
        coefficients = schedule.at(reshape_per_sample(self.t, self.clean))
        return coefficients.add_noise(self.clean, self.noise)


def draw_training_batch(
    clean: Tensor,
    labels: Tensor,
    p: float,
    time_sampling: TimeSampling,
    generator: torch.Generator,
    later_p: Sequence[float] = (),
) -> TrainingBatch:
    """Draw the noise, the time and the label dropout mask for each clean sample.

    Args:
        clean: Clean samples, (N, *shape).
        labels: Class indices, (N,), or condition embeddings, (N, E).
        p: The probability of dropping a label, independently for each sample.
        time_sampling: "uniform" draws t ~ U(0, 1). "logit_normal" draws t = sigmoid(n) with n ~ N(0, 1).
        generator: The source of all random numbers, on the device of `clean`.
        later_p: The probability of dropping each condition after the first, independently of the others.
    """
    noise = torch.randn(clean.shape, generator=generator, device=clean.device)
    t, dropout_draws = torch.rand(2, len(clean), generator=generator, device=clean.device)
    if time_sampling == "logit_normal":
        t = torch.special.ndtri(t).sigmoid()
    dropped = dropout_draws < p
    if later_p:
        later_draws = torch.rand(len(later_p), len(clean), generator=generator, device=clean.device)
        later_dropped = [draws < probability for draws, probability in zip(later_draws, later_p, strict=True)]
        dropped = torch.stack([dropped, *later_dropped], 1)
    return TrainingBatch(clean=clean, labels=labels, noise=noise, t=t, dropped=dropped)


def compute_flow_matching_loss(model: Flow, batch: TrainingBatch, prediction: Prediction = "velocity") -> Tensor:
    """Compute the conditional flow-matching loss of each sample.

        loss = mean((λ(t) (u(x|y) − (α̇ z + β̇ ε)))²),  with x = α z + β ε

    The mean is over the elements of one sample, and y lacks the conditions that `batch.dropped` marks.

    Args:
        model: The flow whose velocity u is trained.
        batch: The samples and their random draws.
        prediction: Selects the weight λ. "velocity" uses min(1, 6 / |β̇|). "clean" uses β / (α̇β − αβ̇), which gives the
            squared error of ẑ. "noise" uses α / (α̇β − αβ̇), which gives the squared error of ε̂.

    Returns:
        The losses, (N,).
    """
    coefficients = model.schedule.at(reshape_per_sample(batch.t, batch.clean))
    labels = model.drop_conditions(batch.labels, batch.dropped)
    x = coefficients.add_noise(batch.clean, batch.noise)
    error = model.velocity(x, batch.t, labels) - coefficients.compute_velocity(batch.clean, batch.noise)

    if prediction == "velocity":
        weight = _MAX_BETA_SLOPE / coefficients.d_beta.abs().clamp_min(_MAX_BETA_SLOPE)
    elif prediction == "clean":
        weight = coefficients.beta / coefficients.determinant
    else:
        weight = coefficients.alpha / coefficients.determinant
    return (error * weight).square().flatten(1).mean(1)
