import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from samples import TINY, pattern, run_cli
from sklearn import metrics

import caffe
import centerloss
from centerloss import Centers, Error, Model
from centerloss.evaluation.summary import figures


def test_embedding_prepares_images_as_training_does(trained, data):
    net = caffe.Net(
        str(trained / "test.prototxt"),
        caffe.TEST,
        weights=str(trained / "model.caffemodel"),
    )
    net.forward()
    features = Model(trained).embed(data / "test")
    np.testing.assert_allclose(features[:16], net.blobs["feature"].data, atol=1e-4)


def test_files_pictures_and_arrays_give_the_same_feature(trained, photos):
    model, file = Model(trained), photos / "new/c10/c10_0001.png"
    pixels = pattern(10, 1)
    rows = model.embed([file, str(file), Image.fromarray(pixels), pixels])
    rows = [*rows, model.embed(pixels)[0], model.embed(pixels[None])[0]]
    np.testing.assert_allclose(rows, [model.embed(photos / "new")[0]] * 6, atol=1e-4)
    with pytest.raises(Error, match="uint8"):
        model.embed(pixels / 255)


def test_embed_and_predict_commands(trained, photos, tmp_path):
    folder, out = photos / "known/test", tmp_path / "f.npy"
    run_cli("embed", trained, folder, "--out", out)
    names, model = json.loads((tmp_path / "f.json").read_text())["rows"], Model(trained)
    features = np.load(out)
    assert sorted(names) == sorted(map(str, folder.glob("*/*.png")))
    np.testing.assert_allclose(features, model.embed(names), atol=1e-4)
    with pytest.raises(Error, match="--overwrite"):
        model.embed_to(folder, out)
    lines = run_cli("predict", trained, names[-1], "--top", 9).stdout.splitlines()
    rows = [line.split("\t") for line in lines]
    assert len(rows) == 7 and rows[0][:2] == [names[-1], "c6"]
    chances = [float(row[2]) for row in rows]
    assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(
        1, abs=1e-3
    )
    feature, center = features[-1], model.centers["c6"]
    cosine = metrics.pairwise.cosine_similarity([feature], [center])[0, 0]
    assert float(rows[0][3]) == pytest.approx(cosine, abs=2e-4)
    distance = model.predict(names[-1])[0][0].distance
    assert distance == pytest.approx(np.linalg.norm(feature - center), rel=1e-3)


def test_a_failed_embed_leaves_no_file(trained, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"no")
    with pytest.raises(Error, match=r"bad\.png"):
        Model(trained).embed_to(tmp_path / "bad.png", tmp_path / "f.npy")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.png"]


def test_centers_are_computed_set_and_saved(run_copy, photos):
    model = Model(run_copy)
    computed = model.compute_centers(photos / "known")
    mean = model.embed(photos / "known/train/c2").mean(axis=0)
    np.testing.assert_allclose(computed["c2"], mean, atol=1e-4)
    before = model.centers
    model.centers = computed.for_classes(["c2"])
    model.save()
    after = Model(run_copy).centers
    assert (after["c2"] == computed["c2"]).all() and (after["c2"] != before["c2"]).any()
    assert (after["c3"] == before["c3"]).all()
    for bad in (Centers(["nobody"], np.ones((1, 8))), Centers(["c2"], [[1]])):
        with pytest.raises(Error):
            model.centers = bad


def test_a_gallery_names_classes_that_were_never_trained(trained, photos):
    model = Model(trained)
    gallery = model.compute_centers(photos / "new")
    found = model.predict([pattern(k, 99) for k in range(10, 16)], centers=gallery)
    assert sum(r[0].name == f"c{k}" for k, r in enumerate(found, 10)) >= 5


def test_data_of_another_size_and_foreign_weights_are_refused(
    trained, photos, tmp_path
):
    small = centerloss.convert(photos / "new", tmp_path / "small", size=8)["all"]
    with pytest.raises(Error, match="--like"):
        centerloss.evaluate(trained, small)
    (tmp_path / "empty.caffemodel").write_bytes(b"")
    with pytest.raises(ValueError, match=r"empty\.caffemodel"):
        Model(trained, weights=tmp_path / "empty.caffemodel").embed(pattern(0, 0))


