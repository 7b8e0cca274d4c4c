"""The file formats of an exported program: `torch.export`'s archive, and ONNX."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from cfg_core.errors import InputError
from cfg_core.export.onnx_networks import NetworkPlaceholders
from cfg_core.export.program import ProgramInputs
from cfg_core.export.tracing import build_dynamic_shapes, trace_program, use_symbolic_len
from cfg_core.utils.extras import import_extra

LoadedProgram = Callable[[ProgramInputs], Tensor]


class ProgramFormat(ABC):
    """The base class of file formats.

    Attributes:
        name: The value of `--format`.
        file_names: The program's file, followed by any other file that `save` may write beside it.
        runtime: The package that runs the file.
        usage_note: What the model card adds to the sentence before its example.
        failure_remedy: The advice to give if a traced program cannot be saved or loaded.
    """

    name: ClassVar[str]
    file_names: ClassVar[tuple[str, ...]]
    runtime: ClassVar[str]
    usage_note: ClassVar[str] = ""
    failure_remedy: ClassVar[str]

    def trace(self, module: nn.Module, inputs: ProgramInputs) -> ExportedProgram:
        """Trace `module` with `inputs`, as `trace_program` does, for `save` of this object."""
        return trace_program(module, tuple(inputs))

    @abstractmethod
    def save(self, program: ExportedProgram, inputs: ProgramInputs, path: Path) -> None:
        """Write `program`, which was traced with `inputs`, to `path`."""

    @abstractmethod
    def load(self, path: Path) -> LoadedProgram:
        """Load the file at `path` as a user would, and return a function that runs it on the CPU."""


class TorchFormat(ProgramFormat):
    """The archive of `torch.export.save`."""

    name = "pt2"
    file_names = ("model.pt2",)
    runtime = "torch"
    failure_remedy = "Try --format onnx, or sample the model with `cfg-core sample STUDY`."

    def save(self, program: ExportedProgram, inputs: ProgramInputs, path: Path) -> None:
        """Write `program` to `path`."""
        torch.export.save(program, path)

    def load(self, path: Path) -> LoadedProgram:
        """Return a function that runs the archive at `path`."""
        module = torch.export.load(path).module()
        return lambda inputs: module(*inputs)


class OnnxFormat(ProgramFormat):
    """An ONNX model. Weights above 2 GB are in a second file. The constructor requires the extra "onnx"."""

    name = "onnx"
    file_names = ("model.onnx", "model.onnx.data")
    runtime = "onnxruntime"
    usage_note = " onnxruntime sends usage data to Microsoft unless the environment has `ORT_DISABLE_TELEMETRY=1`."
    failure_remedy = "ONNX or onnxruntime may lack an operation of this model. Export it with --format pt2."

    def __init__(self) -> None:
        # By default onnxruntime reports to Microsoft. Only this variable, set before it starts, prevents all of that.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import_extra("onnxscript", "onnx")
        self._graph_transforms = import_extra("onnx_ir.passes.common", "onnx")
        self._onnxruntime = import_extra("onnxruntime", "onnx")
        self._placeholders = NetworkPlaceholders()

    def trace(self, module: nn.Module, inputs: ProgramInputs) -> ExportedProgram:
        """Trace `module` with a placeholder for each call of a built-in network, which `save` replaces."""
        self._placeholders = NetworkPlaceholders()
        with self._placeholders.replace_networks(module):
            return super().trace(module, inputs)

    def save(self, program: ExportedProgram, inputs: ProgramInputs, path: Path) -> None:
        """Convert `program` to ONNX, and write it to `path` without the nodes' source locations."""
        onnx_program: Any = torch.onnx.export(
            program,
            tuple(inputs),
            input_names=list(inputs.get_named_tensors()),
            output_names=["samples"],
            dynamic_shapes=build_dynamic_shapes(tuple(inputs)),
            verbose=False,
        )
        self._placeholders.inline_networks(onnx_program.model, _convert_network)
        self._graph_transforms.NameFixPass()(onnx_program.model)
        # A tensor that no module holds, such as a weight in a user's closure, has one initializer for each use.
        self._graph_transforms.DeduplicateHashedInitializersPass()(onnx_program.model)
        graph = onnx_program.model.graph
        for element in (graph, *graph.all_nodes()):
            element.metadata_props.clear()
        onnx_program.save(path)

    def load(self, path: Path) -> LoadedProgram:
        """Return a function that runs the model at `path` in onnxruntime."""
        session = self._onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run_session(inputs: ProgramInputs) -> Tensor:
            arrays = {name: tensor.numpy() for name, tensor in inputs.get_named_tensors().items()}
            (samples,) = session.run(None, arrays)
            return torch.from_numpy(samples)

        return run_session


def _convert_network(network: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """Return the `onnx_ir.Model` of `network` for any batch size, given example `inputs`."""
    with use_symbolic_len():
        program = trace_program(network, inputs)
    onnx_program: Any = torch.onnx.export(program, inputs, verbose=False)
    return onnx_program.model


FORMATS: dict[str, type[ProgramFormat]] = {TorchFormat.name: TorchFormat, OnnxFormat.name: OnnxFormat}


def build_format(name: str) -> ProgramFormat:
    """Return the format `name`, or raise an `InputError` if it is unknown or its packages are not installed."""
    if name not in FORMATS:
        raise InputError(f"format={name!r} is unknown. Choose from {', '.join(FORMATS)}.")
    return FORMATS[name]()
