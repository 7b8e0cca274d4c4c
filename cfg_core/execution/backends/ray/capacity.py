"""The CPU and GPU capacity of a cluster, including the limits of its autoscaler."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from joblib import cpu_count

from cfg_core.utils.acceleration import count_usable_gpus

# `ray up` writes the cluster's config to this file on the head node.
_CLUSTER_CONFIG_PATH = "~/ray_bootstrap_config.yaml"
_RAY_DEFAULT_MAX_WORKERS = 2


class NodeResources(NamedTuple):
    """The number of `cpus` and `gpus` of one node, or their totals over several nodes."""

    cpus: float
    gpus: float

    def count_slots(self, cpus: float, gpus: float) -> int:
        """Return the number of workers that fit, if each requires `cpus` CPUs and the fraction `gpus` of one GPU."""
        # The epsilon prevents a quotient just below an integer from being rounded down.
        gpu_slot_count = int(self.gpus) * int(1 / gpus + 1e-9) if gpus else math.inf
        return int(min(self.cpus // cpus, gpu_slot_count))


# A sentinel for an autoscaler whose limits cannot be read. It is compared by identity.
UNKNOWN_AUTOSCALER_LIMIT = NodeResources(cpus=4096, gpus=512)


@dataclass(frozen=True)
class Capacity:
    """The resources of a cluster.

    Attributes:
        nodes: The resources of each live node.
        autoscaler_limit: The total resources at the cluster's maximum size, or None if it has no autoscaler.
    """

    nodes: tuple[NodeResources, ...]
    autoscaler_limit: NodeResources | None = None

    @classmethod
    def from_local_machine(cls) -> Self:
        """Return the capacity of this machine, within the process's CPU affinity and container limits."""
        return cls((NodeResources(cpu_count(), count_usable_gpus()),))

    @property
    def max_resources(self) -> NodeResources:
        """The autoscaler's limit, or else the total resources of the live nodes."""
        if self.autoscaler_limit:
            return self.autoscaler_limit
        return NodeResources(cpus=sum(node.cpus for node in self.nodes), gpus=sum(node.gpus for node in self.nodes))

    def count_slots(self, cpus: float, gpus: float, include_autoscaling: bool = True) -> int:
        """Return the number of workers that can run concurrently.

        Args:
            cpus: The CPUs of each worker.
            gpus: The fraction of one GPU that each worker requires.
            include_autoscaling: Whether to count at the autoscaler's limit. If False, only live nodes count.
        """
        if include_autoscaling and self.autoscaler_limit:
            return self.autoscaler_limit.count_slots(cpus, gpus)
        return sum(node.count_slots(cpus, gpus) for node in self.nodes)

    def __str__(self) -> str:
        """Format `max_resources`, such as "8 CPU(s) and 1 GPU(s)"."""
        return f"{self.max_resources.cpus:g} CPU(s) and {self.max_resources.gpus:g} GPU(s)"


def read_autoscaler_limit() -> NodeResources | None:
    """Infer the autoscaler's limit from the cluster launcher's files and variables, since Ray has no API for it.

    Returns:
        The total resources at the cluster's maximum size, `UNKNOWN_AUTOSCALER_LIMIT` if an autoscaler's limits cannot
        be read, or None if the cluster has no autoscaler.
    """
    # KubeRay passes --no-monitor when it runs the autoscaler as a sidecar of the head node.
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "") or os.environ.get("CFG_CORE_AUTOSCALER"):
        return UNKNOWN_AUTOSCALER_LIMIT

    config_path = Path(_CLUSTER_CONFIG_PATH).expanduser()
    if not config_path.is_file():
        return None
    cluster_config = yaml.safe_load(config_path.read_bytes()) or {}
    if not cluster_config.get("available_node_types"):
        return None
    return NodeResources(cpus=_compute_max_total(cluster_config, "CPU"), gpus=_compute_max_total(cluster_config, "GPU"))


def _compute_max_total(cluster_config: dict[str, Any], resource: str) -> float:
    """Return the total of `resource`, "CPU" or "GPU", that the cluster can reach under `cluster_config`.

    It is the head node's amount plus that of the `max_workers` largest worker nodes that the config allows.
    """
    max_worker_count = cluster_config.get("max_workers", _RAY_DEFAULT_MAX_WORKERS)
    amounts_by_type = {}
    worker_amounts = []
    for name, node_type in cluster_config["available_node_types"].items():
        amounts_by_type[name] = node_type.get("resources", {}).get(resource, 0)
        worker_amounts += [amounts_by_type[name]] * node_type.get("max_workers", max_worker_count)

    largest_amounts = sorted(worker_amounts, reverse=True)[:max_worker_count]
    return amounts_by_type[cluster_config["head_node_type"]] + sum(largest_amounts)
