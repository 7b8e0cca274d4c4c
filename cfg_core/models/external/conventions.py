"""The conventions of a pretrained callable: the meaning of its inputs and of its output."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cfg_core.flow.loss import Prediction
from cfg_core.flow.schedules import Schedule
from cfg_core.models.codecs import Units
from cfg_core.models.external.discrete import DDPM, parse_pretrained_schedule
from cfg_core.models.external.edm import EDM
from cfg_core.models.external.flow_adapter import CallableFlow, Network, SigmaFlow, TimestepFlow
from cfg_core.utils.base_config import serialize_config


class Conventions(NamedTuple):
    """The conventions of a callable `network(x, t, y)`. The fields are the config keys of the same names in `model`.

    Attributes:
        schedule: The noise schedule.
        time: The callable's time argument at noise and at data.
        units: The value range of its samples.
        predicts: The quantity that it outputs.
        velocity_to: The direction of a predicted velocity, "data" or "noise".
    """

    schedule: Schedule | DDPM
    time: tuple[float, float]
    units: Units
    predicts: Prediction
    velocity_to: str

    @classmethod
    def from_values(
        cls, schedule: Any, predicts: Any, time: Any = None, units: Any = None, velocity_to: Any = None
    ) -> Self:
        """Parse config values, and use the default for each that is None.

        By default, `time` is the schedule's range, `units` is "standardised", and the velocity points in the direction
        of increasing model time. `velocity_to` is ignored unless `predicts` is "velocity".
        """
        schedule = parse_pretrained_schedule(schedule)
        noise_time, data_time = time or get_default_time(schedule)
        if predicts != "velocity" or not velocity_to:
            velocity_to = "data" if noise_time < data_time else "noise"
        if isinstance(units, list | tuple):
            units = tuple(map(float, units))
        return cls(
            schedule=schedule,
            time=(float(noise_time), float(data_time)),
            units=units or "standardised",
            predicts=predicts,
            velocity_to=velocity_to,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as config values, which `from_values` accepts."""
        return serialize_config(self._asdict())

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return the config values of those of `time`, `units` and `velocity_to` that differ from their defaults."""
        defaults = self.from_values(self.schedule, self.predicts).to_dict()
        defaults["velocity_to"] = self.from_values(self.schedule, self.predicts, self.time).velocity_to
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}

    def build_flow(self, network: Network, shape: tuple[int, ...], label_map: Tensor) -> CallableFlow:
        """Adapt `network` to the `Flow` interface. `shape` and `label_map` are as in `ExternalFlow`."""
        sign = 1 if self.velocity_to == "data" else -1
        if isinstance(self.schedule, DDPM):
            return TimestepFlow(network, self.predicts, shape, self.schedule, label_map, time=self.time, sign=sign)
        if isinstance(self.schedule, EDM):
            return SigmaFlow(network, self.predicts, shape, self.schedule, label_map)
        return CallableFlow(network, self.predicts, shape, self.schedule, label_map, time=self.time, sign=sign)


def get_default_time(schedule: Schedule | DDPM) -> tuple[float, float]:
    """Return the time at noise and at data that a model on `schedule` takes unless `model.time` is set."""
    if isinstance(schedule, DDPM):
        return schedule.last_timestep, 0
    if isinstance(schedule, EDM):
        return schedule.sigma_max, schedule.sigma_min
    return 0, 1


def build_label_map(class_count: int, null_label: int | None) -> Tensor:
    """Return the model's label for each class index, followed by its null label, (class_count + 1,).

    The classes have the labels 0, 1, ... in order, skipping `null_label`. If that is None, the last entry is 0.
    """
    class_labels = [label for label in range(class_count + 1) if label != null_label]
    return torch.tensor([*class_labels[:class_count], null_label or 0])
