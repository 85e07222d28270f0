import csv
import gzip
import hashlib
import json
import re
import shutil
import statistics
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from samples import TINY, flags, run_cli, write_folders, write_idx

import centerloss
from caffe import layers as L
from centerloss import Error
from centerloss.data.readers import mnist


def test_on_real_digits_center_loss_tightens_the_classes(tmp_path):
    printed = run_cli("compare", "--steps", 400, cwd=tmp_path).stdout
    out = tmp_path / "comparison"
    plain, joint = (
        r["trained"] for r in json.loads((out / "metrics.json").read_text())["runs"]
    )
    assert plain["images"] == 1000
    assert min(plain["softmax"]["top1"], joint["softmax"]["top1"]) > 0.6
    assert joint["scatter"] < 0.8 * plain["scatter"]
    assert f"{joint['scatter']:.4f}" in printed
    assert (out / "features.png").stat().st_size > 20_000


def test_the_net_is_not_guessed_from_the_shape_of_the_data(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    digits = write_idx(tmp_path / "in", "train", images, np.arange(20) % 2)
    centerloss.compare(tmp_path / "out", digits, **QUICK)
    recipe = centerloss.Recipe.read(tmp_path / "out/lambda-0-seed-0/recipe.toml")
    assert recipe.backbone == "convnet"


def test_a_sweep_reports_mean_and_spread_and_reuses_its_runs(photos, tmp_path):
    out, settings = tmp_path / "out", TINY | {"steps": 20}
    options = {"test": photos / "new", "lambdas": [0, 0.1], **settings}
    centerloss.compare(out, photos / "known", **options)
    model = out / "lambda-0.1-seed-0/model.caffemodel"
    written = model.stat().st_mtime_ns
    result = centerloss.compare(out, photos / "known", seeds=[0, 1], **options)
    assert model.stat().st_mtime_ns == written
    values = [r["new"]["scatter"] for r in result["runs"] if r["lambda"] == 0.1]
    assert len(set(values)) == 2
    assert result["summary"][1]["figures"]["scatter"] == {
        "mean": statistics.mean(values),
        "std": statistics.stdev(values),
    }
    assert (out / "roc.png").exists()
    with pytest.raises(Error, match="other settings"):
        centerloss.compare(out, photos / "known", alpha=0.1, **options)


def test_output_inside_the_data_is_not_taken_for_data(tmp_path):
    write_folders(tmp_path, range(3), range(5))
    for _ in range(2):
        centerloss.compare(
            tmp_path / "out", tmp_path, lambdas=[0], **TINY | {"steps": 2}
        )
    assert len(centerloss.convert(tmp_path, tmp_path / "data")["all"].classes) == 3


QUICK = TINY | {"steps": 2, "lambdas": [0]}


def test_losses_get_a_table_csv_files_and_figures(photos, tmp_path):
    options = ["--data", photos / "known", "--test", photos / "new", "--out", tmp_path]
    options += ["--losses", "softmax+center,Triplet:margin=0.1", "--seeds", "0,1"]
    printed = run_cli("compare", *options, *flags(TINY | {"steps": 4})).stdout
    runs, means = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        for name in ("runs", "summary")
    )
    assert [row["loss"] for row in means] == ["softmax+center", "triplet:margin=0.1"]
    model = centerloss.Model(tmp_path / "triplet_margin=0.1-seed-1")
    rank1 = centerloss.evaluate(model, photos / "new")["new"]["rank1"]
    assert float(runs[3]["rank-1"]) == rank1
    mean = (float(runs[2]["rank-1"]) + rank1) / 2
    assert float(means[1]["rank-1 mean"]) == pytest.approx(mean)
    assert re.search(rf"Triplet margin=0.1 +{mean:.2%} ±", printed)
    for name in ("metrics", "features", "roc"):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_val_is_scored_and_test_is_left_unseen(tmp_path):
    for part, indices in ("train", range(6)), ("val", [6, 7]), ("test", range(8, 13)):
        write_folders(tmp_path / "in" / part, range(3), indices)
    result = centerloss.compare(tmp_path / "out", tmp_path / "in", **QUICK)
    assert result["scored"]["part"] == "val"
    assert result["runs"][0]["trained"]["images"] == 6
    train = tmp_path / "in/train"
    with pytest.raises(Error, match="are the training images"):
        centerloss.compare(tmp_path / "same", train, test=train, **QUICK)


