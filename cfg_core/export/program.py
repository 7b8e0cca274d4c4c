"""The module that is exported: a pipeline's guidance, solver and decoder as one function of tensors."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cfg_core.errors import InputError
from cfg_core.export.classifier_gradient import ClassifierGradient, TraceableBranches
from cfg_core.export.inputs import ProgramInputs, to_network_input
from cfg_core.export.tracing import fold_schedule_constants, list_tensors, use_symbolic_len
from cfg_core.flow.guidance import GuidanceWeight
from cfg_core.flow.sampling import Sampler
from cfg_core.flow.schedules import reshape_per_sample
from cfg_core.inference import InferencePipeline
from cfg_core.models.conditions import pack_tensors


def get_default_weights(pipeline: InferencePipeline) -> dict[str, float]:
    """Return the guidance weights of `pipeline`, by condition name and in order."""
    first_condition, *_ = pipeline.data.get_conditions()
    return {first_condition.name: pipeline.w, **Sampler.from_mapping(pipeline.sampler).later_weights}


class SamplingProgram(nn.Module):
    """Maps `ProgramInputs` to decoded samples, with the same code as `pipeline.sample`.

    Args:
        pipeline: The flow model, sampler and auxiliary networks, on the CPU.
        fixed_names: The conditions whose weight can have only its default value. The program ignores these inputs, so
            that it evaluates no branch that the pipeline lacks.
    """

    def __init__(self, pipeline: InferencePipeline, fixed_names: Collection[str]) -> None:
        super().__init__()
        self.model = pipeline.model
        self.weak = pipeline.weak
        self.classifier_gradient = pipeline.classifier and ClassifierGradient(pipeline.classifier, self.model.shape)
        self._pipeline = pipeline
        self._sampler = Sampler.from_mapping(pipeline.sampler)
        self._default_weights = get_default_weights(pipeline)
        self._fixed_names = fixed_names

    def forward(self, noise: Tensor, labels: Any, w: Any) -> Tensor:
        """Return uint8 images, (N, C, H, W), or floats in the data's units, (N, *shape)."""
        with fold_schedule_constants(), use_symbolic_len():
            samples = self.model.decode(self._integrate(self._build_branches(labels), noise, w))
            return self._pipeline.data.to_source_layout(samples)

    @torch.no_grad()
    def count_forward_passes(self, inputs: ProgramInputs) -> int:
        """Sample `inputs`, and return the number of forward passes for each sample."""
        branches = self._build_branches(inputs.labels)
        self._integrate(branches, inputs.noise, inputs.w)
        return branches.forward_pass_count

    def _build_branches(self, labels: Any) -> TraceableBranches:
        """Return the networks for the argument `labels`. Any condition but a lone class is bound to the flows."""
        model = self.model
        weak_model = self.weak
        data = self._pipeline.data
        if data.conditions or data.embedding:
            pairs = zip(data.get_conditions(), list_tensors(labels), strict=True)
            embeddings = pack_tensors([to_network_input(condition, values) for condition, values in pairs])
            model = model.bind_embeddings(embeddings)
            weak_model = weak_model and weak_model.bind_embeddings(embeddings)
            labels = torch.arange(embeddings.shape[0])

        return TraceableBranches(
            model=model,
            labels=labels,
            schedule=self._sampler.grid or model.schedule,
            weak_model=weak_model,
            classifier=self._pipeline.classifier,
            classifier_gradient=self.classifier_gradient,
        )

    def _integrate(self, branches: TraceableBranches, noise: Tensor, w: Any) -> Tensor:
        """Return the solver's end points from `noise`, (N, *shape), for the argument `w`."""
        weights: list[GuidanceWeight] = []
        for (name, default), values in zip(self._default_weights.items(), list_tensors(w), strict=True):
            weights.append(default if name in self._fixed_names else reshape_per_sample(values, noise))
        return self._sampler.integrate(branches, noise, weights, self._reject_step_noise)

    def _reject_step_noise(self, step_index: int) -> NoReturn:
        """Raise an `InputError`, since the program has no input for the noise of a stochastic solver."""
        raise InputError(f"sample.solver={self._sampler.solver} draws new noise in step {step_index}")
