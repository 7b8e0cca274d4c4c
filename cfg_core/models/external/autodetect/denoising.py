"""Measuring a model's denoising error on real samples, which every test of its conventions and labels uses."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.flow.noise import create_generator, sample_noise
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.models.codecs import ModelSpace, Units
from cfg_core.models.external.conventions import Conventions
from cfg_core.models.external.flow_adapter import Network, extract_prediction, get_batch_rows
from cfg_core.utils.acceleration import retry_on_oom

SigmaRange = tuple[float, float]  # The minimum and maximum σ, in units of the data's standard deviation.

SAMPLE_COUNT = 256
MAX_RELATIVE_ERROR = 10.0  # Errors are clipped to this, so that a few outliers cannot mask a clear difference.
SIGMA_LIMITS = (0.02, 14.0)  # Every schedule covers this absolute range of σ, for every prediction type.
_MIN_FIRST_ROUND_VALUE_COUNT = 2**12  # Counting values lets high-dimensional data start with few samples.
_MIN_BASELINE_SAMPLE_COUNT = 32
_SIGNIFICANCE_LEVEL = 0.002
_GOLDEN_RATIO_CONJUGATE = 0.618034


def is_significantly_lower(errors: Tensor, other_errors: Tensor) -> bool:
    """Return True if `errors` (N,) has a lower mean than `other_errors` (N,), by a one-sided paired t-test."""
    differences = (other_errors - errors).double()
    sample_count = len(differences)
    if sample_count <= 1:
        return False
    critical_value = special.stdtrit(sample_count - 1, 1 - _SIGNIFICANCE_LEVEL)
    return bool(differences.mean() > critical_value * differences.std() / sample_count**0.5)


def guard_index_errors(network: Network, cpu_network: Network) -> Network:
    """Wrap `network` so that a time or label outside the range used so far is first tried on `cpu_network`.

    An out-of-range embedding index is an unrecoverable device-side assertion on a GPU, but an exception on the CPU.
    """
    verified_bounds: dict[tuple[str, torch.dtype, int], float] = {}

    def call_guarded(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Call `network`, after running each row with a new extreme of `t` or `y` on `cpu_network`."""
        for name, values in (("t", t), ("y", y)):
            for sign in (1, -1):
                extreme_value, row = (sign * values).max(0)
                if extreme_value > verified_bounds.get((name, values.dtype, sign), -math.inf):
                    cpu_network(*(tensor[int(row)][None].cpu() for tensor in (x, t, y)))
                    verified_bounds[name, values.dtype, sign] = float(extreme_value)
        return network(x, t, y)

    return call_guarded


