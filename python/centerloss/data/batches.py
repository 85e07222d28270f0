"""Decoding a source into batches of pixels, in order, on every core."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from centerloss.data.images import AnyImage, ImageFormat, Pixels
from centerloss.data.index import Hashes, hash_pixels
from centerloss.data.source import Rows, Source
from centerloss.errors import Error
from centerloss.preparation.prepare import ImageError

_START_SECONDS = 0.2
_BATCH_BYTES, _ENCODED_BYTES = 1 << 20, 16 << 20
_Decoded = tuple[Pixels, dict[int, str]]  # With a reason for each row that failed.


class UnreadableImage(Error):
    """One image of a source could not be decoded."""


@dataclass(frozen=True)
class Batch:
    rows: Rows
    pixels: Pixels  # One image for each row.
    unreadable: dict[int, str]  # A message for each row that was left out.

    @cached_property
    def hashes(self) -> Hashes:
        return hash_pixels(self.pixels)


def read_batches(
    source: Source,
    format: ImageFormat,
    size: int | None = None,
    skip_unreadable: bool = False,
    workers: int | None = None,
) -> Iterator[Batch]:
    """Decode `source`, staying no more than a few batches ahead of the caller."""
    size = size or min(_BATCH_BYTES // format.nbytes + 1, 256)
    groups = _groups(source.read(np.arange(len(source))), size)
    workers = 1 if len(source) <= size else workers
    done = 0
    for pixels, failures in _decode_all(groups, format, workers):
        rows = np.arange(done, done + len(pixels))
        unreadable = {
            done + row: f"cannot read {source.origin(done + row)}: {reason}"
            for row, reason in failures.items()
        }
        done += len(pixels)
        if failures:
            if not skip_unreadable:
                raise UnreadableImage(next(iter(unreadable.values())))
            rows, pixels = (np.delete(a, list(failures), 0) for a in (rows, pixels))
        yield Batch(rows, pixels, unreadable)
    if done != len(source):
        raise Error(f"{source.name} changed while it was being read")


def read_pixels(source: Source, rows: ArrayLike, format: ImageFormat) -> Pixels:
    """The pixels of any `rows`, in the order given."""
    wanted, places = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    pixels = np.empty((len(wanted), *format.shape), format.dtype)
    for batch in read_batches(source.select(wanted), format):
        pixels[batch.rows] = batch.pixels
    return pixels[places]


def _groups(images: Iterator[AnyImage], size: int) -> Iterator[list[AnyImage]]:
    """Of `size` images, or fewer where an archive's members are large."""
    group, held = [], 0
    for image in images:
        group.append(image)
        held += len(image) if isinstance(image, bytes) else 0
        if len(group) == size or held > _ENCODED_BYTES:
            yield group
            group, held = [], 0
    if group:
        yield group


def _decode_all(
    groups: Iterator[list[AnyImage]], format: ImageFormat, workers: int | None
) -> Iterator[_Decoded]:
    # OpenCV finds faces on threads of its own, which a fork would lose.
    alone = workers == 1 or format.fit == "face"
    alone |= multiprocessing.current_process().daemon
    began, decoding = time.perf_counter(), 0.0
    for group in groups:
        before = time.perf_counter()
        decoded = _decode(format, group)
        decoding += time.perf_counter() - before
        yield decoded
        # Workers pay only once decoding is most of a long job: beside a net that keeps
        # every core busy they slow it. Plain pixels cost more to send than to resize.
        worth = decoding > max(_START_SECONDS, (time.perf_counter() - began) / 2)
        if worth and not alone and isinstance(group[-1], str | Path | bytes):
            from caffe import cpu_count  # It knows a container's quota.

            if not (alone := (workers := workers or cpu_count()) == 1):
                yield from _decode_in_workers(groups, format, workers)


def _decode_in_workers(
    groups: Iterator[list[AnyImage]], format: ImageFormat, workers: int
) -> Iterator[_Decoded]:
    # Processes, as Pillow holds the GIL for most of a small image. Forked, as any
    # other way runs the caller's script again; the workers never touch Caffe.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    pending: deque[Future[_Decoded]] = deque()
    try:
        while True:
            for group in islice(groups, 2 * workers - len(pending)):
                pending.append(pool.submit(_decode, format, group))
            if not pending:
                return
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise Error("a process that decodes images died; memory may be short") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=follow, daemon=True).start()


def _decode(format: ImageFormat, images: list[AnyImage]) -> _Decoded:
    if (ready := format.stack(images)) is not None:
        return ready, {}
    pixels, failures = np.empty((len(images), *format.shape), format.dtype), {}
    for row, image in enumerate(images):
        try:
            pixels[row] = format.load(image)
        except ImageError as error:
            failures[row] = str(error)
    return pixels, failures
