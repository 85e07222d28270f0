"""Files that another program holds, or that were cut off, and other odd input."""

import fcntl
import subprocess
import sys

import lmdb
import numpy as np
import pytest
from PIL import Image
from rig import BIN, data_layer, inputs, linear, make_net, run, write_lmdb

import caffe

REWRITE = """
import lmdb, sys
with lmdb.open(sys.argv[1], map_size=1 << 28) as db:
    for round in range(8):
        with db.begin(write=True) as records:
            for key in [key for key, _ in records.cursor()]:
                records.put(key, bytes([round]) * 500)
"""


def numbered(path, count=400):
    return write_lmdb(
        path, np.arange(count).repeat(100).reshape(count, -1) * 1.0, [0] * count
    )


def test_a_writer_cannot_change_what_a_net_is_reading(tmp_path):
    text = data_layer(numbered(tmp_path / "db"), 1)
    net = make_net(tmp_path, text)
    make_net(tmp_path, text)  # A second reader, which must not drop the first's lock.
    run(sys.executable, "-c", REWRITE, tmp_path / "db", check=True)
    assert [net.forward()["x"].flat[0] for _ in range(400)] == list(range(400))


@pytest.mark.parametrize("mark", ["read-only", "dataset.json", None])
def test_only_an_lmdb_that_never_changes_is_read_without_its_lock(tmp_path, mark):
    db = numbered(tmp_path / "db", 2)
    (db / "lock.mdb").unlink()
    if mark == "read-only":
        (db / "data.mdb").chmod(0o444)
    elif mark:
        (db / mark).write_text("{}")
    make_net(tmp_path, data_layer(db, 1)).forward()
    assert (db / "lock.mdb").exists() == (mark is None)


def test_a_lock_that_cannot_be_taken_is_refused_with_the_remedy(tmp_path):
    db = numbered(tmp_path / "db", 2)
    (db / "lock.mdb").chmod(0o444)
    # Root may write anything, so the tool runs without that right.
    plain = ["setpriv", "--bounding-set", "-dac_override"] * (db.stat().st_uid == 0)
    tool = [*plain, BIN / "compute_image_mean", db]
    assert "chmod a-w" in run(*tool).stderr
    (db / "data.mdb").chmod(0o444)
    assert run(*tool).returncode == 0


def test_an_lmdb_that_lost_its_last_pages(tmp_path):
    keys = np.random.default_rng(0).permutation(4000).reshape(20, -1)
    record = caffe.io.array_to_datum(np.zeros((1, 20, 20), "u1"), 0).SerializeToString()
    with lmdb.open(str(tmp_path / "db"), map_size=1 << 26) as db:
        for some in keys:
            with db.begin(write=True) as records:
                for key in some:
                    records.put(b"%08d" % key, record)
        pages, last = db.stat(), db.info()["last_pgno"]
    in_use = pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"] + 2
    assert in_use < last  # Pages that were freed lie among those in use.
    with open(tmp_path / "db/data.mdb", "r+b") as data:
        data.truncate(in_use * pages["psize"])
    result = run(BIN / "compute_image_mean", tmp_path / "db")
    assert result.returncode == 1
    assert "is cut off" in result.stderr


def test_a_locked_hdf5_file_is_called_locked(tmp_path):
    net = make_net(tmp_path, inputs() + linear("f", "x", 2))
    net.save_hdf5(tmp_path / "model.h5")
    with open(tmp_path / "model.h5") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        with pytest.raises(caffe.Error, match="open for writing"):
            net.copy_from(tmp_path / "model.h5")
    net.copy_from(tmp_path / "model.h5")


@pytest.mark.parametrize("opening", ["layer{", "unknown{", "layer{unknown:[{"])
def test_a_deeply_nested_prototxt(tmp_path, opening):
    (tmp_path / "net").write_text(opening * 100_000)
    result = subprocess.run(
        [BIN / "caffe", "time", "-model", tmp_path / "net"], capture_output=True
    )
    assert result.returncode == 1
    assert b"too deep" in result.stderr


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "gif"), ("L", "gif"), ("LA", "png"), ("RGBA", "png")]
)
def test_an_image_is_its_first_frame_with_three_axes(tmp_path, mode, suffix):
    first, second = (Image.new("L", (4, 3), grey).convert(mode) for grey in (51, 200))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    for color, channels in (True, 3), (False, 1):
        found = caffe.io.load_image(str(tmp_path / f"a.{suffix}"), color)
        np.testing.assert_allclose(
            found, np.full((3, 4, channels), 0.2), atol=1e-6, strict=False
        )
        assert found.shape == (3, 4, channels)


def test_ceil_mode_is_round_mode(tmp_path):
    def side(setting):
        pool = f"""layer {{ name: "p" type: "Pooling" bottom: "x" top: "p"
          pooling_param {{ kernel_size: 3 stride: 2 pad: 1 {setting} }} }}"""
        return make_net(tmp_path, inputs((1, 1, 16, 16)) + pool).blobs["p"].shape[2]

    assert (side("ceil_mode: true"), side("ceil_mode: false")) == (9, 8)
    with pytest.raises(caffe.Error, match="disagree"):
        side("ceil_mode: false round_mode: CEIL")
