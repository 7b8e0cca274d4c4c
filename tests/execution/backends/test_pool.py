"""The mapping of tasks to remote calls on simulated clusters, and GPU actors on a Ray instance with a fake GPU."""

import shutil
import sys
from collections import Counter
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

from cfg_core.execution.backends.ray.capacity import Capacity, NodeResources
from cfg_core.execution.backends.ray.gpu_actor_pool import GpuActorPool
from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.backends.ray.pool import CpuTaskPool, GpuTaskPool
from cfg_core.execution.batching import build_training_batches
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.train_evaluator import TrainEvaluator
from cfg_core.study.strategy_loop import replay_plan
from tests.execution.backends.processes import assert_same_study, build_clean_environment, run_command
from tests.support import TINY_SETTINGS, build_task_context, build_test_plan, run_tasks


class RemoteCall(NamedTuple):
    """A submitted call. Its `payload` is its last argument: the tasks of `run_tasks`, or the shards of `run_shards`."""

    function_name: str
    has_gpu: bool
    payload: Any


@pytest.fixture
def remote_calls(monkeypatch):
    """The list to which a `TaskPool` appends its calls instead of submitting them. No call ever completes."""
    calls = []

    def record_cpu_call(pool, function, *arguments):
        calls.append(RemoteCall(function.__name__, has_gpu=False, payload=arguments[-1]))
        return len(calls)

    def record_gpu_call(function, *arguments):
        calls.append(RemoteCall(function.__name__, has_gpu=True, payload=arguments[-1]))
        return len(calls)

    def add_fake_actors(actor_pool, target_count, max_count):
        actor = SimpleNamespace(call=SimpleNamespace(remote=record_gpu_call))
        actor_pool.idle_actors += [actor] * min(target_count, max_count)

    monkeypatch.setattr(CpuTaskPool, "_submit_call", record_cpu_call)
    monkeypatch.setattr(GpuActorPool, "resize", add_fake_actors)
    return calls


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    """An output directory with two trained models and the reference statistics, but no cell."""
    output_directory = tmp_path_factory.mktemp("trained_study")
    plan = build_test_plan(*TINY_SETTINGS, f"out={output_directory}")
    tasks = plan.scheduler.registered_tasks.values()
    run_tasks(plan, [task for task in tasks if not isinstance(task, EvaluationTask)])
    return output_directory


def build_trained_plan(trained_study, *overrides):
    """Return a plan in a copy of `trained_study`, whose evaluation tasks are therefore ready."""
    for name in ("checkpoints", "references"):
        shutil.copytree(trained_study / name, f"out/{name}")
    return build_test_plan(*TINY_SETTINGS, *overrides, "out=out")


def dispatch_plan(plan, node):
    """Submit the next tasks of `plan`, dispatch them once on a cluster of one `node`, and return the pool."""
    replay_plan(plan)
    placement = Placement.from_capacity(plan.config, plan.scheduler, Capacity((node,)))
    pool_class = GpuTaskPool if node.gpus else CpuTaskPool
    pool = pool_class(plan.scheduler, placement, setup_ref=None)
    pool.dispatch_tasks(slot_count=int(node.gpus or node.cpus), training_slot_count=0)
    return pool


def test_evaluator_trains_on_gpu(remote_calls):
    dispatch_plan(build_test_plan(*TINY_SETTINGS), NodeResources(cpus=8, gpus=1))

    (call,) = remote_calls
    assert call.has_gpu
    assert [type(task) for task in call.payload] == [TrainEvaluator]


def test_evaluator_is_validated_in_its_cpu_call_so_that_training_may_start(remote_calls):
    pool = dispatch_plan(build_test_plan(*TINY_SETTINGS), NodeResources(cpus=2, gpus=0))

    (call,) = remote_calls
    assert [type(task) for task in call.payload] == [TrainEvaluator, ValidateEvaluator]
    assert pool.can_share_cluster()


@pytest.mark.parametrize(
    ("node", "call_count"), [(NodeResources(1, 0), 2), (NodeResources(8, 1), 1), (NodeResources(8, 2), 2)]
)
def test_call_contains_bounded_batch_of_one_model(remote_calls, trained_study, node, call_count):
    dispatch_plan(build_trained_plan(trained_study, f"sample.w={list(range(20))}"), node)

    assert len(remote_calls) == call_count
    for call in remote_calls:
        assert (call.function_name, call.has_gpu) == ("run_tasks", bool(node.gpus))
        assert len(call.payload) == 9
        assert len({task.model for task in call.payload}) == 1


@pytest.mark.parametrize(("gpu_count", "shard_counts"), [(2, []), (4, [3, 2]), (64, [1] * 5)])
def test_task_is_split_only_over_idle_gpus(remote_calls, trained_study, monkeypatch, gpu_count, shard_counts):
    """The study has two evaluation tasks, each with five shards of 12 rows."""
    monkeypatch.setattr("cfg_core.execution.tasks.cells.base._MAX_SHARD_SAMPLE_COUNT", 12)

    dispatch_plan(build_trained_plan(trained_study, "sample.w=2"), NodeResources(cpus=128, gpus=gpu_count))

    shard_groups = [call.payload for call in remote_calls if call.function_name == "run_shards"]
    assert [len(shards) for shards in shard_groups] == 2 * shard_counts
    rows = list(chain.from_iterable(chain.from_iterable(shard_groups)))
    assert rows == (2 * list(range(60)) if shard_counts else [])


