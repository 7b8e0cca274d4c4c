"""Fault injection into real processes. After each fault, the results must equal those of a fault-free run."""

import re
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from tests.execution.backends.processes import (
    BIN_DIRECTORY,
    SWEEP_COMMAND,
    TASK_WORKER_TITLE,
    TIMEOUT_SECONDS,
    TRAIN_WORKER_TITLE,
    TRIAL_ACTOR_TITLE,
    ManagedProcess,
    assert_logged_once,
    assert_same_study,
    build_clean_environment,
    build_cluster_environment,
    find_free_port,
    get_tracking_uri,
    has_exited,
    load_checkpoint_weights,
    run_command,
    start_head_node,
    start_mlflow_server,
    wait_until,
)
from tests.models.external.factories import sample_digits, write_sampler
from tests.support import (
    REPOSITORY_ROOT,
    TINY_SETTINGS,
    get_mlflow_runs,
    get_stored_mtimes,
    read_results,
    require_executable,
)

pytestmark = pytest.mark.slow

OUTPUT_DIRECTORY = Path("reports/digits")
BASE_OVERRIDES = [*TINY_SETTINGS, "train.cpus=1", "train.snapshot_seconds=0.3", "sweep.seeds=1"]
# Training and evaluation both take long enough to be interrupted.
STUDY_OVERRIDES = [*BASE_OVERRIDES, "train.steps=1500", "sample.count=2000", "sample.w=[1,1.5,2,3]", "sample.steps=8"]
STUDY_COMMAND = [*SWEEP_COMMAND, *STUDY_OVERRIDES]
# The prefix of the warning about a tracking failure.
MLFLOW_WARNING = "MLflow: not up to date"

OUT_OF_MEMORY_NETWORK_CODE = """
import torch
from cfg_core.models.networks.mlp import MLP

class Net(MLP):
    def forward(self, x, t, y):
        if len(x) > 500 and self.training:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(x, t, y)

def build_network(shape, classes):
    return Net(shape, classes, 16, 1)
"""

# This initializes Ray itself, interrupts a first study during training, and then completes a second study.
CALLER_OWNED_RAY_SCRIPT = """
import os, signal, sys, threading, time
from pathlib import Path
import ray
from cfg_core import run
from cfg_core.config.loading import parse_overrides

def get_process_state():
    return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()]

def interrupt_after_first_snapshot():
    while not list(Path("reports/digits").glob("partial/*/*.safetensors")):
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)

ray.init(num_cpus=2, include_dashboard=False)
caller_ref = ray.put("caller")
initial_state = get_process_state()
overrides = parse_overrides(sys.argv[1:])
threading.Thread(target=interrupt_after_first_snapshot).start()
try:
    run("digits", overrides | {"train.steps": 10**6, "train.snapshot_seconds": 0.1})
except KeyboardInterrupt:
    assert ray.get(ray.remote(num_cpus=2)(lambda: "free").remote(), timeout=60) == "free"
results = run("digits", overrides)
assert get_process_state() == initial_state
assert ray.get(caller_ref) == "caller"
print(results)
"""


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory):
    """The output directory of a fault-free run. It uses the local backend, so comparisons also cover the backends."""
    output_directory = tmp_path_factory.mktemp("reference") / "digits"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(output_directory.parent)
        run_command([*STUDY_COMMAND, f"out={output_directory}", "engine=local", "tracking=false"])
    return output_directory


def list_snapshots(output_directory=OUTPUT_DIRECTORY):
    return sorted(Path(output_directory).glob("partial/*/*.safetensors"))


def read_model_statuses():
    return pd.read_csv(OUTPUT_DIRECTORY / "models.csv").status.tolist()


def suspend_train_worker(driver, node=None):
    """Suspend and return a Ray Train worker of `node` or else of `driver`, once there are two snapshots.

    On a fast machine, a running worker could finish before the fault is injected.
    """
    parent = node or driver
    workers = wait_until(lambda: parent.find_by_title(TRAIN_WORKER_TITLE), "a Ray Train worker", driver)
    wait_until(lambda: len(list_snapshots()) > 1, "two snapshots", driver)
    workers[-1].suspend()
    return workers[-1]


def assert_study_recovered(reference_study):
    assert_same_study(OUTPUT_DIRECTORY, reference_study)
    assert_logged_once(get_tracking_uri(), OUTPUT_DIRECTORY)


