"""The source of `train.init`: its trained models, the choice among them, and the study's own copies of them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from cfg_core.config.schema import StudyConfig
from cfg_core.data.dataset import DataInfo
from cfg_core.data.source import format_indented_list, truncate_list
from cfg_core.errors import InputError
from cfg_core.models.codecs import Codec
from cfg_core.models.initial_weights import InitialWeights
from cfg_core.models.specs import FlowSpec
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.output_directory import read_manifest
from cfg_core.storage.store import Record, Store, split_location
from cfg_core.user_code import UserCode
from cfg_core.utils.base_config import BaseConfig, ComponentConfig
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_content_hash, compute_hash

# These keys of `model` default to the source's values.
_INHERITED_MODEL_KEYS = ("net", "width", "depth", "predicts", "dropout", "codec")


def get_axis_value(spec: FlowSpec, axis: str) -> Any:
    """Return the value of `spec` on a sweep `axis`, such as "model.width", in the form that a config file has."""
    section, _, name = axis.rpartition(".")
    value = spec.later_p.get(name) if section == "p" else getattr(spec, name)
    if isinstance(value, UserCode):
        return f"{value.module}:{value.function}"
    if isinstance(value, ComponentConfig):
        return value.model_copy(update={"label": None}).to_config_value()
    return value


class SourceModel(BaseConfig):
    """A trained model of the source.

    Attributes:
        file: The name of its checkpoint in the source's store.
        spec_fields: The training spec in the checkpoint's header.
        shapes: The shape of each tensor of the checkpoint, by name.
        digest: The digest of those tensors and of the class names. Other parts of the header do not affect training.
    """

    file: str
    spec_fields: Record
    shapes: dict[str, tuple[int, ...]]
    digest: str

    @classmethod
    def from_checkpoint(cls, store: Store, name: str, recipe: Record) -> Self:
        """Read and hash the checkpoint `name` of `store`, whose header has `recipe`."""
        tensors = dict(sorted(store.read_tensors(name).items()))
        shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        content = (tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors.values())
        class_names = _list_class_names(DataInfo.from_mapping(recipe["data"]))
        digest = compute_hash(compute_content_hash(content), shapes, class_names)
        return cls(file=name, spec_fields=recipe, shapes=shapes, digest=digest)

    @cached_property
    def spec(self) -> FlowSpec:
        """The parsed `spec_fields`. Its user code, if any, is never run."""
        return FlowSpec.from_mapping(self.spec_fields)

    @property
    def initial_weights(self) -> InitialWeights:
        """The `init` of a model that continues this one."""
        source_init = self.spec.init
        if source_init is None:
            return InitialWeights(digest=self.digest, generation=1, root_seed=self.spec.seed)
        return InitialWeights(
            digest=self.digest, generation=source_init.generation + 1, root_seed=source_init.root_seed
        )


class SourceIndex(BaseConfig):
    """The description of a source, which a study stores so that it can be planned after the source is deleted.

    Attributes:
        models: The fully trained flows.
        axes: The sweep axes on which the source's trials differ.
        has_several_seeds: Whether the source is a study of several seeds, even if some are not trained yet.
    """

    models: tuple[SourceModel, ...]
    axes: tuple[str, ...] = ()
    has_several_seeds: bool = False


@dataclass(frozen=True)
class InitSource:
    """The checkpoint or study that `train.init` names.

    Attributes:
        location: Its path or URI, without credentials.
        index: Its models.
        store: The store that has the files of those models, or None if it no longer exists.
    """

    location: str
    index: SourceIndex
    store: Store | None

    @classmethod
    def from_location(cls, location: str, output_store: Store) -> Self:
        """Read the source at `location` or, if it has no trained model, the index of it that `output_store` has.

        Raises:
            InputError: If `location` is the output directory, is another kind of file, or neither has a model.
        """
        store = Store(location)
        redacted_location = store.redacted_location
        if os.path.realpath(store.format_path()) == os.path.realpath(output_store.format_path()):
            raise InputError(
                f"train.init={store} is this study's own output directory, whose models each run would replace. "
                "Set name=... or out=... to continue in another directory."
            )

        manifest = read_manifest(store)
        parent_store, name = split_location(location)
        if manifest is None and parent_store.is_file(name):
            return cls(redacted_location, _index_checkpoint(parent_store, name), parent_store)

        index = _index_study(store, manifest) if manifest else SourceIndex(models=())
        if index.models:
            return cls(redacted_location, index, store)

        record = output_store.read_json(_get_index_file(redacted_location))
        if record:
            return cls(redacted_location, SourceIndex.from_mapping(record["index"]), None)
        raise InputError(
            f"train.init={store} is neither a checkpoint nor the output directory of a study with trained models. "
            "Set it to one, such as reports/NAME or a file in its checkpoints directory."
        )

    @property
    def index_file(self) -> str:
        """The store path at which the continuing study saves `index`."""
        return _get_index_file(self.location)

    def apply_defaults(self, config: StudyConfig) -> StudyConfig:
        """Return `config` with the source's values for the keys of `model`, and p, schedule and seeds, that it omits.

        A key of `model` is inherited only if all source models agree on it, and never if it names user code.
        `sweep.p` is inherited only for one condition, since a later one's default cannot be told from a given value.
        """
        specs = [model.spec for model in self.index.models]
        model_values = {}
        for key in _INHERITED_MODEL_KEYS:
            values = [getattr(spec, key) for spec in specs]
            if key == "codec":
                values = [codec and codec.source for codec in values]
            is_set = key in config.model.model_fields_set and getattr(config.model, key) is not None
            if not is_set and not isinstance(values[0], UserCode) and values.count(values[0]) == len(values):
                model_values[key] = values[0]

        smallest_trial = min(self._models_by_trial.values(), key=len)
        sweep_defaults: dict[str, Any] = {
            "p": tuple(dict.fromkeys(spec.p for spec in specs)),
            "schedule": tuple(dict.fromkeys(spec.schedule for spec in specs)),
            "seeds": tuple(sorted(smallest_trial)),
        }
        if config.sweep.later_p:
            del sweep_defaults["p"]
        sweep_values = {key: value for key, value in sweep_defaults.items() if key not in config.sweep.model_fields_set}

        sections = {
            "model": config.model.model_copy(update=model_values),
            "train": config.train.model_copy(update={"init": self.location}),
            "sweep": config.sweep.model_copy(update=sweep_values),
        }
        return config.model_copy(update=sections)

    def apply_latent_scale(self, codec: Codec) -> Codec:
        """Return `codec` with the scale of the latents that the source was trained on, whatever the new data's is."""
        source_codec = self.index.models[0].spec.codec
        return codec.model_copy(update={"scale": source_codec.scale}) if source_codec else codec

    def build_notes(self, data: DataInfo) -> list[str]:
        """Return the messages that name the source, and any classes of `data` that it was not trained on."""
        origin = self.location if self.store else f"this study's copies of {self.location}, which no longer has them"
        notes = [f"Training starts from the weights of {origin}."]
        source_data = self.index.models[0].spec.data
        for source_names, names in zip(_list_class_names(source_data), _list_class_names(data), strict=False):
            new_names = sorted(set(names) - set(source_names))
            if new_names:
                notes.append(f"These classes are new to the source: {', '.join(truncate_list(new_names))}.")
        return notes

    def select_model(self, spec: FlowSpec, seed: int) -> SourceModel:
        """Return the source model from which the trial of `spec` starts for `seed`.

        It has the values of `spec` on all axes on which the source's trials differ. It also has `seed`, unless the
        source has only one seed.

        Raises:
            InputError: If the source has no such model.
        """
        trial_name = self._format_trial(spec)
        models = self._models_by_trial.get(trial_name)
        if not models:
            raise InputError(
                f"train.init: {self.location} has no trained model with {trial_name}. Set train.init to one of its "
                "checkpoints to start every trial from that one, or select among its trials:"
                f"{format_indented_list(list(self._models_by_trial))}"
            )
        if not self.index.has_several_seeds:
            return next(iter(models.values()))
        if seed not in models:
            trial_text = f" with {trial_name}" if trial_name else ""
            raise InputError(
                f"sweep.seeds: each seed continues the same seed of train.init={self.location}, which has no trained "
                f"model{trial_text} for seed {seed}. Train that seed in the source study, or set "
                f"sweep.seeds={format_config_value(sorted(models))}."
            )
        return models[seed]

    def validate_availability(self, models: Iterable[SourceModel], output_store: Store) -> None:
        """Raise `InputError` if the source is deleted, and `output_store` has no intact copy of one of `models`."""
        for model in models:
            if self.store is None and not output_store.read_record(model.initial_weights.file):
                raise InputError(
                    f"train.init={self.location} no longer has {model.file}, and {output_store} has no copy of it. "
                    "Restore the source, or run only the trials and seeds that this study has run before."
                )

    def save_copies(self, models: Iterable[SourceModel], output_store: Store) -> None:
        """Write `index` and any missing copies of `models` to `output_store`, from which workers read them.

        Raises:
            InputError: If a checkpoint has changed since it was hashed.
        """
        if self.store is None:
            return
        for model in models:
            file = model.initial_weights.file
            if output_store.read_record(file):
                continue
            output_store.write(file, self.store.read_verified(model.file))
            if SourceModel.from_checkpoint(output_store, file, model.spec_fields).digest != model.digest:
                output_store.delete(file)
                raise InputError(f"train.init: {self.store.format_path(model.file)} has changed. Run the study again.")
        output_store.write_json(self.index_file, {"index": self.index.model_dump(mode="json")})

    @cached_property
    def _models_by_trial(self) -> dict[str, dict[int, SourceModel]]:
        """The models by `_format_trial`, and then by seed."""
        models: dict[str, dict[int, SourceModel]] = defaultdict(dict)
        for model in self.index.models:
            models[self._format_trial(model.spec)][model.spec.seed] = model
        return dict(models)

    def _format_trial(self, spec: FlowSpec) -> str:
        """Return the values of `spec` on the source's axes, such as "p=0.1, schedule=linear", or "" without axes."""
        return ", ".join(f"{axis}={get_axis_value(spec, axis)}" for axis in self.index.axes)


