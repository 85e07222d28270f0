"""What `train` takes as its data, and what it refuses to guess about it."""

import numpy as np
import pytest
from PIL import Image
from runs import history
from samples import (
    TINY,
    flags,
    pattern,
    run_cli,
    weights,
    write_folders,
)

import centerloss
from centerloss import Error, Model
from centerloss.nets.weights import read_weights


def test_one_image_in_every_class_is_refused(tmp_path):
    centerloss.convert(write_folders(tmp_path / "in", range(4), [0]), tmp_path / "data")
    with pytest.raises(Error, match="only one image"):
        centerloss.train(tmp_path / "data", tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


def test_vectors_get_the_mlp(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(200) % 5
    vectors = random.normal(50, 3, (5, 12))[labels] + random.normal(size=(200, 12))
    np.savez(tmp_path / "in.npz", x=vectors.astype("f4"), y=labels)
    data = tmp_path / "data"
    centerloss.convert(tmp_path / "in.npz", data, hold_out=0.2)
    model = centerloss.train(data, tmp_path / "run", steps=40, batch_size=16)
    assert model.run.recipe.backbone == "mlp"
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.95
    with pytest.raises(Error, match="--backbone mlp"):
        centerloss.train(data, tmp_path / "other", backbone="convnet")


def test_the_command_converts_a_folder_as_convert_would(photos, trained, tmp_path):
    run = tmp_path / "run"
    run_cli("train", photos / "known", run, *flags(TINY))
    np.testing.assert_equal(weights(Model(run)), weights(Model(trained)))
    moved = run.rename(tmp_path / "moved")
    centerloss.train(photos / "known", moved, resume=True, steps=62)
    assert history(moved)["accuracy"][-1][0] == 62
    for name in "train", "test":
        assert f"{moved}/converted/" in (moved / f"{name}.prototxt").read_text()
    with pytest.raises(Error, match="other data"):
        centerloss.train(photos / "new", moved, resume=True)
    assert not list(moved.glob(".centerloss-partial*"))


@pytest.mark.parametrize("kind", ["arrays", "tensors", "frame", "converted"])
def test_data_from_memory(tmp_path, kind):
    y = np.arange(60) % 5
    x = np.array([pattern(label, row) for row, label in enumerate(y)])
    data, val = (x[:40], y[:40]), (x[40:], y[40:])
    if kind == "tensors":
        data = tuple(map(pytest.importorskip("torch").from_numpy, data))
    elif kind == "frame":
        paths = [str(tmp_path / f"{row}.png") for row in range(40)]
        for path, image in zip(paths, x, strict=False):
            Image.fromarray(image).save(path)
        data = pytest.importorskip("pandas").DataFrame(
            {"image": paths, "label": y[:40]}
        )
    elif kind == "converted":
        data = centerloss.convert(data, tmp_path / "data")
    model = centerloss.train(data, tmp_path / "run", val=val, **TINY)
    assert [int(best.name) for (best,) in model.predict(x[40:])] == y[40:].tolist()
    assert model.run.best["metric"] == "accuracy"


def test_a_share_of_raw_data_is_held_out_with_one_copy(photos, tmp_path):
    source, run = photos / "known/train", tmp_path / "run"
    centerloss.train(source, run, hold_out=0.2, **TINY | {"steps": 2})
    centerloss.train(source, run, resume=True, steps=3)
    assert sorted(f.parent.name for f in run.rglob("data.mdb")) == ["train", "val"]


def numbered(folder, kinds, indices):
    """A converted set whose classes are numbered from 0."""
    write_folders(folder / "in", kinds, indices)
    for number, kind in enumerate(kinds):
        (folder / f"in/c{kind}").rename(folder / f"in/{number}")
    return centerloss.convert(folder / "in", folder / "data")["all"]


def test_whether_numbered_classes_are_the_same_is_never_guessed(tmp_path):
    first = numbered(tmp_path / "a", [0, 1, 2], range(4))
    second = numbered(tmp_path / "b", [0, 1, 2], range(4, 8))
    short, parent = TINY | {"steps": 2}, tmp_path / "parent"
    centers = centerloss.train(first, parent, **short).centers.vectors
    for data, options in (first, {"val": second}), (second, {"weights": parent}):
        with pytest.raises(Error, match=r"--same-classes .* --new-classes"):
            centerloss.train(data, tmp_path / "run", **options, **short)
        assert not (tmp_path / "run").exists()
    with pytest.raises(Error, match=r"--same-classes .* --new-classes"):
        centerloss.compare(tmp_path / "compared", first, test=second, **short)
    assert not list(tmp_path.glob("compared/*seed*"))

    for said, metric in ("same_classes", "accuracy"), ("new_classes", "rank-1"):
        run, options = tmp_path / said, short | {said: True}
        centerloss.train(first, run, val=second, **options)
        resumed = centerloss.train(first, run, resume=True, steps=3)
        assert resumed.run.best["metric"] == metric
        centerloss.train(second, run / "tuned", weights=parent, **options)
        start = read_weights(run / "tuned/initial.caffemodel")["center_loss"][0]
        assert np.array_equal(start, centers) == (said == "same_classes")
        result = centerloss.compare(
            run / "c", first, test=second, lambdas=[0], **options
        )
        assert metric in result["summary"][0]["figures"]
