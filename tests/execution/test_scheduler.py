"""The scheduler runs exactly the tasks whose files are missing, in dependency order."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cfg_core
from cfg_core.config.loading import parse_overrides
from cfg_core.execution.scheduler import Scheduler
from cfg_core.execution.tasks.base import Task
from cfg_core.storage.store import Store
from cfg_core.study.strategy_loop import replay_plan
from tests.support import TINY_SETTINGS, build_test_plan, read_results

TASK_COUNT = 8
TASK_INDEX_SETS = st.sets(st.integers(0, TASK_COUNT - 1), max_size=4)


@dataclass(frozen=True)
class StubTask(Task):
    """A task that asserts that its dependencies are stored, and writes an empty file. Its context is a store."""

    name: str
    dependencies: tuple = ()

    @property
    def output_files(self):
        return [self.name]

    def run(self, store):
        assert all(store.read_record(dependency.name) for dependency in self.dependencies)
        store.write_tensors(self.name, {}, {})


@given(
    edges=st.lists(TASK_INDEX_SETS, min_size=TASK_COUNT, max_size=TASK_COUNT),
    submitted=TASK_INDEX_SETS,
    stored=TASK_INDEX_SETS,
    failing=TASK_INDEX_SETS,
)
def test_only_missing_tasks_run_in_dependency_order(tmp_path_factory, edges, submitted, stored, failing):
    tasks = []
    dependency_indices = []
    for index, targets in enumerate(edges):
        dependency_indices.append({target for target in targets if target < index})  # This makes the graph acyclic.
        tasks.append(StubTask(str(index), tuple(tasks[target] for target in dependency_indices[index])))

    store = Store(str(tmp_path_factory.mktemp("store")))
    for index in stored:
        store.write_tensors(str(index), {}, {})

    scheduler = Scheduler(store)
    scheduler.submit_tasks([tasks[index] for index in submitted])
    executed = set()
    while ready_tasks := scheduler.get_ready_tasks():
        task = ready_tasks[-1]
        executed.add(int(task.name))
        error = "injected failure" if int(task.name) in failing else task.try_run(store)
        scheduler.finalize_task(task.key, error)

    def find_missing_closure(indices):
        missing = indices - stored
        return missing.union(*(find_missing_closure(dependency_indices[index]) for index in missing))

    required = find_missing_closure(submitted)
    cancelled = {index for index in required if find_missing_closure(dependency_indices[index]) & failing}
    assert executed == required - cancelled
    assert set(map(int, scheduler.failures)) == executed & failing
    assert scheduler.pending_tasks == {}


@pytest.mark.parametrize(
    ("overrides", "expected_seeds_and_steps"),
    [
        ([], [(0, 60), (1, 60)]),
        (["sweep.p=[0.1,0.2,0.3]", "sweep.early_stop=true"], [(0, 15)] * 3),
        (["sweep.p={range: [0.05, 0.5]}", "sweep.trials=7"], [(0, 60)] * 5),
    ],
)
def test_only_first_round_of_training_starts_with_evaluator_and_is_not_awaited(overrides, expected_seeds_and_steps):
    plan = build_test_plan(*TINY_SETTINGS, *overrides)
    scheduler = plan.scheduler
    evaluator_tasks = replay_plan(plan)

    scheduler.submit_expected_tasks()

    training_tasks = [task for task in scheduler.pending_tasks.values() if task not in evaluator_tasks]
    assert [(task.spec.seed, task.spec.last_step) for task in training_tasks] == expected_seeds_and_steps
    assert scheduler.get_awaited_tasks() == evaluator_tasks

    scheduler.submit_tasks(training_tasks[:1])
    assert scheduler.get_awaited_tasks() == [*evaluator_tasks, training_tasks[0]]


def get_result_mtimes(output_directory):
    return {path: path.stat().st_mtime_ns for path in Path(output_directory).glob("*/*.safetensors")}


@pytest.fixture(scope="module")
def complete_study(tmp_path_factory):
    """An output directory with every type of stored file."""
    output_directory = tmp_path_factory.mktemp("complete_study")
    overrides = [
        *TINY_SETTINGS,
        "sample.guidance=[cfg,classifier,autoguidance]",
        "score.features=[classifier,raw]",
        "sample.keep=true",
        "sweep.seeds=1",
        "tracking=false",
        f"out={output_directory}",
    ]
    cfg_core.run("digits", parse_overrides(overrides))
    return output_directory


QUICK_PATTERNS = ["checkpoints/p0*", "cells/*", "manifest.json"]
SLOW_PATTERNS = [
    "checkpoints/guide-*",
    "checkpoints/judge-*",
    "references/baseline-*",
    "references/classifier-*",
    "references/raw-*",
    "samples/*/*",
    "study.yaml",
    "placement.json",
    "results.csv",
    "verdict.json",
]


@pytest.mark.parametrize(
    "pattern", [*QUICK_PATTERNS, *(pytest.param(pattern, marks=pytest.mark.slow) for pattern in SLOW_PATTERNS)]
)
def test_rerun_recomputes_only_deleted_files(cli, complete_study, pattern):
    shutil.copytree(complete_study, "out")
    mtimes_before = get_result_mtimes("out")
    deleted_paths = set(Path("out").glob(pattern))
    assert deleted_paths
    for path in deleted_paths:
        path.unlink()

    cli("sweep", "out")

    mtimes_after = get_result_mtimes("out")
    rewritten_paths = {path for path, mtime in mtimes_after.items() if mtime != mtimes_before.get(path)}
    assert rewritten_paths == deleted_paths & mtimes_before.keys()
    assert mtimes_after.keys() == mtimes_before.keys()
    assert read_results("out").equals(read_results(complete_study))
