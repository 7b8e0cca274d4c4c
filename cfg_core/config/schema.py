"""The schema of a study config. docs/reference/config.md is generated from the fields' descriptions."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cfg_core.analysis.sequential import INITIAL_SEED_COUNT
from cfg_core.config.condition_values import join_by_condition, split_by_condition
from cfg_core.config.distillation import DistillConfig
from cfg_core.config.ranges import SearchRange, SweepRange
from cfg_core.config.sampler_space import SamplerSearchSpace, build_searchable_validator, find_ranges, is_range
from cfg_core.data.config import DataConfig
from cfg_core.errors import InputError
from cfg_core.evaluation.config import ScoreConfig
from cfg_core.flow.guidance import Guidance
from cfg_core.flow.loss import TimeSampling
from cfg_core.flow.pass_count import MAX_STEP_COUNT
from cfg_core.flow.sampling import Sampler, build_guidance
from cfg_core.flow.schedules import AnySchedule
from cfg_core.models.config import ModelConfig
from cfg_core.registry import GUIDANCE, SCHEDULES, SOLVERS
from cfg_core.training.posthoc_ema import TRACKED_LENGTHS
from cfg_core.utils.base_config import (
    BaseConfig,
    ComponentConfig,
    Number,
    OneOrMany,
    PositiveCount,
    Probability,
    remove_duplicates,
    serialize_config,
    to_nonempty_list,
)
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

MAX_SAMPLE_COUNT = 1_000_000
# These fields of `TrainConfig` control how training is executed, and do not enter a model's cache key.
# `PrecisionPolicy` enforces `bf16`.
EXECUTION_FIELDS = {"workers", "gpus", "cpus", "accumulate", "bf16", "snapshot_seconds"}

_MAX_SEED_COUNT = 1000
_DEFAULT_STEPS = (10,)
_SWEEPABLE_MODEL_FIELDS = ["net", "width", "depth", "predicts", "dropout"]
_RESERVED_OPTION_NAMES = ("conditions", "seeds", "w")
# The log-scale positions of the two interior initial weights. Score curves have the highest curvature at low w.
_INITIAL_WEIGHT_FRACTIONS = (0.29, 0.57)
_LOCAL_WEIGHT_FACTOR = 1.4
# A search extends its range by multiplying the upper bound, or dividing the lower bound, by each of these in turn.
_RANGE_EXTENSION_FACTORS = (2, 4, 8)
_MAX_WEIGHT = 100

Weight = Annotated[Number, Field(ge=-_MAX_WEIGHT, le=_MAX_WEIGHT)]


def _build_type_validator(annotation: Any) -> Callable[[Any], Any]:
    """Return a validator for one member of a union. Unlike pydantic's, its errors do not list the other members."""
    adapter = TypeAdapter(annotation)

    def validate_value(value: Any) -> Any:
        """Return `value` validated as `annotation`, or raise `InputError`."""
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise InputError(BaseConfig.format_validation_error(error)) from None

    return validate_value


def _build_values_or_range_validator(item_type: Any) -> Callable[[Any], Any]:
    """Return a validator for one or more values of `item_type`, or for a search range with bounds of that type."""
    validate_items = _build_type_validator(OneOrMany[item_type])

    def validate_values_or_range(value: Any) -> Any:
        """Return a `SearchRange` for `{search: [low, high]}`, and otherwise a tuple of validated values."""
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if not is_range(value):
            return validate_items(value)

        search_range = value if isinstance(value, SearchRange) else SearchRange.from_mapping(value)
        validate_items(search_range.bounds)
        return search_range

    return validate_values_or_range


_validate_probabilities = _build_type_validator(OneOrMany[Probability])
_validate_weights = _build_type_validator(OneOrMany[Weight])
_validate_seed_count = _build_type_validator(Annotated[PositiveCount, Field(le=_MAX_SEED_COUNT)])
_validate_seed_list = _build_type_validator(OneOrMany[Annotated[int, Field(ge=0)]])

