"""The `plan` command, which prints a study's remaining work without running it."""

import torch

from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError
from cfg_core.study.cost_estimate import estimate_cost
from cfg_core.study.plan_display import print_plan
from cfg_core.study.planning import plan_study
from cfg_core.study.runner import describe_local_resources
from cfg_core.study.strategy_loop import replay_plan
from cfg_core.utils.acceleration import get_default_device, use_runtime_settings


def print_study_plan(config: StudyConfig, default_backend: str) -> None:
    """Plan a study, and print its data, progress, estimated cost and resources.

    This loads the data set and, for a study that trains its models, may run its networks to time them.

    Args:
        config: The study's settings.
        default_backend: The backend whose resources are shown if `config.engine` is not set.
    """
    plan = plan_study(config)
    replay_plan(plan)

    try:
        resources = describe_local_resources(plan, config.engine or default_backend)
    except InputError as error:
        resources = f"more than this machine has ({error})"

    device = torch.device("cpu") if config.train.gpus == 0 else get_default_device()
    with use_runtime_settings(torch.get_num_threads(), device):
        print_plan(plan, resources, estimate_cost(plan, device))
