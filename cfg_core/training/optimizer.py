"""AdamW or Muon, gradient clipping and weight averaging, applied to all parameters in one flat buffer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from cfg_core.training.muon import MuonMatrix, apply_muon_update, select_muon_weights
from cfg_core.training.posthoc_ema import compute_power_ema_decay, solve_power_ema_exponent
from cfg_core.utils.matmul import compute_l2_norm

# Each parameter starts at a multiple of this many elements. The layout of stored snapshots depends on it.
_ALIGNMENT_ELEMENTS = 16
_ADAMW_BETA1 = 0.9
_ADAMW_BETA2 = 0.99
_ADAMW_EPS = 1e-8


def compute_max_ema_decay(step: int) -> float:
    """Return (1 + step) / (10 + step), the upper bound on the EMA decay at the zero-based `step`.

    This warm-up keeps the initial weights from dominating the average of a short run.
    """
    return (1 + step) / (10 + step)


def get_average_key(ema_length: float | None = None) -> str:
    """Return the key in `FlatOptimizer.state` of the power-function EMA of `ema_length`, or of the standard EMA."""
    return "average" if ema_length is None else f"average.{ema_length}"


class FlatOptimizer:
    """An optimizer that turns a network's trainable parameters into views of one flat buffer.

    Clipping, AdamW and each moving average are then single operations on P elements, where P includes padding.

    Args:
        network: The network to train, already on its device.
        weight_decay: The coefficient of decoupled weight decay.
        max_grad_norm: The global L2 norm to which the gradient is clipped.
        ema_decay: The decay of the standard EMA after its warm-up.
        ema_lengths: The lengths of additional power-function averages to track for post-hoc EMA.
        muon_dtype: If set, Muon updates the hidden weight matrices in this dtype, and AdamW all other parameters.

    Attributes:
        parameters: The trainable parameters by name, in buffer order.
        weights: The buffer that holds all parameters, (P,).
        gradient_and_loss: The gradient followed by the loss, (P + 1,), so that one all-reduce sums both.
        loss: A scalar view of the last element of `gradient_and_loss`.
        state: All tensors that a snapshot must store. The keys are part of the stored format.
    """

    def __init__(
        self,
        network: nn.Module,
        weight_decay: float,
        max_grad_norm: float,
        ema_decay: float,
        ema_lengths: Sequence[float] = (),
        muon_dtype: torch.dtype | None = None,
    ) -> None:
        self._weight_decay = weight_decay
        self._max_grad_norm = max_grad_norm
        self._ema_decay = ema_decay
        self._muon_dtype = muon_dtype

        # AdamW's parameters come first, so that they form a contiguous prefix of each buffer.
        muon_weights = set() if muon_dtype is None else select_muon_weights(network)
        trainable = [(name, parameter) for name, parameter in network.named_parameters() if parameter.requires_grad]
        self.parameters = dict(sorted(trainable, key=lambda item: item[1] in muon_weights))

        parameters = list(self.parameters.values())
        sizes = [math.ceil(parameter.numel() / _ALIGNMENT_ELEMENTS) * _ALIGNMENT_ELEMENTS for parameter in parameters]
        self.weights = parameters[0].new_zeros(sum(sizes))
        self.gradient_and_loss = self.weights.new_zeros(sum(sizes) + 1)
        self.loss = self.gradient_and_loss[-1]
        self._gradient = self.gradient_and_loss[:-1]
        momentum = torch.zeros_like(self.weights)
        variance = torch.zeros_like(self.weights)

        self._parameter_gradients: list[Tensor] = []
        self._muon_matrices: list[MuonMatrix] = []
        adamw_size = 0
        offset = 0
        for parameter, size in zip(parameters, sizes, strict=True):
            segment = slice(offset, offset + parameter.numel())
            offset += size

            # The views keep the parameter's memory format, such as channels-last.
            strides = torch.empty_like(parameter).stride()
            parameter.data = self.weights[segment].as_strided(parameter.shape, strides).copy_(parameter.data)
            self._parameter_gradients.append(self._gradient[segment].as_strided(parameter.shape, strides))

            if parameter in muon_weights:
                matrix = MuonMatrix(
                    weight=self.weights[segment].view(len(parameter), -1),
                    gradient=self._gradient[segment].view(len(parameter), -1),
                    momentum=momentum[segment].view(len(parameter), -1),
                )
                self._muon_matrices.append(matrix)
            else:
                adamw_size += size
        self._adamw_buffers = [buffer[:adamw_size] for buffer in (self.weights, self._gradient, momentum, variance)]

        self.state = {
            "weights": self.weights,
            "average": self.weights.clone(),
            "momentum": momentum,
            "variance": variance,
            "updates": self.weights.new_zeros(()),
        }
        self._ema_exponents = {get_average_key(length): solve_power_ema_exponent(length) for length in ema_lengths}
        for key in self._ema_exponents:
            self.state[key] = self.weights.clone()

    def backward(self, loss: Tensor, accumulate: bool) -> None:
        """Compute the gradients of the scalar `loss`, and write them and the loss to `gradient_and_loss`.

        With `accumulate`, they are added to the stored values instead of overwriting them.
        """
        gradients = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        self.store_gradients(gradients, loss.detach(), accumulate)

    def store_gradients(self, gradients: Sequence[Tensor], loss: Tensor, accumulate: bool) -> None:
        """Write `gradients` and `loss` to `gradient_and_loss`.

        Args:
            gradients: One gradient for each of `parameters`, in the same order.
            loss: The detached scalar loss.
            accumulate: Whether to add to the stored values instead of overwriting them.
        """
        write_tensors = torch._foreach_add_ if accumulate else torch._foreach_copy_
        write_tensors([*self._parameter_gradients, self.loss], [*gradients, loss])

    def update_weights(self, step: int, lr: float) -> None:
        """Update the weights with the clipped stored gradient at the learning rate `lr`, and update their averages.

        `step` is the zero-based index of this update, which determines the decay of the averages.
        """
        clip_divisor = (compute_l2_norm(self._gradient) / self._max_grad_norm).clamp_min(1)

        # The functional form avoids three seconds of imports in each worker, which the torch.optim classes trigger.
        weights, gradient, momentum, variance = self._adamw_buffers
        adamw(
            params=[weights],
            grads=[gradient],
            exp_avgs=[momentum],
            exp_avg_sqs=[variance],
            max_exp_avg_sqs=[],
            state_steps=[self.state["updates"]],
            fused=True,
            grad_scale=clip_divisor,
            amsgrad=False,
            beta1=_ADAMW_BETA1,
            beta2=_ADAMW_BETA2,
            lr=lr,
            weight_decay=self._weight_decay,
            eps=_ADAMW_EPS,
            maximize=False,
        )
        if self._muon_dtype is not None:
            clipped = [matrix._replace(gradient=matrix.gradient / clip_divisor) for matrix in self._muon_matrices]
            apply_muon_update(clipped, lr, self._weight_decay, self._muon_dtype)

        self._update_averages(step)

    def _update_averages(self, step: int) -> None:
        """Apply average ← decay · average + (1 − decay) · weights to the standard EMA and each power-function EMA."""
        decay = min(self._ema_decay, compute_max_ema_decay(step))
        self.state["average"].lerp_(self.weights, 1 - decay)
        for key, gamma in self._ema_exponents.items():
            self.state[key].lerp_(self.weights, 1 - compute_power_ema_decay(gamma, step + 1))