_StepCount = Annotated[PositiveCount, Field(le=MAX_STEP_COUNT)]
_PositiveNumber = Annotated[Number, Field(gt=0)]
_EmaLength = Annotated[Number, Field(ge=TRACKED_LENGTHS[0], le=TRACKED_LENGTHS[-1])]
_Method = Annotated[SerializeAsAny[ComponentConfig], BeforeValidator(build_searchable_validator(build_guidance))]
_Solver = Annotated[SerializeAsAny[ComponentConfig], BeforeValidator(build_searchable_validator(SOLVERS.build))]


class WeightSearch(SearchRange):
    """The notation `sample.w={search: [low, high]}`, with which the guidance weights are chosen adaptively.

    Attributes:
        search: The bounds of the initial range.
        extend: Whether the search continues beyond a bound at which the optimum lies.
    """

    search: tuple[Weight, Weight]
    extend: bool = True

    @model_validator(mode="after")
    def _validate_upper_bound(self) -> Self:
        """Raise `ValueError` unless the upper bound of w is positive."""
        if self.search[1] <= 0:
            raise ValueError(
                f"the search must reach above 0, but got {format_config_value(self.search)}. A model follows its "
                "condition only at w > 0, so raise the upper bound."
            )
        return self

    @property
    def initial_weights(self) -> list[float]:
        """The weights that are evaluated first: up to four, in ascending order, which suffice to fit a curve.

        The last is the upper bound. The first is the lower bound, raised to at least min(1, upper bound / 4), since w <
        1 gives no guidance. The others lie between them on a log scale.
        """
        high = self.search[1]
        low = max(self.search[0], min(1, high / 4))
        interior_weights = [self.interpolate_weight(low, high, fraction) for fraction in _INITIAL_WEIGHT_FRACTIONS]
        return sorted({low, high, *interior_weights})

    def get_extension_weights(self) -> list[float]:
        """Return the weights outside the range that the search may try, the nearest to each bound first.

        They are 2, 4 and 8 times the upper bound, up to 100, and the same fractions of a positive lower bound.
        """
        if not self.extend:
            return []
        low, high = self.search
        higher_weights = [min(high * factor, _MAX_WEIGHT) for factor in _RANGE_EXTENSION_FACTORS]
        lower_weights = [low / factor for factor in _RANGE_EXTENSION_FACTORS if low > 0]
        return [*higher_weights, *lower_weights]

    @staticmethod
    def interpolate_weight(low: float, high: float, fraction: float = 0.5) -> float:
        """Return low · (high / low)^fraction, rounded to the second significant digit of min(high − low, low)."""
        decimal_count = 1 - math.floor(math.log10(min(high - low, low)))
        return round(low * (high / low) ** fraction, decimal_count)


