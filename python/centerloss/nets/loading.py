"""Between protobuf messages, prototxt files and live nets."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from numpy.typing import NDArray

import caffe
from caffe import _caffe
from centerloss.errors import Error
from centerloss.files import whole_file, write_text
from centerloss.nets import frozen
from centerloss.nets.weights import BINARYPROTO_VALUES

SNAPSHOTS = "snapshots"


@contextmanager
def caffe_log(path: Path | None = None) -> Iterator[None]:
    """Send Caffe's log to `path` for a while, or by default nowhere."""
    _caffe._push_log(path or os.devnull)
    try:
        yield
    finally:
        _caffe._pop_log()


@contextmanager
def device(gpu: bool, local_rank: int = 0) -> Iterator[None]:
    """Compute on the CPU or on a GPU for a while, and then where the caller did."""
    before = _caffe._device()
    try:
        _compute_on(local_rank % max(caffe.gpu_count(), 1) if gpu else None)
        yield
    finally:
        _compute_on(before)


def _compute_on(card: int | None) -> None:
    if card is None:
        caffe.set_mode_cpu()
    else:
        caffe.set_device(card)
        caffe.set_mode_gpu()


def path_text(path: Path) -> str:
    """`path` as a prototxt can hold it."""
    text = str(path)
    if text.encode(errors="replace").decode() != text:
        raise Error(
            f"Caffe's files cannot name {text!a}, which is not UTF-8; rename it"
        )
    return text


def read_prototxt(path: Path, message: Any) -> Any:
    frozen.look_in(path.parent)
    try:
        return text_format.Parse(path.read_bytes(), message)
    except (text_format.ParseError, UnicodeError) as error:
        raise Error(f"{path}: {error}") from error


def write_prototxt(path: Path, message: Any) -> None:
    """The file of a frozen graph in the net goes with it."""
    frozen.carry(getattr(message, "layer", ()), path.parent)
    write_text(path, _text(message))


def _text(message: Any) -> str:
    return text_format.MessageToString(message, as_utf8=True)


@contextmanager
def as_file(message: Any) -> Iterator[Path]:
    """A temporary prototxt, since Caffe reads nets and solvers from files only."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "message.prototxt")
        path.write_text(_text(message), "utf-8")
        yield path


def make_net(proto: Any, fill: bool = False) -> Any:
    """A TEST-phase net. Without `fill`, no time goes into random starting weights."""
    proto = deepcopy(proto)
    for layer in proto.layer if not fill else ():
        for name in ("convolution_param", "inner_product_param"):
            if layer.HasField(name):
                getattr(layer, name).ClearField("weight_filler")
    with as_file(proto) as path, caffe_log():
        return caffe.Net(str(path), caffe.TEST)


def up_to(proto: Any, blobs: Iterable[str]) -> Any:
    """`proto` with only the layers that it takes to compute `blobs`."""
    result, needed = deepcopy(proto), set(blobs)
    for index in reversed(range(len(proto.layer))):
        if needed.intersection(proto.layer[index].top):
            needed.update(proto.layer[index].bottom)
        else:
            del result.layer[index]
    return result


def forward(
    net: Any, data: str, inputs: NDArray[Any], blobs: Iterable[str]
) -> dict[str, NDArray[Any]]:
    """Run `net` on a batch in its blob `data`, and return `blobs`, a row an image."""
    net.blobs[data].reshape(*inputs.shape)
    net.blobs[data].data[...] = inputs
    net.forward()
    values = {name: net.blobs[name].read() for name in blobs}
    return {k: v.reshape(len(v) if v.ndim else 1, -1).copy() for k, v in values.items()}


def count_values(net: Any) -> int:
    return sum(blob.count for blobs in net.params.values() for blob in blobs)


def save_weights(net: Any, path: Path) -> None:
    """Caffe tells the two formats apart by content, so the name can stay the same."""
    save = net.save_hdf5 if count_values(net) > BINARYPROTO_VALUES else net.save
    with whole_file(path) as stage, caffe_log():
        save(str(stage))
