"""The base class of flows that are also torch modules."""

from torch import Tensor, nn

from cfg_core.flow.model import Flow


class FlowModule(nn.Module, Flow):
    """A `Flow` whose `forward` is its `velocity`.

    `cfg_core.load` and `cfg_core.load_diffusers` return subclasses, which a user's callable may hold. The names of
    those classes, of their documented methods and of their instance attributes are therefore hashed by
    `compute_fingerprint` and must not change.
    """

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Return the velocity, (N, *shape), at samples `x`, (N, *shape), times `t`, (N,), and labels `y`, (N,)."""
        return self.velocity(x, t, y)
