import json

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from workflow_samples import TINY, pattern, run_cli, write_folders

import caffe
import centerloss
from centerloss import Centers, Error, Model
from centerloss.data.pairs import read_pairs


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
    distance = np.linalg.norm(features[-1] - model.centers["c6"])
    assert float(rows[0][3]) == pytest.approx(distance, rel=2e-3)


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


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        ("convnet", (28, 28)),
        ("convnet", (46, 57)),
        ("convnet", (7, 12)),
        ("lenet++", (28, 28)),
    ],
)
def test_opencv_reads_an_export_to_the_same_features(photos, tmp_path, backbone, size):
    data = centerloss.convert(photos / "new", tmp_path / "data", size=size)["all"]
    model = centerloss.train(
        data, tmp_path / "run", backbone=backbone, **TINY | {"steps": 9}
    )
    out, file = tmp_path / "export", tmp_path / "image.png"
    Image.fromarray(pattern(0, 0)).resize(size).save(file)
    run_cli("export", model.run.path, out)
    assert b"CenterLoss" not in (out / "model.caffemodel").read_bytes()
    about = json.loads((out / "model.json").read_text())
    net = cv2.dnn.readNetFromCaffe(
        str(out / "deploy.prototxt"), str(out / "model.caffemodel")
    )
    net.setInput(
        cv2.dnn.blobFromImage(cv2.imread(str(file)), about["scale"], mean=about["mean"])
    )
    np.testing.assert_allclose(
        net.forward(about["feature"]), model.embed(file), atol=1e-4
    )
    np.testing.assert_equal(np.load(out / "centers.npy"), model.centers.vectors)


def test_evaluate_scores_trained_and_new_classes_apart(run_copy, tmp_path):
    mixed = write_folders(tmp_path / "mixed", [1, 4, 5, 20, 21, 22], range(50, 60))
    (mixed / "c1/c1_0050.png").rename(mixed / "c4/wrong.png")
    printed = run_cli("evaluate", run_copy, mixed).stdout
    out = run_copy / "evaluation-mixed"
    result, model = json.loads((out / "evaluation.json").read_text()), Model(run_copy)
    assert {path.stem for path in out.glob("*.png")} == {
        "features-trained",
        "features-new",
        "roc",
        "confused",
    }
    files = sorted(mixed.glob("c[145]/*"))
    predicted = [ranked[0].name for ranked in model.predict(files)]
    accuracy = metrics.accuracy_score([file.parent.name for file in files], predicted)
    assert result["trained"]["softmax"]["top1"] == pytest.approx(accuracy)
    assert {"true": "c4", "predicted": "c1", "count": 1} in result["trained"][
        "most_confused"
    ]
    files = sorted(mixed.glob("c2?/*"))
    labels, upper = np.arange(30) // 10, np.triu_indices(30, 1)
    similarity = metrics.pairwise.cosine_similarity(model.embed(files))[upper]
    area = metrics.roc_auc_score((labels[:, None] == labels)[upper], similarity)
    assert result["new"]["auc"] == pytest.approx(area, abs=1e-4)
    assert f"{accuracy:.2%}" in printed and "rank-1" in printed
    assert list(centerloss.evaluate(model, mixed, new_classes=True)) == ["new"]


def test_data_of_another_size_and_foreign_weights_are_refused(
    trained, photos, tmp_path
):
    small = centerloss.convert(photos / "new", tmp_path / "small", size=8)["all"]
    with pytest.raises(Error, match="--like"):
        centerloss.evaluate(trained, small)
    (tmp_path / "empty.caffemodel").write_bytes(b"")
    with pytest.raises(ValueError, match=r"empty\.caffemodel"):
        Model(trained, weights=tmp_path / "empty.caffemodel").embed(pattern(0, 0))


def pair_lines():
    lines = ["10\t2"]
    for fold in range(10):
        a, b, i = f"c{10 + fold % 6}", f"c{10 + (fold + 1) % 6}", fold % 5 + 1
        lines += [f"{a}\t{i}\t{i + 1}", f"{b}\t{i}\t{i + 2}"]
        lines += [f"{a}\t{i}\t{b}\t{i}", f"{b}\t{i + 1}\t{a}\t{i + 3}"]
    return lines


def test_ten_fold_accuracy_from_a_pairs_file(trained, photos, tmp_path):
    listing = tmp_path / "pairs.txt"
    listing.write_text("\n".join(pair_lines()))
    pairs = read_pairs(listing, photos / "new")
    assert [pairs.files[row].name for row in pairs.rows[3]] == [
        "c11_0002.png",
        "c10_0004.png",
    ]
    assert pairs.same.tolist() == [True, True, False, False] * 10
    assert pairs.folds.tolist() == sorted(list(range(10)) * 4)
    result = centerloss.evaluate(
        trained, photos / "new", tmp_path / "out", pairs=listing
    )
    assert len(result["pairs"]["folds"]) == 10 and result["pairs"]["accuracy"] > 0.7
    for separator in (" ", ",", "; "):
        text = "\r\n\r\n".join(["Pairs", *pair_lines()]).replace("\t", separator)
        listing.write_text(text, "utf-8-sig")
        assert (read_pairs(listing, photos / "new").rows == pairs.rows).all()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("", "promises 40"),
        ("c10\t1\t99", "line 41.*number 99"),
        ("c10\tx\t1", "line 41"),
    ],
)
def test_a_bad_pairs_file_names_the_cause(photos, tmp_path, last, message):
    (tmp_path / "pairs.txt").write_text("\n".join([*pair_lines()[:-1], last]))
    with pytest.raises(Error, match=message):
        read_pairs(tmp_path / "pairs.txt", photos / "new")
