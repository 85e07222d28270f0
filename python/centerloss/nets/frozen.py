"""An ONNX graph as one Caffe layer with no weights, which ONNX Runtime computes.

The layer names its file by the file's content, so a prototxt holds no path and the
net's digest covers the graph. The file lies beside each prototxt that has the layer.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import caffe
from caffe.proto.caffe_pb2 import LayerParameter
from centerloss.errors import Error
from centerloss.files import whole_file
from centerloss.nets.batching import in_batches

# Caffe tells a layer nothing of the folder that its net came from.
_folders: set[Path] = set()


def graph_layer(
    graph: bytes,
    folder: Path,
    bottom: str,
    shape: Sequence[int],
    tops: Mapping[str, int],
    reason: str,
) -> Any:
    """Put `graph` into `folder`, and return its layer.

    The graph takes floats of (N, *`shape`) and gives a row for each image in each of
    its outputs, whose widths `tops` lists. `reason` is what keeps it from training.
    """
    name = _file_name(graph)
    (folder / name).write_bytes(graph)
    look_in(folder)
    about = {"file": name, "shape": shape, "widths": [*tops.values()], "reason": reason}
    python = {"module": __name__, "layer": "Graph", "param_str": json.dumps(about)}
    return LayerParameter(
        name="graph", type="Python", bottom=[bottom], top=tops, python_param=python
    )


def is_graph(layer: Any) -> bool:
    return bool(layer.python_param.module == __name__)


def holds_graph(layers: Iterable[Any]) -> bool:
    return any(map(is_graph, layers))


def look_in(folder: Path) -> None:
    """Let this process find the graphs that lie in `folder`."""
    _folders.add(folder.resolve())


def file_of(layer: Any) -> Path:
    return _find(json.loads(layer.python_param.param_str)["file"])


def carry(layers: Iterable[Any], folder: Path) -> None:
    """Copy the graphs of `layers` into `folder`."""
    for source in map(file_of, filter(is_graph, layers)):
        if not (folder / source.name).exists():
            with whole_file(folder / source.name) as stage:
                shutil.copyfile(source, stage)
        look_in(folder)


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise Error("this needs ONNX Runtime: pip install onnxruntime") from None
    return onnxruntime


def open_session(graph: bytes, optimize: bool = True) -> Any:
    """An ONNX Runtime session on the CPU."""
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors come as exceptions too.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # Threads that spin between runs would slow Caffe's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def run_session(session: Any, inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Each output for any number of images, even if the graph fixes its batch size."""
    (declared,), names = session.get_inputs(), [x.name for x in session.get_outputs()]

    def run(batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return dict(zip(names, session.run(names, {declared.name: batch}), strict=True))

    size = declared.shape[0]
    return in_batches(run, inputs, size) if isinstance(size, int) else run(inputs)


class Graph(caffe.Layer):
    def setup(self, bottom: Any, top: Any) -> None:
        self.about = json.loads(self.param_str)

    def reshape(self, bottom: Any, top: Any) -> None:
        count, *shape = bottom[0].shape
        if shape != self.about["shape"]:
            raise Error(f"the frozen graph takes {self.about['shape']}, not {shape}")
        for blob, width in zip(top, self.about["widths"], strict=True):
            blob.reshape(count, width)

    def forward(self, bottom: Any, top: Any) -> None:
        inputs = np.asarray(bottom[0].read(), np.float32)
        outputs = run_session(_session(self.about["file"]), inputs)
        for blob, values in zip(top, outputs.values(), strict=True):
            blob.data[...] = values

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        if any(propagate_down):
            raise Error(f"this graph cannot train, because of {self.about['reason']}")


@lru_cache(2)
def _session(name: str) -> Any:
    path = _find(name)
    if _file_name(graph := path.read_bytes()) != name:
        raise Error(f"{path} is damaged")
    return open_session(graph)


def _file_name(graph: bytes) -> str:
    return f"frozen-{xxhash.xxh3_64_hexdigest(graph)}.onnx"


def _find(name: str) -> Path:
    for folder in [*_folders, Path.cwd()]:
        if (path := folder / Path(name).name).is_file():
            return path
    raise Error(f"the net's graph, {name}, is not beside its prototxt")
