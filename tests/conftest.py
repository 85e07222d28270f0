import os
from pathlib import Path

import pytest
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


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        if not caffe.gpu_count():
            pytest.skip("needs a GPU build and a card")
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
