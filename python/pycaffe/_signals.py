"""What a rank does when its job is told to end."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred(on_stop: Callable[[], None], rescue: Callable[[], None]) -> Iterator[None]:
    """Turn SIGINT and SIGTERM into calls of `on_stop`.

    Open MPI ends a job with SIGCONT, SIGTERM and SIGKILL, a second or less apart, and
    a step may take longer than that. So SIGCONT calls `rescue` at once, on a thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Python gives signals to the main thread alone.
        return
    with ExitStack() as undo:

        def handle(number: int, action: Callable[[], None]) -> None:
            old = signal.signal(number, lambda *_: action())
            undo.callback(signal.signal, number, old or signal.SIG_DFL)

        handle(signal.SIGTERM, on_stop)
        if callable(signal.getsignal(signal.SIGINT)):  # Else `caffe train` has it.
            handle(signal.SIGINT, on_stop)
        handle(signal.SIGCONT, lambda: None)

        # Handlers wait for the step to end, but this pipe is written to at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        watcher = threading.Thread(target=_watch, args=(reader, rescue))
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(os.close, writer)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        yield


def _watch(reader: int, rescue: Callable[[], None]) -> None:
    with open(reader, "rb", buffering=0) as numbers:
        while received := numbers.read(64):
            if signal.SIGCONT in received:
                rescue()