def test_stored_results_are_counted_before_call_completes(remote_calls, trained_study):
    plan = build_trained_plan(trained_study)
    pool = dispatch_plan(plan, NodeResources(cpus=8, gpus=1))
    (call,) = remote_calls
    for task in call.payload[:2]:
        task.run(build_task_context(plan))

    pool.poll_stored_results()

    assert plan.scheduler.count_tasks(EvaluationTask) == (2, 6)
    assert len(plan.scheduler.pending_tasks) == 6


# A driver whose workers reserve a Ray GPU but compute on the CPU. Each GPU actor logs its PID for every batch of
# evaluation tasks, and the first actor to receive one exits.
FAKE_GPU_DRIVER_SCRIPT = """
import os, torch
from pathlib import Path
from cfg_core.cli.app import main
from cfg_core.execution.backends.ray import capacity
from cfg_core.execution.backends.ray import environment

environment.prepare_environment()
from cfg_core.execution.backends.ray import pool
from cfg_core.execution.backends.ray import tuning

pid_log = Path("pids.txt").absolute()

def run_tasks(setup, tasks):
    import ray
    from cfg_core.execution.backends.ray import pool_worker

    if ray.get_gpu_ids() and tasks[0].key.startswith("cells"):
        with pid_log.open("a") as log_file:
            print(os.getpid(), file=log_file)
        if len(pid_log.read_text().split()) == 1:
            os._exit(1)
    pool_worker._get_assigned_device = lambda: torch.device("cpu")
    return pool_worker.run_tasks(setup, tasks)

def launch_ray_train(config):
    from cfg_core.execution.backends.ray import trainer

    def run_worker_on_cpu(config):
        from cfg_core.execution.backends.ray import train_worker
        from cfg_core.execution.backends.ray import trainer

        train_worker._get_assigned_device = lambda: torch.device("cpu")
        trainer._run_worker(config)

    original_run_worker = trainer._run_worker
    trainer._run_worker = run_worker_on_cpu
    try:
        trainer.launch_ray_train(config)
    finally:
        trainer._run_worker = original_run_worker

capacity.count_usable_gpus = lambda: 1
pool.run_tasks = run_tasks
tuning.launch_ray_train = launch_ray_train
main()
"""


@pytest.mark.slow
def test_gpu_actor_is_reused_released_for_training_and_replaced_after_death(cli):
    # The two solvers tie, so a fourth seed is trained after the first evaluations.
    overrides = [
        *TINY_SETTINGS,
        "sample.w={search: [1, 5]}",
        "sample.solver=[euler,ddim]",
        "sweep.seeds={until_decided: 4}",
        "score.tolerance=0",
        "train.cpus=1",
    ]
    cli("sweep", *overrides, "out=local")

    Path("driver.py").write_text(FAKE_GPU_DRIVER_SCRIPT)
    command = [sys.executable, "driver.py", "sweep", *overrides, "out=ray", "tracking=false"]
    run_command(command, env=build_clean_environment(CUDA_VISIBLE_DEVICES="0"))

    dead_actor_call_count, *call_counts = Counter(Path("pids.txt").read_text().split()).values()
    assert dead_actor_call_count == 1
    assert len(call_counts) == 2  # One actor ran before the fourth seed's training, and one after it.
    assert min(call_counts) > 1
    assert_same_study("ray", "local")


@pytest.mark.parametrize(("cpu_count", "batch_sizes"), [(2, [6, 6]), (6, [2] * 6), (12, [2] * 6)])
def test_small_trials_share_ray_train_run_only_if_they_would_queue(cpu_count, batch_sizes):
    overrides = ["sweep.p=[0.1,0.2,0.3]", "sweep.schedule=[linear,cosine]"]
    plan = build_test_plan(*TINY_SETTINGS, *overrides)
    placement = Placement.from_capacity(plan.config, plan.scheduler, Capacity((NodeResources(cpu_count, 0),)))
    tasks = list(chain.from_iterable(trial.tasks for trial in plan.trials.values()))

    batches = build_training_batches(tasks, placement.trials_at_once)

    assert [len(batch) for batch in batches] == batch_sizes
    for batch in batches:
        assert len({task.spec.schedule.name for task in batch}) == 1


@pytest.mark.parametrize(
    ("gpu_count", "overrides", "batch_sizes"),
    [
        (1, [], [12]),
        (8, [], [2] * 4 + [1] * 4),
        (12, [], [1] * 12),
        (8, ["train.workers=2"], [3] * 4),
        (64, ["train.workers=4"], [1] * 12),
        (4, ["sweep.p=0.1", "sweep.model.width=[8,16]"], [2, 2, 6, 1, 1]),
    ],
)
def test_seeds_of_large_networks_are_spread_over_free_workers(gpu_count, overrides, batch_sizes):
    grid = ["model.net=unet", "model.width=8", "sweep.p=[0.1,0.2]", "sweep.schedule=[linear,cosine]", "sweep.seeds=3"]
    plan = build_test_plan(*grid, *overrides)
    placement = Placement.from_capacity(plan.config, plan.scheduler, Capacity((NodeResources(128, gpu_count),)))
    tasks = list(chain.from_iterable(trial.tasks for trial in plan.trials.values()))

    batches = build_training_batches(tasks, placement.trials_at_once)

    assert [len(batch) for batch in batches] == batch_sizes
    assert placement.trials_at_once == min(12, gpu_count // placement.workers)
    assert sorted(task.key for task in chain.from_iterable(batches)) == sorted(task.key for task in tasks)
    for batch in batches:
        assert len({task.spec.width for task in batch}) == 1
