"""Adapters that present prompts and vector conditions as labels to the loss, guidance and solvers."""

from typing import Any

import torch
from torch import Tensor, nn

from cfg_core.models.module import FlowModule

_MIN_EMBEDDING_STD = 0.01


class PromptSpace(nn.Module):
    """The standardisation of prompt embeddings, which have little variance within one data set.

    The names of this class and of its attributes are hashed by `compute_fingerprint` and must not change (see
    `FlowModule`). The attribute names are also checkpoint keys.

    Attributes:
        centre: The mean embedding, (E,).
        spread: The standard deviation over all embedding dimensions, a scalar.
        null: The learned embedding of the null prompt, (E,).
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(embedding_size))
        self.register_buffer("spread", torch.ones(()))
        self.null = nn.Parameter(torch.randn(embedding_size))

    def fit(self, embeddings: Tensor) -> None:
        """Set `centre` and `spread` from the training `embeddings`, (N, E)."""
        self.centre.copy_(embeddings.mean(0))
        self.spread.copy_((embeddings - self.centre).square().mean().sqrt().clamp_min(_MIN_EMBEDDING_STD))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Standardise `embeddings`, (K, E), and append the null prompt's embedding, giving (K + 1, E)."""
        return torch.cat([(embeddings - self.centre) / self.spread, self.null[None]])


class VectorSpace(nn.Module):
    """The counterpart of `PromptSpace` for vector conditions, which are already standardised and end in a 0.

    The null condition is (0, ..., 0, 1), which no real condition can equal. The network's weights on the last entry act
    as its learned embedding. The name of this class is hashed by `compute_fingerprint` and must not change (see
    `FlowModule`).
    """

    def fit(self, embeddings: Tensor) -> None:
        """Do nothing, since the data set standardises vector conditions."""

    def forward(self, embeddings: Tensor) -> Tensor:
        """Append the null condition to `embeddings`, (K, E), giving (K + 1, E)."""
        null_condition = nn.functional.pad(embeddings.new_ones(1, 1), (embeddings.shape[1] - 1, 0))
        return torch.cat([embeddings, null_condition])


class Prompted(FlowModule):
    """A `NeuralFlow` with a fixed set of conditions, in which label i selects the embedding `table[i]`.

    The names of this class and of its attributes are hashed by `compute_fingerprint` and must not change (see
    `FlowModule`).

    Attributes:
        model: The flow that accepts embeddings.
        table: The standardised embeddings, (K + 1, E). The last row is the null condition.
    """

    table: Tensor
    accepts_shared_time = True

    def __init__(self, model: Any, table: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("table", table)
        self.schedule = model.schedule
        self.shape = model.shape
        self.p = model.p
        self.null_label = len(table) - 1

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling, which is that of the wrapped `model`."""
        return self.model.batch_rows

    def decode(self, x: Tensor) -> Tensor:
        """Convert solver outputs `x` to samples in the data's units, as `TrainedFlow.decode` does."""
        return self.model.decode(x)

    def get_network(self) -> Any:
        """Return the network of the wrapped `model`."""
        return self.model.get_network()

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the wrapped model's velocity, with each label of `y` replaced by its row of `table`."""
        return self.model.conditioned_velocity(x, t, nn.functional.embedding(y, self.table), **network_arguments)
