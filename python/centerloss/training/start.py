"""The net that a run starts from, with its weights and the input that they expect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import caffe
from caffe.proto.caffe_pb2 import NetParameter
from centerloss.data.batches import read_batches
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat, Pixels
from centerloss.data.source import Source
from centerloss.errors import Error, NotFinite
from centerloss.nets import loading
from centerloss.nets.body import Body, build_body
from centerloss.nets.builder import input_scale
from centerloss.nets.filling import filled_net
from centerloss.nets.fine_tuning import for_format, with_batch_norm
from centerloss.nets.layers import input_layer
from centerloss.nets.pretrained import copy_weights, starting_weights
from centerloss.nets.weights import Weights, read_weights
from centerloss.recipe import CUSTOM, Recipe
from centerloss.run import CENTERS, Run

Floats = NDArray[np.float32]
_SAMPLE = 256  # Images that a net's statistics are taken from.
_BATCH_PIXELS = 200_000


@dataclass(frozen=True)
class Start:
    """The body's input is (pixels in `format` - `mean`) * `scale`."""

    body: Body
    weights: Weights  # Empty for a random start.
    format: ImageFormat
    mean: list[float]
    scale: float
    is_parents: bool = False  # Whether it computes the feature of a parent run.

    @classmethod
    def open(cls, recipe: Recipe, parent: Run | None, train: Dataset) -> "Start":
        format, mean, scale = train.format, train.mean, input_scale(train.std)
        if parent and recipe.backbone == CUSTOM:
            body = body_of(parent, parent.feature if recipe.freeze else None)
            stored = read_weights(parent.weights())
            stored = {x.name: stored[x.name] for x in body.layers if x.name in stored}
            body, weights, mean = for_format(
                body, stored, parent.format, parent.mean, parent.scale, format
            )
            return cls(body, weights, format, mean, parent.scale, is_parents=True)

        start = cls(build_body(recipe, format), {}, format, mean, scale)
        if recipe.weights == "none":
            return start
        if parent is None:
            weights, their_mean, their_scale = starting_weights(recipe, format.channels)
        else:
            weights, their_mean = read_weights(parent.weights()), parent.mean
            their_scale = parent.scale
        if their_mean and their_scale and len(their_mean) == format.channels:
            start = replace(start, mean=their_mean, scale=their_scale)
        caffe.set_random_seed(recipe.seed)
        net = loading.make_net(start._proto, fill=True)
        fresh = copy_weights(weights, net, (), recipe.weights)
        if fresh and recipe.freeze:
            raise Error(f"--freeze would keep layer {fresh[0]} at its random start")
        own = {k: [blob.read().copy() for blob in net.params[k]] for k in fresh}
        is_parents = parent is not None and not fresh and body_of(parent) == start.body
        return replace(start, weights=weights | own, is_parents=is_parents)

    def as_input(self, data: Dataset) -> Dataset:
        """`data` with the mean and deviation that the net's data layer is to use."""
        return replace(data, mean=self.mean, std=1 / self.scale)

    def with_batch_norm(self, train: Source) -> "Start":
        """The same function, with live BatchNorm layers that fit `train`."""
        batches = read_batches(sample_of(train), self.format)
        inputs = np.concatenate([self._inputs(batch.pixels) for batch in batches])
        body, weights = with_batch_norm(self.body, self.weights, inputs)
        return replace(self, body=body, weights=weights)

    def features(self, source: Source) -> Iterator[Floats]:
        """The features of `source`, in order, a batch at a time."""
        net, body = filled_net(self._proto, self.weights, "the start"), self.body
        with loading.caffe_log():
            net.share_memory(keep=[body.feature])
        size = min(_BATCH_PIXELS // (self.format.height * self.format.width) + 1, 256)
        for batch in read_batches(source, self.format, size):
            inputs = self._inputs(batch.pixels)
            (features,) = loading.forward(
                net, body.input, inputs, [body.feature]
            ).values()
            if not np.isfinite(features).all():
                raise NotFinite("the starting model gives features that are not finite")
            yield features

    def _inputs(self, pixels: Pixels) -> Floats:
        mean = np.array(self.mean, np.float32)[:, None, None]
        return np.asarray((pixels - mean) * np.float32(self.scale), np.float32)

    @property
    def _proto(self) -> NetParameter:
        first = input_layer(self.body.input, self.format.shape)
        return NetParameter(layer=[first, *self.body.layers])


def sample_of(source: Source) -> Source:
    return source.select(np.random.default_rng(0).permutation(len(source))[:_SAMPLE])


def body_of(run: Run, feature: str | None = None) -> Body:
    """A run's net up to `feature`; by default to its neck, if it was trained here."""
    feature = feature or (run.tables[CENTERS].input if run.recipe else run.feature)
    layers = loading.up_to(run.deploy(), [feature]).layer
    return Body([each for each in layers if each.type != "Input"], run.input, feature)
