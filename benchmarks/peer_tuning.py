"""Selection of the peer's fastest options, by timing short runs on this machine."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from benchmarks import peer
from benchmarks.harness import BenchmarkConfig, time_call, time_interleaved
from benchmarks.peer import PeerOptions
from cfg_core.models.networks.unet import UNet
from cfg_core.models.specs import FlowSpec
from cfg_core.search.plan import Plan

# Builds a short run of training or sampling with the given options.
RunFactory = Callable[[PeerOptions], Callable[[], Any]]

_REPEAT_COUNT = 3
_TRAINING_STEP_COUNT = 10
_BATCH_COUNTS = (1, 2, 5, 10)


def _build_training_run(config: BenchmarkConfig, model: Any, spec: FlowSpec, options: PeerOptions) -> Callable[[], Any]:
    """Return a function that trains a copy of `model` on random data for `_TRAINING_STEP_COUNT` steps."""
    x = torch.randn(spec.batch_size, *model.shape, device=config.device)
    y = torch.zeros(spec.batch_size, dtype=torch.long, device=config.device)
    batches = peer.iter_random_batches(x, y, spec.batch_size, spec.p)
    return partial(peer.train_model, peer.prepare_model(model.train(), options), spec, batches, _TRAINING_STEP_COUNT)


def _build_sampling_run(
    config: BenchmarkConfig, model: Any, sample_count: int, options: PeerOptions
) -> Callable[[], Any]:
    """Return a function that takes one guided solver step with `sample_count` samples of a copy of `model`."""
    peer_model = peer.prepare_model(model.eval(), options).requires_grad_(False)
    noise = torch.randn(sample_count, *model.shape, device=config.device)
    labels = torch.zeros(sample_count, dtype=torch.long, device=config.device)
    return partial(peer.generate_samples, peer_model, noise, labels, 2, 1, options)


def _select_fastest(build_run: RunFactory, candidates: list[PeerOptions]) -> PeerOptions:
    """Return the candidate whose fastest run is the shortest."""
    timings, _ = time_interleaved({options: build_run(options) for options in candidates}, _REPEAT_COUNT)
    return min(candidates, key=lambda options: min(timings[options]))


def _list_formats(config: BenchmarkConfig, model: Any, options: PeerOptions) -> list[PeerOptions]:
    """Return `options` with each precision and memory format that the device and `model` support."""
    precisions = {False, config.uses_bf16}
    layouts = {False, isinstance(model.net, UNet)}
    return [replace(options, bf16=bf16, channels_last=layout) for bf16, layout in product(precisions, layouts)]


def tune_training(config: BenchmarkConfig, model: Any, spec: FlowSpec) -> PeerOptions:
    """Return the precision and the memory format in which the peer trains `model` fastest without compiling."""
    build_run = partial(_build_training_run, config, model, spec)
    return _select_fastest(build_run, _list_formats(config, model, PeerOptions()))


def tune_sampling(config: BenchmarkConfig, model: Any, sample_count: int) -> PeerOptions:
    """Return the options with which the peer draws `sample_count` samples fastest without compiling."""
    build_run = partial(_build_sampling_run, config, model, sample_count)
    batch_sizes = [sample_count // count for count in _BATCH_COUNTS if sample_count % (2 * count) == 0]
    options = _select_fastest(build_run, _list_formats(config, model, PeerOptions(batch_size=batch_sizes[-1])))

    candidates = []
    for batch_size, joins_branches in product(batch_sizes, (False, True)):
        candidates.append(replace(options, batch_size=batch_size, joins_branches=joins_branches))
    return _select_fastest(build_run, candidates)


def _measure_compiler_saving(build_run: RunFactory, options: PeerOptions, run_count: float) -> float:
    """Return the seconds that compiling saves in `run_count` runs, less the time that it takes. It may be negative."""
    runs = {"eager": build_run(options), "compiled": build_run(replace(options, compiled=True))}
    compile_seconds, _ = time_call(runs["compiled"])
    timings, _ = time_interleaved(runs, _REPEAT_COUNT)
    return (min(timings["eager"]) - min(timings["compiled"])) * run_count - compile_seconds


def tune_study(config: BenchmarkConfig, plan: Plan) -> tuple[PeerOptions, PeerOptions]:
    """Return the peer's fastest options for the training and for the sampling of `plan`, from an empty compiler cache.

    Call it in a new process, so that the compiler's start-up is measured too.
    """
    specs = [spec for trial in plan.trials.values() for spec in trial.specs]
    model = specs[0].build_network().to(config.device)
    sample_count = plan.evaluation_spec.count
    training_options = tune_training(config, model, specs[0])
    sampling_options = tune_sampling(config, model, sample_count)

    sample_config = plan.config.sample
    training_run_count = sum(spec.steps for spec in specs) / _TRAINING_STEP_COUNT
    guided_cell_count = sum(0.5 if w in (0, 1) else 1 for w in sample_config.w)
    sampling_run_count = len(specs) * guided_cell_count * sample_config.steps[0]
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        startup_seconds, _ = time_call(lambda: torch.compile(torch.sin)(torch.ones(8, device=config.device)))
        build_run = partial(_build_training_run, config, model, specs[0])
        training_saving = _measure_compiler_saving(build_run, training_options, training_run_count)
        build_run = partial(_build_sampling_run, config, model, sample_count)
        sampling_saving = _measure_compiler_saving(build_run, sampling_options, sampling_run_count)

    if max(training_saving, 0) + max(sampling_saving, 0) < startup_seconds:
        return training_options, sampling_options
    return (
        replace(training_options, compiled=training_saving > 0),
        replace(sampling_options, compiled=sampling_saving > 0),
    )
