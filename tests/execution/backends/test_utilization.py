"""Workers do not wait for the evaluator or for each other: on a simulated clock, and on a real Ray instance."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from ray.exceptions import RayActorError, RayError

from benchmarks.simulated_cifar10 import Utilization, plan_simulated_study, simulate_task
from cfg_core.execution.backends.ray import backend, gpu_actor_pool, pool
from cfg_core.execution.backends.ray.capacity import Capacity, NodeResources
from cfg_core.study.strategy_loop import iter_task_batches
from tests.execution.backends.processes import run_command
from tests.support import TINY_SETTINGS

STARTUP_SECONDS = 1.0
TUNE_POLL_INTERVAL_SECONDS = 0.1


@dataclass(eq=False)
class SimulatedCall:
    """A remote call, which stores the files of `tasks` at `end_time`, or raises `error`."""

    end_time: float
    tasks: list = field(default_factory=list)
    error: Exception | None = None


class SimulatedActor:
    """A GPU actor, which runs its calls in order."""

    def __init__(self, cluster):
        self.call = self
        self.is_dead = False
        self.cluster = cluster
        self.gpu = cluster.free_gpus.pop()
        self.end_time = cluster.now + STARTUP_SECONDS
        cluster.actor_count += 1

    def remote(self, function, *arguments):
        if function is gpu_actor_pool.discard_result:
            return arguments[0]

        tasks = []
        seconds = 0
        if self.is_dead:
            return SimulatedCall(self.cluster.now, error=RayActorError())
        if function is pool.run_tasks:
            tasks = arguments[1]
            seconds = sum(task.seconds + task.merge_seconds for task in map(simulate_task, tasks))
        elif function is pool.run_shards:
            _, task, shards = arguments
            seconds = simulate_task(task).seconds * len(shards) / len(task.shards)
            if self.cluster.shard_errors:
                return SimulatedCall(self.cluster.now, error=self.cluster.shard_errors.pop())
        elif function is pool.merge_shards:
            tasks = [arguments[1]]
            seconds = simulate_task(tasks[0]).merge_seconds
            assert all(call.end_time <= self.cluster.now and not call.error for call in arguments[2:])

        self.end_time = self.cluster.occupy_gpus([self.gpu], max(self.end_time, self.cluster.now), seconds)
        return SimulatedCall(self.end_time, tasks)


class SimulatedCluster:
    """Stands in for Ray, Ray Tune and the clock of the Ray backend's driver."""

    def __init__(self, plan, gpu_count, shard_errors=()):
        self.plan = plan
        self.gpu_count = gpu_count
        self.shard_errors = list(shard_errors)
        self.free_gpus = list(range(gpu_count))
        self.now = 0.0
        self.intervals = []
        self.actor_count = 0

    def occupy_gpus(self, gpus, start_time, seconds):
        if seconds:
            self.intervals += [{"gpu": gpu, "start": start_time, "seconds": seconds} for gpu in gpus]
        return start_time + seconds

    def wait(self, calls, timeout, **options):
        self.now = max(self.now, min(self.now + timeout, *(call.end_time for call in calls)))
        return [call for call in calls if call.end_time <= self.now], None

    def get(self, call):
        if call.error:
            raise call.error
        for task in call.tasks:
            for name, content in simulate_task(task).files.items():
                self.plan.store.write(name, content)

    def train_with_tune(self, scheduler, batches, placement, setup, poll):
        queued_batches = list(batches)
        gpus_by_call = {}  # Only the last call of a batch releases its GPUs.
        while queued_batches or gpus_by_call:
            if queued_batches and len(self.free_gpus) >= placement.workers:
                gpus = [self.free_gpus.pop() for _ in range(placement.workers)]
                end_time = self.now + STARTUP_SECONDS
                for task in queued_batches.pop(0):
                    end_time = self.occupy_gpus(gpus, end_time, simulate_task(task).seconds / len(gpus))
                    call = SimulatedCall(end_time, [task])
                    gpus_by_call[call] = []
                gpus_by_call[call] = gpus
                continue

            self.now += TUNE_POLL_INTERVAL_SECONDS
            for call in [call for call in gpus_by_call if call.end_time <= self.now]:
                self.get(call)
                scheduler.finalize_task(call.tasks[0].key, None)
                self.free_gpus += gpus_by_call.pop(call)
            poll()

    def build_driver(self, monkeypatch):
        """Replace Ray and the clock by this cluster, and return the backend's driver for the plan."""
        actor_class = SimpleNamespace(remote=lambda: SimulatedActor(self))
        monkeypatch.setattr("ray.remote", lambda **resources: lambda _: actor_class)
        monkeypatch.setattr("ray.kill", lambda actor: self.free_gpus.append(actor.gpu))
        monkeypatch.setattr("ray.put", lambda value: value)
        monkeypatch.setattr("ray.wait", self.wait)
        monkeypatch.setattr("ray.get", self.get)
        monkeypatch.setitem(sys.modules, "cfg_core.execution.backends.ray.tuning", self)
        for module in (backend, pool):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))

        capacity = Capacity((NodeResources(2 * self.gpu_count, self.gpu_count),))
        node_monitor = SimpleNamespace(get_capacity=lambda: capacity, validate_new_nodes=lambda: None)
        plan = self.plan
        return backend._Driver(plan.config, plan.scheduler, iter_task_batches(plan), node_monitor, lambda _: None)

    def run_study(self, monkeypatch):
        """Run the plan with the backend's driver, and return the `Utilization`."""
        self.build_driver(monkeypatch).run_rounds()
        return Utilization.from_intervals(pd.DataFrame(self.intervals), self.gpu_count)