class LocalWeightSearch(WeightSearch):
    """The notation `sample.w={search: [low, high], start: w}`, for a search near a known estimate of the best w.

    Attributes:
        start: The estimate.
    """

    start: Annotated[Weight, Field(gt=0)]

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest weight that the search may try, including any extension of its range."""
        weights = [*self.search, *self.get_extension_weights()]
        return min(weights), max(weights)

    @property
    def initial_weights(self) -> list[float]:
        """`start`, and the weights that are a factor of 1.4 below and above it, shifted to lie within `limits`."""
        low, high = self.limits
        centre = min(max(self.start, low * _LOCAL_WEIGHT_FACTOR), high / _LOCAL_WEIGHT_FACTOR)
        weights = [float(f"{centre * _LOCAL_WEIGHT_FACTOR**power:.3g}") for power in (-1, 0, 1)]
        return sorted({min(max(w, low), high) for w in weights})


class SequentialSeeds(BaseConfig):
    """The notation `sweep.seeds={until_decided: N}`, with which seeds are added until the ranking is decided.

    Attributes:
        until_decided: The maximum number of seeds for a trial.
    """

    until_decided: Annotated[PositiveCount, Field(ge=INITIAL_SEED_COUNT, le=_MAX_SEED_COUNT)]


class TrainConfig(BaseConfig):
    """The `train` section: the optimization hyperparameters, and the resources for training one model."""

    steps: PositiveCount | None = Field(
        None, description="The number of optimizer steps. The default depends on the data."
    )
    batch_size: PositiveCount | None = Field(
        None, description="The batch size, summed over all workers. The default depends on the data."
    )
    lr: _PositiveNumber | None = Field(None, description="The peak learning rate. The default depends on the network.")
    warmup: Probability = Field(
        0.05, description="The fraction of the steps over which the learning rate rises to its peak."
    )
    weight_decay: Annotated[Number, Field(ge=0)] = Field(0.0, description="The decoupled weight decay.")
    clip: _PositiveNumber = Field(1.0, description="The maximum norm of the gradient.")
    ema: Annotated[Number, Field(ge=0, lt=1)] = Field(
        0.995,
        description="The decay of the exponential moving average (EMA) of the weights. At step n, it is at most (1 "
        "+ n) / (10 + n).",
    )
    time_sampling: TimeSampling = Field(
        "uniform", description="The distribution of the training times t: `uniform` or `logit_normal`."
    )
    lr_schedule: Literal["cosine", "constant"] = Field(
        "cosine",
        description="The learning rate after the warm-up: `cosine` decays to 0, and `constant` stays at the peak.",
    )
    optimiser: Literal["adamw", "muon"] = Field(
        "adamw", description="`adamw` or `muon`. Muon usually takes a U-Net to the same loss in fewer steps."
    )
    init: str | None = Field(
        None,
        min_length=1,
        coerce_numbers_to_str=True,
        description="The path or URI of a checkpoint or an output directory whose weights start the training.",
    )
    bf16: bool = Field(
        True,
        description="Whether to train and sample in bfloat16 on hardware that supports it. Scoring never uses "
        "bfloat16.",
    )
    accumulate: PositiveCount = Field(
        1, description="The number of gradient accumulation steps into which each worker splits its part of a batch."
    )
    workers: PositiveCount = Field(1, description="The number of data-parallel workers for each model.")
    gpus: Probability | None = Field(
        None,
        description="The GPUs for each worker and evaluation task: 0, 1 or a fraction such as 0.25. The default is "
        "1 if there is a GPU.",
    )
    cpus: PositiveCount | None = Field(
        None,
        description="The threads for each worker and evaluation task. The default is as many as fit, up to 8. With "
        "`engine=local`, it applies to the whole process and defaults to torch's thread count.",
    )
    snapshot_seconds: _PositiveNumber = Field(
        120.0, description="The interval between the snapshots from which interrupted training resumes."
    )

    format_1_fields = (
        "steps batch_size lr warmup weight_decay clip ema time_sampling accumulate workers gpus cpus snapshot_seconds"
    )

    @model_validator(mode="after")
    def _validate_parallelism(self) -> Self:
        """Raise `ValueError` if several workers have fractional GPUs, or if `batch_size` < `workers` × `accumulate`."""
        if self.workers > 1 and self.gpus not in (None, 0, 1):
            raise ValueError(
                f"gpus={self.gpus:g} is a fraction of a GPU, but workers={self.workers}, and NCCL cannot run two "
                "workers on one GPU. Set workers=1 or gpus=1."
            )
        micro_batch_count = self.workers * self.accumulate
        if self.batch_size and self.batch_size < micro_batch_count:
            raise ValueError(
                f"batch_size={self.batch_size} is less than workers × accumulate. "
                f"Set batch_size to at least {micro_batch_count}."
            )
        return self


def _parse_later_values(section: Any, key: str, parse: Callable[[Any], Any]) -> Any:
    """Return `section` with `parse` applied to each later condition's `key`. An error names it, as in `w.bold`."""
    later_key = f"later_{key}"
    if not isinstance(section, Mapping) or later_key not in section:
        return section
    values = {}
    for name, raw_value in section[later_key].items():
        try:
            values[name] = parse(raw_value)
        except InputError as error:
            raise InputError(f"{key}.{name}: {error}") from None
    return {**section, later_key: values}


def _parse_axis(section_class: type[BaseConfig], key: str, raw_values: Any) -> tuple[Any, ...] | SweepRange:
    """Return the range or the distinct values of the sweep axis `key`, validated as that field of `section_class`."""
    sweep_range = SweepRange.from_mapping(raw_values) if isinstance(raw_values, Mapping) else None
    values = []
    for raw_value in sweep_range.bounds if sweep_range else to_nonempty_list(raw_values):
        section = section_class.from_mapping({key: raw_value})
        values.append(getattr(section, key))

    if None in values:
        raise ValueError(f"{key}: a swept value cannot be null. Replace it with an explicit value.")
    return sweep_range or remove_duplicates(tuple(values))


