"""An ONNX graph that is written a node at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, compose, helper, numpy_helper

# A protobuf holds 2 GiB, so constants past this much go to a file beside it.
INLINE_BYTES = 1_500_000_000


class Graph:
    def __init__(self, path: Path) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        # Old enough for any runtime in use, unless a frozen graph needs newer ones.
        self.opsets, self.ir_version = {"": 13}, 7
        self.scope = ""  # Goes into the names of the nodes.
        self._overflow, self._inline = path.with_name(f"{path.name}.data"), 0

    def add(self, op: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node and name its output. An input that is no name is a constant."""
        return self.add_many(1, op, *inputs, **attributes)[0]

    def add_many(
        self, outputs: int, op: str, *inputs: str | ArrayLike, **attributes: Any
    ) -> list[str]:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{self.scope}/{op}_{len(self.nodes)}"
        results = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, name, **attributes))
        return results

    def mean(self, x: str, axes: list[int]) -> str:
        if self.opsets[""] < 18:
            return self.add("ReduceMean", x, axes=axes)
        return self.add("ReduceMean", x, axes)

    def include(self, model: Any, x: str) -> list[str]:
        """Add a whole model that reads `x`, and name its outputs."""
        graph = compose.add_prefix_graph(model.graph, f"{self.scope}/")
        (declared,) = graph.input
        self.nodes += [helper.make_node("Identity", [x], [declared.name]), *graph.node]
        self.constants += graph.initializer
        self._inline += model.ByteSize()
        return [output.name for output in graph.output]

    def name_output(self, value: str, name: str, shape: list[int | str]) -> Any:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def _constant(self, values: ArrayLike) -> str:
        array = np.asarray(values)
        array = array.astype("<i8" if array.dtype.kind == "i" else "<f4", copy=False)
        name = f"{self.scope}/constant_{len(self.constants)}"
        if self._inline + array.nbytes <= INLINE_BYTES or array.nbytes < 1024:
            self._inline += array.nbytes
            tensor = numpy_helper.from_array(array, name)
        else:
            tensor = TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
            )
            with self._overflow.open("ab") as file:
                file.write(bytes(-file.tell() % 4096))  # So that it can be mapped.
                place = {"location": self._overflow.name, "offset": file.tell()}
                array.tofile(file)
            for key, value in (place | {"length": array.nbytes}).items():
                tensor.external_data.add(key=key, value=str(value))
        self.constants.append(tensor)
        return name
