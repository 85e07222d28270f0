"""The engine against Caffe's own layers, on seeded random convolutions and graphs.

`make test-random` sets RANDOM_SCALE, which multiplies the number of each.
"""

import os
import sys

import pytest
import random_cases
from rig import run

import caffe

SCALE = int(os.environ.get("RANDOM_SCALE", "1"))
HOSTS = {
    "thread limit": {"OMP_NUM_THREADS": "4", "OMP_THREAD_LIMIT": "2"},
    "dynamic threads": {"OMP_NUM_THREADS": "4", "OMP_DYNAMIC": "true"},
    "no teams": {"OMP_NUM_THREADS": "2", "OMP_MAX_ACTIVE_LEVELS": "0"},
    "oneDNN, as with AMX": {"CAFFE_ENGINE": "ONEDNN"},
    "AVX2": {"ONEDNN_MAX_CPU_ISA": "AVX2"},
    "SSE4.1": {"ONEDNN_MAX_CPU_ISA": "SSE41"},
}


def seeds(name, share, place):
    """Each test has seeds of its own."""
    first = 10**6 * (10 * place + list(random_cases.CASES).index(name))
    return range(first, first + share * SCALE * (8 if name == "convolution" else 1))


@pytest.mark.parametrize("name", random_cases.CASES)
def test_on_this_cpu(tmp_path, name):
    random_cases.run_case(name, seeds(name, 25, 0), tmp_path)


@pytest.mark.parametrize("name", ["convolution", "shared_memory"])
@pytest.mark.parametrize("host", HOSTS)
def test_on_another_host(name, host):
    own = seeds(name, 6, 1 + list(HOSTS).index(host))
    command = sys.executable, random_cases.__file__, name, own.start, own.stop
    result = run(*command, env=os.environ | HOSTS[host], timeout=120 * SCALE)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", random_cases.CASES)
@pytest.mark.parametrize("engine", ["DEFAULT", "GRAPH"])
def test_on_a_gpu(tmp_path, monkeypatch, name, engine):
    monkeypatch.setenv("CAFFE_ENGINE", engine)
    caffe.set_mode_gpu()
    try:
        random_cases.run_case(
            name, seeds(name, 4, 8 + (engine == "GRAPH")), tmp_path, "gpu"
        )
    finally:
        caffe.set_mode_cpu()
