"""What pycaffe does with users' arrays: no shape is ever broadcast or guessed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._caffe import Error, Net

Array = NDArray[Any]
Arrays = dict[str, Array]


def fitted(name: str, values: ArrayLike, shape: Sequence[int]) -> Array:
    """The values in a blob's shape, from which only axes of size 1 may differ."""
    array = np.asarray(values)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise Error(
            f"'{name}' needs shape {tuple(shape)}, and the array has {array.shape}. "
            "The first axis is the batch; array[None] adds it. For another size, "
            "reshape the net's input blob first."
        )
    return array.reshape(shape)


def image(values: ArrayLike, channels: Sequence[int] = ()) -> Array:
    """One image as height x width x channels."""
    array = np.asarray(values)
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or (channels and array.shape[2] not in channels):
        raise Error(
            f"An image has shape {array.shape}. Give one image at a time, as height "
            f"x width x {channels[0] if channels else 'channels'}."
        )
    return array


def load_image(file: Any, color: bool) -> Array:
    """A file's first frame as height x width x 3 or 1, from 0 to 1, without alpha."""
    import imageio.v3
    import skimage.color
    import skimage.util

    pixels = image(skimage.util.img_as_float(imageio.v3.imread(file, index=0)))
    if pixels.shape[2] < 3:
        pixels = pixels[:, :, :1].repeat(3 if color else 1, axis=2)
    elif not color:
        opaque = skimage.color.rgba2rgb(pixels) if pixels.shape[2] == 4 else pixels
        pixels = image(skimage.color.rgb2gray(opaque))
    return pixels[:, :, :3].astype(np.float32)


def one_input(name: str, values: ArrayLike, channels: int) -> Array:
    """One image of any size as a net holds it: channels x height x width."""
    return fitted(name, values, (channels, *np.shape(values)[-2:]))


def images(values: Any) -> list[Array]:
    """Several images, each as height x width x channels."""
    if isinstance(values, np.ndarray) and values.ndim != 4:
        raise Error(f"The array has shape {values.shape}. Put one image in a list.")
    found = [image(one) for one in values]
    if not found or len({one.shape[2] for one in found}) > 1:
        raise Error("Give one or more images, all with the same number of channels.")
    return found


def check_crop(sizes: Sequence[Sequence[int]], crop: Sequence[int]) -> None:
    distinct = sorted({(int(size[0]), int(size[1])) for size in sizes})
    if len(distinct) > 1 or np.less(distinct[0], crop).any():
        raise Error(
            f"Cannot take crops of {crop[0]} x {crop[1]} from images of sizes "
            f"{distinct}. Resize them to one size that is at least the crop's."
        )


def _input_shapes(net: Net) -> dict[str, tuple[int, ...]]:
    return {name: net.blobs[name].shape for name in net.inputs}


def note_forward(net: Net) -> None:
    vars(net)["_forward_shapes"] = _input_shapes(net)


def check_backward(net: Net) -> None:
    """The layers would index the new shapes with what they kept of the old."""
    if vars(net).get("_forward_shapes") not in (None, _input_shapes(net)):
        raise Error("An input was reshaped after the last pass. Run forward first.")


def forward_all(
    self: Net, blobs: list[str] | None = None, **kwargs: ArrayLike
) -> Arrays:
    """Run any number of rows forward, in batches.

    `kwargs` has an array for each input. The result has the outputs and `blobs`,
    with the batches joined along the first axis.
    """
    return _run_all(self, blobs or [], None, kwargs)[0]


def forward_backward_all(
    self: Net,
    blobs: list[str] | None = None,
    diffs: list[str] | None = None,
    **kwargs: ArrayLike,
) -> tuple[Arrays, Arrays]:
    """As `forward_all`, with a backward pass after each batch.

    `kwargs` may also have the outputs' diffs. The second result has the diffs of
    the inputs and of `diffs`.
    """
    return _run_all(self, blobs or [], diffs or [], kwargs)


def _run_all(
    net: Net, blobs: list[str], diffs: list[str] | None, given: Mapping[str, ArrayLike]
) -> tuple[Arrays, Arrays]:
    arrays = _rows(net, given, net.inputs + (net.outputs if diffs is not None else []))
    name, first = next(iter(arrays.items()))
    size = net.blobs[name].shape[0]
    names = set(net.outputs + blobs), set() if diffs is None else {*net.inputs, *diffs}
    # Zero rows can be cut off again only where each result has a row for each input.
    # In a loss they would count, and move the center of class 0.
    pad = not net.inputs or all(
        net.blobs[name].shape[:1] == (size,) for name in set.union(*names)
    )
    parts: list[dict[str, list[Array]]] = [{n: [] for n in side} for side in names]
    for start in range(0, len(first), size):
        batch = {name: rows[start : start + size] for name, rows in arrays.items()}
        count = min(size, len(first) - start)
        if pad and count < size:
            batch = {name: _padded(rows, size) for name, rows in batch.items()}
        fed = {name: batch.pop(name) for name in net.inputs if name in batch}
        with _shaped_like(net, fed):
            results = [net.forward(blobs, None, None, **fed)]
            if diffs is not None:
                results.append(net.backward(diffs, None, None, **batch))
            for side, result in zip(parts, results, strict=False):
                for name, rows in result.items():
                    kept = np.atleast_1d(rows)[: count if pad else None]
                    side[name].append(kept.copy())
    data, gradients = (
        {
            name: np.concatenate(
                rows or [np.empty((0, *net.blobs[name].shape[1:]), "f")]
            )
            for name, rows in side.items()
        }
        for side in parts
    )
    return data, gradients


def _rows(net: Net, given: Mapping[str, ArrayLike], allowed: list[str]) -> Arrays:
    """The arrays, each with the same number of rows of its blob's shape."""
    if not given or set(given) - set(allowed):
        raise Error(f"Give arrays for {allowed} by name, not for {list(given)}.")
    arrays = {name: np.atleast_1d(values) for name, values in given.items()}
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise Error(f"The arrays must have one number of rows, and have {counts}.")
    return {
        name: fitted(name, array, (len(array), *net.blobs[name].shape[1:]))
        for name, array in arrays.items()
    }


def _padded(rows: Array, size: int) -> Array:
    return np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1))


@contextmanager
def _shaped_like(net: Net, inputs: Arrays) -> Iterator[None]:
    shapes = _input_shapes(net)
    try:
        for name, rows in inputs.items():
            net.blobs[name].reshape(*rows.shape)
        yield
    finally:
        for name, shape in shapes.items():
            net.blobs[name].reshape(*shape)
