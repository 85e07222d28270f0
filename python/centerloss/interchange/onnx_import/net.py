"""The Caffe net that a graph is translated into, and where its tensors lie in it.

Transpose, Reshape, Gather and their kin only move values, so they add no layer. They
move an array of positions instead, which is compared with what Caffe can do once a
layer needs the tensor. A Transpose there and back, as in ConvNeXt, thus costs nothing.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe.proto.caffe_pb2 import LayerParameter, NetParameter
from centerloss.interchange.onnx_import.trace import Shape, Trace, Untranslatable
from centerloss.nets.layers import FIXED, Blobs, channel_map
from centerloss.nets.loading import up_to
from centerloss.nets.weights import Weights


@dataclass(frozen=True)
class View:
    """A tensor, as the position in `blob` of each of its values."""

    blob: str
    positions: NDArray[np.int32]
    private: bool = True  # Whether nothing else reads the blob.


def require(supported: object, what: str) -> None:
    if not supported:
        raise Untranslatable(what)


class Net:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.layers: dict[str, Any] = {}
        self.weights: Weights = {}
        self.shapes: dict[str, Shape] = {}  # Of the blobs.
        self.views: dict[str, View] = {}  # Of the tensors.
        self.learned: set[str] = set()  # The blobs that depend on weights that train.
        self.readers, self._counts = trace.readers(), Counter[str]()
        self._positions: dict[Shape, NDArray[np.int32]] = {}
        self._slices: dict[tuple[Any, ...], list[str]] = {}

    def add(
        self,
        kind: str,
        bottoms: Sequence[str],
        shape: Sequence[int] | None = None,
        blobs: Blobs | None = None,
        fixed: bool = False,
        **settings: Any,
    ) -> str:
        """Add a layer and name its top, whose shape is by default its bottom's."""
        name = self._name(kind)
        self.layers[name] = LayerParameter(
            name=name, type=kind, bottom=bottoms, top=[name], **settings
        )
        self.shapes[name] = tuple(shape or self.shapes[bottoms[0]])
        if blobs:
            self.weights[name] = [np.array(blob, np.float32) for blob in blobs]
            self.layers[name].MergeFrom(
                LayerParameter(param=[FIXED] * len(blobs) * fixed)
            )
        if (blobs and not fixed) or self.learned.intersection(bottoms):
            self.learned.add(name)
        return name

    def split(self, blob: str, points: Sequence[int]) -> list[str]:
        """The blobs that hold the channels of `blob` between `points`."""
        if (key := (blob, *points)) not in self._slices:
            name = self.add("Slice", [blob], slice_param={"slice_point": points})
            count, channels, *rest = self.shapes[blob]
            tops = self._slices[key] = [f"{name}_{i}" for i in range(len(points) + 1)]
            self.layers[name].top[:] = tops
            for top, width in zip(tops, np.diff([0, *points, channels]), strict=True):
                self.shapes[top] = (count, int(width), *rest)
            self.learned.update(tops * (name in self.learned))
        return self._slices[key]

    def put(self, tensor: str, blob: str, axis: int = 1) -> None:
        """Say that `tensor` is `blob`, with the channels at `axis`."""
        positions = np.moveaxis(self._in_order(self.shapes[blob]), 1, axis)
        self.put_view(tensor, View(blob, positions.reshape(self.trace.shapes[tensor])))

    def put_view(self, tensor: str, view: View) -> None:
        private = view.private and self.readers[tensor] == 1
        self.views[tensor] = View(view.blob, view.positions, private)

    def view(self, tensor: str) -> View:
        require(tensor in self.views, "a constant input")
        return self.views[tensor]

    def channel_axis(self, tensor: str) -> int:
        """1, or the last axis if that is where its blob's channels are."""
        view = self.view(tensor)
        shape, last = self.shapes[view.blob], view.positions.ndim - 1
        for axis in (1, last) if last else ():
            if np.array_equal(
                np.moveaxis(view.positions, axis, 1), self._in_order(shape)
            ):
                return axis
        return 1

    def blob(self, tensor: str, axis: int = 1) -> str:
        """A blob that holds `tensor`, whose channels are at `axis`."""
        view = self.view(tensor)
        if (blob := self._make(view, axis)) != view.blob:
            self.put(tensor, blob, axis)  # For its other readers.
        return blob

    def _make(self, view: View, axis: int) -> str:
        require(view.positions.ndim in (2, 4), f"{view.positions.ndim} axes")
        wanted, have = np.moveaxis(view.positions, axis, 1), self.shapes[view.blob]
        require(len(wanted) == have[0], "an axis that is moved into the batch")
        positions, area = self._in_order(have), math.prod(have[2:])
        if np.array_equal(wanted.ravel(), positions.ravel()):
            return self.reshaped(view.blob, wanted.shape)
        channels = wanted.reshape(*wanted.shape[:2], -1)[0, :, 0] // area
        chosen = positions.take(channels, 1, mode="clip")
        require(np.array_equal(wanted, chosen), "an input whose axes are rearranged")
        return self._channels(view.blob, channels)

    def reshaped(self, blob: str, shape: Shape) -> str:
        blob = self.unshaped(blob) if self.shapes[blob] != shape else blob
        if self.shapes[blob] == shape:
            return blob
        if len(shape) == 2:
            return self.add("Flatten", [blob], shape)
        target = {"shape": {"dim": [0, *shape[1:]]}}
        return self.add("Reshape", [blob], shape, reshape_param=target)

    def unshaped(self, blob: str) -> str:
        """`blob` before any Flatten or Reshape, so that no two follow each other."""
        layer = self.layers.get(blob)
        return (
            layer.bottom[0] if layer and layer.type in ("Flatten", "Reshape") else blob
        )

    def proto(self, outputs: Sequence[str]) -> Any:
        """Caffe takes a blob that no layer reads for an output, so none is left."""
        layers = up_to(NetParameter(layer=self.layers.values()), outputs).layer
        read = {*outputs, *(name for layer in layers for name in layer.bottom)}
        net = NetParameter(name="imported")
        for layer in layers:
            if layer.type != "Slice" or read.issuperset(layer.top):
                net.layer.append(layer)
                continue
            rows = np.eye(self.shapes[layer.bottom[0]][1])
            parts = np.split(rows, layer.slice_param.slice_point)
            for top, part in zip(layer.top, parts, strict=True):
                if top in read:
                    net.layer.append(self._linear(top, layer.bottom[0], part))
        return net

    def _channels(self, blob: str, channels: NDArray[Any]) -> str:
        """A blob of those channels of `blob`, in that order."""
        count, total, *rest = self.shapes[blob]
        first, end = int(channels[0]), int(channels[-1]) + 1
        if np.array_equal(channels, np.arange(first, end)):
            return self.split(blob, sorted({first, end} - {0, total}))[first > 0]
        groups = total // max(int(channels[1]), 1)
        if groups and not total % groups and len(rest) == 2:
            shuffled = np.arange(total).reshape(groups, -1).T.ravel()
            if np.array_equal(channels, shuffled):
                settings = {"group": groups}
                return self.add(
                    "ShuffleChannel", [blob], shuffle_channel_param=settings
                )
        name = self.add("Channels", [blob], (count, len(channels), *rest))
        self.layers[name] = self._linear(name, blob, np.eye(total)[channels])
        return name

    def _linear(self, name: str, bottom: str, matrix: NDArray[Any]) -> Any:
        layer, self.weights[name] = channel_map(name, bottom, name, matrix)
        if len(self.shapes[bottom]) == 2:
            layer.ClearField("convolution_param")
            layer.type, layer.inner_product_param.bias_term = "InnerProduct", False
            layer.inner_product_param.num_output = len(matrix)
        return layer

    def _in_order(self, shape: Shape) -> NDArray[np.int32]:
        if shape not in self._positions:
            positions = np.arange(math.prod(shape), dtype=np.int32)
            self._positions[shape] = positions.reshape(shape)
        return self._positions[shape]

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind.lower()}{self._counts[kind]}"
