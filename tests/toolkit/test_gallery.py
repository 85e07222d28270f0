import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import TINY, face_scene, pattern, run_cli, write_detector, write_folders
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


def test_calibration_refuses_trained_classes_and_a_single_one(run_copy, photos):
    model, image = Model(run_copy), pattern(0, 0)
    with pytest.raises(Error, match="centerloss calibrate"):
        model.verify(image, image)
    with pytest.raises(Error, match=r"was trained on.*--keep"):
        centerloss.calibrate(model, photos / "known")
    with pytest.raises(Error, match="too small"):
        centerloss.calibrate(model, people([50], range(9)), 1)
    centerloss.calibrate(model, photos / "new", 0.2)
    assert centerloss.evaluate(model, photos / "new")["new"]["calibrated"] == {
        "threshold": model.calibration.threshold,
        "asked_far": 0.2,
        "far": pytest.approx(0.2 - 2 / 15, abs=0.002),  # Less its uncertainty.
        "tar": model.calibration.tar,
        "calibration_images": 48,
    }
    own = centerloss.evaluate(model, photos / "new", threshold=-1)["new"]["calibrated"]
    assert own == {"threshold": -1, "far": 1, "tar": 1}
    with pytest.raises(Error, match="--overwrite"):
        centerloss.calibrate(model, people(range(50, 60), range(2)), 0.2)


def test_twenty_people_give_their_strictest_threshold(run_copy, caplog):
    model, (images, names) = Model(run_copy), people(range(100, 120), range(5))
    found = centerloss.calibrate(model, (images, names))
    impostors = cosine_similarity(model.embed(images))[names[:, None] != names]
    assert found.threshold == pytest.approx(impostors.max(), abs=1e-4)
    assert found.threshold >= impostors.max() - 1e-6 and found.far == 2 / 190
    scores = centerloss.evaluate(model, (images, names), fars=[0.1, 0.01])["new"]
    assert [p["tar"] is None for p in scores["tar_at_far"]] == [False, True]
    assert scores["no_false_accept"]["tar"] == found.tar

    gallery = Gallery(model)
    gallery.enrol(*people(range(200, 204), range(3)))
    assert {r[0].name for r in gallery.predict(images)} == {UNKNOWN}
    assert gallery.promised_far() == 0.1 and gallery.threshold() >= found.threshold
    assert "rate of 0.011" in caplog.text and "rate of 0.1." in caplog.text
    assert "--far" not in caplog.text


def test_a_gallery_with_no_threshold_asks_for_one(trained, photos, tmp_path):
    image, staff = photos / "new/c10/c10_0001.png", tmp_path / "staff"
    refusal = run_cli("predict", trained, image, "--gallery", photos / "new", status=1)
    assert all(way in refusal.stderr for way in ("calibrate", "--threshold", "--far 1"))
    printed = run_cli("enrol", trained, staff, photos / "new", "--threshold", 1).stdout
    assert "48 images of 6 classes" in printed
    gallery = Gallery.open(staff, Model(trained))
    limits = {}, {"far": 1}, {"threshold": 0.5}
    names = [gallery.predict(image, **limit)[0][0].name for limit in limits]
    assert names == [UNKNOWN, "c10", "c10"]
    for limit in {"far": 1, "threshold": 0}, {"threshold": 2}:
        with pytest.raises(Error, match="threshold"):
            gallery.predict(image, **limit)


def test_ready_features_are_enrolled_and_searched_as_images_are(calibrated, tmp_path):
    images, names = people(range(200, 210), range(3))
    queries = people(range(205, 215), [7])[0]
    by_images, by_features, bare = Gallery(calibrated), Gallery(calibrated), Gallery()
    by_images.enrol(images, names)
    for gallery in by_features, bare:
        assert gallery.enrol_features(calibrated.embed(images), names) == 30
    bare.save(tmp_path / "bare")
    bare, features = Gallery.open(tmp_path / "bare"), calibrated.embed(queries)

    def answers(found):
        return [[(p.name, p.similarity) for p in ranked] for ranked in found]

    expected = answers(by_images.predict(queries, 2, far=0.1))
    assert answers(by_features.search(features, 2, far=0.1)) == expected
    limit = by_images.threshold(0.1)
    assert answers(bare.search(features, 2, threshold=limit)) == expected
    assert bare.enrol_features(features[-2:], "newcomer") == 2
    for message, action in (
        ("--threshold", lambda: bare.search(features)),
        ("wide", lambda: bare.search(features[:, 1:], far=1)),
        ("wide", lambda: bare.enrol_features(features[:, 1:], "x")),
        ("no model", lambda: bare.enrol(images)),
        ("no known model", lambda: Gallery.open(tmp_path / "bare", calibrated)),
    ):
        with pytest.raises(Error, match=message):
            action()


