"""Dry runs of a study's samplers, which test custom guidance functions and count forward passes before any training."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cfg_core.data.dataset import Dataset
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.flow.mock_flow import MockFlow
from cfg_core.flow.pass_count import count_forward_passes, fit_step_count
from cfg_core.flow.sampling import Sampler
from cfg_core.models.conditions import bind_rows
from cfg_core.models.specs import to_flow_spec
from cfg_core.utils.base_config import serialize_config
from cfg_core.utils.hashing import compute_hash


class DryRunner:
    """Runs samplers on a mock flow, an untrained network or an external model, and caches the results.

    In every method, `model` is a `FlowSpec` or an external flow.

    Args:
        dataset: The study's data, which provides the conditions of the test samples.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._results: dict[str, int] = {}
        self._loaded_flows: dict[str, Any] = {}

    def validate_sampler(self, model: Any, sampler: Sampler) -> None:
        """Call a custom guidance function that uses the network once on `model`. Other methods need no such test.

        Raises:
            InputError: If the function fails, or returns anything but a tensor of the input's shape.
        """
        guidance = sampler.guidance
        if isinstance(guidance, CustomGuidance) and guidance.uses_network:
            guidance.validate_on_flow(self._load_flow(model))

    def count_forward_passes(self, model: Any, sampler: Sampler) -> int:
        """Return the forward passes per sample of the fixed-step `sampler` on `model`."""
        return self._get_or_measure(count_forward_passes, model, sampler)

    def fit_steps(self, model: Any, sampler: Sampler, pass_budget: int) -> Sampler:
        """Return `sampler` with the most steps that take at most `pass_budget` forward passes per sample on `model`.

        Raises:
            InputError: If no step fits.
        """
        step_count = self._get_or_measure(fit_step_count, model, sampler, pass_budget)
        return sampler.model_copy(update={"steps": step_count})

    def release_flow(self) -> None:
        """Free the flow that was loaded last."""
        self._loaded_flows.clear()

    def _get_or_measure(self, measure: Callable[..., int], model: Any, sampler: Sampler, *arguments: int) -> int:
        """Return the cached `measure(sampler, flow, *arguments)` for a mock flow that has the properties of `model`."""
        schedule = sampler.grid or model.continuous_schedule
        requires_flow = sampler.guidance.uses_network or schedule is None
        model_key = model.key if requires_flow else schedule.get_key_values()
        key = compute_hash(measure.__name__, model_key, serialize_config(sampler), arguments)
        if key in self._results:
            return self._results[key]

        shape = to_flow_spec(model).shape if model.checkpoint_file else model.input_shape
        mock_flow = MockFlow(shape, condition_order=("", *sampler.later_weights))
        if requires_flow:
            flow = self._load_flow(model)
            mock_flow.network = flow.get_network()
            mock_flow.schedule = flow.schedule
        else:
            mock_flow.schedule = schedule
        self._results[key] = measure(sampler, mock_flow, *arguments)
        return self._results[key]

    def _load_flow(self, model: Any) -> Any:
        """Return the flow of `model` on the CPU, in which the label 0 is valid. That of a `FlowSpec` is untrained."""
        if model.key in self._loaded_flows:
            return self._loaded_flows[model.key]

        self.release_flow()
        if model.checkpoint_file:
            flow = to_flow_spec(model).build_seeded_network().eval()
        else:
            flow = model.load(torch.device("cpu"))
        flow, _ = bind_rows(flow, self._dataset, self._dataset.train, np.arange(min(1, len(self._dataset.train))))
        self._loaded_flows[model.key] = flow
        return flow
