"""A run's net with one set of weights: prepared pixels in, features out."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._caffe import has_bfloat16
from centerloss.errors import Error, NotFinite
from centerloss.inference.digests import Digests, digests_of
from centerloss.nets import frozen, loading
from centerloss.nets.filling import filled_net
from centerloss.nets.weights import Weights, read_weights
from centerloss.report import log
from centerloss.run import Run

Features = NDArray[np.float32]
_PRECISIONS = {"float32": "FLOAT32", "bf16": "BFLOAT16"}


class FeatureNet:
    """A net has one set of blobs, so threads that run at once each get a net, and
    those share their weights. On a GPU, or once `open` was called, they take turns."""

    def __init__(self, run: Run, path: Path, gpu: bool, precision: str) -> None:
        if precision not in _PRECISIONS:
            raise Error(f"precision is {precision!r}; it must be float32 or bf16")
        self._run, self._path, self._gpu = run, path, gpu
        self._proto = run.backbone()
        self._proto.precision = _PRECISIONS[precision]
        if precision == "bf16":
            with loading.device(gpu):
                if not has_bfloat16():
                    log.warning("this device has no bfloat16, so float32 is used")
                elif frozen.holds_graph(self._proto.layer):
                    log.warning("a frozen ONNX graph keeps its own precision")
        mean = np.array(run.mean, np.float32)[:, None, None]
        self._mean = np.broadcast_to(mean, (1, *run.format.shape)).copy()  # Faster.
        self._scale = np.float32(run.scale)
        self._lock = threading.Lock()
        self._first: Any = None
        self._idle: list[tuple[Any, int]] = []
        self._digests: Digests | None = None
        self.weights = self.stored = read_weights(path)
        self.is_open = False

    def open(self) -> Any:
        """The whole deploy net. A caller may change it, so it now does the work."""
        with self._lock, loading.device(self._gpu):
            if not self.is_open:
                deploy = self._run.deploy()
                deploy.precision = self._proto.precision
                self._first = filled_net(deploy, self.stored, self._path)
                self._idle, self.is_open = [self._with_end(self._first)], True
                self.weights = self.stored | {
                    name: [blob.data for blob in blobs]
                    for name, blobs in self._first.params.items()
                }
            return self._first

    def width(self, blob: str) -> int:
        with self._borrowed() as (net, _):
            return math.prod(net.blobs[blob].shape[1:])

    @contextmanager
    def _borrowed(self) -> Iterator[tuple[Any, int]]:
        with loading.device(self._gpu):
            with self._lock:
                idle = self._idle
                taken = idle.pop() if idle else self._another()
                if self._gpu or self.is_open:
                    idle.append(taken)
                    yield taken
                    return
            try:
                yield taken
            finally:
                idle.append(taken)

    def _another(self) -> tuple[Any, int]:
        if self._first is None:
            net = self._first = filled_net(self._proto, self.stored, self._path)
        else:
            net = loading.make_net(self._proto)
        inputs = [table.input for table in self._run.tables.values()]
        with loading.caffe_log():
            if net is not self._first:
                net.share_with(self._first)
            net.share_memory(keep=[self._run.feature, *inputs])
        return self._with_end(net)

    def _with_end(self, net: Any) -> tuple[Any, int]:
        """`net`, and the last of its layers that the features need."""
        return net, list(net.layer_dict).index(self._proto.layer[-1].name)

    def forward(
        self, pixels: NDArray[Any], blobs: Iterable[str]
    ) -> Mapping[str, Features]:
        with self._borrowed() as (net, end):
            data = net.blobs[self._run.input]
            if (values := data.data).shape != pixels.shape:
                data.reshape(*pixels.shape)
                values = data.data
            values[...] = pixels
            values -= self._mean
            values *= self._scale
            net._forward(0, end)  # `forward` would cost a small net a fifth.
            outputs = {
                name: net.blobs[name].read().reshape(len(pixels), -1).copy()
                for name in blobs
            }
        for values in outputs.values():
            if np.count_nonzero(np.isfinite(values)) < values.size:
                raise NotFinite(f"{self._path} gives features that are not finite")
        return outputs

    @property
    def digests(self) -> Digests:
        if self.is_open or not self._digests:
            self._digests = self.digests_of(self.weights)
        return self._digests

    def digests_of(self, weights: Weights) -> Digests:
        return digests_of(self._run, self._proto, weights)