class SweepConfig(BaseConfig):
    """The `sweep` section: the hyperparameters whose values require separately trained models."""

    p: Any = Field(
        (0.1, 0.2),
        description="The label-drop probabilities, as a list or `{range: [low, high]}`. With several conditions, "
        "`sweep.p.NAME` sets those of one condition.",
    )
    later_p: dict[str, Any] = Field(
        default_factory=dict,
        exclude=True,
        description="The value of `p` for each condition after the first, by name. Users write it as `p.NAME`.",
    )
    schedule: OneOrMany[AnySchedule] = Field(
        (SCHEDULES.build("linear"), SCHEDULES.build("cosine")), description="The noise schedules to train with."
    )
    seeds: Any = Field(
        3,
        description="The training seeds, as a number of seeds or a list. `{until_decided: N}` adds seeds until the "
        "ranking is decided, up to N.",
    )
    model: dict[str, Any] = Field(
        default_factory=dict,
        description="Lists or ranges of `net`, `width`, `depth`, `predicts` or `dropout`, as in "
        "`sweep.model.width=[64,128]`.",
    )
    train: dict[str, Any] = Field(
        default_factory=dict,
        description="Lists or ranges of `train` keys, as in `sweep.train.lr=[1e-3,3e-3]`. Add `log: true` to a "
        "range to search it on a log scale.",
    )
    trials: PositiveCount | None = Field(
        None,
        description="The number of points that Optuna evaluates. It is required if an axis is a range, and rejected "
        "otherwise.",
    )
    early_stop: bool = Field(
        False,
        description="Whether to stop the worse half of the trials after a quarter, and again after half, of their "
        "training.",
    )

    format_1_fields = "p schedule seeds model train trials early_stop"

    @field_validator("p")
    @classmethod
    def _parse_p(cls, p: Any) -> tuple[float, ...] | SweepRange:
        """Parse `sweep.p`, the label dropout probabilities: a mapping as a `SweepRange`, and numbers as a tuple."""
        if not isinstance(p, Mapping):
            return _validate_probabilities(p)
        sweep_range = SweepRange.from_mapping(p)
        _validate_probabilities(sweep_range.bounds)
        return sweep_range

    @model_validator(mode="before")
    @classmethod
    def _parse_later_p(cls, values: Any) -> Any:
        """Parse each later condition's dropout probabilities like those of the first."""
        return _parse_later_values(values, "p", cls._parse_p)

    @field_validator("seeds")
    @classmethod
    def _parse_seeds(cls, seeds: Any) -> tuple[int, ...] | SequentialSeeds:
        """Parse `sweep.seeds`: a mapping as `SequentialSeeds`, a list as the seeds, and a count N as 0 to N − 1."""
        if isinstance(seeds, Mapping):
            return SequentialSeeds.from_mapping(seeds)
        if isinstance(seeds, list | tuple):
            return _validate_seed_list(seeds)
        return tuple(range(_validate_seed_count(seeds)))

    @field_validator("model", "train")
    @classmethod
    def _parse_section_axes(cls, raw_axes: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Parse each entry of `sweep.model` or `sweep.train` as a tuple or a `SweepRange`. Reject unsweepable keys."""
        section_class: type[BaseConfig]
        if info.field_name == "model":
            section_class = ModelConfig
            sweepable_fields = _SWEEPABLE_MODEL_FIELDS
        else:
            section_class = TrainConfig
            sweepable_fields = [name for name in TrainConfig.model_fields if name not in {*EXECUTION_FIELDS, "init"}]

        axes = {}
        for key, raw_values in raw_axes.items():
            if key not in sweepable_fields:
                raise ValueError(
                    f"'{key}' cannot be swept. Use a key that changes the model: {', '.join(sweepable_fields)}."
                )
            axes[key] = _parse_axis(section_class, key, raw_values)
        return axes

    @model_validator(mode="after")
    def _validate_trials(self) -> Self:
        """Raise `ValueError` unless `trials` is set exactly when an axis is a range."""
        range_axes = [name for name, values in self.axes.items() if isinstance(values, SweepRange)]
        if range_axes and self.trials is None:
            raise ValueError(
                f"a range needs trials, and sweep.{range_axes[0]} is a range. "
                "Set sweep.trials to the number of points to evaluate."
            )
        if not range_axes and self.trials is not None:
            raise ValueError(
                f"trials={self.trials} needs a range to search. "
                "Give an axis as {range: [low, high]}, or remove sweep.trials."
            )
        return self

    @property
    def is_adaptive(self) -> bool:
        """Whether scores determine which models are trained: with `trials`, `early_stop` or `seeds.until_decided`."""
        return bool(self.trials or self.early_stop or self.max_seed_count)

    @property
    def max_seed_count(self) -> int | None:
        """The value of `seeds.until_decided`, or None if the seeds are fixed."""
        return self.seeds.until_decided if isinstance(self.seeds, SequentialSeeds) else None

    @property
    def initial_seeds(self) -> tuple[int, ...]:
        """The seeds with which every trial starts."""
        return tuple(range(INITIAL_SEED_COUNT)) if self.max_seed_count else self.seeds

    @property
    def axes(self) -> dict[str, Any]:
        """The values or the range of each axis, by its column name: "p", "p.*", "schedule", "model.*", "train.*".

        "p" and "schedule" are always present, and the seeds are not an axis.
        """
        model_axes = {f"model.{key}": values for key, values in self.model.items()}
        train_axes = {f"train.{key}": values for key, values in self.train.items()}
        later_axes = {f"p.{name}": values for name, values in self.later_p.items()}
        return {"p": self.p, **later_axes, "schedule": self.schedule, **model_axes, **train_axes}


class SampleConfig(BaseConfig):
    """The `sample` section: the hyperparameters that are varied for each trained model, and the sample count."""

    w: Any = Field(
        default_factory=lambda: {"search": (1, 5)},
        description="The guidance weights, as a list or `{search: [low, high]}`. A search extends its range if the "
        "best w lies at an end, unless it has `extend: false`. With `start: W`, it begins near W. With "
        "several conditions, `sample.w.NAME` sets those of one condition.",
    )
    later_w: dict[str, Any] = Field(
        default_factory=dict,
        exclude=True,
        description="The value of `w` for each condition after the first, by name. Users write it as `w.NAME`.",
    )
    guidance: OneOrMany[_Method] = Field(
        (GUIDANCE.build("cfg"),), description="The guidance methods, or references to your own rules."
    )
    solver: OneOrMany[_Solver] = Field((SOLVERS.build("midpoint"),), description="The ODE or SDE solvers.")
    steps: OneOrMany[_StepCount] = Field(_DEFAULT_STEPS, description="The numbers of solver steps.")
    passes: OneOrMany[_StepCount] | None = Field(
        None,
        description="Budgets of forward passes per sample, in place of `sample.steps`. Each method gets the most "
        "steps that fit each budget.",
    )
    grid: OneOrMany[AnySchedule | None] = Field(
        (None,), description="The schedules whose noise levels the solver follows. `null` is the model's own schedule."
    )
    count: Annotated[PositiveCount, Field(ge=2, le=MAX_SAMPLE_COUNT)] | None = Field(
        None, description="The number of samples in each cell. The default depends on the data."
    )
    keep: bool = Field(
        False,
        description="Whether to store the samples, so that a new feature space or metric does not sample them again.",
    )
    batch_size: PositiveCount | None = Field(
        None,
        description="The batch size for sampling. The default depends on the network and the device. It is 8 for a "
        "pipeline and 64 for your own sampler.",
    )
    options: dict[str, Any] = Field(
        default_factory=dict,
        description="Keyword arguments of a pipeline or of your own sampler. The study tries each value of a list, "
        "and searches `{search: [low, high]}`.",
    )
    shift: Annotated[Any, BeforeValidator(_build_values_or_range_validator(_PositiveNumber))] = Field(
        (1.0,),
        description="The time shift of SD3 and FLUX, as a list or a search. A shift above 1 moves the steps towards "
        "high noise.",
    )
    ema: Annotated[Any, BeforeValidator(_build_values_or_range_validator(_EmaLength | None))] = Field(
        (None,),
        description="Post-hoc EMA lengths from 0.01 to 0.25, as a list or a search. `null` is the average that "
        "`train.ema` defines.",
    )
    budget: PositiveCount | None = Field(
        None,
        description="The maximum number of forward passes for all cells of the study together. Training is not "
        "counted.",
    )

    format_1_fields = "w guidance solver steps grid count keep batch_size"

    @field_validator("w")
    @classmethod
    def _parse_weights(cls, w: Any) -> tuple[float, ...] | WeightSearch:
        """Parse `sample.w`: a mapping as a `WeightSearch`, and one or more numbers as an ascending tuple."""
        if isinstance(w, Mapping):
            search_class = LocalWeightSearch if "start" in w else WeightSearch
            return search_class.from_mapping(w)
        return tuple(sorted(_validate_weights(w)))

    @model_validator(mode="before")
    @classmethod
    def _parse_later_weights(cls, values: Any) -> Any:
        """Parse each later condition's weights like those of the first."""
        return _parse_later_values(values, "w", cls._parse_weights)

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` unchanged. Reject a reserved or non-identifier name, an empty list or an invalid range."""
        for name, values in options.items():
            if not name.isidentifier() or name in _RESERVED_OPTION_NAMES:
                raise ValueError(
                    f"{name!r} cannot be the name of an option. "
                    f"Use a Python identifier other than {', '.join(_RESERVED_OPTION_NAMES)}."
                )
            if values == []:
                raise ValueError(f"{name} is an empty list. Give a value, a list of values or {{search: [low, high]}}.")

        find_ranges(options)  # Raises an error for an invalid range.
        return options

    @model_validator(mode="after")
    def _validate_samplers(self) -> Self:
        """Reject an invalid combination of sampler keys, and an adaptive solver together with `budget` or `passes`."""
        if self.passes and self.steps != _DEFAULT_STEPS:
            raise ValueError(
                f"passes={format_config_value(self.passes)} determines the steps of each method, but "
                f"steps={format_config_value(self.steps)} is also set. Remove one of the two."
            )

        samplers = self.build_samplers()  # Raises an error for an invalid combination, with or without a budget.
        for sampler in samplers:
            for key, value in (("budget", self.budget), ("passes", self.passes)):
                if value and sampler.solver.adaptive:
                    raise ValueError(
                        f"{key}={format_config_value(value)} needs a solver with fixed steps, since the forward passes "
                        f"of {sampler.solver.name} are not known in advance. Remove that solver or sample.{key}."
                    )
        return self

    def build_option_spaces(self) -> list[SamplerSearchSpace]:
        """Return an external sampler's search spaces: one for each distinct combination of the lists in `options`."""
        axes = [values if isinstance(values, list) else [values] for values in self.options.values()]
        options_by_hash = {}
        for combination in product(*axes):
            options_by_hash[compute_hash(combination)] = dict(zip(self.options, combination, strict=True))
        return [SamplerSearchSpace({"options": options}) for options in options_by_hash.values()]

    def build_search_spaces(self) -> list[SamplerSearchSpace]:
        """Return a flow model's search spaces: one for each combination of the sampling hyperparameters except w.

        The weights of later conditions are among those hyperparameters.
        An adaptive solver ignores `steps` and `shift`, so it is not combined with their values. With `passes`, each
        space has a "pass_budget", and its "steps" is a placeholder until the plan fits it to a model.
        """
        shifts = (self.shift,) if isinstance(self.shift, SearchRange) else self.shift
        ema_lengths = (self.ema,) if isinstance(self.ema, SearchRange) else self.ema

        spaces = []
        for guidance, solver, grid, ema in product(self.guidance, self.solver, self.grid, ema_lengths):
            discretizations = [(1, 1.0)] if SOLVERS[solver.name].adaptive else product(self.steps, shifts)
            for steps, shift in discretizations:
                values = {
                    "guidance": guidance,
                    "solver": solver,
                    "steps": steps,
                    "grid": grid,
                    "shift": shift,
                    "ema": ema,
                }
                spaces += [SamplerSearchSpace(values | weights) for weights in self._list_later_weights(guidance)]

        if not self.passes:
            return spaces
        combinations = product(spaces, self.passes)
        return [SamplerSearchSpace(space.values | {"pass_budget": pass_budget}) for space, pass_budget in combinations]

    def _list_later_weights(self, guidance: ComponentConfig) -> list[dict[str, Any]]:
        """Return a search space's entry "w" for each combination of the later conditions' weights or ranges.

        With one condition, there is no such entry. A method without a weight has only the weights 1.
        """
        if not self.later_w:
            return [{}]
        if isinstance(guidance, Guidance) and not guidance.has_weight:
            return [{"w": dict.fromkeys(self.later_w, 1.0)}]
        axes = [(values,) if isinstance(values, SearchRange) else values for values in self.later_w.values()]
        return [{"w": dict(zip(self.later_w, weights, strict=True))} for weights in product(*axes)]

    def build_samplers(self) -> list[Sampler]:
        """Return the samplers of all search spaces. A space with ranges contributes those of its extremes."""
        samplers = []
        for space in self.build_search_spaces():
            samplers += [extreme.sampler for extreme in space.get_extremes()]
        return samplers

    def get_guidance_methods(self) -> list[Guidance]:
        """Return the distinct guidance methods of `build_samplers`, in order."""
        return list(dict.fromkeys(sampler.guidance for sampler in self.build_samplers()))


class StudyConfig(BaseConfig):
    """The complete config of a study."""

    name: str = Field(
        min_length=1,
        max_length=100,
        coerce_numbers_to_str=True,
        description="The name of the output directory and of the MLflow experiment. The default is the name of the "
        "preset, the config file or the data. It does not change the directory if `out` is set, or if the study is "
        "given as an output directory.",
    )
    out: str | None = Field(
        None,
        min_length=1,
        coerce_numbers_to_str=True,
        description="The output directory, as a path or a URI such as `s3://bucket/study`. The default is "
        "`reports/NAME`.",
    )
    engine: Literal["ray", "local"] | None = Field(
        None,
        description="`ray` runs tasks in parallel on Ray, and `local` runs them in the calling process. The "
        "commands default to `ray`. `cfg_core.run` defaults to `ray` if you have called `ray.init`, and "
        "otherwise to `local`.",
    )
    tracking: bool = Field(
        True, description="Whether to log the study to MLflow. If it is false, MLflow is not imported."
    )
    data: DataConfig = Field(DataConfig(), description="The real data that models are trained on and compared with.")
    model: ModelConfig = Field(ModelConfig(), description="The network to train, or the existing model to evaluate.")
    train: TrainConfig = Field(TrainConfig(), description="The optimizer and the resources for training one model.")
    sweep: SweepConfig = Field(
        SweepConfig(),
        description="The hyperparameters that need separately trained models. Each combination is a trial.",
    )
    sample: SampleConfig = Field(
        SampleConfig(), description="The ways of sampling each model. Every combination is sampled."
    )
    score: ScoreConfig = Field(ScoreConfig(), description="The metrics, the objective and the constraints.")
    distill: DistillConfig | None = Field(None, description="The students that `cfg-core distill` trains.")

    format_1_fields = "out data model train sweep sample score"

    @field_validator("sweep", "sample", mode="before")
    @classmethod
    def _split_by_condition(cls, section: Any, info: ValidationInfo) -> Any:
        """Divide `sweep.p` or `sample.w` among `data.conditions`."""
        names = [condition.name for condition in info.data.get("data", DataConfig()).conditions]
        if info.field_name == "sweep":
            return split_by_condition(section, SweepConfig, "p", names)
        return split_by_condition(section, SampleConfig, "w", names)

    def to_dict(self) -> dict[str, Any]:
        """Return all config values, in the nested form of a study file."""
        values = serialize_config(self)
        names = [condition.name for condition in self.data.conditions]
        for section_name, key in (("sweep", "p"), ("sample", "w")):
            values[section_name] = join_by_condition(values[section_name], key, names)
        return values
