"""The features of a whole source, kept on disk so that memory stays bounded."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from centerloss.data.batches import Batch
from centerloss.data.index import Hashes
from centerloss.data.source import Source
from centerloss.inference.feature_net import Features
from centerloss.metrics.arrays import Floats, Labels, Mask, blocks


class Output(NamedTuple):
    batch: Batch
    blobs: Mapping[str, Features]  # A row for each of the batch's rows.


@dataclass(frozen=True)
class Embedded:
    source: Source  # The records that have a row here.
    rows: Labels  # Where those were in the source that was read.
    hashes: Hashes
    blobs: Mapping[str, Floats]
    feature: str

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def features(self) -> Floats:
        return self.blobs[self.feature]

    def select(self, mask: Mask) -> "Embedded":
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        parts = (
            {name: values[kept[part]] for name, values in self.blobs.items()}
            for part in blocks(len(kept))
        )
        source, rows, hashes = self.source.select(kept), self.rows, self.hashes
        return Embedded(source, rows[kept], hashes[kept], _spool(parts), self.feature)


def gather(source: Source, outputs: Iterable[Output], feature: str) -> Embedded:
    rows, hashes = [], []

    def parts() -> Iterable[Mapping[str, Floats]]:
        for batch, blobs in outputs:
            rows.append(batch.rows)
            hashes.append(batch.hashes)
            yield blobs

    blobs, kept = _spool(parts()), np.concatenate(rows)
    return Embedded(source.select(kept), kept, np.concatenate(hashes), blobs, feature)


def _spool(parts: Iterable[Mapping[str, Floats]]) -> dict[str, Floats]:
    files: dict[str, tuple[Any, int]] = {}
    with ExitStack() as stack:
        for part in parts:
            for name, values in part.items():
                if name not in files:
                    file = stack.enter_context(tempfile.TemporaryFile())
                    files[name] = file, values.shape[1]
                files[name][0].write(values.data)
        for file, _ in files.values():
            file.flush()
        return {
            name: np.asarray(np.memmap(file, np.float32, "r")).reshape(-1, width)
            for name, (file, width) in files.items()
        }
