"""Ensemble training: several small networks of one architecture share each forward and backward pass.

The step time of a small network is dominated by per-operation overhead, which the members of an ensemble share.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfg_core.models.networks.dropout import find_dropout_layers, use_dropout_seeds
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.models.students import StudentSpec
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker

# Only these networks keep all of their parameters in `nn.Linear` and `nn.Embedding` layers, which can be stacked.
_MAX_WIDTH_BY_NETWORK = {"mlp": 512, "series": 64}
_MAX_SERIES_LENGTH = 1024
_MAX_ENSEMBLE_PARAMETER_COUNT = 6_000_000  # Above this, the per-operation overhead is negligible.


def is_small_network(spec: TrainingSpec) -> bool:
    """Return True if `spec` trains a built-in MLP or series network whose step time is dominated by overhead.

    That is a flow within the width limits of `_MAX_WIDTH_BY_NETWORK`. A series must also be no longer than
    `_MAX_SERIES_LENGTH`. The student of such a flow is small too.
    """
    if isinstance(spec, StudentSpec):
        return isinstance(spec.teacher, FlowSpec) and is_small_network(spec.teacher)
    if not isinstance(spec, FlowSpec) or not isinstance(spec.net, str) or spec.net not in _MAX_WIDTH_BY_NETWORK:
        return False
    if (spec.width or 0) > _MAX_WIDTH_BY_NETWORK[spec.net]:
        return False
    return spec.net == "mlp" or spec.shape[1] <= _MAX_SERIES_LENGTH


def get_ensemble_key(spec: TrainingSpec) -> str:
    """Return a key that is equal for specs that differ only in `seed`, `init` and the conditions' dropout.

    It is also equal for students that differ only in their solver steps.
    """
    if isinstance(spec, StudentSpec):
        return spec.replace_fields(solver_steps=1).key
    later_p = {"later_p": dict.fromkeys(spec.get_later_p(), 0.0)} if spec.conditions else {}
    return spec.replace_fields(seed=0, p=0.0, init=None, **later_p).key


def can_share_ensemble(spec: TrainingSpec, other_spec: TrainingSpec, worker: Worker) -> bool:
    """Return True if `worker` can train `spec` and `other_spec` in one ensemble.

    They must be small networks without a text encoder that differ only in `seed`, `init` and `p`, and `worker` must use
    neither data parallelism nor gradient accumulation.
    """
    # A text-conditioned model learns a null embedding, which is a parameter outside any stackable layer.
    if not is_small_network(spec) or spec.data.text_encoder:
        return False
    # Beside vectors and series, an image condition has a convolutional encoder, which cannot be stacked either.
    if len(spec.shape) < 3 and any(condition.kind == "image" for condition in spec.conditions):
        return False
    is_batch_unsplit = worker.world_size * worker.accumulation_steps == 1
    return is_batch_unsplit and get_ensemble_key(other_spec) == get_ensemble_key(spec)


def get_max_ensemble_size(trainer: Trainer) -> int:
    """Return how many networks like that of `trainer` fit in `_MAX_ENSEMBLE_PARAMETER_COUNT`, and at least 1."""
    return max(1, _MAX_ENSEMBLE_PARAMETER_COUNT // len(trainer.optimizer.weights))


class _BatchedLinear(torch.autograd.Function):
    """M linear layers: `x`, (M, N, in), `weight`, (M, out, in), and `bias`, (M, out), give (M, N, out).

    The backward pass is explicit, because autograd returns the weight gradient transposed, which is slow to copy.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return x Wᵀ + b for each of the M layers, (M, N, out)."""
        ctx.save_for_backward(x, weight)
        return torch.baddbmm(bias[:, None], x, weight.mT)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the gradients of `x`, `weight` and `bias`. That of `x` is None if it is not required."""
        x, weight = ctx.saved_tensors
        grad_x = grad_output @ weight if ctx.needs_input_grad[0] else None
        return grad_x, grad_output.mT @ x, grad_output.sum(1)


