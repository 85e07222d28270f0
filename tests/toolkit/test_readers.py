import shutil
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from samples import contents, encoded, pattern, write_dots

import centerloss
from centerloss import Dataset, Error
from centerloss.data.batches import read_batches, read_pixels
from centerloss.data.images import ImageFormat
from centerloss.data.opening import open_data, open_images
from centerloss.data.source import DISTRACTOR, JUNK

DOT = ImageFormat(1, 1, 1)


def found(source):
    """Each image's grey level, and its class or mark."""
    levels = read_pixels(source, range(len(source)), DOT).ravel().tolist()
    names = [source.classes[n] if n >= 0 else n for n in source.labels.tolist()]
    return dict(zip(levels, names, strict=True))


def parts_in(path, **options):
    return {part: found(source) for part, source in open_data(path, **options).items()}


@pytest.mark.parametrize(
    ("first", "second", "part"),
    [
        ("train", "test", "test"),
        ("ds/train", "ds/test", "test"),
        ("train", "dev", "val"),
        ("train", "eval", "test"),
        ("trainset", "testset", "test"),
        ("train2017", "val2017", "val"),
        ("TrainData", "TestData", "test"),
        ("训练集", "测试集", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
    ],
)
def test_folders_of_parts_never_become_classes(tmp_path, first, second, part):
    names = [
        f"{top}/{name}/1.png" for top in (first, second) for name in ("cat", "dog")
    ]
    assert parts_in(write_dots(tmp_path, names)) == {
        "train": {0: "cat", 1: "dog"},
        part: {2: "cat", 3: "dog"},
    }


def test_parts_may_lie_inside_the_classes(tmp_path):
    names = [f"{name}/{top}/1.png" for top in ("train", "val") for name in "ab"]
    expected = {"train": {0: "a", 1: "b"}, "val": {2: "a", 3: "b"}}
    assert parts_in(write_dots(tmp_path, names)) == expected


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("train car", "train car"),
        ("n1/images n2/images", "n1 n2"),
        ("all/ann all/bo", "all/ann all/bo"),
        ("Greek/character01 Latin/character01", "Greek/character01 Latin/character01"),
        ("pets/cat plants/fern", "pets/cat plants/fern"),
    ],
)
def test_the_class_is_the_folder_that_names_one(tmp_path, folders, classes):
    write_dots(tmp_path, [f"{folder}/1.png" for folder in folders.split()])
    assert parts_in(tmp_path) == {"all": dict(enumerate(classes.split()))}


@pytest.mark.parametrize(
    "folders",
    [
        "ann/frontal ann/profile bo/frontal bo/profile",
        "ann ann/profile bo",
        "ann/holiday ann/work bo/party",
        "cam1/ann cam2/ann cam3/bo",
        "video1/track1 video1/track2 video2/track3",
        "old/Greek/character01 old/Greek/character02 new/Latin/character01",
    ],
)
def test_nested_folders_that_read_two_ways_are_refused(tmp_path, folders):
    write_dots(tmp_path, [f"{folder}/1.png" for folder in folders.split()])
    with pytest.raises(Error, match=r"--pattern.*name one, such as"):
        open_data(tmp_path)
    whole = parts_in(tmp_path, pattern="(.+)/")["all"]
    assert whole == dict(enumerate(folders.split()))


def test_unclear_folders_are_refused_and_the_advice_works(tmp_path):
    root = write_dots(tmp_path / "a", [f"{a}/{b}/1.png" for a in "ab" for b in "xy"])
    with pytest.raises(Error, match="a/x and b/x") as refusal:
        open_data(root)
    for advice, classes in (
        ("^([^/]+)/", "a a b b"),
        ("([^/]+)/[^/]+$", "x y x y"),
        ("(.+)/", "a/x a/y b/x b/y"),
    ):
        assert advice in str(refusal.value)
        assert parts_in(root, pattern=advice)["all"] == dict(enumerate(classes.split()))
    assert len(open_images(root, DOT)) == 4
    beside = [f"{top}/cat/1.png" for top in ("train", "test", "extra")]
    with pytest.raises(Error, match="training and test folders"):
        open_data(write_dots(tmp_path / "b", beside))


def test_every_image_is_taken_or_counted(tmp_path):
    names = ["a/1.png", "a/.2.png", ".old/1.png", "run/curves.png", "cover.png"]
    write_dots(tmp_path, names)
    (tmp_path / "run/solver.prototxt").touch()
    source = open_data(tmp_path).pick()
    assert found(source) == {0: "a"}
    assert source.skipped.total() == len(names) - 1
    assert str(tmp_path / "run") in " ".join(source.skipped)


