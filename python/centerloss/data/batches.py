"""Decoding samples into batches of pixels, in order, on every core."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from centerloss.data.images import AnyImage, ImageFormat, Pixels
from centerloss.data.source import Sample
from centerloss.errors import Error

_START_SECONDS = 0.2
_Decoded = tuple[Pixels, dict[int, str]]  # With a message for each row that failed.


class UnreadableImage(Error):
    """One image of a source could not be decoded."""


class Batch(NamedTuple):
    samples: list[Sample]
    pixels: Pixels  # One image for each sample.
    unreadable: list[str]  # One message for each image that was left out.


def load_batches(
    samples: Iterable[Sample],
    format: ImageFormat,
    size: int,
    skip_unreadable: bool = False,
    workers: int | None = None,
) -> Iterator[Batch]:
    """Decode `samples`, staying no more than a few batches ahead of the caller."""
    stream = iter(samples)
    groups = iter(lambda: list(islice(stream, size)), [])
    workers = workers or len(os.sched_getaffinity(0))
    for group, (pixels, failures) in _decode_all(groups, format, workers):
        if failures:
            if not skip_unreadable:
                raise UnreadableImage(next(iter(failures.values())))
            group = [sample for row, sample in enumerate(group) if row not in failures]
            pixels = np.delete(pixels, list(failures), axis=0)
        yield Batch(group, pixels, list(failures.values()))


def _decode_all(
    groups: Iterator[list[Sample]], format: ImageFormat, workers: int
) -> Iterator[tuple[list[Sample], _Decoded]]:
    alone = workers == 1 or multiprocessing.current_process().daemon
    began, decoding = time.perf_counter(), 0.0
    for group in groups:
        before = time.perf_counter()
        decoded = _decode(format, [sample.image for sample in group])
        decoding += time.perf_counter() - before
        yield group, decoded
        # Workers pay only once decoding is most of a long job: beside a net that keeps
        # every core busy they slow it. Plain pixels cost more to send than to resize.
        worth = decoding > max(_START_SECONDS, (time.perf_counter() - began) / 2)
        if worth and not alone and isinstance(group[-1].image, Path | bytes):
            yield from _decode_in_workers(groups, format, workers)


def _decode_in_workers(
    groups: Iterator[list[Sample]], format: ImageFormat, workers: int
) -> Iterator[tuple[list[Sample], _Decoded]]:
    # Processes, as Pillow holds the GIL for most of a small image. Forked, as any
    # other way runs the caller's script again; the workers never touch Caffe.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    pending: deque[tuple[list[Sample], Future[_Decoded]]] = deque()
    try:
        while True:
            for group in islice(groups, 2 * workers - len(pending)):
                images = [sample.image for sample in group]
                pending.append((group, pool.submit(_decode, format, images)))
            if not pending:
                return
            group, future = pending.popleft()
            yield group, future.result()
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
    pixels, failures = np.empty((len(images), *format.shape), np.uint8), {}
    for row, image in enumerate(images):
        try:
            pixels[row] = format.load(image)
        except Error as error:
            failures[row] = str(error)
    return pixels, failures
