import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import lmdb
import numpy as np
import pytest
from PIL import Image
from samples import (
    COMMAND,
    contents,
    encoded,
    pattern,
    run_cli,
    write_folders,
    write_idx,
)

import centerloss
from caffe.proto import caffe_pb2
from centerloss import Error
from centerloss.data import batches, records, writer


def datums(path):
    with lmdb.open(str(path), readonly=True, lock=False) as db, db.begin() as txn:
        return [caffe_pb2.Datum.FromString(value) for _, value in txn.cursor()]


def test_folders_become_shuffled_datums_in_caffes_layout(tmp_path):
    source = write_folders(tmp_path / "in", [2, 10, 1], range(12))
    dataset = centerloss.convert(source, tmp_path / "out")["all"]
    assert dataset.classes == ["c1", "c2", "c10"]
    expected = {
        (label, pattern(kind, i)[..., ::-1].transpose(2, 0, 1).tobytes())
        for label, kind in enumerate([1, 2, 10])
        for i in range(12)
    }
    stored = datums(dataset.path)
    assert len(stored) == 36
    assert {(d.label, d.data) for d in stored} == expected
    assert len({d.label for d in stored[:12]}) == 3
    pixels = np.array([np.frombuffer(d.data, np.uint8) for d in stored], float)
    pixels = pixels.reshape(36, 3, -1)
    mean = pixels.mean(axis=(0, 2))
    np.testing.assert_allclose(dataset.mean, mean)
    assert dataset.std == pytest.approx((pixels - mean[:, None]).std())
    assert np.load(dataset.path / "labels.npy").tolist() == [d.label for d in stored]


def test_the_order_follows_the_seed_and_not_the_workers(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 3000)
    monkeypatch.setattr(batches, "_START_SECONDS", 0)

    def order(name, **options):
        return contents(
            centerloss.convert(photos / "new", tmp_path / name, **options)["all"]
        )

    assert order("a", workers=1) == order("b", workers=3) != order("c", seed=1)


def test_many_piles_shuffle_well(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PILE_BYTES", 1 << 19)
    labels = np.repeat(np.arange(10), 1500)
    images = np.broadcast_to(labels[:, None, None], (15_000, 40, 40))
    write_idx(tmp_path / "in", "train", images, labels)
    dataset = centerloss.convert(tmp_path / "in", tmp_path / "out", workers=2)["all"]
    stored = datums(dataset.path)
    assert all(d.data == bytes([d.label]) * 1600 for d in stored)
    order = [d.label for d in stored]
    assert Counter(order) == Counter(labels.tolist())
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.05
    assert np.mean(np.diff(order) == 0) < 0.12


def test_memory_does_not_grow_with_the_data(tmp_path):
    script = """if True:
        import sys, centerloss, centerloss.data.writer as writer
        writer.PILE_BYTES = 1 << 20
        for name in sys.argv[1:]:
            centerloss.convert(name, name + "-out", size=120)
            status = open("/proc/self/status").read().split()
            print(status[status.index("VmHWM:") + 1])"""
    for name, count in (("small", 500), ("large", 5000)):
        write_idx(tmp_path / name, "a", np.zeros((count, 4, 4)), np.zeros(count))
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "small", "large"], cwd=tmp_path
    )
    small, large = (int(kilobytes) * 1024 for kilobytes in printed.split())
    assert large - small < 5000 * 120 * 120 / 4


@pytest.mark.parametrize("side", [8, 28, 32, 36, 44, 46, 64, 120])
def test_the_disk_estimate_covers_the_lmdb(tmp_path, side):
    count = 6_000_000 // (side * side + 500)
    write_idx(tmp_path / "in", "a", np.zeros((count, side, side)), np.zeros(count))
    dataset = centerloss.convert(tmp_path / "in", tmp_path / "out")["all"]
    scratch = count * (side * side + 64) + 2**20
    estimate = writer.disk_needed(count, dataset.format) - scratch
    assert estimate / 2 < (dataset.path / "data.mdb").stat().st_size < estimate + 2**17


def test_an_ordinary_messy_folder(tmp_path):
    root = tmp_path / "my photos"
    for name in ("猫 cat/young", "dog", "__MACOSX/dog", "empty"):
        (root / name).mkdir(parents=True)
    Image.new("RGB", (40, 30), "red").save(root / "dog/A.JPG")
    Image.new("L", (17, 90), 7).save(root / "dog/grey one.png")
    Image.new("CMYK", (20, 20)).save(root / "猫 cat/young/咪.tiff")
    Image.new("RGB", (9, 9)).save(root / "cover.png")
    for litter in (".DS_Store", "dog/._A.JPG", "dog/Thumbs.db", "__MACOSX/dog/A.JPG"):
        (root / litter).write_bytes(b"junk")
    (root / "dog/notes.txt").write_text("good dog")
    (root / "dog/loop").symlink_to(root)
    result = run_cli("convert", root, tmp_path / "out", "--size", "12x10")
    dataset = centerloss.Dataset.open(tmp_path / "out")
    assert (dataset.classes, dataset.counts) == (["dog", "猫 cat/young"], [2, 1])
    assert dataset.format.shape == (3, 10, 12)
    assert "outside any class folder: 1" in result.stderr
    assert "without an image extension: 1" in result.stderr


