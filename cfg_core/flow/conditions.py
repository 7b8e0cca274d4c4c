"""Flows with a fixed table of conditions, in which a label selects a row and the conditions to drop from it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.callable_flow import validate_velocity
from cfg_core.flow.model import Flow
from cfg_core.utils.formatting import format_short_repr

# The values of N samples for each condition, by name. Captions are a list, and all other conditions a tensor.
ConditionValues = Mapping[str, Tensor | list[str]]
# Maps x, t and each condition's values, or None for a dropped condition, to the velocity.
ConditionFunction = Callable[..., Tensor]


class BoundFlow(Flow):
    """A model of K conditions together with M rows of values for them.

    Label i < M selects row i, and the null label M drops every condition. `drop_conditions` adds (M + 1) · 2^k to a
    label to drop only condition k, so guidance and the loss need nothing but integer labels.

    Args:
        model: The flow that provides the schedule, the shape, the condition names and the dropout probabilities.
        row_count: The number of rows, M.
    """

    def __init__(self, model: Flow, row_count: int) -> None:
        self.model: Any = model
        self.schedule = model.schedule
        self.shape = model.shape
        self.p = model.p
        self.later_p = dict(model.later_p)
        self.condition_order = model.condition_order
        self.accepts_shared_time = model.accepts_shared_time
        self.null_label = row_count

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def has_singular_end(self) -> bool:
        return self.model.has_singular_end

    @property
    def batch_rows(self) -> int:
        return self.model.batch_rows

    def get_network(self) -> Any:
        """Return the network of the wrapped model."""
        return self.model.get_network()

    def decode(self, x: Tensor) -> Tensor:
        """Convert solver outputs `x` to samples in the data's units, as the wrapped model does."""
        return self.model.decode(x)

    def drop_conditions(self, labels: Tensor, dropped: Tensor) -> Tensor:
        """Return the labels, (N,), that select the rows `labels`, (N,), without the conditions `dropped`, (N, K)."""
        drop_bits = (dropped.reshape(labels.shape[0], -1) * self._build_bit_values(labels)).sum(1)
        return labels + (self.null_label + 1) * drop_bits

    def velocity(self, x: Tensor, t: Tensor, y: Tensor, **network_arguments: Any) -> Tensor:
        """Return the velocity, (N, *shape), given the conditions that each label of `y`, (N,), selects."""
        drop_bits = y // (self.null_label + 1)
        rows = y - drop_bits * (self.null_label + 1)  # ONNX export cannot convert % with a symbolic batch size.
        is_null = rows == self.null_label
        dropped = (drop_bits[:, None] // self._build_bit_values(y) % 2 == 1) | is_null[:, None]
        return self._compute_velocity(x, t, rows.masked_fill(is_null, 0), dropped, **network_arguments)

    def _build_bit_values(self, labels: Tensor) -> Tensor:
        """Return 2^k for each condition k, (K,), on the device of `labels`."""
        return 2 ** torch.arange(len(self.condition_order), device=labels.device)

    @abstractmethod
    def _compute_velocity(self, x: Tensor, t: Tensor, rows: Tensor, dropped: Tensor, **arguments: Any) -> Tensor:
        """Return the velocity given the conditions in `rows`, (N,), except where `dropped`, (N, K), is True."""


class BoundFunction(BoundFlow):
    """A `BoundFlow` whose velocity is a function of a dictionary of conditions, in which a dropped one is None.

    Args:
        model: As in `BoundFlow`.
        function: It is called once for each group of samples that drop the same conditions.
        values: The M rows of each condition in `model.condition_order`.
    """

    def __init__(self, model: Flow, function: ConditionFunction, values: ConditionValues) -> None:
        super().__init__(model, count_condition_rows(values, model.condition_order))
        self.accepts_shared_time = False
        self._function = function
        self._values = values

    def _compute_velocity(self, x: Tensor, t: Tensor, rows: Tensor, dropped: Tensor, **arguments: Any) -> Tensor:
        """Call the function once for each distinct row of `dropped`, (N, K), and merge the velocities."""
        velocity = torch.empty_like(x)
        for pattern in dropped.unique(dim=0):
            is_in_group = (dropped == pattern).all(1)
            conditions = {}
            for name, is_dropped in zip(self.condition_order, pattern.tolist(), strict=True):
                conditions[name] = None if is_dropped else _select_rows(self._values[name], rows[is_in_group])
            group_x = x[is_in_group]
            group_velocity = self._function(group_x, t[is_in_group], conditions, **arguments)
            validate_velocity(group_velocity, group_x, "The model")
            velocity[is_in_group] = group_velocity.to(x.dtype)
        return velocity


def bind_conditions(model: Any, values: Mapping[str, Any]) -> BoundFlow:
    """Return the flow in which label i selects row i of `values`, or raise `InputError` if `model` takes none."""
    if not hasattr(model, "bind_conditions") or not model.condition_order:
        raise InputError(
            f"labels is a mapping of {', '.join(map(str, values))}, but this model has no named conditions. "
            "Pass a list of class indices."
        )
    return model.bind_conditions(values)


def _select_rows(values: Tensor | list[str], rows: Tensor) -> Tensor | list[str]:
    """Return the entries of `values` at `rows`. A tensor is moved to the device of `rows`."""
    if isinstance(values, Tensor):
        return values[rows.to(values.device)].to(rows.device)
    return [values[row] for row in rows.tolist()]


def validate_condition_names(values: Any, names: Sequence[str]) -> None:
    """Raise `InputError` unless `values` is a mapping whose keys are exactly the condition `names`."""
    if isinstance(values, Mapping) and set(values) == set(names):
        return
    actual = f"the keys {', '.join(map(str, values))}" if isinstance(values, Mapping) else format_short_repr(values)
    raise InputError(
        f"This model has the condition(s) {', '.join(names)}, but got {actual}. "
        "Pass a mapping from each condition's name to its values."
    )


def count_condition_rows(values: ConditionValues, names: Sequence[str]) -> int:
    """Return the number of rows of `values`.

    Raises:
        InputError: Unless `values` has exactly the conditions `names`, all with the same nonzero length.
    """
    validate_condition_names(values, names)
    lengths = {name: len(values[name]) for name in names}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        description = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"Each condition needs one value for each sample, but {description}.")
    return lengths[names[0]]


