"""The installed commands: `caffe` and Caffe's other tools."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from caffe import _caffe, mpi


def main() -> int:
    """Run the caffe tool inside Python, for the sake of Python layers and MPI."""
    try:
        status = _run_caffe()
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        # Only in a user's Python layer does the place of an error matter.
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if isinstance(error, _caffe.Error) or place.parent == Path(__file__).parent:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        else:
            traceback.print_exception(error)
        status = 1
    # A Python layer's loader may run on, and the interpreter would wait for it.
    for child in multiprocessing.active_children():
        child.terminate()
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        mpi.world()._leave(status)
        os._exit(status)
    return status


def _run_caffe() -> int:
    # Python would only note a Ctrl-C, which `caffe test` never looks at.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with mpi.world() as world:
        if world.size > 1 and "train" not in sys.argv:
            raise _caffe.Error("Only `caffe train` runs under mpirun.")
        if world.rank:
            sys.argv.append("-minloglevel=1")
        arguments = [os.fsencode(argument) for argument in sys.argv]
        return _caffe._run_tool(arguments, world if world.size > 1 else None)
