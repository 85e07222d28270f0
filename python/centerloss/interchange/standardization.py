"""How an imported net wants its pixels, and the fixed layers that give it them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe.io import blobproto_to_array
from caffe.proto import caffe_pb2
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.nets.layers import FIXED, channel_map, free_name, input_layer
from centerloss.nets.weights import Weights

Numbers = float | Sequence[float] | NDArray[Any]


@dataclass(frozen=True)
class Standardization:
    """The net takes (pixels - `mean`) * `scale`, as R, G, B if `rgb`, else B, G, R."""

    mean: NDArray[np.float64]  # (channels, 1, 1), or an image. In the net's order.
    scale: NDArray[np.float64]  # (channels, 1, 1)
    rgb: bool

    @classmethod
    def of(
        cls, mean: Numbers, scale: Numbers, rgb: bool, format: ImageFormat
    ) -> "Standardization":
        """A mean image has the size that images have before they are cropped."""
        scales = _for_each_channel("scale", scale, format)
        if not scales.all():
            raise Error(f"scale is {scale}; give numbers other than 0")
        if np.ndim(mean) < 3:
            return cls(_for_each_channel("mean", mean, format), scales, rgb)
        if np.shape(mean) != _uncropped_shape(format):
            channels, height, width = np.shape(mean)
            raise Error(
                f"the mean image is {width}x{height} with {channels} channels, and the "
                f"images are {format}. If the net took the middle of images of the "
                f"mean's size, pass --resize {width}x{height}"
            )
        return cls(_middle(np.asarray(mean, float), format), scales, rgb)

    def __call__(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """The net's input, given pixels of (N, B, G, R or grey, rows, columns)."""
        ordered = pixels[:, ::-1] if self.rgb else pixels
        return np.ascontiguousarray((ordered - self.mean) * self.scale, np.float32)

    def put_before(
        self, net: Any, weights: Weights, image: str, format: ImageFormat
    ) -> tuple[str, list[float], float]:
        """Start `net`, whose layers read the blob `image`, with a run's kind of input.

        That is B, G, R, with a mean for each channel and one scale. The first filters,
        or else fixed layers, make up the difference. Returns the input's blob, those
        means and that scale.
        """
        order = slice(None, None, -1 if self.rgb else 1)
        means = self.mean.mean(axis=(1, 2), keepdims=True)
        scale = float(np.median(np.abs(self.scale)))
        mixing = np.diag(self.scale.ravel() / scale)[:, order]
        if self.mean.shape != means.shape:
            name, top = free_name(net.layer, "mean_image"), image
            image = free_name(net.layer, f"{top}_plain")
            layer = caffe_pb2.LayerParameter(
                name=name, type="Bias", bottom=[image], top=[top], param=[FIXED]
            )
            layer.bias_param.num_axes = 3
            net.layer.insert(0, layer)
            weights[name] = [(means - self.mean) * self.scale]
        if (mixing != np.eye(len(mixing))).any() and not _fold(
            mixing, net, weights, image
        ):
            name, top = free_name(net.layer, "colours"), image
            image = free_name(net.layer, f"{top}_bgr")
            layer, weights[name] = channel_map(name, image, top, mixing)
            net.layer.insert(0, layer)
        net.layer.insert(0, input_layer(image, format.shape))
        return image, means.ravel()[order].tolist(), scale


def _fold(mixing: NDArray[Any], net: Any, weights: Weights, image: str) -> bool:
    """Put `mixing` into the filters, if one plain convolution alone reads the image."""
    readers = [layer for layer in net.layer if image in layer.bottom]
    if len(readers) != 1 or readers[0].type != "Convolution":
        return False
    (layer,), settings = readers, readers[0].convolution_param
    filters, *bias = weights.get(layer.name) or [np.zeros(0)]
    shared = len(layer.bottom) > 1 or any(spec.name for spec in layer.param)
    whole = settings.group == 1 and filters.shape[1:2] == mixing.shape[:1]
    if shared or not whole:
        return False
    weights[layer.name] = [np.einsum("oi...,ij->oj...", filters, mixing), *bias]
    return True


def _uncropped_shape(format: ImageFormat) -> tuple[int, int, int]:
    height, width = format.resize_height, format.resize_width
    return format.channels, height or format.height, width or format.width


def _middle(images: NDArray[Any], format: ImageFormat) -> NDArray[Any]:
    top = (images.shape[-2] - format.height) // 2
    left = (images.shape[-1] - format.width) // 2
    return images[..., top : top + format.height, left : left + format.width]


def read_mean(mean: Numbers | PathLike) -> Numbers:
    """Numbers as they are, and a .binaryproto or .npy as (channels, rows, columns)."""
    if not isinstance(mean, str | os.PathLike):
        return mean
    try:
        if Path(mean).suffix.lower() == ".npy":
            values = np.load(mean).astype(float)
        else:
            blob = caffe_pb2.BlobProto.FromString(Path(mean).read_bytes())
            values = blobproto_to_array(blob)
        if not (values.size and np.isfinite(values).all()):
            raise ValueError
        return np.reshape(values, (1, *values.shape)[-3:] if values.size > 3 else -1)
    except OSError as error:
        raise Error(f"cannot read the mean image {mean}: {error.strerror}") from error
    except (DecodeError, ValueError, EOFError) as error:
        raise Error(f"{mean} is no mean image in .binaryproto or .npy form") from error


def _for_each_channel(name: str, given: Numbers, format: ImageFormat) -> Any:
    values = np.ravel(given).astype(float)
    if len(values) not in (1, format.channels) or not np.isfinite(values).all():
        raise Error(f"{name} is {given}; give one number, or one for each channel")
    return np.broadcast_to(values, format.channels).reshape(-1, 1, 1)
