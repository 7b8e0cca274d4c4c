"""The ways to launch a study, with real Ray and MLflow processes."""

import gc
import ipaddress
import os
import shutil
import signal
import site
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch

import cfg_core
from cfg_core.execution.backends.ray.connection import connect_to_ray
from tests.execution.backends.processes import (
    BIN_DIRECTORY,
    SWEEP_COMMAND,
    TRAIN_WORKER_TITLE,
    ManagedProcess,
    assert_logged_once,
    assert_same_study,
    build_clean_environment,
    build_cluster_environment,
    find_free_port,
    get_tracking_uri,
    load_checkpoint_weights,
    run_command,
    start_head_node,
    wait_until,
)
from tests.support import REPOSITORY_ROOT, TINY_SETTINGS, get_stored_mtimes, read_results, read_verdict

OUTPUT_DIRECTORY = "reports/digits"

CUSTOM_NETWORK_CODE = """
from cfg_core.models.networks.mlp import MLP

def build_network(shape, classes):
    return MLP(shape, classes, 16, 1)
"""

# At each line of Ray's shutdown, this puts an ObjectRef in a garbage cycle and allocates enough objects to trigger a
# collection, as another thread could.
GARBAGE_COLLECTION_SCRIPT = """
import gc, sys
from cfg_core.execution.backends.ray.environment import prepare_environment
prepare_environment()
import ray
from cfg_core.execution.backends.ray.connection import connect_to_ray

def create_garbage(frame, *event):
    if frame.f_code.co_name == "shutdown":
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(2 * gc.get_threshold()[0])]
        return create_garbage

with connect_to_ray():
    references = [ray.put(number) for number in range(500)]
    sys.settrace(create_garbage)
assert len(references) < 490 and gc.isenabled()
"""


def collect_socket_addresses(driver):
    """Poll until `driver` exits, and return every IP address that its process tree listened on or connected to."""
    hosts = set()
    while driver.poll() is None:
        for process in driver.get_process_tree():
            with suppress(psutil.Error):
                for connection in process.net_connections():
                    hosts |= {endpoint.ip for endpoint in (connection.laddr, connection.raddr) if endpoint}
        time.sleep(0.5)
    return {getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, hosts)}


@pytest.mark.slow
def test_private_ray_uses_only_loopback_and_two_workers_match_one(cli, tmp_path):
    overrides = [*TINY_SETTINGS, "train.batch_size=33", "sweep.p=0.3", "train.bf16=false"]
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = build_clean_environment(HOME=str(home_directory))

    with ManagedProcess([*SWEEP_COMMAND, *overrides, "train.workers=2"], environment) as driver:
        addresses = collect_socket_addresses(driver)
        output = driver.wait_for_exit()
        wait_until(driver.has_tree_exited, "Ray's shutdown")

    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert not (home_directory / "ray_bootstrap_config.yaml").exists()
    assert len(output.splitlines()) < 30
    for text in ("elapsed", "Use “p=0.3", "reports/digits/report.html", "cfg-core ui"):
        assert text in output

    cli("sweep", *overrides, "out=local")
    expected_weights = load_checkpoint_weights("local")
    torch.testing.assert_close(load_checkpoint_weights(OUTPUT_DIRECTORY), expected_weights, atol=1e-4, rtol=0)
    assert_logged_once(get_tracking_uri(), OUTPUT_DIRECTORY)


