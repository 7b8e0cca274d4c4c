"""The key selection that excludes results computed in bfloat16 from a study with `train.bf16=false`.

`train.bf16` is not part of keys, since only a worker knows whether its hardware has bfloat16. Each result records its
dtype. Where a stored one is bfloat16 and the study forbids that, the float32 result gets a separate key.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

from cfg_core.models.specs import FlowSpec
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.store import Store
from cfg_core.training.precision import FLOAT32, get_bf16_marker
from cfg_core.training.trainer import find_latest_snapshot

# Later runs replace the manifests that imply the dtype of files without one, so the inferred dtype is stored here.
_UNRECORDED_FILE = "dtypes/unrecorded.json"


class PrecisionPolicy:
    """Decides which models and samples get separate float32 cache keys, for a study with `train.bf16=false`.

    `train.bf16` is not part of keys, so the study would otherwise reuse results that were computed in bfloat16. The
    selections are cached, so keys do not change while a plan runs.

    Args:
        store: The study's store.
        previous_manifests: The manifests in `store` before this run writes its own.
        allows_bf16: The value of `train.bf16`.
        trains: Whether this run trains the models that are missing.
    """

    def __init__(self, store: Store, previous_manifests: Sequence[Manifest], allows_bf16: bool, trains: bool) -> None:
        self._store = store
        self._allows_bf16 = allows_bf16
        self._trains = trains
        self._bf16_training: dict[str, bool] = {}
        self._bf16_sampling: dict[str, bool] = {}
        self._selections: dict[str, bool] = {}
        self._uses_bf16_models = False
        self._previous_manifests = previous_manifests
        self._is_saved = store.is_file(_UNRECORDED_FILE)

    @cached_property
    def _inferred_record(self) -> dict[str, str | None] | None:
        """The record `{"dtype": ...}` for checkpoints that record no dtype, or None if the previous runs list none.

        The dtype is float32 if every run that lists one had `train.bf16=false`, and otherwise None, for unknown. This
        reads every checkpoint's record, so it is computed lazily.
        """
        allowed_bf16 = []
        for manifest in self._previous_manifests:
            records = self._store.read_records(model.file for model in manifest.models)
            if any("dtype" not in record for record in records.values()):
                allowed_bf16.append(manifest.study.train.bf16)
        if not allowed_bf16:
            return None
        return {"dtype": None if any(allowed_bf16) else FLOAT32}

    @cached_property
    def _unrecorded_dtype(self) -> str | None:
        """The dtype to assume for checkpoints that record none, as stored or else as inferred. None is unknown."""
        record = self._store.read_json(_UNRECORDED_FILE) if self._is_saved else self._inferred_record
        return (record or {}).get("dtype")

    def save(self) -> None:
        """Store the dtype inferred for checkpoints that record none, if there are any and it is not stored yet."""
        if not self._is_saved and self._inferred_record:
            self._store.write_json(_UNRECORDED_FILE, self._inferred_record)
            self._is_saved = True

    def _may_be_trained_in_bf16(self, spec: FlowSpec) -> bool:
        """Return True if the stored checkpoint, averages or latest snapshot of `spec` is not known to be float32.

        The result is cached. It is False if none of those files exists.
        """
        if spec.file not in self._bf16_training:
            names = [spec.file, spec.averages_file, find_latest_snapshot(self._store, spec)]
            records = self._store.read_records(filter(None, names)).values()
            dtypes = {record.get("dtype") or self._unrecorded_dtype for record in records}
            self._bf16_training[spec.file] = not dtypes <= {FLOAT32}
        return self._bf16_training[spec.file]

    def select_spec(self, spec: FlowSpec, trial_specs: Iterable[FlowSpec]) -> FlowSpec:
        """Return `spec`, or a copy with `float32_only` set, which has a separate key.

        The copy is selected only with `train.bf16=false`: if such a copy is stored, or if a stored model may be
        bfloat16 and this run can train it again. If it cannot, `notes` gains a warning. `trial_specs` has the spec of
        each seed of the trial. They share one cached selection.
        """
        if self._allows_bf16 or spec.float32_only:
            return spec
        spec_iterator = iter(trial_specs)
        first_spec = next(spec_iterator)
        trial_key = first_spec.key
        if trial_key not in self._selections:
            seed_specs = [first_spec, *spec_iterator]
            float32_files = [seed_spec.replace_fields(float32_only=True).file for seed_spec in seed_specs]
            has_float32_model = bool(self._store.read_records(float32_files))
            has_conflict = not has_float32_model and any(map(self._may_be_trained_in_bf16, seed_specs))
            self._selections[trial_key] = has_float32_model or (has_conflict and self._trains)
            self._uses_bf16_models |= has_conflict and not self._trains
        return spec.replace_fields(float32_only=True) if self._selections[trial_key] else spec

    def may_have_bf16_samples(self, spec: FlowSpec) -> bool:
        """Return True if the study forbids bfloat16, and stored cells or samples of this model may have used it."""
        if self._allows_bf16:
            return False
        training_spec = spec.training_spec.replace_fields(stop_at=None)
        if training_spec.key not in self._bf16_sampling:
            has_marker = self._store.is_file(get_bf16_marker(training_spec.key))
            self._bf16_sampling[training_spec.key] = has_marker or self._may_be_trained_in_bf16(training_spec)
        return self._bf16_sampling[training_spec.key]

    @property
    def notes(self) -> list[str]:
        """A warning if the study evaluates bfloat16 models that this run cannot train again."""
        if not self._uses_bf16_models:
            return []
        return [
            "train.bf16=false applies only to sampling in this run: the stored models were trained with "
            "train.bf16=true, and models.csv gives their dtype. cfg-core sweep trains them again in float32."
        ]