def test_study_recovers_from_killed_training_and_evaluation_workers(reference_study):
    later_snapshots = set()

    def record_snapshots_and_find_task_workers():
        later_snapshots.update(path.name for path in list_snapshots())
        # The real data is measured during training, also by task workers.
        return any(OUTPUT_DIRECTORY.glob("checkpoints/p0*")) and driver.find_by_title(TASK_WORKER_TITLE)

    with ManagedProcess(STUDY_COMMAND) as driver:
        suspend_train_worker(driver).kill()
        snapshot_at_kill = list_snapshots()[-1].name
        task_workers = wait_until(record_snapshots_and_find_task_workers, "an evaluation worker", driver)
        task_workers[0].kill()
        driver.wait_for_exit()

    # Training continued from the snapshot, and did not restart from step 0.
    assert max(later_snapshots) > snapshot_at_kill
    assert len([name for name in later_snapshots if name < snapshot_at_kill]) <= 1
    assert_study_recovered(reference_study)


def test_study_recovers_from_killed_driver_and_truncated_snapshot(reference_study):
    with ManagedProcess(STUDY_COMMAND) as driver:
        worker = suspend_train_worker(driver)
        assert "another cfg-core" in run_command(STUDY_COMMAND, status=2)  # The directory is locked.
        driver.kill()
        driver.wait()

        # The state is copied, since the worker may finish training before it detects the driver's death.
        shutil.copytree(OUTPUT_DIRECTORY, "state-at-kill")
        with suppress(psutil.NoSuchProcess):
            worker.resume()
        wait_until(lambda: has_exited(worker), "the worker's exit")

    shutil.rmtree(OUTPUT_DIRECTORY)
    Path("state-at-kill").rename(OUTPUT_DIRECTORY)
    latest_snapshot = list_snapshots()[-1]
    latest_snapshot.write_bytes(latest_snapshot.read_bytes()[:500])

    run_command(STUDY_COMMAND)
    assert_study_recovered(reference_study)


def test_study_resumes_after_ray_job_stop_and_sigint(reference_study, tmp_path):
    environment = build_cluster_environment(tmp_path / "home")
    output_directory = OUTPUT_DIRECTORY.absolute()
    job_command = [BIN_DIRECTORY / "ray", "job"]

    def get_result_mtimes():
        return get_stored_mtimes(output_directory, "cells") | get_stored_mtimes(output_directory, "checkpoints")

    with start_head_node(environment, 2, dashboard=True, cwd=REPOSITORY_ROOT) as head:
        client_environment = environment | {"RAY_API_SERVER_ADDRESS": head.url}
        entrypoint = ["workflows/sweep.py", *STUDY_OVERRIDES, f"out={output_directory}"]
        submit_command = [*job_command, "submit", "--submission-id=study", "--", *entrypoint]
        with ManagedProcess(submit_command, client_environment) as submission:
            worker = suspend_train_worker(submission, head)
            run_command([*job_command, "stop", "study"], env=client_environment)
            with suppress(psutil.NoSuchProcess):
                worker.resume()
            wait_until(lambda: not head.find_by_title(TRAIN_WORKER_TITLE), "the exit of the job's workers")

        driver_environment = environment | {"RAY_ADDRESS": head.address}
        with ManagedProcess(STUDY_COMMAND, driver_environment) as driver:
            wait_until(lambda: get_stored_mtimes(output_directory, "cells"), "the first cell", driver)
            driver.send_signal(signal.SIGINT)
            driver.wait_for_exit(130)

        mtimes_at_interrupt = get_result_mtimes()
        run_command(STUDY_COMMAND, env=driver_environment)

    assert mtimes_at_interrupt.items() <= get_result_mtimes().items()
    assert_study_recovered(reference_study)


def test_sigint_during_training_shuts_down_private_ray(reference_study):
    with ManagedProcess(STUDY_COMMAND) as driver:
        wait_until(list_snapshots, "a snapshot", driver)
        driver.send_signal(signal.SIGINT)
        assert "Interrupted" in driver.wait_for_exit(130)
        wait_until(driver.has_tree_exited, "Ray's shutdown")

    run_command([*STUDY_COMMAND, "engine=local"])
    assert_study_recovered(reference_study)


