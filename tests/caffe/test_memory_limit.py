"""A net that cannot fit is refused with its need, before that memory is taken."""

import re
import sys

import numpy as np
import pytest
from rig import data_layer, inputs, linear, run, write_lmdb, write_solver

CHAIN = "".join(
    f'layer {{ name: "{i}" type: "TanH" bottom: "{i - 1 if i else "x"}" top: "{i}" }}'
    for i in range(2000)
)
SCRIPT = """
import re, resource, caffe
def megabytes(name):
    status = open("/proc/self/status").read()
    return int(re.search(name + r":\\s*(\\d+)", status)[1]) >> 10
caffe.log_to_file("/dev/null")
resource.setrlimit(resource.RLIMIT_AS, ((megabytes("VmSize") + {room}) << 20,) * 2)
before = megabytes("VmHWM")
try:
    {action}
except caffe.Error as error:
    print(error)
print(megabytes("VmHWM") - before)
"""


def refusal(folder, action, room):
    """The gigabytes that were asked for, and the megabytes that were taken."""
    script = SCRIPT.format(action=action, room=room)
    said = run(sys.executable, "-c", script, cwd=folder, check=True).stdout
    return float(re.search(r"at least (\S+) GB", said)[1]), int(said.split()[-1])


@pytest.mark.parametrize("source", ["reshaped input", "database"])
def test_activations_of_terabytes(tmp_path, source):
    write_lmdb(tmp_path / "db", np.ones((1, 1000)), [0])
    first, reshape = data_layer("db", 10**5), ""
    if source == "reshaped input":
        first, reshape = inputs((1, 1000)), "net.blobs['x'].reshape(10**5, 1000);"
    (tmp_path / "net").write_text(first + CHAIN)
    action = f"net = caffe.Net('net', caffe.TEST); {reshape} net.forward()"
    needed, taken = refusal(tmp_path, action, room=4000)
    assert needed == pytest.approx(2000 * 0.4, rel=0.01)
    assert taken < 100


def test_weights_and_their_history(tmp_path):
    wide = linear("a", "x", 10**4).replace("xavier", "constant")
    write_solver(tmp_path, inputs((1, 2500)) + wide)
    action = "caffe.get_solver('solver.prototxt')"
    assert refusal(tmp_path, action, room=250)[0] == 0.2
    assert refusal(tmp_path, action, room=80)[0] == 0.1
