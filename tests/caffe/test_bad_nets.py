"""A user's mistake is an exception with a remedy, and loses nothing."""

import numpy as np
import pytest
from rig import (
    BIN,
    center_loss,
    centers,
    data_layer,
    feed,
    image_layer,
    inputs,
    joint_head,
    linear,
    make_net,
    make_solver,
    parameters,
    random_batch,
    run,
    run_caffe,
    write_images,
    write_lmdb,
    write_solver,
)

import caffe

CONVOLUTION = """layer { name: "conv" type: "Convolution" bottom: "x" top: "conv"
  convolution_param { num_output: 1 kernel_size: 1 %s } }"""


def layer(kind, settings):
    return f"""layer {{ name: "a" type: "{kind}" bottom: "x" top: "a"
      {kind.lower()}_param {{ {settings} }} }}"""


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ("", "", "num_output is 0"),
        ("num_output: 5 alpha: 1.5", "", "alpha is 1.5.*0 to 1"),
        ("num_output: 5 alpha: nan", "", "alpha is nan"),
        ("num_output: 5 margin: -1", "", "margin is -1"),
        ("num_output: 5 axis: 2", "", "axis is 2"),
        ("num_output: 5 axis: 0", "", "need 1 labels"),
        ("num_output: 5 type: COSINE margin: 2", "", "Give a cosine"),
        ('num_output: 5 distance_type: "L3"', "", 'Give "L2" or "L1"'),
        ("num_output: 5 cluster_num: 5", "", "Keep one"),
        ("num_output: 5 loss_weight: 0.5", "loss_weight: 2", "2 on the layer and 0.5"),
        ("num_output: 16777217", "", "exact only up to 16777216"),
        ("num_output: 16000000", "", "a feature of 1 to 134 values"),
    ],
)
def test_bad_setting(tmp_path, settings, extra, message):
    with pytest.raises(caffe.Error, match=rf"Layer 'center' \(CenterLoss\).*{message}"):
        make_net(tmp_path, inputs((8, 200)) + center_loss(settings, extra))


def test_two_layers_cannot_share_centers(tmp_path):
    first = center_loss(extra='param { name: "table" }')
    with pytest.raises(caffe.Error, match=r"'other'.*'table' with layer 'center'"):
        make_net(tmp_path, inputs() + first + first.replace('"center"', '"other"'))


@pytest.mark.parametrize(
    ("head", "layer"),
    [(center_loss(), "center"), (joint_head(), "softmax")],
    ids=["alone", "joint"],
)
@pytest.mark.parametrize(
    ("label", "message"),
    [
        (-1, "label -1.*ignore_label"),
        (5, "label 5.*1-based"),
        (3e9, "Raise num_output"),
        (2.5, "label 2.5.*whole"),
        (-0.5, "whole"),
        (np.nan, "label nan"),
        (np.inf, "label inf"),
    ],
)
def test_bad_label(tmp_path, device, head, layer, label, message):
    solver = make_solver(tmp_path, inputs() + head)
    x, y = random_batch(0)
    feed(solver.net, x, np.where(np.arange(8) == 6, label, y))
    before = parameters(solver.net)
    with pytest.raises(ValueError, match=f"Layer '{layer}'.*Row 6 has.*{message}"):
        solver.step(1)
    assert np.array_equal(parameters(solver.net), before)
    feed(solver.net, x, y)
    solver.step(1)
    assert solver.iter == 1
    assert centers(solver.net).any()


@pytest.mark.parametrize("kind", ["Accuracy", "HingeLoss", "MultinomialLogisticLoss"])
def test_caffes_layers_check_labels_too(tmp_path, device, kind):
    head = f'layer {{ name: "head" type: "{kind}" bottom: ["x", "y"] top: "head" }}'
    with pytest.raises(caffe.Error, match=r"'head'.*label 3,"):
        make_net(tmp_path, inputs() + head).forward(x=np.ones((8, 3)), y=np.arange(8))


def test_embed_checks_its_indices(tmp_path, device):
    net = make_net(
        tmp_path, inputs((2,)) + layer("Embed", "num_output: 1 input_dim: 3")
    )
    with pytest.raises(caffe.Error, match=r"Value 1 is 3.*input_dim"):
        net.forward(x=[2, 3], y=[0, 0])


