"""Monitoring of the nodes that join and leave a Ray cluster."""

import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.capacity import Capacity, NodeResources, read_autoscaler_limit
from cfg_core.execution.backends.ray.pool_worker import check_node_storage
from cfg_core.storage.dataset_transfer import upload_dataset
from cfg_core.storage.store import Store
from cfg_core.utils.paths import redact_credentials


class NodeMonitor:
    """Reports the cluster's capacity, and ensures that each node can access the output directory and the dataset."""

    def __init__(self, store: Store, data_key: str, is_private: bool) -> None:
        """Start monitoring the connected cluster. If it has an autoscaler, upload the dataset to `store` at once.

        Args:
            store: The study's output directory.
            data_key: The key of the cached dataset.
            is_private: Whether Ray is a private instance, whose only node is this machine and needs no validation.
        """
        self._store = store
        self._data_key = data_key
        self._validated_node_ids = set(_get_live_nodes()) if is_private else set()
        self._autoscaler_limit = None if is_private else read_autoscaler_limit()
        if self._autoscaler_limit:  # Ray may schedule a task on a new node before it is validated.
            upload_dataset(store, data_key)

    def get_capacity(self) -> Capacity:
        """Return the resources of the live nodes, and the autoscaler's limit."""
        nodes = []
        for node in _get_live_nodes().values():
            resources = node["Resources"]
            nodes.append(NodeResources(cpus=resources.get("CPU", 0), gpus=resources.get("GPU", 0)))
        return Capacity(tuple(nodes), self._autoscaler_limit)

    def validate_new_nodes(self) -> None:
        """Test the storage of the nodes that have joined since the last call, and upload the dataset if one lacks it.

        Raises:
            InputError: If a node cannot run cfg-core or cannot access the output directory.
        """
        live_nodes = _get_live_nodes()
        new_node_ids = [node_id for node_id in live_nodes if node_id not in self._validated_node_ids]
        if not new_node_ids:
            return

        # A node finds this uniquely named file only if it shares the output directory with the driver.
        marker_file = f".marker-{uuid.uuid4().hex}"
        self._store.write(marker_file, b"")
        try:
            remote_check = ray.remote(num_cpus=0, max_retries=0)(check_node_storage)
            calls = {}
            for node_id in new_node_ids:
                strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                pinned_check = remote_check.options(scheduling_strategy=strategy)
                calls[node_id] = pinned_check.remote(self._store, marker_file, self._data_key)
            for node_id, call in calls.items():
                self._handle_storage_check_result(live_nodes[node_id]["NodeManagerAddress"], call)
        finally:
            self._store.delete(marker_file)
        self._validated_node_ids.update(new_node_ids)

    def _handle_storage_check_result(self, address: str, call: ray.ObjectRef) -> None:
        """Wait for the `check_node_storage` `call` on the node at `address`, and upload the dataset if it lacks it.

        A node that has left the cluster is ignored.

        Raises:
            InputError: If the call raised an exception, or the node cannot access the output directory.
        """
        try:
            has_store_access, has_dataset = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            cause = redact_credentials(repr(error.cause))
            raise InputError(f"The node at {address} cannot run this study's tasks: {cause}") from None
        except ray.exceptions.RayError:
            return  # The node has left the cluster.

        if not has_store_access:
            raise InputError(
                f"out: the node at {address} cannot access {self._store}. Use storage that all nodes share, such as "
                "out=s3://bucket/study or a network mount, or set CFG_CORE_REPORTS to such storage on the cluster."
            )
        if not has_dataset:
            upload_dataset(self._store, self._data_key)


def _get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return the entries of `ray.nodes()` for the nodes that are alive, by node id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
