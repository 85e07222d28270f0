"""Stopping and resuming loses nothing."""

import random
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rig import (
    BIN,
    SOLVERS,
    center_loss,
    close,
    data_layer,
    feed,
    image_layer,
    inputs,
    joint_head,
    linear,
    make_solver,
    parameters,
    random_batch,
    run_caffe,
    write_images,
    write_lmdb,
    write_solver,
)
from steps_rig import DROPOUT, NORM, whole_state

import caffe
from caffe.proto import caffe_pb2

FORMATS = {"BINARYPROTO": "", "HDF5": ".h5"}


@pytest.fixture(params=FORMATS)
def form(request):
    """A solver's line for the snapshot format, and the ending of its files."""
    return f"snapshot_format: {request.param} ", FORMATS[request.param]


@pytest.fixture
def source(tmp_path):
    return data_layer(write_lmdb(tmp_path / "db", *random_batch(0, rows=23)), 4)


def check_resume(folder, layers, form, kind="SGD", seeded=True):
    path = write_solver(folder, layers, form[0] + "iter_size: 2 warmup_iter: 9", kind)
    if not seeded:
        path.write_text(path.read_text().replace("random_seed: 7", ""))
    unbroken = caffe.get_solver(path)
    unbroken.step(7)
    unbroken.snapshot()
    unbroken.step(6)
    expected = parameters(unbroken.net)
    for solver in (caffe.get_solver(path), unbroken):
        solver.restore(folder / f"run_iter_7.solverstate{form[1]}")
        solver.step(6)
        assert np.array_equal(parameters(solver.net), expected)


@pytest.mark.parametrize("kind", SOLVERS)
def test_resume_equals_an_unbroken_run(tmp_path, device, source, form, kind):
    check_resume(tmp_path, source + joint_head("init: FIRST_BATCH"), form, kind)


@pytest.mark.parametrize("extra", ["", "shuffle: true rand_skip: 5"])
def test_resume_on_an_image_list(tmp_path, form, extra):
    (tmp_path / "list").write_text("\n".join(write_images(tmp_path, 14)))
    check_resume(
        tmp_path, image_layer(tmp_path / "list", 4, extra) + joint_head(), form
    )


@pytest.mark.parametrize("seeded", [True, False])
def test_resume_with_dropout_crops_and_mirrors(tmp_path, device, form, seeded):
    (tmp_path / "list").write_text("\n".join(write_images(tmp_path, 14)))
    images = image_layer(tmp_path / "list", 4).replace(
        "scale:", "crop_size: 2 mirror: true scale:"
    )
    check_resume(tmp_path, images + NORM + DROPOUT + joint_head(), form, seeded=seeded)


def test_a_version_1_state_resumes(tmp_path, form):
    # Version 0.1 wrote these, with this net and batch.
    stored = Path(__file__).parent / "version1_snapshots"
    solver = make_solver(tmp_path, inputs() + NORM + joint_head(), kind="Adam")
    solver.restore(stored / f"run_iter_3.solverstate{form[1]}")
    while solver.iter < 7:
        feed(solver.net, *random_batch(solver.iter))
        solver.step(1)
    model = stored / "run_iter_7.caffemodel"
    expected = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=model)
    close(parameters(solver.net), parameters(expected))


def test_a_snapshot_in_mid_step_holds_the_last_whole_one(tmp_path, source, form):
    solver = make_solver(tmp_path, source + NORM + joint_head(), form[0])
    solver.step(2)
    before = whole_state(solver)
    with ThreadPoolExecutor() as other:
        solver.add_callback(
            lambda: None, lambda: other.submit(solver.snapshot).result()
        )
        solver.step(1)
    solver.restore(tmp_path / f"run_iter_2.solverstate{form[1]}")
    assert whole_state(solver) == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (linear("new", "feature", 9), r"no history of shape 9 3 .*-weights"),
        (linear("new", "feature", 7), r"has no layer 'new'.*-weights"),
        (center_loss("num_output: 6") + linear("old", "feature", 7), "shape"),
    ],
    ids=["another shape", "another name", "other centers"],
)
def test_state_of_another_net_changes_nothing(tmp_path, source, form, other, message):
    trunk = source + linear("feature", "x", 3)
    old = trunk + center_loss() + linear("old", "feature", 7)
    solver = make_solver(tmp_path, old, form[0])
    solver.step(4)
    solver.snapshot()
    solver = make_solver(tmp_path, trunk + other)
    before = whole_state(solver)
    with pytest.raises(caffe.Error, match=message):
        solver.restore(tmp_path / f"run_iter_4.solverstate{form[1]}")
    assert whole_state(solver) == before


def test_past_2_gib_the_format_is_hdf5_unless_named(tmp_path):
    # Only HDF5 minds this name, which shows the choice without writing 2 GiB.
    layers = inputs((8, 512)) + linear("a/b", "x", 2)
    make_solver(tmp_path, layers + center_loss("num_output: 1000000"), "snapshot: 9")
    with pytest.raises(caffe.Error, match="HDF5 cannot hold"):
        make_solver(
            tmp_path, layers + center_loss("num_output: 1100000"), "snapshot: 9"
        )


def test_weights_in_a_folder_with_a_comma(tmp_path, source):
    trained = make_solver(tmp_path / "a,b", source + joint_head())
    trained.step(2)
    trained.snapshot()
    weights = f'weights: "{tmp_path}/a,b/run_iter_2.caffemodel"'
    tuned = make_solver(tmp_path, source + joint_head(), weights)
    assert np.array_equal(parameters(tuned.net), parameters(trained.net))


