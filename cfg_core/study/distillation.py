"""The checks that a study can be distilled, before and after its tasks run."""

from collections.abc import Sequence

import torch

from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.distillation import DistillConfig
from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError
from cfg_core.models.external.base import ExternalModel, load_verified_model
from cfg_core.storage.stored_config import StoredConfig


def resolve_distill_section(
    config: StudyConfig, previous_configs: Sequence[StoredConfig], distills: bool
) -> StudyConfig:
    """Return `config` with a `distill` section if it needs one.

    Without a section of its own, it gets that of the latest of `previous_configs`, so that running a preset or a study
    file again retains the students. If there is none either and `distills` is True, it gets the defaults.
    """
    if config.distill:
        return config
    stored_values = previous_configs[0].to_dict().get("distill") if previous_configs else None
    if stored_values is None and not distills:
        return config
    return config.model_copy(update={"distill": DistillConfig.from_mapping(stored_values or {})})


def validate_teachers(models: Sequence[ExternalModel]) -> None:
    """Raise an `InputError` unless the external `models` are flows, of which the first has weights to train."""
    for model in models:
        if not model.uses_study_sampler:
            raise InputError(
                "distill: a pipeline, a sampler or a set of sample files cannot be distilled, since cfg-core sees "
                "neither its network nor its intermediate states. Give the network as model.pretrained, with a factory "
                "that returns a torch.nn.Module."
            )
    if models and not list(load_verified_model(models[0], torch.device("cpu")).parameters()):
        raise InputError(
            "distill: model.pretrained is a function without weights that cfg-core can train. "
            "Return a torch.nn.Module from its factory."
        )


def validate_distilled(results: StudyResults) -> None:
    """Raise an `InputError` if the study in `results` has no students, because its verdict recommends nothing."""
    if not results.manifest.distillation:
        raise InputError(
            "distill: the verdict recommends no setting and w, so there is no teacher to distill. "
            "Follow the verdict's advice, or relax its constraint, and run cfg-core distill again."
        )
