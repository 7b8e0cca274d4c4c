"""The runtime config of a study: its thread counts, and whether it uses torch.compile.

Both affect floating-point rounding, so they are stored, and a study that resumes reuses its initial values.
"""

from collections import Counter
from typing import Any

from cfg_core.config.schema import StudyConfig
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.cells.trained_flow import TrainedFlowEvaluationTask
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.execution.timing import measure_forward_pass_seconds
from cfg_core.models.fingerprint import use_deterministic_mode
from cfg_core.storage.store import Record, Store
from cfg_core.training.ensemble import is_small_network
from cfg_core.training.worker import Worker
from cfg_core.utils.base_config import serialize_config
from cfg_core.utils.hashing import compute_hash

_RUNTIME_CONFIG_FILE = "placement.json"
# Compiling takes each worker a minute or two. On a CPU it saves a sixth to a third of a U-Net's time.
_CPU_COMPILE_THRESHOLD_SECONDS = 400
# On a GPU, each network call costs some milliseconds of host time, however small the network is.
_GPU_COMPILE_THRESHOLD_CALLS = 10_000
_TYPICAL_GPU_BATCH_SIZE = 512


def compute_config_digest(config: StudyConfig) -> str:
    """Return a digest of `config` that does not depend on `out`, `engine` or `tracking`."""
    values = serialize_config(config, key_fields_only=True) | {"out": None}
    return compute_hash({name: value for name, value in values.items() if name not in ("engine", "tracking")})


def load_runtime_config(config: StudyConfig, store: Store) -> Record:
    """Return the saved CPU counts and torch.compile decision, or {} if `store` has none for this `config`."""
    record = store.read_json(_RUNTIME_CONFIG_FILE) or {}
    return record if record.get("study") == compute_config_digest(config) else {}


def save_runtime_config(config: StudyConfig, store: Store, **values: Any) -> None:
    """Merge `values` into the runtime config that `store` holds for `config`.

    A runtime config that was saved for another config is overwritten.
    """
    record = load_runtime_config(config, store) | values | {"study": compute_config_digest(config)}
    store.write_json(_RUNTIME_CONFIG_FILE, record)


def should_compile(config: StudyConfig, scheduler: Scheduler, worker_count: int, on_gpus: bool) -> bool:
    """Return the stored decision on torch.compile, or else whether the remaining work justifies the compile time.

    On GPUs, the number of remaining network calls decides. On CPUs, it builds and times the network of the first
    unfinished evaluation task of a trained flow, and returns False if there is none or it is a custom network.

    Args:
        config: The study's config.
        scheduler: Supplies the remaining work. All unfinished evaluation tasks count, even if this run only trains.
        worker_count: The number of workers that share the work.
        on_gpus: Whether the workers use GPUs. The driver may have none to time, so network calls are then counted.
    """
    runtime_config = load_runtime_config(config, scheduler.store)
    if runtime_config:
        return runtime_config["compiled"]
    if on_gpus:
        return _estimate_calls_per_worker(scheduler, worker_count) >= _GPU_COMPILE_THRESHOLD_CALLS

    tasks = scheduler.get_unfinished_tasks(TrainedFlowEvaluationTask)
    if not tasks or not tasks[0].model.is_built_in:
        return False
    with use_deterministic_mode():  # This limits torch to one thread.
        forward_pass_seconds = measure_forward_pass_seconds(tasks[0].model, Worker(bf16=config.train.bf16))
    forward_pass_count = scheduler.count_remaining_forward_passes(EvaluationTask)
    if not is_small_network(tasks[0].model):  # Small networks train in ensembles, which are never compiled.
        forward_pass_count += scheduler.count_remaining_forward_passes(TrainModel)
    return forward_pass_seconds * forward_pass_count / worker_count > _CPU_COMPILE_THRESHOLD_SECONDS


def _estimate_calls_per_worker(scheduler: Scheduler, worker_count: int) -> float:
    """Estimate how many batched network calls the busiest worker still has to make.

    It is the larger of two counts: the remaining sampling calls divided by `worker_count`, and the training steps of
    the unfinished tasks of the longest trial.
    """
    steps_by_trial = Counter[str]()
    for task in scheduler.get_unfinished_tasks(TrainModel):
        steps_by_trial[task.trial] += task.spec.last_step

    sampling_call_count = scheduler.count_remaining_forward_passes(EvaluationTask) / _TYPICAL_GPU_BATCH_SIZE
    return max(sampling_call_count / worker_count, max(steps_by_trial.values(), default=0))
