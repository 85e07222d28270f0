import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from samples import contents, gnt_record, pattern, write_folders

import centerloss
from centerloss import Dataset, Error
from centerloss.data.batches import read_batches, read_pixels
from centerloss.data.dataset import find_datasets
from centerloss.data.opening import open_data
from centerloss.data.seen import Seen


def hashes_of(source, format):
    return np.concatenate([batch.hashes for batch in read_batches(source, format)])


def test_each_record_leads_back_to_its_file(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(photos)
    dataset = Dataset.open(centerloss.convert("new", tmp_path / "out")["all"])
    monkeypatch.chdir(tmp_path)
    source, rows = dataset.source(), [47, 0, 20, 0]
    for row, pixels in zip(
        rows, read_pixels(source, rows, dataset.format), strict=True
    ):
        file = Path(source.origin(row))
        assert file.parent.name == source.classes[source.labels[row]]
        np.testing.assert_array_equal(dataset.format.load(file), pixels)
    np.testing.assert_array_equal(hashes_of(source, dataset.format), dataset.hashes)


def test_a_gnt_record_is_known_by_its_number(tmp_path):
    records = [gnt_record("啊", np.full((side, side), side)) for side in (1, 0, 3)]
    (tmp_path / "a.gnt").write_bytes(b"".join(records))
    dataset = centerloss.convert(tmp_path / "a.gnt", tmp_path / "out", size=1)["all"]
    source = dataset.source()
    levels = read_pixels(source, [0, 1], dataset.format).ravel().tolist()
    origins = {Path(source.origin(row)).name: levels[row] for row in (0, 1)}
    assert origins == {"a.gnt#0": 1, "a.gnt#2": 3}


def test_the_digest_follows_pixels_labels_and_order(tmp_path):
    images = np.array([pattern(0, i) for i in range(6)])

    def digest(images=images, labels="aaabbb", **options):
        data = (images, list(labels))
        centerloss.convert(data, tmp_path / "out", overwrite=True, **options)
        return Dataset.open(tmp_path / "out").digest

    touched = images.copy()
    touched[3, 0, 0, 0] ^= 1
    others = digest(touched), digest(labels="aabbbb"), digest(labels="aaaccc")
    assert digest() == digest()
    assert len({digest(), digest(seed=1), *others}) == 5


def test_trained_images_are_known_again_in_any_form(data, photos, tmp_path):
    train, test = find_datasets(data).values()
    Seen.of(train).save(tmp_path / "seen.npz")
    seen = Seen.load(tmp_path / "seen.npz")
    files = open_data(photos / "known")
    assert seen.holds(hashes_of(files["train"], train.format)).all()
    assert not seen.holds(hashes_of(files["test"], train.format)).any()
    assert Seen.of(test, seen).holds(np.append(train.hashes, test.hashes)).all()


@pytest.fixture
def version1(tmp_path):
    """From `write_folders(range(3), range(4), size=8)`, with a quarter held out."""
    with tarfile.open(Path(__file__).with_name("version1_data.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "data"


def test_version_1_opens_whole_and_is_not_written_to(version1, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in version1.rglob("*")}

    for lock in version1.glob("*/lock.mdb"):
        lock.unlink()
    before = state()
    source = write_folders(tmp_path / "in", range(3), range(4), size=8)
    today = centerloss.convert(source, tmp_path / "today", hold_out=0.25)
    for part, old in find_datasets(version1).items():
        assert contents(old) == contents(today[part])
        assert (old.digest, old.mean) == (today[part].digest, today[part].mean)
        assert Seen.of(old).holds(today[part].hashes).all()
        assert today["train"].digest in old.source().numbering()
    assert state() == before


def test_version_1_can_be_converted_again_and_overwritten(version1, photos, tmp_path):
    again = centerloss.convert(version1, tmp_path / "again")
    assert sorted(contents(again["test"])) == sorted(
        contents(Dataset.open(version1 / "test"))
    )
    (version1 / "notes.txt").write_text("mine")
    centerloss.convert(photos / "new", version1, overwrite=True)
    assert (version1 / "notes.txt").exists() and not (version1 / "train").exists()


@pytest.mark.parametrize(
    "name", ["data.mdb", "labels.npy", "index.npy", "dataset.json"]
)
def test_a_cut_file_is_named_as_damage(data, tmp_path, name):
    folder = shutil.copytree(data / "test", tmp_path / "test")
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(Error, match=r"cut off|damaged"):
        contents(Dataset.open(folder))


def test_two_readers_share_one_data_set(data):
    dataset = Dataset.open(data / "test")
    first, second = (read_batches(dataset.source(), dataset.format, 8) for _ in "ab")
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one.pixels, other.pixels)
