import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from samples import TINY, pattern, run_cli, write_folders
from sklearn import metrics

import centerloss
from centerloss import Error, Model
from centerloss.evaluation.evaluate import evaluate_into_run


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
        *("roc", "confused", "similarities"),
    }
    files = sorted(mixed.glob("c[145]/*"))
    predicted = [ranked[0].name for ranked in model.predict(files)]
    accuracy = metrics.accuracy_score([file.parent.name for file in files], predicted)
    trained = result["trained"]
    assert trained["softmax"]["top1"] == pytest.approx(accuracy)
    assert {"true": "c4", "predicted": "c1", "count": 1} in trained["most_confused"]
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
    assert list(centerloss.evaluate(model, listed("known/test"))) == ["trained"]
    assert list(centerloss.evaluate(model, listed("new"))) == ["new"]
    assert "trained" in centerloss.evaluate(model, listed("new"), same_classes=True)


def test_a_result_is_replaced_only_by_the_same_result(run_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("centerloss.evaluation.evaluate._draw", lambda *_: None)
    model = Model(run_copy)
    one, two = (
        write_folders(tmp_path / str(first) / "test", [0, 1], range(first, first + 3))
        for first in (30, 40)
    )
    out = evaluate_into_run(model, one)[1]
    (out / "notes.txt").write_text("mine")
    assert evaluate_into_run(model, two)[1].name == "evaluation-test-2"
    assert evaluate_into_run(model, one)[1] == out == run_copy / "evaluation-test"
    model.centers = model.compute_centers(one)
    assert evaluate_into_run(model, one)[1].name == "evaluation-test-3"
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
