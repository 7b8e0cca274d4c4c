"""The stored decisions of an adaptive sweep, which later runs repeat: suggested points, scores and pruned trials."""

from collections.abc import Collection
from functools import cached_property

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.config.ranges import SweepRange
from cfg_core.config.schema import EXECUTION_FIELDS, StudyConfig
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.storage.store import Record, Store
from cfg_core.utils.base_config import ComponentConfig, serialize_config
from cfg_core.utils.hashing import compute_hash

# These keys of `sample` affect no score, so the hash uses constant values for them.
_SCORE_INDEPENDENT_SAMPLE_VALUES = {"batch_size": None, "keep": False}


class SweepState:
    """The decisions of an adaptive sweep, loaded from `store`. A sweep that is not adaptive has an empty state.

    Attributes:
        file: The path of the state in the store. It depends on the data, the training config and the sweep's ranges.
        suggestions: The points that Optuna has suggested, in order. Each holds a number for an axis that is a range,
            and an index for an axis that is a list.
    """

    def __init__(self, config: StudyConfig, evaluation_spec: EvaluationSpec, store: Store) -> None:
        self._config = config
        self._evaluation_spec = evaluation_spec
        self._store = store

        key_values = serialize_config(config, key_fields_only=True)
        self._sample_key_values = key_values["sample"]
        train_key_values = {name: value for name, value in key_values["train"].items() if name not in EXECUTION_FIELDS}
        base_hash = compute_hash((evaluation_spec.data.key, config.data.flips, key_values["model"], train_key_values))
        axes = None
        if config.sweep.trials:
            axes = {axis: _serialize_axis(values) for axis, values in config.sweep.axes.items()}
        self.file = f"searches/{compute_hash(base_hash, axes)}.json"

        stored_state: Record = {}
        if config.sweep.is_adaptive:
            stored_state = store.read_json(self.file) or {}
        self.suggestions: list[Record] = stored_state.get("chosen", [])
        self._outcomes: dict[str, Record] = stored_state.get("outcomes", {})

    @cached_property
    def evaluation_digest(self) -> str:
        """The hash of everything that determines a trial's proxy objective, apart from the trial itself.

        It is computed lazily, since the key of a custom guidance method is complete only after its first test call.
        """
        methods = self._config.sample.get_guidance_methods()
        custom_method_keys = [method.get_key_values() for method in methods if isinstance(method, CustomGuidance)]
        return compute_hash(
            self._evaluation_spec.files[:2],
            self._sample_key_values | _SCORE_INDEPENDENT_SAMPLE_VALUES,
            *_get_objective_key_values(self._config, self._evaluation_spec),
            *custom_method_keys,
        )

    def get_outcome(self, trial_key: str) -> Record:
        """Return the outcome of a trial, or an empty record if it was recorded with another `evaluation_digest`.

        The outcome may have "quality", the proxy objective after full training, and "rungs", its value at each rung.
        """
        outcome = self._outcomes.get(trial_key, {})
        return outcome if outcome.get("measure") == self.evaluation_digest else {}

    def is_pruned(self, trial_key: str) -> bool:
        """Return True if `sweep.early_stop` is set and the trial was pruned, whatever its `evaluation_digest`."""
        return self._config.sweep.early_stop and self._outcomes.get(trial_key, {}).get("stopped", False)

    def record_outcome(self, trial_key: str, **values: object) -> None:
        """Merge `values` into the outcome of a trial, in memory until `save` is called.

        The names are `quality` (the final proxy objective), `rungs` (its value at each rung) and `stopped` (whether the
        trial is pruned). Scores that were recorded with another `evaluation_digest` are discarded.
        """
        status = {"stopped": self.is_pruned(trial_key), "measure": self.evaluation_digest}
        self._outcomes[trial_key] = self.get_outcome(trial_key) | status | values

    def reset_obsolete_pruning(self, trial_keys: Collection[str]) -> None:
        """Discard the outcomes of `trial_keys`, the sweep's current trials, if all of those outcomes are "pruned".

        The trials that outperformed them are then no longer in the sweep, so they must compete again.
        """
        outcomes = [self._outcomes[key] for key in trial_keys if key in self._outcomes]
        if all(outcome.get("stopped") for outcome in outcomes):
            self._outcomes = {key: outcome for key, outcome in self._outcomes.items() if key not in trial_keys}

    def save(self) -> None:
        """Write the state to the store, if the sweep is adaptive."""
        if self._config.sweep.is_adaptive:
            self._store.write_json(self.file, {"chosen": self.suggestions, "outcomes": self._outcomes})


def _get_objective_key_values(config: StudyConfig, evaluation_spec: EvaluationSpec) -> list[object]:
    """Return the values that identify the objective, including the code or model that computes its scores."""
    objective = ConstrainedObjective.from_config(config.score, {})
    if objective.is_default:
        return [objective.limit]

    metric_keys = {metric.name: metric.key for metric in evaluation_spec.metrics}
    if evaluation_spec.alignment:
        metric_keys["alignment"] = compute_hash(evaluation_spec.alignment.weights, evaluation_spec.prompts_key)
    return [objective.to_config(), [metric_keys.get(name) for name in objective.required_scores]]


def _serialize_axis(value: object) -> object:
    """Convert a sweep axis, or one of its values, to JSON types."""
    if isinstance(value, tuple):
        return [_serialize_axis(item) for item in value]
    if isinstance(value, ComponentConfig):
        return value.get_key_values()
    if isinstance(value, SweepRange):
        return value.model_dump()
    return value
