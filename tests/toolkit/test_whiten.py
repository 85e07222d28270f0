import json

import numpy as np
import onnxruntime
import pytest
from samples import pattern, run_cli
from sklearn.covariance import ledoit_wolf

import centerloss
from centerloss import Error, Model
from centerloss.training.whitening import whiten


def vectors(classes, each=8, first=0, noise=(0.3, 6)):
    """Classes that differ along all 12 axes. Three of those are mostly noise."""
    random, spread = np.random.default_rng([first, *classes]), np.repeat(noise, [9, 3])
    means = np.array([np.random.default_rng(kind).normal(size=12) for kind in classes])
    rows = means.repeat(each, 0) + random.normal(0, spread, (each * len(means), 12))
    return (rows + 3).astype("f4"), np.repeat([f"v{kind}" for kind in classes], each)


def lit(kinds, indices):
    """Images under coloured light of any strength, which the net never saw."""
    images = np.array([pattern(kind, i) for kind in kinds for i in indices])
    light = np.random.default_rng(kinds[0]).uniform(0, 120, (len(images), 1, 1, 3))
    names = np.repeat([f"p{kind}" for kind in kinds], len(indices))
    return (images / 2 + light).astype(np.uint8), names


def test_plain_vectors_are_whitened_within_classes(tmp_path):
    x, y = vectors(range(30))
    np.savez(tmp_path / "v.npz", features=x, labels=y)
    printed = run_cli("whiten", "v.npz", "out", cwd=tmp_path).stdout
    report = json.loads((tmp_path / "out/whitening.json").read_text())
    assert report["before"]["rank1"] < 0.5 < 0.9 < report["after"]["rank1"]
    assert f"{report['after']['rank1']:.2%}" in printed and "3 folds" in printed

    model, grouped = Model(tmp_path / "out"), x.reshape(30, 8, 12)
    residuals = (grouped - grouped.mean(axis=1, keepdims=True)).reshape(-1, 12)
    values, axes = np.linalg.eigh(ledoit_wolf(residuals)[0])
    expected = (x - x.mean(axis=0)) @ (axes / np.sqrt(values) @ axes.T)
    np.testing.assert_allclose(model.embed(x), expected, atol=1e-3)
    scores = centerloss.evaluate(model, vectors(range(20, 40), first=1))
    assert scores["trained"]["nearest_center"]["top1"] > 0.9
    assert scores["new"]["classes"] == 10 and scores["new"]["held_out"]
    assert centerloss.evaluate(model, (x, y))["trained"]["held_out"] is False


def test_a_run_gains_one_layer_and_exports_with_it(trained, photos, tmp_path):
    parts = {
        "train": lit(range(100, 160), range(6)),
        "test": lit(range(200, 230), range(6)),
    }
    old, new = Model(trained), whiten(trained, parts, tmp_path / "out")
    report = json.loads((tmp_path / "out/whitening.json").read_text())
    for side, model in ("before", old), ("after", new):
        scores = centerloss.evaluate(model, parts["test"])["new"]
        assert report[side]["map_at_r"] == pytest.approx(scores["map_at_r"], abs=1e-3)
    assert (
        report["held_out"]
        and report["after"]["map_at_r"] > report["before"]["map_at_r"]
    )
    assert new.run.deploy().layer[-1].bottom == [old.run.feature]
    assert centerloss.evaluate(new, photos / "known")["new"]["held_out"] is False
    new.export(tmp_path / "shipped")
    session, images = (
        onnxruntime.InferenceSession(tmp_path / "shipped/model.onnx"),
        parts["test"][0],
    )
    (features,) = session.run(["feature"], {"images": images})
    np.testing.assert_allclose(features, new.embed(images), atol=1e-3)


def test_it_writes_no_worse_model_and_none_that_it_cannot_judge(
    trained, photos, tmp_path
):
    parts = {
        "train": vectors(range(30)),
        "val": vectors(range(50, 70), noise=(3, 0.01)),
    }
    with pytest.raises(Error, match=r"(?s)worse.*before +after"):
        whiten(None, parts, tmp_path / "out")
    with pytest.raises(Error, match=r"0 classes .* not trained on"):
        whiten(trained, photos / "known", tmp_path / "out")
    with pytest.raises(Error, match="name the run"):
        whiten(None, photos / "new", tmp_path / "out")
    with pytest.raises(Error, match="would delete the input"):
        whiten(trained, photos / "new", trained, overwrite=True)
    assert not list(tmp_path.iterdir())


def test_queries_and_a_gallery_judge_it_by_their_own_protocol(tmp_path):
    parts = {"train": vectors(range(30)), "gallery": vectors(range(50, 70))}
    parts["query"] = vectors(range(50, 70), 2, first=1)
    model = whiten(None, parts, tmp_path / "out")
    report = json.loads((tmp_path / "out/whitening.json").read_text())
    expected = centerloss.evaluate(model, parts)["retrieval"]["map"]
    assert report["after"]["map"] == pytest.approx(expected, abs=1e-3)
