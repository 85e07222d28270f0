"""The simulated card's settings and counts, which simulated_gpu/card/card.hpp lists."""

import ctypes
from contextlib import contextmanager

import pytest

import caffe

_LIBRARY = ctypes.CDLL(caffe._caffe.__file__)
PRESENT = hasattr(_LIBRARY, "simulated_gpu_set")
only = pytest.mark.skipif(not PRESENT, reason="needs the simulated card")


def _call(function, name, *values):
    function.restype = ctypes.c_double
    return function(name.encode(), *map(ctypes.c_double, values))


def count(name):
    return int(_call(_LIBRARY.simulated_gpu_count, name))


def reset_counts():
    _LIBRARY.simulated_gpu_reset_counts()


@contextmanager
def settings(**values):
    old = {k: _call(_LIBRARY.simulated_gpu_set, k, v) for k, v in values.items()}
    try:
        yield
    finally:
        for name, value in old.items():
            _call(_LIBRARY.simulated_gpu_set, name, value)