def test_an_unreadable_image_is_named_and_nothing_is_left(tmp_path):
    source = write_folders(tmp_path / "in", range(2), range(3))
    bad = source / "c1/c1_0001.png"
    bad.write_bytes(bad.read_bytes()[:200])
    result = run_cli("convert", source, tmp_path / "out", status=1)
    assert str(bad) in result.stderr and "--skip-unreadable" in result.stderr
    assert [p.name for p in tmp_path.iterdir()] == ["in"]
    dataset = centerloss.convert(source, tmp_path / "out", skip_unreadable=True)["all"]
    assert (dataset.counts, dataset.skipped) == ([3, 2], {"unreadable images": 1})


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_conversion_leaves_no_data_set_and_no_worker(tmp_path, stop):
    write_folders(tmp_path / "in", [0], [0])
    (tmp_path / "in/list.txt").write_text("c0/c0_0000.png 0\n" * 20_000)
    arguments = ["convert", tmp_path / "in/list.txt", tmp_path / "out", "--workers=2"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        while sum(p.stat().st_size for p in tmp_path.glob(".*/pile-*")) < 6_000_000:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(stop)
        # The pipe stays open for as long as any worker lives.
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert not (tmp_path / "out").exists()
    centerloss.convert(tmp_path / "in", tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


def test_nothing_is_overwritten_unasked(tmp_path):
    source = write_folders(tmp_path / "in", range(2), range(3))
    out = tmp_path / "out"
    before = contents(centerloss.convert(source, out)["all"])
    with pytest.raises(Error, match="--overwrite"):
        centerloss.convert(source, out)
    with pytest.raises(Error, match="did not write"):
        centerloss.convert(out, source, overwrite=True)
    with pytest.raises(Error, match="would delete the input"):
        centerloss.convert(out, out, overwrite=True)
    (source / "c0/bad.png").write_bytes(b"no")
    with pytest.raises(Error, match=r"bad\.png"):
        centerloss.convert(source, out, overwrite=True)
    assert contents(centerloss.Dataset.open(out)) == before
    (source / "c0/bad.png").unlink()
    assert (
        centerloss.convert(source, out, size=8, overwrite=True)["all"].format.width == 8
    )


def test_lack_of_disk_is_found_first(photos, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match="48 images at 16x16 need"):
        centerloss.convert(photos / "new", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("zipped", [False, True])
def test_an_idx_folder_gives_train_and_test(tmp_path, zipped):
    images = np.random.default_rng(0).integers(0, 256, (9, 5, 4), np.uint8)
    write_idx(tmp_path / "in", "train", images[:6], [1, 2, 3, 1, 2, 3], zipped)
    write_idx(tmp_path / "in", "t10k", images[6:], [3, 3, 2], zipped)
    parts = centerloss.convert(tmp_path / "in", tmp_path / "out")
    assert parts["train"].classes == parts["test"].classes == ["1", "2", "3"]
    assert parts["test"].format.shape == (1, 5, 4)
    expected = zip("332", (image.tobytes() for image in images[6:]), strict=True)
    assert sorted(contents(parts["test"])) == sorted(expected)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("kind", ["images", "labels"])
def test_a_cut_idx_file_is_named(tmp_path, zipped, kind):
    folder = write_idx(tmp_path / "in", "a", np.zeros((4, 3, 3)), range(4), zipped)
    path = next(folder.glob(f"a-{kind}*"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(Error, match=f"a-{kind}.* is cut off"):
        centerloss.convert(folder, tmp_path / "out")


def test_like_takes_the_format_and_class_list(data, photos, tmp_path):
    source = write_folders(tmp_path / "in", [3, 5, 40], range(2), size=32)
    train = centerloss.Dataset.open(data / "train")
    test = centerloss.convert(source, tmp_path / "test", like=data)["all"]
    assert (test.classes, test.format) == ([*train.classes, "c40"], train.format)
    assert sorted(d.label for d in datums(test.path)) == [3, 3, 5, 5, 7, 7]
    new = centerloss.convert(photos / "new", tmp_path / "new", like=data)["all"]
    assert len(new) == 48 and new.classes[0] == "c10"


@pytest.mark.parametrize(("by", "shared"), [("images", 6), ("classes", 0)])
def test_hold_out_divides_without_loss_or_overlap(photos, tmp_path, by, shared):
    whole = centerloss.convert(photos / "new", tmp_path / "all")["all"]
    parts = centerloss.convert(
        photos / "new", tmp_path / "out", hold_out=0.5, hold_out_by=by
    )
    train, test = contents(parts["train"]), contents(parts["test"])
    assert len(test) == 24 and sorted(train + test) == sorted(contents(whole))
    assert len({name for name, _ in train} & {name for name, _ in test}) == shared


def test_an_lmdb_from_caffes_own_tool_is_read(tmp_path):
    image = Image.fromarray(pattern(0, 0))
    with lmdb.open(str(tmp_path / "in")) as db, db.begin(write=True) as txn:
        raw = pattern(0, 0)[..., ::-1].transpose(2, 0, 1).tobytes()
        plain = caffe_pb2.Datum(channels=3, height=16, width=16, data=raw, label=4)
        packed = caffe_pb2.Datum(data=encoded(image), encoded=True, label=9)
        txn.put(b"a", plain.SerializeToString())
        txn.put(b"b", packed.SerializeToString())
    dataset = centerloss.convert(tmp_path / "in", tmp_path / "out")["all"]
    assert sorted(contents(dataset)) == [("4", raw), ("9", raw)]


@pytest.mark.parametrize("writable", [True, False])
def test_anothers_lmdb_is_locked_if_it_can_be_written(data, tmp_path, writable):
    (folder := tmp_path / "in").mkdir()
    shutil.copyfile(data / "test/data.mdb", folder / "data.mdb")
    (folder / "data.mdb").chmod(0o644 if writable else 0o444)
    reading = records.all_datums(folder)
    next(reading)
    assert (folder / "lock.mdb").exists() == writable
    if writable:
        script = "import lmdb, sys; print(lmdb.open(sys.argv[1]).readers())"
        readers = subprocess.check_output([sys.executable, "-c", script, folder])
        assert str(os.getpid()) in readers.decode().split()


def test_a_newer_format_version_is_refused(data, tmp_path):
    path = shutil.copytree(data / "test", tmp_path / "test") / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(Error, match="upgrade"):
        centerloss.Dataset.open(path.parent)


def test_overwrite_replaces_only_what_convert_wrote(photos, tmp_path):
    out = tmp_path / "out"
    centerloss.convert(photos / "known", out)
    for name in ("notes.txt", "test/notes.txt"):
        (out / name).write_text("mine")
    inside = shutil.copytree(photos / "new", out / "photos")
    assert len(centerloss.convert(inside, out, overwrite=True)["all"]) == 48
    assert not (out / "train").exists()
    assert [path.name for path in (out / "test").iterdir()] == ["notes.txt"]
    assert (out / "notes.txt").read_text() == "mine"
    assert len(list(inside.glob("*/*.png"))) == 48

    foreign = tmp_path / "foreign"
    foreign.mkdir()
    (foreign / "dataset.json").write_text('{"name": "mine"}')
    with pytest.raises(Error, match="did not write"):
        centerloss.convert(inside, foreign, overwrite=True)


def test_one_shared_class_costs_a_test_part_none_of_the_others(tmp_path):
    write_folders(tmp_path / "in/train", range(3), range(2))
    write_folders(tmp_path / "in/test", range(2, 6), range(2))
    test = centerloss.convert(tmp_path / "in", tmp_path / "out")["test"]
    assert test.classes == [f"c{kind}" for kind in range(6)]
    assert test.counts == [0, 0, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 100_000}, "from 1 to 4096"),
        ({"size": (1, 2, 3)}, "give a side"),
        ({"fit": "vector"}, "must be one of"),
        ({"pattern": "("}, "no regular expression"),
        ({"pattern": "c.*"}, "needs a group"),
        ({"seed": -1}, "0 or more"),
    ],
)
def test_bad_options_are_refused_before_anything_is_read(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        centerloss.convert(tmp_path / "absent", tmp_path / "out", **options)


def test_names_that_are_not_utf_8_and_very_deep_folders(tmp_path):
    source = write_folders(tmp_path / "in", range(2), range(2))
    (source / "c0").rename(source / "caf\udce9")
    deep = source / "c1"
    for _ in range(1100):
        (deep := deep / "d").mkdir()
    try:
        centerloss.convert(source, tmp_path / "d\udce9")
    finally:
        subprocess.run(["rm", "-r", source / "c1/d"], check=True)
    dataset = centerloss.Dataset.open(tmp_path / "d\udce9")
    assert sorted(name for name, _ in contents(dataset))[1:3] == ["c1", "caf\udce9"]
    assert all(os.path.isfile(dataset.source().origin(row)) for row in range(4))
