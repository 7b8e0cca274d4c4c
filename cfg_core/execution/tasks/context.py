"""The per-process state that tasks run with: the config, the store, the device and cached networks."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from torch import Tensor

from cfg_core.config.schema import StudyConfig
from cfg_core.evaluation.scorer import Scorer
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.models.checkpoints import restore_network
from cfg_core.models.external.base import ExternalModel, load_verified_model
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.models.students import StudentSpec, restore_student
from cfg_core.storage.store import Record, Store
from cfg_core.training.posthoc_ema import reconstruct_ema_network
from cfg_core.training.precision import BFLOAT16, get_bf16_marker, get_dtype_name
from cfg_core.training.worker import Worker
from cfg_core.user_code.session import get_session, start_session, verify_dependencies

TaskType = TypeVar("TaskType")

# A worker writes a torch.compile error to this file, and the driver prints it.
COMPILER_ERROR_FILE = "partial/compiler.txt"
_NETWORK_CACHE_SIZE = 5

# Called with the keys of the running tasks, the number of completed steps or rows, and their total number.
ProgressCallback = Callable[[Sequence[str], int, int], None]


class _VerifyingStore(Store):
    """A store that rejects a result if its key does not cover every file that user code has read."""

    def __init__(self, store: Store) -> None:
        """Create a view of `store` that accesses the same files."""
        # Sharing the attributes shares the lock, the retry policy and the log of damaged files.
        vars(self).update(vars(store))

    def write_tensors(self, name: str, record: Record, tensors: Mapping[str, Tensor]) -> None:
        """Write the result file `name`, unless `verify_dependencies` raises an error.

        It raises a `WorkError` if user code has read a file that its cache key lacks, or that has since changed.
        """
        verify_dependencies()
        super().write_tensors(name, record, tensors)


class TaskContext:
    """The state of one worker during one run of a study. It caches scorers and networks between tasks.

    A task may include the work of upcoming tasks in its own: small networks train as one ensemble, and evaluation
    tasks that differ only in w share a batch.

    Attributes:
        config: The study's config.
        store: The study's output directory.
        worker: The device, the distributed rank and the acceleration settings.
        running_keys: The keys of the running task, and of the upcoming tasks whose work it includes.
        upcoming_tasks: The tasks that this worker runs next.
        prefetched_samples: The samples already generated for upcoming tasks, by samples key and shard.
        get_network: `_load_network` with an LRU cache.
    """

    def __init__(
        self, config: StudyConfig, store: Store, worker: Worker, on_progress: ProgressCallback | None = None
    ) -> None:
        """Create a context with empty caches, and start a user code session unless one is active for `store`.

        `worker.bf16` is replaced by `train.bf16`, and compile errors are written to `COMPILER_ERROR_FILE`.
        `on_progress` receives the reports of `report_progress`.
        """
        if get_session().store is not store:  # A remote worker did not plan the run, so it has no session yet.
            start_session(store, config.sample.options.values())

        self.config = config
        self.store = _VerifyingStore(store)
        self.worker = replace(
            worker, bf16=config.train.bf16, on_compile_failure=partial(store.write, COMPILER_ERROR_FILE)
        )
        self.running_keys: list[str] = []
        self.upcoming_tasks: Sequence[object] = ()
        self.prefetched_samples: dict[tuple[str, range], Any] = {}
        self.get_network = lru_cache(_NETWORK_CACHE_SIZE)(self._load_network)
        self._on_progress = on_progress
        self._scorers: dict[tuple[str, ...], Scorer] = {}

    def report_progress(self, completed_count: int, total_count: int) -> None:
        """Report that the running tasks have completed `completed_count` of `total_count` steps or rows.

        It first raises a `WorkError` if user code has read a file that its cache key lacks, or that has changed.
        """
        # A long task whose result would be rejected fails here, and not only at its end.
        verify_dependencies(saves_records=False)
        if self._on_progress:
            self._on_progress(self.running_keys, completed_count, total_count)

    def get_upcoming_tasks(self, task_class: type[TaskType]) -> list[TaskType]:
        """Return the instances of `task_class` among the tasks that this worker runs next."""
        return [task for task in self.upcoming_tasks if isinstance(task, task_class)]

    def get_scorer(self, evaluation_spec: EvaluationSpec) -> Scorer:
        """Return the cached scorer for `evaluation_spec`, which holds the evaluator and the reference statistics."""
        cache_key = evaluation_spec.files
        if cache_key not in self._scorers:
            self._scorers[cache_key] = Scorer(evaluation_spec, self.store, self.worker.device)
        return self._scorers[cache_key]

    def _load_network(self, source: TrainingSpec | ExternalModel | None, exact: bool = False) -> Any:
        """Load the network of `source` onto the worker's device, or return None if `source` is None.

        With `exact`, a trained flow is not compiled and computes in float32.
        """
        if source is None:
            return None
        if isinstance(source, ExternalModel):
            return self._load_external_model(source)
        if isinstance(source, FlowSpec):
            return self._load_trained_flow(source, exact)
        if isinstance(source, StudentSpec):
            return self._load_student(source)
        return restore_network(self.store, source.file, source, self.worker.device)

    def _load_external_model(self, model: ExternalModel) -> Any:
        """Evict all cached networks to free memory, and load `model` on the device with `load_verified_model`."""
        self.get_network.cache_clear()  # The model may need all of the device's memory.
        gc.collect()  # The hooks of diffusers put a transformer in a reference cycle, which outlives its pipeline.
        return load_verified_model(model, self.worker.device)

    def _load_trained_flow(self, spec: FlowSpec, exact: bool) -> Any:
        """Load the flow of `spec` onto the worker's device, as its post-hoc EMA if `spec.ema_length` is set.

        Unless `exact` is set, the worker's bfloat16 and torch.compile settings are applied, and any use of bfloat16 is
        recorded in the store.
        """
        if spec.ema_length:
            network = reconstruct_ema_network(self.store, spec).to(self.worker.device)
        else:
            network = restore_network(self.store, spec.file, spec, self.worker.device)

        if not exact:
            self.worker.accelerate_network(network, spec)
            if get_dtype_name(network) == BFLOAT16:
                self._record_bf16_sampling(spec.training_spec)
        return network

    def _load_student(self, spec: StudentSpec) -> Any:
        """Load the student of `spec` onto the worker's device. It makes too few calls to be worth compiling."""
        student = restore_student(self.store, spec.file, self.get_network(spec.teacher, exact=True), spec.weight_range)
        if isinstance(spec.teacher, FlowSpec):
            self.worker.accelerate_network(student, spec, allow_compile=False)
        return student

    def _record_bf16_sampling(self, spec: FlowSpec) -> None:
        """Write the marker file that states that the model of `spec` has been sampled in bfloat16.

        A model that was trained in bfloat16 needs no marker, since its checkpoint implies the same.
        """
        marker = get_bf16_marker(spec.replace_fields(stop_at=None).key)
        checkpoint_record = self.store.read_record(spec.file) or {}
        if checkpoint_record.get("dtype") != BFLOAT16 and not self.store.is_file(marker):
            self.store.write_json(marker, {})
