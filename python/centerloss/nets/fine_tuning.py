"""Making a net from elsewhere ready to train, while it computes what it did."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import caffe
from caffe.proto.caffe_pb2 import LayerParameter, NetParameter
from centerloss.backbones.base import BATCH_NORM
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.nets.body import Body
from centerloss.nets.filling import check_weights, filled_net
from centerloss.nets.layers import FIXED, channel_map, free_name, input_layer, is_fixed
from centerloss.nets.loading import make_net
from centerloss.nets.weights import Weights

_BATCH = 16
_SOURCE = "the starting model"
Moments = tuple[NDArray[np.float64], NDArray[np.float64]]  # Means and variances.


def for_format(
    body: Body,
    weights: Weights,
    old: ImageFormat,
    mean: Sequence[float],
    scale: float,
    new: ImageFormat,
) -> tuple[Body, Weights, list[float]]:
    """`body` for images of another size, or for grey ones, with the mean they need."""
    means = list(mean)
    if (old.channels, new.channels) == (3, 1):
        means, name = [float(np.mean(mean))], free_name(body.layers, "grey")
        shift = (means[0] - np.array(mean)) * scale
        layer, blobs = channel_map(
            f"{name}_to_colour", name, body.input, np.ones((3, 1)), shift
        )
        body = Body([layer, *body.layers], name, body.feature)
        weights = weights | {layer.name: blobs}
    if old.shape != new.shape:
        try:
            check_weights(make_net(_with_input(body, new.shape)), weights, _SOURCE)
        except (Error, caffe.Error) as error:
            raise Error(
                f"{_SOURCE} takes images of {old}, not {new}; convert the data with "
                "`--like` and its run"
            ) from error
    return body, weights, means


def frozen(body: Body, weights: Weights) -> Body:
    """`body` with nothing left in it that training changes."""
    layers = deepcopy(body.layers)
    for layer in layers:
        for _ in range(len(weights.get(layer.name, ())) - len(layer.param)):
            layer.param.add()
        for spec in layer.param:
            spec.MergeFrom(type(spec)(**FIXED))
        if layer.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = True
    return replace(body, layers=layers)


def with_batch_norm(
    body: Body, weights: Weights, inputs: NDArray[np.float32]
) -> tuple[Body, Weights]:
    """`body` with live BatchNorm layers that hold the statistics of `inputs`.

    Exporters fold BatchNorm into the convolutions, and deploy nets fix its statistics;
    either way the net diverges at an ordinary rate. Each BatchNorm's scale and bias
    here undo it for these images, so neither the features nor the first step jump.
    """
    layers, weights = deepcopy(body.layers), dict(weights)
    net = filled_net(_with_input(body, inputs.shape[1:]), weights, _SOURCE)
    # A net with LayerNorm, such as ConvNeXt, never had a BatchNorm to fold.
    may_be_folded = all(layer.type != "LayerNorm" for layer in layers)
    sites = {}  # For each layer, the blob whose statistics it needs, and when.
    for index, layer in enumerate(layers):
        later = layers[index + 1 :]
        if layer.type == "BatchNorm":
            if not ((scale := _scale_of(layer, later, body)) and is_fixed(scale)):
                sites[layer.name] = layer.bottom[0], -1
        elif may_be_folded and _looks_folded(layer, later, net, weights):
            sites[layer.name] = layer.top[0], 0
    moments = _moments(net, body.input, inputs, sites)
    for index, layer in reversed(list(enumerate(layers))):
        if layer.name not in sites:
            continue
        mean, variance = moments[layer.name]
        if layer.type != "BatchNorm":
            index, mean = index + 1, mean - weights[layer.name][1].ravel()
            layers.insert(index, _take_bias(layer, layers, weights))
        _restate(layers, index, weights, (mean, variance), body)
    return replace(body, layers=layers), weights


def _with_input(body: Body, shape: Sequence[int]) -> Any:
    return NetParameter(layer=[input_layer(body.input, shape), *body.layers])


def _looks_folded(layer: Any, later: list[Any], net: Any, weights: Weights) -> bool:
    """Folding leaves a bias. A gate's convolutions, on maps of 1x1, have their own."""
    if layer.type != "Convolution" or len(weights[layer.name]) < 2 or is_fixed(layer):
        return False
    if len(layer.top) > 1 or any(spec.name for spec in layer.param):
        return False
    reader = next((x for x in later if layer.top[0] in x.bottom), None)
    normalized = reader is not None and reader.type == "BatchNorm"
    return not normalized and math.prod(net.blobs[layer.top[0]].shape[2:]) > 1


