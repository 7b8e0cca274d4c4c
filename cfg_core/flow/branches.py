"""The network evaluations that guidance methods combine, for one batch of labels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cfg_core.flow.model import Flow, NoiseAwareClassifier
from cfg_core.flow.schedules import Schedule, ScheduleCoefficients

# At t = 0, the score factor a_t diverges at the rate at which the classifier's gradient vanishes. Their finite product
# is evaluated no earlier than this time on the linear path.
_MIN_CLASSIFIER_LINEAR_TIME = torch.tensor(1e-6, dtype=torch.float64)


def compute_log_posterior_gradient(classifier: NoiseAwareClassifier, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
    """Return ∇ log p_t(y|x), (N, *shape), for noisy samples `x`, (N, *shape), times `t`, (N,), and `labels`, (N,)."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(classifier.log_posterior(x, t).gather(1, labels[:, None]).sum(), x)
    return gradient


@dataclass
class Branches:
    """Evaluates the networks that guidance needs on one batch, and counts the forward passes.

    Every public method takes noisy samples `x`, (N, *shape), and a time `t` on `schedule`, and returns velocities on
    `schedule`, (N, *shape). Inputs and outputs are converted for a network that was trained on another schedule.

    Attributes:
        model: The main model.
        labels: The class index of each sample, (N,).
        schedule: The schedule that the solver integrates.
        negative_labels: Labels that replace the null label in the unconditional branch, (N,), or None.
        weak_model: The weak model of autoguidance, or None.
        classifier: The classifier of classifier guidance, or None.
        evaluated_row_count: The total number of rows in all network calls so far.
    """

    model: Flow
    labels: Tensor
    schedule: Schedule
    negative_labels: Tensor | None = None
    weak_model: Flow | None = None
    classifier: NoiseAwareClassifier | None = None
    evaluated_row_count: int = 0

    @property
    def forward_pass_count(self) -> int:
        """The number of forward passes per sample so far, rounded up."""
        return math.ceil(self.evaluated_row_count / len(self.labels))

    @cached_property
    def _unconditional_labels(self) -> Tensor:
        """The labels (N,) of the unconditional branch: `negative_labels` if they are set, or else the null label."""
        if self.negative_labels is not None:
            return self.negative_labels
        return torch.full_like(self.labels, self.model.null_label)

    def compute_conditional(self, x: Tensor, t: float) -> Tensor:
        """Return the conditional velocity u(x|y)."""
        return self._compute_velocity(self.model, x, t, self.labels)

    def compute_unconditional(self, x: Tensor, t: float) -> Tensor:
        """Return the unconditional velocity u(x|∅), or the velocity for `negative_labels` if they are set."""
        return self._compute_velocity(self.model, x, t, self._unconditional_labels)

    def compute_pair(self, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return the unconditional and the conditional velocity, from one network call on a batch of 2N samples."""
        labels = torch.cat([self._unconditional_labels, self.labels])
        velocities = self._compute_velocity(self.model, torch.cat([x, x]), t, labels)
        return velocities[: len(x)], velocities[len(x) :]

    def compute_for_labels(self, x: Tensor, t: float, labels: Tensor, **network_arguments: Any) -> Tensor:
        """Return the main model's velocity for `labels`, with `network_arguments` passed to its network.

        The batch may have any size. With `negative_labels`, which replace the null label, it must be a multiple of N.
        """
        if self.negative_labels is not None:
            negative_labels = torch.cat([self.negative_labels] * (len(labels) // len(self.labels)))
            labels = torch.where(labels == self.model.null_label, negative_labels, labels)
        velocity = self._compute_velocity(self.model, x, t, labels, **network_arguments)

        def count_backward_pass(gradient: Tensor) -> None:
            self.evaluated_row_count += len(gradient)

        if velocity.requires_grad:
            velocity.register_hook(count_backward_pass)
        return velocity

    def compute_weak(self, x: Tensor, t: float) -> Tensor:
        """Return the conditional velocity of `weak_model`."""
        assert self.weak_model is not None
        return self._compute_velocity(self.weak_model, x, t, self.labels)

    def compute_classifier_term(self, x: Tensor, t: float) -> Tensor:
        """Return a_t ∇ log p_t(y|x), which equals u(x|y) − u(x|∅) if the classifier is exact."""
        assert self.classifier is not None
        self.evaluated_row_count += 2 * len(x)  # The backward pass counts as one forward pass.

        t = max(t, float(self.schedule.time_of(_MIN_CLASSIFIER_LINEAR_TIME)))
        coefficients = self.schedule.at(t)
        classifier_t, classifier_coefficients = self._convert_time(self.classifier.schedule, t)

        scale_ratio = classifier_coefficients.scale / coefficients.scale
        gradient = self.compute_classifier_gradient(x * scale_ratio, x.new_full([len(x)], classifier_t))
        return coefficients.score_factor * (gradient * scale_ratio)

    def compute_classifier_gradient(self, x: Tensor, t: Tensor) -> Tensor:
        """Return ∇ log p_t(y|x), (N, *shape), for `x` and the times `t`, (N,), on the classifier's own schedule."""
        assert self.classifier is not None
        return compute_log_posterior_gradient(self.classifier, x, t, self.labels)

    def _convert_time(self, target: Schedule, t: float) -> tuple[float, ScheduleCoefficients]:
        """Return the time at which `target` has the noise level of `self.schedule` at `t`, and its coefficients."""
        target_t = float(target.time_of(self.schedule.at(t).linear_time))
        return target_t, target.at(target_t)

    def _compute_velocity(self, model: Flow, x: Tensor, t: float, labels: Tensor, **network_arguments: Any) -> Tensor:
        """Return the velocity of `model` on `self.schedule`, and add the call's cost to `forward_pass_count`.

        `x`, `t` and the velocity are converted if the model has another schedule.
        """
        self.evaluated_row_count += len(x)
        time_shape = [1 if model.accepts_shared_time else len(x)]
        if model.schedule == self.schedule:
            return model.velocity(x, x.new_full(time_shape, t), labels, **network_arguments)

        coefficients = self.schedule.at(t)
        model_t, model_coefficients = self._convert_time(model.schedule, t)
        model_x = x * (model_coefficients.scale / coefficients.scale)
        model_velocity = model.velocity(model_x, x.new_full(time_shape, model_t), labels, **network_arguments)
        return coefficients.from_linear(model_coefficients.to_linear(model_velocity, model_x), x)
