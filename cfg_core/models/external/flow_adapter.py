"""Adapters that convert the predictions of external networks to the velocity of a `Flow`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.loss import Prediction
from cfg_core.flow.schedules import Schedule, reshape_per_sample
from cfg_core.models.external.discrete import DDPM, Discrete
from cfg_core.models.external.edm import EDM
from cfg_core.models.module import FlowModule

# A callable (x, t, y), which may accept further keyword arguments.
Network = Callable[..., Tensor]

# The range of linear times in which each prediction determines the velocity. ε̂ does not at pure noise, and ẑ does not
# at clean data.
_VALID_LINEAR_TIMES: dict[Prediction, tuple[float, float]] = {
    "velocity": (0, 1),
    "noise": (0.02, 1),
    "clean": (0, 0.999),
}

_CPU_BATCH_POSITIONS = 2**14
_MIN_SAMPLE_POSITIONS = 64  # This limits the batch size for vectors and very small images.
_GPU_BATCH_MULTIPLIER = 8


class ExternalFlow(FlowModule):
    """The base class of flows that wrap an external network and translate the study's labels to the network's.

    The names of the subclasses and of their instance attributes are hashed by `compute_fingerprint` and must not change
    (see `FlowModule`).

    Args:
        shape: The shape of one sample.
        schedule: The noise schedule.
        label_map: The network's label for each of the flow's labels, (classes + 1,). The last entry is the null label.
            It is stored as the buffer `_rows`.
    """

    _rows: Tensor

    def __init__(self, shape: tuple[int, ...], schedule: Schedule, label_map: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.schedule = schedule
        self.null_label = len(label_map) - 1
        self.register_buffer("_rows", label_map)

    @property
    def device(self) -> torch.device:
        return self._rows.device

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling, which depends on the sample size and the device."""
        return get_batch_rows(self.shape, self.device)


