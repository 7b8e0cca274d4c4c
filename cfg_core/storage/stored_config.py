"""A study's config after planning, as a manifest records it.

The schema in `cfg_core.config` resolves user code and applies the current rules, so it cannot validate the manifest of
any release on any machine. These classes type the keys that readers of results need, and load nothing. Each default
is the behaviour of the releases that did not write that key, and must never change.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_serializer,
    model_validator,
)


class _StoredSection(BaseModel):
    """An immutable part of a stored config, which also accepts and retains keys that it does not declare."""

    model_config = ConfigDict(frozen=True, extra="allow")


class StoredDataConfig(_StoredSection):
    """The `data` section."""

    source: str
    resize: str = "area"


class StoredModelConfig(_StoredSection):
    """The `model` section."""

    net: str | None = None
    pretrained: str | list[str] | None = None
    sampler: str | None = None
    samples: str | None = None

    @property
    def external_source(self) -> str | list[str] | None:
        """The first of `pretrained`, `sampler` and `samples` that is set, or None if the study trains its models."""
        return self.pretrained or self.sampler or self.samples or None


class StoredTrainConfig(_StoredSection):
    """The `train` section. `steps` and `batch_size` are None if they differ by trial, or if nothing is trained."""

    steps: int | None = None
    batch_size: int | None = None
    ema: float
    bf16: bool = False


class StoredSeedLimit(_StoredSection):
    """The value of `sweep.seeds` in a study that adds seeds until it is decided."""

    until_decided: int


class StoredSweepConfig(_StoredSection):
    """The `sweep` section."""

    seeds: list[int] | StoredSeedLimit

    @property
    def until_decided(self) -> int | None:
        """The maximum seed count of a sequential study, or None if the seeds are fixed."""
        return self.seeds.until_decided if isinstance(self.seeds, StoredSeedLimit) else None

    @property
    def all_seeds(self) -> list[int]:
        """The fixed seeds, or 0 to `until_decided` - 1 for a sequential study, which may stop before it uses all."""
        return list(range(self.seeds.until_decided)) if isinstance(self.seeds, StoredSeedLimit) else self.seeds


class StoredWeightSearch(_StoredSection):
    """The value of `sample.w` in a study that searches a range of w."""

    search: tuple[float, float]


class StoredSampleConfig(_StoredSection):
    """The `sample` section. With several conditions, `w` is that of the first."""

    w: list[float] | StoredWeightSearch
    count: int
    keep: bool = False
    batch_size: int | None = None
    budget: int | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @field_validator("w", mode="before")
    @classmethod
    def _select_first_condition(cls, w: Any) -> Any:
        """Return the first entry of a mapping by condition, and any other `w` unchanged."""
        return next(iter(w.values())) if isinstance(w, Mapping) and "search" not in w else w


class StoredScoreConfig(_StoredSection):
    """The `score` section. `model_dump` also gives the keys of the objective and the constraint."""

    tolerance: float | None = None
    judge: str | None = None
    reference: str | None = None
    alignment: str | Literal[False] | None = None
    metrics: list[str] | None = None
    real_count: int | None = None


class StoredConfig(_StoredSection):
    """All sections of the config. It is serialized exactly as it was read, since digests depend on that form."""

    name: str
    out: str
    tracking: bool = True
    data: StoredDataConfig
    model: StoredModelConfig
    train: StoredTrainConfig
    sweep: StoredSweepConfig
    sample: StoredSampleConfig
    score: StoredScoreConfig

    _values: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _store_input_values(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate `values` with `handler`, and retain a copy of the input mapping for `to_dict`."""
        config = handler(values)
        if isinstance(values, Mapping):
            config._values = dict(values)
        return config

    @model_serializer
    def to_dict(self) -> dict[str, Any]:
        """Return a copy of every recorded key in its recorded order, as in study.yaml, without added defaults."""
        return deepcopy(self._values)