@pytest.mark.slow
def test_train_evaluate_and_report_scripts_match_sweep(cli):
    """The study has a guiding classifier, a custom network, and evaluation tasks of two shards."""
    Path("nets").mkdir()
    Path("nets/custom.py").write_text(CUSTOM_NETWORK_CODE)
    overrides = [
        *TINY_SETTINGS,
        "model.net=nets/custom.py:build_network",
        "sample.guidance=classifier",
        "sample.count=5001",
        "sample.w=2",
        "sweep.seeds=1",
        "sample.steps=1",
    ]
    workflows = REPOSITORY_ROOT / "workflows"

    # This script runs through its shebang line.
    environment = build_clean_environment(PATH=f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}")
    run_command([workflows / "train.py", *overrides], env=environment)
    assert len(get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints")) == 2
    assert not get_stored_mtimes(OUTPUT_DIRECTORY, "cells")

    assert "measuring the real data" in run_command([sys.executable, workflows / "grid_eval.py", *overrides])
    Path(OUTPUT_DIRECTORY, "verdict.json").unlink()
    run_command([sys.executable, workflows / "report.py"])

    # With one solver step the accuracy constraint is not met, so the only variant is listed under "others".
    cli("sweep", *overrides, "out=local")
    (ray_variant,) = read_verdict(OUTPUT_DIRECTORY)["others"]
    (local_variant,) = read_verdict("local")["others"]
    assert ray_variant["fid"] == pytest.approx(local_variant["fid"], rel=1e-3)


def test_closed_cluster_port_is_rejected_before_ray_init(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{find_free_port()}")
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("ray.init would retry for 15 minutes"))

    with pytest.raises(cfg_core.InputError, match="RAY_ADDRESS"), connect_to_ray():
        pass


@pytest.mark.slow
def test_sigint_during_ray_startup_leaves_no_process():
    raylet_path = str(Path(ray.__file__).parent / "core/src/ray/raylet")
    with ManagedProcess([*SWEEP_COMMAND, *TINY_SETTINGS]) as driver:
        wait_until(lambda: driver.find_by_title(raylet_path), "the raylet's startup", driver)
        os.killpg(driver.pid, signal.SIGINT)  # A terminal signals the whole process group.

        assert "Interrupted" in driver.wait_for_exit(130)
        wait_until(driver.has_tree_exited, "Ray's shutdown")


@pytest.mark.parametrize(("signal_count", "expected_events"), [(1, ["init", "shutdown"]), (2, ["shutdown"])])
def test_only_second_sigint_interrupts_ray_startup(signal_count, expected_events, monkeypatch):
    events = []

    def init_with_signals(**options):
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        events.append("init")

    monkeypatch.setattr(ray, "init", init_with_signals)
    monkeypatch.setattr(ray, "shutdown", lambda: events.append("shutdown"))
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.

    with pytest.raises(KeyboardInterrupt), connect_to_ray():
        events.append("body")

    assert signal.signal(signal.SIGINT, original_handler) is signal.default_int_handler
    assert events == expected_events


def test_sigterm_during_ray_startup_raises_keyboard_interrupt(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **options: sys.exit(signal.SIGTERM))  # Ray's handler does the same.

    with pytest.raises(KeyboardInterrupt), connect_to_ray():
        pass


def test_garbage_collection_is_disabled_only_during_ray_shutdown(monkeypatch):
    gc_states = []
    monkeypatch.setattr(ray, "init", lambda **options: None)
    monkeypatch.setattr(ray, "shutdown", lambda: gc_states.append(gc.isenabled()))

    with connect_to_ray():
        gc_states.append(gc.isenabled())

    assert [*gc_states, gc.isenabled()] == [True, False, True]


@pytest.mark.slow
def test_driver_survives_garbage_cycles_during_ray_shutdown():
    run_command([sys.executable, "-c", GARBAGE_COLLECTION_SCRIPT])


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the repository whose default study is tiny, so that a command without overrides is fast."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("cfg_core", "workflows"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, directory)

    preset_lines = [setting.replace("=", ": ") for setting in TINY_SETTINGS]
    (directory / "cfg_core/config/presets/digits.yaml").write_text("\n".join(preset_lines))
    return directory


@pytest.mark.slow
def test_ray_job_submission_with_and_without_working_dir(checkout, tmp_path):
    environment = build_cluster_environment(tmp_path / "home")
    persistent_directory = tmp_path / "home/cfg-core/reports"

    with start_head_node(environment, 2, dashboard=True, cwd=checkout) as head:
        client_options = {"env": environment | {"RAY_API_SERVER_ADDRESS": head.url}, "cwd": checkout}
        submit_command = [BIN_DIRECTORY / "ray", "job", "submit"]
        assert "Use “p=0.1" in run_command([*submit_command, "workflows/sweep.py"], **client_options)
        assert len(read_results(checkout / OUTPUT_DIRECTORY)) == 6

        # With --working-dir the job runs in a temporary copy, so its results must be written elsewhere.
        working_dir_command = [*submit_command, "--working-dir", ".", "--", "python", "workflows/sweep.py"]
        assert f"{persistent_directory}/digits" in run_command(working_dir_command, **client_options)

        output = run_command([*working_dir_command, "name=big", "train.workers=3"], status=1, **client_options)
        assert "train.workers: 3" in output
        assert "2 CPU(s)" in output

    assert_same_study(persistent_directory / "digits", checkout / OUTPUT_DIRECTORY)
    assert_logged_once(f"sqlite:///{persistent_directory}/mlflow.db", persistent_directory / "digits")


@pytest.mark.slow
def test_installed_wheel_runs_concurrent_trials_in_empty_directory(checkout, tmp_path):
    run_command([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", checkout])
    (wheel,) = (tmp_path / "dist").glob("*.whl")

    # The new environment uses this one's libraries, but not its editable install of the repository.
    run_command([sys.executable, "-m", "venv", "--without-pip", "env"])
    pip_command = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
    run_command([*pip_command, "install", "--no-deps", "--no-index", wheel])
    (site_packages,) = Path("env").glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    import_command = [tmp_path / "env/bin/python", "-c", "import cfg_core; print(cfg_core.__file__)"]
    assert str(site_packages) in run_command(import_command, cwd=working_directory)

    overrides = ["sweep.p=[0.1,0.2]", "sweep.schedule=[linear,cosine]", "sweep.seeds=1"]
    with ManagedProcess([tmp_path / "env/bin/cfg-core", "sweep", *overrides], cwd=working_directory) as driver:
        wait_until(lambda: len(driver.find_by_title(TRAIN_WORKER_TITLE)) == 2, "two concurrent trials", driver)
        driver.wait_for_exit()

    assert_logged_once(f"sqlite:///{working_directory}/reports/mlflow.db", working_directory / OUTPUT_DIRECTORY)
    assert len(read_results(working_directory / OUTPUT_DIRECTORY).groupby(["p", "schedule"])) == 4


def test_private_ray_is_rejected_after_ray_import():
    with pytest.raises(cfg_core.InputError, match=r"engine: .*ray\.init\(\)"):
        cfg_core.run("digits", {"engine": "ray", "tracking": False})