def test_a_data_set_saved_among_its_images_is_not_taken_for_them(tmp_path):
    write_dots(tmp_path, [f"{name}/{i}.png" for name in "ab" for i in (1, 2)])
    centerloss.convert(tmp_path, tmp_path / "data", hold_out=0.5)
    assert parts_in(tmp_path) == {"all": dict(enumerate("aabb"))}


def test_a_pattern_finds_class_and_camera_in_a_flat_folder(tmp_path):
    write_dots(tmp_path, ["Ann_Lee_01.png", "Ann_Lee_02.png", "Bo_01.png"])
    with pytest.raises(Error, match="--pattern"):
        open_data(tmp_path).pick()
    source = open_data(tmp_path, pattern=r"(.+)_(?P<camera>\d+)").pick()
    assert found(source) == {0: "Ann_Lee", 1: "Ann_Lee", 2: "Bo"}
    assert source.cameras.tolist() == [1, 2, 1]
    with pytest.raises(Error, match=r"no class in 'Bo_01\.png'"):
        open_data(tmp_path, pattern="(.+)_Lee").pick()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("divided", [False, True])
def test_an_archive_gives_what_its_folder_does(tmp_path, kind, divided):
    tops = ("train/", "test/") if divided else ("",)
    names = [f"{top}{name}/{i}.png" for top in tops for name in "猫b" for i in (2, 10)]
    write_dots(tmp_path / "in/photos", [*names, "__MACOSX/b/._2.png"])
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path / "in")
    assert parts_in(archive) == parts_in(tmp_path / "in/photos")
    source = open_data(archive).pick("train")
    origins = {source.origin(row) for row in range(4)}
    assert origins == {f"{archive}/photos/{name}" for name in names[:4]}


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_unflagged_zip_names_are_utf_8_or_refused(tmp_path, encoding):
    name = "张三".encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for level, folder in enumerate(["b", "Q" * len(name)]):
            archive.writestr(f"{folder}/1.png", encoded(np.full((2, 2), level, "u1")))
    path.write_bytes(path.read_bytes().replace(b"Q" * len(name), name))
    if encoding == "gbk":
        with pytest.raises(Error, match=r"xd5.*not UTF-8"):
            open_data(path)
    else:
        assert parts_in(path) == {"all": {0: "b", 1: "张三"}}


def test_few_of_an_archives_large_members_are_held_at_once(tmp_path):
    image = encoded(np.zeros((2, 2), np.uint8)) + bytes(2**22)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, True, 1) as zip:
        for number in range(40):
            zip.writestr(f"{number % 2}/{number}.png", image)
    source = open_data(tmp_path / "a.zip").pick()
    tracemalloc.start()
    rows = sum(len(batch.rows) for batch in read_batches(source, DOT, workers=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 40 and peak < 15 * len(image)


def test_damage_in_an_archive_is_named(tmp_path):
    image = encoded(pattern(0, 0))
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.png", image)
        archive.writestr("b/1.png", encoded(pattern(1, 0)))
    path.write_bytes(path.read_bytes().replace(image, image[::-1]))
    with pytest.raises(Error, match=r"a\.zip/a/1\.png: the zip is damaged"):
        centerloss.convert(path, tmp_path / "out")
    rest = centerloss.convert(path, tmp_path / "out", skip_unreadable=True)["all"]
    assert rest.counts == [0, 1]

    write_dots(tmp_path / "in", ["a/1.png", "b/1.png"])
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "in", ".")
    with tarfile.open(path) as archive:
        between = archive.getmember("./b").offset
    path.write_bytes(path.read_bytes()[:between])
    with pytest.raises(Error, match="cut off"):
        open_data(path)


def test_market_1501_as_shipped(tmp_path):
    names = [
        "bounding_box_train/0002_c1s1_000451_03.jpg",
        "bounding_box_train/0007_c2s3_070952_01.jpg",
        "query/0001_c3s1_000551_00.jpg",
        "bounding_box_test/-1_c1s1_000401_03.jpg",
        "bounding_box_test/0000_c2s1_000151_01.jpg",
        "bounding_box_test/0001_c6s1_009601_02.jpg.jpg",
        "gt_bbox/0001_c1s1_001051_00.jpg",
    ]
    root = write_dots(tmp_path / "in/Market-1501-v15.09.15", names)
    (root / "readme.txt").touch()
    expected = {
        "train": {0: "0002", 1: "0007"},
        "query": {2: "0001"},
        "gallery": {3: JUNK, 4: DISTRACTOR, 5: "0001"},
    }
    archive = shutil.make_archive(tmp_path / "market", "zip", tmp_path / "in")
    centerloss.convert(root, tmp_path / "out")
    for path in (root, archive, tmp_path / "out"):
        assert parts_in(path) == expected
        gallery = open_data(path)["gallery"]
        cameras = dict(zip(found(gallery), gallery.cameras.tolist(), strict=True))
        assert cameras == {3: 1, 4: 2, 5: 6}
    assert len(Dataset.open(tmp_path / "out/gallery")) == 3
    assert parts_in(root / "bounding_box_test") == {"all": expected["gallery"]}


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        ("bounding_box_train query bounding_box_test", "000{}_c8_f0046182.jpg"),
        ("image_train image_query image_test", "000{}_c008_00016450_0.jpg"),
    ],
)
def test_duke_and_veri_as_shipped(tmp_path, folders, name):
    names = [f"{top}/{name.format(i)}" for i, top in enumerate(folders.split())]
    parts = open_data(write_dots(tmp_path, names))
    assert [found(part) for part in parts.values()] == [
        {i: f"000{i}"} for i in range(3)
    ]
    assert list(parts) == ["train", "query", "gallery"]
    assert parts["query"].cameras.tolist() == [8]


