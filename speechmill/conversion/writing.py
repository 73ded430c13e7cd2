"""Writes an ONNX graph node by node, from a PyTorch model's weights.

PyTorch's exporter takes minutes over a large Conformer, and ONNX Runtime's quantizer holds several
copies of it in memory. This takes seconds, and reads each weight once.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

LARGEST_SINGLE_FILE = 2**31 - 2**26  # Protocol Buffers stop at 2 GB.
# Without VNNI, two products of a weight and an input of up to 255 are summed in 16 bits.
_LARGEST_WEIGHT = 64
Value = ir.Value


class Graph:
    """Each ONNX operator is a method, as in `graph.Add(x, 1.0)`. Keywords are its attributes."""

    def __init__(self, *, int8: bool = False) -> None:
        opsets = {"": 18} | ({"com.microsoft": 1} if int8 else {})
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="main")
        self._int8, self._bytes = int8, 0

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
            values = [*map(self._value, inputs)]
            node = ir.node(operator, values, attributes, domain=domain, num_outputs=outputs)
            self._graph.append(node)
            return node.outputs[0] if outputs == 1 else node.outputs

        return add

    def input(self, name: str, kind: str, *shape: int | str) -> Value:
        self._graph.inputs.append(value := ir.val(name, ir.DataType[kind], shape))
        return value

    def output(self, value: Value, name: str, kind: str, *shape: int | str) -> None:
        value = self.Identity(value)
        value.name, value.dtype, value.shape = name, ir.DataType[kind], ir.Shape(shape)
        self._graph.outputs.append(value)

    def size(self, value: Value, axis: int) -> Value:
        return self.Gather(self.Shape(value), axis)

    def linear(self, x: Value, layer: Any) -> Value:
        """`layer` is linear, or a convolution of width one. Channels come last."""
        weight = layer.weight.flatten(1)
        y = self._int8_product(x, weight) if self._int8 else self.MatMul(x, weight.T)
        return y if layer.bias is None else self.Add(y, layer.bias)

    def save(self, file: Path, metadata: Mapping[str, object] | None = None) -> None:
        """As one file, or two if it is large."""
        properties = {key: str(value) for key, value in (metadata or {}).items()}
        model = ir.Model(self._graph, ir_version=10, metadata_props=properties)
        is_large = self._bytes > LARGEST_SINGLE_FILE
        ir.save(model, file, external_data=f"{file.name}.data" if is_large else None)

    def _int8_product(self, x: Value, weight: Tensor) -> Value:
        """Each frame has a scale of its own, so that a loud one costs the others no precision."""
        steps = weight.abs().amax(1).clamp(min=1e-12) / _LARGEST_WEIGHT
        rounded = (weight / steps[:, None]).round_().to(torch.int8)
        peaks = self.Add(self.ReduceMax(self.Abs(x), [-1]), 1e-9)
        levelled = self.Div(x, peaks)
        y = self.DynamicQuantizeMatMul(levelled, rounded.T, steps, domain="com.microsoft")
        return self.Mul(y, peaks)

    def _value(self, given: Any) -> Value | None:
        if given is None or isinstance(given, Value):
            return given
        array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"constant_{len(self._graph.initializers)}"
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self._graph.register_initializer(value)
        self._bytes += array.nbytes
        return value
