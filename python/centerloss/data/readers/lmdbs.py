"""One of our data sets, or an LMDB from Caffe's `convert_imageset`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from centerloss.data import dataset, records
from centerloss.data.images import VECTOR, AnyImage, ImageFormat, Record
from centerloss.data.readers.streams import pick
from centerloss.data.source import Rows, Source


def open_lmdb(path: Path) -> Source:
    if (path / dataset.MARKER).is_file():
        return dataset.Dataset.open(path).source()

    def read(rows: Rows) -> Iterator[AnyImage]:
        return (records.image_of(d, path) for d in pick(records.all_datums(path), rows))

    labels = np.fromiter((datum.label for datum in records.all_datums(path)), np.int32)
    first, format = next(read(np.arange(1)), None), None
    if isinstance(first, Record) and first.values.ndim == 1:
        format = ImageFormat(len(first.values), 1, 1, VECTOR)
    return Source.of(path, labels, lambda row: f"{path}#{row}", read, format=format)
