"""Fine-tuning, from a run, an imported net or a bare caffemodel."""

import shutil

import numpy as np
import pytest
from runs import history, stopped_at
from samples import (
    TINY,
    run_cli,
    weights,
    write_folders,
)
from sklearn.metrics import pairwise_distances

import caffe
import centerloss
from caffe import layers as L
from centerloss import Dataset, Error, Model
from centerloss.data.images import ImageFormat
from centerloss.nets import loading
from centerloss.nets.weights import read_weights
from centerloss.run import Run, Table


@pytest.mark.parametrize(
    ("start", "known"),
    [
        ("copy", True),
        ("copy/model.caffemodel", True),
        ("copy/snapshots/model_iter_60.caffemodel", True),
        ("copy/from-elsewhere.caffemodel", False),
        ("lost", False),
    ],
)
def test_the_record_of_images_follows_the_weights(
    run_copy, data, photos, tmp_path, start, known
):
    shutil.copy(run_copy / "model.caffemodel", run_copy / "from-elsewhere.caffemodel")
    (shutil.copytree(run_copy, tmp_path / "lost") / "seen.npz").unlink()
    new = centerloss.convert(photos / "new", tmp_path / "new")["all"]
    settings = TINY | {"steps": 1, "hold_out": 0}
    centerloss.train(new, tmp_path / "child", weights=tmp_path / start, **settings)
    run = centerloss.train(
        new, tmp_path / "grandchild", weights=tmp_path / "child", **settings
    ).run
    assert run.history_known is known and run.seen().holds(new.hashes).all()
    assert run.seen().holds(Dataset.open(data / "train").hashes).all() == known


def test_fine_tuning_carries_shared_classes_over_by_name(trained, tmp_path):
    write_folders(tmp_path / "in", [3, 6, 30], range(12))
    data = centerloss.convert(tmp_path / "in", tmp_path / "data", like=None)["all"]
    model = centerloss.train(
        data, tmp_path / "run", weights=trained, steps=30, batch_size=12
    )
    old = weights(Model(trained))
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["conv2"], old["conv2"])
    for layer in ("classifier", "center_loss"):
        np.testing.assert_equal(start[layer][0][:2], old[layer][0][[3, 6]])
    assert not start["center_loss"][0][2].any()
    assert model.centers["c30"].any()
    assert model.run.trained_classes == {f"c{n}" for n in [*range(7), 30]}
    assert len(model.run.seen().hashes) == 140 + 36
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_an_imported_net_is_fine_tuned_with_its_centers(data, tmp_path):
    spec, old = caffe.NetSpec(), tmp_path / "old"
    spec.image = L.Input(shape={"dim": [1, 3, 16, 16]})
    for name, bottom, width in ("fc5", "image", 6), ("theirs", "fc5", 2):
        filler = {"type": "xavier"}
        spec[name] = L.InnerProduct(
            spec[bottom], num_output=width, weight_filler=filler
        )
    old.mkdir()
    loading.write_prototxt(old / "deploy.prototxt", spec.to_proto())
    loading.make_net(spec.to_proto(), fill=True).save(str(old / "model.caffemodel"))
    tables = {"centers": Table("theirs", "fc5", "distance")}
    about = ["c5", "gone"], ImageFormat(3, 16, 16), [127.5] * 3, 1 / 128
    Run(old, *about, "image", "fc5", tables).save()

    model = centerloss.train(data, tmp_path / "run", weights=old, steps=30, rate=0.01)
    before = read_weights(old / "model.caffemodel")
    start = read_weights(tmp_path / "run/initial.caffemodel")
    np.testing.assert_equal(start["fc5"], before["fc5"])
    np.testing.assert_equal(start["center_loss"][0][5], before["theirs"][0][0])
    assert (model.run.mean, model.run.scale) == about[2:]
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9
    with pytest.raises(Error, match="imported"):
        centerloss.train(data, old, resume=True)


def test_a_bare_caffemodel_gives_its_backbone_and_never_its_head(
    trained, data, tmp_path
):
    settings = TINY | {"steps": 1, "weights": trained / "model.caffemodel"}
    centerloss.train(data, tmp_path / "run", **settings)
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["feature"], weights(Model(trained))["feature"])
    assert not start["center_loss"][0].any()


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    """An imported net with no BatchNorm, whose activations grow with each layer."""
    spec, folder = caffe.NetSpec(), tmp_path_factory.mktemp("folded")
    top = spec.image = L.Input(shape={"dim": [1, 3, 16, 16]})
    for n in range(3):
        filler = {"type": "gaussian", "std": 0.5}
        shape = {"num_output": 12, "kernel_size": 3, "stride": 2, "pad": 1}
        top = spec[f"conv{n}"] = L.Convolution(top, weight_filler=filler, **shape)
        top = spec[f"relu{n}"] = L.ReLU(top, in_place=True)
    spec.out = L.Flatten(top)
    loading.write_prototxt(folder / "deploy.prototxt", spec.to_proto())
    caffe.set_random_seed(0)
    loading.make_net(spec.to_proto(), fill=True).save(str(folder / "model.caffemodel"))
    Run(folder, [], ImageFormat(3, 16, 16), [127.5] * 3, 1 / 128, "image", "out").save()
    return Model(folder)


