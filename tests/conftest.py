import gc
import os
import signal
from pathlib import Path

import pytest
import simulated_card
from hypothesis import HealthCheck, settings

import caffe

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
caffe.log_to_file(os.devnull)
# Full single precision in cuDNN, so that a card is held to the CPU's tolerances.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
# A shell's background job ignores SIGINT, so a test of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a card, real or simulated")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not caffe.gpu_count():
        pytest.skip("needs a card: `make test-simulated` runs it on a simulated one")


def pytest_sessionfinish(session):
    if simulated_card.PRESENT and session.exitstatus == 0:
        gc.collect()
        # A thread keeps cuBLAS's and cuRAND's handles, and room for its results.
        left = [simulated_card.count(kind) for kind in ("handles", "allocations")]
        if left[0] > 2 or left[1] > 1:
            pytest.exit("{} handles and {} allocations leaked".format(*left), 1)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        caffe.set_mode_gpu()
    yield request.param
    caffe.set_mode_cpu()


@pytest.fixture
def log(tmp_path):
    """The file that Caffe logs to during this test."""
    caffe.log_to_file(tmp_path / "log")
    yield tmp_path / "log"
    caffe.log_to_file(os.devnull)


@pytest.fixture
def build():
    if "CAFFE_BUILD" not in os.environ:
        pytest.skip("needs CAFFE_BUILD, the build folder, which `make test` sets")
    return Path(os.environ["CAFFE_BUILD"]).resolve()
