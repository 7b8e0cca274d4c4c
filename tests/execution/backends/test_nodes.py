"""Studies on several Ray nodes on this machine. Mount namespaces prevent the nodes from sharing a directory."""

import io
import json
import shlex
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from pyarrow import fs

from cfg_core.storage.locking import lock_output_directory
from cfg_core.storage.store import Store
from tests.execution.backends.processes import (
    SWEEP_COMMAND,
    TRAIN_WORKER_TITLE,
    ManagedProcess,
    assert_logged_once,
    assert_same_study,
    build_cluster_environment,
    find_free_port,
    run_command,
    start_head_node,
    start_mlflow_server,
    wait_until,
)
from tests.support import (
    TINY_SETTINGS,
    get_mlflow_runs,
    get_stored_mtimes,
    read_results,
    require_executable,
    write_blobs,
)

pytestmark = pytest.mark.slow

OUTPUT_DIRECTORY = "reports/digits"
S3_SECRET_KEY = "very-secret-key"
AUTOSCALER_HEAD_NODE_ID = "f" * 51 + "00000"

# `ray start` cannot join a cluster that listens only on loopback, so this starts a node as ray.cluster_utils does.
WORKER_NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0, "dashboard_agent_listen_port": 0}
Node(RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=2 * 10**8, **ports), head=False)
print("Ray runtime started", flush=True)
signal.pause()
"""

CUSTOM_NETWORK_CODE = """
from cfg_core.models.networks.mlp import MLP

def build_network(shape, classes):
    return MLP(shape, classes, 32, 1)
"""


@contextmanager
def start_worker_node(head, environment, hidden_directory):
    """Yield the process of a node that has a separate cache, and an empty tmpfs mounted over `hidden_directory`."""
    node_command = shlex.join([sys.executable, "-c", WORKER_NODE_SCRIPT, head.address])
    script = f"mount -t tmpfs tmpfs {shlex.quote(str(hidden_directory))} && cd / && exec {node_command}"
    command = [require_executable("unshare"), "--map-root-user", "--mount", "sh", "-c", script]
    with ManagedProcess(command, environment | {"CFG_CORE_CACHE": f"{hidden_directory}/cache"}) as node:
        wait_until(lambda: "Ray runtime started" in node.output, "the worker node's startup", node)
        yield node


@contextmanager
def start_s3_server():
    """Run a SeaweedFS server on loopback, and yield the URI of a new bucket, which includes the credentials."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": S3_SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    Path("s3.json").write_text(json.dumps({"identities": [identity]}))
    Path("s3").mkdir()

    command = [
        require_executable("weed"),
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=s3",
        "-s3",
        "-s3.config=s3.json",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=20",
        "-s3.port.iceberg=0",
    ]
    ports = {service: find_free_port() for service in ("master", "volume", "filer", "s3")}
    for service, port in ports.items():
        command += [f"-{service}.port={port}", f"-{service}.port.grpc={find_free_port()}"]
    uri = f"s3://test:{S3_SECRET_KEY}@bucket/study?scheme=http&region=local&endpoint_override=127.0.0.1:{ports['s3']}"

    def try_create_bucket():
        try:
            filesystem, _ = fs.FileSystem.from_uri(f"{uri}&allow_bucket_creation=true")
            filesystem.create_dir("bucket")
            Store(uri).write("ready", "yes")
        except OSError:
            return False
        return True

    with ManagedProcess(command) as server:
        wait_until(try_create_bucket, "the S3 server's startup", server)
        yield uri


def count_models_with_snapshots(store):
    return len({name.split("/")[1] for name in store.get_file_sizes("partial")})


