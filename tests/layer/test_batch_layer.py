"""The Batch layer: which records it draws, and what it does to them."""

import shutil
import sys
from collections import Counter

import lmdb
import numpy as np
import pytest
from rig import (
    close,
    joint_head,
    make_net,
    make_solver,
    mpirun,
    parameters,
    run,
    write_lmdb,
    write_solver,
)
from scipy import ndimage

import caffe

pytestmark = pytest.mark.usefixtures("device")
ALL = "augment: [AFFINE, CROP, ERASE, MIRROR, COLOUR] scale: 0.004 per_class: 2"


def batch_layer(source, size, settings=""):
    return f"""layer {{ name: "in" type: "Batch" top: "x" top: "y" batch_param {{
      source: "{source}" batch_size: {size} {settings} }} }}\n"""


def numbered(path, labels):
    """Records whose one value is their number."""
    return write_lmdb(path, np.arange(len(labels), dtype="f"), labels)


def write_pictures(path, pictures, labels):
    with lmdb.open(str(path)) as db, db.begin(write=True) as records:
        for i, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
            datum = caffe.io.array_to_datum(picture.astype("u1"), int(label))
            records.put(b"%08d" % i, datum.SerializeToString())
    return path


def draw(folder, layer, batches, phase=caffe.TRAIN):
    net = make_net(folder, layer, phase)
    drawn = [{k: v.copy() for k, v in net.forward().items()} for _ in range(batches)]
    return tuple(np.stack([batch[name] for batch in drawn]) for name in "xy")


def augmented(folder, picture, settings, count=400):
    db = write_pictures(folder / "db", [picture], [0])
    return draw(folder, batch_layer(db, count, settings), 1)[0][0]


@pytest.fixture
def photos(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(50, 3, 9, 7))
    return write_pictures(tmp_path / "photos", pictures, np.arange(50) % 5)


@pytest.mark.parametrize("records", [1, 2, 17, 256, 1000])
def test_each_epoch_has_every_record_once(tmp_path, records):
    db = numbered(tmp_path / "db", np.arange(records) % 7)
    x, y = draw(tmp_path, batch_layer(db, 3), records)
    epochs = x.reshape(3, records)
    assert (np.sort(epochs) == np.arange(records)).all()
    assert (y.ravel() == x.ravel() % 7).all()
    if records > 2:
        other = draw(tmp_path, batch_layer(db, records, "seed: 1"), 1)[0].ravel()
        assert len({tuple(order) for order in [*epochs, other]}) == 4


def test_every_order_is_as_likely(tmp_path):
    x, _ = draw(tmp_path, batch_layer(numbered(tmp_path / "db", [0] * 4), 48000), 1)
    counts = Counter(map(tuple, x.reshape(-1, 4)))
    assert len(counts) == 24
    assert all(400 < count < 600 for count in counts.values())


def test_test_phase_reads_in_order_and_unchanged(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(5, 3, 4, 2))
    db = write_pictures(tmp_path / "db", pictures, range(5))
    layer = batch_layer(db, 4, ALL + " mean_value: [1, 20, 100]")
    x, y = draw(tmp_path, layer, 2, caffe.TEST)
    order = np.arange(8) % 5
    assert (y.ravel() == order).all()
    mean = np.array([1, 20, 100])[:, None, None]
    close(x.reshape(8, 3, 4, 2), (pictures[order] - mean) * 0.004)


@pytest.mark.parametrize("index", [False, True], ids=["records", "labels.npy"])
def test_per_class(tmp_path, index):
    sizes = {-1: 9, 0: 2, 3: 4, 4: 9, 7: 30, 8: 5, 100_000: 4, 11: 8}
    labels = np.random.default_rng(0).permutation(list(Counter(sizes).elements()))
    db = numbered(tmp_path / "db", labels)
    if index:
        np.save(db / "labels.npy", labels.astype("i4"))
    x, y = draw(tmp_path, batch_layer(db, 12, "per_class: 4"), 350)
    x = x.astype(int).reshape(-1, 3, 4)
    assert (labels[x].ravel() == y.ravel()).all()
    for batch in x:
        assert len(set(labels[batch].ravel())) == 3
        for rows in batch:
            assert len(set(labels[rows])) == 1
            assert len(set(rows)) == min(4, sizes[labels[rows[0]]])
    assert set(x.ravel()) == set(np.flatnonzero(labels >= 0))
    assert all(130 < n < 170 for n in Counter(labels[x[..., 0]].ravel()).values())


def test_more_runs_than_classes(tmp_path):
    db = numbered(tmp_path / "db", np.arange(60) % 3)
    x, y = draw(tmp_path, batch_layer(db, 24, "per_class: 4"), 1)
    assert Counter(y.ravel()) == {0: 8, 1: 8, 2: 8}
    assert len(set(x.ravel())) == 24


def test_mirror(tmp_path):
    picture = np.arange(2 * 3 * 37).reshape(2, 3, 37)
    x = augmented(tmp_path, picture, "augment: MIRROR")
    same, flipped = (
        (x == p).all(axis=(1, 2, 3)) for p in (picture, picture[..., ::-1])
    )
    assert (same ^ flipped).all()
    assert 0.4 < flipped.mean() < 0.6


def test_crop_is_a_window_of_the_padded_image(tmp_path):
    picture = np.random.default_rng(0).integers(1, 256, size=(1, 40, 26))
    x = augmented(tmp_path, picture, "augment: CROP mean_value: 10 scale: 2")
    padded = (np.pad(picture[0], 2) - 10.0) * 2
    windows = np.lib.stride_tricks.sliding_window_view(padded, (40, 26))
    matches = (x[:, 0, None, None] == windows).all(axis=(3, 4)).reshape(len(x), 25)
    assert (matches.sum(axis=1) == 1).all()
    assert matches.any(axis=0).all()


