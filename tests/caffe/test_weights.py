"""Models from other forks load, and ones that would leave a net untrained do not."""

import numpy as np
import pytest
from rig import (
    center_loss,
    data_layer,
    inputs,
    joint_head,
    linear,
    make_net,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_lmdb,
)

import caffe
from caffe.proto import caffe_pb2

WEIGHTS = np.arange(6, dtype="f").reshape(2, 3)
BLOBS = [caffe.io.array_to_blobproto(values) for values in (WEIGHTS, np.ones(2))]


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


@pytest.mark.parametrize("payload", [b"\x08\x03", b"a name, not a message", b"\xff"])
@pytest.mark.parametrize("generation", ["layer", "layers"])
def test_whatever_a_fork_put_in_a_layer(tmp_path, generation, payload):
    model = caffe_pb2.NetParameter()
    layer = getattr(model, generation).add(name="a", blobs=BLOBS).SerializeToString()
    first = {"layer": 8, "layers": 7}[generation]
    for number in [*range(first, 400), 2016, 2**29 - 1]:
        layer += field(number, payload)
    number = model.DESCRIPTOR.fields_by_name[generation].number
    (tmp_path / "model").write_bytes(field(number, layer) + field(6, payload))
    net = make_net(tmp_path, inputs() + linear("a", "x", 2))
    net.copy_from(tmp_path / "model")
    assert np.array_equal(net.params["a"][0].data, WEIGHTS)


def test_model_cut_anywhere_in_a_layer_is_refused(tmp_path):
    whole = caffe_pb2.NetParameter(layer=[{"name": "a", "blobs": BLOBS}])
    data = whole.SerializeToString()
    net = make_net(tmp_path, inputs() + linear("a", "x", 2))
    before = parameters(net)
    for size in range(len(data)):
        (tmp_path / "model").write_bytes(data[:size])
        with pytest.raises(caffe.Error, match="cut off"):
            net.copy_from(tmp_path / "model")
    whole.layer[0].blobs[1].ClearField("data")
    (tmp_path / "model").write_bytes(whole.SerializeToString())
    with pytest.raises(caffe.Error, match="0 of the 2 weights of layer 'a'"):
        net.copy_from(tmp_path / "model")
    assert np.array_equal(parameters(net), before)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights_that_match_no_layer(tmp_path, save):
    model = tmp_path / "model"
    getattr(make_net(tmp_path, inputs() + linear("fc", "x", 2)), save)(model)
    for layer, name in [(linear("a", "x", 2), "a"), (center_loss(), "center")]:
        with pytest.raises(caffe.Error, match=f"match no layer.*: fc.*: {name}"):
            make_net(tmp_path, inputs() + layer).copy_from(model)


def test_solver_takes_a_model_that_only_its_train_net_needs(tmp_path):
    teacher = make_net(tmp_path, inputs() + linear("teacher", "x", 2))
    teacher.save(tmp_path / "model")
    only = linear("teacher", "x", 2).replace("top:", "include { phase: TRAIN } top:")
    extra = f'weights: "{tmp_path}/model" test_iter: 1 test_interval: 9'
    solver = make_solver(tmp_path, inputs() + only + joint_head(), extra)
    assert np.array_equal(parameters(solver.net)[:8], parameters(teacher))
    with pytest.raises(caffe.Error, match="match no layer"):
        make_solver(tmp_path, inputs() + joint_head(), extra)


def test_caffe_test_scores_no_random_weights(tmp_path):
    layers = data_layer(write_lmdb(tmp_path / "db", *random_batch(0)), 4) + joint_head()
    make_net(tmp_path, layers).save(tmp_path / "model")
    files = "-model", tmp_path / "net.prototxt", "-weights", tmp_path / "model"
    make_net(tmp_path, layers.replace('name: "score"', 'name: "renamed"'))
    result = run_caffe("test", *files, "-iterations", 1)
    assert result.returncode == 1
    assert "has no weights for: renamed." in result.stderr