def _scale_of(norm: Any, later: list[Any], body: Body) -> Any:
    """The Scale that holds a BatchNorm's scale and bias, or None."""
    blob = norm.top[0]
    first, *others = [x for x in later if blob in x.bottom] or [LayerParameter()]
    settings = first.scale_param
    by_channel = len(first.bottom) == settings.axis == settings.num_axes == 1
    alone = blob in first.top or not (others or blob == body.feature)
    return first if first.type == "Scale" and by_channel and alone else None


def _take_bias(layer: Any, layers: list[Any], weights: Weights) -> Any:
    """A BatchNorm that only adds the convolution's bias, which that then loses."""
    name, (filters, bias) = free_name(layers, f"{layer.name}_bn"), weights[layer.name]
    norm = LayerParameter(name=name, type="BatchNorm", bottom=layer.top, top=layer.top)
    variances = np.full(bias.size, 1 - norm.batch_norm_param.eps)
    weights[layer.name], weights[name] = [filters], [-bias, variances, np.ones(1)]
    layer.convolution_param.bias_term = False
    del layer.param[1:]
    return norm


def _restate(
    layers: list[Any], index: int, weights: Weights, moments: Moments, body: Body
) -> None:
    """Give the BatchNorm at `index` other statistics, and its Scale the difference."""
    norm, (mean, variance) = layers[index], moments
    if (scale := _scale_of(norm, layers[index + 1 :], body)) is None:
        name = free_name(layers, f"{norm.name}_scale")
        scale = LayerParameter(name=name, type="Scale", bottom=norm.top, top=norm.top)
        layers.insert(index + 1, scale)
        weights[name] = [np.ones(len(mean))]
    settings = norm.batch_norm_param
    *sums, count = (np.ravel(blob).astype(float) for blob in weights[norm.name])
    old_mean, old_variance = (each / count if count else 0 * each for each in sums)
    gain, *bias = map(np.ravel, weights[scale.name])
    slope = gain / np.sqrt(old_variance + settings.eps)
    # Caffe divides its sums by a count, which settles at this.
    count = 1 / (1 - BATCH_NORM["moving_average_fraction"]) * np.ones(1)
    weights[norm.name] = [mean * count, variance * count, count]
    weights[scale.name] = [
        slope * np.sqrt(variance + settings.eps),
        slope * (mean - old_mean) + sum(bias),
    ]
    scale.scale_param.bias_term = True
    settings.ClearField("use_global_stats")
    settings.moving_average_fraction = BATCH_NORM["moving_average_fraction"]


def _moments(
    net: Any, data: str, inputs: NDArray[Any], sites: Mapping[str, tuple[str, int]]
) -> dict[str, Moments]:
    """The pass stops at each site, since a later layer may work in place."""
    names = list(net.layer_dict)
    sums: dict[str, Any] = dict.fromkeys(sites, 0)
    for first in range(0, len(inputs) if sites else 0, _BATCH):
        batch, start = inputs[first : first + _BATCH], 0
        net.blobs[data].reshape(*batch.shape)
        net.blobs[data].data[...] = batch
        for name, (blob, offset) in sites.items():
            if start <= (end := names.index(name) + offset):
                net.forward(start=names[start], end=names[end])
            values, start = net.blobs[blob].read(), end + 1
            values = values.reshape(*values.shape[:2], -1).astype(float)
            powers = values.sum((0, 2)), np.einsum("ncp,ncp->c", values, values)
            sums[name] += np.array(powers) / (len(inputs) * values.shape[2])
    return {k: (x, np.maximum(xx - x * x, 0)) for k, (x, xx) in sums.items()}
