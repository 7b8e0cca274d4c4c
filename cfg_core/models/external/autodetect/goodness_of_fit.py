"""The goodness-of-fit test of a set of conventions: whether the model behaves as a posterior mean under them.

Training minimises the squared error of ẑ over the inputs that the model was trained on. This has two consequences.

1. The residual z − ẑ is uncorrelated with any function of the input, so regression cannot improve ẑ. A converged
   model that is called correctly passes this test, which takes one forward pass. A briefly trained one may not.
2. Passing the model a different time, or rescaling its input, does not reduce the error. A network can make those
   changes in its first layer, so their gain is exhausted early in training, while its error is still high.

A model that fails both is better under conventions other than those tested. `benchmarks/conventions.py` measures how
often each kind of model passes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cfg_core.flow.noise import sample_noise
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.models.external.autodetect.denoising import (
    MAX_RELATIVE_ERROR,
    SAMPLE_COUNT,
    SIGMA_LIMITS,
    DenoisingTest,
    is_significantly_lower,
)
from cfg_core.models.external.conventions import Conventions
from cfg_core.models.external.edm import EDM
from cfg_core.models.external.flow_adapter import Network

_RELATIVE_SIGMAS = (0.35, 0.8, 1.8, 4.0)  # In units of the data's standard deviation.
# The minimum size of the batch at each noise level.
_MIN_VALUE_COUNT = 2**13
_MIN_ROW_COUNT = 8
_MAX_REGRESSION_GAIN = 0.015
_MAX_PERTURBATION_GAIN = 0.03
# EDM's preconditioning sets the skip connection's weight from σ outside the network, where training cannot change it.
_MAX_EDM_PERTURBATION_GAIN = 0.08


class Perturbation(NamedTuple):
    """A change to how the model is called, which imitates a different convention.

    Attributes:
        sigma_factor: The model receives the time of this multiple of the true σ, as with other betas.
        time_factor: Scales the time argument, as with another timestep count or a logarithmic time.
        input_factor: Scales only x, as with another normalization of the noisy sample.
        data_factor: Scales the data and σ together, as with another data scale.
        timesteps: If set, the model is called as a DDPM noise predictor with this many timesteps.
    """

    sigma_factor: float = 1.0
    time_factor: float = 1.0
    input_factor: float = 1.0
    data_factor: float = 1.0
    timesteps: int | None = None


_PERTURBATIONS = (
    Perturbation(),
    *(Perturbation(sigma_factor=factor) for factor in (0.5, 0.7, 0.85, 1.18, 1.4, 2.0)),
    *(Perturbation(time_factor=factor) for factor in (-4.0, -1.0, 0.25, 0.5, 2.0, 4.0)),
    *(Perturbation(input_factor=factor) for factor in (0.7, 0.85, 1.18, 1.4)),
    *(Perturbation(timesteps=count) for count in (250, 500, 2000, 4000)),
    *(Perturbation(data_factor=factor) for factor in (0.5, 0.7, 0.85, 1.18, 1.4, 2.0)),
)


class GoodnessOfFit(NamedTuple):
    """The result of the goodness-of-fit test.

    Attributes:
        relative_error: The squared error of ẑ, as a fraction of the error of the Gaussian baseline.
        avoidable_error: The fraction of that error that a perturbation removes, or 0 if the conventions pass.
    """

    relative_error: float
    avoidable_error: float


class _NoisyBatch:
    """Real samples at one noise level, and the model's estimates of them."""

    def __init__(self, test: DenoisingTest, conventions: Conventions, labels: Tensor, relative_sigma: float) -> None:
        self._test = test
        self._conventions = conventions
        self._clean = test.get_clean_samples(conventions.units, len(labels))
        self._labels = labels.to(self._clean.device)
        self._mean, variance = test.get_moments(conventions.units)
        self._sigma = float((relative_sigma * variance.mean().sqrt()).clamp(*SIGMA_LIMITS))
        noise = sample_noise(0, range(len(labels)), tuple(self._clean.shape[1:])).to(self._clean.device)
        self._noisy = self._clean + self._sigma * noise
        self._baseline_error = (variance * self._sigma**2 / (variance + self._sigma**2)).mean()
        self._estimate = self._estimate_clean(Perturbation(), slice(None))

    def compute_errors(self, perturbation: Perturbation, rows: slice) -> Tensor:
        """Return the squared error of each of `rows` under `perturbation`, relative to the Gaussian baseline's."""
        is_unchanged = perturbation == Perturbation()
        estimate = self._estimate[rows] if is_unchanged else self._estimate_clean(perturbation, rows)
        errors = (estimate - self._clean[rows]).square().flatten(1).mean(1) / self._baseline_error
        return errors.nan_to_num(MAX_RELATIVE_ERROR).clamp_max(MAX_RELATIVE_ERROR).cpu()

    def compute_regression_gain(self) -> float:
        """Return the fraction of the squared error of the estimate ẑ that a linear correction removes.

        It is the R² of z − ẑ regressed on ẑ, the noisy sample, the data's mean and a constant, or 1 if ẑ is not finite.
        """
        if not self._estimate.isfinite().all():
            return 1.0
        regressors = [self._estimate, self._noisy, self._mean.expand_as(self._noisy), torch.ones_like(self._noisy)]
        design = torch.stack([regressor.flatten() for regressor in regressors], 1).cpu().double()
        residual = (self._clean - self._estimate).reshape(-1, 1).cpu().double()
        fitted_residual = design @ torch.linalg.lstsq(design, residual, driver="gelsd").solution
        return float(fitted_residual.square().sum() / residual.square().sum())

    def _estimate_clean(self, perturbation: Perturbation, rows: slice) -> Tensor:
        """Return the model's estimate ẑ of `rows` under `perturbation`, in the unperturbed data scale."""
        noisy = self._noisy[rows] * perturbation.data_factor
        sigma = self._sigma * perturbation.data_factor
        conventions = self._conventions
        if perturbation.timesteps:
            schedule = {"name": "ddpm_linear", "timesteps": perturbation.timesteps}
            conventions = Conventions.from_values(schedule, "noise", units=conventions.units)
        times: list[Tensor] = []

        def record_time(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
            """Stand in for the model: append the time argument `t` to `times`, and return `x`."""
            times.append(t)
            return x

        def call_perturbed(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
            """Call the model with the scaled `x`, and with the scaled recorded time instead of `t`."""
            time = (times[0].double() * perturbation.time_factor).to(t.dtype)
            return self._test.call_network(x * perturbation.input_factor, time, y)

        # The first call does not run the model. It only captures the time argument for the perturbed σ.
        self._denoise(conventions, record_time, noisy, sigma * perturbation.sigma_factor, rows)
        return self._denoise(conventions, call_perturbed, noisy, sigma, rows) / perturbation.data_factor

    def _denoise(self, conventions: Conventions, network: Network, noisy: Tensor, sigma: float, rows: slice) -> Tensor:
        """Return the estimate of z that `network` gives under `conventions` for `noisy` = z + `sigma` · ε.

        `rows` selects the labels of the samples in `noisy`.
        """
        flow = conventions.build_flow(network, tuple(noisy.shape[1:]), self._labels[rows])
        t = flow.schedule.time_of(noisy.new_full([len(noisy)], 1 / (1 + sigma)))
        coefficients = flow.schedule.at(reshape_per_sample(t, noisy))
        x = coefficients.alpha * noisy
        return coefficients.predict_clean(flow.velocity(x, t, torch.arange(len(x), device=x.device)), x)


@torch.no_grad()
def measure_fit(test: DenoisingTest, conventions: Conventions, labels: Tensor) -> GoodnessOfFit:
    """Test whether the model behaves as a posterior mean under `conventions`.

    The model passes if linear regression barely improves its estimate of the clean samples. Otherwise, at each noise
    level, the best `Perturbation` is chosen on one half of the samples and measured on the other half. The model fails,
    with a positive `avoidable_error`, if that significantly reduces the error by more than a tolerance.

    Args:
        test: The model and the real samples.
        conventions: The conventions to test.
        labels: The model's label for each real sample: that of its class, or the null label.
    """
    row_count = min(SAMPLE_COUNT, max(_MIN_ROW_COUNT, math.ceil(_MIN_VALUE_COUNT / math.prod(test.shape))))
    batches = [_NoisyBatch(test, conventions, labels[:row_count], sigma) for sigma in _RELATIVE_SIGMAS]
    relative_error = float(torch.cat([batch.compute_errors(Perturbation(), slice(None)) for batch in batches]).mean())
    if sum(batch.compute_regression_gain() for batch in batches) / len(batches) <= _MAX_REGRESSION_GAIN:
        return GoodnessOfFit(relative_error, 0.0)

    selection_rows = slice(row_count // 2)
    test_rows = slice(row_count // 2, None)
    original_errors, perturbed_errors = [], []
    for batch in batches:
        selection_errors = {
            perturbation: float(batch.compute_errors(perturbation, selection_rows).mean())
            for perturbation in _PERTURBATIONS
        }
        best_perturbation = min(selection_errors, key=selection_errors.__getitem__)
        errors = batch.compute_errors(Perturbation(), test_rows)
        original_errors.append(errors / errors.mean())
        perturbed_errors.append(batch.compute_errors(best_perturbation, test_rows) / errors.mean())

    original = torch.cat(original_errors)
    perturbed = torch.cat(perturbed_errors)
    gain = float(1 - perturbed.mean())
    max_gain = _MAX_EDM_PERTURBATION_GAIN if isinstance(conventions.schedule, EDM) else _MAX_PERTURBATION_GAIN
    has_failed = gain > max_gain and is_significantly_lower(perturbed, original)
    return GoodnessOfFit(relative_error, avoidable_error=gain if has_failed else 0.0)
