"""Microbenchmarks of this machine on untrained networks and dummy inputs, for cost estimates."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cfg_core.evaluation.features import PretrainedFeatures, extract_features
from cfg_core.evaluation.spec import EvaluationSpec
from cfg_core.flow.loss import TrainingBatch
from cfg_core.models.conditions import get_embedding_size
from cfg_core.models.latents import load_latent_space
from cfg_core.models.specs import FlowSpec, TrainingSpec
from cfg_core.training.worker import Worker

_MIN_MEASUREMENT_SECONDS = 0.1
_MAX_TRAINING_BATCH_SIZE = 128
_IMAGE_COUNT = 4


def _measure_median_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Call `function` repeatedly, and return the median duration of the calls after the first, which is a warm-up.

    It makes at least two calls and continues for `_MIN_MEASUREMENT_SECONDS`. On CUDA, each duration includes
    synchronization. On one CPU thread it is that thread's CPU time, which excludes the time that other threads, such
    as the MLflow sync, hold the GIL.
    """
    is_single_threaded = device.type == "cpu" and torch.get_num_threads() == 1
    read_clock = time.thread_time if is_single_threaded else time.perf_counter
    durations: list[float] = []
    while len(durations) < 2 or sum(durations) < _MIN_MEASUREMENT_SECONDS:
        start_time = read_clock()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        durations.append(read_clock() - start_time)
    return statistics.median(durations[1:])


def _build_network(spec: TrainingSpec, worker: Worker, is_training: bool) -> Any:
    """Build the untrained network of `spec` on the worker's device, in training mode if `is_training`.

    A flow also receives the worker's bfloat16 and torch.compile settings.
    """
    network = spec.build_network().to(worker.device).train(is_training)
    if isinstance(spec, FlowSpec):
        worker.accelerate_network(network, spec)
    return network


def measure_training_step_seconds(spec: TrainingSpec, worker: Worker) -> float:
    """Return the duration of a forward and backward pass on `worker`, extrapolated to `spec.batch_size` examples."""
    network = _build_network(spec, worker, is_training=True)
    device = worker.device
    row_count = min(spec.batch_size, _MAX_TRAINING_BATCH_SIZE)

    x = torch.randn(row_count, *spec.shape).to(device)
    t = torch.rand(row_count).to(device)
    if spec.takes_prompts:
        embedding_size = get_embedding_size(spec.data) if spec.conditions else spec.data.embedding
        y = torch.zeros(row_count, embedding_size, device=device)
    else:
        y = torch.zeros(row_count, dtype=torch.long, device=device)
    dropout_mask = torch.zeros(row_count, dtype=torch.bool, device=device)
    batch = TrainingBatch(clean=x, labels=y, noise=x.flip(0), t=t, dropped=dropout_mask)

    seconds = _measure_median_seconds(lambda: spec.compute_losses(network, batch).sum().backward(), device)
    return seconds * spec.batch_size / row_count


@torch.no_grad()
def measure_forward_pass_seconds(spec: FlowSpec, worker: Worker) -> float:
    """Return the duration of a forward pass per sample on `worker`, at the default batch size of the network."""
    network = _build_network(spec, worker, is_training=False)
    inputs, t, y = (tensor.to(worker.device) for tensor in spec.build_test_inputs(network.batch_rows))
    x = inputs[:, : spec.shape[0]]
    planes = inputs[:, spec.shape[0] :] if inputs.shape != x.shape else None
    seconds = _measure_median_seconds(partial(network.conditioned_velocity, x, t, y, planes), worker.device)
    return seconds / network.batch_rows


def measure_feature_seconds(evaluation_spec: EvaluationSpec, device: torch.device) -> float:
    """Return the seconds to extract the features of one image in all pretrained spaces, whose networks it loads.

    The other feature spaces are omitted, since their cost is negligible compared with sampling.
    """
    images = torch.zeros(_IMAGE_COUNT, *evaluation_spec.data.shape, dtype=torch.uint8)
    total_seconds = 0.0
    for space in evaluation_spec.spaces:
        if not isinstance(space.choice, PretrainedFeatures):
            continue
        extractor = space.choice.build_extractor(evaluation_spec.data, device)
        if extractor:
            extract_batch = partial(extract_features, extractor, images, _IMAGE_COUNT, device)
            total_seconds += _measure_median_seconds(extract_batch, device)
    return total_seconds / _IMAGE_COUNT


def measure_decode_seconds(evaluation_spec: EvaluationSpec, device: torch.device) -> float:
    """Return the time that the codec takes to decode one sample on `device`, or 0 if there is no codec."""
    codec = evaluation_spec.codec
    if not codec:
        return 0
    latent_space = load_latent_space(codec, evaluation_spec.data, device)
    latents = torch.zeros(_IMAGE_COUNT, *codec.shape)
    return _measure_median_seconds(partial(latent_space.decode, latents), device) / _IMAGE_COUNT