@pytest.mark.parametrize(
    ("gpu_count", "trial_count", "worker_count"),
    [
        (8, 4, 1),
        (12, 4, 1),
        pytest.param(64, 42, 1, marks=pytest.mark.slow),
        pytest.param(64, 32, 8, marks=pytest.mark.slow),
    ],
)
def test_gpu_utilization_exceeds_target_without_actor_restarts(
    monkeypatch, tmp_path, gpu_count, trial_count, worker_count
):
    plan = plan_simulated_study(tmp_path, trial_count, worker_count)
    cluster = SimulatedCluster(plan, gpu_count)

    utilization = cluster.run_study(monkeypatch)

    assert utilization.mean > 0.85
    assert cluster.actor_count <= gpu_count + 1 + worker_count  # The real data's actors give way to training.
    assert {evaluation.purpose for evaluation in plan.evaluations} == {"result", "confirmation", "doubled steps"}
    assert all(map(plan.scheduler.is_done, plan.scheduler.registered_tasks.values()))


@pytest.mark.parametrize(("error", "failure_count"), [(RayActorError(), 0), (RayError("out of memory"), 1)])
def test_split_task_is_retried_only_after_actor_death(monkeypatch, tmp_path, error, failure_count):
    plan = plan_simulated_study(tmp_path, trial_count=2, worker_count=1)
    cluster = SimulatedCluster(plan, gpu_count=12, shard_errors=[error])

    cluster.run_study(monkeypatch)

    scheduler = plan.scheduler
    unfinished_keys = {key for key, task in scheduler.registered_tasks.items() if not scheduler.is_done(task)}
    assert cluster.shard_errors == []
    assert unfinished_keys == scheduler.failures.keys()
    assert len(unfinished_keys) == failure_count


def test_dead_idle_actors_do_not_exhaust_retries_of_task(monkeypatch, tmp_path):
    plan = plan_simulated_study(tmp_path, trial_count=2, worker_count=1)
    cluster = SimulatedCluster(plan, gpu_count=16)
    driver = cluster.build_driver(monkeypatch)
    for _ in range(8):
        actor = SimulatedActor(cluster)
        actor.is_dead = True
        driver.pool._actors.idle_actors.append(actor)

    driver.run_rounds()

    assert plan.scheduler.failures == {}
    assert all(map(plan.scheduler.is_done, plan.scheduler.registered_tasks.values()))


# A driver whose evaluator does not train until a model has saved a snapshot.
BLOCKED_EVALUATOR_DRIVER_SCRIPT = """
import time
from pathlib import Path
from cfg_core.cli.app import main
from cfg_core.execution.backends.ray import environment

environment.prepare_environment()
from cfg_core.execution.backends.ray import pool

snapshot_directory = Path("out/partial").absolute()

def run_tasks(setup, tasks):
    from cfg_core.execution.backends.ray import pool_worker

    while not any(snapshot_directory.glob("*/*.safetensors")):
        time.sleep(0.1)
    return pool_worker.run_tasks(setup, tasks)

pool.run_tasks = run_tasks
main()
"""


@pytest.mark.slow
def test_training_overlaps_evaluator_and_is_interrupted_if_evaluator_is_unusable():
    rng = np.random.default_rng(0)
    np.savez("random_labels.npz", x=rng.normal(size=(2000, 4)).astype(np.float32), y=np.arange(2000) % 2)
    Path("driver.py").write_text(BLOCKED_EVALUATOR_DRIVER_SCRIPT)
    overrides = ["data.source=random_labels.npz", "train.steps=100000000", "train.snapshot_seconds=0.1", "train.cpus=1"]

    command = [sys.executable, "driver.py", "sweep", *TINY_SETTINGS, *overrides, "out=out", "tracking=false"]
    output = run_command(command, status=2)

    assert "score.judge_steps" in output
    assert [path.name.partition("-")[0] for path in Path("out/checkpoints").iterdir()] == ["judge"]
    assert any(Path("out/partial").glob("*/*.safetensors"))
