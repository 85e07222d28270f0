"""A caffemodel's blobs as arrays that are mapped from its file.

Class tables reach gigabytes. Mapped, they open at once and need no net to hold them;
protobuf's own parser would copy the whole file twice and then box each number.
"""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from numpy.typing import NDArray

from caffe.proto import caffe_pb2
from centerloss.errors import Error
from centerloss.files import whole_file

Weights = dict[str, list[NDArray[Any]]]  # Each layer's blobs, by its name.

_HDF5 = b"\x89HDF"
# Protobuf stops at 2^31 bytes; the rest is room for names and shapes.
BINARYPROTO_VALUES = 500_000_000


def _numbers(message: Any, *names: str) -> list[int]:
    return [message.DESCRIPTOR.fields_by_name[name].number for name in names]


_LAYER, _V1_LAYER = _numbers(caffe_pb2.NetParameter, "layer", "layers")
_LAYER_FIELDS = {
    _LAYER: _numbers(caffe_pb2.LayerParameter, "name", "blobs"),
    _V1_LAYER: _numbers(caffe_pb2.V1LayerParameter, "name", "blobs"),
}
_WIRING = _numbers(caffe_pb2.LayerParameter, "name", "type", "bottom", "top")
_FLOATS, _DOUBLES, _SHAPE = _numbers(
    caffe_pb2.BlobProto, "data", "double_data", "shape"
)
_OLD_SHAPE = _numbers(caffe_pb2.BlobProto, "num", "channels", "height", "width")


def read_weights(path: Path, mode: Literal["r", "r+"] = "r") -> Weights:
    """Read a caffemodel in either of Caffe's formats."""
    try:
        file = memoryview(np.memmap(path, np.uint8, mode).data)
        return _from_hdf5(path, file) if file[:4] == _HDF5 else _from_proto(file)
    except FileNotFoundError:
        raise Error(f"{path} does not exist") from None
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise Error(f"{path} is damaged or is not a .caffemodel") from error


def read_wiring(path: Path) -> Iterator[tuple[str, str, list[str], list[str]]]:
    """The name, type, bottoms and tops of each layer, which HDF5 does not keep."""
    file = memoryview(np.memmap(path, np.uint8, "r").data)
    for number, layer in () if file[:4] == _HDF5 else _fields(file):
        if number == _LAYER:
            fields = list(_fields(layer))
            name, kind, bottoms, tops = (
                [
                    str(value, "utf-8", "replace")
                    for key, value in fields
                    if key == wanted
                ]
                for wanted in _WIRING
            )
            yield "".join(name), "".join(kind), bottoms, tops


def write_weights(path: Path, weights: Weights) -> None:
    """Write a caffemodel from arrays; as HDF5 if a protobuf cannot hold them."""
    values = sum(blob.size for blobs in weights.values() for blob in blobs)
    with whole_file(path) as stage:
        (_to_hdf5 if values > BINARYPROTO_VALUES else _to_proto)(stage, weights)


def sizes(blobs: Iterable[Any]) -> list[list[int]]:
    """Shapes without their 1s, since old Caffe models pad every shape to four axes."""
    return [[length for length in blob.shape if length != 1] for blob in blobs]


def matrix(blob: NDArray[Any]) -> NDArray[Any]:
    """A blob of rows, without the axes that an old Caffe model pads it with."""
    return blob.reshape(-1, blob.shape[-1])


def copy_with(
    source: Path, out: Path, changes: Mapping[str, Mapping[int, NDArray[Any]]]
) -> None:
    """Copy a caffemodel with some blobs replaced, given by layer and then by index."""
    with whole_file(out) as stage:
        shutil.copyfile(source, stage)
        weights = read_weights(stage, "r+")
        for layer, blobs in changes.items():
            for index, values in blobs.items():
                blob = weights[layer][index]
                blob[...] = np.reshape(values, blob.shape)


def _to_hdf5(path: Path, weights: Weights) -> None:
    import h5py

    with h5py.File(path, "w", locking=False) as model:
        for name, blobs in weights.items():
            for index, values in enumerate(blobs):
                model[f"data/{name}/{index}"] = np.asarray(values, np.float32)


def _to_proto(path: Path, weights: Weights) -> None:
    net = caffe_pb2.NetParameter(name="weights")  # An empty file cannot be mapped.
    for name, blobs in weights.items():
        layer = net.layer.add(name=name)
        for values in blobs:
            # Packed floats are written as bytes are, and this way none is boxed.
            raw = BytesValue(value=np.asarray(values, "<f4").tobytes())
            field = bytes([_FLOATS << 3 | 2]) + raw.SerializeToString()[1:]
            blob = layer.blobs.add(shape={"dim": values.shape})
            blob.MergeFromString(field if values.size else b"")
    path.write_bytes(net.SerializeToString())


def _from_hdf5(path: Path, file: memoryview) -> Weights:
    import h5py

    weights: Weights = {}
    with h5py.File(path, "r", locking=False) as model:
        for name, group in model["data"].items():
            for blob in (group[index] for index in sorted(group, key=int)):
                values = np.ndarray(blob.shape, blob.dtype, file, blob.id.get_offset())
                weights.setdefault(name, []).append(values)
    return weights


def _from_proto(file: memoryview) -> Weights:
    weights: Weights = {}
    for number, layer in _fields(file):
        if number in _LAYER_FIELDS:
            name_field, blob_field = _LAYER_FIELDS[number]
            fields = list(_fields(layer))
            if blobs := [_blob(value) for key, value in fields if key == blob_field]:
                weights[str(dict(fields)[name_field], "utf-8")] = blobs
    return weights


def _blob(message: memoryview) -> NDArray[Any]:
    fields = dict(_fields(message))
    if _SHAPE in fields:
        packed, shape = dict(_fields(fields[_SHAPE])).get(1, b""), []
        while packed:
            length, packed = _varint(packed)
            shape.append(length)
    else:
        shape = [fields[key] for key in _OLD_SHAPE if key in fields]
    if _DOUBLES in fields:
        return np.frombuffer(fields[_DOUBLES], "<f8").reshape(shape)
    values = fields[_FLOATS] if math.prod(shape) else b""
    return np.frombuffer(values, "<f4").reshape(shape)


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    while message:
        key, message = _varint(message)
        if key & 7 == 0:
            value, message = _varint(message)
            yield key >> 3, value
            continue
        if key & 7 == 2:
            size, message = _varint(message)
        else:
            size = {1: 8, 5: 4}[key & 7]
        if size > len(message):
            raise ValueError("the file is cut off")
        yield key >> 3, message[:size]
        message = message[size:]


def _varint(message: memoryview) -> tuple[int, memoryview]:
    value = 0
    for place in range(10):
        value |= (message[place] & 127) << 7 * place
        if message[place] < 128:
            return value, message[place + 1 :]
    raise ValueError("a number is too long")
