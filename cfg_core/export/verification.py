"""Reference samples from cfg-core's own sampling path, and the comparison of an exported file with them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError, WorkError
from cfg_core.export.inputs import (
    EXAMPLE_COUNT,
    ProgramInputs,
    build_example_tensor,
    build_example_values,
    to_labels_argument,
    to_weight_argument,
)
from cfg_core.export.program import get_default_weights
from cfg_core.export.tracing import map_tensors
from cfg_core.flow.noise import sample_noise
from cfg_core.inference import InferencePipeline

# The limit on a sample's RMS error in the units of `DataInfo.encode`. For images it is half of one of 255 levels.
MAX_ERROR = 1 / 255


@dataclass(frozen=True)
class ReferenceBatch:
    """One batch whose samples have different conditions and weights, with the samples that cfg-core draws for it.

    Attributes:
        data: The description of the samples.
        inputs: The program's arguments.
        samples: The expected decoded samples, (N, *data.shape).
        fixed_names: The conditions for which the pipeline accepted only the default weight.
    """

    data: DataInfo
    inputs: ProgramInputs
    samples: Tensor
    fixed_names: frozenset[str]

    @classmethod
    def from_pipeline(cls, pipeline: InferencePipeline, test_weights: Sequence[float]) -> Self:
        """Sample `pipeline` at its default weights, and with each of them replaced by each of `test_weights`.

        A test weight is skipped if the pipeline rejects it, or if its samples diverge.
        """
        data = pipeline.data
        conditions = data.get_conditions()
        values = to_labels_argument(data, [build_example_values(condition) for condition in conditions])
        default_weights = get_default_weights(pipeline)
        cases: list[tuple[dict[str, float], Tensor, Tensor]] = []

        def add_case(weights: dict[str, float]) -> None:
            noise = sample_noise(len(cases), range(EXAMPLE_COUNT), pipeline.model.shape)
            w = weights if data.conditions else to_weight_argument(weights)
            cases.append((weights, noise, pipeline.sample(values, w, noise=noise)))

        add_case(default_weights)
        fixed_names = set(default_weights)
        for name, default in default_weights.items():
            for w in sorted(set(test_weights) - {default}):
                with suppress(InputError, WorkError):
                    add_case(default_weights | {name: w})
                    fixed_names.discard(name)

        case_weights, noises, samples = zip(*cases, strict=True)
        labels = [torch.cat([build_example_tensor(condition)] * len(cases)) for condition in conditions]
        weight_tensors = {}
        for name in default_weights:
            case_values = torch.tensor([weights[name] for weights in case_weights], dtype=torch.float32)
            weight_tensors[name] = case_values.repeat_interleave(EXAMPLE_COUNT)
        inputs = ProgramInputs(torch.cat(noises), to_labels_argument(data, labels), to_weight_argument(weight_tensors))
        return cls(data, inputs, torch.cat(samples), frozenset(fixed_names))

    def verify_program(self, run_program: Callable[[ProgramInputs], Tensor]) -> None:
        """Run a loaded program on the whole batch and on its first sample alone.

        Raises:
            WorkError: If a sample differs from the expected one by more than `MAX_ERROR`.
        """
        first_inputs = ProgramInputs(*map_tensors(lambda tensor: tensor[:1], tuple(self.inputs)))
        for inputs, expected in ((self.inputs, self.samples), (first_inputs, self.samples[:1])):
            samples, expected_samples = map(self.data.from_source_layout, (run_program(inputs), expected))
            difference = self.data.encode(samples) - self.data.encode(expected_samples)
            error = difference.flatten(1).square().mean(1).sqrt().max()
            if not error <= MAX_ERROR:  # The negated comparison also rejects NaN.
                raise WorkError(
                    f"At batch size {len(expected)}, the exported program differs from cfg-core's samples by an RMS of "
                    f"{error:.2g} in normalized units, and the limit is {MAX_ERROR:.2g}. Nothing was written. The "
                    "network, codec and guidance rule must be deterministic, and treat each sample independently."
                )
