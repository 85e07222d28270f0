"""A net from elsewhere is made ready to train, and still computes what it did."""

import numpy as np
import pytest
from google.protobuf import text_format
from test_import import conv, layer, linear

import caffe
from caffe.proto.caffe_pb2 import NetParameter
from centerloss import Error
from centerloss.data.images import ImageFormat
from centerloss.nets import loading
from centerloss.nets.body import Body
from centerloss.nets.filling import fill
from centerloss.nets.fine_tuning import for_format, frozen, with_batch_norm
from centerloss.nets.layers import input_layer

INPUTS = np.random.default_rng(1).normal(1, 2, (40, 3, 8, 8)).astype(np.float32)
STORED = "batch_norm_param { use_global_stats: true eps: 0.001 }"
FILTERS = "num_output: 4 kernel_size: 3 pad: 1"
AVERAGE = "pooling_param { pool: AVE global_pooling: true }"
NET = "".join(
    [
        conv(FILTERS, bottom="x", top="folded"),
        layer("ReLU", "folded", "folded"),
        conv(FILTERS, bottom="folded", top="a"),
        layer("BatchNorm", "a", "a", STORED),
        layer("Scale", "a", "a", "scale_param { bias_term: true }"),
        layer("Eltwise", "a folded", "sum"),
        layer("BatchNorm", "sum", "bare", STORED),
        layer("Pooling", "bare", "mean", AVERAGE),
        conv("num_output: 4 kernel_size: 1", bottom="mean", top="gate"),
        linear("gate", "b", 5),
        layer("BatchNorm", "b", "c", STORED),
        layer("Scale", "c", "f"),
    ]
)


def proto_of(body, shape):
    return NetParameter(layer=[input_layer(body.input, shape), *body.layers])


def make(text):
    body = Body(list(text_format.Parse(text, NetParameter()).layer), "x", "f")
    net, random = loading.make_net(proto_of(body, (3, 8, 8))), np.random.default_rng(0)
    weights = {
        name: [
            random.uniform(0.5 if "BatchNorm" in name else -0.5, 1, blob.shape)
            for blob in blobs
        ]
        for name, blobs in net.params.items()
    }
    return body, weights


def features(body, weights, inputs, phase=caffe.TEST):
    with loading.as_file(proto_of(body, inputs.shape[1:])) as path:
        net = caffe.Net(path, phase)
    for name, blobs in net.params.items():
        fill(blobs, weights[name])
    return loading.forward(net, body.input, inputs, ["f"])["f"]


def close(found, expected):
    assert expected.std(axis=0).min() > 0.001
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


def test_batch_norm_is_put_back():
    body, weights = make(NET)
    live, changed = with_batch_norm(body, weights, INPUTS)
    norms = [x for x in live.layers if x.type == "BatchNorm"]
    assert [x.bottom[0] for x in norms] == ["folded", "a", "sum", "b"]
    others = INPUTS[:5] * 3 - 1
    close(features(live, changed, others), features(body, weights, others))
    # Training goes by the batch's statistics, which for these images are the stored.
    close(features(live, changed, INPUTS, caffe.TRAIN), features(body, weights, INPUTS))
    moved = features(live, changed, others, caffe.TRAIN) - features(
        body, weights, others
    )
    assert np.abs(moved).max() > 1


def test_a_frozen_net_trains_nothing():
    body, weights = with_batch_norm(*make(NET), INPUTS)
    still = frozen(body, weights)
    close(
        features(still, weights, INPUTS[:3], caffe.TRAIN),
        features(body, weights, INPUTS[:3]),
    )
    for each in still.layers:
        rates = [spec.lr_mult for spec in each.param]
        assert rates == [0] * len(weights.get(each.name, []))


def test_grey_images_of_another_size():
    body, weights = make(NET)
    old, mean = ImageFormat(3, 8, 8), [90, 120, 160]
    grey, changed, means = for_format(
        body, weights, old, mean, 0.02, ImageFormat(1, 5, 9)
    )
    pixels = np.random.default_rng(0).uniform(0, 255, (4, 1, 5, 9))
    expected = features(body, weights, (pixels - np.reshape(mean, (3, 1, 1))) * 0.02)
    close(features(grey, changed, (pixels - means[0]) * 0.02), expected)
    with pytest.raises(Error, match=r"takes images of 8x8.*--like"):
        for_format(*make(linear("x", "f", 2)), old, mean, 1, ImageFormat(3, 9, 9))
