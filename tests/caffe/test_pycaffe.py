"""The extension module: its names, lifetimes and signals."""

import gc
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rig import (
    center_loss,
    centers,
    close,
    data_layer,
    feed,
    inputs,
    joint_head,
    linear,
    make_net,
    make_solver,
    random_batch,
    run,
    run_caffe,
    write_lmdb,
    write_solver,
)

import caffe
from caffe import _caffe
from caffe.proto import caffe_pb2

UPSTREAM_NAMES = {
    caffe: """__version__ init_log log has_nccl set_mode_cpu set_mode_gpu set_device
        set_random_seed solver_count set_solver_count solver_rank set_solver_rank
        set_multiprocess layer_type_list get_solver Net Layer SGDSolver NesterovSolver
        AdaGradSolver RMSPropSolver AdaDeltaSolver AdamSolver NCCL Timer TRAIN TEST
        Classifier Detector io layers params NetSpec to_proto""",
    caffe.Net: """reshape clear_param_diffs copy_from share_with save save_hdf5
        load_hdf5 before_forward after_forward before_backward after_backward layers
        blobs blob_loss_weights layer_dict params forward backward forward_all
        forward_backward_all set_input_arrays inputs outputs top_names bottom_names""",
    _caffe.Blob: "shape num channels height width count reshape data diff",
    caffe.Layer: "blobs setup reshape type",
    _caffe.SolverParameter: "max_iter display layer_wise_reduce base_lr",
    caffe.AdamSolver: """net test_nets iter param add_callback solve step restore
        snapshot share_weights apply_update lr""",
    caffe.Timer: "start stop ms",
}
DOUBLER = """layer { name: "double" type: "Python" bottom: "x" top: "double"
  python_param { module: "python_layers" layer: "Doubler" param_str: "%s" } }\n"""


def test_caffes_own_python_suite(build, tmp_path):
    suite = build / "caffe-source/python/caffe/test"
    (tmp_path / "models").symlink_to(build / "caffe-source/models")
    result = run(
        sys.executable, "-m", "unittest", "discover", "-s", suite, cwd=tmp_path
    )
    assert "\nRan 52 tests" in result.stderr
    assert result.stderr.endswith("\nOK\n"), result.stderr[-3000:]


def test_every_upstream_name_is_there():
    for owner, names in UPSTREAM_NAMES.items():
        assert set(names.split()) <= set(dir(owner))
    assert {"CenterLoss", "Python"} <= set(caffe.layer_type_list())


def test_the_stub_covers_the_module():
    stub = (Path(caffe.__path__[0]) / "_caffe.pyi").read_text()
    for owner in (_caffe, *list(UPSTREAM_NAMES)[1:]):
        for name in dir(owner):
            forms = (f"def {name}(", f"class {name}", f" {name}: ")
            assert name.startswith("_") or any(form in stub for form in forms), name


def test_import_needs_no_image_library():
    code = "import caffe, sys; print({'skimage', 'scipy', 'mpi4py'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"


def assert_outlives(array, drop):
    """So large an array is unmapped when freed, and a read would crash."""
    array[...] = 7
    drop()
    gc.collect()
    assert array.nbytes > 32 << 20
    assert (array == 7).all()


def test_array_outlives_reshape_and_net(tmp_path):
    nets = [make_net(tmp_path, inputs((3000, 3000)))]
    blob = nets[0].blobs["x"]
    assert np.shares_memory(blob.data, blob.data)
    assert_outlives(blob.diff, lambda: blob.reshape(3001, 3000))
    assert_outlives(nets[0].blobs["x"].data, nets.clear)


def test_array_outlives_sharing(tmp_path):
    layers = inputs((1, 3000)) + center_loss("num_output: 3000")
    first, second = make_net(tmp_path, layers), make_net(tmp_path, layers)
    assert_outlives(centers(first), lambda: first.share_with(second))


def test_array_outlives_a_data_layers_buffers(tmp_path):
    write_lmdb(tmp_path / "db", np.zeros((1, 1 << 20), np.uint8), [0])
    nets = [make_net(tmp_path, data_layer(tmp_path / "db", 9))]
    assert_outlives(nets[0].blobs["x"].data, nets[0].forward)
    assert_outlives(nets[0].blobs["x"].data, nets.clear)


def test_input_arrays_are_borrowed_and_then_let_go(tmp_path):
    net = make_net(
        tmp_path,
        """layer { name: "in" type: "MemoryData" top: "x" top: "y"
          memory_data_param { batch_size: 2 channels: 3 height: 1 width: 1 } }""",
    )
    data, labels = np.ones((4, 3, 1, 1), "f"), np.zeros(4, "f")
    with pytest.raises(caffe.Error, match="float32"):
        net.set_input_arrays(data.astype(float), labels)
    with pytest.raises(caffe.Error, match="multiple of the batch size, 2"):
        net.set_input_arrays(data[:3], labels[:3])
    net.set_input_arrays(data, labels)
    batch = net.forward()["x"]
    assert np.shares_memory(batch, data)
    alive = weakref.ref(data)
    del net, data
    gc.collect()
    assert alive() is not None
    del batch
    assert alive() is None


