"""The space of training hyperparameters that a sweep covers, and the training spec at each of its points."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

from cfg_core.config.defaults import apply_model_defaults, apply_train_defaults
from cfg_core.config.init_source import InitSource, SourceModel
from cfg_core.config.init_validation import validate_source_data, validate_source_model, validate_sweep_axes
from cfg_core.config.ranges import SweepRange
from cfg_core.config.schema import EXECUTION_FIELDS, StudyConfig, TrainConfig
from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.models.codecs import Codec
from cfg_core.models.config import ModelConfig
from cfg_core.models.size import validate_network_size
from cfg_core.models.specs import FlowSpec, GuidingClassifierSpec
from cfg_core.user_code import UserCode, is_code_reference

_GUIDE_LEARNING_RATE = 3e-3

# A value for each axis of the sweep, by the axis's name in `SweepConfig.axes`.
Hyperparameters = dict[str, Any]
SpecSelector = Callable[[FlowSpec, Iterable[FlowSpec]], FlowSpec]


class SweepSpace:
    """The points of a sweep, and the training spec at each.

    Args:
        config: The config, with its defaults applied.
        data: The description of the training data.
        codec: The codec in whose latent space the models are trained, if any.
        select_spec: Takes a spec and the specs of all seeds of its trial, and returns the spec to use instead.
        init_source: The source of `train.init`, if any.
    """

    def __init__(
        self,
        config: StudyConfig,
        data: DataInfo,
        codec: Codec | None,
        select_spec: SpecSelector,
        init_source: InitSource | None,
    ) -> None:
        self.init_source = init_source
        self._config = config
        self._data = data
        self._data_fields: dict[str, Any] = {"data": data, "flips": config.data.flips, "codec": codec}
        self._input_shape = codec.shape if codec else data.shape
        self._find_code = cache(partial(UserCode.from_reference, key="model.net"))
        self._has_valid_networks = False
        self._select_spec = select_spec

    def get_corner_points(self) -> list[Hyperparameters]:
        """Return every combination of the axes' values. A range contributes its two bounds."""
        axes = self._config.sweep.axes
        axis_values = [values.bounds if isinstance(values, SweepRange) else values for values in axes.values()]
        return [dict(zip(axes, combination, strict=True)) for combination in product(*axis_values)]

    def build_spec(self, point: Hyperparameters, seed: int = 0) -> FlowSpec:
        """Return the training spec at `point` for `seed`. The key of the spec for seed 0 identifies the trial.

        The first call also validates the networks at all corner points, which runs the custom ones. The spec passes
        through `select_spec`.

        Raises:
            InputError: If a network of the sweep is too large, a custom network fails on a test input, or the
                source of `train.init` has no compatible model for a trial and seed.
        """
        if not self._has_valid_networks:
            self._validate_networks()
            self._validate_init_source()
            self._has_valid_networks = True

        spec = self.replace_seed(self._create_spec(point), seed)
        return self._select_spec(spec, (self.replace_seed(spec, trial_seed) for trial_seed in self._seeds))

    def replace_seed(self, spec: FlowSpec, seed: int) -> FlowSpec:
        """Return `spec` with `seed`, and with the initial weights that `train.init` has for its trial and that seed."""
        if self.init_source is None:
            return spec.replace_fields(seed=seed)
        # Seed 0 identifies a trial even if the study does not train it, and the source may then lack it.
        source_seed = seed if seed in self._seeds else self._seeds[0]
        return spec.replace_fields(seed=seed, init=self.init_source.select_model(spec, source_seed).initial_weights)

    @cached_property
    def source_models(self) -> list[SourceModel]:
        """The distinct models of `train.init` from which any trial and seed of the sweep starts, or [] without it."""
        if self.init_source is None:
            return []
        models = {}
        for point in self.get_corner_points():
            spec = self._create_spec(point)
            for seed in self._seeds:
                model = self.init_source.select_model(spec, seed)
                models[model.file] = model
        return list(models.values())

    @property
    def _seeds(self) -> Sequence[int]:
        """All seeds that the study may train."""
        sweep = self._config.sweep
        return range(sweep.max_seed_count) if sweep.max_seed_count else sweep.initial_seeds

    def build_guide_spec(self, schedule: Any) -> GuidingClassifierSpec:
        """Return the training spec of the classifier that guides the models with `schedule`.

        It has the steps, batch size and EMA decay of the `train` section, ignoring sweep axes, and a fixed learning
        rate.
        """
        _, train = self._resolve_sections({})
        train_fields = train.model_dump(include={"steps", "batch_size", "ema"})
        return GuidingClassifierSpec(**train_fields, **self._data_fields, lr=_GUIDE_LEARNING_RATE, schedule=schedule)

    def _resolve_sections(self, point: Hyperparameters) -> tuple[ModelConfig, TrainConfig]:
        """Return the `model` and `train` sections with the values of `point` and their defaults."""

        def get_values(section_name: str) -> dict[str, Any]:
            """Return the fields of the config section `section_name`, overridden by its axes in `point`."""
            values = dict(getattr(self._config, section_name))
            for axis, value in point.items():
                if axis.startswith(f"{section_name}."):
                    values[axis.partition(".")[2]] = value
            return values

        model = apply_model_defaults(ModelConfig.from_mapping(get_values("model")), self._input_shape)
        train = apply_train_defaults(TrainConfig.from_mapping(get_values("train")), model, self._data)
        return model, train

    def _validate_networks(self) -> None:
        """Raise `InputError` if a network of the sweep is too large, or if a custom one fails on a test input.

        It checks each distinct network among the corner points, so a range is checked only at its bounds.
        The custom networks must be called before keys are computed, since a key covers the files that user code reads.
        """
        specs_by_network = {}
        for point in self.get_corner_points():
            spec = self._create_spec(point)
            net_key = spec.net.key if isinstance(spec.net, UserCode) else spec.net
            specs_by_network[net_key, spec.width, spec.depth, spec.dropout] = spec

        model_axes = self._config.sweep.model
        config_keys = {
            name: f"sweep.model.{name}" if name in model_axes else f"model.{name}" for name in ("width", "depth")
        }
        for spec in specs_by_network.values():
            validate_network_size(spec, config_keys)
        for spec in specs_by_network.values():
            if isinstance(spec.net, UserCode):
                spec.validate_network()
                if spec.dropout and not spec.net.accepts_argument("dropout"):
                    raise InputError(
                        f"model.dropout={spec.dropout:g} has no effect, since the factory {spec.net.function} has no "
                        "argument dropout. Add that argument, or set model.dropout=null."
                    )

    def _validate_init_source(self) -> None:
        """Raise `InputError` if a corner point cannot start from its model of `train.init`."""
        if self.init_source is None:
            return
        validate_sweep_axes(self.init_source, self._config.sweep)
        for point in self.get_corner_points():
            spec = self._create_spec(point)
            validate_source_data(self.init_source, spec)
            validate_source_model(self.init_source.select_model(spec, self._seeds[0]), spec, self.init_source.location)

    def _create_spec(self, point: Hyperparameters) -> FlowSpec:
        """Build the spec at `point` for seed 0, without the validation, `init` and `select_spec` of `build_spec`."""
        model, train = self._resolve_sections(point)
        net = self._find_code(model.net) if model.net and is_code_reference(model.net) else model.net
        # 0 is the default of the built-in networks, so it must not change their keys. A factory may have another one.
        dropout = model.dropout if isinstance(net, UserCode) else model.dropout or None
        return FlowSpec(
            **train.model_dump(exclude={*EXECUTION_FIELDS, "init"}),
            **model.model_dump(include={"width", "depth", "predicts"}),
            net=net,
            dropout=dropout,
            **self._data_fields,
            p=point["p"],
            later_p={name: point[f"p.{name}"] for name in self._config.sweep.later_p},
            schedule=point["schedule"],
            tracks_averages=self._config.sample.ema != (None,),
        )
