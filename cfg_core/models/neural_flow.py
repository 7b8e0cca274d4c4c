"""The flow that a network parameterizes, with Gaussian preconditioning."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.flow.loss import Prediction
from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Schedule, reshape_per_sample
from cfg_core.models.condition_space import BoundNetwork, ConditionSpace
from cfg_core.models.module import FlowModule
from cfg_core.models.networks.preconditioning import FittedGaussian
from cfg_core.models.prompted import Prompted, PromptSpace, VectorSpace
from cfg_core.utils.acceleration import compile_with_fallback, wrap_with_fixed_batch_size

NO_PROMPTS_MESSAGE = "This model was trained on labels, so it accepts no prompts. Sample it with class labels."

# An error in ẑ causes an unbounded velocity at t = 1, as an error in ε̂ does at t = 0, so divisors are clamped.
_MIN_DIVISOR = 0.05

# A CPU is fastest while the activations fit in its cache, and a GPU is fastest with larger batches.
_CPU_MLP_BATCH_SIZE = 512
_CPU_IMAGE_BATCH_POSITIONS = 2**14
_CPU_SERIES_BATCH_POSITIONS = 2**15  # The series network merges adjacent positions in its first layer.
_GPU_BATCH_MULTIPLIER = 32


class NeuralFlow(FlowModule):
    """The exact velocity field of a Gaussian fitted to the data, plus a correction from `net(x, t, y)`.

    The network's input is standardised to unit variance. The names of the instance attributes are checkpoint keys or
    are hashed by `compute_fingerprint`, and must not change (see `FlowModule`).

    Args:
        net: The network, which returns a tensor of the shape of x.
        shape: The shape of one sample.
        classes: The number of classes, which is also the null label.
        schedule: The noise schedule.
        prediction: The estimate that the network corrects: the Gaussian's velocity, clean sample or noise.
        p: The probability of label dropout in training.
        embedding: The length of a condition's embedding, or 0 if the conditions are class labels. A model with
            embeddings is sampled through `bind_embeddings`.
        takes_vectors: Whether the embeddings are vector conditions instead of prompts.

    Attributes:
        gaussian: The mean and standard deviation of the data.
        prompt_space: The module that standardises embeddings and appends the null condition, or None for class labels.
        compute_dtype: The autocast dtype of `net`.
        compiled_net: The compiled function that is called instead of `net`, if any.
    """

    accepts_shared_time = True

    def __init__(
        self,
        net: nn.Module,
        shape: tuple[int, ...],
        classes: int,
        schedule: Schedule,
        prediction: Prediction,
        p: float,
        embedding: int = 0,
        takes_vectors: bool = False,
    ) -> None:
        super().__init__()
        self.net = net
        self.gaussian = FittedGaussian(shape)
        self.prompt_space: PromptSpace | VectorSpace | ConditionSpace | None
        self.prompt_space = _build_prompt_space(embedding, takes_vectors)
        self.shape = shape
        self.null_label = classes
        self.schedule = schedule
        self.prediction = prediction
        self.p = p
        self.compute_dtype = torch.float32
        self.compiled_net: Callable[..., Tensor] | None = None

    @property
    def device(self) -> torch.device:
        return self.gaussian.mean.device

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling, which depends on the network type, the sample size and the device."""
        position_count = math.prod(self.shape[1:])
        sample_ndim = getattr(self.net, "sample_ndim", 3)  # A custom network is treated as an image network.
        if sample_ndim is None:
            batch_size = _CPU_MLP_BATCH_SIZE
        elif sample_ndim == 2:
            batch_size = max(1, _CPU_SERIES_BATCH_POSITIONS // position_count)
        else:
            batch_size = max(1, _CPU_IMAGE_BATCH_POSITIONS // position_count)
        return batch_size if self.device.type == "cpu" else batch_size * _GPU_BATCH_MULTIPLIER

    def use_bf16(self, casts_weights: bool) -> None:
        """Run `net` under bfloat16 autocast. The preconditioning stays in float32.

        Args:
            casts_weights: Whether to cast the linear and convolutional weights in place, which saves a cast in every
                call. It is valid only for weights that are no longer trained.
        """
        self.compute_dtype = torch.bfloat16
        if not casts_weights:
            return
        for layer in self.net.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                layer.bfloat16()

    def use_compiler(self, on_failure: Callable[[str], None]) -> None:
        """Compile `net`. If compilation fails, call `on_failure` with the reason and fall back to eager mode.

        If the flow is in eval mode, the compiled network is called with the fixed batch size `batch_rows`.
        """
        compiled_net = compile_with_fallback(self.net, on_failure)
        self.compiled_net = compiled_net if self.training else wrap_with_fixed_batch_size(compiled_net, self.batch_rows)

    def bind_embeddings(self, embeddings: Tensor) -> Flow:
        """Return a flow in which label i selects row i of `embeddings`, (K, E), and K is the null label.

        Raises:
            InputError: If the model was trained on class labels.
        """
        if self.prompt_space is None:
            raise InputError(NO_PROMPTS_MESSAGE)
        if isinstance(self.prompt_space, ConditionSpace):
            return BoundNetwork(self, self.prompt_space(embeddings.to(self.device)))
        return Prompted(self, self.prompt_space(embeddings.to(self.device)))

    def get_network(self) -> Any:
        """Return `net`."""
        return self.net

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the velocity for class labels `y`, or raise an `InputError` if the model takes embeddings."""
        if self.condition_order:
            raise InputError(
                f"This model has the condition(s) {', '.join(self.condition_order)}. Sample it with a mapping from "
                "each name to its values, or from model.bind_conditions(mapping)."
            )
        if isinstance(self.prompt_space, VectorSpace):
            raise InputError("This model was trained on vector conditions. Sample from model.conditioned(values).")
        if self.prompt_space is not None:
            raise InputError("This model was trained on captions. Sample from model.prompted([...]).")
        return self.conditioned_velocity(x, t, y, **network_arguments)

    def conditioned_velocity(
        self, x: Tensor, t: Tensor, y: Tensor, planes: Tensor | None = None, **network_arguments: Any
    ) -> Tensor:
        """Evaluate the velocity for conditions in the form that `net` accepts.

        On the linear path, the velocity is mean + slope · x_std + gain · net(x_std, t, y), where x_std is the
        standardised x. The first two terms are the Gaussian's velocity, and `prediction` determines the gain.

        Args:
            x: Noisy samples, (N, *shape).
            t: Times, (N,) or (1,).
            y: Labels, (N,), or embeddings, (N, E).
            planes: Image conditions, (N, P, H, W), which `net` receives as further channels of x. Its output for those
                channels is ignored.
            **network_arguments: Keyword arguments of `net`, which is not compiled for them.

        Returns:
            The velocities on `schedule`, (N, *shape), in the dtype of `x`.
        """
        input_dtype = x.dtype
        x = x.float()
        t = t.float()
        coefficients = self.schedule.at(reshape_per_sample(t, x))
        standardised, inverse_std = self.gaussian.standardise(x, coefficients)

        net = self.net if network_arguments else self.compiled_net or self.net
        net_input = standardised if planes is None else torch.cat([standardised, planes], 1)
        uses_autocast = self.compute_dtype != torch.float32
        # Inside a caller's autocast block, cached casts of the weights would be stale after an optimizer step.
        with torch.autocast(x.device.type, self.compute_dtype, cache_enabled=False) if uses_autocast else nullcontext():
            correction = net(net_input, t.expand(x.shape[0]).contiguous(), y, **network_arguments)
        if planes is not None:
            correction = correction[:, : x.shape[1]]

        data_std = self.gaussian.deviation
        if self.prediction == "velocity":
            gain = data_std * inverse_std * coefficients.scale
        elif self.prediction == "clean":
            gain = data_std / (1 - coefficients.linear_time).clamp_min(_MIN_DIVISOR)
        else:
            gain = -1 / coefficients.linear_time.clamp_min(_MIN_DIVISOR)
        slope = (coefficients.alpha * data_std.square() - coefficients.beta) * inverse_std
        linear_velocity = torch.addcmul(self.gaussian.mean, slope, standardised).addcmul(gain, correction.float())
        return coefficients.from_linear(linear_velocity, x).to(input_dtype)


def _build_prompt_space(embedding_size: int, takes_vectors: bool) -> VectorSpace | PromptSpace | None:
    """Return the module that prepares vector conditions or prompt embeddings, or None for class labels."""
    if takes_vectors:
        return VectorSpace()
    return PromptSpace(embedding_size) if embedding_size else None