def test_threads_that_share_a_model_get_their_own_answers(trained):
    model, images = Model(trained), [pattern(i % 7, i) for i in range(300)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.embed, images))
    np.testing.assert_allclose(np.concatenate(together), model.embed(images), atol=1e-4)


def test_a_thread_does_not_wait_for_another_inside_the_net(trained, monkeypatch):
    model, forward, both = Model(trained), caffe.Net._forward, threading.Barrier(2)
    expected = model.embed(pattern(0, 0))

    def meet(net, *arguments):
        both.wait(20)
        forward(net, *arguments)

    monkeypatch.setattr(caffe.Net, "_forward", meet)
    with ThreadPoolExecutor(2) as pool:
        for features in pool.map(model.embed, [pattern(0, 0)] * 2):
            np.testing.assert_equal(features, expected)


def test_a_pickled_model_has_its_changes_and_outlives_its_run(run_copy, photos):
    model, image = Model(run_copy), pattern(0, 0)
    threshold = centerloss.calibrate(model, photos / "new").threshold
    plain, before = pickle.dumps(model), model.predict(image)
    assert pickle.loads(plain).run.path == run_copy.resolve()
    history = model.history
    assert history["center_loss"][-1][0] == TINY["steps"]
    model.net.params["feature"][1].data[...] += 1
    changed = pickle.dumps(model)
    shutil.rmtree(run_copy)
    copy = pickle.loads(pickle.dumps(pickle.loads(plain)))
    assert copy.predict(image) == before and copy.history == history
    assert copy.calibration.threshold == threshold
    assert centerloss.evaluate(copy, photos / "new")["new"]["held_out"]
    np.testing.assert_allclose(
        pickle.loads(changed).embed(image), copy.embed(image) + 1, atol=1e-4
    )
    with pytest.raises(Error, match="give save a path"):
        copy.save()


def test_bf16_only_rounds_the_features_and_shares_their_threshold(run_copy, photos):
    exact, quick = Model(run_copy), Model(run_copy, precision="bf16")
    threshold = centerloss.calibrate(exact, photos / "new").threshold
    assert quick.calibration.threshold == threshold
    ours, theirs = (model.embed(photos / "new") for model in (quick, exact))
    assert metrics.pairwise.paired_cosine_distances(ours, theirs).max() < 1e-3
    assert (ours != theirs).any() == caffe._caffe.has_bfloat16()
    np.testing.assert_equal(
        pickle.loads(pickle.dumps(quick)).embed(photos / "new"), ours
    )
    out = run_copy / "f.npy"
    run_cli("embed", run_copy, photos / "new", "--precision", "bf16", "--out", out)
    np.testing.assert_equal(np.load(out), ours)
    with pytest.raises(Error, match="float32 or bf16"):
        Model(run_copy, precision="half")


def test_bf16_says_so_where_the_device_lacks_it(trained, monkeypatch, caplog):
    monkeypatch.setattr("centerloss.inference.feature_net.has_bfloat16", lambda: False)
    Model(trained, precision="bf16").embed([pattern(0, 0)] * 2)
    assert caplog.text.count("float32 is used") == 1


def test_predict_shows_what_the_net_saw(trained, tmp_path):
    Image.fromarray(pattern(2, 0)).save(tmp_path / "a.png")
    Image.fromarray(pattern(3, 0)).resize((50, 70)).save(tmp_path / "b.png")
    run_cli("predict", trained, "a.png", "b.png", "--show", cwd=tmp_path)
    shown = [tmp_path / "shown" / name for name in ("1-a.png", "2-b.png")]
    np.testing.assert_equal(np.asarray(Image.open(shown[0])), pattern(2, 0))
    model = Model(trained)
    assert Image.open(shown[1]).size == (16, 16)
    np.testing.assert_equal(model.embed(shown[1]), model.embed(tmp_path / "b.png"))


def test_embedding_leaves_the_callers_log_alone(trained, tmp_path):
    caffe.log_to_file(tmp_path / "log")
    try:
        Model(trained).embed(pattern(0, 0))
        caffe.log("still mine")
    finally:
        caffe.log_to_file(None)
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.endswith("still mine")


