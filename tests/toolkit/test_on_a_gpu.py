"""The commands with --gpu, against the same commands on the CPU."""

import numpy as np
import pytest
from samples import TINY, flags, run_cli

import caffe
import centerloss

pytestmark = pytest.mark.gpu
SHORT = TINY | {"steps": 4}


@pytest.fixture(autouse=True)
def back_to_the_cpu():
    yield
    caffe.set_mode_cpu()


def test_a_run_on_the_card_embeds_as_one_on_the_cpu(data, photos, tmp_path):
    images = sorted((photos / "new").glob("*/*"))[:6]
    features = {}
    for name, more in ("cpu", []), ("gpu", ["--gpu"]):
        run_cli("train", data, tmp_path / name, *flags(SHORT), *more)
        features[name] = centerloss.Model(tmp_path / name, gpu=bool(more)).embed(images)
    np.testing.assert_allclose(features["gpu"], features["cpu"], rtol=1e-3, atol=1e-4)


def test_bfloat16_needs_no_graphs(data, tmp_path):
    caffe.set_mode_gpu()
    if not caffe._caffe.has_bfloat16():
        pytest.skip("needs compute capability 8.0")
    options = [*flags(SHORT), "--gpu", "--precision", "bf16"]
    done = run_cli("train", data, tmp_path / "run", *options)
    assert "float32" not in done.stderr
    assert "Using float32" not in (tmp_path / "run/caffe.log").read_text()
