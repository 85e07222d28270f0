"""Loads the extension module, and OpenMP with it, with short waits.

By default an idle thread spins for milliseconds. On a busy machine it then takes the
core from the thread that it waits for. OpenMP reads this setting only as it loads.
"""

import importlib
import os

_chosen = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
# Some tens of microseconds: most gaps between kernels, and little to waste.
SETTINGS = {} if _chosen else {"GOMP_SPINCOUNT": "1500"}

os.environ.update(SETTINGS)
try:
    importlib.import_module("caffe._caffe")
finally:
    for _name in SETTINGS:
        del os.environ[_name]
