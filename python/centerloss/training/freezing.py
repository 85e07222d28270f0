"""`--freeze`: the starting net stays as it is, and a linear head on it trains."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from caffe.proto.caffe_pb2 import LayerParameter
from centerloss.data.dataset import Dataset
from centerloss.data.images import VECTOR, ImageFormat, Record
from centerloss.data.source import WHOLE, Rows
from centerloss.data.writer import write_parts
from centerloss.nets.body import Body
from centerloss.nets.builder import input_scale
from centerloss.nets.layers import FIXED, free_name
from centerloss.training.start import Start

FEATURES = "features"  # The run's subfolder with the features of its training set.


def write_features(start: Start, train: Dataset, folder: Path) -> Dataset:
    """The features of `train`, as a data set of vectors with its classes."""
    images = train.source()

    def read(rows: Rows) -> Iterator[Record]:
        for batch in start.features(images.select(rows)):
            yield from map(Record, batch)

    format = ImageFormat(len(next(read(np.arange(1))).values), 1, 1, VECTOR)
    vectors = replace(images, read=read, format=format, prepared=False)
    parts = write_parts(
        {WHOLE: vectors}, folder / FEATURES, format, classes=train.classes
    )
    return parts[WHOLE]


def linear_head(frozen: Body, features: Dataset) -> Start:
    """It starts as the identity, on features of mean 0 and mean variance 1."""
    data, flat, standard, linear = (
        free_name(frozen.layers, f"head_{name}")
        for name in ("data", "input", "scale", "feature")
    )
    width, scale = features.format.channels, input_scale(features.std)
    layers = [
        LayerParameter(name=flat, type="Flatten", bottom=[data], top=[flat]),
        LayerParameter(name=standard, type="Scale", bottom=[flat], top=[standard]),
        LayerParameter(
            name=linear, type="InnerProduct", bottom=[standard], top=[linear]
        ),
    ]
    layers[1].MergeFrom(
        LayerParameter(param=[FIXED] * 2, scale_param={"bias_term": True})
    )
    layers[2].inner_product_param.num_output = width
    layers[2].inner_product_param.bias_term = False
    weights = {
        standard: [np.full(width, scale), -scale * np.array(features.mean)],
        linear: [np.eye(width, dtype=np.float32)],
    }
    body = Body(layers, data, linear)
    return Start(body, weights, features.format, [0.0] * width, 1.0)


def joined(frozen: Body, head: Body) -> Body:
    layers = deepcopy(head.layers)
    layers[0].bottom[0] = frozen.feature
    return Body([*frozen.layers, *layers], frozen.input, head.feature)