@pytest.mark.parametrize("engine", ["CAFFE", "DEFAULT"])
@pytest.mark.parametrize("pool", ["MAX", "AVE"])
def test_pooling_window_past_the_edge(tmp_path, device, pool, engine):
    settings = f"kernel_size: 1 stride: 3 pool: {pool} engine: {engine}"
    net = make_net(tmp_path, inputs((2, 1, 1, 6)) + layer("Pooling", settings))
    x = np.arange(1, 13).reshape(2, 1, 1, 6)
    assert list(net.forward(x=x, y=[0, 0])["a"].flat) == [1, 4, 0, 7, 10, 0]
    net.blobs["a"].diff[...] = 1
    assert list(net.backward()["x"].flat) == [1, 0, 0] * 4


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
@pytest.mark.parametrize("settings", ["", "init: FIRST_BATCH", "margin: 1"])
def test_divergence_drops_the_whole_step(tmp_path, device, value, settings):
    layers = inputs() + center_loss("num_output: 5 " + settings)
    solver = make_solver(tmp_path, layers, "iter_size: 2")
    x, y = random_batch(0)
    bad = x.copy()
    bad[3, 1] = value
    batches = iter([9 * x, bad, x, x])
    solver.net.before_forward(lambda i: i or feed(solver.net, next(batches), y))
    with pytest.raises(caffe.Error, match=r"'center'.*diverged.*Lower base_lr"):
        solver.step(1)
    assert not centers(solver.net).any()
    with pytest.raises(caffe.Error, match="Run forward first"):
        solver.net.backward()

    solver.step(1)
    clean = make_solver(tmp_path, layers, "iter_size: 2")
    feed(clean.net, x, y)
    clean.step(1)
    assert np.array_equal(centers(solver.net), centers(clean.net))


def test_feature_width_cannot_change(tmp_path):
    net = make_net(tmp_path, inputs() + center_loss())
    feed(net, *random_batch(0, dim=4))
    with pytest.raises(caffe.Error, match="Only the batch may change"):
        net.forward()
    feed(net, *random_batch(0))
    assert net.forward()["center"] > 0


def test_refused_shape_leaves_the_blob_alone(tmp_path):
    blob = make_net(tmp_path, inputs()).blobs["x"]
    for shape in [(2**16, 2**16), (-1,), (2**40,)]:
        with pytest.raises(caffe.Error, match=r"2\^31"):
            blob.reshape(*shape)
        assert blob.data.shape == (8, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\nlayer { nmae: 1 }", r'net.prototxt:3:\d+: .*no field named "nmae"'),
        ('layer { name: "a" type: "Centre" }', "'a'.*Unknown layer type: Centre"),
        (center_loss(), "Unknown bottom blob 'x'"),
        (data_layer("nowhere", 2), "'in'.*Cannot open the LMDB 'nowhere'"),
        (data_layer("nowhere", 2).replace("LMDB", "LEVELDB"), "backend to LMDB"),
        (image_layer("nowhere", 2), "'in'.*Cannot read 'nowhere'"),
        (data_layer("db", 2).replace("LMDB", "LMDB prefetch: 0"), "prefetch is 0"),
        (inputs((1, 1, 3, 3)) + CONVOLUTION % "group: 0", "'conv'.*group is 0"),
        (inputs((1, 1, 3, 3)) + CONVOLUTION % "dilation: 0", "'conv'.*dilation"),
        (inputs((1, 3, 3, 3)) + CONVOLUTION % "group: 2", "not divide.*3 channels"),
        (inputs((1, 1, 3, 3)) + layer("Pooling", "kernel_size: 9"), "too small"),
        (inputs((1, 1, 3, 3)) + layer("Pooling", "kernel_size: 1 stride: 0"), "stride"),
        (inputs() + layer("Dropout", "dropout_ratio: 1"), "dropout_ratio is 1"),
        (inputs() + layer("Python", "module: 'absent'"), "'absent'.*PYTHONPATH"),
        (inputs() + layer("Python", "module: 'os' layer: 'A'"), "no class 'A'"),
        ("# Nothing yet.", "only comments"),
    ],
    ids=lambda value: "" if "layer {" in value else value,
)
def test_bad_net(tmp_path, text, message):
    with pytest.raises(caffe.Error, match=message):
        make_net(tmp_path, text)


def test_iter_size_of_zero(tmp_path):
    with pytest.raises(caffe.Error, match="iter_size must be 1 or more"):
        make_solver(tmp_path, inputs() + joint_head(), "iter_size: 0")


def test_empty_and_cut_off_databases(tmp_path):
    write_lmdb(tmp_path / "empty", [], [])
    with pytest.raises(caffe.Error, match="is empty"):
        make_net(tmp_path, data_layer(tmp_path / "empty", 2))
    data = write_lmdb(tmp_path / "cut", *random_batch(0, rows=2000)) / "data.mdb"
    data.write_bytes(data.read_bytes()[:20000])
    with pytest.raises(caffe.Error, match="is cut off"):
        make_net(tmp_path, data_layer(tmp_path / "cut", 2))


