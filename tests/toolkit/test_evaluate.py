import csv
import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from samples import TINY, encoded, pattern, run_cli, write_folders
from sklearn import metrics

import centerloss
from centerloss import Error, Model
from centerloss.cli import commands
from centerloss.evaluation.evaluate import evaluate_to_folder
from centerloss.evaluation.features import evaluate_features
from centerloss.evaluation.summary import evaluation_text


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_trained_and_new_classes_are_scored_apart(run_copy, tmp_path):
    mixed = write_folders(tmp_path / "mixed", [1, 4, 5, 20, 21, 22], range(50, 60))
    wrong = (mixed / "c1/c1_0050.png").rename(mixed / "c4/=wrong.png")
    (mixed / "c5/broken.png").write_bytes(b"no")
    printed = run_cli("evaluate", run_copy, mixed).stdout
    (mixed / "c5/broken.png").unlink()
    out = run_copy / "evaluation-mixed"
    result, model = json.loads((out / "evaluation.json").read_text()), Model(run_copy)
    assert {path.stem for path in out.glob("*.png")} >= {
        *("features-trained", "features-new", "mistakes-trained"),
        *("roc", "confused", "confusion", "similarities", "false-accepts"),
    }
    files = sorted(mixed.glob("c[145]/*"))
    predicted = [ranked[0].name for ranked in model.predict(files)]
    accuracy = metrics.accuracy_score([file.parent.name for file in files], predicted)
    trained = result["trained"]
    assert trained["softmax"]["top1"] == pytest.approx(accuracy)
    assert {"true": "c4", "predicted": "c1", "count": 1} in trained["most_confused"]
    assert trained["confusion"]["c4"]["c1"] == 1 and trained["recall"]["c4"] < 1
    assert "lowest recall" in printed and "balanced accuracy" in printed
    known = [ranked[0].distance for ranked in model.predict(files)]
    new = [ranked[0].distance for ranked in model.predict(sorted(mixed.glob("c2?/*")))]
    area = metrics.roc_auc_score(np.arange(60) >= 30, known + new)
    assert trained["unknown"]["auroc"] == pytest.approx(area) and "AUROC" in printed
    assert trained["held_out"] and trained["left_out"] == {"unreadable images": 1}
    assert trained["computed_on"]["weights_digest"] == model.digest

    files = sorted(mixed.glob("c2?/*"))
    labels, upper = np.arange(30) // 10, np.triu_indices(30, 1)
    similarity = metrics.pairwise.cosine_similarity(model.embed(files))
    area = metrics.roc_auc_score((labels[:, None] == labels)[upper], similarity[upper])
    assert result["new"]["auc"] == pytest.approx(area, abs=1e-4)
    assert f"{accuracy:.2%}" in printed and "rank-1" in printed and "cosine" in printed

    rows = {row["image"]: row for row in read_csv(out / "images.csv")}
    assert len(rows) == 61
    assert [rows[str(wrong)][k] for k in ("class", "predicted", "right")] == [
        "c4",
        "c1",
        "0",
    ]
    assert rows[str(mixed / "c5/broken.png")]["scored_as"].startswith("left out")
    assert rows[str(files[0])]["nearest_image"] == str(
        files[similarity[0, 1:].argmax() + 1]
    )
    as_new = centerloss.evaluate(model, mixed, new_classes=True)
    assert list(as_new) == ["new"] and as_new["new"]["classes_with_trained_names"] == 3


def test_training_images_are_not_scored_as_held_out(trained, data, tmp_path, caplog):
    model = Model(trained)
    mixed = write_folders(tmp_path / "mixed", range(7), range(15, 28))
    result = centerloss.evaluate(model, mixed)["trained"]
    clean = centerloss.evaluate(model, data)["trained"]
    assert result["left_out"] == {"training images": 35} and result["images"] == 56
    assert result["scatter"] == pytest.approx(clean["scatter"], rel=1e-4)
    assert result["held_out"] and not caplog.records
    both = centerloss.evaluate(model, mixed, include_trained=True)["trained"]
    assert (both["images"], both["trained_on"]["images"]) == (91, 35)
    only = centerloss.evaluate(model, data / "train")["trained"]
    assert only["held_out"] is both["held_out"] is False
    assert only["trained_on"] == {"images": 140, "classes": 7}
    assert "not held out" in caplog.text