class _StackedLayer(nn.Module):
    """Replaces an `nn.Linear` or `nn.Embedding` with one copy for each ensemble member, stacked along dimension 0.

    Args:
        layer: The layer to replace. Only its parameter shapes are used; the stacked parameters are uninitialized.
        member_count: The number of members, M.
        dtype: The dtype of a linear layer's parameters. An embedding keeps its dtype.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Module, member_count: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._is_embedding = isinstance(layer, nn.Embedding)
        for name, parameter in layer.named_parameters():
            stacked_dtype = parameter.dtype if self._is_embedding else dtype
            stacked = parameter.new_empty(member_count, *parameter.shape, dtype=stacked_dtype)
            self.register_parameter(name, nn.Parameter(stacked))

    def forward(self, x: Tensor) -> Tensor:
        """Apply member m's layer to the m-th of M equal chunks of `x`, (M · N, ...)."""
        weight = self.weight
        member_count = len(weight)
        if self._is_embedding:
            member_inputs = zip(x.chunk(member_count), weight, strict=True)
            return torch.cat([nn.functional.embedding(labels, table) for labels, table in member_inputs])

        member_rows = x.reshape(member_count, -1, x.shape[-1]).to(weight.dtype)
        return _BatchedLinear.apply(member_rows, weight, self.bias).view(*x.shape[:-1], -1)


class EnsembleTrainer:
    """Steps several trainers with one shared forward and backward pass.

    Each trainer keeps its batches, weights and optimizer, and gets the results of training alone up to rounding.

    Args:
        trainers: The members. `can_share_ensemble` must be True for their specs.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self._trainers = trainers
        template = trainers[0].network
        self._network = copy.deepcopy(template)
        self._network.compiled_net = None  # The compiled function would still call the first member's layers.
        for name, layer in template.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                self._network.set_submodule(name, _StackedLayer(layer, len(trainers), template.compute_dtype))
        self._dropout_layers = find_dropout_layers(self._network)
        self._stacked_parameters = [self._network.get_parameter(name) for name in trainers[0].optimizer.parameters]

        # Every step copies the members' weights into the stacked parameters. The copies are grouped by dtype, because
        # on CUDA, `_foreach_copy_` before torch 2.11 assumes that all targets have the dtype of the first.
        self._copy_targets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._copy_sources: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for member_index, trainer in enumerate(trainers):
            for stacked, parameter in zip(self._stacked_parameters, trainer.optimizer.parameters.values(), strict=True):
                self._copy_targets[stacked.dtype].append(stacked.detach()[member_index])
                self._copy_sources[stacked.dtype].append(parameter.detach())

    def train_step(self) -> None:
        """Run one training step of every member, and divide the elapsed time equally among them."""
        start_time = time.perf_counter()
        trainers = self._trainers
        spec = trainers[0].spec
        for dtype, targets in self._copy_targets.items():
            torch._foreach_copy_(targets, self._copy_sources[dtype])

        member_batches: list[Any] = [trainer.get_batch() for trainer in trainers]
        batch = member_batches[0]._make(torch.cat(tensors) for tensors in zip(*member_batches, strict=True))
        dropout_seeds = torch.cat([trainer.get_dropout_seeds() for trainer in trainers])
        with use_dropout_seeds(self._dropout_layers, dropout_seeds):
            losses = spec.compute_losses(self._network, batch).view(len(trainers), -1).sum(1) / spec.batch_size
        stacked_gradients = torch.autograd.grad(losses.sum(), self._stacked_parameters)

        gradients_by_parameter = [gradient.unbind() for gradient in stacked_gradients]
        gradients_by_member = zip(*gradients_by_parameter, strict=True)
        for trainer, gradients, loss in zip(trainers, gradients_by_member, losses.detach(), strict=True):
            trainer.optimizer.store_gradients(gradients, loss, accumulate=False)
            trainer.apply_gradients()

        seconds_per_member = (time.perf_counter() - start_time) / len(trainers)
        for trainer in trainers:
            trainer.elapsed_seconds += seconds_per_member
