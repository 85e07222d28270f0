"""A run's net with one set of weights: prepared pixels in, features out."""

import math
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from centerloss.errors import Error
from centerloss.nets import loading
from centerloss.nets.filling import filled_net
from centerloss.nets.weights import Weights, read_weights
from centerloss.run import Run

Features = NDArray[np.float32]


class Backbone:
    """Threads take turns, since a net has one set of blobs."""

    def __init__(self, run: Run, path: Path, gpu: bool) -> None:
        self._run, self._path, self._gpu = run, path, gpu
        self._proto = run.backbone()
        mean = np.array(run.mean, np.float32)[:, None, None]
        self._mean = np.broadcast_to(mean, (1, *run.format.shape)).copy()  # Faster.
        self._scale = np.float32(run.scale)
        self._lock = threading.Lock()
        self._net: Any = None
        self._last = 0  # The net's last layer that the features need.
        self._digest = ""
        self.weights = self.stored = read_weights(path)
        self.is_open = False

    def open(self) -> Any:
        """The whole deploy net. A caller may change it, so it now does the work."""
        with self._lock, loading.device(self._gpu):
            if not self.is_open:
                self._use(self._filled(self._run.deploy()))
                self.is_open = True
                self.weights = self.stored | {
                    name: [blob.data for blob in blobs]
                    for name, blobs in self._net.params.items()
                }
            return self._net

    def width(self, blob: str) -> int:
        with self._lock, loading.device(self._gpu):
            return math.prod(self._ready().blobs[blob].shape[1:])

    def _ready(self) -> Any:
        if self._net is None:
            net, tables = self._filled(self._proto), self._run.tables.values()
            with loading.caffe_log():
                net.share_memory(keep=[self._run.feature, *(t.input for t in tables)])
            self._use(net)
        return self._net

    def _use(self, net: Any) -> None:
        self._net = net
        self._last = list(net.layer_dict).index(self._proto.layer[-1].name)

    def forward(
        self, pixels: NDArray[Any], blobs: Iterable[str]
    ) -> Mapping[str, Features]:
        with self._lock, loading.device(self._gpu):
            net = self._ready()
            data = net.blobs[self._run.input]
            if (values := data.data).shape != pixels.shape:
                data.reshape(*pixels.shape)
                values = data.data
            values[...] = pixels
            values -= self._mean
            values *= self._scale
            net._forward(0, self._last)  # `forward` would cost a small net a fifth.
            outputs = {
                name: net.blobs[name].read().reshape(len(pixels), -1).copy()
                for name in blobs
            }
        for values in outputs.values():
            if np.count_nonzero(np.isfinite(values)) < values.size:
                raise Error(f"{self._path} gives features that are not finite")
        return outputs

    @property
    def digest(self) -> str:
        if self.is_open or not self._digest:
            self._digest = self.digest_of(self.weights)
        return self._digest

    def digest_of(self, weights: Weights) -> str:
        """Equal for weights that give the same features, whatever their tables hold."""
        run = self._run
        preparation = np.array([*run.format.shape, *run.mean, run.scale])
        blobs = [b for layer in self._proto.layer for b in weights.get(layer.name, ())]
        return digest_arrays([preparation, *blobs])

    def _filled(self, proto: Any) -> Any:
        return filled_net(proto, self.stored, self._path)


def digest_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