def test_study_resumes_after_full_disk(reference_study):
    sweep_command = shlex.join(map(str, STUDY_COMMAND))
    script = f"""mkdir -p {OUTPUT_DIRECTORY} && mount -t tmpfs -o size=700k tmpfs {OUTPUT_DIRECTORY} || exit 9
        {sweep_command}; echo "first status $?"
        mount -o remount,size=99m {OUTPUT_DIRECTORY} && {sweep_command} && cp -R {OUTPUT_DIRECTORY} copy"""

    output = run_command([require_executable("unshare"), "--map-root-user", "--mount", "sh", "-c", script])

    assert "first status 1" in output
    assert "disk is full" in output
    assert_same_study("copy", reference_study)
    assert_logged_once(get_tracking_uri(), "copy")


def test_tracking_catches_up_after_mlflow_outage_without_leaking_password(reference_study):
    port = find_free_port()
    environment = build_clean_environment(MLFLOW_TRACKING_URI=f"http://me:hunter2@127.0.0.1:{port}")
    command = [*STUDY_COMMAND, "engine=local"]

    with start_mlflow_server(port) as server, ManagedProcess(command, environment) as driver:
        wait_until(lambda: "experiments/create" in server.output, "the first request", driver)
        server.kill_tree()
        output = driver.wait_for_exit()
    assert MLFLOW_WARNING in output
    assert_same_study(OUTPUT_DIRECTORY, reference_study)

    with start_mlflow_server(port):
        output += run_command(command, env=environment)
        assert_logged_once(f"http://127.0.0.1:{port}", OUTPUT_DIRECTORY)
    assert "hunter2" not in output


def test_two_worker_snapshot_resumes_on_two_workers_and_on_one(cli):
    # The test uses float32, since bfloat16 rounds each worker's gradient, and the error accumulates over the steps.
    overrides = [*BASE_OVERRIDES, "train.steps=600", "train.workers=2", "train.bf16=false"]
    train_command = [sys.executable, REPOSITORY_ROOT / "workflows/train.py", *overrides]
    run_command([*train_command, "out=expected"])
    expected_weights = load_checkpoint_weights("expected")

    with ManagedProcess(train_command) as driver:
        suspend_train_worker(driver).kill()
        time.sleep(1)
        for snapshot in list_snapshots():
            destination = Path("single-worker", snapshot.relative_to(OUTPUT_DIRECTORY))
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(snapshot.read_bytes())
        driver.wait_for_exit()
    torch.testing.assert_close(load_checkpoint_weights(OUTPUT_DIRECTORY), expected_weights, atol=0, rtol=0)

    assert list_snapshots("single-worker")
    cli("train", *overrides, "train.workers=1", "out=single-worker")
    torch.testing.assert_close(load_checkpoint_weights("single-worker"), expected_weights, atol=1e-5, rtol=0)


def test_out_of_memory_and_diverged_trials_do_not_stop_other_trials():
    Path("oom_net.py").write_text(OUT_OF_MEMORY_NETWORK_CODE)
    overrides = ["model.net=oom_net.py:build_network", "sweep.seeds=1", "sweep.train.batch_size=[512,64]"]
    output = run_command([*SWEEP_COMMAND, *TINY_SETTINGS, *overrides], status=1)

    for text in (output, (OUTPUT_DIRECTORY / "report.html").read_text()):
        assert "train.batch_size=512, seed=0: RuntimeError" in text
        assert "allocate memory" in text
    assert set(read_results(OUTPUT_DIRECTORY)["train.batch_size"]) == {64}
    assert "oom_net.py" in (OUTPUT_DIRECTORY / "errors.log").read_text()

    overrides = ["sweep.train.batch_size=64", "sweep.train.lr=[0.001,1e6]"]
    output = run_command([*SWEEP_COMMAND, OUTPUT_DIRECTORY, *overrides], status=1)

    assert "train.lr=1000000, seed=0: training diverged" in output
    assert set(read_results(OUTPUT_DIRECTORY)["train.lr"]) == {0.001}


def test_concurrent_studies_share_one_mlflow_database():
    command = [*SWEEP_COMMAND, *TINY_SETTINGS, "engine=local"]
    with ManagedProcess([*command, "name=one"]) as first, ManagedProcess([*command, "name=two"]) as second:
        assert MLFLOW_WARNING not in first.wait_for_exit() + second.wait_for_exit()

    for name in ("one", "two"):
        assert_logged_once(get_tracking_uri(), f"reports/{name}", name)


