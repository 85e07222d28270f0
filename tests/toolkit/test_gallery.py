import shutil

import numpy as np
import pytest
from PIL import Image
from samples import pattern, run_cli, write_folders
from sklearn.metrics.pairwise import cosine_similarity

import centerloss
from centerloss import UNKNOWN, Error, Gallery, Model


def people(kinds, indices):
    images = np.array([pattern(kind, i) for kind in kinds for i in indices])
    return images, np.repeat([f"p{kind}" for kind in kinds], len(indices))


@pytest.fixture(scope="module")
def calibrated(trained, tmp_path_factory):
    model = Model(shutil.copytree(trained, tmp_path_factory.mktemp("kept") / "run"))
    centerloss.calibrate(model, people(range(1000, 2000), range(2)), far=0.01)
    return model


def test_verify_accepts_the_share_of_wrong_pairs_that_was_asked_for(calibrated):
    features = calibrated.embed(people(range(3000, 3500), [0])[0])
    scores = cosine_similarity(features)[np.triu_indices(500, 1)]
    threshold = Model(calibrated.run.path).calibration.threshold
    assert np.mean(scores > threshold) == pytest.approx(0.01, rel=0.25)
    image = pattern(3000, 0)
    assert calibrated.verify(image, image)
    far = cosine_similarity(features)[0].argmin()
    verdict = calibrated.verify(image, pattern(3000 + far, 0))
    assert not verdict and verdict.threshold == threshold


@pytest.mark.parametrize(("size", "each"), [(3, 1), (300, 1), (60, 5)])
def test_the_rate_of_accepted_strangers_holds_for_any_gallery(calibrated, size, each):
    gallery = Gallery(calibrated)
    images, names = people(range(1000, 1000 + size), range(each))
    gallery.enrol(images, np.char.upper(names))  # These were calibrated on, too.
    found = gallery.predict(people(range(5000, 6000), [0])[0], far=0.1)
    assert np.mean([r[0].name != UNKNOWN for r in found]) == pytest.approx(
        0.1, abs=0.035
    )


def test_calibration_refuses_too_little_data_and_trained_classes(run_copy, photos):
    model, image = Model(run_copy), pattern(0, 0)
    with pytest.raises(Error, match="centerloss calibrate"):
        model.verify(image, image)
    with pytest.raises(Error, match="was trained on"):
        centerloss.calibrate(model, photos / "known")
    with pytest.raises(Error, match=r"too small.*--far 0\.2 "):
        centerloss.calibrate(model, photos / "new")
    with pytest.raises(Error, match="too small"):
        centerloss.calibrate(model, people([50], range(9)), 1)
    centerloss.calibrate(model, photos / "new", 0.2)
    assert centerloss.evaluate(model, photos / "new")["new"]["calibrated"] == {
        "threshold": model.calibration.threshold,
        "asked_far": 0.2,
        "far": pytest.approx(0.2, abs=0.002),
        "tar": model.calibration.tar,
        "calibration_images": 48,
    }
    with pytest.raises(Error, match="--overwrite"):
        centerloss.calibrate(model, people(range(50, 60), range(2)), 0.2)
    gallery = Gallery(model)
    gallery.enrol(photos / "new")
    with pytest.raises(Error, match="too small"):
        gallery.predict(image)


def test_a_gallery_grows_to_what_enrolling_at_once_gives(trained, photos, tmp_path):
    model, path = Model(trained), tmp_path / "gallery"
    gallery = Gallery(model)
    gallery.enrol(write_folders(tmp_path / "first", [12, 15, 30], range(1, 4)))
    gallery.save(path)
    grown, stale = Gallery.open(path, model), Gallery.open(path, model)
    grown.remove("c30")
    assert grown.enrol(photos / "new") == 48 - 6
    (path / "notes.txt").write_text("mine")
    grown.save(path)
    with pytest.raises(Error, match="changed meanwhile"):
        stale.save(path)
    saved, means = Gallery.open(path, model), model.compute_centers(photos / "new")
    assert saved.counts.tolist() == [8] * 6 and (path / "notes.txt").exists()
    np.testing.assert_allclose(
        saved.centers.for_classes(means.classes).vectors, means.vectors, atol=1e-4
    )
    assert Gallery(model).enrol(photos / "known") == 140  # Its train part.
    changed = Model(trained)
    changed.net.params["feature"][1].data[0] += 1
    with pytest.raises(Error, match="other weights"):
        Gallery.open(path, changed)


def test_the_commands_from_enrolling_to_unknown(calibrated, tmp_path):
    run, gallery = calibrated.run.path, tmp_path / "gallery"
    (tmp_path / "staff").mkdir()
    ann, bob, stranger = (
        tmp_path / name for name in ("staff/Ann Lee.png", "staff/bob.png", "x.png")
    )
    for kind, file in enumerate((ann, bob, stranger), 7000):
        Image.fromarray(pattern(kind, 0)).save(file)
    run_cli("enrol", run, gallery, tmp_path / "staff")
    result = run_cli("predict", run, ann, stranger, "--gallery", gallery, "--top", 2)
    rows = [line.split("\t") for line in result.stdout.splitlines()]
    assert [row[1] for row in rows] == ["Ann Lee", "unknown"]
    assert rows[0][2:] == ["-", "1.0000"] and "cosine" in result.stderr
    assert run_cli("verify", run, ann, stranger).stdout.startswith("different\t")


def test_files_of_one_name_do_not_make_two_people_one(trained, tmp_path):
    for kind, name in enumerate(("ann", "bob")):
        (tmp_path / name).mkdir()
        Image.fromarray(pattern(kind, 0)).save(tmp_path / name / "1.png")
    gallery = Gallery(Model(trained))
    assert [gallery.enrol(tmp_path / "ann") for _ in range(2)] == [1, 0]
    with pytest.raises(Error, match=r"bob/1\.png.*--name"):
        gallery.enrol(tmp_path / "bob")
    gallery.enrol(tmp_path)
    assert gallery.classes == ("1", "ann", "bob")