MARKET = ["0002_c1s1_000451_03.jpg", "0007_c2s3_070952_01.jpg"]
MARKET += ["-1_c3s1_000401_03.jpg", "0000_c4s1_000151_01.jpg"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (None, ["0002", "0007"]),
        (["2", "7", "-1", "0"], ["0002", "0007"]),
        (["0", "1", "2", "3"], ["0", "1"]),
        (["ann", "bo", "x", "y"], ["ann", "bo"]),
    ],
)
@pytest.mark.parametrize("form", ["list", "folders", "pattern", "zip"])
def test_re_id_names_keep_cameras_and_junk_in_any_form(tmp_path, form, labels, classes):
    folders = [f"{label}/" for label in labels] if labels else [""] * 4
    names = [folder + name for folder, name in zip(folders, MARKET, strict=True)]
    path = write_dots(tmp_path / "in", names)
    if form == "list":
        rows = [f"{n.partition('/')[0]},{n}" if labels else n for n in names]
        (path := path / "list.csv").write_text("\n".join(rows))
    elif form == "zip":
        path = shutil.make_archive(tmp_path / "packed", "zip", path)
    pattern = ("(.+)/" if labels else r"^(-?\d+)") if form == "pattern" else None
    source = open_data(path, pattern=pattern).pick()
    assert found(source) == dict(enumerate([*classes, JUNK, DISTRACTOR]))
    cameras = dict(zip(found(source), source.cameras.tolist(), strict=True))
    assert cameras == {0: 1, 1: 2, 2: 3, 3: 4}


def test_folders_that_disagree_with_re_id_names_are_refused(tmp_path):
    write_dots(tmp_path, [f"{top}/{name}" for top in "ab" for name in MARKET[:2]])
    with pytest.raises(Error, match="0002 and 0007 in one") as refusal:
        open_data(tmp_path).pick()
    assert (advice := r"^(-?\d+)") in str(refusal.value)
    assert open_data(tmp_path, pattern=advice).pick().classes == ["0002", "0007"]


@pytest.mark.parametrize("folder", ["{}", "mask_{}_v2"])
def test_msmt17_as_shipped(tmp_path, folder):
    halves = {"train": "train", "val": "train", "query": "test", "gallery": "test"}
    names = []
    for number, (part, half) in enumerate(halves.items()):
        name = f"0000/0000_00{number}_1{number}_0303morning_0015_0.jpg"
        (tmp_path / f"list_{part}.txt").write_text(f"{name} 0\n")
        names.append(f"{folder.format(half)}/{name}")
    parts = open_data(write_dots(tmp_path, names))
    for number, (part, half) in enumerate(halves.items()):
        assert found(parts[part]) == {number: f"{half}/0"}
        assert parts[part].cameras.tolist() == [10 + number]


def test_arrays_in_memory_and_in_files_give_the_same_data(tmp_path):
    images = np.array([pattern(kind, 0) for kind in range(4)])
    labels = np.array([10, 2, 10, 7])
    np.savez(tmp_path / "a.npz", images=images, labels=labels[:, None].astype(float))
    np.savez_compressed(tmp_path / "b.npz", labels, images.transpose(0, 3, 1, 2))
    planes = images[..., ::-1].transpose(0, 3, 1, 2)
    expected = sorted(
        zip(map(str, labels), map(np.ndarray.tobytes, planes), strict=True)
    )
    for data in ((images, list(labels)), tmp_path / "a.npz", tmp_path / "b.npz"):
        dataset = centerloss.convert(data, tmp_path / "out", overwrite=True)["all"]
        assert dataset.classes == ["2", "7", "10"]
        assert sorted(contents(dataset)) == expected