def test_study_on_s3_survives_node_loss_without_leaking_credentials(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    head_directory = tmp_path / "on the head only"
    head_directory.mkdir()
    (head_directory / "net.py").write_text(CUSTOM_NETWORK_CODE)
    overrides = [
        f"data.source={write_blobs(head_directory / 'blobs.npz')}",
        *TINY_SETTINGS,
        f"model.net={head_directory}/net.py:build_network",
        "sweep.p=[0.1,0.3]",
        "train.steps=2500",
        "sweep.seeds=1",
        "train.snapshot_seconds=0.5",
    ]
    environment = build_cluster_environment(tmp_path / "home", CFG_CORE_CACHE=f"{head_directory}/cache")
    mlflow_port = find_free_port()
    tracking_uri = f"http://127.0.0.1:{mlflow_port}"

    with (
        start_s3_server() as output_uri,
        start_mlflow_server(mlflow_port),
        start_head_node(environment, 1) as head,
        start_worker_node(head, environment, head_directory) as node,
    ):
        driver_environment = environment | {"RAY_ADDRESS": head.address, "MLFLOW_TRACKING_URI": tracking_uri}
        unshared_command = [*SWEEP_COMMAND, *overrides, f"out={head_directory}/local"]
        error_output = run_command(unshared_command, status=2, env=driver_environment)
        assert "cannot access" in error_output
        assert "out=s3://" in error_output

        store = Store(output_uri)
        with ManagedProcess([*SWEEP_COMMAND, *overrides, f"out={output_uri}"], driver_environment) as driver:
            wait_until(lambda: count_models_with_snapshots(store) == 2, "snapshots of both models", driver)
            assert node.find_by_title(TRAIN_WORKER_TITLE)
            node.kill_tree()
            output = driver.wait_for_exit()
        print(output)

        cli("sweep", *overrides, "out=expected")
        assert_same_study(output_uri, "expected")
        assert_logged_once(tracking_uri, pd.read_csv(io.BytesIO(store.read("results.csv"))), "blobs")
        assert "Wrote" in cli("sample", output_uri)

        _, mlflow_runs = get_mlflow_runs(tracking_uri, "blobs")
        contents = [output.encode(), str(mlflow_runs).encode()]
        contents += [store.read(name) for name in store.get_file_sizes("")]
        contents += [path.read_bytes() for path in head.log_directory.rglob("*") if path.is_file()]
        assert not any(S3_SECRET_KEY.encode() in content for content in contents)


def test_suspended_driver_exits_after_losing_s3_lock(monkeypatch, cli):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with (
        start_s3_server() as output_uri,
        ManagedProcess([*SWEEP_COMMAND, *TINY_SETTINGS, "train.steps=1000000", f"out={output_uri}"]) as driver,
    ):
        store = Store(output_uri)
        wait_until(lambda: driver.find_by_title(TRAIN_WORKER_TITLE), "a Ray Train worker", driver)
        driver.send_signal(signal.SIGSTOP)

        with lock_output_directory(store):
            driver.send_signal(signal.SIGCONT)
            assert "lost its lock" in driver.wait_for_exit(1)
            store.write("note", "")  # This raises if the exiting driver has invalidated the new lock.

        cli("sweep", output_uri, "train.steps=60")
        assert "Removed" in cli("prune", output_uri, "--delete")


def test_evaluation_overlaps_training():
    # With gradient accumulation, the seeds train sequentially instead of as one ensemble.
    overrides = ["train.cpus=1", "train.steps=2500", "sweep.seeds=3", "train.accumulate=2"]
    run_command([*SWEEP_COMMAND, *TINY_SETTINGS, *overrides])

    first_cell_mtime = min(get_stored_mtimes(OUTPUT_DIRECTORY, "cells").values())
    last_checkpoint_mtime = max(get_stored_mtimes(OUTPUT_DIRECTORY, "checkpoints").values())
    assert first_cell_mtime < last_checkpoint_mtime
    assert len(read_results(OUTPUT_DIRECTORY)) == 9


def build_autoscaler_config(port):
    """Return the config of a head node without CPUs, whose autoscaler starts up to two 1-CPU nodes on this machine."""
    worker_resources = {"CPU": 1, "object_store_memory": 2 * 10**8}
    return {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": AUTOSCALER_HEAD_NODE_ID,
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "small": {"resources": worker_resources, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "head_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_setup_commands": [],
        "worker_start_ray_commands": [],
        "setup_commands": [],
        "initialization_commands": [],
        "cluster_synced_files": [],
    }


def test_driver_reports_waiting_for_autoscaler(tmp_path):
    port = find_free_port()
    environment = build_cluster_environment(tmp_path / "home")
    config_path = tmp_path / "home/ray_bootstrap_config.yaml"  # `ray up` writes the config to the same location.
    config_path.write_text(json.dumps(build_autoscaler_config(port)))
    head_environment = environment | {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": AUTOSCALER_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": AUTOSCALER_HEAD_NODE_ID,
    }

    with start_head_node(head_environment, 0, f"--autoscaling-config={config_path}", port=port) as head:
        driver_environment = environment | {"RAY_ADDRESS": head.address}
        command = [*SWEEP_COMMAND, *TINY_SETTINGS]
        error_output = run_command([*command, "train.workers=3"], status=2, env=driver_environment)
        assert "train.workers to at most 2" in error_output
        output = run_command([*command, "train.workers=2"], env=driver_environment)

    assert "autoscaler to provide 2 CPU(s)" in output
    assert len(read_results(OUTPUT_DIRECTORY)) == 6
