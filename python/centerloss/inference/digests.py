"""Digests, which tie a threshold or a gallery to the features that it was made of."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from centerloss.nets.weights import Weights
from centerloss.run import Run


class Digests(NamedTuple):
    features: str  # Of everything that changes a feature.
    version2: str  # What format version 2 stored: the size, mean, scale and weights.


def digests_of(run: Run, net: Any, weights: Weights) -> Digests:
    """`net` has the layers that make the features, so class tables do not count."""
    numbers = np.array([*run.format.shape, *run.mean, run.scale])
    blobs = [blob for layer in net.layer for blob in weights.get(layer.name, ())]
    version2 = digest_arrays([numbers, *blobs])
    # Without its defaults, so that a field added later changes no stored digest.
    format = {
        field.name: value
        for field in fields(run.format)
        if (value := getattr(run.format, field.name)) != field.default
    }
    about = [version2, format, run.input, run.feature]
    digest = xxhash.xxh3_64(json.dumps(about, sort_keys=True).encode())
    for layer in net.layer:
        digest.update(layer.SerializeToString(deterministic=True))
    return Digests(digest.hexdigest(), version2)


def digest_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
