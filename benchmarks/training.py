"""Benchmarks of the time of a training step, and of the time that a U-Net requires to reach a loss."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import peer
from benchmarks.harness import BenchmarkConfig, check_agreement, print_timing_row, time_call, time_interleaved
from benchmarks.peer_tuning import tune_training
from benchmarks.workloads import (
    build_plan,
    build_spec,
    build_trainer,
    build_worker,
    flatten_parameters,
)
from cfg_core.flow.loss import compute_flow_matching_loss, draw_training_batch
from cfg_core.training.batches import BatchLoader
from cfg_core.training.trainer import Trainer
from cfg_core.utils.acceleration import use_runtime_settings

_PEER_STEP_COUNT = 1200
_PEER_LEARNING_RATE = 6e-3  # With AdamW, this reaches a lower loss than the default.
_CANDIDATE_STEP_COUNTS = range(650, 1201, 50)
_HELD_OUT_SAMPLE_COUNT = 4000
_HELD_OUT_BATCH_SIZE = 100


def _measure_update_error(config: BenchmarkConfig, network_name: str, step_count: int = 3) -> float:
    """Train `step_count` steps with cfg-core and with the peer, from the same weights and on the same batches.

    Returns:
        The distance between the two EMAs, relative to the distance of the peer's from the initial weights.
    """
    trainer = build_trainer(config, network_name, optimiser="adamw")
    peer_network = build_trainer(config, network_name, optimiser="adamw").network
    initial_network = build_trainer(config, network_name, optimiser="adamw").network

    spec = build_spec(config, network_name, optimiser="adamw")
    loader = BatchLoader(spec, build_plan(config, network_name).dataset, config.device)
    peer_ema = peer.train_model(peer_network, spec, map(loader.get_batch, itertools.count()), step_count)
    for _ in range(step_count):
        trainer.train_step()

    with trainer.use_ema_weights() as network:
        weights = flatten_parameters(network)
    peer_weights = flatten_parameters(peer_ema)
    return float((weights - peer_weights).norm() / (peer_weights - flatten_parameters(initial_network)).norm())


def _prepare_peer_training(
    config: BenchmarkConfig, network_name: str, compiled: bool = False, **spec_overrides: Any
) -> Callable[[int], Any]:
    """Return `peer.train_model` with a new model in the peer's fastest format, and all but `step_count` bound."""
    dataset = build_plan(config, network_name).dataset
    spec = build_spec(config, network_name, **spec_overrides)
    x = dataset.info.encode(dataset.train[:]).to(config.device)
    y = torch.from_numpy(dataset.train.labels).to(config.device)
    batches = peer.iter_random_batches(x, y, spec.batch_size, spec.p)

    model = build_trainer(config, network_name).network
    options = replace(tune_training(config, model, spec), compiled=compiled)
    return partial(peer.train_model, peer.prepare_model(model, options), spec, batches)


def _run_training_steps(config: BenchmarkConfig, trainer: Trainer, step_count: int) -> None:
    """Reset the step counter of `trainer`, but not its weights, and run `step_count` training steps."""
    trainer.step = 0
    with use_runtime_settings(torch.get_num_threads(), config.device):
        for _ in range(step_count):
            trainer.train_step()


def benchmark_training(config: BenchmarkConfig) -> None:
    """Time one model's AdamW steps on the whole machine. Both sides compile the U-Net beforehand."""
    step_counts = {"MLP": 400, "U-Net": 30 if config.uses_gpu else 8}
    for network_name, step_count in step_counts.items():
        tolerance = 0.2 if config.uses_gpu else 0.02
        note = check_agreement(_measure_update_error(config, network_name), tolerance, "updates in float32")

        compiled = network_name != "MLP"
        trainer = build_trainer(config, network_name, build_worker(config, compiled), optimiser="adamw")
        functions = {
            "cfg-core": partial(_run_training_steps, config, trainer),
            "peer": _prepare_peer_training(config, network_name, compiled),
        }
        for function in functions.values():
            function(step_count // 4)  # This is the warm-up.
        timings, _ = time_interleaved({name: partial(function, step_count) for name, function in functions.items()})

        note += f"; {step_count / statistics.median(timings['cfg-core']):.3g} steps/s"
        print_timing_row(f"Training, {network_name}, {step_count} steps", timings["cfg-core"], timings["peer"], note)


@torch.no_grad()
def _compute_held_out_loss(config: BenchmarkConfig, network_name: str, model: Any) -> float:
    """Return the flow matching loss of `model` in float32, with the same noise and times for every model."""
    dataset = build_plan(config, network_name).dataset
    x = dataset.info.encode(dataset.held_out[:_HELD_OUT_SAMPLE_COUNT]).to(config.device)
    y = torch.from_numpy(dataset.held_out.labels[:_HELD_OUT_SAMPLE_COUNT]).to(config.device)
    examples = draw_training_batch(x, y, 0.1, "uniform", torch.Generator(config.device).manual_seed(0))

    model.compute_dtype = torch.float32
    losses = []
    for start in range(0, len(x), _HELD_OUT_BATCH_SIZE):
        batch = examples.select_rows(slice(start, start + _HELD_OUT_BATCH_SIZE))
        losses.append(compute_flow_matching_loss(model, batch))
    return float(torch.cat(losses).mean())


def benchmark_time_to_loss(config: BenchmarkConfig) -> None:
    """Time cfg-core's shortest run that reaches the peer's held-out loss. Each run completes its own schedule."""
    network_name = "small U-Net"
    torch.manual_seed(0)
    train_peer = _prepare_peer_training(config, network_name, steps=_PEER_STEP_COUNT, lr=_PEER_LEARNING_RATE)
    peer_seconds, model = time_call(partial(train_peer, _PEER_STEP_COUNT))
    target_loss = _compute_held_out_loss(config, network_name, model)

    for step_count in _CANDIDATE_STEP_COUNTS:
        with use_runtime_settings(torch.get_num_threads(), config.device):
            trainer = build_trainer(config, network_name, build_worker(config), steps=step_count)
            seconds, _ = time_call(trainer.run_remaining_steps)
        with trainer.use_ema_weights() as model:
            loss = _compute_held_out_loss(config, network_name, model)
        if loss <= target_loss:
            break
    else:
        raise SystemExit(f"cfg-core's final loss of {loss:.4f} did not reach the peer's {target_loss:.4f}.")

    note = (
        f"{loss:.4f} in {step_count} steps of {trainer.spec.optimiser}, against {target_loss:.4f} in {_PEER_STEP_COUNT}"
    )
    print_timing_row("A U-Net to the peer's held-out loss", [seconds], [peer_seconds], note)