def test_trained_people_under_other_names_are_not_scored_as_new(trained, tmp_path):
    folder = write_folders(tmp_path / "people", [2, 20, 21], range(19, 25))
    (folder / "c2").rename(folder / "alias")
    result = centerloss.evaluate(trained, folder)["new"]
    assert result["classes"] == 2 and result["held_out"]
    assert result["left_out"] == {"images of trained classes": 6}


def test_lists_match_by_number_only_if_they_are_of_the_same_classes(photos, tmp_path):
    def listed(folder):
        classes = enumerate(sorted((photos / folder).iterdir()))
        lines = [f"{f} {i}\n" for i, name in classes for f in sorted(name.iterdir())]
        path = tmp_path / f"{folder.replace('/', '-')}.txt"
        path.write_text("".join(lines))
        return path

    centerloss.convert(listed("known/train"), tmp_path / "data")
    model = centerloss.train(tmp_path / "data", tmp_path / "run", **TINY)
    assert list(centerloss.evaluate(model, listed("known/train"))) == ["trained"]
    for action in centerloss.evaluate, centerloss.calibrate:
        for folder in "known/test", "new":
            with pytest.raises(Error, match=r"--same-classes.*--new-classes"):
                action(model, listed(folder))
    told = centerloss.evaluate(model, listed("known/test"), same_classes=True)
    assert told["trained"]["softmax"]["top1"] > 0.8
    assert list(centerloss.evaluate(model, listed("new"), new_classes=True)) == ["new"]
    in_memory = np.array([pattern(kind, 99) for kind in range(7)]), np.arange(7)
    assert centerloss.evaluate(model, in_memory)["trained"]["softmax"]["top1"] > 0.8


def held_out(model, data):
    return centerloss.evaluate(model, data)["trained"]["held_out"]


def test_the_record_of_what_was_seen_follows_the_weights(run_copy, photos, tmp_path):
    test = photos / "known/test"
    other = centerloss.train(
        centerloss.convert(test, tmp_path / "d")["all"], tmp_path / "other", **TINY
    )
    assert held_out(Model(run_copy, weights=other.weights), test) is False
    loose = shutil.copy(other.weights, tmp_path / "loose.caffemodel")
    assert held_out(Model(run_copy, weights=loose), test) is None
    own = shutil.copy(run_copy / "model.caffemodel", tmp_path / "own.caffemodel")
    assert held_out(Model(run_copy, weights=own), test) is True

    edited = Model(run_copy)
    assert edited.net and held_out(edited, test) is True
    edited.net.params["classifier"][1].data[0] += 0.01
    assert (
        held_out(edited, test)
        is held_out(pickle.loads(pickle.dumps(edited)), test)
        is None
    )
    second = shutil.copytree(run_copy, tmp_path / "second")
    edited.save(second / "model.caffemodel")
    assert held_out(second, test) is None

    Model(run_copy, weights=other.weights).save(overwrite=True)
    assert held_out(run_copy, test) is False
    fresh = write_folders(tmp_path / "fresh", range(7), range(60, 62))
    assert held_out(run_copy, fresh) is True


def test_images_that_centers_were_computed_from_are_not_held_out(run_copy, photos):
    model, test = Model(run_copy), photos / "known/test"
    model.centers = model.compute_centers(photos / "known/train")
    assert held_out(model, test) is True
    model.centers = model.compute_centers(test)
    model.save()
    assert held_out(model, test) is held_out(run_copy, test) is False


