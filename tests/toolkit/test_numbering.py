"""Whether one list's numbered classes are another's."""

import json
import shutil

import numpy as np
import pytest
from samples import pattern, run_cli, write_dots

import centerloss
from centerloss import Dataset, Error
from centerloss.data.opening import open_data
from centerloss.data.seen import Seen, compare_classes, same_classes


def arrays(kinds, indices):
    images = np.array([pattern(kind, i) for kind in kinds for i in indices])
    return images, np.repeat(np.arange(len(kinds)), len(indices))


def saved(path, kinds=range(4), indices=range(4)):
    images, labels = arrays(kinds, indices)
    np.savez(path, images=images, labels=labels)
    return path


def verdict(train, data, part="test"):
    source = open_data(data).pick(part)
    return compare_classes(train.classes, Seen.of(train), source, train.format)


@pytest.fixture
def train(tmp_path):
    return centerloss.convert(saved(tmp_path / "a.npz"), tmp_path / "train")["all"]


@pytest.mark.parametrize("kinds", [range(4), range(4, 8)])
def test_looks_decide_nothing_and_the_user_is_asked(train, tmp_path, kinds):
    source = open_data(saved(tmp_path / "a.npz", kinds, range(4, 8))).pick()
    arguments = train.classes, Seen.of(train), source, train.format
    with pytest.raises(Error, match=r"--same-classes.*--new-classes"):
        same_classes(*arguments)
    assert [same_classes(*arguments, said) for said in (True, False)] == [True, False]


def test_parts_of_one_source_share_their_numbers_wherever_they_lie(tmp_path):
    (tmp_path / "in").mkdir()
    saved(tmp_path / "in/train.npz"), saved(tmp_path / "in/test.npz", indices=[8, 9])
    train = centerloss.convert(tmp_path / "in", tmp_path / "out")["train"]
    for path in ("in", "out/test"):
        moved = shutil.move(tmp_path / path, tmp_path / f"moved-{len(path)}")
        assert verdict(Dataset.open(train), moved) is True


def test_a_held_out_share_keeps_its_numbers(train, tmp_path):
    for source in (tmp_path / "a.npz", train):
        parts = centerloss.convert(source, tmp_path / "o", hold_out=0.5, overwrite=True)
        assert verdict(parts["train"], parts["test"]) is True


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, None), ({"like": 1}, True), ({"like": 1, "new_classes": True}, False)],
)
def test_like_records_where_the_numbers_come_from(train, tmp_path, options, expected):
    options = options | ({"like": train} if options else {})
    other = saved(tmp_path / "b.npz", indices=[8, 9])
    centerloss.convert(other, tmp_path / "other", **options)
    assert verdict(train, tmp_path / "other") is expected


@pytest.mark.parametrize(("kinds", "same"), [(range(4), True), ([1, 2, 3, 0], None)])
def test_shared_images_count_if_their_numbers_agree(train, tmp_path, kinds, same):
    assert verdict(train, saved(tmp_path / "b.npz", kinds, range(3, 9))) is same


def test_labels_in_memory_and_names_mean_what_they_say(train, data, photos):
    assert verdict(train, arrays(range(4), [8, 9])) is True
    assert verdict(Dataset.open(data / "train"), photos / "known/test") is True


def test_published_re_id_sets_are_different_people(tmp_path):
    def write(name, ending, skipped):
        names = [f"000{who}_c{camera}{ending}.jpg" for who in "12" for camera in "12"]
        unused = [f"../unused/{n}.png" for n in range(skipped)]
        (tmp_path / name).mkdir()
        return write_dots(tmp_path / name, unused + names)

    market = write("market", "s1_000451_03", 0)
    duke, own = write("duke", "_f0046182", 10), write("own", "s1_000001_00", 20)
    train = centerloss.convert(market, tmp_path / "out")["all"]
    assert (verdict(train, duke), verdict(train, own)) == (False, None)
    merged = open_data([market, duke]).pick().classes
    assert merged == ["duke/0001", "duke/0002", "market/0001", "market/0002"]


def test_numbered_sources_are_merged_only_as_the_user_says(tmp_path):
    files = saved(tmp_path / "a.npz", [0, 1]), saved(tmp_path / "b.npz", [2, 3])
    out = tmp_path / "out"
    assert "--same-classes" in run_cli("convert", *files, out, status=1).stderr
    for flag, classes in (("same", "0 1"), ("new", "a/0 a/1 b/0 b/1")):
        run_cli("convert", *files, out, f"--{flag}-classes", "--overwrite")
        assert Dataset.open(out).classes == classes.split()


def test_records_of_the_release_before_still_tell(tmp_path):
    parts = centerloss.convert(saved(tmp_path / "a.npz"), tmp_path / "o", hold_out=0.5)
    for part in parts.values():
        stored = json.loads((part.path / "dataset.json").read_text())
        del stored["numbering"]
        (part.path / "dataset.json").write_text(json.dumps(stored | {"version": 2}))
    train = parts["train"]
    np.savez(tmp_path / "seen.npz", hashes=np.sort(train.hashes), names=["0"])
    seen = Seen.load(tmp_path / "seen.npz", train.digest)
    other = saved(tmp_path / "b.npz", indices=[8, 9])
    found = [
        compare_classes(train.classes, seen, open_data(data).pick(), train.format)
        for data in (tmp_path / "o/test", tmp_path / "a.npz", other)
    ]
    assert found == [True, True, None]
