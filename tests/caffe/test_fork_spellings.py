"""Files written for other forks of Caffe; docs/forks.md has the table."""

import numpy as np
import pytest
from reference import Reference
from rig import center_loss, centers, close, inputs, make_net, random_batch

import caffe
from caffe.proto import caffe_pb2

FILLED = 'center_filler { type: "xavier" } '
FORMS = {
    "caffe-face": (
        "num_output: 5",
        "param { lr_mult: 1 decay_mult: 2 } loss_weight: 0.008",
        {"loss_weight": 0.008},
        "lr_mult and decay_mult do not apply",
    ),
    "frozen": (
        "num_output: 5",
        "param { lr_mult: 0 decay_mult: 0 }",
        {"alpha": 0},
        "freezes",
    ),
    "not the solver's": (
        "num_output: 5 alpha: 0.2",
        "param { lr_mult: 0 }",
        {"alpha": 0.2},
        "alpha: 0.2",
    ),
    "inner weight": (
        "num_output: 5 loss_weight: 0.25",
        "",
        {"loss_weight": 0.25},
        "loss_weight: 0.25",
    ),
    "cluster_num": (
        "cluster_num: 5 alpha: 0.4 loss_weight: 0.5",
        "",
        {"alpha": 0.2, "loss_weight": 0.5, "normalization": "NONE"},
        "normalization: NONE",
    ),
    "cluster_num's default": (
        "cluster_num: 5",
        "",
        {"alpha": 0.0015, "loss_weight": 0.003, "normalization": "NONE"},
        "loss_weight: 0.003",
    ),
    "margin": (
        'num_output: 5 margin: 1 type: L2 eps: 1e-5 distance_type: "L2"',
        'top: "count" loss_weight: [0.01, 0] param { lr_mult: 1 }',
        {"margin": 1, "loss_weight": 0.01},
        "do not apply",
    ),
}


@pytest.mark.parametrize(
    ("settings", "extra", "rule", "said"), FORMS.values(), ids=FORMS
)
def test_form_trains_as_the_table_says(tmp_path, log, settings, extra, rule, said):
    net = make_net(tmp_path, inputs() + center_loss(FILLED + settings, extra))
    reference = Reference(centers(net), **rule)
    x, y = random_batch(0)
    expected = reference.step(x, y)
    close(net.forward(x=x, y=y)["center"], expected.loss)
    np.testing.assert_allclose(net.backward()["x"], expected.gradient, rtol=1e-3)
    close(centers(net), reference.centers)
    [line] = [line for line in log.read_text().splitlines() if "; using " in line]
    assert said in line


def test_netspec_keyword_is_the_loss_weight(tmp_path):
    n = caffe.NetSpec()
    n.x, n.y = caffe.layers.Input(shape=({"dim": (8, 3)}, {"dim": [8]}), ntop=2)
    n.center = caffe.layers.CenterLoss(n.x, n.y, num_output=5, loss_weight=0.25)
    assert make_net(tmp_path, str(n.to_proto())).blob_loss_weights["center"] == 0.25


def test_a_model_without_centers_keeps_the_starting_ones(tmp_path):
    model = caffe_pb2.NetParameter(layer=[{"name": "center", "type": "CenterLoss"}])
    (tmp_path / "model").write_bytes(model.SerializeToString())
    net = make_net(tmp_path, inputs() + center_loss(FILLED + "cluster_num: 5"))
    start = centers(net).copy()
    net.copy_from(tmp_path / "model")
    assert np.array_equal(centers(net), start)


@pytest.mark.parametrize("tag", [b"\x9a\x09", b"\xea\xa6\x36"], ids=["147", "111213"])
def test_centers_load_whatever_field_number_the_fork_used(tmp_path, tag):
    saved = np.arange(15, dtype="f").reshape(5, 3)
    layer = caffe_pb2.LayerParameter(
        name="center", blobs=[caffe.io.array_to_blobproto(saved)]
    )
    layer.MergeFromString(tag + b"\x02\x08\x05")  # { num_output: 5 }
    model = caffe_pb2.NetParameter(layer=[layer])
    (tmp_path / "model").write_bytes(model.SerializeToString())
    net = make_net(tmp_path, inputs() + center_loss())
    net.copy_from(tmp_path / "model")
    assert np.array_equal(centers(net), saved)