def test_keys_and_dicts_divide_arrays_into_parts(tmp_path):
    x, y = np.arange(4, dtype=np.uint8).repeat(4).reshape(4, 2, 2), np.array([*"abba"])
    np.savez(
        tmp_path / "a.npz", x_train=x[:3], y_train=y[:3], x_test=x[3:], y_test=y[3:]
    )
    expected = {"train": {0: "a", 1: "b", 2: "b"}, "test": {3: "a"}}
    assert parts_in(tmp_path / "a.npz") == expected
    assert parts_in({"train": (x[:3], y[:3]), "test": (x[3:], y[3:])}) == expected


def test_plain_vectors_are_stored_as_floats(tmp_path):
    vectors = np.random.default_rng(0).normal(5, 2, (30, 7)).astype(np.float32)
    dataset = centerloss.convert((vectors, np.arange(30) % 3), tmp_path / "out")["all"]
    source = dataset.source()
    rows = [int(source.origin(row).removeprefix("array#")) for row in range(30)]
    stored = read_pixels(source, range(30), dataset.format)
    np.testing.assert_array_equal(stored, vectors[rows].reshape(30, 7, 1, 1))
    assert source.labels.tolist() == [row % 3 for row in rows]
    np.testing.assert_allclose(dataset.mean, vectors.mean(axis=0), rtol=1e-6)
    assert dataset.std == pytest.approx((vectors - vectors.mean(axis=0)).std())


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        (np.zeros((3, 4)), [1, 2], "one for each of the 3"),
        (np.zeros((3, 4)), np.eye(3), "one for each of the 3"),
        (np.zeros((2, 4)), [1, 0.5], "0.5 is not a whole number"),
        (np.array([[0, 1], [np.nan, 1]]), [1, 2], "#1: .* not finite"),
        (np.zeros(2), [1, 2], "shape"),
        (np.zeros((2, 5, 5, 5)), [1, 2], "shape"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, values, labels, message):
    with pytest.raises(Error, match=message):
        centerloss.convert((values, labels), tmp_path / "out")


def write_rec(folder, payloads):
    """As dmlc-core writes it: a payload is split wherever it holds the magic."""
    magic, content, index = struct.pack("<I", 0xCED7230A), b"", ""
    for key, payload in payloads.items():
        index += f"{key}\t{len(content)}\n"
        pieces = payload.split(magic)
        codes = [1, *[2] * (len(pieces) - 2), 3] if len(pieces) > 1 else [0]
        for code, piece in zip(codes, pieces, strict=True):
            content += magic + struct.pack("<I", code << 29 | len(piece))
            content += piece + bytes(-len(piece) % 4)
    (folder / "train.rec").write_bytes(content)
    (folder / "train.idx").write_text(index)


def test_insightfaces_records(tmp_path):
    def payload(label, floats=(), level=None, id=0):
        image = b"" if level is None else encoded(np.full((2, 2), level, np.uint8))
        header = struct.pack("<IfQQ", len(floats), label, id, 0)
        return header + struct.pack(f"<{len(floats)}f", *floats) + image

    write_rec(
        tmp_path,
        {
            1: payload(0, level=1),
            2: payload(0, [85741, 1], level=2),
            3: payload(85741, level=3, id=0xCED7230A),
            0: payload(0, [4, 6]),
            4: payload(0, [1, 2]),
            5: payload(0, [2, 4]),
        },
    )
    expected = {"all": {1: "0", 2: "85741", 3: "85741"}}
    assert parts_in(tmp_path) == parts_in(tmp_path / "train.rec") == expected
    assert open_data(tmp_path).pick().origin(2).endswith("train.rec#3")
    (tmp_path / "train.idx").unlink()
    assert parts_in(tmp_path) == expected
    (tmp_path / "train.rec").write_bytes((tmp_path / "train.rec").read_bytes()[:150])
    with pytest.raises(Error, match=r"train\.rec, offset \d+: .*cut off"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.h5", b"\x89HDF\r\n\x1a\n\0\0", "unknown kind"),
        ("a.json", b'{"a": 1}', "unknown kind"),
        ("a.npz", b"PK\3\4 cut", "damaged"),
        ("a.npy", b"", "damaged"),
        ("a.tar.gz", b"no", "damaged"),
        ("a.rec", b"no record", "not RecordIO"),
        ("a.png", b"", "single image"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_what_it_is(
    tmp_path, name, content, message
):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        open_data(tmp_path / name).pick()