def convert_to_tensors(values: Mapping[str, Any]) -> ConditionValues:
    """Convert the arrays and lists of numbers in `values` to tensors, and sequences of strings to lists.

    Raises:
        InputError: If a value is neither, or has no dimension for the samples.
    """
    converted: dict[str, Tensor | list[str]] = {}
    for name, value in values.items():
        try:
            is_text = not isinstance(value, str) and isinstance(next(iter(value), None), str)
            converted[name] = list(value) if is_text else torch.as_tensor(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{name}={format_short_repr(value)} is invalid. Pass an array or a list with one entry for each sample."
            ) from None
    return converted


def resolve_weights(w: Any, names: Sequence[str], defaults: Sequence[float] = ()) -> tuple[float, dict[str, float]]:
    """Return the first condition's guidance weight, and those of the later conditions by name.

    Args:
        w: One number for every condition, a list with a number for each, or a mapping from names to numbers.
        names: The conditions in order. It is empty for a model whose only condition has no name.
        defaults: The weight of each condition that a mapping omits, in order. By default it is 1.

    Raises:
        InputError: If `w` names an unknown condition, has the wrong length or has a value that is not a number.
    """
    condition_count = max(1, len(names))
    defaults = defaults or [1.0] * condition_count
    if isinstance(w, Mapping):
        unknown_names = [str(name) for name in w if name not in names]
        if unknown_names:
            remedy = f"Use the names {', '.join(names)}." if names else "Pass one number."
            raise InputError(f"w: this model has no condition named {', '.join(unknown_names)}. {remedy}")
        weights = [w.get(name, default) for name, default in zip(names, defaults, strict=False)] or list(defaults)
    else:
        weights = list(w) if isinstance(w, list | tuple) else [w] * condition_count

    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != condition_count:
        raise InputError(
            f"w={format_short_repr(w)} is invalid. Pass one number, or one for each of {condition_count} condition(s)."
        )
    return numbers[0], dict(zip(names[1:], numbers[1:], strict=True))
