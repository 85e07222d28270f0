import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import rig
from workflow_samples import COMMAND, TINY, flags, run_caffe, run_cli, write_folders

import caffe
import centerloss
from caffe import layers as L
from centerloss import Error, Model
from centerloss.data.images import ImageFormat
from centerloss.nets import loading


def weights(model):
    return {
        name: [b.read().copy() for b in blobs]
        for name, blobs in model.net.params.items()
    }


def history(run):
    return json.loads((run / "history.json").read_text())


def test_a_run_learns_and_records_both_losses(trained, data):
    curves = history(trained)
    assert curves["softmax_loss"][-1][1] < curves["softmax_loss"][0][1] / 5
    assert curves["center_loss"][-1][0] == 60 and curves["center_loss"][-1][1] > 0
    assert curves["accuracy"][-1][1] > 0.9
    assert (trained / "curves.png").stat().st_size > 5000
    assert "Iteration 0" in (trained / "caffe.log").read_text()


def test_the_caffe_binary_trains_the_written_files_to_the_same_model(run_copy, data):
    # Asking for one more step points the moved run's solver at its new folder.
    model = centerloss.train(data, run_copy, resume=True, steps=61)
    shutil.rmtree(run_copy / "snapshots")
    (run_copy / "snapshots").mkdir()
    run_caffe("train", "-solver", run_copy / "solver.prototxt")
    theirs = Model(run_copy, weights=run_copy / "snapshots/model_iter_61.caffemodel")
    np.testing.assert_allclose(theirs.centers.vectors, model.centers.vectors, atol=1e-5)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resuming_gives_the_model_of_an_unbroken_run(data, tmp_path, stop):
    run, settings = tmp_path / "run", TINY | {"steps": 10**6, "drop_at": 1}
    command = [*COMMAND, "train", data, run, *flags(settings), "--snapshot-seconds=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not list(run.glob("snapshots/*.solverstate")):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            with pytest.raises(Error, match="another process"):
                centerloss.train(data, run, resume=True)
            process.send_signal(stop)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    if stop != signal.SIGKILL:
        assert process.returncode == 130 and "--resume" in errors
    stopped = Model(run)
    steps = max(stopped.run.solver_states()) + 15
    resumed = centerloss.train(data, run, resume=True, steps=steps)
    settings |= {"steps": steps, "drop_at": ()}
    unbroken = centerloss.train(data, tmp_path / "unbroken", **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))
    recorded = [step for step, _ in history(run)["softmax_loss"]]
    assert recorded == sorted(set(recorded)) and recorded[-1] == steps
    assert len(list(run.glob("snapshots/*.solverstate"))) <= 2


def test_a_run_resumes_after_it_and_its_data_have_moved(data, tmp_path):
    shutil.copytree(data, tmp_path / "old/data")
    centerloss.train(tmp_path / "old/data", tmp_path / "old/run", **TINY)
    new = (tmp_path / "old").rename(tmp_path / '新 "place", #2')
    model = centerloss.train(new / "data", new / "run", resume=True, steps=70)
    assert model.run.trained_steps == 70


def test_an_existing_run_is_protected(run_copy, data, photos, tmp_path):
    before = (run_copy / "model.caffemodel").read_bytes()
    other = centerloss.convert(photos / "new", tmp_path / "other")["all"]
    for source, options, message in (
        (data, {}, "--resume or --overwrite"),
        (data, {"resume": True, "alpha": 0.1}, "alpha 0.5, not 0.1"),
        (data, {"resume": True, "steps": 5}, "already at step 60"),
        (other, {"resume": True}, "other data"),
        (data, {"overwrite": True, "weights": "missing.caffemodel"}, "do not exist"),
    ):
        with pytest.raises(Error, match=message):
            centerloss.train(source, run_copy, **options)
    centerloss.train(data, run_copy, resume=True, **TINY)
    assert (run_copy / "model.caffemodel").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 2}, "alpha is 2"),
        ({"loss_weight": float("nan")}, "lambda"),
        ({"batch_size": 0}, "batch_size"),
        ({"drop_at": [2000]}, "shares of the run"),
        ({"backbone": "vgg"}, "one of convnet"),
        ({"lamda": 1}, "unknown settings: lamda"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    data, tmp_path, options, message
):
    with pytest.raises(Error, match=message):
        centerloss.train(data, tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_raw_images_and_divergence_get_advice(photos, data, tmp_path):
    result = run_cli("train", photos / "known", tmp_path / "run", status=1)
    assert "centerloss convert" in result.stderr
    with pytest.raises(Error, match=r"diverged at step \d+.*--rate"):
        centerloss.train(data, tmp_path / "run", **TINY, rate=1e6)
    assert not (tmp_path / "run/model.caffemodel").exists()


def test_a_run_that_learned_nothing_says_so(data, tmp_path, caplog):
    settings = TINY | {"steps": np.int64(300), "batch_size": 4, "rate": 1e-9}
    centerloss.train(data, tmp_path / "run", **settings)
    assert "learned little" in caplog.text


def test_fine_tuning_carries_shared_classes_over_by_name(trained, tmp_path):
    write_folders(tmp_path / "in", [3, 6, 30], range(12))
    data = centerloss.convert(tmp_path / "in", tmp_path / "data", like=None)["all"]
    model = centerloss.train(
        data, tmp_path / "run", weights=trained, steps=30, batch_size=12
    )
    old = weights(Model(trained))
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["conv2"], old["conv2"])
    for layer in ("classifier", "center_loss"):
        np.testing.assert_equal(start[layer][0][:2], old[layer][0][[3, 6]])
    assert not start["center_loss"][0][2].any()
    assert model.centers["c30"].any()
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_a_bare_caffemodel_gives_its_backbone_and_never_its_head(
    trained, data, tmp_path
):
    settings = TINY | {"steps": 1, "weights": trained / "model.caffemodel"}
    centerloss.train(data, tmp_path / "run", **settings)
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["feature"], weights(Model(trained))["feature"])
    assert not start["center_loss"][0].any()


def test_a_backbone_of_ones_own(data, tmp_path):
    def backbone(net, images):
        net.hidden = L.InnerProduct(
            images, num_output=9, weight_filler={"type": "xavier"}
        )
        net.bent = L.TanH(net.hidden, in_place=True)
        return net.bent

    model = centerloss.train(data, tmp_path / "run", backbone=backbone, steps=30)
    features = Model(tmp_path / "run").embed(data / "test")
    assert features.shape == (56, 9) and np.abs(features).max() <= 1
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_the_joint_head_on_a_users_netspec():
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Input(shape=[{"dim": [2, 3]}, {"dim": [2]}], ntop=2)
    centerloss.add_joint_head(spec, spec.x, spec.y, 4, loss_weight=0.25, init="zero")
    layer = spec.to_proto().layer[-1]
    assert list(layer.loss_weight) == [0.25]
    assert not layer.center_loss_param.HasField("loss_weight")
    net = loading.make_net(spec.to_proto())
    losses = net.forward(x=np.full((2, 3), 2, "f4"), y=np.array([0, 3], "f4"))
    assert losses["center_loss"] == pytest.approx(6)
    assert losses["softmax_loss"] == pytest.approx(np.log(4))


@pytest.mark.parametrize(("classes", "kind"), [(1000, "BINARYPROTO"), (10**6, "HDF5")])
def test_the_builder_chooses_hdf5_by_size(tmp_path, classes, kind):
    names = [str(i) for i in range(classes)]
    data = centerloss.Dataset(
        tmp_path, names, [1] * classes, ImageFormat(1, 8, 8), [0], 1, {}
    )
    solver = centerloss.build_prototxts(
        centerloss.Recipe(feature_width=512), data
    ).solver
    assert solver.snapshot_format == getattr(solver, kind)
    assert solver.HasField("solver_mode")


def test_a_run_in_hdf5_resumes_and_loads(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_BINARYPROTO_VALUES", 0)
    centerloss.train(data, tmp_path / "run", **TINY)
    model = centerloss.train(data, tmp_path / "run", resume=True, steps=65)
    assert model.run.model.read_bytes()[1:4] == b"HDF"
    assert centerloss.evaluate(model, data)["trained"]["nearest_center"]["top1"] > 0.9


def test_gpu_without_one_is_a_clear_error(data, tmp_path):
    if caffe.gpu_count():
        pytest.skip("this machine has a GPU")
    result = run_cli("train", data, tmp_path / "run", "--gpu", status=1)
    assert "GPU" in result.stderr and not (tmp_path / "run").exists()


def test_help_loads_nothing_heavy():
    code = "import sys, centerloss.cli; print({'caffe', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def mpirun(*arguments):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    command = [*rig.mpirun(2), *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_two_ranks_train_and_resume_as_one_with_twice_the_batch(data, tmp_path):
    # LeNet++ has no BatchNorm, whose statistics would be each rank's own.
    settings = TINY | {"backbone": "lenet++", "drop_at": 0.5, "steps": 10}
    for more in (flags(settings), ["--steps=14"]):
        result = mpirun("train", data, tmp_path / "two", "--resume", *more)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("model.caffemodel") == 1
    settings |= {"batch_size": 32, "steps": 14, "drop_at": [5 / 14]}
    one = weights(centerloss.train(data, tmp_path / "one", **settings))
    for name, blobs in weights(Model(tmp_path / "two")).items():
        np.testing.assert_allclose(blobs[0], one[name][0], atol=1e-4, err_msg=name)


def test_under_mpirun_a_refusal_ends_all_ranks(trained, data, tmp_path):
    for arguments, message in (
        (["train", data, trained], "holds a run"),
        (["export", trained, tmp_path / "out"], "only `centerloss train`"),
    ):
        result = mpirun(*arguments)
        assert result.returncode and message in result.stderr
    assert not list(tmp_path.iterdir())
