"""A thread pool that runs the tasks of small networks concurrently in the calling process.

Their operations are too short for intra-op parallelism, but torch releases the GIL during each of them.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from cfg_core.config.schema import StudyConfig
from cfg_core.evaluation.features import PretrainedFeatures
from cfg_core.execution.batching import build_batches, iter_batch
from cfg_core.execution.scheduler import PollCallback, Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.student import StudentEvaluationTask
from cfg_core.execution.tasks.cells.trained_flow import TrainedFlowEvaluationTask
from cfg_core.execution.tasks.context import ProgressCallback, TaskContext
from cfg_core.execution.tasks.sample_trajectories import SampleTrajectories
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.models.students import StudentSpec
from cfg_core.training.ensemble import is_small_network

_POLL_INTERVAL_SECONDS = 0.2
# The limit on batch size × pixels × width. It also bounds the memory of each thread, to about 1 GB.
_MAX_ACTIVATION_SIZE = 2**22


def _has_short_operations(spec: TrainingSpec) -> bool:
    """Return True if `spec` is a small network, or a U-Net or DiT whose activations fit `_MAX_ACTIVATION_SIZE`."""
    if is_small_network(spec):
        return True
    if isinstance(spec, StudentSpec):
        return isinstance(spec.teacher, FlowSpec) and _has_short_operations(spec.teacher)
    if not isinstance(spec, FlowSpec) or spec.net not in ("unet", "dit") or spec.width is None:
        return False
    return spec.batch_size * math.prod(spec.shape[1:]) * spec.width <= _MAX_ACTIVATION_SIZE


def can_run_in_thread(task: Task, config: StudyConfig) -> bool:
    """Return True if `task` trains or evaluates a small flow, and needs no large network and no user code.

    `_has_short_operations` defines small. A codec, pretrained features and an alignment model count as large. User
    code, which may not be thread-safe, is a custom evaluator, metric or guidance method.
    """
    if isinstance(task, TrainModel):
        # A study of one seed may have only one model, and a U-Net or DiT then trains faster on all cores.
        has_one_seed = isinstance(config.sweep.seeds, tuple) and len(config.sweep.seeds) == 1
        is_small = is_small_network(task.spec) if has_one_seed else _has_short_operations(task.spec)
        return is_small and not task.spec.codec
    if isinstance(task, SampleTrajectories):
        return can_run_in_thread(task.teacher_task, config)
    if not isinstance(task, TrainedFlowEvaluationTask | StudentEvaluationTask):
        return False
    if not _has_short_operations(task.model) or task.model.codec:
        return False

    has_pretrained_features = any(isinstance(space.choice, PretrainedFeatures) for space in task.spaces)
    uses_large_network = task.evaluation_spec.alignment or has_pretrained_features
    calls_user_code = config.score.judge or config.score.metrics or isinstance(task.sampler.guidance, CustomGuidance)
    return not (uses_large_network or calls_user_code)


def run_in_threads(
    tasks: Sequence[Task],
    scheduler: Scheduler,
    thread_count: int,
    create_context: Callable[[ProgressCallback], TaskContext],
    on_poll: PollCallback,
) -> None:
    """Run `tasks` concurrently, and return when all of them are finalized.

    Args:
        tasks: Tasks that do not depend on each other.
        scheduler: Records the outcomes. Only the calling thread accesses its pending tasks.
        thread_count: The number of worker threads.
        create_context: Creates the context of one thread from a progress callback.
        on_poll: Called periodically in the calling thread. If it raises, the tasks stop at their next progress report.
    """
    stop_event = threading.Event()
    thread_state = threading.local()

    def report_progress(keys: Sequence[str], completed_count: int, total_count: int) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        scheduler.update_progress(keys, completed_count, total_count)

    def run_batch(batch: Sequence[Task]) -> dict[str, str | None]:
        if not hasattr(thread_state, "context"):
            thread_state.context = create_context(report_progress)
        context = thread_state.context
        return {task.key: task.try_run(context) for task in iter_batch(batch, context)}

    with ThreadPoolExecutor(thread_count) as executor:
        pending_futures = {executor.submit(run_batch, batch) for batch in build_batches(tasks, thread_count)}
        try:
            while pending_futures:
                on_poll(None)
                completed_futures, pending_futures = wait(pending_futures, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
                for future in completed_futures:
                    for key, error in future.result().items():
                        scheduler.finalize_task(key, error)
        finally:
            stop_event.set()
            executor.shutdown(cancel_futures=True)