def open_init_source(config: StudyConfig, output_store: Store) -> InitSource | None:
    """Return the source that `train.init` names, or None if that key is not set.

    Raises:
        InputError: If the study has an external model, or the source is unusable.
    """
    if config.train.init is None:
        return None
    if config.model.is_external:
        raise InputError("train.init applies only to models that the study trains. Remove it or the external model.")
    return InitSource.from_location(config.train.init, output_store)


def _list_class_names(data: DataInfo) -> list[tuple[str, ...]]:
    """Return the class names of each condition of `data` that is a class."""
    return [condition.data.classes for condition in data.get_conditions() if condition.kind == "class"]


def _get_index_file(location: str) -> str:
    """Return the store path of the index of the source at `location`."""
    return f"init/{compute_hash(location)}.json"


def _index_checkpoint(store: Store, name: str) -> SourceIndex:
    """Describe the single checkpoint `name` of `store`, or raise `InputError` if it is not that of a flow."""
    recipe = (store.read_record(name) or {}).get("recipe", {})
    if recipe.get("role") != "flow":
        raise InputError(
            f"train.init={store.format_path(name)} is not an intact checkpoint of a model that cfg-core trained. "
            'Set it to an output directory, or to a checkpoint that has the role "model" in its models.csv.'
        )
    return SourceIndex(models=(SourceModel.from_checkpoint(store, name, recipe),))


def _index_study(store: Store, manifest: Manifest) -> SourceIndex:
    """Describe the study in `store`. Weak models, classifiers, pruned trials and untrained models are omitted."""
    entries = [entry for entry in manifest.models if entry.role == "model"]
    records = store.read_records(entry.file for entry in entries if not entry.stopped)
    models = [SourceModel.from_checkpoint(store, name, record["recipe"]) for name, record in records.items()]

    values_by_column = defaultdict(set)
    for entry in entries:
        for column, value in entry.settings.items():
            values_by_column[column].add(value)
    varying_columns = [column for column, values in values_by_column.items() if len(values) > 1]
    axes = [column for column in varying_columns if column != "seed"]
    return SourceIndex(models=tuple(models), axes=tuple(axes), has_several_seeds="seed" in varying_columns)