def test_an_unreadable_image_costs_only_its_own_answer(trained, photos, tmp_path):
    model, bad = Model(trained), tmp_path / "bad.png"
    bad.write_bytes(b"no")
    odd = shutil.copy(photos / "known/test/c1/c1_0020.png", tmp_path / "a\tb\n\\.png")
    files = [bad, odd, bad, photos / "known/test/c2/c2_0020.png", bad]
    names = [[p.name for p in ranked] for ranked in model.predict(files)]
    assert names == [[], ["c1"], [], ["c2"], []]
    features = model.embed(files)
    assert np.isnan(features[::2]).all()
    np.testing.assert_allclose(features[1::2], model.embed(files[1::2]), atol=1e-4)
    model.embed_to(files, tmp_path / "f.npy")
    np.testing.assert_equal(np.load(tmp_path / "f.npy"), features)
    result = run_cli("predict", trained, *files, status=1)
    rows = [line.split("\t")[:2] for line in result.stdout.splitlines()]
    assert rows == [[rf"{tmp_path}/a\tb\n\\.png", "c1"], [str(files[3]), "c2"]]
    assert "bad.png" in result.stderr


def test_embed_and_save_replace_only_their_own_files(run_copy, tmp_path):
    model, image = Model(run_copy), pattern(0, 0)
    np.save(tmp_path / "a.npy", np.ones((1, 8), np.float32))
    (tmp_path / "b.json").write_text('{"rows": []}')
    for name in ("a.npy", "b.npy"):
        with pytest.raises(Error, match="did not write"):
            model.embed_to(image, tmp_path / name, overwrite=True)
    with pytest.raises(Error, match="caffemodel"):
        model.save(tmp_path / "b.json", overwrite=True)
    assert sorted(p.name for p in tmp_path.glob("*.*")) == ["a.npy", "b.json"]
    for images in ([image], [image] * 2):
        assert model.embed_to(images, tmp_path / "c.npy", overwrite=True) == len(images)
    before, edited = model.embed(image), tmp_path / "edited.caffemodel"
    for _ in range(2):
        model.net.params["feature"][1].data[...] += 1
        model.save(edited)
    other = Model(run_copy, weights=edited)
    for changed in (model, other):
        np.testing.assert_allclose(changed.embed(image), before + 2, atol=1e-4)
    with pytest.raises(Error, match="other weights"):
        other.save()
    other.save(overwrite=True)
    assert Model(run_copy).digest == other.digest


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "cosface"},
        {"loss": "arcface+center"},
        {"neck": True},
        {"loss": "triplet"},
    ],
    ids=str,
)
def test_each_head_predicts_as_its_own_net_does(data, photos, tmp_path, settings):
    model = centerloss.train(data, tmp_path / "run", **TINY | settings)
    files = sorted(photos.glob("known/test/*/*"))
    found = [ranked[0] for ranked in model.predict(files)]
    net = caffe.Net(
        str(tmp_path / "run/deploy.prototxt"), caffe.TEST, weights=str(model.weights)
    )
    pixels = np.array([cv2.imread(str(file)) for file in files]) - model.run.mean
    net.blobs["data"].reshape(len(files), 3, 16, 16)
    net.forward(data=pixels.transpose(0, 3, 1, 2) * model.run.scale)
    features = net.blobs[model.run.tables["centers"].input].data
    cosines = metrics.pairwise.cosine_similarity(features, model.centers.vectors)
    nearest = metrics.pairwise_distances_argmin(features, model.centers.vectors)
    if "triplet" in settings.values():
        best = nearest
        assert found[0].probability is None
    else:
        chances = net.blobs["prob"].data
        best = chances.argmax(axis=1)
        np.testing.assert_allclose(
            [p.probability for p in found], chances.max(1), atol=1e-4
        )
    assert [p.name for p in found] == [model.classes[label] for label in best]
    np.testing.assert_allclose(
        [p.similarity for p in found], cosines[range(len(files)), best], atol=1e-4
    )
    accuracy = np.mean(
        [p.name == file.parent.name for p, file in zip(found, files, strict=True)]
    )
    scores = centerloss.evaluate(model, data)["trained"]
    assert figures("trained", scores)["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.8
    truth = [model.classes.index(file.parent.name) for file in files]
    assert scores["nearest_center"]["top1"] == np.mean(nearest == truth)
