"""Loads the extension module, and OpenMP with it, with short waits.

By default an idle thread spins for milliseconds. On a busy machine it then takes the
core from the thread that it waits for. OpenMP reads this setting only as it loads.
"""

import importlib
import os

_chosen = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
if not _chosen:
    os.environ["GOMP_SPINCOUNT"] = "1500"  # As in src/caffe/system/threads.cpp.
try:
    importlib.import_module("caffe._caffe")
finally:
    if not _chosen:
        del os.environ["GOMP_SPINCOUNT"]
