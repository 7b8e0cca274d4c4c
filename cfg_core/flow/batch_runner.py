"""Execution of the batches of one sampling request outside a study, with the runtime settings of a study's workers."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from cfg_core.utils.acceleration import retry_on_oom, use_runtime_settings
from cfg_core.utils.matmul import use_fast_matmul
from cfg_core.utils.progress import report_stage

MAX_THREAD_COUNT = 4  # Further threads would only contend for the GIL.
_NETWORK_PACKAGE = "cfg_core.models.networks"
_STAGE_DESCRIPTION = "sampling"
_BATCHES_PER_THREAD = 16  # This bounds the memory of the samples that the caller has not consumed.

# Takes the index of the first sample and the batch size B, and returns up to B samples, (B, *shape).
BatchFunction = Callable[[int, int], Tensor]


def is_built_in_network(network: object) -> bool:
    """Return True if the class of `network` is one of cfg-core's own networks."""
    return type(network).__module__.startswith(_NETWORK_PACKAGE)


def is_stateless_network(network: Any) -> bool:
    """Return True if `network` is built in, and its output depends only on its arguments and its weights.

    That excludes a network in training mode, and a student, which holds the w of its current call.
    """
    if not is_built_in_network(network) or network.training:
        return False
    return all(type(module).__module__.startswith((_NETWORK_PACKAGE, "torch.")) for module in network.modules())


def iter_sequential_batches(
    sample_batch: BatchFunction, sample_count: int, batch_size: int, device: torch.device
) -> Iterator[Tensor]:
    """Yield the results of `sample_batch` on `device` until there are `sample_count` samples.

    Each out-of-memory error halves the batch size, also for all later batches.
    """
    start = 0
    with report_stage(_STAGE_DESCRIPTION, sample_count) as stage:
        while start < sample_count:
            with use_fast_matmul(device):
                batch = retry_on_oom(partial(sample_batch, start), min(batch_size, sample_count - start))
            batch_size = len(batch)
            start += batch_size
            stage.completed_count = start
            yield batch


def iter_concurrent_batches(sample_batch: BatchFunction, sample_count: int, batch_size: int) -> Iterator[Tensor]:
    """Yield the results of a thread-safe `sample_batch` on the CPU, in order, until there are `sample_count` samples.

    torch's threads are divided among several batches, as a study divides them among its cells, because a batch that
    fits in the cache has operations too short for intra-op parallelism. The caller's settings apply between yields.
    """
    starts = range(0, sample_count, batch_size)
    cpu_count = torch.get_num_threads()
    thread_count = min(cpu_count, MAX_THREAD_COUNT, len(starts))
    group_size = thread_count * _BATCHES_PER_THREAD

    with report_stage(_STAGE_DESCRIPTION, sample_count) as stage:
        for index in range(0, len(starts), group_size):
            batches = []
            with (
                use_runtime_settings(cpu_count // thread_count, torch.device("cpu")),
                ThreadPoolExecutor(thread_count) as executor,
            ):
                # A single thread is the caller's own, in which Ctrl-C interrupts a batch.
                map_batches: Callable[..., Iterator[Tensor]] = map
                if thread_count > 1:
                    map_batches = executor.map
                for batch in map_batches(sample_batch, starts[index : index + group_size], repeat(batch_size)):
                    batches.append(batch)
                    stage.completed_count += len(batch)
            yield from batches