def start_of(run):
    return Model(run, weights=run / "initial.caffemodel")


@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_a_folded_net_trains_from_the_function_that_it_had(
    folded, data, tmp_path, optimizer
):
    run, test = tmp_path / "run", data / "test"
    options = {"weights": folded.run.path, "optimizer": optimizer, "steps": 60}
    model = centerloss.train(data, run, **options)
    before = folded.embed(test)
    np.testing.assert_allclose(
        start_of(run).embed(test), before, atol=1e-4 * before.max()
    )
    variance = folded.embed(data / "train").var(axis=0).sum()
    recipe = model.run.recipe
    assert variance > 1000 and recipe.loss_weight * variance == pytest.approx(0.5, 0.4)
    assert recipe.rate == (0.01 if optimizer else 0.001)
    losses = np.array(history(run)["center_loss"])[:, 1]
    assert losses[-10:].mean() < losses[:10].mean()
    assert history(run)["accuracy"][-1][1] >= history(run)["accuracy"][0][1]


@pytest.mark.parametrize("settings", [{}, {"neck": True}, {"loss": "cosface+center"}])
def test_before_its_first_step_it_answers_with_the_nearest_class_mean(
    folded, data, tmp_path, settings
):
    run, train = tmp_path / "run", Dataset.open(data / "train")
    centerloss.train(data, run, weights=folded.run.path, steps=1, **settings)
    known, asked = (start_of(run).embed(data / part) for part in ("train", "test"))
    means = np.array([known[train.labels == label].mean(0) for label in range(7)])
    distances = pairwise_distances(asked, means, "cosine" if settings else "euclidean")
    found = [best.name for (best,) in start_of(run).predict(data / "test")]
    assert found == [train.classes[row] for row in distances.argmin(1)]


def test_a_start_that_training_spoils_stays_the_best_model(trained, tmp_path):
    source, run = (
        write_folders(tmp_path / "in", range(10, 14), range(50)),
        tmp_path / "run",
    )
    options = ["--weights", trained, "--steps=10", "--lambda=30", "--optimizer=adam"]
    printed = run_cli("train", source, run, *options, "--rate=1").stderr
    assert "holding out a tenth" in printed and "did not beat the starting" in printed
    assert len(Dataset.open(run / "data/val")) == 20
    (first, start), *_, (_, end) = history(run)["val_accuracy"]
    assert first == Run.open(run).best["step"] == 0 and start > end
    best = Model(run, weights=run / "best.caffemodel")
    np.testing.assert_equal(best.embed(source), Model(trained).embed(source))

    whole = centerloss.train(source, run / "all", weights=trained, steps=1, hold_out=0)
    assert whole.run.seen().holds(Dataset.open(run / "data/val").hashes).all()


def test_compare_takes_the_lambda_that_train_would(folded, data, tmp_path):
    options = {"weights": folded.run.path, "steps": 2}
    alone = centerloss.train(data, tmp_path / "run", **options).run.recipe.loss_weight
    result = centerloss.compare(tmp_path / "out", data, **options)
    assert [row["lambda"] for row in result["summary"]] == [0, alone]


@pytest.mark.parametrize("augment", ["none", "erase"])
def test_freezing_trains_a_head_and_leaves_the_net(trained, photos, tmp_path, augment):
    run, source, parent = tmp_path / "run", photos / "new", Model(trained)
    options = {"weights": trained, "freeze": True, "augment": augment}
    options |= {"steps": 40, "batch_size": 16, "rate": 0.02}
    with stopped_at(11):
        centerloss.train(source, run, **options)
    assert Model(run).embed(source).shape == (48, 8)
    model = centerloss.train(source, run, resume=True)
    unbroken = centerloss.train(source, tmp_path / "unbroken", **options)
    np.testing.assert_equal(weights(model), weights(unbroken))
    assert ("Convolution" in (run / "train.prototxt").read_text()) == (
        augment != "none"
    )

    ours, features = weights(model), parent.embed(source)
    for layer in parent.run.backbone().layer:
        np.testing.assert_equal(ours.get(layer.name), weights(parent).get(layer.name))
    features -= features.mean(axis=0)
    features /= features.std()
    np.testing.assert_allclose(start_of(run).embed(source), features, atol=1e-4)
    expected = features @ ours["head_feature"][0].T
    np.testing.assert_allclose(model.embed(source), expected, atol=1e-4)
    before, after = (
        centerloss.evaluate(each, source)["trained"]["scatter"]
        for each in (start_of(run), model)
    )
    assert after < 0.9 * before

    thawed = centerloss.train(source, tmp_path / "thawed", weights=run, steps=2)
    assert not np.array_equal(weights(thawed)["conv1"][0], ours["conv1"][0])


def test_freezing_needs_a_whole_pretrained_net(trained, data, tmp_path):
    with pytest.raises(Error, match="needs --weights"):
        centerloss.train(data, tmp_path / "run", freeze=True)
    settings = TINY | {"feature_width": 5, "weights": trained / "model.caffemodel"}
    with pytest.raises(Error, match="layer feature at its random start"):
        centerloss.train(data, tmp_path / "run", freeze=True, **settings)