def test_the_winner_is_marked_on_val_and_never_on_test(data, tmp_path):
    options = [*flags(TINY | {"steps": 8}), "--lambdas=0,0.03,1", "--seeds=0,1"]
    options += ["--data", data, "--out", tmp_path]
    printed = run_cli("compare", *options, "--hold-out=0.3").stdout
    result = json.loads((tmp_path / "metrics.json").read_text())
    found = {}
    for run in result["runs"]:
        found.setdefault(run["lambda"], []).append(run["trained"]["softmax"]["top1"])
    first, second, _ = sorted(found, key=lambda weight: -np.mean(found[weight]))
    gap = np.mean(found[first]) - np.mean(found[second])
    spread = max(np.std(found[weight], ddof=1) for weight in (first, second))
    (title,) = (row["title"] for row in result["summary"] if row["lambda"] == first)
    winner = result["winner"]
    assert (winner["title"], winner["within_spread"]) == (title, gap <= spread)
    assert [winner["gap"], winner["spread"]] == pytest.approx([gap, spread])
    marked = [
        line.split("  ")[0] for line in printed.splitlines() if line[-4:] == "best"
    ]
    assert marked == [title] * int(gap > 0)
    assert (", within the seeds' spread" in printed) == (0 < gap <= spread)

    settings = QUICK | {"lambdas": [0, 0.03]}
    assert centerloss.compare(tmp_path / "on-test", data, **settings)["winner"] is None


def test_a_changed_experiment_is_not_answered_with_old_runs(trained, tmp_path):
    def backbone(width):
        filler = {"type": "xavier"}
        return lambda _, x: L.InnerProduct(x, num_output=width, weight_filler=filler)

    source, listing = write_folders(tmp_path / "in", range(3), range(5)), tmp_path / "l"
    images = sorted(source.glob("*/*.png"))
    listing.write_text("".join(f"{f} {f.parent.name[1:]}\n" for f in images))
    out, start = tmp_path / "out", tmp_path / "start.caffemodel"
    centerloss.compare(out, listing, backbone=backbone(3), **QUICK)
    with pytest.raises(Error, match="another backbone"):
        centerloss.compare(out, listing, backbone=backbone(4), **QUICK)
    shutil.copy(images[1], images[0])  # The list itself stays as it was.
    with pytest.raises(Error, match="other data"):
        centerloss.compare(out, listing, backbone=backbone(3), **QUICK)
    shutil.copy(trained / "model.caffemodel", start)
    centerloss.compare(out, listing, weights=start, overwrite=True, **QUICK)
    shutil.copy(out / "lambda-0-seed-0/model.caffemodel", start)
    with pytest.raises(Error, match="other starting weights"):
        centerloss.compare(out, listing, weights=start, **QUICK)


def test_divergence_costs_neither_the_table_nor_earlier_runs(data, tmp_path, caplog):
    settings = TINY | {"steps": 20}
    result = centerloss.compare(tmp_path, data, lambdas=[0, 1e9], **settings)
    good, lost = result["summary"]
    assert good["figures"]["accuracy"]["mean"] > 0.5 and not good["diverged"]
    assert lost["figures"]["accuracy"]["mean"] is None and lost["diverged"] == 1
    assert "diverged" in caplog.text and "--overwrite" not in caplog.text

    (tmp_path / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(Error, match="every run diverged"):
        centerloss.compare(tmp_path, data, lambdas=[1e9], overwrite=True, **settings)
    assert sorted(tmp_path.rglob("*")) == before
    centerloss.compare(tmp_path, data, lambdas=[0.1], overwrite=True, **settings)
    assert [path.name for path in tmp_path.glob("*/")] == ["lambda-0.1-seed-0"]
    assert (tmp_path / "notes.txt").exists()
    solver = (tmp_path / "lambda-0.1-seed-0/solver.prototxt").read_text()
    assert f"{tmp_path}/lambda-0.1-seed-0/train.prototxt" in solver


def test_a_decimal_comma_is_not_two_lambdas(tmp_path):
    result = run_cli("compare", "--lambdas", "0,01", cwd=tmp_path, status=2)
    assert "not a list of numbers" in result.stderr


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server with four stand-in files, and their checksums in force."""
    served = tmp_path / "served"
    served.mkdir()
    for name in list(mnist.SHA256):
        (served / f"{name}.gz").write_bytes(gzip.compress(name.encode() * 99))
        monkeypatch.setitem(
            mnist.SHA256, name, hashlib.sha256(name.encode() * 99).hexdigest()
        )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield served, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_download_keeps_what_it_has(mirror, tmp_path):
    served, url = mirror
    out = centerloss.download_mnist(tmp_path / "mnist", url)
    assert {p.name: p.read_bytes() for p in out.iterdir()} == {
        name: name.encode() * 99 for name in mnist.SHA256
    }
    for file in served.iterdir():
        file.unlink()
    centerloss.download_mnist(out, url)
    next(out.iterdir()).write_text("mine")
    with pytest.raises(Error, match="move it away"):
        centerloss.download_mnist(out, url)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(gzip.compress(b"other")), "wrong checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-5]), "cannot fetch"),
        (lambda file: file.unlink(), "404"),
    ],
)
def test_a_bad_download_is_not_kept(mirror, tmp_path, spoil, message):
    served, url = mirror
    spoil(served / f"{next(iter(mnist.SHA256))}.gz")
    with pytest.raises(Error, match=message):
        centerloss.download_mnist(tmp_path / "mnist", url)
    assert not list((tmp_path / "mnist").iterdir())