def test_early_stopping_matches_local_backend(cli):
    """The trials of each round reserve both CPUs, so they can run only if the paused trials have released them."""
    overrides = [
        *TINY_SETTINGS,
        "train.cpus=1",
        "train.steps=400",
        "sweep.seeds=1",
        "sweep.early_stop=true",
        "sample.count=400",
        "sweep.train.lr=[0.001,1e-6,0.01]",
    ]
    run_command([*SWEEP_COMMAND, *overrides])

    assert read_model_statuses() == ["ok", "stopped", "ok"]
    assert "Stopped early" in (OUTPUT_DIRECTORY / "report.html").read_text()
    _, runs_by_kind = get_mlflow_runs(get_tracking_uri(), "digits")
    assert sorted(run.info.status for run in runs_by_kind["model"]) == ["FINISHED", "FINISHED", "KILLED"]

    # A second run has nothing to compute, so it shows no task progress and writes no result.
    mtimes = get_stored_mtimes(OUTPUT_DIRECTORY, "")
    assert not re.search(r"cells \d+/\d+ · ", run_command([*SWEEP_COMMAND, *overrides]))
    assert get_stored_mtimes(OUTPUT_DIRECTORY, "") == mtimes

    cli("sweep", *overrides, "out=local")
    assert_same_study(OUTPUT_DIRECTORY, "local")


def test_trial_killed_before_first_report_releases_resources():
    """The second trial requires both CPUs, which the first has reserved. Two schedules never share a Ray Train run."""
    overrides = ["train.cpus=2", "sweep.seeds=1", "sweep.schedule=[linear,cosine]"]
    with ManagedProcess([*SWEEP_COMMAND, *TINY_SETTINGS, *overrides]) as driver:
        wait_until(lambda: driver.find_by_title(TRAIN_WORKER_TITLE), "a Ray Train worker", driver)
        driver.find_by_title(TRIAL_ACTOR_TITLE)[0].kill()
        assert "trial actor" in driver.wait_for_exit(1)

    assert read_model_statuses() == ["failed", "ok"]


def test_starting_trial_survives_death_of_other_trial():
    def has_two_trial_actors():
        return driver.find_by_title(TRAIN_WORKER_TITLE) and len(driver.find_by_title(TRIAL_ACTOR_TITLE)) > 1

    overrides = ["train.cpus=1", "sweep.seeds=1", "sweep.p=[0.1,0.2]"]
    with ManagedProcess([*SWEEP_COMMAND, *TINY_SETTINGS, *overrides]) as driver:
        wait_until(has_two_trial_actors, "two trial actors", driver)
        driver.find_by_title(TRIAL_ACTOR_TITLE)[0].kill()
        driver.wait_for_exit(1)

    assert sorted(read_model_statuses()) == ["failed", "ok"]


def test_adaptive_sweep_matches_local_backend(cli):
    overrides = [*TINY_SETTINGS, "train.cpus=1", "sweep.seeds=1", "sweep.p={range: [0.05, 0.5]}", "sweep.trials=6"]

    run_command([*SWEEP_COMMAND, *overrides])
    cli("sweep", *overrides, "out=local")

    assert read_results(OUTPUT_DIRECTORY).p.nunique() == 6
    assert_same_study(OUTPUT_DIRECTORY, "local")


def test_caller_owned_ray_stays_usable_after_interrupted_run(cli, tmp_path):
    overrides = [*TINY_SETTINGS, "train.cpus=1", "sweep.seeds=1", "tracking=false"]
    environment = build_cluster_environment(tmp_path / "home")

    with ManagedProcess([sys.executable, "-c", CALLER_OWNED_RAY_SCRIPT, *overrides], environment) as caller:
        wait_until(lambda: caller.find_by_title(TRAIN_WORKER_TITLE), "a Ray Train worker", caller)
        assert caller.wait(TIMEOUT_SECONDS) == 0, caller.output

    cli("sweep", *overrides, "out=local")
    assert_same_study(OUTPUT_DIRECTORY, "local")


def test_external_models_match_local_backend(cli):
    """With 600 samples, the evaluation tasks of the external sampler have several shards."""
    for w in (1, 2):
        np.savez(f"cfg{w}.npz", *sample_digits(w, 600))
    overrides = ["sample.w=[1,2]", "sample.count=600", "score.judge_steps=150", "train.cpus=1"]

    for name, model_override in (("sampler", write_sampler()), ("files", "model.samples=cfg{w}.npz")):
        arguments = ["data.source=digits", model_override, *overrides]
        run_command([sys.executable, REPOSITORY_ROOT / "workflows/grid_eval.py", *arguments, f"out={name}/ray"])
        cli("evaluate", *arguments, f"out={name}/local")
        assert_same_study(f"{name}/ray", f"{name}/local")
