"""Detection of sweep axes on which different values would train an identical model.

Such trials have identical scores, so the ranking would select one of them by its name alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cfg_core.config.ranges import SweepRange
from cfg_core.config.schema import SweepConfig
from cfg_core.config.training_space import Hyperparameters
from cfg_core.errors import InputError
from cfg_core.models.fingerprint import compute_full_fingerprint, use_deterministic_mode
from cfg_core.models.specs import FlowSpec
from cfg_core.training.optimizer import compute_max_ema_decay
from cfg_core.user_code import UserCode
from cfg_core.utils.formatting import format_config_value

# The corner points of a sweep, each with its training spec.
CornerSpecs = Sequence[tuple[Hyperparameters, FlowSpec]]


class _AxisCheck(NamedTuple):
    """The duplicate check for one sweep axis.

    Attributes:
        compute_effective_value: Returns the value that takes effect in training. Equal results mean equal models.
        dependencies: The other axes that influence the effective value.
        format_reason: Returns the cause of the duplicates and the remedy, as sentences for the error.
    """

    compute_effective_value: Callable[[FlowSpec], Hashable]
    dependencies: tuple[str, ...]
    format_reason: Callable[[FlowSpec], str]


def _compute_final_ema_limit(spec: FlowSpec) -> float:
    """Return the highest decay that the EMA warm-up allows at the last training step."""
    return compute_max_ema_decay(spec.steps - 1)


def _compute_effective_ema(spec: FlowSpec) -> float:
    """Return `spec.ema`, capped at the highest decay that the EMA warm-up reaches during training."""
    return min(spec.ema, _compute_final_ema_limit(spec))


def _format_ema_reason(spec: FlowSpec) -> str:
    """Return error text that says that the warm-up caps the EMA decay below `spec.ema`, and gives the remedies."""
    # The limit is rounded down, so that the printed value is itself accepted.
    max_decay = math.floor(_compute_final_ema_limit(spec) * 1e5) / 1e5
    required_step_count = math.ceil(round(9 * spec.ema / (1 - spec.ema), 3))  # Inverts `_compute_final_ema_limit`.
    return (
        f"The EMA decay warms up, and in {spec.steps:,} steps it reaches only {max_decay:g}. Sweep values up to "
        f"{max_decay:g}, or set train.steps={required_step_count} to reach {format_config_value(spec.ema)}."
    )


def _compute_effective_weight_decay(spec: FlowSpec) -> float:
    """Return `spec.weight_decay`, or 0 if the per-step factor 1 − lr · weight_decay rounds to 1 in float32."""
    return 0 if np.float32(1 - spec.lr * spec.weight_decay) == 1 else spec.weight_decay


def _format_weight_decay_reason(spec: FlowSpec) -> str:
    """Return error text that says that float32 rounds a small weight decay away, and gives the effective minimum."""
    return (
        "Each step multiplies the weights by 1 - train.lr × train.weight_decay, which float32 rounds to 1 if the "
        f"product is below 3e-8. Sweep 0 and values above {3e-8 / spec.lr:.2g}."
    )


def _compute_network_identity(spec: FlowSpec) -> Hashable:
    """Return a built-in network's size, or the fingerprint of a custom network, whose factory may ignore the size."""
    if not isinstance(spec.net, UserCode):
        return spec.width, spec.depth
    with use_deterministic_mode():
        return compute_full_fingerprint(spec.build_network().net)


def _format_network_reason(spec: FlowSpec) -> str:
    """Return error text that says that the factory in `model.net` ignores the swept size. `spec` is unused."""
    return (
        "The factory in model.net builds an identical network for each of them. Make the factory accept and use this "
        "argument, or remove the axis."
    )


_AXIS_CHECKS = {
    "train.ema": _AxisCheck(
        _compute_effective_ema, ("train.steps", "train.batch_size", "model.net"), _format_ema_reason
    ),
    "train.weight_decay": _AxisCheck(
        _compute_effective_weight_decay, ("train.lr", "model.net"), _format_weight_decay_reason
    ),
    "model.width": _AxisCheck(_compute_network_identity, ("model.net", "model.depth"), _format_network_reason),
    "model.depth": _AxisCheck(_compute_network_identity, ("model.net", "model.width"), _format_network_reason),
}


def validate_distinct_models(sweep: SweepConfig, corners: CornerSpecs) -> None:
    """Check that different values of each sweep axis train different models.

    Args:
        sweep: The config's `sweep` section.
        corners: Each point of `SweepSpace.get_corner_points`, with its training spec.

    Raises:
        InputError: If several values of an axis, or the upper part of an EMA range, would train the same model.
    """
    for axis in _AXIS_CHECKS:
        if axis in sweep.axes:
            _validate_axis(axis, corners, is_search=bool(sweep.trials))

    ema_values = sweep.axes.get("train.ema")
    if isinstance(ema_values, SweepRange):
        longest_spec = max((spec for _, spec in corners), key=lambda spec: (spec.steps, spec.ema))
        if ema_values.bounds[1] > _compute_final_ema_limit(longest_spec):
            raise InputError(
                "sweep.train.ema: the highest values of the range would all train the same model. "
                f"{_format_ema_reason(longest_spec)}"
            )


def _validate_axis(axis: str, corners: CornerSpecs, is_search: bool) -> None:
    """Raise `InputError` if two values of the sweep axis `axis` would train the same model.

    Values are compared within each combination of the axes that influence them. Duplicates in one combination are an
    error for a grid, but an Optuna search (`is_search`) is rejected only if every combination has them.
    """
    duplicates_by_group = [_find_duplicates(axis, specs) for specs in _group_specs(axis, corners)]
    if not any(duplicates_by_group):
        return
    # A search can sample any point of its ranges, so it is sufficient that the axis has an effect in one group.
    if is_search and not all(duplicates_by_group):
        return

    duplicates = next(filter(None, duplicates_by_group))
    field_name = axis.partition(".")[2]
    values = format_config_value([getattr(spec, field_name) for spec in duplicates])
    reason = _AXIS_CHECKS[axis].format_reason(duplicates[-1])
    raise InputError(f"sweep.{axis}: the values {values} would train the same model. {reason}")


def _group_specs(axis: str, corners: CornerSpecs) -> list[list[FlowSpec]]:
    """Return one group for each combination of the dependencies of `axis`, with one spec for each value of `axis`."""
    groups: dict[Hashable, dict[Hashable, FlowSpec]] = defaultdict(dict)
    for point, spec in corners:
        dependency_values = tuple(point.get(name) for name in _AXIS_CHECKS[axis].dependencies)
        groups[dependency_values].setdefault(point[axis], spec)
    return [list(group.values()) for group in groups.values()]


def _find_duplicates(axis: str, specs: Sequence[FlowSpec]) -> list[FlowSpec]:
    """Return the first set of two or more `specs` with the same effective value of `axis`, or an empty list."""
    specs_by_value = defaultdict(list)
    for spec in specs:
        specs_by_value[_AXIS_CHECKS[axis].compute_effective_value(spec)].append(spec)
    return next((group for group in specs_by_value.values() if len(group) > 1), [])