def test_erase_writes_the_mean_over_one_box(tmp_path):
    x = augmented(tmp_path, np.full((3, 64, 48), 9), "augment: ERASE mean_value: 8")
    assert set(np.unique(x)) == {0, 1}
    boxes = [image[0] == 0 for image in x if not image.all()]
    assert (x == x[:, :1]).all()
    assert 0.4 < len(boxes) / len(x) < 0.6
    assert all((box == np.outer(box.any(1), box.any(0))).all() for box in boxes)
    areas = [box.mean() for box in boxes]
    assert 0.015 < min(areas) < 0.04 and 0.35 < max(areas) < 0.42


def test_affine_is_a_bilinear_warp_within_its_ranges(tmp_path):
    # Two channels hold their own coordinates, and so show where each pixel came from.
    grid = np.indices((41, 31))
    noise = np.random.default_rng(0).integers(256, size=(1, 41, 31))
    x = augmented(tmp_path, np.concatenate([grid, noise]), "augment: AFFINE")
    offsets = np.stack([grid[0] - 20, grid[1] - 15, np.ones((41, 31))], axis=-1)
    maps = []
    for image in x:
        middle = np.s_[15:26, 10:21]
        sources = np.moveaxis(image[:2], 0, -1)[middle].reshape(-1, 2)
        fitted = np.linalg.lstsq(offsets[middle].reshape(-1, 3), sources)[0]
        places = np.moveaxis(offsets @ fitted, -1, 0)
        expected = ndimage.map_coordinates(noise[0] * 1.0, places, None, 1, "nearest")
        np.testing.assert_allclose(image[2], expected, atol=0.05)
        maps.append(fitted)
    (yy, xy), (yx, xx), (y0, x0) = np.moveaxis(maps, 0, -1)
    angle = np.arcsin(yx)
    for values, most in [
        (np.degrees(angle), 10),
        (xx / np.cos(angle) - 1, 0.15),
        (yy / np.cos(angle) - 1, 0.15),
        (xy + yx, 0.15),
        ((x0 - 15) / 31, 0.075),
        ((y0 - 20) / 41, 0.075),
    ]:
        np.testing.assert_allclose([-values.min(), values.max()], most, rtol=0.05)


def test_colour(tmp_path):
    picture = np.stack([[[90, 60, 255]], [[90, 100, 0]], [[90, 130, 255]]])
    x = augmented(tmp_path, picture, "augment: COLOUR")
    grey, tinted = x[:, :, 0, 0], x[:, :, 0, 1]
    close(grey, grey[:, [1, 2, 0]])
    assert 60 < grey.min() < 75 and 105 < grey.max() < 120
    assert (np.diff(tinted) > 0).all()
    assert (x.min(), x.max()) == (0, 255)


def test_threads_change_nothing(tmp_path, photos):
    one, five = (
        draw(tmp_path, batch_layer(photos, 14, f"{ALL} threads: {n}"), 9)[0]
        for n in (1, 5)
    )
    assert np.array_equal(one, five)


def test_resume_is_exact(tmp_path, photos):
    layers = batch_layer(photos, 6, ALL) + joint_head()
    extra = "snapshot: 7 iter_size: 2 test_iter: 2 test_interval: 3"
    unbroken = make_solver(tmp_path, layers, extra)
    unbroken.step(13)
    resumed = make_solver(tmp_path, layers, extra)
    resumed.step(2)
    resumed.restore(tmp_path / "run_iter_7.solverstate")
    resumed.step(6)
    assert np.array_equal(parameters(resumed.net), parameters(unbroken.net))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_ranks_draw_one_large_batch(tmp_path, photos):
    head, extra = joint_head(), "max_iter: 6 iter_size: 2"
    solver = write_solver(tmp_path, batch_layer(photos, 4, ALL) + head, extra)
    code = "import caffe, sys; w = caffe.mpi.world(); w.solve(w.solver(sys.argv[1]))"
    run(*mpirun(2), sys.executable, "-c", code, solver, check=True)
    weights = tmp_path / "run_iter_6.caffemodel"
    found = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=weights)
    one = make_solver(tmp_path / "one", batch_layer(photos, 8, ALL) + head, extra)
    one.step(6)
    close(parameters(found), parameters(one.net))


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (0, "", "batch_size is 0"),
        (6, "per_class: 4", "a multiple of per_class"),
        (4, "mean_value: [1, 2]", "2 mean values and 1 channels"),
        (4, "augment: MIRROR", "are vectors"),
    ],
)
def test_bad_settings(tmp_path, size, settings, message):
    with pytest.raises(caffe.Error, match=message):
        make_net(tmp_path, batch_layer(numbered(tmp_path / "db", [0]), size, settings))


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, 1, 1], "says 1"), ([1, 0], "an int32 for each"), ([0] * 4, "an int32")],
)
def test_stale_index_is_refused(tmp_path, labels, message):
    db = numbered(tmp_path / "db", [1, 0, 1])
    np.save(db / "labels.npy", np.array(labels, "i4"))
    with pytest.raises(caffe.Error, match=message):
        draw(tmp_path, batch_layer(db, 3, "per_class: 3"), 1)


def test_record_of_another_size_is_named(tmp_path):
    pictures = [np.zeros((1, 2, 2))] * 5 + [np.zeros((1, 2, 3))]
    db = write_pictures(tmp_path / "db", pictures, range(6))
    net = make_net(tmp_path, batch_layer(db, 4), caffe.TEST)
    net.forward()
    with pytest.raises(caffe.Error, match=r"Layer 'in'.*Record 5 .* one size"):
        net.forward()
