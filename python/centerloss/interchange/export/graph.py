"""An ONNX graph that is written a node at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

# A protobuf holds 2 GiB, so constants past this much go to a file beside it.
INLINE_BYTES = 1_500_000_000


class Graph:
    def __init__(self, path: Path) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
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

    def name_output(self, value: str, name: str, width: int) -> Any:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width])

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
