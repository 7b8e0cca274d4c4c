"""The `model` section of a study's config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from cfg_core.data.ingest import MAX_CLASS_COUNT
from cfg_core.flow.loss import Prediction
from cfg_core.models.codecs import Units
from cfg_core.models.external.discrete import parse_pretrained_schedule
from cfg_core.models.external.edm import EDM
from cfg_core.registry import NETS
from cfg_core.user_code import is_code_reference
from cfg_core.user_code.live import is_live_reference
from cfg_core.utils.base_config import BaseConfig, ComponentConfig, Number, OneOrMany, PositiveCount
from cfg_core.utils.formatting import format_config_value, format_short_repr

_EXTERNAL_MODEL_KEYS = ("pretrained", "sampler", "samples")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")
DtypeName = Literal["float32", "float16", "bfloat16"]


def is_weights_file(entry: str) -> bool:
    """Return True if `entry`, from `model.pretrained`, has the suffix of a weights file, such as .pt."""
    return entry.lower().endswith(_WEIGHT_SUFFIXES)


def _is_distinct_pair(value: Any) -> bool:
    """Return True if `value` is a list or tuple of exactly two unequal elements."""
    return isinstance(value, list | tuple) and len(value) == 2 and value[0] != value[1]


class ModelConfig(BaseConfig):
    """The architecture of the models to train, or the location and conventions of external models.

    A field is None if the user did not set it, and then has a default or is detected.
    """

    net: str | None = Field(
        None,
        description="`mlp`, `unet`, `dit`, `series`, or a factory for your own network. The default depends on the "
        "data.",
    )
    width: PositiveCount | None = Field(None, description="The network's width. The default depends on the network.")
    depth: PositiveCount | None = Field(None, description="The network's depth. The default depends on the network.")
    predicts: Prediction | None = Field(
        None,
        description="What the network predicts: `velocity`, `clean` or `noise`. The default is `velocity` for "
        "training, and is detected for an existing model.",
    )
    dropout: Annotated[Number, Field(ge=0, lt=1)] | None = Field(
        None,
        description="The dropout probability of the network's hidden activations in training. The default is 0, or "
        "your factory's default.",
    )
    pretrained: str | OneOrMany[str] | None = Field(
        None,
        description="An existing model, or a list of them: a factory, a diffusers pipeline, a diffusers "
        "`UNet2DModel` or a cfg-core checkpoint. The study then trains no flow model, and `sweep` does "
        "not apply.",
    )
    schedule: Annotated[SerializeAsAny[ComponentConfig], BeforeValidator(parse_pretrained_schedule)] | None = Field(
        None, description="The noise schedule of an existing model. It is detected by default."
    )
    null_label: int | None = Field(
        None,
        description="The label that selects an existing model's unconditional prediction. It is detected by default.",
    )
    checkpoints: OneOrMany[str] | None = Field(
        None,
        description="Files to compare, as a list or a glob. The factory in `model.pretrained` or `model.sampler` is "
        "called with each.",
    )
    sampler: str | None = Field(None, description="A factory for your own sampling function.")
    samples: str | None = Field(
        None, description="The path pattern of finished samples, such as `runs/{model}/cfg{w}.npz`."
    )
    classes: (
        Annotated[PositiveCount, Field(le=MAX_CLASS_COUNT)]
        | str
        | tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...]
        | None
    ) = Field(
        None,
        description="An existing model's class names in label order, as a list or a text file, or their number. The "
        "default is the data's classes.",
    )
    time: tuple[Number, Number] | None = Field(
        None,
        description="An existing model's time argument at noise and at data, such as `[999,0]`. It is detected by "
        "default.",
    )
    velocity_to: Literal["data", "noise"] | None = Field(
        None,
        description="Whether an existing model's velocity points to `data` or to `noise`. It is detected by default.",
    )
    units: Units | None = Field(
        None,
        description="The units of an existing model's samples: `standardised`, `own`, or the values of black and "
        "white, such as `[0,1]`. They are detected by default.",
    )
    codec: str | None = Field(
        None, description="The autoencoder in whose latent space the model works: a diffusers VAE, or a factory."
    )
    dtype: DtypeName | dict[str, DtypeName] | None = Field(
        None,
        description="A pipeline's dtype: `float32`, `float16`, `bfloat16`, or a mapping from component names to "
        "those. The default depends on the pipeline and the device.",
    )
    offload: Literal["model", "sequential"] | None = Field(
        None,
        description="`model` or `sequential`, to keep a pipeline's weights in CPU memory until a component or a "
        "layer needs them.",
    )

    format_1_fields = "net width depth predicts pretrained schedule null_label"

    @field_validator("net")
    @classmethod
    def _validate_net(cls, net: str | None) -> str | None:
        """Require `net` to be None, the name of a registered network, or a reference to a factory."""
        if net is not None and net not in NETS and not is_code_reference(net):
            raise ValueError(f"unknown network {net!r}. Choose from {NETS}, or set it to package.module:function.")
        return net

    @field_validator("time", mode="before")
    @classmethod
    def _validate_time(cls, value: Any) -> Any:
        """Require `model.time` to be None or two different values: the model's time at noise and at data."""
        if value is not None and not _is_distinct_pair(value):
            raise ValueError(
                "should be two different numbers, the model's time at noise and at data, such as [0,1] or [999,0], "
                f"not {format_short_repr(value)}"
            )
        return value

    @field_validator("units", mode="before")
    @classmethod
    def _validate_units(cls, value: Any) -> Any:
        """Require `model.units` to be None, "standardised", "own", or the two different values of black and white."""
        if value not in (None, "standardised", "own") and not _is_distinct_pair(value):
            raise ValueError(
                "should be standardised, own, or the values of black and white, such as [0,1], "
                f"not {format_short_repr(value)}"
            )
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _validate_dtype(cls, value: Any) -> Any:
        """Require `model.dtype` to be None, a `DtypeName`, or a mapping from pipeline components to those."""
        names = list(value.values()) if isinstance(value, Mapping) else [value]
        if value is not None and any(name not in get_args(DtypeName) for name in names):
            raise ValueError(
                f"should be one of {', '.join(get_args(DtypeName))}, or a mapping from component names to those, "
                f"such as {{transformer: float16}}, not {value!r}"
            )
        return value

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        """Validate that every key that is set applies to the same kind of model.

        At most one of `pretrained`, `sampler` and `samples` may be set. `sampler` must name a factory, and
        `checkpoints` requires exactly one factory. A violation raises a `ValueError`.
        """
        external_keys = [key for key in _EXTERNAL_MODEL_KEYS if getattr(self, key)]
        if len(external_keys) > 1:
            raise ValueError(f"set only one of {' and '.join(external_keys)}, since a study has one kind of model")
        if not self.pretrained and (self.schedule or self.null_label is not None):
            raise ValueError(
                "schedule and null_label apply only to model.pretrained. "
                "To choose the schedule of a model that the study trains, set sweep.schedule."
            )

        has_pretrained_factory = any(map(is_code_reference, self.sources))
        callable_keys = ["time", "velocity_to", "units"]
        if external_keys:  # A codec also applies to a model that the study trains.
            callable_keys.append("codec")
        for key in callable_keys:
            value = getattr(self, key)
            if value and not has_pretrained_factory:
                raise ValueError(
                    f"{key}={format_config_value(value)} applies only to a callable. "
                    f"Set model.pretrained to a factory, or remove model.{key}."
                )

        if self.classes and not external_keys:
            raise ValueError("classes applies only to an external model. Remove model.classes to train on the data.")
        if self.sampler and not is_code_reference(self.sampler):
            raise ValueError(
                f"sampler={self.sampler} is not a factory. Set it to package.module:function or file.py:function."
            )
        has_one_factory = self.sampler or (has_pretrained_factory and len(self.pretrained_entries) == 1)
        is_live = any(map(is_live_reference, (self.sampler, *self.pretrained_entries)))
        if self.checkpoints and (is_live or not has_one_factory):
            raise ValueError(
                "checkpoints requires exactly one factory that loads the files. "
                "Set model.pretrained or model.sampler to that factory."
            )
        return self

    @model_validator(mode="after")
    def _validate_edm_declarations(self) -> Self:
        """With `schedule=edm`, reject `predicts=velocity` and any `time` other than (sigma_max, sigma_min)."""
        if not isinstance(self.schedule, EDM):
            return self
        if self.predicts == "velocity":
            raise ValueError("predicts=velocity does not apply to schedule=edm. Set model.predicts to clean or noise.")
        if self.time not in (None, (self.schedule.sigma_max, self.schedule.sigma_min)):
            raise ValueError(
                f"time={format_config_value(self.time)} does not apply to schedule=edm, whose time is sigma. "
                "Set its range with 'model.schedule={name: edm, sigma_max: 80, sigma_min: 0.002}'."
            )
        return self

    @property
    def is_external(self) -> bool:
        """Whether the section names an external model, which the study does not train."""
        return any(getattr(self, key) for key in _EXTERNAL_MODEL_KEYS)

    @property
    def pretrained_entries(self) -> tuple[str, ...]:
        """The value of `pretrained` as a tuple, which is empty if it is not set."""
        if isinstance(self.pretrained, str):
            return (self.pretrained,)
        return self.pretrained or ()

    @property
    def sources(self) -> tuple[str, ...]:
        """The entries of `pretrained` that are a factory, a directory or a hub name."""
        return tuple(entry for entry in self.pretrained_entries if not is_weights_file(entry))
