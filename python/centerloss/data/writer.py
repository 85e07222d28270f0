"""Writing a source as a shuffled LMDB, with few of its pixels in memory at a time.

Each record goes to a random pile on disk. Each pile is then shuffled in memory,
appended to the LMDB and deleted. That is a uniform shuffle.
"""

import math
import mmap
import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

import lmdb
import numpy as np

from centerloss.data import index, records
from centerloss.data.batches import read_batches
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat, Pixels
from centerloss.data.source import WHOLE, Labels, Rows, Source
from centerloss.errors import Error
from centerloss.report import log, progress

PILE_BYTES = 32 << 20
_INDEX_BYTES = 128  # For each record, with an origin of ordinary length.


def write_parts(
    parts: Mapping[str, Source],
    folder: Path,
    format: ImageFormat,
    seed: int = 0,
    *,
    classes: Sequence[str] | None = None,
    skip_unreadable: bool = False,
    workers: int | None = None,
) -> dict[str, Dataset]:
    """Write each part into its `part_folder`.

    A class of `classes`, by default those of the first part, has the same label in
    every part. Other classes follow those, or stand alone if a part has no other.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _check_disk(folder, sum(map(len, parts.values())), format)
    written = {}
    for name, part in parts.items():
        part = part.compact()
        if classes is None:
            classes = part.classes
        elif part.classes != classes:
            known = set(classes)
            new = [name for name in part.classes if name not in known]
            if len(new) < len(part.classes):
                part = part.with_classes([*classes, *new])
        written[name] = _write_dataset(
            part, part_folder(folder, name), format, seed, skip_unreadable, workers
        )
    return written


def part_folder(folder: Path, part: str) -> Path:
    return folder if part == WHOLE else folder / part


def disk_needed(images: int, format: ImageFormat) -> int:
    """An upper estimate of the bytes that the LMDB and the piles take at their peak."""
    page = mmap.PAGESIZE
    # Each float has a tag byte of its own.
    record = format.nbytes + format.channels * format.is_vector + 64
    # LMDB packs small records into pages, and gives a large one pages of its own.
    packed = page // record
    stored = page / packed if packed > 1 else math.ceil(record / page) * page + 64
    return int(images * stored * 1.05) + min(images * record, 2 * PILE_BYTES) + 2**20


def _check_disk(folder: Path, images: int, format: ImageFormat) -> None:
    needed = disk_needed(images, format) + images * _INDEX_BYTES
    if needed > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"{images:,} images at {format.width}x{format.height} need "
            f"{needed / 1e9:.1f} GB, and the output's disk has {free / 1e9:.1f} GB "
            "free; make room, or choose another folder or a smaller --size"
        )


class _Statistics:
    """Sums of the values seen so far, which are exact for pixels."""

    def __init__(self, channels: int) -> None:
        self.values, self.squares = 0, 0.0
        self.sums = np.zeros(channels)

    def add(self, batch: Pixels) -> None:
        self.values += batch[:, 0].size
        # The narrowest types that hold a row's sums are several times faster.
        square, row = (
            (np.uint16, np.uint32) if batch.dtype == np.uint8 else (float,) * 2
        )
        self.sums += batch.sum(axis=3, dtype=row).sum(axis=(0, 2), dtype=float)
        squares = np.square(batch, dtype=square).sum(axis=3, dtype=row)
        self.squares += float(squares.sum(dtype=float))

    def mean_and_std(self) -> tuple[list[float], float]:
        mean = self.sums / self.values
        variance = self.squares / (self.values * len(mean)) - np.mean(mean**2)
        return mean.tolist(), math.sqrt(max(variance, 0))


def _write_dataset(
    source: Source,
    folder: Path,
    format: ImageFormat,
    seed: int,
    skip_unreadable: bool,
    workers: int | None,
) -> Dataset:
    random = np.random.default_rng(seed)
    entry = np.dtype([("row", np.uint32), ("pixels", format.dtype, format.shape)])
    folder.mkdir(exist_ok=True)
    last = len(source) * entry.itemsize // PILE_BYTES
    piles = [folder / f"pile-{number}" for number in range(last + 1)]
    hashes = np.zeros(len(source), np.uint64)
    skipped, statistics = source.skipped.copy(), _Statistics(format.channels)

    with progress("reading", len(source), "image") as bar:
        for batch in read_batches(source, format, None, skip_unreadable, workers):
            for message in batch.unreadable.values():
                log.warning("skipped: %s", message)
                skipped["unreadable images"] += 1
            entries = np.empty(len(batch.rows), entry)
            entries["row"], entries["pixels"] = batch.rows, batch.pixels
            chosen = random.integers(len(piles), size=len(entries))
            for pile in set(chosen.tolist()):
                with piles[pile].open("ab") as file:
                    file.write(entries[chosen == pile].data)
            hashes[batch.rows] = batch.hashes
            statistics.add(batch.pixels)
            bar.update(len(batch.rows) + len(batch.unreadable))
    if not statistics.values:
        raise Error(f"none of the images of {source.name} could be read")

    try:
        filled = filter(Path.exists, piles)
        order = _append_piles(folder, filled, entry, source.labels, format, random)
    except lmdb.Error as error:
        raise Error(f"cannot write the LMDB: {error}") from error
    index.write_index(folder, source, hashes, order)
    labels = source.labels[order]
    dataset = Dataset(
        folder.resolve(),
        source.classes,
        np.bincount(labels[labels >= 0], minlength=len(source.classes)).tolist(),
        format,
        *statistics.mean_and_std(),
        dict(skipped),
        int((labels < 0).sum()),
        index.digest(source.classes, labels, hashes[order]),
        sorted(source.numbering()),
    )
    dataset.save()
    return dataset


def _append_piles(
    folder: Path,
    piles: Iterable[Path],
    entry: np.dtype[np.void],
    labels: Labels,
    format: ImageFormat,
    random: np.random.Generator,
) -> Rows:
    """Write the LMDB, and return the source's row for each of its records."""
    order, written = [], 0
    with (
        records.create(folder, 2 * disk_needed(len(labels), format)) as database,
        progress("shuffling", len(labels), "image") as bar,
    ):
        for pile in piles:
            entries = np.fromfile(pile, entry)
            pile.unlink()
            places = random.permutation(len(entries))
            order.append(entries["row"][places])
            pixels = map(entries["pixels"].__getitem__, places.tolist())
            values = records.serialize(pixels, labels[order[-1]].tolist(), format)
            keys = map(records.KEY.__mod__, count(written))
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(
                    zip(keys, values, strict=False), append=True
                )
            written += len(entries)
            bar.update(len(entries))
        database.sync(True)
    return np.concatenate(order).astype(np.int64)
