"""Writing a source as a shuffled LMDB, in memory that does not grow with it.

Samples are dealt at random into piles on disk. Each pile is then shuffled in memory,
appended to the LMDB and deleted. That is a uniform shuffle, and training reads the
result from front to back.
"""

import math
import mmap
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import lmdb
import numpy as np

from caffe.proto import caffe_pb2
from centerloss.data.batches import load_batches
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat, Pixels
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.report import log, progress

PILE_BYTES = 32 << 20
_BATCH_BYTES = 1 << 20


def disk_needed(images: int, format: ImageFormat) -> int:
    """An upper estimate of the bytes that writing a data set takes at its peak."""
    page = mmap.PAGESIZE
    record = math.prod(format.shape) + 64
    # LMDB packs small records into pages, and gives a large one pages of its own.
    packed = page // record
    stored = page / packed if packed > 1 else math.ceil(record / page) * page + 64
    return int(images * stored * 1.05) + min(images * record, 2 * PILE_BYTES) + 2**20


def check_disk(folder: Path, images: int, format: ImageFormat) -> None:
    needed, free = disk_needed(images, format), shutil.disk_usage(folder).free
    if needed > free:
        raise Error(
            f"{images:,} images at {format.width}x{format.height} need "
            f"{needed / 1e9:.1f} GB, and the output's disk has {free / 1e9:.1f} GB "
            "free; make room, or choose another folder or a smaller --size"
        )


class _Statistics:
    """Exact sums of the pixels seen so far."""

    def __init__(self, channels: int) -> None:
        self.images = self.pixels = self.squares = self.darkest = 0
        self.sums = np.zeros(channels, np.int64)

    def add(self, batch: Pixels) -> None:
        self.images += len(batch)
        self.pixels += batch[:, 0].size
        self.sums += batch.sum(axis=3, dtype=np.uint32).sum(axis=(0, 2), dtype=np.int64)
        squares = np.square(batch, dtype=np.uint16).sum(axis=3, dtype=np.uint32)
        self.squares += int(squares.sum())
        self.darkest += int(batch.min(axis=(1, 2, 3)).sum())

    def mean_and_std(self) -> tuple[list[float], float]:
        mean = self.sums / self.pixels
        variance = self.squares / (self.pixels * len(mean)) - np.mean(mean**2)
        return mean.tolist(), math.sqrt(max(variance, 0))


def write_dataset(
    source: Source,
    folder: Path,
    classes: Sequence[str],
    format: ImageFormat,
    seed: int = 0,
    skip_unreadable: bool = False,
    workers: int | None = None,
) -> Dataset:
    """Write `source` into `folder`, with labels that index `classes`."""
    total, random = source.counts.total(), np.random.default_rng(seed)
    record = np.dtype([("label", np.int32), ("pixels", np.uint8, format.shape)])
    folder.mkdir(exist_ok=True)
    piles = [
        folder / f"pile-{i}" for i in range(total * record.itemsize // PILE_BYTES + 1)
    ]
    labels = {name: label for label, name in enumerate(classes)}
    counts: Counter[str] = Counter()
    skipped, statistics = source.skipped.copy(), _Statistics(format.channels)
    size = min(_BATCH_BYTES // record.itemsize + 1, 256)

    with progress("reading", total, "image") as bar:
        for batch in load_batches(
            source.samples(), format, size, skip_unreadable, workers
        ):
            for message in batch.unreadable:
                log.warning("skipped: %s", message)
                skipped["unreadable images"] += 1
            names = [sample.label for sample in batch.samples]
            records = np.empty(len(names), record)
            records["label"] = [labels[name] for name in names]
            records["pixels"] = batch.pixels
            dealt = random.integers(len(piles), size=len(records))
            for pile in np.unique(dealt):
                with piles[pile].open("ab") as file:
                    file.write(records[dealt == pile].data)
            counts.update(names)
            statistics.add(batch.pixels)
            bar.update(len(names) + len(batch.unreadable))
    if not counts:
        raise Error("none of the images could be read")

    try:
        _append_piles(folder, filter(Path.exists, piles), record, total, format, random)
    except lmdb.Error as error:
        raise Error(f"cannot write the LMDB: {error}") from error
    dataset = Dataset(
        folder,
        list(classes),
        [counts[name] for name in classes],
        replace(format, ink=statistics.darkest // statistics.images),
        *statistics.mean_and_std(),
        dict(skipped),
    )
    dataset.save()
    return dataset


def _append_piles(
    folder: Path,
    piles: Iterable[Path],
    record: np.dtype[np.void],
    total: int,
    format: ImageFormat,
    random: np.random.Generator,
) -> None:
    channels, height, width = format.shape
    map_size, written = 2 * disk_needed(total, format), 0
    with (
        lmdb.open(str(folder), map_size=map_size, sync=False, mode=0o666) as database,
        progress("shuffling", total, "image") as bar,
    ):
        for pile in piles:
            records = np.fromfile(pile, record)
            pile.unlink()
            labels, pixels = records["label"].tolist(), records["pixels"]
            with database.begin(write=True) as transaction:
                for row in random.permutation(len(records)).tolist():
                    # A message that is reused keeps every value it was ever given.
                    datum = caffe_pb2.Datum(
                        channels=channels, height=height, width=width
                    )
                    datum.label, datum.data = labels[row], pixels[row].tobytes()
                    key = b"%010d" % written
                    transaction.put(key, datum.SerializeToString(), append=True)
                    written += 1
            bar.update(len(records))
        database.sync(True)
