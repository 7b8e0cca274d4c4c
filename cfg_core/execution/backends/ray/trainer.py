"""The launch of Ray Train: each Ray Tune trial starts one Ray Train run, whose workers train the trial's models.

Ray Tune's trial actor and Ray Train's controller both import this module. It must not import torch, which only the
workers need.
"""

import os
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.tune
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from cfg_core.execution.backends.ray.environment import TRAIN_ENVIRONMENT

# How often Ray Train restarts failed workers, for each of the study's trials that they train. They resume from
# the latest snapshot.
_MAX_RESTART_COUNT = 3


class _SharedGpuBackend(Backend):
    """A Ray Train backend whose only effect is that the workers of one node can see each other's GPUs."""

    share_cuda_visible_devices = True  # NCCL must see the GPUs of the other workers on the same node.


@dataclass
class _SharedGpuBackendConfig(BackendConfig):
    """The Ray Train config that selects `_SharedGpuBackend`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpuBackend


def launch_ray_train(config: dict[str, Any]) -> None:
    """Launch Ray Train for one trial, and block until its workers have finished.

    This is the trainable that `tuning.train_with_tune` passes to Ray Tune, so it runs in Ray Tune's trial actor:

    1. `DataParallelTrainer.fit` starts a controller, which reserves a placement group and starts the workers.
    2. Each worker calls `train_worker.run_training_tasks`, which initializes torch.distributed and trains the models.
    3. `TuneReportCallback` forwards the workers' reports to Ray Tune, whose callback updates the scheduler.

    `DataParallelTrainer` is used because its subclass `TorchTrainer` imports torch. Ray Train's checkpoints are not
    used: the workers write snapshots and checkpoints to the study's store, and resume from there after a restart.

    If the workers still fail after the last restart, the error is reported to Ray Tune under the key
    "error", and is not raised.

    Args:
        config: The Ray Tune config, with these keys:
            "trial": The Ray Tune trial's "index", the "trial_count" of the study's trials whose models it trains, and
                "arguments_ref", a pickled reference to the workers' arguments.
            "worker_count": The number of data-parallel workers.
            "worker_resources": The Ray resources of each worker.
            "storage_path": A temporary directory for Ray Train's metadata.
    """
    os.environ.update(TRAIN_ENVIRONMENT)
    worker_resources = config["worker_resources"]
    trainer = DataParallelTrainer(
        _run_worker,
        train_loop_config={"arguments_ref": config["trial"]["arguments_ref"]},
        backend_config=_SharedGpuBackendConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=config["worker_count"], use_gpu="GPU" in worker_resources, resources_per_worker=worker_resources
        ),
        run_config=ray.train.RunConfig(
            name=f"trial-{config['trial']['index']}",
            storage_path=config["storage_path"],
            failure_config=ray.train.FailureConfig(
                max_failures=_MAX_RESTART_COUNT * config["trial"]["trial_count"],
                controller_failure_limit=_MAX_RESTART_COUNT,
            ),
            callbacks=[TuneReportCallback()],
        ),
    )

    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        # Ray Tune would only write an uncaught error to a file, and with a delay.
        ray.tune.report({"error": str(error)})


def _run_worker(config: dict[str, Any]) -> None:
    """Report this Ray Train worker's placement group to the driver, and run the trial's training tasks.

    `config["arguments_ref"]` is a pickled reference to the arguments of `run_training_tasks`.
    """
    # The driver removes the placement groups that no trial has reported, so this precedes the slow import of torch.
    ray.train.report({"placement_group": ray.util.get_current_placement_group().id.hex()})
    from cfg_core.execution.backends.ray.train_worker import run_training_tasks

    setup, cpu_count, tasks = ray.get(ray.cloudpickle.loads(config["arguments_ref"]))
    run_training_tasks(setup, cpu_count, tasks)