class DenoisingTest:
    """The errors of a model's estimate of real samples z from z + σε, computed lazily and cached.

    Sample i always has the same ε and σ, so errors under different conventions or labels are paired. Samples are
    processed in rounds of increasing size, so that a test can stop early. Errors are relative to the expected error
    of the baseline, which is the posterior mean of an independent Gaussian for each value.

    Args:
        network: The model, called as `network(x, t, y)`.
        shape: The shape of one sample in the model's space.
        dataset: The data set whose training split supplies the samples.
        build_space: Returns the mapping from data to the model's space for a data scaling.

    Attributes:
        class_indices: The data's class index of each sample, (SAMPLE_COUNT,).
        sample_indices: The index of each sample in the training split, (SAMPLE_COUNT,).
        sample_counts: The cumulative number of samples after each round.
    """

    def __init__(
        self, network: Network, shape: tuple[int, ...], dataset: Dataset, build_space: Callable[[Units], ModelSpace]
    ) -> None:
        self.shape = shape
        self._network = network
        self._split = dataset.train
        self._build_space = build_space
        self._device = build_space("standardised").device

        present_classes = torch.from_numpy(np.unique(dataset.train.labels))
        permutation = torch.randperm(len(present_classes), generator=create_generator("check"))
        self.class_indices = present_classes[permutation].repeat(SAMPLE_COUNT)[:SAMPLE_COUNT]
        self.sample_indices = dataset.train.select_by_labels(self.class_indices.numpy())

        value_count = math.prod(shape)
        small_counts = [count for count in (4, 8, 16, 32, 64) if count * value_count >= _MIN_FIRST_ROUND_VALUE_COUNT]
        self.sample_counts = [*small_counts, SAMPLE_COUNT // 2, SAMPLE_COUNT]
        self._rounds = list(map(range, [0, *self.sample_counts], self.sample_counts))

        # The caches belong to the instance, so that their tensors are released with it.
        self._get_clean = cache(self._encode_samples)
        self._get_moments = cache(self._compute_moments)
        self._get_round_errors = cache(self._compute_round_errors)
        self._get_noisy = lru_cache(4)(self._add_noise)
        self._last_forward_pass: tuple[object, Tensor] | None = None  # Its inputs and its output.

    def compute_errors(self, conventions: Conventions, labels: Tensor, sigma_range: SigmaRange) -> Tensor:
        """Return the model's relative squared error on each of the first N samples, (N,).

        Args:
            conventions: How to call the model and interpret its output.
            labels: The model's label for each sample, (N,). N must be one of `sample_counts`.
            sigma_range: The noise levels to spread the samples over.
        """
        errors = []
        for rows in self._select_rounds(len(labels)):
            errors.append(self._get_round_errors(conventions, tuple(labels[rows].tolist()), sigma_range, rows))
        return torch.cat(errors)

    def compute_baseline_errors(self, units: Units, sample_count: int, sigma_range: SigmaRange) -> Tensor:
        """Return the relative squared errors of the baseline mean + (noisy - mean) · var / (var + σ²), (N,).

        `sample_count` is N, and must be one of `sample_counts`.
        """
        mean, variance = self._get_moments(units)
        errors = []
        for rows in self._select_rounds(sample_count):
            sigma, noisy = self._get_noisy(units, sigma_range, rows)
            estimate = mean + (noisy - mean) * variance / (variance + sigma**2)
            errors.append(self._compute_relative_errors(estimate, units, sigma, rows))
        return torch.cat(errors)

    def compare_sequentially(self, compute_error_pair: Callable[[int], tuple[Tensor, Tensor]]) -> bool | None:
        """Compare two sets of paired errors on increasing sample counts, until their difference is significant.

        Args:
            compute_error_pair: Returns both sets of errors for a sample count.

        Returns:
            True if the first set is lower, False if the second is, or None if no sample count is conclusive.
        """
        for sample_count in self.sample_counts:
            first, second = compute_error_pair(sample_count)
            if is_significantly_lower(first, second):
                return True
            if is_significantly_lower(second, first):
                return False
        return None

    def get_clean_samples(self, units: Units, count: int) -> Tensor:
        """Return the first `count` real samples in the model's space, (count, *shape)."""
        return torch.cat([self._get_clean(units, rows) for rows in self._rounds if rows.start < count])[:count]

    def get_moments(self, units: Units) -> tuple[Tensor, Tensor]:
        """Return the elementwise mean and variance of the first real samples in the model's space for `units`."""
        return self._get_moments(units)

    def call_network(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Return the model's prediction, computed in batches, or all NaN if the model raises for these inputs.

        An out-of-memory error that smaller batches do not resolve is propagated.
        """

        def call_in_batches(batch_size: int) -> Tensor:
            """Return the model's concatenated predictions for batches of `batch_size` rows."""
            predictions = []
            batches = zip(x.split(batch_size), t.split(batch_size), y.split(batch_size), strict=True)
            for x_batch, t_batch, y_batch in batches:
                predictions.append(extract_prediction(self._network(x_batch, t_batch, y_batch), x_batch))
            return torch.cat(predictions)

        try:
            return retry_on_oom(call_in_batches, get_batch_rows(self.shape, self._device))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # A model may raise any type for an invalid time or label.
            return torch.full_like(x, torch.nan)

    def _select_rounds(self, sample_count: int) -> list[range]:
        """Return the sample index range of each round that lies within the first `sample_count` samples."""
        return [rows for rows in self._rounds if rows.stop <= sample_count]

    def _encode_samples(self, units: Units, rows: range) -> Tensor:
        """Return the real samples with the indices `rows`, converted to the model's space for `units`."""
        return self._build_space(units).encode(self._split[self.sample_indices[rows]])

    def _compute_moments(self, units: Units) -> tuple[Tensor, Tensor]:
        """Return the elementwise mean and variance in the model's space for `units`, which define the baseline.

        They are estimated on the fewest rounds that contain `_MIN_BASELINE_SAMPLE_COUNT` samples.
        """
        rounds = [rows for rows in self._rounds if rows.start < _MIN_BASELINE_SAMPLE_COUNT]
        clean = torch.cat([self._get_clean(units, rows) for rows in rounds])
        return clean.mean(0), clean.var(0) + 1e-12

    def _add_noise(self, units: Units, sigma_range: SigmaRange, rows: range) -> tuple[Tensor, Tensor]:
        """Return σ, (N, 1, ...), and z + σε, (N, *shape), for the real samples z with the indices `rows`.

        A golden-ratio sequence spreads the σ of any consecutive rows log-uniformly over `sigma_range`.
        """
        clean = self._get_clean(units, rows)
        _, variance = self._get_moments(units)
        min_sigma, max_sigma = sigma_range

        quantiles = (torch.tensor(rows, device=self._device) * _GOLDEN_RATIO_CONJUGATE + 0.1) % 1
        sigma = variance.mean().sqrt() * min_sigma * (max_sigma / min_sigma) ** quantiles
        sigma = reshape_per_sample(sigma.clamp(*SIGMA_LIMITS), clean)
        return sigma, clean + sigma * sample_noise(0, rows, self.shape).to(self._device)

    def _compute_relative_errors(self, estimate: Tensor, units: Units, sigma: Tensor, rows: range) -> Tensor:
        """Return the mean squared error of `estimate` for each real sample of `rows`, (N,), on the CPU.

        Each error is divided by the baseline's expected error at `sigma`, so that all noise levels have equal weight.
        Errors are clipped to `MAX_RELATIVE_ERROR`, which also replaces NaN.
        """
        _, variance = self._get_moments(units)
        expected_errors = (variance * sigma**2 / (variance + sigma**2)).flatten(1).mean(1)
        errors = (estimate - self._get_clean(units, rows)).square().flatten(1).mean(1) / expected_errors
        return errors.nan_to_num(MAX_RELATIVE_ERROR).clamp_max(MAX_RELATIVE_ERROR).cpu()

    @torch.no_grad()
    def _compute_round_errors(
        self, conventions: Conventions, labels: tuple[int, ...], sigma_range: SigmaRange, rows: range
    ) -> Tensor:
        """Denoise the samples `rows` under `conventions` with one of `labels` each, and return the relative errors."""

        def call_cached(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
            """Return the model's prediction, reusing the last forward pass if it had the same inputs."""
            # Consecutive candidates that differ only in how the output is interpreted share one forward pass.
            inputs = (conventions.schedule, conventions.time, conventions.units, labels, sigma_range, rows)
            if self._last_forward_pass is None or self._last_forward_pass[0] != inputs:
                self._last_forward_pass = (inputs, self.call_network(x, t, y))
            return self._last_forward_pass[1]

        flow = conventions.build_flow(call_cached, self.shape, torch.tensor(labels, device=self._device))
        sigma, noisy = self._get_noisy(conventions.units, sigma_range, rows)
        t = flow.schedule.time_of(1 / (1 + sigma))
        coefficients = flow.schedule.at(t)
        x = coefficients.alpha * noisy
        velocity = flow.velocity(x, t.flatten(), torch.arange(len(x), device=self._device))
        return self._compute_relative_errors(coefficients.predict_clean(velocity, x), conventions.units, sigma, rows)
