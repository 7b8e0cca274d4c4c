"""Conversion of each built-in network to ONNX once, however often the solver calls it.

Tracing and converting take milliseconds for each operation, and copying an ONNX node takes microseconds. So the sampler
is traced with a placeholder node for each call of a network, and the network's converted graph is then inlined there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfg_core.flow.batch_runner import is_stateless_network
from cfg_core.models.neural_flow import NeuralFlow

_DOMAIN = "cfg_core"
_EXAMPLE_BATCH_SIZE = 3


class _CallSignature(NamedTuple):
    """A network, and the shape without the batch axis and the dtype of each of its arguments."""

    network: nn.Module
    arguments: tuple[tuple[tuple[int, ...], torch.dtype], ...]

    def build_example_inputs(self) -> tuple[Tensor, ...]:
        """Return arguments with this signature."""
        return tuple(torch.zeros(_EXAMPLE_BATCH_SIZE, *shape, dtype=dtype) for shape, dtype in self.arguments)


class NetworkPlaceholders:
    """Records the calls of built-in networks in a trace, and replaces them in the ONNX model of that trace."""

    def __init__(self) -> None:
        self._operator_names: dict[_CallSignature, str] = {}

    @contextmanager
    def replace_networks(self, program: nn.Module) -> Iterator[None]:
        """Make each stateless network of the flows in `program` emit a placeholder within the block."""
        with ExitStack() as stack:
            for flow in program.modules():
                if isinstance(flow, NeuralFlow) and is_stateless_network(flow.net):
                    stack.callback(setattr, flow, "compiled_net", flow.compiled_net)
                    flow.compiled_net = partial(self._emit_placeholder, flow.net)
            yield

    def _emit_placeholder(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """Return the output of a node that stands for `network(*inputs)`, and has the shape of the first input."""
        arguments = tuple((tuple(map(int, tensor.shape[1:])), tensor.dtype) for tensor in inputs)
        default_name = f"Network{len(self._operator_names)}"
        name = self._operator_names.setdefault(_CallSignature(network, arguments), default_name)
        x = inputs[0]
        return torch.onnx.ops.symbolic(f"{_DOMAIN}::{name}", inputs, dtype=x.dtype, shape=x.shape, version=1)

    def inline_networks(self, model: Any, convert_network: Callable[[nn.Module, tuple[Tensor, ...]], Any]) -> None:
        """Replace the placeholders in the `onnx_ir.Model` `model` by copies of their networks, which share weights.

        Args:
            model: The converted trace, which is modified in place.
            convert_network: Returns the `onnx_ir.Model` of a network, given the network and example inputs.
        """
        import onnx_ir
        from onnx_ir.passes.common import InlinePass

        graph = model.graph
        for signature, name in self._operator_names.items():
            body = convert_network(signature.network, signature.build_example_inputs()).graph

            # A function cannot have initializers, so the weights become further arguments.
            weights = []
            for value in list(body.initializers.values()):
                weight = onnx_ir.val(f"{name}.{value.name}", type=value.type, shape=value.shape)
                weight.const_value = value.const_value
                graph.register_initializer(weight)
                weights.append(weight)
                del body.initializers[value.name]
                value.const_value = None
                body.inputs.append(value)
            for node in body.all_nodes():
                for value in node.outputs:
                    value.shape = None  # The batch size differs between calls.
            function = onnx_ir.Function(_DOMAIN, name, graph=body, attributes=())
            model.functions[function.identifier()] = function

            for node in [node for node in graph if node.op_identifier() == function.identifier()]:
                call = onnx_ir.Node(_DOMAIN, name, [*node.inputs, *weights])
                onnx_ir.convenience.replace_nodes_and_values(graph, node, [node], [call], node.outputs, call.outputs)

        InlinePass()(model)
        model.opset_imports.pop(_DOMAIN, None)