@pytest.mark.parametrize("score", [None, "probability", "similarity"])
def test_a_classifier_keeps_the_share_of_its_own_classes(run_copy, photos, score):
    def own(indices):
        images, names = people(range(7), indices)
        return images, np.char.replace(names, "p", "c")

    def named(images, **options):
        return np.mean([r[0].name != UNKNOWN for r in model.predict(images, **options)])

    model, fresh = Model(run_copy), own(range(300, 450))[0]
    strangers = people(range(500, 700), [0])[0]
    assert named(strangers) == 1
    with pytest.raises(Error, match="calibrate RUN DATA --keep"):
        named(strangers, keep=0.9)
    with pytest.raises(Error, match="0 held-out images"):
        centerloss.calibrate(model, photos / "known/train", keep=0.9)
    found = centerloss.calibrate(model, own(range(100, 250)), keep=0.9, score=score)
    assert found.score == (score or "distance")
    assert named(fresh) == pytest.approx(0.9, abs=0.035) and named(strangers) < 0.5
    assert named(fresh, keep=0.5) == pytest.approx(0.5, abs=0.06)
    assert named(fresh, threshold=found.threshold) == named(fresh)
    assert named(strangers, keep=1) == 1
    model.centers = model.compute_centers(photos / "known")
    with pytest.raises(Error, match="other weights or centers"):
        named(strangers)


def test_the_commands_let_a_classifier_say_unknown(run_copy, photos):
    printed = run_cli("calibrate", run_copy, photos / "known", "--keep", 0.9).stdout
    assert printed.startswith("Unknown at a distance of") and "keeps 90%" in printed
    lines = run_cli("predict", run_copy, photos / "new").stdout.splitlines()
    assert np.mean([line.split("\t")[1] == UNKNOWN for line in lines]) > 0.5


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run["format"].update(fit="crop"),
        lambda run: run["format"].update(white=4095),
        lambda run: run.update(feature="pool3"),
        None,
    ],
)
def test_any_change_to_the_features_retires_thresholds(calibrated, tmp_path, change):
    run = shutil.copytree(calibrated.run.path, tmp_path / "run")
    Gallery(Model(run)).save(tmp_path / "staff")
    assert Model(run).calibration and Gallery.open(tmp_path / "staff", Model(run))
    if change:
        change(stored := json.loads((run / "run.json").read_text()))
        (run / "run.json").write_text(json.dumps(stored))
    else:  # A layer with no weights.
        text = (run / "deploy.prototxt").read_text()
        (run / "deploy.prototxt").write_text(text.replace("pool: MAX", "pool: AVE"))
    assert Model(run).calibration is None
    with pytest.raises(Error, match="enrol the images again"):
        Gallery.open(tmp_path / "staff", Model(run))


def test_a_version2_threshold_and_gallery_open_with_their_own_run(tmp_path):
    with tarfile.open(Path(__file__).with_name("version2_gallery.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    model = Model(tmp_path / "run")
    assert model.calibration.threshold == pytest.approx(0.728004)
    gallery = Gallery.open(tmp_path / "staff", model)
    assert gallery.predict(pattern(201, 0), far=0.1)[0][0].name == "p201"
    replace(model.run, made_in=3).save()  # As if it had been imported again.
    assert Model(tmp_path / "run").calibration is None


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


def test_each_face_in_a_photo_gets_an_answer_and_its_box(tmp_path):
    scenes = [face_scene(kind, index=i) for kind in range(4) for i in range(4)]
    options = {
        "fit": "face",
        "size": 28,
        "detector": write_detector(tmp_path / "d.onnx"),
    }
    centerloss.convert(
        (scenes, np.repeat(list("abcd"), 4)), tmp_path / "data", **options
    )
    model = centerloss.train(tmp_path / "data", tmp_path / "run", **TINY)
    photos = {"b": [1], "d": [3], "empty": [], "group": [3, 1]}
    for name, kinds in photos.items():
        Image.fromarray(face_scene(*kinds, index=9)).save(tmp_path / f"{name}.png")
    files = [tmp_path / f"{name}.png" for name in photos]
    said = run_cli("enrol", "run", "staff", *files, cwd=tmp_path, status=1).stderr
    assert "no face" in said and "2 faces" in said and "not enrolled: 2" in said
    left, right = (16, 24, 128, 136), (144, 24, 256, 136)
    gallery = Gallery.open(tmp_path / "staff", model)
    for found in model.predict(files[1:]), gallery.predict(files[1:], far=1):
        assert [[(p.name, p.box) for p in each] for each in found] == [
            [("d", left)],
            [],
            [("d", left), ("b", right)],
        ]
    printed = run_cli("predict", "run", "group.png", "--show", cwd=tmp_path).stdout
    boxes = [line.split("\t")[-1] for line in printed.splitlines()]
    assert boxes == ["16,24,128,136", "144,24,256,136"]
    assert len(list(tmp_path.glob("shown/*-group.png"))) == 2
    for image in files[2:]:
        with pytest.raises(Error, match="face"):
            model.verify(files[0], image, 0.5)
