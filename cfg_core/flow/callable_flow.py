"""An adapter from a plain callable `(x, t, y) -> velocity` to the `Flow` interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.determinism import get_random_state, validate_flow_determinism
from cfg_core.flow.model import Flow
from cfg_core.flow.schedules import Schedule

VelocityFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def validate_velocity(velocity: object, x: Tensor, source: str) -> None:
    """Raise `InputError` unless `velocity` is a tensor of the shape of `x`.

    `source` names the user code that returned it, for the error message.
    """
    if isinstance(velocity, Tensor) and velocity.shape == x.shape:
        return
    actual = f"shape {tuple(velocity.shape)}" if isinstance(velocity, Tensor) else type(velocity).__name__
    raise InputError(
        f"{source} returned {actual}. It must return a velocity tensor with the shape of x, {tuple(x.shape)}."
    )


@dataclass
class CallableFlow(Flow):
    """A flow whose velocity is a user's function.

    Attributes:
        function: Maps `x`, (N, *shape), `t`, (N,), and `y`, (N,), to the velocity, (N, *shape).
        schedule: The noise schedule on which `function` is defined.
        shape: The shape of one sample.
        function_null_label: The label that selects the unconditional field of `function`, or None if there is none.
            It may be any integer, including a negative one.
        input_device: The device on which `function` expects its inputs.
        null_label: A sentinel above every class index, which `velocity` replaces by `function_null_label`.
    """

    function: Callable[..., Tensor]
    schedule: Schedule
    shape: tuple[int, ...]
    function_null_label: int | None
    input_device: torch.device
    null_label: int = 2**62
    _was_called: bool = field(default=False, init=False)

    @property
    def device(self) -> torch.device:
        """The device on which `function` expects its inputs, `input_device`."""
        return self.input_device

    @property
    def batch_rows(self) -> int:
        """The default batch size for sampling: 64 for images, which have 3 or more dimensions, or else 512."""
        is_image = len(self.shape) > 2
        return 64 if is_image else 512

    def get_network(self) -> Any:
        """Return `function`."""
        return self.function

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the velocity (N, *shape) that `function` computes for `x`, `t` and the labels `y`.

        If the first call draws from a global random generator, further calls test that `function` is deterministic.

        Raises:
            InputError: If that test fails, the result has another shape, or `y` needs a null label that is not set.
        """
        if self._was_called:
            return self._call_function(x, t, y, **network_arguments)

        self._was_called = True
        random_state = get_random_state()
        velocity = self._call_function(x, t, y, **network_arguments)
        if get_random_state() != random_state:
            validate_flow_determinism(self, y, "model", x.dtype)
        return velocity

    def _call_function(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return `function(x, t, y)`, with the sentinel `null_label` in `y` replaced by `function_null_label`.

        Raises:
            InputError: If `y` contains the null label but `function` has none, or the result lacks the shape of `x`.
        """
        is_null = y == self.null_label
        if self.function_null_label is None and is_null.any():
            raise InputError(
                "null_label=None, but guidance requires the unconditional velocity. Set null_label to the label that "
                "selects the model's unconditional prediction."
            )
        velocity = self.function(x, t, y.masked_fill(is_null, self.function_null_label or 0), **network_arguments)
        validate_velocity(velocity, x, "The model")
        return velocity