def test_pairs_of_unknown_people_are_not_called_held_out(trained, tmp_path):
    kinds = [kind for pair in range(40) for kind in (pair % 7, (pair + pair % 2) % 7)]
    images = [encoded(pattern(kind, 100 + i)) for i, kind in enumerate(kinds)]
    (tmp_path / "p.bin").write_bytes(pickle.dumps((images, [True, False] * 20)))
    result = centerloss.evaluate(trained, tmp_path / "p.bin")
    assert result["pairs"]["held_out"] is None
    assert result["pairs"]["trained_on"] == {"images": 0, "classes": None}
    assert "not known to be held out" in evaluation_text(result)


def test_a_read_only_run_still_prints_its_figures(trained, data, monkeypatch, caplog):
    mkdir = os.mkdir

    def refuse(path, *arguments):  # Permissions would not stop root.
        if Path(path).is_relative_to(trained):
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)
    result = CliRunner().invoke(commands, ["evaluate", str(trained), str(data)])
    assert result.exit_code == 0 and "accuracy" in result.output
    assert "See" not in result.output and "--out" in caplog.text


def test_ready_features_get_the_figures_that_evaluate_gives(trained, photos):
    model, files = Model(trained), sorted(photos.glob("new/*/*"))
    features, labels = model.embed(files), [file.parent.name for file in files]
    for options, given in (
        ({}, {}),
        ({"gallery": photos / "new"}, {"gallery": (features, labels)}),
    ):
        ((kind, expected),) = centerloss.evaluate(
            model, photos / "new", **options
        ).items()
        found = evaluate_features(features, labels, **given)[kind]
        assert found["held_out"] is None and len(found) > 10
        for key in found.keys() - {"held_out"}:
            assert found[key] == expected[key], key
    cameras = np.arange(48) % 2
    alone = evaluate_features(features.tolist(), labels, cameras)["retrieval"]
    assert alone["cameras"] == 2 and alone["map"] != found["map"]
    for message, arguments, gallery in (
        (
            "row 3 .* NaN",
            (np.where(np.arange(48)[:, None] == 3, np.nan, features), labels),
            None,
        ),
        ("one for each", (features, labels[1:]), None),
        ("two classes", (features, range(48)), None),
        ("wide", (features, labels), (features[:, 1:], labels)),
        ("cameras for both", (features, labels, cameras), (features, labels)),
        ("junk", (features, np.arange(48) // 8 - 1, cameras), None),
    ):
        with pytest.raises(Error, match=message):
            evaluate_features(*arguments, gallery=gallery)


def test_a_result_is_replaced_only_by_the_same_result(run_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("centerloss.evaluation.evaluate._draw", lambda *_: None)
    model = Model(run_copy)
    one, two = (
        write_folders(tmp_path / str(first) / "test", [0, 1], range(first, first + 3))
        for first in (30, 40)
    )
    out = evaluate_to_folder(model, one)[1]
    (out / "notes.txt").write_text("mine")
    assert evaluate_to_folder(model, two)[1].name == "evaluation-test-2"
    assert evaluate_to_folder(model, one)[1] == out == run_copy / "evaluation-test"
    model.centers = model.compute_centers(one)
    assert evaluate_to_folder(model, one)[1].name == "evaluation-test-3"
    with pytest.raises(Error, match="--overwrite"):
        centerloss.evaluate(model, two, out)
    centerloss.evaluate(model, two, out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_market_folder_is_scored_by_its_protocol(trained, tmp_path):
    def write(part, person, indices):
        (tmp_path / "market" / part).mkdir(parents=True, exist_ok=True)
        for i in indices:
            name = f"{person:04}" if person >= 0 else "-1"
            # Junk looks like person 10, and distractors like person 11.
            noise = np.random.default_rng([person + 1, i]).normal(0, 150, (16, 16, 3))
            pixels = pattern({-1: 10, 0: 11}.get(person, person), i) + noise
            file = tmp_path / "market" / part / f"{name}_c{i % 3 + 1}s1_{i:06}_00.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)

    write("bounding_box_train", 5, range(2))
    for person in range(10, 16):
        write("query", person, range(2))
    for person in (-1, 0, *range(10, 15)):
        write("bounding_box_test", person, range(2, 9))
    model, out = Model(trained), tmp_path / "out"
    result = centerloss.evaluate(model, tmp_path / "market", out)["retrieval"]

    queries = sorted(tmp_path.glob("market/query/*"))
    gallery = sorted(tmp_path.glob("market/bounding_box_test/0*"))
    similarity = metrics.pairwise.cosine_similarity(
        *map(model.embed, (queries, gallery))
    )
    precisions, firsts = [], []
    for query, scores in zip(queries[:10], similarity, strict=False):
        kept = [file.name[:7] != query.name[:7] for file in gallery]
        match = np.array([file.name[:4] == query.name[:4] for file in gallery])[kept]
        precisions.append(metrics.average_precision_score(match, scores[kept]))
        firsts.append(match[scores[kept].argmax()])
    assert result["map"] == pytest.approx(np.mean(precisions)) and result["map"] < 0.95
    assert result["rank1"] == np.mean(firsts)
    assert (result["queries_without_match"], result["gallery_images"]) == (2, 42)
    assert len(read_csv(out / "images.csv")) == 12 + 7
    assert (out / "queries.png").is_file() and (out / "cmc.png").is_file()


def test_without_cameras_a_query_does_not_find_itself(trained, photos):
    folder = photos / "new"
    result = centerloss.evaluate(trained, folder, gallery=folder)["retrieval"]
    assert result["rank1"] == centerloss.evaluate(trained, folder)["new"]["rank1"]
    assert "own camera count too" in evaluation_text({"retrieval": result})


def test_pairs_of_trained_people_are_left_out(trained, photos, tmp_path):
    people = shutil.copytree(photos / "new", tmp_path / "people")
    write_folders(people, [3], range(41, 49))
    lines = ["10\t3"]
    for fold in range(10):
        a, b, i = f"c{10 + fold % 6}", f"c{10 + (fold + 1) % 6}", fold % 5 + 1
        lines += [f"{a} {i} {i + 1}", f"{b} {i} {i + 2}", f"c3 41 {42 + i}"]
        lines += [f"{a} {i} {b} {i}", f"{b} {i + 1} {a} {i + 3}", f"c3 41 {a} {i}"]
    listing, out = tmp_path / "pairs.txt", tmp_path / "out"
    listing.write_text("\n".join(lines))
    result = centerloss.evaluate(trained, people, out, pairs=listing)["pairs"]
    assert len(result["folds"]) == 10 and result["accuracy"] > 0.7
    assert (result["same_pairs"], result["pairs_left_out"]) == (20, 20)
    rows = read_csv(out / "pairs.csv")
    assert np.mean([int(row["right"]) for row in rows]) == pytest.approx(
        result["accuracy"]
    )
    verdict = Model(trained).verify(rows[3]["first"], rows[3]["second"], 0)
    assert float(rows[3]["similarity"]) == pytest.approx(verdict.similarity, abs=1e-4)
    whole = centerloss.evaluate(trained, people, pairs=listing, include_trained=True)
    assert whole["pairs"]["same_pairs"] == 30 and not whole["pairs"]["held_out"]


def test_wrong_labels_are_the_first_suspects(trained, photos, tmp_path):
    folder = shutil.copytree(photos / "known/train", tmp_path / "noisy")
    moved = {
        str((folder / f"{a}/{a}_0003.png").rename(folder / b / "moved.png")): a
        for a, b in (("c0", "c5"), ("c2", "c1"))
    }
    printed = run_cli("suspects", trained, folder, cwd=tmp_path).stdout
    rows = read_csv(tmp_path / "suspects/suspects.csv")
    assert {row["image"]: row["nearest"] for row in rows[:2]} == moved
    assert len(rows) == 140 and "moved.png" in printed.splitlines()[1]
    assert (tmp_path / "suspects/suspects.png").is_file()