def get_batch_rows(shape: tuple[int, ...], device: torch.device) -> int:
    """Return the default batch size of an external model for samples of `shape` on `device`."""
    position_count = max(_MIN_SAMPLE_POSITIONS, math.prod(shape[1:]))
    batch_size = max(1, _CPU_BATCH_POSITIONS // position_count)
    return batch_size if device.type == "cpu" else batch_size * _GPU_BATCH_MULTIPLIER


def extract_prediction(output: Any, x: Tensor) -> Tensor:
    """Return the prediction in a network's output, with the shape and dtype of its input.

    Args:
        output: A tensor, or a diffusers output with the attribute `sample`. A model that learns its variance returns
            (N, 2C, ...), of which the first C channels are the prediction.
        x: The network's input, (N, C, ...).

    Raises:
        InputError: If `output` has another type or shape.
    """
    output = getattr(output, "sample", output)
    if not isinstance(output, Tensor):
        raise InputError(f"model.pretrained: the model returns a {type(output).__name__}, and must return a tensor.")
    channel_count = x.shape[1]
    if output.shape not in (x.shape, (len(x), 2 * channel_count, *x.shape[2:])):
        raise InputError(
            f"model.pretrained: the model converts the shape {tuple(x.shape)} into {tuple(output.shape)}. "
            "Return a tensor with the shape of x."
        )
    return output[:, :channel_count].to(x.dtype)


class CallableFlow(ExternalFlow):
    """The flow of a callable on a continuous schedule.

    Its class and attribute names are hashed by `compute_fingerprint` and must not change (see `FlowModule`).

    Args:
        network: The callable `network(x, t, y)`.
        prediction: The quantity that it outputs.
        shape: The shape of one sample.
        schedule: The noise schedule.
        label_map: The label map, as in `ExternalFlow`.
        time: The callable's t at noise and at data.
        sign: 1 if a predicted velocity points to the data, and −1 if it points to the noise.
    """

    def __init__(
        self,
        network: Network,
        prediction: Prediction,
        shape: tuple[int, ...],
        schedule: Schedule,
        label_map: Tensor,
        time: tuple[float, float] = (0, 1),
        sign: int = 1,
    ) -> None:
        super().__init__(shape, schedule, label_map)
        self._network = network
        self._prediction = prediction
        self._time = time
        self._sign = sign
        # The range of t in which the network is evaluated.
        self._times = schedule.time_of(torch.tensor(_VALID_LINEAR_TIMES[prediction], dtype=torch.float64)).tolist()

    def get_network(self) -> Any:
        """Return the callable `network`."""
        return self._network

    def _to_network_time(self, t: Tensor) -> Tensor:
        """Map `t`, which is 0 at noise and 1 at data, linearly to the network's time argument."""
        noise_time, data_time = self._time
        return noise_time + (data_time - noise_time) * t

    def _call_network(self, x: Tensor, network_time: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the network's prediction, in the shape and dtype of `x`, after translating the flow's labels `y`."""
        return extract_prediction(self._network(x, network_time, self._rows[y], **network_arguments), x)

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Call the network, and convert its predicted velocity, noise or clean sample to the velocity at `t`.

        For a noise or clean prediction, the network's time is clamped to `_VALID_LINEAR_TIMES`, because the conversion
        diverges at pure noise or at clean data, respectively.
        """
        if self._prediction == "velocity":
            return self._sign * self._call_network(x, self._to_network_time(t), y, **network_arguments)

        # Outside the valid range of t, the velocity on the linear path is that of the nearest valid time.
        clamped_t = t.clamp(*self._times)
        coefficients = self.schedule.at(reshape_per_sample(t, x))
        clamped_coefficients = self.schedule.at(reshape_per_sample(clamped_t, x))
        linear_x = x / coefficients.scale
        output = self._call_network(
            linear_x * clamped_coefficients.scale, self._to_network_time(clamped_t), y, **network_arguments
        )

        linear_time = clamped_coefficients.linear_time
        if self._prediction == "noise":
            linear_velocity = (linear_x - output) / linear_time
        else:
            linear_velocity = (output - linear_x) / (1 - linear_time)
        return coefficients.from_linear(linear_velocity, x)


class TimestepFlow(CallableFlow):
    """The flow of a callable that accepts only the discrete timesteps of a DDPM schedule.

    Every prediction is converted to v = αε − βz, and a network that predicts a velocity outputs −`sign` · v. Between
    timesteps, v is that of the nearest timestep, because unlike ẑ and ε̂ it is bounded and varies slowly at both ends
    of the schedule. The arguments are those of `CallableFlow`. Its class and attribute names are hashed by
    `compute_fingerprint` and must not change (see `FlowModule`).
    """

    schedule: Discrete

    def __init__(
        self,
        network: Network,
        prediction: Prediction,
        shape: tuple[int, ...],
        schedule: DDPM,
        label_map: Tensor,
        time: tuple[float, float],
        sign: int,
    ) -> None:
        discrete_schedule = schedule.to_discrete(prediction == "noise")
        super().__init__(network, prediction, shape, discrete_schedule, label_map, time=time, sign=sign)
        self._last_timestep = schedule.last_timestep

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Call the network at the timestep nearest to `t`, and convert its prediction to the velocity at `t`."""
        level_count = len(self.schedule.alphas_cumprod)
        knot = (t.double() * level_count).round().clamp(0, level_count - 1)
        timestep = level_count - 1 - knot
        network_time = self._to_network_time(1 - timestep / self._last_timestep)
        has_integer_time = abs(self._time[1] - self._time[0]) == self._last_timestep
        network_time = network_time.round().long() if has_integer_time else network_time.to(x.dtype)
        output = self._call_network(x, network_time, y, **network_arguments).double()

        coefficients = self.schedule.at(reshape_per_sample(t.double(), x))
        knot_coefficients = self.schedule.exactly_at(reshape_per_sample(knot / level_count, x))
        if self._prediction == "noise":
            v = (output - knot_coefficients.beta * x) / knot_coefficients.alpha
        elif self._prediction == "clean":
            v = (knot_coefficients.alpha * x - output) / knot_coefficients.beta
        else:
            v = -self._sign * output
        return (-coefficients.determinant * v).to(x.dtype)


class SigmaFlow(CallableFlow):
    """The flow of a callable in EDM's convention: `network(z + σε, σ, y)` predicts the clean sample z or the noise ε.

    Its class and attribute names are hashed by `compute_fingerprint` and must not change (see `FlowModule`).
    """

    schedule: EDM

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Call the network on x / α at the noise level σ of `t`, and convert its prediction to the velocity."""
        coefficients = self.schedule.at(reshape_per_sample(t.double(), x))
        sigma = coefficients.noise_level
        noisy = x / coefficients.alpha
        output = self._call_network(noisy.to(x.dtype), sigma.flatten().to(x.dtype), y, **network_arguments).double()

        if self._prediction == "noise":
            return coefficients.compute_velocity(noisy - sigma * output, output).to(x.dtype)
        return coefficients.compute_velocity(output, (noisy - output) / sigma).to(x.dtype)


class DiffusersFlow(ExternalFlow):
    """The flow of a diffusers U-Net, as `load_diffusers` returns it.

    Its class and attribute names are hashed by `compute_fingerprint` and must not change (see `FlowModule`).

    Args:
        unet: The `UNet2DModel`.
        prediction: The scheduler's `prediction_type`: "epsilon", "sample" or "v_prediction".
        shape: The shape of one sample, (C, H, W).
        schedule: The scheduler's noise levels.
        label_map: The label map, as in `ExternalFlow`.
    """

    schedule: Discrete

    def __init__(
        self, unet: Any, prediction: str, shape: tuple[int, ...], schedule: Discrete, label_map: Tensor
    ) -> None:
        super().__init__(shape, schedule, label_map)
        self._unet = unet
        self._prediction = prediction

    def get_network(self) -> Any:
        """Return the U-Net."""
        return self._unet

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Call the U-Net at the possibly fractional timestep of `t`, and convert its prediction to the velocity."""
        level_count = len(self.schedule.alphas_cumprod)
        timestep = (level_count - 1 - t.double() * level_count).round(decimals=3).clamp_min(0).float()
        if self._unet.config.time_embedding_type == "learned":  # An embedding table accepts only integers.
            timestep = timestep.round().long()
        labels = None if self._unet.class_embedding is None else self._rows[y]
        # A model that learns its variance returns it in additional channels.
        output = self._unet(x.float(), timestep, labels, **network_arguments).sample[:, : x.shape[1]].double()

        coefficients = self.schedule.at(reshape_per_sample(t.double(), x))
        alpha, beta = coefficients.alpha, coefficients.beta
        noisy = x.double()
        if self._prediction == "epsilon":
            clean = (noisy - beta * output) / alpha
            noise = output
        elif self._prediction == "sample":
            clean = output
            noise = (noisy - alpha * output) / beta
        else:
            clean = alpha * noisy - beta * output
            noise = beta * noisy + alpha * output
        return coefficients.compute_velocity(clean, noise).to(x.dtype)