def test_prefetch_thread_hands_over_its_error(tmp_path):
    (tmp_path / "list").write_text("\n".join(write_images(tmp_path, 6)))
    (tmp_path / "face 4.png").write_text("not a picture")
    net = make_net(tmp_path, image_layer(tmp_path / "list", 3))
    assert list(net.forward()["y"]) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(caffe.Error, match=r"^Layer 'in' [^:]*: Cannot.*face 4.png"):
            net.forward()


@pytest.mark.parametrize("separator", [" ", "\t", ", ", ";"])
def test_image_list_as_people_save_it(tmp_path, separator):
    lines = [separator.join(line.rsplit(" ", 1)) for line in write_images(tmp_path, 4)]
    (tmp_path / "list").write_text("\ufeff" + " \r\n\r\n".join(lines) + "\r\n")
    net = make_net(tmp_path, "\ufeff" + image_layer(tmp_path / "list", 5))
    assert list(net.forward()["y"]) == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_comment_ends_with_its_line(tmp_path, end):
    text = inputs() + "# The loss.\n" + center_loss()
    assert "center" in make_net(tmp_path, text.replace("\n", end)).layer_dict


def test_hdf5_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows, width in [("a.h5", 1, 2), ("my b.h5", 2, 2), ("wide.h5", 1, 3)]:
        output = f"""layer {{ name: "out" type: "HDF5Output" bottom: ["x", "y"]
          hdf5_output_param {{ file_name: "{name}" }} }}"""
        x, y = np.ones((rows, width)), [rows] * rows
        make_net(tmp_path, inputs(x.shape) + output).forward(x=x, y=y)

    def read(lines, top="label", source="list"):
        (tmp_path / "list").write_text(lines)
        text = f"""layer {{ name: "in" type: "HDF5Data" top: "data" top: "{top}"
          hdf5_data_param {{ source: "{source}" batch_size: 5 }} }}"""
        return list(make_net(tmp_path, text).forward()[top].flat)

    assert read('\ufeff"my b.h5",\r\ra.h5 a.h5\r\nmy b.h5 ') == [2, 2, 1, 1, 2]
    for arguments, message in [
        (["a.h5\nc.h5"], "list:2: there is no file 'c.h5'"),
        (["a.h5\nwide.h5"], "rows of wide.h5 have another shape"),
        (["a.h5", "labels"], "a.h5 has no array 'labels'"),
        (["", "label", "a.h5"], "a.h5 is an HDF5 file"),
    ]:
        with pytest.raises(caffe.Error, match=message):
            read(*arguments)


def test_image_list_names_the_line_without_a_label(tmp_path):
    (tmp_path / "list").write_text("\n".join([*write_images(tmp_path, 2), "a.png cat"]))
    with pytest.raises(caffe.Error, match=r"list:3: 'a\.png cat' has no label"):
        make_net(tmp_path, image_layer(tmp_path / "list", 2))


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_model_of_another_shape_loads_nothing(tmp_path, save):
    def net_with(classes):
        head = center_loss(f"num_output: {classes}", bottom="a")
        return make_net(tmp_path, inputs() + linear("a", "x", 3) + head)

    getattr(net_with(6), save)(tmp_path / "model")
    net = net_with(5)
    before = parameters(net)
    with pytest.raises(caffe.Error, match=r"'center'.*6 3.*5 3.*rename"):
        net.copy_from(tmp_path / "model")
    assert np.array_equal(parameters(net), before)


@pytest.mark.skipif(caffe.gpu_count() > 0, reason="needs a machine with no GPU")
def test_asking_for_a_missing_gpu(tmp_path):
    for ask in (caffe.set_mode_gpu, lambda: caffe.set_device(0)):
        with pytest.raises(caffe.Error, match="A GPU was asked for"):
            ask()
    solver = write_solver(tmp_path, inputs() + center_loss(), "solver_mode: GPU")
    result = run_caffe("train", "-solver", solver)
    assert result.returncode == 1
    assert "write `solver_mode: CPU`" in result.stderr


@pytest.mark.parametrize("native", [False, True], ids=["command", "binary"])
def test_the_tool_prints_the_message_and_no_stack(tmp_path, native):
    write_lmdb(tmp_path / "db", np.ones((4, 3)), [1, 2, 3, 5])
    layers = data_layer(tmp_path / "db", 4) + joint_head()
    solver = write_solver(tmp_path, layers, "max_iter: 3")
    tool = f"{caffe.__path__[0]}/bin/caffe" if native else BIN / "caffe"
    result = run(tool, "train", "-solver", solver)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: Layer 'softmax'")
    assert "Traceback" not in result.stderr
    assert "***" not in result.stderr
