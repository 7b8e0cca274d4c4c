"""Resource allocation on simulated clusters."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.capacity import (
    UNKNOWN_AUTOSCALER_LIMIT,
    Capacity,
    NodeResources,
    read_autoscaler_limit,
)
from cfg_core.execution.backends.ray.placement import Placement
from cfg_core.execution.runtime_config import save_runtime_config
from tests.support import build_test_plan

EMPTY_HEAD_NODE = NodeResources(cpus=0, gpus=0)
TWO_GPU_NODES = Capacity((EMPTY_HEAD_NODE, NodeResources(cpus=16, gpus=4), NodeResources(cpus=16, gpus=4)))
AUTOSCALING_CLUSTER = Capacity((EMPTY_HEAD_NODE,), autoscaler_limit=NodeResources(cpus=256, gpus=64))


def build_single_node(cpus, gpus=0):
    return Capacity((NodeResources(cpus, gpus),))


def build_placement(capacity, *overrides):
    plan = build_test_plan(*overrides)
    return Placement.from_capacity(plan.config, plan.scheduler, capacity)


@pytest.mark.parametrize(
    ("capacity", "overrides", "expected"),
    [
        (build_single_node(2), [], (1, 1, 0, 2)),
        (build_single_node(2), ["sweep.p=0.1", "sweep.schedule=linear"], (1, 2, 0, 1)),
        (build_single_node(16), ["train.workers=2"], (2, 2, 0, 4)),
        (TWO_GPU_NODES, ["train.workers=8"], (8, 2, 1, 1)),
        (TWO_GPU_NODES, ["train.gpus=0"], (1, 8, 0, 4)),
        (build_single_node(8, gpus=1), ["train.gpus=0.25"], (1, 2, 0.25, 4)),
        (AUTOSCALING_CLUSTER, ["train.workers=16"], (16, 1, 1, 4)),
    ],
)
def test_worker_resources_and_trial_concurrency_follow_capacity(capacity, overrides, expected):
    placement = build_placement(capacity, *overrides)

    assert (placement.workers, placement.cpus, placement.gpus, placement.trials_at_once) == expected


@pytest.mark.parametrize(
    ("capacity", "override", "pattern"),
    [
        (TWO_GPU_NODES, "train.workers=9", r"^train\.workers: 9 .* 8\.$"),
        (TWO_GPU_NODES, "train.cpus=17", r"^train\.cpus: .*17"),
        (build_single_node(4), "train.gpus=1", r"^train\.gpus: .*4 CPU\(s\) and 0 GPU"),
    ],
)
def test_request_beyond_fixed_capacity_is_rejected(capacity, override, pattern):
    with pytest.raises(InputError, match=pattern):
        build_placement(capacity, override)


def test_unknown_autoscaler_limit_requires_explicit_gpu_count():
    capacity = Capacity((EMPTY_HEAD_NODE,), UNKNOWN_AUTOSCALER_LIMIT)

    with pytest.raises(InputError, match=r"train\.gpus=1.*train\.gpus=0"):
        build_placement(capacity)
    assert build_placement(capacity, "train.gpus=1", "train.workers=8").trials_at_once == 4


def test_stored_cpu_count_is_reused_only_for_same_config():
    plan = build_test_plan()
    save_runtime_config(plan.config, plan.store, **asdict(build_placement(build_single_node(2))))

    assert build_placement(build_single_node(32)).cpus == 1
    assert build_placement(build_single_node(32), "train.steps=9").cpus == 8


@pytest.mark.parametrize(
    ("forward_pass_seconds", "sample_count", "expected"),
    [(1e-6, 200_000, False), (1e-3, 200_000, True), (1e-3, 30, False)],
)
def test_compilation_requires_long_estimated_sampling_time(monkeypatch, forward_pass_seconds, sample_count, expected):
    monkeypatch.setattr(
        "cfg_core.execution.runtime_config.measure_forward_pass_seconds", lambda spec, worker: forward_pass_seconds
    )
    overrides = ["sweep.p=0.1", "sweep.schedule=linear", "sweep.seeds=1", "sample.w=2", "sample.steps=10"]

    assert build_placement(build_single_node(2), *overrides, f"sample.count={sample_count}").compiled == expected


@pytest.mark.slow
def test_measured_speed_enables_compilation_only_for_large_study():
    assert not build_placement(build_single_node(2)).compiled
    assert build_placement(build_single_node(2), "model.net=unet", "sample.count=200000").compiled


@pytest.mark.slow
def test_train_command_counts_future_sampling_in_compile_decision(cli):
    cli("train", "model.net=unet", "model.width=8", "train.steps=1", "sweep.seeds=1", "sample.count=1000000")

    assert json.loads(Path("reports/digits/placement.json").read_text())["compiled"]


def test_autoscaler_limit_is_read_from_launcher_config_or_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_autoscaler_limit() is None

    node_types = {"head": {"resources": {"CPU": 1}, "max_workers": 0}, "gpu": {"resources": {"CPU": 8, "GPU": 2}}}
    cluster_config = {"max_workers": 3, "head_node_type": "head", "available_node_types": node_types}
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(cluster_config))
    assert read_autoscaler_limit() == NodeResources(cpus=25, gpus=6)

    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --no-monitor --block")
    assert read_autoscaler_limit() is UNKNOWN_AUTOSCALER_LIMIT


@pytest.mark.parametrize("cpu_count", [1, 2, 6, 64])
def test_joint_search_without_registered_evaluations_uses_one_worker_per_cpu(cpu_count):
    assert build_placement(build_single_node(cpu_count), "sample.shift={search: [0.5, 3]}").task_cpus == 1