def test_solver_with_callbacks_that_refer_to_it_is_collected(tmp_path):
    def make():
        solver = make_solver(tmp_path, inputs() + center_loss())
        seen = []
        solver.net.after_forward(lambda layer: seen.append((solver.iter, layer)))
        solver.add_callback(lambda: solver.iter, lambda: None)
        gc.collect()
        solver.step(1)
        assert seen == [(0, 0), (0, 1)]
        return weakref.ref(solver)

    alive = make()
    gc.collect()
    assert alive() is None


def test_python_layer_keeps_its_blobs_and_raises_its_own_errors(tmp_path):
    net = make_net(tmp_path, inputs() + DOUBLER % "")
    feed(net, *random_batch(0))
    close(net.forward()["double"], 2 * random_batch(0)[0])
    blob = net.layer_dict["double"].first_bottom
    del net
    gc.collect()
    close(blob.data, random_batch(0)[0])
    with pytest.raises(KeyError, match="mine"):
        make_net(tmp_path, inputs() + DOUBLER % "mine").forward()


def test_python_layer_under_the_caffe_command(tmp_path):
    write_lmdb(tmp_path / "db", np.ones((4, 3)), [2] * 4)
    layers = (
        data_layer(tmp_path / "db", 4) + DOUBLER % "" + center_loss(bottom="double")
    )
    solver = write_solver(tmp_path, layers, "max_iter: 1 display: 1")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = run_caffe("train", "-solver", solver, env=environment)
    assert result.returncode == 0, result.stderr
    assert "Iteration 1, loss = 2.16" in result.stderr  # 3 * (2 - 0.8) ** 2 / 2


@pytest.mark.parametrize("method", ["step", "solve"])
def test_ctrl_c_stops_between_iterations(tmp_path, method):
    extra = "max_iter: 2000000000 test_iter: 1 test_interval: 2"
    solver = make_solver(tmp_path, inputs() + joint_head(), extra)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        solver.step(2_000_000_000) if method == "step" else solver.solve()
    stopped = solver.iter
    assert (tmp_path / f"run_iter_{stopped}.solverstate").exists() == (
        method == "solve"
    )
    solver.step(5)
    assert solver.iter == stopped + 5


def test_reading_the_rate_does_not_move_the_schedule(tmp_path):
    solver = make_solver(tmp_path, inputs() + joint_head(), "stepvalue: 5")
    solver.step(5)
    solver.param.base_lr = 4
    assert [solver.lr, solver.lr] == [1, 1]


def test_io_round_trips():
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 3, 4)
    restored = caffe.io.datum_to_array(caffe.io.array_to_datum(pixels))
    assert restored.flags.writeable
    assert np.array_equal(restored, pixels)
    doubles = caffe_pb2.BlobProto(shape={"dim": [2]}, double_data=[1, 2])
    assert list(caffe.io.blobproto_to_array(doubles)) == [1, 2]


def test_resize_does_not_smooth():
    image = np.random.default_rng(0).random((9, 9, 3))
    close(caffe.io.resize_image(image, (3, 3)), image[1::3, 1::3])


def test_classifier_detector_and_draw(tmp_path):
    from caffe.draw import draw_net

    layers = """layer { name: "in" type: "Input" top: "x"
      input_param { shape { dim: [4, 3, 8, 8] } } }""" + linear("score", "x", 5)
    net = make_net(tmp_path, layers, caffe.TEST)
    files = tmp_path / "net.prototxt", tmp_path / "model"
    net.save(files[1])
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    image = caffe.io.load_image(tmp_path / "a.png")
    expected = net.params["score"][0].data @ (pixels / 255).transpose(2, 0, 1).ravel()

    close(caffe.Classifier(*files).predict([image], oversample=False)[0], expected)
    assert caffe.Classifier(*files, (9, 9)).predict([image] * 3).shape == (3, 5)
    assert caffe.io.load_image(tmp_path / "a.png", color=False).shape == (8, 8, 1)
    windows = [(tmp_path / "a.png", np.array([[0, 0, 8, 8]]))]
    close(caffe.Detector(*files).detect_windows(windows)[0]["prediction"], expected)
    assert len(caffe.Detector(*files, context_pad=1).detect_windows(windows)) == 1
    param = caffe_pb2.NetParameter.FromString(files[1].read_bytes())
    assert draw_net(param, "LR", "png").startswith(b"\x89PNG")