def test_a_moved_run_resumes(tmp_path, source, form):
    solver = make_solver(tmp_path / "old", source + joint_head(), form[0])
    solver.step(2)
    solver.snapshot()
    shutil.move(tmp_path / "old", tmp_path / "new")
    resumed = make_solver(tmp_path / "new", source + joint_head(), form[0])
    resumed.restore(tmp_path / f"new/run_iter_2.solverstate{form[1]}")
    assert np.array_equal(parameters(resumed.net), parameters(solver.net))


def test_snapshot_diff_leaves_out_the_centers(tmp_path, source):
    solver = make_solver(tmp_path, source + joint_head(), "snapshot_diff: true")
    solver.step(1)
    solver.snapshot()
    saved = (tmp_path / "run_iter_1.caffemodel").read_bytes()
    layers = caffe_pb2.NetParameter.FromString(saved).layer
    sizes = {layer.name: len(layer.blobs[0].diff) for layer in layers if layer.blobs}
    assert sizes == {"feature": 9, "score": 15, "center": 0}


@pytest.mark.parametrize("part", ["caffemodel", "solverstate"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_cut_off_file_changes_nothing(tmp_path, source, form, part, kept):
    solver = make_solver(tmp_path, source + joint_head(), form[0])
    solver.snapshot()
    solver.step(3)
    before = parameters(solver.net)
    file = tmp_path / f"run_iter_0.{part}{form[1]}"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(caffe.Error, match=f"{file.name} is cut off"):
        solver.restore(tmp_path / f"run_iter_0.solverstate{form[1]}")
    assert solver.iter == 3
    assert np.array_equal(parameters(solver.net), before)


def test_state_of_another_solver_names_the_way_out(tmp_path, source, form):
    make_solver(tmp_path, source + joint_head(), form[0], "Adam").snapshot()
    solver = make_solver(tmp_path, source + joint_head())
    with pytest.raises(caffe.Error, match=r"8 history blobs.*-weights"):
        solver.restore(tmp_path / f"run_iter_0.solverstate{form[1]}")


@pytest.mark.parametrize("when", ["snapshot: 1000", ""], ids=["regular", "at the end"])
@pytest.mark.parametrize(
    ("layers", "prefix", "message"),
    [
        (center_loss(), "missing/run", "snapshot_prefix.*No such file"),
        (center_loss("num_output: 1100000"), "run", "snapshot_format: HDF5"),
    ],
    ids=["folder", "size"],
)
def test_hopeless_snapshot_is_refused_first(tmp_path, when, layers, prefix, message):
    extra = "snapshot_format: BINARYPROTO max_iter: 9 " + when
    path = write_solver(tmp_path, inputs((8, 512)) + layers, extra)
    path.write_text(path.read_text().replace('/run"', f'/{prefix}"'))
    started = []
    with pytest.raises(caffe.Error, match=message):
        solver = caffe.get_solver(path)
        solver.add_callback(lambda: started.append(True), lambda: None)
        solver.solve()
    assert not started


def test_name_that_hdf5_cannot_hold_is_refused_first(tmp_path):
    with pytest.raises(caffe.Error, match="layer named 'a/b'"):
        make_solver(
            tmp_path,
            inputs() + linear("a/b", "x", 2),
            "snapshot: 9 snapshot_format: HDF5",
        )


def test_full_disk_leaves_the_last_snapshot_whole(tmp_path, form):
    solver = make_solver(tmp_path, inputs() + center_loss("num_output: 90000"), form[0])
    solver.snapshot()
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    solver.net.params["center"][0].data[...] = 1
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limit[1]))
    try:
        with pytest.raises(caffe.Error, match=r"Cannot write.*run_iter_0.*too large"):
            solver.snapshot()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "model").touch()
    (tmp_path / "link").symlink_to(tmp_path / "model")
    solver = make_solver(tmp_path, inputs() + center_loss())
    feed(solver.net, *random_batch(0))
    solver.net.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "model").stat().st_size > 60


def test_killed_at_twenty_moments_it_resumes_each_time(tmp_path, source, form):
    # So large a table that nearly all of the time goes to writing it.
    layers = source + joint_head(classes=100, width=1000)
    path = write_solver(tmp_path, layers, form[0] + "snapshot: 1 max_iter: 100000")
    moments = random.Random(0)

    def newest():
        states = tmp_path.glob(f"run_iter_*.solverstate{form[1]}")
        return max((int(s.name.split("_")[2].split(".")[0]) for s in states), default=0)

    def resume():
        state = tmp_path / f"run_iter_{newest()}.solverstate{form[1]}"
        return ["-snapshot", state] if newest() else []

    for _ in range(20):
        start = newest()
        command = [BIN / "caffe", "train", "-solver", path, *resume()]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while newest() == start and process.poll() is None:
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -signal.SIGKILL

    steps = newest() + 1
    path.write_text(path.read_text().replace("100000", str(steps)))
    assert run_caffe("train", "-solver", path, *resume()).returncode == 0
    unbroken = make_solver(tmp_path / "unbroken", layers)
    unbroken.step(steps)
    model = tmp_path / f"run_iter_{steps}.caffemodel{form[1]}"
    resumed = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=model)
    assert np.array_equal(parameters(resumed), parameters(unbroken.net))
