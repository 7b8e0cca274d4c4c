"""A Gaussian mixture as a flow with exact velocities, for testing guidance methods and solvers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.conditions import BoundFunction, convert_to_tensors
from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Schedule, ScheduleCoefficients
from cfg_core.registry import SCHEDULES
from cfg_core.utils.formatting import format_short_repr


# Cache keys of user callables include the names of this class, its public methods and its attributes. Do not rename
# them.
class GaussianMixture(Flow):
    """The exact flow of a mixture of K axis-aligned Gaussian components, each of which belongs to one class.

    For a component N(μ, s²), the noisy sample x has mean αμ and variance v = α²s² + β², and

        ẑ = μ + α s² (x − αμ) / v,    ε̂ = β (x − αμ) / v,    u = α̇ ẑ + β̇ ε̂

    The mixture's velocity is the mean of u under the posterior over the components of the requested class, or over all
    components for the null label. The class also implements `NoiseAwareClassifier` exactly.

    Args:
        weights: The positive mixture weights, (K,). They need not sum to 1.
        means: The component means μ, (K, *shape).
        stds: The positive standard deviations s, (K, *shape).
        labels: The class index of each component, (K,). The classes must be numbered from 0 without gaps. For
            several conditions, a mapping from each one's name to such indices.
        schedule: A schedule, its name, or a mapping of `name` and options.

    Raises:
        InputError: If an argument has the wrong shape or an invalid value.
    """

    def __init__(
        self,
        weights: Tensor,
        means: Tensor,
        stds: Tensor,
        labels: Tensor | Mapping[str, Tensor],
        schedule: Schedule | str | Mapping[str, Any] = "linear",
    ) -> None:
        weights = torch.as_tensor(weights, dtype=torch.float64)
        means = torch.as_tensor(means, dtype=torch.float64)
        stds = torch.as_tensor(stds, dtype=torch.float64)
        factors = list(labels.values()) if isinstance(labels, Mapping) else [labels]
        factors = [torch.as_tensor(factor, device=means.device).long() for factor in factors]
        for factor in factors:
            _validate_components(weights, means, stds, factor)
        self.labels = factors[0]
        if isinstance(labels, Mapping):
            self.condition_order = tuple(labels)
            self._factors = dict(zip(labels, factors, strict=True))

        self.null_label = len(self.labels.unique())
        self.schedule = SCHEDULES.build(schedule)
        self.shape = tuple(means.shape[1:])
        self._log_weights = weights.log()
        self._means = means.flatten(1)
        self._variances = stds.flatten(1) ** 2

    @property
    def device(self) -> torch.device:
        return self._means.device

    def bind_conditions(self, values: Mapping[str, Any]) -> Flow:
        """Return a flow in which label i selects row i of `values`, which has N class indices for each condition.

        Raises:
            InputError: If a condition is missing or unknown, or if no component has the classes of a row.
        """
        conditions = convert_to_tensors(values)
        flow = BoundFunction(self, self.velocity, conditions)
        has_component = self._select_components(conditions).any(1)
        if not has_component.all():
            row = int(has_component.int().argmin())
            classes = ", ".join(f"{name}={int(rows[row])}" for name, rows in conditions.items())
            raise InputError(f"No component of the mixture has {classes}. Request classes that occur together.")
        return flow

    def _select_components(self, y: Tensor | Mapping[str, Any]) -> Tensor:
        """Return whether each component has the classes `y`: (N, K), or (1, K) if every condition is None."""
        if isinstance(y, Tensor):
            return (y[:, None] == self.labels) | (y[:, None] == self.null_label)
        is_selected = torch.ones_like(self.labels[None], dtype=torch.bool)
        for name, labels in y.items():
            if labels is not None:
                is_selected = is_selected & (labels.to(self.device)[:, None] == self._factors[name].to(self.device))
        return is_selected

    def velocity(self, x: Tensor, t: Tensor, y: Tensor | Mapping[str, Any]) -> Tensor:  # type: ignore[override]
        """Return the exact u(x|y), (N, *shape), for samples `x`, (N, *shape), times `t`, (N,), and labels `y`, (N,).

        With several conditions, `y` maps each name to its labels, or to None if that condition is dropped.
        """
        coefficients, scaled_residuals, log_joint = self._evaluate_components(x, t)
        posterior = log_joint.masked_fill(~self._select_components(y), -torch.inf).softmax(1)

        clean = self._means + coefficients.alpha * self._variances * scaled_residuals
        noise = coefficients.beta * scaled_residuals
        component_velocities = coefficients.compute_velocity(clean, noise)
        return (posterior[..., None] * component_velocities).sum(1).reshape(x.shape).to(x.dtype)

    def log_posterior(self, x: Tensor, t: Tensor) -> Tensor:
        """Return the exact log p_t(y|x), (N, classes), for noisy samples `x`, (N, *shape), at times `t`, (N,)."""
        _, _, log_joint = self._evaluate_components(x, t)
        class_logits = [log_joint[:, self.labels == label].logsumexp(1) for label in range(self.null_label)]
        return torch.stack(class_logits, 1).log_softmax(1)

    def _evaluate_components(self, x: Tensor, t: Tensor) -> tuple[ScheduleCoefficients, Tensor, Tensor]:
        """Evaluate every component at `x` and `t`, in float64, after moving the parameters to the device of `x`.

        Returns:
            The schedule's coefficients, each (N, 1, 1); the scaled residuals (x − αμ) / v, (N, K, D), where D is the
            number of elements of a sample; and log p_t(x, component) up to a constant, (N, K).
        """
        self._move_to_device(x.device)
        coefficients = self.schedule.at(t.double().reshape(-1, 1, 1))
        variances = coefficients.alpha**2 * self._variances + coefficients.beta**2
        residuals = x.double().flatten(1)[:, None] - coefficients.alpha * self._means
        log_joint = self._log_weights - (residuals**2 / variances + variances.log()).sum(-1) / 2
        return coefficients, residuals / variances, log_joint

    def _move_to_device(self, device: torch.device) -> None:
        """Move the parameters to `device`, so that `velocity` works as a plain callable with inputs on any device."""
        self.labels = self.labels.to(device)
        self._log_weights = self._log_weights.to(device)
        self._means = self._means.to(device)
        self._variances = self._variances.to(device)


def _validate_components(weights: Tensor, means: Tensor, stds: Tensor, labels: Tensor) -> None:
    """Raise `InputError` unless the arguments describe a valid mixture of K components.

    `weights` and `labels` must have shape (K,), and `means` and `stds` (K, *shape). Weights and standard deviations
    must be positive, and the classes must be numbered from 0 without gaps.
    """
    if means.ndim < 2 or stds.shape != means.shape or not weights.shape == labels.shape == means.shape[:1]:
        raise InputError(
            f"The shapes of weights {tuple(weights.shape)}, labels {tuple(labels.shape)}, means {tuple(means.shape)} "
            f"and stds {tuple(stds.shape)} are inconsistent. For K components, weights and labels must have shape "
            "(K,), and means and stds must both have shape (K, *shape)."
        )
    for name, values in (("weights", weights), ("stds", stds)):
        if (values <= 0).any():
            raise InputError(f"{name} contains {float(values.min()):g}. All {name} must be positive.")
    classes = labels.unique()
    if labels.min() != 0 or labels.max() != len(classes) - 1:
        raise InputError(
            f"labels contains the classes {format_short_repr(classes.tolist())}. "
            "Number the classes from 0 without gaps."
        )
